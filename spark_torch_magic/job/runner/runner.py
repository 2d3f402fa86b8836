"""Runs one job: waits for its turn, makes attempts until one succeeds or no restart is left, and writes its record.

A runner needs no IPython and no view. It has a thread only from its launch until its ranks are gone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

from ...cell.submission import Submission
from ...errors import DistributeError, JobCancelled, JobTimeout, LaunchError, RankError
from ...placement.gang import Placement
from ...placement.planning import describe
from ...runtime.protocol.messages import Lost, MakeRoom, Phase, Raised, Task
from ...runtime.protocol.prompts import OfferCopy
from ...runtime.protocol.table_requests import CheckTable
from ...runtime.system import disk, log
from ...settings import Settings
from ..diagnosis import diagnosis
from ..interrupts import Interrupts
from ..kept_ranks import KeptRanks
from ..record.job_record import JobRecord, RankState, Status
from ..record.logs import RankLog
from ..record.profile import ProfileData
from ..record.ranges import name_ranks
from ..scheduler import Lease, scheduler
from ..storage import history
from ..storage.job_folder import JobFolder
from ..storage.log_dir import LogDir
from . import frames_copy, returned_values
from .attempt import Attempt, JobContext
from .checkpoints import CheckpointService, check_metric, make_folder
from .clock import STACKS_PATIENCE, Clock
from .control import JobControl, OnSuccess, Values, job_ids
from .out_tables import OutTables
from .pauses import Pauses, last_error_mark
from .rank_sources import BorrowedRanks, FreshRanks, RankSource
from .requests import Answer
from .restarts import Restarts

_LAUNCH_CHECK_SECONDS = 0.02


class Runner(JobControl):
    """Drives one job in this process. `number` is its id, if that has been chosen already."""

    placement: Placement

    def __init__(
        self, submission: Submission, placement: Placement, settings: Settings, *, has_folder: bool, number: int = 0
    ) -> None:
        self._checkpoints = folder = make_folder(policy) if (policy := settings.checkpoint_policy) else None
        submission = _with_task(submission, checkpoints=folder.policy) if folder else submission
        path = policy.location if policy else None
        record = _new_record(number or next(job_ids), submission, placement, settings)
        super().__init__(record, Pauses(record))
        record.notices += [folder.write_problem] if folder and folder.write_problem else []
        self.placement = placement
        self.submission = submission
        self.attempt: Attempt | None = None
        self.values: Values | None = None
        self._settings = settings
        with contextlib.ExitStack() as on_refusal:
            self._complete_record()
            self._tables = OutTables(settings, record, on_refusal)
            self._log_dir = LogDir(settings.log_dir, record) if settings.log_dir else None
            on_refusal.pop_all()
        self.folder = JobFolder(record) if has_folder else None
        self._files = [each for each in (self._log_dir, self.folder) if each]
        self._lease = Lease(
            record.id, placement, record.kept_as, path, record.started_at + (settings.timeout or math.inf)
        )
        self._clock = Clock(record, settings, self.pauses, submission.labels)
        self._stop_reason: DistributeError | None = None
        self._restarts = Restarts(record, settings.restarts)
        self._grace = settings.grace
        self._on_success: OnSuccess | None = None
        self._ranks: RankSource = (
            BorrowedRanks(placement, self._context()) if isinstance(placement, KeptRanks) else FreshRanks(placement)
        )
        log.add_secrets(settings.env.values())
        if self.folder:
            history.add(record, self.folder)

    def _complete_record(self) -> None:
        """Add what a subclass knows to the record, before any other thread can see it. It may raise LaunchError."""

    def start(self, on_success: OnSuccess | None = None) -> None:
        if self.submission.task.may_pause and not self.pauses.takes_input:
            self.submission = _with_task(self.submission, may_pause=False)
        self._on_success = on_success
        for files in self._files:
            files.follow("rarely" if files is self._log_dir else None)  # Only --log-dir promises a heartbeat.
        scheduler.submit(self._lease, self)
        if self._stop_reason is not None:
            self.stop(self._stop_reason)

    @property
    def task(self) -> Task:
        return self.submission.task

    @property
    def has_ranks(self) -> bool:
        return self.attempt is not None

    @property
    def is_stopped(self) -> bool:
        return self._stop_reason is not None

    def returned_values(self) -> Values | None:
        return self.values

    def stop(self, reason: DistributeError) -> None:
        """Have the ranks stopped, and the job end with the first such reason. Returns at once."""
        self._stop_reason = self._stop_reason or reason
        if attempt := self.attempt:
            attempt.gang.wake()
        elif not self.launched.done():
            with Interrupts() as interrupts:  # One in between would leave the job neither waiting nor ended.
                if scheduler.withdraw(self._lease):
                    self._run()  # It has no thread, so it ends on the caller's.
                    self.launched.set_result(None)
            if interrupts.count:
                raise KeyboardInterrupt

    def cancel(self) -> None:
        if self.record.status is Status.FAILED:
            self._grace = 0.0  # Any ranks that are left have had their SIGTERM.
        self.stop(JobCancelled(f"Job {self.record.id} was cancelled."))

    def cancel_for_exit(self, reason: str) -> None:
        """Cancel the job, and say so in its files at once."""
        if attempt := self.attempt:  # Nobody would be left to send a postponed stop. SIGTERM has loops save too.
            attempt.is_kernel_exiting = True
        self.stop(JobCancelled(reason))
        for files in self._files:
            files.note_exit(reason)

    def interrupt(self, acknowledgement: str) -> None:
        self.record.interrupted = acknowledgement
        self.cancel()
        self.pauses.drop_all()

    def kill(self) -> None:
        self._stop_reason = JobCancelled(
            f"Job {self.record.id} was cancelled, and a second Interrupt killed its ranks."
        )
        self._grace = 0.0
        self.cancel()

    def finish(self) -> None:
        record = self.record
        if record.done:
            return
        if not record.can_finish:
            raise DistributeError(
                f"Job {record.id} has no --out or --gather names, so stopping it would keep nothing. Use cancel()."
            )
        if not record.is_live:
            raise DistributeError(f"Job {record.id} has no live link, so its ranks cannot be told to stop and keep.")
        record.is_finishing = True
        if attempt := self.attempt:
            attempt.gang.wake()

    def stacks(self) -> dict[int, str]:
        dumps = attempt.dump_stacks(STACKS_PATIENCE) if (attempt := self.attempt) else {}
        return {
            rank.rank: diagnosis.format_stack(dumps[rank.rank], self.submission.labels, self.submission.texts)
            if rank.rank in dumps
            else {"running": "did not answer"}.get(rank.phase, rank.phase)
            for rank in self.record.ranks
        }

    def profile(self, seconds: float, wait: Callable[[float], object] | None = None) -> ProfileData:
        record, wait = self.record, wait or self.wait
        if not (record.done or record.is_live):
            raise DistributeError(f"Job {record.id} has no live link, so it cannot be sampled. Run it with --profile.")
        while not record.done and (attempt := self.attempt) is None:
            wait(_LAUNCH_CHECK_SECONDS)
        if record.done or attempt is None:
            return record.last_profile()
        taken = attempt.sample(seconds, wait)
        record.profile = record.profile if self._settings.profile else taken
        return taken

    # The scheduler calls these three.

    def wait_behind(self, job: int, phase: Phase) -> None:
        self.record.waits_for, self.record.stage = (job,), phase
        self.submission.payload.suspend()

    def launch(self, notices: list[str]) -> None:
        self.record.notices += self.submission.not_yet_shown(notices)
        try:
            threading.Thread(target=self._run, name=f"job {self.record.id}", daemon=True).start()
        except RuntimeError as error:  # The caller may be the job before this one, which must not fail for it.
            self._stop_reason = LaunchError(f"Job {self.record.id} could not start: {error}. End some other jobs.")
            self._run()
        self.launched.set_result(None)

    def time_out(self) -> None:
        self.stop(self._clock.timeout_error(""))

    def _context(self) -> JobContext:
        return JobContext(self.record, self._lease, self.submission, self._settings, self.pauses)

    def _run(self) -> None:
        try:
            for files in self._files:
                files.follow("soon")
            for number in itertools.count():
                if self.record.done:
                    break
                self._run_attempt(number)
        except LaunchError as refusal:
            self._end(refusal)
        except Exception as problem:
            error = DistributeError(f"Job {self.record.id} could not go on: {type(problem).__name__}: {problem}")
            error.__cause__ = problem
            self._end(error)
        finally:
            self.submission.payload.close()
            self._release()
            self._close_files()
            self.gone.set_result(None)

    def _close_files(self) -> None:
        if self._log_dir:
            self._log_dir.write()
        for files in self._files:
            files.follow(None)

    def _run_attempt(self, number: int) -> None:
        record, may_restart = self.record, number < self._settings.restarts
        if self._stop_reason is not None:
            return self._end(self._stop_reason)
        record.stage, record.waits_for = Phase.STARTING, ()
        log.debug(f"job {record.id} begins attempt {number}: {describe(self.placement.plan)}")
        disk.with_room(self.submission.payload.resume)
        self.submission = _with_task(self.submission, tables=self._tables.begin(number, self._checkpoints))
        attempt = self.attempt = self._ranks.open(self._context(), number)
        try:
            self._serve_requests(attempt, may_restart)
            error = self._follow(attempt, may_restart)
        finally:
            attempt.close()
            self._ranks.close(attempt, was_stopped=self.is_stopped)
            self.attempt = None
            attempt.tracking.close(lambda: self.is_stopped)
        has_finished = len(attempt.returned) == len(record.ranks) or any(
            isinstance(fault, Lost) and fault.kind == "results" for fault in attempt.faults
        )
        is_final = isinstance(error, LaunchError | JobCancelled | JobTimeout) or self.values is not None or has_finished
        if error is None or is_final or record.is_finishing or not may_restart:
            return self._end(error)
        scheduler.update(self._lease, holds_slots=False, is_stalled=False)
        return self._restarts.note(error, attempt.faults)

    def _serve_requests(self, attempt: Attempt, may_restart: bool) -> None:
        def bytes_to_copy(offer: OfferCopy) -> Answer:
            """Ask for a failed rank's variables only if its error is the one that ends the job."""
            cause = diagnosis.root_cause(attempt.faults) if attempt.faults else None
            is_last = not may_restart and not self.is_stopped
            is_wanted = is_last and isinstance(cause, Raised) and cause.rank == offer.rank
            return Answer(self._settings.max_debug_bytes if is_wanted else 0)

        attempt.dispatcher.register(OfferCopy, bytes_to_copy)
        attempt.dispatcher.register(MakeRoom, lambda _: Answer(disk.reclaim()))
        attempt.dispatcher.register(CheckTable, self._tables.check)
        CheckpointService(self._checkpoints, attempt, self.record).serve(attempt.dispatcher)

    def _follow(self, attempt: Attempt, may_restart: bool) -> DistributeError | None:
        """Run an attempt to its end, passing on requests to stop, and return its error."""
        record, grace_given, cancelled_first = self.record, None, False
        if self.folder and self.placement.plan.on_spark:  # No keeper has the kernel's side of a Spark gang.
            self.folder.home.note_temporary(attempt.gang.folder)
        if self.task.pip and (refusal := attempt.gather_packages(lambda: self._has_to_stop(attempt))):
            return self._stop_reason or refusal
        attempt.begin()
        while not attempt.ended:
            if record.is_finishing:
                attempt.finish()
            attempt.step()
            self._check_home()
            if not (self._stop_reason or attempt.faults):
                self._clock.check(attempt, self.stop)
            if self.is_stopped and grace_given != self._grace and not attempt.ended:
                cancelled_first = cancelled_first or (grace_given is None and not attempt.faults)
                attempt.stop(grace_given := self._grace)
                record.stopping = Phase.CANCELLING
            if attempt.failure_is_overdue and not (may_restart or cancelled_first or record.done):
                self._end(self._judge(attempt), are_ranks_gone=False)
        attempt.report_halt()
        return self.error or (self._stop_reason if cancelled_first else self._judge(attempt))

    def _has_to_stop(self, attempt: Attempt) -> bool:
        if not self.is_stopped:
            self._clock.check(attempt, self.stop)
        return self.is_stopped

    def _check_home(self) -> None:
        if self.folder and not self.record.done and (notice := self.folder.home.take_notice()):
            self.record.notify(notice)

    def _judge(self, attempt: Attempt) -> DistributeError | None:
        """Explain the root cause of an attempt's failure, or else load the values that its ranks returned."""
        submission, record = self.submission, self.record
        if attempt.faults:
            cause = diagnosis.root_cause(attempt.faults)
            record.has_raised = type(cause) is Raised
            started, plan = (attempt.started, attempt.may_have_started), self.placement.plan
            return diagnosis.explain(cause, record.ranks, *started, submission, self._settings, plan, attempt.last_seen)
        if unfinished := [rank.rank for rank in record.ranks if rank.phase != "finished"]:
            return DistributeError(f"Job {record.id} ended early: {name_ranks(unfinished)} did not finish.")
        record.stage = Phase.FETCHING_RESULTS
        return self._take_values(attempt)

    def _take_values(self, attempt: Attempt) -> DistributeError | None:
        self.values, error = returned_values.read_values(
            self.submission.task,
            self.submission.context,
            attempt.returned,
            attempt.gang.folder,
            self.record,
            attempt.result_files,
        )
        self._tables.finish(self.values, has_failed=error is not None, is_stopped=lambda: self.is_stopped)
        self.record.has_values = any(self.values)
        return error

    def _release(self) -> None:
        self._tables.tidy()
        self._tables.unlock()
        if self._checkpoints is not None:
            self._checkpoints.close()
        scheduler.release(self._lease)

    def _end(self, error: DistributeError | None, *, are_ranks_gone: bool = True) -> None:
        """Give the job its outcome: bind its names, close its record, and wake those who wait."""
        record = self.record
        if self.ended.is_set():
            return
        error = self._ranks.conclude(error, self.attempt)
        if error is None and self._on_success is not None:
            assert self.values is not None
            record.notices += self._on_success(self.values)
        if error is None and self._checkpoints:
            check_metric(self._checkpoints, record)
        error = error or self._tables.error  # Only now, since a table's fault must not cost the trained model.
        if are_ranks_gone:
            self._release()
        else:
            self._tables.unlock()  # A rerun need not wait, since it stages its files apart.
            scheduler.update(self._lease, is_shutting_down=True)
        self.error = error
        self.pauses.drop_all()
        if isinstance(error, RankError):
            record.error_mark = last_error_mark()
            frames_copy.drop(unless_of=record.id)
        self._check_home()
        if self._log_dir:
            self._log_dir.write()  # Before the end too, so that the record has the notice if it fails.
        record.close(error)
        if self._log_dir:
            self._log_dir.write()
        if self.folder:
            self.folder.follow("soon")
            history.note_ending(record, self.folder, self._settings.max_history_bytes)
        log.debug(f"job {record.id} {record.status}")
        self.ended_future.set_result(None)
        self.ended.set()


def _new_record(number: int, submission: Submission, placement: Placement, settings: Settings) -> JobRecord:
    task, plan, payload = submission.task, placement.plan.smallest, submission.payload
    ranks = [RankState(rank, RankLog(settings.max_log_bytes)) for rank in range(plan.world_size)]
    title = " ".join((settings.name or "").split()) or submission.label or task.title
    record = JobRecord(number, title, ranks, placement.name, plan.nodes, script=task.script)
    record.notices += submission.not_yet_shown([*placement.notices, *submission.notices])
    record.can_finish = task.kind != "function" and bool(task.out or task.gather)
    record.is_detached = settings.detach
    record.kept_as = placement.label if isinstance(placement, KeptRanks) else ""
    if payload.pieces and not plan.on_spark:
        record.note_transfer(payload.size - payload.reused, payload.reused)
    return record


def _with_task(submission: Submission, **changes: Any) -> Submission:
    return dataclasses.replace(submission, task=dataclasses.replace(submission.task, **changes))
