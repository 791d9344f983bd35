"""Makes the program of a seed, and compares each back end with the reference."""

import contextlib
import dataclasses
import functools
import importlib.util

import jax
import numpy as np

from examples import own_backend
from tests.fuzz import filters, loops, plain, python, rings, stencils, stepping, sweeps, views
from tests.fuzz.program import UNFUSED, Dice, Program, is_float
from tests.fuzz.transformations import TRANSFORMATIONS, difference_step
from tests.stepping.programs import random_schedule

BATCH = 8
PASSES = ("agrees", "undecided")
FLOATS = ("float32", "float64")
INTEGERS = ("int32", "uint32", "int64")
NARROW = ("uint8", "int16")
RARE = ("bool", "int8", "uint16", "uint64")
# Each generator, its share of the programs, and the dtypes that it takes.
FAMILIES = {
    "stencil": (stencils.stencil, 28, FLOATS * 6 + INTEGERS + NARROW),
    "chain": (stencils.chain, 3, FLOATS),
    "steps": (stepping.steps, 2, FLOATS),
    "plain": (plain.function, 30, FLOATS * 6 + INTEGERS + NARROW + RARE),
    "plain loop": (plain.loop, 15, FLOATS * 6 + INTEGERS + NARROW + RARE),
    "strided": (views.strided, 32, FLOATS * 5 + INTEGERS + NARROW + ("bool",)),
    "rolling": (views.rolling, 2, FLOATS),
    "windows": (views.windows, 6, FLOATS),
    "ring": (rings.ring, 8, FLOATS * 5 + INTEGERS + NARROW + ("bool",)),
    "masked": (loops.masked, 7, FLOATS),
    "recurrence": (loops.recurrence, 10, FLOATS * 5 + INTEGERS),
    "signal": (loops.signal, 2, FLOATS),
    "wide stencil": (functools.partial(stencils.stencil, wide=True), 3, FLOATS * 3 + NARROW),
    "python": (python.kernel, 5, FLOATS),
    "sweep": (sweeps.sweep, 14, FLOATS * 5 + INTEGERS + NARROW),
    "line": (loops.line, 3, FLOATS),
    "channels": (stencils.channels, 3, FLOATS),
    "image": (filters.image, 4, FLOATS * 2 + NARROW),
    "series": (filters.series, 2, FLOATS),
    "replay": (rings.replay, 2, FLOATS * 2 + NARROW),
}
_DEPTHS = [0.52, 0.32, 0.115, 0.035, 0.01]
_LAYERS = ["jit", "checkpoint", "fuse", "masked", "scan", "scan", *["vmap", "jvp", "grad"] * 3]
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_TRITON_SHARE, _OWN_SHARE = 0.04, 0.06
# The interpreter runs a block at a time, in Python.
_TRITON_ELEMENTS = 3000
# By the number of derivatives, as a share of the largest expected value, or of 1.
_TOLERANCES = {"float64": [1e-10, 2e-6, 5e-5], "float32": [1e-4, 3e-4, 1e-3]}


@dataclasses.dataclass(frozen=True)
class Trial:
    seed: int
    family: str
    dtype: str
    stack: list
    program: Program
    backends: list
    is_eager: bool

    @classmethod
    def of(cls, seed, *families):
        dice, families = Dice(seed), families or list(FAMILIES)
        shares = np.array([FAMILIES[name][1] for name in families])
        family = (
            str(dice.choice(families, p=shares / shares.sum())) if families[1:] else families[0]
        )
        generate, _, dtypes = FAMILIES[family]
        dtype = dice.pick(*(name for name in dtypes if _has_x64(seed) or "64" not in name))
        program, stack = generate(dice, np.dtype(dtype)), []
        for _ in range(dice.choice(len(_DEPTHS), p=_DEPTHS)):
            is_smooth = dtype in FLOATS and program.derivatives < 2
            stack.append(dice.pick(*(x for x in _LAYERS if is_smooth or x not in ("jvp", "grad"))))
            program = TRANSFORMATIONS[stack[-1]](dice, program)
        is_small = sum(draw(dice).size for draw in program.inputs) < _TRITON_ELEMENTS
        has_triton = dice.chance(_TRITON_SHARE) and is_small and _HAS_TRITON
        backends = [name for name in program.backends if has_triton or "triton" not in name]
        backends += [own_backend.NAME] * ("llvm" in backends and dice.chance(_OWN_SHARE))
        is_eager = program.runs_eagerly and dice.chance(0.01)
        return cls(seed, family, dtype, stack, program, list(backends), is_eager)

    def __str__(self):
        return f"{self.family} in {self.dtype}{', eagerly' * self.is_eager}: {self.program.text}"

    def arguments(self, attempt=0):
        dice = Dice(self.seed, 2, attempt)
        return [draw(dice) for draw in self.program.inputs]

    def check(self, backend):
        """Raises on a mismatch. False if every input tried lay on a kink, so nothing was shown."""
        fun = functools.partial(self.program.ours, backend)
        if backend == "exported":
            run = lambda *xs: jax.export.export(jax.jit(fun))(*xs).call(*xs)
        else:
            run = (lambda *xs: fun(*map(jax.numpy.asarray, xs))) if self.is_eager else jax.jit(fun)
        with _settings(self.seed):
            return any(self.agrees(xs, [run(*xs)]) for xs in map(self.arguments, range(8)))

    def agrees(self, xs, results):
        """Like `check`, for the results of several back ends on one input."""
        expected = self._expected(xs, 1)
        for found in jax.device_get(results):
            if problem := self._difference(found, expected):
                if self.is_own_oracle and not self._difference(found, self._one_by_one(xs)):
                    continue
                # Differences across a kink change with the step, and say nothing of the derivative.
                assert self._difference(self._expected(xs, 0.43), expected, 0.3), problem
                return False
            dtypes = {y.dtype.name for y in found if is_float(y)}
            assert dtypes <= {self.dtype}, f"results are {dtypes}"
        return True

    @property
    def is_own_oracle(self):
        return self.family.startswith("plain")

    def _one_by_one(self, xs):
        """XLA's own fusions can drop a NaN, or update an array that they are still reading."""
        with jax.disable_jit():
            return jax.device_get(self.program.ours(UNFUSED, *map(jax.numpy.asarray, xs)))

    def _expected(self, xs, scale):
        if self.is_own_oracle:
            # A result that moves much with the last bits of the inputs lies on a kink.
            nudge = lambda x: x * (1 + 8 * np.finfo(x.dtype).eps * Dice(0).uniform(-1, 1, x.shape))
            xs = [nudge(x).astype(x.dtype) if is_float(x) and scale != 1 else x for x in xs]
            return jax.device_get(jax.jit(functools.partial(self.program.ours, UNFUSED))(*xs))
        difference_step.set(scale * (1e-6 if self.program.derivatives < 2 else 5e-5))
        with np.errstate(over="ignore"):
            ys = self.program.expected(*(x.astype(float) if is_float(x) else x for x in xs))
        return [np.asarray(y) for y in ys]

    def _difference(self, found, expected, scale=1):
        if (shapes := [y.shape for y in found]) != (wanted := [y.shape for y in expected]):
            return f"shapes are {shapes}, not {wanted}"
        largest = max(
            [1, *(abs(y[np.isfinite(y)]).max(initial=0) for y in expected if is_float(y))]
        )
        for i, (ours, theirs) in enumerate(zip(found, expected)):
            if is_float(theirs):
                tolerance = _TOLERANCES[self.dtype][self.program.derivatives]
                wrong = ~np.isclose(ours, theirs, 0, scale * tolerance * largest, equal_nan=True)
            else:
                wrong = ours != theirs
            if wrong.any():
                at = np.unravel_index(wrong.argmax(), wrong.shape)
                where = f"{wrong.sum()} of {wrong.size} places, as at {list(map(int, at))}"
                return f"result {i} differs in {where}: {ours[at]}, not {theirs[at]}"
        return None


def outcomes(trials):
    """For each trial, by back end: "agrees", "undecided", or what went wrong.

    The trials are of one batch, and are compiled as one program, which costs less. If anything is
    amiss, each runs alone.
    """
    shared = [
        [name for name in trial.backends if name in ("xla", "llvm", "auto") and not trial.is_eager]
        for trial in trials
    ]

    def together(arguments):
        return [
            [trial.program.ours(name, *xs) for name in names]
            for trial, names, xs in zip(trials, shared, arguments)
        ]

    arguments, agreed, failure = [trial.arguments() for trial in trials], [False] * len(trials), ""
    if len(trials) > 1:
        try:
            with _settings(trials[0].seed):
                agreed = list(map(Trial.agrees, trials, arguments, jax.jit(together)(arguments)))
        except Exception as error:
            failure = f"only when compiled with the rest of its batch: {_summary(error)}"
    found = [
        {name: "agrees" if ok and name in names else _alone(trial, name) for name in trial.backends}
        for trial, names, ok in zip(trials, shared, agreed)
    ]
    if failure and all(text in PASSES for each in found for text in each.values()):
        found[0]["batch"] = failure
    return found


def _alone(trial, backend):
    try:
        return "agrees" if trial.check(backend) else "undecided"
    except Exception as error:
        return _summary(error)


def _summary(error):
    return f"{type(error).__name__}: {error}"[:400]


def _has_x64(seed):
    return seed // BATCH % 3 > 0


@contextlib.contextmanager
def _settings(seed):
    """Every other batch has a random vector width, number of workers and tiling."""
    batch = seed // BATCH
    with jax.enable_x64(_has_x64(seed)), contextlib.ExitStack() as stack:
        if batch % 2:
            stack.enter_context(random_schedule(Dice(batch, 1)))
            stack.enter_context(sweeps.random_bands(Dice(batch, 3)))
        yield
