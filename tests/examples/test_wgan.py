def test_the_generator_learns_the_ring(example, tmp_path):
    printed = dict(line.split(": ") for line in example("wgan", "--steps", 1500).splitlines())
    assert float(printed["distance after training"]) < 0.2 < 1 < float(printed["distance before training"])
    assert printed["modes with at least 2% of the points"] == "8 of 8"
    assert (tmp_path / "wgan.png").read_bytes().startswith(b"\x89PNG")


def test_it_learns_with_a_gradient_penalty_too(example, figure):
    printed = example("wgan", "--steps", 1000, "--penalty", 0.1)
    assert figure(printed, "distance after training") < 0.2 and "8 of 8" in printed
