"""Help while typing: Tab completes the magic's options and names, and comments may stand above it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

from ..errors import LaunchError
from ..versions import ipython
from .flags import name_list, parser

_MAGIC = "%%torch_distribute"
_MAGIC_LINE = re.compile(r"\s*%%?torch_(distribute|doctor|ranks)\s")
_ON = re.compile(r"^%%torch_distribute\s(?:.*\s)?--on[ =]+([\w.-]+)", re.MULTILINE)
# A name that the cell's own text assigns or defines. It need not parse yet.
_BOUND = re.compile(r"^[ \t]*(?:(?:def|class) +(\w+)|([\w, ]+?)(?::[^=\n]+)? *=[^=])", re.MULTILINE)


def install(shell: Any) -> None:
    shell.input_transformers_cleanup.append(move_magic_to_top)
    shell.register_magic_function(_refuse_below_code, "line", _MAGIC[1:])  # That is how IPython reads it there.
    ipython.add_completer(shell, _MAGIC_LINE, functools.partial(complete, shell.user_ns), complete_in_body)


def uninstall(shell: Any) -> None:
    if move_magic_to_top in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.remove(move_magic_to_top)
    shell.magics_manager.magics["line"].pop(_MAGIC[1:], None)
    ipython.remove_completers(shell)


def move_magic_to_top(lines: list[str]) -> list[str]:
    """Move the magic above the comments before it. The lines below keep their numbers."""
    first = next((number for number, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), 0)
    if not lines or lines[first].split()[:1] != [_MAGIC]:
        return lines
    if len(lines) == 1 and re.search(r"\s--on\b", lines[0]):  # IPython refuses a cell magic with nothing below it.
        return [lines[0].rstrip("\n") + "\n", "\n"]
    if not first:
        return lines
    return [lines[first].lstrip().rstrip("\n") + "\n", *lines[:first], *lines[first + 1 :]]


def _refuse_below_code(line: str) -> None:
    """%%torch_distribute must come before all the code of its cell."""
    raise LaunchError(f"{_MAGIC} must come before all the code of its cell. Move the code above it to an earlier cell.")


def complete(namespace: Iterable[object], line: str, cell: str) -> list[str]:
    """List what may stand in place of the last word of `line`, or of its last name after a comma or an equals sign."""
    *earlier, word = re.split(r"[ \t=]+", re.sub(r" *, *", ",", line))
    flags = parser().flags
    if earlier[0].endswith("%torch_ranks") or earlier[-1] == "--on":
        candidates = ["stop"] if earlier[-1].endswith("%torch_ranks") else [*_kept(), *["--all"] * ("stop" in earlier)]
    elif word.startswith("-"):
        candidates = [flag for flag in flags if "_" not in flag]
    elif (action := flags.get(earlier[-1])) and action.choices:
        candidates = list(action.choices)
    elif action and (action.type is name_list or action.dest in ("sweep", "study")):
        word = word.rpartition(",")[2]
        candidates = [name for name in namespace if isinstance(name, str) and (word or not name.startswith("_"))]
        if action.dest in ("out", "gather"):
            candidates += re.findall(r"\w+", " ".join(map("".join, _BOUND.findall(cell))))
            candidates += complete_in_body(word, cell or line)
    else:
        return []  # IPython's own completion knows paths.
    return sorted({each for each in candidates if each.startswith(word)})


def complete_in_body(word: str, cell: str) -> list[str]:
    """List the names of a cell's kept ranks that begin with `word`."""
    ranks = _kept().get(match[1]) if (match := _ON.search(cell)) else None
    return sorted(name for name in ranks.mirror.names if name.startswith(word) and name[0] != "_") if ranks else []


def _kept() -> dict[str, Any]:
    from ..job import kept_ranks  # Loading the extension need not wait for this.

    return {ranks.label: ranks for ranks in kept_ranks.living()}
