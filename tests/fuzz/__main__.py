"""A long run of random programs: `python -m tests.fuzz --start 0 --count 20000`.

Chunks of seeds run in fresh processes, so a crash or a hang does not end the run. For a failure's
traceback, call `tests.fuzz.check.Trial.of(seed, *families).check(backend)`.
"""

import argparse
import collections
import gc
import importlib.metadata
import itertools
import json
import os
import signal
import subprocess
import sys
import time

from tests.fuzz.check import BATCH, FAMILIES, PASSES, Trial, outcomes

_CHUNK = 100 * BATCH
_CPU_SECONDS_A_BATCH = 60
# Compiling is most of the cost. These shorten XLA's share, and leave generated kernels as they are.
_QUICK_XLA = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
_QUICK_XLA += " --xla_llvm_disable_expensive_passes=true"
_QUICK_XLA += " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _QUICK_XLA += " --xla_cpu_use_fusion_emitters=false"


def work(start, count, families):
    """Prints a line of JSON for each seed."""
    gc.set_threshold(200_000, 50, 1000)
    for _, seeds in itertools.groupby(range(start, start + count), lambda seed: seed // BATCH):
        # The signal's default action ends the process, even inside native code.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_A_BATCH)
        began, trials = time.process_time(), [Trial.of(seed, *families) for seed in seeds]
        found = outcomes(trials)
        seconds = (time.process_time() - began) / len(trials)
        for trial, each in zip(trials, found):
            record = {"seed": trial.seed, "family": trial.family, "text": str(trial)}
            print(json.dumps({**record, "outcomes": each, "seconds": seconds}), flush=True)


def records(start, stop, families, environment, chunk=_CHUNK):
    while start < stop:
        count = min(chunk, stop - start)
        command = [sys.executable, "-m", "tests.fuzz", "--worker", f"-s{start}", f"-n{count}"]
        command += ["--families", *families]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as worker:
            for line in worker.stdout:
                yield json.loads(line)
                start += 1
        if worker.returncode:
            ending = {"process": f"ended with status {worker.returncode}"}
            end = min(stop, start + (BATCH - start % BATCH if chunk > 1 else 1))
            yield {"seed": start, "family": "lost", "text": f"up to {end}", "outcomes": ending}
            if chunk > 1:
                yield from records(start, end, families, environment, 1)
            start = end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", "--start", type=int, default=0)
    parser.add_argument("-n", "--count", type=int, default=1000)
    parser.add_argument("--families", nargs="*", default=[], choices=FAMILIES, help="only these")
    parser.add_argument("--optimize", action="store_true", help="use XLA's usual, slower compiler")
    parser.add_argument("--log", default=os.devnull, help="add a line of JSON here for each seed")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.start, options.count, options.families)
    quick = {"XLA_FLAGS": _QUICK_XLA, "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0"}
    environment = {**({} if options.optimize else quick), **os.environ}
    tally, failures = collections.defaultdict(collections.Counter), 0
    with open(options.log, "a", buffering=1) as log:
        stop = options.start + options.count
        for record in records(options.start, stop, options.families, environment):
            print(json.dumps(record), file=log)
            tally[record["family"]]["programs"] += 1
            for backend, outcome in record["outcomes"].items():
                tally[record["family"]][
                    {"agrees": backend, "undecided": outcome}.get(outcome, "failed")
                ] += 1
                if outcome not in PASSES:
                    failures += 1
                    print(f"seed {record['seed']}, {backend}: {outcome}\n  {record['text']}")
                    sys.stdout.flush()
    for family, counts in sorted(tally.items()):
        print(f"{family}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    return f"{failures} failures" if failures else None


if __name__ == "__main__":
    sys.exit(main())
