"""Starts jobs, and finds those that this process runs or follows."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import socket
import sys
import weakref
from collections.abc import Callable, Collection
from pathlib import Path

from ..cell.notebook import Notebook, current_shell
from ..cell.submission import Submission
from ..errors import DistributeError
from ..placement.gang import Placement
from ..placement.spark import session
from ..runtime.system import log
from ..settings import Settings
from .kept_ranks import Ending, KeptRanks
from .remote import detaching, job_requests, job_socket
from .remote.remote_job import RemoteJob
from .runner.control import JobControl, OnSuccess, job_ids
from .runner.runner import Runner
from .scheduler import scheduler
from .storage import catalog, history, home
from .storage.log_dir import LogDir, UrlLogDir
from .sweep.sweep_runner import SweepRunner

_EXIT_PATIENCE = 1.0
# By id. An ended job holds its results, which may be a large model, so only its handle keeps it alive.
runners: weakref.WeakValueDictionary[int, JobControl] = weakref.WeakValueDictionary()
_running: dict[int, JobControl] = {}
_cancelled_for_exit: set[int] = set()


def start(
    submission: Submission,
    placement: Placement,
    settings: Settings,
    before_launch: Callable[[JobControl], None] | None = None,
    on_success: OnSuccess | None = None,
    *,
    is_listed: bool = True,
) -> JobControl:
    """Submit a job to the scheduler, or to a detached process. One that is not listed has no line in `%torch_jobs`."""

    def prepare(job: JobControl) -> None:
        add(job)
        if before_launch is not None:
            before_launch(job)

    job: Runner | RemoteJob
    try:
        _check_name(settings)
        _check_slots(submission, placement, settings)
        if not settings.detach:
            job = (SweepRunner if submission.sweep else Runner)(submission, placement, settings, has_folder=is_listed)
    except BaseException:
        submission.payload.close()
        raise
    if settings.detach:
        job = detaching.launch(submission, placement, settings, prepare)
        if is_listed:
            history.add(job.record, None)
        job.start(on_success or (lambda _: []))
    else:
        prepare(job)
        job.start(on_success)
    return job


def attach(given: str, make_binder: Callable[[RemoteJob], OnSuccess] | None = None) -> JobControl | int:
    """Return the job with this name, id or folder, and follow it. For one that this kernel runs, return its number."""
    home.poller.flush(_EXIT_PATIENCE)  # This kernel's own newest jobs may have no folder yet.
    path = catalog.find(given)
    if path.parent == home.current().path:
        return int(path.name)
    return follow(path, make_binder)


def follow(path: Path, make_binder: Callable[[RemoteJob], OnSuccess] | None = None) -> RemoteJob:
    """Return the job of another process that has this folder."""
    for job in not_yet_gone():
        if isinstance(job, RemoteJob) and job.path == path and job.bind_with(make_binder and make_binder(job)):
            return job
    try:
        job = RemoteJob(path, next(job_ids), Notebook(current_shell()).namespace)
    except (OSError, ValueError, KeyError) as error:
        raise DistributeError(f"The job in {path} cannot be read: {log.describe(error)}") from None
    add(job)
    history.add(job.record, None)
    job.start(make_binder and make_binder(job))
    return job


def add(job: JobControl) -> None:
    if shell := current_shell():
        # A kernel that is shut down kills its JVM before exit handlers run, which would fail the Spark jobs.
        shell.observe(_cancel_running, "exit_now")
    if isinstance(job, SweepRunner):
        job.on_trial = add
    number = job.record.id
    runners[number] = _running[number] = job
    job.gone.add_done_callback(lambda _: _running.pop(number))


def _check_name(settings: Settings) -> None:
    """Refuse a name that a running job has, if either job is detached. Other jobs may share one."""
    if not (name := " ".join((settings.name or "").split())):
        return
    for record in (job.record for job in running()) if settings.detach else ():
        if record.title == name and not record.done:
            raise catalog.name_in_use(name, record.address)
    catalog.refuse_name_in_use(
        name, home.unless_slow(lambda: catalog.jobs(each.folder for each in catalog.processes() if each.is_running))
    )


def _check_slots(submission: Submission, placement: Placement, settings: Settings) -> None:
    has_own_application = settings.detach and placement.cluster == "classic"
    if has_own_application or (isinstance(placement, KeptRanks) and placement.has_started):
        return
    if placement.plan.on_spark:
        scheduler.require_slots(placement.cluster, "This job", placement.plan.smallest.nodes)
    elif settings.data:
        cluster = session.cluster_of(session.of_frames(settings.data))
        submission.notices.extend(scheduler.require_slots(cluster, "The --data query"))


def not_yet_gone() -> list[JobControl]:
    return list(_running.copy().values())


def running(on: Placement | None = None) -> list[JobControl]:
    """List the jobs that have not ended, and failed ones whose other ranks are still using their grace period."""
    found = (each for each in not_yet_gone() if on is None or each.placement is on)
    return [each for each in found if not each.record.done or each.has_ranks]


def _own(jobs: list[JobControl]) -> list[Runner]:
    return [each for each in jobs if isinstance(each, Runner)]


def stop_ranks(chosen: Collection[KeptRanks], ending: Ending) -> None:
    """End kept ranks with their running and queued jobs, and wait until all are gone."""
    everyone = [each for ranks in chosen for each in running(ranks)]
    jobs = _own(everyone)  # A detached process does the same for its own.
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
    for each in everyone:
        each.wait()
    for ranks in chosen:
        ranks.gone.wait()


def _cancel_running(_: object = None) -> None:
    """Cancel what is running. Agents notice our exit by themselves, but a Spark Connect server would not."""
    # A sweep before its trials, or it would launch others.
    for job in sorted(_own(running()), key=lambda each: (bool(each.record.trial_of), -each.record.id)):
        if not (record := job.record).done and record.id not in _cancelled_for_exit:
            _cancelled_for_exit.add(record.id)
            reason = f"Job {record.id} ({record.title}) was still running, and the exit of Python cancelled it."
            job.cancel_for_exit(reason)
            if record.trial_of:
                continue
            with contextlib.suppress(OSError, ValueError):  # Past the notebook, which nobody is recording any more.
                print(reason, "To let a job finish, call its wait() or result().", file=sys.__stderr__, flush=True)
    UrlLogDir.poller.flush(_EXIT_PATIENCE)  # Now, since drivers cannot look up a host once exit handlers run.


@atexit.register
def _cancel_at_exit() -> None:
    jobs = _own(running())
    _cancel_running()
    for job in jobs:
        job.wait(_EXIT_PATIENCE)
        if job.placement.plan.on_spark and (attempt := job.attempt):  # No keeper has the kernel's side of it.
            shutil.rmtree(attempt.gang.folder, ignore_errors=True)
    flush_files()


def flush_files() -> None:
    for poller in (LogDir.poller, home.poller, UrlLogDir.poller):
        poller.flush(_EXIT_PATIENCE)


def _listen(folder: Path) -> None:
    with log.ignoring(OSError, doing="opening the job socket"):  # Its jobs can then be watched, but not commanded.
        job_socket.listen(folder, functools.partial(job_requests.answer, runners))


def _gpus_of_detached() -> list[str]:
    found = (each for each in catalog.processes() if each.is_running and each.host == socket.gethostname())
    return [gpu for each in found for gpu in each.gpus]


home.on_open.append(_listen)
scheduler.gpus_used_elsewhere = functools.partial(home.unless_slow, _gpus_of_detached)
os.register_at_fork(after_in_child=_running.clear)
