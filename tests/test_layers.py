"""The shape of the package, read from its source: imports run one way."""

import ast
import functools
import graphlib
import pathlib

import pytest

from jaxstencil import extend, lowering, primitives

ROOT = pathlib.Path(__file__).parent.parent

# A part may import itself and any earlier row, but no other part of its own row.
LAYERS = [
    "_base",
    "_ir",
    "_transforms",
    "_compiler",
    "lowering.records",
    "lowering.registry",
    "lowering.chunks lowering.copy_nest lowering.offsets lowering.rolling_integers",
    "lowering.fronts lowering.storage",
    "lowering.xla",
    "lowering.stages lowering.surround",
    "lowering.lifted",
    "lowering.llvm lowering.triton lowering.sharded",
    "lowering.built_in lowering.operations",
    "lowering",
    "primitives",
    "_api _api.arguments",
    "_api.masking _api.python",
    "_api.masks _api.recurrences _api.rings _api.views",
    "_api.programs",
    "_api.stencils",
    "_api.extending _api.images _api.stepping",
    "_api.conformance",
    "extend ndimage rolling signal",
    "__init__",
    "__main__",
]
HEIGHTS = {part: height for height, row in enumerate(LAYERS) for part in row.split()}
IMPORTING_CALLS = ("import_module", "__import__")
GENERATORS = {
    "llvmlite": "lowering.llvm",
    "triton": "lowering.triton",
    "jax_triton": "lowering.triton",
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path.read_text() for path in (ROOT / "jaxstencil").rglob("*.py")}


def part_of(module):
    names = module.split(".")[1:] or ["__init__"]
    return ".".join(names[: 2 if names[0] in ("lowering", "_api") else 1])


@functools.cache
def nodes(source):
    return list(ast.walk(ast.parse(source)))


def imported(source):
    """Dotted names, at any depth of the file. `from a import b` gives `a.b`."""
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these checks"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTING_CALLS):
            yield from named_by(node.args[0])


def named_by(argument):
    """A name that is computed stands for every module that it could be."""
    if isinstance(argument, ast.Constant):
        assert not argument.value.startswith("."), "a relative import would escape these checks"
        return [argument.value]
    head = argument.values[0] if isinstance(argument, ast.JoinedStr) else None
    prefix = head.value if isinstance(head, ast.Constant) else ""
    return [module for module in SOURCES if module.startswith(prefix)]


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
    assert {part_of(module) for module in SOURCES} == set(HEIGHTS)


def test_imports_run_downwards():
    crossing = [(a, b) for a, b in EDGES if part_of(a) != part_of(b)]
    assert [(a, b) for a, b in crossing if HEIGHTS[part_of(a)] <= HEIGHTS[part_of(b)]] == []


def test_no_modules_import_one_another():
    graph = {module: own_imports(source) for module, source in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_code_generators_are_reached_only_by_the_calls_that_need_them():
    """That is what lets llvmlite and Triton load on first use."""
    homes = set(GENERATORS.values())
    reaching = {part_of(a) for a, b in EDGES if part_of(b) in homes - {part_of(a)}}
    assert reaching == {"lowering.built_in", "lowering.operations"}
    assert [
        (module, name)
        for module, source in SOURCES.items()
        for name in imported(source)
        if GENERATORS.get(name.split(".")[0], part_of(module)) != part_of(module)
    ] == []


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    import jaxstencil.lowering.llvm.ops",
        "if TYPE_CHECKING:\n    from jaxstencil.lowering.llvm.ops import Site",
        "importlib.import_module('jaxstencil.lowering.llvm.ops')",
        "import_module(f'jaxstencil.lowering.{name}')",
        "__import__(name)",
    ],
)
def test_imports_are_found_however_they_are_written(source):
    assert "jaxstencil.lowering.llvm.ops" in own_imports(source)


def test_the_public_folders_export_what_extend_does():
    assert all(name.endswith("_p") for name in primitives.__all__)
    exported = {name: getattr(x, name) for x in (primitives, lowering) for name in x.__all__}
    assert exported == {name: getattr(extend, name) for name in exported}
    assert {name for name in extend.__all__ if name.endswith("_p")} == set(primitives.__all__)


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
