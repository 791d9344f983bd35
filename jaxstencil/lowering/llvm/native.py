"""Calls generated code from JAX: the one entry point that each primitive's emitter uses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxstencil.lowering.llvm import abi, compiler, launcher
from jaxstencil.lowering.llvm.builder import I64, POINTER, VOID, Code, Int
from jaxstencil.lowering.llvm.memory import Memory

# Waking a thread costs about as much as this many scalar operations in vector code.
_LEAST_WORK = 1 << 19
_MOST_TASKS = 256
_CHEAP_TO_XLA = 1024


@dataclasses.dataclass(frozen=True)
class Task:
    """One share of the work. `scratch` is the running thread's own, aligned and uninitialised."""

    code: Code
    index: Int
    operands: list[Memory]
    results: list[Memory]
    scratch: Memory

    def share(self, units: int, tasks: int) -> tuple[Int, Int]:
        """This task's range, when `units` are divided evenly."""
        each, extra = divmod(units, tasks)
        start = lambda index: index * each + index.min(extra)
        return start(self.index), start(self.index + 1)


def task_count(work: float, units: int) -> int:
    """How many tasks to make of `work` scalar operations, which split into at most `units`.

    It does not depend on the number of threads, so neither does the order of a sum by tasks.
    Fused time steps are the exception: they sum by tiles, which are cut to suit the cores.
    """
    return int(max(1, min(work // _LEAST_WORK, units, _MOST_TASKS)))


def call(
    emit_task: Callable[[Task], None],
    operands: Sequence[Any],
    results: Sequence[Any],
    *,
    tasks: int,
    scratch_bytes: int = 0,
    aliases: Mapping[int, int] | None = None,
    may_be_long: bool = False,
) -> list[Any]:
    """Run the code that `emit_task` emits, once for each task, in any order and in parallel.

    Arrays are dense and row-major. `results` gives shapes and dtypes, and `aliases` maps an operand
    to the result that takes over its memory. With `may_be_long`, Python stays free to hear Ctrl-C.
    """
    abi.version()
    operands = [*operands, _ballast()] if may_be_long else operands
    task = define_task(emit_task, operands, results, tasks)
    sizes = [math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in results]
    # Memory that is updated in place has its pages already.
    sizes = [0 if i in dict(aliases or {}).values() else size for i, size in enumerate(sizes)]
    _define_handler(task.module, task, tasks, scratch_bytes, sizes)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    target = jax.ffi.ffi_call(
        compiler.register(task.module), shapes, input_output_aliases=dict(aliases or {})
    )
    return list(target(*operands))


def _ballast() -> Any:
    """An operand that is never read, and that XLA counts as work.

    XLA counts none for a custom call, and runs a program with little work on the caller's thread.
    """
    numbers = jax.lax.iota(np.int32, _CHEAP_TO_XLA + 1)
    return numbers * numbers


def define_task(
    emit_task: Callable[[Task], None], operands: Sequence[Any], results: Sequence[Any], tasks: int
) -> ir.Function:
    """`void task(void** buffers, int64 number, void* scratch)`, in a module of its own."""
    code = Code.define(ir.Module(), "task", VOID, [POINTER, I64, POINTER])
    code.function.linkage = "internal"
    table, number, scratch = code.function.args
    buffers = [
        Memory(
            code,
            code.load(code.gep(table, [I64(i)], source_etype=POINTER), typ=POINTER),
            np.dtype(x.dtype),
        )
        for i, x in enumerate([*operands, *results])
    ]
    index = code.int(number) * _spread(tasks) % tasks
    emit_task(
        Task(
            code,
            index,
            buffers[: len(operands)],
            buffers[len(operands) :],
            Memory(code, scratch, np.dtype("u1")),
        )
    )
    code.ret_void()
    return code.function


def _spread(tasks: int) -> int:
    """A step that visits every task, and keeps those that run together off one another's pages."""
    return next(
        step
        for step in range(max(1, round(0.382 * tasks)), tasks + 1)
        if math.gcd(step, tasks) == 1
    )


def _define_handler(
    module: ir.Module, task: ir.Function, tasks: int, scratch_bytes: int, sizes: list[int]
) -> None:
    table = ir.GlobalVariable(module, ir.ArrayType(I64, len(sizes)), "result_bytes")
    table.initializer, table.linkage, table.global_constant = (
        table.value_type(sizes),
        "private",
        True,
    )
    code = Code.define(module, compiler.HANDLER, POINTER, [POINTER])
    code.ret(
        code.external(
            launcher.NAME,
            POINTER,
            code.function.args[0],
            task,
            I64(tasks),
            I64(scratch_bytes),
            table,
        )
    )
