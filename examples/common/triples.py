"""The facts of a knowledge graph, from a file or made up."""

from typing import Any

import numpy as np

import storage
from common import files
from common.text import open_text

Triple = tuple[str, str, str]  # A head, a relation and a tail.

_TITLES = (["head", "subject"], ["relation", "predicate"], ["tail", "object"])


def read_triples(path: str, encoding: str | None = None, **options: Any) -> list[Triple]:
    """Without repeats. Unless a header names the columns, they are the first three. `options` are `CsvReader`'s."""
    with open_text(path, encoding) as file:
        columns = storage.CsvColumns(file, [None] * 3, _TITLES, in_order=True, **options)
        triples = list(columns.read(lambda *cells: tuple(map(files.name, cells))))
        if not columns.reader.has_header and options.get("header") is None:
            _, relations, tails = zip(*triples, strict=True)
            if len(set(relations)) > 2 * len(set(tails)):
                raise ValueError(
                    "it has far more relations than tails; name head, relation and tail in a header, "
                    "or give --no-header if they are in that order"
                )
            is_unique = all(sum(name in triple for triple in triples) == 1 for name in triples[0])
            if is_unique and len(triples) > 2 * len(set(relations)):
                raise ValueError(
                    f"the first row, {triples[0]}, may be a header; give --header or --no-header"
                )
    return list(dict.fromkeys(triples))


def made_up_triples(families: int = 150) -> list[Triple]:
    """Couples, their children, and the town that each family lives in. Most facts follow from others."""
    rng, triples = np.random.default_rng(0), []
    for family in range(families):
        parents = [f"parent-{family}-{k}" for k in range(2)]
        children = [f"child-{family}-{k}" for k in range(rng.integers(2, 5))]
        town = f"town-{rng.integers(20)}"
        triples += [(a, "married to", b) for a, b in (parents, parents[::-1])]
        triples += [(a, "parent of", b) for a in parents for b in children]
        triples += [(a, "sibling of", b) for a in children for b in children if a != b]
        triples += [(a, "lives in", town) for a in parents + children]
    return triples
