"""`--log-dir`: a job's logs, metrics and status as plain files, which outlive the kernel."""

from __future__ import annotations

import contextlib
import itertools
import re
from pathlib import Path

from ...errors import LaunchError
from ..poller import Poller
from ..record.job_record import JobRecord, RankState
from ..record.metrics import Cursor
from .record_files import RecordFiles, log_name

FORMAT = 1


class LogDir(RecordFiles):
    """One job's `run-NNNN` folder under `--log-dir`."""

    poller = Poller("log dirs")
    metrics_file = "metrics.jsonl"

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
        record = self._record
        is_done = record.done
        super()._write_log(rank, up_to)
        if is_done and record.failure_in_full and record.failed_rank == rank.rank and not self._has_error:
            self._append(log_name(rank.rank), f"\n{record.failure_in_full}\n".encode(errors="replace"))
            self._has_error = True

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
