"""Describes a sweep and its trials in plain text, and chooses the order in which views list them."""

from __future__ import annotations

from typing import Any

from ..cell.sweep_plan import Params, SweepPlan
from ..job.record.trials import UNFINISHED, SweepRecord, Trial
from . import formatting

_PLANNED_LISTED = 10
_STATUS_ORDER = ("running", "starting", "succeeded", "pruned", "failed", "cancelled")


def value(given: Any) -> str:
    text = f"{given:.4g}" if isinstance(given, float) else str(given)
    return "".join(each if each.isprintable() else " " for each in text)


def values(params: Params) -> str:
    return ", ".join(f"{name}={value(each)}" for name, each in params.items())


def line(sweep: SweepRecord, trial: Trial) -> str:
    """Describe one trial: its values, how it ended and its metric."""
    how = trial.status + " in an earlier run" * (not trial.job)
    how += f" at step {formatting.step(trial.curve[-1][0])}" if trial.status == "pruned" and trial.curve else ""
    figure = sweep.value(trial)
    detail = trial.error or ("" if figure is None else f"{sweep.metric} {formatting.number(figure)}")
    return f"[trial {trial.number}] {values(trial.params) or 'no values'}: {how}{', ' * bool(detail)}{detail}"


def tally(sweep: SweepRecord) -> list[tuple[str, int]]:
    """Count the trials of each status that any has."""
    counts = sweep.counts()
    return [(status, counts[status]) for status in _STATUS_ORDER if counts[status]]


def progress(sweep: SweepRecord) -> str:
    ended = sum(count for status, count in tally(sweep) if status not in UNFINISHED)
    return f"{ended:,} of {formatting.count(sweep.total, 'trial')}"


def best(sweep: SweepRecord) -> str:
    if (trial := sweep.best) is None:
        return ""
    figure = formatting.number(trial.metrics[sweep.metric])
    return f"Best: trial {trial.number}, with {sweep.metric} {figure} at {values(trial.params)}"


def summary(sweep: SweepRecord) -> list[str]:
    counts = ", ".join(f"{count:,} {status}" for status, count in tally(sweep))
    return [f"[job] {each}" for each in (progress(sweep) + f": {counts}" * bool(counts), best(sweep)) if each]


def lines(sweep: SweepRecord, most: int) -> list[str]:
    """Describe the first `most` of the `ranked` trials, and the sweep as a whole."""
    return [*(line(sweep, trial) for trial in ranked(sweep)[:most]), *summary(sweep)]


def ranked(sweep: SweepRecord) -> list[Trial]:
    """List the trials: the best, those that are running, and then the rest by status, each from better to worse."""
    leader = sweep.best.number if sweep.best else None

    def key(trial: Trial) -> tuple[object, ...]:
        if trial.status in UNFINISHED:  # Not by their metric, or rows would move under the pointer.
            return True, 0, trial.number
        return trial.number != leader, _STATUS_ORDER.index(trial.status), sweep.order(trial)

    return sorted(sweep.trials, key=key)


def plan(sweep: SweepPlan) -> list[str]:
    """Describe what a sweep would run, for a dry run."""
    at_once = f"{sweep.parallel} at once" if sweep.parallel else "as many at once as Spark has slots for"
    heading = f"Sweep: {formatting.count(sweep.total, 'trial')}, {at_once}{', with pruning' * sweep.prunes}"
    if not sweep.points:
        choices = {name: f"one of {', '.join(map(value, each))}" for name, each in sweep.choices.items()}
        return [
            f"{heading}, sampled from",
            *(f"  {n}: {(choices | sweep.distributions)[n]!s:.200}" for n in sweep.names),
        ]
    more = [f"  and {sweep.total - _PLANNED_LISTED:,} more"] * (sweep.total > _PLANNED_LISTED)
    return [heading, *(f"  {values(point)}" for point in sweep.points[:_PLANNED_LISTED]), *more]
