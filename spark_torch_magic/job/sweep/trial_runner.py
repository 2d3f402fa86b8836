"""The runner of one trial. It judges the trial by the sweep's metric, and leaves its results in their files."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Collection, Iterator
from io import BufferedReader
from typing import NamedTuple

from ...cell.submission import Submission
from ...errors import DistributeError
from ...placement.gang import Placement
from ...runtime.protocol.messages import Raised, Returned
from ...runtime.system.checkpoint_folder import FINISHED
from ...settings import Settings
from ..diagnosis import diagnosis
from ..record.metrics import Cursor
from ..record.trials import SweepRecord, Trial
from ..runner import returned_values
from ..runner.attempt import Attempt
from ..runner.runner import Runner
from ..trackers.nested_runs import NestedRun
from ..trackers.step_means import StepMeans

_MOST_METRICS = 50
_CURVE_POINTS = 40
_POINTS_AT_ONCE = 20_000
_STEP_BITS = 7
_FRACTIONS = 1_000_000
_LONGEST_ERROR = 300
_NO_METRIC = "no metric"


class Results(NamedTuple):
    """What a trial's ranks have returned, not yet loaded."""

    by_rank: dict[int, Returned]
    files: dict[str, BufferedReader]  # Open, since their names have gone with the gang's folder.
    # For an earlier run's trial, the index that each of its definitions has in this run, or None.
    numbering: list[int | None] | None = None

    @property
    def size(self) -> int:
        return sum(os.fstat(each.fileno()).st_size for each in self.files.values())

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class TrialRunner(Runner):
    """Runs one trial. `earlier` is its row so far, which for a resumed trial has what it reported then."""

    def __init__(
        self, submission: Submission, placement: Placement, settings: Settings, sweep: SweepRecord, earlier: Trial
    ) -> None:
        super().__init__(submission, placement, settings, has_folder=True)
        self.results = Results({}, {})
        self.has_started = False  # Any of the user's code has run.
        self.failure_kind: object = None  # Equal for trials that fail alike. None if its values are surely to blame.
        self.steps: dict[int, float] = {}  # What `new_steps` has given.
        self.reporting_ranks: set[int] = set()
        stored = self._checkpoints.checkpoints() if self._checkpoints else []
        self._had_checkpoints = bool(stored)
        self._had_finished = any(each.manifest.get("place") == FINISHED for each in stored)
        self._earlier = earlier if stored else Trial(earlier.number, earlier.params)  # It starts afresh.
        self._sweep, self._cause = sweep, ""
        self._means, self._cursor, self._last_bucket = StepMeans(quiet_seconds=0), Cursor(), -1

    @property
    def is_waiting_for_slots(self) -> bool:
        return self.placement.plan.on_spark and not (self._lease.holds_slots or self.record.done)

    @property
    def has_resumed_past_metric(self) -> bool:
        """Whether it lacks a score that it may have reported before the checkpoint that it went on from."""
        return self._had_checkpoints and self.failure_kind == _NO_METRIC

    def row(self) -> Trial:
        record, earlier, status = self.record, self._earlier, str(self.record.status)
        curves = record.metrics.curves(_MOST_METRICS, self._sweep.metric)
        spans = next((curve.spans for curve in curves if curve.name == self._sweep.metric), [])
        points = [point for point in earlier.curve if not spans or point[0] < spans[0].step]
        points += [[span.step, span.mean] for span in spans]
        # If it has trained since, what it reported before is out of date.
        kept = earlier.metrics if self._had_finished or not curves else {}
        return dataclasses.replace(
            earlier,
            status=status,
            job=record.id,
            metrics=kept | {curve.name: curve.last_value for curve in curves},
            curve=points[:: -max(1, math.ceil(len(points) / _CURVE_POINTS))][::-1],
            seconds=earlier.seconds + round(record.elapsed, 3 if record.done else 0),
            error=(self._cause or record.failure)[:_LONGEST_ERROR] if status == "failed" else "",
        )

    def new_steps(self, expected_ranks: Collection[int]) -> Iterator[tuple[int, float]]:
        """Yield each step that the ranks have finished reporting, with the mean of the sweep's metric over them.

        `expected_ranks` are those known to report it, if any are. Optuna's time for a step grows with their number, so
        past step 128 only 64 are given for each doubling. They are the same in every trial, which pruners need.
        """
        record, metric, now = self.record, self._sweep.metric, time.monotonic()
        running = [each.rank for each in record.ranks if each.phase in ("starting", "running")]
        points, self._cursor = record.metrics.values_of(metric, self._cursor, _POINTS_AT_ONCE)
        for rank, step, value in points:
            self.reporting_ranks.add(rank)
            self._means.add(rank, step, 0.0, {metric: value}, now)
        if self._cursor.point < record.metrics.point_count:
            running = [each.rank for each in record.ranks]
        awaited = [rank for rank in running if rank in expected_ranks or not expected_ranks]
        for mean in sorted(self._means.release(awaited, now)):
            if 0 <= mean.step < math.inf:  # Optuna takes only whole steps from 0 up.
                step = round(mean.step * (_FRACTIONS if mean.has_fractional_steps else 1))
                dropped_bits = max(0, step.bit_length() - _STEP_BITS)
                if (bucket := step >> dropped_bits << dropped_bits) > self._last_bucket:
                    self._last_bucket, self.steps[step] = bucket, mean.value
                    yield step, mean.value

    def _run(self) -> None:
        self._nested_run = NestedRun(self.task.open_runs, self.record, self._earlier)
        task = dataclasses.replace(self.task, open_runs=self._nested_run.open_runs)
        self.submission = dataclasses.replace(self.submission, task=task)
        super()._run()

    def _close_files(self) -> None:
        self._nested_run.end()
        super()._close_files()

    def _judge(self, attempt: Attempt) -> DistributeError | None:
        self.has_started, self._cause = self.has_started or attempt.started, ""
        cause = diagnosis.root_cause(attempt.faults) if attempt.faults else None
        self.failure_kind = type(cause)
        if isinstance(cause, Raised) and type(cause) is Raised:
            summary = cause.summary.partition("\n")[0]
            self.failure_kind = summary.partition(":")[0], cause.where
            self._cause = f"{summary:.200} ({cause.where})" if cause.where else summary
        return super()._judge(attempt)

    def _take_values(self, attempt: Attempt) -> DistributeError | None:
        self.values = [{} for _ in self.record.ranks]
        if error := returned_values.find_missing(self.task, attempt.returned, self.record, {}) or self._check_metric():
            return error
        self.results, attempt.result_files = Results(attempt.returned, attempt.result_files), {}
        return None

    def _check_metric(self) -> DistributeError | None:
        row, metric = self.row(), self._sweep.metric
        if metric and (value := self._sweep.value(row)) is None:
            self.failure_kind, reported = _NO_METRIC, "`, `".join(row.metrics)
            return DistributeError(
                f"`{metric}` was never reported, only `{reported}`. Give one of those to --minimize or --maximize."
                if reported
                else f"`{metric}` was never reported, nor any other metric. Call report({metric}=...) in the code."
            )
        if metric and value is not None and not math.isfinite(value):
            self.failure_kind = None
            return DistributeError(f"`{metric}` ended as {'NaN' if math.isnan(value) else value}.")
        return None
