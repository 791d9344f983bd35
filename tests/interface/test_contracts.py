"""Where the docs say that a function is another library's, it takes that library's arguments."""

import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
import scipy.signal
from jax import lax

import jaxstencil as js
from jaxstencil import signal
from tests.reference import noise

THEIRS = {
    "stencil": (js.stencil, numba.stencil),
    "scan": (js.scan, lax.scan),
    "masked_while": (js.masked_while, lax.while_loop),
    "cond": (js.cond, lax.cond),
    "switch": (js.switch, lax.switch),
    "piecewise": (js.piecewise, jnp.piecewise),
    "vmap": (js.vmap, jax.vmap),
    "sliding_window_view": (js.sliding_window_view, np.lib.stride_tricks.sliding_window_view),
    "signal.lfilter": (signal.lfilter, scipy.signal.lfilter),
    "signal.sosfilt": (signal.sosfilt, scipy.signal.sosfilt),
}
PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "api.md").read_text()
TABLE = PAGE.partition("## Other libraries' contracts")[2].partition("\n## ")[0]
LISTED = dict(re.findall(r"^\| `([\w.]+)` \|[^|]*\|(.*)\|$", TABLE, re.MULTILINE))


def differences(ours, theirs):
    """The names of their parameters that a call could not pass to ours in the same way."""
    own = list(inspect.signature(ours).parameters.values())
    for place, wanted in enumerate(inspect.signature(theirs).parameters.values()):
        if wanted.name.startswith("_"):
            continue
        if wanted.kind in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD):
            if all(each.kind != wanted.kind for each in own):
                yield wanted.name
            continue
        candidates = own if wanted.kind == wanted.KEYWORD_ONLY else own[place : place + 1]
        is_sentinel = lambda each: type(each.default) is object
        if not any(
            (each.name, each.kind) == (wanted.name, wanted.kind)
            and (each.default == wanted.default or (is_sentinel(each) and is_sentinel(wanted)))
            for each in candidates
        ):
            yield wanted.name


def test_the_docs_list_these_contracts():
    assert LISTED.keys() == THEIRS.keys()


@pytest.mark.parametrize("name", THEIRS)
def test_the_arguments_that_differ_are_those_that_the_docs_list(name):
    assert set(differences(*THEIRS[name])) == set(re.findall(r"no `\**(\w+)", LISTED[name]))


def test_a_difference_in_name_place_or_default_is_seen():
    theirs = lambda x, axis=0, *, keep=False: None
    assert list(differences(theirs, theirs)) == []
    assert list(differences(lambda y, axis=1, *, keep=False: None, theirs)) == ["x", "axis"]
    assert list(differences(lambda x, *, axis=0: None, theirs)) == ["axis", "keep"]


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_scan_in_reverse(backend, checkpoints):
    smooth = js.stencil(lambda a: 0.5 * (a[-1] + a[1]), boundary="wrap", backend=backend)
    step = lambda u, x: (smooth(u * u).at[3].add(x) / 2, u[5] * x)

    def results(scan, **options):
        run = lambda u, xs: scan(step, u, xs, None, True, 2, **options)
        loss = lambda u, xs: sum(jnp.sum(x * jnp.arange(len(x))) for x in run(u, xs))
        u, xs = noise(24), noise(11)
        return jax.tree.leaves([run(u, xs), jax.grad(loss, (0, 1))(u, xs)])

    for got, expected in zip(results(js.scan, checkpoints=checkpoints), results(lax.scan)):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-7)


def test_scan_in_reverse_with_a_ref():
    last = jax.new_ref(0)

    def step(total, x):
        last[...] = x
        return total + x, total

    assert js.scan(step, 0, np.arange(1, 4), reverse=True)[1].tolist() == [5, 3, 0]
    assert last[...] == 1


def test_options_by_position_and_by_keyword():
    share = lambda x: x / lax.psum(x, "i")
    assert js.vmap(share, 0, 0, "i")(jnp.array([1.0, 3.0])).tolist() == [0.25, 0.75]
    assert js.vmap(lambda: 7, None, 0, None, 2)().tolist() == [7, 7]
    assert js.cond(False, jnp.abs, jnp.negative, operand=2) == -2
    assert js.cond(True, lambda _: 1, lambda _: 2, operand=None) == 1
    assert js.switch(1, [jnp.abs, jnp.negative], operand=2) == -2
    windows = js.sliding_window_view([1, 2, 3], 2, subok=False, writeable=False)
    assert windows.tolist() == [[1, 2], [2, 3]]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: js.cond(True, abs, abs, 1, operand=2), TypeError, "not both"),
        (lambda: js.sliding_window_view([1], 1, writeable=True), ValueError, "strided_set"),
        (lambda: js.scan(lambda c, x: (c, x), 0, None, 2, "yes"), TypeError, "reverse must be"),
        (lambda: js.scan(lambda c, x: (c, x), 0, None, 2, unroll=-1), ValueError, "unroll must"),
    ],
)
def test_what_the_contract_forbids(call, error, message):
    with pytest.raises(error, match=message):
        call()


TABLE_OF_EIGHT = jnp.arange(8.0)
NEEDING_VALUES = {
    "a constant mask": lambda a, n: a[jnp.arange(8) > 3],
    "a mask from a closed-over array": lambda a, n: a[TABLE_OF_EIGHT % 2 == 0],
    "a mask through a custom rule": lambda a, n: a[jax.nn.relu(jnp.arange(8.0) - 3) > 0],
    "an if on an argument": lambda a, n: a if n > 2 else -a,
    "a slice by an argument": lambda a, n: a[: n + 1],
    "a shape from an argument": lambda a, n: jnp.ones(n) * jax.nn.relu(a[0]),
    "NumPy on a constant": lambda a, n: a * np.asarray(jnp.ones(8) + n),
}


@pytest.mark.parametrize("fun", NEEDING_VALUES.values(), ids=NEEDING_VALUES)
def test_vmap_knows_the_values_that_jax_vmap_knows(fun):
    rows, n = noise(3, 8), jnp.array(3)
    np.testing.assert_array_equal(
        js.vmap(fun, (0, None))(rows, n), jax.vmap(fun, (0, None))(rows, n)
    )


def test_a_function_that_needs_values_is_still_masked():
    def halvings(y):
        test = lambda s: ((s[0] <= 0) | (s[0] > 1)) & (s[1] < 1000)
        return lax.while_loop(test, lambda s: (s[0] / 2, s[1] + 1), (y, 0))[0]

    fun = lambda a: lax.cond(a[0] > 0, halvings, jnp.exp, a[jnp.arange(2) < 1].sum())
    rows = jnp.array([[3.0, 9], [0, 9]])
    assert js.vmap(fun)(rows).tolist() == [0.75, 1]
    assert jax.grad(lambda rows: js.vmap(fun)(rows).sum())(rows)[:, 0].tolist() == [0.25, 1]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("zi", [0, 0.5, noise(2, 2)], ids=["zero", "scalar", "one channel's"])
def test_filters_share_zi_between_channels(zi, axis, backend):
    x, sos = noise(3, 5), scipy.signal.butter(4, 0.3, output="sos")
    per_channel = np.expand_dims(np.broadcast_to(zi, (2, 2)), 2 - axis)
    full = np.repeat(per_channel, x.shape[1 - axis], 2 - axis)
    got = signal.sosfilt(sos, x, axis, zi, backend=backend)
    got += signal.lfilter(
        *sos[1].reshape(2, 3), x, axis, zi[0] if np.ndim(zi) else zi, backend=backend
    )
    expected = scipy.signal.sosfilt(sos, x, axis, full)
    expected += scipy.signal.lfilter(*sos[1].reshape(2, 3), x, axis, full[0])
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
