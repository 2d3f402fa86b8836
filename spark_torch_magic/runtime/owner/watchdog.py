"""Holds an agent to the deadline of a stop, without its help."""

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
    """Kills an agent and its ranks if they are silent past the deadline, and then a keeper that does not leave.

    Its thread starts at once, since none can be started while the kernel exits.
    """

    def __init__(self, helpers: Sequence[str], has_news: Callable[[], bool]) -> None:
        self.heard_at = 0.0
        self._helpers = helpers
        self._has_news = has_news
        self._deadline = math.inf
        self._is_off_duty = self._is_closing = False
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def expect_end(self, seconds: float) -> None:
        if not self._is_off_duty:
            self._deadline = min(self._deadline, time.monotonic() + seconds)
        processes.send_signal(self._running(self._helpers), signal.SIGCONT)

    def stand_down(self) -> None:
        """Forget the deadline, and set no other before `expect_exit`."""
        self._deadline, self._is_off_duty = math.inf, True

    def expect_exit(self) -> None:
        self._is_off_duty, self._is_closing = False, True
        self.expect_end(0)

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._dismissed.wait(_TICK):
            if time.monotonic() > self._deadline and not self._is_closing and self._has_news():
                self.heard_at = time.monotonic()
            late = time.monotonic() - max(self._deadline, self.heard_at)
            if late > _AGENT_MARGIN and not self._is_off_duty:
                log.debug("the agent is past its deadline")
                below = [pid for helper in self._running(self._helpers) for pid in processes.descendants(helper)]
                doomed = self._running(self._helpers if late > _KEEPER_MARGIN else self._helpers[1:])
                processes.send_signal([*below, *doomed], signal.SIGKILL)
                processes.send_signal(self._running(self._helpers), signal.SIGCONT)

    @staticmethod
    def _running(identities: Sequence[str]) -> list[int]:
        return [int(each.partition("-")[0]) for each in identities if processes.is_running(each)]
