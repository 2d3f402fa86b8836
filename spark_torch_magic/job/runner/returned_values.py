"""Loads the values that ranks have returned."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from io import BufferedReader
from typing import Any

from ...cell.submission import Submission
from ...errors import RankError
from ...runtime.pickling import payload
from ...runtime.protocol.messages import Returned, Task
from ...runtime.protocol.table_spec import PARTS_NAME
from ...runtime.rank.results.collect import wanted_names
from ...runtime.rank.script.execution import RESULT_NAME
from ..diagnosis import hints
from ..record.job_record import JobRecord
from . import foreign_modules


def read_values(
    submission: Submission,
    by_rank: Mapping[int, Returned],
    folder: str,
    record: JobRecord,
    opened: Mapping[str, BufferedReader] | None = None,
) -> tuple[list[dict[str, Any]], RankError | None]:
    """Load each rank's values by name. Also returns an error if a value that was asked for is missing."""
    task, everything, error = submission.task, [], None
    context = dataclasses.replace(submission.context, notify=record.notify)
    for rank in record.ranks:
        values: dict[str, Any] = {}
        returned = by_rank.get(rank.rank)
        problems = list(returned.problems.values()) if returned else []
        if returned is None:
            problems = [
                f"it left through os._exit before `{name}` was sent" for name in wanted_names(task, rank.rank)[:1]
            ]
        elif returned.file:
            try:
                foreign_modules.offer(returned.modules)
                with (opened or {}).get(returned.file) or open(os.path.join(folder, returned.file), "rb") as file:
                    for name, value in payload.load(file, context):
                        values[name] = value
            except Exception as problem:
                problems.append(f"a value could not be rebuilt here ({type(problem).__name__}: {problem})")
        everything.append(values)
        if problems and error is None:
            listed = "; and ".join(each.removesuffix(".") for each in problems)
            message = f"rank {rank.rank} on {rank.host} finished, but {listed}."
            error = RankError(message, rank.rank, rank.host, 0)
    if error is not None and task.kind != "function":
        kept = ", ".join(dict.fromkeys(name for values in everything for name in values if name != PARTS_NAME))
        where = f" For what did come back ({kept}), {hints.how_to_reach(record.id, 'results')}."
        error.args = (f"{error} No name was bound.{where if kept else ''}",)
    return everything, error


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
