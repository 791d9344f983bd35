"""Code traced inside `shard_map`, whose types say which values vary between devices.

A lowering sees one device's arrays, and does not track that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxstencil._base import compat, meshes
from jaxstencil._ir.jaxprs import Jaxpr, call, map_params, trace

_local_p = core.Primitive("jaxstencil_local")
_local_p.def_abstract_eval(meshes.unvarying)
batching.defvectorized(_local_p)
mlir.register_lowering(_local_p, lambda ctx, x: [x])


def as_local(array: Any) -> Any:
    """The same array, with a type that no longer says where it varies."""
    return _local_p.bind(array) if meshes.varying_axes(jax.typeof(array)) else array


def call_locally(jaxpr: Jaxpr, *arrays: Any, run: Callable[..., Any] = call) -> list[Any]:
    """`run(jaxpr, *arrays)` in a lowering."""
    typed = [meshes.vary(x, meshes.varying_axes(aval)) for x, aval in zip(arrays, jaxpr.in_avals)]
    return list(map(as_local, run(jaxpr, *typed)))


def zeros(aval: Any) -> Any:
    """Zeros in a lowering."""
    return ad.zeros_like_aval(meshes.unvarying(aval))


def everywhere(jaxpr: Jaxpr, axes: frozenset[Any]) -> Jaxpr:
    """The same code, with every value typed as varying along those `shard_map` axes."""

    def vary(atom: Any, values: dict[Any, Any]) -> Any:
        return meshes.vary(atom.val if isinstance(atom, core.Literal) else values[atom], axes)

    def run(inputs: list[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *inputs]))
        for eqn in jaxpr.jaxpr.eqns:
            arguments = [vary(atom, values) for atom in eqn.invars]
            if eqn.primitive.name == "pvary":
                results = [meshes.vary(x, eqn.params["axes"]) for x in arguments]
            else:
                changes = map_params(eqn, lambda inner: everywhere(inner, axes))
                results = compat.bind(eqn.replace(params=eqn.params | changes), arguments)
            values.update(zip(eqn.outvars, results))
        return [vary(atom, values) for atom in jaxpr.jaxpr.outvars]

    types = [
        meshes.with_varying_axes(aval, meshes.varying_axes(aval) | axes) for aval in jaxpr.in_avals
    ]
    return trace(run, types)
