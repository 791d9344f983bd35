"""Complex numbers as pairs of real ones, so that a real coefficient takes half the products."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts:
    """Adds to another pair, and multiplies by a pair or by a real number."""

    real: Any
    imag: Any

    def __add__(self, other: Parts) -> Parts:
        return Parts(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Parts) -> Parts:
        return Parts(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> Parts:
        if not isinstance(other, Parts):
            return Parts(self.real * other, self.imag * other)
        return Parts(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )


def split(tree: Any) -> Any:
    return jax.tree.map(lambda x: Parts(x.real, x.imag) if jnp.iscomplexobj(x) else x, tree)


def joined(tree: Any) -> Any:
    is_pair = lambda x: isinstance(x, Parts)
    join = lambda x: lax.complex(x.real, x.imag) if is_pair(x) else x
    return jax.tree.map(join, tree, is_leaf=is_pair)
