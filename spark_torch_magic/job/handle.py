"""The handle on one run, and the thread that drives it.

That thread opens a gang, runs the task and closes the gang, again and again until an attempt succeeds or no restart
is left.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from ..cell.submission import Submission
from ..errors import DistributeError, JobCancelled, JobTimeout, LaunchError
from ..placement.gang import Placement
from ..placement.planning import describe
from ..runtime.protocol.messages import Phase
from ..runtime.system import log
from ..settings import Settings
from . import diagnosis, returned_values
from .attempt import Attempt
from .checkpoints import CheckpointFolder, CheckpointService
from .logs import RankLog
from .requests import Dispatcher
from .state import JobState, RankState, Status

_STACKS_PATIENCE = 5.0
_TIMEOUT_STACKS_PATIENCE = 1.5
# Takes each rank's values, and returns notices to show.
OnSuccess = Callable[[list[dict[str, Any]]], list[str]]
_ids = itertools.count(1)
# Failed jobs whose other ranks are using their grace period. They may still hold the GPUs.
_lingering: set[threading.Thread] = set()


class Job:
    """A distributed run. Made by `%%torch_distribute --job NAME` and by `TorchDistributor.submit`."""

    def __init__(self, submission: Submission, placement: Placement, settings: Settings) -> None:
        ranks = [RankState(rank, RankLog(settings.max_log_bytes)) for rank in range(placement.plan.world_size)]
        folder = settings.checkpoint_dir
        self._checkpoints = CheckpointFolder(folder, settings.keep_checkpoints) if folder else None
        self._state = JobState(next(_ids), submission.task.title, ranks, placement.name, placement.plan.nodes)
        self._state.notices += [*placement.notices, *submission.notices]
        log.keep_secret(settings.env.values())
        self._submission = submission
        self._placement = placement
        self._settings = settings
        self._attempt: Attempt | None = None
        self._values: list[dict[str, Any]] | None = None
        self._error: DistributeError | None = None
        self._stop_reason: DistributeError | None = None
        self._grace = settings.grace
        self._inspector: threading.Thread | None = None
        self._next_silence = settings.silence_timeout
        self._on_success: OnSuccess | None = None
        self._settled = threading.Event()
        self._finished: Future[Status] = Future()
        self._finished.set_running_or_notify_cancel()  # So that a cancelled `await` leaves it alone.
        self._thread = threading.Thread(target=self._run, name=f"job {self.id}", daemon=True)

    @property
    def id(self) -> int:
        """Its number in this kernel."""
        return self._state.id

    @property
    def script(self) -> str:
        """The source that the ranks run."""
        return self._submission.task.script

    @property
    def status(self) -> Status:
        """Equal to "starting", "running", "succeeded", "failed" or "cancelled"."""
        return self._state.status

    def wait(self, timeout: float | None = None) -> Status:
        """Block until the job ends or `timeout` seconds pass, and return its status."""
        self._settled.wait(timeout)
        return self.status

    def __await__(self) -> Generator[Any, None, Status]:
        return asyncio.wrap_future(self._finished).__await__()

    def result(self) -> Any:
        """Wait, then return rank 0's value or raise the job's error."""
        self.wait()
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self.results[0]

    @property
    def results(self) -> list[Any]:
        """Wait, then every rank's value. If only some names could not come back, this has the others."""
        self.wait()
        if self._values is None:
            assert self._error is not None
            raise self._error.with_traceback(None)
        return [returned_values.return_value(self._submission.task, values) for values in self._values]

    def cancel(self) -> None:
        """Ask the ranks to stop, and kill them after the grace period. Returns at once."""
        self._request_stop(JobCancelled(f"Job {self.id} was cancelled."))

    def logs(self, rank: int | None = None) -> str:
        """All that one rank printed, or all ranks with `[rank N]` before each line."""
        ranks = self._state.ranks
        if rank is None:
            texts = ((each.rank, each.log.text()) for each in ranks)
            lines = ((number, text.removesuffix("\n").split("\n")) for number, text in texts if text)
            return "".join(f"[rank {number}] {line}\n" for number, group in lines for line in group)
        if rank not in range(len(ranks)):
            raise ValueError(f"Job {self.id} has ranks 0 to {len(ranks) - 1}, not {rank!r}.")
        return ranks[rank].log.text()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """What `report` received, ready for `pandas.DataFrame`."""
        return self._state.metrics.records()

    def stacks(self) -> dict[int, str]:
        """Where each rank is now."""
        dumps = self._attempt.dump_stacks(_STACKS_PATIENCE) if self._attempt else {}
        return {
            rank.rank: diagnosis.format_stack(dumps[rank.rank], self._submission.labels, self._submission.texts)
            if rank.rank in dumps
            else {"running": "did not answer"}.get(rank.phase, rank.phase)
            for rank in self._state.ranks
        }

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self._state.title}, {len(self._state.ranks)} ranks, {self.status}>"

    def _start(self, on_success: OnSuccess | None = None) -> None:
        self._on_success = on_success
        self._thread.start()

    def _kill(self) -> None:
        self._grace = 0.0
        self.cancel()

    def _request_stop(self, reason: DistributeError) -> None:
        self._stop_reason = self._stop_reason or reason
        if attempt := self._attempt:
            attempt.gang.wake()

    def _run(self) -> None:
        try:
            for thread in list(_lingering):
                while thread.is_alive() and self._stop_reason is None:
                    self._state.phase = Phase.WAITING_FOR_THE_LAST_JOB
                    thread.join(0.05)
            for number in itertools.count():
                if not self._state.done:
                    self._run_attempt(number)
                if self._state.done:
                    break
        except Exception as problem:
            error = DistributeError(f"Job {self.id} could not go on: {type(problem).__name__}: {problem}")
            error.__cause__ = problem
            self._settle(error)
        finally:
            self._submission.payload.close()
            _lingering.discard(self._thread)

    def _run_attempt(self, number: int) -> None:
        if self._stop_reason is not None:
            return self._settle(self._stop_reason)
        self._state.phase = Phase.STARTING
        log.debug(f"job {self.id} begins attempt {number}: {describe(self._placement.plan)}")
        gang = self._placement.open(number)
        dispatcher = Dispatcher(gang.send)
        CheckpointService(self._checkpoints, gang.folder, self._state).serve(dispatcher)
        attempt = self._attempt = Attempt(gang, dispatcher, self._state, self._settings)
        may_restart = number < self._settings.restarts
        grace_given, cancelled_first = None, False
        gang.run(self._submission.task, self._submission.payload, then_close=True)
        try:
            while not attempt.ended:
                attempt.step()
                self._watch_clock(attempt)
                if self._stop_reason is not None and grace_given != self._grace:
                    cancelled_first = cancelled_first or (grace_given is None and not attempt.faults)
                    grace_given = self._grace
                    attempt.stop(grace_given)
                    self._state.phase = self._state.phase if self._state.done else Phase.CANCELLING
                if attempt.failure_is_overdue and not (may_restart or cancelled_first or self._state.done):
                    _lingering.add(self._thread)
                    self._settle(self._judge(attempt))
            error = self._error or (self._stop_reason if cancelled_first else self._judge(attempt))
        finally:
            while not attempt.ended:  # Only after a fault of our own; it must not leave ranks behind.
                attempt.stop(0)
                attempt.step()
            dispatcher.close()
            gang.dispose()
            self._attempt = None
        is_final = isinstance(error, LaunchError | JobCancelled | JobTimeout) or self._values is not None
        if error is None or is_final or not may_restart:
            return self._settle(error)
        return self._state.note_restart(error, number, self._settings.restarts)

    def _judge(self, attempt: Attempt) -> DistributeError | None:
        submission, ranks = self._submission, self._state.ranks
        if attempt.faults:
            cause = diagnosis.root_cause(attempt.faults)
            return diagnosis.explain(cause, ranks, attempt.started, submission)
        if unfinished := [rank.rank for rank in ranks if rank.phase != "finished"]:
            return DistributeError(f"Job {self.id} ended early: {diagnosis.name_ranks(unfinished)} did not finish.")
        self._state.phase = Phase.FETCHING_RESULTS
        self._values, error = returned_values.read_values(submission, attempt.returned, attempt.gang.folder, ranks)
        return error

    def _watch_clock(self, attempt: Attempt) -> None:
        if self._stop_reason or attempt.faults or (self._inspector and self._inspector.is_alive()):
            return
        settings, silent = self._settings, time.monotonic() - attempt.heard_at
        if silent < settings.silence_timeout:
            self._next_silence = settings.silence_timeout
        if settings.timeout is not None and self._state.elapsed >= settings.timeout:
            self._inspect(attempt, _TIMEOUT_STACKS_PATIENCE, self._time_out)
        elif attempt.started and silent >= self._next_silence:
            self._next_silence *= 2
            self._inspect(attempt, _STACKS_PATIENCE, lambda where: self._note_stall(attempt, where))

    def _inspect(self, attempt: Attempt, patience: float, then: Callable[[str], None]) -> None:
        def look() -> None:
            dumps = attempt.dump_stacks(patience)
            then(diagnosis.summarise_stacks(dumps, self._state.ranks, self._submission.labels))

        self._inspector = threading.Thread(target=look, name=f"job {self.id} stacks", daemon=True)
        self._inspector.start()

    def _time_out(self, where: str) -> None:
        message = f"Job {self.id} was cancelled after its timeout of {self._settings.timeout:g} s"
        self._request_stop(JobTimeout(f"{message}: {where or f'it was still {diagnosis.activity(self._state)}'}."))

    def _note_stall(self, attempt: Attempt, where: str) -> None:
        silent = time.monotonic() - attempt.heard_at
        if where and silent >= self._settings.silence_timeout and not attempt.ended:
            self._state.stall = f"No output for {silent:.0f} s: {where}."

    def _settle(self, error: DistributeError | None) -> None:
        if self._settled.is_set():
            return
        if error is None and self._on_success is not None:
            assert self._values is not None
            self._state.notices.extend(self._on_success(self._values))
        if error is not None:
            error.job = self
        self._error = error
        self._state.close(error)
        log.debug(f"job {self.id} {self.status}")
        self._settled.set()
        self._finished.set_result(self.status)
