"""Shows a job: a live panel or rank-prefixed text, then a record that survives in the saved notebook.

    RankLog -> Feed (Terminal) -> TextView, or LiveView (Panel, snapshot) -> record

Views read the job's state and call only what `protocols.Watched` lists. They run in the kernel, and may
import `job` and all that it may.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..job import view_hooks
from ..job.interrupts import Interrupts
from ..job.state import JobState
from . import afterlife, background, chart, formatting, kernel_hook, profile_table, record
from .debugger import attending, shell_hook
from .debugger.console import Console
from .feed import Feeds
from .frontend import Frontend
from .live import LiveView
from .pinned import PinnedView
from .plot import MOST_LINES as MOST_COMPARED
from .protocols import View, Watched
from .text import TextView
from .watcher import Watcher

__all__ = ["MOST_COMPARED", "compare", "hears_clicks", "prepare_for", "uninstall", "watch", "watch_in_background"]


def watch(job: Watched, mode: str, interrupts: Interrupts | None = None) -> bool:
    """Show the job until it ends, and return whether the user interrupted. Never raises the job's error.

    The first interrupt cancels the job; a later one kills it without grace. `interrupts` has those so far.
    """
    if interrupts is None:
        with Interrupts() as own:
            return watch(job, mode, own)
    watcher = Watcher(job, _view(job, mode, blocking=True), in_this_cell=True)
    watcher.start()
    attending.follow(job, Console(job), interrupts, lambda: watcher.finished, watcher.wait_a_moment)
    watcher.join()
    return interrupts.count > 0


def watch_in_background(job: Watched, mode: str) -> None:
    """Return at once; a thread keeps the view up to date and ends with the job."""
    background.start(Watcher(job, _view(job, mode, blocking=False), in_this_cell=False))


def _display_job(job: Watched) -> None:
    """Show a `Job` in the running cell: its live view, or its record."""
    frontend, state = Frontend.current(), job._state
    if state.done or not frontend.in_kernel:
        frontend.show(record.bundle(state, Feeds(), afterword=formatting.traceback(state)))
    elif watcher := background.watcher_of(job):
        watcher.view.show_here()
    else:
        watch_in_background(job, "auto")


view_hooks.display = _display_job
view_hooks.draw_profile = profile_table.standalone
view_hooks.attend = attending.attend_if_paused


def prepare_for(job: Watched, *, in_background: bool) -> None:
    """Call before a job starts, so that its breakpoints and `%debug` reach the user."""
    attending.expect_person(job, in_background=in_background)
    shell_hook.install(Frontend.current().shell)


def compare(states: Sequence[JobState]) -> None:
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
    afterlife.close_all()
    if (shell := Frontend.current().shell) is not None:
        shell_hook.uninstall(shell)


def _view(job: Watched, mode: str, *, blocking: bool) -> View:
    frontend = Frontend.current()
    if frontend.in_kernel and (mode == "widgets" or (mode == "auto" and frontend.in_browser)):
        return LiveView(job, frontend, blocking=blocking)
    if not blocking and frontend.in_kernel:
        return PinnedView(job._state, frontend)
    return TextView(job._state, frontend, may_redraw=blocking)
