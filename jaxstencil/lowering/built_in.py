"""Registers the package's own rules, whose modules are imported on first use.

So llvmlite and Triton are loaded only by a call that runs on them.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from jax.extend import core

from jaxstencil._base.unsupported import Unavailable
from jaxstencil.lowering.registry import inherit, register_lowering


def register_xla(primitive: core.Primitive, module: str, name: str = "lower") -> None:
    def rule(*arrays: Any, **params: Any) -> Any:
        imported = importlib.import_module(f"jaxstencil.lowering.xla.{module}")
        return getattr(imported, name)(*arrays, **params)

    register_lowering(primitive, "xla", rule)


def register_llvm(primitive: core.Primitive, module: str, name: str = "lower") -> None:
    rule = lambda *arrays, **params: from_llvm(module, name)(*arrays, **params)
    register_lowering(primitive, "llvm", rule, platforms="cpu")


def from_llvm(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"jaxstencil.lowering.llvm.{module}"), name)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"llvmlite could not be loaded ({error!r})") from error


def register_triton(primitive: core.Primitive, module: str, name: str = "lower") -> None:
    """Register `name(*arrays, interpret, **params)` from `module`, compiled and interpreted."""

    def rule(*arrays: Any, **params: Any) -> Any:
        imported = importlib.import_module(f"jaxstencil.lowering.triton.{module}")
        return getattr(imported, name)(*arrays, **params)

    compiled, interpreted = (functools.partial(rule, interpret=flag) for flag in (False, True))
    register_lowering(primitive, "triton", compiled, platforms="cuda")
    register_lowering(primitive, "triton_interpreter", interpreted)


def register_stages(primitive: core.Primitive, stencil_p: core.Primitive, name: str) -> None:
    """An added back end runs it as stencils, through the function `name` of `lifted`."""

    def rule(backend: str, stencil_rule: Any, *arrays: Any, **params: Any) -> Any:
        lifted = importlib.import_module("jaxstencil.lowering.lifted")
        return getattr(lifted, name)(
            lifted.stage_by_stage(backend, stencil_rule), *arrays, **params
        )

    inherit(primitive, stencil_p, rule)
