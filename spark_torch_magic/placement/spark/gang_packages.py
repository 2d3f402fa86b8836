"""The packages that `--pip` gives one gang on Spark: those of its first task, and those that later tasks add."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from ...errors import JobCancelled
from ...pip_option import AUTO
from ...runtime.protocol import messages as m
from ...runtime.protocol.packages import ExecutorPython
from ...settings import Settings
from .. import bundle
from ..packages import gathering, notebook_packages
from . import executor_python
from .session import Session
from .stage import Stage

_TICK = 0.01
_WAITING = "--pip has to ask an executor what it has installed, and Spark has not started that task yet."


class GangPackages:
    """Gathers the packages for a gang's next task, and remembers those that its ranks have been sent."""

    def __init__(self, settings: Settings, emit: Callable[[m.Event], None]) -> None:
        self.editable_modules: dict[str, str] = {}
        self._settings = settings
        self._emit = emit
        self._python: ExecutorPython | None = None
        self._sent: list[gathering.Gathered] = []
        self._next: gathering.Gathered | None = None

    def gather(
        self, task: m.Task, path: Sequence[str], session: Session, running: Stage | None, cancel: threading.Event
    ) -> None:
        """Gather a task's packages. `running` is the stage of kept ranks, which may leave no slot for another task."""
        self._next = None
        self._emit(m.Progress(m.Phase.GATHERING_PACKAGES))
        while running is not None and running.not_unpacked:
            key = running.not_unpacked.pop()
            self._sent = [each for each in self._sent if each.packages and each.packages.key != key]
        if running is not None and self._python is None:
            running.ask_for_python()
            while running.python is None:
                if cancel.wait(_TICK):
                    raise JobCancelled("Gathering packages was cancelled.")
            self._python = running.python
        imported = bundle.own_modules(task, path, lambda _: None).imported if AUTO in task.pip else {}
        with gathering.one_at_a_time(cancel):
            if self._python is None:
                waiting = m.Progress(m.Phase.WAITING_FOR_SLOTS, stall=_WAITING)
                notebook = notebook_packages.current(path)
                self._python = executor_python.describe(session, notebook, cancel, lambda: self._emit(waiting))
                self._emit(m.Progress(m.Phase.GATHERING_PACKAGES))
            python, are_running = gathering.with_packages(self._python, self._sent), running is not None
            found = gathering.gather(task.pip, imported, path, python, self._settings, cancel, are_running=are_running)
        for text in [found.summary] * bool(found.packages) + found.notices:
            self._emit(m.Notice(text, is_lasting=True))
        self._emit(m.Progress(m.Phase.STARTING))
        self._next = found

    def take(self) -> gathering.Gathered | None:
        """Return what was last gathered, if it has any package, and count it as sent."""
        found, self._next = self._next, None
        if found is None or found.packages is None:
            return None
        self._sent.append(found)
        self.editable_modules |= found.editable_modules
        return found
