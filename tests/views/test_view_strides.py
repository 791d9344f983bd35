"""Reading and writing through strides, against NumPy."""

import mmap
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstencil as js
from jaxstencil._ir.layout import Layout


def places(shape, strides, offset):
    return offset + sum((i * s for i, s in zip(np.indices(shape), strides)), np.zeros(shape, int))


@st.composite
def views(draw, least=0):
    """An array, and a view that fits in it."""
    shape = draw(st.lists(st.integers(least, 5) | st.sampled_from([3, 19]), max_size=3))
    strides = [draw(st.integers(-7, 7) | st.sampled_from([1, 12, 24])) for _ in shape]
    reach = places(shape, strides, 0)
    offset = draw(st.integers(0, 3)) - reach.min(initial=0)
    columns = draw(st.sampled_from([1, 4, 6]))
    rows = (offset + reach.max(initial=0)) // columns + draw(st.integers(1, 2))
    dtype = draw(st.sampled_from(["f4", "i4", "u1", "c8"]))
    x = (np.arange(rows * columns) % 251).astype(dtype).reshape(rows, columns)
    return x, tuple(shape), tuple(strides), int(offset)


@settings(max_examples=settings().max_examples // 2)
@given(views(), st.booleans())
def test_reads_and_writes_match_numpy(backend, view, is_traced):
    x, shape, strides, offset = view
    index = places(shape, strides, offset)
    values = (np.arange(index.size) % 7 + 1).reshape(shape).astype(x.dtype)
    is_unique = np.unique(index).size == index.size

    @jax.jit
    def everything(x, values, traced):
        where = shape, strides, traced if is_traced else offset
        writes = [js.strided_add, js.strided_set][: 1 + is_unique]
        written = [write(x, values, *where, backend=backend) for write in writes]
        return js.as_strided(x, *where, backend=backend), *written

    read, added, *replaced = everything(x, values, offset)
    byte_strides = [stride * x.itemsize for stride in strides]
    expected = np.lib.stride_tricks.as_strided(x.ravel()[offset:], shape, byte_strides)
    np.testing.assert_array_equal(read, expected, strict=True)
    expected = x.copy()
    np.add.at(expected.ravel(), index, values)
    np.testing.assert_array_equal(added, expected, strict=True)
    if is_unique:
        expected.ravel()[index] = values
        np.testing.assert_array_equal(replaced[0], expected, strict=True)


def test_overlap_check_is_exact():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        rank = rng.integers(1, 5)
        shape, strides = rng.integers(1, 6, rank).tolist(), rng.integers(-30, 30, rank).tolist()
        index = places(shape, strides, 0)
        assert Layout.of(zip(shape, strides)).overlaps() == (np.unique(index).size < index.size)


def test_known_cases(backend):
    x = np.arange(10, 16)
    assert js.as_strided(x, (3,), (-2,), 5, backend=backend).tolist() == [15, 13, 11]
    where = np.zeros(3), [[1, 2], [3, 4]], (2, 2), (1, 1)
    assert js.strided_add(*where, backend=backend).tolist() == [1, 5, 4]
    with pytest.raises(ValueError, match=r"overlaps itself.*strided_add"):
        js.strided_set(*where, backend=backend)
    interleaved = js.strided_set(np.zeros(8), 1, (3, 2), (2, 3), backend=backend)
    assert interleaved.tolist() == [1, 0, 1, 1, 1, 1, 0, 1]


def test_byte_strides_count_the_dtype_that_was_passed():
    x = np.arange(12.0).reshape(3, 4)
    np.testing.assert_array_equal(js.as_strided(x, (4, 3), x.T.strides, unit="byte"), x.T)


def test_byte_strides_of_a_cropped_array_warn():
    x = np.arange(30, dtype="u2").reshape(5, 6)[:, 2:]
    with pytest.warns(UserWarning, match="ascontiguousarray"):
        js.as_strided(x, (2, 2), x.strides, unit="byte")
    with pytest.warns(UserWarning, match="ascontiguousarray"):
        js.strided_set(x, 0, (2, 2), x.strides, unit="byte")


@pytest.mark.parametrize("dtype", ["i1", "u4"])
def test_traced_offsets_are_clamped(backend, dtype):
    offsets = np.array([np.iinfo(dtype).min, 3, 5, np.iinfo(dtype).max], dtype)
    read = jax.vmap(lambda k: js.as_strided(jnp.arange(8), (2, 2), (-3, 1), k, backend=backend))
    assert read(offsets)[:, 0, 0].tolist() == [3, 3, 5, 6]


def test_derivatives_of_batches_match_indexing(backend):
    rng = np.random.default_rng(0)
    x, values, offsets = rng.random(20, "f4"), rng.random((3, 4), "f4"), np.array([2, 9, 3])
    wide, thin = ((3, 4), (-1, 2)), ((2, 4), (1, 2))

    def ours(x, values, k):
        x = js.strided_set(x, values, *thin, k, backend=backend)
        x = js.strided_add(x, values**2, *wide, k, backend=backend)
        return jnp.sin(js.as_strided(x, *wide, k, backend=backend)).sum()

    def plain(x, values, k):
        x = x.at[places(*thin, 0) + k].set(values).at[places(*wide, 0) + k].add(values**2)
        return jnp.sin(x[places(*wide, 0) + k]).sum()

    def derivatives(fun):
        total = lambda x, values: jax.vmap(fun, (None, 0, 0))(x, values, offsets).sum()
        return jax.jit(lambda *xs: jax.jvp(jax.grad(total, (0, 1)), xs, xs))(x, values)

    for got, expected in zip(*(jax.tree.leaves(derivatives(f)) for f in (ours, plain))):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_the_transpose_is_strided_add():
    view = lambda x: js.as_strided(x, (3, 2), (1, 1))
    assert "strided_add" in str(jax.make_jaxpr(jax.grad(lambda x: view(x).sum()))(jnp.ones(4)))


def test_many_tasks_and_tiles(backend):
    x, where = np.arange(70_001, dtype="f4") % 97, ((23_000, 7), (3, 1), 2)
    view = js.as_strided(x, *where, backend=backend)
    np.testing.assert_array_equal(view, x[places(*where)])
    expected = x + x * np.bincount(places(*where).ravel(), minlength=len(x))
    np.testing.assert_array_equal(js.strided_add(x, view, *where, backend=backend), expected)


@pytest.mark.parametrize(
    "where",
    [((3, 4), (16, 2), 1), ((8, 8), (1, 8), 0), ((5, 8), (0, 1), 8), ((8, 8), (-8, 1), 56)],
    ids=["slice", "transpose", "broadcast", "flip"],
)
def test_simple_views_are_simple_operations(where):
    text = jax.jit(lambda x: js.as_strided(x, *where)).lower(jnp.ones((8, 8))).as_text()
    assert "gather" not in text and "custom_call" not in text


def test_no_index_array_is_kept(backend):
    x, where = jax.ShapeDtypeStruct((100_000,), "f4"), ((99_000, 64), (1, 1))
    values = jax.ShapeDtypeStruct(where[0], "f4")
    read = jax.jit(lambda x: js.as_strided(x, *where, backend=backend)).lower(x)
    add = jax.jit(lambda x, v: js.strided_add(x, v, *where, backend=backend)).lower(x, values)
    for lowered in read, add:
        assert len(lowered.as_text()) < 30_000
        assert lowered.compile().memory_analysis().temp_size_in_bytes < values.size * 4 / 8


def test_a_donated_write_is_in_place(backend):
    write = lambda x: js.strided_set(x, 1, (5000, 4), (16, 5), backend=backend)
    x = jnp.zeros((5000, 4, 4))
    compiled, address = (
        jax.jit(write, donate_argnums=0).lower(x).compile(),
        x.unsafe_buffer_pointer(),
    )
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 4
    result = compiled(x)
    assert result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, np.broadcast_to(np.eye(4), result.shape))


def test_lowers_past_32_bit_indices(backend, x64):
    x = jax.ShapeDtypeStruct((2**32,), "u1")
    read = jax.jit(lambda x: js.as_strided(x, (3, 2, 2), (2**30, 1, 1), backend=backend))
    text = read.lower(x).as_text()
    if backend == "xla":
        # JAX widens the indices of the gather anyway, but by then they could have wrapped round.
        assert set(re.findall(r"stablehlo.multiply.*x(i\d+)>", text)) == {"i64"}
    else:
        assert "custom_call @jaxstencil_" in text


@pytest.mark.parametrize(
    "window, axis, step",
    [((2, 3), None, 1), (3, -1, 2), ((2, 2), (1, 1), 1), ((3, 2), (1, 0), (2, 1)), (0, 0, 1)],
)
def test_sliding_window_view(window, axis, step):
    x = np.arange(28, dtype="i4").reshape(4, 7)
    expected = np.lib.stride_tricks.sliding_window_view(x, window, axis)
    got = js.sliding_window_view(x, window, axis, step=step)
    np.testing.assert_array_equal(got, expected[:, :: np.max(step)], strict=True)


X = np.zeros((3, 4), "f4")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: js.as_strided(X, (3, 4), X.strides), ValueError, "look like byte strides"),
        (lambda: js.as_strided(X, (13,), (1,)), ValueError, "0 to 12.*has 12 elements.$"),
        (lambda: js.as_strided(X, (3,), (-1,)), ValueError, "negative stride"),
        (lambda: js.as_strided(X, (13,), (1,), jnp.int32(0)), ValueError, "out of bounds"),
        (lambda: js.as_strided(X, (3,), (3,), unit="byte"), ValueError, "multiples of 4"),
        (lambda: js.as_strided(X, (3,), (1,), unit="bit"), ValueError, "unit must be"),
        (lambda: js.as_strided(X, (3,), (1, 1)), ValueError, "one entry for each axis"),
        (lambda: js.as_strided(X, (-1,), (1,)), ValueError, r"shape\[0\] must be at least 0"),
        (lambda: js.as_strided(X, (3,), (1.5,)), TypeError, "must be an integer"),
        (lambda: js.as_strided(X, (3,), (1,), jnp.ones(2, int)), TypeError, "jax.vmap"),
        (lambda: js.as_strided(X, (3,), (1,), backend="c"), ValueError, "backend must be"),
        (lambda: jax.jit(js.as_strided)(X, (3,), (1,)), TypeError, "known when tracing"),
        (lambda: js.strided_set(X, [1, 2], (3,), (1,)), ValueError, "does not broadcast"),
        (lambda: js.strided_set(X.astype(int), 0.5, (3,), (1,)), TypeError, "cannot hold"),
        (lambda: js.strided_set(X.astype("u1"), 256, (3,), (1,)), ValueError, "cannot hold"),
        (lambda: js.sliding_window_view(X, 5, -1), ValueError, "larger than x"),
        (lambda: js.sliding_window_view(X, 2), ValueError, "Name the axes"),
        (lambda: js.from_buffer(bytes(7), (2,), (4,), "f4"), ValueError, "0 to 7.*7 bytes"),
        (lambda: js.from_buffer(bytes(8), (2,), (-4,), "f4"), ValueError, "out of bounds"),
        (lambda: js.from_buffer([1], (1,), (1,), "u1"), TypeError, "buffer must be"),
        (lambda: js.from_buffer(X[:, ::2], (1,), (1,), "u1"), ValueError, "not contiguous"),
        (lambda: js.from_buffer(bytes(8), (1,), (1,), object), TypeError, "dtype must be"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory[:] = data
    return memory


@pytest.mark.parametrize(
    "holder", [bytes, bytearray, memoryview, mapped, lambda data: np.frombuffer(data, "u2")]
)
def test_from_buffer_drops_padding(holder):
    data = bytes(range(40))
    got = js.from_buffer(holder(data), (3, 2), (-12, 3), ">u2", 25)
    np.testing.assert_array_equal(got, np.ndarray((3, 2), ">u2", data, 25, (-12, 3)))


def test_from_buffer_outlives_its_buffer():
    # A mapping is aligned, so XLA would use its memory without a copy.
    with mapped(bytes([5]) * 8192) as memory:
        frame = js.from_buffer(memory, (8192,), (1,), "u1")
        memory[:] = bytes(8192)
    assert (np.asarray(frame) == 5).all()


def test_from_buffer_of_nothing_and_of_bools():
    assert js.from_buffer(b"", (0, 3), (3, 1), "u1").shape == (0, 3)
    assert js.from_buffer(b"\0\2", (2,), (1,), bool).astype(int).tolist() == [0, 1]
