import hashlib
import unicodedata
from collections import Counter

import numpy as np
import pytest

from nn.text import NGrams


def bags(texts, keep=1.0, seed=0, **settings):
    keys, offsets = NGrams(texts, **settings).take(keep=keep, seed=seed)
    return [bag.tolist() for bag in np.split(keys, offsets[1:])]


@pytest.mark.parametrize("words, runs", [(2, None), (1, (1, 2)), (3, (3, 8)), (8, (0, 0))])
def test_keys_are_equal_just_where_ngrams_are(rng, words, runs):
    def spelled(text):
        split, (shortest, longest) = text.split(), runs or (4, 4)
        found = [(word,) for word in split]
        for word in map(" {} ".format, split):
            sizes = range(max(shortest, 1), longest + 1)
            found += [word[i : i + n] for n in sizes for i in range(len(word) - n + 1)]
        marked = ["", *split]
        found += [tuple(marked[i : i + n]) for n in range(2, words + 1) for i in range(len(marked) - n + 1)]
        return [each for each in found if each != " "] + [(marked[-1], "")] * (words > 1)

    texts = ["".join(rng.choice(list("aabé "), length)) for length in rng.integers(0, 20, 120)]
    ours = [Counter(bag) for bag in bags(texts, word_ngrams=words, char_ngrams=runs)]
    expected = [Counter(spelled(text)) for text in texts]
    assert [[(a & b).total() for a in ours] for b in ours] == [
        [(a & b).total() for a in expected] for b in expected
    ]


def test_a_key_repeats_no_more_than_it_may(rng):
    texts = ["".join(rng.choice(list("ab "), length)) for length in (0, 5, 50, 5000)]
    for whole, limited in zip(bags(texts), bags(texts, max_repeats=2), strict=True):
        assert Counter(limited) == {key: min(count, 2) for key, count in Counter(whole).items()}


@pytest.mark.parametrize("version, digest", [(1, "db8269afcd4394fe"), (2, "c9c29fcf0fa17294")])
def test_the_keys_of_a_version_never_change(version, digest):
    """It takes the characters of Unicode 3.2, which every release of Python folds alike."""
    known = [x for x in map(chr, range(0x10000)) if unicodedata.ucd_3_2_0.category(x) != "Cn"]
    keys, _ = NGrams([f"a{x}{x}bc d" for x in known], version=version).take()
    assert hashlib.sha256(keys.astype("<i8").tobytes()).hexdigest()[:16] == digest


def test_plain_words_keep_their_keys_of_the_first_version():
    texts = [
        "Où est ma carte?",
        "где моя карта",
        "我的卡 😀",
        "카드를 신청해요",
        "อาหารดีมาก",
        "मेरा कार्ड",
        "أين بطاقتي",
    ]
    assert bags(texts[:3]) == bags(texts[:3], version=1)
    assert all(
        set(old) < set(new) for old, new in zip(bags(texts[3:], version=1), bags(texts[3:]), strict=True)
    )


@pytest.mark.parametrize(
    "spellings",
    [
        ("card", "ca\xadrd", "\ufeffcard\u200f", "car\u200bd\u2060", "\u202acard\u202c", "card\0"),
        ("café", "cafe\u200d\u0301"),
        ("İSTANBUL IŞIK", "istanbul ışık", "I\u0307stanbul Işık"),
        ("❤️good", "❤ good"),
        ("كتاب", "كِتَابٌ", "كتـــاب"),
        ("שלום", "שָׁלוֹם"),
        ("میخواهم", "می\u200cخواهم"),
        ("м'яч", "мʼяч", "м’яч"),
        ("བོད་སྐད", "བོད སྐད"),
    ],
)
def test_spellings_of_one_text_have_the_same_keys(spellings):
    assert bags(spellings) == bags(spellings[:1]) * len(spellings)


def test_every_punctuation_mark_is_a_word():
    marks = [x for x in map(chr, range(0x10000)) if unicodedata.ucd_3_2_0.category(x)[0] == "P"]
    marks = [x for x in marks if unicodedata.category(x)[0] == "P" and unicodedata.is_normalized("NFKC", x)]
    assert bags([f"ab{x}cd" for x in marks]) == bags([f"ab {x} cd" for x in marks]) and len(marks) > 200


@pytest.mark.parametrize(
    "word, text", [("ดี", "อาหารดีมาก"), ("차", "차를"), ("ល្អ", "ម្ហូបល្អណាស់"), ("ດີ", "ອາຫານດີຫຼາຍ")]
)
def test_a_short_word_is_found_within_a_longer_one(word, text):
    alone, within, empty = map(set, bags([word, text, ""]))
    assert alone & within - empty


@pytest.mark.parametrize(
    "settings",
    [{"version": 3}, {"word_ngrams": 9}, {"char_ngrams": 4}, {"char_ngrams": (0, 3)}, {"max_repeats": 0}],
)
def test_wrong_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        NGrams(["a"], **settings)


def test_spelling_is_folded_and_every_script_is_split():
    assert bags(["I’M  at the CAFE\u0301!"]) == bags(["i ' m at the café !"])
    assert bags(["我的卡"]) == bags(["我 的 卡"])


def test_dropout_keeps_about_its_share_of_the_keys():
    texts = [f"text number {i}" for i in range(500)]
    whole, kept = bags(texts), bags(texts, keep=0.3, seed=1)
    assert all(set(some) <= set(every) for some, every in zip(kept, whole, strict=True))
    assert sum(map(len, kept)) / sum(map(len, whole)) == pytest.approx(0.3, abs=0.02)
    assert kept == bags(texts, keep=0.3, seed=1) != bags(texts, keep=0.3, seed=2)
