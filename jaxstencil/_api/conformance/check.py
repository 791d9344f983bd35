"""Runs the conformance cases on a back end."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.conformance import (
    as_strided,
    masked_while,
    programs,
    ring_insert,
    scan_along_axis,
    stencil,
    sweep,
)
from jaxstencil._api.conformance.case import Case
from jaxstencil._base.unsupported import Unsupported
from jaxstencil.lowering import registry


def all_cases() -> dict[str, Case]:
    """By `module/name`."""
    modules = as_strided, masked_while, programs, ring_insert, scan_along_axis, stencil, sweep
    return {
        f"{module.__name__.rpartition('.')[2]}/{case.name}": case
        for module in modules
        for case in module.CASES
    }


def check_backend(backend: str) -> dict[str, str]:
    """Compare a back end with "xla" on small programs, for each primitive that it has a rule for.

    Raises AssertionError if any result differs, and Unsupported if it declines every case. Returns
    the cases that it declined, with its reasons.
    """
    every = all_cases()
    cases = {name: c for name, c in every.items() if backend in registry.backends_of(c.primitive)}
    if not cases:
        known = {name for case in every.values() for name in registry.backends_of(case.primitive)}
        raise ValueError(
            f"backend must be one of {sorted(known)}, got {backend!r}. See register_lowering."
        )
    declined, wrong = {}, []
    for name, case in cases.items():
        try:
            check_case(case, backend)
        except Unsupported as reason:
            declined[name] = str(reason)
        except AssertionError as mismatch:
            wrong.append(f"{name}: {mismatch}")
        except Exception as error:
            error.add_note(f"This was raised in the conformance case {name}.")
            raise
    if wrong:
        summary = f"backend={backend!r} differs from 'xla' in {len(wrong)} of {len(cases)} cases."
        raise AssertionError("\n\n".join([summary, *wrong]))
    if len(declined) == len(cases):
        first = next(iter(declined.values()))
        raise Unsupported(f"Every case was declined, so nothing was checked. {first}")
    return declined


def check_case(case: Case, backend: str) -> None:
    got, expected = _results(case, backend), _expected(case)
    if len(got) != len(expected):
        raise AssertionError(f"There are {len(got)} results, and should be {len(expected)}.")
    for index, (x, y) in enumerate(zip(got, expected)):
        options: dict[str, Any] = {"err_msg": f"in result {index}", "strict": True}
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            np.testing.assert_array_equal(x, y, **options)
            continue
        # NumPy's comparison does not know JAX's narrow floats.
        x, y = (z.astype(np.float32) if z.dtype.itemsize < 4 else z for z in (x, y))
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=case.tolerance * scale, **options)


def _results(case: Case, backend: str) -> list[np.ndarray]:
    # A card may otherwise multiply f32 matrices with ten bits of precision.
    with jax.enable_x64(case.x64), jax.default_matmul_precision("highest"):
        results = jax.jit(functools.partial(case.fun, backend))(*case.arguments())
        return [np.asarray(x) for x in jax.tree.leaves(results)]


@functools.lru_cache(maxsize=256)
def _expected(case: Case) -> list[np.ndarray]:
    return _results(case, "xla")
