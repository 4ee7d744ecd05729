"""Four programs as PyTorch's users write them. Each class is made once from `torch` and once from `ag` and `nn`.

The lines that differ say `if ours`, and docs/pytorch.md explains the differences.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import ag
import nn
from tests.ag.harness import assert_close

pytestmark = pytest.mark.filterwarnings("error", "ignore:enable_nested_tensor", "ignore:Sparse")

# PyTorch's functional holds both operators and losses.
FUNCTIONAL = SimpleNamespace(
    **{name: getattr(package, name) for package in (ag, nn) for name in package.__all__}
)


def twins(torch, program):
    torch.manual_seed(0)
    ours, theirs = program(ag, nn, FUNCTIONAL, True), program(torch, torch.nn, torch.nn.functional, False)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return ours, theirs.eval()


def assert_agree(torch, ours, theirs, loss, *arrays):
    """The value and the gradients of `loss(model, *arrays)`, without dropout."""
    found = ag.compile(lambda *nodes: loss(ours, *nodes), training=False)(*arrays)
    expected = loss(theirs, *map(torch.tensor, arrays))
    expected.backward()
    assert_close(np.asarray(found), expected.detach().numpy())
    for name, tensor in theirs.named_parameters():
        assert_close(ours.get_parameter(name).grad, tensor.grad.numpy())
    ours.zero_grad()


def train(model, loss, steps, *arrays, lr=0.01):
    step, optimizer, losses = ag.compile(loss, seed=0), nn.optim.Adam(model.parameters(), lr=lr), []
    for _ in range(steps):
        losses.append(step(*arrays))
        optimizer.step()
    return losses


def vae(torch, nn, F, ours):
    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 8))
            self.decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 12))

        def forward(self, x, sample=True):
            mu, logvar = self.encoder(x.view(-1, 12)).chunk(2, dim=1)
            std = torch.exp(0.5 * logvar)
            z = mu + torch.randn_like(std) * std if sample else mu
            error = F.binary_cross_entropy_with_logits(self.decoder(z), x.view(-1, 12), reduction="sum")
            return (error - 0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())) / x.size(0)

        def generate(self, n, device):
            return torch.bernoulli(torch.sigmoid(self.decoder(torch.randn(n, 4, device=device))))

    return VAE()


def test_a_variational_autoencoder(torch, rng):
    patterns = rng.integers(2, size=(2, 3, 4)).astype(np.float32)
    images, (ours, theirs) = np.repeat(patterns, 32, 0), twins(torch, vae)
    assert_agree(torch, ours, theirs, lambda model, x: model(x, sample=False), images)
    train(ours, ours, 400, images)
    drawn = ours.generate(500, ag.Graph(training=False, seed=0)).value
    shares = (drawn[:, None] == patterns.reshape(2, 12)).all(-1).mean(0)
    assert shares.min() > 0.3


def actor_critic(torch, nn, F, ours):
    class ActorCritic(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(3, 16)
            self.heads = nn.ModuleDict({"actor": nn.Linear(16, 3), "critic": nn.Linear(16, 1)})

        def forward(self, state):
            h = F.relu(self.body(state))
            return F.log_softmax(self.heads["actor"](h), dim=-1), self.heads["critic"](h).squeeze(-1)

        def act(self, state):
            return torch.multinomial(self(state)[0].exp(), 1)  # In place of torch.distributions.Categorical.

        def loss(self, state, action, reward):
            log_probs, value = self(state)
            advantage = reward - value.detach()
            return -(log_probs.gather(1, action).squeeze(1) * advantage).mean() + F.smooth_l1_loss(
                value, reward
            )

    return ActorCritic()


def test_an_actor_critic(torch, rng):
    best, (ours, theirs) = rng.integers(3, size=64), twins(torch, actor_critic)
    states = np.eye(3, dtype=np.float32)[best]
    act, learn = ag.compile(ours.act, grad=False, seed=0), ag.compile(ours.loss)

    def play():
        actions = act(states)
        return states, actions, (actions[:, 0] == best).astype(np.float32)

    assert_agree(torch, ours, theirs, lambda model, *episode: model.loss(*episode), *play())
    optimizer = nn.optim.Adam(ours.parameters(), lr=0.03, amsgrad=True)
    for _ in range(100):
        learn(*play())
        optimizer.step()
    assert play()[2].mean() > 0.9


GROUPS = np.arange(40) // 20
LINKS = np.random.default_rng(0).random((40, 40)) < np.where(GROUPS[:, None] == GROUPS, 0.3, 0.01)
LINKS |= LINKS.T | np.eye(40, dtype=bool)


def graph_network(torch, nn, F, ours):
    class GCN(nn.Module):
        """One layer multiplies by a fixed sparse matrix, and one passes messages along a list of edges."""

        def __init__(self, adjacency):
            super().__init__()
            self.adjacency = (
                scipy.sparse.csr_array(adjacency) if ours else torch.tensor(adjacency).to_sparse()
            )
            self.layers = nn.ModuleList([nn.Linear(40, 8, bias=False), nn.Linear(8, 2, bias=False)])
            self.bias = nn.Parameter(torch.zeros(2))

        def forward(self, x, edges):
            x = F.relu(torch.mm(self.adjacency, self.layers[0](x)))
            x = self.layers[1](F.dropout(x, 0.2, training=x.graph.training if ours else self.training))
            row, col = edges
            scale = x.new_zeros(x.size(0)).scatter_add(0, col, x.new_ones(col.size(0))).pow(-0.5)
            messages = (scale[row] * scale[col]).view(-1, 1) * x[row]
            return torch.zeros_like(x).index_add(0, col, messages) + self.bias

        def loss(self, x, edges, known, labels):
            return F.nll_loss(F.log_softmax(self(x, edges), dim=1)[known], labels)

    return GCN((LINKS / LINKS.sum(1, keepdims=True)).astype(np.float32))


def test_a_graph_convolution_network(torch):
    ours, theirs = twins(torch, graph_network)
    x, edges, known = np.eye(40, dtype=np.float32), np.array(LINKS.nonzero()), np.array([0, 1, 38, 39])
    assert_agree(torch, ours, theirs, lambda model, *data: model.loss(*data), x, edges, known, GROUPS[known])
    train(ours, ours.loss, 60, x, edges, known, GROUPS[known])
    assert (ag.compile(ours, training=False, grad=False)(x, edges).argmax(1) == GROUPS).all()


PAD, START = 0, 1


def translator(torch, nn, F, ours):
    class Translator(nn.Module):
        def __init__(self, words=8, d_model=32):
            super().__init__()
            self.source, self.target = nn.Embedding(words, d_model), nn.Embedding(words, d_model)
            waves = torch.tensor(np.sin(np.outer(range(4), np.geomspace(3, 0.1, d_model)), dtype=np.float32))
            if ours:
                self.positions = nn.Buffer(waves)
            else:
                self.register_buffer("positions", waves)
            self.transformer = nn.Transformer(d_model, 2, 1, 1, 32, dropout=0.05, batch_first=True)
            self.generator = nn.Linear(d_model, words)
            self.criterion = nn.CrossEntropyLoss(ignore_index=PAD)

        def embed(self, table, tokens):
            positions = tokens.graph.wrap(self.positions) if ours else self.positions
            return table(tokens) + 2 * positions[: tokens.size(1)]

        def forward(self, src, tgt):
            future = nn.Transformer.generate_square_subsequent_mask(tgt.size(1), device=tgt.device)
            out = self.transformer(
                self.embed(self.source, src),
                self.embed(self.target, tgt),
                tgt_mask=future,
                src_key_padding_mask=src == PAD,
                memory_key_padding_mask=src == PAD,
            )
            return self.generator(out)

        def loss(self, src, tgt):
            logits = self(src, tgt[:, :-1])
            return self.criterion(logits.reshape(-1, logits.shape[-1]), tgt[:, 1:].reshape(-1))

        def translate(self, src):
            out = src.new_full((src.size(0), 1), START)
            for _ in range(src.size(1)):
                out = torch.cat([out, self(src, out)[:, -1].argmax(-1, keepdim=True)], dim=1)
            return out

    return Translator()


def test_a_translation_transformer(torch, rng):
    src = rng.integers(2, 8, size=(96, 3))
    src[::4, -1] = PAD
    tgt = np.hstack([np.full((96, 1), START), np.where(src == PAD, PAD, 9 - src)])
    ours, theirs = twins(torch, translator)
    assert_agree(torch, ours, theirs, lambda model, *pair: model.loss(*pair), src, tgt)
    train(ours, ours.loss, 150, src[:80], tgt[:80])
    translated = ag.compile(ours.translate, training=False, grad=False)(src[80:])
    assert (translated == tgt[80:])[tgt[80:] != PAD].mean() > 0.95
