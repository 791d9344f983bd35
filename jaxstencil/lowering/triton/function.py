"""What is handed to a card or to the interpreter."""

from __future__ import annotations

import dataclasses
import threading

import jax

# Triton's interpreter patches `triton.language` while it runs, which would break a compilation.
LANGUAGE_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Launch:
    """A generated function, and all that is needed to run it."""

    name: str
    body: str = dataclasses.field(repr=False)
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]
    programs: int
    warps: int
    fuses_products: bool

    def source(self, *, aliased_parameters: bool = False) -> str:
        """The body reaches an aliased result through its operand, so needs no parameter for it."""
        skipped = () if aliased_parameters else dict(self.aliases).values()
        names = [f"operand{i}" for i in range(len(self.operands))]
        names += [f"result{i}" for i in range(len(self.results)) if i not in skipped]
        return f"def {self.name}({', '.join(names)}):\n{self.body}\n"
