"""Each mistake raises at trace time, and its message has the fix."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import Dirichlet, stencil
from tests.reference import noise

GRID = noise(4, 5)

KERNELS = {
    "range": (lambda a: list(range(a.position[0])), "only in a `for` statement"),
    "arithmetic": (lambda a: a + 1, r"`a` is a window.*`a\[0, 0\]`"),
    "reflected": (lambda a: a[0, 0] * a, r"`a` is a window.*`a\[0, 0\]`"),
    "equality": (lambda a: a == 0, "`a` is a window"),
    "method": (lambda a: a.sum(), "`a` is a window"),
    "jnp": (lambda a: jnp.sum(a), "`a` is a window"),
    "ufunc": (lambda a: jnp.exp(a), "`a` is a window"),
    "iteration": (lambda a: sum(a), "`a` is a window"),
    "few indices": (lambda a: a[0], r"2 stencil axes but got 1 .*`a\[0, 0\]`.*axes="),
    "many indices": (lambda a: a[0, 0, 0], "2 stencil axes but got 3"),
    "open slice": (lambda a: a[:, 0], "needs both ends"),
    "empty slice": (lambda a: a[1:-1, 0], "selects no cells"),
    "float index": (lambda a: a[0.5, 0], "takes integers"),
    "ellipsis": (lambda a: a[..., 0], "takes integers"),
    "mask": (lambda a: a[np.array([True]), 0], "not a boolean mask"),
    "traced slice": (lambda a: a[0 : a.position[0], 0], "must be Python ints"),
    "float slice": (lambda a: a[-3 / 2 : 1, 0], "takes integers.*n // 2"),
    "zero step": (lambda a: a[0:1:0, 0], "a step other than 0"),
    "too large": (lambda a: a[0:2049, 0:2048], "at most 4,194,304 cells"),
    "too far": (lambda a: a[2**31, 0], "at most 16777216 cells"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_mistakes_in_a_kernel_point_to_its_line(name):
    kernel, message = KERNELS[name]
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        stencil(kernel)(GRID)
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert (__file__, kernel.__code__.co_firstlineno) in lines


@pytest.mark.parametrize(
    "kernel, message",
    [
        (lambda a: a, "`a` is a window"),
        (lambda a: None, "must return the cell's value"),
        (lambda a: "text", "must return numbers"),
        (lambda a: a.__setitem__((0, 0), 1), "read-only"),
        (lambda a: (jax.debug.print("{}", a[0, 0]), a[0, 0])[1], "must be pure"),
        (lambda a: a[a[0, 0].astype(int), 0], "depends on data.*neighborhood="),
    ],
)
def test_kernels_that_cannot_run(kernel, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stencil(kernel)(GRID)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"boundary": "nearest"}, "SciPy's name for what is called 'edge'"),
        ({"boundary": "mirror"}, "SciPy's name for what is called 'reflect'"),
        ({"boundary": "periodic"}, "boundary must be one of .*'wrap'"),
        ({"boundary": 0}, "boundary='constant' with cval"),
        ({"boundary": ["wrap"]}, "1 entries, but the stencil has 2 axes"),
        ({"boundary": [("wrap",) * 3, "edge"]}, r"\(low, high\) pair"),
        ({"boundary": {"b": "wrap"}}, r"names \['b'\], but the windows are \['a'\]"),
        ({"boundary": Dirichlet(np.ones(3))}, "must broadcast to the wall"),
        ({"cval": [1, 2]}, "cval must be a scalar"),
        ({"cval": 1j}, "float32 cannot hold"),
        ({"cval": 0.5, "dtype": int}, "int32 cannot hold"),
        ({"dtype": str}, "dtype must be a type of number"),
        ({"dtype": "decimal"}, "dtype must be a type of number"),
        ({"neighborhood": (-1, 1)}, r"\(low, high\) pair of ints for each axis"),
        ({"neighborhood": [(-1, 1)]}, "1 pairs, but the stencil has 2 axes"),
        ({"neighborhood": [(1, -1), (0, 0)]}, "low <= high"),
        ({"neighborhood": [(0, 0), (0, 0)]}, "narrower than the kernel's reads"),
        ({"standard_indexing": ["w"]}, r"names \['w'\], but the kernel's arguments are \['a'\]"),
        ({"standard_indexing": ["a"]}, "needs an array"),
        ({"axes": (0, 2)}, "axes must name different axes"),
        ({"axes": (0, -2)}, "axes must name different axes"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": (1, 1, 1)}, "one for each of 2 axes"),
        ({"stride": 1.5}, "stride must be a Python int"),
        ({"backend": "cuda"}, "backend must be one of 'auto', 'xla', 'llvm'"),
        ({"backend": "triton"}, r"runs on cuda, not cpu.*pip install jax-triton"),
    ],
)
def test_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stencil(lambda a: a[1, 0] + a[0, -1], **options)(GRID)


def test_arguments():
    add = stencil(lambda a, b: a[0, 0] + b[0, 0])
    with pytest.raises(ValueError, match=r"`b` has shape \(3, 5\).*standard_indexing=\('b',\)"):
        add(GRID, GRID[1:])
    with pytest.raises(TypeError, match="neither an array nor hashable"):
        add(GRID, {1})
    with pytest.raises(TypeError, match="Options go by keyword"):
        stencil("wrap")
    with pytest.raises(ValueError, match="result 1 from window 1"):
        stencil(lambda a: (a[1, 0], a[0, 1]), boundary="keep")(GRID)


def test_out():
    shift, frozen = stencil(lambda a: a[1, 0]), np.broadcast_to(np.float32(0), GRID.shape)
    with pytest.raises(ValueError, match=r"out must match the result, whose shape is \(4, 5\)"):
        shift(GRID, out=GRID.T)
    with pytest.raises(ValueError, match="out is read-only"):
        shift(GRID, out=frozen)
    with pytest.raises(TypeError, match="cannot be written to under jit"):
        jax.jit(lambda a: shift(a, out=GRID.copy()))(GRID)


def test_a_window_cannot_outlive_its_kernel():
    escaped = []
    stencil(lambda a: escaped.append(a) or a[0, 0]).halo(GRID)
    with pytest.raises(TypeError, match="used outside its kernel"):
        escaped[0][0, 0]
    with pytest.raises(TypeError, match="of another stencil"):
        stencil(lambda b: escaped[0][0, 0])(GRID)


def test_indexing_a_cell_says_how_to_reach_channels():
    with pytest.raises(TypeError, match=r"(?s)is a batch axis.*channels=.*f\[1, 0\]\[3\]"):
        stencil(lambda f: f[1, 0][3], axes=(0, 1))(np.ones((8, 8, 9)))


@pytest.mark.parametrize("dtypes", [("f4", "i4"), ("i4", "u1"), ("u1", "?")])
def test_a_kept_rim_that_the_result_cannot_hold_is_warned_of(dtypes):
    x, flag = (
        np.array([200, 2, 4, 7.5]).astype(dtypes[0]),
        lambda a: (a[-1] > a[1]).astype(dtypes[1]),
    )
    with pytest.warns(UserWarning, match="are cut to that"):
        stencil(flag, boundary="keep")(x)
    assert stencil(flag, boundary="keep", dtype=x.dtype)(x).tolist() == [x[0], 1, 0, x[3]]
