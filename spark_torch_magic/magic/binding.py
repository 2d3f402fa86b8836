"""Binds a job's `--out`, `--gather` and `--out-table` names in the notebook."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ..cell.namespace_diff import NamespaceDiff
from ..job import kept_ranks
from ..job.remote.detached_ranks import DetachedRanks
from ..job.runner import returned_values
from ..job.runner.control import OnSuccess, Values
from ..runtime.protocol.messages import Task
from ..runtime.rank.script.notebook_objects import find_stale_holders


def binder(
    namespace: dict[str, Any],
    task: Task,
    tables: Collection[str],
    diff: NamespaceDiff | None,
    process: Path | None = None,
) -> OnSuccess:
    """Return what binds the names on success. `process` is the folder of the process that runs an attached job."""
    at_launch = {
        name: _reference_to(namespace[name]) for name in (*task.out, *task.gather, *tables) if name in namespace
    }

    def bind(values: Values) -> list[str]:
        out, gather = returned_values.names_to_bind(task, values)
        bound = {name: values[0][name] for name in out} | {name: [each[name] for each in values] for name in gather}
        bound |= {name: values[0][name] for name in tables if name in values[0]}
        notices = [
            f"`{name}` was assigned while this job ran, and the job's result has replaced that newer value. To keep "
            "both, use two names."
            for name in bound
            if name in namespace and not (name in at_launch and at_launch[name]() is namespace[name])
        ]
        at_launch.clear()
        notices += _stale_holder_notices(namespace, bound, diff.mirror.names if diff else ())
        namespace.update(bound)
        for ranks in kept_ranks.living():
            if process and isinstance(ranks, DetachedRanks) and ranks.folder == process:  # They may have trained since.
                ranks.mirror.inherited.update({name: name in out for name in bound})
            else:
                ranks.mirror.record_other_results(bound)
        if diff:
            diff.mirror.record_fetched(out, gather)
        return notices

    return bind


def _reference_to(value: object) -> Callable[[], object]:
    """Refer to an object, weakly if possible, since it may be a model that the user deletes."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _stale_holder_notices(namespace: dict[str, Any], bound: dict[str, Any], on_ranks: Collection[str]) -> list[str]:
    return [
        f"The notebook's `{name}` still holds the parameters of the old `{model}`. The ranks' own is not affected, and "
        f"`--out {model},{name}` fetches both."
        if name in on_ranks
        else f"The notebook's `{name}` still holds the parameters of the old `{model}`, and would not train the new "
        f"one. Before you use it, make it again, or next time pass `--out {model},{name}`."
        for model, holders in find_stale_holders(namespace, bound).items()
        for name in holders
    ]
