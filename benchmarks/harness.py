"""Times contenders against one another in one run, after checking that they agree."""

import dataclasses
import importlib.metadata
import json
import os
import pathlib
import platform
import random
import statistics
import time

import jax
import numpy as np

RESULTS = pathlib.Path(__file__).parent / "results"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def race(contenders, *, seconds=2.0, least_rounds=3, calls=1):
    """The best time of each function in seconds. They take turns, so they share the same noise.

    A contender that is over ten times slower than the fastest stops after `least_rounds`.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for run in contenders.values():
        jax.block_until_ready(run())
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name, run in contenders.items():
            if rounds >= least_rounds and best[name] > 10 * min(best.values()):
                continue
            start = time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
            del result
        rounds += 1
    return best


def relative_times(contenders, *, seconds=2.0, least_rounds=9):
    """Each function's time as a share of the first's: the median, over rounds in random order.

    To tell apart times that are close, this is steadier than the best, which one quiet moment sets.
    """
    rounds, deadline, shuffle = [], time.perf_counter() + seconds, random.Random(0).sample
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        names = shuffle(list(contenders), len(contenders))
        rounds.append({name: timed(contenders[name]) for name in names})
    first = next(iter(contenders))
    return {name: statistics.median(x[name] / x[first] for x in rounds) for name in contenders}


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())  # noqa: F841 (freeing it is not timed)
    return time.perf_counter() - start


def assert_agree(ours, theirs, tolerance=1e-5):
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        other = np.asarray(other)
        scale = np.nanmax(np.abs(other), initial=0)
        np.testing.assert_allclose(mine, other, rtol=tolerance, atol=tolerance * scale)


def temporary_bytes(fun, *args):
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes


def machine():
    name = platform.processor()
    if (cpuinfo := pathlib.Path("/proc/cpuinfo")).exists():
        lines = [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
        name = lines[0].partition(":")[2].strip() if lines else name
    return f"{name}, {CORES} cores, JAX {importlib.metadata.version('jax')}"


def rounded(number):
    """Three digits, with no exponent."""
    return np.format_float_positional(number, 3, fractional=False, trim="-")


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{rounded(seconds * scale)} {unit}"


@dataclasses.dataclass
class Report:
    """Prints rows as they come, and saves them as `results/<name>.json`."""

    name: str
    rows: list = dataclasses.field(default_factory=list)

    def times(self, job, seconds):
        """`seconds` is what `race` returns, with this package's entry under "jaxstencil"."""
        ours = seconds["jaxstencil"]
        peers = {name: time for name, time in seconds.items() if name != "jaxstencil"}
        self.rows.append({"job": job, "seconds": ours, "peers": peers})
        others = [f"{name} {duration(t)} ({t / ours:.2f}x)" for name, t in peers.items()]
        print(f"{job}: {duration(ours)}; {', '.join(others)}", flush=True)

    def figure(self, job, value, unit):
        self.rows.append({"job": job, "value": value, "unit": unit})
        print(f"{job}: {rounded(value)} {unit}", flush=True)

    def save(self):
        """Rows of jobs that were not run again are kept, if they came from the same machine."""
        path = RESULTS / f"{self.name}.json"
        earlier = json.loads(path.read_text()) if path.exists() else {}
        kept = earlier["rows"] if earlier.get("machine") == machine() else []
        rows = list({row["job"]: row for row in kept + self.rows}.values())
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")


def main(name, jobs, wanted=()):
    """Run `job(report)` for each of `jobs`, or only for those whose function names are wanted."""
    names = [job.__name__ for job in jobs]
    if unknown := set(wanted) - set(names):
        raise SystemExit(f"No job is called {sorted(unknown)}. The jobs are {names}.")
    report = Report(name)
    for job in jobs:
        if not wanted or job.__name__ in wanted:
            job(report)
            report.save()
