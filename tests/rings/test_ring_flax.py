"""A ring in `flax.serialization`."""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from jaxstencil import Ring, ring_extend, ring_insert

# Never write this file again: it is what users' stored rings look like.
STORED = pathlib.Path(__file__).parent / "stored" / "v1" / "flax.msgpack"


def item(i):
    pair = (np.bool_(i % 2), jax.random.key(i))
    return {"seen": jnp.full(2, i, jnp.bfloat16), "pair": pair}


def holding(numbers, capacity=3):
    ring = Ring.empty(capacity, item(0))
    for i in numbers:
        ring = ring_insert(ring, item(i))
    return ring


def assert_holds(ring, numbers):
    assert ring.size == len(numbers)
    for index, i in enumerate(numbers):
        assert jax.tree.all(jax.tree.map(lambda x, y: (x == y).all(), ring[index], item(i)))


@pytest.mark.parametrize("count", [0, 2, 7])
def test_a_ring_comes_back_and_goes_on(count):
    data = serialization.to_bytes({"step": 5, "ring": holding(range(count))})
    restored = serialization.from_bytes({"step": 0, "ring": holding([])}, data)["ring"]
    assert_holds(ring_insert(restored, item(count)), range(count + 1)[-3:])


def test_version_1_opens_and_is_what_is_written():
    assert_holds(serialization.from_bytes(holding([]), STORED.read_bytes()), [2, 3, 4])
    assert serialization.to_bytes(holding(range(5))) == STORED.read_bytes()


def test_a_batch_of_rings():
    rings = jax.vmap(lambda xs: ring_extend(Ring.empty(2, 0), xs))(jnp.arange(6).reshape(2, 3))
    restored = serialization.from_bytes(
        jax.eval_shape(lambda: rings), serialization.to_bytes(rings)
    )
    assert jax.vmap(lambda ring: ring[0])(restored).tolist() == [1, 4]


def test_another_capacity_or_version_is_refused():
    with pytest.raises(ValueError, match="Give the target the capacity"):
        serialization.from_bytes(holding([], capacity=4), STORED.read_bytes())
    with pytest.raises(ValueError, match="upgrade jaxstencil"):
        serialization.from_state_dict(holding([]), {"v2_storage": 0, "v2_count": 0})


@pytest.mark.parametrize(
    "imports",
    [
        "import flax, jaxstencil",
        "import jaxstencil; assert 'flax' not in sys.modules; import flax",
    ],
)
def test_either_may_be_imported_first(imports):
    check = "assert flax.serialization.is_serializable(jaxstencil.Ring)"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {check}"], check=True)
