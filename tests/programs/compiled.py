"""What the tests of whole programs compare, and how they see what was compiled."""

import re

import jax
import numpy as np

from jaxstencil.lowering import registry


def assert_close(got, expected, tolerance=2e-5):
    for mine, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        scale = np.abs(np.asarray(other, complex)[np.isfinite(other)]).max(initial=1)
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance * scale)


def run_noted(fun, *args):
    """The results, and the schedule of each pass, or the reason for what is not in one."""
    with registry.collect_notes() as notes:
        return jax.jit(lambda *args: fun(*args))(*args), notes


def passes(notes):
    return sum(bool(re.match(r"a pass|\d+ steps? per pass", note)) for note in notes)


def assert_one_pass(fun, fused, *args):
    got, notes = run_noted(fused, *args)
    assert len(notes) == passes(notes) == 1, notes
    assert_close(got, jax.jit(fun)(*args))
    return notes[0]
