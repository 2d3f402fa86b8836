"""Starts jobs, and keeps the kernel's list of them."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from ..cell.submission import Submission
from ..errors import JobCancelled, RankError
from ..placement.gang import Placement
from ..placement.spark import session
from ..settings import Settings
from . import turns
from .ended_job import EndedJob
from .handle import Job, OnSuccess
from .kept_job import KeptJob
from .kept_ranks import Ending, KeptRanks

_JOBS_LISTED = 1000
# Beside `max_history_bytes`, which is for the disk.
_HISTORY_MEMORY_BYTES = 256 << 20
_HISTORY_OPEN_FILES = 128
_METRICS_LISTED = 3


@dataclass
class Entry:
    """A line of the list. It does not keep the job alive, whose results may be a large model."""

    id: int
    title: str
    ranks: int
    place: str
    original: weakref.ref[Job]
    ended: EndedJob | None = None  # Until newer jobs need the room.
    weight: tuple[int, int, int] = (0, 0, 0)
    last_standing: Standing | None = None

    def job(self) -> Job | None:
        return self.original() or self.ended

    def standing(self) -> Standing:
        job = self.job()
        if self.last_standing or job is None:
            return self.last_standing or Standing("failed", 0.0, {})
        curves = job._state.metrics.curves(_METRICS_LISTED)
        return Standing(job.status.value, job._state.elapsed, {curve.name: curve.last_value for curve in curves})


class Standing(NamedTuple):
    """How a job is doing, or how it ended."""

    status: str
    seconds: float
    metrics: dict[str, float]


entries: deque[Entry] = deque(maxlen=_JOBS_LISTED)
_running: dict[int, Job] = {}


def start(
    submission: Submission,
    placement: Placement,
    settings: Settings,
    before_launch: Callable[[Job], None] | None = None,
    on_success: OnSuccess | None = None,
    *,
    is_listed: bool = True,
) -> Job:
    try:
        if not (isinstance(placement, KeptRanks) and placement.has_started):
            data_cluster = session.cluster_of(session.of_frames(settings.data)) if settings.data else None
            submission.notices.extend(turns.check_kept_ranks(placement, data_cluster))
        job = (
            KeptJob(submission, placement, settings)
            if isinstance(placement, KeptRanks)
            else Job(submission, placement, settings)
        )
    except BaseException:
        submission.payload.close()
        raise
    state = job._state
    entry = Entry(job.id, state.title, len(state.ranks), state.place, weakref.ref(job))
    if is_listed:
        entries.append(entry)
    _running[job.id] = job

    most_bytes = settings.max_history_bytes

    def note_ending(_: object) -> None:
        entry.last_standing = entry.standing()
        if (original := entry.original()) is not None:
            entry.ended = EndedJob(original)
            entry.weight = entry.ended._weight()
            _trim_history(entry, (most_bytes, _HISTORY_MEMORY_BYTES, _HISTORY_OPEN_FILES))

    job._finished.add_done_callback(note_ending)
    job._gone.add_done_callback(lambda _: _running.pop(entry.id))
    if before_launch is not None:
        before_launch(job)
    job._start(on_success)
    return job


def _trim_history(newest: Entry, bounds: tuple[int, int, int]) -> None:
    """Let go of ended jobs, oldest first, until the rest fit the bounds. The one that has just ended always stays."""
    kept = [entry for entry in entries.copy() if entry.ended is not None]
    totals = [sum(entry.weight[kind] for entry in kept) for kind in range(len(bounds))]
    for entry in kept:
        # One that takes none of what is short stays, or a single flood would empty the history.
        if entry is not newest and any(
            t > bound and w for t, bound, w in zip(totals, bounds, entry.weight, strict=True)
        ):
            entry.ended = None
            totals = [total - weight for total, weight in zip(totals, entry.weight, strict=True)]


def running_jobs() -> list[Job]:
    """The jobs that have not ended, and failed ones whose other ranks are still using their grace period."""
    return [job for job in _running.copy().values() if not job._state.done or job._attempt is not None]


def last_failed() -> Job | None:
    """Of the jobs that a rank's error has ended, the last to end."""
    failed = [job for entry in entries.copy() if (job := entry.job()) and isinstance(job._error, RankError)]
    return max(failed, key=lambda job: job._state.ended_at or 0.0, default=None)


def stop_ranks(chosen: Collection[KeptRanks], ending: Ending) -> None:
    """End kept ranks with their running and queued jobs, and wait until all are gone."""
    jobs = [job for job in running_jobs() if any(job._placement is ranks for ranks in chosen)]
    for ranks in chosen:
        ranks.stop(ending)
    for job in jobs:
        job.cancel()
    for job in jobs:
        job._wait()
    for ranks in chosen:
        ranks.gone.wait()


@atexit.register
def _cancel_at_exit() -> None:
    """Cancel what is running. Agents notice our exit by themselves, but a Spark Connect server would not."""
    jobs = running_jobs()
    for job in jobs:
        if not job._state.done:
            reason = f"Job {job.id} ({job._state.title}) was still running, and the exit of Python cancelled it."
            job._request_stop(JobCancelled(reason))
            with contextlib.suppress(OSError, ValueError):  # Past the notebook, which nobody is recording any more.
                print(reason, "To let a job finish, call its wait() or result().", file=sys.__stderr__, flush=True)
    for job in jobs:
        job._wait(1)
        if job._placement.plan.on_spark and (attempt := job._attempt):  # No keeper has the kernel's side of it.
            shutil.rmtree(attempt.gang.folder, ignore_errors=True)


os.register_at_fork(after_in_child=_running.clear)
