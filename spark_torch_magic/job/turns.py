"""Which of this kernel's jobs a job has to wait for, and which kept ranks are in its way."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import LaunchError
from ..placement.gang import Placement
from ..runtime.protocol.messages import Phase
from .state import JobState

# The places of kept ranks, by their label.
holders: dict[str, Placement] = {}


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
        earlier = turns[: turns.index(self)][::-1]
        if ahead := next((other for other in earlier if other.placement is self.placement), None):
            return Phase.QUEUED, ahead.state.id
        for other in earlier if self.state.kept_as not in holders else ():
            # A failed job's ranks may be using their grace period.
            shares_gpus = not set(other.placement.plan.gpus).isdisjoint(self.placement.plan.gpus)
            if other.state.done and (shares_gpus or (self.checkpoints and other.checkpoints == self.checkpoints)):
                return Phase.WAITING_FOR_ANOTHER_JOB, other.state.id
            # Spark would start whichever stage it came to first. One that is stalled may never fit.
            # Ordinary tasks take slots one by one, so two gangs that gathered at once could starve each other.
            may_never_fit = other.state.stall and other.placement.plan.is_barrier
            is_waiting = not (other.holds_slots or may_never_fit or other.state.done)
            if self._is_rival(other) and is_waiting and other.state.phase is not Phase.QUEUED:
                return Phase.WAITING_FOR_SLOTS, other.state.id
        return None

    def slot_holders(self) -> tuple[int, ...]:
        """The jobs that will give back slots as they end, which those on kept ranks do not."""
        rivals = (other for other in _turns.copy() if self._is_rival(other) and not other.state.kept_as)
        return tuple(other.state.id for other in rivals if other.holds_slots)

    def kept_slots(self) -> str:
        """Name the kept ranks that hold slots which this job may be waiting for, and how to stop them."""
        held = _on_cluster(self.placement.cluster)
        held.pop(self.state.kept_as, None)
        return _holding(held, f"{_slots_of(held)} of Spark's task slots") if held else ""

    def _is_rival(self, other: Turn) -> bool:
        return (
            other is not self
            and self.placement.cluster is not None
            and other.placement.cluster == self.placement.cluster
        )


def check_kept_ranks(placement: Placement, data_cluster: object) -> list[str]:
    """Refuse new ranks or a `--data` query that kept ranks leave no slots for. Returns notices where they may."""
    plan, notices = placement.plan, []
    sharing = {label: each for label, each in holders.copy().items() if not set(each.plan.gpus).isdisjoint(plan.gpus)}
    if sharing:
        notices.append(_holding(sharing, "memory on this job's GPUs"))
    if held := _on_cluster(placement.cluster or data_cluster):
        taken, slots = _slots_of(held), next(iter(held.values())).slots()
        what, needed = (
            (f"This job needs {plan.nodes}", plan.nodes) if plan.on_spark else ("The --data query needs one", 1)
        )
        if slots is not None and slots - taken < needed:
            raise LaunchError(f"{what} of Spark's task slots, and there are {slots}. {_holding(held, str(taken))}")
        if slots is None and not plan.on_spark:
            notices.append(_holding(held, f"{taken} of Spark's task slots, which the --data query may wait for"))
    return notices


def check_one_slot(cluster: object, who: str) -> list[str]:
    """Refuse a query that kept ranks leave no slot for. Returns a notice where they may."""
    if held := _on_cluster(cluster):
        taken, slots = _slots_of(held), next(iter(held.values())).slots()
        if slots is not None and slots <= taken:
            raise LaunchError(
                f"{who} needs one of Spark's task slots, and there are {slots}. {_holding(held, str(taken))}"
            )
        if slots is None:
            return [_holding(held, f"{taken} of Spark's task slots, which {who} may wait for")]
    return []


def fills_cluster(placement: Placement) -> bool:
    """Whether these ranks, with those kept already, leave Spark no slot."""
    taken = _slots_of(_on_cluster(placement.cluster))
    return (slots := placement.slots()) is not None and taken + placement.plan.nodes >= slots


def _on_cluster(cluster: object) -> dict[str, Placement]:
    return {label: each for label, each in holders.copy().items() if cluster is not None and each.cluster == cluster}


def _slots_of(held: dict[str, Placement]) -> int:
    return sum(each.plan.nodes for each in held.values())


def _holding(held: dict[str, Placement], what: str) -> str:
    stop = " and ".join(f"`%torch_ranks stop {label}`" for label in held)
    return f"The kept ranks `{'` and `'.join(held)}` hold {what}. To end them, run {stop}, or close() what keep() gave."


_turns: list[Turn] = []  # In order of their start.
os.register_at_fork(after_in_child=_turns.clear)
os.register_at_fork(after_in_child=holders.clear)
