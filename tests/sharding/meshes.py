"""Meshes of host devices, and what a compiled program sends between them."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jaxstencil

# How a function comes to run on many devices.
WAYS = ["automatic", "explicit", "shard", "shard, explicit"]


def make_mesh(shape, way="shard"):
    kind = AxisType.Explicit if "explicit" in way else AxisType.Auto
    return jax.make_mesh(shape, tuple("xyz"[: len(shape)]), (kind,) * len(shape))


def spread(fun, way, mesh, spec):
    return jaxstencil.shard(fun, mesh, spec) if "shard" in way else fun


def put(array, mesh, spec):
    return jax.device_put(array, NamedSharding(mesh, spec))


def sent(hlo, operation):
    """How many elements each such operation gives a device."""
    found = re.findall(rf"= (.*?) {operation}(?:-start)?\(", hlo)
    sizes = lambda types: [
        [*map(int, filter(None, x.split(",")))] for x in re.findall(r"\[(.*?)\]", types)
    ]
    return [sum(map(math.prod, sizes(types))) for types in found]


def run_checked(fun, *args, most_summed=64):
    """The results and the program, which sends only halos, and sums of a few numbers."""
    compiled = jax.jit(fun).lower(*args).compile()
    hlo = compiled.as_text()
    assert sent(hlo, "all-gather") == sent(hlo, "all-to-all") == []
    assert max(sent(hlo, "all-reduce"), default=0) <= most_summed
    return compiled(*args), hlo


def is_native(hlo):
    return 'custom_call_target="jaxstencil' in hlo


def assert_close(got, expected):
    for mine, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert mine.shape == other.shape
        np.testing.assert_allclose(mine, other, rtol=0, atol=2e-5 * max(1, np.abs(other).max()))
