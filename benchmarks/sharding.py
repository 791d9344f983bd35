"""Two shards against one device, on the same cores. Run with `python -m benchmarks.sharding`."""

import functools
import re
import sys

import jax
import jax.numpy as jnp

import jaxstencil
from benchmarks import harness
from benchmarks.stepping import field, mean

STEP = jaxstencil.stencil(mean, boundary="keep")


def loop(step, steps):
    return jax.jit(lambda u: jaxstencil.iterate(step, u, steps))


def in_two():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    return jaxstencil.shard(STEP, sharding.mesh, sharding.spec), sharding


def jacobi(report):
    (step, sharding), u = in_two(), jnp.asarray(field(4096, 4096))
    for steps in 50, 500:
        contenders = {
            "jaxstencil": functools.partial(loop(step, steps), jax.device_put(u, sharding)),
            "one device": functools.partial(loop(STEP, steps), u),
        }
        harness.assert_agree(*(run() for run in contenders.values()))
        report.times(f"Jacobi, 4096², {steps} steps, 2 shards", harness.race(contenders, seconds=5))


def exchanged(report):
    """Read from the compiled program, with as many steps as one exchange allows."""
    (step, sharding), steps = in_two(), 24
    for shape in (4096, 4096), (16384, 4096), (4096, 16384):
        u = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
        hlo = loop(step, steps).lower(u).compile().as_text()
        halos = re.findall(r"f32\[(\d+),(\d+)\]\S* collective-permute\(", hlo)
        sent = sum(4 * int(rows) * int(columns) for rows, columns in halos)
        report.figure(f"{shape[0]}x{shape[1]}: each shard sends", sent / steps / 1024, "KiB a step")


JOBS = [jacobi, exchanged]

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    harness.main("sharding", JOBS, sys.argv[1:])
