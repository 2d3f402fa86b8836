"""Learns what a session's executors have installed, by running one Spark task."""

from __future__ import annotations

import math
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ...errors import JobCancelled, LaunchError
from ...runtime.protocol.packages import ExecutorPython
from . import bootstrap, stage_errors
from .session import Session
from .tagged_job import TaggedJob

_TICK = 0.05
_REPORT_WAIT_AFTER = 1.5
_CANCEL_TIMEOUT = 10.0
# By SparkSession. With the notebook's packages of that moment, since on some platforms `%pip` reaches executors too.
_known: weakref.WeakKeyDictionary[Any, tuple[object, ExecutorPython]] = weakref.WeakKeyDictionary()


def describe(
    session: Session, notebook: object, cancel: threading.Event, on_wait: Callable[[], None] = lambda: None
) -> ExecutorPython:
    """Describe one executor's Python. The first call runs a Spark job, and `on_wait` says that it has no slot yet."""
    if (known := _known.get(session.spark)) and known[0] is notebook:
        return known[1]
    probe = bootstrap.task_function(b"", "spark_task.python_probe", "run")
    rows = session.spark.range(0, 1, 1, 1)
    job = TaggedJob(session, "torch_distribute: listing packages", rows.mapInArrow(probe, "python binary").collect)
    report_at = time.monotonic() + _REPORT_WAIT_AFTER
    try:
        while not job.finished.wait(_TICK):
            if cancel.is_set():
                raise JobCancelled("Gathering packages was cancelled.")
            if time.monotonic() > report_at and not job.has_running_tasks():
                report_at = math.inf
                on_wait()
    finally:
        if not job.finished.is_set():
            job.cancel()
            job.finished.wait(_CANCEL_TIMEOUT)
    if job.error is not None:
        lost = stage_errors.explain(job.error)
        raise (JobCancelled if lost.kind == "cancelled" else LaunchError)(lost.reason)
    python: ExecutorPython = pickle.loads(job.value[0][0])
    _known[session.spark] = notebook, python
    return python


def forget(session: Session) -> None:
    """Have the next job ask again, since the executors may have changed."""
    _known.pop(session.spark, None)
