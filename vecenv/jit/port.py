"""Makes a JitEnv's port: the vecenv_port that a C library would export."""

import ctypes
import functools
import hashlib
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment, lookup_environment
from numba.core.registry import cpu_target

from vecenv import _C
from vecenv.adapters.ports import Port
from vecenv.jit import cache, errors, structs
from vecenv.jit.definition import Definition
from vecenv.jit.sources import Sources
from vecenv.rows.layout import Layout

_PORTS: dict[tuple[Any, ...], Port] = {}  # by digest, and by any objects that it does not cover
_KEEP_ALIVE: list[Any] = []  # all that those ports point to


def port_of(env: Any, definition: Definition) -> Port:
    sources = Sources(env, definition)
    with global_compiler_lock:
        errors.functions_of[sources.digest] = sources.functions  # an edit may have moved them
        if (key := (sources.digest, *map(id, sources.opaque))) not in _PORTS:
            addresses, state_bytes = _load(env, definition, sources)
            _PORTS[key] = _port(definition, sources.build, addresses, state_bytes)
        return _PORTS[key]


def _load(env: Any, definition: Definition, sources: Sources) -> tuple[dict[str, int], int]:
    """The address of each of the port's functions, and the size of its state."""
    context = cpu_target.target_context
    context.refresh()  # compiled code calls functions that this loads
    for name, callback in errors.SYMBOLS.items():
        llvmlite.binding.add_symbol(name, ctypes.cast(callback, ctypes.c_void_p).value)
    compiled, constants = None, {}

    def compile_now() -> bytes | None:
        from vecenv.jit.compiler.driver import compile_port

        nonlocal compiled, constants
        compiled = compile_port(env, definition, sources)
        _KEEP_ALIVE.append(compiled)
        constants = _constants_of(compiled.library)
        if not compiled.can_be_cached:
            return None
        code = compiled.library.serialize_using_object_code()
        return pickle.dumps((code, constants, compiled.symbols, compiled.state_bytes))

    if sources.opaque:  # the digest would miss an edit to these, so the cache is not used
        cached = compile_now()
    else:
        key = hashlib.sha256((sources.digest + _toolchain()).encode()).hexdigest()
        cached = cache.read_or_make(key, compile_now)
    if compiled:
        library, symbols, state_bytes = compiled.library, compiled.symbols, compiled.state_bytes
    else:
        assert cached
        code, constants, symbols, state_bytes = pickle.loads(cached)
        library = context.codegen().unserialize_library(code)
        _KEEP_ALIVE.append(library)
    _give_environments(library, constants)
    return {role: library.get_pointer_to_function(x) for role, x in symbols.items()}, state_bytes


def _constants_of(library: Any) -> dict[str, list[Any]]:
    """The Python objects in each function's Numba Environment, by that Environment's symbol."""
    names = re.findall(r'^@"?(_ZN08NumbaEnv[^" ]*)', library.get_llvm_str(), re.MULTILINE)
    return {name: getattr(lookup_environment(name), "consts", []) for name in names}


def _give_environments(library: Any, constants: dict[str, list[Any]]) -> None:
    """A function needs its Environment to make Python objects, as for `print` or an exception."""
    for name, values in constants.items():
        if (environment := lookup_environment(name)) is None:
            environment = Environment({})
            environment.consts.extend(values)
        _KEEP_ALIVE.append(environment)
        library.codegen.set_env(name, environment)


@functools.cache
def _toolchain() -> str:
    """All that machine code depends on, beside the user's own sources."""
    ours = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    processor = cpu_target.target_context.codegen().magic_tuple()
    return repr((hashlib.sha256(b"".join(ours)).hexdigest(), versions, processor))


def _port(definition: Definition, build: str, addresses: dict[str, int], state_bytes: int) -> Port:
    infos = [name.encode() for name in definition.infos]
    lists = {"observations": _leaves(definition.obs), "actions": _leaves(definition.actions)}
    if infos:
        lists["infos"] = (ctypes.c_char_p * (len(infos) + 1))(*infos)
    _KEEP_ALIVE.append(lists)
    port = structs.Port(
        abi=structs.ABI,
        state_bytes=state_bytes,
        agents=len(definition.agents),
        takes_turns=definition.takes_turns,
        **{name: ctypes.addressof(array) for name, array in lists.items()},
        **addresses,
    )
    return Port(definition.name, build, *_C.port_at(ctypes.addressof(port)))


def _leaves(layout: Layout) -> Any:
    leaves = [structs.Leaf(x.key.encode(), str(x.dtype).encode(), x.nbytes) for x in layout.leaves]
    return (structs.Leaf * (len(leaves) + 1))(*leaves)
