"""The structs of include/vecenv.h that a JitEnv's port needs. Every field is one 64-bit word."""

import ctypes

ABI = 0x766563656E760002

BATCH = (
    *("count", "states", "state_stride", "obs", "actions", "rewards", "terminated", "truncated"),
    *("rngs", "agents", "obs_bytes", "alive", "turns", "failed_env"),
)
ARRAY = ("data", "stride")
RNG = ("state", "next_uint64", "next_uint32", "next_double", "next_raw")
_PORT = (
    *("abi", "state_bytes", "observations", "actions", "parameters", "options", "init", "reset"),
    *("step", "agents", "takes_turns", "observe", "mask", "infos", "info", "set"),
)


class Leaf(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char_p), ("dtype", ctypes.c_char_p), ("bytes", ctypes.c_size_t))


class Port(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in _PORT)
