"""Reads a line from the user, in a way that can be given up."""

from __future__ import annotations

import builtins
import getpass
import signal
import threading
from collections.abc import Callable

from .. import kernel_hook

# Ignored by default, so one that comes late does no harm.
_NUDGE = signal.SIGURG
_INTERVAL = 0.05


class _Unwanted(BaseException):
    """Not an Exception, which ipykernel would log and then go on waiting."""


def read(prompt: str, is_wanted: Callable[[], bool], *, is_secret: bool = False) -> str | None:
    """Return None as soon as the line is no longer wanted. The panel's buttons are heard meanwhile."""
    is_reading, main, over = True, threading.get_ident(), threading.Event()

    def look(*_: object) -> None:
        nonlocal is_reading
        if is_reading:
            is_reading = False  # Also while it pumps, so that this is not entered twice.
            kernel_hook.pump()
            if not is_wanted():
                raise _Unwanted
            is_reading = True

    def nudge() -> None:
        while not over.wait(_INTERVAL):
            if kernel_hook.needs_pump() or not is_wanted():
                signal.pthread_kill(main, _NUDGE)

    previous = signal.signal(_NUDGE, look)
    try:
        threading.Thread(target=nudge, name="torch-distribute-prompt", daemon=True).start()
        try:
            # ipykernel replaces both for each cell, so they are looked up now.
            return getpass.getpass(prompt) if is_secret else builtins.input(prompt)
        finally:
            is_reading = False
    except _Unwanted:
        return None
    finally:
        over.set()
        signal.signal(_NUDGE, previous)
