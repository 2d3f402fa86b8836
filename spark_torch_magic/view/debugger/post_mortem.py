"""`%debug` on a job: attaches to a paused one, or opens the frames of a failed one, live or from their copy."""

from __future__ import annotations

import sys
from typing import Any

from ...cell import prepare
from ...job import frames_copy, registry
from ...job.handle import Job
from ...job.interrupts import Interrupts
from ...job.kept_ranks import KeptRanks, living
from ...job.pauses import last_error_mark
from ..frontend import Frontend
from . import attending, console, rebuilt_frames


def newer_than_last_error() -> Job | None:
    """The background job that has paused or failed since a cell last raised."""
    paused = [job for job in registry.running_jobs() if job._pauses.waiting]
    failed = [job for job in [registry.last_failed()] if job is not None]
    return next((job for job in (*paused[::-1], *failed) if job._pauses.error_mark == last_error_mark()), None)


def note_error_is_seen() -> None:
    """Let the next `%debug` reach a job that was paused before that error."""
    for job in registry.running_jobs():
        if job._pauses.waiting:
            job._pauses.error_mark = last_error_mark()
            print(f"Job {job.id} is still paused. `%debug` now attaches to it.")


def open_on(job: Job, shell: Any) -> None:
    state = job._state
    if not Frontend.current().takes_input:
        print("The debugger needs a front end that takes input.", file=sys.stderr)
    elif not state.done:
        with Interrupts() as interrupts:
            attending.follow(job, console.Console(job), interrupts, is_over=lambda: not job._pauses.waiting)
    elif ranks := next((each for each in living() if each.holds_frames_of == job.id and not each.ending), None):
        _open_live(ranks, state.failed_rank or 0)
    else:
        console.wait_until(lambda: job not in registry.running_jobs())  # The copy may still be on its way.
        _open_copy(job, shell)


def _open_live(ranks: KeptRanks, first: int) -> None:
    submission = prepare.for_post_mortem(ranks.mirror)
    with Interrupts() as interrupts:
        job = registry.start(submission, ranks, ranks.debugger_settings, attending.expect_person, is_listed=False)
        attending.follow(job, console.Console(job, first), interrupts, is_over=lambda: job._state.done)
    print(job.logs(), end="")
    if job._state.failure and not interrupts.count:
        print(job._state.failure_in_full or job._state.failure, file=sys.stderr)


def _open_copy(job: Job, shell: Any) -> None:
    held = frames_copy.latest
    if held is None or held.job != job.id or (traceback := rebuilt_frames.traceback_of(held)) is None:
        print(f"Job {job.id} has left no frames to debug: {_why_none(job)}.", file=sys.stderr)
        return
    print(f"This is a copy of the variables of rank {held.index.rank}, which has ended. With --on, it stays alive.")
    debugger = shell.InteractiveTB.debugger_cls()
    debugger.reset()
    debugger.prompt = f"(rank {held.index.rank}) ipdb> "
    hook, sys.displayhook = sys.displayhook, sys.__displayhook__  # As IPython does, or values would go to `Out`.
    try:
        debugger.interaction(None, traceback)
    finally:
        sys.displayhook = hook


def _why_none(job: Job) -> str:
    state = job._state
    if state.kept_as:
        return "its ranks have ended, or have run another cell since"
    if state.failed_rank is None or not job._has_raised:
        return "no rank raised an exception"
    if not state.is_live:
        return "it had no live link"
    return "max_debug_bytes is 0, another job has failed since, or the rank was killed first"
