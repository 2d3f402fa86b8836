"""The widget view's life: nothing for an instant, then the panel, then the record in its place."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from . import kernel_hook, record
from .feed import Feeds
from .frontend import Frontend
from .protocols import Watched

if TYPE_CHECKING:
    from .panel import Panel
    from .widgets import Kit

# A job that ends sooner costs no widgets, nor the import of ipywidgets.
PANEL_DELAY = 0.2
TICK = 0.15
TICK_PER_CARD = 0.025
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class LiveView:
    """Shows a job as a panel of widgets, and replaces that with the record at the end."""

    def __init__(self, job: Watched, frontend: Frontend, *, blocking: bool) -> None:
        self.pause = PANEL_DELAY
        self._job = job
        self._frontend = frontend
        self._blocking = blocking
        self._feeds = Feeds()
        self._kit: Kit | None = None
        self._panel: Panel | None = None
        self._display_id = uuid.uuid4().hex
        hooked = kernel_hook.install(frontend.shell.kernel)
        self._hint = "" if hooked or not blocking else "interrupt to cancel"
        self._has_display = not blocking
        if not blocking:
            # Claim a place now: by the first tick another cell may be running.
            frontend.display({"text/plain": f"{job._state.title} runs in the background"}, self._display_id)

    def tick(self) -> None:
        if self._panel is None:
            self._open()
        else:
            self._panel.draw()
            self.pause = max(TICK, TICK_PER_CARD * len(self._panel.chosen))

    def _open(self) -> None:
        from .panel import Panel
        from .widgets import Kit

        self.pause = TICK
        self._kit = Kit()
        self._panel = Panel(self._job, self._kit, self._feeds, self._hint)
        self._panel.draw()
        view = {"version_major": 2, "version_minor": 0, "model_id": self._panel.widget.model_id}
        data = {"text/plain": f"{self._job._state.title} is running", WIDGET_VIEW: view}
        publish = self._frontend.update if self._has_display else self._frontend.display
        publish(data, self._display_id)
        self._has_display = True

    def finish(self) -> None:
        try:
            chosen, stacks = (self._panel.chosen, self._panel.stacks) if self._panel else (None, "")
            data = record.bundle(self._job._state, self._feeds, chosen, stacks, in_background=not self._blocking)
            if self._blocking:
                # As a display of its own, since consoles and some runners ignore updates.
                if self._has_display:
                    self._frontend.update({"text/plain": ""}, self._display_id)
                self._frontend.display(data)
            else:
                self._frontend.update(data, self._display_id)
        finally:
            if self._kit is not None:
                self._kit.close()
            self._kit = self._panel = None

    def repeat(self) -> None:
        # A headless runner hears only what is sent while a cell runs.
        if not self._frontend.in_browser:
            self.finish()
