"""Reads source that we only look at. Whoever runs it reports its warnings and errors."""

from __future__ import annotations

import ast
import contextlib
import warnings


def parse_or_empty(source: str) -> ast.Module:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return ast.Module([], [])
