"""A jaxpr as a graph of values, with calls inlined.

Analyses walk back from the values that they want, so dead code needs no pass of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxstencil._base import compat, meshes
from jaxstencil._base.sizes import comparable


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One equation, applied to values."""

    eqn: core.JaxprEqn
    inputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return compat.operation_name(self.eqn.primitive)

    @property
    def avals(self) -> list[Any]:
        """The types of the results."""
        return [var.aval for var in self.eqn.outvars]

    @property
    def largest_size(self) -> float:
        """Among its operands and results."""
        avals = (*self.avals, *(value.aval for value in self.inputs))
        return max((comparable(getattr(aval, "size", 0)) for aval in avals), default=0)

    def new_results(self) -> list[Value]:
        """Values compare by identity, so these differ from any that were made before."""
        return [Value(aval, self, index) for index, aval in enumerate(self.avals)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Result `index` of `step`, or else a leaf: a `constant`, or an input named by its `label`."""

    aval: Any
    step: Step | None = None
    index: int = 0
    label: Any = None
    constant: Any = None

    @property
    def is_concrete(self) -> bool:
        """Whether it is a constant that can be looked at."""
        return self.constant is not None and not isinstance(self.constant, jax.core.Tracer)


# These read their first operand at indices that the others give.
LOOK_UPS = "dynamic_slice", "gather"

# An input that is found to be needed part way through a trace.
_input_p = core.Primitive("jaxstencil_input")
_input_p.def_abstract_eval(
    lambda *, label, shape, dtype, weak_type: jax.core.ShapedArray(shape, dtype, weak_type)
)

Request = Callable[[Any, Any], Any]


def trace(fun: Callable[[Request], Sequence[Any]]) -> list[Value]:
    """Trace `fun(request)`, where `request(label, aval)` gives the input with that label."""

    def traced() -> Sequence[Any]:
        outermost, inputs = compat.current_trace(), {}

        def request(label: Any, aval: Any) -> Any:
            if label not in inputs:
                # Requests made inside a branch or a loop still belong to the whole graph.
                with compat.in_trace(outermost):
                    inputs[label] = _input_p.bind(
                        label=label,
                        shape=tuple(aval.shape),
                        dtype=aval.dtype,
                        weak_type=getattr(aval, "weak_type", False),
                    )
            return inputs[label]

        return list(fun(request))

    with compat.plain_control_flow(), meshes.off_mesh():
        return from_jaxpr(jax.make_jaxpr(traced)(), [])


def from_jaxpr(
    jaxpr: core.ClosedJaxpr, inputs: Sequence[Value], call: core.JaxprEqn | None = None
) -> list[Value]:
    """The outputs of `jaxpr`, as values computed from `inputs`."""
    env = {var: Value(var.aval, constant=c) for var, c in zip(jaxpr.jaxpr.constvars, jaxpr.consts)}
    env.update(zip(jaxpr.jaxpr.invars, inputs, strict=True))

    def value_of(atom: Any) -> Value:
        return Value(atom.aval, constant=atom.val) if isinstance(atom, core.Literal) else env[atom]

    for eqn in compat.with_callers_line(call, jaxpr):
        arguments = tuple(map(value_of, eqn.invars))
        if (callee := compat.called_jaxpr(eqn)) is not None:
            results = from_jaxpr(callee, arguments, eqn)
        elif eqn.primitive is _input_p:
            results = [Value(eqn.outvars[0].aval, label=eqn.params["label"])]
        else:
            results = Step(eqn, arguments).new_results()
        env.update(zip(eqn.outvars, results))
    return [value_of(atom) for atom in jaxpr.jaxpr.outvars]


def as_graph(jaxpr: core.ClosedJaxpr) -> tuple[list[Value], list[Value]]:
    """The inputs, labelled by their positions, and the outputs."""
    inputs = [Value(aval, label=i) for i, aval in enumerate(jaxpr.in_avals)]
    return inputs, from_jaxpr(jaxpr, inputs)


def ancestors(outputs: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """Every value that `outputs` need, each after its inputs, not looking behind `stop`."""
    ordered: list[Value] = []
    seen: set[Value] = set()
    pending = [(value, False) for value in reversed(list(outputs))]
    while pending:
        value, ready = pending.pop()
        if ready:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            pending.append((value, True))
            if value.step is not None and value not in stop:
                pending.extend((argument, False) for argument in reversed(value.step.inputs))
    return ordered


def steps_behind(outputs: Iterable[Value], stop: Container[Value] = ()) -> list[Step]:
    values = ancestors(outputs, stop)
    return list(dict.fromkeys(x.step for x in values if x.step and x not in stop))


def inputs_of(outputs: Iterable[Value]) -> list[Value]:
    return [value for value in ancestors(outputs) if value.label is not None]


def depending_on(outputs: Iterable[Value], is_source: Callable[[Any], bool]) -> set[Value]:
    """The values behind `outputs` that are computed from inputs whose labels are sources."""
    found: set[Value] = set()
    for value in ancestors(outputs):
        if not found.isdisjoint(value.step.inputs) if value.step else is_source(value.label):
            found.add(value)
    return found


def bind_step(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
    eqn, named = step.eqn, step.eqn.params.get("sharding")
    # A sharding that splits nothing says nothing, but would tie the equation to its own mesh.
    if isinstance(named, jax.NamedSharding) and not any(named.spec):
        eqn = eqn.replace(params={**eqn.params, "sharding": None})
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        eqn = eqn.replace(params={name: _on_mesh(x, mesh) for name, x in eqn.params.items()})
    return compat.bind(eqn, arguments)


def _on_mesh(param: Any, mesh: Any) -> Any:
    """A branch that closed over an array has its mesh, and may now run under another."""
    if type(param) is tuple:
        return tuple(_on_mesh(each, mesh) for each in param)
    if not isinstance(param, core.ClosedJaxpr):
        return param
    shardings: list[Any] = [
        getattr(aval, "sharding", None) for aval in (*param.in_avals, *param.out_avals)
    ]
    if any(x is None or any(x.spec) for x in shardings) or all(
        x.mesh.empty or x.mesh == mesh for x in shardings
    ):
        return param
    _, outputs = as_graph(param)
    moved = [aval.update(sharding=jax.NamedSharding(mesh, jax.P())) for aval in param.in_avals]
    return jax.make_jaxpr(lambda *xs: evaluate(outputs, lambda leaf: xs[leaf.label]))(*moved)


def bind_on_own_mesh(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
    """For operations on whole arrays, some of which may treat explicit mesh axes as automatic."""
    arguments = [meshes.on_mesh_of(x, value.aval) for x, value in zip(arguments, step.inputs)]
    with meshes.mesh_of(step.eqn):
        return compat.bind(step.eqn, arguments)


def evaluate(
    outputs: Sequence[Value],
    leaf: Callable[[Value], Any],
    *,
    known: dict[Value, Any] | None = None,
    constant: Callable[[Value], Any] = lambda value: value.constant,
    apply: Callable[[Step, Sequence[Any]], Sequence[Any]] = bind_step,
) -> list[Any]:
    """Compute `outputs`, taking inputs from `leaf`. `known` is both consulted and filled in."""
    known = {} if known is None else known
    applied: dict[Step, Sequence[Any]] = {}
    for value in ancestors(outputs, stop=known):
        if value in known:
            continue
        if (step := value.step) is None:
            known[value] = constant(value) if value.label is None else leaf(value)
            continue
        if step not in applied:
            applied[step] = apply(step, [known[argument] for argument in step.inputs])
        known[value] = applied[step][value.index]
    return [known[value] for value in outputs]


def copy_step(step: Step, arguments: Sequence[Value]) -> list[Value]:
    """The results of the same equation on other values."""
    return Step(step.eqn, tuple(arguments)).new_results()


def relabel(outputs: Sequence[Value], new_label: Callable[[Any], Any]) -> list[Value]:
    """The same computation, on inputs with other labels."""
    return evaluate(
        outputs,
        lambda value: Value(value.aval, label=new_label(value.label)),
        constant=lambda value: value,
        apply=copy_step,
    )


def with_constants(outputs: Sequence[Value], replace: Callable[[Value], Value]) -> list[Value]:
    """The same computation, with each constant replaced."""
    return evaluate(outputs, lambda value: value, constant=replace, apply=copy_step)


def contains(eqn: core.JaxprEqn, wanted: Callable[[core.JaxprEqn], bool]) -> bool:
    """Whether this equation, or one nested in it at any depth, is wanted."""
    return wanted(eqn) or any(
        contains(inner, wanted)
        for jaxpr in core.jaxprs_in_params(eqn.params)
        for inner in jaxpr.eqns
    )


def holds_code(step: Step) -> bool:
    inner = core.jaxprs_in_params(step.eqn.params)
    return step.name == "call_hi_primitive" or any(True for _ in inner)


def may_index(step: Step) -> bool:
    return step.name in LOOK_UPS or holds_code(step)


def is_write(step: Step) -> bool:
    """Whether it changes its first operand at indices that others give."""
    return step.name == "dynamic_update_slice" or step.name.startswith("scatter")
