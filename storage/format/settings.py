"""What is fixed about a table when it is made."""

import dataclasses
import math
import numbers
import reprlib
import zlib
from typing import Any

import numpy as np

from storage.format.keys import flatten
from storage.format.layout import MAX_COUNT

MAX_DIM = 1 << 24
UNIFORM, NORMAL, ZEROS = range(3)
INITIALIZERS = {"uniform": UNIFORM, "normal": NORMAL, "zeros": ZEROS}
DTYPES = ("float32", "float64", "float16", "int8")


@dataclasses.dataclass(frozen=True)
class Settings:
    dim: int
    key_type: str | None
    dtype: str
    init: str
    init_scale: float
    seed: int
    padding_key: int | str | None
    admit_after: int
    unknown_key: int | str | None = None

    def __post_init__(self) -> None:
        if self.unknown_key is None:
            return
        if self.unknown_key == self.padding_key:
            raise ValueError(f"{self.unknown_key!r} cannot be both the padding key and the unknown key")
        if self.admit_after < 2:
            raise ValueError(
                "with an unknown_key, admit_after must be at least 2: the keys that await admission train its row"
            )


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if value < least or (most is not None and most < int(value)):
        bounds = f"at least {least:,}" if most is None else f"between {least:,} and {most:,}"
        raise ValueError(f"{name} must be {bounds}, got {reprlib.repr(value)}")
    return int(value)


def check_name(name: object, of: str = "table") -> None:
    if not isinstance(name, str):
        raise TypeError(f"a {of}'s name must be a str, got {reprlib.repr(name)}")
    if not name:
        raise ValueError(f"a {of}'s name cannot be empty")


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {reprlib.repr(value)}")
    return value


def checked(**options: Any) -> dict[str, Any]:
    """The options that were given, in their stored form."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, least, most in (("dim", 1, MAX_DIM), ("seed", 0, 2**64 - 1), ("admit_after", 0, MAX_COUNT)):
        if name in given:
            given[name] = whole_number(name, given[name], least, most)
    if given.get("admit_after") == 0:
        given["admit_after"] = 1
    if "key_type" in given:
        keys = given["key_type"]
        given["key_type"] = one_of(
            "key_type", keys.__name__ if keys is int or keys is str else keys, ("int", "str")
        )
    if "dtype" in given:
        given["dtype"] = one_of("dtype", np.dtype(given["dtype"]).name, DTYPES)
    if "init" in given:
        one_of("init", given["init"], tuple(INITIALIZERS))
    if "init_scale" in given:
        scale = given["init_scale"]
        if not isinstance(scale, numbers.Real) or not 0 <= float(scale) < math.inf:
            raise ValueError(f"init_scale must be a finite number that is not negative, got {scale!r}")
        given["init_scale"] = float(scale)
    for name in ("padding_key", "unknown_key"):
        if name in given:
            flat, shape = flatten(given[name])
            if shape:
                raise TypeError(f"{name} must be one key, got {reprlib.repr(given[name])}")
            kind = "str" if isinstance(flat, list) else "int"
            given[name] = str(flat[0]) if kind == "str" else int(flat[0])
            if given.setdefault("key_type", kind) != kind:
                raise TypeError(f"{name} {given[name]!r} does not suit {given['key_type']} keys")
    return given


def with_defaults(name: str, given: dict[str, Any]) -> Settings:
    defaults: dict[str, Any] = {
        "key_type": None,
        "dtype": "float32",
        "init": "uniform",
        "init_scale": 1 / given["dim"],
        # Two tables must not start with the same row for a key: users and items both count from 0.
        "seed": zlib.crc32(name.encode("utf-8", "surrogatepass")),
        "padding_key": None,
        "admit_after": 1,
    }
    return updated(Settings(dim=given["dim"], **defaults), given)


def updated(stored: Settings, given: dict[str, Any]) -> Settings:
    """An unknown key brings admission with it, unless that is given too."""
    least = 2 if "unknown_key" in given else 1
    return dataclasses.replace(stored, **{"admit_after": max(stored.admit_after, least), **given})
