"""Stops the user's code early by raising an exception in it, so that its `finally` blocks run and its variables stay.

The best place to stop is where an iteration of the training loop ends. If the code does not get there, a signal raises
wherever it is. If it waits in a collective, where no signal is heard, its connections are cut.
"""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

from ...protocol.control import Halt, Position, Why
from ..debugging import failure
from ..groups import disconnect
from ..patches import torch_collectives
from . import iterations
from .iterations import CallStack, LoopTracer, StepHistory

# Not SIGINT, which libraries such as Lightning set to be ignored.
HALT_SIGNAL = signal.SIGUSR2
_SIGNAL_INTERVAL = 0.05
# By the reason for the halt, the seconds that a rank gets to stop, and its `finally` blocks to use collectives, before
# its connections are cut.
_TIME_TO_STOP = {"keep": 0.5, "cancel": 0.1, "peer": 0.05}
_RAISE_AGAIN_AFTER = 1.0
_TIME_TO_END_A_STEP = 2.0
_TIME_TO_END_AN_ITERATION = 0.5  # Counted from the iteration's last optimizer step.
_STEPS_TIMED = 8
# These methods change what is traced, so a signal that comes in the middle of one is ignored.
_NOT_INTERRUPTED = ("after_step", "_on_iteration_end", "_on_signal", "_raise_here")
# The parts of a task. Stop & keep raises only during "code", and cuts no connection during "results".
Stage = Literal["code", "queued work", "results"]


class Halted(BaseException):
    """The cell was stopped: by Stop & keep, or because another rank failed."""


class TaskStopper:
    """Counts one task's optimizer steps, and stops the task when the kernel says so. The main thread runs the task."""

    def __init__(self, rank: int, *, guards_steps: bool) -> None:
        self.why: Why | None = None
        self.was_halted = self.is_cut_off = self.is_between_iterations = False
        self.last_stack: CallStack = []  # The main thread's stack when it was last recorded.
        self._rank = rank
        self._guards_steps = guards_steps
        self._steps = 0
        self._history = StepHistory()
        self._tracer = LoopTracer(self._on_iteration_end)
        self._traced_from: int | None = None  # The count of steps when the tracer was last started.
        self._has_handled_signal = threading.Event()
        self._step_intervals: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._stepped_at = time.monotonic()
        self._last_step = math.inf
        self._has_halt_order = threading.Event()
        self._stage: Stage | None = None
        self._has_ended = self.has_finished = False
        self._raised: list[BaseException] = []
        self._raised_at = -math.inf
        self._halt_at = math.inf
        self._stage_lock = threading.Lock()

    def position(self) -> Position:
        """Describe how far this rank has come, from which the kernel chooses the step at which all ranks stop."""
        self._record_stack()
        groups, group_count = torch_collectives.group_uses()
        return Position(
            rank=self._rank,
            expects_halt=self.why is not None,
            steps=(steps := self._steps),
            pace=max(self._step_intervals, default=0.0),
            since_step=time.monotonic() - self._stepped_at,
            groups=groups,
            group_count=group_count,
            was_halted=self.was_halted,
            is_cut_off=self.is_cut_off,
            has_finished=self.has_finished,
            next_stop=self._traced_from or steps + 1,
            is_in_loop=self.why is not None and self._history.is_in_training_loop(self.last_stack),
            is_between_iterations=self.is_between_iterations,
        )

    def run(self, stage: Stage, action: Callable[[], object]) -> None:
        """Run a part of the task that a halt may cut short. If the halt is Stop & keep, its exception is swallowed."""
        signal.signal(HALT_SIGNAL, self._on_signal)
        try:
            try:
                with self._stage_lock:
                    self._stage = stage
                action()
            finally:
                self._stage = None
        except BaseException as error:
            self._stage = None  # Our exception may have been raised just before the `finally` block's assignment.
            if (stage == "results" and self.why == "keep") or not self.has_caused(error):
                raise
            self.was_halted = True
            if self.why != "keep":
                raise
        finally:
            self.has_finished = True
            self._tracer.stop()

    def end(self) -> None:
        """Call when the task is over. No signal is sent and no connection is cut afterwards."""
        with self._stage_lock:
            self._has_ended = True
        self._raised.clear()  # The exceptions hold the user's frames.

    @property
    def _may_raise(self) -> bool:
        return self._stage == "code" or (self._stage is not None and self.why != "keep")

    def has_caused(self, error: BaseException | None) -> bool:
        """Whether the halt caused an error: it is our own exception, or a collective's after connections were cut."""
        if isinstance(error, SystemExit):  # Lightning answers a KeyboardInterrupt with one.
            error = error.__context__
        if isinstance(error, RuntimeError) and self.why is not None:
            return self.is_cut_off or failure.is_about_a_lost_peer(error)
        return any(error is each for each in self._raised)

    def pause_at_iteration_end(self, why: Why) -> None:
        """Make the task wait at the end of its iteration until `halt` is called. Runs on the uplink's thread."""
        self.why = why
        # If this iteration has made its step already, trace its loop now, instead of waiting for the next step.
        if self._history.has_stepped(self._record_stack()):
            _signal_main_thread()
            self._has_handled_signal.wait(_SIGNAL_INTERVAL)

    def halt(self, order: Halt) -> None:
        """Stop after the iteration with the order's step, or at once if it has none. Runs on the uplink's thread."""
        self.why = order.why
        if order.step is not None:
            self._last_step = order.step
        elif self._halt_at == math.inf:
            self._record_stack()
            self._last_step, self._halt_at = 0, time.monotonic()
            threading.Thread(target=self._signal_until_stopped, name="halt", daemon=True).start()
        self._has_halt_order.set()

    def stop_between_iterations(self, why: Why) -> None:
        """Raise now, on the main thread. The caller has made sure that all ranks do so between the same iterations."""
        self.why, self.is_between_iterations = why, True
        self._record_stack()
        self._raise()

    def before_step(self, _: object) -> None:
        # The CPU runs ahead of the GPU. A step queued behind a collective that is later aborted would apply garbage.
        cuda = sys.modules["torch"].cuda
        is_at_risk = self._guards_steps and cuda.is_initialized() and disconnect.nccl_backends()
        if is_at_risk and not cuda.is_current_stream_capturing():
            cuda.current_stream().synchronize()
        if self.is_cut_off and self._may_raise:
            self._raise_here(sys._getframe())

    def after_step(self, optimizer: Any) -> None:
        now, frames = time.monotonic(), iterations.frames_to(sys._getframe(1))
        if self._steps == 1:
            self._step_intervals.clear()  # The time until the first step includes the cell's set-up.
        self._step_intervals.append(now - self._stepped_at)
        self._history.add(optimizer, frames)
        self._steps, self._stepped_at = self._steps + 1, now
        if self.why is not None and self._may_raise and not self._raised:
            self._trace(frames)

    def _record_stack(self) -> CallStack:
        if self._stage == "code" and not self._raised:
            main = sys._current_frames()[threading.main_thread().ident or 0]
            self.last_stack = iterations.stack_of(iterations.frames_to(main))
        return self.last_stack

    def _trace(self, frames: list[FrameType]) -> None:
        self._tracer.trace(frames, self._history.training_loops(frames))
        self._traced_from = self._steps if self._tracer.is_tracing else None

    def _on_iteration_end(self) -> None:
        if self._raised:  # The user's loop has caught our exception and gone on.
            self._raise()
        self.is_between_iterations = True
        self._has_halt_order.wait()
        if self._steps >= self._last_step:
            self._record_stack()
            self._raise()
        self.is_between_iterations = False
        self._tracer.stop()

    def _signal_until_stopped(self) -> None:
        """Signal the main thread until the task ends, and cut its connections in case it waits in a collective."""
        while not self._has_ended:
            if self._may_raise:
                _signal_main_thread()
            time.sleep(_SIGNAL_INTERVAL)
            with self._stage_lock:
                is_due = time.monotonic() - self._halt_at >= _TIME_TO_STOP[self.why or "peer"]
                may_cut = self._stage in ("code", "queued work") or (self._stage and self.why != "keep")
                if is_due and may_cut and disconnect.is_connected():
                    self.is_cut_off = True
                    disconnect.disconnect_all()

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        """On the main thread: begin to trace the training loop, or raise if the halt is due and it is safe to."""
        if not self._may_raise or self.why is None:
            return
        frames = iterations.frames_to(frame)
        if any(each.f_globals is globals() and each.f_code.co_name in _NOT_INTERRUPTED for each in frames):
            return
        if not (self._tracer.is_tracing or self._raised) and self._history.has_stepped(iterations.stack_of(frames)):
            self._trace(frames)
        self._has_handled_signal.set()
        now = time.monotonic()
        if now < self._halt_at or now < self._raised_at + _RAISE_AGAIN_AFTER or self._is_handling_halt():
            return
        # Half a step would leave some weights updated and others not, and half an iteration a scheduler behind.
        has_just_stepped = self._tracer.is_tracing and now < self._stepped_at + _TIME_TO_END_AN_ITERATION
        if now < self._halt_at + _TIME_TO_END_A_STEP and (has_just_stepped or iterations.is_inside_a_step(frames)):
            return
        self._raise_here(frame)

    def _is_handling_halt(self) -> bool:
        """Whether the main thread is in an `except` or `finally` block that is handling the halt."""
        handled = sys.exc_info()[1]
        while handled is not None and not self.has_caused(handled):
            handled = handled.__context__
        return handled is not None

    def _raise_here(self, frame: FrameType | None) -> None:
        """Raise in the middle of an iteration, and trace the running loops so as to raise again if one swallows it."""
        frames = iterations.frames_to(frame)
        self.last_stack, self.is_between_iterations = iterations.stack_of(frames), False
        self._tracer.trace(frames, iterations.loops_in(self.last_stack))
        self._raise()

    def _raise(self) -> None:
        self._raised.append(KeyboardInterrupt() if self.why == "cancel" else Halted())
        self._raised_at, self.was_halted = time.monotonic(), True
        raise self._raised[-1]


def _signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, HALT_SIGNAL)
