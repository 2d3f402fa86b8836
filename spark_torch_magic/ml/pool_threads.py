"""Cancels the fits that a failed or interrupted cell has left on Spark's thread pools.

`CrossValidator` and `TrainValidationSplit` always fit on such a pool. An Interrupt or one fit's error ends only their
own wait, and the pool would go on through all its other fits.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.dummy import DummyProcess
from typing import Any

from ..errors import JobCancelled
from ..job.runner.control import JobControl

_lock = threading.Lock()
# Each pool's thread that was there when a cell ended, with whether the cell that started it had failed.
_is_abandoned: weakref.WeakKeyDictionary[threading.Thread, bool] = weakref.WeakKeyDictionary()
_fits: dict[threading.Thread, JobControl] = {}


def watch(shell: Any) -> None:
    if shell is not None and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    has_failed = result is not None and not result.success
    with _lock:
        for thread in threading.enumerate():
            if isinstance(thread, DummyProcess):
                _is_abandoned.setdefault(thread, has_failed)
        left = [job for thread, job in _fits.items() if _is_abandoned.get(thread)]
    for job in reversed(left):
        job.cancel()


@contextlib.contextmanager
def cancelled_with_cell() -> Iterator[Callable[[JobControl], None]]:
    """Run a fit in here, and give its job to the function that this yields."""
    thread = threading.current_thread()

    def on_start(job: JobControl) -> None:
        with _lock:
            _fits[thread] = job
            is_too_late = _is_abandoned.get(thread)
        if is_too_late:
            job.cancel()

    if _is_abandoned.get(thread):
        raise JobCancelled("This fit was cancelled, since the cell that started its thread pool has failed.")
    try:
        yield on_start
    finally:
        with _lock:
            _fits.pop(thread, None)
