"""Adds a user's operations to the code generators, after the built-in ones."""

from __future__ import annotations

from jax.extend import core

import jaxstencil._compiler.scalar  # noqa: F401
from jaxstencil._ir import tables
from jaxstencil._ir.tables import Rule


def register_op(backend: str, jax_primitive: core.Primitive, rule: Rule) -> None:
    """Teach a code generator an elementwise primitive, as `rule(site, *operands, **params)`."""
    if backend == "llvm":
        import jaxstencil.lowering.llvm
    elif backend in ("triton", "triton_interpreter"):
        import jaxstencil.lowering.triton  # noqa: F401
    else:
        raise ValueError(
            f"backend must be a code generator, one of {list(tables.OPS)}; got {backend!r}."
        )
    tables.add_op(backend.removesuffix("_interpreter"), jax_primitive, rule)


def register_decomposition(jax_primitive: core.Primitive, fun: Rule) -> None:
    """Have code generators compute a primitive as `fun(*operands, **params)`, in plain JAX."""
    tables.add_decomposition(jax_primitive, fun)
