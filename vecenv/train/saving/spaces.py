"""Gymnasium spaces as plain values, for checkpoints."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.errors import InputError
from vecenv.rows.spaces import MAX_DEPTH, Space, children, contents, is_one_of, is_text, text_width
from vecenv.validation import require_int

_MOST_ENTRIES = 1 << 27  # in one leaf; a few bytes of a file must not ask for all the memory


class _AnyText(spaces.Space[str]):
    """Stands for a string space that states no length, such as MiniGrid's mission."""

    def __init__(self) -> None:
        super().__init__(dtype=str)


def encode_space(space: Any) -> dict[str, Any]:
    if (parts := children(space)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        # A key may be a NumPy scalar, which a weights-only load would refuse.
        keys = [key.item() if isinstance(key, np.generic) else key for key in parts]
        if not all(type(key) in (str, int) for key in keys):
            raise InputError(f"a checkpoint can hold only str and int keys, not {keys}")
        return {"kind": kind, "keys": keys, "parts": [encode_space(p) for p in parts.values()]}
    if inside := contents(space):
        kind = "OneOf" if is_one_of(space) else "Graph" if "nodes" in inside else "Sequence"
        stack = getattr(space, "stack", False)
        return {"kind": kind, "stack": stack, "parts": list(map(encode_space, inside.values()))}
    if is_text(space):
        return {"kind": "Text", "bytes": text_width(space, 0)}
    common = {"shape": [int(n) for n in space.shape], "dtype": space.dtype.name}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": _compact(space.low), "high": _compact(space.high), **common}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **common}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "kind": "MultiDiscrete",
            "n": space.nvec.tolist(),
            "start": space.start.tolist(),
            **common,
        }
    return {"kind": "MultiBinary", **common}


def _compact(bound: Any) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def decode_space(saved: Any) -> Space:
    """The file may be anybody's, so this trusts none of it."""
    try:
        return _decode(saved, 0)
    except Exception as error:  # NumPy's own parser of dtypes raises even SyntaxError
        raise InputError(f"a saved space is damaged: {error!r}") from None


def _decode(saved: dict[str, Any], depth: int) -> Space:
    kind = saved["kind"]
    require_int("its depth", depth, 0, MAX_DEPTH)
    if kind in ("Dict", "Tuple"):
        parts = [_decode(part, depth + 1) for part in saved["parts"]]
        if not all(type(key) in (str, int) for key in saved["keys"]):
            raise TypeError("a key is neither a str nor an int")
        named = list(zip(saved["keys"], parts, strict=True))
        return spaces.Dict(named) if kind == "Dict" else spaces.Tuple(parts)
    if kind in ("Sequence", "Graph", "OneOf"):
        inside: list[Any] = [_decode(part, depth + 1) for part in saved["parts"]]
        if kind == "Sequence":
            return spaces.Sequence(inside[0], stack=bool(saved["stack"]))
        if kind == "Graph":
            return spaces.Graph(inside[0], inside[1] if len(inside) > 1 else None)
        return spaces.OneOf(inside)
    if kind == "Text":
        width = require_int("its bytes", saved["bytes"], 0, _MOST_ENTRIES)
        return spaces.Text(width, min_length=0) if width else _AnyText()
    shape, dtype = tuple(saved["shape"]), np.dtype(saved["dtype"]).type
    require_int("its size", math.prod(require_int("a side", n, 0) for n in shape), 0, _MOST_ENTRIES)
    if kind == "Box":
        low, high = (np.full(shape, saved[name], dtype) for name in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        typed = {} if dtype is np.int64 else {"dtype": dtype}  # older Gymnasiums have only int64
        return spaces.Discrete(saved["n"], start=saved["start"], **typed)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(saved["n"], dtype, start=saved["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape)
    raise ValueError(f"there is no space of the kind {kind!r}")
