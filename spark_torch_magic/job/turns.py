"""Which of this kernel's jobs a job has to wait for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ..placement.gang import Placement
from ..runtime.protocol.messages import Phase
from .state import JobState


@dataclass(eq=False)
class Turn:
    """One job's claim on devices, task slots and a checkpoint folder, from its start until its ranks are gone."""

    state: JobState
    placement: Placement
    checkpoints: Path | None
    holds_slots: bool = False

    def take(self) -> None:
        _turns.append(self)

    def give_up(self) -> None:
        if self in _turns:
            _turns.remove(self)

    def obstacle(self) -> tuple[Phase, int] | None:
        """Return the phase to wait in and the job to wait for, or None if this one may launch."""
        turns = _turns.copy()
        for other in reversed(turns[: turns.index(self)]):
            # A failed job's ranks may be using their grace period.
            shares_gpus = not set(other.placement.plan.gpus).isdisjoint(self.placement.plan.gpus)
            if other.state.done and (shares_gpus or (self.checkpoints and other.checkpoints == self.checkpoints)):
                return Phase.WAITING_FOR_ANOTHER_JOB, other.state.id
            # Spark would start whichever stage it came to first. One that is stalled may never fit.
            if self._is_rival(other) and not (other.holds_slots or other.state.stall or other.state.done):
                return Phase.WAITING_FOR_SLOTS, other.state.id
        return None

    def slot_holders(self) -> tuple[int, ...]:
        return tuple(other.state.id for other in _turns.copy() if self._is_rival(other) and other.holds_slots)

    def _is_rival(self, other: Turn) -> bool:
        return (
            other is not self
            and self.placement.cluster is not None
            and other.placement.cluster == self.placement.cluster
        )


_turns: list[Turn] = []  # In order of their start.
os.register_at_fork(after_in_child=_turns.clear)
