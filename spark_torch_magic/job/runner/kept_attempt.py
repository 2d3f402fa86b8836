"""One task on kept ranks. An error or a cancel ends the task, and the ranks are then repaired for the next."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from ...errors import DistributeError
from ...placement.gang import Gang
from ...runtime.protocol import messages as m
from ...runtime.protocol.control import AskPosition, Holdings, Position, Recover
from ...runtime.protocol.messages import Phase
from ...runtime.system import stacks
from ..record.ranges import name_ranks
from . import alignment
from .attempt import Attempt, JobContext

_LOOK_INTERVAL = 0.5
_REPAIR_PATIENCE = 120.0
_STACKS_PATIENCE = 1.5
_NO_GROUP = "Some ranks had destroyed the process group, so the next cell gets a new one. Wrap your models again."


class KeptAttempt(Attempt):
    """An attempt that ends when every rank is ready for another task. If the ranks end instead, `loss` says why."""

    def __init__(self, gang: Gang, job: JobContext, *, are_new: bool) -> None:
        super().__init__(gang, job)
        self.loss = ""
        self.holdings: dict[int, Holdings] = {}
        self._are_new = are_new
        self._halted_at = self._repair_due = self._next_look = math.inf
        self._answered: set[int] = set()
        self._suspect: int | None = None
        self._found: list[m.Raised] = []

    @property
    def failure_is_overdue(self) -> bool:
        return bool(self.loss) and super().failure_is_overdue

    def gather_packages(self, is_stopped: Callable[[], bool]) -> DistributeError | None:
        if (error := super().gather_packages(is_stopped)) and self._are_new:
            self.loss = "they had not started"
        return error

    def begin(self) -> None:
        self._run(then_close=False)

    def stop(self, grace: float) -> None:
        if not grace:
            self._give_up("they were killed", 0)
        elif self._are_new and not self.started:
            self._give_up("they had not started", grace)
        else:
            self._stopping, self._halted_at = True, min(self._halted_at, time.monotonic())
            self.halting.begin("peer" if self.faults else "cancel")
            self.halting.tick()

    def step(self) -> None:
        super().step()
        if self.ended or self.loss:
            return
        while self._found:
            self._fail(self._found.pop())
        if self.halting.running:
            self._watch_deadline()
            self._look_for_blocked_rank()
        elif not (self.halting.why or self.faults):
            self.ended = True
        elif self._repair_due == math.inf:
            self._repair()
        else:
            self._watch_repair()

    def _on_event(self, event: m.Event) -> None:
        match event:
            case Holdings(rank):
                self.holdings[rank] = event
            case Position(rank):
                self._answered.add(rank)
            case m.Exited(rank, code, after_stop=False):
                self._give_up(f"rank {rank} died" if code else f"rank {rank} exited", self._settings.grace)
                if not code:  # For an ordinary job, that is a way to finish.
                    self._fail(event)
            case m.Lost(reason):
                self._give_up(reason.partition("\n")[0].rstrip("."), self._settings.grace)
            case m.Ended():
                self.loss = self.loss or "their processes ended"
        super()._on_event(event)

    def _fail(self, fault: Any) -> None:
        super()._fail(fault)
        if not self.loss:  # Also for a lost peer, since no agent stops the others here.
            self.stop(self._settings.grace or math.ulp(0))

    def _give_up(self, why: str, grace: float) -> None:
        self.loss = self.loss or why
        super().stop(grace)

    def _watch_deadline(self) -> None:
        now, halting, settings = time.monotonic(), self.halting, self._settings
        if halting.why in (None, "keep"):
            return
        self._halted_at = now if halting.waits_for_save else self._halted_at
        if now > halting.due_at + settings.grace:
            self._give_up(
                f"{name_ranks(halting.running)} did not stop within the grace period of {settings.grace:g} s, as "
                "happens in native code. For more patience, pass --grace",
                0,
            )
        elif halting.due_at == math.inf and now > self._halted_at + (
            settings.grace if self._are_new else settings.startup_timeout
        ):
            self._give_up(f"{name_ranks(halting.running - halting.started)} never began the cell", 0)

    def _look_for_blocked_rank(self) -> None:
        """Find a rank that waits for one that has finished. In an ordinary job, the other's exit would unblock it."""
        halting, now = self.halting, time.monotonic()
        if halting.why or not halting.ended or not halting.running <= halting.started:
            return
        if self._next_look == math.inf:
            self._next_look, self._answered = now + _LOOK_INTERVAL, set(halting.running)
        # Only when all have answered, or questions would pile up for a rank that holds the GIL.
        if now < self._next_look or not halting.running <= self._answered:
            return
        earlier, self._suspect = self._suspect, alignment.find_blocked_rank(halting.positions, halting.ended)
        self._next_look, self._answered = now + _LOOK_INTERVAL, set()
        if earlier is None or earlier != self._suspect:  # Twice, since a count can be off while a call is made.
            self.gang.send(AskPosition(self.task))
        else:
            threading.Thread(
                target=self._report_blocked_rank, args=(earlier,), name=f"job {self._record.id} stacks", daemon=True
            ).start()

    def _report_blocked_rank(self, rank: int) -> None:
        frames = stacks.parse_dump(self.dump_stacks(_STACKS_PATIENCE).get(rank, ""))
        where = stacks.locate(frames, self._submission.labels) or "for an async collective"
        self._found.append(m.Raised(rank, "", "", where, b"", lost_peer=True))

    def _repair(self) -> None:
        positions = self.halting.positions
        # After a collective's own error, such as a timeout, gloo has closed its connections.
        has_broken = any(isinstance(each, m.Raised) and (each.lost_peer or each.in_collective) for each in self.faults)
        groups = alignment.intact_groups(positions) if has_broken or not alignment.are_in_step(positions) else None
        if groups == () and any(position.groups for position in positions.values()):
            self._record.notify(_NO_GROUP)
        count = max(position.group_count for position in positions.values()) if groups != () else 0
        resets = bool(self.faults) or not alignment.are_between_iterations(positions)
        self.gang.send(Recover(self.task, groups, count, resets, any(each.has_trained for each in positions.values())))
        self._repair_due, self._record.stage = time.monotonic() + _REPAIR_PATIENCE, Phase.REPAIRING

    def _watch_repair(self) -> None:
        if problem := next((each.problem for each in self.surveys.values() if each.problem), ""):
            self._give_up(f"they could not be repaired: {problem.rstrip('.')}", 0)
        elif len(self.surveys) == len(self._record.ranks):
            self.ended = True
        elif time.monotonic() > self._repair_due:
            self._give_up(f"they could not be repaired within {_REPAIR_PATIENCE:g} s", 0)
