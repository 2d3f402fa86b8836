"""`JobControl`: what handles and views can ask of a job, whether this process runs it or another."""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ...cell.sweep_plan import SweepPlan
from ...errors import DistributeError
from ...placement.gang import Placement
from ...runtime.protocol.messages import Task
from ..record.job_record import JobRecord
from ..record.profile import ProfileData
from .pauses import Pauses

Values = list[dict[str, Any]]  # What each rank returned, by name.
OnSuccess = Callable[[Values], list[str]]  # Returns notices to show.
job_ids = itertools.count(1)


def skip_ids_up_to(number: int) -> None:
    while next(job_ids) < number:
        pass


class JobControl(ABC):
    """A job's record and milestones, and the requests that it takes. Any thread may call these methods."""

    placement: Placement | None = None
    sweep_plan: SweepPlan | None = None  # If it is a sweep that this process has launched.

    def __init__(self, record: JobRecord, pauses: Pauses) -> None:
        self.record = record
        self.pauses = pauses
        self.error: DistributeError | None = None
        self.launched = _milestone()  # Its turn has come, or it has ended while it waited.
        self.ended = threading.Event()
        self.ended_future = _milestone()  # The same, for `await`.
        self.gone = _milestone()  # Later than `ended` if a failed job's ranks use their grace period.

    @property
    def is_left_running(self) -> bool:
        """Whether this kernel is exiting, and the job goes on without it."""
        return False

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the job ends or `timeout` seconds pass, and return whether it has ended."""
        return self.ended.wait(timeout)

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @property
    @abstractmethod
    def has_ranks(self) -> bool:
        """Whether any of its ranks may still be running."""

    @abstractmethod
    def returned_values(self) -> Values | None:
        """Return the values of a job that has ended, if they have come back to this process."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def interrupt(self, acknowledgement: str) -> None:
        """Cancel the job for an Interrupt, and have views show these words."""

    @abstractmethod
    def kill(self) -> None:
        """Cancel the job with no grace period, for a second Interrupt."""

    @abstractmethod
    def finish(self) -> None:
        """Ask for a Stop & keep."""

    @abstractmethod
    def stacks(self) -> dict[int, str]:
        """Return each rank's stack, or its phase if it gives none."""

    @abstractmethod
    def profile(self, seconds: float, wait: Callable[[float], object] | None = None) -> ProfileData:
        """Sample the ranks once they run, using `wait` to pass the time. An ended job gives the profile that it has."""


def _milestone() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # So that a cancelled `await` leaves it alone.
    return future
