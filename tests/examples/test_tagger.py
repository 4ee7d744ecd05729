import re

import numpy as np
import pytest

from common.conllu import Sentence, read_conllu


def conllu(*sentences):
    """Each sentence is written as "word/TAG word/TAG"."""
    lines = []
    for sentence in sentences:
        pairs = (token.rsplit("/", 1) for token in sentence.split(" "))
        lines += [
            "# a comment",
            *(f"{k}\t{word}\t_\t{tag}" + "\t_" * 6 for k, (word, tag) in enumerate(pairs, 1)),
            "",
        ]
    return "\n".join(lines) + "\n"


SAMPLE = conllu('"/PUNCT Café/NOUN #/SYM', "_/SYM ’s/PART")
EXPECTED = [Sentence(['"', "Café", "#"], ["PUNCT", "NOUN", "SYM"]), Sentence(["_", "’s"], ["SYM", "PART"])]


def read(tmp_path, content):
    path = tmp_path / "sample.conllu"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_conllu(str(path))


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.rstrip(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", " \t\n\n"),
        SAMPLE.replace("\n\n# a comment", ""),
        SAMPLE.replace("\n#", "\n\ufeff#"),
        SAMPLE.expandtabs(),
        SAMPLE.replace("é", "e\u0301"),
        SAMPLE.replace("\n2\t", "\n2-3\tdon't" + "\t_" * 8 + "\n1.1\tgone" + "\t_" * 8 + "\n2\t"),
        '# global.columns = UPOS ID FORM\nPUNCT\t1\t"\nNOUN\t2\tCafé\nSYM\t3\t#\n\nSYM\t1\t_\nPART\t2\t’s\n',
        '# global.columns = FORM UPOS\n"\tPUNCT\nCafé\tNOUN\n#\tSYM\n\n# a comment\n_\tSYM\n’s\tPART\n',
    ],
    ids=range(12),
)
def test_files_as_people_save_them_read_alike(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# only a comment\n", "has no sentences"),
        ("# global.columns = ID FORM\n", "line 1: global.columns has no UPOS"),
        ("word,tag\n", "line 1: expected the 10 tab-separated columns"),
        (SAMPLE.replace("3\t#", "4\t#"), "line 4: expected the id 3, found '4'"),
        (SAMPLE.replace("NOUN", "_"), "line 3: the word 'Café' has no UPOS tag"),
        (SAMPLE.replace("Café", ""), "line 3: the word, in column 2, is empty"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_the_english_treebank_has_its_published_size(data):
    sentences = read_conllu(str(data / "ud-english-ewt" / "en_ewt-ud-train.conllu"))
    assert len(sentences) == 12543
    assert len({tag for sentence in sentences for tag in sentence.tags}) == 17


def test_it_learns_context_and_endings_and_tags_from_the_store(example, tmp_path):
    rng = np.random.default_rng(0)

    def sentence():
        stem = "".join(rng.choice(list("bcdfgaeiou"), 5))
        phrases = ["the/DET can/NOUN", "we/PRON can/AUX", f"{stem}ly/ADV", f"{stem}ing/VERB"]
        return " ".join(rng.choice(phrases, rng.integers(1, 5)))

    for name, count in (("train", 600), ("dev", 30), ("test", 30)):
        (tmp_path / name).write_text(conllu(*(sentence() for _ in range(count))))
    command = "--train train --dev dev --test test --store db --epochs 8 --threads 2 --quiet"
    printed = example("tagger", *command.split())
    assert float(re.search(r"test accuracy: (.*)", printed)[1]) > 0.98
    tagged = example("tagger", "--store", "db", "--predict", "we can zzzly the can zzzing")
    assert tagged == "we/PRON can/AUX zzzly/ADV the/DET can/NOUN zzzing/VERB\n"


def test_without_files_it_says_what_to_give(example):
    assert "give --train with a CoNLL-U file" in example("tagger", status=2)
