"""The scalar operations of the LLVM back end, with XLA's results for every input.

LLVM leaves division by zero, long shifts and casts out of range undefined, so those are guarded.
"""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from jaxstencil._base import compat
from jaxstencil._compiler.parts import half
from jaxstencil._compiler.scalar import elementary
from jaxstencil._ir.tables import STAND_INS, add_op
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.builder import I1, I32, scalar_type
from jaxstencil.lowering.llvm.emit import Site

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_C_FUNCTIONS = "acos acosh asin asinh atan atan2 atanh cbrt erf erfc lgamma nextafter"


def _arithmetic(name: str, site: Site, *operands: Any) -> Any:
    return getattr(site.builder, f"f{name}" if site.dtype.kind == "f" else name)(*operands)


def _bitwise(name: str, site: Site, x: Any, y: Any) -> Any:
    return getattr(site.builder, name)(x, y)


def _neg(site: Site, x: Any) -> Any:
    return site.builder.fneg(x) if site.dtype.kind == "f" else site.builder.sub(site.constant(0), x)


def _abs(site: Site, x: Any) -> Any:
    if site.dtype.kind == "f":
        return site.intrinsic("fabs", x)
    return site.intrinsic("abs", x, I1(0)) if site.dtype.kind == "i" else x


def _extreme(name: str, site: Site, x: Any, y: Any) -> Any:
    by_kind = {"f": f"{name}imum", "i": f"s{name}"}
    return site.intrinsic(by_kind.get(site.dtype.kind, f"u{name}"), x, y)


def _divide(name: str, site: Site, x: Any, y: Any) -> Any:
    code, kind = site.builder, site.dtype.kind
    if kind == "f":
        return _arithmetic(name, site, x, y)
    is_zero = unsafe = code.icmp_signed("==", y, site.constant(0))
    if kind == "i":
        is_least = code.icmp_signed("==", x, site.constant(np.iinfo(site.dtype).min))
        unsafe = code.or_(unsafe, code.and_(is_least, code.icmp_signed("==", y, site.constant(-1))))
    instruction = getattr(code, ("s" if kind == "i" else "u") + name)
    result = instruction(x, code.select(unsafe, site.constant(1), y))
    return code.select(is_zero, x if name == "rem" else code.filled(x.type, -1), result)


def _shift(name: str, site: Site, x: Any, count: Any) -> Any:
    code, longest = site.builder, site.constant(8 * site.dtype.itemsize - 1)
    shifted = getattr(code, name)(x, site.intrinsic("umin", count, longest))
    if name == "ashr":
        return shifted
    return code.select(code.icmp_unsigned(">", count, longest), site.constant(0), shifted)


def _compare(relation: str, site: Site, x: Any, y: Any) -> Any:
    code, kind = site.builder, site.operand_dtypes[0].kind
    if kind == "f":
        return (code.fcmp_unordered if relation == "!=" else code.fcmp_ordered)(relation, x, y)
    return (code.icmp_signed if kind == "i" else code.icmp_unsigned)(relation, x, y)


def _convert(site: Site, x: Any) -> Any:
    code, (source,), result = site.builder, site.operand_dtypes, _result_type(site)
    if site.dtype.kind == "b":
        return _compare("!=", site, x, site.constant(0, source))
    if source.kind == "f":
        if site.dtype.kind != "f":
            return _saturate(site, x)
        return (code.fpext if source.itemsize < site.dtype.itemsize else code.fptrunc)(x, result)
    if site.dtype.kind == "f":
        return (code.sitofp if source.kind == "i" else code.uitofp)(x, result)
    if x.type.element.width > result.element.width:
        return code.trunc(x, result)
    return (code.sext if source.kind == "i" else code.zext)(x, result)


def _saturate(site: Site, x: Any) -> Any:
    """LLVM's own saturating cast goes lane by lane on x86."""
    code, (source,), info = site.builder, site.operand_dtypes, np.iinfo(site.dtype)
    result = (code.fptosi if site.dtype.kind == "i" else code.fptoui)(x, _result_type(site))
    for relation, bound, value in (">=", info.max + 1, info.max), ("<=", info.min, info.min):
        beyond = code.fcmp_ordered(relation, x, site.constant(float(bound), source))
        result = code.select(beyond, site.constant(value), result)
    return code.select(code.fcmp_unordered("!=", x, x), site.constant(0), result)


def _result_type(site: Site) -> Any:
    return ir.VectorType(scalar_type(site.dtype), site.lanes)


def _convert_half(primitive: Any, site: Site, x: Any) -> Any:
    # Without the instructions, LLVM would call functions that this process may not have.
    if platform.machine() == "x86_64" and "+f16c" not in host.target().features:
        return site.inline(STAND_INS[primitive.name], x)
    code, halves = site.builder, ir.VectorType(ir.HalfType(), site.lanes)
    if primitive is half.to_f16_p:
        return code.bitcast(code.fptrunc(x, halves), _result_type(site))
    return code.fpext(code.bitcast(x, halves), _result_type(site))


def _c_function(name: str, site: Site, *operands: Any) -> Any:
    """Calls the C library for each lane."""
    code, name = site.builder, name + "f" * (site.dtype.itemsize == 4)
    result = code.variable(operands[0])
    with code.loop(0, site.lanes) as lane:
        index = code.trunc(lane.value, I32)
        scalars = [code.extract_element(operand, index) for operand in operands]
        value = code.external(name, scalars[0].type, *scalars)
        result.set(code.insert_element(result.get(), value, index))
    return result.get()


def _trigonometric(name: str, site: Site, x: Any) -> Any:
    code, limit = site.builder, site.constant(elementary.largest_angle(site.dtype))
    result = code.variable(site.inline(getattr(elementary, name), x))
    is_large = code.fcmp_ordered(">", site.intrinsic("fabs", x), limit)
    with code.when(code.any(is_large), likely=False):
        result.set(code.select(is_large, _c_function(name, site, x), result.get()))
    return result.get()


def _pow(site: Site, x: Any, y: Any) -> Any:
    if site.dtype == np.float32:
        return site.inline(elementary.pow_f32, x, y)
    return _c_function("pow", site, x, y)


_partial = functools.partial
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _partial(_arithmetic, name) for name in ("add", "sub", "mul")},
    **{name: _partial(_divide, name) for name in ("div", "rem")},
    **{name: _partial(_extreme, name) for name in ("max", "min")},
    **{name: _partial(_compare, relation) for name, relation in _RELATIONS.items()},
    **{name: _partial(_trigonometric, name) for name in ("sin", "cos", "tan")},
    **{name: _partial(_c_function, name) for name in _C_FUNCTIONS.split()},
    "abs": _abs,
    "and": _partial(_bitwise, "and_"),
    "bitcast_convert_type": lambda site, x: site.builder.bitcast(x, _result_type(site)),
    "ceil": lambda site, x: site.intrinsic("ceil", x),
    "clz": lambda site, x: site.intrinsic("ctlz", x, I1(0)),
    "convert_element_type": _convert,
    "floor": lambda site, x: site.intrinsic("floor", x),
    "fma": lambda site, *operands: site.intrinsic("fma", *operands),
    "neg": _neg,
    "not": lambda site, x: site.builder.xor(x, site.builder.filled(x.type, -1)),
    "or": _partial(_bitwise, "or_"),
    "population_count": lambda site, x: site.intrinsic("ctpop", x),
    "pow": _pow,
    "select_n": lambda site, which, x, y: site.builder.select(which, y, x),
    "shift_left": _partial(_shift, "shl"),
    "shift_right_arithmetic": _partial(_shift, "ashr"),
    "shift_right_logical": _partial(_shift, "lshr"),
    "sqrt": lambda site, x: site.intrinsic("sqrt", x),
    "xor": _partial(_bitwise, "xor"),
}

for _name, _rule in _RULES.items():
    if (_primitive := compat.jax_primitive(_name)) is not None:
        add_op("llvm", _primitive, _rule)
add_op("llvm", elementary.multiply_add_p, lambda site, *xs: site.intrinsic("fmuladd", *xs))
for _primitive in half.to_f16_p, half.from_f16_p:
    add_op("llvm", _primitive, _partial(_convert_half, _primitive))
