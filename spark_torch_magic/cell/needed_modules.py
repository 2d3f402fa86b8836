"""Lists the modules that a task on Spark needs: those that it surely imports, and the drivers of its URLs."""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib.util
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from ..placement.required_imports import CHANGES_IMPORTS, CertainCode
from ..runtime.protocol.messages import Task
from ..runtime.system import storage
from ..runtime.system.parsing import parse_or_empty
from ..settings import Settings
from .capture import Capture


def add_to(
    task: Task,
    source: str,
    namespace: Mapping[str, Any],
    settings: Settings,
    capture: Capture | None = None,
    function: object = None,
) -> Task:
    """Return the task with its `required_modules`, and with drivers among its `modules`.

    `source` is a cell's or a script's, and `function` is the one that the task calls instead.
    """
    certain = CertainCode(
        lambda name: _definition_of(namespace.get(name)) if capture and name in capture.sizes else None
    )
    texts = [source, *(text for text, _ in capture.manifest.sources.values())] if capture else [source]
    certain.add(parse_or_empty(source).body)
    certain.add_function(_definition_of(function))
    required = [*sorted(capture.pickled_modules)] if capture else []
    if not any(map(CHANGES_IMPORTS.search, texts)):
        required += [name for name in certain.imports if not _may_be_generated(name.partition(".")[0], texts)]

    urls = [settings.checkpoint_dir, *settings.out_table.values(), *(capture.table_urls if capture else ())]
    urls += _first_arguments((each for each in certain.calls if _is_parquet_data(each)), namespace)
    modules = set(task.modules)
    for url in {each for each in urls if each and storage.is_url(each)}:
        from ..runtime.system.url_drivers import modules_for

        needed, used = modules_for(url)
        required, modules = required + needed, modules.union(used)
    required = [name for name in dict.fromkeys(required) if name and name.partition(".")[0] != "__main__"]
    return dataclasses.replace(task, required_modules=tuple(required), modules=tuple(sorted(modules)))


def _may_be_generated(module: str, texts: list[str]) -> bool:
    """Whether the notebook lacks a module too, and a string names it, as when the job writes or compiles it."""
    if module in sys.modules or importlib.util.find_spec(module):
        return False
    strings = (node.value for text in texts for node in ast.walk(parse_or_empty(text)) if type(node) is ast.Constant)
    return any(isinstance(each, str) and module in each for each in strings)


def _definition_of(function: object) -> ast.FunctionDef | None:
    if type(function) is not FunctionType or function.__module__ != "__main__":
        return None
    return _find_definition("".join(linecache.getlines(function.__code__.co_filename)), function.__code__)


@functools.lru_cache(maxsize=256)
def _find_definition(source: str, code: CodeType) -> ast.FunctionDef | None:
    functions = (node for node in ast.walk(parse_or_empty(source)) if isinstance(node, ast.FunctionDef))
    return next((each for each in functions if (each.name, each.lineno) == (code.co_name, code.co_firstlineno)), None)


def _is_parquet_data(call: ast.Call) -> bool:
    return getattr(call.func, "id", getattr(call.func, "attr", "")) == "ParquetData"


def _first_arguments(calls: Iterable[ast.Call], namespace: Mapping[str, Any]) -> Iterator[str]:
    """Yield the text that each call's first argument starts with, as far as a literal or the notebook tells."""
    for call in calls:
        node: ast.AST | None = call.args[0] if call.args else None
        while isinstance(node, ast.JoinedStr | ast.FormattedValue | ast.BinOp):
            node = next(ast.iter_child_nodes(node), None)
        value = namespace.get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        if isinstance(value, str):
            yield value
