"""The parts of XLA's foreign function interface that the launcher uses.

Structures in that interface only grow at the end. So a header whose structures begin with the
members listed here has these offsets, and any other header turns this back end off.
"""

from __future__ import annotations

import functools
import pathlib
import re
import sys

import jax

from jaxstencil._base.unsupported import Unavailable

_HEAD = {"struct_size": 0, "extension_start": 8}

# The leading members of `XLA_FFI_<name>`, with their offsets in bytes on a 64-bit machine.
LAYOUT: dict[str, dict[str, int]] = {
    "Extension_Base": {"struct_size": 0, "type": 8, "next": 16},
    "Api_Version": {**_HEAD, "major_version": 16, "minor_version": 20},
    "Metadata": {"struct_size": 0, "api_version": 8, "traits": 32},
    "Metadata_Extension": {"extension_base": 0, "metadata": 24},
    "Buffer": {**_HEAD, "dtype": 16, "data": 24},
    "Args": {**_HEAD, "size": 16, "types": 24, "args": 32},
    "Rets": {**_HEAD, "size": 16, "types": 24, "rets": 32},
    "CallFrame": {**_HEAD, "api": 16, "ctx": 24, "stage": 32, "args": 40, "rets": 80},
    "Error_Create_Args": {**_HEAD, "message": 16, "errc": 24},
    "Error_Destroy_Args": {**_HEAD, "error": 16},
    "ThreadPool_Schedule_Args": {**_HEAD, "ctx": 16, "task": 24, "data": 32},
    "ThreadPool_NumThreads_Args": {**_HEAD, "ctx": 16, "num_threads": 24},
}
# The functions that are called, as `XLA_FFI_<name>`, with their offsets in `XLA_FFI_Api`.
FUNCTIONS = {
    "Error_Create": 48,
    "Error_Destroy": 64,
    "ThreadPool_Schedule": 136,
    "ThreadPool_NumThreads": 144,
}
_FIRST_FUNCTION = FUNCTIONS["Error_Create"]
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8


def header_path() -> pathlib.Path:
    return pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"


@functools.cache
def version() -> tuple[int, int]:
    """The interface's version. Raises `Unavailable` if its layout is not the one above."""
    if sys.platform == "win32" or sys.maxsize < 2**32:
        raise Unavailable("it needs a 64-bit Linux or macOS")
    try:
        return parse(header_path().read_text())
    except OSError as error:
        raise Unavailable(f"XLA's FFI header cannot be read ({error})") from None


def parse(header: str) -> tuple[int, int]:
    # Later versions renamed this structure, and kept its layout.
    header = re.sub(r"//.*", "", header).replace("InternalExtension", "Extension_Base")
    numbers = [int(n) for n in re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)]
    bodies = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", header, re.DOTALL))
    members = {name: re.findall(r"(\w+)\)?;", body) for name, body in bodies.items()}
    expected = {name: list(layout) for name, layout in LAYOUT.items()}
    expected["Api"] = [*_HEAD, "api_version", "internal_api"]
    functions = members.get("Api", [])[len(expected["Api"]) :]
    offsets = {name: _FIRST_FUNCTION + 8 * i for i, name in enumerate(functions)}
    is_known = (
        len(numbers) == 2
        and numbers[0] == 0
        and all(
            members.get(name, [])[: len(leading)] == leading for name, leading in expected.items()
        )
        and all(offsets.get(f"XLA_FFI_{name}") == offset for name, offset in FUNCTIONS.items())
    )
    if not is_known:
        raise Unavailable("this jaxlib's foreign function interface has an unknown layout")
    return numbers[0], numbers[1]
