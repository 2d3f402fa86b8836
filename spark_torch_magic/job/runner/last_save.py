"""Holds back a stop while the ranks' `resumable` loops save a last checkpoint."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...runtime.protocol.control import LoopStage, SaveAndStop, Stage, Why
from ...runtime.protocol.messages import Control
from ..record.job_record import JobRecord

# How long the stop waits for a rank, by its stage. Ranks give up sooner by themselves, unless they cannot answer.
_PATIENCE: dict[Stage, float] = {"running": 2.0, "stopping": 20.0, "saving": 600.0, "over": 0.0}
_WAITING = "Saving a last checkpoint, where this turn of the loop ends. Interrupt twice to stop without it."


class LastSave:
    """Follows one attempt's loops. `send` reaches its ranks."""

    def __init__(self, send: Callable[[Control], None], record: JobRecord) -> None:
        self._send, self._record = send, record
        self._stages: dict[int, Stage] = {}
        self._asked_at: float | None = None

    def hear(self, news: LoopStage) -> None:
        if self._asked_at is None or self._stages.get(news.rank, "over") != "over":  # Not for a loop that begins later.
            self._stages[news.rank] = news.stage

    def is_awaited(self, task: int, why: Why) -> bool:
        """Whether the stop must still wait. The first call asks the ranks to save, if they are in a loop."""
        if why == "peer":
            return False
        now = time.monotonic()
        if self._asked_at is None:
            self._asked_at = now
            if set(self._stages.values()) - {"over"}:
                self._send(SaveAndStop(task, why))
        is_awaited = any(now < self._asked_at + _PATIENCE[stage] for stage in self._stages.values())
        if is_awaited or self._record.stall == _WAITING:
            self._record.stall = _WAITING if is_awaited else ""
        return is_awaited
