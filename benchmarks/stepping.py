"""Time stepping. Run with `python -m benchmarks.stepping [job ...]`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from benchmarks import harness, workloads
from benchmarks import stepping_peers as peers
from benchmarks.workloads import Shifted, plain_loop

EIGHTH_ORDER = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]


def field(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def compare(report, job, step, arguments, steps, plain, others, *, fields_moved, pick=lambda x: x):
    """`arguments` are the state and any coefficients. A lone step must move `fields_moved`."""
    arguments = jax.tree.map(jnp.asarray, arguments)
    compiled = lambda *fun: functools.partial(jax.jit(functools.partial(*fun)), *arguments)
    loops = {k: compiled(plain_loop, *variant, steps) for k, variant in enumerate(plain)}
    seconds = harness.race(loops, seconds=0, least_rounds=1)
    contenders = {
        "jaxstencil": compiled(our_loop, step, steps),
        "plain JAX": loops[min(loops, key=seconds.get)],
    }
    expected = contenders["jaxstencil"]()
    harness.assert_agree(expected, contenders["plain JAX"](), 1e-4)
    for name, (run, result) in others.items():
        harness.assert_agree(pick(expected), result, 1e-4)
        contenders[name] = run
    seconds = harness.race(contenders, seconds=4)
    report.times(job, seconds)
    moved = fields_moved * jax.tree.leaves(arguments)[0].nbytes * steps
    share = 100 * moved / seconds["jaxstencil"] / copy_bandwidth()
    report.figure(f"{job}: share of copy bandwidth", share, "%")


def our_loop(step, steps, state, *fixed):
    return jaxstencil.iterate(functools.partial(step, *fixed), state, steps)


@functools.cache
def copy_bandwidth():
    """Bytes read and written each second, by every core, between buffers that are in use."""
    add_one, box = jax.jit(lambda a: a + 1, donate_argnums=0), [jnp.zeros(1 << 26)]

    def run():
        box[0] = add_one(box[0])
        return box[0]

    return 2 * box[0].nbytes / harness.race({"copy": run}, seconds=0.5)["copy"]


def mean(a):
    return 0.25 * (a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1])


def framed(kernel, u, *, pad_first=False):
    """`boundary="keep"`, as one fusion."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, u.shape, axis) for axis in (0, 1))
    inside = (rows > 0) & (rows < u.shape[0] - 1) & (columns > 0) & (columns < u.shape[1] - 1)
    new = kernel(Shifted(jnp.pad(u, 1))) if pad_first else jnp.pad(kernel(Shifted(u)), 1)
    return jnp.where(inside, new, u)


def jacobi(report):
    u, steps = field(4096, 4096), 50
    updated = lambda u: u.at[1:-1, 1:-1].set(mean(Shifted(u)))
    plain = [(updated, 1), (updated, 2), (functools.partial(framed, mean), 2)]
    others = {"Devito": peers.devito_jacobi(u, steps)}
    others["pystencils"] = peers.pystencils_jacobi(u, steps)
    step = jaxstencil.stencil(mean, boundary="keep")
    compare(report, "Jacobi, 4096², 50 steps", step, [u], steps, plain, others, fields_moved=2)


def laplacian(a):
    return a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1] - 4 * a[0, 0]


def react(u, v, spread_u, spread_v):
    reaction = u * v * v
    return u + 0.16 * spread_u - reaction + 0.035 * (
        1 - u
    ), v + 0.08 * spread_v + reaction - 0.1 * v


def gray_scott(report):
    state, steps = (0.5 + 0.1 * field(2048, 2048), 0.25 + 0.1 * field(2048, 2048, seed=1)), 50
    step_with = lambda spread: lambda state: react(*state, *map(spread, state))
    padded = lambda f: laplacian(Shifted(jnp.pad(f, 1, "wrap")))
    rolled = lambda f: sum(jnp.roll(f, k, axis) for axis in (0, 1) for k in (1, -1)) - 4 * f
    plain = [(step_with(spread), 2) for spread in (padded, rolled)]
    others = {"Devito": peers.devito_gray_scott(state, steps, react)}
    others["pystencils"] = peers.pystencils_gray_scott(state, steps, react)
    step = step_with(jaxstencil.stencil(laplacian, boundary="wrap"))
    job = "Gray-Scott, 2048², wrap, 50 steps"
    compare(report, job, step, [state], steps, plain, others, fields_moved=4)


def eighth_order(a):
    total = 3 * EIGHTH_ORDER[0] * a[0, 0, 0]
    for k, weight in enumerate(EIGHTH_ORDER[1:], 1):
        total += weight * (
            (a[-k, 0, 0] + a[k, 0, 0]) + (a[0, -k, 0] + a[0, k, 0]) + (a[0, 0, -k] + a[0, 0, k])
        )
    return total


def wave(report):
    u, c, steps = field(256, 256, 256), 0.05 + 0.05 * field(256, 256, 256, seed=1), 20
    step_with = lambda spread: lambda c, s: (2 * s[0] - s[1] + c * spread(s[0]), s[0])
    plain = [(step_with(lambda f: eighth_order(Shifted(jnp.pad(f, 4), 4))), 3)]
    others = {"Devito": peers.devito_wave(u, c, steps)}
    others["pystencils"] = peers.pystencils_wave(u, c, steps, eighth_order)
    step = step_with(jaxstencil.stencil(eighth_order, boundary="constant"))
    job, first = "acoustic wave, order 8, 256³, 20 steps", lambda state: state[0]
    compare(report, job, step, [(u, u), c], steps, plain, others, pick=first, fields_moved=4)


def life(report):
    board = workloads.Workload((2048, 2048), workloads.automaton, boundary="wrap", dtype="bool")
    speed, fields = board.arguments()
    rolled = lambda b: workloads.life(workloads.Rolled(b), 2, 1)
    plain = [(lambda b: board.with_slices(speed, [b])[0], 2), (rolled, 2)]
    step = lambda b: board.with_stencils(speed, [b])[0]
    compare(
        report,
        "Life on bools, 2048², wrap, 100 steps",
        step,
        fields,
        100,
        plain,
        {},
        fields_moved=2,
    )


def scaling(report):
    step, steps = jaxstencil.stencil(mean, boundary="keep"), 200
    run = jax.jit(lambda u: jaxstencil.iterate(step, u, steps))
    for size in 1024, 2048, 4096, 10_000:
        seconds = harness.race({"": functools.partial(run, jnp.asarray(field(size, size)))})[""]
        report.figure(f"Jacobi, {size}², 200 steps", 1e12 * seconds / steps / size**2, "ps a cell")


JOBS = [jacobi, gray_scott, wave, life, scaling]

if __name__ == "__main__":
    harness.main("stepping", JOBS, sys.argv[1:])
