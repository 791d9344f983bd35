"""Where a kernel's source may live, and what is said of code that cannot be traced."""

import linecache
import math
import random
import subprocess
import sys
import traceback

import numba
import numpy as np
import pytest

from jaxstencil import stencil

LINE = np.array([1.0, -2, 3], np.float32)
KERNEL = "def kernel(a):\n    return a[0] if a[0] > 0 else 0.0\n"
SCRIPT = f"""
import sys, jaxstencil
{KERNEL}
assert jaxstencil.stencil(kernel)([1.0, -2.0]).tolist() == [1, 0]
assert "numba" not in sys.modules
"""


def defined(source, filename):
    exec(compile(source, filename, "exec"), scope := {})
    return scope["kernel"]


def test_a_command_line():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_a_notebook_cell(monkeypatch):
    """IPython keeps each cell in `linecache`, with no time and no file."""
    name = "/nowhere/ipykernel_1/2.py"
    monkeypatch.setitem(linecache.cache, name, (len(KERNEL), None, KERNEL.splitlines(True), name))
    assert stencil(defined(KERNEL, name))(LINE).tolist() == [1, 0, 3]


def test_lambdas_that_share_a_line():
    kernels = lambda a: a[0] if a[0] > 0 else 0.0, lambda a: a[0] if a[0] < 0 else 0.0
    assert [stencil(kernel)(LINE).tolist() for kernel in kernels] == [[1, 0, 3], [0, -2, 0]]


def test_a_file_that_has_changed_is_not_believed(tmp_path):
    (path := tmp_path / "edited.py").write_text(KERNEL.replace(">", "<"))
    with pytest.raises(TypeError, match=r"`kernel` cannot, or has changed"):
        stencil(defined(KERNEL, str(path)))(LINE)


def test_jax_code_needs_no_source():
    kernel = defined("def kernel(a): return 2 * a[0]", "<nowhere>")
    assert stencil(kernel)(LINE).tolist() == [2, -4, 6]


def test_a_traceback_ends_at_the_users_line():
    def kernel(a):
        if a[0] > 0:
            return a[0].no_such_thing
        return 0.0

    with pytest.raises(AttributeError) as caught:
        stencil(kernel)(LINE)
    lines = [x.line for x in traceback.extract_tb(caught.tb) if x.filename == __file__]
    assert lines[-1] == "return a[0].no_such_thing"


SEEN, OUTSIDE = [], np.zeros(2)


def _grows(a):
    kept = []
    if a[0] > 0:
        kept.append(a[0])
    return sum(kept)


def _raises(a):
    if a[0] < 0:
        raise ValueError
    return a[0]


def _falls_off(a):
    if a[0] > 0:
        return a[0]


def _writes_outside(a):
    OUTSIDE[0] = a[0]
    return a[0]


def _appends_outside(a):
    if a[0] > 0:
        SEEN.append(1)
    return a[0]


def _writes_through_a_choice(a):
    first, second = np.zeros(2), np.ones(2)
    chosen = first if a[0] > 0 else second
    chosen[0] = 5
    return first[0]


def _catches(a):
    try:
        return math.log(a[0])
    except ValueError:
        return 0.0


@numba.njit(locals={"whole": numba.int32})
def _declares(x):
    whole = x / 2
    return whole


def _recurses(x):
    return _recurses(x / 2) if x > 1 else x


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (_grows, "whether `kept` holds 1 item or 0 items"),
        (_catches, "this `except` would not run"),
        (lambda a: _declares(a[0]), r"`locals=`.*`whole = np.int32\(...\)`"),
        (_raises, "Return NaN or a flag"),
        (_falls_off, "end each with `return`"),
        (_writes_outside, "Make a copy first"),
        (_appends_outside, "an object from outside"),
        (_writes_through_a_choice, "changed under another name"),
        (lambda a: _recurses(a[0]), "Write a loop"),
        (lambda a: np.ones(3)[: int(a[0])].sum(), "size of an array cannot depend"),
        (lambda a: 1 if a[0:2] > 0 else 0, r"Use `.any\(\)` or `.all\(\)`"),
        (lambda a: np.random.rand() if a[0] > 0 else 0, "draw with `jax.random`"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(kernel, message):
    with pytest.raises(TypeError, match=message):
        stencil(kernel)(LINE)


def test_one_draw_for_every_cell_is_warned_of():
    with pytest.warns(UserWarning, match="every cell and every call would get the same number"):
        stencil(lambda a: a[0] + random.random())(LINE)


@pytest.mark.filterwarnings("error")
def test_entries_of_a_narrow_table_never_wrap_in_silence():
    x, table = np.uint8([200, 100]), np.arange(256, dtype=np.uint8)
    run = lambda kernel: stencil(kernel, boundary="valid")(x, w=table).tolist()
    with pytest.warns(UserWarning, match=r"wraps in uint8.*test_python_sources.py"):
        assert run(lambda a, w: w[a[0]] + w[a[1]]) == [44]
    assert run(lambda a, w: int(w[a[0]]) + w[a[1]]) == [300]
    assert run(lambda a, w: w[a[0]].astype(int) + w[a[1]]) == [300]
    assert run(lambda a, w: a[0].astype("u1") + a[1].astype("u1")) == [44]
