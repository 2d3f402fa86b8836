"""Holds back a stop while the ranks' `resumable` loops save a last checkpoint."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from ...runtime.protocol.control import LoopStage, SaveAndStop, Stage, Why
from ...runtime.protocol.messages import Control
from ..record.job_record import JobRecord

# How long the stop waits for a rank's next word, by its stage. Ranks that can answer give up sooner by themselves.
_PATIENCE: dict[Stage, float] = {"running": 2.0, "stopping": 20.0, "saving": 600.0, "over": 0.0}
# A checkpoint needs every rank, so once one is done, the rest soon are too, or never will be.
_PATIENCE_WITH_THE_REST = 3.0
_WAITING = "Saving a last checkpoint, where this iteration of the loop ends."
_NO_ANSWER = "The ranks did not answer in time, so they were stopped without waiting for a last checkpoint."


class LastSave:
    """Follows one attempt's loops. `send` reaches its ranks."""

    def __init__(self, send: Callable[[Control], None], record: JobRecord) -> None:
        self._send, self._record = send, record
        self._stages: dict[int, Stage] = {}
        # The ranks with a save under way. On Spark their answers may be queued behind its file.
        self._writing: set[int] = set()
        self._heard_at: dict[int, float] = {}
        self._asked_at = self._ends_at = math.inf

    @property
    def has_loop(self) -> bool:
        return any(stage != "over" for stage in self._stages.copy().values())

    def hear(self, news: LoopStage) -> None:
        self._heard_at[news.rank] = time.monotonic()
        if news.stage in ("writing", "written"):
            (self._writing.add if news.stage == "writing" else self._writing.discard)(news.rank)
        elif self._asked_at == math.inf or self._stages.get(news.rank, "over") != "over":  # Not for a later loop.
            self._stages[news.rank] = news.stage

    def is_awaited(self, task: int, why: Why) -> bool:
        """Whether the stop must still wait. The first call asks the ranks to save, if they are in a loop."""
        if why == "peer":
            return False
        now = time.monotonic()
        if self._asked_at == math.inf:
            self._asked_at = now
            if self.has_loop:
                self._send(SaveAndStop(task, why))
        waited_for = [now < self._deadline(rank) for rank in self._stages]
        if not all(waited_for):
            self._ends_at = min(self._ends_at, now + _PATIENCE_WITH_THE_REST)
        is_awaited = any(waited_for) and now < self._ends_at
        if is_awaited or self._record.stall == _WAITING:
            self._record.stall = _WAITING if is_awaited else ""
        if not is_awaited and self._stages and self._stages.get(0) != "over":  # Otherwise rank 0 has said how it went.
            self._record.notify(_NO_ANSWER)
        return is_awaited

    def _deadline(self, rank: int) -> float:
        stage = self._stages[rank]
        patience = _PATIENCE["saving" if rank in self._writing and stage != "over" else stage]
        return max(self._asked_at, self._heard_at[rank]) + patience
