"""The `stencil` decorator."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxstencil._api.arguments.convert import as_array_if_data, as_wide_array, is_data, is_ready
from jaxstencil._api.arguments.static import Static, unwrap_static, wrap_static
from jaxstencil._api.programs.fuse import fuse
from jaxstencil._api.stencils import sharding
from jaxstencil._api.stencils.assemble import assemble
from jaxstencil._api.stencils.capture import Captured, capture, to_front
from jaxstencil._api.stencils.explain import explanation
from jaxstencil._api.stencils.fields import Parameters, find_fields
from jaxstencil._api.stencils.geometry import Geometry, lay_out
from jaxstencil._api.stencils.hoist import Halo
from jaxstencil._api.stencils.options import DefaultZero, Options
from jaxstencil._ir.kernel import Kernel
from jaxstencil.lowering import registry
from jaxstencil.primitives.stencil import stencil_p


@overload
def stencil(func_or_mode: Callable[..., Any], **options: Any) -> Stencil: ...
@overload
def stencil(func_or_mode: str | None = ..., **options: Any) -> Callable[..., Any]: ...


def stencil(  # type: ignore[misc]
    func_or_mode: Any = "constant",
    *,
    boundary: Any = "skip",
    cval: Any = DefaultZero(),  # noqa: B008
    neighborhood: Sequence[tuple[int, int]] | None = None,
    standard_indexing: Sequence[str] = (),
    axes: int | Sequence[int] | None = None,
    stride: int | Sequence[int] = 1,
    dtype: Any = None,
    channels: str | None = None,
    backend: str = "auto",
) -> Any:
    """Turn a function of one cell and its neighbours into a function of whole arrays.

    Positional array arguments arrive as windows: `a[-1, 0]` is the cell one row up, and
    `a[-1:2, -1:2]` is the 3x3 block around the cell. All other arguments arrive whole.

    Args:
        func_or_mode: the kernel, a pure function that returns a pytree. It may use JAX, or Python's
            control flow, `math` and NumPy as in numba. "constant", which is numba's one mode and
            changes nothing, gives a decorator.
        boundary: "skip", "keep", "valid", "constant", "edge", "reflect", "symmetric", "wrap",
            `Dirichlet(v)` or `Neumann(g)`; or an entry per axis, each a rule or a `(low, high)`
            pair; or a dict of those by argument name, in which an argument that is a pytree may
            have a dict of them by field.
        cval: what "skip" stores and "constant" reads.
        neighborhood: `(low, high)` offsets per axis. Inferred unless an offset depends on data.
        standard_indexing: names of positional arguments that arrive whole.
        axes: the axes that indices refer to, in order. The others are batch axes.
        stride: compute only every n-th cell. An int, or one per axis.
        dtype: cast the result to this.
        channels: "first" or "last". The grid then has as many axes as the kernel has indices.
            Any other axes of an argument lie at that end, are read whole, and go there in a result.
        backend: "auto", or the name of the back end that must run the kernel and its derivatives.
    """
    options = Options.checked(
        boundary, cval, neighborhood, standard_indexing, axes, stride, dtype, backend, channels
    )
    if func_or_mode is None or (isinstance(func_or_mode, str) and func_or_mode == "constant"):
        return lambda fun: Stencil(fun, options)
    return Stencil(func_or_mode, options)


@dataclasses.dataclass(frozen=True)
class _Plan:
    captured: Captured
    geometry: Geometry
    kernel: Kernel
    operands: list[Any]


class Stencil:
    """A decorated kernel. Calling it applies the kernel at every cell."""

    def __init__(self, fun: Callable[..., Any], options: Options):
        if not callable(fun):
            raise TypeError(f"stencil takes a function, got {fun!r}. Options go by keyword.")
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._options = fun, options
        self._parameters = Parameters.of(fun)
        if unknown := set(options.standard_indexing) - self._parameters.names:
            raise ValueError(
                f"standard_indexing names {sorted(unknown)}, but the kernel's arguments are "
                f"{sorted(self._parameters.names)}."
            )

        def on_arrays(*args: Any) -> Any:
            return self._apply(args, {}, None)[0]

        def on_anything(call: Any) -> Any:
            return self._apply(*unwrap_static(call))

        on_arrays.__name__ = on_anything.__name__ = getattr(fun, "__name__", "stencil")
        self._on_arrays, self._on_anything = jax.jit(on_arrays), jax.jit(on_anything)

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """`out` supplies the cells that "skip" skips. A NumPy `out` is also written to."""
        if out is None and not kwargs and all(map(_is_plainly_traced, args)):
            return self._on_arrays(*args)
        result, geometry = self._on_anything(self._wrapped_call(args, kwargs, out))
        if out is not None:
            uses_out = isinstance(self._options.cval, DefaultZero)
            leading = (...,) * (self._options.channels == "first")
            _write_back(out, result, geometry.value if uses_out else None, leading)
        return result

    def halo(self, /, *args: Any, **kwargs: Any) -> Halo:
        """The `(low, high)` offsets that the kernel reaches, along each stencil axis."""
        return self._inspect(lambda plan: plan.captured.halo, args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The taps, the halo, the back end chosen, and why any other was passed over."""
        return self._inspect(
            lambda plan: explanation(
                plan.captured, plan.kernel, plan.operands, self._options.backend
            ),
            args,
            kwargs,
        )

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # A decorated function has lost its name to this object, so it cannot be pickled itself.
        # Functions in __main__ are left to picklers that send them by value.
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda scope, part: getattr(scope, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        if found is self and self.__module__ != "__main__":
            return name
        return Stencil, (self._fun, self._options)

    def __repr__(self) -> str:
        return f"<stencil {getattr(self, '__qualname__', self._fun)}>"

    def _wrapped_call(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        # A tuple of numbers is data in first place, and a group of scalars anywhere else.
        args = [
            as_array_if_data(x, self._parameters.name(i), list if i else (list, tuple, range))
            for i, x in enumerate(args)
        ]
        kwargs = {name: as_array_if_data(x, name) for name, x in kwargs.items()}
        if out is not None:
            # Wide integers pass, since an `out` from `np.empty` may hold anything.
            converted = lambda x: as_wide_array(x, "out") if is_data(x) else x
            out = jax.tree.map(converted, out, is_leaf=is_data)
        return wrap_static((args, kwargs, out))

    def _inspect(self, view: Callable[[_Plan], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def traced(call: Any) -> Any:
            return Static(view(self._plan(*unwrap_static(call))), object)

        out = kwargs.pop("out", None)
        return jax.eval_shape(traced, self._wrapped_call(args, kwargs, out)).value

    def _apply(self, args: Any, kwargs: dict[str, Any], out: Any) -> tuple[Any, Static]:
        options, geometries = self._options, []

        def run() -> Any:
            plan = self._plan(args, kwargs, out)
            geometries.append(Static(plan.geometry, Geometry))
            results = sharding.apply_placed(plan.kernel, plan.operands, options.backend)
            if options.channels == "first":
                results = [to_front(x, x.ndim - len(plan.geometry.shape)) for x in results]
            return plan.captured.result_tree.unflatten(results)

        # Fused, it reads first channels where they lie, and transposes nothing.
        is_fused = options.channels == "first" and options.backend == "auto"
        return (fuse(run) if is_fused else run)(), geometries[0]

    def _plan(self, args: Any, kwargs: dict[str, Any], out: Any) -> _Plan:
        options = self._options
        registry.check_backend_name(stencil_p, options.backend)
        fields, replace = find_fields(args, self._parameters, options.standard_indexing)
        # With jit disabled, NumPy arrays arrive as they are.
        fields = [dataclasses.replace(f, array=jax.numpy.asarray(f.array)) for f in fields]
        call = lambda fun, windows: fun(*replace(windows), **kwargs)
        captured = capture(self._fun, call, fields, options)
        geometry = lay_out(captured, options)
        outs = None if out is None else _checked_out(out, captured, geometry, options)
        return _Plan(captured, geometry, *assemble(captured, geometry, options, outs))


def _is_plainly_traced(argument: Any) -> bool:
    return is_ready(argument) or isinstance(argument, float)


def _checked_out(out: Any, captured: Captured, geometry: Geometry, options: Options) -> list[Any]:
    leaves, tree = jax.tree.flatten(out)
    grid, is_first = geometry.shape, options.channels == "first"
    shapes = [x.aval.shape + grid if is_first else grid + x.aval.shape for x in captured.body]
    if tree != captured.result_tree or [np.shape(leaf) for leaf in leaves] != shapes:
        raise ValueError(
            f"out must match the result, whose shape is {captured.result_tree.unflatten(shapes)}; "
            f"got {jax.tree.map(np.shape, out)}."
        )
    return [to_front(jax.numpy.asarray(leaf), len(grid) * is_first) for leaf in leaves]


def _write_back(out: Any, result: Any, geometry: Geometry | None, leading: tuple[Any, ...]) -> None:
    """Cells that `geometry` skips are left alone: `out` may be more precise than JAX's copy."""
    is_foreign = lambda x: is_data(x, ()) and not isinstance(x, jax.Array)
    targets = [np.asarray(x) if is_foreign(x) else x for x in jax.tree.leaves(out)]
    pairs = {
        leaf: (target, value)
        for leaf, (target, value) in enumerate(zip(targets, jax.tree.leaves(result)))
        if isinstance(target, np.ndarray)
    }
    for target, value in pairs.values():
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                "out is a NumPy array, which cannot be written to under jit, vmap or grad. Pass "
                "`jnp.asarray(out)`, and use the result that is returned."
            )
        if not target.flags.writeable:
            raise ValueError("out is read-only. Pass a copy, or `jnp.asarray(out)`.")
    # JAX may be reading `out` in place, so every result is fetched before any is written.
    values = [np.asarray(value) for _, value in pairs.values()]
    for (leaf, (target, _)), value in zip(pairs.items(), values):
        for box in [()] if geometry is None else geometry.unskipped(leaf):
            target[*leading, *box] = value[*leading, *box]
