"""Memory, interrupts, exit and threads, each in a child process that may crash or hang alone."""

import contextlib
import json
import pathlib
import signal
import subprocess
import sys
import threading

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and sets affinity")

KIB = 1024
LOOPS = ("iterate", "masked_while")
# Only a deadlock takes this long.
_PATIENCE = 300


@contextlib.contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "tests.robustness.scenarios", *map(str, arguments)]
    root = pathlib.Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as child:
        watchdog = threading.Timer(_PATIENCE, child.kill)
        watchdog.start()
        try:
            yield child
            assert child.wait() == 0
        finally:
            watchdog.cancel()
            child.kill()


def results_of(*arguments):
    with started(*arguments) as child:
        lines = list(child.stdout)
    return list(map(json.loads, lines))


@pytest.fixture(scope="module")
def memory():
    found = results_of("calls 200 then kernels 10 then modules 40")
    return dict(zip(["calls", "kernels", "modules"], found))


def test_calls_keep_nothing(memory):
    """An array here takes 8 KiB. JAX's bounded caches take half that, until they are full."""
    held = memory["calls"]["held"]
    assert held["bytes"] < 7 * KIB and held["arrays"] == 0


def test_a_kernel_keeps_little_and_its_arrays_go_with_the_caches(memory):
    held, for_ever = memory["kernels"].values()
    assert held["bytes"] < 400 * KIB
    assert for_ever["arrays"] <= 0 and for_ever["mappings"] < 4


def test_the_compiler_keeps_only_the_code(memory):
    """A kernel takes 16 KiB. The passes that made it would add 60, if they were not freed."""
    assert memory["modules"]["for ever"]["bytes"] < 50 * KIB


def test_ctrl_c_and_then_exit_with_work_in_flight():
    scenarios = "interrupted", *LOOPS, "then interrupted_compiling then leaving", *LOOPS
    with started(*scenarios) as child:
        for _ in LOOPS:
            assert child.stdout.readline() == "waiting\n"
            child.send_signal(signal.SIGINT)
        heard_and_ended_well, compilations_interrupted, were_ready = map(json.loads, child.stdout)
    assert heard_and_ended_well == [[True, True]] * len(LOOPS)
    assert compilations_interrupted > 0
    assert were_ready == [False] * len(LOOPS)


@pytest.mark.parametrize("scenario", ["threads", "on_one_core"])
def test_many_threads_call_every_primitive_at_once(scenario):
    assert results_of(scenario, 8, 2) == [8]
