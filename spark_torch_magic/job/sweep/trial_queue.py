"""Chooses a sweep's next trial, and holds the rest back while it seems that every one would fail."""

from __future__ import annotations

import json
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...cell.sweep_plan import Params, SweepPlan
from ..record.trials import Trial
from .trial_folders import StoredTrial

if TYPE_CHECKING:
    from .study import Study

FEW = 3
FINISHED = ("succeeded", "pruned")


class TrialQueue:
    """The trials that are still to run. `stored` are an earlier run's, and new ones count from `first_number`."""

    def __init__(self, plan: SweepPlan, study: Study | None, stored: Sequence[StoredTrial], first_number: int) -> None:
        self._study, self._next_number = study, first_number
        if study is None or plan.points:
            known = defaultdict[str, deque[StoredTrial]](deque)
            for trial in stored:
                known[_identity(trial.row.params)].append(trial)
            matches = ((point, known.get(_identity(point))) for point in plan.points)
            trials = [same.popleft() if same else self._new(point) for point, same in matches]
        else:
            usable = [trial for trial in stored if study.could_sample(trial.row.params)]
            # A finished trial past the total costs nothing, and may be the best.
            trials = [trial for at, trial in enumerate(usable) if at < plan.total or trial.row.status in FINISHED]
        self.total = max(plan.total, len(trials))
        self.finished = [trial for trial in trials if trial.row.status in FINISHED]
        self.unused_count = len(stored) - sum(trial.row.number < first_number for trial in trials)
        self._waiting = deque(trial for trial in trials if trial.row.status not in FINISHED)
        self._to_sample = self.total - len(trials)
        # What the first trials have all failed with. None once one has got through, or has failed otherwise.
        self._failures: list[object] | None = None if self.finished else []
        self._has_tried_last = False
        self._failed_starts = 0

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not (self._to_sample and self._study and not self._study.is_exhausted)

    @property
    def fails_alike(self) -> bool:
        """Whether the first few trials have failed in the same way, or the last few could not even start."""
        return len(self._failures or ()) >= FEW or self._failed_starts >= FEW

    def take(self, begin: Callable[[StoredTrial, Params | None], StoredTrial]) -> StoredTrial | None:
        """Return the trial to launch now, if there is one, through `begin`, which is given None to sample values."""
        # A grid's first trials share most of their values, and one of those may be to blame. Its last has none of them.
        if self._failures and self._waiting and not self._has_tried_last:
            self._has_tried_last = True
            return begin(trial := self._waiting.pop(), trial.row.params)
        if self.is_empty or self.fails_alike:
            return None
        if self._waiting:
            return begin(trial := self._waiting.popleft(), trial.row.params)
        self._to_sample -= 1
        return begin(self._new({}), None)

    def note_ending(self, trial: Trial, failure_kind: object, *, has_started: bool) -> None:
        if trial.status == "cancelled":
            return
        self._failed_starts = 0 if has_started else self._failed_starts + 1
        is_alike = (
            trial.status == "failed" and failure_kind is not None and failure_kind in (self._failures or [failure_kind])
        )
        self._failures = [*self._failures, failure_kind] if is_alike and self._failures is not None else None

    def _new(self, params: Params) -> StoredTrial:
        self._next_number += 1
        return StoredTrial(Trial(self._next_number - 1, params), secrets.token_hex(8), {})


def _identity(params: Params) -> str:
    return json.dumps(params, sort_keys=True)
