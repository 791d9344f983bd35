"""Smooths an array but keeps its edges, and takes the gradient: in plain JAX, and then faster."""

from __future__ import annotations

import argparse
import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.programs import fuse
from jaxstencil._api.stencils.stencil import stencil

_GREATEST_DIFFERENCE = 1e-4


def diffuse(a: Any, contrast: Any, rank: int) -> Any:
    """One step of Perona-Malik diffusion. Differences well above `contrast` hardly spread."""
    centre = a[(0,) * rank]
    neighbours = [
        a[tuple(side * (other == axis) for other in range(rank))]
        for axis in range(rank)
        for side in (-1, 1)
    ]
    differences = [neighbour - centre for neighbour in neighbours]
    return centre + 0.4 / rank * sum(d / (1 + jnp.square(d / contrast)) for d in differences)


class Slices:
    """Indexes like a window, and gives slices of a padded array, as one writes in plain JAX."""

    def __init__(self, array: Any, rank: int) -> None:
        self.padded = jnp.pad(array, [(1, 1)] * rank + [(0, 0)] * (array.ndim - rank), "edge")
        self.shape = array.shape

    def __getitem__(self, offsets: Sequence[int]) -> Any:
        return self.padded[tuple(slice(1 + k, 1 + k + n) for k, n in zip(offsets, self.shape))]


def picture(size: int) -> np.ndarray:
    """A disc on a chequerboard, with noise."""
    y, x = np.ogrid[:size, :size]
    squares = (8 * x // size + 8 * y // size) % 2
    clean = np.where(np.hypot(x - size / 2, y - size / 2) < size / 4, 1.0, 0.5 * squares)
    return (clean + np.random.default_rng(0).normal(0, 0.05, clean.shape)).astype(np.float32)


def load(path: str) -> np.ndarray:
    with open(path, "rb") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"it must hold real numbers, but holds {array.dtype}{list(array.shape)}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def typical_contrast(array: np.ndarray) -> float:
    """A tenth of the range of the values, leaving out the outliers."""
    finite = array[np.isfinite(array)].astype(float)
    ranges = [np.ptp(np.percentile(finite, [k, 100 - k])) for k in (1, 0) if finite.size]
    return next((float(each) / 10 for each in ranges if each), 1.0)


def best_time(fun: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result, and the least time of a few calls after the one that compiles."""
    result, best = jax.block_until_ready(fun(*args)), math.inf
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(fun(*args))
        best = min(best, time.perf_counter() - start)
    return result, best


def difference(ours: Any, theirs: Any) -> float:
    """The greatest, as a share of the greatest value. It is infinite if NaNs are not in common."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    finite = np.isfinite(theirs)
    if not np.array_equal(np.isfinite(ours), finite):
        return math.inf
    error = np.abs(ours[finite] - theirs[finite]).max(initial=0)
    return float(error / (np.abs(theirs[finite]).max(initial=0) or 1))


def compare(array: np.ndarray, steps: int, contrast: float) -> tuple[Any, bool]:
    """Print a table. Returns the smoothed array, and whether the ways agreed."""
    has_colours = array.ndim == 3 and array.shape[2] in (3, 4)
    rank = array.ndim - has_colours
    ours = stencil(diffuse, boundary="edge", axes=range(rank))
    sliced = lambda a, contrast, rank: diffuse(Slices(a, rank), contrast, rank)

    def smooth(step: Callable[..., Any], a: Any) -> Any:
        for _ in range(steps):
            a = step(a, contrast, rank)
        return a

    def gradient(step: Callable[..., Any], a: Any) -> Any:
        return jax.grad(lambda a: jnp.square(smooth(step, a)).sum() / 2)(a)

    print(f"{steps} steps of Perona-Malik diffusion on f32{list(array.shape)}")
    print(ours.explain(array, contrast, rank), end="\n\n")
    print(f"{'':10}{'plain JAX':>12}{'under @fuse':>20}{'as a @stencil':>20}{'difference':>12}")
    on_device, results, errors = jnp.asarray(array), [], []
    for name, job in ("smoothing", smooth), ("gradient", gradient):
        plain = functools.partial(job, sliced)
        expected, slow = best_time(jax.jit(plain), on_device)
        print(f"{name:10}{1e3 * slow:9.2f} ms", end="")
        for way in fuse(plain), jax.jit(functools.partial(job, ours)):
            result, fast = best_time(way, on_device)
            errors.append(difference(result, expected))
            print(f"{1e3 * fast:9.2f} ms{slow / fast:7.1f}x", end="", flush=True)
        results.append(result)
        print(f"{max(errors[-2:]):12.0e}")
    return results[0], max(errors) <= _GREATEST_DIFFERENCE


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxstencil", description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE.npy",
        help="an array of any rank; a third axis of 3 or 4 holds colours (default: a picture)",
    )
    parser.add_argument("-o", "--output", metavar="OUT.npy", help="save the smoothed array here")
    parser.add_argument("--steps", type=int, default=4, choices=range(1, 33), metavar="1..32")
    parser.add_argument("--contrast", type=float, help="the least difference that is an edge")
    options = parser.parse_args(argv)
    if options.contrast is not None and not 0 < options.contrast < math.inf:
        parser.error(f"--contrast must be positive, got {options.contrast}")
    try:
        array = picture(2048) if options.file is None else load(options.file)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.file} as a .npy file: {error}")
    smoothed, agreed = compare(array, options.steps, options.contrast or typical_contrast(array))
    if not agreed:
        print("The ways disagree by more than rounding should cause.", file=sys.stderr)
    if options.output is not None:
        try:
            np.save(options.output, smoothed)
        except OSError as error:
            parser.error(f"cannot write {options.output}: {error}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
