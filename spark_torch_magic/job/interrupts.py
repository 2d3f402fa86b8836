"""Lets an interrupt land only where it cannot leave a job running unseen."""

from __future__ import annotations

import functools
import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_BURST_GAP = 0.05
_PY4J_LOGGERS = [logging.getLogger(name) for name in ("", "py4j.clientserver", "py4j.java_gateway")]
_CHORE_INTERVAL = 0.05


class Interrupts:
    """While entered, counts interrupts, and raises one only inside `allow`.

    The handler that was there still runs, and a SIGINT counts only if that raises KeyboardInterrupt.
    """

    def __init__(self) -> None:
        self.count = 0
        self._heard_at = -_BURST_GAP
        self._is_allowed = self._is_in_action = False
        self._previous: Callable[..., object] | None = None

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread() and callable(
            handler := signal.getsignal(signal.SIGINT)
        ):
            self._previous = handler
            signal.signal(signal.SIGINT, self._hear)
            self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable
            for logger in _PY4J_LOGGERS:
                logger.addFilter(self._is_worth_logging)
        return self

    def __exit__(self, *_: object) -> None:
        # The rest of a burst would land in IPython while it shows the error, and it would then print our frames.
        while (rest := self._heard_at + _BURST_GAP - time.monotonic()) > 0:
            time.sleep(rest)
        if self._previous is not None:
            for logger in _PY4J_LOGGERS:
                logger.removeFilter(self._is_worth_logging)
            sys.unraisablehook = self._report_unraisable
            signal.signal(signal.SIGINT, self._previous)

    def _hear(self, *arguments: object) -> None:
        assert self._previous is not None
        try:
            self._previous(*arguments)
        except KeyboardInterrupt:
            self.count, self._heard_at = self.count + 1, time.monotonic()
            if self._is_allowed:
                self._is_allowed = False
                raise

    def _on_unraisable(self, event: Any) -> None:
        """Python prints and drops an interrupt that lands in a finalizer. It is counted, so let the next one land."""
        if event.exc_type is KeyboardInterrupt and self.count:
            self._is_allowed = self._is_in_action
        else:
            self._report_unraisable(event)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """py4j logs an interrupted call with a long traceback, though the cell's error says all."""
        return not (self.count and record.exc_info and "py4j" in record.pathname)

    def allow(self, action: Callable[[], Result], known: int = 0) -> Result | None:
        """Run `action`, unless or until there are more than `known` interrupts. It then returns None."""
        try:
            try:
                self._is_allowed = self._is_in_action = True
                if self.count == known:
                    return action()
            finally:
                self._is_allowed = self._is_in_action = False
        except KeyboardInterrupt:
            self.count = max(self.count, known + 1)
        except Exception:
            if self.count == known:  # Otherwise some library has turned the interrupt into this.
                raise
        return None


def wait_doing(chore: Callable[[], None] | None, event: threading.Event, timeout: float | None) -> None:
    """Wait for an event. On the main thread, do a chore every so often, which no interrupt can cut short."""
    if chore is None or event.is_set() or threading.current_thread() is not threading.main_thread():
        event.wait(timeout)
        return
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with Interrupts() as interrupts:
        while not (event.is_set() or interrupts.count) and (left := deadline - time.monotonic()) > 0:
            chore()
            interrupts.allow(functools.partial(event.wait, min(left, _CHORE_INTERVAL)))
    if interrupts.count:
        raise KeyboardInterrupt


def plain_interrupt(text: str = "") -> KeyboardInterrupt:
    """Make a KeyboardInterrupt that IPython shows without our frames."""
    error = KeyboardInterrupt(*filter(None, [text]))
    vars(error)["_render_traceback_"] = lambda: [f"\x1b[31mKeyboardInterrupt\x1b[0m{text and ': '}{text}"]
    return error
