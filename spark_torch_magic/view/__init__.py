"""Shows a job: a live panel or rank-prefixed text, then a record that survives in the saved notebook.

    RankLog -> Feed (Terminal) -> TextView, or LiveView (Panel, Card) -> record

Views read the job's state and call `cancel` and `stacks`, nothing else. They run in the kernel, and may import `job`
and all that it may.
"""

from __future__ import annotations

from . import background, kernel_hook
from .frontend import Frontend
from .live import LiveView
from .protocols import View, Watched
from .record import PinnedView
from .text import TextView
from .watcher import Watcher

__all__ = ["hears_clicks", "uninstall", "watch", "watch_in_background"]


def watch(job: Watched, mode: str) -> bool:
    """Show the job until it ends, and return whether the user interrupted. Never raises the job's error.

    The first interrupt cancels the job; a later one kills it without grace.
    """
    watcher = None
    interrupts = obeyed = 0
    while True:
        # The outer handler takes an interrupt that lands in the inner one.
        try:
            while True:
                try:
                    if obeyed < interrupts:
                        job.cancel()
                        if interrupts > 1:
                            job._kill()
                        obeyed = interrupts
                    watcher = watcher or Watcher(job, _view(job, mode, blocking=True), in_this_cell=True)
                    watcher.start()
                    watcher.join(meanwhile=kernel_hook.pump)
                    return interrupts > 0
                except KeyboardInterrupt:
                    interrupts += 1
        except KeyboardInterrupt:
            interrupts += 1


def watch_in_background(job: Watched, mode: str) -> None:
    """Return at once; a thread keeps the view up to date and ends with the job."""
    background.start(Watcher(job, _view(job, mode, blocking=False), in_this_cell=False))


def hears_clicks() -> bool | None:
    """Whether the panel's buttons work while a cell blocks. None where there is no kernel."""
    frontend = Frontend.current()
    return kernel_hook.install(frontend.shell.kernel) if frontend.in_kernel else None


def uninstall() -> None:
    """Take our hooks out of the kernel and the shell. Running views carry on."""
    kernel_hook.uninstall()
    background.uninstall()


def _view(job: Watched, mode: str, *, blocking: bool) -> View:
    frontend = Frontend.current()
    if frontend.in_kernel and (mode == "widgets" or (mode == "auto" and frontend.in_browser)):
        return LiveView(job, frontend, blocking=blocking)
    if not blocking and frontend.in_kernel:
        return PinnedView(job._state, frontend)
    return TextView(job._state, frontend, may_redraw=blocking)
