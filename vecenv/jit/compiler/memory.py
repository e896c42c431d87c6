"""How compiled code reaches an env's state, generator, actions and observation in a vecenv_batch.

A batch is passed as its address. The functions that take a `builder` write machine code, and the
intrinsics, made of those, can be called from compiled Python.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vecenv.jit import structs
from vecenv.jit.compiler.views import Slot, View, pointer_to, read, type_of
from vecenv.jit.definition import Definition, widened
from vecenv.rows.layout import Layout, round_up
from vecenv.rows.nodes import Branch, Leaf

_WORD = cgutils.intp_t
RNG = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")


def _word(builder: Any, address: Any, index: Any) -> Any:
    """The word at this index of a struct or an array."""
    words = builder.inttoptr(address, _WORD.as_pointer())
    return builder.load(builder.gep(words, [_WORD(index) if isinstance(index, int) else index]))


def _batch_field(builder: Any, batch: Any, name: str) -> Any:
    return _word(builder, batch, structs.BATCH.index(name))


def _state_address(builder: Any, batch: Any, env: Any) -> Any:
    offset = builder.mul(_batch_field(builder, batch, "state_stride"), env)
    return builder.add(_batch_field(builder, batch, "states"), offset)


def _addresses(builder: Any, addresses: Sequence[Any]) -> Any:
    return cgutils.pack_array(builder, addresses, _WORD)


def _intrinsic(result: Any, arguments: int, generate: Callable[..., Any]) -> Any:
    """A function of some integers, whose code is `generate(context, builder, *those)`."""
    signature = result(*[types.intp] * arguments)

    def typed() -> Any:
        return signature, lambda context, builder, _, args: generate(context, builder, *args)

    # Numba reads an intrinsic's arguments from its Python signature, so `*args` will not do.
    by_count: dict[int, Any] = {
        1: lambda _, a: typed(),
        2: lambda _, a, b: typed(),
        3: lambda _, a, b, c: typed(),
        4: lambda _, a, b, c, d: typed(),
    }
    return intrinsic(by_count[arguments])


def _nested(label: str, layout: Layout, slots: Sequence[Slot], addresses: int, build: str) -> Any:
    """A Slot or a View, nested like the layout's space. `slots` has one for each of its leaves."""
    remaining = iter(slots)

    def nest(name: str, node: Leaf | Branch) -> Slot | View:
        if isinstance(node, Leaf):
            return next(remaining)
        parts = {key: nest(f"{name}[{key!r}]", part) for key, part in node.parts.items()}
        return View(name, parts, addresses, build)

    return nest(label, layout.root)


def array_at(dtype: Any, length: int) -> Any:
    """An intrinsic from an address to the array that is there."""
    slot = Slot(0, 0, np.dtype(dtype), (length,))

    def generate(context: Any, builder: Any, address: Any) -> Any:
        return read(context, builder, slot, _addresses(builder, [address]))

    return _intrinsic(type_of(slot), 1, generate)


def batch_entries(name: str, dtype: Any, length: int = 1) -> Any:
    """An intrinsic from a batch and an env to that env's `length` entries of one of its arrays."""
    slot = Slot(0, 0, np.dtype(dtype), (length,))

    def generate(context: Any, builder: Any, batch: Any, env: Any) -> Any:
        offset = builder.mul(env, _WORD(length * slot.dtype.itemsize))
        address = builder.add(_batch_field(builder, batch, name), offset)
        return read(context, builder, slot, _addresses(builder, [address]))

    return _intrinsic(type_of(slot), 2, generate)


def _generator(context: Any, builder: Any, batch: Any, env: Any) -> Any:
    """A Generator that draws from the env's vecenv_rng, and that no Python object owns."""
    address = _word(builder, _batch_field(builder, batch, "rngs"), env)
    generator = cgutils.create_struct_proxy(RNG)(context, builder)
    kind = context.data_model_manager[RNG].get_type("bit_generator")
    bits = cgutils.create_struct_proxy(kind)(context, builder)
    bits.bit_generator = address
    bits.state = bits.state_address = _word(builder, address, structs.RNG.index("state"))
    for name in ("next_uint64", "next_uint32", "next_double"):
        setattr(bits, f"fnptr_{name}", _word(builder, address, structs.RNG.index(name)))
    generator.bit_generator = bits._getvalue()  # noqa: SLF001
    return generator._getvalue()  # noqa: SLF001


num_envs_of = _intrinsic(
    types.intp, 1, lambda _, builder, batch: _batch_field(builder, batch, "count")
)
rng_of = _intrinsic(RNG, 2, _generator)


class Memory:
    """The types of one env's arguments, and the intrinsics that give their values.

    An env's state is its record, followed by a widened copy of its agents' actions.
    """

    def __init__(self, definition: Definition, constants: Sequence[str], build: str) -> None:
        self.definition, self.agents = definition, len(definition.agents) or 1
        self.fields = {
            name: Slot(0, offset, dtype.base, dtype.shape)
            for name, (dtype, offset, *_) in (definition.record.fields or {}).items()
        }
        self.self_type = View("self", dict(self.fields), 1, build, constants)

        by_agent = (self.agents,) if definition.agents else ()
        self.action_slots, end = [], definition.record.itemsize
        for leaf in definition.actions.leaves:
            slot = Slot(0, round_up(end, 8), widened(leaf.dtype), (*by_agent, *leaf.shape))
            self.action_slots.append(slot)
            end = slot.offset + math.prod(slot.shape) * slot.dtype.itemsize
        self.state_bytes = end
        label = "actions" if by_agent else "action"
        self.actions = _nested(label, definition.actions, self.action_slots, 1, build)

        # A lone Discrete is an array of one, since a number could not be filled in.
        least = () if definition.obs.packed else (1,)
        leaves = definition.obs.leaves
        self.obs_slots = [Slot(at, 0, x.dtype, x.shape or least) for at, x in enumerate(leaves)]
        self.obs = _nested("obs", definition.obs, self.obs_slots, len(leaves), build)

        self.self_of = _intrinsic(self.self_type, 2, self._state)
        self.actions_of = _intrinsic(type_of(self.actions), 2, self._actions)
        self.take_action = _intrinsic(types.none, 4, self._take_action)
        self.blank_obs = _intrinsic(type_of(self.obs), 3, self._blank_obs)
        self.write_infos = _intrinsic(types.none, 4, self._write_infos)

    def _state(self, _context: Any, builder: Any, batch: Any, env: Any) -> Any:
        return _addresses(builder, [_state_address(builder, batch, env)])

    def _actions(self, context: Any, builder: Any, batch: Any, env: Any) -> Any:
        return read(context, builder, self.actions, self._state(context, builder, batch, env))

    def _leaf_address(
        self, builder: Any, batch: Any, role: str, leaf: int, env: Any, agent: Any
    ) -> Any:
        """As the macros VECENV_OBS and VECENV_ACTION of vecenv.h find it."""
        index = builder.add(_WORD(leaf * self.agents), agent)
        offset = builder.mul(index, _WORD(8 * len(structs.ARRAY)))
        array = builder.add(_batch_field(builder, batch, role), offset)
        data, stride = (_word(builder, array, at) for at in range(len(structs.ARRAY)))
        return builder.add(data, builder.mul(stride, env))

    def _take_action(
        self, context: Any, builder: Any, batch: Any, env: Any, agent: Any, acts: Any
    ) -> Any:
        """Copy an agent's action into the state, or zeros unless it `acts`."""
        state, acts = self._state(context, builder, batch, env), cgutils.is_true(builder, acts)
        for at, (leaf, slot) in enumerate(
            zip(self.definition.actions.leaves, self.action_slots, strict=True)
        ):
            given, wide = numba.from_dtype(leaf.dtype), numba.from_dtype(slot.dtype)
            address = self._leaf_address(builder, batch, "actions", at, env, agent)
            source = builder.inttoptr(address, context.get_data_type(given).as_pointer())
            size = _WORD(math.prod(leaf.shape))
            target = builder.gep(
                pointer_to(context, builder, slot, state), [builder.mul(agent, size)]
            )
            with cgutils.for_range(builder, size) as loop:
                value = context.unpack_value(builder, given, builder.gep(source, [loop.index]))
                value = context.cast(builder, value, given, wide)
                value = builder.select(acts, value, ir.Constant(value.type, 0))
                context.pack_value(builder, wide, value, builder.gep(target, [loop.index]))
        return context.get_dummy_value()

    def _blank_obs(self, context: Any, builder: Any, batch: Any, env: Any, agent: Any) -> Any:
        """An agent's observation, filled with zeros."""
        addresses = []
        for at, leaf in enumerate(self.definition.obs.leaves):
            addresses.append(self._leaf_address(builder, batch, "obs", at, env, agent))
            cgutils.memset(
                builder, builder.inttoptr(addresses[-1], cgutils.voidptr_t), _WORD(leaf.nbytes), 0
            )
        return read(context, builder, self.obs, _addresses(builder, addresses))

    def _write_infos(
        self, context: Any, builder: Any, batch: Any, env: Any, agent: Any, address: Any
    ) -> Any:
        state = self._state(context, builder, batch, env)
        values = builder.inttoptr(address, ir.DoubleType().as_pointer())
        for at, name in enumerate(self.definition.infos):
            slot = self.fields[name]
            item = numba.from_dtype(slot.dtype)
            pointer = builder.gep(
                pointer_to(context, builder, slot, state), [agent if slot.shape else _WORD(0)]
            )
            value = context.cast(
                builder, context.unpack_value(builder, item, pointer), item, types.float64
            )
            builder.store(value, builder.gep(values, [_WORD(at)]))
        return context.get_dummy_value()
