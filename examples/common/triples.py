"""The facts of a knowledge graph, from a file or made up."""

import re
import warnings

import numpy as np

from common import files

Triple = tuple[str, str, str]  # A head, a relation and a tail.

_TITLES = (["head", "subject"], ["relation", "predicate"], ["tail", "object"])


def read_triples(path: str, encoding: str | None = None) -> list[Triple]:
    """Without repeats. Unless a header names the columns, they are the first three."""
    lines = files.read_lines(path, encoding)
    words = (set(re.findall(r"\w+", line.lower())) for line in lines[: files.MAX_TITLE_LINES])
    header = any(all(found.intersection(names) for names in _TITLES) for found in words)
    columns = [files.Column(names, files.name) for names in (_TITLES if header else (["1"], ["2"], ["3"]))]
    heads, relations, tails = files.parse_csv(path, lines, *columns, header=header)
    if len(set(relations)) > len(set(tails)):
        message = f"{path} has more relations than tails; its columns must be head, relation and tail"
        warnings.warn(message, stacklevel=1)
    return list(dict.fromkeys(zip(heads, relations, tails, strict=True)))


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
