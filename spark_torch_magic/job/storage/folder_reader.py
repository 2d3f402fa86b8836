"""Reads a job's folder into a `JobRecord`, in any process, and keeps that up to date while the job runs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import errors
from ...runtime.protocol.messages import Phase
from ..record.displays import Shown
from ..record.job_record import UNDER_WAY, JobRecord, RankState, Status
from ..record.logs import RankLog
from ..record.profile import ProfileData
from ..record.trials import SweepRecord, Trial
from . import home
from .job_folder import (
    FORMAT,
    PLAIN_FIELDS,
    PROFILE_FILE,
    RANK_FIELDS,
    SCRIPT_FILE,
    TAIL_SUFFIX,
    TRIALS_FILE,
    JobFolder,
    display_name,
)
from .record_files import log_name

LOST = "lost"


def read_status(path: Path) -> dict[str, Any]:
    """Return a job's `status.json`. If its process has died under it, the status there is "lost"."""
    has_died = home.has_died(path.parent)  # Asked first, since the job may end and its process exit in between.
    status: dict[str, Any] = json.loads((path / "status.json").read_text())
    return status | {"status": LOST} if has_died and status.get("status") in UNDER_WAY else status


def read(path: Path) -> JobRecord:
    """Return the record in a job's folder, as it stands. A job that was lost reads as failed."""
    reader = FolderReader(path)
    if reader.has_ended:
        reader.close(reader.error())
    return reader.record


class FolderReader:
    """Fills `record` from a job's folder. `number` is the job's id in this kernel, if that is not its own."""

    def __init__(self, path: Path, number: int | None = None) -> None:
        if path.stat().st_uid != os.geteuid():  # Its results are pickles, which can run any code.
            raise errors.DistributeError(f"{path} belongs to another user. Only your own jobs can be opened.")
        self.path = path
        self.status = status = read_status(path)
        if status["format"] > FORMAT:
            raise errors.DistributeError(
                f"{path} was written by a newer spark_torch_magic. Upgrade this one to open it."
            )
        self.record = JobRecord(number or status["id"], status["name"], [], status["place"])
        self.record.script = (path / SCRIPT_FILE).read_text("utf-8")
        self._offsets = Counter[str]()  # How far each file of JSON lines has been read.
        self.update(status)
        if not self.has_ended and "start_time" in status:
            self.record.started_at = time.monotonic() - (time.time() - status["start_time"])

    @property
    def has_ended(self) -> bool:
        return self.status["status"] not in UNDER_WAY

    def update(self, status: dict[str, Any]) -> None:
        """Take in a newer status, and the output and metrics up to it. It is for the caller to `close` the record."""
        self.status, record = status, self.record
        added = range(len(record.all_ranks), len(status["ranks"]))
        record.all_ranks = record.all_ranks + [RankState(rank, RankLog(0)) for rank in added]
        for rank, phase, (host, device) in zip(record.all_ranks, status["ranks"], status["devices"], strict=False):
            self._read_log(rank)
            rank.phase, rank.host, rank.device = phase, host, device
        for rank, details in zip(record.all_ranks, status.get("rank_details", ()), strict=False):
            self._update_rank(rank, details)
        for batch in self._new_lines(JobFolder.metrics_file):
            record.metrics.load(batch)
        if status.get("sweep"):
            self._update_sweep(status["sweep"])
        if len(ranks := record.all_ranks[: status.get("world_size")]) != len(record.ranks):
            record.ranks = ranks
            record.metrics.leave_out_of_latest(len(ranks))
        vars(record).update({name: _as_in_record(status[name]) for name in PLAIN_FIELDS if name in status})
        record.waits_for = record.waits_for if record.id == status["id"] else ()  # They are another kernel's numbers.
        record.stage = Phase.__members__.get(status.get("stage", ""), Phase.RUNNING)
        record.stopping = Phase.__members__.get(status.get("stopping") or "")
        for notice in status["notices"]:
            record.notify(self._renumbered(notice))
        if not self.has_ended:
            record.status = Status(status["status"])

    def error(self) -> errors.DistributeError | None:
        """The error with which the job has ended."""
        status = self.status
        if status["status"] == LOST:
            return errors.DistributeError(f"Job {self.record.id} was lost: the Python process that ran it has ended.")
        if not status["error_class"]:
            return None
        kind: type[errors.DistributeError] = getattr(errors, status["error_class"], errors.DistributeError)
        error = kind(self._renumbered(status["error"]))
        vars(error).update(status.get("error_details", {}))
        return error

    def close(self, error: errors.DistributeError | None) -> None:
        record = self.record
        with contextlib.suppress(OSError, ValueError):
            record.profile = ProfileData.load(json.loads((self.path / PROFILE_FILE).read_text()))
        for rank in record.all_ranks:
            rank.bars, rank.paused_at = (), ""
        record.started_at = time.monotonic() - self.status["seconds"]
        record.close(error)

    def _renumbered(self, text: str) -> str:
        return re.sub(rf"^Job {self.status['id']}\b", f"Job {self.record.id}", text)

    def _read_log(self, rank: RankState) -> None:
        copy = self.path / log_name(rank.rank)
        try:
            end = copy.with_suffix(TAIL_SUFFIX).read_bytes()
        except FileNotFoundError:
            with contextlib.suppress(FileNotFoundError):  # A full disk has kept it from being made.
                rank.log.catch_up(copy)
        else:
            rank.log.load_end(copy, end)

    def _update_rank(self, rank: RankState, details: dict[str, Any]) -> None:
        vars(rank).update({name: _as_in_record(details[name]) for name in RANK_FIELDS})
        rank.cleared_at = min(rank.cleared_at, rank.log.size)  # The folder may lack the end of a log.
        known = {shown.number: shown for shown in rank.displays.current}
        with contextlib.suppress(FileNotFoundError):  # A newer display has replaced one, as the next status will say.
            rank.displays.current = tuple(
                known.get(number)
                or Shown(number, place, min(offset, rank.log.size), self._read_display(rank, number), display_id)
                for number, place, offset, display_id in details["displays"]
            )
            rank.displays.history.load(*details["display_history"])

    def _read_display(self, rank: RankState, number: int) -> Any:
        return json.loads((self.path / display_name(rank.rank, number)).read_text())

    def _update_sweep(self, exported: dict[str, Any]) -> None:
        sweep = self.record.sweep = self.record.sweep or SweepRecord(*exported["goal"])
        sweep.folder = self.path.parent
        for trial in self._new_lines(TRIALS_FILE):
            sweep.put(Trial.load(trial))
        sweep.load(exported)

    def _new_lines(self, name: str) -> Iterator[Any]:
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            file.seek(self._offsets[name])
            while (line := file.readline()).endswith(b"\n"):  # Otherwise it is still being written.
                yield json.loads(line)
                self._offsets[name] += len(line)


def _as_in_record(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
