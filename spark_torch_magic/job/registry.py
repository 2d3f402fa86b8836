"""Starts jobs, and keeps the kernel's list of them."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..cell.submission import Submission
from ..errors import JobCancelled
from ..placement.gang import Placement
from ..settings import Settings
from .handle import Job, OnSuccess

_JOBS_LISTED = 100


@dataclass
class Entry:
    """A line of the list. It does not keep the job alive, whose results may be a large model."""

    id: int
    title: str
    ranks: int
    place: str
    job: weakref.ref[Job]
    ending: tuple[str, float] | None = None  # Its status and seconds.

    def status_and_seconds(self) -> tuple[str, float]:
        job = self.job()
        return (job.status.value, job._state.elapsed) if job else self.ending or ("failed", 0.0)


entries: deque[Entry] = deque(maxlen=_JOBS_LISTED)
_running: dict[int, Job] = {}


def start(
    submission: Submission,
    placement: Placement,
    settings: Settings,
    before_launch: Callable[[Job], None] | None = None,
    on_success: OnSuccess | None = None,
) -> Job:
    try:
        job = Job(submission, placement, settings)
    except BaseException:
        submission.payload.close()
        raise
    state = job._state
    entry = Entry(job.id, state.title, len(state.ranks), state.place, weakref.ref(job))
    entries.append(entry)
    _running[job.id] = job

    def note_ending(_: object) -> None:
        entry.ending = entry.status_and_seconds()

    job._finished.add_done_callback(note_ending)
    job._gone.add_done_callback(lambda _: _running.pop(entry.id))
    if before_launch is not None:
        before_launch(job)
    job._start(on_success)
    return job


def running_jobs() -> list[Job]:
    """The jobs that have not ended, and failed ones whose other ranks are still using their grace period."""
    return [job for job in _running.copy().values() if not job._state.done or job._attempt is not None]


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
