"""Random kernels in plain Python, whose oracle is Python running the same source."""

import dataclasses
import itertools
import linecache
import math
import zlib

import numpy as np

import jaxstencil
from tests import reference
from tests.fuzz.program import Program, values

_FLOATS, _INTS, _ARRAYS = ("x", "y", "z"), ("m", "n"), ("u", "v")
_HALO = ((-2, 2),)
_START = ["m, n, u, v = 0, 1, np.zeros(3), np.ones(3)", "items = [0.5, x]"]


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a statement stands."""

    depth: int
    counters: tuple = ()
    is_in_loop: bool = False

    def deeper(self, *counters):
        is_in_loop = self.is_in_loop or bool(counters)
        return _Place(self.depth - 1, self.counters + counters, is_in_loop)


class _Writer:
    """Values stay small, and every loop ends, but only if the tests around it are heeded."""

    def __init__(self, dice):
        self.dice, self.helpers, self.serial = dice, [], itertools.count()

    def one_of(self, *options):
        return self.dice.pick(*options)()

    def whole(self, place):
        name = self.dice.pick(*_INTS, *place.counters, *place.counters)
        return self.one_of(
            lambda: name,
            lambda: f"({name} + {self.dice.between(1, 3)})",
            lambda: str(self.dice.between(0, 3)),
            lambda: f"int({self.number(place, 0)} * 1.37)",
        )

    def element(self, place):
        if self.dice.chance(0.25):
            return f"items[{self.whole(place)} % 2]"
        return f"{self.dice.pick(*_ARRAYS)}[{self.whole(place)} % 3]"

    def number(self, place, depth=2):
        pick, inner = self.dice.pick, lambda: self.number(place, depth - 1)
        name = pick(*_FLOATS)
        if depth == 0 or self.dice.chance(0.25):
            return pick(name, name, f"a[{self.dice.between(-2, 2)}]", f"w[{pick(0, 1)}]")
        return self.one_of(
            lambda: self.element(place),
            lambda: f"a[{self.whole(place)} % 5 - 2]",
            lambda: f"(0.61 * {inner()} {pick('+', '-')} 0.37 * {inner()})",
            lambda: f"{pick('math.sin', 'np.tanh')}({inner()} * {inner()} + 0.3)",
            lambda: f"{pick('min', 'max')}({inner()}, {inner()} + 0.013)",
            lambda: f"({inner()} if {self.test(place, depth - 1)} else {inner()})",
            lambda: f"({pick('math.sqrt', 'np.log')}({name}) if {name} > 0.21 else 0.3)",
            lambda: f"(0.13 * ({self.whole(place)} % 7))",
        )

    def test(self, place, depth=1):
        pick, inner = self.dice.pick, lambda: self.test(place, depth - 1)
        bound = lambda: f"{self.dice.uniform(-0.7, 0.7):.5f}"
        if depth > 0 and self.dice.chance(0.35):
            return pick(f"({inner()} and {inner()})", f"({inner()} or not {inner()})")
        return self.one_of(
            lambda: f"{self.number(place, depth)} {pick('<', '>')} {bound()}",
            lambda: f"{self.number(place, 0)} > {self.number(place, 0)} + {bound()}",
            lambda: f"-0.813 < {self.number(place, 0)} <= {bound()}",
            lambda: f"{self.whole(place)} {pick('% 2', '== 1', 'in (0, 2)')}",
        )

    def simple(self, place):
        pick, name = self.dice.pick, self.dice.pick(*_FLOATS)
        first, second = self.dice.permutation(_ARRAYS)
        options = [
            lambda: f"{name} = {self.number(place)}",
            lambda: f"{name} += 0.3 * math.cos({self.number(place, 1)})",
            lambda: f"{pick(*_INTS)} = ({self.whole(place)} + {self.whole(place)}) % 5",
            lambda: f"{self.element(place)} = {self.number(place, 1)}",
            lambda: f"{self.element(place)} -= 0.3 * math.cos({name})",
            lambda: pick(
                "x, y = y, x",
                "u, v = v, u",
                f"{first} = {second}.copy()",
                f"{first} = 0.5 * ({second} + {name})",
                f"{first} *= 0.7",
                f"{first}[1:] = {second}[:2]",
                f"{first}[::-1][0] = {name}",
            ),
        ]
        if self.helpers:
            call = f"{pick(*self.helpers)}(a, w, {self.number(place, 1)}, {first})"
            options.append(lambda: f"{name} = {call}")
        return [self.one_of(*options)]

    def exit(self, place):
        ways = [f"return {self.number(place, 1)}", *["break", "continue"] * 2 * place.is_in_loop]
        return [self.dice.pick(*ways)]

    def branch(self, place):
        heads = [f"if {self.test(place)}:"]
        heads += [f"elif {self.test(place)}:"] * self.dice.chance(0.25)
        heads += ["else:"] * self.dice.chance(0.4)
        return [x for head in heads for x in (head, *self.block(place.deeper(), exits=0.35))]

    def loop(self, place):
        i = f"i{next(self.serial)}"
        if self.dice.chance(0.15):
            body = self.block(place.deeper("m"))
            loop = [f"while {i} < 2.9:", f"    {i} *= 2.3", *body, f"z = 0.2 * {i}"]
            return [f"{i} = {self.number(place, 0)}", f"if {i} > 0.11:", *_indented(loop)]
        step = f"    {i} += 1"
        head = self.one_of(
            lambda: [f"for {i} in range({self.dice.between(0, 3)}):"],
            lambda: [f"for {i} in {self.dice.pick('(2, 0)', 'range(2, 0, -1)')}:"],
            lambda: [f"for {i} in range({self.whole(place)} % 4):"],
            lambda: [f"{i} = 0", f"while {i} < 3:", step],
            lambda: [f"{i} = 0", f"while {self.test(place)} and {i} < 3:", step],
            lambda: [f"{i} = 0", "while True:", step, f"    if {i} > m % 4:", "        break"],
        )
        otherwise = ["else:", *self.block(place.deeper(), 0.3)] if self.dice.chance(0.25) else []
        return [*head, *self.block(place.deeper(i)), *otherwise]

    def block(self, place, exits=0.05, most=2):
        kinds = [self.simple] * 3 + [self.branch, self.branch, self.loop] * (place.depth > 0)
        lines = []
        for _ in range(self.dice.between(max(most - 2, 1), most)):
            lines += self.dice.pick(*kinds)(place)
        return _indented(lines + (self.exit(place) if self.dice.chance(exits) else []))

    def function(self, head, start, depth, most):
        total = "x + 0.7 * y - z + m - 0.3 * n + u[0] - u[1] + u[2] + v.sum() + sum(items)"
        body = self.block(_Place(depth), 0, most)
        return [head, *_indented(start), *body, f"    return 0.1 * ({total})"]

    def module(self):
        lines = []
        for name in ["first", "second"][: self.dice.pick(0, 0, 1, 1, 2)]:
            start = ["y, z = a[1], 0.25", *_START, "u[:] = given"]
            *body, end = self.function(f"def {name}(a, w, x, given):", start, 2, 2)
            lines += [*body, "    given[m % 3] = u[1]", end]
            self.helpers.append(name)
        start = ["x, y, z = a[0], a[-1] * w[0], 0", *_START]
        return "\n".join([*lines, *self.function("def kernel(a, w):", start, 3, 4), ""])


def _indented(lines):
    return ["    " + line for line in lines]


def _defined(source):
    filename, scope = f"<random kernel {zlib.crc32(source.encode())}>", {"math": math, "np": np}
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), scope)
    return scope["kernel"]


def kernel(dice, dtype):
    source = _Writer(dice).module()
    fun, boundary = _defined(source), dice.pick("skip", "wrap", "constant")
    options = {"boundary": boundary, "neighborhood": _HALO, "dtype": dtype}

    def ours(backend, a, w):
        return [jaxstencil.stencil(fun, backend=backend, **options)(a, w=w)]

    def expected(a, w):
        cell = lambda window: float(fun(window, w))
        return [reference.stencil(cell, a, halo=_HALO, boundary=boundary)]

    inputs = [values((dice.between(5, 24),), dtype), values((2,), dtype)]
    return Program(f"{boundary=}\n{source}", inputs, ours, expected)
