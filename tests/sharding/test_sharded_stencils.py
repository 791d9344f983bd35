"""One sweep on many devices, against NumPy loops and one device's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxstencil
from jaxstencil import Dirichlet, Neumann, shard, stencil
from jaxstencil.lowering import registry
from tests import reference
from tests.reference import noise
from tests.sharding.meshes import (
    WAYS,
    assert_close,
    is_native,
    make_mesh,
    put,
    run_checked,
    sent,
    spread,
)

HALO = ((-2, 1), (-1, 1))


def corners(a):
    return a[-2, -1] + 2 * a[1, 1] * a[-1, 1] + 3 * a[1, -1] + 0.1 * a.position[0] * a.position[1]


def with_gradients(fun):
    def both(*args):
        result, pullback = jax.vjp(fun, *args)
        return result, pullback(result)

    return both


MIXED = [(Dirichlet(noise(12)), "reflect"), ("constant", Neumann(noise(32)))]
RULES = ["skip", "keep", "constant", "edge", "reflect", "symmetric", "wrap", MIXED]


@pytest.mark.parametrize("way", ["automatic", "shard"])
@pytest.mark.parametrize(
    "boundary", RULES, ids=lambda rule: rule if isinstance(rule, str) else "mixed"
)
def test_rules_hold_only_at_the_global_edges(boundary, way):
    mesh, u = make_mesh((4, 2)), noise(32, 12)
    sweep = spread(stencil(corners, boundary=boundary, cval=3), way, mesh, P("x", "y"))
    got, hlo = run_checked(sweep, put(u, mesh, P("x", "y")))
    assert is_native(hlo) == (way == "shard")
    assert got.sharding.shard_shape(u.shape) == (8, 6)
    assert_close(got, reference.stencil(corners, u, halo=HALO, boundary=boundary, cval=3))


@pytest.mark.parametrize("way, boundary", [*zip(WAYS, ["edge", Dirichlet(2.0), "wrap", "keep"])])
def test_gradients_are_those_of_one_device(way, boundary):
    def kernel(a, *, weights):
        bent = lax.cond(a[0, 0] > 1, lambda: weights[0, 0] * a[1, 0], lambda: jnp.sin(a[-1, 0]))
        return jnp.sum(a[-1:2, -1:1] * weights) * bent

    mesh, u, weights = make_mesh((4,), way), noise(32, 9), noise(3, 2)
    sweep = lambda u, weights: stencil(kernel, boundary=boundary)(u, weights=weights)
    with jax.set_mesh(mesh):
        ours = with_gradients(spread(sweep, way, mesh, P("x")))
        got, hlo = run_checked(ours, put(u, mesh, P("x")), weights)
    assert is_native(hlo) == (way != "automatic")
    assert_close(got, jax.jit(with_gradients(sweep))(u, weights))


def test_corners_on_a_mesh_of_three_axes():
    kernel = lambda a: a[-1, -1, -1] + 2 * a[1, 1, 1] + 3 * a[1, -1, 1] + a.position[2]
    mesh, u, boundary = make_mesh((2, 2, 2)), noise(6, 4, 8), ["wrap", "edge", "constant"]
    sweep = shard(stencil(kernel, boundary=boundary, backend="llvm"), mesh, P("x", "y", "z"))
    got, _ = run_checked(sweep, put(u, mesh, P("x", "y", "z")))
    assert_close(got, reference.stencil(kernel, u, halo=[(-1, 1)] * 3, boundary=boundary))


@pytest.mark.parametrize(
    "rows, options",
    [
        (50, {"boundary": "symmetric"}),
        (48, {"boundary": "valid"}),
        (48, {"boundary": [("wrap", "edge"), "wrap"]}),
        (48, {"boundary": "edge", "stride": (1, 2)}),
    ],
    ids=["uneven", "valid", "wraps at one end", "stride along the other axis"],
)
def test_awkward_splits_keep_the_native_kernel(rows, options):
    u, mesh = noise(rows, 7), make_mesh((2, 2))
    sweep = shard(stencil(corners, backend="llvm", **options), mesh, P(("y", "x")))
    assert_close(sweep(u), reference.stencil(corners, u, halo=HALO, **options))
    hlo = jax.jit(sweep).lower(u).compile().as_text()
    assert is_native(hlo) and sent(hlo, "collective-permute")


@pytest.mark.parametrize(
    "rows, stride, reason",
    [(8, 1, "shards have 1 cells along axis 0, and need 4"), (64, 2, "stride")],
)
def test_thin_or_strided_shards_are_left_to_xla_or_refused(rows, stride, reason):
    u, mesh = noise(rows, 5), make_mesh((8,))
    on = lambda backend: shard(stencil(corners, stride=stride, backend=backend), mesh, P("x"))
    assert_close(on("auto")(u), reference.stencil(corners, u, halo=HALO, stride=stride))
    with pytest.raises(ValueError, match=reason):
        on("llvm")(u)


@pytest.mark.parametrize("backend", ["auto", "llvm"])
def test_automatic_sharding_gathers_neither_large_windows_nor_a_named_back_end(backend):
    mesh, u = make_mesh((2,)), noise(64, 20)
    kernel = lambda a: a[-6:7, -6:7].max()
    got, hlo = run_checked(stencil(kernel, boundary="edge", backend=backend), put(u, mesh, P("x")))
    assert is_native(hlo) or backend == "auto"
    assert_close(got, reference.stencil(kernel, u, halo=[(-6, 6)] * 2, boundary="edge"))


def test_a_batch_and_a_grid_axis_split_together():
    mesh, u = make_mesh((2, 2), "explicit"), noise(2, 16, 5)
    got, hlo = run_checked(jax.vmap(stencil(corners)), put(u, mesh, P("x", "y")))
    assert is_native(hlo)
    assert_close(got, np.stack([reference.stencil(corners, each, halo=HALO) for each in u]))


@pytest.mark.parametrize("checkpoints", [2, 6])
def test_inside_a_shard_map_over_a_batch(backend, checkpoints):
    mesh, u = make_mesh((4,), "explicit"), noise(4, 9, 7)
    sweep = stencil(lambda a, w: w * corners(a), boundary="edge", axes=(1, 2), backend=backend)

    def run(u, w):
        def step(state, x):
            following = (0.1 * sweep(state, w) + u).at[:, 2, 3].add(x)
            return following, following[:, 1]

        return jaxstencil.scan(step, jnp.zeros(u.shape), noise(6), checkpoints=checkpoints)[1].sum(
            0
        )

    mapped = jax.shard_map(run, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    got, hlo = run_checked(with_gradients(mapped), put(u, mesh, P("x")), 0.5)
    assert "collective-permute" not in hlo
    assert_close(got, jax.jit(with_gradients(run))(u, 0.5))


@pytest.mark.parametrize("way", ["automatic", "explicit"])
def test_a_jitted_stencil_runs_on_host_arrays_both_inside_and_outside_shard(way):
    sweep, u = jax.jit(stencil(corners)), noise(16, 5)
    assert len(sweep(u).devices()) == 1
    sharded = shard(sweep, make_mesh((4,), way), P("x"))
    assert sharded(u).sharding.shard_shape(u.shape) == (4, 5)
    assert_close(jaxstencil.iterate(sharded, u / 9, 2), sweep(sweep(u / 9)))
    assert len(sweep(u).devices()) == 1


@pytest.mark.triton
def test_triton_runs_on_each_shard():
    u, sweep = noise(16, 9), stencil(corners, boundary="wrap", backend="triton_interpreter")
    with registry.collect_notes() as notes:
        got, _ = run_checked(shard(sweep, make_mesh((2,)), P("x")), u)
    assert notes and all("warps" in note for note in notes)
    assert_close(got, reference.stencil(corners, u, halo=HALO, boundary="wrap"))


def test_mistakes_are_named():
    mesh, explicit, sweep = make_mesh((4,)), make_mesh((4,), "explicit"), stencil(corners)
    with pytest.raises(TypeError, match="fun must be"):
        shard(noise(8, 8), mesh, P("x"))
    with pytest.raises(TypeError, match="mesh must be"):
        shard(sweep, jax.devices(), P("x"))
    with pytest.raises(TypeError, match="spec must name"):
        shard(sweep, mesh, "x")
    with pytest.raises(ValueError, match="spec may name each of"):
        shard(sweep, mesh, P("rows"))
    with pytest.raises(ValueError, match=r"shape \(18, 5\) does not split evenly"):
        shard(sweep, explicit, P("x"))(noise(18, 5))
    with pytest.raises(ValueError, match="13 cells along axis 0, which do not split evenly"):
        stencil(corners, boundary="valid")(put(noise(16, 5), explicit, P("x")))
