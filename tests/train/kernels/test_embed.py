import numpy as np
import pytest

from vecenv import _C


def test_embed_stays_inside_its_arrays():
    ids, table, sums = np.uint8([[1, 0]]), np.eye(3, dtype="f"), np.zeros((1, 3), "f")
    _C.embed(ids, np.array([0, 2]), table, sums)
    assert sums.tolist() == [[0, 1, 1]]
    for offsets in ([0, 3], [-2, 0]):
        with pytest.raises(IndexError):
            _C.embed_backward(ids, np.array(offsets), table, sums)
    with pytest.raises(ValueError, match="do not agree"):
        _C.embed(ids, np.array([0]), table, sums)
