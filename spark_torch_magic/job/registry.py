"""Starts jobs, and keeps the kernel's list of them."""

from __future__ import annotations

import atexit
import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..cell.submission import Submission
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

    def forget(_: object) -> None:
        entry.ending = entry.status_and_seconds()
        del _running[entry.id]

    job._finished.add_done_callback(forget)
    if before_launch is not None:
        before_launch(job)
    job._start(on_success)
    return job


def running_jobs() -> list[Job]:
    return list(_running.copy().values())


@atexit.register
def _cancel_at_exit() -> None:
    """Cancel what is running. Agents notice our exit by themselves, but a Spark Connect server would not."""
    jobs = running_jobs()
    for job in jobs:
        job.cancel()
    for job in jobs:
        job.wait(1)


os.register_at_fork(after_in_child=_running.clear)
