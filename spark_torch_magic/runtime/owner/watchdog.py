"""Kills an agent that does not stop in time, such as one that is stuck or suspended."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Sequence

from ..system import log, processes

_TICK = 0.25
_AGENT_MARGIN = 1.5
_KEEPER_MARGIN = 5.0  # It may have a large folder to remove.


class Watchdog:
    """Kills an agent and its ranks if they are silent past the deadline, and later their keeper too.

    `identities` are those of the keeper and the agent. `has_unread_events` tells a slow owner from a silent agent. The
    thread starts at once, since none can be started while the kernel exits.
    """

    def __init__(self, identities: Sequence[str], has_unread_events: Callable[[], bool]) -> None:
        self.heard_at = 0.0
        self._identities = identities
        self._has_unread_events = has_unread_events
        self._deadline = math.inf
        self._is_paused = self._is_closing = False
        self._closed, self._is_needed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def expect_end(self, seconds: float) -> None:
        """Set a deadline for the agent's `Ended`, and resume the agent and keeper in case they are suspended."""
        if not self._is_paused:
            self._deadline = min(self._deadline, time.monotonic() + seconds)
            self._is_needed.set()
        processes.send_signal(self._running(self._identities), signal.SIGCONT)

    def pause(self) -> None:
        """Forget the deadline, and set no other before `expect_exit`."""
        self._deadline, self._is_paused = math.inf, True

    def expect_exit(self) -> None:
        """Expect the agent and the keeper to exit now, even if the agent has sent events that nobody has read."""
        self._is_paused, self._is_closing = False, True
        self.expect_end(0)

    def close(self) -> None:
        self._closed.set()
        self._is_needed.set()
        self._thread.join()

    def _watch(self) -> None:
        while self._is_needed.wait() and not self._closed.wait(_TICK):
            if time.monotonic() > self._deadline and not self._is_closing and self._has_unread_events():
                self.heard_at = time.monotonic()
            late = time.monotonic() - max(self._deadline, self.heard_at)
            if late > _AGENT_MARGIN and not self._is_paused:
                log.debug("the agent is past its deadline")
                below = [pid for root in self._running(self._identities) for pid in processes.descendants(root)]
                overdue = self._running(self._identities if late > _KEEPER_MARGIN else self._identities[1:])
                processes.send_signal([*below, *overdue], signal.SIGKILL)
                processes.send_signal(self._running(self._identities), signal.SIGCONT)

    @staticmethod
    def _running(identities: Sequence[str]) -> list[int]:
        return [int(each.partition("-")[0]) for each in identities if processes.is_running(each)]
