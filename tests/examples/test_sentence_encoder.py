import pytest


@pytest.mark.parity  # for its download
def test_ranks_by_meaning(example):
    lines = example("sentence_encoder").splitlines()
    assert "gone missing" in lines[1] and "weather" in lines[-1]


def test_needs_two_sentences(example):
    assert "at least one sentence" in example("sentence_encoder", "alone", status=2)
