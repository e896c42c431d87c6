"""Compiles the user's methods and helpers, with two passes of our own in Numba's pipeline."""

import functools
import types
from typing import Any

import numba
from llvmlite import ir as llvm
from numba.core import cgutils, compiler, compiler_machinery, ir, lowering
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import InlineClosureLikes

from vecenv.jit.compiler import checks, messages
from vecenv.jit.compiler.constants import Constants
from vecenv.jit.compiler.rewriting import rewrite
from vecenv.jit.compiler.super_opcodes import without_super_opcodes
from vecenv.jit.sources import Sources, python_function

# Only other compiled code calls these functions.
OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def renamed(function: Any, build: str) -> Any:
    """A copy whose machine code gets a name of its own.

    Numba names code after its function. Code from the cache could otherwise take the name of
    another version's, in the same process, and be called in its place.
    """
    parts = (function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy = types.FunctionType(without_super_opcodes(function.__code__), *parts)
    copy.__qualname__ = f"{function.__qualname__}_{build}"
    return copy


class Program:
    """The functions of one env."""

    def __init__(self, env: Any, sources: Sources, build: str) -> None:
        self.env, self.sources, self.build = env, sources, build
        self.functions: dict[types.FunctionType, Any] = {}

    def compiled(self, function: types.FunctionType) -> Any:
        """It is compiled when it is first called, for the types of that call."""
        if function not in self.functions:
            assert function in self.sources.functions, f"the digest does not cover {function}"
            if function.__kwdefaults__:
                raise messages.at(
                    function, None, "Numba cannot compile a default after `*`: remove the `*`"
                )
            if any(map(python_function, function.__defaults__ or ())):
                raise messages.at(
                    function, None, "a function cannot be a default argument here: pass it"
                )
            pipeline = functools.partial(_Compiler, self, function)
            jit = numba.njit(boundscheck=True, pipeline_class=pipeline, **OPTIONS)
            self.functions[function] = jit(renamed(function, self.build))
        return self.functions[function]


class _Compiler(compiler.CompilerBase):
    def __init__(self, program: Program, function: types.FunctionType, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.program, self.state.users_function = program, function

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_Rewriting, InlineClosureLikes)
        pipeline.passes = [
            (_Lowering if each is NativeLowering else each, name) for each, name in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        try:
            return super().compile_extra(function)
        except messages.CompileError:
            raise
        except Exception as error:  # Numba raises many kinds for code that it cannot take
            raise messages.reworded(self.state.users_function, error) from error


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Rewriting(compiler_machinery.FunctionPass):
    _name = "vecenv_rewriting"

    def __init__(self) -> None:  # the base class declares it abstract
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        program = state.program
        constants = Constants(state.func_ir, state.users_function, program.env, program.compiled)
        rewrite(state.func_ir, constants)
        return True


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "vecenv_lowering"

    def run_pass(self, state: Any) -> Any:
        function = state.users_function
        index = state.program.sources.functions.index(function)
        state.metadata["vecenv"] = index, function.__code__.co_firstlineno
        return super().run_pass(state)

    @property
    def lowering_class(self) -> Any:
        return _NotingLines


class _NotingLines(lowering.Lower):
    """Any way out of a statement but `return` is an error. It notes the line, for the traceback.

    So a traceback costs nothing until there is an error.
    """

    def lower_inst(self, statement: Any) -> None:
        builder = self.builder
        current, blocks_before = builder.block, len(builder.function.blocks)
        super().lower_inst(statement)
        if isinstance(statement, ir.Return):
            return
        index, first_line = self.metadata["vecenv"]
        numbers = (
            cgutils.intp_t(index),
            cgutils.intp_t((statement.loc.line or first_line) - first_line),
        )
        for block in (current, *builder.function.blocks[blocks_before:]):
            if isinstance(block.terminator, llvm.Ret):
                before_leaving = llvm.IRBuilder(block)
                before_leaving.position_before(block.terminator)
                checks.call_back(before_leaving, "vecenv_note_line", *numbers)
