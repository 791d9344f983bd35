"""The primitives of `jax.lax` that are in none of a code generator's tables."""

import importlib

import jax
import numpy as np
from jax import lax

from jaxstencil._base import compat
from jaxstencil._compiler.parts import code, complex_numbers
from jaxstencil._ir import graph, movement, tables

_EFFECTS_AND_COLLECTIVES = movement.names(
    """after_all all_gather all_to_all axis_index create_token device_put pmax pmin ppermute psum
    ragged_all_to_all"""
)
PRIMITIVES = {
    primitive.name
    for module in (lax, lax.linalg)
    for name, primitive in vars(module).items()
    if name.endswith("_p") and hasattr(primitive, "bind")
}


def left_by(generator):
    importlib.import_module(f"jaxstencil.lowering.{generator}.ops")
    rules = tables.UNROLLED | tables.OPS[generator] | tables.DECOMPOSITIONS | tables.STAND_INS
    known = {*rules, *movement.UNCHANGED, *complex_numbers.FORMULAS, *compat.EXPANDED}
    left = PRIMITIVES - known - _EFFECTS_AND_COLLECTIVES
    return sorted(name for name in left if not movement.is_move(name))


def left_on_complex_numbers():
    z, left = np.complex64(1), set()
    for name in movement.ELEMENTWISE & PRIMITIVES:
        for operands in [z], [z, z]:
            try:
                jaxpr = jax.make_jaxpr(getattr(lax, name))(*operands)
            except (AttributeError, TypeError, ValueError):
                continue
            steps = graph.steps_behind(graph.as_graph(jaxpr)[1])
            left.update(step.name for step in steps if not code.has_rule(step))
    return sorted(left)
