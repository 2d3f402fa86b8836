"""What the kernel keeps of a job that the notebook no longer holds: all but its results, which may be a large model."""

from __future__ import annotations

import copy
from typing import Any

from ..cell.submission import Submission
from ..errors import DistributeError
from .handle import Job
from .logs import TAIL_BYTES

_STRETCH_BYTES = 300


class EndedJob(Job):
    """A copy of an ended job's handle that holds none of the user's objects."""

    def __init__(self, job: Job) -> None:
        self._state, self._settled, self._finished = job._state, job._settled, job._finished
        self._submission = Submission(job._submission.task, job._submission.payload)
        self._attempt = self._stop_reason = None
        self._pauses, self._has_raised = job._pauses, job._has_raised
        self._is_error_shown = True
        self._has_lost_values = any(job._values or ())
        self._values = None if self._has_lost_values else job._values
        # A copy has neither the job nor the rank's own exception, which may hold tensors.
        self._error = copy.copy(job._error)
        for rank in self._state.ranks:
            rank.log.is_history = True

    def result(self) -> Any:
        if self._error is not None:
            error = copy.copy(self._error)  # Raising ours would make it hold the caller's frames.
            error.job = self
            raise error
        return self.results[0]

    @property
    def results(self) -> list[Any]:
        if self._has_lost_values:
            raise DistributeError(
                f"Job {self.id}'s results were let go, since nothing held the job. To keep a job's results, "
                "pass --job NAME, or keep what submit() returns."
            )
        return super().results if self._error is None else self.result()

    def _weight(self) -> tuple[int, int, int]:
        """Bytes on disk, bytes in memory, and open files."""
        ranks = self._state.ranks
        shown = sum(len(text) for rank in ranks for each in rank.displays for text in each.data.values())
        tails = sum(min(TAIL_BYTES, rank.log.size) for rank in ranks)
        traced = _STRETCH_BYTES * len(self._state.profile._stretches) if self._state.profile else 0
        stored = [rank.log.disk_bytes for rank in ranks]
        return sum(stored), shown + tails + traced + self._state.metrics.memory_bytes, sum(map(bool, stored))
