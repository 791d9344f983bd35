"""Visits the states of a loop backwards, keeping one for each bit of the trip count.

States are numbered so that the last is `2**bits`. The one whose number ends in `k` zeros is kept in
slot `k`, so going back one step finds an earlier state at a cleared bit, and runs on from there:
`n` trips cost about `n * log2(n) / 2` more. Numbering from the end makes lanes with different trip
counts run on for equally long at the same moments, so that they do not wait for one another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.control.flow import Rewind
from jaxstencil._ir.control.varying import call_locally, zeros
from jaxstencil._ir.jaxprs import split

_ONE, _TOP_BIT = np.uint32(1), np.uint32(31)
_BLOCK_BITS = 3


def rewind(
    trips: Any,
    most_trips: int,
    state: list[Any],
    carry: Any,
    advance: Callable[[Any, list[Any]], list[Any]],
    retreat: Callable[[Any, list[Any], Any], Any],
) -> Any:
    """`carry = retreat(i, state_i, carry)` for `i` from `trips - 1` down to 0.

    `advance(i, state_i)` gives the next state.
    """
    bits = max(most_trips, 1).bit_length()
    end = np.uint32(2**bits)
    first = end - trips.astype(np.uint32)
    trip = lambda number: (number - first).astype(np.int32)

    def to_next_slot(goal: Any, at: Any, state: Any, slots: Any) -> Any:
        bit = _highest_bit(at ^ goal)
        stop = goal >> bit << bit
        step = lambda x: (x[0] + _ONE, advance(trip(x[0]), x[1]))
        _, state = lax.while_loop(lambda x: x[0] < stop, step, (at, state))
        return stop, state, [lax.dynamic_update_index_in_dim(*x, bit, 0) for x in zip(slots, state)]

    def step_back(number: Any, slots: Any, carry: Any) -> Any:
        goal = number - _ONE
        kept = number & goal
        slot = lax.select(kept > first, _highest_bit(kept ^ (kept - _ONE)), np.uint32(bits))
        state = [lax.dynamic_index_in_dim(x, slot, keepdims=False) for x in slots]
        _, state, slots = lax.while_loop(
            lambda x: x[0] < goal,
            lambda x: to_next_slot(goal, *x),
            (lax.max(kept, first), state, slots),
        )
        return goal, slots, retreat(trip(goal), state, carry)

    # The last slot keeps the first state.
    slots = [lax.broadcast(x, [bits + 1]) for x in state]
    return lax.while_loop(lambda x: x[0] > first, lambda x: step_back(*x), (end, slots, carry))[2]


def rewind_in_blocks(
    trips: Any,
    most_trips: int,
    state: list[Any],
    carry: Any,
    advance: Callable[[Any, list[Any]], list[Any]],
    retreat: Callable[[Any, list[Any], Any], Any],
) -> Any:
    """`rewind` for code in registers, where choosing a slot costs a select for each slot.

    It rewinds whole blocks of trips, of which the first may be short. A block's states go on a
    stack that is shifted, and never indexed.
    """
    size = np.int32(2**_BLOCK_BITS)
    blocks = (trips >> _BLOCK_BITS) + lax.min(trips & (size - 1), np.int32(1))

    def span(block: Any) -> tuple[Any, Any]:
        stop = trips - (blocks - 1 - block) * size
        return lax.max(stop - size, np.int32(0)), stop

    def advance_block(block: Any, state: list[Any]) -> list[Any]:
        return lax.fori_loop(*span(block), advance, state)

    def retreat_block(block: Any, state: list[Any], carry: Any) -> Any:
        start, stop = span(block)
        push = lambda i, stack: [advance(i, stack[0]), *stack[:-1]]
        stack = lax.fori_loop(start, stop - 1, push, [state] * size)
        pop = lambda i, x: ([*x[0][1:], x[0][-1]], retreat(stop - 1 - i, x[0][0], x[1]))
        return lax.fori_loop(np.int32(0), stop - start, pop, (stack, carry))[1]

    if most_trips <= size:
        return retreat_block(blocks - 1, state, carry)
    return rewind(
        blocks, ceil_div(most_trips, int(size)), state, carry, advance_block, retreat_block
    )


def one_lane(
    flow: Rewind,
    trips: Any,
    *arrays: Any,
    way: Callable[..., Any] = rewind,
    call: Callable[..., list[Any]] = call_locally,
) -> list[Any]:
    consts, state, carry = split(arrays, len(flow.consts), len(flow.state))

    def retreat(_: Any, state: Any, sums: Any) -> Any:
        carry, terms = split(call(flow.back, *consts, *state, *sums[0]), len(flow.carry))
        return carry, list(map(lax.add, sums[1], terms))

    advance = lambda _, state: call(flow.body, *consts, *state)
    totals = [zeros(aval) for aval in flow.totals]
    carry, totals = way(trips, flow.most_trips, state, (carry, totals), advance, retreat)
    return carry + totals


def _highest_bit(x: Any) -> Any:
    return _TOP_BIT - lax.clz(x)
