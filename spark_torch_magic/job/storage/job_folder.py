"""A job's own folder in the home: writes the job's record there, and reads it back in any process."""

from __future__ import annotations

import errno
import json
import time
from pathlib import Path

from ... import errors
from ...runtime.system import disk
from ..record.job_record import JobRecord, RankState, Status
from ..record.logs import TAIL_BYTES, RankLog
from ..record.metrics import Cursor
from . import home
from .record_files import RecordFiles, log_name

FORMAT = 1
_SCRIPT_FILE = "train.py"
_STATUS_BYTES = 2048
_BYTES_PER_NUMBER = 20
# The fields of a record that `status.json` has under their own names.
_PLAIN_FIELDS = ("id", "nodes", "kept_as", "route", "failed_rank", "stopped_early", "has_values")


class JobFolder(RecordFiles):
    """Writes one job's folder. An ended job's logs are read from there, which frees their temporary files."""

    poller = home.poller
    metrics_file = "metrics.batches"

    def __init__(self, record: JobRecord) -> None:
        self.home = home.current()
        super().__init__(self.home.path / str(record.id), record)
        self._is_created = False

    @property
    def expected_bytes(self) -> int:
        """About how large the folder is once it is up to date."""
        record = self._record
        text = sum(rank.log.kept_bytes for rank in record.all_ranks) + len(record.script) + len(record.failure_in_full)
        return _STATUS_BYTES + text + _BYTES_PER_NUMBER * record.metrics.number_count

    def _write(self) -> None:
        is_last = self._next_call is None and self._record.done
        if not self._is_created:
            self.home.open()
            disk.private_folder(str(self.path))
            self._create_files()
            (self.path / _SCRIPT_FILE).write_text(self._record.script, "utf-8", "replace")
            self._is_created = True
        super()._write()
        for rank in self._record.all_ranks if is_last else ():
            if self._copied[rank.rank] == rank.log.size:
                rank.log.move_to(self.path / log_name(rank.rank))

    def _write_log(self, rank: RankState, up_to: int | None = None) -> None:
        # Of a log that is past its limit, the end is copied only once it is final.
        up_to = rank.log.disk_bytes if rank.log.truncated and not self._record.done else rank.log.size
        more = up_to - self._copied[rank.rank]
        if more > 0 and up_to > TAIL_BYTES and disk.shortfall(str(self.path)) + more > 0:
            self._report(OSError(errno.ENOSPC, "too little space is left for long logs"))  # Checkpoints may need it.
        else:
            super()._write_log(rank, up_to)

    def _describe(self) -> dict[str, object]:
        record, status = self._record, super()._describe()
        is_cancelled = status["status"] == Status.CANCELLED  # At an exit, that is said before the record has its error.
        return {
            "format": FORMAT,
            **status,
            **{name: getattr(record, name) for name in _PLAIN_FIELDS},
            "error_class": type(record.error).__name__ if record.error else "JobCancelled" if is_cancelled else None,
            "devices": [[rank.host, rank.device] for rank in record.all_ranks],
        }

    def _format_metrics(self, start: Cursor, most: int) -> tuple[list[object], Cursor]:
        batch, after = self._record.metrics.export(start, most)
        return [batch], after

    def _report(self, error: OSError) -> None:
        if not (self._is_created and isinstance(error, FileNotFoundError)):  # Otherwise it was deleted to make room.
            self.home.report(error)


def read(path: Path) -> JobRecord:
    """Return the record in a job's folder, as it stands. A job whose kernel died under it reads as failed."""
    has_died = home.has_died(path.parent)  # Asked first, since the job may end and its kernel exit in between.
    status = json.loads((path / "status.json").read_text())
    if status["format"] > FORMAT:
        raise errors.DistributeError(f"{path} was written by a newer spark_torch_magic. Upgrade this one to open it.")
    ranks = [
        RankState(rank, RankLog.from_file(path / log_name(rank)), host, device, phase=phase)
        for rank, (phase, (host, device)) in enumerate(zip(status["ranks"], status["devices"], strict=False))
    ]
    record = JobRecord(
        title=status["name"], ranks=ranks, place=status["place"], **{name: status[name] for name in _PLAIN_FIELDS}
    )
    record.script, record.notices = (path / _SCRIPT_FILE).read_text("utf-8"), status["notices"]
    record.started_at = time.monotonic() - status["seconds"]
    with (path / JobFolder.metrics_file).open() as batches:
        for line in batches:
            if line.endswith("\n"):  # Otherwise it is still being written.
                record.metrics.load(json.loads(line))
    record.ranks = ranks[: status.get("world_size")]
    record.metrics.leave_out_of_latest(len(record.ranks))
    if status["status"] not in (Status.STARTING, Status.RUNNING):
        record.close(status["error_class"] and getattr(errors, status["error_class"])(status["error"]))
    elif has_died:
        record.close(errors.DistributeError(f"Job {record.id} was lost: the Python process that ran it has ended."))
    else:
        record.status = Status(status["status"])
    return record
