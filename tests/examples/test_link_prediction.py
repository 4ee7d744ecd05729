import argparse

import link_prediction as program
import numpy as np
import pytest

import ag
import storage
from common.triples import made_up_triples


@pytest.fixture
def link(example_here):
    return lambda *arguments: example_here("link_prediction", "--rank", 16, *arguments)


def test_the_made_up_facts_beat_the_baseline(link, figure):
    printed = link()
    assert figure(printed, "test MRR") > 0.7 > 0.2 > figure(printed, "baseline MRR")


def test_the_product_and_the_penalty_are_those_of_complex_numbers(rng):
    x, y = rng.normal(size=(2, 3, 8))
    a, b = (rows[:, :4] + 1j * rows[:, 4:] for rows in (x, y))
    g = ag.Graph()
    found = program.product(g.constant(x), g.constant(y)).value
    np.testing.assert_allclose(found[:, :4] + 1j * found[:, 4:], a * b)
    np.testing.assert_allclose(program.cubed_moduli(g.constant(x)).value, (abs(a) ** 3).sum(1))


def test_the_figures_are_those_of_ranking_every_entity(link, figure, tmp_path, rng):
    facts = [tuple(fact) for fact in rng.permutation(made_up_triples(12)).tolist()]
    held_out = [*facts[:40], ("007", "married to", "parent-0-0")]  # Training never sees this head.
    for name, part in {"train": facts[40:], "test": held_out}.items():
        (tmp_path / name).write_text("".join("\t".join(fact) + "\n" for fact in part))
    printed = link("train", "--test", "test", "--store", "db", "--epochs", 2)

    def vector(table, key):
        row = store.table(table).get([key], default=0)[0].astype(float)
        return row[:16] + 1j * row[16:]

    known, reciprocals = set(program.both_ways([*facts, *held_out])), []
    with storage.Store(tmp_path / "db", readonly=True) as store:
        rows = {key: vector("entities", key) for key in store.table("entities")}
        for h, r, t in program.both_ways(held_out):
            query = vector("entities", h) * vector("relations", r)
            scores = {
                x: np.vdot(row, query).real for x, row in rows.items() if x == t or (h, r, x) not in known
            }
            margins = np.array(list(scores.values())) - scores.get(t, 0)
            better, tied = (margins > 0).sum(), (margins == 0).sum()
            reciprocals.append(np.mean(1 / (better + np.arange(1, tied + 1))) if t in scores else 0)
    assert figure(printed, "test MRR") == pytest.approx(np.mean(reciprocals), abs=2e-4)


def test_a_held_out_fact_is_never_trained_on(tmp_path):
    (tmp_path / "train").write_text("a near b\nb near c\nc near a\n")
    (tmp_path / "test").write_text("b near c\na near c\n")
    train, held_out = program.read_all(
        argparse.Namespace(triples=tmp_path / "train", valid=None, test=tmp_path / "test")
    )
    assert train == [("a", "near", "b"), ("c", "near", "a")] and len(held_out["test"]) == 2


def test_it_predicts_only_new_tails_and_names_an_unknown_head(link, tmp_path):
    (tmp_path / "facts.csv").write_text("head,relation,tail\n01,near,02\n02,near,03\n03,near,01\n")
    tails = [line.split("\t")[1] for line in link("facts.csv", "--predict", "01", "near").splitlines()[2:]]
    assert sorted(tails) == ["01", "03"]
    with pytest.raises(SystemExit, match="none of the facts to train on has '1'"):
        link("facts.csv", "--predict", "1", "near")
