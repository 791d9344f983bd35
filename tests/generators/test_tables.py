"""Reads from large shared arrays, at indices that depend on data. NumPy is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates
from scipy import ndimage

import jaxstencil
from jaxstencil import stencil
from tests.generators.places import PLACES, in_kernel, in_loop
from tests.reference import noise

TABLE = noise(50, 60, 7)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("place", PLACES)
def test_indices_out_of_bounds_are_clamped_or_filled(place, generator):
    i, j = RNG.integers(-70, 70, (2, 37), np.int32)
    i[:2] = 2**31 - 1, -(2**31)

    def run(table):
        def read(i, j):
            filled = table.at[i, j, 2].get(mode="fill", fill_value=-9)
            return table[i, j], filled, (2 * table - table.max()).ravel()[j.astype(np.uint8)]

        return place(read, generator)(i, j)

    rows, filled, computed = jax.jit(run)(TABLE)
    row, column = (np.where(x < 0, x + n, x) for x, n in ((i, 50), (j, 60)))
    np.testing.assert_array_equal(rows, expected := TABLE[row.clip(0, 49), column.clip(0, 59)])
    is_inside = (row == row.clip(0, 49)) & (column == column.clip(0, 59))
    np.testing.assert_array_equal(filled, np.where(is_inside, expected[:, 2], -9))
    np.testing.assert_allclose(
        computed, 2 * TABLE.flat[j.astype(np.uint8)] - TABLE.max(), atol=1e-6
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.complex64])
def test_constant_tables_of_any_type(dtype, generator):
    table, i = (RNG.random(3000) * 2).astype(int).astype(dtype), RNG.integers(0, 3000, 37)
    for place in in_kernel, in_loop:
        got = place(lambda i: jnp.asarray(table)[i], generator)(i)
        np.testing.assert_array_equal(got, table[i], strict=True)


@pytest.mark.parametrize("place", PLACES[:2])
def test_interpolation(place, backend):
    x, y = RNG.uniform(0, 49, (2, 37)).astype(np.float32)
    knots, values = np.cumsum(RNG.random(2000, np.float32)) / 20, noise(2000)
    both = lambda x, y: (map_coordinates(TABLE[..., 0], [x, y], 1), jnp.interp(x, knots, values))
    planar, linear = place(both, backend)(x, y)
    np.testing.assert_allclose(
        planar, ndimage.map_coordinates(TABLE[..., 0], [x, y], order=1), atol=1e-5
    )
    np.testing.assert_allclose(linear, np.interp(x, knots, values), atol=1e-4)


@pytest.mark.parametrize("place", PLACES)
def test_a_table_for_each_entry_of_a_batch(place, generator):
    tables, i = noise(3, 2100), RNG.integers(0, 2100, (3, 37))
    got = jax.vmap(lambda table, i: place(lambda i: table[i], generator)(i))(tables, i)
    np.testing.assert_array_equal(got, np.take_along_axis(tables, i, 1))


def test_a_ray_stops_at_the_first_voxel(generator):
    solid = RNG.random((40, 30, 50)) < 0.03
    solid[-1] = True

    def march(y, z):
        is_free = lambda x: ~jnp.asarray(solid)[x, y, z]
        return jaxstencil.masked_while(is_free, lambda x: x + 1, 0, backend=generator)

    y, z = RNG.integers(0, 30, (2, 45))
    np.testing.assert_array_equal(jax.vmap(march)(y, z), solid[:, y, z].argmax(0))


def test_a_fused_step_looks_up_its_rates(generator):
    rates, u = RNG.random(5000, np.float32) / 4, RNG.random((24, 40), np.float32)

    def step(u, xp=jnp):
        return u + xp.asarray(rates)[(u * 64).astype(int) * 70] * (xp.roll(u, 1, 0) - u)

    run = lambda u: jaxstencil.iterate(step, u, 3, backend=generator)
    np.testing.assert_allclose(run(u), step(step(step(u, np), np), np), atol=1e-6)
    assert "no, since" not in jaxstencil.explain(run, u)


def test_a_step_that_indexes_its_own_field_reads_it_from_memory(generator):
    def step(u, xp=jnp):
        smooth = u + xp.roll(u, 1, 1)
        return smooth[(abs(u) * 5).astype(int) % 24, xp.arange(40)] / 2

    u = RNG.integers(0, 64, (24, 40)).astype(np.float32) / 16
    got = jaxstencil.iterate(step, u, 2, backend=generator)
    np.testing.assert_array_equal(got, step(step(u, np), np))


def test_the_gradient_of_a_table(generator):
    table, i = noise(100_000), RNG.integers(0, 100_000, (9, 33))
    i[2:4, 3:6] = 7
    look_up = stencil(lambda i, *, t: t[i[0, 1]] * t[i[0, 0]], backend=generator)
    got = jax.grad(lambda t: look_up(i, t=t).sum())(table)
    expected = np.zeros_like(table)
    for first, second in (i[:, 1:], i[:, :-1]), (i[:, :-1], i[:, 1:]):
        np.add.at(expected, first, table[second])
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_the_gradient_of_rows_and_of_a_table_for_each_entry_of_a_batch(backend):
    tables, i = noise(2, 30, 20), RNG.integers(0, 30, (2, 37))
    squares = stencil(lambda i, *, t: (t[i[1]] ** 2).sum(), backend=backend)
    got = jax.vmap(jax.grad(lambda t, i: squares(i, t=t).sum()))(tables, i)
    counts = np.stack([np.bincount(each[1:], minlength=30) for each in i])
    np.testing.assert_allclose(got, 2 * tables * counts[..., None], rtol=1e-5)


def test_the_gradient_of_a_table_in_a_branch_is_left_to_xla():
    kernel = stencil(lambda i, *, t: jax.lax.cond(i[0] > 0, lambda: t[i[0]], lambda: 0.0))
    slopes = jax.grad(lambda t: kernel(np.array([0, 7, 7]), t=t).sum())
    assert "passed over llvm" in jaxstencil.explain(slopes, noise(2100))
    np.testing.assert_array_equal(slopes(noise(2100)), 2 * (np.arange(2100) == 7))
