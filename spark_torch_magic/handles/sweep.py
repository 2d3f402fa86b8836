"""`Sweep`, the user's handle on a sweep, and the handles on its trials."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..errors import DistributeError
from ..job import registry
from ..job.record.job_record import JobRecord
from ..job.record.trials import UNFINISHED, SweepRecord, Trial
from ..job.runner import returned_values
from ..job.runner.control import JobControl, job_ids
from ..job.storage import history
from ..job.sweep.sweep_runner import SweepRunner
from .job import Job, handles

_CHECK_SECONDS = 0.02
_OWN_COLUMNS = ("status", "seconds", "error")


class Sweep(Job):
    """A `Job` that runs trials. `%%torch_distribute --sweep SPACE --job NAME` and `TorchDistributor.sweep` give one.

    It has succeeded if it ran to its end and at least one trial succeeded. `result()` and `results` are the best
    trial's. `finish()` cancels the running trials, and binds the best that has succeeded.

    Example:
        ```python
        from spark_torch_magic import report

        space = {"width": [8, 32]}
        ```
        ```python
        %%torch_distribute -n 1 --sweep space --minimize loss --job sweep
        report(loss=1 / width)
        ```
        ```python
        sweep.best_params, sweep.table()["loss"].tolist()
        ```
        ```text
        ({'width': 32}, [0.125, 0.03125])
        ```
    """

    def __init__(self, record: JobRecord, runner: JobControl | None) -> None:
        super().__init__(record, runner)
        assert record.sweep is not None
        self._trials: SweepRecord = record.sweep
        self._ids: dict[tuple[int, int], int] = {}  # In this kernel, of trials that another process or run had.

    @property
    def jobs(self) -> list[Job]:
        """A `Job` for each trial that has started, in the order of `table()`."""
        return [self._job_of(trial) for trial in self._trials.trials]

    @property
    def best(self) -> Job | None:
        """The job of the best trial that has succeeded so far, or None."""
        return self._job_of(best) if (best := self._trials.best) else None

    @property
    def best_params(self) -> dict[str, Any] | None:
        """The values of the best trial that has succeeded so far, or None."""
        return self._values_of(best) if (best := self._trials.best) else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """Every trial's `metrics`, each with its number as `trial`."""
        trials = self._trials.trials
        return [point | {"trial": each.number} for each in trials for point in self._job_of(each).metrics]

    def logs(self, rank: int | None = None) -> str:
        """Return every trial's `logs`, with `[trial N]` before each line.

        Args:
            rank: The one rank to read. Default: every rank.
        """
        texts = ((each.number, self._job_of(each)) for each in self._trials.trials)
        return "".join(f"[trial {n}] {line}\n" for n, job in texts for line in job.logs(rank).splitlines())

    def as_completed(self) -> Iterator[Job]:
        """Yield each trial's job once it has ended, whatever its status, until the sweep is over."""
        given, ended = 0, self._trials.ended
        while not self._record.done or given < len(ended):
            if given < len(ended):
                given += 1
                yield self._job_of(ended[given - 1])
            else:
                self._wait(_CHECK_SECONDS)
        self._show_failure()

    def table(self) -> Any:
        """Return a pandas DataFrame with a row for each trial that has started.

        A row has the trial's values, its last metrics (up to 50), `status`, `seconds` and `error`. A column whose name
        is taken gets a `_`.
        """
        import pandas as pd

        trials, names = self._trials.trials, self._trials.names
        columns: dict[str, list[Any]] = {}
        for name in names:
            columns[name + "_" * (name in _OWN_COLUMNS)] = [self._values_of(each).get(name) for each in trials]
        for name in dict.fromkeys(name for each in trials for name in each.metrics):
            is_taken = name in columns or name in _OWN_COLUMNS
            columns[name + "_" * is_taken] = [each.metrics.get(name, float("nan")) for each in trials]
        columns |= {name: [getattr(each, name) for each in trials] for name in _OWN_COLUMNS}
        return pd.DataFrame(columns, pd.Index([each.number for each in trials], name="trial"))

    def __repr__(self) -> str:
        done = sum(count for status, count in self._trials.counts().items() if status not in UNFINISHED)
        return f"<Sweep {self.id}: {self._record.title}, {done} of {self._trials.total} trials, {self.status}>"

    def _values_of(self, trial: Trial) -> dict[str, Any]:
        plan = self._runner and self._runner.sweep_plan
        return plan.for_user(trial.params) if plan else dict(trial.params)

    def _job_of(self, trial: Trial) -> Job:
        key, is_own = (trial.number, trial.job), self._trials.folder is None
        number = self._ids.get(key) or (trial.job if is_own else 0)
        if isinstance(known := handles.get(number), _TrialJob):
            return known
        runner = registry.runners.get(number)
        record = runner.record if runner else history.find(number)
        if record is None and trial.job and (folder := self._trials.folder):
            with contextlib.suppress(DistributeError):
                record = (runner := registry.follow(folder / str(trial.job))).record
        record = record or self._record.of_trial_without_output(trial, number or next(job_ids))
        self._ids[key] = record.id
        return _TrialJob(record, runner, self, trial.number)

    def _results_of(self, number: int) -> list[Any]:
        """Return the values of a trial that has succeeded."""
        runner, trials = self._runner, self._trials
        while not self._record.done and (trial := trials.find(number)) and trial.status in UNFINISHED:
            self._wait(_CHECK_SECONDS)
        if isinstance(runner, SweepRunner):
            best, values = trials.best, runner.values
            is_best = best is not None and best is trials.best and best.number == number
            if held := runner.small_results.get(number) or (values if is_best else None):
                return [returned_values.return_value(runner.task, each) for each in held]
        elif trials.best and trials.best.number == number:
            self._wait()  # A detached sweep stores them as it ends.
            if trials.best.number == number:
                return self.results
        if runner and not (runner.task.out or runner.task.gather):
            return [None] * len(self._record.ranks)
        raise DistributeError(
            f"The results of trial {number} were let go, since a sweep holds only those of its best trial. To keep a "
            "number from every trial, give it to report()."
        )


class _TrialJob(Job):
    """The handle on a trial, whose results are with its sweep."""

    def __init__(self, record: JobRecord, runner: JobControl | None, sweep: Sweep, number: int) -> None:
        super().__init__(record, runner)
        self._sweep, self._number = sweep, number

    @property
    def results(self) -> list[Any]:
        self._wait()
        if self._record.error is not None:
            raise self._error()
        return self._sweep._results_of(self._number)
