"""A checkpoint's contents as text, for `python -m nn inspect`."""

import math
import reprlib
from collections.abc import Iterator, Sequence

from nn.checkpoint.errors import prefixed, printable, some
from nn.checkpoint.extras import METADATA_KEY, Extras
from nn.checkpoint.reader import Checkpoint
from storage.backend import readable_size


def tensor_table(tensors: Sequence[tuple[str, tuple[int, ...], str, int]], kind: str) -> Iterator[str]:
    """A line for each tensor's name, shape, type and bytes, and then the totals of this `kind` of file."""
    rows = [("name", "shape", "dtype", "size")]
    rows += [
        (printable(name) or '""', str(shape), dtype, readable_size(n)) for name, shape, dtype, n in tensors
    ]
    widths = [min(80, max(map(len, column))) for column in zip(*rows, strict=True)]
    for name, sizes, dtype, size in rows:
        yield f"{name:<{widths[0]}}  {sizes:<{widths[1]}}  {dtype:<{widths[2]}}  {size:>{widths[3]}}"
    elements = sum(math.prod(shape) for _, shape, _, nbytes in tensors if nbytes)
    yield ""
    yield (
        f"{kind}: {len(tensors):,} tensor{'' if len(tensors) == 1 else 's'}, {elements:,} elements, "
        f"{readable_size(sum(nbytes for *_, nbytes in tensors))}"
    )


def listing(checkpoint: Checkpoint) -> Iterator[str]:
    contents = checkpoint._contents
    with prefixed(checkpoint.path):
        extras = Extras.from_metadata(contents.metadata)
    infos = {name: checkpoint.info(name) for name in checkpoint}
    yield from tensor_table(
        [(name, x.shape, x.dtype, x.nbytes) for name, x in infos.items()], contents.format
    )
    notes = [f"tied: {alias} is {name}" for alias, name in extras.tied.items()]
    notes += [f"stored table: {n} is {t.table!r} at version {t.version}" for n, t in extras.tables.items()]
    if contents.groups:
        notes.append(f"keys: {some(sorted(contents.groups, key=lambda group: group.count('.')))}")
    for key, value in contents.metadata.items():
        if key != METADATA_KEY:
            # Python refuses to print a very long integer.
            huge = isinstance(value, int) and value.bit_length() > 256
            notes.append(f"metadata: {key} = {'...' if huge else reprlib.repr(value)}")
    if contents.stand_ins:
        notes.append(
            f"named in the pickle, never imported or called: {some(dict.fromkeys(contents.stand_ins), 20)}"
        )
    yield from map(printable, notes)
