"""Finds the handle on a job or a sweep, of this kernel or of another."""

from __future__ import annotations

import os
from collections.abc import Callable

from .. import view
from ..errors import DistributeError
from ..job import registry
from ..job.record.job_record import JobRecord
from ..job.remote.remote_job import RemoteJob
from ..job.runner.control import JobControl, OnSuccess
from ..job.storage import history
from .job import Job, handles, tell_about_results
from .sweep import Sweep


def _make(record: JobRecord, runner: JobControl | None) -> Job:
    return (Sweep if record.sweep else Job)(record, runner)


def handle_of(runner: JobControl) -> Job:
    return handles.get(runner.record.id) or _make(runner.record, runner)


def find(job: int) -> Job | None:
    """Return the handle on the job with this id, or None if that job has made room for newer ones."""
    if runner := registry.runners.get(job):
        return handle_of(runner)
    return handles.get(job) or (_make(record, None) if (record := history.find(job)) else None)


def attach(name: str | os.PathLike[str]) -> Job:
    """Return the `Job` of any of your kernels, running or ended. Unlike `%torch_attach`, it binds no names.

    Args:
        name: The job's `--name`, its id or its folder.

    Example:
        ```python
        %%torch_distribute -n 2 --detach --name answer --out value
        value = 42
        ```
        ```python
        from spark_torch_magic import attach

        attach("answer").result()  # In this kernel, or a later one.
        ```
        ```text
        {'value': 42}
        ```
    """
    return attach_with(os.fspath(name), None)


def attach_with(given: str, make_binder: Callable[[RemoteJob], OnSuccess] | None) -> Job:
    if isinstance(found := registry.attach(given, make_binder), JobControl):
        if found.placement is None:  # Otherwise this kernel has launched it, and prepared for it then.
            view.prepare_for(found, in_background=True)
        tell_about_results(found)
        return handle_of(found)
    if (job := find(found)) is None:
        raise DistributeError(f"Job {found} has made room for newer ones.")
    return job
