"""Detects that a rank has stalled, for the deadlock check, and measures how much it waits, for the straggler check.

Both run on the checks' own thread.
"""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import Counter
from types import FrameType

from ...protocol.observations import Operation, Pace, Standstill
from ...system import stacks
from ..patches import torch_collectives
from . import main_thread

_STALL_SECONDS = 2.5
_LEAST_STEPS = 20
_LEAST_SAMPLES = 40
# In units of the mean step. A longer step includes an evaluation or a save, and says nothing about stragglers.
_LONGEST_USUAL_WAIT = 5
_LINES_SENT = 8


class StallWatch:
    """Reports when the main thread has stayed on one instruction for seconds, with no new collective."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._place: object = None
        self._since = time.monotonic()
        self._reported: Standstill | None = None
        self._has_ended = False
        torch_collectives.groups_begun = 0  # A failed task, or a repair, may have left the ranks' counts unequal.

    def tick(self) -> Standstill | None:
        """Sample the main thread, and return a report if it has stalled and this has not been reported yet."""
        frame, (groups, _) = main_thread.main_frame(), torch_collectives.group_uses()
        if (place := (id(frame), frame and frame.f_lasti, groups, torch_collectives.groups_begun)) != self._place:
            self._place, self._since, self._reported = place, time.monotonic(), None
        if self._has_ended or not groups or frame is None or time.monotonic() - self._since < _STALL_SECONDS:
            return None
        if torch_collectives.is_starting_call(frame) and torch_collectives.nccl_indices():
            return None  # NCCL counts a call and then waits to connect, before we have recorded it.
        awaited = () if _has_other_user_threads() else _awaited(frame)
        where = main_thread.where(frame, with_caller=True)
        if _waits_for_tensor(frame) and where.startswith("at "):
            where = f"in {_called_by_user(frame)} {where}"
        report = Standstill(
            self._rank,
            where,
            awaited[0] if len(awaited) == 1 else None,
            groups,
            torch_collectives.recent(),
            is_joining=_is_joining(frame),
            groups_begun=torch_collectives.groups_begun,
            native=awaited if len(awaited) > 1 else (),
            nccl=torch_collectives.nccl_indices(),
        )
        is_new, self._reported = report != self._reported, report
        return report if is_new else None

    def end(self) -> Standstill | None:
        """The report that this rank has finished, unless a thread of the user's may still call collectives."""
        if _has_other_user_threads():
            return None
        self._has_ended = True
        # Peers that wait in gloo's collectives need no report: they notice that this rank has gone.
        groups = torch_collectives.group_uses()[0] if torch_collectives.nccl_indices() else {}
        recent, begun = torch_collectives.recent() if groups else (), torch_collectives.groups_begun
        return Standstill(self._rank, "", None, groups, recent, has_ended=True, groups_begun=begun)


def _awaited(frame: FrameType) -> tuple[Operation, ...]:
    """The operations of which the main thread, in this frame, is waiting for one. Empty if that is not certain."""
    if making := torch_collectives.group_being_made:
        return (making,)
    if frame.f_code.co_filename == torch_collectives.__file__:
        return tuple(filter(None, [torch_collectives.awaited]))
    is_waiting = main_thread.is_native_wait(frame.f_code) or _waits_for_tensor(frame)
    return torch_collectives.newest_native() if is_waiting else ()


def _waits_for_tensor(frame: FrameType) -> bool:
    """Whether this frame waits for the result of a functional collective, which is what DTensors use."""
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    return any(each.co_name == "wait_tensor" and "/torch/distributed/" in each.co_filename for each in codes)


def _called_by_user(frame: FrameType) -> str:
    """The name of the function that the user's innermost frame has called."""
    while frame.f_back is not None and not stacks.is_users_file(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_name if frame.f_code.co_name[0] not in "_<" else "a DTensor's collective"


def _is_joining(frame: FrameType) -> bool:
    """Whether this frame is inside DDP's `join()`."""
    return any(each.f_code.co_filename.endswith("algorithms/join.py") for each, _ in traceback.walk_stack(frame))


def _has_other_user_threads() -> bool:
    """Whether another thread runs the user's code, or will, and so might yet make the call that is missing."""
    others = {ident: frame for ident, frame in sys._current_frames().items() if ident != threading.main_thread().ident}
    for top in others.values():
        frame: FrameType | None = top
        while frame is not None:
            if stacks.is_users_file(frame.f_code.co_filename):
                return True
            frame = frame.f_back
    return any(isinstance(thread, threading.Timer) for thread in threading.enumerate())


class PaceWatch:
    """Samples the main thread over many optimizer steps, to find how much of the time it waits for other ranks."""

    def __init__(self, rank: int) -> None:
        self.steps = self.summaries = 0
        self._rank = rank
        self._seen_at = 0  # The step that the samples in `_current` are from.
        self._current: list[main_thread.ThreadSample] = []
        self._by_step: list[list[main_thread.ThreadSample]] = []
        self._first_step = 1

    def tick(self) -> None:
        if self.steps != self._seen_at:
            self._by_step += [self._current] if self._current else []
            self._seen_at, self._current = self.steps, []
        if self.steps and len(self._current) < 100_000:
            self._current.append(main_thread.sample())

    def take(self) -> Pace | None:
        """Summarise the steps since the last summary. Returns None until there are enough."""
        steps, total = self._seen_at - self._first_step, sum(map(len, self._by_step))
        if steps < _LEAST_STEPS or total < _LEAST_SAMPLES:
            return None
        usual = [
            sample
            for step in self._by_step
            if len(step) <= max(2, _LONGEST_USUAL_WAIT * total / steps)
            for sample in step
        ]
        if len(usual) < _LEAST_SAMPLES:
            return None
        self._by_step, self._first_step = [], self._seen_at
        self.summaries += 1
        lines = Counter(sample.location for sample in usual if sample.kind != "waiting")
        shares = {line: count / len(usual) for line, count in lines.most_common(_LINES_SENT)}
        return Pace(self._rank, 1 - lines.total() / len(usual), shares)
