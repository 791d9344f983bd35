"""Published JAX packages, untouched. Each function gives one of theirs, and its arguments."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.plain_programs import field


def cfd_advection(size=2048):
    """The advection terms of a flow under the van Leer limiter, in JAX-CFD."""
    from jax_cfd.base import advection, boundaries, grids

    grid, walls = grids.Grid((size, size)), boundaries.periodic_boundary_conditions(2)

    def terms(*arrays):
        velocity = tuple(
            grids.GridVariable(grids.GridArray(array, face, grid), walls)
            for array, face in zip(arrays, grid.cell_faces)
        )
        return [advection.advect_van_leer(part, velocity, 0.1).data for part in velocity]

    return terms, [field(size, size, seed=seed) - 0.5 for seed in range(2)]


def veros_advection(shape=(256, 256, 60)):
    """The fluxes of a tracer under the superbee limiter, in the ocean model Veros."""
    os.environ |= {"VEROS_BACKEND": "jax", "VEROS_FLOAT_TYPE": "float32", "VEROS_LOGLEVEL": "error"}
    from veros.core import advection
    from veros.state import get_default_state

    state, rng = get_default_state(), np.random.default_rng(0)
    with state.settings.unlock():
        state.settings.update(dict(zip(("nx", "ny", "nz"), shape), dt_tracer=0.1))
    state.initialize_variables()
    names, held = "u v w maskU maskV maskW dxt dyt dzt cost cosu".split(), state.variables

    def like(x):
        drawn = rng.uniform(0.1, 1, x.shape)
        return jnp.asarray(drawn > 0.2 if x.dtype == bool else drawn, x.dtype)

    with held.unlock():
        held.update({name: like(getattr(held, name)) for name in names})
    tracer = like(held.u[..., 0])
    return lambda state, tracer: advection.adv_flux_superbee(state, tracer), [state, tracer]


def xlb_cavity(size=672, steps=20):
    """A lid-driven cavity in the lattice Boltzmann library XLB."""
    import xlb
    from xlb.grid import grid_factory
    from xlb.operator.boundary_condition import EquilibriumBC, HalfwayBounceBackBC
    from xlb.operator.stepper import IncompressibleNavierStokesStepper

    backend, precision = xlb.ComputeBackend.JAX, xlb.PrecisionPolicy.FP32FP32
    xlb.init(xlb.velocity_set.D2Q9(precision, backend), backend, precision)
    grid = grid_factory((size, size), backend)
    sides, lid = grid.bounding_box_indices(), grid.bounding_box_indices(remove_edges=True)["top"]
    walls = np.unique(np.hstack([sides[name] for name in ("bottom", "left", "right")]), axis=-1)
    rules = [
        HalfwayBounceBackBC(indices=walls.tolist()),
        EquilibriumBC(rho=1.0, u=(0.05, 0.0), indices=lid),
    ]
    stepper = IncompressibleNavierStokesStepper(grid, rules)

    def run(f, spare, *masks):
        step = lambda time, f: stepper(f, spare, *masks, 1.5, time)[1]
        return lax.fori_loop(0, steps, step, f)

    return run, jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), list(stepper.prepare_fields()))


PROGRAMS = {
    "JAX-CFD: van Leer advection, 2048²": cfd_advection,
    "Veros: superbee advection, 256x256x60": veros_advection,
    "XLB: a lid-driven cavity, D2Q9 on 672², 20 steps": xlb_cavity,
}
