"""Decides, in the same way on every rank, between which two iterations of a loop a checkpoint is taken."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from ...torch_internals import core
from ..groups.peers import PeerGone, Peers
from ..patches import torch_optimizers
from ..uplink import current
from .saver import Saver, warn_of_long_wait
from .state import parameters_of

_LOOK_INTERVAL = 0.1
_HOLD_PAUSE = 0.0005
_MOST_ITERATIONS_ACCUMULATED = 1024
_IMPROVEMENTS_POSTED = 64


class SaveRequests:
    """Turns one rank's wish to save into an order for all ranks to save at the same boundary between iterations.

    An iteration costs no communication. When any rank asks, a thread on each holds its loop at the next boundary,
    until all have said how far they are. The boundary that the furthest has yet to reach is chosen.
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


# Counts that grow as training goes on: autograd's nodes, the steps of an optimizer that is the only one, and each
# optimizer's steps. A compiled step calls no hook, so writes to a parameter count in the last too.
Progress = tuple[int, int, dict[int, int] | None]


class AccumulationWatch:
    """Tells whether gradients are waiting for an optimizer step. A checkpoint would lose them, so it waits too."""

    def __init__(self) -> None:
        self._waiting_iterations = self._lone_steps = 0
        self._was_usual = False
        self._steps = Counter[int]()
        self._parameters: dict[int, Any] = {}  # One that each optimizer trains.
        self._applied: dict[int, object] = {}  # Its gradient's mark after that optimizer's last iteration with a step.
        torch_optimizers.install()
        torch_optimizers.listeners.append(self)

    @property
    def is_accumulating(self) -> bool:
        return 0 < self._waiting_iterations < _MOST_ITERATIONS_ACCUMULATED

    def watch(self, optimizers: list[Any]) -> None:
        self._was_usual = False
        self._parameters = {
            _key(optimizer): ([each for each in parameters if each.requires_grad] or parameters)[-1]
            for optimizer in optimizers
            if (parameters := parameters_of(optimizer))
        }

    def before_step(self, _: object) -> None:
        pass

    def after_step(self, optimizer: Any) -> None:
        self._steps[key := _key(optimizer)] += 1
        if len(self._parameters) == 1 and key in self._parameters:  # Also after the inner loop, for what is left.
            self._waiting_iterations, self._lone_steps = 0, self._lone_steps + 1

    def progress(self) -> Progress:
        """After an iteration whose step was seen, this leaves out the writes, which take most of its time."""
        return core.autograd_node_count(), self._lone_steps, None if self._was_usual else self._count_steps()

    def _count_steps(self) -> dict[int, int]:
        return {key: self._steps[key] + _count_writes(each) for key, each in self._parameters.items()}

    def has_stepped_since(self, before: Progress) -> bool:
        return before[1] != self._lone_steps or before[2] not in (None, self._count_steps())

    def end_iteration(self, before: Progress) -> None:
        nodes, lone_steps, steps = before
        self._was_usual = lone_steps != self._lone_steps
        if self._was_usual or not self._parameters:
            return
        idle = [key for key, count in self._count_steps().items() if steps is None or steps.get(key) == count]
        if len(idle) == len(self._parameters):
            self._waiting_iterations += core.autograd_node_count() != nodes
            return
        is_waiting = False
        for key, parameter in self._parameters.items() if len(self._parameters) > 1 else ():
            mark = None if (grad := parameter.grad) is None else (id(grad), _count_writes(grad))
            is_waiting = is_waiting or (key in idle and mark not in (None, self._applied.get(key)))
            self._applied[key] = self._applied.get(key) if key in idle else mark
        self._waiting_iterations = self._waiting_iterations + 1 if is_waiting else 0

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            torch_optimizers.listeners.remove(self)


def _key(optimizer: Any) -> int:
    """Identifies an optimizer, and any wrapper around it."""
    return next((id(group["params"][0]) for group in optimizer.param_groups if group["params"]), 0)


def _count_writes(tensor: Any) -> int:
    try:
        return core.write_count(tensor)
    except (RuntimeError, ValueError):  # A lazy module's, before its first forward pass.
        return 0


class ScoreWatch:
    """Has a checkpoint taken as soon as rank 0 reports a new best value, so that it holds the weights that earned it.

    Rank 0 posts how far it is at each boundary, and the other ranks do not pass it.
    """

    def __init__(self, peers: Peers, saver: Saver, *, maximize: bool) -> None:
        self._peers, self._saver, self._sign = peers, saver, -1 if maximize else 1
        self._best: float | None = None
        self._score: float | None = None
        self._has_improved = False
        self._posted: tuple[int, tuple[int, ...]] = (0, ())  # Rank 0's boundary, and those with a new best value.

    def pass_boundary(self, boundary: int) -> bool:
        """Return whether a new best value waits for its checkpoint."""
        if self._peers.rank == 0:
            score, improvements = current.take_score(), self._posted[1]
            self._score = self._score if score is None else score
            if not (self._saver.is_busy or self._has_improved):  # The best one's save may have failed.
                self._best = self._saver.best_score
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

    def begin_iteration(self) -> None:
        """Forget a score that no checkpoint has taken, since the weights will change."""
        if not self._has_improved:
            self._score = None

    def take(self) -> float | None:
        """The score of a checkpoint that is taken now."""
        latest = current.take_score()
        score, self._score, self._has_improved = self._score if latest is None else latest, None, False
        return score
