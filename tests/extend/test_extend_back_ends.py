"""New back ends, written with public names only."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import extend, stencil, sweep
from jaxstencil._api.conformance import check
from jaxstencil.extend import Unsupported, check_backend, register_lowering, stencil_p
from tests.reference import noise

PRIMITIVES = [getattr(extend, name) for name in extend.__all__ if name.endswith("_p")]
on_xla = extend.get_lowering(stencil_p, "xla")


def cell_by_cell(*arrays, kernel):
    if np.prod(kernel.shape) > 400:
        raise Unsupported("it is large")
    cells = np.indices(kernel.shape).reshape(len(kernel.shape), -1)
    values = jax.vmap(lambda cell: kernel.at(cell, *arrays), 1)(cells)
    boxes = [x.reshape(kernel.shape + x.shape[1:]) for x in values]
    return [x.sum(axes, dtype=x.dtype) for x, axes in zip(boxes, kernel.summed_axes)]


def test_a_kernel_shows_enough_to_run_any_stencil():
    register_lowering(stencil_p, "cells", cell_by_cell)
    declined = check_backend("cells")
    assert all("it is large" in reason for reason in declined.values())
    assert not {"stencil/strided adjoint", "stencil/patches", "stencil/tangent"} & set(declined)


def test_every_primitive_has_the_built_in_back_ends():
    assert len(PRIMITIVES) == 7
    for primitive in PRIMITIVES:
        for backend in "xla", "llvm", "triton", "triton_interpreter":
            assert callable(extend.get_lowering(primitive, backend))


def test_a_name_for_sweeps_alone_says_that_their_adjoints_need_stencils():
    register_lowering(extend.sweep_p, "swept", extend.get_lowering(extend.sweep_p, "xla"))
    assert check_backend("swept") == {}
    run = sweep(lambda a: a[-1] + a[1], backend="swept")
    with pytest.raises(ValueError, match="for stencil, got 'swept'"):
        jax.grad(lambda a: run(a).sum())(np.ones(4, np.float32))


def test_a_new_name_inherits_batching_and_derivatives():
    shapes = []

    def watched(*arrays, kernel):
        assert isinstance(kernel, extend.Kernel)
        shapes.append(kernel.shape)
        return on_xla(*arrays, kernel=kernel)

    square = stencil(lambda a: a[1] ** 2, boundary="wrap", backend="watched")
    with pytest.raises(ValueError, match="backend must be one of"):
        square(noise(5))
    register_lowering(stencil_p, "watched", watched)
    _, gradient = jax.jit(jax.vmap(jax.value_and_grad(lambda x: square(x).sum())))(noise(2, 5))
    np.testing.assert_allclose(gradient, 2 * noise(2, 5))
    assert shapes == [(2, 5)] * 2
    assert "backend: watched" in square.explain(noise(5))


def only_vectors(change):
    def rule(*arrays, kernel):
        if len(kernel.shape) > 1:
            raise Unsupported("it has several axes")
        return [change(x) for x in on_xla(*arrays, kernel=kernel)]

    return rule


def test_check_backend_reports_each_mismatch(monkeypatch):
    names = "stencil/wrap", "stencil/rank 1", "stencil/integers", "stencil/NaN stays local"
    cases = {name: case for name, case in check.all_cases().items() if name in names}
    monkeypatch.setattr(check, "all_cases", lambda: cases)
    register_lowering(stencil_p, "last cell", only_vectors(lambda x: x.at[-1].add(1)))
    register_lowering(stencil_p, "no NaN", only_vectors(jnp.nan_to_num))
    with pytest.raises(AssertionError, match=r"(?s)differs from 'xla'.*stencil/rank 1.*integers"):
        check_backend("last cell")
    with pytest.raises(AssertionError, match="stencil/NaN stays local"):
        check_backend("no NaN")


def test_declining():
    def decline(*arrays, kernel):
        raise Unsupported("it is closed")

    register_lowering(stencil_p, "closed", decline)
    register_lowering(stencil_p, "far", on_xla, platforms=["tpu"])
    with pytest.raises(Unsupported, match="backend='closed' cannot run this stencil: it is closed"):
        stencil(lambda a: a[1], backend="closed")(noise(3))
    with pytest.raises(Unsupported, match="it runs on tpu, not cpu"):
        stencil(lambda a: a[1], backend="far")(noise(3))
    with pytest.raises(Unsupported, match="nothing was checked"):
        check_backend("closed")


def test_a_result_of_the_wrong_type_is_caught():
    register_lowering(stencil_p, "short", only_vectors(lambda x: x[1:]))
    with pytest.raises(TypeError, match=r"'short' rule .*float32\[2\].*float32\[3\].* expected"):
        stencil(lambda a: a[1], backend="short")(noise(3))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: register_lowering(stencil_p, "llvm", on_xla), "already has a lowering"),
        (lambda: register_lowering(stencil_p, "auto", on_xla), "other than 'auto'"),
        (lambda: register_lowering(stencil_p, "new", None), "rule must be a function"),
        (lambda: register_lowering(lax.add_p, "new", on_xla), "register_op"),
        (lambda: register_lowering(stencil_p, "new", on_xla, platforms="gpu"), "'cuda'"),
        (lambda: register_lowering(stencil_p, "new", on_xla, platforms=[]), "'cuda'"),
        (lambda: extend.get_lowering(stencil_p, "auto"), "must be one of 'xla'"),
        (lambda: check_backend("new"), "See register_lowering"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def inspected(kernel, *arrays, **options):
    found = []

    def rule(*operands, kernel):
        found.append(kernel)
        return on_xla(*operands, kernel=kernel)

    register_lowering(stencil_p, "inspect", rule)
    stencil(kernel, **options, backend="inspect").explain(*arrays)
    return found[0]


def test_weights_and_interior():
    x = noise(5, 6)
    kernel = inspected(lambda a: a[-1:1, 2].mean() - 3 * a[0, 1], x, cval=7)
    ((corner, weights),) = kernel.weights(x)[0].values()
    assert (corner, weights.tolist()) == ((-1, 1), [[0, 0.5], [-3, 0.5]])
    assert kernel.interior(x) == (range(1, 5), range(4))
    assert kernel.at((0, 0), x) == [7]


@pytest.mark.parametrize(
    "fun",
    [
        lambda a: a[0] + 1,
        lambda a: a[0] * a[1],
        lambda a: 1 / a[0],
        lambda a: a[0] * a.position[0],
        lambda a: a[0].astype(int) * 1.0,
        lambda a: jnp.where(a[0] > 0, a[0], 0),
        lambda a: a[0:2],
    ],
)
def test_what_is_not_a_weighted_sum_has_no_weights(fun):
    assert inspected(fun, noise(5)).weights(noise(5)) is None
