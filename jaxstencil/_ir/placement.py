"""How the domain of a kernel is split between devices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxstencil._base import meshes
from jaxstencil._ir.kernel import Kernel


@dataclasses.dataclass(frozen=True)
class Placement:
    """`names` has the mesh axes that split each of the last axes of a domain, so that it still
    holds once batching has added axes in front."""

    mesh: Any
    names: tuple[tuple[str, ...], ...]

    @classmethod
    def of_spec(cls, mesh: Any, spec: Any, rank: int) -> Placement:
        """A spec that is too long is taken to cover axes that `vmap` has hidden."""
        entries = [*spec, *[None] * (rank - len(spec))][max(len(spec) - rank, 0) :]
        return cls(mesh.abstract_mesh, tuple(map(_each, entries)))

    @classmethod
    def of_types(cls, kernel: Kernel, avals: Sequence[Any]) -> Placement | None:
        """On a mesh with explicit axes: as the first operands to say so are split."""
        names: list[tuple[str, ...]] = [()] * len(kernel.shape)
        for axes, aval in zip(kernel.operand_axes, avals):
            for axis, entry in zip(axes, aval.sharding.spec):
                if not names[axis] and set(_each(entry)).isdisjoint(sum(names, ())):
                    names[axis] = _each(entry)
        mesh = next((aval.sharding.mesh for aval in avals if is_sharded(aval)), None)
        return None if mesh is None else cls(mesh, tuple(names))

    def split(self, rank: int) -> dict[int, tuple[str, ...]]:
        """The axes of a domain that are split, and over what."""
        axes = range(rank - len(self.names), rank)
        return {axis: names for axis, names in zip(axes, self.names) if self.shards(names) > 1}

    def shards(self, names: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def spec(self, axes: Sequence[int | None], rank: int) -> Any:
        """For an array whose leading axes are those `axes` of a domain of that rank."""
        names = dict(zip(range(rank - len(self.names), rank), self.names))
        return jax.P(*(None if axis is None else names.get(axis) or None for axis in axes))

    def automatic(self) -> Placement:
        """The same, where XLA and not the types keeps track of shardings."""
        kinds = jax.sharding.AxisType
        types = [kinds.Auto if kind == kinds.Explicit else kind for kind in self.mesh.axis_types]
        return Placement(self.mesh.update(axis_types=tuple(types)), self.names)


@dataclasses.dataclass(frozen=True)
class Placed:
    """Stands for a back end's name, and so reaches every derivative as that name would."""

    name: str
    placement: Placement


def backend_name(backend: str | Placed) -> str:
    return backend.name if isinstance(backend, Placed) else backend


def placement_of(kernel: Kernel, avals: Sequence[Any], backend: str | Placed) -> Placement | None:
    return backend.placement if isinstance(backend, Placed) else Placement.of_types(kernel, avals)


def is_sharded(aval: Any) -> bool:
    """Whether its type says so, which it does only on a mesh with explicit axes."""
    return any(entry is not None for entry in aval.sharding.spec)


def may_be_split(aval: Any) -> bool:
    """Whether XLA is free to split it between devices."""
    return any(aval.sharding.mesh.shape[name] > 1 for name in aval.sharding.mesh.auto_axes)


def without_types(
    fun: Callable[..., Sequence[Any]], mesh: Any, shardings: Sequence[Any], *arrays: Any
) -> list[Any]:
    """`fun(*arrays)` with explicit axes made automatic. A result is None, or is split as given."""
    with jax.sharding.use_abstract_mesh(Placement(mesh, ()).automatic().mesh):
        results = fun(*jax.tree.map(meshes.on_current_mesh, arrays))
    with jax.sharding.use_abstract_mesh(mesh):
        pairs = zip(results, shardings, strict=True)
        return [x if x is None else meshes.on_current_mesh(x, split.spec) for x, split in pairs]


def _each(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
