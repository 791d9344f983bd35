"""The shape of the package, read from its source: imports run one way."""

import ast
import functools
import graphlib
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parent.parent

# A part may import itself and any earlier row, but no other part of its own row.
LAYERS = [
    "_compat _meshes _movement _sizes _arguments",
    "_graph",
    "_kernel",
    "_lowering.registry",
    "_lowering.chunks _lowering.copy_nest _lowering.offsets _lowering.scalar",
    "_lowering.xla",
    "_lowering.pipeline",
    "_lowering.llvm _lowering.triton",
    "_primitives",
    "_masks _recurrences _rings _stepping _trace _views",
    "_conformance",
    "extend rolling signal",
    "__init__",
    "__main__",
]
HEIGHTS = {part: height for height, row in enumerate(LAYERS) for part in row.split()}
GENERATORS = {
    "llvmlite": "_lowering.llvm",
    "triton": "_lowering.triton",
    "jax_triton": "_lowering.triton",
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path.read_text() for path in (ROOT / "jaxstencil").rglob("*.py")}


def part_of(module):
    names = module.split(".")[1:] or ["__init__"]
    return ".".join(names[: 2 if names[0] == "_lowering" else 1])


@functools.cache
def nodes(source):
    """Those that run, which leaves out imports that are made only for annotations."""
    tree = ast.parse(source)
    is_for_types = lambda x: isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING"
    tree.body = [statement for statement in tree.body if not is_for_types(statement)]
    return list(ast.walk(tree))


def imported(source):
    """Dotted names, at any depth of the file. `from a import b` gives `a.b`."""
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these checks"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(source):
    names = [name for name in imported(source) if name.split(".")[0] == "jaxstencil"]
    return {name if name in SOURCES else name.rpartition(".")[0] for name in names}


def private_uses(source):
    attributes = [ast.unparse(x) for x in nodes(source) if isinstance(x, ast.Attribute)]
    paths = [name.split(".") for name in (*imported(source), *attributes) if "(" not in name]
    is_private = lambda name: name.startswith("_") and not name.startswith("__")
    return [".".join(p) for p in paths if p[0] in ("jax", "jaxlib") and any(map(is_private, p))]


EDGES = [(module, other) for module, source in SOURCES.items() for other in own_imports(source)]


def test_every_part_has_a_layer():
    assert {part_of(module) for module in SOURCES} - {"_lowering"} == set(HEIGHTS)


def test_imports_run_downwards():
    crossing = [(a, b) for a, b in EDGES if part_of(a) != part_of(b)]
    assert [(a, b) for a, b in crossing if HEIGHTS[part_of(a)] <= HEIGHTS[part_of(b)]] == []


def test_no_modules_import_one_another():
    graph = {module: own_imports(source) for module, source in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_code_generators_are_reached_only_through_the_registry():
    """That is what lets llvmlite and Triton load on first use."""
    homes = set(GENERATORS.values())
    assert [(a, b) for a, b in EDGES if part_of(b) in homes - {part_of(a)}] == []
    assert [
        (module, name)
        for module, source in SOURCES.items()
        for name in imported(source)
        if GENERATORS.get(name.split(".")[0], part_of(module)) != part_of(module)
    ] == []


def test_only_compat_uses_private_parts_of_jax():
    assert [module for module in SOURCES if private_uses(SOURCES[module])] == [
        "jaxstencil._base.compat"
    ]


@pytest.mark.parametrize(
    "source",
    ["import jax._src.core", "from jax import _src", "def f():\n    return jax._src.core.Var"],
)
def test_private_uses_are_found_however_they_are_written(source):
    assert private_uses(source)
