"""A Wasserstein GAN learns a ring of eight Gaussians, with weight clipping or a gradient penalty.

It prints the sliced Wasserstein distance from generated points to fresh real ones, and draws both.
Arjovsky, Chintala and Bottou, "Wasserstein GAN", 2017. Gulrajani et al., "Improved training of Wasserstein GANs", 2017.
"""

import argparse

import numpy as np

import ag
import nn
from common import cli
from nn.optim import Clamp, RMSprop, schedules

ANGLES = np.arange(8) * np.pi / 4
CENTRES = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)
SPREAD, NOISE, WIDTH, BATCH = 0.15, 2, 64, 128
CRITIC_STEPS, CLIP = 5, 0.1


def real_points(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.normal(rng.choice(CENTRES, count), SPREAD).astype(np.float32)


def noise(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.standard_normal((count, NOISE), np.float32)


def perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = [layer for n in (inputs, WIDTH, WIDTH) for layer in (nn.Linear(n, WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def slope_penalty(critic: nn.Module, real: ag.Node, fake: ag.Node) -> ag.Node:
    """How far the critic's slope is from 1, at random places between real and generated points."""
    between = real + ag.rand(len(real), 1, device=real.device) * (fake - real)
    slopes = ag.grad(critic(between).sum(), between)
    return (slopes.norm(dim=1) - 1).square().mean()


def train(
    generator: nn.Module,
    critic: nn.Module,
    steps: int,
    penalty: float | None,
    rng: np.random.Generator,
    seed: int,
) -> None:
    def critic_loss(z: ag.Node, real: ag.Node) -> ag.Node:
        fake = generator(z)
        loss = critic(fake).mean() - critic(real).mean()
        return loss + penalty * slope_penalty(critic, real, fake) if penalty else loss

    # Both losses pass through both networks. `params` says which one learns from each.
    judge = ag.compile(critic_loss, params=critic, seed=seed)
    forge = ag.compile(lambda z: -critic(generator(z)).mean(), params=generator)
    # Clipping or the penalty bounds the critic's slope, which makes its loss an estimate of the Wasserstein distance.
    critic_optimizer = RMSprop(critic, lr=1e-3, constraint=None if penalty else Clamp(-CLIP, CLIP))
    generator_optimizer = RMSprop(generator, lr=schedules.cosine(1e-3, steps))
    for _ in range(steps):
        for _ in range(CRITIC_STEPS):
            judge(noise(rng, BATCH), real_points(rng, BATCH))
            critic_optimizer.step()
        forge(noise(rng, BATCH))
        generator_optimizer.step()


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """How far points must move to turn one sample into the other, as seen from 90 directions."""
    angles = np.linspace(0, np.pi, 90, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    return float(np.abs(np.sort(a @ directions, axis=0) - np.sort(b @ directions, axis=0)).mean())


def share_by_mode(points: np.ndarray) -> np.ndarray:
    """For each Gaussian, the share of the points within three deviations of its centre."""
    return (np.linalg.norm(points[:, None] - CENTRES, axis=2) < 3 * SPREAD).mean(axis=0)


def draw(panels: dict[str, np.ndarray], path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("no picture: pip install matplotlib")
        return
    figure = Figure(figsize=(4 * len(panels), 4.2), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.scatter(*points.T, s=3, alpha=0.4, linewidths=0)
        axes.set(title=title, xlim=(-3, 3), ylim=(-3, 3), aspect="equal")
    figure.savefig(path)
    print(f"picture: {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=cli.count, default=3000, help="of the generator (default: %(default)s)"
    )
    parser.add_argument(
        "--penalty",
        type=cli.positive,
        metavar="WEIGHT",
        help="a gradient penalty instead of clipping; try 0.1",
    )
    parser.add_argument("--seed", type=cli.whole, default=0, help="(default: %(default)s)")
    parser.add_argument("--picture", metavar="FILE", default="wgan.png", help="(default: %(default)s)")
    options = parser.parse_args()

    nn.manual_seed(options.seed)
    rng = np.random.default_rng(options.seed)
    generator, critic = perceptron(NOISE, 2), perceptron(2, 1)
    generate = ag.compile(generator, training=False, grad=False)
    real, z = real_points(rng, 5000), noise(rng, 5000)
    before = generate(z)
    train(generator, critic, options.steps, options.penalty, rng, options.seed)
    after = generate(z)

    shares = share_by_mode(after)
    print(f"distance before training: {distance(before, real):.3f}")
    print(f"distance after training: {distance(after, real):.3f}")
    print(f"distance between two real samples: {distance(real_points(rng, 5000), real):.3f}")
    print(f"modes with at least 2% of the points: {np.sum(shares >= 0.02)} of {len(CENTRES)}")
    print(f"points at a mode: {shares.sum():.0%}")
    draw({"real": real, "generated, before training": before, "generated, after": after}, options.picture)


if __name__ == "__main__":
    cli.run(main)
