"""The primitives for masked loops and branches.

Each holds one lane's code, as a `flow`, and the axes that `vmap` has added, as `lanes`. Batching
only adds an axis, so every derivative is taken for one lane, and a back end sees one lane's code.
"""

from jaxstencil.primitives.masked import rules  # noqa: F401
from jaxstencil.primitives.masked.binding import masked_switch_p, masked_while_p

__all__ = ["masked_switch_p", "masked_while_p"]
