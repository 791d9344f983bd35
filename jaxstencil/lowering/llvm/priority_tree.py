"""Draws from a tree of priorities, and updates of it. A row of the tree is one vector.

Both take every cell through one level before the next, so that no step waits for the one before.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import I1, I32, I64, Code, Int
from jaxstencil.lowering.llvm.mappable import Call, mappable

# What one cell costs at one level, in the scalar operations that tasks are sized by.
_WORK = 128


@mappable
def set_priorities(
    nodes: Any, cells: Any, priorities: Any, *, starts: tuple[int, ...], repeats: bool
) -> Call:
    width = nodes.shape[1]

    def emit(task: native.Task) -> None:
        code, tree = task.code, task.results[0]
        is_held = lambda cell: (cell >= 0) & (cell < starts[1] * width)
        with code.loop(0, cells.size) as i:
            cell = (task.operands[1] + i).load_index()
            with code.when(is_held(cell), likely=True):
                (tree + cell).store_scalar((task.operands[2] + i).load_scalar())
        for level, (below, start) in enumerate(itertools.pairwise(starts[:-1]), 1):
            last = code.variable(code.int(-1))
            with code.loop(0, cells.size) as i:
                cell = (task.operands[1] + i).load_index()
                row = cell // width**level
                with code.when(is_held(cell) & ~row.equals(last.get())):
                    mean = _mean(code, (tree + (row + below) * width).load(width))
                    (tree + (row + start * width)).store_scalar(mean)
                    last.set(row)

    return Call(emit, [nodes], work=cells.size * len(starts) * _WORK, in_place=1)


@mappable
def descend(nodes: Any, fractions: Any, *, starts: tuple[int, ...]) -> Call:
    (depth, count), width = fractions.shape, nodes.shape[1]
    tasks = native.task_count(work := fractions.size * _WORK, count)

    def emit(task: native.Task) -> None:
        code, (tree, given), (cells, probabilities) = task.code, task.operands, task.results
        share = task.share(count, tasks)
        for step, level in enumerate(reversed(range(depth))):
            # Only a tree that was tampered with leads past the end of a level.
            entries = starts[level] - starts[level - 1] if level else starts[1] * width
            with code.loop(*share) as i:
                row = (cells + i).load_index() if step else code.int(0)
                children = (tree + (row + starts[level]) * width).load(width)
                lane = _choice(code, children, (given + step * count + i).load_scalar())
                child = (row * width + lane).min(entries - 1)
                (cells + i).store_scalar(code.trunc(child.value, I32))
                if level:
                    (tree + (child + starts[level - 1]) * width).prefetch()
        top = _mean(code, (tree + starts[-2] * width).load(width))
        is_empty = code.fcmp_unordered("<=", top, top.type(0))
        with code.loop(*share) as i:
            cell = (cells + i).load_index()
            ratio = code.fdiv((tree + cell).load_scalar(), code.select(is_empty, top.type(1), top))
            (probabilities + i).store_scalar(code.fmul(ratio, top.type(float(width) ** -depth)))
            (cells + i).store_scalar(code.select(is_empty, I32(-1), code.trunc(cell.value, I32)))

    results = [jax.ShapeDtypeStruct((count,), dtype) for dtype in (np.int32, np.float32)]
    return Call(emit, results, tasks, work)


def _shares(code: Code, row: Any) -> Any:
    return code.fmul(row, code.filled(row.type, 1 / row.type.count))


def _mean(code: Code, row: Any) -> Any:
    return code.extract_element(code.fold_lanes(code.fadd, _shares(code, row)), I32(0))


def _choice(code: Code, row: Any, fraction: Any) -> Int:
    """The last lane that is positive, and has at most that fraction of the row before it."""
    width, zeros = row.type.count, code.filled(row.type, 0.0)
    shifted = lambda x, step: code.shuffle(zeros, x, range(width - step, 2 * width - step))
    sums = row = _shares(code, row)
    for step in 1, 2, 4, 8:
        sums = code.fadd(sums, shifted(sums, step))
    bound = code.fmul(code.splat(fraction, width), code.shuffle(sums, sums, [width - 1] * width))
    is_passed = code.and_(
        code.fcmp_ordered(">", row, zeros), code.fcmp_ordered("<=", shifted(sums, 1), bound)
    )
    bits = code.int(code.zext(code.bitcast(is_passed, ir.IntType(width)), I64)) | 1
    return 63 - code.int(code.intrinsic("ctlz", bits.value, I1(1)))
