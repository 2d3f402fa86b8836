"""What a sweep's record holds of its trials: a row of bounded size for each. Their jobs' records have the rest."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

UNFINISHED = ("starting", "running")


@dataclass(frozen=True, slots=True)
class Trial:
    """One trial's row. It holds only what JSON can."""

    number: int
    params: dict[str, Any]
    status: str = "starting"  # That of its job.
    job: int = 0  # Its id in the process that runs the sweep. 0 if it has not run there.
    metrics: dict[str, float] = field(default_factory=dict)  # The mean over ranks of each one's last value.
    curve: list[list[float]] = field(default_factory=list)  # Some steps of the sweep's metric, each with its mean.
    seconds: float = 0.0
    error: str = ""

    def export(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def load(cls, exported: dict[str, Any]) -> Trial:
        return cls(**{each.name: exported[each.name] for each in fields(cls)})


class SweepRecord:
    """A sweep's goal and trials. One thread writes it, and any may read it."""

    def __init__(self, names: tuple[str, ...], metric: str, maximize: bool, total: int) -> None:
        self.names, self.metric, self.maximize, self.total = tuple(names), metric, maximize, total
        self.ended: list[Trial] = []  # Only ever appended to, so a trial that is run again is there twice.
        self.best: Trial | None = None
        self.changes = 0
        self.folder: Path | None = None  # That of its trials' job folders, if it was read from there.
        self._by_number: dict[int, Trial] = {}
        self._running: dict[int, Trial] = {}

    @property
    def trials(self) -> list[Trial]:
        """The trials that have started, in order of number."""
        return [trial for _, trial in sorted(self._by_number.copy().items())]

    def find(self, number: int) -> Trial | None:
        return self._by_number.get(number)

    def counts(self) -> Counter[str]:
        return Counter(trial.status for trial in self._by_number.copy().values())

    def put(self, trial: Trial) -> None:
        if trial != self._by_number.get(trial.number):
            self._by_number[trial.number] = self._running[trial.number] = trial
            if trial.status not in UNFINISHED:
                self.ended.append(self._running.pop(trial.number))
            self.changes += 1

    def value(self, trial: Trial) -> float | None:
        return trial.metrics.get(self.metric)

    def order(self, trial: Trial) -> tuple[float, int]:
        """Return a key that sorts better trials first. Of equals, the one with the lowest number is the better."""
        if (value := self.value(trial)) is None or math.isnan(value):
            return math.inf, trial.number
        return -value if self.maximize else value, trial.number

    def export(self) -> dict[str, Any]:
        """Describe all but the ended trials, which a job's folder keeps in a file that only grows."""
        return {
            "goal": [self.names, self.metric, self.maximize, self.total],
            "best": self.best and self.best.export(),
            "running": [trial.export() for trial in self._running.copy().values()],
        }

    def load(self, exported: dict[str, Any]) -> None:
        self.total = exported["goal"][-1]  # It grows if the checkpoint folder has more finished trials.
        self.best = exported["best"] and Trial.load(exported["best"])
        for trial in map(Trial.load, exported["running"]):
            known = self.find(trial.number)
            if known is None or known.job != trial.job or known.status in UNFINISHED:  # Its end may be read already.
                self.put(trial)
