"""Every difference between JAX versions, and every use of JAX's private state."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import checkify, effects, source_info_util
from jax._src import config as private_config
from jax._src import core as private_core
from jax._src.array import ArrayImpl
from jax._src.interpreters import ad, batching
from jax._src.lax import special
from jax._src.random import core as random_core
from jax._src.random import prng
from jax.extend import core, linear_util
from jax.interpreters import partial_eval

# The exact type of an array that is not traced, which is quicker to test for than `jax.Array`.
ConcreteArray = ArrayImpl

# Its `value` is quicker to read than `jax.config.jax_disable_jit`.
disable_jit = private_config.disable_jit

# Takes a value out of a tracer that adds nothing to it, such as one with no batch axis.
full_lower = private_core.full_lower

Operation = Callable[[Any, Sequence[Any]], Any]

_JAX_PRIMITIVES = {
    value.name: value
    for module in (core.primitives, lax)
    for name, value in vars(module).items()
    if name.endswith("_p") and isinstance(value, core.Primitive)
}
_NUMPY_FOLDERS = tuple(os.path.join(jax.__path__[0], "_src", x, "") for x in ("numpy", "scipy"))
OWN_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PLUS = ("_operator_add", "_operator_radd")
# The primitives that have an `expansion`.
EXPANDED = """call_hi_primitive custom_jvp_call custom_linear_solve custom_vjp_call igamma
    igamma_grad_a igammac masked_tangent random_gamma random_gamma_grad random_poisson
    regularized_incomplete_beta""".split()
_CALL_PARAMS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "remat2": "jaxpr",
}


def jax_primitive(name: str) -> core.Primitive | None:
    """JAX's own primitive of that name, if this version exports one."""
    return _JAX_PRIMITIVES.get(name)


def operation_name(primitive: core.Primitive) -> str:
    """A key for tables, under which a user's primitive cannot pass for any other."""
    public = _JAX_PRIMITIVES.get(primitive.name)
    if public is primitive or (public is None and _is_private(primitive)):
        return primitive.name
    return f"{primitive.name}#{id(primitive)}"


@functools.lru_cache(maxsize=1024)
def _is_private(primitive: core.Primitive) -> bool:
    """Whether it is defined inside JAX, or in this package."""
    return any(
        id(primitive) in map(id, list(vars(module).values()))
        for name, module in reversed(list(sys.modules.items()))
        if name.startswith(("jax._src.", "jaxstencil."))
    )


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to new arguments."""
    with at_line_of(eqn):
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def at_line_of(eqn: core.JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    return source_info_util.user_context(eqn.source_info.traceback)


def closed(jaxpr: Any) -> core.ClosedJaxpr:
    """Some parameters hold open jaxprs, in versions that tell the two kinds apart."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def called_jaxpr(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The body of a call that can be inlined with no change to values or derivatives."""
    param = _CALL_PARAMS.get(eqn.primitive.name)
    return None if param is None else closed(eqn.params[param])


def expansion(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """How JAX computes one of its high-level operations, from flat operands to flat results.

    It is for use once derivatives have been taken.
    """
    name, params = eqn.primitive.name, eqn.params
    if name not in EXPANDED or not _is_private(eqn.primitive):
        return None
    match name:
        case "call_hi_primitive":
            return lambda *operands: eqn.primitive.to_lojax(*operands, **params)
        case "custom_jvp_call" | "custom_vjp_call":
            return core.jaxpr_as_fun(closed(params["call_jaxpr"]))
        case "custom_linear_solve":
            matvec, vecmat, solve, transpose_solve = params["const_lengths"]
            first, run = matvec + vecmat, core.jaxpr_as_fun(params["jaxprs"].solve)
            return lambda *xs: run(
                *xs[first : first + solve], *xs[first + solve + transpose_solve :]
            )
        case "masked_tangent":
            return lambda *operands: eqn.primitive.impl(*operands, **params)
        case "random_gamma":
            return functools.partial(_gamma, params["log_space"])
        case "random_poisson":
            return functools.partial(random_core._poisson_impl_local, dtype=params["dtype"])
    fun, dtype = getattr(special, f"{name}_impl"), eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return lambda *operands: fun(*jax.numpy.broadcast_arrays(*operands), dtype=dtype)


def _gamma(log_space: bool, keys: Any, shapes: Any) -> Any:
    """As JAX draws them, but with a loop for each."""
    keys = jax.vmap(lambda key: jax.random.split(key, shapes.size // keys.size))(keys.ravel())
    one = lambda pair: random_core._gamma_one(pair[0], pair[1], log_space)
    return lax.map(one, (keys.ravel(), shapes.ravel())).reshape(shapes.shape)


def on_key_data(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """JAX's own code for an operation on keys, from and to the words that they hold."""
    name, (first, *others) = eqn.primitive.name, map(jax.numpy.asarray, operands)
    params = {key: x for key, x in eqn.params.items() if key != "out_sharding"}
    if (fun := getattr(prng, f"{name}_impl_base", None)) is None:
        return [first]  # It only wraps, unwraps or clones.
    keys: Any = eqn.invars[0].aval
    if name == "random_seed":
        results = fun(first, **params)
    else:
        results = fun(
            keys.dtype._impl, first, *others, keys.shape if others else keys.ndim, **params
        )
    return list(results) if eqn.primitive.multiple_results else [results]


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def jit_of_primitive(primitive: core.Primitive, params: dict[str, Any]) -> Callable[..., Any]:
    """A compiled call of one primitive, which is how it runs eagerly."""

    def call(*arrays: Any) -> Any:
        return primitive.bind(*arrays, **params)

    call.__name__ = call.__qualname__ = primitive.name
    # Without this, `debug_nans` looks for the cause by running `call` eagerly, which never ends.
    call._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(call)


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    """Trace loops and branches as the primitives that this package reads.

    `jax.disable_jit` would unroll them, and `jax_scan3` would keep their state in references.
    """
    with jax.disable_jit(False), private_config.scan3(False):
        yield


def make_jaxpr(fun: Callable[..., Any], *args: Any, return_shape: bool = False) -> Any:
    with plain_control_flow():
        return jax.make_jaxpr(fun, return_shape=return_shape)(*args)  # type: ignore[call-overload]


def current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


class InterposedTrace(private_core.Trace):
    """Comes between a function and the current trace, and sees each operation in `apply`."""

    def __init__(self) -> None:
        super().__init__()
        self.parent = current_trace()
        self.requires_low = self.parent.requires_low

    def apply(self, operation: Operation, operands: Sequence[Any]) -> Any:
        """`operation(trace, operands)` gives the results."""
        raise NotImplementedError

    def stage_value(self, value: Any) -> Any:
        return self.apply(lambda trace, xs: trace.stage_value(*xs), [value])

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        return self.apply(
            lambda trace, xs: trace.process_primitive(primitive, xs, params), operands
        )

    def process_call(self, primitive: Any, fun: Any, operands: Any, params: Any, /) -> Any:
        return self._call(lambda to, xs: to.process_call(primitive, fun, xs, params), operands)

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self._call(
            lambda to, xs: to.process_custom_jvp_call(*args[:-1], xs, **params), args[-1]
        )

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self._call(
            lambda to, xs: to.process_custom_vjp_call(*args[:-1], xs, **params), args[-1]
        )

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        return self.parent.process_shard_map(*args, **params)

    def _call(self, call: Operation, operands: Sequence[Any]) -> Any:
        """A function that is yet to be traced may close over values, which become operands."""
        with in_trace(self.parent):
            traced = make_jaxpr(lambda *xs: call(current_trace(), xs), *operands)

        def operation(trace: Any, xs: Sequence[Any]) -> Any:
            count = len(traced.consts)
            with in_trace(trace):
                return jax.core.eval_jaxpr(traced.jaxpr, xs[:count], *xs[count:])

        return self.apply(operation, [*traced.consts, *operands])


def is_in_jax_numpy(filename: str) -> bool:
    return filename.startswith(_NUMPY_FOLDERS)


def where_plus_was_written(eqn: core.JaxprEqn | None = None) -> str | None:
    """The file and line of the `+` that made an equation, or is now making one, if a `+` did.

    One in `jax.numpy` does not count, since that means what NumPy does.
    """
    traceback = (eqn.source_info if eqn else source_info_util.current()).traceback
    frames: list[Any] = traceback.frames if traceback else []
    names = [frame.function_name for frame in frames]
    if (at := next((i for i, name in enumerate(names) if name in _PLUS), None)) is None:
        return None
    caller = next(x for x in frames[at + 1 :] if not x.function_name.endswith(("__", ".op")))
    return None if is_in_jax_numpy(caller.file_name) else f"{caller.file_name}:{caller.line_num}"


def located(text: str, *eqns: core.JaxprEqn) -> str:
    """`text`, with the user's line that made the first of these equations to have one."""
    for eqn in eqns:
        for frame in source_info_util.user_frames(eqn.source_info.traceback):
            if not frame.file_name.startswith(OWN_FOLDER):
                return f"{text} ({frame.file_name}:{frame.start_line})"
    return text


def with_callers_line(call: core.JaxprEqn | None, jaxpr: core.ClosedJaxpr) -> list[core.JaxprEqn]:
    """The equations of a call. Those of JAX's own functions have no line of the user's."""
    if call is None or not (jaxpr.jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0]):
        return jaxpr.jaxpr.eqns
    return [eqn.replace(source_info=call.source_info) for eqn in jaxpr.jaxpr.eqns]


def is_top_level() -> bool:
    """Whether no transformation is in progress in this thread."""
    return private_core.trace_state_clean()


def is_under_transformation() -> bool:
    """Also in a custom derivative rule, which an eager `grad` runs as if at the top level."""
    names = source_info_util.current_name_stack().stack
    # Each eager insert asks, so this takes as few calls as it can.
    return private_core.trace_ctx.trace not in (private_core.eval_trace, None) or (
        bool(names) and any(isinstance(name, source_info_util.Transform) for name in names)
    )


def is_of_current_trace(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) and array._trace is core.find_top_trace(())


@contextlib.contextmanager
def in_trace(trace: Any) -> Iterator[None]:
    with core.set_current_trace(trace):
        yield


def ignoring_varying_axes() -> contextlib.AbstractContextManager[Any]:
    """Trace code that is local to a device without tracking which values vary between devices."""
    return private_config._check_vma(False)


def is_exporting(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def is_partitioned_by_xla(ctx: Any) -> bool:
    """Whether XLA may split this operation over devices, which it cannot do to a custom call."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(
            size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes
        )
    return getattr(context, "num_devices", 1) > 1


def register_dce(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(used_results, eqn)` gives the operands used, and a smaller equation or None."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def check_as(primitive: core.Primitive, fun: Callable[..., Sequence[Any]]) -> None:
    """Let `checkify` look for NaN and bad indices in `fun(*operands, **params)`, in its place."""

    def rule(*args: Any, **params: Any) -> Any:
        at = next(i for i, x in enumerate(args) if isinstance(x, checkify.Error))
        context, (error, enabled, *operands) = args[:at], args[at:]
        if enabled <= checkify.user_checks:
            return error, primitive.bind(*operands, **params)
        jaxpr = make_jaxpr(functools.partial(fun, **params), *operands)
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *operands)

    checkify.error_checks[primitive] = rule


def jvp_jaxpr(
    jaxpr: core.ClosedJaxpr, perturbed: Sequence[bool], instantiate: Sequence[bool] | bool = False
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """From inputs and their nonzero tangents to outputs and theirs, and which those are."""
    return ad.jvp_jaxpr(jaxpr, list(perturbed), instantiate)


def batch_jaxpr(
    jaxpr: core.ClosedJaxpr,
    axis_data: Any,
    batched: Sequence[bool],
    instantiate: Sequence[bool] | bool = False,
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """With a leading axis on the `batched` inputs, and which outputs then have one."""
    return batching.batch_jaxpr(jaxpr, axis_data, batched, instantiate)


def axis_of_effect(effect: Any) -> Any:
    """A collective's "effect" only records the name of its axis. Any other effect gives None."""
    return effect.name if isinstance(effect, private_core.NamedAxisEffect) else None


def is_stateful(effect: Any) -> bool:
    """References and `checkify` errors. JAX's passes that remove them know only its own loops."""
    references = effects.JaxprInputEffect, private_core.InternalMutableArrayEffect
    return isinstance(effect, references) or any(
        kind.__name__ == "ErrorEffect" for kind in type(effect).__mro__
    )


def map_rule_jaxprs(
    eqn: core.JaxprEqn, transform: Callable[[core.ClosedJaxpr], core.ClosedJaxpr]
) -> dict[str, Any]:
    """Replacements for the parameters that trace a custom JVP rule or forward rule on demand."""

    def wrapped(thunk: Any) -> Any:
        def trace(*zeros: bool) -> tuple[Any, ...]:
            jaxpr, consts, *rest = thunk.call_wrapped(*zeros)
            with_consts = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
            new, count = transform(closed(with_consts)).jaxpr, len(jaxpr.constvars)
            new = new.replace(constvars=new.invars[:count], invars=new.invars[count:])
            return new, consts, *rest

        return linear_util.wrap_init(trace, debug_info=thunk.debug_info)

    names = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk"} & eqn.params.keys()
    return {name: wrapped(eqn.params[name]) for name in names}


def wrap_backward_rule(
    eqn: core.JaxprEqn, decorate: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> dict[str, Any]:
    """A replacement for the parameter that holds a custom backward rule, if there is one."""
    if eqn.primitive.name not in ("custom_vjp_call", "custom_lin"):
        return {}
    rule = eqn.params["bwd"]
    return {"bwd": linear_util.wrap_init(decorate(rule.call_wrapped), debug_info=rule.debug_info)}


def all_params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """With `jax_remat3` and its kin, an equation keeps its parameters in an object."""
    params = getattr(eqn.params.get("_prim"), "params", eqn.params)
    return {name: getattr(x, "jaxpr", x) if name == "traced" else x for name, x in params.items()}


def display_name(eqn: core.JaxprEqn) -> str:
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name
