import pytest

from common.corpus import read_words

TOPICS = [[f"{topic}{i}" for i in range(8)] for topic in ("fruit", "outil", "зверь", "city")]


@pytest.fixture
def word2vec(example_here, tmp_path, rng):
    """Runs on a text whose paragraphs each keep to the words of one topic."""
    paragraphs = [" ".join(rng.choice(TOPICS[topic], 50)) + "." for topic in rng.integers(4, size=600)]
    (tmp_path / "text.txt").write_text("\n".join(paragraphs), "utf-16")
    return lambda *arguments: example_here("word2vec", "text.txt", *arguments)


def test_words_of_one_topic_become_neighbours(word2vec, figure):
    printed = word2vec("--threads", 2, "--store", "db", "--nearest", "Fruit0", "--nearest", "absent")
    assert figure(printed, "held-out text") > 0.2
    assert set(printed.split("fruit0: ")[1].split()[:7]) == set(TOPICS[0][1:])
    assert "absent: (unknown)" in printed
    again = word2vec("--store", "db")
    assert "has finished" in again
    assert figure(again, "held-out text") == figure(printed, "held-out text")


@pytest.mark.parity
def test_gensim_opens_the_export(word2vec, tmp_path):
    from gensim.models import KeyedVectors

    word2vec("--export", "out.vec", "--dim", 20)
    vectors = KeyedVectors.load_word2vec_format(tmp_path / "out.vec")
    assert vectors.vectors.shape == (32, 20)
    assert {word for word, _ in vectors.most_similar("зверь0", topn=7)} == set(TOPICS[2][1:])


def test_the_default_text_needs_no_file(example_here, figure):
    assert figure(example_here("word2vec", "--epochs", 1), "held-out text") > 0.2


def test_faults_are_named_before_training(word2vec, tmp_path):
    with pytest.raises(SystemExit, match="too little text"):
        word2vec("--min-count", 5000)
    with pytest.raises(SystemExit, match="no folder .*absent"):
        word2vec("--export", "absent/out.vec", "--store", "db")
    with pytest.raises(SystemExit, match="would overwrite the text"):
        word2vec("--export", "./text.txt")
    assert not (tmp_path / "db").exists()


def test_words_are_counted_across_pieces():
    words, text = read_words(["Don't st", "op, don’t STOP; हिन्दी rare stop हि", "न्दी"], min_count=2)
    assert words.tolist() == ["stop", "don't", "हिन्दी"]
    assert text.tolist() == [1, 0, 1, 0, 2, 0, 2]
