"""The quick, seeded form of `make fuzz`."""

import random
import re

import pytest

from tests.fuzz.targets import TARGETS, run

TOKENS = [b"-1", b"1e999", b"9" * 30, b"null", b"[]", b"{}", b'"x"', b"true", b"\xff" * 8, b"0"]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, kind = rng.randrange(len(data) + 1), rng.randrange(4)
        words = list(re.finditer(rb'"[^"]*"|-?[\d.]+', bytes(data)))
        if kind == 0 and words:
            data[slice(*rng.choice(words).span())] = rng.choice(TOKENS)
        elif kind == 1:
            data[at:at] = data[rng.randrange(len(data) + 1) :][: rng.randrange(20)]
        elif kind == 2:
            del data[at : at + rng.randrange(9)]
        else:
            data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_a_damaged_input_is_read_or_refused(target):
    rng = random.Random(0)
    for sample in TARGETS[target]:
        run(target, sample)
        for _ in range(500):
            run(target, mutated(sample, rng))
