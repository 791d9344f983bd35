"""Random reductions of large windows. The oracle builds every window, and reduces it."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jaxstencil import stencil
from tests.reference import READ_RULES


def _centred(x):
    return x - x.mean()


def _ramp(x):
    return np.linspace(-1, 2, x.size, dtype="f")


# Each takes the array module and the values of one window. Then comes the note of its algorithm.
REDUCTIONS = {
    "sum": (lambda xp, x: x.sum(), "sum of"),
    "mean of squares": (lambda xp, x: (x * x).mean(), "sum of"),
    "nanmean": (lambda xp, x: xp.nanmean(x), "sum of"),
    "count": (lambda xp, x: (x > 3).sum(), "sum of"),
    "var": (lambda xp, x: x.var(), "spread of"),
    "nanvar": (lambda xp, x: xp.nanvar(x, ddof=1), "spread of"),
    "covariance": (lambda xp, x: (_centred(x) * _centred(abs(x))).sum(), "spread of"),
    "min": (lambda xp, x: x.min(), "minimum of"),
    "nanmax": (lambda xp, x: xp.nanmax(x), "maximum of"),
    "any": (lambda xp, x: (x > 8).any(), "maximum of"),
    "argmax": (lambda xp, x: x.argmax(), "place of"),
    "median": (lambda xp, x: xp.median(x), "order statistics of"),
    "nanmedian": (lambda xp, x: xp.nanmedian(x), "order statistics of"),
    "quantile": (lambda xp, x: xp.quantile(x, 0.3), "order statistics of"),
    "third least": (lambda xp, x: xp.sort(x)[2], "order statistics of"),
    "dot": (lambda xp, x: x @ _ramp(x), ""),
    "greater": (lambda xp, x: (x > x[5]).sum(), ""),
    "bilateral": (lambda xp, x: (xp.exp(-abs(x - x[5]) / 9) * x).sum(), ""),
}
DIFFERENTIABLE = [x for x in REDUCTIONS if x not in ("count", "any", "argmax", "greater")]


@dataclasses.dataclass
class Problem:
    """`offsets` has a range for each of `axes`. `holes` seeds a footprint, unless it is None."""

    shape: tuple
    axes: tuple
    offsets: tuple
    boundary: str = "reflect"
    stride: int = 1
    holes: int | None = None

    @property
    def mask(self):
        sides = list(map(len, self.offsets))
        if self.holes is None:
            return np.ones(sides, bool)
        grids = np.ix_(*(np.linspace(-1, 1, side) for side in sides))
        speckles = np.random.default_rng(self.holes).random(sides) < 0.01 * (self.holes % 4)
        return (sum(grid**2 for grid in grids) <= 1.1) & ~speckles

    def ours(self, names, backend):
        box = tuple(slice(x.start, x.stop, x.step) for x in self.offsets)

        def kernel(a):
            cells = a[box].ravel() if self.holes is None else a[box][self.mask]
            return [REDUCTIONS[name][0](jnp, cells) for name in names]

        options = {"boundary": self.boundary, "axes": self.axes, "stride": self.stride}
        return stencil(kernel, **options, cval=2, backend=backend)

    def windows(self, xp, x):
        """Along a last axis."""
        reach = [max(abs(each[0]), abs(each[-1])) for each in self.offsets]
        widths = [(0, 0)] * x.ndim
        index = [each[..., None] for each in np.ix_(*map(np.arange, x.shape))]
        for axis, far, offsets, k in zip(self.axes, reach, self.offsets, np.nonzero(self.mask)):
            widths[axis] = far, far
            cells = index[axis].take(range(0, x.shape[axis], self.stride), axis)
            index[axis] = cells + far + np.array(offsets)[k]
        fill = {"constant_values": 2} if self.boundary == "constant" else {}
        return xp.pad(x, widths, self.boundary, **fill)[tuple(index)]

    def expected(self, name, x):
        windows = self.windows(np, x.astype(float))
        with warnings.catch_warnings(action="ignore"):
            return np.apply_along_axis(lambda x: REDUCTIONS[name][0](np, x), -1, windows)


@st.composite
def problems(draw):
    shape, axes, least, most = draw(
        st.sampled_from(
            [
                ((19, 37), (0, 1), 5, 14),
                ((150,), (0,), 26, 200),
                ((60, 5), (0,), 26, 70),
                ((9, 11, 3), (0, 1), 5, 14),
                ((2, 4, 21), (2, 1), 5, 12),
                ((5, 6, 9), (0, 1, 2), 4, 6),
            ]
        )
    )
    offsets = []
    for _ in axes:
        size, step = draw(st.integers(least, most)), draw(st.sampled_from([1, 1, 1, 2, -1]))
        start = draw(st.integers(-size, 2)) * step
        offsets.append(range(start, start + size * step, step))
    boundary, stride = draw(st.sampled_from(READ_RULES)), draw(st.sampled_from([1, 1, 1, 2]))
    return Problem(
        shape, axes, tuple(offsets), boundary, stride, draw(st.none() | st.integers(0, 9))
    )


def with_ties(shape, dtype, odd=()):
    """Few different values. A few are `odd`, if the type can hold them."""
    rng = np.random.default_rng(shape)
    x = rng.integers(-9 * (np.dtype(dtype).kind != "u"), 10, shape).astype(dtype)
    if odd and np.dtype(dtype).kind == "f":
        x.flat[rng.integers(0, x.size, len(odd))] = odd
    return x
