"""The time-stepping jobs in Devito and pystencils, each at its best settings on every core.

Those for forward runs return `(run, result)`. `result` comes from the given state, and `run` is
timed. It works in buffers that it already has, which spares it the page faults of a JAX call.
"""

import os

import numpy as np

from benchmarks import harness


def _devito():
    os.environ.update(
        DEVITO_LANGUAGE="openmp", DEVITO_LOGGING="ERROR", OMP_NUM_THREADS=str(harness.CORES)
    )
    import devito

    return devito


def _tuned(devito, equations, steps, reset, read):
    """The faster of two of Devito's optimisation modes, at the blocks that it tunes itself."""
    runs = {}
    for name, options in {"plain": {}, "blocked": {"blockinner": True}}.items():
        operator = devito.Operator(equations, opt=("advanced", options))
        arguments = operator.arguments(time_m=0, time_M=steps - 1, autotune="basic")
        tuned = {key: value for key, value in arguments.items() if "blk" in key and "size" in key}
        runs[name] = lambda o=operator, t=tuned: o.apply(time_m=0, time_M=steps - 1, **t) and None
    reset()
    seconds = harness.race(runs, seconds=0, least_rounds=1)
    run = runs[min(seconds, key=seconds.get)]
    reset()
    run()
    return run, read()


def devito_jacobi(u0, steps):
    devito = _devito()
    grid = devito.Grid(u0.shape)
    u, (x, y), t = devito.TimeFunction(name="u", grid=grid), grid.dimensions, grid.stepping_dim
    mean = 0.25 * (u[t, x - 1, y] + u[t, x + 1, y] + u[t, x, y - 1] + u[t, x, y + 1])

    def reset():
        u.data[:] = u0

    equations = [devito.Eq(u.forward, mean, subdomain=grid.interior)]
    return _tuned(devito, equations, steps, reset, lambda: np.array(u.data[steps % 2]))


def devito_gray_scott(state, steps, react):
    """Devito has no periodic grids, so equations of its own copy the ghost rows at each step."""
    devito = _devito()
    grid = devito.Grid(state[0].shape)
    (x, y), t, (rows, columns) = grid.dimensions, grid.stepping_dim, grid.shape
    u, v = fields = [devito.TimeFunction(name=name, grid=grid) for name in "uv"]
    laplacian = lambda f: f[t, x - 1, y] + f[t, x + 1, y] + f[t, x, y - 1] + f[t, x, y + 1] - 4 * f
    equations = []
    for f in fields:
        equations += [
            devito.Eq(f[t, -1, y], f[t, rows - 1, y]),
            devito.Eq(f[t, rows, y], f[t, 0, y]),
        ]
    for f in fields:
        equations.append(devito.Eq(f[t, x, -1], f[t, x, columns - 1]))
        equations.append(devito.Eq(f[t, x, columns], f[t, x, 0]))
    following = react(u, v, laplacian(u), laplacian(v))
    equations += [devito.Eq(f.forward, value) for f, value in zip(fields, following)]

    def reset():
        u.data[:], v.data[:] = state

    read = lambda: [np.array(f.data[steps % 2]) for f in fields]
    return _tuned(devito, equations, steps, reset, read)


def devito_wave(u0, courant_squared, steps):
    devito = _devito()
    grid = devito.Grid(u0.shape, extent=tuple(n - 1.0 for n in u0.shape))
    u = devito.TimeFunction(name="u", grid=grid, time_order=2, space_order=8)
    c = devito.Function(name="c", grid=grid)
    c.data[:] = courant_squared

    def reset():
        u.data[:] = u0

    following = 2 * u - u.backward + c * u.laplace.evaluate.subs(grid.spacing_map)
    read = lambda: np.array(u.data[steps % 3])
    return _tuned(devito, [devito.Eq(u.forward, following)], steps, reset, read)


def devito_shot(courant, damping, wavelet, source, receivers):
    """The gradient of half the traces' energy, with every state kept, which is Devito's fastest.

    The adjoint field `v` is scaled so that it obeys the same equation. As in Devito's own
    examples, the gradient is summed by parts in time, so that it needs no Laplacian.
    """
    devito, steps = _devito(), len(wavelet)
    grid = devito.Grid(courant.shape, extent=tuple(n - 1.0 for n in courant.shape))
    orders = {"grid": grid, "time_order": 2, "space_order": 8}
    u = devito.TimeFunction(name="u", save=steps + 2, **orders)
    v = devito.TimeFunction(name="v", **orders)
    c, d, total = (devito.Function(name=name, grid=grid) for name in ("c", "d", "total"))
    c.data[:], d.data[:] = courant, damping

    def points(name, cells):
        cells = np.column_stack(cells).astype(np.float32)
        return devito.SparseTimeFunction(
            name=name, grid=grid, npoint=len(cells), nt=steps + 2, coordinates=cells
        )

    push, echo, traces = points("push", source), points("echo", source), points("rec", receivers)
    push.data[1:-1, 0] = wavelet
    step = lambda f, old: d * (2 * f + c * f.laplace.evaluate.subs(grid.spacing_map) - d * old)
    forward = [
        devito.Eq(u.forward, step(u, u.backward)),
        push.inject(u.forward, push),
        traces.interpolate(u.forward),
    ]
    adjoint = [
        devito.Eq(v.backward, step(v, v.forward)),
        traces.inject(v.backward, traces * c * d),
        echo.interpolate(v.backward),
        devito.Inc(total, u.forward * (v.backward / d - 2 * v + d * v.forward)),
    ]
    operators = [devito.Operator(equations, opt="advanced") for equations in (forward, adjoint)]

    def run():
        v.data[:], total.data[:] = 0, 0
        for operator in operators:
            operator.apply(time_m=1, time_M=steps)
        gradient = np.array(total.data)
        gradient[source] -= np.vdot(push.data, echo.data) / damping[source]
        return gradient / courant**2

    return run


def _pystencils(assignments):
    import pystencils

    config = pystencils.CreateKernelConfig(target=pystencils.Target.CPU, default_dtype="float32")
    config.cpu.openmp.enable, config.cpu.openmp.num_threads = True, harness.CORES
    return pystencils.create_kernel(assignments, config).compile()


def _fields(names, like):
    import pystencils

    return [pystencils.Field.create_from_numpy_array(name, like) for name in names.split()]


def pystencils_jacobi(u0, steps):
    from pystencils import Assignment

    u, new = _fields("u new", u0)
    kernel = _pystencils(Assignment(new.center, 0.25 * (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1])))
    buffers = [u0.copy(), u0.copy()]

    def run():
        for _ in range(steps):
            kernel(u=buffers[0], new=buffers[1])
            buffers.reverse()

    run()
    return run, buffers[0].copy()


def pystencils_gray_scott(state, steps, react):
    from pystencils import Assignment

    buffers = [[np.pad(field, 1) for field in state] for _ in range(2)]
    u, v, new_u, new_v = _fields("u v new_u new_v", buffers[0][0])
    laplacian = lambda f: f[-1, 0] + f[1, 0] + f[0, -1] + f[0, 1] - 4 * f.center
    following = react(u.center, v.center, laplacian(u), laplacian(v))
    kernel = _pystencils([Assignment(f.center, x) for f, x in zip([new_u, new_v], following)])

    def run():
        for _ in range(steps):
            for f in buffers[0]:
                f[0], f[-1] = f[-2], f[1]
                f[:, 0], f[:, -1] = f[:, -2], f[:, 1]
            kernel(**dict(zip(["u", "v", "new_u", "new_v"], buffers[0] + buffers[1])))
            buffers.reverse()

    run()
    return run, [f[1:-1, 1:-1].copy() for f in buffers[0]]


def pystencils_wave(u0, courant_squared, steps, laplacian):
    from pystencils import Assignment

    speed, *buffers = (np.pad(x, 4) for x in (courant_squared, u0, u0))
    u, other, c = _fields("u other c", speed)
    following = 2 * u.center - other.center + c.center * laplacian(u)
    kernel = _pystencils(Assignment(other.center, following))

    def run():
        for _ in range(steps):
            kernel(u=buffers[0], other=buffers[1], c=speed)
            buffers.reverse()

    run()
    return run, buffers[0][4:-4, 4:-4, 4:-4].copy()
