import argparse
import re
import tracemalloc

import char_lm
import numpy as np

import storage


def test_it_learns_a_text_and_continues_it_from_the_store(example, tmp_path):
    line = "abcdefghijklmnöpqrstuvwxyz. "  # No byte repeats, so how the threads interleave cannot matter.
    (tmp_path / "text").write_text(line * 200, "utf-8")
    printed = example("char_lm", "--text", "text", "--store", "db", "--steps", 50, "--quiet")
    assert float(re.search(r"bits per character: (.*)", printed)[1]) < 1
    written = example("char_lm", "--store", "db", "--steps", 0, "--prompt", "abc", "--temperature", 0.01)
    assert written.startswith(line)


def test_the_default_text_needs_no_download():
    assert b"\nimport " in char_lm.read(None).tobytes()


def test_a_short_text_is_refused(example, tmp_path):
    (tmp_path / "text").write_text("too short")
    assert "has 9 bytes" in example("char_lm", "--text", "text", status=1)


def test_a_store_without_a_model_is_refused(example, tmp_path):
    storage.Store(tmp_path / "db").close()
    assert "holds no character model" in example("char_lm", "--store", "db", "--steps", 0, status=1)


def test_memory_does_not_grow_with_the_steps(rng):
    model, text = char_lm.CharModel(), rng.integers(256, size=5000, dtype=np.uint8)

    def peak(steps):
        tracemalloc.start()
        try:
            char_lm.train(
                model, text, argparse.Namespace(steps=steps, lr=0.01, seed=0, threads=1, quiet=True)
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    char_lm.train(model, text, argparse.Namespace(steps=2, lr=0.01, seed=0, threads=1, quiet=True))
    assert peak(30) < peak(3) + 400_000  # Even one state for each step would be twice this.
