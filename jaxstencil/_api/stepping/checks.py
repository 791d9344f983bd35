"""Checks the arguments of `iterate` and `scan`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.checks import static_int
from jaxstencil._api.arguments.convert import as_arrays
from jaxstencil._base.sizes import comparable

MOST_STEPS = 2**31 - 1


def arrays(tree: Any, name: str) -> Any:
    try:
        return jax.tree.map(jnp.asarray, as_arrays(tree, name))
    except TypeError as error:
        raise TypeError(f"{error} Let the step close over anything else.") from None


def step_count(steps: Any) -> Any:
    """A Python int, or a traced int32 that is not negative."""
    if jax.export.is_symbolic_dim(steps):
        steps = jnp.asarray(steps)
    if not isinstance(steps, jax.core.Tracer):
        return _count(steps, "steps", 0)
    if steps.shape or not jnp.issubdtype(steps.dtype, jnp.integer):
        raise TypeError(f"steps must be one integer, got {jax.typeof(steps).str_short()}.")
    return jnp.clip(steps, 0, min(MOST_STEPS, np.iinfo(steps.dtype).max)).astype(jnp.int32)


def checkpoint_count(checkpoints: Any) -> int | None:
    return None if checkpoints is None else _count(checkpoints, "checkpoints", 1)


def scan_length(xs: Any, length: Any) -> int:
    lengths = {} if length is None else {"length": _count(length, "length", 0)}
    for path, leaf in jax.tree.leaves_with_path(xs):
        name = f"xs{jax.tree_util.keystr(path)}"
        if not leaf.shape:
            raise ValueError(f"{name} is a scalar, but needs a leading axis with a row per step.")
        lengths[f"len({name})"] = _count(leaf.shape[0], f"len({name})", 0)
    if not lengths:
        raise ValueError("scan needs xs or length, to know how many steps to take.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} is {size}" for name, size in lengths.items())
        raise ValueError(f"The numbers of steps disagree: {listed}. Make them equal.")
    return next(iter(lengths.values()))


def pair(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(
            f"step(state, x) must return a pair (state, y), got {jax.tree.structure(returned)}. "
            "Return (state, None) if there is no output, or use iterate."
        )
    return returned[0], returned[1]


def same_type(state: Any, following: Any, name: str) -> None:
    expected: Any = jax.tree.structure(state)
    if expected != jax.tree.structure(following):
        raise TypeError(
            f"{name} has structure {jax.tree.structure(following)}, but state has "
            f"{expected}. Return the next state in the same structure."
        )
    for (path, old), new in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(following)):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            fix = _fix(old.shape, new.shape)
            if (old.dtype, new.dtype) == (bool, np.int32):
                fix += " In a kernel, `+` counts bools, and `|` is their or."
            raise TypeError(
                f"state{jax.tree_util.keystr(path)} is {old.dtype}{list(old.shape)}, but the step "
                f"makes it {new.dtype}{list(new.shape)}. {fix}"
            )


def _fix(old: tuple[int, ...], new: tuple[int, ...]) -> str:
    if old == new:
        return "Cast the initial state, or the step's result."
    if len(new) > len(old) and new[: len(old)] == old:
        return (
            "A kernel that returns an array adds its axes at the end, even where `axes=` leaves "
            "a batch axis of that length. To mix channels, pass each as an array of its own."
        )
    if len(new) == len(old) and all(comparable(a) <= comparable(b) for a, b in zip(new, old)):
        return "Keep its shape: boundary='valid' and stride change it."
    return "Keep its shape, or give the initial state the shape that the step broadcasts it to."


def _count(value: Any, name: str, least: int) -> int:
    is_symbolic = least == 0 and jax.export.is_symbolic_dim(value)
    return value if is_symbolic else static_int(value, name, least, MOST_STEPS)
