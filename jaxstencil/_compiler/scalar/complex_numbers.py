"""Complex arithmetic, as operations on real and imaginary parts.

A complex value is a "complex" node, whose arguments are those parts. Every operation takes such
nodes apart, so none is left for a code generator to see.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes, elementwise, from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import jaxprs, tables
from jaxstencil._ir.graph import Step
from jaxstencil._ir.program import ACTIVE, BOOL, MOST_NODES, Node, Program

# The other decompositions hold only for real numbers.
_PRODUCTS = ("integer_pow", "square")


def is_complex(x: Any) -> bool:
    return getattr(x.dtype, "kind", None) == "c"


def parts(nodes: Sequence[Node]) -> list[Node]:
    return [part for node in nodes for part in (node.args if is_complex(node) else [node])]


class ComplexProgram(Program):
    dtypes = Program.dtypes | {np.dtype("c8"), np.dtype("c16")}

    def pair(self, real: Node, imag: Node) -> Node:
        return super().apply("complex", real, imag, dtype=f"c{2 * real.dtype.itemsize}")

    def joined(self, nodes: Sequence[Node], like: Sequence[Any]) -> list[Node]:
        """The inverse of `parts`."""
        rest = iter(nodes)
        return [self.pair(next(rest), next(rest)) if is_complex(x) else next(rest) for x in like]

    def constant(self, value: Any, dtype: Any) -> Node:
        if np.dtype(dtype).kind != "c":
            return super().constant(value, dtype)
        value = np.asarray(value).astype(dtype)
        return self.pair(*(self.constant(x, x.dtype) for x in (value.real, value.imag)))

    def apply(self, op: str, *args: Node, dtype: Any = None, **params: Any) -> Node:
        to_complex = dtype is not None and np.dtype(dtype).kind == "c"
        if not to_complex and not any(map(is_complex, args)):
            return super().apply(op, *args, dtype=dtype, **params)
        if op == "convert_element_type":
            return self._converted(args[0], np.dtype(dtype))
        if op == "select_n":
            choose = functools.partial(self.apply, op, args[0])
            return self.pair(*map(choose, args[1].args, args[2].args))
        if op in ("add", "sub", "neg"):
            return self.pair(*map(functools.partial(self.apply, op), *(x.args for x in args)))
        if op == "mul":
            ac, ad, bc, bd = (self.apply(op, x, y) for x in args[0].args for y in args[1].args)
            return self.pair(self.apply("sub", ac, bd), self.apply("add", ad, bc))
        raise Unsupported(f"it has no code for `{op}` of complex numbers")

    def loop(
        self,
        initial: Sequence[Node],
        step: Callable[[Sequence[Node]], tuple[Node, Sequence[Node]]],
    ) -> list[Node]:
        def of_parts(carried: Sequence[Node]) -> tuple[Node, Sequence[Node]]:
            test, following = step(self.joined(carried, initial))
            return test, parts(following)

        return self.joined(super().loop(parts(initial), of_parts), initial)

    def _converted(self, x: Node, dtype: np.dtype) -> Node:
        if dtype == BOOL:
            return self.apply("or", *(self.convert(part, BOOL) for part in x.args))
        if dtype.kind != "c":
            return self.convert(x.args[0], dtype)
        both = x.args if is_complex(x) else (x, self.constant(0, x.dtype))
        return self.pair(*(self.convert(part, np.finfo(dtype).dtype) for part in both))


class ComplexScalarizer(Scalarizer):
    program: ComplexProgram

    @classmethod
    def for_backend(cls, backend: str, most_nodes: int = MOST_NODES) -> ComplexScalarizer:
        program = ComplexProgram(most_nodes)
        return cls(program, backend, program.input(ACTIVE, BOOL))

    def step(self, step: Step, arrays: Sequence[Nodes]) -> Sequence[Nodes]:
        name, results = step.name, step.avals
        if any(map(is_complex, [*results, *(x.aval for x in step.inputs)])):
            if name in _FORMULAS:
                return [elementwise(functools.partial(self._formula, name, results), *arrays)]
            if name in tables.DECOMPOSITIONS and name not in _PRODUCTS:
                raise Unsupported(f"it has no code for `{name}` of complex numbers")
        return super().step(step, arrays)

    def _formula(self, name: str, results: Sequence[Any], *nodes: Node) -> Node:
        inputs = parts(nodes)
        jaxpr = _traced(name, tuple(x.dtype for x in inputs))
        outputs = self.jaxpr(jaxpr, [from_list([x], ()) for x in inputs])
        return self.program.joined([x.item() for x in outputs], results)[0]


@functools.lru_cache(maxsize=32)
def _traced(name: str, dtypes: Sequence[np.dtype]) -> jaxprs.Jaxpr:
    avals = [jax.core.ShapedArray((), dtype) for dtype in dtypes]
    with jax.enable_x64(dtypes[0].itemsize == 8):
        return jaxprs.trace(lambda xs: _FORMULAS[name](*xs), avals)


def _magnitude(a: Any, b: Any) -> list[Any]:
    """Scaled, so that the squares cannot overflow."""
    a, b = abs(a), abs(b)
    large, small = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    length = large * jnp.sqrt(1 + (small / large) ** 2)
    length = jnp.where(small > 0, length, a + b)
    return [jnp.where((a == np.inf) | (b == np.inf), np.inf, length)]


def _quotient(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    """Smith's method, and then C99's answers for zeros and infinities."""
    swap = abs(c) < abs(d)
    large, small = jnp.where(swap, d, c), jnp.where(swap, c, d)
    first, second, ratio = jnp.where(swap, b, a), jnp.where(swap, a, b), small / large
    scale = large + small * ratio
    imag = jnp.where(swap, first * ratio - second, second - first * ratio)
    results = [(first + second * ratio) / scale, imag / scale]
    failed = jnp.isnan(results[0]) & jnp.isnan(results[1])
    unit = lambda x: jnp.copysign(jnp.isinf(x).astype(x.dtype), x)
    by_conjugate = lambda k, a, b, c, d: [k * (a * c + b * d), k * (b * c - a * d)]
    endless = lambda x, y: jnp.isinf(x) | jnp.isinf(y)
    for applies, values in [
        (endless(c, d), by_conjugate(0, a, b, unit(c), unit(d))),
        (endless(a, b) & ~endless(c, d), by_conjugate(np.inf, unit(a), unit(b), c, d)),
        ((c == 0) & (d == 0), [jnp.copysign(np.inf, c) * x for x in (a, b)]),
    ]:
        results = [jnp.where(failed & applies, *pair) for pair in zip(values, results)]
    return results


_FORMULAS: dict[str, Callable[..., list[Any]]] = {
    "abs": _magnitude,
    "complex": lambda a, b: [a, b],
    "conj": lambda a, b=None: [a, jnp.zeros_like(a) if b is None else -b],
    "div": _quotient,
    "eq": lambda a, b, c, d: [(a == c) & (b == d)],
    "imag": lambda a, b: [b],
    "ne": lambda a, b, c, d: [(a != c) | (b != d)],
    "real": lambda a, b: [a],
}
