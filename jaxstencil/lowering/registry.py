"""Which back ends lower which primitives, and the choice between them."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxstencil._base import compat, meshes
from jaxstencil._base.unsupported import Unavailable, Unsupported
from jaxstencil._ir import jaxprs
from jaxstencil._ir.placement import backend_name
from jaxstencil.lowering import records

Rule = Callable[..., Any]

BUILT_IN = ("xla", "llvm", "triton", "triton_interpreter")
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

INSTALL_TRITON = (
    "To install Triton, run `pip install jax-triton triton 'jax[cuda13]'`, which gives what the "
    "extra jaxstencil[triton] asks for"
)
_OFF_PLATFORM_HINTS = {
    "triton": f". {INSTALL_TRITON}; backend='triton_interpreter' runs the same code with no GPU"
}


@dataclasses.dataclass(frozen=True)
class _Lowering:
    rule: Rule
    platforms: tuple[str, ...] | None


_lowerings: dict[core.Primitive, dict[str, _Lowering]] = {}
_heirs: dict[core.Primitive, tuple[core.Primitive, Rule]] = {}
_spreaders: dict[core.Primitive, Rule] = {}
_warned_of: set[str] = set()
_notes: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)
_reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar(
    "reports", default=None
)
_has_fallback = contextvars.ContextVar("has_fallback", default=False)


def register_lowering(
    primitive: core.Primitive,
    backend: str,
    rule: Rule,
    *,
    platforms: str | Iterable[str] | None = None,
) -> None:
    """Make `backend` run `primitive` as `rule(*arrays, **params)`, which is traceable JAX.

    `platforms` limits it to some of "cpu", "cuda", "rocm" and "tpu".
    """
    _table(primitive)
    table = _lowerings[primitive]
    if not isinstance(backend, str) or backend in ("", "auto"):
        raise ValueError(f"backend must be a name other than 'auto', got {backend!r}.")
    if not callable(rule):
        raise TypeError(f"rule must be a function of (*arrays, **params), got {rule!r}.")
    if backend in table:
        raise ValueError(
            f"{primitive.name} already has a lowering for backend {backend!r}. Register under a "
            "new name, and use get_lowering to delegate to this one."
        )
    names = None
    if platforms is not None:
        names = (platforms,) if isinstance(platforms, str) else tuple(platforms)
        if not names or not set(names) <= set(_PLATFORMS):
            raise ValueError(f"platforms must be among {_PLATFORMS}, got {platforms!r}.")
    table[backend] = _Lowering(rule, names)


def inherit(primitive: core.Primitive, source: core.Primitive, rule: Rule) -> None:
    """A back end with a rule for `source` alone runs `primitive` as this `rule` does.

    It is called as `rule(backend, source_rule, *arrays, **params)`.
    """
    _heirs[primitive] = source, rule


def get_lowering(primitive: core.Primitive, backend: str) -> Rule:
    """The rule with which `backend` runs `primitive`."""
    if backend not in _table(primitive):
        raise ValueError(_unknown_backend(primitive, backend, ()))
    return _table(primitive)[backend].rule


def check_backend_name(primitive: core.Primitive, backend: str) -> None:
    if backend != "auto" and not (isinstance(backend, str) and backend in _table(primitive)):
        raise ValueError(_unknown_backend(primitive, backend, ("auto",)))


def is_ours(primitive: core.Primitive) -> bool:
    return primitive in _lowerings


def backends_of(primitive: core.Primitive) -> tuple[str, ...]:
    return tuple(_table(primitive))


def added_backends() -> set[str]:
    return {name for table in _lowerings.values() for name in table}.difference(BUILT_IN)


def define_primitive(name: str, *, multiple_results: bool = True) -> core.Primitive:
    """A primitive that runs, eagerly or compiled, on the back end in its `backend` parameter.

    Its other parameters must be hashable, and are passed on to the back end's rule.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = multiple_results
    _lowerings[primitive] = {}

    @functools.lru_cache(maxsize=64)
    def compiled(**params: Any) -> Callable[..., Any]:
        return compat.jit_of_primitive(primitive, params)

    def run_eagerly(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)

    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, functools.partial(_lower, primitive, "other"))
    for platform in _PLATFORMS:
        rule = functools.partial(_lower, primitive, platform)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


@dataclasses.dataclass(frozen=True)
class Occasion:
    """Where a primitive is being lowered. `run_whole(*arrays)` leaves any splitting to XLA."""

    run_whole: Rule
    has_many_devices: bool
    result_types: Sequence[Any]


def without_varying_axes(occasion: Occasion, *arrays: Any, **_: Any) -> Any:
    """For a primitive that holds a jaxpr, whose types may say that values vary between devices."""
    with compat.ignoring_varying_axes():
        return occasion.run_whole(*arrays)


def spread_with(primitive: core.Primitive, rule: Rule) -> None:
    """Let `rule(occasion, *arrays, backend, **params)` divide the work between devices."""
    _spreaders[primitive] = rule


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    results: Any
    passed_over: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Report:
    """How one equation was lowered, for `explain`."""

    primitive: core.Primitive
    operands: list[Any]
    results: list[Any]
    params: dict[str, Any]
    backend: str
    notes: list[str]
    passed_over: dict[str, str]


def first_choice() -> str:
    """What "auto" tries first for whole programs, on the default platform."""
    platform = None if _is_switched_off() else default_platform()
    if platform == "cuda" and records.favours_lifting():
        return "triton"
    return "llvm" if platform == "cpu" else "xla"


def _preferred(
    primitive: core.Primitive, platform: str, arrays: Sequence[Any], params: dict[str, Any]
) -> list[str]:
    """What "auto" tries before "xla". One of ours is there only where it was measured to win."""
    names = _asked_for(params) if primitive in _heirs else []
    if platform == "cuda" and records.favours_triton(primitive.name, arrays, params):
        names.append("triton")
    return [name for name in (*names, *["llvm"] * (platform == "cpu")) if name in _table(primitive)]


def _is_switched_off() -> bool:
    return os.environ.get("JAXSTENCIL_NATIVE") == "0"


def run(
    primitive: core.Primitive,
    backend: str,
    platform: str,
    arrays: Sequence[Any],
    params: dict[str, Any],
) -> Choice:
    """Trace the first rule that accepts, out of those that `backend` allows."""
    table = _table(primitive)
    is_switched_off = backend == "auto" and _is_switched_off()
    candidates = [backend]
    if backend == "auto":
        candidates = [*_preferred(primitive, platform, arrays, params), "xla"]
    passed_over: dict[str, str] = {}
    for name in candidates:
        lowering = table[name]
        token = _has_fallback.set(name != candidates[-1])
        try:
            if is_switched_off and name != "xla":
                raise Unsupported("JAXSTENCIL_NATIVE is 0")
            if lowering.platforms is not None and platform not in lowering.platforms:
                where, hint = " and ".join(lowering.platforms), _OFF_PLATFORM_HINTS.get(name, "")
                raise Unsupported(f"it runs on {where}, not {platform}{hint}")
            with notes_if_it_succeeds():
                return Choice(name, lowering.rule(*arrays, **params), passed_over)
        except Unsupported as declined:
            if name == candidates[-1]:
                fix = "" if name == "xla" else " Use backend='auto' or backend='xla'."
                what = {"fused": "program", "steps": "loop"}.get(primitive.name, primitive.name)
                raise (Unavailable if isinstance(declined, Unavailable) else Unsupported)(
                    f"backend={name!r} cannot run this {what}: {declined}.{fix}"
                ) from declined
            if isinstance(declined, Unavailable):
                _warn_once(name, declined)
            passed_over[name] = str(declined)
        finally:
            _has_fallback.reset(token)
    raise AssertionError("the last candidate either returns or raises")


def _asked_for(params: dict[str, Any]) -> list[str]:
    """The added back ends that the stencils of a program name."""
    eqns = jaxprs.equations([params["jaxpr"]])
    names = {backend_name(eqn.params["backend"]) for eqn in eqns if eqn.primitive.name == "stencil"}
    return sorted(names.difference(BUILT_IN, ["auto"]))


def _warn_once(backend: str, reason: Unavailable) -> None:
    if backend not in _warned_of:
        _warned_of.add(backend)
        warnings.warn(
            f"jaxstencil is using XLA, which is slower, in place of backend={backend!r}: {reason}. "
            "Set JAXSTENCIL_NATIVE=0 to use XLA without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


def has_fallback() -> bool:
    """Whether "auto" chose the rule that is running."""
    return _has_fallback.get()


def prefer_another(reason: str) -> None:
    """Decline if "auto" chose this rule. A back end that was asked for by name goes on."""
    if has_fallback():
        raise Unsupported(reason)


@contextlib.contextmanager
def _collecting(variable: contextvars.ContextVar[Any]) -> Iterator[list[Any]]:
    found: list[Any] = []
    token = variable.set(found)
    try:
        yield found
    finally:
        variable.reset(token)


def collect_notes() -> contextlib.AbstractContextManager[list[str]]:
    return _collecting(_notes)


def collect_reports() -> contextlib.AbstractContextManager[list[Report]]:
    return _collecting(_reports)


@contextlib.contextmanager
def notes_if_it_succeeds() -> Iterator[list[str]]:
    with collect_notes() as notes:
        yield notes
    for each in notes:
        note(each)


@contextlib.contextmanager
def notes_without_repeats() -> Iterator[None]:
    with collect_notes() as notes:
        yield
    for each in dict.fromkeys(notes):
        note(each)


def note(schedule: object) -> None:
    """Tell `explain` how a rule has scheduled its work."""
    if (notes := _notes.get()) is not None:
        notes.append(str(schedule))


def default_platform() -> str:
    """The platform that an uncommitted computation is compiled for."""
    device = jax.config.jax_default_device
    platform = getattr(device, "platform", device) or jax.default_backend()
    if platform != "gpu":
        return platform
    return "rocm" if "rocm" in jax.devices("gpu")[0].client.platform_version else "cuda"


def _lower(
    primitive: core.Primitive, platform: str, ctx: Any, *operands: Any, backend: Any, **params: Any
) -> Any:
    is_partitioned = compat.is_partitioned_by_xla(ctx)
    # An exported program outlives the code that this process generates, and XLA gathers the
    # operands of a custom call onto every device.
    name = backend_name(backend)
    name = "xla" if name == "auto" and (compat.is_exporting(ctx) or is_partitioned) else name
    if name == "llvm" and compat.is_exporting(ctx):
        raise Unsupported(
            f"backend='llvm' cannot export this {primitive.name}, since its code lives in this "
            "process. Use backend='auto' or backend='xla'."
        )

    passed_over = {}
    if name != backend_name(backend):
        passed_over["llvm"] = "native code cannot be exported, or split between devices by XLA"

    def checked(*arrays: Any) -> list[Any]:
        with notes_if_it_succeeds() as notes:
            choice = run(primitive, name, platform, arrays, params)
        if (reports := _reports.get()) is not None:
            avals, declined = (ctx.avals_in, ctx.avals_out), passed_over | choice.passed_over
            reports.append(Report(primitive, *avals, params, choice.backend, notes, declined))
        results = jax.tree.leaves(choice.results)
        got, expected = _signature(map(jax.typeof, results)), _signature(ctx.avals_out)
        if got != expected:
            raise TypeError(
                f"The {choice.backend!r} rule for {primitive.name} returned {got}, "
                f"where {expected} was expected."
            )
        return results

    def spread(*arrays: Any) -> list[Any]:
        if primitive not in _spreaders:
            return checked(*arrays)
        occasion = Occasion(checked, is_partitioned, ctx.avals_out)
        return _spreaders[primitive](occasion, *arrays, backend=backend, **params)

    # Rules see one device's arrays, so they need not track which values vary between devices.
    local = ctx.replace(avals_in=[meshes.unvarying(aval) for aval in ctx.avals_in])
    with compat.plain_control_flow():
        results = mlir.lower_fun(spread, multiple_results=True)(local, *operands)
    if local.tokens_out is not None and ctx.tokens_out is None:
        ctx.set_tokens_out(local.tokens_out)
    return results


def _signature(avals: Iterable[Any]) -> list[str]:
    return [f"{aval.dtype}{list(aval.shape)}" for aval in avals]


def _table(primitive: core.Primitive) -> dict[str, _Lowering]:
    if primitive not in _lowerings:
        raise TypeError(
            f"primitive must be one of those in jaxstencil.extend, got {primitive!r}. To use "
            "another primitive inside kernels, call register_op or register_decomposition."
        )
    if primitive not in _heirs:
        return _lowerings[primitive]
    own, (source, rule) = _lowerings[primitive], _heirs[primitive]
    return own | {
        name: _Lowering(functools.partial(rule, name, each.rule), each.platforms)
        for name, each in _lowerings[source].items()
        if name not in own
    }


def _unknown_backend(primitive: core.Primitive, backend: Any, also: tuple[str, ...]) -> str:
    names = ", ".join(map(repr, (*also, *_table(primitive))))
    return f"backend must be one of {names} for {primitive.name}, got {backend!r}."
