"""Computes on each shard as if it were the whole grid, and then mends the seams.

The cells within `width` of a seam are computed again, on a strip that is three times as wide and
has the neighbour's cells as its outer third. So no shard is ever copied into a padded one, and the
exchange can overlap with the bulk of the work. Axes are taken in turn, which gets corners right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._ir.placement import Placement
from jaxstencil._transforms.blocks import Block, Extent

# For each leading axis of an array, the axis of the grid that it follows, or None.
Axes = Sequence[int | None]
RunBlock = Callable[[Block, Sequence[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Cut:
    """One axis, in shards of `size` cells, at least twice `width`. Sums stop at cell `limit`."""

    names: tuple[str, ...]
    size: int
    width: int
    wraps: bool
    limit: int


@dataclasses.dataclass(frozen=True)
class Seams:
    """A result that lacks an axis that is cut is a sum along it, over the cells that are owned."""

    placement: Placement
    rank: int
    cuts: Mapping[int, Cut]

    def on_shards(
        self,
        fun: Callable[..., Sequence[Any]],
        arrays: Sequence[Any],
        ins: Sequence[Axes],
        outs: Sequence[Axes],
    ) -> list[Any]:
        """`fun(*parts)` on each device, with the sums completed afterwards."""
        mesh = self.placement.mesh
        specs = [self.placement.spec(axes, self.rank) for axes in ins]

        def completed(*parts: Any) -> list[Any]:
            results = []
            for result, axes in zip(fun(*parts), outs, strict=True):
                names = sum((cut.names for a, cut in self.cuts.items() if a not in axes), ())
                results.append(lax.psum(result, names).astype(result.dtype) if names else result)
            return results

        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                completed,
                in_specs=tuple(specs),
                out_specs=[self.placement.spec(axes, self.rank) for axes in outs],
                axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
                check_vma=False,
            )(*arrays)

    def run(
        self, run: RunBlock, parts: Sequence[Any], ins: Sequence[Axes], outs: Sequence[Axes]
    ) -> list[Any]:
        """`run(block, arrays)` gives results that are right except within `width` of a seam."""

        @jax.jit
        def on_block(places: dict[int, Any], arrays: Sequence[Any]) -> Sequence[Any]:
            return run({axis: Extent(len(x[0]), *x[1:]) for axis, x in places.items()}, arrays)

        def along(axes: Sequence[int], block: Block, arrays: Sequence[Any]) -> Sequence[Any]:
            if not axes:
                # An empty array carries the size, so that blocks of one size share a trace.
                sized = lambda x: (jnp.zeros((x.size, 0)), x.start, x.owned)
                return on_block({axis: sized(x) for axis, x in block.items()}, arrays)
            rest = lambda extent, arrays: along(axes[1:], {**block, axes[0]: extent}, arrays)
            return self._mended(axes[0], rest, arrays, ins, outs)

        return list(along(sorted(self.cuts), {}, parts))

    def _mended(
        self,
        axis: int,
        run: Callable[[Extent, Sequence[Any]], Sequence[Any]],
        arrays: Sequence[Any],
        ins: Sequence[Axes],
        outs: Sequence[Axes],
    ) -> list[Any]:
        cut = self.cuts[axis]
        size, width, shards = cut.size, cut.width, self.placement.shards(cut.names)
        index = lax.axis_index(cut.names)
        is_seam = [(index > 0) | cut.wraps, (index < shards - 1) | cut.wraps]

        def extent(first: int, length: int, low: Any, high: Any) -> Extent:
            start = index * size + first
            return Extent(length, start, (jnp.int32(low), jnp.minimum(high, cut.limit - start)))

        rims = [jnp.where(seam, width, 0).astype(jnp.int32) for seam in is_seam]
        results = list(run(extent(0, size, rims[0], size - rims[1]), arrays))
        for side in (0, 1) if width else ():
            strips = [
                self._strip(x, axes.index(axis), cut, side) if axis in axes else x
                for x, axes in zip(arrays, ins)
            ]
            first = size - 2 * width if side else -width
            mended = run(extent(first, 3 * width, width, width + rims[side]), strips)
            for i, (new, axes) in enumerate(zip(mended, outs)):
                if axis not in axes:
                    results[i] += new
                    continue
                dim, at = axes.index(axis), side * (size - width)
                new = lax.slice_in_dim(new, width, 2 * width, axis=dim)
                old = lax.slice_in_dim(results[i], at, at + width, axis=dim)
                # Without this, XLA copies the shard, so that it can read `old` while it writes.
                patch = lax.optimization_barrier(jnp.where(is_seam[side], new, old))
                results[i] = lax.dynamic_update_slice_in_dim(results[i], patch, at, dim)
        return results

    def _strip(self, array: Any, dim: int, cut: Cut, side: int) -> Any:
        """The exchange always goes right round, so even an unused strip holds real data."""

        def end(side: int, length: int) -> Any:
            start = side * (cut.size - length)
            return lax.slice_in_dim(array, start, start + length, axis=dim)

        # `ppermute` numbers devices in the mesh's order, whatever the order of the names.
        mesh = self.placement.mesh
        names = tuple(name for name in mesh.axis_names if name in cut.names)
        devices = np.arange(self.placement.shards(names)).reshape([mesh.shape[x] for x in names])
        ring = devices.transpose([names.index(name) for name in cut.names]).ravel()
        pairs = list(zip(ring.tolist(), np.roll(ring, 1 if side else -1).tolist()))
        pieces = [lax.ppermute(end(1 - side, cut.width), names, pairs), end(side, 2 * cut.width)]
        return lax.concatenate(pieces[::-1] if side else pieces, dim)
