"""Windows whose cells are vectors, and rules for each field of a pytree."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil
from jaxstencil import Dirichlet, Neumann, stencil
from tests import reference
from tests.reference import noise

HALO = ((-1, 1), (-1, 1))
IMAGE, MASK = noise(5, 6, 3), noise(5, 6)
MIX = noise(3, 2)


@pytest.fixture(params=["first", "last"])
def channels(request):
    return request.param


def placed(array, channels, rank=2):
    """Everything here is written with its channels last."""
    extra = np.ndim(array) - rank
    return (
        np.moveaxis(array, range(rank, rank + extra), range(extra))
        if channels == "first"
        else array
    )


def expected(kernel, image, *masks, halo=HALO, boundary="skip", **options):
    """A reference for each channel pads it. `kernel` then sees all the channels of a cell."""
    is_valid = boundary == "valid"
    rules = [(boundary, boundary)] * 2
    padded = [reference.pad(x, (0, 1), halo, rules, 0) for x in (image, *masks)]
    cells = [
        range(-low * is_valid, size - high * is_valid, options.get("stride", 1))
        for size, (low, high) in zip(image.shape, halo)
    ]

    def value_at(*cell):
        value = np.asarray(kernel(*(_Window(x, cell, halo) for x in padded)))
        pairs = zip(cell, halo, image.shape)
        is_rim = any(i + low < 0 or i + high >= size for i, (low, high), size in pairs)
        if is_rim and boundary in ("skip", "keep"):
            return image[cell] if boundary == "keep" else np.zeros_like(value)
        return value

    return np.array([[value_at(i, j) for j in cells[1]] for i in cells[0]])


class _Window:
    def __init__(self, padded, cell, halo):
        self.padded, self.position = padded, cell
        self.centres = [i - low for i, (low, _) in zip(cell, halo)]

    def __getitem__(self, index):
        return self.padded[tuple(map(reference._shifted, index, self.centres))]


def check(found, wanted):
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=2e-5)


def blend(a, mask):
    return a[-1, 1] * mask[0, 0] + a[1, -1][::-1] * mask[1, 0]


RULES = [*reference.CELL_RULES, *reference.READ_RULES, Dirichlet(0.5), Neumann(0.25)]


@pytest.mark.parametrize("boundary", RULES, ids=str)
def test_every_rule(boundary, channels, backend):
    ours = stencil(blend, channels=channels, boundary=boundary, backend=backend)
    wanted = expected(blend, IMAGE, MASK, boundary=boundary)
    check(ours(placed(IMAGE, channels), MASK), placed(wanted, channels))


@pytest.mark.parametrize("shape", [(3,), (6, 1), (6, 3)])
@pytest.mark.parametrize("wall", [Dirichlet, Neumann])
def test_a_wall_has_its_channels_at_the_same_end(wall, shape, channels):
    kernel, values = lambda a: a[-1:2, 1].sum(-1 if channels == "first" else 0), noise(*shape)
    given = placed(np.atleast_2d(values), channels, 1)
    rules = lambda values: [wall(values), "wrap"]
    ours = stencil(kernel, channels=channels, boundary=rules(given), backend="llvm")
    planes = [
        reference.stencil(lambda a: a[-1:2, 1].sum(), plane, halo=HALO, boundary=rules(along))
        for plane, along in zip(placed(IMAGE, "first"), np.broadcast_to(values, (6, 3)).T)
    ]
    check(ours(placed(IMAGE, channels)), placed(np.stack(planes, -1), channels))


ROWS, COLUMNS = np.array([-1, 0, 1, 1]), np.array([1, -1, 0, 1])
READS = {
    "slices": lambda a, mask: a[-1:2, 1:-1:-1],
    "index arrays": lambda a, mask: a[ROWS, COLUMNS],
    "a slice and an index array": lambda a, mask: a[-1:1, COLUMNS],
    "an offset from data": lambda a, mask: a[(mask[0, 0] > 1) * 2 - 1, 1],
    "offsets from data": lambda a, mask: a[-1:1, (mask[0, -1:2] > 1) * 1],
}


@pytest.mark.parametrize("read", READS)
def test_every_kind_of_index(read, channels, any_backend):
    options = {"channels": channels, "boundary": "edge", "neighborhood": HALO}
    found = stencil(READS[read], backend=any_backend, **options)(placed(IMAGE, channels), MASK)
    wanted = expected(READS[read], IMAGE, MASK, boundary="edge")
    check(found, placed(np.moveaxis(wanted, -1, 2) if channels == "first" else wanted, channels))


def test_results_of_any_shape(channels, backend):
    kernel = lambda a: {
        "grey": a[0, 1].sum(),
        "mixed": a[-1, -1] @ MIX,
        "outer": a[1, 0][:, None] * MIX,
    }
    found = stencil(kernel, channels=channels, backend=backend)(placed(IMAGE, channels))
    for name in "grey", "mixed", "outer":
        wanted = expected(lambda a, name=name: kernel(a)[name], IMAGE)
        check(found[name], placed(wanted, channels))


def test_a_cell_with_two_axes_and_a_grid_with_one(channels):
    ours = stencil(lambda a: a[1].T, channels=channels, boundary="wrap", backend="llvm")
    wanted = np.roll(IMAGE, -1, 0).transpose(0, 2, 1)
    check(ours(placed(IMAGE, channels, 1)), placed(wanted, channels, 1))


def test_the_first_window_need_have_no_channels(channels):
    ours = stencil(lambda mask, a: blend(a, mask), channels=channels, boundary="wrap")
    wanted = expected(blend, IMAGE, MASK, boundary="wrap")
    check(ours(MASK, placed(IMAGE, channels)), placed(wanted, channels))


def test_python_and_a_position_before_any_index(channels, backend):
    def kernel(a):
        i, j = a.position
        total = 0.0
        for k in range(-1, 2):
            if a[k, -k][0] > 1 and i != j:
                total += a[k, -k]
        return total + 0 * a[0, 0]

    found = stencil(kernel, channels=channels, backend=backend)(placed(IMAGE, channels))
    check(found, placed(expected(kernel, IMAGE), channels))


@pytest.mark.parametrize("boundary", ["skip", "valid"])
def test_stride(boundary, channels, backend):
    ours = stencil(blend, channels=channels, boundary=boundary, stride=2, backend=backend)
    wanted = expected(blend, IMAGE, MASK, boundary=boundary, stride=2)
    check(ours(placed(IMAGE, channels), MASK), placed(wanted, channels))


def test_out(channels, backend):
    wanted = -IMAGE
    wanted[1:-1, 1:-1] = expected(blend, IMAGE, MASK, boundary="valid")
    out = placed(-IMAGE, channels).copy()
    ours = stencil(blend, channels=channels, backend=backend)
    check(ours(placed(IMAGE, channels), MASK, out=out), placed(wanted, channels))
    check(out, placed(wanted, channels))


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_a_large_window(reduction, channels, backend):
    image, halo = noise(9, 12, 2), ((-7, 7), (-8, 8))
    kernel = lambda axes: lambda a: getattr(a[-7:8, -8:9], reduction)(axes)
    axes = (1, 2) if channels == "first" else (0, 1)
    ours = stencil(kernel(axes), channels=channels, boundary="reflect", backend=backend)
    wanted = expected(kernel((0, 1)), image, halo=halo, boundary="reflect")
    check(ours(placed(image, channels)), placed(wanted, channels))


@pytest.mark.parametrize(
    ("kernel", "boundary"),
    [(blend, "keep"), (blend, Dirichlet(0.5)), (READS["an offset from data"], "symmetric")],
    ids=["keep", "wall", "offset"],
)
def test_a_batch_of_gradients(kernel, boundary, channels, backend):
    options = {"channels": channels, "boundary": boundary, "neighborhood": HALO}
    ours, images = stencil(kernel, backend=backend, **options), noise(2, 5, 6, 3)
    slopes = jax.vmap(jax.grad(lambda x: (ours(x, MASK) ** 2).sum()))
    found = slopes(np.stack([placed(x, channels) for x in images]))
    loss = lambda x: (expected(kernel, x, MASK, boundary=boundary) ** 2).sum()
    for image, slope in zip(images, found):
        wanted = reference.derivative(loss, [image], [IMAGE])
        np.testing.assert_allclose((slope * placed(IMAGE, channels)).sum(), wanted, rtol=1e-4)


def test_iterate_and_fuse(channels, backend):
    ours = stencil(blend, channels=channels, boundary="wrap", backend=backend)
    step = lambda x: 0.5 * ours(x, MASK)
    wanted = IMAGE
    for _ in range(3):
        wanted = 0.5 * expected(blend, wanted, MASK, boundary="wrap")
    image, wanted = placed(IMAGE, channels), placed(wanted, channels)
    check(jaxstencil.iterate(step, image, 3), wanted)
    check(jaxstencil.fuse(lambda x: step(step(step(x))))(image), wanted)


Flow = collections.namedtuple("Flow", "h u")
LINE = np.array([1.0, 2, 4], np.float32)
TREES = {
    "dict": ({"h": LINE, "u": LINE}, {"h": "wrap", "u": Dirichlet(0.0)}),
    "named tuple": (Flow(LINE, LINE), {"h": "wrap", "u": Dirichlet(0.0)}),
    "tuple": ((LINE, LINE), {0: "wrap", 1: Dirichlet(0.0)}),
    "nested": ([{"h": LINE}, (LINE,)], {0: {"h": "wrap"}, 1: Dirichlet(0.0)}),
}


def shifted(state):
    return [a[1] for a in jax.tree.leaves(state, is_leaf=lambda x: hasattr(x, "position"))]


@pytest.mark.parametrize("kind", TREES)
def test_a_rule_for_each_field(kind):
    state, rules = TREES[kind]
    h, u = stencil(shifted, boundary={"state": rules})(state)
    assert (h.tolist(), u.tolist()) == ([2, 4, 1], [2, 4, -4])


def test_a_rule_for_a_field_that_is_not_there():
    with pytest.raises(ValueError, match=r"boundary\['state'\] names \['v'\].*\['h', 'u'\]"):
        stencil(shifted, boundary={"state": {"v": "wrap"}})(TREES["dict"][0])


@pytest.mark.parametrize(
    ("options", "kernel", "message"),
    [
        ({"channels": -1}, blend, "channels must be 'first', 'last' or None"),
        ({"channels": "last", "axes": (0, 1)}, blend, r"give only one.*jax\.vmap"),
        ({"channels": "last"}, lambda a, m: a[0, 0, 1], r"got 3 indices.*`a\[0, 1\]\[2\]`"),
        ({"channels": "last"}, lambda a, m: a[0, 0] + m[0], "one offset for each axis of the grid"),
        ({"channels": "last", "boundary": "keep"}, lambda a, m: a[0, 1][:2], "Use another rule"),
        ({"channels": "first"}, blend, r"`mask` has shape \(5, 6\), which does not cover"),
        ({}, blend, "use a stencil.s `channels=`"),
    ],
)
def test_mistakes(options, kernel, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stencil(kernel, **options)(jnp.ones((5, 6, 7)), MASK)


def test_a_result_with_no_channels_at_all(any_backend):
    empty = lambda a: a[0, 1][:0]
    assert stencil(empty, channels="last", backend=any_backend)(IMAGE).shape == (5, 6, 0)
    both = stencil(lambda a: (empty(a), a[0, 0]), channels="last", backend=any_backend)
    check(both(IMAGE)[1][:, :-1], IMAGE[:, :-1])
