"""The functions of a JitEnv's port. Each calls the user's methods, as jit/python_env.py does."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from vecenv.errors import InputError
from vecenv.jit.compiler import checks, messages
from vecenv.jit.compiler.memory import RNG, Memory, array_at, batch_entries, num_envs_of, rng_of
from vecenv.jit.compiler.program import OPTIONS, Program, renamed
from vecenv.jit.compiler.views import type_of
from vecenv.jit.definition import Definition
from vecenv.jit.python_env import GAME_STEP_RETURNS, RESET_RETURNS, RETURNS_NOTHING, STEP_RETURNS
from vecenv.jit.sources import Sources

_FLAG = types.Boolean | types.Integer
_NO_MESSAGE = "compiled code raised an error, and a signal came while that was being read"

Functions = dict[str, Any]  # by their names in a vecenv_port


class Compiled(NamedTuple):
    library: Any
    symbols: dict[str, str]  # of the port's functions
    state_bytes: int
    can_be_cached: bool  # not if the code holds the address of an object in this process
    owners: Any  # keeps any such objects alive


def compile_port(env: Any, definition: Definition, sources: Sources) -> Compiled:
    build = uuid.uuid4().hex
    program = Program(env, sources, build)
    constants = [name for name in dir(env) if not name.startswith("__")]
    memory = Memory(definition, constants, build)
    try:
        methods = _compiled_methods(program, definition, memory)
    except messages.CompileError as error:
        raise InputError(f"{definition.name} cannot be compiled: {error}") from None
    finally:
        program.env = None
    make = _game_functions if definition.agents else _single_agent_functions
    functions = make(definition, memory, methods)
    if "action_mask" in methods:
        functions["mask"] = _mask_function(definition, memory, methods["action_mask"])
    if definition.infos:
        functions["info"] = _info_function(memory)
    return _link(definition.name, functions, program, memory.state_bytes)


def _link(name: str, functions: Functions, program: Program, state_bytes: int) -> Compiled:
    """Compile the port's functions into one library, with a symbol for C to call each by."""
    context, build = cpu_target.target_context, program.build
    library = context.codegen().create_library(name)
    library.enable_object_caching()
    module, symbols, owners = library.create_ir_module(name), {}, [program]
    for role, function in functions.items():
        jitted = numba.njit(**OPTIONS)(renamed(function, build))
        owners.append(jitted)
        arguments = [types.intp] * function.__code__.co_argcount
        result = jitted.get_compile_result(types.none(*arguments))
        library.add_linking_library(result.library)
        symbols[role] = f"vecenv_{role}_{build}"
        _export(context, module, result, symbols[role], program.sources.digest)
    library.add_ir_module(module)
    library.finalize()
    can_be_cached = not library.has_dynamic_globals
    return Compiled(library, symbols, state_bytes, can_be_cached, owners)


def _compiled_methods(program: Program, definition: Definition, memory: Memory) -> dict[str, Any]:
    """Those that the engine calls, once each is seen to return what it should."""
    agent = (types.intp,) if definition.agents else ()
    rewards = (types.float64[::1],) if definition.agents else ()
    arguments = {
        "reset": (RNG,),
        "step": (type_of(memory.actions), *rewards, RNG),
        "observe": (*agent, type_of(memory.obs)),
        "action_mask": (*agent, types.boolean[::1]),
        "is_alive": agent,
        "whose_turn": (),
    }
    methods = {}
    for name, function in definition.methods.items():
        methods[name] = program.compiled(function)
        given = (memory.self_type, *arguments[name])
        call = cpu_target.typing_context.resolve_function_type(
            numba.typeof(methods[name]), given, {}
        )
        if rule := _broken_rule(name, call.return_type, bool(definition.agents)):
            raise messages.at(
                function, None, f"{rule}. It returns {checks.described(call.return_type)}"
            )
    return methods


def _broken_rule(method: str, result: Any, is_game: bool) -> str | None:
    if method == "step" and not is_game:
        parts = list(result) if isinstance(result, types.BaseTuple) else []
        are_flags = all(isinstance(part, _FLAG) for part in parts[1:])
        fits = len(parts) in (2, 3) and isinstance(parts[0], types.Float | _FLAG) and are_flags
        return None if fits else STEP_RETURNS
    rules: dict[str, tuple[Any, str]] = {
        "reset": (types.NoneType, RESET_RETURNS),
        "step": (_FLAG, GAME_STEP_RETURNS),
        "observe": (types.NoneType, RETURNS_NOTHING.format("observe", "obs")),
        "action_mask": (types.NoneType, RETURNS_NOTHING.format("action_mask", "mask")),
        "is_alive": (_FLAG, "is_alive must return True or False"),
        "whose_turn": (types.Integer, "whose_turn must return the index of an agent"),
    }
    wanted, rule = rules[method]
    return None if isinstance(result, wanted) else rule


# In the functions below, `batch`, `options`, `legal` and `values` are addresses. Before an env
# steps, its index goes into `failed_env`, so that an error names the right env.


def _single_agent_functions(
    definition: Definition, memory: Memory, methods: dict[str, Any]
) -> Functions:
    self_of, actions_of, take_action, blank_obs = _accessors(memory)
    users_reset, users_step, users_observe = (methods[x] for x in ("reset", "step", "observe"))
    rewards, failed_env = batch_entries("rewards", np.float64), batch_entries("failed_env", np.intp)
    terminated, truncated = (batch_entries(x, np.bool_) for x in ("terminated", "truncated"))
    can_truncate = len(users_step.nopython_signatures[0].return_type) == 3

    def reset(batch: int, env: int, options: int) -> None:
        users_reset(self_of(batch, env), rng_of(batch, env))

    def step(batch: int) -> None:
        for env in range(num_envs_of(batch)):
            failed_env(batch, 0)[0] = env
            take_action(batch, env, 0, True)
            result = users_step(self_of(batch, env), actions_of(batch, env), rng_of(batch, env))
            rewards(batch, env)[0] = result[0]
            terminated(batch, env)[0] = result[1] != 0
            truncated(batch, env)[0] = can_truncate and result[-1] != 0

    def observe(batch: int, env: int, agent: int) -> None:
        users_observe(self_of(batch, env), blank_obs(batch, env, 0))

    return {"reset": reset, "step": step, "observe": observe}


def _game_functions(definition: Definition, memory: Memory, methods: dict[str, Any]) -> Functions:
    agents, takes_turns = len(definition.agents), definition.takes_turns
    self_of, actions_of, take_action, blank_obs = _accessors(memory)
    users_reset, users_step, users_observe = (methods[x] for x in ("reset", "step", "observe"))
    is_alive = methods.get("is_alive", _always_alive)
    whose_turn = methods.get("whose_turn", _no_turn)
    rewards_of = batch_entries("rewards", np.float64, agents)
    alive_of, terminated_of = (batch_entries(x, np.bool_, agents) for x in ("alive", "terminated"))
    turn_of, failed_env = (batch_entries(x, np.intp) for x in ("turns", "failed_env"))

    def reset(batch: int, env: int, options: int) -> None:
        self, alive = self_of(batch, env), alive_of(batch, env)
        users_reset(self, rng_of(batch, env))
        any_alive = False
        for agent in range(agents):
            alive[agent] = is_alive(self, agent) != 0
            any_alive |= alive[agent]
        if any_alive:
            turn_of(batch, env)[0] = whose_turn(self)

    def step(batch: int) -> None:
        for env in range(num_envs_of(batch)):
            failed_env(batch, 0)[0] = env
            self, alive, turn = self_of(batch, env), alive_of(batch, env), turn_of(batch, env)
            for agent in range(agents):
                take_action(batch, env, agent, agent == turn[0] if takes_turns else alive[agent])
            ended = users_step(
                self, actions_of(batch, env), rewards_of(batch, env), rng_of(batch, env)
            )
            terminated, any_left = terminated_of(batch, env), False
            for agent in range(agents):
                if alive[agent]:
                    terminated[agent] = ended != 0 or not is_alive(self, agent)
                    any_left |= not terminated[agent]
            if any_left:
                turn[0] = whose_turn(self)

    def observe(batch: int, env: int, agent: int) -> None:
        users_observe(self_of(batch, env), agent, blank_obs(batch, env, agent))

    return {"reset": reset, "step": step, "observe": observe}


def _accessors(memory: Memory) -> tuple[Any, ...]:
    """Compiled code can use these as plain variables, but not as attributes."""
    return memory.self_of, memory.actions_of, memory.take_action, memory.blank_obs


def _mask_function(definition: Definition, memory: Memory, users_mask: Any) -> Callable[..., None]:
    self_of, mask_at = memory.self_of, array_at(np.bool_, definition.choices)

    def single_agent(batch: int, env: int, agent: int, legal: int) -> None:
        users_mask(self_of(batch, env), mask_at(legal))

    def in_a_game(batch: int, env: int, agent: int, legal: int) -> None:
        users_mask(self_of(batch, env), agent, mask_at(legal))

    return in_a_game if definition.agents else single_agent


def _info_function(memory: Memory) -> Callable[..., None]:
    write_infos = memory.write_infos

    def info(batch: int, env: int, agent: int, values: int) -> None:
        write_infos(batch, env, agent, values)

    return info


@numba.njit(**OPTIONS)
def _always_alive(self: Any, agent: int) -> bool:
    return True


@numba.njit(**OPTIONS)
def _no_turn(self: Any) -> int:
    return 0


def _export(context: Any, module: Any, result: Any, symbol: str, digest: str) -> None:
    """Add a function that C can call. It returns NULL, or the text of an exception."""
    text = cgutils.voidptr_t
    signature = result.signature
    function = ir.Function(
        module, ir.FunctionType(text, [cgutils.intp_t] * len(signature.args)), symbol
    )
    builder = ir.IRBuilder(function.append_basic_block())
    inner = context.declare_function(module, result.fndesc)
    status, _ = context.call_conv.call_function(
        builder, inner, types.none, signature.args, function.args
    )
    with builder.if_then(status.is_error, likely=False):
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        builder.call(_raising_function(context, module, status), status)
        places = [cgutils.alloca_once(builder, python.pyobj) for _ in range(3)]
        python.err_fetch(*places)
        kind, value, trace = map(builder.load, places)
        describe = cgutils.get_or_insert_function(
            module,
            ir.FunctionType(text, [text, python.pyobj, python.pyobj]),
            "vecenv_describe_error",
        )
        message = builder.call(describe, [context.insert_const_string(module, digest), kind, value])
        for part in (kind, value, trace):
            python.decref(part)
        python.gil_release(gil)
        fallback = context.insert_const_string(module, _NO_MESSAGE)
        builder.ret(builder.select(cgutils.is_null(builder, message), fallback, message))
    builder.ret(ir.Constant(text, None))


def _raising_function(context: Any, module: Any, status: Any) -> Any:
    """Sets Python's exception from a status. It may return early, so its caller takes the GIL."""
    signature = ir.FunctionType(ir.VoidType(), [part.type for part in status])
    function = ir.Function(module, signature, module.get_unique_name("raise"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    context.call_conv.raise_error(
        builder, context.get_python_api(builder), status._make(function.args)
    )
    builder.ret_void()
    return function
