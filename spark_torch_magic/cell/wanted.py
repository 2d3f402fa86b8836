"""Refuses `--out` and `--gather` names before launch, where the cell's code shows that they cannot come back."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import LaunchError
from ..runtime.rank.prologue import RANK_NAMES
from ..runtime.rank.results.collect import TRAINER_REMEDY
from . import names
from .capture import Capture
from .scopes import dotted_name


def suggest(name: str, known: Any) -> str:
    close = difflib.get_close_matches(name, [each for each in known if isinstance(each, str)], 1)
    return f" Did you mean `{close[0]}`?" if close else ""


def check_wanted_back(
    wanted: Sequence[str],
    data: Sequence[str],
    usage: names.NameUsage,
    capture: Capture,
    tree: ast.Module,
    namespace: Mapping[str, Any],
    on_ranks: Collection[str] = (),
) -> None:
    if not wanted:
        return
    for name in set(wanted).intersection(data):
        raise LaunchError(
            f"`{name}` is a shard on the ranks, and stays there. Ask for `{name}.to_arrow()` by another name."
        )
    known = {*usage.binds, *capture.sizes, *RANK_NAMES, *on_ranks}.union(*map(names.global_writes, capture.codes))
    for name in wanted:
        if name not in known and not usage.open_ended:
            raise LaunchError(f"`{name}` is wanted back, but the cell never sets it.{suggest(name, known)}")
        if (node := _last_assignment(name, tree)) and (remedy := _remedy_if_stuck(name, node.value, tree, namespace)):
            raise LaunchError(
                f"`{name}` is wanted back, but line {node.lineno} makes it `{ast.unparse(node.value):.60}`, which "
                f"cannot leave its rank. {remedy}"
            )


def _last_assignment(name: str, tree: ast.Module) -> ast.Assign | None:
    """The top-level assignment that surely gives a name its final value, if there is one."""
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
    last = max((node.lineno for node in stores if isinstance(node.ctx, ast.Store)), default=0)
    assignments = (node for node in reversed(tree.body) if isinstance(node, ast.Assign))
    return next((node for node in assignments if node.lineno == last and node.targets[0] in stores), None)


def _remedy_if_stuck(name: str, value: ast.expr, tree: ast.Module, namespace: Mapping[str, Any]) -> str:
    callee = dotted_name(value) if isinstance(value, ast.Call) else ""
    if callee == "socket.socket" or isinstance(value, ast.GeneratorExp):
        return "Ask for plain data instead, such as a list."
    # Transformers' Trainer can be pickled until it has trained.
    trains = any(isinstance(node, ast.Call) and dotted_name(node) == f"{name}.train" for node in ast.walk(tree))
    if (
        trains
        and callee.endswith("Trainer")
        and _package_of(callee.partition(".")[0], tree, namespace) in ("transformers", "trl")
    ):
        return TRAINER_REMEDY.format(name=name)
    return ""


def _package_of(name: str, tree: ast.Module, namespace: Mapping[str, Any]) -> str:
    """The package that a name of the cell comes from."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return ""
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return (getattr(node, "module", None) or alias.name).partition(".")[0]
    value = namespace.get(name)
    home = getattr(value, "__module__" if isinstance(value, type) else "__name__", "")
    return str(home).partition(".")[0]
