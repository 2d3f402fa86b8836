"""Checks the names given to `--out`, `--gather` and `--out-table` before launch, so that no job runs for nothing."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Collection, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from ..errors import LaunchError
from ..runtime.data.table import VALID
from ..runtime.protocol.table_spec import IN_RESUMABLE_LOOP
from ..runtime.rank.prologue import RANK_NAMES
from ..runtime.rank.results.collect import TRAINER_REMEDY
from ..settings import Settings
from . import names
from .bytecode import references, with_nested
from .capture import Capture
from .scopes import dotted_name


def suggest(name: str, known: Any) -> str:
    """Return " Did you mean ...?" with the closest of the `known` names, or "" if none is close."""
    close = difflib.get_close_matches(name, [each for each in known if isinstance(each, str)], 1)
    return f" Did you mean `{close[0]}`?" if close else ""


def check_output_names(
    wanted: Sequence[str],
    data: Sequence[str],
    usage: names.NameUsage,
    capture: Capture,
    tree: ast.Module,
    namespace: Mapping[str, Any],
    on_ranks: Collection[str] = (),
) -> None:
    """Raise a LaunchError for a name that the cell never sets, or whose value clearly cannot be pickled."""
    if not wanted:
        return
    for name in set(wanted).intersection(data):
        raise LaunchError(
            f"`{name}` is a shard, which cannot leave its rank. Assign `{name}.to_arrow()` to another name."
        )
    written_by_functions = (references(code).writes for code in capture.codes)
    known = {*usage.binds, *capture.sizes, *RANK_NAMES, *on_ranks}.union(*written_by_functions)
    for name in wanted:
        if name not in known and not usage.open_ended:
            raise LaunchError(f"`{name}` is in --out or --gather, but the cell never sets it.{suggest(name, known)}")
        if (node := _last_assignment(name, tree)) and (hint := _unpicklable_hint(name, node.value, tree, namespace)):
            raise LaunchError(
                f"`{name}` is in --out or --gather, but line {node.lineno} makes it "
                f"`{ast.unparse(node.value):.60}`, which cannot leave its rank. {hint}"
            )


def check_table_names(
    settings: Settings,
    provided: Collection[str],
    usage: names.NameUsage,
    capture: Capture,
    tree: ast.Module,
    read_on_ranks: Collection[str],
) -> None:
    """Raise a LaunchError for a table that the cell clearly cannot fill."""
    for name in settings.out_table:
        if name in provided or name in settings.data or name in usage.binds:
            who = "the cell assigns" if name in usage.binds else "ranks have their own"
            raise LaunchError(f"--out-table {name}: {who} `{name}`. Give the table another name.")
        read = {*usage.reads, *read_on_ranks}.union(*(references(code).reads for code in capture.codes))
        if name not in read and not usage.open_ended:
            raise LaunchError(f"`{name}` is in --out-table, but the cell never uses it.{suggest(name, read)}")
        for loop in ast.walk(tree) if settings.checkpoint_dir else ():
            if isinstance(loop, ast.For) and _calls("resumable", loop.iter) and _calls(f"{name}.write", *loop.body):
                raise LaunchError(IN_RESUMABLE_LOOP.format(name=name))


def check_swept_names(
    swept: Sequence[str], provided: Collection[str], usage: names.NameUsage, capture: Capture
) -> None:
    """Raise a LaunchError for a key of the search space that could not change what a trial does."""
    for name in swept:
        if name in provided:
            raise LaunchError(f"Each rank has its own `{name}`, so the search space cannot set it. Rename that key.")
        if name not in capture.names_read and name in usage.binds:
            raise LaunchError(
                f"The cell sets `{name}` before it reads it, which would undo the sweep. Remove that line."
            )
        if name not in capture.names_read:
            raise LaunchError(
                f"The search space has `{name}`, which neither the cell nor its functions read."
                f"{suggest(name, capture.names_read)} What earlier cells made from it is not made again, so move that "
                f"code into the cell. If the cell reads it by its name as text, add --in {name}."
            )


def swept_global_notices(swept: Collection[str], sent: Sequence[Any], namespace: Mapping[str, Any]) -> list[str]:
    """Return a notice for each of the notebook's classes whose instances read a swept variable after they are made."""
    notices = []
    for cls in (each for each in sent if isinstance(each, type)):
        functions = [each for name, each in vars(cls).items() if isinstance(each, FunctionType) and name != "__init__"]
        read: set[str] = set()
        for function in functions:  # Those that they call are appended on the way.
            new = {*references(function.__code__).reads} - read if function.__globals__ is namespace else set[str]()
            functions += [namespace[name] for name in new if isinstance(namespace.get(name), FunctionType)]
            read |= new
        notices += [
            f"A `{cls.__name__}` that comes back will read the notebook's `{name}`, and not its trial's. Store the "
            f"value in __init__, or add {name} to --out."
            for name in sorted(read.intersection(swept))
        ]
    return notices


def filler_notices(settings: Settings, codes: list[CodeType]) -> list[str]:
    """Return a notice if code that writes a table pads a loader, and never looks at which rows are filler."""
    constants = [each for code in with_nested(codes) for each in code.co_consts] if settings.out_table else []
    pads = any(isinstance(each, tuple) and "pad" in each for each in constants)  # A call's keywords are such a tuple.
    if not pads or VALID in constants or not any("loader" in code.co_names for code in with_nested(codes)):
        return []
    return [f"pad=True adds filler rows, which would be written too. Call write(columns, mask=batch[{VALID!r}])."]


def _calls(function: str, *nodes: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) and dotted_name(each) == function for n in nodes for each in ast.walk(n))


def _last_assignment(name: str, tree: ast.Module) -> ast.Assign | None:
    """Find the top-level assignment that certainly gives a name its final value, if there is one."""
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]
    last = max((node.lineno for node in stores if isinstance(node.ctx, ast.Store)), default=0)
    assignments = (node for node in reversed(tree.body) if isinstance(node, ast.Assign))
    return next((node for node in assignments if node.lineno == last and node.targets[0] in stores), None)


def _unpicklable_hint(name: str, value: ast.expr, tree: ast.Module, namespace: Mapping[str, Any]) -> str:
    """Return advice if the expression `value` makes an object that cannot be pickled, and otherwise ""."""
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
    """Return the package that a name in the cell was imported from, or ""."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return ""
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return (getattr(node, "module", None) or alias.name).partition(".")[0]
    value = namespace.get(name)
    module_name = getattr(value, "__module__" if isinstance(value, type) else "__name__", "")
    return str(module_name).partition(".")[0]
