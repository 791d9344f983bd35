"""Adds a user's operations to the code generators, after the built-in ones."""

from __future__ import annotations

from jax.extend import core

import jaxstencil._compiler.scalar  # noqa: F401
from jaxstencil._ir import tables
from jaxstencil._ir.tables import Rule
from jaxstencil.lowering import registry
from jaxstencil.lowering.xla import emit


def register_op(backend: str, jax_primitive: core.Primitive, rule: Rule) -> None:
    """Teach a code generator an elementwise primitive, as `rule(site, *operands, **params)`.

    `backend` is "llvm", "triton", or a name that has been given to `register_lowering`.
    """
    if backend == "llvm":
        import jaxstencil.lowering.llvm
    elif backend in ("triton", "triton_interpreter"):
        import jaxstencil.lowering.triton  # noqa: F401
    elif not isinstance(backend, str) or backend not in registry.added_backends():
        raise ValueError(
            "backend must be a code generator: 'llvm', 'triton', or a name that register_lowering "
            f"has added; got {backend!r}."
        )
    generator = "triton" if backend == "triton_interpreter" else backend
    tables.add_op(generator, jax_primitive, rule)
    emit.keep_as_it_is(jax_primitive)


def register_decomposition(jax_primitive: core.Primitive, fun: Rule) -> None:
    """Have code generators compute a primitive as `fun(*operands, **params)`, in plain JAX."""
    tables.add_decomposition(jax_primitive, fun)
