"""Structs, as kernels, Python and NumPy see them."""

from typing import Annotated, Self

import numpy as np
import pytest

from ag.native.jit import Linked
from ag.native.jit.builtin import Integers, Native
from ag.native.jit.fingerprint import fingerprint
from ag.native.jit.intrinsics import address_of, atomic_add
from ag.native.jit.numba_internals import CompileError
from ag.native.memory import address
from ag.native.structs import NEW_LINE, Array, Ref, SharedWith, Struct, words_of


class Item(Struct):
    small: np.int32
    count: int
    next: Ref[Self]


class Header(Struct):
    scale: float


class Queue(Header):
    first: Item
    sizes: Annotated[Array[int], 2]
    total: Annotated[int, NEW_LINE]
    bytes: Annotated[Ref[np.uint8], SharedWith("total")]


class Run(Struct):
    length: int
    items: Array[Item]


def test_fields_lie_as_in_c():
    plain = np.dtype([("small", "i4"), ("count", "i8"), ("next", "i8")], align=True)
    assert Item.dtype == plain and plain.itemsize == Item.SIZE
    offsets = {"scale": 0, "first": 8, "sizes": 32, "total": 64, "bytes": 64}
    assert {name: Queue.offset_of(name) for name in Queue.FIELDS} == offsets
    assert {name: offset for name, (_, offset) in Queue.dtype.fields.items()} == offsets
    assert Queue.SIZE == Queue.dtype.itemsize == 128


@Linked
def _double(header: Header) -> None:
    header.scale *= 2.0


def test_kernels_python_and_numpy_agree():
    def fill(queues: Queue, run: Run) -> int:
        queue, own = queues[1], Item.on_stack()
        _double(queue)
        own.count, own.next = 100, Item.at(0)
        queue.first.small, queue.first.next = -3, run.items[run.length - 1]
        queue.sizes[1] = queue.bytes[2] + Item.SIZE
        item, run.items[1].next = queue.first, own
        while item:
            atomic_add(queues.ref.total, item.count)
            item = item.next
        return address_of(queue)

    text, queues = np.array([7, 8, 9], np.uint8), np.zeros(2, Queue.dtype)
    queues["scale"], queues["bytes"][1], queues["first"]["count"] = 1.5, address(text), 1
    run = Run.new(length=2, items=[(0, 5, 0), (0, 20, 0)])
    queue = Queue.at(address(queues))[1]
    assert Native(fill).call(address(queues), run.address) == queue.address
    assert (queue.scale, queue.first.small, queue.sizes[1], queue.total) == (3.0, -3, 33, address(text))
    assert queue.first.next == run.address + 8 + 24 and queues["total"][0] == 121


def _reads(item: Item) -> int:
    return item.cuont


def _writes(item: Item) -> None:
    item.cuont = 1


def _points_to(item: Item) -> None:
    atomic_add(item.ref.cuont, 1)


def _links_another_struct(item: Item) -> None:
    item.next = Header.at(8)


def _passes_another_struct(item: Item) -> None:
    _double(item)


def _replaces_an_array(queue: Queue) -> None:
    queue.sizes = queue.sizes + 1


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (_reads, "cuont"),
        (_writes, "cuont"),
        (_points_to, "cuont"),
        (_links_another_struct, "expected Item"),
        (_passes_another_struct, "expected Header"),
        (_replaces_an_array, "cannot be assigned"),
    ],
)
def test_a_mistake_does_not_compile(function, text):
    with pytest.raises((CompileError, TypeError), match=text):
        Native(function)[None]


def test_a_mistake_in_python_raises():
    with pytest.raises(AttributeError, match="cuont"):
        Item.new(cuont=1)
    with pytest.raises(AttributeError, match="cuont"):
        Item.new().cuont = 1
    with pytest.raises(TypeError, match="Item.new"):
        Item(1, 2)
    with pytest.raises(TypeError, match="'scale' is taken"):

        class Twice(Header):
            scale: int


class Point(Struct):
    x: int
    y: int


class Path(Struct):
    origin: Point
    sizes: Annotated[Array[int], 2]
    points: Array[Point]


def test_values_are_laid_out_by_name():
    one, other = Point.values(y=2, x=1), Point.values(x=5, y=6)
    words = np.array(words_of(Path.values(points=[other, one], sizes=[3, 4], origin=one)))
    assert words.tolist() == [1, 2, 3, 4, 5, 6, 1, 2] and Path.at(address(words)).sizes[1] == 4
    with pytest.raises(TypeError, match="'y'"):
        Point.values(x=1)
    with pytest.raises(TypeError, match="values of Point"):
        words_of(Path.values(origin=(1, 2), sizes=[3, 4], points=[]))
    with pytest.raises(ValueError, match="has 2 items"):
        words_of(Path.values(origin=one, sizes=[3], points=[]))
    with pytest.raises(TypeError, match="not an int"):
        Header.values(scale=1.0)


def test_a_struct_in_an_array_and_its_copy():
    def swap(words: Integers) -> bool:
        point = Point.of(words)
        point.x, point.y = point.y, point.x
        return not point

    words = np.array([1, 2])
    point = Point.of(words)
    before = point.copy()
    assert not Native(swap).call(words)
    assert (point.x, before.x, words[Point.word_of("y")], Point.blank().y) == (2, 1, 1, 0)


def test_a_packer_clears_the_fields_that_it_does_not_set():
    words = np.full(4, 9)
    Point.packer("y")(words, 8, 5)
    assert words.tolist() == [9, 0, 5, 9]
    with pytest.raises(TypeError, match="order"):
        Point.packer("y", "x")


def test_the_cache_tells_layouts_apart():
    def kernels(*names):
        inner = type(Struct)("Inner", (Struct,), {"__annotations__": dict.fromkeys(names, int)})

        class Outer(Struct):
            target: Ref[inner]

        def given(outer: Outer) -> int:
            return outer.target.a

        def named(at: int) -> int:
            return Outer.at(at).target.a

        numbers = np.array([10, 20])
        outer = Outer.new(target=address(numbers))
        return Native(given).call(outer.address), fingerprint(named).digest, Linked(given).describe()

    one, other = kernels("a", "b"), kernels("b", "a")
    assert (one[0], other[0]) == (10, 20) and one[1] != other[1] and one[2] != other[2]
    assert kernels("a", "b") == one
