"""Whether the choices that the package makes are good ones, on this machine.

Run with `python -m benchmarks.schedules [job ...]`. It prints each case, and records the worst.
"""

import functools
import random
import statistics
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import lax

import jaxstencil
from benchmarks import harness
from benchmarks.workloads import GRID, plain_loop
from jaxstencil.lowering.llvm.wavefront import estimate, search

SCHEDULES_TRIED = 12


def shares_of_best(runs, ours):
    """The times of `ours` and of the two best others, over the least. Also those of all, roughly.

    The best are raced again, or else the luckiest of many would count.
    """
    expected = runs[ours[0]]()
    for run in runs.values():
        harness.assert_agree(expected, run(), 1e-3)
    seconds = {name: harness.timed(run) for name, run in runs.items()}
    near = [name for name in runs if name in ours or seconds[name] < 2 * min(seconds.values())]
    first = harness.relative_times({name: runs[name] for name in near}, seconds=1, least_rounds=3)
    rivals = sorted(set(near) - set(ours), key=first.get)[:2]
    final = harness.relative_times({name: runs[name] for name in (*ours, *rivals)})
    return {name: share / min(final.values()) for name, share in final.items()}, seconds


def summarise(report, job, ratios):
    report.figure(f"{job}: the median of {len(ratios)}", statistics.median(ratios), "times")
    report.figure(f"{job}: the worst", max(ratios), "times")


def sample(plans):
    """The likeliest of all, of each kind, of each depth and of each tile. The chosen is first."""
    plans = sorted(plans, key=estimate.time_per_step)
    likeliest = lambda key: list({key(x.layout): x for x in reversed(plans)}.values())
    kinds = likeliest(lambda x: (x.geometry.ticked, x.depth > 1))
    others = [likeliest(lambda x: x.depth), likeliest(lambda x: x.tile)]
    others = [x for each in others for x in sorted(each, key=estimate.time_per_step)[:8]]
    random.Random(0).shuffle(others)
    return list({id(x): x for x in (*plans[:2], *kinds, *others)}.values())[:SCHEDULES_TRIED]


def searched(work):
    """The chosen schedule's time over the best's, and the time of a step on each that was tried."""
    arguments, fun = work.arguments(), functools.partial(work.iterated, backend="llvm")
    with mock.patch.object(search, "choose", wraps=search.choose) as choose:
        work.compiled(fun, arguments)
    plans, runs = sample(search.candidates(*choose.call_args.args)), {}
    for k, plan in enumerate(plans):
        with mock.patch.object(search, "choose", return_value=plan):
            runs[k] = work.compiled(fun, arguments)
    shares, seconds = shares_of_best(runs, [0])
    ratio, best = shares[0], min(shares, key=shares.get)
    print(f"  {ratio:.2f} {work}\n    chosen: {plans[0]}\n    best: {plans[best]}", flush=True)
    return ratio, [(plan, seconds[k] / work.steps) for k, plan in enumerate(plans)]


def fitted_prices(timings):
    """Those that fit this machine best, by relative error."""
    rows = [[estimate.counts(plan)[x] / 1e9 / t for x in estimate.PRICES] for plan, t in timings]
    prices = scipy.optimize.nnls(rows, np.ones(len(rows)))[0]
    return {kind: float(f"{price:.2g}") for kind, price in zip(estimate.PRICES, prices)}


def schedules(report):
    ratios, timings = [], []
    for work in GRID:
        with work.precision():
            ratio, times = searched(work)
        ratios.append(ratio)
        timings += times
    summarise(report, "the chosen schedule's time over the best one's", ratios)
    print("  prices that would fit here:", fitted_prices(timings))


def spellings(work):
    """Under "auto", first as stencils and then as ordinary JAX, and the rivals of both."""
    steps, sliced = work.steps, work.with_slices
    loop = lambda c, u: lax.fori_loop(0, steps, lambda _, u: sliced(c, u), u)

    def eight_at_a_time(speed, fields):
        step = lambda u: functools.reduce(lambda u, _: work.with_stencils(speed, u), range(8), u)
        return jaxstencil.iterate(step, fields, steps // 8)

    return {
        "iterate": work.iterated,
        "fuse": jaxstencil.fuse(loop),
        "written out eight times": eight_at_a_time,
        "llvm": functools.partial(work.iterated, backend="llvm"),
        "xla": functools.partial(work.iterated, backend="xla"),
        "fori_loop": loop,
        "three steps a trip": lambda c, u: plain_loop(sliced, 3, steps, u, c),
    }


def loops(report):
    ratios = []
    for work in GRID:
        with work.precision():
            arguments = work.arguments()
            runs = {name: work.compiled(fun, arguments) for name, fun in spellings(work).items()}
            shares, seconds = shares_of_best(runs, ["iterate", "fuse"])
        ratio, fused, best = shares["iterate"], shares["fuse"], min(shares, key=shares.get)
        gain = min(seconds["fori_loop"], seconds["three steps a trip"]) / seconds["iterate"]
        print(f"  {ratio:.2f}, fuse {fused:.2f}, of {best}; {gain:.1f}x JAX: {work}", flush=True)
        ratios.append(max(ratio, fused))
    summarise(report, 'loops: the time of "auto" over the best other way\'s', ratios)


def delay_line(state, x):
    y = x + 0.5 * state[-1]
    return jnp.concatenate([y[None], state[:-1]]), y


def comb_filter(state, x):
    """The line stays where it is, and its first number says where to read and write."""
    at = state[0].astype(jnp.int32) % (len(state) - 1) + 1
    y = x + 0.5 * state[at]
    return state.at[at].set(y).at[0].set(at), y


def resonators(state, x):
    state = state * np.linspace(0.1, 0.9, len(state), dtype=np.float32) + x
    return state, state.sum()


def recurrences(report):
    ratios = []
    for step in delay_line, comb_filter, resonators:
        for size, lanes in [(4, 1), (24, 1), (24, 64), (100, 1), (100, 8), (100, 256), (1500, 1)]:
            x = jnp.asarray(np.random.default_rng(0).random((lanes, 200_000 // lanes), np.float32))
            run = functools.partial(jaxstencil.scan_along_axis, step, jnp.zeros(size))
            runs = {
                name: functools.partial(jax.jit(functools.partial(run, backend=name)), x)
                for name in ("auto", "xla", "llvm")
            }
            shares, _ = shares_of_best(runs, ["auto"])
            ratio, best = shares["auto"], min(shares, key=shares.get)
            print(f"  {ratio:.2f} of {best}: {step.__name__} of {size}, {lanes} lanes", flush=True)
            ratios.append(ratio)
    summarise(report, 'recurrences: the time of "auto" over the best back end\'s', ratios)


JOBS = [schedules, loops, recurrences]

if __name__ == "__main__":
    harness.main("schedules", JOBS, sys.argv[1:])
