"""Hands a generated function to jax-triton. Every difference between its versions is here."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from jax.extend import core
from jax.interpreters import mlir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.language.extra.cuda import libdevice

from jaxstencil.lowering.triton.function import LANGUAGE_LOCK, Launch

_IS_BEFORE_0_4 = "out_type" not in inspect.signature(jax_triton.triton_call).parameters
# Newer Tritons default to a PTX that CUDA 13.0 cannot read.
_PTX_VERSIONS = {**dict.fromkeys((75, 80, 86, 87, 89, 90, 100, 120), 87), 103: 88, 110: 90, 121: 88}

# jax-triton compiles while it lowers, so the lock has to be taken in a lowering rule.
_launch_p = core.Primitive("jaxstencil_triton_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(
    lambda *_, launch: [jax.core.ShapedArray(x.shape, x.dtype) for x in launch.results]
)


def call(launch: Launch, operands: Sequence[Any]) -> Sequence[Any]:
    return _launch_p.bind(*operands, launch=launch)


def compute_capability() -> int:
    """That of the first card, unless the environment names another. With no card, an H100's."""
    if named := os.environ.get("JAXSTENCIL_COMPUTE_CAPABILITY"):
        return int(named.replace(".", ""))
    try:
        return int(jax.local_devices(backend="cuda")[0].compute_capability.replace(".", ""))
    except RuntimeError:
        return 90


def _lower(ctx: Any, *operands: Any, launch: Launch) -> Any:
    capability = compute_capability()
    # Triton's default has libdevice flush subnormal numbers to zero, which XLA does not.
    options: dict[str, Any] = {
        "enable_fp_fusion": launch.fuses_products,
        "enable_reflect_ftz": False,
    }
    if capability in _PTX_VERSIONS:
        options["ptx_version"] = _PTX_VERSIONS[capability]
    common = {
        "name": launch.name,
        "grid": (launch.programs,),
        "num_warps": launch.warps,
        "compute_capability": capability,
    }
    lower = _lower_before_0_4 if _IS_BEFORE_0_4 else _lower_since_0_4
    with LANGUAGE_LOCK:
        return lower(ctx, operands, launch, options, **common)


def _lower_since_0_4(
    ctx: Any, operands: Sequence[Any], launch: Launch, options: dict[str, Any], **common: Any
) -> Any:
    call = functools.partial(
        jax_triton.triton_call,
        kernel=_jitted(launch.name, launch.source()),
        out_type=launch.results,
        input_output_aliases=dict(launch.aliases),
        backend_options=options,
        **common,
    )
    with warnings.catch_warnings():
        # Its replacement, `jax.Ref`, is not in jax-triton 0.3.
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)


def _lower_before_0_4(
    ctx: Any, operands: Sequence[Any], launch: Launch, options: dict[str, Any], **common: Any
) -> Any:
    """Its `triton_call` passes no options on, but its lowering rule takes the compiler to use.

    That is version 0.3.1 alone, which is the last for Python 3.11.
    """

    class Compiler(CUDABackend):
        def parse_options(self, given: dict[str, Any]) -> Any:
            return super().parse_options(given | options)

    return jax_triton.triton_lib.triton_kernel_call_lowering(
        lambda device, capability: Compiler(GPUTarget("cuda", capability, 32)),
        ctx,
        *operands,
        fn=_jitted(launch.name, launch.source(aliased_parameters=True)),
        scalar_args=(),
        custom_call_target_name="triton_kernel_call",
        out_shapes=launch.results,
        num_stages=None,
        num_ctas=1,
        enable_fp_fusion=launch.fuses_products,
        input_output_aliases=launch.aliases,
        zeroed_outputs=(),
        debug=False,
        serialized_metadata=b"",
        **common,
    )


@functools.lru_cache(maxsize=256)
def _jitted(name: str, source: str) -> Any:
    """Triton reads a function's text through `linecache`, once, so no file is needed."""
    filename = f"<{name}>"
    namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, filename, "exec"), namespace)
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    try:
        return triton.jit(namespace[name])
    finally:
        del linecache.cache[filename]


mlir.register_lowering(_launch_p, _lower, platform="cuda")
