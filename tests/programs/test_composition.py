"""`fuse` with JAX's transformations, with control flow, and with what it cannot compile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxstencil
from jaxstencil import fuse
from jaxstencil.lowering import registry
from tests import no_gpu
from tests.programs.compiled import assert_close, assert_one_pass, passes, run_noted
from tests.programs.test_idioms import clipped
from tests.reference import noise
from tests.sharding.meshes import is_native, make_mesh, put, run_checked

U = noise(70, 90)


def smooth(u):
    return u + 0.2 * jnp.tanh(jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1) - 2 * u)


def energy(u):
    return jnp.sum(smooth(smooth(u)) ** 2)


def test_the_adjoint_is_one_pass_from_outside_as_from_inside():
    assert_one_pass(jax.grad(energy), jax.grad(fuse(energy)), U)
    assert_one_pass(jax.grad(energy), fuse(jax.grad(energy)), U)


TRANSFORMED = {
    "vmap": lambda f: lambda u: jax.vmap(f, 2)(jnp.stack([u, 2 * u], 2)),
    "jvp": lambda f: lambda u: jax.jvp(f, (u,), (u * u,)),
    "curvature": lambda f: lambda u: jax.jvp(jax.grad(f), (u,), (u * u,))[1],
    "twice in reverse": lambda f: jax.grad(lambda u: jax.grad(f)(u).std()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda u: jnp.sin(f(u) / u.size))),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations_stay_compiled(name):
    got, notes = run_noted(TRANSFORMED[name](fuse(energy, backend="llvm")), U)
    assert passes(notes) == len(notes) > 0
    assert_close(got, TRANSFORMED[name](energy)(U), 1e-4)


def looped(steps, u):
    return lax.fori_loop(0, steps, lambda _, u: smooth(u), u)


@jax.custom_vjp
def reversed_by_hand(u):
    return looped(3, u)


reversed_by_hand.defvjp(lambda u: (looped(3, u), None), lambda _, g: (looped(2, g),))

# Each with the number of passes in it.
CONTROL = {
    "nested loops": (lambda u: lax.scan(lambda u, _: (v := looped(3, u), v), u, length=2), 1),
    "a traced number of steps": (lambda u: looped(jnp.int32(3 * u[0, 0] + 2), u), 1),
    "a traced number below zero": (lambda u: looped(-jnp.int32(3 * u[0, 0] + 2), u), 1),
    "until it settles": (lambda u: lax.while_loop(lambda u: u.std() > 0.2, smooth, u), 1),
    "a branch": (lambda u: lax.cond(u[0, 0] > 0, functools.partial(looped, 2), smooth, u), 2),
    "a checkpoint": (lambda u: jax.checkpoint(functools.partial(looped, 4))(u), 1),
    "a backward rule": (jax.grad(lambda u: (reversed_by_hand(u) ** 2).sum()), 2),
    "an FFT": (lambda u: smooth(jnp.fft.fft2(smooth(u), norm="ortho").real), 2),
    "a solve": (lambda u: smooth(jnp.linalg.solve(9 * jnp.eye(70), smooth(u))), 2),
    "a callback": (lambda u: smooth(jax.pure_callback(np.sin, u, smooth(u))), 2),
    "bf16": (lambda u: smooth(smooth(u).astype(jnp.bfloat16).astype(np.float32).round()), 1),
    "int4": (lambda u: smooth((3 * smooth(u)).astype(jnp.int4).astype(np.float32)), 2),
}


@pytest.mark.parametrize("name", CONTROL)
def test_work_in_control_flow_and_round_opaque_operations_is_fused(name):
    fun, count = CONTROL[name]
    got, notes = run_noted(fuse(fun), U)
    assert passes(notes) == count, notes
    assert_close(got, jax.jit(fun)(U))


def test_custom_rules_are_obeyed():
    for fun in lambda u: 5 * (clipped(u[0]) ** 2).sum(), lambda u: reversed_by_hand(u).var():
        got, notes = run_noted(jax.grad(fuse(fun, backend="llvm")), U)
        assert passes(notes)
        assert_close(got, jax.grad(fun)(U))


def test_a_custom_rule_may_fuse_values_and_tangents_together():
    fun = jax.custom_jvp(smooth)
    fun.defjvp(fuse(lambda primals, tangents: jax.jvp(smooth, primals, tangents)))
    assert_close(jax.grad(lambda u: fun(u).var())(U), jax.grad(lambda u: smooth(u).var())(U))


def test_a_sum_that_feeds_back_is_fused_within_each_step():
    def step(u):
        return (v := smooth(u)) / jnp.abs(v).max()

    got, notes = run_noted(lambda u: jaxstencil.iterate(step, u, 4), U)
    assert "depends on `reduce_max`" in notes[0] and passes(notes) == 2
    assert_close(got, step(step(step(step(U)))))


def test_prints_in_a_step_keep_their_order_and_the_rest_is_fused():
    seen = []

    def step(u):
        jax.debug.callback(lambda x: seen.append(float(x)), u[0, 0], ordered=True)
        return smooth(u)

    for run in fuse(lambda u: step(step(u))), lambda u: jaxstencil.iterate(step, u, 2):
        seen.clear()
        got, notes = run_noted(run, U)
        jax.effects_barrier()
        assert passes(notes)
        assert_close([got, np.float32(seen)], [looped(2, U), jnp.stack([U, smooth(U)])[:, 0, 0]])


def test_a_solver_of_jaxs_has_its_operator_fused_and_keeps_its_gradient():
    product = lambda x: 5 * x - jnp.roll(x, 1, 0) - jnp.roll(x, -1, 0)
    misfit = lambda b: jax.scipy.sparse.linalg.cg(product, b, maxiter=9)[0].var()
    got, notes = run_noted(jax.grad(fuse(misfit)), U)
    assert passes(notes)
    assert_close(got * U.size, jax.grad(misfit)(U) * U.size, 1e-4)


def test_checkify_finds_a_nan_inside():
    looped_log = lambda u: lax.fori_loop(0, 2, lambda _, u: smooth(jnp.log(u)), u)
    for fun in lambda u: smooth(jnp.log(u)), looped_log:
        checked = checkify.checkify(fuse(fun), checkify.float_checks)
        assert "log" in checked(U - 9)[0].get()
        error, got = checked(U + 9)
        assert error.get() is None
        assert_close(got, fun(U + 9))


def test_a_history_in_the_state_is_not_checkpointed():
    def recorded(u):
        step = lambda k, s: (smooth(s[0]), s[1].at[k].set(s[0]))
        return lax.fori_loop(0, 400, step, (u, jnp.zeros((400, *u.shape))))[1].var()

    ours, theirs = (jax.jit(jax.grad(f)).lower(U).compile() for f in (fuse(recorded), recorded))
    assert is_native(ours.as_text())
    sizes = [each.memory_analysis().temp_size_in_bytes for each in (ours, theirs)]
    assert sizes[0] < 1.5 * sizes[1]


def test_results_that_are_not_used_are_not_computed():
    history = fuse(lambda u: lax.scan(lambda u, _: (smooth(u), u), u, length=500))
    compiled = jax.jit(lambda u: history(u)[0]).lower(U).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * U.nbytes


@pytest.mark.parametrize("way", ["switched off", "named"])
def test_without_native_code_xla_gets_the_program_as_it_was(way, monkeypatch):
    fun = lambda u: energy(looped(3, u))
    monkeypatch.setenv("JAXSTENCIL_NATIVE", "0" if way == "switched off" else "1")
    ours = fuse(fun, backend="xla" if way == "named" else "auto")
    (inner,) = jax.make_jaxpr(ours)(U).eqns
    assert str(inner.params["jaxpr"]) == str(jax.make_jaxpr(fun)(U))


def test_an_exported_program_is_plain():
    fun = lambda u: energy(looped(3, u))
    assert_close(jax.export.export(jax.jit(fuse(fun)))(U).call(U), fun(U))


@pytest.mark.parametrize("way", ["automatic", "explicit"])
def test_a_program_on_several_devices_is_split_by_xla(way):
    fun = lambda u: lax.fori_loop(
        0, 3, lambda _, u: u - 0.1 * jnp.pad(jnp.diff(u), ((0, 0), (1, 0))) ** 2, u
    )
    mesh = make_mesh((2,), way)
    with jax.set_mesh(mesh):
        got, _ = run_checked(fuse(fun), put(U, mesh, P("x")))
    assert_close(got, fun(U))


def test_shards_are_compiled_one_by_one():
    mesh, sweep = make_mesh((2,)), jaxstencil.stencil(lambda a: a[-1, 0] - a[0, 1] / 2)
    stepped = lambda u: lax.fori_loop(0, 5, lambda _, u: sweep(u) / 2, u)
    got, hlo = run_checked(jaxstencil.shard(fuse(stepped), mesh, P("x")), U)
    assert is_native(hlo)
    assert_close(got, stepped(U))
    local = lambda u: smooth(looped(2, u)) + lax.psum(u, "x")
    mapped = lambda fun: jax.shard_map(fun, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    got, notes = run_noted(jax.grad(lambda u: mapped(fuse(local, backend="llvm"))(u).var()), U)
    assert passes(notes)
    assert_close(got, jax.grad(lambda u: mapped(local)(u).var())(U))


def test_masks_reach_a_branch_inside():
    fun = fuse(lambda u: smooth(lax.cond(u[0, 0] > 0, jnp.sqrt, jnp.negative, u)).sum())
    both = jnp.stack([U + 1, -U - 1])
    slopes = jax.grad(lambda us: jaxstencil.vmap(fun)(us).sum())(both)
    assert_close(slopes, jnp.stack([jax.grad(fun)(u) for u in both]))


@pytest.mark.triton("cuda")
def test_lifted_programs_compile_for_an_h100():
    def fun(f):
        step = lambda _, f: (0.9 * jnp.roll(f, 1, 1)).at[0].set(f[1])
        f = lax.fori_loop(0, 40, step, f)
        return jnp.pad(f.sum(-1), 1, "reflect")[::2, 1:] ** 2, jnp.diff(f, axis=0).max()

    colours = jax.ShapeDtypeStruct((1024, 1024, 3), np.float32)
    with registry.collect_notes() as notes:
        hlo = no_gpu.compiled_for_h100(fuse(fun, backend="triton"), colours).as_text()
    assert "triton_kernel_call" in hlo
    assert "steps per pass" in notes[0] and passes(notes) == len(notes) > 1, notes


def test_a_table_that_is_changed_in_place_is_read_as_lax_scan_reads_it():
    order = np.arange(90, dtype=np.int32)
    step = lambda u, _: (0.5 * u[:, order] + order, None)
    for _ in range(2):
        assert_close(jaxstencil.scan(step, U, length=2), lax.scan(step, U, length=2))
        order[:] = np.roll(order, 1)


@pytest.mark.parametrize("decorate", [fuse, jaxstencil.stencil])
@pytest.mark.filterwarnings("error")
def test_a_change_to_an_object_that_is_no_pytree_is_not_silent(decorate):
    class Settings:
        def __init__(self, inner=None):
            self.inner, self.rate = inner, 0.5

    run, settings = decorate(lambda a, p: a[0] * p.inner.rate), Settings(Settings())
    run(noise(3), settings)
    settings.inner.rate, settings._cache = 0.5, 1
    run(noise(3), settings)
    settings.inner.rate = 0.25
    with pytest.warns(RuntimeWarning, match="Settings has changed since the first call"):
        run(noise(3), settings)
