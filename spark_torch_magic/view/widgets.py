"""Makes, updates and closes a panel's widgets, and counts the messages that this costs."""

from __future__ import annotations

import contextvars
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import ipywidgets

from ..versions.ipywidgets import spell_traits
from . import kernel_hook

# The server drops messages beyond its rate limit, whoever sent them. What is left of 100 is for the
# drawing in progress and for the header.
MESSAGES_PER_SECOND = 75


class Kit:
    """Owns a panel's widgets, and paces their messages."""

    def __init__(self) -> None:
        self._widgets: dict[str, Any] = {}
        self._sent: deque[float] = deque(maxlen=MESSAGES_PER_SECOND)
        # Left to itself, every widget would open a layout and a style of its own.
        self._layout = self._own(ipywidgets.Layout())
        self._styles: dict[str, Any] = {}

    @property
    def has_room(self) -> bool:
        """Whether fewer than MESSAGES_PER_SECOND were sent in the last second."""
        return len(self._sent) < MESSAGES_PER_SECOND or time.monotonic() - self._sent[0] > 1

    def make(self, kind: str, *classes: str, **traits: Any) -> Any:
        widget_class = getattr(ipywidgets, kind)
        if hasattr(widget_class, "style"):
            if kind not in self._styles:
                self._styles[kind] = self._own(widget_class.style.klass())
            traits["style"] = self._styles[kind]
        return self._own(widget_class(layout=self._layout, _dom_classes=classes, **spell_traits(widget_class, traits)))

    def set(self, widget: Any, **traits: Any) -> None:
        """One message, or none if nothing differs."""
        changes = {name: value for name, value in traits.items() if getattr(widget, name) != value}
        if changes:
            self._sent.append(time.monotonic())
            with widget.hold_sync():
                for name, value in changes.items():
                    setattr(widget, name, value)

    def discard(self, widgets: Iterable[Any]) -> None:
        for widget in widgets:
            self._sent.append(time.monotonic())
            kernel_hook.listeners.pop(widget.model_id, None)
            del self._widgets[widget.model_id]
            widget.close()

    def close(self) -> None:
        """What there is no room for now is closed on a thread, so that the cell need not wait for it."""
        left = [widget for widget in self._widgets.values() if widget.comm is not None]
        while left and self.has_room:
            self.discard([left.pop()])
        if left:
            in_this_cell = contextvars.copy_context().run
            threading.Thread(target=in_this_cell, args=(self._close_slowly, left), name="closing", daemon=True).start()

    def _close_slowly(self, widgets: list[Any]) -> None:
        for widget in reversed(widgets):
            time.sleep(max(0.0, self._sent[0] + 1 - time.monotonic()))
            self.discard([widget])

    def _own(self, widget: Any) -> Any:
        self._sent.append(time.monotonic())
        self._widgets[widget.model_id] = widget
        return widget
