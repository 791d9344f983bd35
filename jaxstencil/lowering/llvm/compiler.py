"""Compiles IR, and registers it with XLA as the target of a custom call."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import pathlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jaxstencil.lowering.llvm import host, launcher

HANDLER = "handler"

# XLA cannot forget a target, so its library, about 55 KB, stays for the life of the process.
_libraries: dict[str, Any] = {}
_lock = threading.RLock()


def register(module: ir.Module) -> str:
    """The name of a target that runs this module's handler.

    The name is a hash of the code, so a program from JAX's persistent cache finds the right one.
    """
    text, target = str(module), host.target()
    name = "jaxstencil_" + hashlib.sha256(f"{target}{text}".encode()).hexdigest()[:32]
    if name not in _libraries:
        _without_interruption(functools.partial(_register, text, target, name))
    return name


def _register(text: str, target: host.Target, name: str) -> None:
    with _lock:
        if name in _libraries:
            return
        library = _link(text, target, name, HANDLER, {launcher.NAME: _launcher()[launcher.NAME]})
        handler = ctypes.cast(library[HANDLER], ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        _libraries[name] = library


def _without_interruption(work: Callable[[], None]) -> None:
    """Python raises KeyboardInterrupt on the main thread only, so the work goes to another.

    Cut short, it would leave its name taken in LLVM or XLA, and fail at every later attempt.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    try:
        future = pool.submit(work)
    except RuntimeError:  # No thread can start while the interpreter exits.
        return work()
    finally:
        pool.shutdown(wait=False)
    future.result()


@functools.cache
def _launcher() -> Any:
    return _link(str(launcher.build()), host.Target("", "", 128), "launcher", launcher.NAME, {})


def _link(
    text: str, target: host.Target, name: str, exported: str, imported: dict[str, int]
) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(_object_code(text, target, name))
    for symbol, address in imported.items():
        builder.import_symbol(symbol, address)
    return _keep_for_ever(builder.add_current_process().export_symbol(exported).link(_jit(), name))


def _object_code(text: str, target: host.Target, name: str) -> bytes:
    machine = _machine(target)
    # A context of its own lets the module's types and constants be freed with it.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimize(module, machine)
        if directory := os.environ.get("JAXSTENCIL_DUMP_TO"):
            pathlib.Path(directory).mkdir(parents=True, exist_ok=True)
            pathlib.Path(directory, f"{name}.ll").write_text(str(module))
            with module.clone() as copy:
                pathlib.Path(directory, f"{name}.s").write_text(machine.emit_assembly(copy))
        return machine.emit_object(module)


def _optimize(module: Any, machine: Any) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with (
            llvm.create_pass_builder(machine, options) as passes,
            passes.getModulePassManager() as manager,
        ):
            manager.run(module, passes)
            # llvmlite's `close` reaches a base class's empty `_dispose`, and leaks the passes.
            if dispose := getattr(llvm.newpassmanagers.NewPassManager, "_dispose", None):
                dispose(manager)
                manager.detach()


@functools.cache
def _machine(target: host.Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _jit() -> Any:
    return _keep_for_ever(llvm.create_lljit_compiler(use_jit_link=True))


def _keep_for_ever(resource: Any) -> Any:
    """XLA's threads may still be running this code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource
