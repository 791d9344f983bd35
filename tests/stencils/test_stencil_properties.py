"""Random kernels, shapes and options, against NumPy loops and their finite differences."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jaxstencil import Dirichlet, Neumann, stencil
from tests import reference
from tests.reference import noise

# Each takes the array module, the flattened reads and a weight.
BODIES = {
    "linear": lambda xp, reads, w: sum((k + w) * r.sum() for k, r in enumerate(reads)),
    "product": lambda xp, reads, w: w * reads[0].sum() * reads[-1].mean(),
    "normalised": lambda xp, reads, w: sum(
        (xp.exp(0.1 * w * r) * reads[0].sum()).sum() / xp.exp(0.1 * r).sum() for r in reads
    ),
    "patch": lambda xp, reads, w: reads[0] * reads[-1].sum() + w,
}


@dataclasses.dataclass
class Problem:
    shapes: list
    axes: tuple
    reads: list
    body: str
    rules: list
    stride: tuple
    has_wall_arrays: bool

    def kernel(self, xp, w):
        def fun(a, b):
            values = [xp.asarray((a, b)[which][index]) for which, index in self.reads]
            return BODIES[self.body](xp, values, w) + a.position[-1]

        return fun

    def halo(self):
        def offsets(entry):
            return (
                range(entry.start, entry.stop, entry.step) if isinstance(entry, slice) else [entry]
            )

        columns = zip(*(index for _, index in self.reads))
        ends = [[0, *(k for entry in column for k in offsets(entry))] for column in columns]
        return [(min(each), max(each)) for each in ends]

    def boundary(self, value):
        def rule(name, axis):
            if isinstance(name, str):
                return name
            others = [n for a, n in enumerate(self.shapes[0]) if a != axis]
            return name(value * noise(*others) if self.has_wall_arrays else value)

        return [(rule(low, a), rule(high, a)) for a, (low, high) in zip(self.axes, self.rules)]

    def ours(self, backend):
        return lambda a, b, w, cval, wall: stencil(
            self.kernel(jnp, w), **self._options(cval, wall), backend=backend
        )(a, b)

    def expected(self, a, b, w, cval, wall):
        options = self._options(cval, wall)
        return reference.stencil(self.kernel(np, w), a, b, halo=self.halo(), **options)

    def point(self, seed):
        shapes = [*self.shapes, (), (), ()]
        return [noise(*shape, seed=10 * seed + i, dtype=float) for i, shape in enumerate(shapes)]

    def _options(self, cval, wall):
        boundary = self.boundary(wall)
        return {"boundary": boundary, "cval": cval, "axes": self.axes, "stride": self.stride}


@st.composite
def problems(draw):
    pick = lambda options: draw(st.sampled_from(options))
    ndim = pick([2, 1, 3])
    shape = [pick([5, 1, 2, 3, 7, 19] if ndim < 3 else [4, 1, 2, 3]) for _ in range(ndim)]
    axes = tuple(draw(st.permutations(range(ndim)))[: pick(range(ndim, 0, -1))])

    def entry():
        start, size, step = pick([-1, 0, 1, -2, 2, -4]), pick([0, 3, 0, 1, 2]), pick([1, 1, 2, -1])
        return slice(start, start + size * step, step) if size else start

    reads = [(pick([0, 1]), tuple(entry() for _ in axes)) for _ in range(pick([2, 1, 3]))]
    names = [*reference.READ_RULES, Dirichlet, Neumann, "valid", pick(["skip", "keep"])]
    rules = [(low := pick(names), pick([low, pick(names)])) for _ in axes]
    stride = tuple(pick([1, 1, 2, 3]) for _ in axes)
    spare = pick([0, 0, 2])
    shapes = [tuple(shape), tuple(size + spare for size in shape)]
    return Problem(shapes, axes, reads, pick(list(BODIES)), rules, stride, not spare)


def examples(share):
    count = int(share * hypothesis.settings().max_examples)
    return hypothesis.settings(max_examples=max(count, 1))


def inner(xs, ys):
    return sum((x * y).sum() for x, y in zip(xs, ys))


@examples(0.3)
@hypothesis.given(problem=problems())
def test_values_and_gradients(problem, backend, x64):
    check_values_and_gradients(problem, backend)


def check_values_and_gradients(problem, backend):
    point, direction = problem.point(0), problem.point(1)
    expected = problem.expected(*point)
    hypothesis.assume(expected.size)
    weights = noise(*expected.shape, dtype=float)

    @jax.jit
    def value_and_pullback(*point):
        value, pullback = jax.vjp(problem.ours(backend), *point)
        return value, pullback(weights)

    value, gradients = jax.device_get(value_and_pullback(*point))
    np.testing.assert_allclose(value, expected, rtol=1e-11, atol=1e-11, strict=True)
    slope = reference.derivative(problem.expected, point, direction, step=1e-4)
    np.testing.assert_allclose(inner(gradients, direction), (slope * weights).sum(), 1e-7, 1e-7)


@examples(0.05)
@hypothesis.given(problem=problems())
def test_reverse_over_reverse(problem, backend, x64):
    point, first, second = map(problem.point, range(3))
    expected = problem.expected(*point)
    hypothesis.assume(expected.size)
    weights = noise(*expected.shape, dtype=float)
    loss = lambda point: (problem.ours(backend)(*point) * weights).sum()
    product = jax.jit(jax.grad(lambda point: inner(jax.grad(loss)(point), first)))(point)
    curvature = reference.derivative(problem.expected, point, first, second)
    np.testing.assert_allclose(
        inner(jax.device_get(product), second),
        (curvature * weights).sum(),
        rtol=1e-6,
        atol=1e-7 * abs(expected).sum(),
    )
