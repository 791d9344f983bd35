"""The same kernels in numba.stencil and scipy.ndimage."""

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from scipy import ndimage

from jaxstencil import stencil
from tests.reference import noise

SCIPY_NAMES = {
    "constant": "constant",
    "edge": "nearest",
    "reflect": "mirror",
    "symmetric": "reflect",
    "wrap": "wrap",
}


def lopsided(xp):
    return lambda a, b, scale: scale * xp.sqrt(a[-2, 1] + b[0, 3]) - a[0, 0]


def weighted_loop(xp):
    def kernel(a, weights):
        total = 0.0
        for k in range(-2, 2):
            total += weights[k + 2] * a[k]
        return total

    return kernel


NUMBA = {
    "larger second window": (lopsided, [(7, 11), (9, 11), ()], {"cval": -1.5}, False),
    "out": (lopsided, [(7, 11), (7, 11), ()], {}, True),
    "wide neighborhood": (
        weighted_loop,
        [(13,), (4,)],
        {"neighborhood": ((-3, 2),), "standard_indexing": ("weights",)},
        False,
    ),
}


@pytest.mark.parametrize("name", NUMBA)
def test_numba(name, x64):
    make_kernel, shapes, options, has_out = NUMBA[name]
    arrays = [noise(*shape, seed=i, dtype=float)[()] for i, shape in enumerate(shapes)]
    out = lambda: {"out": np.full(shapes[0], 8.0)} if has_out else {}
    expected = numba.stencil(make_kernel(np), **options)(*arrays, **out())
    for backend in "xla", "llvm":
        result = stencil(make_kernel(jnp), **options, backend=backend)(*arrays, **out())
        np.testing.assert_allclose(result, expected, rtol=1e-14, atol=1e-15, strict=True)


@pytest.mark.parametrize("rule", SCIPY_NAMES)
def test_scipy(rule, backend):
    image, weights = noise(6, 21), noise(3, 5)
    cross = ndimage.generate_binary_structure(2, 1)
    rows, columns = np.argwhere(cross).T - 1

    @stencil(boundary=rule, cval=0.75, backend=backend)
    def filters(a, *, weights):
        return {
            "correlate": (a[-1:2, -2:3] * weights).sum(),
            "convolve": (a[1:-2:-1, 2:-3:-1] * weights).sum(),
            "median": jnp.median(a[-1:2, -1:2]),
            "erosion": a[rows, columns].min(),
            "even maximum": a[-1:1, -2:2].max(),
        }

    mode = {"mode": SCIPY_NAMES[rule], "cval": 0.75}
    expected = {
        "correlate": ndimage.correlate(image, weights, **mode),
        "convolve": ndimage.convolve(image, weights, **mode),
        "median": ndimage.median_filter(image, 3, **mode),
        "erosion": ndimage.grey_erosion(image, footprint=cross, **mode),
        "even maximum": ndimage.maximum_filter(image, (2, 4), **mode),
    }
    close = lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    jax.tree.map(close, filters(image, weights=weights), expected)
