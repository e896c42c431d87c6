import collections
import contextlib
import enum
import pickle

import numpy as np
import pytest

from tests.oracle import assert_identical
from vecenv import _C


class Colour(enum.IntEnum):
    RED = 1


PLAIN = {
    "builtins": {"none": None, "yes": True, "no": False, "int": -(2**63), "real": 0.1, "é": "漢\0"},
    "scalars": {code: np.dtype(code).type(1) for code in "?bBhHiIlLefdgFD"},
    "arrays": {1: np.eye(2, dtype=np.float16), 2: np.array(3), 3: np.zeros((0, 2), np.uint8)},
}
PICKLED = {
    "odd": [2**70, "\ud800", b"x", (1, [2]), Colour.RED, np.str_("s"), np.timedelta64(1, "s")],
    "big": 2**70,
    "lone": "\ud800",
    "enum": Colour.RED,
    "time": np.timedelta64(1, "s"),
    "strided": np.arange(6)[::2],
    "objects": np.array([None]),
    "text": np.str_("s"),
    (1, 2): collections.OrderedDict(a=1),
}


def encode(info, dumps=lambda key, value: pickle.dumps(value)):
    writer = _C.InfoWriter(None, dumps)
    writer.add(2, info, False)
    return writer.take()


def decode(message, loads=pickle.loads):
    infos = {}
    _C.read_infos(message, 10, infos, {}, loads)
    return infos


def test_plain_values_round_trip_without_pickle():
    assert_identical(decode(encode(PLAIN, dumps=None), loads=None), {12: PLAIN})


def test_other_values_come_back_as_pickle_gives_them():
    assert_identical(decode(encode(PICKLED)), {12: pickle.loads(pickle.dumps(PICKLED))})


def test_an_info_that_contains_itself():
    info = {"n": 1}
    info["self"] = info
    got = decode(encode(info))[12]
    for _ in range(30):
        got = got["self"]
    assert got["n"] == 1


def test_an_info_that_changes_while_it_is_copied_is_an_error():
    info = {"a": [], "b": 1, "c": 2}
    with pytest.raises(RuntimeError, match="changed size"):
        encode(info, lambda key, value: info.clear() or b"")


def test_a_damaged_message_is_never_read_past_its_end():
    message, rng = encode(PLAIN), np.random.default_rng(0)
    for length in range(1, len(message)):
        with pytest.raises(ValueError, match="malformed"):
            decode(message[:length])
    for _ in range(2000):
        damaged = bytearray(message)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        with contextlib.suppress(ValueError, TypeError):
            decode(bytes(damaged), loads=bytes)
