"""The runner of a detached job. It leaves results in the job's folder, since its process is not the notebook's."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import mmap
import os
import pickle
import time
from collections.abc import Mapping
from io import BufferedReader
from typing import Any

from ...cell.diff_outline import OutlinedDiff
from ...cell.submission import Submission
from ...errors import DistributeError
from ...placement.gang import Placement
from ...runtime.owner import kernel_pool
from ...runtime.pickling import payload
from ...runtime.protocol.messages import Raised, Returned
from ...runtime.protocol.table_spec import PARTS_NAME
from ...runtime.system import log
from ...settings import Settings
from ..diagnosis import diagnosis
from ..kept_ranks import KeptRanks
from ..storage import home
from ..storage.job_folder import PROFILE_FILE, JobFolder
from ..storage.record_files import replace_text
from . import frames_copy, returned_values, stored_results
from .attempt import Attempt
from .out_tables import FinishedTable
from .runner import Runner

CAUSE_FILE = "cause.bin"
FRAMES_FILE, FRAMES_INDEX_FILE = "frames.bin", "frames.pickle"
_RETRY_SECONDS = 1.0
_STATUS_PATIENCE = 24 * 3600.0


class DetachedRunner(Runner):
    """Runs a job in a detached process. All that a kernel needs afterwards goes into the job's folder."""

    folder: JobFolder

    def __init__(self, submission: Submission, placement: Placement, settings: Settings, number: int) -> None:
        super().__init__(submission, placement, settings, has_folder=True, number=number)
        self.folder.more_status = self._describe
        self.folder.write()

    def _describe(self) -> dict[str, object]:
        task, diff, ranks = self.task, self.submission.diff, self.placement
        wanted = {"kind": task.kind, "out": task.out, "gather": task.gather, "tables": list(self._settings.out_table)}
        if not (isinstance(ranks, KeptRanks) and isinstance(diff, OutlinedDiff) and self.record.done):
            return {"task": wanted, "imported": kernel_pool.last_imported if self.record.done else []}
        holdings = [dataclasses.asdict(each) for each in diff.holdings]
        kept = {"holdings": holdings, "is_whole": diff.is_whole, "has_run": ranks.has_run, "ending": ranks.ending}
        return {"task": wanted, "kept": kept}

    def _judge(self, attempt: Attempt) -> DistributeError | None:
        with log.ignoring(OSError, doing="storing a rank's exception"):
            (file := self.folder.path / CAUSE_FILE).unlink(missing_ok=True)  # That of an earlier attempt.
            if attempt.faults and isinstance(cause := diagnosis.root_cause(attempt.faults), Raised):
                file.write_bytes(cause.pickled)
        return super()._judge(attempt)

    def _take_values(self, attempt: Attempt) -> DistributeError | None:
        record = self.record
        error = returned_values.find_missing(self.task, attempt.returned, record, {})
        self.values = [self._read_table_parts(attempt, rank.rank) for rank in record.ranks]
        self._tables.finish(self.values, has_failed=error is not None, is_stopped=lambda: self.is_stopped)
        return self._store_results(attempt.returned, attempt.result_files, self.values[0]) or error

    def _store_results(
        self,
        by_rank: Mapping[int, Returned],
        files: Mapping[str, BufferedReader],
        tables: Mapping[str, FinishedTable],
        numbering: list[int | None] | None = None,
    ) -> DistributeError | None:
        """Put results in the job's folder, waiting for room. If the job is stopped meanwhile, return the reason."""
        record = self.record
        while any(each.file for each in by_rank.values()):
            try:
                self.folder.write()  # That makes the folder again, if it has been deleted.
                stored_results.store(self.folder.path, by_rank, files, tables, numbering)
            except OSError as problem:
                if self._stop_reason is not None:
                    return self._stop_reason
                record.stall = (
                    f"The results cannot be stored in {self.folder.path} ({problem.strerror}). The job waits for "
                    "room there, and Cancel would lose them."
                )
                time.sleep(_RETRY_SECONDS)
            else:
                self.folder.stored_bytes = sum(os.fstat(each.fileno()).st_size for each in files.values())
                record.has_values = True
                break
        return None

    def _read_table_parts(self, attempt: Attempt, rank: int) -> dict[str, Any]:
        returned = attempt.returned.get(rank)
        if not (self._settings.out_table and returned and (file := attempt.result_files.get(returned.file))):
            return {}
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return {PARTS_NAME: next(payload.load_mapped(mapping, payload.Context()))[1]}

    def _end(self, error: DistributeError | None, *, are_ranks_gone: bool = True) -> None:
        if (profile := self.record.profile) and not self.ended.is_set():
            with log.ignoring(OSError, doing="storing the profile"):
                replace_text(self.folder.path / PROFILE_FILE, json.dumps(profile.export()))
        super()._end(error, are_ranks_gone=are_ranks_gone)

    def _close_files(self) -> None:
        folder, held = self.folder, frames_copy.latest
        if held and held.job == self.record.id:
            with log.ignoring(OSError, doing="storing the failed rank's variables"):
                stored_results.keep_file(held.file, folder.path / FRAMES_FILE)
                (folder.path / FRAMES_INDEX_FILE).write_bytes(pickle.dumps((held.index, held.labels)))
            frames_copy.drop()
        # Were this process to exit without a final status, the job would read as lost.
        deadline = time.monotonic() + _STATUS_PATIENCE
        folder.write()
        while not folder.has_final_status and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
            folder.write()
        if not self.record.has_values:
            with contextlib.suppress(OSError):
                (folder.path / home.UNFETCHED_FILE).unlink()
        super()._close_files()
