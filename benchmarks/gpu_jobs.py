"""The checks and timings of `python -m benchmarks.gpu`."""

import dataclasses
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from benchmarks import harness, plain_programs
from benchmarks.stencils import Shifted
from jaxstencil._api.conformance.check import all_cases, check_case
from jaxstencil.lowering import records, registry
from jaxstencil.lowering.triton import step_tiling, tiling
from tests.stencils import operations as kernels


@dataclasses.dataclass(frozen=True)
class Run:
    """What a job gets. A dry run tries each job's code on the CPU, and its times mean nothing."""

    report: harness.Report
    is_dry: bool
    # Each kind and size of work that was timed, and how many times as fast as XLA Triton was.
    gains: list = dataclasses.field(default_factory=list)

    @property
    def backend(self):
        return "triton_interpreter" if self.is_dry else "triton"

    def some(self, items):
        return list(items)[:1] if self.is_dry else list(items)

    def field(self, *shape, seed=0):
        shape = [4 + size % 2 for size in shape] if self.is_dry else shape
        return jax.random.uniform(jax.random.key(seed), shape)

    def race(self, contenders):
        """Calls are queued twenty at a time, so that the card is never waiting for Python."""
        if self.is_dry:
            return harness.race(contenders, seconds=0, least_rounds=1)
        return harness.race(contenders, seconds=0.5, calls=20)

    def compare(self, job, on, plain, *arrays, tolerance=1e-5, **others):
        """Times `on(backend)` for Triton and for "xla", and `plain`, which is ordinary JAX.

        `others` are calls that are ready to time, and have no say in the record.
        """
        compiled = lambda fun: functools.partial(jax.jit(fun).lower(*arrays).compile(), *arrays)
        with registry.collect_reports() as reports:
            calls = {"jaxstencil": compiled(on(self.backend))}
        calls |= {"xla": compiled(on("xla")), "plain JAX": compiled(plain)}
        for name in "jaxstencil", "xla":
            assert_agree(calls[name](), calls["plain JAX"](), tolerance)
        self.report.times(job, seconds := self.race(calls | others))
        gain = min(seconds["xla"], seconds["plain JAX"]) / seconds["jaxstencil"]
        ours = (x for x in reports if x.backend == self.backend)
        works = {records.Work.of(x.primitive.name, x.operands, x.params) for x in ours} - {None}
        assert works, f"nothing of {job} ran on {self.backend}"
        self.gains.extend((*work, gain) for work in works)
        return seconds

    def check_each(self, what, checks):
        """Runs every check, even after one fails, since time on a card is scarce."""
        checks, failures = self.some(checks.items()), []
        for name, check in checks:
            try:
                check()
            except Exception as error:
                failures.append(f"{name}: {error}")
        self.report.figure(f"{what} passed", len(checks) - len(failures), f"of {len(checks)}")
        if failures:
            raise AssertionError("\n\n".join(failures))


def assert_agree(ours, theirs, tolerance=1e-5):
    """Compares on the card, since the arrays are large. A NaN fails."""
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        error = jnp.abs(mine - other).max() / jnp.abs(other).max()
        if not error <= tolerance:
            raise AssertionError(f"The results differ by {error:.1e} of the largest.")


def size_of(array):
    return "x".join(map(str, array.shape))


def conformance(run):
    cases = all_cases().items()
    checks = {name: functools.partial(check_case, case, run.backend) for name, case in cases}
    run.check_each("conformance cases", checks)


def operations(run):
    def check(name):
        with jax.default_matmul_precision("highest"):
            kernels.check(name, run.backend)

    checks = {name: functools.partial(check, name) for name in kernels.OPERATIONS}
    run.check_each("groups of operations", checks)


def huge_array(run):
    rows, columns = (9, 8) if run.is_dry else (2**16 + 1, 2**15)
    down, across = (np.uint8(np.arange(size) % 251) for size in (rows, columns))
    x = jax.jit(jnp.add)(down[:, None], across)
    options = {"boundary": "wrap", "dtype": np.uint8, "backend": run.backend}
    result = jaxstencil.stencil(lambda a: a[-1, 0] + a[0, 1], **options)(x)
    for row in 0, rows // 2, rows - 1:
        expected = down[row - 1] + across + down[row] + np.roll(across, -1)
        np.testing.assert_array_equal(result[row], expected)
    run.report.figure("elements in the largest array checked", x.size, "elements")


def differences(a):
    rank = len(a.shape)
    steps = [tuple(k * (i == axis) for i in range(rank)) for axis in range(rank) for k in (-1, 1)]
    return a[(0,) * rank], [a[step] - a[(0,) * rank] for step in steps]


def linear(a):
    centre, around = differences(a)
    return centre + 0.1 * sum(around)


def nonlinear(a):
    centre, around = differences(a)
    return centre + 0.1 * sum(d / (1 + d * d) for d in around)


PROBLEMS = [
    ((1024, 1024), "constant"),
    ((8192, 8192), "constant"),
    ((8192, 8192), "wrap"),
    ((8191, 8193), "edge"),
    ((512, 512, 512), "constant"),
    ((512, 512, 512), "wrap"),
]


def compare_stencils(run, job, kernel, rule, transform, arrays):
    """Times `transform(stencil)(*arrays)` beside a copy, which moves two fields."""
    job = f"{job}, {size_of(arrays[0])}, {rule}"
    seconds = run.compare(
        job,
        lambda backend: transform(jaxstencil.stencil(kernel, boundary=rule, backend=backend)),
        transform(lambda a: kernel(Shifted(a, rule))),
        *arrays,
        copy=functools.partial(jax.jit(jnp.copy), arrays[0]),
    )
    share = (len(arrays) + 1) / 2 * seconds["copy"] / seconds["jaxstencil"]
    run.report.figure(f"{job}: bandwidth", 100 * share, "% of a copy's")


def stencils(run):
    for shape, rule in run.some(PROBLEMS):
        compare_stencils(run, "stencil", linear, rule, lambda f: f, [run.field(*shape)])


def pullbacks(run):
    pullback = lambda f: lambda x, cotangent: jax.vjp(f, x)[1](cotangent)[0]
    for shape, rule in run.some(PROBLEMS[::-1]):
        arrays = [run.field(*shape), run.field(*shape, seed=1)]
        compare_stencils(run, "nonlinear pullback", nonlinear, rule, pullback, arrays)


def stepping(run):
    def compare(shape, rule):
        x, steps = run.field(*shape), 3 if run.is_dry else 120

        def on(backend):
            step = jaxstencil.stencil(linear, boundary=rule, backend=backend)
            return lambda u: jaxstencil.iterate(step, u, steps)

        with mock.patch.object(step_tiling, "_MOST_STEPS", 1):
            single = functools.partial(jax.jit(on(run.backend)).lower(x).compile(), x)
        plain = functools.partial(lax.fori_loop, 0, steps, lambda _, u: linear(Shifted(u, rule)))
        run.compare(
            f"{steps} steps, {size_of(x)}, {rule}", on, plain, x, **{"step by step": single}
        )

    shapes = (512, 512), (4096, 4096), (4096, 4096), (256, 256, 256)
    for problem in run.some(zip(shapes, ["constant", "constant", "wrap", "constant"])):
        compare(*problem)


def programs(run):
    names = "harris", "heat", "jacobi", "yee", "boltzmann_first", "total_variation", "multigrid"
    for name in run.some(names):
        fun, arguments = getattr(plain_programs, name)(64 if run.is_dry else 1)
        on = lambda backend, fun=fun: jaxstencil.fuse(fun, backend=backend)
        run.compare(f"fuse: {name}", on, fun, *arguments, tolerance=1e-4)


def windows(run):
    def shifted(x, side):
        ends = itertools.product(range(side), repeat=2)
        return jnp.stack([x[i : i + len(x) - side + 1, j : j + len(x) - side + 1] for i, j in ends])

    def reduced(start, op):
        def plain(x, side):
            down = lax.reduce_window(x, start, op, (side, 1), (1, 1), "VALID")
            return lax.reduce_window(down, start, op, (1, side), (1, 1), "VALID")

        return plain

    weights = np.cos(np.arange(225, dtype="f") ** 2).reshape(15, 15)
    correlated = lambda x, _: jax.scipy.signal.correlate2d(x, weights, "valid")

    def compare(name, side, reduce, plain):
        x = jax.random.uniform(jax.random.key(0), (side + 2 if run.is_dry else 4096,) * 2)
        kernel = lambda a: reduce(a[0:side, 0:side])
        on = lambda backend: jaxstencil.stencil(kernel, boundary="valid", backend=backend)
        job = f"{name} of {side}x{side}, {size_of(x)}"
        run.compare(job, on, lambda x: plain(x, side), x, tolerance=1e-4)

    for problem in run.some(
        [
            ("sum", 31, jnp.sum, reduced(0.0, lax.add)),
            ("minimum", 31, jnp.min, reduced(np.inf, lax.min)),
            ("weighted sum", 15, lambda window: (window * weights).sum(), correlated),
            ("median", 7, jnp.median, lambda x, side: jnp.median(shifted(x, side), 0)),
        ]
    ):
        compare(*problem)


def sweeps(run):
    """Time warping. In plain JAX each row is an associative scan, of sums and minima."""

    def kernel(total):
        i, j = total.position
        before = jnp.minimum(jnp.minimum(total[-1, 0], total[0, -1]), total[-1, -1])
        return total[0, 0] + jnp.where(i + j == 0, 0, before)

    def next_row(above, cost):
        entering = cost + jnp.minimum(above, jnp.append(np.inf, above[:-1]))
        join = lambda a, b: (a[0] + b[0], jnp.minimum(a[1] + b[0], b[1]))
        return (lax.associative_scan(join, (cost, entering))[1],) * 2

    def plain(cost):
        first = jnp.cumsum(cost[0])
        return jnp.vstack([first, lax.scan(next_row, first, cost[1:])[1]])

    options = {"boundary": "constant", "cval": np.inf}
    on = lambda backend: jax.vmap(jaxstencil.sweep(kernel, **options, backend=backend))
    for shape in run.some([(1, 2048, 2048), (16, 512, 512), (1024, 128, 128)]):
        x = run.field(*shape)
        run.compare(f"time warping, {size_of(x)}", on, jax.vmap(plain), x, tolerance=1e-4)


def masked_loops(run):
    """Each lane takes up to 200 trips. Its count is exact, so every back end takes as many."""

    def lane(loop, x):
        step = lambda state: (state[0] - 0.5, 0.9 * state[1] + jnp.sin(state[0]))
        return loop(lambda state: state[0] > 0, step, (100 * x, x))[1]

    def on(backend):
        loop = functools.partial(jaxstencil.masked_while, backend=backend)
        return jax.vmap(functools.partial(lane, loop))

    for lanes in run.some([256, 2**14, 2**20]):
        plain = jax.vmap(functools.partial(lane, lax.while_loop))
        run.compare(f"loops in {lanes} lanes", on, plain, run.field(lanes), tolerance=1e-4)


def recurrences(run):
    def compare(shape, axis):
        step = lambda y, x: (0.9 * y + 0.1 * jnp.tanh(x - y),) * 2

        def plain(x):
            x = jnp.moveaxis(x, axis, 0)
            return jnp.moveaxis(lax.scan(step, jnp.zeros_like(x[0]), x, unroll=8)[1], 0, axis)

        def on(backend):
            return lambda x: jaxstencil.scan_along_axis(step, 0.0, x, axis=axis, backend=backend)[1]

        x = run.field(*shape)
        run.compare(f"recurrence along axis {axis} of {size_of(x)}", on, plain, x)

    for problem in run.some(
        [((1, 4096), 1), ((256, 4096), 1), ((2**18, 256), 1), ((256, 2**18), 0)]
    ):
        compare(*problem)


def tiles(run):
    for shape in run.some([(8192, 8192), (512, 512, 512)]):
        x = run.field(*shape)
        sweep = lambda: jaxstencil.stencil(linear, boundary="constant", backend=run.backend)
        compiled = {"jaxstencil": jax.jit(sweep()).lower(x).compile()}
        for row, cells in run.some(itertools.product([256, 512, 1024, 2048], [4, 8, 16])):
            with mock.patch.multiple(tiling, _ROW_BYTES=row, _MOST_CELLS_PER_THREAD=cells):
                name = f"rows of {row} bytes, {cells} cells a thread"
                compiled[name] = jax.jit(sweep()).lower(x).compile()
            assert_agree(compiled[name](x), compiled["jaxstencil"](x))
        calls = {name: functools.partial(each, x) for name, each in compiled.items()}
        run.report.times(f"tiles, {size_of(x)}", run.race(calls))


# Each takes a `Run`, and raises on a wrong value.
CHECKS = [conformance, operations, huge_array]
TIMINGS = [stencils, pullbacks, stepping, programs, windows, sweeps, masked_loops, recurrences]
TUNINGS = [tiles]
