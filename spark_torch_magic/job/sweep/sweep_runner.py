"""The runner of a sweep: launches a job for each trial as there is room, prunes them, and keeps the best's results."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...cell.submission import Submission
from ...cell.sweep_plan import Params, SweepPlan
from ...errors import DistributeError, JobCancelled, LaunchError, RankError, TrialPruned
from ...placement import dataframes
from ...placement.gang import Placement
from ...placement.spark import stage_errors
from ...placement.spark.tagged_job import TaggedJob
from ...runtime.protocol.messages import Phase
from ...runtime.system import log
from ...runtime.system.checkpoint_folder import FolderInUse
from ...settings import Settings
from ..record.job_record import Status
from ..record.profile import ProfileData
from ..record.trials import SweepRecord, Trial
from ..runner import frames_copy, returned_values, stored_results
from ..runner.control import JobControl, OnSuccess, Values
from ..runner.detached_runner import DetachedRunner
from ..runner.runner import Runner
from .trial_folders import StoredTrial, TrialFolders
from .trial_queue import TrialQueue
from .trial_runner import Results, TrialRunner

if TYPE_CHECKING:
    from .study import Study

_TICK, _ROW_INTERVAL = 0.02, 0.25
_SMALL_RESULT_BYTES = 64 << 10
_MOST_TRIAL_NOTICES = 10
_NO_RANKS = "A sweep has no ranks of its own. Ask one of its `jobs`."


class SweepRunner(Runner):
    """Drives one sweep in this process. An error of its own lets the trials that are running end first."""

    sweep_plan: SweepPlan

    def __init__(self, submission: Submission, placement: Placement, settings: Settings, **options: Any) -> None:
        assert submission.sweep is not None
        self.sweep_plan = plan = submission.sweep
        metric = settings.minimize or settings.maximize or ""
        self.sweep = SweepRecord(plan.names, metric, bool(settings.maximize), plan.total)
        self.on_trial: Callable[[JobControl], None] = lambda _: None  # Is given each trial before it starts.
        self.small_results: dict[int, Values] = {}  # What a function returned in each trial, by number.
        self._trial_settings = dataclasses.replace(settings, name=None, timeout=None, detach=False)
        self._running: dict[TrialRunner, StoredTrial] = {}
        self._wake = threading.Event()
        self._study: Study | None = None
        self._folders: TrialFolders | None = None
        self._own_error: DistributeError | None = None
        self._last_failure: tuple[DistributeError, int] | None = None  # With its job's id.
        self._reporting_ranks: set[int] = set()
        self._trial_notices: set[str] = set()
        self._rows_due = 0.0
        self._repeated: StoredTrial | None = None  # An earlier run's best, once it is run again for its results.
        super().__init__(submission, placement, dataclasses.replace(settings, log_dir=None), **options)

    def _complete_record(self) -> None:
        self.record.sweep, self.record.can_finish = self.sweep, bool(self.sweep.metric)
        if self._checkpoints is not None:
            self._folders = TrialFolders(
                self._checkpoints, self.sweep_plan, self.sweep, self.record.notify, lambda: self.is_stopped
            )
            try:
                self._checkpoints.lock()
            except FolderInUse as problem:
                raise LaunchError(f"This sweep cannot start: {problem}. Cancel it, or choose another folder.") from None

    def start(self, on_success: OnSuccess | None = None) -> None:
        self._on_success = on_success
        self.launch([])  # Only its trials need leases.

    def stop(self, reason: DistributeError) -> None:
        self._stop_reason = self._stop_reason or reason
        self._stop_trials()

    def kill(self) -> None:
        super().kill()
        for trial in list(self._running):
            trial.kill()

    def finish(self) -> None:
        if not self.record.can_finish:
            raise DistributeError(f"Job {self.record.id} has no metric, and so no best trial to keep. Use cancel().")
        if self.sweep.best is None and not self.record.done:
            self.record.notify("Stop & keep would keep nothing, since no trial has succeeded yet. The sweep goes on.")
        elif not self.record.done:
            self.record.is_finishing = True
            self._stop_trials()

    def stacks(self) -> dict[int, str]:
        raise DistributeError(_NO_RANKS)

    def profile(self, seconds: float, wait: Callable[[float], object] | None = None) -> ProfileData:
        raise DistributeError(_NO_RANKS)

    def _stop_trials(self) -> None:
        self.record.stopping = Phase.CANCELLING if self.is_stopped else Phase.FINISHING
        for trial in reversed(list(self._running)):  # Newest first, so that none gets its turn in between.
            trial.stop(JobCancelled(f"Job {trial.record.id} was cancelled with its sweep."))
        self._wake.set()

    @property
    def _may_launch(self) -> bool:
        return not (self.is_stopped or self.record.is_finishing or self._own_error)

    def _run_attempt(self, number: int) -> None:
        queue = self._restore()
        with contextlib.ExitStack() as stack:
            stack.callback(self._abandon_trials)
            if not queue.is_empty or self._best_lacks_results():
                self._prepare_place(stack)
            self._run_trials(queue)
        self._end(self._conclude(queue))

    def _restore(self) -> TrialQueue:
        """Make the study and the queue, with the trials that an earlier run has left in the checkpoint folder."""
        plan, folders, sweep, seed = self.sweep_plan, self._folders, self.sweep, self._settings.seed
        stored = folders.read() if folders else []
        if plan.needs_optuna:
            from .study import Study  # Not at the top: a grid needs no Optuna.

            # With the same seed, a resumed sweep would sample its first trials again.
            self._study = Study(plan, sweep, None if seed is None else (int(seed) + len(stored)) % 2**32)
        queue = TrialQueue(plan, self._study, stored, folders.next_number if folders else 0)
        sweep.total = queue.total
        if self._study:
            self._study.close_abandoned({each.key for each in stored})
        if folders and queue.unused_count:
            self.record.notify(f"This sweep leaves out {queue.unused_count:,} of the trials in {folders.given}.")
        if folders and queue.finished:
            can_sample_more = queue.is_empty and not plan.points
            more = f" For new trials, pass --trials above {sweep.total}." if can_sample_more else ""
            self.record.notify(
                f"{len(queue.finished):,} of {sweep.total:,} trials had finished in {folders.given}, and are skipped. "
                f"Later edits to code or variables do not apply to them. To run all anew, choose another folder.{more}"
            )
            if self._study:
                self._study.add_finished(queue.finished)
            for each in queue.finished:
                sweep.put(each.row)
            if top := self._best_lacks_results():
                self._restore_best(folders, top)
        return queue

    def _restore_best(self, folders: TrialFolders, top: Trial) -> None:
        results = folders.read_results(top.number, self._wanted) if self._wanted else None
        if self._wanted and results is None:
            self.record.notify(
                f"The results of trial {top.number}, the best so far, are not stored for these names and classes. If "
                "it stays the best, it runs again from the start."
            )
        else:
            self._own_error = self._keep_best(top, results or Results({}, {}))

    @property
    def _wanted(self) -> list[str]:
        """Describe what the trials return, to tell whether an earlier run's results will do."""
        out, gather = sorted(self.task.out), sorted(self.task.gather)
        return [*out, *(f"{name} from {len(self.record.ranks)} ranks" for name in gather)]

    def _best_lacks_results(self) -> Trial | None:
        """Return an earlier run's trial, if it is the best and its results are not held."""
        sweep = self.sweep
        top = min((each for each in sweep.trials if each.status == "succeeded"), key=sweep.order, default=None)
        return top if sweep.metric and top and not top.job and top != sweep.best else None

    def _prepare_place(self, stack: contextlib.ExitStack) -> None:
        """Start Spark if it is needed, and run each `--data` query, once for all the trials."""
        place: Any = self.placement
        if place.plan.on_spark and place.session is None and self._may_launch:
            self.record.stage = Phase.STARTING_SPARK
            place.connect()
        if self._settings.data and self._may_launch:
            self.record.stage = Phase.LOADING_DATA
            frames = {name: stack.enter_context(dataframes.cached(each)) for name, each in self._settings.data.items()}
            description = f"torch_distribute: data for {self.record.title}"
            work = TaggedJob(
                place.session, description, lambda: [each.count() for each in frames.values()], has_query=True
            )
            while not work.finished.wait(_TICK):
                self._check_timeout()
                if self.is_stopped:
                    work.cancel()
            if work.error is not None and not self.is_stopped:
                raise LaunchError(stage_errors.explain(work.error).reason)
            place.settings = dataclasses.replace(place.settings, data=frames)
            self._trial_settings = dataclasses.replace(self._trial_settings, data=frames)
        self.record.stage, self.record.status = Phase.RUNNING, Status.RUNNING

    def _run_trials(self, queue: TrialQueue) -> None:
        while True:
            self._wake.clear()
            self._check_timeout()
            self._check_home()
            self._follow_trials()
            for trial in [each for each in self._running if each.gone.done()]:
                self._collect(trial, queue)
            with self._ending_on_error("The sweep could not launch its next trial"):
                self._launch_what_fits(queue)
            if not self._running:
                return
            self._wake.wait(_TICK if self.sweep_plan.prunes or self.placement.plan.on_spark else _ROW_INTERVAL)

    def _check_timeout(self) -> None:
        if (limit := self._settings.timeout) and self.record.elapsed > limit and not self.is_stopped:
            self.stop(self._clock.timeout_error(""))

    def _launch_what_fits(self, queue: TrialQueue) -> None:
        # On Spark one trial at a time waits for slots, which finds the room even where it cannot be counted.
        while self._may_launch and not any(each.is_waiting_for_slots for each in self._running):
            if len(self._running) >= (self.sweep_plan.parallel or self.sweep.total):
                return
            trial = queue.take(self._begin)
            if trial is None:
                self._repeat_best(queue)
                return
            self._launch(trial)

    def _repeat_best(self, queue: TrialQueue) -> None:
        """When all else has run, run an earlier run's best again if its results are needed. Only one ever is."""
        if queue.is_empty and not (self._running or self._repeated) and (top := self._best_lacks_results()):
            self._repeated = next(each for each in queue.finished if each.row.number == top.number)
            self._launch(self._repeated.afresh())

    def _begin(self, trial: StoredTrial, params: Params | None) -> StoredTrial:
        if self._study is not None:
            params = self._study.begin(trial.row.number, trial.key, params)
        return trial._replace(row=dataclasses.replace(trial.row, params=params or {}))

    def _launch(self, trial: StoredTrial) -> None:
        row, base, settings = trial.row, self.submission, self._trial_settings
        if self._folders:
            if not self._repeated:  # Without what it has reported, which a kill would leave out of date.
                self._folders.write(trial._replace(row=Trial(row.number, row.params), steps={}))
            settings = dataclasses.replace(settings, checkpoint_dir=self._folders.checkpoint_location(trial))
        task = dataclasses.replace(base.task, variables=self.sweep_plan.for_ranks(row.params))
        values = ", ".join(f"{name}={value}" for name, value in row.params.items())
        label = f"{self.record.title}, trial {row.number} ({values:.200})"
        with contextlib.ExitStack() as unless_made:
            payload = unless_made.enter_context(contextlib.closing(base.payload.share()))
            submission = dataclasses.replace(base, task=task, payload=payload, label=label, notices=[], sweep=None)
            runner = TrialRunner(submission, copy.copy(self.placement), settings, self.sweep, row)
            unless_made.pop_all()
        runner.record.trial_of = self.record.id
        self._running[runner] = trial
        self.sweep.put(runner.row())
        self.on_trial(runner)
        runner.gone.add_done_callback(lambda _, wake=self._wake: wake.set())  # type: ignore[misc]
        if not self._may_launch:
            self._stop_trials()
        runner.start()

    def _follow_trials(self) -> None:
        """Bring the running trials' rows up to date, and prune those that have fallen behind."""
        if is_due := time.monotonic() > self._rows_due:
            self._rows_due = time.monotonic() + _ROW_INTERVAL
        for runner, trial in self._running.items():
            if self._study is not None and not self._repeated:
                with self._ending_on_error("Optuna could not take a trial's metric"):
                    self._report_steps(self._study, runner, trial.row.number)
            if is_due and (row := runner.row()).status in ("starting", "running"):
                self.sweep.put(row)
                self._pass_on_notices(runner, row.number)
        if is_due:
            stalls = ((each.record.stall, trial.row.number) for each, trial in self._running.items())
            self.record.stall = next((f"Trial {number}: {stall}" for stall, number in stalls if stall), "")

    def _report_steps(self, study: Study, runner: TrialRunner, number: int) -> None:
        for step, value in runner.new_steps(self._reporting_ranks):
            if not runner.is_stopped and study.should_prune(number, step, value) and not runner.record.done:
                runner.stop(TrialPruned(f"Job {runner.record.id} was pruned, since it had fallen behind other trials."))

    def _pass_on_notices(self, runner: TrialRunner, number: int) -> None:
        """Show each kind of a trial's notices once above the table. Its own output has them all."""
        for notice in runner.record.notices:
            kind = re.sub(r"[\d.,]+", "", notice)
            if kind not in self._trial_notices and len(self._trial_notices) < _MOST_TRIAL_NOTICES:
                self._trial_notices.add(kind)
                self.record.notify(f"Trial {number}: {notice}")

    def _collect(self, runner: TrialRunner, queue: TrialQueue) -> None:
        """Take in a trial whose ranks are gone."""
        trial, row, sweep, former = self._running[runner], runner.row(), self.sweep, self.sweep.best
        self._pass_on_notices(runner, row.number)
        if self._repeated and row.status != "succeeded":  # What is stored of it stands.
            del self._running[runner]
            sweep.put(self._repeated.row)
            error = _adding(
                runner.error or DistributeError(), f"Trial {row.number} was being run again for its results."
            )
            self._own_error = error if self._may_launch else self._own_error
            return
        if runner.has_resumed_past_metric and self._may_launch:
            self.record.notify(
                f"Trial {row.number} resumed and then never reported `{sweep.metric}`, so it runs again from its start."
            )
            with self._ending_on_error("The sweep could not launch its next trial"):
                self._launch(trial.afresh())
                del self._running[runner]
                return
        if self._study is not None and not self._repeated:
            with self._ending_on_error("Optuna could not take a trial's outcome"):
                self._report_steps(self._study, runner, row.number)
                self._study.end(row)
        queue.note_ending(row, runner.failure_kind, has_started=runner.has_started or row.status == "pruned")
        if row.status == "failed" and runner.error is not None:
            self._last_failure = runner.error, runner.record.id
        if row.status == "succeeded":
            self._reporting_ranks |= runner.reporting_ranks
        is_best = row.status == "succeeded" and bool(sweep.metric)
        is_best = is_best and (former is None or sweep.order(row) < sweep.order(former))
        if self._folders:
            with self._ending_on_error(f"The sweep's progress could not be stored in {self._folders.given}"):
                if is_best and self._wanted:
                    self._folders.write_results(row.number, runner.results, self._wanted)
                self._folders.write(trial._replace(row=row, steps=trial.steps | runner.steps))
                if is_best and former is not None:
                    self._folders.remove_results(former.number)
        if is_best:
            self._own_error = self._keep_best(row, runner.results) or self._own_error
        elif row.status == "succeeded":
            self._keep_other(row, runner.results)
        del self._running[runner]
        sweep.put(row)

    def _keep_best(self, row: Trial, results: Results) -> DistributeError | None:
        """Hold a trial's results in place of the last best one's. Returns an error if they cannot be loaded."""
        is_small = self._is_small(results)
        values, error = self._load(results)
        if error is None:
            self.values, self.sweep.best, self.record.has_values = values, row, any(values)
            self.small_results |= {row.number: values} if is_small else {}
        return error

    def _keep_other(self, row: Trial, results: Results) -> None:
        if self._is_small(results) and (loaded := self._load(results))[1] is None:
            self.small_results[row.number] = loaded[0]
        results.close()

    def _is_small(self, results: Results) -> bool:
        return self.task.kind == "function" and results.size <= _SMALL_RESULT_BYTES * len(results.by_rank)

    def _load(self, results: Results) -> tuple[Values, DistributeError | None]:
        context = stored_results.renumbered(self.submission.context, results.numbering)
        with contextlib.closing(results):
            return returned_values.read_values(self.task, context, results.by_rank, "", self.record, results.files)

    @contextlib.contextmanager
    def _ending_on_error(self, what: str) -> Iterator[None]:
        """After an error in here, no more trials are launched. Those that are running go on to their end."""
        try:
            yield
        except Exception as problem:  # Whatever Optuna's storage or the checkpoints' store raises.
            if self._own_error is None:
                cause = problem if isinstance(problem, DistributeError) else log.describe(problem)
                self._own_error = DistributeError(f"{what}: {cause}")
                self._own_error.__cause__ = problem
                self.record.notices += [f"{self._own_error} No more trials start."] * bool(self._running)

    def _abandon_trials(self) -> None:
        """Leave no trial running. There are some only after a fault of our own."""
        for trial in self._running:
            trial.cancel()
        for trial in self._running:
            trial.gone.result()

    def _conclude(self, queue: TrialQueue) -> DistributeError | None:
        """Return the error that the sweep ends with."""
        record, counts = self.record, self.sweep.counts()
        self.values = self.values or [{} for _ in record.ranks]
        if error := self._stop_reason or self._own_error:
            return self._with_best(error)
        if record.is_finishing:
            record.stopped_early = True
            return None
        if counts["succeeded"] and queue.is_empty:
            if top := self._best_lacks_results():
                record.notify(
                    f"Trial {top.number} had a better score in an earlier run, but its results are not stored."
                )
            return None
        if self._last_failure is None:
            return DistributeError("No trial ran to its end, since each was pruned or cancelled.")
        error, job = self._last_failure
        if (held := frames_copy.latest) and held.job == job:
            held.job = record.id  # So that `%debug` opens them, and they are kept.
        if queue.is_empty:
            return _adding(error, "No trial succeeded. This is the error of the last that failed.")
        left = self.sweep.total - counts.total()
        return self._with_best(_adding(error, f"{counts['failed']} trials failed alike, so {left:,} were not run."))

    def _with_best(self, error: DistributeError) -> DistributeError:
        if (best := self.sweep.best) and self._wanted:
            self.record.notify(f"No name was bound. The sweep's `best.result()` has the values of trial {best.number}.")
        return error


class DetachedSweepRunner(SweepRunner, DetachedRunner):
    """Runs a sweep in a detached process, and leaves the best trial's results in the sweep's folder."""

    _best_results: Results | None = None

    def _keep_best(self, row: Trial, results: Results) -> None:
        if self._best_results is not None:
            self._best_results.close()
        self._best_results, self.sweep.best = results, row

    def _keep_other(self, row: Trial, results: Results) -> None:
        results.close()

    def _end(self, error: DistributeError | None, *, are_ranks_gone: bool = True) -> None:
        if (results := self._best_results) is not None and not self.ended.is_set():
            with contextlib.closing(results):
                error = self._store_results(results.by_rank, results.files, {}, results.numbering) or error
        super()._end(error, are_ranks_gone=are_ranks_gone)


def _adding(error: DistributeError, sentence: str) -> DistributeError:
    error.args = (f"{str(error).rstrip()}\n{sentence}",)
    if isinstance(error, RankError) and error._rendered:
        error._rendered = [*error._rendered, "", sentence]
    return error
