"""Generated code draws JAX's own bits. Plain JAX is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import jaxstencil
from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from tests.generators.places import PLACES, in_kernel, in_loop

KEYS = random.split(random.key(7), 37)


def exact_draws(key):
    first, second = random.split(key)
    return (
        random.bits(first, (3,)),
        random.bits(second, (), np.uint8),
        random.uniform(random.fold_in(first, 5)),
        random.randint(second, (), -3, 11),
        random.bernoulli(random.key(random.bits(key)), 0.3),
    )


def assert_same(got, expected):
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.parametrize("place", PLACES)
def test_the_bits_are_jaxs(place, generator):
    keys = random.key_data(KEYS)
    of_words = lambda high, low: exact_draws(jnp.stack([high, low]))
    assert_same(place(of_words, generator)(*keys.T), jax.vmap(exact_draws)(keys))


def test_64_bits_and_the_older_layout(x64):
    draw = lambda key: (
        random.bits(key, (), np.uint64),
        random.uniform(random.split(key, 3)[2], (3,)),
    )
    for is_partitionable in True, False:
        with jax.threefry_partitionable(is_partitionable):
            assert_same(in_kernel(draw, "llvm")(KEYS), jax.vmap(draw)(KEYS))


def test_a_shared_key_and_the_cells_position(generator):
    def noisy(a, *, key):
        i, j = a.position
        return a[0, 0] + random.normal(random.fold_in(random.fold_in(key, i), j))

    draw = lambda i, j: random.normal(random.fold_in(random.fold_in(KEYS[0], i), j))
    expected = jnp.vectorize(draw)(*np.indices((5, 19)))
    got = stencil(noisy, backend=generator)(np.zeros((5, 19)), key=KEYS[0])
    np.testing.assert_allclose(got, expected, rtol=2e-5)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, x: random.gamma(key, x),
        lambda key, x: random.beta(key, x, 2.0),
        lambda key, x: random.poisson(key, 8 * x),
        lambda key, x: random.truncated_normal(key, -x, 1.0) + random.exponential(key),
        lambda key, x: random.categorical(key, jnp.stack([x, -x, 0 * x])),
    ],
)
def test_samplers(draw):
    x = np.linspace(0.2, 3, len(KEYS), dtype=np.float32)
    got = in_loop(draw, "llvm")(KEYS, x)
    np.testing.assert_allclose(got, jax.vmap(draw)(KEYS, x), rtol=1e-4, atol=1e-6)


def test_a_loop_carries_its_key(generator):
    def in_disc(loop, key):
        def draw(state):
            key, own = random.split(state[0])
            return key, random.uniform(own, (2,), minval=-1)

        key, point = loop(lambda s: s[1] @ s[1] > 0.3, draw, (key, jnp.ones(2)))
        return random.key_data(key), point

    ours = lambda *args: jaxstencil.masked_while(*args, backend=generator)
    got, expected = (jax.vmap(lambda k, f=f: in_disc(f, k))(KEYS) for f in (ours, lax.while_loop))
    assert_same(got, expected)


def test_gamma_under_vmap_is_native_and_keeps_its_derivative():
    shapes = jnp.linspace(0.5, 4, len(KEYS))
    assert ": llvm" in jaxstencil.explain(jaxstencil.vmap(random.gamma), KEYS, shapes)
    total = lambda vmap: jax.value_and_grad(lambda a: vmap(random.gamma)(KEYS, a).sum())(shapes)
    for got, expected in zip(total(jaxstencil.vmap), total(jax.vmap)):
        np.testing.assert_allclose(got, expected, rtol=1e-4)


@pytest.mark.parametrize("key", [random.key(1), random.PRNGKey(1)], ids=["typed", "words"])
def test_a_field_of_noise_is_drawn_in_the_fused_step(key, generator):
    def flip(state):
        spins, (key, own) = state[0], random.split(state[1])
        near = jnp.roll(spins, 1, 0) + jnp.roll(spins, -1, 1)
        return jnp.where(random.uniform(own, spins.shape) < 0.25 * (near + 2), 1, -1), key

    state = jnp.ones((6, 270), np.int32).at[::3].set(-1), key
    run = lambda state: jaxstencil.iterate(flip, state, 5, backend=generator)[0]
    assert_same(run(state), lax.fori_loop(0, 5, lambda _, s: flip(s), state)[0])
    assert "no, since" not in jaxstencil.explain(run, state)


def test_other_keys_are_left_to_xla():
    keys = random.split(random.key(0, impl="rbg"), 9)
    with pytest.raises(Unsupported, match="key<rbg>"):
        in_kernel(random.uniform, "llvm")(keys)
