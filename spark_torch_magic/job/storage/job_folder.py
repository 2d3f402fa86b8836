"""Writes a job's record to its own folder in the home, from which any process can read it."""

from __future__ import annotations

import errno
import json
import time
from collections.abc import Callable

from ...errors import RankError
from ...runtime.system import disk
from ..record.job_record import JobRecord, RankState, Status
from ..record.logs import TAIL_BYTES
from ..record.metrics import Cursor
from . import home
from .record_files import RecordFiles, log_name, replace_text

FORMAT = 1
SCRIPT_FILE = "train.py"
TAIL_SUFFIX = ".tail"
PROFILE_FILE = "profile.json"
TRIALS_FILE = "trials.jsonl"
_STATUS_BYTES = 2048
_TRIAL_BYTES = 1000
_BYTES_PER_NUMBER = 20
# The fields of a record, and of each of its ranks, that `status.json` has under their own names.
PLAIN_FIELDS = (
    *("nodes", "kept_as", "route", "failed_rank", "stopped_early", "has_values", "has_raised", "address"),
    *("is_detached", "stall", "waits_for", "spark_ui", "sent", "transfer", "can_finish", "is_finishing"),
    "trial_of",
)
RANK_FIELDS = (
    *("attempt_start", "cpu_percent", "memory_bytes", "gpu_memory_bytes", "paused_at", "rows", "bars"),
    *("cleared_at", "has_cleared"),
)


class JobFolder(RecordFiles):
    """Writes one job's folder. An ended job's logs are read from there, which frees their temporary files."""

    poller = home.poller
    metrics_file = "metrics.batches"

    def __init__(self, record: JobRecord) -> None:
        self.home = home.current()
        super().__init__(self.home.path / str(record.id), record)
        record.address = home.address_of(self.path)
        self.more_status: Callable[[], dict[str, object]] = dict  # What a detached job adds to `status.json`.
        self.stored_bytes = 0  # Of a detached job's results.
        self._start_time = time.time()
        self._displays: set[str] = set()  # The files that are there.
        self._tails: dict[int, tuple[int, int]] = {}
        self._is_created = False
        self._trials_written = 0

    @property
    def expected_bytes(self) -> int:
        """About how large the folder is once it is up to date."""
        record = self._record
        text = sum(rank.log.kept_bytes for rank in record.all_ranks) + len(record.script) + len(record.failure_in_full)
        numbers = _BYTES_PER_NUMBER * record.metrics.number_count
        text += _TRIAL_BYTES * len(record.sweep.ended) if record.sweep else 0
        return _STATUS_BYTES + text + numbers + displayed_bytes(record) + self.stored_bytes

    def write_and_describe(self) -> dict[str, object]:
        """Bring the files up to date, and return the status, which a full disk may have kept out of them."""
        status = self._describe() | {"seconds": self._record.elapsed}
        self.write()
        return status

    def _write(self) -> None:
        record = self._record
        is_last = self._next_call is None and record.done
        if record.is_detached and not self.has_final_status and not self.path.exists():  # Its results need a place.
            self._is_created, self._copied, self._cursor, self._displays = False, {}, Cursor(), set()
            self._trials_written = 0
        if not self._is_created:
            self.home.open()
            disk.private_folder(str(self.path))
            self._create_files()
            if record.sweep:
                (self.path / TRIALS_FILE).touch()
            if record.is_detached:
                (self.path / home.UNFETCHED_FILE).touch()
            (self.path / SCRIPT_FILE).write_text(record.script, "utf-8", "replace")
            self._is_created = True
        super()._write()
        for rank in record.all_ranks if is_last else ():
            if self._copied[rank.rank] == rank.log.size:
                rank.log.move_to(self.path / log_name(rank.rank))

    def _write_added(self) -> None:
        super()._write_added()
        if self._record.sweep and (ended := self._record.sweep.ended[self._trials_written :]):
            self._append(TRIALS_FILE, "".join(f"{json.dumps(each.export())}\n" for each in ended).encode())
            self._trials_written += len(ended)

    def _write_log(self, rank: RankState, up_to: int | None = None) -> None:
        self._write_displays(rank)
        # Of a log that is past its limit, the end is copied only once it is final.
        up_to = rank.log.disk_bytes if rank.log.truncated and not self._record.done else rank.log.size
        more = up_to - self._copied[rank.rank]
        is_short = more > 0 and up_to > TAIL_BYTES and disk.shortfall(str(self.path)) + more > 0
        if is_short:
            self._report(OSError(errno.ENOSPC, "too little space is left for long logs"))  # Checkpoints may need it.
        else:
            super()._write_log(rank, up_to)
        if is_short or rank.log.truncated or rank.rank in self._tails:
            self._write_tail(rank, self._copied[rank.rank])

    def _write_tail(self, rank: RankState, copied: int) -> None:
        """Keep the end of a log that is not copied whole in a file of its own, so that readers see new output."""
        if self._tails.get(rank.rank) != (state := (rank.log.size, copied)):
            (draft := self.path / ".tail").write_bytes(rank.log.export_end(copied))
            draft.replace((self.path / log_name(rank.rank)).with_suffix(TAIL_SUFFIX))
            self._tails[rank.rank] = state

    def _write_displays(self, rank: RankState) -> None:
        current = {display_name(rank.rank, shown.number): shown.data for shown in rank.displays.current}
        for name in current.keys() - self._displays:
            replace_text(self.path / name, json.dumps(current[name]))
            self._displays.add(name)
        for name in [each for each in self._displays - current.keys() if each.startswith(f"display-{rank.rank}-")]:
            (self.path / name).unlink(missing_ok=True)
            self._displays.remove(name)

    def _describe(self) -> dict[str, object]:
        record, status = self._record, super()._describe()
        is_cancelled = status["status"] == Status.CANCELLED  # At an exit, that is said before the record has its error.
        error = record.error
        return {
            "format": FORMAT,
            "id": record.id,
            **status,
            **{name: getattr(record, name) for name in PLAIN_FIELDS},
            "start_time": self._start_time,
            "stage": record.stage.name,
            "stopping": record.stopping and record.stopping.name,
            "error_class": type(error).__name__ if error else "JobCancelled" if is_cancelled else None,
            "error": str(error) if error else status["error"],
            "error_details": {name: vars(error)[name] for name in ("rank", "host", "exit_code", "_rendered")}
            if isinstance(error, RankError)
            else {},
            "devices": [[rank.host, rank.device] for rank in record.all_ranks],
            "rank_details": [_describe_rank(rank) for rank in record.all_ranks],
            "sweep": record.sweep and record.sweep.export(),
            **self.more_status(),
        }

    def _format_metrics(self, start: Cursor, most: int) -> tuple[list[object], Cursor]:
        batch, after = self._record.metrics.export(start, most)
        return [batch], after

    def _report(self, error: OSError) -> None:
        if not (self._is_created and isinstance(error, FileNotFoundError)):  # Otherwise it was deleted to make room.
            self.home.report(error)


def display_name(rank: int, number: int) -> str:
    return f"display-{rank}-{number}.json"


def displayed_bytes(record: JobRecord) -> int:
    return sum(len(text) for rank in record.all_ranks for each in rank.displays.current for text in each.data.values())


def _describe_rank(rank: RankState) -> dict[str, object]:
    return {
        **{name: getattr(rank, name) for name in RANK_FIELDS},
        "displays": [[each.number, each.place, each.offset, each.display_id] for each in rank.displays.current],
        "display_history": rank.displays.history.export(),
    }
