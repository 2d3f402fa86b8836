"""`Job`, the user's handle on one run."""

from __future__ import annotations

import asyncio
import copy
import sys
import weakref
from collections.abc import Generator
from typing import Any

from .. import view
from ..errors import DistributeError
from ..job.record.job_record import RESULT_RAISES, JobRecord, Status, prefixed_output
from ..job.record.profile import ProfileData
from ..job.remote.remote_job import RemoteJob, why_no_results
from ..job.runner import returned_values
from ..job.runner.control import JobControl
from ..runtime.system.durations import parse_duration
from .profile import Profile

handles: weakref.WeakValueDictionary[int, Job] = weakref.WeakValueDictionary()


class Job:
    """A handle on one distributed run. `--job NAME`, `%torch_job`, `attach` and `submit` give one.

    It displays as its live panel, or once it has ended as its record. `await job` is the asynchronous `wait()`.

    Example:
        ```python
        %%torch_distribute -n 2 --background --job job --out square
        square = (rank + 3) ** 2
        ```
        ```python
        job.wait()
        print(job.status, job.result(), square)
        ```
        ```text
        succeeded {'square': 9} 9
        ```
    """

    def __init__(self, record: JobRecord, runner: JobControl | None) -> None:
        self._record = record
        self._runner = runner  # None for a job that ended while nothing held it. Its results went with its runner.
        self._is_error_shown = runner is None
        self._profiles = weakref.WeakValueDictionary[ProfileData, Profile]()
        handles[record.id] = self

    @property
    def id(self) -> int:
        """The job's number in this kernel."""
        return self._record.id

    @property
    def script(self) -> str:
        """The source that the ranks run."""
        return self._record.script

    @property
    def status(self) -> Status:
        """A string enum: "starting", "running", "succeeded", "failed" or "cancelled".

        A timeout counts as cancelled. A trial of a sweep can also be "pruned".
        """
        return self._record.status

    @property
    def notices(self) -> list[str]:
        """The lines shown above the ranks' output so far, as a list of strings."""
        return list(self._record.notices)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """What `report` received, or else what Lightning or Transformers logged, ready for `pandas.DataFrame`."""
        return self._record.metrics.records()

    def wait(self, timeout: float | None = None) -> Status:
        """Block until the job ends, and return its status. A failure that nothing has raised yet is printed.

        Args:
            timeout: The most seconds to wait. The job goes on after that.
        """
        self._wait(timeout)
        return self._show_failure()

    def __await__(self) -> Generator[Any, None, Status]:
        if self._runner:
            yield from asyncio.wrap_future(self._runner.ended_future).__await__()
            tell_about_results(self._runner)
        return self._show_failure()

    def result(self) -> Any:
        """Wait for the job, then return rank 0's value or raise the job's error.

        A cell's value is a dict of its `--out`, `--gather` and `--out-table` names.
        """
        self._wait()
        if self._record.error is not None:
            self._is_error_shown = True
            raise self._error()
        return self.results[0]

    @property
    def results(self) -> list[Any]:
        """Every rank's value in rank order, once the job ends. If some names failed to come back, it has the rest."""
        self._wait()
        if self._record.trial_of and self._record.error is None:
            raise DistributeError(
                f"Job {self.id} is a trial. Its sweep has the best one's results, in `best.result()`."
            )
        if (runner := self._runner) and (by_rank := runner.returned_values()) is not None:
            tell_about_results(self._runner)
            return [returned_values.return_value(runner.task, values) for values in by_rank]
        if self._record.has_values and isinstance(runner, RemoteJob):
            raise DistributeError(why_no_results(self._record))
        if self._record.has_values and self._record.is_detached:
            raise DistributeError(f"Job {self.id}'s results are on disk: attach({self._record.address!r}) loads them.")
        if self._record.has_values:
            raise DistributeError(
                f"Job {self.id}'s results were let go, since nothing held the job. To keep a job's results, "
                "pass --job NAME, or keep what submit() returns."
            )
        if self._record.error is not None:
            raise self._error()
        return [None] * len(self._record.ranks)

    def cancel(self) -> None:
        """Stop the ranks once a `resumable` loop has saved, and kill them after the grace period.

        It returns at once, and may be called from any thread, any number of times.
        """
        if self._runner:
            self._runner.cancel()

    def finish(self) -> None:
        """Stop the code between iterations, and bind the `--out` and `--gather` names as they stand.

        This is the panel's Stop & keep. It returns at once.
        """
        if self._runner:
            self._runner.finish()

    def logs(self, rank: int | None = None) -> str:
        """Return all that the ranks have printed.

        Args:
            rank: The one rank to read. Default: every rank, with `[rank N]` before each line.
        """
        ranks = self._record.all_ranks
        if rank is None:
            return prefixed_output(ranks)
        if rank not in range(len(ranks)):
            raise ValueError(f"Job {self.id} has ranks 0 to {len(ranks) - 1}, not {rank!r}.")
        return ranks[rank].log.text()

    def stacks(self) -> dict[int, str]:
        """Return the stack of each rank's main thread as text, in a dict by rank."""
        return self._runner.stacks() if self._runner else {rank.rank: rank.phase for rank in self._record.ranks}

    def profile(self, seconds: float | str = 5) -> Profile:
        """Sample the running ranks, and return a `Profile`. For a job that has ended, return the profile that it has.

        Args:
            seconds: How long to sample: a number, or a duration such as "1m".
        """
        if not (seconds := parse_duration(seconds)):
            raise ValueError("A profile must be longer than 0 s.")
        data = self._runner.profile(seconds, self._wait) if self._runner else self._record.last_profile()
        return self._profiles.setdefault(data, Profile(data, [rank.host for rank in self._record.ranks]))

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self._record.title}, {len(self._record.ranks)} ranks, {self.status}>"

    def _ipython_display_(self) -> None:
        view.display(self._record, self._runner)

    def _wait(self, timeout: float | None = None) -> None:
        if self._runner:
            view.wait_for(self._runner, timeout)
            tell_about_results(self._runner)

    def _error(self) -> DistributeError:
        # Raising the record's own copy would make the history hold the caller's frames.
        error = self._runner.error if self._runner else copy.copy(self._record.error)
        assert error is not None
        error.job = self
        return error.with_traceback(None)

    def _show_failure(self) -> Status:
        if self._record.done and self._record.failure_in_full and not self._is_error_shown:
            self._is_error_shown = True
            print(f"Job {self.id} {self.status}: {self._record.failure_in_full}\n\n{RESULT_RAISES}", file=sys.stderr)
        return self.status


def tell_about_results(job: JobControl) -> None:
    """Print what the user must know of an attached job's results, since it may never be displayed."""
    if isinstance(job, RemoteJob) and job.placement is None and job.record.done:
        for notice in job.untold:
            print(f"[job] {notice}", file=sys.stderr)
        job.untold.clear()
