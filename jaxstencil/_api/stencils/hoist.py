"""Rewrites a kernel's jaxpr so that every read of a window is an input, at constant offsets."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._api.stencils import accumulation
from jaxstencil._api.stencils import window as windows
from jaxstencil._api.stencils.picking import picked
from jaxstencil._api.stencils.reads import MOST_READ_SINGLY, PositionRead, WindowRead, from_one_box
from jaxstencil._api.stencils.repeats import ASSOCIATIVE, rolled_up
from jaxstencil._api.stencils.window import Window, position_p, tap_p
from jaxstencil._base import compat
from jaxstencil._ir import graph
from jaxstencil._ir.kernel import check_window_size

Halo = tuple[tuple[int, int], ...]

# Each of these is traced on its own: a trip of a loop that is unrolled, and an index into a window.
_MOST_UNROLLED = 16384
_MOST_READS = 65536


def hoist_reads(
    jaxpr: core.ClosedJaxpr, neighborhood: Halo | None
) -> tuple[list[graph.Value], list[WindowRead]]:
    """The kernel as a graph on `WindowRead`s and `PositionRead`s, and every read, used or not."""
    folds = any(graph.contains(eqn, _has_computed_offset) for eqn in jaxpr.jaxpr.eqns)
    reads: dict[WindowRead, None] = {}
    body = graph.trace(lambda request: _Hoister(request, neighborhood, folds, reads).run(jaxpr, []))
    return rolled_up(body), list(reads)


def _has_computed_offset(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is tap_p and bool(eqn.invars)


def _reads_window(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive in (tap_p, position_p)


def _is_known(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer)


@dataclasses.dataclass
class _Hoister:
    request: graph.Request
    neighborhood: Halo | None
    folds_constants: bool
    reads: dict[WindowRead, None]
    unrolled: int = 0
    copies: int = 1

    def run(self, jaxpr: core.ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        env = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts))
        env.update(zip(jaxpr.jaxpr.invars, arguments, strict=True))

        def value_of(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else env[atom]

        for eqn in jaxpr.jaxpr.eqns:
            env.update(zip(eqn.outvars, self._apply(eqn, list(map(value_of, eqn.invars)))))
        return list(map(value_of, jaxpr.jaxpr.outvars))

    def _apply(self, eqn: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        if eqn.primitive is tap_p:
            return [self._tap(arguments, **eqn.params)]
        if eqn.primitive is position_p:
            return [self.request(PositionRead(**eqn.params), eqn.outvars[0].aval)]
        if (callee := compat.called_jaxpr(eqn)) is not None:
            return self.run(callee, arguments)
        if graph.contains(eqn, _reads_window):
            return self._rebuild(eqn, arguments)
        if self.folds_constants and not eqn.effects and all(map(_is_known, arguments)):
            with jax.core.eval_context():
                return compat.bind(eqn, arguments)
        return compat.bind(eqn, arguments)

    def _rebuild(self, eqn: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        params = eqn.params
        match eqn.primitive.name:
            case "cond":
                # Closing over the operands keeps the constant ones constant.
                branches = [
                    functools.partial(self.run, b, arguments[1:]) for b in params["branches"]
                ]
                return lax.switch(arguments[0], branches)
            case "while":
                tests, bodies = (
                    params["cond_nconsts"],
                    params["cond_nconsts"] + params["body_nconsts"],
                )
                return lax.while_loop(
                    lambda state: self.run(params["cond_jaxpr"], arguments[:tests] + state)[0],
                    lambda state: self.run(params["body_jaxpr"], arguments[tests:bodies] + state),
                    arguments[bodies:],
                )
            case "scan":
                return self._scan(eqn, arguments)
        raise TypeError(
            f"A window is indexed inside {eqn.primitive.name}, where reads cannot be followed. "
            "Index it first, and pass the values in."
        )

    def _scan(self, eqn: core.JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        const_count, carry_count = compat.scan_counts(eqn)
        consts, rest = arguments[:const_count], arguments[const_count:]
        carry, xs = rest[:carry_count], rest[carry_count:]
        length, reverse = eqn.params["length"], eqn.params["reverse"]

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(eqn.params["jaxpr"], consts + carry + x)
            return results[:carry_count], results[carry_count:]

        if length == 0:
            avals: list[Any] = [var.aval for var in eqn.outvars[carry_count:]]
            return carry + [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
        is_long = accumulation.trips(eqn) * self.copies > MOST_READ_SINGLY
        if is_long and graph.contains(eqn, _has_computed_offset):
            roles = accumulation.roles_of(eqn)
            counters = [x for x, role in zip(carry, roles or []) if isinstance(role, int)]
            if roles is not None and all(map(_is_known, counters)):
                return self._all_trips_at_once(eqn, roles, consts, carry, xs)
        # Unrolling turns a loop counter into constant offsets.
        fits = self.unrolled + length <= _MOST_UNROLLED
        if not (fits and graph.contains(eqn, _has_computed_offset)):
            carry, ys = lax.scan(step, carry, xs, length, reverse=reverse)
            return carry + ys
        self.unrolled += length
        ys = [[]] * length
        for i in reversed(range(length)) if reverse else range(length):
            carry, ys[i] = step(carry, [np.asarray(x)[i] if _is_known(x) else x[i] for x in xs])
        return carry + [jnp.stack(column) for column in zip(*ys)]

    def _all_trips_at_once(
        self, eqn: core.JaxprEqn, roles: accumulation.Roles, *arguments: list[Any]
    ) -> list[Any]:
        (consts, carry, xs), length, body = arguments, eqn.params["length"], eqn.params["jaxpr"]
        check_window_size(length * self.copies)
        trips = np.arange(length)[:: -1 if eqn.params["reverse"] else 1]
        starts = [
            accumulation.identity(role, aval)
            if isinstance(role, str)
            else np.add.outer(trips * role, np.asarray(x)).astype(aval.dtype)
            for x, role, aval in zip(carry, roles, body.in_avals[len(consts) :])
        ]
        axes = [None] * len(consts) + [None if isinstance(x, str) else 0 for x in roles]
        mapped = jax.vmap(core.jaxpr_as_fun(body), (*axes, *[0] * len(xs)), axis_size=length)
        given = [*consts, *starts, *xs]
        self.copies *= length
        results = self.run(
            compat.make_jaxpr(lambda *xs: mapped(*xs), *map(jax.typeof, given)), given
        )
        self.copies //= length
        for k, (x, role) in enumerate(zip(carry, roles)):
            if isinstance(role, str):
                combine, reduce = ASSOCIATIVE[role]
                results[k] = combine(x, reduce(results[k], (0,)))
            else:
                results[k] = np.asarray(np.asarray(x) + role * length, results[k].dtype)
        return results

    def _tap(self, indices: list[Any], *, window: Window, pattern: tuple[Any, ...]) -> Any:
        if not all(map(_is_known, indices)):
            return self._data_dependent_tap(indices, window, pattern)
        known = [np.asarray(index) for index in indices]
        shape = known[0].shape if known else ()
        if math.prod(shape) > MOST_READ_SINGLY:
            ranges = [entry for entry in pattern if isinstance(entry, range)]
            arrays = iter(x.reshape(shape + (1,) * len(ranges)) for x in known)
            grids = iter(np.ix_(*ranges))
            every = [
                next(arrays) if x is None else next(grids) if isinstance(x, range) else np.array(x)
                for x in pattern
            ]
            windows.check_offset(max(max(int(x.max()), -int(x.min())) for x in every))
            read = lambda box: self._read(window, box.offsets)
            if (cells := from_one_box(window, every, read)) is not None:
                return cells
        values = []
        for element in np.ndindex(shape):
            offsets = (int(index[element]) for index in known)
            filled = tuple(next(offsets) if entry is None else entry for entry in pattern)
            values.append(self._read(window, filled))
        return jnp.stack(values).reshape(shape + values[0].shape) if shape else values[0]

    def _data_dependent_tap(
        self, indices: list[Any], window: Window, pattern: tuple[Any, ...]
    ) -> Any:
        if self.neighborhood is None:
            raise ValueError(
                f"An offset into window `{window.name}` depends on data, so its range cannot be "
                "inferred. Give the stencil `neighborhood=((low, high), ...)`, or make the offset "
                "a Python int. An array or a list that is passed as an argument is data: close "
                "over a constant footprint, or pass it as a tuple."
            )
        axes = [axis for axis, entry in enumerate(pattern) if entry is None]
        offsets = list(pattern)
        picks = []
        for axis, index in zip(axes, indices):
            low, high = self.neighborhood[axis]
            offsets[axis] = range(low, high + 1)
            if jnp.issubdtype(index.dtype, jnp.unsignedinteger):
                index = jnp.minimum(index, min(max(high, 0), jnp.iinfo(index.dtype).max))
            index = index if index.dtype == np.int64 else index.astype(np.int32)
            picks.append(jnp.clip(index, low, high) - low)
        box_axes = [axis for axis, entry in enumerate(offsets) if isinstance(entry, range)]
        box = self._read(window, tuple(offsets))
        box = jnp.moveaxis(box, [box_axes.index(axis) for axis in axes], range(len(axes)))
        return picked(box, picks)

    def _read(self, window: Window, offsets: tuple[int | range, ...]) -> Any:
        read = WindowRead(window, offsets)
        if read not in self.reads:
            self.reads[read] = None
            check_window_size(math.prod(read.shape))
            if len(self.reads) > _MOST_READS:
                raise ValueError(
                    f"A kernel may index its windows at most {_MOST_READS} times. Take a slice, "
                    "such as `a[-9:10, -9:10]`, and work on that."
                )
            windows.check_offset(max((abs(x) for x in offsets if isinstance(x, int)), default=0))
        return self.request(read, jax.ShapeDtypeStruct(read.shape, window.dtype))
