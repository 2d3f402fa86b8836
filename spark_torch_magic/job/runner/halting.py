"""Stops a task without ending its ranks: lets them end an iteration, and interrupts those that are late."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection

from ...runtime.protocol.control import AskPosition, Halt, Position, Why
from ...runtime.protocol.messages import Control
from .last_save import LastSave

_STEP_TIMES_TO_WAIT = 3
_LOOK_INTERVAL = 0.1
_LONGEST_WAIT_TO_CANCEL = 2.0
# After one rank's error, the others get this long to raise the same one. Then no connection has to be cut.
_TIME_TO_FAIL_ALIKE = 0.15


class Halting:
    """The kernel's side of one such stop. The job's thread fills in the ranks' answers, and calls `tick`."""

    def __init__(
        self, send: Callable[[Control], None], task: int, ranks: int, grace: float, last_save: LastSave
    ) -> None:
        self.why: Why | None = None
        self.positions: dict[int, Position] = {}
        self.started: set[int] = set()
        self.ended: set[int] = set()
        self.due_at = math.inf  # When the ranks are, or were, told to stop where they are.
        self._send = send
        self._task = task
        self._ranks = frozenset(range(ranks))
        self._grace = grace
        self._last_save = last_save
        self.waits_for_save = False
        self._asked_at = math.inf
        self._awaited: set[int] | None = None
        self._has_interrupted = False
        self._looking_since, self._next_look = math.inf, 0.0
        self._last_answers: dict[int, Position] | None = None

    @property
    def unset(self) -> set[str]:
        """The wanted names that some rank has not set."""
        return {name for each in self.positions.values() for name in each.unset}

    @property
    def running(self) -> frozenset[int]:
        return self._ranks - self.ended

    def resize(self, ranks: int) -> None:
        self._ranks = frozenset(range(ranks))

    def begin(self, why: Why) -> None:
        """Start stopping the ranks. A cancel or a failure takes the place of a Stop & keep that is under way."""
        if self.why is None:
            self.why = why
        elif self.why == "keep" and why != "keep":
            self.why, self._has_interrupted = why, False
            if self._asked_at < math.inf:
                self._awaited, self.due_at = set(), time.monotonic()

    def has_something_to_keep(self, wanted: Collection[str]) -> bool | None:
        """Whether Stop & keep would bind any of these names. It is None until that is known: ask on each tick.

        A name that is set a moment later counts too.
        """
        now = time.monotonic()
        if not wanted or not self.running:
            return True
        if not self.running <= self.started:
            return None
        if self._looking_since == math.inf:
            self._looking_since, self._last_answers = now, None
        if self._last_answers is not None:
            # Only when all have answered, or questions would pile up for a rank that holds the GIL.
            if any(self.positions.get(rank) is self._last_answers.get(rank) for rank in self.running):
                return None
            if (has_any := not self.unset >= set(wanted)) or now > self._looking_since + self._grace / 2:
                self._looking_since = math.inf
                return has_any
        if now >= self._next_look:
            self._next_look, self._last_answers = now + _LOOK_INTERVAL, dict(self.positions)
            self._send(AskPosition(self._task))
        return None

    def tick(self) -> None:
        now = time.monotonic()
        if self.why is None or not self.running or not self.running <= self.started:
            return
        if self._asked_at == math.inf:
            self.waits_for_save = self._last_save.is_awaited(self._task, self.why)
            if self.waits_for_save:
                return
            self._asked_at = self.due_at = now
            self._send(AskPosition(self._task, self.why))
        if self._awaited is None and all(
            each in self.positions and self.positions[each].expects_halt for each in self.running
        ):
            self._choose_step(self.why, now)
        if self._awaited is None or self._has_interrupted:
            return
        may_fail_alike = self.why == "peer" and now < self._asked_at + _TIME_TO_FAIL_ALIKE
        if (now >= self.due_at or self._awaited <= self.ended) and not may_fail_alike:
            self._has_interrupted, self.due_at = True, now
            self._send(Halt(self._task, self.why, None))

    def _choose_step(self, why: Why, now: float) -> None:
        positions = self.positions.values()
        step, pace = max(each.steps for each in positions), max(each.pace for each in positions)
        patience = _STEP_TIMES_TO_WAIT * pace + _TIME_TO_FAIL_ALIKE - min(each.since_step for each in positions)
        if is_in_loop := not self.ended and any(each.is_in_loop for each in positions):
            patience = max(patience, _LONGEST_WAIT_TO_CANCEL)
        patience = max(patience, self._grace / 2) if why == "keep" else min(patience, _LONGEST_WAIT_TO_CANCEL)
        if (step or is_in_loop) and not self.ended:
            step = max(each.next_stop for each in positions)  # No rank gets past it, since each waits at its own.
        self._awaited = {rank for rank in self.running if self.positions[rank].next_stop <= step}
        if self.ended and self._awaited:
            patience = max(patience, _TIME_TO_FAIL_ALIKE + pace)
        self.due_at = now + patience
        if step:
            self._send(Halt(self._task, why, step))
