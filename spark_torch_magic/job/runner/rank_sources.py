"""Where a runner gets the ranks for each attempt: a new gang, or kept ranks that it borrows."""

from __future__ import annotations

from typing import Any, Protocol

from ...errors import DistributeError, JobCancelled, LaunchError, RankError
from ...placement.gang import Placement
from ..kept_ranks import Ending, KeptRanks
from ..scheduler import scheduler
from .attempt import Attempt, JobContext
from .kept_attempt import KeptAttempt


class RankSource(Protocol):
    """What differs, for a runner, between fresh ranks and kept ones."""

    def open(self, job: JobContext, number: int) -> Attempt:
        """Get the ranks for attempt `number`."""

    def close(self, attempt: Any, *, was_stopped: bool) -> None:
        """Give up the ranks of an attempt that has ended."""

    def conclude(self, error: DistributeError | None, attempt: Any) -> DistributeError | None:
        """Return the error that the job ends with. `attempt` is one whose ranks are still stopping, if any."""


class FreshRanks:
    """Opens a new gang for each attempt, and disposes of it afterwards."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def open(self, job: JobContext, number: int) -> Attempt:
        job.record.nodes = self._placement.plan.smallest.nodes  # What it waits for, until it has been sized.
        return Attempt(self._placement.open(number, lambda: scheduler.slots_taken(job.lease)), job)

    def close(self, attempt: Attempt, *, was_stopped: bool) -> None:
        attempt.gang.dispose()

    def conclude(self, error: DistributeError | None, attempt: Attempt | None) -> DistributeError | None:
        return error


class BorrowedRanks:
    """Borrows the gang of kept ranks, and leaves it running.

    It keeps the kernel's account of the ranks' variables up to date, and adds to each error what became of the ranks.
    """

    def __init__(self, ranks: KeptRanks, job: JobContext) -> None:
        submission, record = job.submission, job.record
        assert submission.diff is not None
        self._ranks, self._record, self._diff = ranks, record, submission.diff
        self._is_post_mortem = submission.task.kind == "post-mortem"
        self._has_borrowed = False
        record.sent, record.can_finish = submission.sent, submission.task.kind in ("cell", "file")
        ranks.register()
        self._diff.commit(submission.classes)

    def open(self, job: JobContext, number: int) -> Attempt:
        ranks = self._ranks
        if ranks.ending is None and (missing := self._diff.missing()):
            raise LaunchError(
                f"This cell was queued behind one that was to give the ranks `{'`, `'.join(missing)}`, and did not. "
                "Run it again."
            )
        gang = ranks.open(number, lambda: scheduler.slots_taken(job.lease))
        ranks.hand_over(self._record)
        self._has_borrowed = True
        scheduler.update(job.lease, holds_slots=ranks.has_run)
        return KeptAttempt(gang, job, are_new=not ranks.has_run)

    def close(self, attempt: KeptAttempt, *, was_stopped: bool) -> None:
        ranks, holdings = self._ranks, attempt.holdings.values()
        ranks.has_run = ranks.has_run or attempt.started
        self._diff.settle(holdings, is_whole=bool(holdings) and not (attempt.faults or attempt.halting.why))
        if not self._is_post_mortem:
            ranks.holds_frames_of = self._record.id if attempt.faults or was_stopped else None
        if attempt.task and not attempt.loss:
            attempt.gang.forget(attempt.task)
        ranks.take_back(self._record, attempt.loss)

    def conclude(self, error: DistributeError | None, attempt: KeptAttempt | None) -> DistributeError | None:
        ranks = self._ranks
        if not self._has_borrowed:
            self._diff.settle((), is_whole=False)
        if attempt is not None and attempt.loss:
            ranks.ending, ranks.has_run = ranks.ending or Ending(attempt.loss), ranks.has_run or attempt.started
        if not ranks.has_started and not ranks.mirror.pending:
            ranks.stop(Ending("they had not started"))
        if not (self._has_borrowed and ranks.has_run):
            return error
        sentence = f"The ranks `{ranks.label}` are kept, with their variables."
        if ranks.ending is not None:
            sentence = ranks.end_message
            if ranks.ending.was_asked_for and error is not None and not isinstance(error, JobCancelled):
                error = JobCancelled(f"Job {self._record.id} was cancelled.")
            if error is None or isinstance(error, JobCancelled):  # Views show any other error in full.
                self._record.notify(sentence)
        if error is not None:
            error.args = (f"{str(error).rstrip()}\n{sentence}",)
            if isinstance(error, RankError) and error._rendered:
                error._rendered += ["", sentence]
        return error
