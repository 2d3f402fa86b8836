"""Records which globals the functions on kept ranks read, and works out which of them a new task can reach.

A plain function that has only ever been called by its name is reached through that name alone. Any other code, such as
a method, a lambda or a function that was passed on, may be held by any object.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ..runtime.system.parsing import parse_or_empty
from .bytecode import references

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_OUTLASTS_ITS_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class FunctionReads:
    """The globals that functions read. It only grows, since an earlier version of a function may still exist."""

    by_name: dict[str, set[str]] = field(default_factory=dict)  # Read by the plain function of each name.
    indirect: set[str] = field(default_factory=set)  # Read by code that any object may hold.
    passed_on: set[str] = field(default_factory=set)  # Names that are used other than by calling them.

    def add_function(self, code: CodeType, *, has_its_name: bool) -> None:
        """Add a function. With `has_its_name`, it is bound to the global of its own name."""
        if has_its_name:
            self.by_name.setdefault(code.co_name, set()).update(references(code).reads)
        is_plain = has_its_name and not code.co_flags & _OUTLASTS_ITS_CALL
        for each in functions_in(code) if is_plain else [code]:
            self.indirect.update(references(each).reads)

    def add_source(self, source: str, codes: Iterable[CodeType]) -> None:
        """Note which names a source passes on. If it is not Python, that may be any which its `codes` read."""
        if not (tree := parse_or_empty(source)).body:
            self.passed_on.update(*(references(code).reads for code in codes))
        nodes = list(ast.walk(tree))
        callees = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and id(node) not in callees:
                self.passed_on.add(node.id)
            elif isinstance(node, ast.FunctionDef) and node.decorator_list:
                self.passed_on.add(node.name)

    def add_cell(self, cell: CodeType, source: str) -> None:
        self.add_source(source, [cell])
        for code in functions_in(cell):
            is_function = bool(code.co_flags & inspect.CO_NEWLOCALS)  # A class's body is not.
            self.add_function(code, has_its_name=is_function and code.co_name.isidentifier())

    def add_sent(self, codes: Collection[CodeType], named: Collection[CodeType]) -> None:
        """Add functions from the notebook. The `named` ones were sent under their own names."""
        for filename in {code.co_filename for code in codes}:
            in_file = [code for code in codes if code.co_filename == filename]
            self.add_source("".join(linecache.getlines(filename)), in_file)
        for code in codes:
            self.add_function(code, has_its_name=code in named)

    def update(self, other: FunctionReads) -> None:
        for name, reads in other.by_name.items():
            self.by_name.setdefault(name, set()).update(reads)
        self.indirect |= other.indirect
        self.passed_on |= other.passed_on

    def reached_from(self, names: Iterable[str], may_hold_code: Callable[[str], bool]) -> set[str]:
        """Return the globals that functions may read, if a task reads these names."""
        pending, reached, has_indirect = list(names), set[str](), False
        for name in pending:
            found = set(self.by_name.get(name, ()))
            if not has_indirect and (has_indirect := may_hold_code(name)):
                found |= self.indirect | (self.passed_on & self.by_name.keys())
            pending += found - reached
            reached |= found
        return reached

    def export(self) -> dict[str, Any]:
        by_name = {name: sorted(reads) for name, reads in self.by_name.items()}
        return {"by_name": by_name, "indirect": sorted(self.indirect), "passed_on": sorted(self.passed_on)}

    @classmethod
    def inherit(cls, exported: dict[str, Any]) -> FunctionReads:
        by_name = {name: set(reads) for name, reads in exported["by_name"].items()}
        return cls(by_name, set(exported["indirect"]), set(exported["passed_on"]))


def functions_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of the functions and classes that `code` defines, also inside its comprehensions."""
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from functions_in(nested) if nested.co_name in _COMPREHENSIONS else [nested]
