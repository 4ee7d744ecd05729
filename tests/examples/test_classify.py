import re

import numpy as np
import pytest

import storage
from common import stdlib
from nn.text import NGrams

TINY = """text,label
I love this film,good
"great, really great",good
what a lovely story,good
I hate this film,bad
"awful, really awful",bad
what a dull story,bad
"""


@pytest.fixture
def classify(example_here, tmp_path):
    (tmp_path / "tiny.csv").write_text(TINY)
    return lambda *arguments: example_here("classify", *arguments)


def guesses(printed):
    return re.findall(r"^(.+)\t[\d.]+$", printed, re.MULTILINE)


def rows(path):
    with storage.Store(path, readonly=True) as store:
        table = store.table("ngrams")
        return table.get(np.sort(table.keys()))


def test_banking77_from_two_threads_and_then_from_a_new_process(classify, example, figure, data):
    train, test = data / "banking77" / "train.csv", data / "banking77" / "test.csv"
    printed = classify("--train", train, "--test", test, "--threads", 2, "--store", "db")
    assert figure(printed, "test accuracy") >= 0.9
    assert re.search(r"[\d,]+ examples per second", printed)
    again = example("classify", "--store", "db", "--test", test, "--predict", "My new card has not arrived")
    assert figure(again, "test accuracy") == figure(printed, "test accuracy")
    assert guesses(again) == ["card_arrival"]


def test_the_demo_beats_its_baseline(classify, figure):
    printed = classify()
    assert figure(printed, "test accuracy") > figure(printed, "majority baseline") + 0.15


def test_the_demo_tests_on_lines_that_it_never_saw():
    (train_lines, train_labels), (test_lines, test_labels) = stdlib.labelled_lines()
    assert set(train_lines).isdisjoint(test_lines)
    assert set(train_labels) == set(test_labels) >= {"asyncio", "email", "xml"}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_six_texts_are_enough(classify, mode):
    printed = classify("--train", "tiny.csv", "--mode", mode, "--predict", "LOVELY!", "--predict", "so dull")
    assert guesses(printed) == ["good", "bad"]
    assert "accuracy" not in printed


def test_without_a_test_file_a_tenth_is_held_out(classify, figure, tmp_path):
    lines = [f"{word} {i};{word[0]}" for word in ("red", "green") for i in range(100)]
    (tmp_path / "colours.csv").write_text("\n".join(["Phrase;Kind", *lines, "blue;b"]))
    printed = classify("--train", "colours.csv", "--text-column", "phrase", "--label-column", "kind")
    assert "181 texts with 3 labels, and 20 to test" in printed
    assert figure(printed, "test accuracy") == 1


def test_a_stopped_run_resumes_to_the_same_bits(classify, tmp_path, monkeypatch):
    classify("--train", "tiny.csv", "--store", "unbroken")
    take, calls = NGrams.take, iter(range(1000))

    def failing(*arguments, **options):
        if next(calls) == 21:
            raise OSError("the power failed")
        return take(*arguments, **options)

    monkeypatch.setattr(NGrams, "take", failing)
    with pytest.raises(SystemExit, match="the power failed"):
        classify("--train", "tiny.csv", "--store", "broken")
    assert not np.array_equal(rows(tmp_path / "broken"), rows(tmp_path / "unbroken"))
    classify("--train", "tiny.csv", "--store", "broken")
    assert "has finished" in classify("--train", "tiny.csv", "--store", "broken")
    np.testing.assert_array_equal(rows(tmp_path / "broken"), rows(tmp_path / "unbroken"))


def test_other_texts_train_further_and_other_labels_are_refused(classify, tmp_path):
    classify("--train", "tiny.csv", "--store", "db")
    (tmp_path / "more.csv").write_text("text,label\nsplendid,good\nwretched,bad\n")
    asked = ["--predict=splendid", "--predict=wretched", "--predict=I love it", "--predict=I hate it"]
    printed = classify("--train", "more.csv", "--store", "db", *asked)
    assert "going on from the model" in printed
    assert guesses(printed) == ["good", "bad"] * 2

    before = rows(tmp_path / "db")
    (tmp_path / "other.csv").write_text("text,label\nfine,good\nso so,middling\n")
    with pytest.raises(SystemExit, match="without the label 'middling'; choose another store"):
        classify("--train", "other.csv", "--store", "db")
    with pytest.raises(SystemExit, match="dim=64, but dim=8"):
        classify("--train", "more.csv", "--store", "db", "--dim", 8)
    assert "never saw: 1, such as 'middling'" in classify("--store", "db", "--test", "other.csv")
    np.testing.assert_array_equal(rows(tmp_path / "db"), before)


def test_faults_are_named_and_leave_no_store(classify, tmp_path, capsys):
    (tmp_path / "one.csv").write_text("text,label\na,x\nb,x\n")
    storage.Store(tmp_path / "empty").close()
    with storage.Store(tmp_path / "foreign") as store:
        store.table("labels", dim=1).put(["a"], [[0]])
        store.table("ngrams", dim=4)
    for arguments, message in {
        "--train absent.csv --store db": "absent.csv: No such file",
        "--train tiny.csv --test absent.csv --store db": "absent.csv: No such file",
        "--train tiny.csv --label-column intent --store db": "no row names the columns 'text' and 'intent'",
        "--train one.csv": "needs two labels",
        "--predict hello --store db": "no store at .*db",
        "--predict hello --store empty": "holds no classifier",
        "--predict hello --store foreign": "no entry of the read-only store",
    }.items():
        with pytest.raises(SystemExit, match=f"classify.py: error: .*{message}"):
            classify(*arguments.split())
    assert not (tmp_path / "db").exists()
    for arguments, message in {"--predict hello": "need a model", "--threads 0": "at least 1"}.items():
        with pytest.raises(SystemExit):
            classify(*arguments.split())
        assert message in capsys.readouterr().err


def test_a_guess_is_right_if_it_is_any_of_several_labels(classify, figure, tmp_path):
    (tmp_path / "train.txt").write_text("__label__a __label__b red\n__label__c blue\n" * 8)
    (tmp_path / "test.txt").write_text(
        "__label__b __label__a red\n__label__a __label__c blue\n__label__c red\n"
    )
    printed = classify("--train", "train.txt", "--test", "test.txt")
    assert "16 texts with 3 labels, and 3 to test" in printed
    assert figure(printed, "test accuracy") == 0.6667


def test_several_labels_in_a_cell_weights_and_the_best_few(classify, tmp_path):
    rows = "red and blue,r|b,1\nred,r,1\nblue,b,1\nnone,,1\ngreen,g,9\ngreen,r,0\n" * 8
    (tmp_path / "train.csv").write_text("text,tags,count\n" + rows)
    columns = (
        "--label-column tags --label-separator | --weight-column count --char-ngrams 2 3 --word-ngrams 1"
    )
    classify("--train", "train.csv", "--store", "db", *columns.split())

    def labels(*arguments):
        return classify("--store", "db", *arguments).splitlines()[-1].split("\t")[::2]

    assert sorted(labels("--predict", "red and blue", "--threshold", 0.5)) == ["b", "r"]
    assert (
        labels("--predict", "green", "--threshold", 0.5)
        == labels("--predict", "green", "--top", 2)[:1]
        == ["g"]
    )
    with pytest.raises(SystemExit, match="line 2: .*'red and blue'"):
        classify("--train", "train.csv", "--label-column", "tags", "--text-column", 3, "--weight-column", 1)


def test_a_large_file_has_fewer_of_its_texts_held_out(monkeypatch):
    import classify

    monkeypatch.setattr(classify, "MOST_HELD_OUT", 50)
    rows, test = [(str(n), "ab"[n % 2]) for n in range(3000)], []
    train = list(classify.hold_out(rows, test))
    assert 25 <= len(test) <= 50 and sorted(train + test) == sorted(rows)


def test_a_text_may_be_a_whole_article(example, tmp_path):
    (tmp_path / "long.csv").write_text(TINY + "lovely " * 30_000 + ",good\n")
    assert "7 texts" in example("classify", "--train", tmp_path / "long.csv", "--epochs", 1)
