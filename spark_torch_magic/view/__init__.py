"""Shows a job: a live panel or rank-prefixed text, then a record that survives in the saved notebook.

    RankLog -> Feed (Terminal) -> TextView, or Group -> LiveView (Panel, snapshot) -> Record, LogBrowser

Views read the job's record, and pass the user's requests to its runner. They run in the kernel, and may
import `job` and all that it may.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

from ..job.diagnosis import hints
from ..job.interrupts import Interrupts, plain_interrupt, wait_with_callback
from ..job.record.job_record import JobRecord
from ..job.remote.remote_job import RemoteJob
from ..job.runner.control import JobControl
from . import background, formatting, kernel_hook
from .charts import chart
from .debugger import attending, shell_hook
from .debugger.console import Console
from .feed import Feeds
from .frontend import Frontend
from .panel import closed_panels
from .panel.live import LiveView, show_record
from .record import Record
from .redrawn_record import RedrawnRecordView
from .text import TextView
from .watcher import View, Watcher

_PAUSE_CHECK_SECONDS = 0.2


def watch(job: JobControl, mode: str, interrupts: Interrupts | None = None) -> bool:
    """Show the job until it ends, and return whether the user interrupted. Never raises the job's error.

    The first interrupt cancels the job; a later one kills it without grace. `interrupts` has those so far.
    """
    if interrupts is None:
        with Interrupts() as own:
            return watch(job, mode, own)
    watcher = Watcher(job, _view(job, mode, blocking=True), in_this_cell=True)
    watcher.start()
    attending.follow(job, Console(job), interrupts, lambda: watcher.finished, watcher.wait_a_moment)
    _raise_if_left_running(job)
    watcher.join()
    return interrupts.count > 0


def _raise_if_left_running(job: JobControl) -> None:
    """End a cell that waits for a detached job while its kernel exits."""
    if job.is_left_running and not job.record.done:
        raise plain_interrupt(f"The kernel is ending, and the job goes on. {hints.how_to_attach(job.record.address)}")


def watch_in_background(job: JobControl, mode: str) -> None:
    """Show the job, and return at once. Another thread keeps the view up to date until the job ends."""
    background.start(Watcher(job, _view(job, mode, blocking=False), in_this_cell=False))


def wait_for(job: JobControl, timeout: float | None = None) -> None:
    """Block until the job ends or `timeout` seconds pass. Meanwhile panels hear clicks, and its prompts are shown."""
    pump = kernel_hook.pump if kernel_hook.needs_pump() else None
    try:
        if timeout is None and job.pauses.takes_input and threading.current_thread() is threading.main_thread():
            while not job.ended.is_set():
                wait_with_callback(pump, job.ended, _PAUSE_CHECK_SECONDS)
                attending.attend_if_paused(job)
        wait_with_callback(pump, job.ended, timeout)
    except KeyboardInterrupt:
        number = job.record.id
        _raise_if_left_running(job)
        raise plain_interrupt(
            f"Job {number} is still {job.record.status}. {hints.how_to_show_or_cancel(number)}"
        ) from None


def display(state: JobRecord, job: JobControl | None) -> None:
    """Show a job in the running cell: its live view, or its record."""
    frontend = Frontend.current()
    if not frontend.in_kernel:
        frontend.show(Record(state, Feeds(), formatting.traceback(state)).bundle())
    elif job is None or state.done:
        show_record(Record(state, Feeds(), formatting.traceback(state)), state, frontend)
    elif watcher := background.watcher_of(job):
        watcher.view.show_here()
    else:
        watch_in_background(job, "auto")


def prepare_for(job: JobControl, *, in_background: bool) -> None:
    """Let the breakpoints of a job that is about to start, and `%debug` on it, reach the user."""
    attending.allow_prompts(job, in_background=in_background)
    shell_hook.install(Frontend.current().shell)


def compare(states: Sequence[JobRecord]) -> None:
    """Draw several jobs' metrics on shared charts."""
    Frontend.current().show(chart.comparison(states))


def hears_clicks() -> bool | None:
    """Whether the panel's buttons work while a cell blocks. None where there is no kernel."""
    frontend = Frontend.current()
    return kernel_hook.install(frontend.shell.kernel) if frontend.in_kernel else None


def uninstall() -> None:
    """Take our hooks out of the kernel and the shell. Running views carry on."""
    kernel_hook.uninstall()
    background.uninstall()
    closed_panels.close_all()
    if (shell := Frontend.current().shell) is not None:
        shell_hook.uninstall(shell)


def _view(job: JobControl, mode: str, *, blocking: bool) -> View:
    frontend = Frontend.current()
    if frontend.in_kernel and (mode == "widgets" or (mode == "auto" and frontend.in_browser)):
        return LiveView(job, frontend, blocking=blocking)
    if not blocking and frontend.in_kernel:
        return RedrawnRecordView(job.record, frontend, outlives_kernel=isinstance(job, RemoteJob))
    return TextView(job.record, frontend, may_redraw=blocking)
