"""Sizes a gang for `-n MIN:MAX`, by the room that Spark has for it.

Classic Spark counts its slots. Connect cannot, and refuses a barrier stage that is too large only after ten minutes.
Nor can dynamic allocation. There the gang submits its most tasks as ordinary ones, and counts those that dial in.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from ...runtime.protocol.plan import Plan
from ...settings import Settings
from .session import Session

# How long after the last task's arrival no other is expected: the time for a Python worker to start, or an executor.
_WORKER_PATIENCE = 5.0
_EXECUTOR_PATIENCE = 30.0
_RECOUNT_INTERVAL = 1.0


class Sizing:
    """Finds the plan for one gang. `taken` gives the slots that the kernel's other jobs and kept ranks hold."""

    def __init__(
        self, largest: Plan, session: Session, profile: Any, settings: Settings, taken: Callable[[], int]
    ) -> None:
        self._largest, self._session, self._profile, self._taken = largest, session, profile, taken
        self._most_wait = settings.startup_timeout / 2  # A job with enough room must not time out hoping for more.
        self._patience = _EXECUTOR_PATIENCE if session.is_elastic() else _WORKER_PATIENCE
        self._began_at = self._counted_at = time.monotonic()
        self._arrived, self._first_at, self._last_at = 0, math.inf, math.inf

    def free_slots(self) -> int | None:
        slots = self._session.slots(self._profile)
        return None if slots is None else max(0, slots - self._taken())

    def may_grow(self) -> bool:
        """Whether a new session's executors are still registering, and the job could use more of them."""
        is_short = (self._session.slots(self._profile) or 0) < self._largest.nodes
        return is_short and time.monotonic() < self._began_at + self._most_wait and self._session.may_be_registering()

    def first_plan(self) -> Plan:
        """The plan to submit now. If the slots cannot be counted, it is the largest."""
        self._arrived, self._first_at, self._last_at = 0, math.inf, math.inf
        return self._largest.within(self.free_slots() if self._largest.is_barrier else None)

    def smaller_plan(self, plan: Plan, arrived: int) -> Plan | None:
        """The plan to submit instead, if this one's stage will not fill. Call often, with its tasks that have come."""
        now = time.monotonic()
        if plan.is_barrier:  # An executor that had died may have been listed, or another job may have restarted.
            if now < self._counted_at + _RECOUNT_INTERVAL:
                return None
            self._counted_at, smaller = now, self._largest.within(self.free_slots())
            return smaller if smaller.nodes < plan.nodes else None
        if arrived != self._arrived:
            self._arrived, self._first_at, self._last_at = arrived, min(self._first_at, now), now
        has_settled = now > min(self._last_at + self._patience, self._first_at + self._most_wait)
        if not (has_settled and plan.smallest.nodes <= arrived < plan.nodes):
            return None
        self._arrived, self._first_at, self._last_at = 0, math.inf, math.inf
        return self._largest.within(arrived)
