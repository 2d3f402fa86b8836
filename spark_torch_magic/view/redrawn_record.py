"""Shows a background job in a kernel without widgets, by redrawing its record in one display."""

from __future__ import annotations

import threading
import uuid

from ..job.record.job_record import JobRecord
from . import formatting
from .feed import Feeds
from .frontend import Frontend
from .record import Record

# Shown ahead of time, because a notebook scheduler has stopped recording by the time it ends the kernel.
_UNFINISHED = "This job had not ended by the last update, and the kernel's exit cancels it. To finish, call its wait()."


class RedrawnRecordView:
    """Updates one display in place. Text printed from a thread would land in whichever cell is running."""

    def __init__(self, state: JobRecord, frontend: Frontend, *, outlives_kernel: bool = False) -> None:
        self.pause = 0.25
        self._outlives_kernel = outlives_kernel
        self._state = state
        self._frontend = frontend
        self._feeds = Feeds()
        self._display_id = uuid.uuid4().hex
        self._drawn: object = None
        self._data = {"text/plain": f"{state.title} runs in the background."}
        self._warning = ""
        self._lock = threading.Lock()
        self.show_here()
        if not frontend.in_browser:
            frontend.shell.events.register("post_execute", self._on_cell_end)

    def _on_cell_end(self) -> None:
        """Warn if the job outlives its cell, since nobody is there and that may have been the last."""
        self._frontend.shell.events.unregister("post_execute", self._on_cell_end)
        with self._lock:
            self._warning = "" if self._outlives_kernel else _UNFINISHED
            if self._warning and not self._state.done:
                self._data = {kind: f"{text}\n{_UNFINISHED}" for kind, text in self._data.items()}
                self._frontend.update(self._data, self._display_id)

    def show_here(self) -> None:
        with self._lock:
            self._frontend.display(self._data, self._display_id)

    def tick(self) -> None:
        if (progress := self._state.progress()) != self._drawn:
            self._drawn = progress
            self.finish()

    def finish(self) -> None:
        with self._lock:
            afterword = formatting.unraised_failure(self._state) if self._state.done else self._warning
            self._data = Record(self._state, self._feeds, afterword).bundle()
            self._frontend.update(self._data, self._display_id)
        self.pause = max(0.25, len(self._data["text/html"]) / 100_000)  # At most about 100 kB a second.

    def repeat(self) -> None:
        # A headless runner records only what is sent while a cell runs.
        if not self._frontend.in_browser:
            self.finish()
