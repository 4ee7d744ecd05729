"""JSON from a file, within the limits."""

import json
import re
from collections import Counter
from typing import Any

from storage.inputs import limits
from storage.inputs.errors import FileError, parsing
from storage.inputs.files import File

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.DOTALL)


def looks_like_json(head: bytes) -> bool:
    return head.decode(json.detect_encoding(head), "replace").lstrip().startswith("{")


def read_json(file: File, start: int, size: int, what: str) -> dict[str, Any]:
    if size > limits.DESCRIPTION_BYTES:
        raise FileError(f"{what} declares {size:,} bytes; the limit is {limits.DESCRIPTION_BYTES:,}")
    data = file.read(start, size)
    with parsing(what):
        return parse_object(data.decode(json.detect_encoding(data)), what)


def parse_object(text: str, what: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise FileError(f"{what} has the key {repeated!r} twice")
        return result

    depth = containers = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        containers += first in "[{"
        if depth > limits.NESTING:
            raise FileError(f"{what} is nested more than the limit of {limits.NESTING} deep")
        if containers > limits.CONTAINERS:
            raise FileError(f"{what} has more than the limit of {limits.CONTAINERS:,} containers")
    with parsing(what):
        result = json.loads(text, object_pairs_hook=without_repeats)
    if not isinstance(result, dict):
        raise FileError(f"{what} is not a JSON object")
    return result
