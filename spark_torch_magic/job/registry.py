"""Starts jobs, and finds the runners that this process has."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Collection

from ..cell.notebook import current_shell
from ..cell.submission import Submission
from ..placement.gang import Placement
from ..placement.spark import session
from ..settings import Settings
from .kept_ranks import Ending, KeptRanks
from .runner.runner import OnSuccess, Runner
from .scheduler import scheduler
from .storage import home
from .storage.log_dir import LogDir, UrlLogDir

_EXIT_PATIENCE = 1.0
# By id. An ended job's runner holds its results, which may be a large model, so only its handle keeps it alive.
runners: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
_running: dict[int, Runner] = {}
_cancelled_for_exit: set[int] = set()


def start(
    submission: Submission,
    placement: Placement,
    settings: Settings,
    before_launch: Callable[[Runner], None] | None = None,
    on_success: OnSuccess | None = None,
    *,
    is_listed: bool = True,
) -> Runner:
    """Submit a job to the scheduler. One that is not listed has no line in `%torch_jobs`, and no folder."""
    try:
        if not (isinstance(placement, KeptRanks) and placement.has_started):
            if placement.plan.on_spark:
                scheduler.require_slots(placement.cluster, "This job", placement.plan.smallest.nodes)
            elif settings.data:
                cluster = session.cluster_of(session.of_frames(settings.data))
                submission.notices.extend(scheduler.require_slots(cluster, "The --data query"))
        runner = Runner(submission, placement, settings, has_folder=is_listed)
    except BaseException:
        submission.payload.close()
        raise
    if shell := current_shell():
        # A kernel that is shut down kills its JVM before exit handlers run, which would fail the Spark jobs.
        shell.observe(_cancel_running, "exit_now")
    job = runner.record.id
    runners[job] = _running[job] = runner
    runner.gone.add_done_callback(lambda _: _running.pop(job))
    if before_launch is not None:
        before_launch(runner)
    runner.start(on_success)
    return runner


def running(on: Placement | None = None) -> list[Runner]:
    """List the jobs that have not ended, and failed ones whose other ranks are still using their grace period."""
    found = (each for each in _running.copy().values() if on is None or each.placement is on)
    return [each for each in found if not each.record.done or each.attempt is not None]


def stop_ranks(chosen: Collection[KeptRanks], ending: Ending) -> None:
    """End kept ranks with their running and queued jobs, and wait until all are gone."""
    jobs = [each for ranks in chosen for each in running(ranks)]
    for job in reversed(jobs):  # Newest first, so that none gets its turn in between.
        if not job.launched.done():
            job.cancel()
    for job in jobs:
        if (attempt := job.attempt) and attempt.last_save.has_loop:  # Ending its ranks would cut its last save short.
            job.cancel()
            job.wait()
    for ranks in chosen:
        ranks.stop(ending)
    for job in jobs:
        job.cancel()
    for job in jobs:
        job.wait()
    for ranks in chosen:
        ranks.gone.wait()


def _cancel_running(_: object = None) -> None:
    """Cancel what is running. Agents notice our exit by themselves, but a Spark Connect server would not."""
    for job in reversed(running()):
        if not (record := job.record).done and record.id not in _cancelled_for_exit:
            _cancelled_for_exit.add(record.id)
            reason = f"Job {record.id} ({record.title}) was still running, and the exit of Python cancelled it."
            job.cancel_for_exit(reason)
            with contextlib.suppress(OSError, ValueError):  # Past the notebook, which nobody is recording any more.
                print(reason, "To let a job finish, call its wait() or result().", file=sys.__stderr__, flush=True)
    UrlLogDir.poller.flush(_EXIT_PATIENCE)  # Now, since drivers cannot look up a host once exit handlers run.


@atexit.register
def _cancel_at_exit() -> None:
    jobs = running()
    _cancel_running()
    for job in jobs:
        job.wait(_EXIT_PATIENCE)
        if job.placement.plan.on_spark and (attempt := job.attempt):  # No keeper has the kernel's side of it.
            shutil.rmtree(attempt.gang.folder, ignore_errors=True)
    for poller in (LogDir.poller, home.poller, UrlLogDir.poller):
        poller.flush(_EXIT_PATIENCE)


os.register_at_fork(after_in_child=_running.clear)
