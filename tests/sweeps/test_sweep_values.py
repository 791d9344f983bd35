"""`sweep` against the nested loop that assigns in place, and what it refuses."""

import itertools
import pickle

import hypothesis
import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxstencil import Dirichlet, Neumann, explain, sweep
from jaxstencil._ir.sweep import is_earlier, slopes
from jaxstencil.lowering.fronts import Fronts
from jaxstencil.lowering.llvm import host
from tests import reference
from tests.fuzz.program import Dice
from tests.fuzz.sweeps import random_bands
from tests.reference import noise

AROUND = [(-1, 1), (-2, 1)]


def lopsided(a):
    return 0.5 * a[0, 0] + 0.25 * a[-1, 1] - 0.125 * a[1, -1] + 0.0625 * a[0, -2] + a[0, 1] / 8


@pytest.mark.parametrize(
    ("boundary", "reverse"),
    [
        ("keep", False),
        ("skip", True),
        (["valid", ("constant", "valid")], (True, False)),
        ("wrap", (False, True)),
        (["reflect", ("edge", "symmetric")], False),
        ([(Dirichlet(2.0), Neumann(0.5)), "wrap"], True),
    ],
    ids=str,
)
def test_each_rule_sees_the_array_as_it_is(boundary, reverse, backend):
    x, options = noise(19, 13), {"boundary": boundary, "cval": 3, "reverse": reverse}
    expected = reference.sweep(lopsided, x, halo=AROUND, **options)
    np.testing.assert_array_equal(sweep(lopsided, **options, backend=backend)(x), expected)


def test_a_solid_with_slices_a_batch_and_a_window_that_is_only_read(any_backend):
    def kernel(a, b):
        return (a[-1:1, 0, 1].sum() + a[0, -1, -1] * b[1, 0, 1] + a.position[1]) % 251

    x, y = (np.int32(99 * noise(*shape)) for shape in [(3, 2, 4, 5), (4, 2, 4, 7)])
    options = {"boundary": "edge", "axes": (3, 0, 2), "reverse": (False, True, False)}
    expected = reference.sweep(kernel, x, y, halo=[(-1, 1)] * 3, **options)
    np.testing.assert_array_equal(sweep(kernel, **options, backend=any_backend)(x, y), expected)


@hypothesis.given(st.data())
def test_wavefronts_have_every_cell_after_those_that_it_reads(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))
    offsets = data.draw(st.sets(st.tuples(*(st.integers(1 - n, n - 1) for n in shape)), max_size=5))
    offsets = set(filter(is_earlier, offsets))
    fronts, times = Fronts(shape, slopes(offsets, len(shape)), (False,) * len(shape)), {}
    for time, places in itertools.product(range(fronts.count), np.ndindex(*fronts.widths)):
        assert times.setdefault(tuple(fronts.cell(time, places, min, max)), time) == time
    assert set(times) == set(np.ndindex(shape))
    for cell, offset in itertools.product(times, offsets):
        assert times.get(tuple(np.add(cell, offset)), -1) < times[cell]


@numba.njit
def dither_by_pushing(image):
    """The usual loop. Whole sixteenths make it exact in any order."""
    owed, (rows, columns) = np.zeros((len(image) + 1, image.shape[1] + 2), np.int32), image.shape
    for i in range(rows):
        for j in range(columns):
            level = image[i, j] + (owed[i, j + 1] >> 4)
            image[i, j] = 255 if level > 127 else 0
            error = level - image[i, j]
            owed[i, j + 2] += 7 * error
            owed[i + 1, j] += 3 * error
            owed[i + 1, j + 1] += 5 * error
            owed[i + 1, j + 2] += error
    return image


def dither(fields):
    image, error = fields["image"], fields["error"]
    owed = error[-1, -1] + 5 * error[-1, 0] + 3 * error[-1, 1] + 7 * error[0, -1]
    level = image[0, 0] + (owed >> 4)
    ink = 255 if level > 127 else 0
    return {"image": ink, "error": level - ink}


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_threads_dither_as_one_loop_does(seed, monkeypatch):
    """With the errors unused afterwards, bands hand on only their last rows."""
    image = np.random.default_rng(0).integers(0, 256, (333, 1100), np.uint8)
    errors, ours = (
        np.zeros(image.shape, np.int16),
        sweep(dither, boundary="constant", backend="llvm"),
    )
    run = jax.jit(lambda image: ours({"image": image, "error": errors})["image"])
    monkeypatch.setattr(host, "cores", lambda: 4)
    if seed is None:
        assert "for 1 threads" not in explain(run, image)
        compiled = run.lower(image).compile()
    else:
        with random_bands(Dice(seed)):
            compiled = run.lower(image).compile()
    expected = dither_by_pushing(image.copy())
    assert all(np.array_equal(compiled(image), expected) for _ in range(10))


def add_earlier(a):
    return a[0, 0] + a[-1, 0] + a[0, -1]


@pytest.mark.parametrize(
    "x",
    [
        np.uint8(7 * noise(9, 11)),
        np.float16(noise(9, 11) / 64),
        noise(9, 11) + 1j * noise(11),
        noise(9, 11) > 1,
    ],
    ids=lambda x: x.dtype.name,
)
def test_later_cells_read_what_the_array_can_hold(x, backend):
    kernel = (lambda a: a[0, 0] ^ a[-1, 0] ^ a[0, -1]) if x.dtype == bool else add_earlier
    got = sweep(kernel, boundary="constant", backend=backend)(x)
    expected = reference.sweep(kernel, x, halo=[(-1, 0)] * 2, boundary="constant")
    np.testing.assert_array_equal(got, expected, strict=True)


def test_a_loop_in_the_kernel_runs_only_at_cells_that_are_ready(backend):
    def halved(a):
        value, trips = a[-1, 0] + a[0, -1] + a[0, 0], 0
        while (value > 1 or value == 0) and trips < 200:
            value, trips = value / 2, trips + 1
        return value + trips / 256

    x = noise(11, 6)
    expected = reference.sweep(halved, x, halo=[(-1, 0)] * 2)
    np.testing.assert_allclose(sweep(halved, backend=backend)(x), expected, rtol=1e-6)


def test_an_offset_from_the_data(backend):
    def knapsack(best, weights):
        return max(best[-1, 0], best[-1, -weights[best.position[0]]] + 7)

    x, weights, halo = np.int32(9 * noise(4, 20)), np.int32([1, 3, 2, 5]), [(-1, 0), (-5, 0)]
    options = {"boundary": "constant", "cval": -99}
    expected = reference.sweep(lambda a: knapsack(a, weights), x, halo=halo, **options)
    ours = sweep(knapsack, **options, neighborhood=halo, backend=backend)
    np.testing.assert_array_equal(ours(x, weights=weights), expected)


def test_a_read_from_further_back_than_a_tile(backend):
    x, comb = noise(1000), lambda a: a[0] + a[-300] / 2 - a[-1] / 4
    expected = reference.sweep(comb, x, halo=[(-300, 0)], boundary="wrap")
    np.testing.assert_array_equal(sweep(comb, boundary="wrap", backend=backend)(x), expected)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (1, 4)])
def test_grids_with_few_cells(shape):
    x = noise(*shape)
    expected = reference.sweep(lopsided, x, halo=AROUND, boundary="wrap")
    np.testing.assert_array_equal(sweep(lopsided, boundary="wrap")(x), expected)


def test_it_consumes_nothing_and_can_be_pickled_or_be_a_method():
    class Decay:
        rate = 0.5

        @sweep
        def spread(self, a):
            return a[0] + self.rate * a[-1]

    x, copy = (
        jnp.ones((2, 3)),
        pickle.loads(pickle.dumps(sweep(add_earlier, reverse=(False, False)))),
    )
    assert copy(x).tolist() == [[1, 1, 1], [1, 3, 5]]
    assert x.tolist() == [[1] * 3] * 2
    assert Decay().spread(x[0]).tolist() == [1, 1.5, 1.75]


def test_a_wall_may_be_an_array_and_a_dict_of_rules_may_leave_the_field_out():
    below = sweep(lambda a: a[-1, 0], boundary=[Dirichlet(np.arange(2.0)), "edge"])
    assert below(np.ones((2, 2))).tolist() == [[-1, 1], [-1, 1]]
    add = sweep(lambda u, c: u[-1] + c[1], boundary={"c": "edge"})
    assert add(np.full(4, 5), np.ones(4, int)).tolist() == [5, 6, 7, 8]


def test_floats_that_are_cut_to_integers_get_a_warning():
    with pytest.warns(UserWarning, match="float32, which is cut to the int32 of `a`"):
        assert sweep(lambda a: a[0] + a[-1] / 2)([3, 3, 3]).tolist() == [3, 4, 5]


ONES = np.ones((3, 4), np.float32)


@pytest.mark.parametrize(
    ("kernel", "options", "arguments", "error", "message"),
    [
        (add_earlier, {"reverse": (True,)}, [ONES], ValueError, "one for each of 2 axes"),
        (add_earlier, {"reverse": "up"}, [ONES], TypeError, "reverse must be True or False"),
        (add_earlier, {"backend": "cpu"}, [ONES], ValueError, "backend must be one of"),
        (add_earlier, {"standard_indexing": "a"}, [ONES], ValueError, "array to update first"),
        (lambda rate, a: a[0, 0], {}, [0.5, ONES], TypeError, "first argument, `rate`"),
        (lambda a, b: (a[0, 0], b[0, 0]), {}, [ONES, ONES], TypeError, "pass them together"),
        (lambda a: a[0, 0:2], {}, [ONES], TypeError, "a scalar"),
        (lambda a: (a[0][0, 0],) * 2, {}, [(ONES[1:], ONES)], ValueError, "must have one shape"),
        (lambda a: a[-3000], {"boundary": "edge"}, [np.ones(4000)], ValueError, "at most 2048"),
        ("wrap", {}, [ONES], TypeError, "sweep takes a function"),
    ],
)
def test_mistakes_are_explained(kernel, options, arguments, error, message):
    with pytest.raises(error, match=message):
        sweep(kernel, **options)(*arguments)
