"""The messages in which keys and gradients travel. A rank writes those for all ranks in one pass over its keys.

A message is a `Message`, a pickle for what Python has to say, and a `Section` for each lookup or gradient that has
something for the rank.
"""

import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.backend import (
    Linked,
    Ref,
    Request,
    Struct,
    TextSpan,
    Words,
    address,
    address_of,
    copy_bytes,
    copy_row,
    hot,
    pointer,
    prefetch_to_write,
    words,
)
from nn.distributed.keys import find_owners

# A rank asks for something, or says what it has to say at the end of a round, or has done so and waits for the rest.
ASKING, CLOSING, IDLE = range(3)

# A section has keys whose rows are wanted; gradients of rows for their owner, or for every rank; or a dense gradient.
QUESTION, OWN_ROWS, ALL_ROWS, DENSE = range(4)

# Another rank has read a message's memory since it was last written, so its lines are claimed this far ahead.
_AHEAD_BYTES = 2048


class Message(Struct):
    kind: int
    note_bytes: int
    section_count: int
    # The sender has gradients of a table that are so large that their sum has to be checked.
    may_overflow: int


class Section(Struct):
    """The keys' tags follow, and the spans and text of strings. A gradient then has their counts, and its rows."""

    kind: int
    name: int  # Of the table or the Param.
    row_bytes: int
    flag: int  # A question may create rows, or a gradient is finite.
    key_count: int
    text_bytes: int  # It is -1 for integers.
    is_answered: int


class Load(Struct):
    """What is to be divided among the messages, as sections."""

    kind: int
    name: int
    row_bytes: int
    flag: int
    keys: Ref[Request]  # Null for a dense gradient.
    rows: int


class Box(Struct):
    """The message to or from one rank."""

    start: int  # Its address.
    size: int
    note_bytes: int
    # The parts of the section that is being written, with so many keys and bytes of text so far.
    tags: Ref[int]
    spans: Ref[TextSpan]
    text: int
    counts: Ref[int]
    rows: int
    key_count: int
    text_bytes: int


def whole_words(size: int) -> int:
    return size + 7 & -8


def first_section(message: Message) -> Section:
    return Section.at(address_of(message) + Message.SIZE + whole_words(message.note_bytes))


def _key_bytes(count: int, text: int) -> int:
    return 8 * count + (0 if text < 0 else TextSpan.SIZE * count + whole_words(text))


def _section_bytes(kind: int, row_bytes: int, count: int, text: int) -> int:
    gradient = 0 if kind == QUESTION else 8 * count + whole_words(count * row_bytes)
    return Section.SIZE + _key_bytes(count, text) + gradient if count else 0


def next_section(section: Section) -> Section:
    size = _section_bytes(section.kind, section.row_bytes, section.key_count, section.text_bytes)
    return Section.at(address_of(section) + size)


def _tags_of(section: Section) -> Words:
    return words(address_of(section) + Section.SIZE)


def _counts_of(section: Section) -> Words:
    return words(address_of(section) + Section.SIZE + _key_bytes(section.key_count, section.text_bytes))


def rows_of(section: Section) -> int:
    return address_of(_counts_of(section) + section.key_count)


def view_keys(request: Request, section: Section) -> None:
    """Makes a request point to the keys and counts in a section."""
    count, tags = section.key_count, _tags_of(section)
    request.key_count, request.tags, request.counts = count, tags, _counts_of(section)
    request.spans = TextSpan.at(0 if section.text_bytes < 0 else address_of(tags + count))
    request.text = address_of(tags + count) + TextSpan.SIZE * count


def count_keys(load: Load, boxes: Box, ranks: int) -> None:
    """Notes in each box how many of a load's keys, which have their owners, go there."""
    keys, is_divided = load.keys, load.kind <= OWN_ROWS
    for rank in range(ranks):
        boxes[rank].key_count = 0 if is_divided else keys.key_count if keys else 1
        boxes[rank].text_bytes = 0 if is_divided and keys.spans else -1
    if is_divided:
        for i in range(keys.key_count):
            boxes[keys.slots[i]].key_count += 1
        if keys.spans:
            for i in range(keys.key_count):
                boxes[keys.slots[i]].text_bytes += keys.spans[i].length


def _add_keys(load: Load, boxes: Box, owners: Words) -> None:
    """Without `owners`, all go to the first box."""
    keys, size, has_rows = load.keys, load.row_bytes, load.kind != QUESTION
    tags, spans, counts, rows = keys.tags, keys.spans, keys.counts, load.rows
    for i in range(keys.key_count):
        box = boxes[owners[i] if owners else 0]
        place = box.key_count
        box.key_count, box.tags[place] = place + 1, tags[i]
        if spans:
            box.spans[place].start, box.spans[place].length = box.text_bytes, spans[i].length
            copy_bytes(box.text + box.text_bytes, keys.text + spans[i].start, spans[i].length)
            box.text_bytes += spans[i].length
        if has_rows:
            box.counts[place] = counts[i]
            copy_words(box.rows + place * size, rows + i * size, size)


def copy_words(target: int, source: int, size: int) -> None:
    """Puts a row of floats of either type into a message. Calling the C library would take longer than the copy."""
    for line in range(0, size, 64):
        prefetch_to_write(target + _AHEAD_BYTES + line)
    copy_row(pointer(target, np.float32), pointer(source, np.float32), size >> 2)


def _add_load(load: Load, boxes: Box, ranks: int) -> None:
    count_keys(load, boxes, ranks)
    for rank in range(ranks):
        box = boxes[rank]
        if box.key_count:
            section = Section.at(box.start + box.size)
            section.kind, section.name, section.row_bytes = load.kind, load.name, load.row_bytes
            section.flag, section.is_answered = load.flag, 0
            section.key_count, section.text_bytes = box.key_count, box.text_bytes
            box.size = address_of(next_section(section)) - box.start
            box.tags, box.counts, box.rows = _tags_of(section), _counts_of(section), rows_of(section)
            box.spans = TextSpan.at(address_of(box.tags + box.key_count))
            box.text = address_of(box.spans[box.key_count])
            box.key_count = box.text_bytes = 0
            Message.at(box.start).section_count += 1
            if load.kind == DENSE:
                copy_bytes(rows_of(section), load.rows, load.row_bytes)
            elif load.kind == ALL_ROWS:
                _add_keys(load, box, words(0))
    if load.kind <= OWN_ROWS:
        _add_keys(load, boxes, load.keys.slots)


@Linked
@hot
def write(kind: int, loads: Load, count: int, boxes: Box, ranks: int, out: int, room: int) -> int:
    """Writes all but the notes, if the messages fit in `room`. Returns the room that they take."""
    for rank in range(ranks):
        boxes[rank].size = Message.SIZE + whole_words(boxes[rank].note_bytes)
    for k in range(count):
        load = loads[k]
        if load.kind <= OWN_ROWS:
            find_owners(load.keys, ranks)
        count_keys(load, boxes, ranks)
        for rank in range(ranks):
            box = boxes[rank]
            box.size += _section_bytes(load.kind, load.row_bytes, box.key_count, box.text_bytes)
    total = 0
    for rank in range(ranks):
        boxes[rank].start = out + total
        total += boxes[rank].size
    if total > room:
        return total
    for rank in range(ranks):
        box, message = boxes[rank], Message.at(boxes[rank].start)
        message.kind, message.note_bytes, message.section_count, message.may_overflow = (
            kind,
            box.note_bytes,
            0,
            0,
        )
        box.size = address_of(first_section(message)) - box.start
    for k in range(count):
        _add_load(loads[k], boxes, ranks)
    return total


_START, _SIZE, _NOTE_BYTES = map(Box.word_of, ("start", "size", "note_bytes"))
_HEAD = struct.Struct("qq")  # A message's `kind` and `note_bytes`.


class Outbox:
    """Memory for one message to each rank. It is used again, since new pages are slow."""

    def __init__(self, ranks: int) -> None:
        self._boxes = np.zeros((ranks, len(Box.FIELDS)), np.int64)
        self._note_bytes, self._places = self._boxes[:, _NOTE_BYTES], self._boxes[:, _START : _SIZE + 1]
        self._memory, self._at = np.empty(0, np.uint8), 0

    def fill(self, kernel: Callable[..., int], notes: Sequence[bytes], *arguments: Any) -> list[np.ndarray]:
        """`kernel(*arguments, boxes, out, room)` acts as `write` does. It has a note for each rank, or none for any."""
        self._note_bytes[:] = list(map(len, notes)) if notes else 0
        while (needed := kernel(*arguments, self._boxes, self._at, len(self._memory))) > len(self._memory):
            memory = np.empty(needed + needed // 4, np.uint8)
            self._memory, self._at = memory, address(memory)
        memory, at = self._memory, self._at
        messages = [memory[start - at : start - at + size] for start, size in self._places.tolist()]
        for message, note in zip(messages, notes, strict=False):
            message.data[Message.SIZE : Message.SIZE + len(note)] = note
        return messages


def opened(message: np.ndarray) -> tuple[int, Any]:
    """Its kind, and its note or None."""
    kind, size = _HEAD.unpack_from(data := message.data)
    return kind, pickle.loads(data[Message.SIZE : Message.SIZE + size]) if size else None


def addresses_of(messages: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(list(map(address, messages)))
