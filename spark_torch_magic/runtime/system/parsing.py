"""Parses and compiles source that we only inspect. Its warnings are left to the process that runs it."""

from __future__ import annotations

import ast
import gc
import os
import threading
import warnings
from typing import Any

_lock = threading.RLock()  # The warning filters and the collector's switch belong to the whole process.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compile_quietly(source: Any, filename: str, mode: str = "exec", flags: int = 0, optimize: int = -1) -> Any:
    """Like `compile`, but with no warnings and without this package's `__future__` imports. Any thread may call it."""
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        was_collecting = gc.isenabled()
        try:
            # A finalizer could let another thread parse meanwhile, which is a SystemError on Python 3.11.5 to 3.11.7.
            gc.disable()
            return compile(source, filename, mode, flags, dont_inherit=True, optimize=optimize)
        finally:
            if was_collecting:
                gc.enable()


def parse_or_empty(source: str | bytes) -> ast.Module:
    """Parse source into a tree, which is empty if the source is not valid Python."""
    try:
        tree: ast.Module = compile_quietly(source, "<unknown>", flags=ast.PyCF_ONLY_AST)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
    return tree
