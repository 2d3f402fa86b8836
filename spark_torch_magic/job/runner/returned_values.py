"""Loads the values that ranks have returned."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from io import BufferedReader
from typing import Any

from ...errors import RankError
from ...runtime.pickling import payload
from ...runtime.protocol.messages import Returned, Task
from ...runtime.protocol.table_spec import PARTS_NAME
from ...runtime.rank.results.collect import wanted_names
from ...runtime.rank.script.execution import RESULT_NAME
from ..diagnosis import hints
from ..record.job_record import JobRecord
from . import foreign_modules

NOT_REBUILT = "a value could not be rebuilt here"


def read_values(
    task: Task,
    context: payload.Context,
    by_rank: Mapping[int, Returned],
    folder: str,
    record: JobRecord,
    opened: Mapping[str, BufferedReader] | None = None,
) -> tuple[list[dict[str, Any]], RankError | None]:
    """Load each rank's values by name. Also returns an error if a value that was asked for is missing."""
    everything, not_rebuilt = [], {}
    context = dataclasses.replace(context, notify=record.notify)
    for rank in record.ranks:
        values: dict[str, Any] = {}
        if (returned := by_rank.get(rank.rank)) and returned.file:
            try:
                foreign_modules.offer(returned.modules)
                with (opened or {}).get(returned.file) or open(os.path.join(folder, returned.file), "rb") as file:
                    for name, value in payload.load(file, context):
                        values[name] = value
            except Exception as problem:
                not_rebuilt[rank.rank] = f"{NOT_REBUILT} ({type(problem).__name__}: {problem})"
                if isinstance(problem, ModuleNotFoundError):
                    not_rebuilt[rank.rank] += ". Install that in the notebook, or return plain values"
        everything.append(values)
    error = find_missing(task, by_rank, record, not_rebuilt)
    if error is not None and task.kind != "function":
        kept = ", ".join(dict.fromkeys(name for values in everything for name in values if name != PARTS_NAME))
        where = f" For what did come back ({kept}), {hints.how_to_reach(record.id, 'results')}."
        error.args = (f"{error} No name was bound.{where if kept else ''}",)
    return everything, error


def find_missing(
    task: Task, by_rank: Mapping[int, Returned], record: JobRecord, not_rebuilt: Mapping[int, str]
) -> RankError | None:
    """Return an error for the first rank that has not given all the values that were asked for."""
    for rank in record.ranks:
        if returned := by_rank.get(rank.rank):
            problems = [*returned.problems.values(), *filter(None, [not_rebuilt.get(rank.rank)])]
        else:
            problems = [
                f"it left through os._exit before `{name}` was sent" for name in wanted_names(task, rank.rank)[:1]
            ]
        if problems:
            listed = "; and ".join(each.removesuffix(".") for each in problems)
            return RankError(f"rank {rank.rank} on {rank.host} finished, but {listed}.", rank.rank, rank.host, 0)
    return None


def return_value(task: Task, values: dict[str, Any]) -> Any:
    if task.kind == "function" and task.tables:
        return {"result": values.get(RESULT_NAME)} | {name: values[name] for name in values.keys() - {RESULT_NAME}}
    if task.kind == "function":
        return values.get(RESULT_NAME)
    return values if task.out or task.gather or task.tables else None


def names_to_bind(task: Task, values: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Return the `--out` names and the `--gather` names that came back. After Stop & keep, some may not have."""
    gathered = [name for name in task.gather if all(name in each for each in values)]
    return [name for name in task.out if name in values[0]], gathered
