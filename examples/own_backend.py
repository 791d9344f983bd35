"""A complete back end from outside the package: it writes C, and XLA calls the compiled code.

Importing this registers the name "own". It needs a C compiler, `cc` or the one in `CC`. Run it to
check the back end. It is a plain loop nest on one thread, so it is for reading, and is not fast.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import pathlib
import subprocess
import tempfile

import jax
import numpy as np
from jax import lax

from jaxstencil import extend

NAME = "own"

# XLA first calls a handler to ask which version of its interface that was built for.
SOURCE = """
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include "xla/ffi/api/c_api.h"

#define DATA(buffers, i) ((XLA_FFI_Buffer*)frame->buffers.buffers[i])->data
#define BITS(from, to, x) ((union {{ from given; to wanted; }}){{x}}).wanted

XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {{
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {{
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){{
        XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}};
    metadata->traits = 0;
    return NULL;
  }}
{}
  return NULL;
}}
"""


def c_type(dtype):
    return {"bool": "bool", "float32": "float", "float64": "double"}.get(dtype.name, f"{dtype}_t")


def unsigned(dtype):
    return np.dtype(f"u{dtype.itemsize}")


@dataclasses.dataclass
class Writer:
    """An `extend.Emitter`. Each of its values is the name of a C variable."""

    dtypes: list
    lines: list = dataclasses.field(default_factory=list)

    def variable(self, dtype, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{c_type(dtype)} {name} = {expression};")
        return name

    @contextlib.contextmanager
    def block(self, head):
        self.lines.append(head + " {")
        yield
        self.lines.append("}")

    def constant(self, value):
        word = unsigned(value.dtype)
        bits = f"{c_type(word)}, {c_type(value.dtype)}, {value.view(word)}u"
        return self.variable(value.dtype, f"BITS({bits})")

    def apply(self, operation, operands):
        return self.variable(operation.dtype, operation.rule(operation, *operands))

    def load(self, array, index):
        return self.variable(self.dtypes[array], f"a{array}[{index}]")

    def store(self, array, index, value):
        self.lines.append(f"a{array}[{index}] = {value};")

    def loop(self, loop):
        state = list(map(self.variable, loop.dtypes, loop.initial))
        with self.block("for (;;)"):
            # Copies, since the next state may be made of this one in another order.
            running = loop.test(list(map(self.variable, loop.dtypes, state)))
            self.lines.append(f"if (!{running}) break;")
            following = loop.step()
            self.lines += [f"{name} = {new};" for name, new in zip(state, following)]
        return state


def source_of(program):
    writer = Writer([x.dtype for x in program.arrays])
    for i, dtype in enumerate(writer.dtypes):
        place = f"DATA({'rets' if i < program.written else 'args'}, {i})"
        writer.lines.append(f"{c_type(dtype)}* a{i} = {place};")
    cell = [f"i{axis}" for axis in range(len(program.shape))]
    with contextlib.ExitStack() as nest:
        for i, size, order in zip(cell, program.shape, program.order):
            trips = f"{size - 1}; {i} >= 0; {i}--" if order < 0 else f"0; {i} < {size}; {i}++"
            nest.enter_context(writer.block(f"for (int32_t {i} = {trips})"))
        program.emit(writer, cell)
    return SOURCE.format("\n".join(writer.lines))


@functools.cache
def target_of(source):
    """Compiles C, and tells XLA of it. Named by its hash, it suits JAX's persistent cache."""
    name = f"{NAME}_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    with tempfile.TemporaryDirectory() as folder:
        library = pathlib.Path(folder, f"{name}.so")
        # Integers wrap around, and a product is rounded before it is added, as in NumPy.
        command = [os.environ.get("CC", "cc"), "-O1", "-fwrapv", "-ffp-contract=off", "-w", "-xc"]
        command += [f"-I{jax.ffi.include_dir()}", "-shared", "-fPIC", "-o", library, "-", "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        handler = ctypes.CDLL(library).handler
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def run_in_c(primitive, *arrays, **params):
    program = extend.Program(extend.describe(primitive, *arrays, **params), arrays, NAME)
    written = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.arrays[: program.written]]
    in_place = {i: i for i in range(program.written)}
    call = jax.ffi.ffi_call(target_of(source_of(program)), written, input_output_aliases=in_place)
    return program.finish(call(*program.arrays))


# `fuse`, `iterate` and `scan` need nothing more: their stages arrive as stencils.
for primitive in (
    extend.as_strided_p,
    extend.masked_while_p,
    extend.ring_insert_p,
    extend.scan_along_axis_p,
    extend.stencil_p,
    extend.sweep_p,
):
    extend.register_lowering(
        primitive, NAME, functools.partial(run_in_c, primitive), platforms="cpu"
    )


# Each operation gives a C expression. Where C leaves a result undefined, it is XLA's.


def template(text, op, *operands):
    return text.format(*operands)


def library_function(name, op, *operands, **params):
    return f"{name}{'f' * (op.dtype == np.float32)}({', '.join(operands)})"


def absolute(op, x):
    return library_function("fabs", op, x) if op.dtype.kind == "f" else f"{x} < 0 ? -{x} : {x}"


def extreme(relation, op, x, y):
    """A NaN wins, and 0 is greater than -0."""
    tie = f"{x} == {y} && !signbit({x}) {relation} !signbit({y})" if op.dtype.kind == "f" else 0
    return f"{x} {relation} {y} || {x} != {x} || ({tie}) ? {x} : {y}"


def quotient(op, x, y):
    if op.dtype.kind == "f":
        return f"{x} / {y}"
    return f"{y} == 0 ? -1 : {int(op.dtype.kind == 'i')} && {y} == -1 ? -{x} : {x} / {y}"


def remainder(op, x, y):
    if op.dtype.kind == "f":
        return library_function("fmod", op, x, y)
    return f"{y} == 0 ? {x} : {int(op.dtype.kind == 'i')} && {y} == -1 ? 0 : {x} % {y}"


def shift(sign, kind, op, x, count):
    bits, word = 8 * op.dtype.itemsize, c_type(unsigned(op.dtype))
    x = f"({c_type(np.dtype(f'{kind}{op.dtype.itemsize}'))}){x}"
    beyond = f"{x} >> {bits - 1}" if kind == "i" else "0"
    return f"({word}){count} < {bits} ? {x} {sign} {count} : {beyond}"


def convert(op, x):
    if op.operand_dtypes[0].kind != "f" or op.dtype.kind not in "iu":
        return x
    info, cast = np.iinfo(op.dtype), f"({c_type(op.dtype)})"
    low = f"{x} <= {info.min}.0 ? {cast}{info.min % 2**64}u"
    high = f"{x} >= {info.max + 1}.0 ? {cast}{info.max}u"
    return f"{x} != {x} ? 0 : {low} : {high} : {cast}{x}"


def bitcast(op, x):
    return f"BITS({c_type(*op.operand_dtypes)}, {c_type(op.dtype)}, {x})"


def leading_zeros(op, x):
    bits = 8 * op.dtype.itemsize
    return f"{x} ? __builtin_clzll(({c_type(unsigned(op.dtype))}){x}) - {64 - bits} : {bits}"


OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1
    floor fma lgamma log log1p nextafter pow sin sinh sqrt tan tanh"""
RULES = {
    **{name: functools.partial(template, f"{{}} {sign} {{}}") for name, sign in OPERATORS.items()},
    **{name: functools.partial(library_function, name) for name in FUNCTIONS.split()},
    "abs": absolute,
    "bitcast_convert_type": bitcast,
    "clz": leading_zeros,
    "convert_element_type": convert,
    "div": quotient,
    "max": functools.partial(extreme, ">"),
    "min": functools.partial(extreme, "<"),
    "neg": functools.partial(template, "-{}"),
    "not": lambda op, x: f"!{x}" if op.dtype == bool else f"~{x}",
    "population_count": lambda op, x: f"__builtin_popcountll(({c_type(unsigned(op.dtype))}){x})",
    "rem": remainder,
    "select_n": functools.partial(template, "{0} ? {2} : {1}"),
    "shift_left": functools.partial(shift, "<<", "u"),
    "shift_right_arithmetic": functools.partial(shift, ">>", "i"),
    "shift_right_logical": functools.partial(shift, ">>", "u"),
}
for name, rule in RULES.items():
    if hasattr(lax, f"{name}_p"):  # An older JAX has no `fma`.
        extend.register_op(NAME, getattr(lax, f"{name}_p"), rule)


if __name__ == "__main__":
    print("Declined:", extend.check_backend(NAME) or "nothing")
