"""One pass of a stencil over a grid that is split between devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import graph
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.kernel_view import on_kernel
from jaxstencil._ir.placement import Placed, Placement, backend_name, may_be_split, without_types
from jaxstencil._transforms import blocks
from jaxstencil.lowering.registry import Occasion
from jaxstencil.lowering.sharded.seams import Cut, Seams
from jaxstencil.lowering.xla.stencil import is_sliced

# Their code is a custom call, which XLA cannot split.
_OPAQUE = ("llvm", "triton", "triton_interpreter")


@on_kernel
def spread(
    apply: Callable[..., Any],
    occasion: Occasion,
    *arrays: Any,
    kernel: Kernel,
    backend: str | Placed,
) -> list[Any]:
    """`apply(kernel, arrays, backend=...)` binds a stencil."""
    name = backend_name(backend)

    def placed(placement: Placement | None, *arrays: Any) -> list[Any]:
        if not (occasion.has_many_devices and all(isinstance(n, int) for n in kernel.shape)):
            return occasion.run_whole(*arrays)
        is_asked = placement is not None
        if not is_asked and (name in _OPAQUE or not is_sliced(kernel, arrays)):
            placement = _guessed_placement(kernel, arrays)
        if placement is not None and placement.split(len(kernel.shape)):
            try:
                return _on_shards(functools.partial(apply, backend=name), kernel, arrays, placement)
            except _CannotSplit as declined:
                if is_asked and name in _OPAQUE:
                    raise Unsupported(
                        f"backend={name!r} cannot run this stencil on shards: {declined}. With "
                        "backend='auto', XLA splits it instead."
                    ) from None
        return occasion.run_whole(*arrays)

    if (placement := Placement.of_types(kernel, list(map(jax.typeof, arrays)))) is None:
        return placed(backend.placement if isinstance(backend, Placed) else None, *arrays)
    run = functools.partial(placed, placement.automatic())
    return without_types(run, placement.mesh, [x.sharding for x in occasion.result_types], *arrays)


def typed(aval: Any, axes: Sequence[int], kernel: Kernel, placement: Placement) -> Any:
    """A result, whose leading axes are those `axes` of the domain, with its sharding."""
    for axis, names in placement.split(len(kernel.shape)).items():
        if axis in axes and kernel.shape[axis] % placement.shards(names):
            raise ValueError(
                f"The stencil's result has {kernel.shape[axis]} cells along axis {axis}, which do "
                f"not split evenly over the {placement.shards(names)} devices of {names}. Use a "
                "boundary that keeps the shape, or a mesh with AxisType.Auto axes."
            )
    spec = placement.spec([*axes, *[None] * (aval.ndim - len(axes))], len(kernel.shape))
    return aval.update(sharding=jax.NamedSharding(placement.mesh, spec))


class _CannotSplit(Unsupported):
    """Told apart from a back end's refusal of the kernel itself."""


def _on_shards(
    apply: Callable[..., Any], kernel: Kernel, arrays: Sequence[Any], placement: Placement
) -> list[Any]:
    whole, split = kernel, placement.split(len(kernel.shape))
    for axis, names in split.items():
        check_cut(whole, axis)
        shards = placement.shards(names)
        if kernel.shape[axis] % shards or not blocks.is_aligned(kernel, arrays, axis):
            kernel, arrays = blocks.aligned(kernel, arrays, axis, shards)
    cuts = {}
    for axis, names in split.items():
        size, width = kernel.shape[axis] // placement.shards(names), blocks.width(kernel, axis)
        if size < 2 * width:
            raise _CannotSplit(
                f"its shards have {size} cells along axis {axis}, and need {2 * width} to exchange "
                "halos. Split that axis between fewer devices"
            )
        wraps = blocks.end_rules(kernel, axis) == {"wrap"}
        cuts[axis] = Cut(names, size, width, wraps, whole.shape[axis])
    seams = Seams(placement, len(kernel.shape), cuts)
    ins, outs = kernel.operand_axes, kernel.kept
    run = lambda block, parts: apply(*blocks.on_block(kernel, parts, block))
    results = seams.on_shards(lambda *parts: seams.run(run, parts, ins, outs), arrays, ins, outs)
    return [lax.slice(x, [0] * x.ndim, like.shape) for x, like in zip(results, whole.results)]


def check_cut(kernel: Kernel, axis: int) -> None:
    if blocks.is_strided(kernel, axis):
        raise _CannotSplit(f"it has a stride along axis {axis}, which is split between devices")
    steps = [value.step for value in graph.ancestors(kernel.body) if value.step]
    is_loop = lambda eqn: eqn.primitive.name in ("while", "masked_while")
    if blocks.width(kernel, axis) and any(graph.contains(step.eqn, is_loop) for step in steps):
        raise _CannotSplit("it has a while loop, which might not end on the cells by a seam")


def _guessed_placement(kernel: Kernel, arrays: Sequence[Any]) -> Placement | None:
    """Under automatic sharding, where XLA would gather the operands: the first axis that is long
    enough, over every device. XLA moves the shards there and back if they lie otherwise."""
    meshes = [aval.sharding.mesh for aval in map(jax.typeof, arrays) if may_be_split(aval)]
    for mesh in meshes[:1]:
        placement = Placement(mesh, (mesh.auto_axes, *[()] * (len(kernel.shape) - 1)))
        shards = placement.shards(mesh.auto_axes)
        for axis, size in enumerate(kernel.shape):
            if size >= shards * max(4 * blocks.width(kernel, axis), 1):
                return Placement(mesh, placement.names[: len(kernel.shape) - axis])
    return None
