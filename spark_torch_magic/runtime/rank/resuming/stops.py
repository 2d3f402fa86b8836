"""Has a last checkpoint saved when a loop is told to stop: by Cancel, by Stop & keep, or by SIGTERM."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from typing import Any

from ...protocol.control import LoopStage, Stage
from ..groups.peers import Peers
from ..uplink import current, uplink
from .saver import Saver
from .timing import SaveRequests

# A stop waits for the iteration to end for twice as long as the longest iteration so far, within these limits.
_SHORTEST_WAIT, _LONGEST_WAIT = 2.0, 15.0
_OUTAGE_PATIENCE = 10.0
_TIME_FOR_SIGTERM = 1.0


class StopHandler:
    """Asks for saves: when `interval` has passed, and for a stop, which it holds back until that save is complete."""

    def __init__(self, peers: Peers, saver: Saver) -> None:
        self.interval = math.inf
        self.was_terminated = False  # If the loop still goes on, the user has a SIGTERM handler.
        self._rank, self._saver = peers.rank, saver
        self._stage: Stage = "running"
        self._passed_at = time.monotonic()
        self._last_iteration = self._longest_iteration = 0.0
        self._gives_up_at = math.inf
        self._asked_after = -math.inf  # When the save began that the timer has last asked to follow.
        self._has_sigterm = False
        self._handler_before: Any = None
        self.requests = SaveRequests(peers, self._look_around)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            self._handler_before = signal.signal(signal.SIGTERM, self._on_sigterm)
        self.announce("running")

    def announce(self, stage: Stage) -> None:
        """Tell the kernel, which holds back a stop until the stage is "over"."""
        self._stage = stage
        if uplink.current is not None:
            uplink.current.post(LoopStage(self._rank, stage))

    def note_chance_to_save(self) -> None:
        now = time.monotonic()
        self._last_iteration, self._passed_at = now - self._passed_at, now
        self._longest_iteration = max(self._longest_iteration, self._last_iteration)

    def stop(self, why: str) -> None:
        """Ask for a last checkpoint. Any thread may call this, and so may a signal handler."""
        if why == "peer":
            # No checkpoint can be completed. Our handler could not run while the main thread waits in a collective.
            if self._handler_before == signal.SIG_DFL and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                os.kill(os.getpid(), signal.SIGKILL)
            self._gives_up_at = 0.0
            self._saver.abandon()
        elif self._stage == "running":
            now, patience = time.monotonic(), min(max(2 * self._longest_iteration, _SHORTEST_WAIT), _LONGEST_WAIT)
            is_hopeless = self._passed_at + self._last_iteration > now + _LONGEST_WAIT
            self.announce("stopping")
            self._gives_up_at = now if is_hopeless else now + patience
            self.requests.ask(why)
        else:
            self.announce(self._stage)
        self._saver.outage_patience = _OUTAGE_PATIENCE

    def begin_last_save(self) -> None:
        self._gives_up_at = math.inf
        self.announce("saving")

    def carry_out(self, reasons: set[str]) -> None:
        """On the main thread, between two iterations, after the last save: stop as was asked."""
        self.was_terminated, task = True, current.task
        try:
            if "cancel" in reasons and task.is_kept:
                task.stop_between_iterations("cancel")
            if "keep" in reasons:
                task.stop_between_iterations("keep")
        finally:
            self.close()
        if "cancel" in reasons:
            time.sleep(_TIME_FOR_SIGTERM)  # Rather than begin an iteration that would be lost.

    def close(self) -> None:
        """Give SIGTERM back to its earlier handler, and pass on one that has come."""
        self.restore_handler()
        self._gives_up_at = math.inf
        self.announce("over")
        if self._has_sigterm:
            self._has_sigterm = False
            signal.raise_signal(signal.SIGTERM)

    def restore_handler(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, self._handler_before)

    def _on_sigterm(self, *_: object) -> None:
        is_second, self._has_sigterm, self.was_terminated = self._has_sigterm, True, True
        if is_second or self._stage == "over":
            self.close()
        else:
            self.stop("signal")

    def _look_around(self) -> None:
        """On the requests' thread: ask for a save that is due, and give up a stop whose iteration does not end."""
        now, saver = time.monotonic(), self._saver
        is_due = not saver.is_busy and now >= saver.began_at + self.interval and self._asked_after < saver.began_at
        if is_due and self._rank == 0:
            self._asked_after = saver.began_at
            self.requests.ask("timer")
        if saver.is_busy and 0 < self._gives_up_at < now + _SHORTEST_WAIT:  # The loop may be waiting for this save.
            self._gives_up_at = now + _SHORTEST_WAIT
        if now < self._gives_up_at:
            return
        if self._rank == 0 and self._gives_up_at:
            uplink.notify_or_print(
                "The loop's iteration did not end in time, so no last checkpoint was saved. If it has an inner "
                "loop, wrap that in resumable too. " + saver.last_good
            )
        self._gives_up_at = math.inf
        self.announce("over")
        if self._has_sigterm:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
