"""The end of an attempt: the values that came back, and the state that it leaves."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from ..errors import DistributeError, JobCancelled, JobTimeout, RankError
from ..runtime.pickling import payload
from ..runtime.protocol.messages import Task
from ..runtime.rank.execution import RESULT_NAME
from .attempt import Attempt
from .state import JobState, RankState, Status


def read_values(
    task: Task, attempt: Attempt, ranks: Sequence[RankState], context: payload.Context
) -> tuple[list[dict[str, Any]], RankError | None]:
    """Each rank's values by name, and an error if any that was asked for is missing."""
    everything, error = [], None
    for rank in ranks:
        values: dict[str, Any] = {}
        returned = attempt.returned.get(rank.rank)
        problems = list(returned.problems.values()) if returned else []
        if returned is None:
            wanted = [*(task.out if rank.rank == 0 else ()), *task.gather]
            problems = [f"it left through os._exit before `{name}` was sent" for name in wanted[:1]]
        elif returned.file:
            try:
                with open(os.path.join(attempt.gang.folder, returned.file), "rb") as file:
                    for name, value in payload.load(file, context):
                        values[name] = value
            except Exception as problem:
                problems.append(f"a value could not be rebuilt here ({type(problem).__name__}: {problem})")
        everything.append(values)
        if problems and error is None:
            message = f"rank {rank.rank} on {rank.host} finished, but {'; and '.join(problems)}."
            error = RankError(message, rank.rank, rank.host, 0)
    if error is not None and task.kind != "function":
        kept = ", ".join(dict.fromkeys(name for values in everything for name in values))
        where = f" What did come back ({kept}) is in `job.results`; without --job, in `sys.last_value.job.results`."
        error.args = (f"{error} No name was bound.{where if kept else ''}",)
    return everything, error


def return_value(task: Task, values: dict[str, Any]) -> Any:
    if task.kind == "function":
        return values.get(RESULT_NAME)
    return values if task.out or task.gather else None


def _first_line(error: DistributeError) -> str:
    return str(error).partition("\n")[0][:500]


def note_restart(state: JobState, error: DistributeError, attempt: int, restarts: int) -> None:
    state.notify(f"Restart {attempt + 1} of {restarts}, after: {_first_line(error)}")
    for rank in state.ranks:
        cause = str(error) if rank.rank == (state.failed_rank or 0) else _first_line(error)
        rank.log.append(f"\n---- attempt {attempt} failed: {cause}\n---- attempt {attempt + 1} ----\n".encode())
        rank.phase = "starting"
    state.failed_rank, state.stall = None, ""


def close_state(state: JobState, error: DistributeError | None) -> None:
    status = Status.SUCCEEDED if error is None else Status.FAILED
    if isinstance(error, JobCancelled | JobTimeout):
        status, state.failed_rank = Status.CANCELLED, None
    for rank in state.ranks:
        if rank.phase in ("starting", "running") or (rank.phase == "failed" and status is Status.CANCELLED):
            rank.phase = "stopped"
        if rank.log.truncated:
            state.notify("Some output is not kept: it was past TorchDistribute.max_log_bytes, or the disk is full.")
    state.failure = _first_line(error) if error else ""
    state.phase, state.stall, state.ended_at = status.value, "", time.monotonic()
    state.status = status  # Last, since views take it to mean that all the rest is in place.
