"""The kernel's list of jobs, and the bounds on what it keeps of those that have ended."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...runtime.system import disk
from ..record.job_record import JobRecord
from ..record.logs import TAIL_BYTES
from ..record.trials import SweepRecord, Trial
from . import folder_reader, home
from .job_folder import JobFolder, displayed_bytes

_MOST_JOBS = 1000
_MOST_MEMORY_BYTES = 256 << 20
_OPEN_LOG_BYTES = 2 << 20  # A long log stays open if the home is unwritable. This allows 128 such files.
_LARGE_FOLDER_BYTES = 1 << 20
_METRICS_LISTED = 3


class Summary(NamedTuple):
    """A job's line in `%torch_jobs`."""

    id: int
    title: str
    ranks: int
    place: str
    status: str
    seconds: float
    metrics: dict[str, float]
    is_trial: bool


@dataclass(eq=False)
class _Entry:
    """One job in the list."""

    record: JobRecord | None  # None once newer jobs have needed the room.
    weak_record: weakref.ref[JobRecord]
    folder: Path | None
    summary: Summary | None = None  # This and the sizes are set when the job has ended.
    disk_bytes: int = 0
    memory_bytes: int = 0


_lock = threading.RLock()
_entries: dict[int, _Entry] = {}  # By id, oldest first.
_to_delete: deque[Path] = deque()


def add(record: JobRecord, folder: JobFolder | None) -> None:
    """List a job. One that another process runs has no folder of this kernel's."""
    with _lock:
        _entries[record.id] = _Entry(record, weakref.ref(record), folder.path if folder else None)


def ids() -> list[int]:
    with _lock:
        return list(_entries)


def summaries() -> list[Summary]:
    """List the jobs. A sweep stands for its trials."""
    with _lock:
        found = (entry.summary or (entry.record and _summarise(entry.record)) for entry in _entries.values())
        return [summary for summary in found if summary and not summary.is_trial]


def records_in_memory() -> list[JobRecord]:
    with _lock:
        return [record for entry in _entries.values() if (record := entry.weak_record())]


def find(job: int) -> JobRecord | None:
    """Return a job's record, from memory or else from its folder. None if it has made room for newer ones."""
    if (entry := _entries.get(job)) is None:
        return None
    with contextlib.suppress(OSError):
        return entry.weak_record() or (folder_reader.read(entry.folder) if entry.folder else None)
    return None


def find_trial(sweep: SweepRecord, trial: Trial) -> JobRecord | None:
    """Return the record of a trial's job. None if that was an earlier run's, or has made room for newer ones."""
    with contextlib.suppress(OSError):
        return folder_reader.read(sweep.folder / str(trial.job)) if sweep.folder else find(trial.job)
    return None


def note_ending(record: JobRecord, folder: JobFolder | None = None, max_disk_bytes: int = 0) -> None:
    """Weigh a job that has ended, and drop the oldest until the rest fit. This one always stays."""
    with _lock:
        if entry := _entries.get(record.id):
            entry.summary = _summarise(record)
            entry.disk_bytes, entry.memory_bytes = folder.expected_bytes if folder else 0, _memory_bytes(record)
        older = [each for each in _entries.values() if each.summary and each is not entry]
        # Trials are counted apart, so that a large sweep does not push the user's other jobs out.
        alike = [each for each in older if each.summary and each.summary.is_trial == bool(record.trial_of)]
        for each in alike[: max(0, len(alike) + 1 - _MOST_JOBS)]:
            assert each.summary is not None
            _drop_folder(_entries.pop(each.summary.id))
        memory = sum(each.memory_bytes for each in _entries.values() if each.record)
        for each in older:
            if memory > _MOST_MEMORY_BYTES and each.record and each.summary and each.summary.id in _entries:
                each.record, memory = None, memory - each.memory_bytes
        if folder is None:
            return
        _fit_disk(folder.home, older, max_disk_bytes)
    home.poller.add(functools.partial(_delete_folders, folder.home, max_disk_bytes))


def _fit_disk(place: home.Home, droppable: list[_Entry], most_bytes: int) -> None:
    """Choose folders to delete, first those of dead kernels and then this one's, each oldest first."""
    own = [each.disk_bytes for each in _entries.values() if each.folder]
    excess = sum(own) + sum(size for _, size in place.inherited) - most_bytes
    while place.inherited and (excess > 0 or len(own) + len(place.inherited) > _MOST_JOBS):
        path, size = place.inherited.pop(0)
        _to_delete.append(path)
        excess -= size
    for each in droppable:
        if excess > 0 and each.folder:
            _drop_folder(each)
            excess -= each.disk_bytes


def _drop_folder(entry: _Entry) -> None:
    """Have a job's folder deleted. A record whose logs are all in memory stays, and any other goes with it."""
    folder, entry.folder, record = entry.folder, None, entry.weak_record()
    if folder and record and any(rank.log.disk_bytes for rank in record.all_ranks):
        entry.record = None
        weakref.finalize(record, _to_delete.append, folder)  # The user may be holding the job.
    elif folder:
        _to_delete.append(folder)


def _delete_folders(place: home.Home, most_bytes: int) -> None:
    with contextlib.suppress(OSError):  # The job's own folder reports that.
        place.open()  # Lists the dead kernels' folders. A quick job ends before its folder's first update.
    with _lock:
        _fit_disk(place, [], most_bytes)
    while _to_delete:
        _delete(_to_delete.popleft())


def _delete(folder: Path) -> bool:
    """Delete a job's folder, unless the job is detached and has results that nobody has loaded, or may get some."""
    is_marked = os.path.exists(folder / home.UNFETCHED_FILE)
    if is_marked and (home.has_unfetched_results(folder) or not home.has_died(folder.parent)):
        return False
    shutil.rmtree(folder, ignore_errors=True)
    return True


def free_disk_of(path: str | Path) -> bool:
    """Delete jobs' large folders if the home is on the disk of `path`, and return whether there were any.

    A running job loses nothing by that, since its logs are still in temporary files.
    """
    if (place := home.current()).device != os.stat(path).st_dev:
        return False
    with _lock:
        folders = [folder for folder, size in place.inherited if size > _LARGE_FOLDER_BYTES]
        place.inherited = [each for each in place.inherited if each[0] not in folders]
        for entry in _entries.values():
            running_logs = sum(rank.log.disk_bytes for rank in entry.record.all_ranks) if entry.record else 0
            if entry.folder and (entry.disk_bytes or running_logs) > _LARGE_FOLDER_BYTES:
                folders.append(entry.folder)
                entry.folder = None
    return sum(map(_delete, folders)) > 0


def _summarise(record: JobRecord) -> Summary:
    metrics = {curve.name: curve.last_value for curve in record.metrics.curves(_METRICS_LISTED)}
    if record.sweep and record.sweep.best:
        metrics = dict(itertools.islice(record.sweep.best.metrics.items(), _METRICS_LISTED))
    facts = record.id, record.title, len(record.ranks), record.place, record.status.value, record.elapsed
    return Summary(*facts, metrics, bool(record.trial_of))


def _memory_bytes(record: JobRecord) -> int:
    shown = displayed_bytes(record)
    logs = sum(_OPEN_LOG_BYTES if rank.log.size > TAIL_BYTES else rank.log.size for rank in record.all_ranks)
    return shown + logs + record.metrics.memory_bytes + (record.profile.memory_bytes if record.profile else 0)


disk.reclaimers.append(lambda: free_disk_of(tempfile.gettempdir()))
