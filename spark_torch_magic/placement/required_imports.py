"""Finds the modules that source code imports whatever happens, so that a missing one is reported before it runs.

Only plain statements count, and the functions that those call by name. Anything in a `try`, `with`, loop or `if`, or
after a possible exit, does not.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence

# Code with any of these may make a module importable as it runs.
CHANGES_IMPORTS = re.compile(
    r"\bsys\.(path|modules|meta_path)\b|from sys import|addsitedir|\b(pip3?|conda|mamba)\b|add(PyFile|Artifact)|chdir"
)
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class CertainCode:
    """The imports and calls that surely run. `find_function` looks up a function that is defined elsewhere."""

    def __init__(
        self, find_function: Callable[[str], ast.FunctionDef | None] = lambda _: None, package: str | None = None
    ) -> None:
        self.imports: dict[str, None] = {}  # In order. `from a import b` also gives `a.b`, which may be no module.
        self.calls: list[ast.Call] = []
        self._find_function = find_function
        self._package = package  # Of a module that is imported, and None for the main script.
        self._functions: dict[str, ast.FunctionDef | None] = {}
        self._entered: set[int] = set()
        self._exits = {"exit", "_exit", "quit", "SystemExit"}  # And the functions that use any of those.

    def add(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Import(names=aliases):
                    self.imports |= dict.fromkeys(alias.name for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    parents = (self._package or "").split(".")
                    parts = [*parents[: len(parents) + 1 - level]] * bool(level) + [module or ""]
                    if base := ".".join(filter(None, parts)) if self._package or not level else "":
                        self.imports |= dict.fromkeys([base, *(f"{base}.{alias.name}" for alias in aliases)])
                case ast.If(test=test, body=body) if self._package is None and _is_main_test(test):
                    self.add(body)
                case ast.Expr() | ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.Return():
                    self._add_calls(statement)
            inside = list(_walk(statement, _SCOPES))
            self._functions |= dict.fromkeys(_names_bound(inside))
            for function in (each for each in ast.walk(statement) if isinstance(each, ast.FunctionDef)):
                if not self._exits.isdisjoint(map(_name_of, ast.walk(function))):
                    self._exits.add(function.name)
            if isinstance(statement, ast.FunctionDef):
                self._functions[statement.name] = statement
            elif any(isinstance(each, ast.Return) or _name_of(each) in self._exits for each in inside):
                return

    def add_function(self, function: ast.FunctionDef | None) -> None:
        if function is None or function.decorator_list or id(function) in self._entered:
            return
        self._entered.add(id(function))
        inside = [each for statement in function.body for each in _walk(statement, _SCOPES)]
        if not any(isinstance(each, ast.Yield | ast.YieldFrom) for each in inside):
            outer = self._functions
            self._functions = outer | dict.fromkeys(
                each.arg for each in ast.walk(function.args) if type(each) is ast.arg
            )
            self.add(function.body)
            self._functions = outer

    def _add_calls(self, statement: ast.stmt) -> None:
        for call in (each for each in _walk(statement, _CONDITIONAL) if isinstance(each, ast.Call)):
            self.calls.append(call)
            if isinstance(call.func, ast.Name):
                name = call.func.id
                self.add_function(self._functions[name] if name in self._functions else self._find_function(name))


def _walk(root: ast.AST, closed: tuple[type, ...]) -> Iterator[ast.AST]:
    """Yield a node and those below it, but none below a node of a `closed` type."""
    pending = [root]
    for node in pending:
        yield node
        pending += () if isinstance(node, closed) else ast.iter_child_nodes(node)


def _names_bound(inside: list[ast.AST]) -> Iterator[str]:
    for node in inside:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.alias(name=name, asname=other):
                yield other or name


def _name_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _is_main_test(test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False
