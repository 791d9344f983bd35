"""Random nests of cond, switch and while, against the same nest in Python on dual numbers."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import jaxstencil

CAP = 64
LEAVES = st.sampled_from(["affine", "square", "swap"])
WRAPPERS = {"jit": jax.jit, "checkpoint": jax.checkpoint}


def nests(depth):
    if depth == 0:
        return LEAVES.map(lambda leaf: (leaf,))
    inner = st.one_of(nests(depth - 1), nests(0))
    return st.one_of(
        st.tuples(st.just("while"), st.integers(0, 2), inner),
        st.tuples(st.just("cond"), inner, inner),
        st.tuples(st.just("switch"), nests(0), inner, nests(0)),
        st.tuples(st.sampled_from(["scan", *WRAPPERS]), nests(depth - 1)),
    )


def in_python(nest, k, y, w):
    """`k`, an int, steers. `y` and `w` are complex, so that a tiny imaginary part is a slope."""
    kind, *parts = nest
    if kind == "affine":
        return k + 1, w * y + 0.25
    if kind == "square":
        return 3 * k % 7, (y * y + w) / (1 + y * y)
    if kind == "swap":
        return 5 - k, 1 - y / 2
    if kind == "cond":
        # The root has no slope on the other side.
        if k % 2:
            return in_python(parts[0], k, np.sqrt((1 + y * y) * (k % 2)), w)
        return in_python(parts[1], k, y, w)
    if kind == "switch":
        return in_python(parts[min(max(k % 5 - 1, 0), 2)], k, y, w)
    if kind == "while":
        for _ in range((k + parts[0]) % 4):
            k, y = in_python(parts[1], k, y, w)
        return k, y
    for _ in range(2 if kind == "scan" else 1):
        k, y = in_python(parts[0], k, y, w)
    return k, y


@dataclasses.dataclass
class InJax:
    """With a `watch`, each loop reports lanes on which it would never end."""

    loop: object = lax.while_loop
    watch: object = None

    def run(self, nest, k, y, w, wrong=False):
        """`wrong` is true exactly on the lanes that would not have come here alone."""
        kind, *parts = nest
        if kind == "affine":
            return k + 1, w * y + 0.25
        if kind == "square":
            return 3 * k % 7, (y * y + w) / (1 + y * y)
        if kind == "swap":
            return 5 - k, 1 - y / 2
        if kind == "cond":
            odd = lambda: self.run(
                parts[0], k, jnp.sqrt((1 + y * y) * (k % 2)), w, wrong | (k % 2 == 0)
            )
            even = lambda: self.run(parts[1], k, y, w, wrong | (k % 2 == 1))
            return lax.cond(k % 2 == 1, odd, even)
        if kind == "switch":
            chosen = jnp.clip(k % 5 - 1, 0, 2)
            branch = lambda i: lambda: self.run(parts[i], k, y, w, wrong | (chosen != i))
            return lax.switch(k % 5 - 1, list(map(branch, range(3))))
        if kind == "while":
            return self._while(parts[1], (k + parts[0]) % 4, k, y, w, wrong)
        step = lambda state: self.run(parts[0], *state, w, wrong)
        if kind == "scan":
            return lax.scan(lambda state, _: (step(state), None), (k, y), length=2)[0]
        return WRAPPERS[kind](step)((k, y))

    def _while(self, body, trips, k, y, w, wrong):
        def step(state):
            done, k, y = state
            return done + 1, *self.run(body, k, y, w, wrong | (done >= trips))

        test = lambda state: state[0] < jnp.where(wrong, CAP if self.watch else 0, trips)
        done, k, y = self.loop(test, step, (0, k, y))
        if self.watch:
            # The callback runs on XLA's threads, which do not have 64-bit types turned on.
            zero = jax.ShapeDtypeStruct((), np.int32)
            k += jax.pure_callback(self.watch, zero, done.astype("i4"), vmap_method="broadcast_all")
        return k, y


def expected(nest, k, y, w):
    """The final `k`, the value, and its slopes with respect to `y` and `w`, for every lane."""
    tiny = 1e-30

    def lane(k, y, w):
        final, along_y = in_python(nest, int(k), y + tiny * 1j, w + 0j)
        along_w = in_python(nest, int(k), y + 0j, w + tiny * 1j)[1]
        return final, along_y.real, along_y.imag / tiny, along_w.imag / tiny

    return np.vectorize(lane)(k, y, w)


def arguments(seed, *shapes):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 20, shapes[0]), rng.uniform(-1, 1, shapes[1]), rng.uniform(0.5, 1)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)


def examples(count):
    """A share of the profile's count, since each example is compiled."""
    return hypothesis.settings(max_examples=count * hypothesis.settings().max_examples // 20)


@pytest.mark.parametrize("backend", ["auto", "xla"])
@examples(2)
@hypothesis.example(("while", 1, ("cond", ("while", 0, ("affine",)), ("square",))), 0)
@hypothesis.given(nests(3), st.integers(0, 99))
def test_each_lane_has_its_own_values_and_derivatives(backend, nest, seed):
    loop = lambda *args: jaxstencil.masked_while(*args, backend=backend)
    nested = InJax() if backend == "auto" else InJax(loop)
    lanes = jaxstencil.vmap(lambda *args: nested.run(nest, *args), (0, 0, None))

    @jax.jit
    def everything(k, y, w):
        values, pull, final = jax.vjp(lambda y, w: lanes(k, y, w)[::-1], y, w, has_aux=True)
        along_w = jax.jvp(lambda w: lanes(k, y, w)[1], (w,), (1.0,))[1]
        return final, values, *pull(jnp.ones_like(y)), along_w

    args = arguments(seed, 11, 11)
    final, values, along_y, along_w = expected(nest, *args)
    with jax.enable_x64():
        got = everything(*args)
    for pair in zip(got, [final, values, along_y, along_w.sum(), along_w], strict=True):
        assert_close(*pair)


@examples(5)
@hypothesis.given(nests(3), st.sampled_from([(0, 0), (0, None), (None, 0)]), st.integers(0, 99))
def test_no_idle_lane_overruns_under_two_vmaps(nest, outer, seed):
    overruns = []

    def watch(trips):
        overruns.append(np.any(np.asarray(trips) == CAP))
        return np.zeros(trips.shape, np.int32)

    lane = lambda *args: InJax(watch=watch).run(nest, *args)
    lanes = jax.vmap(jaxstencil.vmap(lane, (0, 0, None)), (*outer, None))
    args = arguments(seed, *(5 if axis is None else (3, 5) for axis in outer))
    with jax.enable_x64():
        got = jax.block_until_ready(jax.jit(lanes)(*args))
    for pair in zip(got, expected(nest, *args)):
        assert_close(*pair)
    assert not any(overruns)
