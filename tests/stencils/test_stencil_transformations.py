"""Stencils under JAX's transformations and modes, and as Python objects."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstencil import stencil
from tests.reference import noise

X = noise(4, 9)


def kernel(a, w):
    return jnp.sin(w * a[1]) * a[-1]


@stencil(boundary="wrap")
def decorated(a):
    """The next cell."""
    return a[1]


def ours(backend):
    return stencil(kernel, boundary="wrap", axes=-1, backend=backend)


def rolled(a, w):
    return jnp.sin(w * jnp.roll(a, -1, -1)) * jnp.roll(a, 1, -1)


def total(f):
    return lambda *args: f(*args).sum()


def in_shard_map(f):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    looped = lambda a, w: lax.fori_loop(0, 2, lambda _, a: f(a, w), a)
    return jax.shard_map(looped, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))


TRANSFORMATIONS = {
    "vmap": lambda f: lambda a, w: jax.vmap(f, (1, 0), 1)(a, w * a[0]),
    "vmap of a weight": lambda f: lambda a, w: jax.vmap(f, (None, 0))(a, w * a[0]),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f), (0, 1)), (0, None)),
    "hessian": lambda f: jax.hessian(total(f)),
    "third derivative": lambda f: jax.grad(jax.grad(jax.grad(total(f), 1), 1), 1),
    "grad of a checkpointed scan": lambda f: jax.grad(
        lambda a, w: lax.scan(jax.checkpoint(lambda a, _: (f(a, w), ())), a, length=3)[0].sum(), 1
    ),
    "grad of shard_map": lambda f: jax.grad(total(in_shard_map(f)), (0, 1)),
}


def assert_close(got, wanted):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5), got, wanted)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, backend):
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        got, wanted = (jax.jit(TRANSFORMATIONS[name](f))(X, 0.7) for f in (ours(backend), rolled))
    assert_close(got, wanted)


@pytest.mark.parametrize("mode", [jax.disable_jit, lambda: jax.debug_nans(True)])
def test_modes(mode, backend):
    with mode():
        got = jax.value_and_grad(total(ours(backend)))(X, 0.7)
    assert_close(got, jax.value_and_grad(total(rolled))(X, 0.7))


def test_derived_stencils_are_stencils_on_the_same_back_end(backend):
    def stencils(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name, eqn.params.get("backend")
            for inner in core.jaxprs_in_params(eqn.params):
                yield from stencils(inner)

    pullback = lambda a: jax.vjp(lambda a: ours(backend)(a, 0.7), a)[1](a)
    found = set(stencils(jax.make_jaxpr(jax.vmap(pullback))(X).jaxpr))
    assert {each for each in found if each[0] != "jit"} == {("stencil", backend)}


def test_gradients_in_closed_over_values_and_cval(backend):
    def loss(scale, cval):
        scaled = stencil(lambda a: scale * a[1], boundary="constant", cval=cval, backend=backend)
        return scaled(jnp.array([1.0, 2, 4])).sum()

    assert jax.grad(loss, (0, 1))(3.0, 10.0) == (16, 3)


def test_custom_derivatives_are_kept(backend):
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    f = stencil(lambda a: jax.nn.relu(a[0]) + doubled(a[1]), boundary="wrap", backend=backend)
    assert jax.grad(total(f))(jnp.array([0.0, 1, -1])).tolist() == [2, 3, 2]


def test_skipped_cells_put_no_nan_in_any_derivative(backend):
    f = total(stencil(lambda a: jnp.log(a[-1]) / a[1], backend=backend))
    sliced = lambda a: (jnp.log(a[:-2]) / a[2:]).sum()
    twice = lambda f: jax.jit(jax.grad(lambda a: jnp.square(jax.grad(f)(a)).sum()))(X[0])
    assert_close(twice(f), twice(sliced))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_axis_stays_sharded(kind):
    mesh = jax.make_mesh((4,), ("i",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.device_put(X, NamedSharding(mesh, P("i")))
    for f in ours("auto"), jax.vmap(ours("auto"), (0, None)):
        with jax.set_mesh(mesh):
            compiled = jax.jit(jax.value_and_grad(total(f), (0, 1))).lower(x, 0.7).compile()
            got = compiled(x, 0.7)
        assert "all-gather" not in compiled.as_text()
        assert got[1][0].sharding.shard_shape(X.shape) == (1, 9)
        assert_close(got, jax.value_and_grad(total(rolled), (0, 1))(X, 0.7))


@pytest.mark.parametrize(
    "spec, reach, stride, backend",
    [(P("i"), 1, 2, "llvm"), (P(None, "i"), 1, 1, "xla"), (P("i"), 99, 1, "xla")],
    ids=["batch axis", "stencil axis", "tiles"],
)
def test_explicit_shardings_carry_over_to_results_and_gradients(spec, reach, stride, backend):
    def product(a, b):
        return lax.cond(b[0] > 1, jnp.sum, jnp.mean, a[reach : reach + 3]) * b[0]

    f = stencil(product, axes=1, boundary="reflect", stride=stride, backend=backend)
    both = jax.jit(lambda a, b: (f(a, b), jax.grad(total(f), (0, 1))(a, b)))
    a, b = noise(4, 16), noise(4, 16, seed=1)
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        got = both(jax.device_put(a, spec), b)
    assert jax.typeof(got[0]).sharding.spec == jax.typeof(got[1][0]).sharding.spec != P(None, None)
    assert_close(got, both(a, b))


def test_export_with_an_open_batch_size():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 9"), "f")
    gradient = lambda f: jax.jit(jax.grad(lambda a: f(a, 0.7).sum()))
    exported = jax.export.export(gradient(ours("auto")), platforms=["cpu", "cuda", "tpu"])(like)
    assert "custom_call @jaxstencil" not in exported.mlir_module()
    assert_close(exported.call(X), gradient(rolled)(X))


def test_a_repeated_call_is_not_traced_again():
    traces = []
    f = stencil(lambda a, w, k=1: traces.append(k) or w * a[k], axes=0)
    for w in 1.0, 2.0:
        f(X, w), f(jnp.asarray(X), w), f(X, w, k=2)
    assert traces == [1, 2]


def test_one_and_true_are_different_static_arguments():
    f = stencil(lambda a, k: k)
    assert [f([1.0], k).dtype.kind for k in (1, True, 1.0)] == ["i", "b", "f"]


def test_caches_keep_no_array_or_function_alive(backend):
    def use():
        array, table = jnp.asarray(X), jnp.asarray(noise(5000))
        fun = lambda a: a[1] * table[7]
        jax.grad(total(stencil(fun, axes=1, backend=backend)))(array).block_until_ready()
        return [weakref.ref(each) for each in (array, table, fun)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_pickling():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_close(pickle.loads(pickle.dumps(ours("xla")))(X, 0.7), rolled(X, 0.7))


def test_it_looks_like_the_function_and_works_as_a_method():
    class Model:
        scale = 3

        @stencil
        def step(self, a):
            return self.scale * a[1]

    assert (decorated.__name__, decorated.__doc__) == ("decorated", "The next cell.")
    assert Model().step([1, 2]).tolist() == [6, 0]
