"""The view of a job in a browser: a panel of widgets while it runs, which the saved record replaces when it ends."""

from __future__ import annotations

import os
import threading
import time
import uuid
from typing import TYPE_CHECKING, Any

from ...job.diagnosis import hints
from ...job.record.job_record import JobRecord
from ...job.runner.control import JobControl
from .. import formatting, kernel_hook, record
from ..feed import Feeds
from ..frontend import Frontend
from ..html import markup
from ..html.theme import AMBER
from . import closed_panels, snapshot

if TYPE_CHECKING:
    from .job_panel import PanelFrame
    from .log_browser import Page

# A job that ends sooner costs no widgets, nor the import of ipywidgets.
PANEL_DELAY = 0.2
TICK = 0.15
TICK_PER_CARD = 0.025
SNAPSHOT_INTERVAL = 2.0
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": ""}


class LiveView:
    """Shows a job as a panel of widgets with a hidden snapshot below it, and replaces both with the record."""

    def __init__(self, job: JobControl, frontend: Frontend, *, blocking: bool) -> None:
        self.pause = PANEL_DELAY
        self._job = job
        self._frontend = frontend
        self._blocking = blocking
        self._feeds = Feeds()
        self._panel: PanelFrame | None = None
        self._token = uuid.uuid4().hex
        self._main, self._snapshot = self._token, f"{self._token}-snapshot"
        # By display id. Databricks gives each output a frame of its own, where the panel could not hide the snapshot.
        self._outputs: dict[str, dict[str, Any]] = {self._main: {"text/plain": f"{job.record.title} is starting"}}
        if "DATABRICKS_RUNTIME_VERSION" not in os.environ:
            self._outputs[self._snapshot] = _NOTHING
        self._snapshot_due, self._snapshot_of = 0.0, object()
        self._lock = threading.RLock()
        hooked = kernel_hook.install(frontend.shell.kernel)
        self._pages_at_start = kernel_hook.pages_loaded
        self._hint = "" if hooked or not blocking else "interrupt to cancel"
        self._is_shown = False
        if not blocking:
            self.show_here()  # Claim a place now: by the first tick another cell may be running.

    def show_here(self) -> None:
        """Show the job in the running cell. All cells share the same widgets, so a further one costs no messages."""
        with self._lock:
            self._is_shown = True
            for display_id, data in self._outputs.items():
                self._frontend.display(data, display_id)

    def _put(self, display_id: str, data: dict[str, Any]) -> None:
        with self._lock:
            if display_id in self._outputs:
                self._outputs[display_id] = data
                if self._is_shown:
                    self._frontend.update(data, display_id)

    def tick(self) -> None:
        state = self._job.record
        if self._panel is None:
            self._panel = self._open()
        else:
            self._panel.draw()
        self.pause = max(TICK, TICK_PER_CARD * len(self._panel.chosen))
        if time.monotonic() >= self._snapshot_due and (progress := state.progress()) != self._snapshot_of:
            self._snapshot_due, self._snapshot_of = time.monotonic() + SNAPSHOT_INTERVAL, progress
            numbers = markup.with_failed_rank(state, self._panel.chosen)
            self._put(self._snapshot, snapshot.bundle(state, self._feeds, numbers, self._token))
        if not self._is_shown:
            self.show_here()

    def _open(self) -> PanelFrame:
        from .job_panel import Panel
        from .sweep_panel import SweepPanel

        job, frame = self._job, (self._hint, self._token)
        panel = SweepPanel(job, job.record.sweep, *frame) if job.record.sweep else Panel(job, self._feeds, *frame)
        self._panel = panel
        panel.draw()
        self._put(self._main, _widget_bundle(panel.widget, f"[the panel of job {self._job.record.id}]"))
        return panel

    def finish(self) -> None:
        state, panel, self._panel, html = self._job.record, self._panel, None, ""
        try:
            if panel:
                panel.remember()
            afterword = "" if self._blocking else formatting.unraised_failure(state)
            saved = record.Record(state, self._feeds, afterword)
            data, page = saved.bundle(), panel.open_page if panel else None
            # A page that has been reloaded does not get the cell's error either.
            error = markup.preformatted(formatting.traceback(state)) if self._blocking else ""
            advice = (
                f"Since the page was reloaded, saving omits this record. To save it, {hints.how_to_reach(state.id)}."
            )
            html = data["text/html"] + error + markup.note(advice, AMBER)
            if self._blocking:
                self._put(self._snapshot, _NOTHING)
                self._put(self._main, _NOTHING)
                show_record(saved, state, self._frontend, page)  # Anew, since consoles and some runners ignore updates.
            else:
                if self._snapshot in self._outputs:
                    self._put(self._snapshot, _log_browser(saved, state, self._frontend, page) or _NOTHING)
                self._put(self._main, data)
        finally:
            if panel is not None:
                closed_panels.keep(panel.close(html), self._pages_at_start)

    def repeat(self) -> None:
        # A headless runner hears only what is sent while a cell runs.
        if not self._frontend.in_browser:
            self.finish()


def show_record(saved: record.Record, state: JobRecord, frontend: Frontend, page: Page | None = None) -> None:
    """Show an ended job in the running cell: its record, a browser of its logs if they are longer, and its displays."""
    first, *displays = saved.outputs()
    for data in filter(None, [first, _log_browser(saved, state, frontend, page), *displays]):
        frontend.display(data)


def _log_browser(saved: record.Record, state: JobRecord, frontend: Frontend, page: Page | None) -> dict[str, Any]:
    if saved.is_whole or not frontend.in_browser:
        return {}
    from .log_browser import LogBrowser

    return _widget_bundle(LogBrowser(state, page).widget, "")


def _widget_bundle(widget: Any, text: str) -> dict[str, Any]:
    return {"text/plain": text, WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}
