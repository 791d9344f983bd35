"""Every public function that takes an array, against one table of the arrays that users have."""

import array
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil as js
from jaxstencil import ndimage, rolling, signal

VALUES = [3, 1, 4, 1, 5, 9]
CLEAN = np.float32(VALUES)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1)


def in_a_record(x):
    """As a column of a FITS table is: swapped, strided and unaligned at once."""
    table = np.zeros(len(x), [("flag", "u1"), ("value", x.dtype.newbyteorder())])
    table["value"] = x
    return table["value"]


NUMPY = {
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "64 bits": lambda x: x.astype(f"{x.dtype.kind}8"),
    "64 bits, swapped": lambda x: x.astype(np.dtype(f"{x.dtype.kind}8").newbyteorder()),
    "strided": lambda x: np.repeat(x, 2)[::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "in a record": in_a_record,
    "with an empty mask": np.ma.masked_array,
}
SEQUENCES = {
    "list": lambda x: x.tolist(),
    "list of NumPy scalars": list,
    "buffer": lambda x: array.array(x.dtype.char, x.tolist()),
}

slope = js.stencil(lambda a: a[1] - a[-1], boundary="wrap")
of_second = js.stencil(lambda a, b: a[0] * b[1], boundary="edge")
of_pytree = js.stencil(lambda tree: tree["u"][1], boundary="edge")
of_whole = js.stencil(lambda a, *, weights: a[0] * weights[1])
double = lambda x: 2 * x
total = lambda state, x, gain=1: (state + gain * x,) * 2
fused = js.fuse(lambda x: js.sliding_window_view(x, 2).sum(-1))
ONE_DEVICE = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
SECTION = np.float32([1, 2, 1, 1, 0.5, 0.25])


def beside_a_wall(rule):
    below = js.stencil(lambda a: a[-1, 0], boundary=[rule, "edge"])
    return below(np.zeros((2, 6), np.float32))


def ranked():
    return js.ring_extend(js.PriorityRing.empty(6, 0.0), CLEAN)


def buffer_with(method, x, example):
    buffer = js.RingBuffer(8, example)
    getattr(buffer, method)(x)
    return buffer.snapshot().contents()


# Each takes one array of six values. In these a list is an array too.
ON_DATA = {
    "stencil": slope,
    "stencil/second window": lambda x: of_second(CLEAN, x),
    "stencil/keyword": lambda x: of_whole(CLEAN, weights=x),
    "Dirichlet": lambda x: beside_a_wall(js.Dirichlet(x)),
    "Neumann": lambda x: beside_a_wall(js.Neumann(x)),
    "shard": js.shard(slope, ONE_DEVICE, jax.P("x")),
    "sweep": js.sweep(lambda a: a[0] + a[-1]),
    "as_strided": lambda x: js.as_strided(x, (3, 2), (1, 2)),
    "strided_set": lambda x: js.strided_set(x, 7, (2,), (2,)),
    "strided_set/values": lambda x: js.strided_set(np.zeros(6, np.float32), x, (6,), (-1,), 5),
    "strided_add": lambda x: js.strided_add(x, 7, (2, 2), (1, 1)),
    "strided_add/values": lambda x: js.strided_add(CLEAN, x, (6,), (0,)),
    "sliding_window_view": lambda x: js.sliding_window_view(x, 2),
    "moving_window": lambda x: js.moving_window(x, 3, jnp.max),
    **{
        f"rolling.{name}": functools.partial(getattr(rolling, name), window=2)
        for name in rolling.__all__
    },
    "rolling.quantile": lambda x: rolling.quantile(x, 2, 0.25),
    "rolling.cov": lambda x: rolling.cov(x, CLEAN, 2),
    "rolling.corr": lambda x: rolling.corr(CLEAN, x, 2),
    "ndimage": lambda x: ndimage.median_filter(x, 3),
    "ndimage/weights": lambda x: ndimage.correlate(CLEAN, x),
    "piecewise": lambda x: js.piecewise(x, [CLEAN > 3], [double, jnp.negative]),
    "scan_along_axis": lambda x: js.scan_along_axis(total, 0, x),
    "scan_along_axis/init": lambda x: js.scan_along_axis(total, x, CLEAN),
    "scan_along_axis/params": lambda x: js.scan_along_axis(total, 0, CLEAN, x),
    "signal.ema": lambda x: signal.ema(x, 0.5),
    "signal.ema/alpha": lambda x: signal.ema(CLEAN[:2], x),
    "signal.ema/state": lambda x: signal.ema(CLEAN, 0.5, x),
    "signal.ewm": lambda x: signal.ewm(x, 0.5),
    "signal.ewm/state": lambda x: signal.ewm(CLEAN, 0.5, (x, 1)),
    "signal.lfilter": lambda x: signal.lfilter([1, 2], 1, x),
    "signal.lfilter/b": lambda x: signal.lfilter(x, 1, CLEAN),
    "signal.lfilter/a": lambda x: signal.lfilter(1, x, CLEAN),
    "signal.lfilter/zi": lambda x: signal.lfilter(np.ones(7), 1, CLEAN, zi=x),
    "signal.sosfilt": lambda x: signal.sosfilt(SECTION, x),
    "signal.sosfilt/sos": lambda x: signal.sosfilt(x, CLEAN),
    "ring_insert": lambda x: js.ring_insert(js.Ring.empty(2, CLEAN), x).contents(),
    "ring_extend": lambda x: js.ring_extend(js.Ring.empty(8, 0.0), x).contents(),
    "ring_update": lambda x: js.ring_update(ranked(), np.arange(6), x).contents(),
    "ring_prioritize": lambda x: js.ring_prioritize(ranked(), np.arange(6), x).priorities(),
    "ring_extend/priority": lambda x: js.ring_extend(ranked(), CLEAN, x).priorities(),
    "RingBuffer/append": lambda x: buffer_with("append", x, CLEAN),
    "RingBuffer/extend": lambda x: buffer_with("extend", x, 0.0),
}
# In these a list is a pytree, as it is to the function of JAX that each stands for.
ON_PYTREES = {
    "stencil/pytree": lambda x: of_pytree({"u": x}),
    "iterate": lambda x: js.iterate(slope, x, 2),
    "scan": lambda x: js.scan(total, x, np.int32([1, 2])),
    "scan/xs": lambda x: js.scan(total, 0, x),
    "fuse": fused,
    "fuse/keyword": lambda x: fused(x=x),
    "piecewise/args": lambda x: js.piecewise(CLEAN, [CLEAN > 3], [lambda y, x: y * x[2]], x),
    "cond": lambda x: js.cond(True, double, jnp.negative, x),
    "switch": lambda x: js.switch(1, [jnp.negative, double], x),
    "masked_while": lambda x: js.masked_while(lambda x: x[0] < 9, double, x),
    "vmap": js.vmap(double),
    "Ring/example": lambda x: js.ring_insert(js.Ring.empty(2, x), x).contents(),
    "PriorityRing/example": lambda x: js.ring_insert(js.PriorityRing.empty(2, x), x).contents(),
    "RingBuffer/first item": lambda x: buffer_with("append", x, None),
}
CALLS = ON_DATA | ON_PYTREES
# These cast an integer to a float before JAX can narrow it.
TO_FLOATS = ("signal.", "Dirichlet", "Neumann", "ring_", "RingBuffer/append", "RingBuffer/extend")
TO_FLOATS += ("ndimage/weights",)
TESTED_BELOW = {"from_buffer", "masked"}
TAKING_NO_ARRAY = {"explain", "explain_steps", "extend", "lowering", "primitives"}
TAKING_NO_ARRAY |= {"PrioritySample", "Sample"}


def assert_same(got, expected, form):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(x, y, err_msg=form, strict=True)


def test_the_table_has_every_public_function():
    names = {f"{m.__name__.rpartition('.')[2]}.{x}" for m in (rolling, signal) for x in m.__all__}
    names |= set(js.__all__) - {"rolling", "signal"} - TAKING_NO_ARRAY - TESTED_BELOW
    assert {name.partition("/")[0] for name in CALLS} == names


@pytest.mark.parametrize("name", CALLS)
def test_every_form_gives_the_result_of_a_clean_array(name):
    """The clean one comes first, since it is a compiled function that misreads the others."""
    for clean in CLEAN, np.int32(VALUES):
        expected = CALLS[name](jnp.asarray(clean))
        assert_same(CALLS[name](clean), expected, "NumPy")
        for form, make in (NUMPY | SEQUENCES if name in ON_DATA else NUMPY).items():
            assert_same(CALLS[name](make(clean)), expected, f"{form} {clean.dtype}")


@pytest.mark.parametrize("name", CALLS)
def test_integers_past_32_bits_are_refused_or_kept(name):
    for wide in np.int64([3, 1, 5e9, 1, 5, 9]), np.array([3, 1, 5e9, 1, 5, 9], ">u8"):
        if name.startswith(TO_FLOATS) or name.endswith("/values"):
            assert_same(CALLS[name](wide), CALLS[name](wide.astype(np.float32)), "wide")
        else:
            with pytest.raises(ValueError, match="holds 5000000000, which does not fit"):
                CALLS[name](wide)


@pytest.mark.parametrize("name", CALLS)
def test_what_is_not_numbers_is_refused_with_the_cause(name):
    with pytest.raises(ValueError, match="has masked values"):
        CALLS[name](np.ma.masked_equal(CLEAN, 5))
    with pytest.raises(TypeError, match=r"numbers, got the dtype datetime64\[s\]"):
        CALLS[name](np.array(VALUES, "datetime64[s]"))


def test_the_values_behind_the_table():
    x = np.float32([1, 2, 3])
    for each in x, x.astype(">f4"), x.astype("<f4"):
        np.testing.assert_array_equal(rolling.max(each, 2), [np.nan, 2, 3])
    with jax.enable_x64():
        assert rolling.sum(np.int64([3e9, 5e9]), 2)[1] == 8e9


ON_SCALARS = {
    "argument": lambda s: js.stencil(lambda a, gain: gain * a[0])(CLEAN, s),
    "cval": lambda s: js.stencil(lambda a: a[1], cval=s)(CLEAN),
    "wall": lambda s: beside_a_wall(js.Dirichlet(s)),
    "values": lambda s: js.strided_set(CLEAN, s, (2,), (2,)),
    "state": lambda s: signal.ema(CLEAN, 0.5, s),
    "item": lambda s: js.ring_insert(js.Ring.empty(2, 0.0), s).contents(),
    "appended": lambda s: buffer_with("append", s, 0.0),
    "init": lambda s: js.scan_along_axis(total, s, CLEAN),
    "operand": lambda s: js.cond(True, jnp.float32, jnp.float32, s),
}


@pytest.mark.parametrize("name", ON_SCALARS)
def test_numpy_scalars(name):
    call = ON_SCALARS[name]
    for scalar in np.int64(7), np.uint8(7), np.float64(7), np.array(7, ">f4"), np.array(7, ">i8"):
        assert_same(call(scalar), call(7.0), repr(scalar))
    try:
        got = call(np.int64(5e9))
    except (ValueError, OverflowError) as error:
        assert "5000000000" in str(error)
    else:
        assert_same(got, call(5e9), "wide")


@pytest.mark.parametrize("form", NUMPY)
def test_arrays_of_indices_and_keys(form):
    make, ring = NUMPY[form], js.ring_extend(js.Ring.empty(6, 0), VALUES)
    indices = make(np.int32([4, -1, 0]))
    assert ring[indices].tolist() == [5, 9, 3]
    footprint = js.stencil(lambda a: a[indices], boundary="wrap")
    assert footprint(CLEAN)[0].tolist() == [5, 9, 3]
    if not form.startswith("64"):
        key = np.asarray(jax.random.key_data(jax.random.key(3)))
        assert_same(ring.sample(make(key), 9), ring.sample(key, 9), form)
        assert_same(ring.sample_sequences(make(key), 9, 2), ring.sample_sequences(key, 9, 2), form)


@pytest.mark.parametrize("form", [form for form in NUMPY if form not in ("read-only", "unaligned")])
def test_out_is_read_and_written(form):
    difference = js.stencil(lambda a: a[0] - a[-1], dtype=np.dtype(">f4"))
    for out in CLEAN.copy(), NUMPY[form](CLEAN.copy()):
        assert difference(CLEAN, out=out).tolist() == out.tolist() == [3, -2, 3, -3, 4, 4]


def test_masked_passes_numpy_arrays_on_in_native_order():
    assert js.masked(jnp.negative)(CLEAN.astype(">f4")).tolist() == (-CLEAN).tolist()
    scaled = js.vmap(lambda x, table: x * float(table[0]), (0, None))
    assert scaled(CLEAN[:1], np.int64([2**40])).tolist() == [3 * 2**40]
    with pytest.raises(ValueError, match="holds 5000000000"):
        js.vmap(jnp.multiply, (0, None))(CLEAN, np.int64([1, 5e9]))


def test_masks_are_seen_inside_lists_and_options():
    gappy = np.ma.masked_equal(CLEAN, 5)
    for call in lambda: rolling.mean([gappy, gappy], 2), lambda: js.stencil(cval=np.ma.masked):
        with pytest.raises(ValueError, match="has masked values"):
            call()


def test_integers_that_fit_where_they_are_going():
    assert js.strided_set(np.zeros(2, "u4"), [3 * 10**9, 1], (2,), (1,)).tolist() == [3e9, 1]
    assert rolling.sum(jnp.ones(3, jnp.int4), 2)[1:].tolist() == [2, 2]


def test_from_buffer_refuses_wide_integers_and_lets_the_buffer_go():
    buffer = bytearray(np.array([1, 5e9], ">i8").tobytes())
    assert js.from_buffer(buffer, (1,), (8,), ">i8").tolist() == [1]
    with pytest.raises(ValueError, match="holds 5000000000") as caught:
        js.from_buffer(buffer, (2,), (8,), ">i8")
    buffer.clear()
    assert caught.value
