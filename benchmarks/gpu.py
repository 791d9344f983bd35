"""The tests and benchmarks that need an NVIDIA card, and the record from which "auto" decides."""

import argparse
import importlib.metadata
import json
import sys
import time
import traceback

import jax

from benchmarks import gpu_jobs, harness
from jaxstencil.lowering import records, registry


class Results:
    """Those of every job on this card. What an earlier run found stays, if the versions agree."""

    def __init__(self, card):
        self.card, self.path = card, harness.RESULTS / f"gpu-{records.path_for(card).name}"
        self.versions = {x: importlib.metadata.version(x) for x in ("jax", "jax-triton", "triton")}
        earlier = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.jobs = earlier["jobs"] if earlier.get("versions") == self.versions else {}

    def unpassed(self, jobs):
        names = [job.__name__ for job in jobs]
        return [name for name in names if self.jobs.get(name, {}).get("outcome") != "passed"]

    def least_sizes(self):
        """A job that is missing or went wrong might have lost, so then nothing is turned on."""
        if self.unpassed(gpu_jobs.CHECKS + gpu_jobs.TIMINGS):
            return {}
        gains = [each for job in self.jobs.values() for each in job["gains"]]
        return records.least_sizes((records.Work(*work), gain) for *work, gain in gains)

    def save(self):
        everything = {"machine": self.card, "versions": self.versions, "jobs": self.jobs}
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(json.dumps(everything, indent=1) + "\n")
        records.save(self.card, self.least_sizes())


def outcome_of(job, is_dry):
    run, outcome = gpu_jobs.Run(harness.Report("gpu"), is_dry), "passed"
    try:
        # A card may otherwise multiply f32 matrices with ten bits of precision.
        with jax.default_matmul_precision("highest"):
            job(run)
    except Exception:
        print(f"{job.__name__} FAILED\n{(outcome := traceback.format_exc())}", file=sys.stderr)
    return {"outcome": outcome, "rows": run.report.rows, "gains": run.gains}


def main(argv=None):
    jobs = {job.__name__: job for job in gpu_jobs.CHECKS + gpu_jobs.TIMINGS + gpu_jobs.TUNINGS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(jobs)} (default: all)")
    parser.add_argument("--resume", action="store_true", help="skip the jobs that have passed")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on the CPU")
    options = parser.parse_args(argv)
    if unknown := set(options.jobs) - set(jobs):
        parser.error(f"no job is called {sorted(unknown)}; the jobs are {list(jobs)}")
    if (card := "a dry run" if options.dry_run else records.card()) is None:
        parser.error(f"JAX sees no NVIDIA card; try --dry-run. {registry.INSTALL_TRITON}")

    results, start = Results(card), time.monotonic()
    wanted = [jobs[name] for name in options.jobs or jobs]
    print(card + ", whose times mean nothing" * options.dry_run)
    for job in wanted:
        if not options.resume or results.unpassed([job]):
            results.jobs[job.__name__] = outcome_of(job, options.dry_run)
            if not options.dry_run:
                results.save()
    failed = results.unpassed(wanted)
    print(f"Took {time.monotonic() - start:.0f} s. Failed: {failed or 'none'}.")
    if missing := results.unpassed(gpu_jobs.CHECKS + gpu_jobs.TIMINGS):
        print(f'"auto" keeps to XLA until these have passed: {missing}')
    elif not options.dry_run:
        print(f'"auto" now picks Triton from these sizes on: {results.least_sizes() or "none"}')
        print(f"The record is {records.path_for(card)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
