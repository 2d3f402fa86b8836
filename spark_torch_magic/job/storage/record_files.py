"""Copies a job's record into plain files as the job runs. A job's own folder and `--log-dir` both build on this."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import ClassVar

from ..poller import NextCall, Poller
from ..record.job_record import UNDER_WAY, JobRecord, RankState, Status
from ..record.metrics import Cursor

_HEARTBEAT = 5.0
_POINTS_AT_ONCE = 10_000


class RecordFiles(ABC):
    """Keeps `rank-N.log`, a file of metrics and `status.json` up to date, on a poller's thread.

    That is not the job's thread, so a slow disk does not slow the ranks.
    """

    poller: ClassVar[Poller]
    metrics_file: ClassVar[str]

    def __init__(self, path: Path, record: JobRecord) -> None:
        self.path = path
        self._record = record
        self._started_at = _now()
        self._copied = dict[int, int]()  # How far each rank's log has been copied.
        self._cursor = Cursor()
        self._status: dict[str, object] = {}
        self._status_due = 0.0
        self._next_call: NextCall = None
        self._exit_reason = ""
        self._lock = threading.Lock()

    def follow(self, how_often: NextCall) -> None:
        """Update the files in the poller's next round, and then again "soon", "rarely" or, with None, never."""
        self._next_call = how_often
        self.poller.add(self._update)

    def note_exit(self, reason: str) -> None:
        """Have the status say at once that the job is cancelled: this process may exit before the ranks have."""
        self._exit_reason = reason
        self.poller.add(self._update, now=True)

    @property
    def has_final_status(self) -> bool:
        return self._status.get("status") not in (None, *UNDER_WAY)

    def write(self) -> None:
        """Bring the files up to date. After a failure, the next call goes on from where this one stopped."""
        with self._lock:
            try:
                self._write()
            except OSError as error:
                self._report(error)

    def _update(self) -> NextCall:
        next_call = self._next_call
        self.write()
        return next_call

    def _write(self) -> None:
        status = self._describe()  # Taken first, so that a status that says "succeeded" has all the output beside it.
        self._write_added()
        if status != self._status or time.monotonic() > self._status_due:
            replace_text(self.path / "status.json", self._format_status(status))
            self._status, self._status_due = status, time.monotonic() + _HEARTBEAT

    def _write_added(self) -> None:
        """Append what is new to the files that only grow."""
        for rank in self._record.all_ranks:
            if rank.rank not in self._copied:  # A later attempt may have more ranks.
                (self.path / log_name(rank.rank)).touch()
                self._copied[rank.rank] = 0
            self._write_log(rank)
        for lines, after in self._metrics_from(self._cursor):
            self._append(self.metrics_file, lines)
            self._cursor = after

    def _metrics_from(self, cursor: Cursor) -> Iterator[tuple[bytes, Cursor]]:
        """Yield the lines of the points that there are by now, some at a time, with where the next begin."""
        for _ in range(cursor.point, self._record.metrics.point_count, _POINTS_AT_ONCE):
            lines, cursor = self._format_metrics(cursor, _POINTS_AT_ONCE)
            yield "".join(f"{json.dumps(line)}\n" for line in lines).encode(), cursor

    def _format_status(self, status: dict[str, object]) -> str:
        times = {"updated_at": _now(), "seconds": round(self._record.elapsed, 3)}
        return json.dumps(status | times, indent=1) + "\n"

    def _write_log(self, rank: RankState, up_to: int | None = None) -> None:
        up_to = rank.log.size if up_to is None else up_to
        while (start := self._copied[rank.rank]) < up_to:
            end = rank.log.read(start, min(1 << 20, up_to - start))[1]
            self._append(log_name(rank.rank), b"".join(rank.log.pieces(start, end)))
            self._copied[rank.rank] = end

    def _append(self, name: str, data: bytes) -> None:
        """Add all of `data` or none, so that a full disk leaves no half line."""
        size = (path := self.path / name).stat().st_size
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(path, size)
            raise

    def _create_files(self) -> None:
        (self.path / self.metrics_file).touch()

    def _describe(self) -> dict[str, object]:
        """Return the contents of `status.json`, without the times that change on each write."""
        record = self._record
        status: dict[str, object] = {
            "name": record.title,
            "status": str(record.status),
            "ranks": [rank.phase for rank in record.all_ranks],
            "world_size": len(record.ranks),
            "place": record.place,
            "host": socket.gethostname(),
            "notices": list(record.notices),
            "error": record.failure_in_full or record.failure,
            "started_at": self._started_at,
        }
        if self._exit_reason and status["status"] in UNDER_WAY:
            phases = ["stopped" if rank.phase in ("starting", "running") else rank.phase for rank in record.all_ranks]
            status |= {"status": str(Status.CANCELLED), "ranks": phases, "error": self._exit_reason}
        return status

    @abstractmethod
    def _format_metrics(self, start: Cursor, most: int) -> tuple[list[object], Cursor]:
        """Return the JSON lines for up to `most` points, and where the next points begin."""

    @abstractmethod
    def _report(self, error: OSError) -> None:
        """Tell the user that the files could not be written."""


def log_name(rank: int) -> str:
    return f"rank-{rank}.log"


def replace_text(path: Path, text: str) -> None:
    """Write a file so that a reader finds all of the old text or all of the new."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.replace(path)


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
