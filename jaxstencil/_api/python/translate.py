"""Rewrites a function so that its control flow, calls and operators go through `runtime`.

Each block becomes a function that shares the variables of the original, and every node keeps its
line. So `if x > 0: y = f(x)` becomes, in effect:

    def block(): nonlocal x, y; y = call(f, x)
    runtime.if_(runtime.compare(x, ("Gt", lambda: 0)), block, None)
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from jaxstencil._api.python.source import Definition

# No name of the user's can be one of these.
RUNTIME, CALL = "<runtime>", "<call>"
_ITEM, _TARGET, _INDEX = "<item>", "<target>", "<index>"

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_FAULTS = (
    "ArithmeticError BaseException Exception OverflowError ValueError ZeroDivisionError".split()
)
_READ_THEIR_FRAME = ("eval", "exec", "globals", "locals", "super", "vars")


def translated(node: Definition) -> Definition:
    """A generator is left as it is, and so is a lambda that assigns."""
    body = node.body if isinstance(node, ast.FunctionDef) else [node.body]
    inside = list(_in_scope(body))
    if any(isinstance(x, ast.Yield | ast.YieldFrom) for x in inside):
        return node
    translator = _Translator(node, inside)
    if isinstance(node, ast.FunctionDef):
        node.body = translator.function_body(node)
    elif not any(isinstance(x, ast.NamedExpr) for x in inside):
        names = _strings(translator.own)
        node.body = _runtime(node.body, "function", _later(translator.visit(node.body)), names)
    return node


def _in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _in_scope([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _in_scope(ast.iter_child_nodes(node))


def _bound_by(node: Any) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "name", None) or getattr(node, "rest", None)


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _runtime(at: ast.AST, name: str, *arguments: Any) -> ast.Call:
    call = ast.Call(ast.Attribute(_name(RUNTIME), name, ast.Load()), list(arguments), [])
    # Python blames a method's call on the line where its name ends.
    for node in (call, call.func):
        ast.copy_location(node, at)
    vars(call.func).update(end_lineno=call.lineno, end_col_offset=call.col_offset)
    return call


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], list(map(ast.arg, names)), None, [], [], None, [])


def _later(value: ast.expr) -> ast.Lambda:
    return ast.copy_location(ast.Lambda(_parameters(), value), value)


def _statement(at: ast.AST, name: str, *arguments: Any) -> ast.stmt:
    return ast.copy_location(ast.Expr(_runtime(at, name, *arguments)), at)


def _assignment(at: ast.AST, target: Any, value: ast.expr) -> ast.stmt:
    target = ast.Name(target, ast.Store()) if isinstance(target, str) else target
    return ast.copy_location(ast.Assign([target], value), at)


def _strings(names: Iterable[str]) -> ast.Tuple:
    return ast.Tuple([ast.Constant(name) for name in names], ast.Load())


def _kind(operator: ast.AST) -> ast.Constant:
    return ast.Constant(type(operator).__name__)


def _catches_arithmetic(handler: ast.ExceptHandler) -> bool:
    names = {getattr(x, "id", None) for x in ast.walk(handler.type or _name("Exception"))}
    return not names.isdisjoint(_FAULTS)


class _Translator(ast.NodeTransformer):
    def __init__(self, node: Definition, inside: list[ast.AST]):
        declared = lambda kind: [name for x in inside if isinstance(x, kind) for name in x.names]
        self.globals, self.outer = declared(ast.Global), declared(ast.Nonlocal)
        self.parameters = [x.arg for x in ast.iter_child_nodes(node.args) if isinstance(x, ast.arg)]
        bound = dict.fromkeys([*self.parameters, *filter(None, map(_bound_by, inside))])
        self.own = [name for name in bound if name not in (*self.globals, *self.outer)]
        self.returns = any(isinstance(x, ast.Return) and x.value for x in inside)
        self.title = getattr(node, "name", "")

    def function_body(self, node: ast.FunctionDef) -> list[ast.stmt]:
        # An annotation makes a name local, and leaves it unbound.
        declarations = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1)
            for name in self.own
            if name not in self.parameters
        ]
        block, name = self._block(node, "body", node.body)
        names = _strings(self.own), _strings(self.outer)
        result = ast.Return(_runtime(node, "function", name, *names))
        return [*declarations, *block, ast.copy_location(result, node)]

    def _block(
        self, at: ast.AST, role: str, body: list[ast.stmt], *parameters: str
    ) -> tuple[list[ast.stmt], ast.expr]:
        """The definition of a function that runs `body`, and its name. If empty, just None."""
        if not body:
            return [], ast.Constant(None)
        block: Any = ast.parse("def block(): pass").body[0]
        block.name, block.args = f"{self.title}.<{role}>", _parameters(*parameters)
        block.body = [ast.Global(self.globals)] * bool(self.globals)
        block.body += [ast.Nonlocal([*self.own, *self.outer])] * bool(self.own or self.outer)
        block.body += self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]
        return [ast.copy_location(block, at)], _name(block.name)

    def _construct(self, node: Any, role: str, head: Any, *rest: Any) -> list[ast.stmt]:
        first, body = self._block(node, role, node.body, *[_ITEM] * (role == "for"))
        second, otherwise = self._block(node, "else", node.orelse)
        return [*first, *second, _statement(head, f"{role}_", head, body, otherwise, *rest)]

    def visit_If(self, node: ast.If) -> Any:
        return self._construct(node, "if", self.visit(node.test))

    def visit_While(self, node: ast.While) -> Any:
        is_endless = ast.Constant(isinstance(node.test, ast.Constant))
        return self._construct(node, "while", _later(self.visit(node.test)), is_endless)

    def visit_For(self, node: ast.For) -> Any:
        node.body.insert(0, _assignment(node.target, node.target, _name(_ITEM)))
        return self._construct(node, "for", self.visit(node.iter))

    def visit_Return(self, node: ast.Return | ast.Break | ast.Continue) -> Any:
        value = getattr(node, "value", None) or ast.Constant(None)
        return _statement(node, "leave", _kind(node), self.visit(value))

    visit_Break = visit_Continue = visit_Return

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        jump = ast.Attribute(_name(RUNTIME), "Jump", ast.Load())
        node.finalbody[:0] = [_statement(x, "check_finally") for x in node.finalbody[:1]]
        is_watched = any(map(_catches_arithmetic, node.handlers))
        node.handlers.insert(0, ast.ExceptHandler(jump, None, [ast.Raise()]))
        watch = ast.withitem(_runtime(node, "expecting_faults"))
        return ast.copy_location(ast.With([watch], [node]), node) if is_watched else node

    def visit_Raise(self, node: ast.Raise) -> Any:
        return [_statement(node, "check_raise"), self.generic_visit(node)]

    def visit_Assert(self, node: ast.Assert) -> Any:
        node.test = _runtime(node.test, "known", self.visit(node.test), ast.Constant("assert"))
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: Definition) -> Any:
        return translated(node)

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_match_case(self, node: ast.match_case) -> Any:
        self.generic_visit(module := ast.Module(node.body, []))
        node.body = module.body
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return self.visit(_assignment(node, node.target, node.value))

    def visit_Assign(self, node: ast.Assign) -> Any:
        is_global = any(_bound_by(x) in self.globals for x in _in_scope(node.targets))
        return [*[_statement(node, "check_global")] * is_global, self.generic_visit(node)]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target: Any = node.target
        before = []
        if not isinstance(target, ast.Name):
            before.append(_assignment(node, _TARGET, self.visit(target.value)))
            target.value = _name(_TARGET)
        if isinstance(target, ast.Subscript):
            index = ast.Attribute(_name(RUNTIME), "index", ast.Load())
            index_value = ast.Subscript(index, self.visit(target.slice), ast.Load())
            before.append(_assignment(node, _INDEX, index_value))
            target.slice = _name(_INDEX)
        old = ast.copy_location(type(target)(*(x for _, x in ast.iter_fields(target))), target)
        old.ctx = ast.Load()
        role = "item" if isinstance(target, ast.Subscript) else "name" if self.returns else "effect"
        operands = self.visit(old), self.visit(node.value)
        new = _runtime(node, "augmented", _kind(node.op), *operands, ast.Constant(role))
        before += [_statement(node, "check_global")] * (_bound_by(target) in self.globals)
        return [*before, _assignment(node, self.visit(target), new)]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        variable = _later(ast.copy_location(_name(node.target.id), node))
        return _runtime(node, "assign", variable, self.visit(node.value))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        node.value = _runtime(node, "Items", node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _runtime(node, "changing", node.value)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        return _runtime(node, "choose", node.test, _later(node.body), _later(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        return _runtime(node, "logical", _kind(node.op), *map(_later, node.values))

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        links = zip(map(_kind, node.ops), map(_later, node.comparators))
        return _runtime(node, "compare", node.left, *(ast.Tuple([*x], ast.Load()) for x in links))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        return _runtime(node, "operate", _kind(node.op), node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _runtime(node, "operate", _kind(node.op), self.visit(node.operand))

    def visit_Call(self, node: ast.Call) -> Any:
        name = getattr(node.func, "id", None)
        if name == "super" and not node.args and self.parameters:
            node.args = [_name("__class__"), _name(self.parameters[0])]
        if name in _READ_THEIR_FRAME:
            return self.generic_visit(node)
        if (
            name == "sum"
            and node.args
            and isinstance(node.args[0], ast.GeneratorExp | ast.ListComp)
        ):
            # What a filter would leave out adds nothing.
            terms, tests = node.args[0], node.args[0].generators[-1].ifs
            while tests:
                term = ast.IfExp(tests.pop(), terms.elt, ast.Constant(0))
                terms.elt = ast.fix_missing_locations(ast.copy_location(term, terms.elt))
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("copy", "flatten"):
            node.func.value = _runtime(node, "to_copy", node.func.value)
        node.func, node.args = _name(CALL), [node.func, *node.args]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        self.generic_visit(node)
        node.ifs = [_runtime(x, "known", x, ast.Constant("filter")) for x in node.ifs]
        return node

    def visit_List(self, node: Any) -> Any:
        self.generic_visit(node)
        is_value = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return _runtime(node, "made", node) if is_value else node

    visit_Dict = visit_DictComp = visit_ListComp = visit_Set = visit_SetComp = visit_List
