"""Fetching rows from the ranks that own them: the questions, the answers, and handing those to the lookups.

An answer is a `Message` without sections. For each section of the question it then has the rows, and a byte for each
that says whether it is present.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from ag.backend import (
    IntegerMatrix,
    Integers,
    Native,
    Ref,
    Request,
    RequestHeader,
    Struct,
    address,
    address_of,
    data_of,
    pointer,
    words,
    zero_bytes,
)
from nn.distributed.communicator import Communicator
from nn.distributed.messages import (
    ASKING,
    QUESTION,
    Box,
    Load,
    Message,
    Outbox,
    Section,
    addresses_of,
    copy_words,
    count_keys,
    first_section,
    next_section,
    view_keys,
    whole_words,
    write,
)
from nn.sparse.kernels import fetch_ahead
from nn.sparse.sources import TableRows
from nn.sparse.state import LookupState
from storage import Table
from storage.backend import NativeTable, access, close_table, copy_sources, find_rows

_UNKNOWN_TABLE = 1 << 16  # Beside the statuses of a table's kernels.


class _Wanted(Struct):
    lookup: Ref[LookupState]
    name: int


class _Served(Struct):
    name: int
    table: Ref[NativeTable]


def _load_of(wanted: _Wanted, load: Load) -> Load:
    lookup = wanted.lookup
    load.kind, load.name, load.row_bytes, load.flag = QUESTION, wanted.name, lookup.row_bytes, lookup.create
    load.keys = Request.at(address_of(lookup.request))
    return load


@Native
def _ask(wanted: IntegerMatrix, loads: IntegerMatrix, boxes: IntegerMatrix, out: int, room: int) -> int:
    for k in range(len(wanted)):
        _load_of(_Wanted.of(wanted)[k], Load.of(loads)[k])
    return write(ASKING, Load.of(loads), len(wanted), Box.of(boxes), len(boxes), out, room)


def _answer_bytes(count: int, row_bytes: int) -> int:
    return whole_words(count * (row_bytes + 1))


@Native
def _measure(questions: Integers, boxes: IntegerMatrix, out: int, room: int) -> int:
    """Lays out an answer to each question whose address is not 0, as `messages.write` would."""
    total = 0
    for rank in range(len(boxes)):
        box, question = Box.of(boxes)[rank], Message.at(questions[rank])
        box.start, box.size = out + total, Message.SIZE + whole_words(box.note_bytes)
        if total + box.size <= room:
            zero_bytes(box.start, Message.SIZE)
            Message.at(box.start).note_bytes = box.note_bytes
        if question and question.kind == ASKING:
            section = first_section(question)
            for _ in range(question.section_count):
                box.size += _answer_bytes(section.key_count, section.row_bytes)
                section = next_section(section)
        total += box.size
    return total


def _answer_section(section: Section, table: NativeTable, request: Request, out: int) -> int:
    status = find_rows(table, request, section.flag)
    if status:
        return status
    count, size, sources = section.key_count, section.row_bytes, request.sources
    present = pointer(out + count * size, np.uint8)
    for i in range(count):
        fetch_ahead(sources[min(i + 16, count - 1)], size)
        if sources[i] and not table.decoding:
            copy_words(out + i * size, sources[i], size)
        else:
            copy_sources(request, i, i + 1, out, size, table.decoding)
        present[i] = sources[i] != 0
    return close_table(table)


@Native
def _answer(
    question: Message, answer: Message, served: IntegerMatrix, request: Request, scratch: Integers
) -> tuple[int, int]:
    """Goes on where it has stopped. Returns a status, with the name of the table that is its cause."""
    section, out = first_section(question), address_of(first_section(answer))
    for _ in range(question.section_count):
        if not section.is_answered:
            k = 0
            while k < len(served) and _Served.of(served)[k].name != section.name:
                k += 1
            if k == len(served):
                return _UNKNOWN_TABLE, section.name
            zero_bytes(request, RequestHeader.SIZE)
            view_keys(request, section)
            request.slots = words(address_of(data_of(scratch)))
            request.sources = request.slots + section.key_count
            status = _answer_section(section, _Served.of(served)[k].table, request, out)
            if status:
                return status, section.name
            section.is_answered = 1
        out += _answer_bytes(section.key_count, section.row_bytes)
        section = next_section(section)
    return 0, 0


@Native
def _supply(wanted: IntegerMatrix, answers: Integers, boxes: IntegerMatrix) -> None:
    """Makes the lookups' sources point into the answers."""
    load = Load.on_stack()
    for rank in range(len(boxes)):
        Box.of(boxes)[rank].start = address_of(first_section(Message.at(answers[rank])))
    for k in range(len(wanted)):
        count_keys(_load_of(_Wanted.of(wanted)[k], load), Box.of(boxes), len(boxes))
        keys, size = load.keys, load.row_bytes
        for rank in range(len(boxes)):
            Box.of(boxes)[rank].size = 0
        for i in range(keys.key_count):
            box = Box.of(boxes)[keys.slots[i]]
            is_present = pointer(box.start + box.key_count * size, np.uint8)[box.size]
            keys.sources[i] = box.start + box.size * size if is_present else 0
            box.size += 1
        for rank in range(len(boxes)):
            box = Box.of(boxes)[rank]
            box.start += _answer_bytes(box.key_count, size)
        _Wanted.of(wanted)[k].lookup.is_supplied = 1


def _name_of(shard: int, table: Table) -> int:
    """All ranks open their shards in one order. Rows of another size would not fit in the answer."""
    text = f"{shard} {table.dim} {table.dtype} {table.name}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


class RowFetcher:
    """One rank's part in fetching rows. One thread at a time uses it."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, ranks = communicator, communicator.size
        self._questions, self._answers = Outbox(ranks), Outbox(ranks)
        self._boxes = np.empty((ranks, len(Box.FIELDS)), np.int64)
        self._request, self._scratch = Request.blank(), np.empty(0, np.int64)
        self._names: dict[object, int] = {}
        self._list_tables()

    def _list_tables(self) -> None:
        self._tables: dict[int, Table] = {}
        for number, opened in enumerate(self._communicator.shards):
            if (shard := opened.store()) is not None and not shard.closed:
                self._tables |= {_name_of(number, table): table for table in map(shard.table, shard.tables())}
        self._names = {table._open_table: name for name, table in self._tables.items()}
        served = [(name, table._open_table.descriptor.address) for name, table in self._tables.items()]
        self._served = np.array(served, np.int64).reshape(-1, len(_Served.FIELDS))

    def questions(self, lookups: Sequence[TableRows], notes: Sequence[bytes]) -> list[np.ndarray]:
        if any(lookup._open_table not in self._names for lookup in lookups):
            for lookup in lookups:
                lookup._open_table.check_open()
            self._list_tables()
        wanted = [(lookup.address, self._names[lookup._open_table]) for lookup in lookups]
        self._wanted = np.array(wanted, np.int64).reshape(-1, len(_Wanted.FIELDS))
        return self._questions.fill(
            _ask.call, notes, self._wanted, np.empty((len(wanted), len(Load.FIELDS)), np.int64)
        )

    def blank_answers(self, questions: Sequence[np.ndarray], notes: Sequence[bytes]) -> list[np.ndarray]:
        """For `answer` to complete. This rank's own is new memory, since lookups read it after later exchanges."""
        answers = self._answers.fill(_measure.call, notes, addresses_of(questions))
        own, rank = answers[self._communicator.rank], self._communicator.rank
        head = Message.SIZE + Message.of(own).note_bytes
        answers[rank] = np.empty_like(own)
        answers[rank][:head] = own[:head]
        return answers

    def answer(self, question: np.ndarray, answer: np.ndarray) -> None:
        if len(self._scratch) < len(question) // 4:  # It takes two words for each key.
            self._scratch = np.empty(len(question) // 2, np.int64)
        arguments = address(question), address(answer)
        while True:
            status, name = _answer.call(*arguments, self._served, self._request.address, self._scratch)
            if not status:
                return
            if status == _UNKNOWN_TABLE or self._tables[name]._open_table.gone:
                self._list_tables()
                if name not in self._tables:
                    raise RuntimeError(
                        "another rank is using a table that this rank lacks, or has with other rows"
                    )
            else:
                access.slow_path(self._tables[name]._open_table, status, self._request)

    def supply(self, lookups: Sequence[TableRows], answers: list[np.ndarray]) -> None:
        _supply.call(self._wanted, addresses_of(answers), self._boxes)
        for lookup in lookups:
            lookup.supplied = answers
