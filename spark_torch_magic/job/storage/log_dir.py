"""`--log-dir`: a job's logs, metrics and status as plain files, which outlive the kernel."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ...errors import LaunchError
from ...runtime.system import log
from ...runtime.system.storage import Storage, at_launch, explain_refusal, hurrying, is_url, open_storage
from ..poller import NextCall, Poller
from ..record.job_record import JobRecord, RankState
from ..record.metrics import Cursor
from .record_files import RecordFiles, log_name

FORMAT = 1
_UPLOAD_INTERVAL, _UPLOAD_HEARTBEAT = 5.0, 30.0
_UPLOAD_BYTES_PER_SECOND = 256 << 10  # For all of a job's files, on average.
_LATE_WRITE_SECONDS = 300.0  # A write that has timed out may yet arrive, and replace a newer one.
_CATCH_UP_SECONDS = 3600.0  # How long an ended job's files are still tried.


class LogDir(RecordFiles):
    """One job's `run-NNNN` folder under `--log-dir`."""

    poller = Poller("log dirs")
    metrics_file = "metrics.jsonl"

    def __new__(cls, parent: str, record: JobRecord) -> LogDir:
        return super().__new__(UrlLogDir if is_url(parent) else cls)

    def __init__(self, parent: str, record: JobRecord) -> None:
        self._has_error = False
        try:
            self._run, path = _claim(Path(parent).expanduser().absolute())
            super().__init__(path, record)
            self._create_files()
            self._write()
        except (OSError, ValueError) as error:
            raise LaunchError(f"--log-dir {parent} cannot be written: {error}. Choose another folder.") from None

    def _write_log(self, rank: RankState, up_to: int | None = None) -> None:
        traceback = self._traceback_of(rank)
        super()._write_log(rank, up_to)
        if traceback and not self._has_error:
            self._append(log_name(rank.rank), traceback)
            self._has_error = True

    def _traceback_of(self, rank: RankState) -> bytes:
        """What follows the output of the rank that has failed the job."""
        record = self._record
        has_failed = record.done and record.failure_in_full and record.failed_rank == rank.rank
        return f"\n{record.failure_in_full}\n".encode(errors="replace") if has_failed else b""

    def _describe(self) -> dict[str, object]:
        bars = [rank.bars for rank in self._record.all_ranks]
        return {"format": FORMAT, "run": self._run, **super()._describe(), "bars": bars}

    def _format_metrics(self, start: Cursor, most: int) -> tuple[list[object], Cursor]:
        points, after = self._record.metrics.read(start, most, own_keys=("run",))
        return [{"run": self._run, **point} for point in points], after

    def _report(self, error: OSError) -> None:
        self._record.notify(
            f"{self.path} could not be written ({error.strerror}). The job goes on, and the files catch up "
            "if that is put right."
        )


class UrlLogDir(LogDir):
    """The same folder in a store, which cannot append. So each file is sent whole, and the larger, the less often."""

    poller = Poller("log urls")  # So that a store's outage does not hold up local folders.

    def __init__(self, parent: str, record: JobRecord) -> None:
        RecordFiles.__init__(self, Path(), record)
        self._sent: dict[str, tuple[int, float]] = {}  # How much of each file is there, and when more may follow.
        self._round_due = 0.0
        self._resend_at: float | None = None
        self._ended_at: float | None = None
        self._is_behind = self._has_reported = self._has_failed_at_end = False
        try:
            self._storage = open_storage(parent)
            with at_launch():
                self._run, claim = _claim_in_store(self._storage)
                self._folder = _run_name(self._run)
                self._send_status(self._describe())
        except OSError as error:
            raise LaunchError(f"--log-dir {parent} cannot be written: {explain_refusal(error)}") from None
        with log.ignoring(OSError, doing="removing the claim on a run's number"):
            self._storage.remove(claim)

    def write(self) -> None:
        """Send all that is left, at the job's end. If the store fails, the poller takes over, and the job ends."""
        self._ended_at = self._ended_at or time.monotonic()
        if not self._has_failed_at_end:
            with self._lock:
                if not self._has_failed_at_end:
                    self._send()

    def _update(self) -> NextCall:
        next_call = self._next_call
        is_urgent = self._exit_reason and self._status["status"] != self._describe()["status"] and not self._is_behind
        if is_urgent or time.monotonic() > self._round_due:
            with self._lock:
                self._send()
        is_owed = self._resend_at and self._ended_at and time.monotonic() < self._ended_at + _CATCH_UP_SECONDS
        return next_call or ("rarely" if is_owed else None)

    def _send(self) -> None:
        if self._resend_at and time.monotonic() > self._resend_at:
            self._sent, self._status_due, self._resend_at = {}, 0.0, None
        try:
            with hurrying(lambda _: self._ended_at is not None and not self._has_failed_at_end):
                self._write()
            self._is_behind = False
        except OSError as error:
            self._is_behind, self._has_failed_at_end = True, self._ended_at is not None
            self._resend_at = time.monotonic() + _LATE_WRITE_SECONDS
            self._report(error)
        self._round_due = time.monotonic() + _UPLOAD_INTERVAL

    def _write(self) -> None:
        status = self._describe()  # Taken first, so that a status that says "succeeded" has all the output beside it.
        for rank in self._record.ranks:
            traceback, size = self._traceback_of(rank), rank.log.size
            pieces = itertools.chain(rank.log.pieces(0, size), [traceback])
            self._send_file(log_name(rank.rank), size + len(traceback), pieces)
        lines = (lines for lines, _ in self._metrics_from(Cursor()))
        self._send_file(self.metrics_file, self._record.metrics.point_count, lines)
        if status != self._status or time.monotonic() > self._status_due:
            self._send_status(status)

    def _send_file(self, name: str, amount: int, pieces: Iterable[bytes]) -> None:
        """Send a file if it has grown and is due. `amount` is any measure of its growth."""
        sent, due = self._sent.get(name, (-1, 0.0))
        if amount == sent or (time.monotonic() < due and not (self._ended_at or self._exit_reason)):
            return

        def fill(file: IO[bytes]) -> None:
            nonlocal due
            file.writelines(pieces)
            due = time.monotonic() + file.tell() * (len(self._record.ranks) + 1) / _UPLOAD_BYTES_PER_SECOND

        self._storage.write(f"{self._folder}/{name}", fill)
        self._sent[name] = amount, due

    def _send_status(self, status: dict[str, object]) -> None:
        self._storage.write(
            f"{self._folder}/status.json", lambda file: file.write(self._format_status(status).encode())
        )
        self._status, self._status_due = status, time.monotonic() + _UPLOAD_HEARTBEAT

    def _report(self, error: OSError) -> None:
        if not self._has_reported:
            self._has_reported = True
            self._record.notify(
                f"--log-dir could not be written, which does not stop the job. The files catch up once it can. {error}"
            )


def _run_name(run: int) -> str:
    return f"run-{run:04}"


def _free_numbers(names: Iterable[str]) -> itertools.count[int]:
    taken = (re.fullmatch(r"run-([0-9]{1,9})", name) for name in names)
    return itertools.count(max((int(match[1]) for match in taken if match), default=0) + 1)


def _claim_in_store(storage: Storage) -> tuple[int, str]:
    """Return the next run's number, and a file that holds it until its folder has another.

    A store has no mkdir that only one caller wins. So each kernel puts a file there, and wins if it is then alone.
    """
    numbers = _free_numbers(storage.list())
    while True:
        folder, name = _run_name(run := next(numbers)), f".claim-{os.urandom(8).hex()}"
        storage.write(claim := f"{folder}/{name}", lambda file: None)
        if storage.list(folder).keys() <= {name}:
            return run, claim
        storage.remove(claim)
        time.sleep(os.urandom(1)[0] / 1000)  # Two that have both lost must not meet again at the next number.


def _claim(parent: Path) -> tuple[int, Path]:
    """Make the next run's folder, even if other kernels are doing the same."""
    parent.mkdir(parents=True, exist_ok=True)
    numbers = _free_numbers(entry.name for entry in parent.iterdir())
    while True:
        path = parent / _run_name(run := next(numbers))
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return run, path
