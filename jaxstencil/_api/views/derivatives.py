"""A function whose derivatives are taken through another way of computing it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxstencil._ir.jaxprs import of_some

Run = Callable[[Sequence[Any]], list[Any]]


def differentiated_as(
    choose: Callable[[Sequence[Any], list[int]], Run], run: Run, arrays: Sequence[Any]
) -> list[Any]:
    """`run(arrays)`, with the derivatives of the function that `choose(arrays, moving)` gives."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        fun = of_some(choose(primals, moving), primals, moving)
        return jax.jvp(fun, [primals[i] for i in moving], [tangents[i] for i in moving])

    custom = jax.custom_jvp(lambda *arrays: run(arrays))
    custom.defjvp(rule, symbolic_zeros=True)
    return custom(*arrays)
