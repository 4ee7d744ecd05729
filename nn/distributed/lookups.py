"""Fetching rows from the ranks that own them."""

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

import storage
from nn.core.table_param import TableParam
from nn.distributed import exchange
from nn.distributed import keys as wire
from nn.distributed.communicator import Communicator
from nn.distributed.parcels import Parcel
from storage.backend import KeyList, access

Fetched = tuple[np.ndarray, np.ndarray]  # Rows, and which of them are present.


@dataclasses.dataclass
class _Request:
    server: int
    entry: TableParam
    keys: KeyList
    create: bool
    answer: Fetched | None = None

    @property
    def group(self) -> Hashable:
        return self.entry, self.create, isinstance(self.keys, list)

    def order(self, group: list["_Request"], ranks: int) -> "_Order":
        return _Order(group, ranks)


def ask(communicator: Communicator, server: int, entry: TableParam, keys: KeyList, create: bool) -> Fetched:
    exchange.current(communicator, entry._label).ask(request := _Request(server, entry, keys, create))
    assert request.answer is not None
    return request.answer


def serve(shard: storage.Store, question: list[np.ndarray]) -> Parcel:
    create, name, numbers, text = question
    open_table = shard.table(wire.decode(name))._open_table
    return access.fetch(open_table, open_table.as_keys(wire.arrived(numbers, text)), bool(create[0]))


def _distinct(parts: list[Any]) -> tuple[KeyList, np.ndarray]:
    """The keys of all parts without repeats, and the place of each key among them."""
    if not isinstance(parts[0], list):
        return np.unique(np.concatenate(parts), return_inverse=True)
    keys = list(itertools.chain(*parts))
    places = dict(zip(dict.fromkeys(keys), itertools.count()))
    return list(places), np.fromiter(map(places.__getitem__, keys), np.int64, len(keys))


class _Order:
    """What several threads want from one table, with each key once."""

    def __init__(self, requests: list[_Request], ranks: int) -> None:
        first, self._requests = requests[0], requests
        self._entry, keys, self._places = first.entry, first.keys, None
        if len(requests) > 1:
            keys, self._places = _distinct([request.keys for request in requests])
        self._count, self._routes = len(keys), wire.route(keys, ranks)
        self.server = first.server
        self._head: list[np.ndarray] = [np.array([first.create]), wire.encode(first.entry.table.name)]

    def question(self, rank: int) -> Parcel:
        return self._head + self._routes[rank][1]

    def take(self, answers: list[list[np.ndarray]]) -> None:
        rows = np.empty((self._count, self._entry.table.dim), self._entry.dtype)
        present = np.empty(self._count, np.bool_)
        for (places, _), (values, flags) in zip(self._routes, answers, strict=True):
            rows[places] = values.view(rows.dtype).reshape(len(places), rows.shape[1])
            present[places] = flags
        if self._places is None:
            self._requests[0].answer = rows, present
            return
        start = 0
        for request in self._requests:
            own = self._places[start : start + len(request.keys)]
            request.answer = rows[own], present[own]
            start += len(own)
