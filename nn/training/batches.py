"""Shuffles and batches arrays."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ag.backend import as_array
from nn.training.ragged import flatten_bags

# So many batches are sorted by length together. More would make each epoch's batches much the same.
_POOL = 50


class Bags:
    """A column of `Batches` whose examples differ in length. It becomes flat keys and offsets, and any weights.

    Give one sequence of keys per example, such as a list column of Arrow or pandas, or flat keys with the offset at
    which each example starts. In place of keys there may be rows, such as the frames of a recording.

    `weights` have the form of the keys, and become a third array, for `per_sample_weights`. Examples may also be
    dicts from keys to weights.
    """

    _weights: np.ndarray | None = None

    def __init__(self, keys: Any, offsets: npt.ArrayLike | None = None, *, weights: Any = None) -> None:
        if offsets is None:
            keys, offsets, weights = flatten_bags(keys, weights)
        self._keys, starts = as_array(keys), as_array(offsets)
        if self._keys.ndim == 0 or starts.ndim != 1 or (starts.size and starts.dtype.kind != "i"):
            raise ValueError("Bags takes flat keys, and integer offsets with one axis")
        self._bounds = np.append(starts.astype(np.int64), len(self._keys))
        if self._bounds[0] != 0 or (np.diff(self._bounds) < 0).any():
            raise ValueError(f"offsets must start at 0 and rise to at most the {len(self._keys)} keys")
        if weights is not None:
            self._weights = _as_weights(weights, len(self._keys))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __repr__(self) -> str:
        weighted = "" if self._weights is None else " with weights"
        return f"<{type(self).__name__} of {len(self):,} examples and {len(self._keys):,} items{weighted}>"

    def _take(self, examples: np.ndarray) -> tuple[np.ndarray, ...]:
        starts = self._bounds[examples]
        lengths = self._bounds[examples + 1] - starts
        ends = lengths.cumsum()
        offsets = ends - lengths
        places = (starts - offsets).repeat(lengths) + np.arange(ends[-1])
        taken = _rows(self._keys, places), offsets
        return taken if self._weights is None else (*taken, self._weights[places])


def _as_weights(weights: Any, count: int) -> np.ndarray:
    array = as_array(weights)
    if array.shape != (count,) or (count and array.dtype.hasobject):
        raise ValueError(
            f"{count} keys need as many numbers as weights, got {array.dtype} of shape {array.shape}"
        )
    array = array.astype(np.float32)
    if not (finite := np.isfinite(array)).all():
        raise ValueError(f"weight {finite.argmin()} (from 0) is {array[finite.argmin()]}")
    return array


class Padded(Bags):
    """As `Bags`, but it becomes (batch, longest, ...) with `value` after each sequence's end, and the lengths."""

    def __init__(self, keys: Any, offsets: npt.ArrayLike | None = None, *, value: Any = 0) -> None:
        super().__init__(keys, offsets)
        if self._weights is not None:
            raise TypeError("Padded takes sequences, not dicts; give the keys and the weights as two columns")
        is_text = self._keys.dtype.kind in "OUST"
        if is_text != isinstance(value, str | bytes) and self._keys.size:
            raise TypeError(
                f"Padded: sequences of {self._keys.dtype} cannot be padded with {value!r}; pass value="
            )
        self._value = value
        self._dtype = np.result_type(
            self._keys, np.asarray(value) if isinstance(value, str | bytes) else value
        )

    def _take(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat, offsets = super()._take(examples)
        lengths = np.diff(offsets, append=len(flat))
        padded = np.full((len(examples), lengths.max(), *flat.shape[1:]), self._value, self._dtype)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = flat
        return padded, lengths


def _rows(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    # `take` is faster, but first copies all of an array that is not in C order, as that of a data frame is not.
    return x.take(places, 0) if x.flags.c_contiguous and x.flags.aligned else np.ascontiguousarray(x[places])


class Batches:
    """Tuples of `batch_size` examples from columns of one length: arrays, lists, `Bags` or `Padded`.

    A dict of columns, such as `dict(data_frame)`, gives a dict in its place. There `Bags` gives a tuple of its arrays.

    `batches(epoch)` gives one epoch, in an order that depends on `seed` and `epoch` alone, so that a resumed run
    sees what an unbroken one would. A Trainer calls it so. Plain iteration gives epoch 0, then 1, and so on.

    `group_by_length` puts examples of like length into a batch, by the first column of `Bags` or `Padded`. That saves
    padding. Without `shuffle` it sorts all the examples, the shortest first.
    """

    _sort_keys: np.ndarray | None = None

    def __init__(
        self,
        *columns: npt.ArrayLike | Bags | Mapping[Any, npt.ArrayLike | Bags],
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        group_by_length: bool = False,
    ) -> None:
        self._columns = [_column(k, x) for k, x in enumerate(columns)]
        lengths = [length for x in self._columns for length in _lengths(x)]
        if len(set(lengths)) != 1 or lengths[0] is None:
            raise ValueError(
                f"Batches needs one column or more, all of one length; got the lengths {lengths}"
            )
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self._count, self._size, self._shuffle, self._seed = lengths[0], batch_size, shuffle, seed % 2**64
        end = self._count - self._count % batch_size if drop_last else self._count
        self._starts = range(0, end, batch_size)
        self._next_epoch = 0
        if group_by_length:
            bags = next(_bags_in(self._columns), None)
            if bags is None:
                raise ValueError("group_by_length needs a column of nn.Bags or nn.Padded")
            self._sort_keys = np.diff(bags._bounds)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release kept an `itertools.count`, which Python 3.14 cannot pickle.
        if "_epochs" in state:
            self._next_epoch = next(state.pop("_epochs"))
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        order = "shuffled" if self._shuffle else "in order"
        return f"<Batches: {len(self):,} of {self._size:,} from {self._count:,} examples, {order}>"

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        return iter(self(epoch))

    def __call__(self, epoch: int) -> Sequence[tuple[Any, ...]]:
        order = np.arange(self._count)
        rng = np.random.default_rng([self._seed, epoch])
        if self._shuffle:
            rng.shuffle(order)
        if self._sort_keys is not None:
            order = self._grouped(order[: self._starts.stop], self._sort_keys, rng)
        return _Ordered(len(self), lambda k: self._batch(order, k))

    def _grouped(self, order: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self._shuffle:
            return order[np.argsort(lengths[order], kind="stable")]
        # The short batch stays last, with examples of any length.
        whole = len(order) - len(order) % self._size
        pools = np.arange(whole) // (_POOL * self._size)
        batches = order[np.lexsort((lengths[order[:whole]], pools))].reshape(-1, self._size)
        return np.append(rng.permutation(batches), order[whole:])

    def _batch(self, order: np.ndarray, k: int) -> tuple[Any, ...]:
        examples, batch = order[self._starts[k] : self._starts[k] + self._size], list[Any]()
        for x in self._columns:
            batch += _take(x, examples) if isinstance(x, Bags) else [_take(x, examples)]
        return tuple(batch)


def _column(name: Any, x: Any) -> Any:
    if isinstance(x, Mapping):
        return {key: _column(key, each) for key, each in x.items()}
    try:
        # Strings of a fixed width reach the kernels without a Python object for each.
        is_ready = isinstance(x, Bags) or (type(x) is np.ndarray and x.dtype.kind == "U")
        return x if is_ready else as_array(x)
    except (TypeError, ValueError) as error:
        error.args = (f"Batches: in column {name!r}, {error}",)
        if "different lengths" in str(error):
            error.add_note("nn.Bags(column) makes those keys and offsets.")
        raise


def _bags_in(columns: Iterable[Any]) -> Iterator[Bags]:
    for x in columns:
        if isinstance(x, dict):
            yield from _bags_in(x.values())
        elif isinstance(x, Bags):
            yield x


def _lengths(x: Any) -> list[int | None]:
    if isinstance(x, dict):
        return [length for each in x.values() for length in _lengths(each)]
    return [len(x) if isinstance(x, Bags) or x.ndim else None]


def _take(x: Any, examples: np.ndarray) -> Any:
    if isinstance(x, dict):
        return {key: _take(each, examples) for key, each in x.items()}
    return x._take(examples) if isinstance(x, Bags) else _rows(x, examples)


def is_shuffled(batches: object) -> bool:
    return isinstance(batches, Batches) and batches._shuffle


def is_fixed(batches: object) -> bool:
    """Whether an epoch's batches are known beforehand, so that no code of the user's runs when one is taken."""
    return type(batches) in (list, tuple, _Ordered)


class _Ordered(Sequence[tuple[Any, ...]]):
    """One epoch. A batch is made when it is asked for, so skipping some costs nothing."""

    def __init__(self, count: int, make: Callable[[int], tuple[Any, ...]]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return (
            list(map(self._make, range(self._count)[index]))
            if isinstance(index, slice)
            else self._make(index)
        )
