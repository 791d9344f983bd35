"""What a run of `python -m benchmarks.gpu` on this kind of card showed Triton to be faster at."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import math
import os
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxstencil._ir.kernel import box_shape
from jaxstencil._ir.kernel_view import KernelView, on_kernel

# Past this many cells read, a stencil is compiled in other ways: as passes, or loops.
_SMALL_WINDOW = 27
# Closer times than this are within a card's noise.
_LEAST_GAIN = 1.05
_LIFTED = {"fused": "programs", "steps": "time steps"}


class Work(NamedTuple):
    """A kind of call, and how much of it can run in parallel."""

    kind: str
    size: int

    @classmethod
    def of(cls, name: str, arrays: Sequence[Any], params: Mapping[str, Any]) -> Work | None:
        """For the primitive of that name. None for those that are not timed."""
        if name == "stencil":
            view: KernelView = params["kernel"]
            is_large = _cells_read(kernel=view) > _SMALL_WINDOW
            return _on_grid("large windows" if is_large else "stencils", view.shape)
        if name in _LIFTED:
            shapes = (x.shape for x in (*arrays, *params["jaxpr"].out_avals))
            return _on_grid(_LIFTED[name], max(shapes, key=math.prod, default=()))
        if name == "sweep":
            sweep = params["sweep"]
            return cls("sweeps", math.prod(sweep.kernel.shape[a] for a in sweep.free_axes))
        if name == "scan_along_axis":
            domain = params["recurrence"].domain
            return cls("recurrences", math.prod(domain.sizes(domain.lane_axes)))
        if name == "masked_while":
            return cls("masked loops", math.prod(params["lanes"].shape()))
        return None


@on_kernel
def _cells_read(*, kernel: Any) -> int:
    return sum(math.prod(box_shape(tap)) for taps in kernel.taps for tap in taps)


def _on_grid(kind: str, shape: Sequence[int]) -> Work:
    return Work(f"{kind} on {'1 or 2' if len(shape) < 3 else '3 or more'} axes", math.prod(shape))


def least_sizes(gains: Iterable[tuple[Work, float]]) -> dict[str, int]:
    """For each kind, the least size that was timed from which on Triton always won."""
    found: dict[str, int] = {}
    gains = list(gains)
    losses = [work for work, gain in gains if not gain >= _LEAST_GAIN]
    for work, _ in sorted(gains, reverse=True):
        if not any(lost.kind == work.kind and lost.size >= work.size for lost in losses):
            found[work.kind] = work.size
    return found


def path_for(card: str) -> pathlib.Path:
    folder = os.environ.get("JAXSTENCIL_GPU_RECORDS") or pathlib.Path(__file__).with_name("cards")
    return pathlib.Path(folder, f"{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json")


def save(card: str, sizes: Mapping[str, int]) -> pathlib.Path:
    record = {"card": card, "triton": _triton_version(), "least sizes": sizes}
    (path := path_for(card)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
    _read.cache_clear()
    return path


def favours_triton(name: str, arrays: Sequence[Any], params: Mapping[str, Any]) -> bool:
    if not (sizes := _of_this_card()) or (work := Work.of(name, arrays, params)) is None:
        return False
    return work.size >= sizes.get(work.kind, math.inf)


def favours_lifting() -> bool:
    return any(kind.startswith(tuple(_LIFTED.values())) for kind in _of_this_card())


def card() -> str | None:
    try:
        return jax.local_devices(backend="cuda")[0].device_kind
    except RuntimeError:
        return None


def _of_this_card() -> dict[str, int]:
    return _read(path_for(name)) if (name := card()) else {}


@functools.cache
def _read(path: pathlib.Path) -> dict[str, int]:
    """Another Triton makes other code, of which the run showed nothing."""
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_text())
        sizes = {kind: int(size) for kind, size in record["least sizes"].items()}
        return sizes if record["triton"] == _triton_version() else {}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a record that `python -m benchmarks.gpu` wrote ({error!r}). Run that "
            "again, or delete the file."
        ) from None


def _triton_version() -> str | None:
    return next((x.version for x in importlib.metadata.distributions(name="triton")), None)
