"""Lists and finds the jobs and detached processes of all of this user's kernels, from their folders in the home."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import DistributeError, LaunchError
from ..record.job_record import UNDER_WAY
from . import home
from .folder_reader import read_status

_ADDRESS = re.compile(r"([0-9a-f]{8})-(\d{1,9})")
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)  # It is being made or deleted, or is of a later format.


class ListedJob(NamedTuple):
    """A job's line in `torch-distribute list`."""

    id: str
    name: str
    status: str  # A job's, or "lost".
    ranks: int
    place: str
    host: str
    start_time: float
    seconds: float
    detached: bool
    on: str  # The name of its kept ranks.
    paused: bool
    results_waiting: bool
    folder: Path

    @property
    def is_running(self) -> bool:
        return self.status in UNDER_WAY


class DetachedProcess(NamedTuple):
    """A process that runs one detached job, or keeps ranks. `detached.json` has all but the last two fields."""

    label: str  # Of its kept ranks.
    ranks: int
    place: str
    gpus: list[str]
    host: str
    ending: str  # Why its ranks have ended.
    is_ending_known: bool  # The user has asked for it, or has been told.
    printed: str  # What they printed last, that no job has shown.
    folder: Path
    is_running: bool


def jobs(kernels: Iterable[Path] | None = None) -> list[ListedJob]:
    """List the jobs in these kernels' folders, by default all, oldest first. A sweep stands for its trials."""
    found = []
    for kernel in home.current().kernels() if kernels is None else kernels:
        for folder in kernel.glob("[0-9]*"):
            with contextlib.suppress(*_UNREADABLE):
                if not (status := read_status(folder)).get("trial_of"):
                    found.append(_describe(folder, status))
    return sorted(found, key=lambda job: job.start_time)


def _describe(folder: Path, status: dict[str, Any]) -> ListedJob:
    start_time = status.get("start_time") or folder.stat().st_mtime - status["seconds"]
    return ListedJob(
        id=home.address_of(folder),
        name=status["name"],
        status=status["status"],
        ranks=status.get("world_size") or len(status["ranks"]),
        place=status["place"],
        host=status["host"],
        start_time=start_time,
        seconds=round(time.time() - start_time, 3) if status["status"] in UNDER_WAY else status["seconds"],
        detached=status.get("is_detached", False),
        on=status["kept_as"],
        paused=status["status"] in UNDER_WAY and any(each["paused_at"] for each in status.get("rank_details", ())),
        results_waiting=home.has_unfetched_results(folder),
        folder=folder,
    )


def read_process(folder: Path) -> DetachedProcess | None:
    with contextlib.suppress(*_UNREADABLE):
        is_running, fields = not home.has_died(folder), json.loads((folder / home.PROCESS_FILE).read_text())
        return DetachedProcess._make([*(fields[name] for name in DetachedProcess._fields[:-2]), folder, is_running])
    return None


def processes() -> list[DetachedProcess]:
    """List the detached processes other than this one, running or not, oldest first."""
    place = home.current()
    return [found for kernel in place.kernels() if kernel != place.path and (found := read_process(kernel))]


def running_ranks() -> list[DetachedProcess]:
    return [each for each in processes() if each.label and each.is_running and not each.ending]


def find(given: str) -> Path:
    """Return the folder of the job with this id, name or folder. A name means its newest job, running ones first."""
    if match := _ADDRESS.fullmatch(given):
        for kernel in home.current().kernels():
            if home.key_of(kernel) == match[1] and (kernel / match[2] / "status.json").exists():
                return kernel / match[2]
    listed, name = jobs(), " ".join(given.split())
    if named := [job for job in listed if job.name == name] or [job for job in listed if name and job.on == name]:
        running = [job for job in named if job.is_running]
        if running[1:] and running[0].name == name:
            ids = ", ".join(job.id for job in running[-10:])
            raise DistributeError(f"{len(running)} running jobs are called {name!r:.80}. Give one's id: {ids}.")
        waiting = [job for job in named if job.results_waiting and job.name != name]  # Of kept ranks.
        return (running[0] if running else (waiting or named)[-1]).folder
    folder = Path(os.path.abspath(os.path.expanduser(given)))
    if os.path.isfile(folder / "metrics.batches"):
        return folder
    if given and os.path.isfile(folder / "metrics.jsonl"):
        raise DistributeError(f"{folder} is a --log-dir, which has only copies of the logs. Give the job's name or id.")
    close = difflib.get_close_matches(name[:200], {job.name for job in listed}, 1)
    raise DistributeError(
        f"No job in {home.current().root} has the name, id or folder {given!r:.80}."
        f"{f' Did you mean {close[0]!r}?' if close else ''} `torch-distribute list` lists them."
    )


def refuse_name_in_use(name: str, others: Iterable[ListedJob]) -> None:
    for job in others:
        if job.is_running and job.name == " ".join(name.split()):
            raise name_in_use(job.name, job.id)


def name_in_use(name: str, address: str) -> LaunchError:
    return LaunchError(
        f"A job called {name!r} is still running, and a detached job's name must be its own. `%torch_attach "
        f"{address}` shows it, with its Cancel button. To run both, choose another --name."
    )
