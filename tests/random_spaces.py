"""Seeded random nested spaces, for property tests."""

import numpy as np
from gymnasium import spaces

_DTYPES = (
    *(np.float16, np.float32, np.float64, np.bool_),
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
)


def random_variable_space(rng, depth=2):
    """It holds a Sequence, a Graph or a OneOf, perhaps inside others."""

    def inner():
        return random_variable_space(rng, depth - 1) if depth and rng.random() < 0.4 else fixed()

    def fixed():
        return random_space(rng, 1)

    def arrays():
        while "Text" in repr(space := fixed()):
            pass
        return space

    kind = rng.integers(6 if depth else 4)
    if kind == 0 or (kind == 3 and not hasattr(spaces, "OneOf")):  # Gymnasium 0.29 has none
        return spaces.Sequence(inner())
    if kind == 1:
        return spaces.Sequence(arrays(), stack=True)
    if kind == 2:
        edges = [None, spaces.Discrete(3), spaces.Box(-1, 1, (2,))][rng.integers(3)]
        return spaces.Graph([spaces.Discrete(4), spaces.Box(1, 2, (3,))][rng.integers(2)], edges)
    if kind == 3:
        return spaces.OneOf([inner() for _ in range(rng.integers(1, 4))])
    parts = [fixed(), random_variable_space(rng, depth - 1)]
    return spaces.Tuple(parts) if kind == 4 else spaces.Dict(b=parts[0], a=parts[1])


def random_space(rng, depth=3):
    kind = rng.integers(9 if depth else 5)
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    if kind == 0:
        dtype = _DTYPES[rng.integers(len(_DTYPES))]
        low = -100 if np.dtype(dtype).kind in "if" else 0
        return spaces.Box(low, 1 if dtype is np.bool_ else 100, shape, dtype)
    if kind == 1:
        return spaces.Discrete(int(rng.choice([2, 7, 5000])), start=int(rng.integers(-3, 3)))
    if kind == 2:
        nvec = rng.integers(1, 5, shape or (2,))
        return spaces.MultiDiscrete(nvec, start=rng.integers(-2, 2, nvec.shape))
    if kind == 3:
        return spaces.MultiBinary(shape or 3)
    if kind == 4:
        return spaces.Text(int(rng.integers(1, 9)), min_length=0, charset="ab é漢🙂")
    parts = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    if kind < 7:
        return spaces.Dict(list(zip(rng.permutation(list("xyz")).tolist(), parts, strict=False)))
    return spaces.Tuple(parts)
