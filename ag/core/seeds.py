"""Seeds, and the keys of their random streams."""

import operator
import os


def stream_key(seed: int, stream: int) -> int:
    """The key of one of a seed's random streams. Operators mix it further."""
    return (seed * 0x9E3779B97F4A7C15 + stream * 0xD1B54A32D192ED03 + 2**63) % 2**64 - 2**63


def check_seed(seed: int | None) -> int:
    return int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)
