"""The foot of the panel, where stacks and search results appear without moving anything else."""

from __future__ import annotations

import threading
from collections.abc import Callable

from . import markup
from .theme import AMBER
from .widgets import Kit


class Drawer:
    """Shows the answer to the newest question. Each is worked out on a thread, so that the panel keeps moving."""

    def __init__(self, kit: Kit) -> None:
        self.widget = kit.make("Box", "stm-drawer")
        self._kit = kit
        self._parts: tuple[object, ...] = ()
        self._html = ""
        self._question = object()
        self._answering = threading.Lock()

    def ask(self, waiting: str, answer: Callable[[Callable[[], bool]], str]) -> None:
        """`answer` returns HTML. It gets a function that says whether it is still wanted."""

        def work() -> None:
            try:
                html = answer(lambda: self._question is question)
            except Exception as error:
                html = markup.note(f"That could not be read: {error}", AMBER)
            with self._answering:
                self._html = html if self._question is question else self._html

        question = self.show(markup.excerpt("\u2026", waiting))
        threading.Thread(target=work, name="torch-distribute-drawer", daemon=True).start()

    def show(self, html: str) -> object:
        with self._answering:
            self._question, self._html = object(), html
            return self._question

    def draw(self) -> None:
        kit, html = self._kit, self._html
        if html and not self._parts:
            self._parts = (kit.make("HTML"), kit.button(lambda: self.show(""), "Close"))
        if html:
            kit.set(self._parts[0], value=html)
        kit.set(self.widget, children=self._parts if html else ())
