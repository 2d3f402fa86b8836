"""Parses a cell, and explains syntax that ranks cannot run, such as IPython's magics."""

from __future__ import annotations

import ast
import io
import re
import tokenize
import unicodedata

from ..errors import LaunchError
from ..runtime.system.parsing import compile_quietly

_ASSIGNED = r"\s*(?:[\w\s,.*\[\]]+=\s*)?"
_IPYTHON_SYNTAX = [
    (
        re.compile(r"\s*(?P<found>%%\w+)"),
        "{found} is an IPython cell magic, and ranks run plain Python. "
        "Remove it, or put it on the line above %%torch_distribute.",
    ),
    (
        re.compile(_ASSIGNED + r"(?P<found>%[^\W\d]\w*)"),
        "{found} is an IPython magic, and ranks run plain Python. Move it to another cell.",
    ),
    (
        re.compile(_ASSIGNED + r"(?P<found>!)(?!=)"),
        "A ! command needs IPython, and ranks run plain Python. "
        "Move it to another cell, or use subprocess.run(...) to run it on each rank.",
    ),
    (
        re.compile(r"\s*(?:[\w.*\[\]%]+(?=\?+\s*(?:#.*)?$))?(?P<found>\?)"),
        "Help with ? needs IPython, and ranks run plain Python. Move it to another cell, or use help(...).",
    ),
    (
        re.compile(r"\s*(?P<found>pip|conda) +install\b"),
        "{found} install is an IPython magic here, and ranks run plain Python. Move it to another cell.",
    ),
]
_TOP_LEVEL_AWAIT = (
    "Top-level await and async need IPython, and ranks run plain Python. "
    "Put this in `async def main():` and call asyncio.run(main())."
)
_SHOWN_AROUND_CARET = 100


def parse_cell(source: str, label: str, *, may_be_empty: bool = False) -> ast.Module:
    """Parse a cell. Raise a LaunchError that points at the line if plain Python cannot run it."""
    lines = re.split(r"\r\n|\r|\n", source)
    if "\0" in source:
        number = next(number for number, line in enumerate(lines, 1) if "\0" in line)
        raise LaunchError(f"{label}, line {number} holds a NUL character. Remove it.")
    is_parsed = False
    try:  # The ranks compile the cell again, and show its warnings then.
        tree: ast.Module = compile_quietly(source, label, flags=ast.PyCF_ONLY_AST)
        is_parsed = True
        compile_quietly(source, label)
    except SyntaxError as error:
        raise LaunchError(_explain(error, source, lines, label, parsed=is_parsed)) from None
    except (RecursionError, MemoryError):
        raise LaunchError(f"{label} nests too deeply for Python. Split its longest statement.") from None
    except ValueError as error:
        raise LaunchError(f"{label} is not valid Python source: {error}") from None
    if not (tree.body or may_be_empty):
        raise LaunchError(f"{label} has no code to run. Put the training code below the magic's line.")
    return tree


def _explain(error: SyntaxError, source: str, lines: list[str], label: str, *, parsed: bool) -> str:
    number = min(max(error.lineno or 1, 1), len(lines))
    column = max((error.offset or 1) - 1, 0)
    reason = f"{type(error).__name__}: {error.msg}"
    if parsed:
        # After parsing, Python counts columns in bytes.
        column = len(lines[number - 1].encode()[:column].decode(errors="ignore"))
        if _is_top_level_await(error, source):
            reason = _TOP_LEVEL_AWAIT
    elif found := _first_ipython_syntax(lines[:number]):
        number, column, reason = found
    return f"{label}, line {number}\n{_point_at(lines[number - 1], column)}\n{reason}"


def _is_top_level_await(error: SyntaxError, source: str) -> bool:
    try:
        compile_quietly(source, "<cell>", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError as other:
        return (other.lineno, other.offset) != (error.lineno, error.offset)
    return True


def _first_ipython_syntax(lines: list[str]) -> tuple[int, int, str] | None:
    """Find the first use of IPython syntax, and return its line, column and explanation."""
    # Search every line: Python may blame a stray quote further down in a %%bash body.
    for index, line in enumerate(lines):
        for pattern, reason in _IPYTHON_SYNTAX:
            if (match := pattern.match(line)) and _ends_between_statements(lines[:index]):
                return index + 1, match.start("found"), reason.format(found=match["found"])
    return None


def _ends_between_statements(lines: list[str]) -> bool:
    """Whether these lines end outside any string, bracket or backslash continuation."""
    text = "".join(f"{line}\n" for line in lines)
    try:
        list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _point_at(line: str, column: int) -> str:
    start = max(column - _SHOWN_AROUND_CARET, 0)
    before = line[start:column].lstrip().replace("\t", " ")
    after = line[column : column + _SHOWN_AROUND_CARET].rstrip()
    width = sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in before)
    return f"    {before}{after if before else after.lstrip()}\n    {' ' * width}^"
