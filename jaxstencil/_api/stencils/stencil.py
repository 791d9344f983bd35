"""The `stencil` decorator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxstencil._api.arguments.convert import is_data
from jaxstencil._api.arguments.static import Static, unwrap_static
from jaxstencil._api.programs.fuse import fuse
from jaxstencil._api.stencils import sharding
from jaxstencil._api.stencils.assemble import assemble
from jaxstencil._api.stencils.capture import Captured, to_front
from jaxstencil._api.stencils.decorated import Decorated
from jaxstencil._api.stencils.explain import explanation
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


class Stencil(Decorated):
    """A decorated kernel. Calling it applies the kernel at every cell."""

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """`out` supplies the cells that "skip" skips. A NumPy `out` is also written to."""
        result, geometry = self._call(args, kwargs, out)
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
        captured = self._captured(args, kwargs)
        geometry = lay_out(captured, options)
        outs = None if out is None else _checked_out(out, captured, geometry, options)
        kernel, operands = assemble(captured, geometry, options, outs)
        return _Plan(captured, geometry, kernel, list(operands.values()))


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
