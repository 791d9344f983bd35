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

from jaxstencil._base.unsupported import Unavailable
from jaxstencil.lowering.llvm import host, launcher

HANDLER = "handler"

# XLA cannot forget a target, so its code stays for the life of the process.
_registered: set[str] = set()
_lock = threading.RLock()


def register(module: ir.Module) -> str:
    """The name of a target that runs this module's handler.

    The name is a hash of the code, so a program from JAX's persistent cache finds the right one.
    """
    text, target = str(module), host.target()
    name = "jaxstencil_" + hashlib.sha256(f"{target}{text}".encode()).hexdigest()[:32]
    if name not in _registered:
        _without_interruption(functools.partial(_register, text, target, name))
    return name


def _register(text: str, target: host.Target, name: str) -> None:
    with _lock:
        if name in _registered:
            return
        try:
            _load_launcher()
            address = load(text, target, HANDLER, name)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        except Exception as error:
            raise Unavailable(f"its code could not be built or loaded ({error!r})") from error
        _registered.add(name)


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
def _load_launcher() -> None:
    load(str(launcher.build()), host.Target("", "", 128), launcher.NAME, launcher.NAME)


def load(text: str, target: host.Target, function: str, name: str) -> int:
    """The address of a module's one exported function, under a `name` that is not yet taken."""
    code, engine = _object_code(text, target, function, name), _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def _object_code(text: str, target: host.Target, function: str, name: str) -> bytes:
    machine = _machine(target)
    # A context of its own lets the module's types and constants be freed with it.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.get_function(function).name = name
        module.verify()
        _optimize(module, machine)
        _check_calls(module)
        if directory := os.environ.get("JAXSTENCIL_DUMP_TO"):
            pathlib.Path(directory).mkdir(parents=True, exist_ok=True)
            pathlib.Path(directory, f"{name}.ll").write_text(str(module))
            with module.clone() as copy:
                pathlib.Path(directory, f"{name}.s").write_text(machine.emit_assembly(copy))
        return machine.emit_object(module)


def _check_calls(module: Any) -> None:
    """The engine reports no missing symbol, and the code would crash at the call."""
    process = ctypes.CDLL(None)
    for name in [function.name for function in module.functions if function.is_declaration]:
        if not (name.startswith("llvm.") or name == launcher.NAME or hasattr(process, name)):
            raise OSError(f"this process has no function called {name}")


def _optimize(module: Any, machine: Any) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_pass_builder(machine, options) as passes:
            merging = llvm.create_new_module_pass_manager()
            merging.add_merge_functions_pass()
            _run(merging, module, passes)
        with llvm.create_pass_builder(machine, options) as passes:
            _run(passes.getModulePassManager(), module, passes)


def _run(manager: Any, module: Any, passes: Any) -> None:
    with manager:
        manager.run(module, passes)
        # llvmlite's `close` reaches a base class's empty `_dispose`, and leaks the passes.
        if dispose := getattr(llvm.newpassmanagers.NewPassManager, "_dispose", None):
            dispose(manager)
            manager.detach()


def _new_machine(target: host.Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The engine may load an object's code and its constants far apart, which `jit` allows for.
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    """MCJIT, since llvmlite calls its ORC interface experimental, and skips the tests of it."""
    llvm.check_jit_execution()
    machine, empty = _new_machine(host.Target("", "", 128)), llvm.parse_assembly("")
    empty.triple = machine.triple
    engine = llvm.create_mcjit_compiler(empty, machine)
    # XLA's threads may still be running its code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
