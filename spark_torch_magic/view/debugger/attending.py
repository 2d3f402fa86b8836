"""Waits for a job on the main thread, and meanwhile handles interrupts and shows the ranks' prompts."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from ...job.interrupts import Interrupts
from ...job.record.job_record import JobRecord
from ...job.runner.control import JobControl
from .. import kernel_hook
from ..frontend import Frontend
from .console import Console

_SLICE = 0.02
# People press twice when nothing seems to happen. A cancel waits 2 s for an iteration to end.
_TIME_BEFORE_A_KILL = 3.0


def allow_prompts(job: JobControl, *, in_background: bool = False) -> None:
    """Tell a job, before it starts, whether a prompt could be answered."""
    can_prompt = in_background or threading.current_thread() is threading.main_thread()
    job.pauses.takes_input = can_prompt and Frontend.current().takes_input
    job.pauses.is_attended = not in_background


def follow(
    job: JobControl,
    console: Console,
    interrupts: Interrupts,
    is_over: Callable[[], bool],
    wait_a_moment: Callable[[], object] = lambda: time.sleep(_SLICE),
) -> None:
    """Wait until `is_over()`, showing the job's prompts.

    The first interrupt cancels the job. One that comes well after it kills the job without grace.
    """
    kills_from = math.inf
    handled, was_attended, job.pauses.is_attended = 0, job.pauses.is_attended, True
    try:
        while True:
            if handled < (count := interrupts.count):
                job.interrupt(_acknowledgement(job.record))
                if time.monotonic() >= kills_from:
                    job.kill()
                elif kills_from == math.inf:
                    kills_from = time.monotonic() + _TIME_BEFORE_A_KILL
                handled = count
            if is_over() or job.is_left_running:
                return
            can_prompt = job.pauses.waiting and threading.current_thread() is threading.main_thread()
            interrupts.allow(console.serve if can_prompt else wait_a_moment, handled)
            kernel_hook.pump()
    finally:
        job.pauses.is_attended = was_attended


def _acknowledgement(state: JobRecord) -> str:
    loss = ", and loses their variables" if state.kept_as else ""
    return f"Stopping. Another Interrupt, after {_TIME_BEFORE_A_KILL:g} s, kills the ranks{loss}."


def attend_if_paused(job: JobControl) -> None:
    """Show a paused job's prompt to a cell that has chosen to wait for it."""
    if job.pauses.waiting and Frontend.current().takes_input:
        with Interrupts() as interrupts:
            follow(job, Console(job), interrupts, is_over=lambda: not job.pauses.waiting)
