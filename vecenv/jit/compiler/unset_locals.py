"""Makes it an error to read a local variable that has not been set. Numba would read it as zero."""

from collections.abc import Iterator
from typing import Any

from numba.core import analysis, ir, types
from numba.extending import intrinsic

from vecenv.jit.compiler.checks import raise_if


def variables_read_by(statement: Any) -> list[Any]:
    value = statement.value if isinstance(statement, ir.Assign) else statement
    if isinstance(value, ir.Var):
        return [value]
    return value.list_vars() if isinstance(value, ir.Inst) else []


def check_unset_locals(blocks: dict[int, Any]) -> None:
    """Give a flag to each variable that some path reads too early. Each read checks it."""
    first = blocks[min(blocks)]
    flags = {name: first.scope.redefine("$is_set", first.loc) for name in _maybe_unset(blocks)}

    def checked(statement: Any) -> Iterator[Any]:
        def assign(value: Any) -> Any:
            return ir.Assign(value, first.scope.redefine("$vecenv", statement.loc), statement.loc)

        for variable in variables_read_by(statement):
            if variable.name in flags:
                check = assign(ir.Global("check", _require_set, statement.loc))
                name = assign(ir.Const(variable.unversioned_name, statement.loc))
                arguments = [flags[variable.name], name.target]
                call = assign(ir.Expr.call(check.target, arguments, (), statement.loc))
                yield from (check, name, call)
        yield statement
        if isinstance(statement, ir.Assign) and statement.target.name in flags:
            yield ir.Assign(
                ir.Const(True, statement.loc), flags[statement.target.name], statement.loc
            )

    for block in blocks.values():
        block.body = [new for old in block.body for new in checked(old)]
    first.body[:0] = [ir.Assign(ir.Const(False, first.loc), x, first.loc) for x in flags.values()]


def _maybe_unset(blocks: dict[int, Any]) -> list[str]:
    """The user's variables that some path from the start reads before it sets them."""
    graph, summary = analysis.compute_cfg_from_blocks(blocks), analysis.compute_use_defs(blocks)
    needed = {label: set(summary.usemap[label]) for label in blocks}  # when each block begins
    has_grown = True
    while has_grown:
        has_grown = False
        for label, own in needed.items():
            later = set().union(*(needed[after] for after, _ in graph.successors(label)))
            if new := later - summary.defmap[label] - own:
                own |= new
                has_grown = True
    return sorted(name for name in needed[min(blocks)] if "$" not in name)  # "$" marks a temporary


@intrinsic(prefer_literal=True)
def _require_set(_typing: Any, is_set: Any, name: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        message = f"the variable {name.literal_value!r} is read before it has been set"
        raise_if(context, builder, builder.not_(args[0]), UnboundLocalError, message)
        return context.get_dummy_value()

    return (types.none(types.boolean, name), generate) if isinstance(name, types.Literal) else None
