"""Decides, in the same way on every rank, between which two turns of a loop a checkpoint is taken."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ...torch_internals import core
from ..groups.peers import PeerGone, Peers
from ..patches import torch_optimizers
from ..uplink import current, uplink
from .state import parameters_of

_LOOK_INTERVAL = 0.1
_HOLD_PAUSE = 0.0005
_MOST_TURNS_ACCUMULATED = 1024
_IMPROVEMENTS_POSTED = 64
_LONG_WAIT = 60.0


def warn_of_long_wait(rank: int, seconds: float) -> None:
    if seconds > _LONG_WAIT:
        uplink.notify_once(
            f"resumable has waited a minute for rank {rank}. Every rank must run the loop, and take the same turns."
        )


class SaveRequests:
    """Turns one rank's wish to save into an order for all ranks to save at the same boundary between turns.

    A turn costs no communication. When any rank asks, a thread on each holds its loop at the next boundary, until all
    have said how far they are. The boundary that the furthest has yet to reach is chosen.
    """

    def __init__(self, peers: Peers, look_around: Callable[[], None]) -> None:
        self.boundaries = 0
        self._peers, self._look_around = peers, look_around
        self._orders: deque[tuple[int, set[str]]] = deque()
        self._asked: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # A signal handler may use it.
        self._is_held = False
        self._thread = threading.Thread(target=self._serve, name="save requests", daemon=True)
        self._thread.start()

    def ask(self, reason: str) -> None:
        self._asked.put(reason)

    def pass_boundary(self) -> bool:
        """Count a boundary, and return whether a save has been ordered for it or for an earlier one."""
        self.boundaries += 1
        while self._is_held:
            time.sleep(_HOLD_PAUSE)
        return bool(self._orders) and self._orders[0][0] <= self.boundaries

    def take_reasons(self) -> set[str]:
        """Remove the orders that are due, and return why they were asked for."""
        reasons = set[str]()
        while self._orders and self._orders[0][0] <= self.boundaries:
            reasons |= self._orders.popleft()[1]
        return reasons

    def close(self) -> None:
        self._asked.put(None)

    def _serve(self) -> None:
        peers, number = self._peers, 0
        while True:
            reason: str | None = ""
            with contextlib.suppress(queue.Empty):
                reason = self._asked.get(timeout=_LOOK_INTERVAL)
            if reason is None:
                return
            self._look_around()
            try:
                if reason:
                    peers.post(f"asked/{number}", True)
                if reason or peers.peek(f"asked/{number}"):
                    number += 1
                    self._agree(reason)
            except PeerGone:
                continue  # No checkpoint can be complete any more, but a stop may still have to be given up.
            finally:
                self._is_held = False

    def _agree(self, reason: str) -> None:
        # First without holding the loop, since the other threads may take a while to notice.
        reasons = self._peers.agree("reasons", reason, while_waiting=lambda *_: self._look_around())
        self._is_held = True
        reached = self._peers.agree("boundaries", self.boundaries, while_waiting=lambda *_: self._look_around())
        self._orders.append((max(reached) + 1, set(reasons)))


class AccumulationWatch:
    """Tells whether gradients are waiting for an optimizer step. A checkpoint would lose them, so it waits too."""

    def __init__(self) -> None:
        self._turns_without_step = self._nodes = self._writes = 0
        self._has_stepped = False
        self._parameters: list[Any] = []
        torch_optimizers.install()
        torch_optimizers.listeners.append(self)

    @property
    def is_accumulating(self) -> bool:
        return 0 < self._turns_without_step < _MOST_TURNS_ACCUMULATED

    def watch(self, optimizers: list[Any]) -> None:
        trainable = ([each for each in parameters_of(optimizer) if each.requires_grad] for optimizer in optimizers)
        self._parameters = [each[-1] for each in trainable if each]

    def before_step(self, _: object) -> None:
        pass

    def after_step(self, _: object) -> None:
        self._has_stepped, self._turns_without_step = True, 0

    def begin_turn(self) -> None:
        self._has_stepped, self._nodes, self._writes = False, core.autograd_node_count(), self._count_writes()

    def end_turn(self) -> None:
        if self._has_stepped or not self._parameters:
            return
        if self._count_writes() != self._writes:  # A compiled step calls no hook.
            self._turns_without_step = 0
        elif core.autograd_node_count() != self._nodes:
            self._turns_without_step += 1

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            torch_optimizers.listeners.remove(self)

    def _count_writes(self) -> int:
        return sum(map(core.write_count, self._parameters))


class ScoreWatch:
    """Has a checkpoint taken as soon as rank 0 reports a new best value, so that it holds the weights that earned it.

    Rank 0 posts how far it is at each boundary, and the other ranks do not pass it.
    """

    def __init__(self, peers: Peers, best: float | None, *, maximize: bool) -> None:
        self._peers, self._sign, self._best = peers, -1 if maximize else 1, best
        self._score: float | None = None
        self._has_improved = False
        self._posted: tuple[int, tuple[int, ...]] = (0, ())  # Rank 0's boundary, and those with a new best value.

    def pass_boundary(self, boundary: int) -> bool:
        """Return whether a new best value waits for its checkpoint."""
        if self._peers.rank == 0:
            score, improvements = current.take_score(), self._posted[1]
            self._score = self._score if score is None else score
            if score is not None and (self._best is None or self._sign * score < self._sign * self._best):
                self._best, improvements = score, (*improvements[-_IMPROVEMENTS_POSTED:], boundary)
            self._posted = boundary, improvements
            self._peers.post("progress", self._posted)
        elif self._posted[0] < boundary:

            def look() -> Any:
                return posted if (posted := self._peers.peek("progress")) and posted[0] >= boundary else None

            with contextlib.suppress(PeerGone):  # The cause will be told by whatever has ended rank 0's loop.
                self._posted = self._peers.wait_for(look, 0, warn_of_long_wait)
        self._has_improved = self._has_improved or boundary in self._posted[1]
        return self._has_improved

    def begin_turn(self) -> None:
        """Forget a score that no checkpoint has taken, since the weights will change."""
        if not self._has_improved:
            self._score = None

    def take(self) -> float | None:
        """The score of a checkpoint that is taken now."""
        latest = current.take_score()
        score, self._score, self._has_improved = self._score if latest is None else latest, None, False
        return score
