"""What a rule is told of each primitive, and what it gets of `fuse` and of loops."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
from jaxstencil import extend, stencil
from tests.reference import noise

on_xla = extend.get_lowering(extend.stencil_p, "xla")


def watching(primitive, look=lambda work, *arrays: work):
    """Registers the name "watch", and gives a list that it fills."""
    seen = []

    def rule(*arrays, **params):
        seen.append(look(extend.describe(primitive, *arrays, **params), *arrays))
        return extend.get_lowering(primitive, "xla")(*arrays, **params)

    extend.register_lowering(primitive, "watch", rule)
    return seen


def test_a_sweep():
    seen = watching(extend.sweep_p)
    kernel = lambda a: a[1, 0] + a[0, -2] + a[0, 1]
    jaxstencil.sweep(kernel, reverse=(True, False), backend="watch")(noise(4, 5))
    (work,) = seen
    assert (work.shape, work.reverse) == ((4, 5), (True, False))
    assert work.dependences == {(-1, 0), (0, -2)}
    assert work.fields == work.results == [jax.ShapeDtypeStruct((4, 5), np.float32)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        work.shape = ()


def test_a_batch_of_views():
    seen, x = watching(extend.as_strided_p), noise(2, 10)
    view = lambda x, offset: jaxstencil.as_strided(x, (3, 2), (-2, 1), offset, backend="watch")
    offsets = np.int32([0, 99])
    jax.vmap(view)(x, offsets)
    (work,) = seen
    assert (work.shape, work.strides) == ((2, 3, 2), (10, -2, 1))
    assert work.offsets(x, offsets).tolist() == [4, 8]
    assert work.at((1, 2, 1), x, offsets) == [x[1, 5]]


def test_an_insert():
    seen, ring = watching(extend.ring_insert_p), jaxstencil.Ring.empty(5, noise(3))
    jaxstencil.ring_extend(ring, noise(2, 3), mask=np.array([True, False]), backend="watch")
    assert [(x.shape, x.may_skip, x.results[0].shape) for x in seen] == [((2,), True, (5, 3))]


def test_the_gradient_of_a_batch_of_loops_is_summed_for_a_shared_operand():
    seen = watching(extend.masked_while_p)
    loop = lambda y, rate: jaxstencil.masked_while(
        lambda y: y > 1, lambda y: y * rate, y, backend="watch"
    )
    jax.jit(jax.grad(lambda rate: jax.vmap(loop, (0, None))(jnp.arange(3.0), rate).sum()))(0.5)
    assert {work.shape for work in seen} == {(3,)}
    assert (0,) in seen[-1].summed_axes


def test_a_recurrence():
    seen = watching(extend.scan_along_axis_p, lambda work, *xs: (work, work.initial(*xs)[0].shape))
    step = lambda total, x: (total + x, total)
    jaxstencil.scan_along_axis(step, 0.0, noise(2, 5, 3), axis=1, reverse=True, backend="watch")
    ((work, lanes),) = seen
    assert (work.shape, work.axis, work.reverse, lanes) == ((2, 5, 3), 1, True, (2, 3))


def smooth(u):
    return (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0)) / 2 + 0.1 * jnp.tanh(u)


def test_ordinary_jax_arrives_as_one_kernel():
    seen, x = watching(extend.stencil_p), noise(35, 40)
    fused = jaxstencil.fuse(smooth, backend="watch")
    np.testing.assert_allclose(fused(x), smooth(x), atol=1e-6)
    assert [kernel.shape for kernel in seen] == [(35, 40)]
    assert ": watch\n  a pass, of 1 stencil" in jaxstencil.explain(fused, x)


def test_a_rule_for_whole_loops_gets_each_step_as_stencils():
    kernels, loops = watching(extend.stencil_p), []

    def rule(*arrays, **params):
        loops.append(work := extend.describe(extend.steps_p, *arrays, **params))
        count, state = arrays[0], work.initial(*arrays)

        def step(done, results):
            row = count - 1 - done if work.reverse else done
            values = work.at(row, results[: len(state)], *arrays, backend="watch")
            rows = zip(results[len(state) :], values[len(state) :])
            return values[: len(state)] + [table.at[row].set(y) for table, y in rows]

        tables = [jnp.zeros(x.shape, x.dtype) for x in work.results[len(state) :]]
        return lax.fori_loop(0, count, step, state + tables)

    def loss(scan, u, pushes):
        last, heard = scan(lambda u, x: (smooth(u) * x, u[1, 2]), u, pushes, reverse=True)
        return (last**2).sum() + heard @ pushes

    extend.register_lowering(extend.steps_p, "watch", rule)
    ours = lambda *args, **options: jaxstencil.scan(*args, **options, backend="watch")
    slopes = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    found, expected = (slopes(scan, noise(5, 40), noise(4)) for scan in (ours, lax.scan))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-6), found, expected)
    assert len(kernels) >= len(loops) > 1


@pytest.mark.parametrize("declines", [False, True])
def test_stencils_that_name_an_added_back_end_are_fused_for_it(declines):
    seen = []

    def rule(*arrays, kernel):
        if declines and kernel.weights(*arrays) is None:
            raise extend.Unsupported("it is not linear")
        seen.append(kernel)
        return on_xla(*arrays, kernel=kernel)

    extend.register_lowering(extend.stencil_p, "picky", rule)
    across, down = (
        stencil(kernel, boundary="wrap", backend="picky")
        for kernel in (lambda a: a[0, 1] - a[0, 0], lambda a: a[1, 0] - a[0, 0])
    )
    x = noise(64, 80)
    found = jaxstencil.fuse(lambda x: jnp.hypot(across(x), down(x)))(x)
    np.testing.assert_allclose(found, np.hypot(*(np.roll(x, -1, a) - x for a in (0, 1))), 1e-5)
    assert len(seen) == 1 + declines


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: extend.describe(lax.add_p), "one of those in jaxstencil.extend"),
        (lambda: extend.describe(extend.sweep_p, noise(3)), r"describe\(primitive, \*arrays"),
        (lambda: extend.Program(None, [], "llvm"), "register_lowering has added"),
        (lambda: extend.Program(None, [], "watch"), "what describe gives"),
        (lambda: extend.register_op("lvm", lax.add_p, print), "register_lowering has added"),
    ],
)
def test_mistakes(call, message):
    watching(extend.stencil_p)
    with pytest.raises((TypeError, ValueError), match=message):
        call()
