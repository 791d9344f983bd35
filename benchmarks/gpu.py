"""The tests and benchmarks that need an NVIDIA card."""

import argparse
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import re
import sys
import time
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxstencil
from benchmarks import harness
from benchmarks.stencils import Shifted
from jaxstencil._api.conformance.check import all_cases, check_case
from jaxstencil.lowering import registry
from jaxstencil.lowering.triton import step_tiling, tiling
from tests.stencils import operations as kernels

# No job starts after this, which leaves the last one two of the eight minutes.
LAST_START_SECONDS = 360


@dataclasses.dataclass(frozen=True)
class Run:
    """What a job gets. A dry run tries each job's code on the CPU, and its times mean nothing."""

    report: harness.Report
    is_dry: bool

    @property
    def backend(self):
        return "triton_interpreter" if self.is_dry else "triton"

    def some(self, items):
        return list(items)[:1] if self.is_dry else list(items)

    def field(self, *shape, seed=0):
        shape = [4 + size % 2 for size in shape] if self.is_dry else shape
        return jax.random.uniform(jax.random.key(seed), shape)

    def race(self, contenders):
        """Calls are queued twenty at a time, so that the card is never waiting for Python."""
        if self.is_dry:
            return harness.race(contenders, seconds=0, least_rounds=1)
        return harness.race(contenders, seconds=0.5, calls=20)

    def check_each(self, what, checks):
        """Runs every check, even after one fails, since time on a card is scarce."""
        checks, failures = self.some(checks.items()), []
        for name, check in checks:
            try:
                check()
            except Exception as error:
                failures.append(f"{name}: {error}")
        self.report.figure(f"{what} passed", len(checks) - len(failures), f"of {len(checks)}")
        if failures:
            raise AssertionError("\n\n".join(failures))


def assert_agree(ours, theirs):
    """Compares on the card, since the arrays are large. A NaN fails."""
    error = jnp.abs(ours - theirs).max() / jnp.abs(theirs).max()
    if not error <= 1e-5:
        raise AssertionError(f"The results differ by {error:.1e} of the largest.")


def conformance(run):
    cases = all_cases().items()
    checks = {name: functools.partial(check_case, case, run.backend) for name, case in cases}
    run.check_each("conformance cases", checks)


def operations(run):
    def check(name):
        with jax.default_matmul_precision("highest"):
            kernels.check(name, run.backend)

    checks = {name: functools.partial(check, name) for name in kernels.OPERATIONS}
    run.check_each("groups of operations", checks)


def huge_array(run):
    rows, columns = (9, 8) if run.is_dry else (2**16 + 1, 2**15)
    down, across = (np.uint8(np.arange(size) % 251) for size in (rows, columns))
    x = jax.jit(jnp.add)(down[:, None], across)
    options = {"boundary": "wrap", "dtype": np.uint8, "backend": run.backend}
    result = jaxstencil.stencil(lambda a: a[-1, 0] + a[0, 1], **options)(x)
    for row in 0, rows // 2, rows - 1:
        expected = down[row - 1] + across + down[row] + np.roll(across, -1)
        np.testing.assert_array_equal(result[row], expected)
    run.report.figure("elements in the largest array checked", x.size, "elements")


def differences(a):
    rank = len(a.shape)
    steps = [tuple(k * (i == axis) for i in range(rank)) for axis in range(rank) for k in (-1, 1)]
    return a[(0,) * rank], [a[step] - a[(0,) * rank] for step in steps]


def linear(a):
    centre, around = differences(a)
    return centre + 0.1 * sum(around)


def nonlinear(a):
    centre, around = differences(a)
    return centre + 0.1 * sum(d / (1 + d * d) for d in around)


PROBLEMS = [
    ((8192, 8192), "constant"),
    ((8192, 8192), "wrap"),
    ((8191, 8193), "edge"),
    ((512, 512, 512), "constant"),
    ((512, 512, 512), "wrap"),
]


def compare(run, job, kernel, rule, transform, arrays):
    """Times `transform(sweep)(*arrays)` three ways, beside a copy, which moves two fields."""
    ways = {
        "jaxstencil": jaxstencil.stencil(kernel, boundary=rule, backend=run.backend),
        "xla": jaxstencil.stencil(kernel, boundary=rule, backend="xla"),
        "padded slices": lambda a: kernel(Shifted(a, rule)),
    }
    calls = {name: functools.partial(jax.jit(transform(f)), *arrays) for name, f in ways.items()}
    for name in "jaxstencil", "xla":
        assert_agree(calls[name](), calls["padded slices"]())
    seconds = run.race({**calls, "copy": functools.partial(jax.jit(jnp.copy), arrays[0])})
    job = f"{job}, {'x'.join(map(str, arrays[0].shape))}, {rule}"
    run.report.times(job, seconds)
    share = (len(arrays) + 1) / 2 * seconds["copy"] / seconds["jaxstencil"]
    run.report.figure(f"{job}: bandwidth", 100 * share, "% of a copy's")


def sweeps(run):
    for shape, rule in run.some(PROBLEMS):
        compare(run, "sweep", linear, rule, lambda f: f, [run.field(*shape)])


def pullbacks(run):
    pullback = lambda f: lambda x, cotangent: jax.vjp(f, x)[1](cotangent)[0]
    for shape, rule in run.some(PROBLEMS[::-1]):
        arrays = [run.field(*shape), run.field(*shape, seed=1)]
        compare(run, "nonlinear pullback", nonlinear, rule, pullback, arrays)


def compare_loops(run, x, rule, steps):
    compiled = lambda fun: functools.partial(jax.jit(fun).lower(x).compile(), x)

    def on(backend):
        step = jaxstencil.stencil(linear, boundary=rule, backend=backend)
        return compiled(lambda u: jaxstencil.iterate(step, u, steps))

    calls = {"jaxstencil": on(run.backend), "xla": on("xla")}
    with mock.patch.object(step_tiling, "_MOST_STEPS", 1):
        calls["Triton, step by step"] = on(run.backend)
    sliced = lambda _, u: linear(Shifted(u, rule))
    calls["plain loop"] = compiled(functools.partial(jax.lax.fori_loop, 0, steps, sliced))
    for call in calls.values():
        assert_agree(call(), calls["plain loop"]())
    run.report.times(f"{steps} steps, {'x'.join(map(str, x.shape))}, {rule}", run.race(calls))


def stepping(run):
    problems = [((4096, 4096), "constant"), ((4096, 4096), "wrap"), ((256, 256, 256), "constant")]
    for shape, rule in run.some(problems):
        compare_loops(run, run.field(*shape), rule, steps=3 if run.is_dry else 120)


def tiles(run):
    for shape in run.some([(8192, 8192), (512, 512, 512)]):
        x = run.field(*shape)
        sweep = lambda: jaxstencil.stencil(linear, boundary="constant", backend=run.backend)
        compiled = {"jaxstencil": jax.jit(sweep()).lower(x).compile()}
        for row, cells in run.some(itertools.product([256, 512, 1024, 2048], [4, 8, 16])):
            with mock.patch.multiple(tiling, _ROW_BYTES=row, _MOST_CELLS_PER_THREAD=cells):
                name = f"rows of {row} bytes, {cells} cells a thread"
                compiled[name] = jax.jit(sweep()).lower(x).compile()
            assert_agree(compiled[name](x), compiled["jaxstencil"](x))
        calls = {name: functools.partial(each, x) for name, each in compiled.items()}
        run.report.times(f"tiles, {'x'.join(map(str, x.shape))}", run.race(calls))


# Each takes a `Run`, and raises on a wrong value. Those that matter least come last.
JOBS = [conformance, operations, huge_array, sweeps, pullbacks, stepping, tiles]


def save(report, outcomes):
    card = jax.devices()[0].device_kind
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jax-triton", "triton")}
    path = harness.RESULTS / f"gpu-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"
    record = {"machine": card, "versions": versions, "jobs": outcomes, "rows": report.rows}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def main(argv=None):
    jobs = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(jobs)} (default: all)")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on the CPU")
    options = parser.parse_args(argv)
    if unknown := set(options.jobs) - set(jobs):
        parser.error(f"no job is called {sorted(unknown)}; the jobs are {list(jobs)}")
    if not options.dry_run and registry.default_platform() != "cuda":
        parser.error(f"JAX sees no NVIDIA card; try --dry-run. {registry.INSTALL_TRITON}")

    run, start = Run(harness.Report("gpu"), options.dry_run), time.monotonic()
    outcomes = dict.fromkeys(options.jobs or jobs, "not run")
    print("A dry run, whose times mean nothing" if run.is_dry else jax.devices()[0].device_kind)
    for name in outcomes:
        if not run.is_dry and time.monotonic() - start > LAST_START_SECONDS:
            break
        try:
            jobs[name](run)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
            print(f"{name} FAILED\n{outcomes[name]}", file=sys.stderr)
        if not run.is_dry:
            save(run.report, outcomes)
    unpassed = [name for name, outcome in outcomes.items() if outcome != "passed"]
    print(f"Took {time.monotonic() - start:.0f} s. Failed or not run: {unpassed or 'none'}.")
    return 1 if unpassed else 0


if __name__ == "__main__":
    sys.exit(main())
