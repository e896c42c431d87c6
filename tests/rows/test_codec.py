"""The packer against exact arithmetic, and against objects that no env should return."""

import collections
import contextlib
import itertools
import math

import numpy as np
import pytest
from gymnasium import spaces

from tests.oracle import assert_observed, pick
from tests.random_spaces import random_space
from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.layout import Layout

DTYPES = [np.dtype(code) for code in "?bBhHiIlLefd"]
EDGES = [0, 0.5, 0.1, 1e5, 1e39, math.inf, math.nan, 2**53 + 1]
EDGES += [2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)]


def values_in(dtype):
    for value in (*EDGES, *(-edge for edge in EDGES)):
        with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            yield np.array([value]).astype(dtype)


def fits(value, dtype):
    """Decided with Python's exact numbers."""
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            return not math.isfinite(value) or math.isfinite(dtype.type(value))
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return math.isfinite(value) and value == int(value) and low <= value <= high


@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_a_number_is_converted_exactly_when_it_fits(target):
    for source, shape in itertools.product(DTYPES, [(), (300,)]):
        codec = Layout(spaces.Box(0, 1, shape, target.type), "x", 8).codec()
        out = np.zeros((1, *shape), target)
        for array in values_in(source):
            number = array[0].item()
            forms = (
                [np.concatenate([np.zeros(299, source), array])] if shape else [array[0], number]
            )
            for form in forms:
                if fits(number, target):
                    codec.pack(form, out, 0)
                    np.testing.assert_array_equal(out.flat[-1], array.astype(target)[0])
                else:
                    with pytest.raises(InputError, match="does not fit"):
                        codec.pack(form, out, 0)


class Raises:
    def __array__(self, dtype=None, copy=None):
        raise KeyError("no")


CYCLE = []
CYCLE.append(CYCLE)
WRONG = [
    *(
        None,
        "text",
        "\ud800",
        "x" * 999,
        "a\0",
        b"bytes",
        object(),
        Raises(),
        CYCLE,
        int,
        2**200,
        1j,
    ),
    *([], [[1], [2, 3]], {}, {"x": None}, {1, 2}, (None,) * 3, range(3), math.nan, -1, 0.5),
    *(np.zeros(0), np.zeros((5, 5, 5)), np.array(["a"]), np.array([None]), np.zeros(2, "i4,f4")),
    *(np.ones(3, ">i4"), np.ones(6)[::2], np.ones(2, complex), np.datetime64(1, "s"), np.void(4)),
    np.frombuffer(bytes(25), np.float64, 3, offset=1),
    np.broadcast_to(np.float32(1), (2, 2)),
    collections.defaultdict(int),
]


def spoil(value, rng):
    if isinstance(value, dict) and rng.random() < 0.8:
        key = list(value)[rng.integers(len(value))]
        return value | {key: spoil(value[key], rng)}
    if isinstance(value, tuple) and rng.random() < 0.8:
        at = rng.integers(len(value))
        return (*value[:at], spoil(value[at], rng), *value[at + 1 :])
    return WRONG[rng.integers(len(WRONG))]


@pytest.mark.parametrize("seed", range(40))
def test_a_wrong_object_is_refused_or_read_by_value_and_stays_in_its_row(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    space.seed(seed)
    layout = Layout(space, "observation", 16)
    codec, refused = layout.codec(), 0
    rows = np.full((3, layout.nbytes), 0xAA, np.uint8)
    for _ in range(100):
        value = spoil(space.sample(), rng)
        try:
            codec.pack(value, rows, 1)
        except InputError as error:
            assert str(error).startswith("observation")
            refused += 1
        else:
            assert_observed(space, pick(layout.root.view(rows), 1), value)
        assert (rows[::2] == 0xAA).all()
    assert refused > 50


@pytest.mark.parametrize("container", [list, dict])
def test_a_value_that_empties_its_container_while_being_packed(container):
    class Saboteur:
        def __array__(self, dtype=None, copy=None):
            value.clear()
            return np.zeros(2)

    box = spaces.Box(0, 1, (2,))
    value = [Saboteur(), [0, 0]] if container is list else {"a": Saboteur(), "b": [0, 0]}
    layout = Layout(
        spaces.Tuple([box, box]) if container is list else spaces.Dict(a=box, b=box), "x", 8
    )
    with pytest.raises(InputError):
        layout.codec().pack(value, np.zeros((1, 16), np.uint8), 0)


def leaf(offset=0, dtype="f4", shape=(2,), conform=None):
    return ("array", conform, offset, np.dtype(dtype), shape, (), 0)


@pytest.mark.parametrize(
    "spec",
    [
        *(leaf(offset=-1), leaf(offset=1), leaf(shape=(3,)), leaf(shape=(-1,)), leaf(dtype="O")),
        *(leaf(shape=(2**62, 4)), ("dict", None, (), (leaf(),), 1), ("nonsense", None), None),
    ],
)
def test_a_layout_that_leaves_its_row_is_refused(spec):
    with pytest.raises((ValueError, IndexError)):
        _C.Codec(spec, 8)


def test_neither_rows_nor_the_slow_path_are_trusted():
    codec = _C.Codec(leaf(conform=lambda value: np.zeros(99, "f4")), 8)
    with pytest.raises(ValueError, match="changed"):
        codec.pack(None, np.zeros(8, np.uint8), 0)
    for rows, row in [
        (np.zeros(7, np.uint8), 0),
        (np.zeros(2), 2),
        (np.zeros(2), -1),
        (b"x" * 8, 0),
    ]:
        with pytest.raises((IndexError, BufferError)):
            codec.pack(np.zeros(2, "f4"), rows, row)


def large_rows(size):
    """A codec, and memory for a row at any alignment.

    csrc/rows/large_copy.c tries both kinds of store after a rest, and this outlasts the longest.
    """
    codec = Layout(spaces.Box(0, 255, (size,), np.uint8), "observation", 8).codec()
    memory = np.zeros(size + 200, np.uint8)
    for _ in range(98 * (4096 + 32)):
        codec.pack(memory[:size], memory[:size].reshape(1, size), 0)
    return codec, memory


@pytest.mark.parametrize("size", [8192, 8193, 8255, 28_224])
def test_a_large_array_is_copied_whole_by_either_kind_of_store(size):
    codec, memory = large_rows(size)
    values = np.random.default_rng(0).integers(1, 256, size + 251, np.uint8)
    for count in range(5000):
        memory[:] = 0
        value, row = values[count % 251 :][:size], memory[count % 67 :][:size]
        codec.pack(value, row.reshape(1, size), 0)
        assert np.array_equal(row, value) and np.count_nonzero(memory) == size


def test_a_large_array_may_overlap_its_own_row():
    codec, memory = large_rows(8192)
    values = np.random.default_rng(0).integers(0, 256, len(memory), np.uint8)
    for _ in range(5000):
        memory[:] = values
        codec.pack(memory[:8192], memory[200:].reshape(1, 8192), 0)
        assert np.array_equal(memory[200:], values[:8192])
