"""`--log-dir`: a job's logs, metrics and status as plain files, which outlive the kernel."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import socket
import threading
import time
from datetime import datetime, timezone
from pathlib import Path

from ..errors import LaunchError
from .metrics import Cursor
from .state import JobState

FORMAT = 1
_INTERVAL = 0.25
_HEARTBEAT = 5.0
_POINTS_AT_ONCE = 10_000


class LogDir:
    """One job's own folder there. A thread follows the job's state, so that a slow disk does not slow the ranks."""

    def __init__(self, parent: str, state: JobState) -> None:
        self._state = state
        self._started_at = _now()
        self._written = [0] * len(state.ranks)
        self._cursor = Cursor()
        self._status: dict[str, object] = {}
        self._status_due = 0.0
        self._has_error = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        try:
            self.run, self.path = _claim(Path(parent).expanduser().absolute())
            for name in ("metrics.jsonl", *(f"rank-{rank.rank}.log" for rank in state.ranks)):
                (self.path / name).touch()
            self._write_status()
        except (OSError, ValueError) as error:
            raise LaunchError(f"--log-dir {parent} cannot be written: {error}. Choose another folder.") from None

    def follow(self) -> None:
        def loop() -> None:
            while not self._closed.wait(_INTERVAL):
                self.write()

        threading.Thread(target=loop, name=f"job {self._state.id} log dir", daemon=True).start()

    def write(self) -> None:
        """Bring the files up to date. After a failure, the next call goes on from where this one stopped."""
        with self._lock:
            try:
                self._write_logs()
                self._write_metrics()
                self._write_status()
            except OSError as error:
                self._state.notify(
                    f"{self.path} could not be written ({error.strerror}). The job goes on, and the files catch up "
                    "if that is put right."
                )

    def close(self) -> None:
        self._closed.set()
        self.write()

    def _write_logs(self) -> None:
        state = self._state
        for rank in state.ranks:
            while (start := self._written[rank.rank]) < rank.log.size:
                end = rank.log.read(start, 1 << 20)[1]
                self._append(f"rank-{rank.rank}.log", b"".join(rank.log.pieces(start, end)))
                self._written[rank.rank] = end
        if state.done and state.failure_in_full and state.failed_rank is not None and not self._has_error:
            self._append(f"rank-{state.failed_rank}.log", f"\n{state.failure_in_full}\n".encode(errors="replace"))
            self._has_error = True

    def _write_metrics(self) -> None:
        metrics = self._state.metrics
        for _ in range(self._cursor.point, metrics.point_count, _POINTS_AT_ONCE):
            records, after = metrics.read(self._cursor, _POINTS_AT_ONCE, own_keys=("run",))
            lines = (f"{json.dumps({'run': self.run, **record})}\n" for record in records)
            self._append("metrics.jsonl", "".join(lines).encode())
            self._cursor = after

    def _append(self, name: str, data: bytes) -> None:
        """Add all of `data` or none, so that a full disk leaves no half line."""
        size = (path := self.path / name).stat().st_size
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(path, size)
            raise

    def _write_status(self) -> None:
        state = self._state
        status: dict[str, object] = {
            "format": FORMAT,
            "run": self.run,
            "name": state.title,
            "status": str(state.status),
            "ranks": [rank.phase for rank in state.ranks],
            "place": state.place,
            "host": socket.gethostname(),
            "notices": list(state.notices),
            "error": state.failure_in_full or state.failure,
            "started_at": self._started_at,
        }
        if status != self._status or time.monotonic() > self._status_due:
            draft = self.path / ".status.json"
            times = {"updated_at": _now(), "seconds": round(state.elapsed, 3)}
            draft.write_text(json.dumps(status | times, indent=1) + "\n")
            draft.replace(self.path / "status.json")
            self._status, self._status_due = status, time.monotonic() + _HEARTBEAT


def _claim(parent: Path) -> tuple[int, Path]:
    """Make the next run's folder, even if other kernels are doing the same."""
    parent.mkdir(parents=True, exist_ok=True)
    taken = (re.fullmatch(r"run-([0-9]{1,9})", entry.name) for entry in parent.iterdir())
    numbers = itertools.count(max((int(match[1]) for match in taken if match), default=0) + 1)
    while True:
        path = parent / f"run-{(run := next(numbers)):04}"
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return run, path


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
