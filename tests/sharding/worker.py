"""One of two processes that step a grid together, and check their own shards against NumPy."""

import sys

import jax
import numpy as np

import jaxstencil
from tests.reference import noise


def main(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh, spec, host = jax.make_mesh((4,), ("x",)), jax.P("x"), noise(64, 10)
    u = jax.make_array_from_callback(host.shape, jax.NamedSharding(mesh, spec), host.__getitem__)
    shift = jaxstencil.stencil(
        lambda a: 0.5 * (a[1, 0] + a[-1, 1]), boundary="wrap", backend="llvm"
    )
    run = lambda u: jaxstencil.iterate(jaxstencil.shard(shift, mesh, spec), u, 9)
    results = jax.jit(lambda u: (run(u), jax.grad(lambda v: (run(v) * u).sum())(u)))(u)
    forward = backward = host
    for _ in range(9):
        forward = 0.5 * (np.roll(forward, -1, 0) + np.roll(forward, (1, -1), (0, 1)))
        backward = 0.5 * (np.roll(backward, 1, 0) + np.roll(backward, (-1, 1), (0, 1)))
    for result, expected in zip(results, (forward, backward)):
        for shard in result.addressable_shards:
            np.testing.assert_allclose(shard.data, expected[shard.index], rtol=1e-5)
    print(f"{len(result.addressable_shards)} of {mesh.size} shards agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
