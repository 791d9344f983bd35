"""The native function that every handler calls, to run its tasks on XLA's threads.

    XLA_FFI_Error* launch(frame, task, task_count, scratch_bytes, result_bytes)
    void task(void** buffers, int64 index, void* scratch)

The calling thread takes tasks too, and waits only for tasks that have begun, so a busy or missing
pool cannot stall it. A helper may start after the call has returned. It then finds no task, and
the job that it looks at is freed by whoever lets go of it last.
"""

from __future__ import annotations

import mmap
from typing import Any

from llvmlite import ir

from jaxstencil.lowering.llvm import abi
from jaxstencil.lowering.llvm.builder import I8, I32, I64, POINTER, VOID, Code, Int

NAME = "jaxstencil_launch"

# The counter that every task changes has a cache line of its own.
_JOB = {
    "task": 0,
    "count": 8,
    "scratch_bytes": 16,
    "holders": 24,
    "done": 32,
    "next": 96,
    "buffers": 160,
}
_PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
# One task that needs no more than these takes nothing from the heap, which could cost as much.
_STACK_BUFFERS, _STACK_BYTES = 64, 8192
_NULL = POINTER(None)


def build() -> ir.Module:
    module = ir.Module()
    work, release = _define_work(module), _define_release(module)
    helper = _define_helper(module, work, release)
    code = Code.define(module, NAME, POINTER, [POINTER, POINTER, I64, I64, POINTER])
    frame, task, count, scratch_bytes, result_bytes = code.function.args
    _answer_metadata_query(code, frame)
    arguments, results = (_field(code, frame, "CallFrame", name) for name in ("args", "rets"))
    argument_count, result_count = (
        _get_int(code, _field(code, x, "Args", "size")) for x in (arguments, results)
    )
    buffer_count = argument_count + result_count

    def list_buffers(table: Any) -> None:
        with code.loop(0, argument_count) as i:
            code.store(_data(code, arguments, i), _at(code, table, i * 8))
        with code.loop(0, result_count) as i:
            data = _data(code, results, i)
            code.store(data, _at(code, table, (argument_count + i) * 8))
            _ask_for_huge_pages(code, data, _get_int(code, _at(code, result_bytes, i * 8)))

    fits_stack = (buffer_count <= _STACK_BUFFERS) & (code.int(scratch_bytes) <= _STACK_BYTES)
    with code.when(code.int(count).equals(1) & fits_stack):
        table, scratch = code.stack(POINTER, _STACK_BUFFERS), code.stack(I8, _STACK_BYTES + 64)
        scratch.align = 64
        list_buffers(table)
        _call(code, _at(code, task, 0), VOID, table, I64(0), scratch)
        code.ret(_NULL)
    job = code.external("malloc", POINTER, buffer_count * 8 + _JOB["buffers"])
    scratch = _allocate_scratch(code, code.int(scratch_bytes))
    with code.when(_is_null(code, job) | _is_null(code, scratch), likely=False):
        code.external("free", VOID, job)
        code.external("free", VOID, scratch)
        code.ret(_out_of_memory(code, frame))
    initial = {
        "task": task,
        "count": count,
        "scratch_bytes": scratch_bytes,
        "holders": I64(1),
        "done": I64(0),
        "next": I64(0),
    }
    for name, value in initial.items():
        code.store(value, _at(code, job, _JOB[name]))
    list_buffers(_at(code, job, _JOB["buffers"]))
    with code.when(code.int(count) > 1):
        _schedule_helpers(code, frame, job, helper, code.int(count))
    code.call(work, [job, scratch])
    code.wait_for(_at(code, job, _JOB["done"]), code.int(count))
    code.call(release, [job])
    code.ret(_NULL)
    return module


def _define_work(module: ir.Module) -> ir.Function:
    """Runs tasks until none is left, then frees the scratch memory."""
    code = Code.define(module, "work", VOID, [POINTER, POINTER])
    job, scratch = code.function.args
    with code.forever() as leave_unless:
        index = _fetch_add(code, job, "next", 1)
        leave_unless(index < _get_int(code, _at(code, job, _JOB["count"])))
        task = _get(code, _at(code, job, _JOB["task"]))
        _call(code, task, VOID, _at(code, job, _JOB["buffers"]), index.value, scratch)
        _fetch_add(code, job, "done", 1)
    code.external("free", VOID, scratch)
    code.ret_void()
    return code.function


def _define_release(module: ir.Module) -> ir.Function:
    code = Code.define(module, "release", VOID, [POINTER])
    (job,) = code.function.args
    with code.when(_fetch_add(code, job, "holders", -1).equals(1)):
        code.external("free", VOID, job)
    code.ret_void()
    return code.function


def _define_helper(module: ir.Module, work: ir.Function, release: ir.Function) -> ir.Function:
    code = Code.define(module, "help", VOID, [POINTER])
    (job,) = code.function.args
    scratch = _allocate_scratch(code, _get_int(code, _at(code, job, _JOB["scratch_bytes"])))
    with code.when(~_is_null(code, scratch)):
        code.call(work, [job, scratch])
    code.call(release, [job])
    code.ret_void()
    return code.function


def _answer_metadata_query(code: Code, frame: Any) -> None:
    extension = _get(code, _field(code, frame, "CallFrame", "extension_start"))
    with code.when(~_is_null(code, extension)):
        kind = Int(code, code.load(_field(code, extension, "Extension_Base", "type"), typ=I32))
        with code.when(kind.equals(abi.METADATA_EXTENSION)):
            metadata = _get(code, _field(code, extension, "Metadata_Extension", "metadata"))
            version = _field(code, metadata, "Metadata", "api_version")
            major, minor = abi.version()
            _fill(code, version, "Api_Version", major_version=I32(major), minor_version=I32(minor))
            code.store(I32(0), _field(code, metadata, "Metadata", "traits"))
            code.ret(_NULL)


def _schedule_helpers(code: Code, frame: Any, job: Any, helper: ir.Function, count: Int) -> None:
    context = _get(code, _field(code, frame, "CallFrame", "ctx"))
    threads = code.stack(I64)
    code.store(I64(1), threads)
    _succeeds(
        code,
        frame,
        _call_api(code, frame, "ThreadPool_NumThreads", ctx=context, num_threads=threads),
    )
    with code.loop(1, _get_int(code, threads).min(count)):
        _fetch_add(code, job, "holders", 1)
        error = _call_api(code, frame, "ThreadPool_Schedule", ctx=context, task=helper, data=job)
        with code.when(~_succeeds(code, frame, error)):
            _fetch_add(code, job, "holders", -1)


def _ask_for_huge_pages(code: Code, data: Any, size: Int) -> None:
    """Page faults on a new result cost more than most kernels do. NumPy asks for these too."""
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is None:
        return
    with code.when(size >= HUGE_PAGE):
        # With the pages at its ends, so that arrays which lie side by side can share a huge one.
        before = code.int(code.ptrtoint(data, I64)) & (_PAGE - 1)
        code.external("madvise", I32, _at(code, data, 0 - before), size + before, I32(advice))


def _allocate_scratch(code: Code, size: Int) -> Any:
    return code.external("aligned_alloc", POINTER, I64(64), (size + 64) & -64)


def _out_of_memory(code: Code, frame: Any) -> Any:
    text = bytearray(b"jaxstencil could not allocate scratch memory\0")
    message = ir.GlobalVariable(code.module, ir.ArrayType(I8, len(text)), "out_of_memory")
    message.initializer, message.linkage, message.global_constant = (
        message.value_type(text),
        "private",
        True,
    )
    return _call_api(code, frame, "Error_Create", message=message, errc=I32(abi.RESOURCE_EXHAUSTED))


def _succeeds(code: Code, frame: Any, error: Any) -> Int:
    with code.when(~_is_null(code, error), likely=False):
        _call_api(code, frame, "Error_Destroy", returns=VOID, error=error)
    return _is_null(code, error)


def _call_api(code: Code, frame: Any, name: str, returns: ir.Type = POINTER, **members: Any) -> Any:
    arguments = code.stack(I64, len(abi.LAYOUT[f"{name}_Args"]))
    _fill(code, arguments, f"{name}_Args", **members)
    api = _get(code, _field(code, frame, "CallFrame", "api"))
    return _call(code, _get(code, _at(code, api, abi.FUNCTIONS[name])), returns, arguments)


def _fill(code: Code, pointer: Any, struct: str, **members: Any) -> None:
    last = list(members.values())[-1]
    size = max(abi.LAYOUT[struct].values()) + (4 if last.type == I32 else 8)
    for name, value in {"struct_size": I64(size), "extension_start": _NULL, **members}.items():
        code.store(value, _field(code, pointer, struct, name))


def _call(code: Code, address: Any, returns: ir.Type, *arguments: Any) -> Any:
    # llvmlite takes a callee's signature from its typed pointer, which LLVM reads as a plain one.
    address.type = ir.FunctionType(returns, [argument.type for argument in arguments]).as_pointer()
    return code.call(address, arguments)


def _data(code: Code, buffers: Any, index: Int) -> Any:
    buffer = _get(code, _at(code, _get(code, _field(code, buffers, "Args", "args")), index * 8))
    return _get(code, _field(code, buffer, "Buffer", "data"))


def _fetch_add(code: Code, job: Any, member: str, amount: int) -> Int:
    return code.fetch_add(_at(code, job, _JOB[member]), amount)


def _field(code: Code, pointer: Any, struct: str, member: str) -> Any:
    return _at(code, pointer, abi.LAYOUT[struct][member])


def _at(code: Code, pointer: Any, offset: Int | int) -> Any:
    return code.gep(pointer, [code.int(offset).value], source_etype=I8)


def _get(code: Code, address: Any) -> Any:
    return code.load(address, typ=POINTER)


def _get_int(code: Code, address: Any) -> Int:
    return code.int(code.load(address, typ=I64))


def _is_null(code: Code, pointer: Any) -> Int:
    return Int(code, code.icmp_unsigned("==", pointer, _NULL))
