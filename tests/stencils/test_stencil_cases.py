"""Small inputs on which similar libraries have gone wrong, with the right values written out."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import Dirichlet, Neumann, stencil

V = [3, 5, 11, 20]
NAN = float("nan")


def maximum_by_branches(a):
    def keep_larger(k, best):
        return lax.cond(a[k] > best, lambda: a[k], lambda: best)

    return lax.fori_loop(0, 2, keep_larger, a[-1])


CASES = {
    "periodic edges": (V, lambda a: a[1] - a[-1], {"boundary": "wrap"}, [-15, 8, 15, -8]),
    "constant edges": (V, lambda a: a[-1] + a[1], {"boundary": "constant"}, [5, 14, 25, 11]),
    "skipped edges": (V, lambda a: a[-1] + a[1], {}, [0, 14, 25, 0]),
    "halo from a slice": (V, lambda a: a[-1:2].sum(), {}, [0, 19, 36, 0]),
    "one-sided": (
        [1, 2, 4, 8, 16, 32],
        lambda a: a[1] + a[2],
        {"cval": -1},
        [6, 12, 24, 48, -1, -1],
    ),
    "branch in a loop": ([4, 9, 2, 1, 6], maximum_by_branches, {}, [0, 9, 9, 6, 0]),
    "wider than the array": (
        [1, 2, 4],
        lambda a: a[-5:2].sum(),
        {"boundary": "reflect"},
        [14, 16, 17],
    ),
    "NaN stays local": (
        [NAN, 3, 6, 9, 12, 15],
        lambda a: a[-1:2].mean(),
        {"boundary": "edge"},
        [NAN, NAN, 6, 9, 12, 14],
    ),
    "median beside NaN": (
        [5, NAN, 1, 8, 2],
        lambda a: jnp.nanmedian(a[-1:2]),
        {"boundary": "edge"},
        [5, 3, 4.5, 2, 2],
    ),
    "unsigned pixels": (
        np.uint8([200, 90, 10, 250]),
        lambda a: a[1] - a[-1],
        {"boundary": "valid"},
        [-190, 160],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_known_values(name, backend):
    array, kernel, options, expected = CASES[name]
    result = stencil(kernel, **options, backend=backend)(array)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options, expected",
    [({"cval": -2}, [-2, 2, 6, 9]), ({"cval": 0}, [0, 2, 6, 9]), ({}, [8, 2, 6, 9])],
)
def test_out_supplies_the_border_unless_cval_is_given(options, expected, backend):
    out = np.full(4, 8)
    result = stencil(lambda a: a[0] - a[-1], **options, backend=backend)(V, out=out)
    assert result.tolist() == out.tolist() == expected


@pytest.mark.parametrize(
    "boundary", [["skip", "keep"], ["keep", "skip"], [("keep", "skip"), ("skip", "keep")]]
)
def test_out_is_what_is_returned_where_kept_and_skipped_rims_meet(boundary, backend):
    cross = stencil(lambda a: a[-1, -1] + a[1, 1], boundary=boundary, backend=backend)
    grid, out = np.arange(20, dtype="f4").reshape(4, 5), np.full((4, 5), -1, "f4")
    expected = np.asarray(cross(grid, out=jnp.array(out)))
    assert cross(grid, out=out).tolist() == out.tolist() == expected.tolist()


def test_options_are_those_given_even_if_the_caller_reuses_them(backend):
    wall, cval = np.array(1.0), np.array(2.0)
    boundary = [[Dirichlet(wall), "constant"]]
    around = stencil(lambda a: a[-1] + a[1], boundary=boundary, cval=cval, backend=backend)
    wall[...], cval[...], boundary[0][1] = 50, 60, "wrap"
    assert around(np.float32(V)).tolist() == [4, 14, 25, 13]


def test_what_lies_left_of_1_2_3_4(backend):
    rules = {
        "constant": ("constant", [0, 0]),
        "edge": ("edge", [1, 1]),
        "reflect": ("reflect", [3, 2]),
        "symmetric": ("symmetric", [2, 1]),
        "wrap": ("wrap", [3, 4]),
        "dirichlet": (Dirichlet(10), [18, 19]),
        "neumann": (Neumann(10), [32, 11]),
    }

    def left(constant, edge, reflect, symmetric, wrap, dirichlet, neumann):
        return [w[-2:0] for w in (constant, edge, reflect, symmetric, wrap, dirichlet, neumann)]

    boundary = {name: rule for name, (rule, _) in rules.items()}
    results = stencil(left, boundary=boundary, backend=backend)(*[[1, 2, 3, 4]] * len(rules))
    assert [result[0].tolist() for result in results] == [cells for _, cells in rules.values()]
