"""Ordinary JAX under `fuse`. Run with `python -m benchmarks.programs [job ...]`."""

import functools
import sys
import time

import jax

import jaxstencil
from benchmarks import hard_programs, harness, plain_programs, published


def compiled(fun, arguments):
    """A call that is ready to time, and the seconds that it took to trace and compile."""
    leaves, tree = jax.tree.flatten(arguments)
    jax.clear_caches()
    start = time.perf_counter()
    run = jax.jit(lambda *leaves: fun(*tree.unflatten(leaves))).lower(*leaves).compile()
    return functools.partial(run, *leaves), time.perf_counter() - start


def compare(plain, ours, arguments):
    """The times of a call, and how much of the allowance for compiling was used."""
    (theirs, allowed), (mine, taken) = (compiled(fun, arguments) for fun in (plain, ours))
    harness.assert_agree(mine(), theirs(), 1e-4)
    times = harness.race({"jaxstencil": mine, "plain JAX": theirs}, seconds=3)
    return times, 100 * taken / (2 * allowed + 2)


def each(report, programs, what):
    shares = []
    for job, make in programs.items():
        fun, arguments = make()
        times, share = compare(fun, jaxstencil.fuse(fun), arguments)
        report.times(job, times)
        shares.append(share)
    report.figure(f"{what}: the longest compilation, of twice JAX's plus 2 s", max(shares), "%")


def plain(report):
    each(report, plain_programs.PROGRAMS, "these")


def packages(report):
    each(report, published.PROGRAMS, "these packages")


def gradients(report):
    for name, make in ("Harris corners", plain_programs.harris), ("Jacobi", plain_programs.jacobi):
        fun, arguments = make()
        loss = lambda fun: lambda *xs: (fun(*xs) ** 2).sum()
        plain = jax.grad(loss(fun))
        ways = {"grad(fuse(f))": jax.grad(jaxstencil.fuse(loss(fun)))}
        ways["fuse(grad(f))"] = jaxstencil.fuse(plain)
        for way, ours in ways.items():
            report.times(f"`{way}` of {name}", compare(plain, ours, arguments)[0])


def worst(report):
    found = {}
    for job, make in hard_programs.PROGRAMS.items():
        fun, arguments = make()
        found[job] = times = compare(fun, jaxstencil.fuse(fun), arguments)[0]
        print(f"  {job}: {times['plain JAX'] / times['jaxstencil']:.2f}x", flush=True)
    ratio = min(times["plain JAX"] / times["jaxstencil"] for times in found.values())
    report.figure(
        f"the worst of {len(found)} programs with little to fuse", ratio, "times plain JAX"
    )


JOBS = [plain, packages, gradients, worst]

if __name__ == "__main__":
    harness.main("programs", JOBS, sys.argv[1:])
