"""From Python 3.12 on, `super().step` has an opcode that Numba lacks. This takes it out."""

import dis
import itertools
import types

SUPER_PREFIX = "super()."
_NOP = bytes([dis.opmap["NOP"], 0])
_MOST_NAMES = 128  # LOAD_GLOBAL's one-byte argument has seven bits for the index of its name


def without_super_opcodes(code: types.CodeType) -> types.CodeType:
    """`super().step` becomes the reading of a global that is named "super().step".

    There is no such global. constants.py sees the prefix, and finds the parent class's method.
    """
    data, names = bytearray(code.co_code), list(code.co_names)
    start = end = 0  # of the instruction that last loaded `super`
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if (this.opname, this.argval) == ("LOAD_GLOBAL", "super"):
            start, end = this.offset, following.offset
        elif this.opname == "LOAD_SUPER_ATTR" and this.arg is not None and len(names) < _MOST_NAMES:
            is_called = this.arg & 1
            data[start + 1] = len(names) << 1 | is_called
            names.append(SUPER_PREFIX + this.argval)
            data[end : following.offset] = _NOP * ((following.offset - end) // len(_NOP))
    return code.replace(co_code=bytes(data), co_names=tuple(names))
