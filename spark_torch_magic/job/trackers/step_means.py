"""Turns what the ranks give to `report` into one value for each metric and step: their mean, as the chart shows it.

A tracker cannot take a value back, so a step is held until the ranks have nothing more to add to it.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

NOTEBOOK = ""  # Stands for the notebook's run, among the ids of the runs that ranks have opened.
_QUIET_SECONDS = 5.0  # A step is held this long after its newest value.
_FIRST_SECONDS = 30.0  # A rank that has not reported a metric this long after another did is taken never to.
_MOST_STEPS = 20_000  # Of one metric that are held, and of all metrics that are remembered once released.


class Mean(NamedTuple):
    """One metric at one step, for one run."""

    run: str
    name: str
    step: float
    time: float
    value: float
    has_fractional_steps: bool  # The metric has, at this step or another.


@dataclass(slots=True)
class _Step:
    """The values of one metric at one step.

    Successive runs repeat the same steps, and a rank with no run of its own cannot say which it means. So the ranks'
    first values belong together, as do their second, and the rank that has a run open claims that position for it.
    """

    time: float = 0.0
    heard_at: float = 0.0
    by_rank: dict[int, list[float]] = field(default_factory=dict)
    positions_by_run: dict[str, set[int]] = field(default_factory=dict)
    released_counts: dict[str, int] = field(default_factory=dict)  # By run, how many values its last mean had.

    def values_for(self, run: str) -> list[float]:
        claimed = set[int]().union(*self.positions_by_run.values()) if run == NOTEBOOK else self.positions_by_run[run]
        return [
            value
            for values in self.by_rank.values()
            for position, value in enumerate(values)
            if (position in claimed) == (run != NOTEBOOK)
        ]


@dataclass
class _Metric:
    """What the ranks have reported under one name."""

    awaits_all_until: float
    newest_steps: dict[int, float] = field(default_factory=dict)  # By rank.
    held: OrderedDict[float, _Step] = field(default_factory=OrderedDict)
    repeats_steps: bool = False  # As with `step=epoch` for each batch.
    has_fractional_steps: bool = False

    def awaited(self, running: Collection[int], now: float) -> list[int]:
        return [rank for rank in running if rank in self.newest_steps or now < self.awaits_all_until]

    def has_values(self, rank: int, step: float, count: int) -> bool:
        """Whether a rank has given a held step this many values, or will give it no more."""
        given, has_passed = len(self.held[step].by_rank.get(rank, ())), self.newest_steps.get(rank, -math.inf) > step
        return given >= count or (has_passed and (self.repeats_steps or not given))

    def is_complete(self, step: float, ranks: list[int]) -> bool:
        if self.repeats_steps:
            return all(self.newest_steps.get(rank, -math.inf) > step for rank in ranks)
        most = max(map(len, self.held[step].by_rank.values()))
        return all(self.has_values(rank, step, most) for rank in ranks)


class StepMeans:
    """Collects the ranks' points for one tracking library. A step that gets a value after its release is held again.

    `running` is always the ranks that may still report, and `now` a monotonic time.
    """

    def __init__(self, quiet_seconds: float = _QUIET_SECONDS) -> None:
        self._quiet_seconds = quiet_seconds
        self.open_runs: dict[int, str] = {}  # By rank, the run of its own that it has open.
        self._metrics: dict[str, _Metric] = {}
        self._released: OrderedDict[tuple[str, float], _Step] = OrderedDict()

    def add(self, rank: int, step: float, time: float, values: Mapping[str, float], now: float) -> None:
        for name, value in values.items():
            metric = self._metrics.get(name) or self._metrics.setdefault(name, _Metric(now + _FIRST_SECONDS))
            if rank not in metric.newest_steps and rank in self.open_runs:
                for each in metric.held.values():  # From now on this rank makes its own claims.
                    each.positions_by_run.pop(self.open_runs[rank], None)
            metric.repeats_steps |= metric.newest_steps.get(rank) == step
            metric.has_fractional_steps |= step % 1 != 0
            metric.newest_steps[rank] = step
            if (held := metric.held.get(step)) is None:
                held = metric.held[step] = self._released.pop((name, step), _Step())
            held.time, held.heard_at = max(held.time, time), now
            (given := held.by_rank.setdefault(rank, [])).append(value)
            for owner, run in self.open_runs.items():
                if owner == rank or owner not in metric.newest_steps:  # Only a pipeline's last stage has a loss.
                    held.positions_by_run.setdefault(run, set()).add(len(given) - 1)

    def release(self, running: Collection[int], now: float) -> Iterator[Mean]:
        """Yield the means of the steps that are complete. With no rank running, all are."""
        for name, metric in self._metrics.items():
            ranks = metric.awaited(running, now)
            while metric.held:
                step, held = next(iter(metric.held.items()))
                is_due = now - held.heard_at >= self._quiet_seconds and metric.is_complete(step, ranks)
                if running and not is_due and len(metric.held) <= _MOST_STEPS:
                    break
                for run in (NOTEBOOK, *held.positions_by_run):
                    yield from self._mean_if_new(run, name, step)
                self._released[name, step] = metric.held.pop(step)
                if len(self._released) > _MOST_STEPS:
                    self._released.popitem(last=False)

    def has_all_for(self, run: str, running: Collection[int], now: float) -> bool:
        """Whether the running ranks have caught up with a run's steps."""
        return all(
            metric.has_values(rank, step, max(held.positions_by_run[run]) + 1)
            for metric in self._metrics.values()
            for step, held in reversed(metric.held.items())
            if run in held.positions_by_run
            for rank in metric.awaited(running, now)
        )

    def reports_everything(self, rank: int) -> bool:
        return all(rank in metric.newest_steps for metric in self._metrics.values())

    def release_run(self, run: str) -> Iterator[Mean]:
        """Yield all the means that a run still lacks, since it is ending."""
        for name, metric in self._metrics.items():
            for step, held in metric.held.items():
                if run in held.positions_by_run:
                    metric.awaits_all_until = -math.inf  # So that the next run's end does not wait for them again.
                    yield from self._mean_if_new(run, name, step)

    def _mean_if_new(self, run: str, name: str, step: float) -> Iterator[Mean]:
        metric = self._metrics[name]
        values = (held := metric.held[step]).values_for(run)
        if len(values) > held.released_counts.get(run, 0):
            held.released_counts[run] = len(values)
            mean = sum(values) / len(values)
            mean = min(max(mean, min(values)), max(values)) if math.isfinite(mean) else mean  # Undo rounding.
            yield Mean(run, name, step, held.time, mean, metric.has_fractional_steps)
