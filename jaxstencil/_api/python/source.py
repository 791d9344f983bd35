"""Finds the syntax tree of a function, and compiles another in its place."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda

# How a method is loaded depends on the imports that were compiled with it.
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
_UNTELLING = ("EXTENDED_ARG", "NOP", "PUSH_NULL")


def definition_of(code: CodeType) -> Definition | None:
    """A copy, without decorators or defaults. None unless it compiles to what `code` does."""
    for text in _texts(code.co_filename):
        for node in _definitions(text).get((code.co_name, code.co_firstlineno), ()):
            node = _bare(node)
            # Test runners rewrite assertions, so that no source gives their code.
            has_asserts = any(isinstance(x, ast.Assert) for x in ast.walk(node))
            if has_asserts or _outline(compiled(node, code, code.co_freevars)) == _outline(code):
                return node
    return None


def compiled(node: Definition, like: CodeType, free: Sequence[str]) -> CodeType:
    """The code of a function that may close over the names in `free`."""
    outer: Any = ast.parse("def outer(): pass").body[0]
    outer.args.args = [ast.arg(name) for name in free]
    outer.body = [node if isinstance(node, ast.FunctionDef) else ast.Expr(node)]
    if isinstance(node, ast.FunctionDef) and node.name not in free:
        outer.body.insert(0, ast.Global([node.name]))
    module = ast.fix_missing_locations(ast.Module([outer], []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    return _inner(_inner(code))


def _inner(code: CodeType) -> CodeType:
    return [x for x in code.co_consts if isinstance(x, CodeType)][-1]


def _texts(filename: str) -> Iterator[str]:
    yield "".join(linecache.getlines(filename))
    linecache.checkcache(filename)
    yield "".join(linecache.getlines(filename))
    if filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1]


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            found.setdefault((node.name, line), []).append(node)
    return found


def _bare(node: Definition) -> Definition:
    node = copy.deepcopy(node)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if isinstance(node, ast.FunctionDef):
        vars(node).update(decorator_list=[], returns=None, type_params=[])
    return node


def _outline(code: CodeType) -> list[Any]:
    def argument(x: dis.Instruction) -> Any:
        if isinstance(x.argval, CodeType):
            return _outline(x.argval)
        if isinstance(x.argval, frozenset):
            return x.argval
        return None if x.opcode in dis.hasjrel else repr(x.argval)

    telling = (x for x in dis.get_instructions(code) if x.opname not in _UNTELLING)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [parameters, *((_SAME_AS.get(x.opname, x.opname), argument(x)) for x in telling)]
