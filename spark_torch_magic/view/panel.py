"""The live panel: a header with its buttons, notes, charts, and the ranks' cards."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ..runtime.protocol.messages import Phase
from . import chart, formatting, kernel_hook, markup
from .card import Card
from .feed import Feeds
from .protocols import Watched
from .theme import AMBER, STYLE_SHEET
from .widgets import Kit

CHART_INTERVAL = 0.5
CHART_BYTES_PER_SECOND = 60_000


class Panel:
    """The widgets of one job. `hint` is shown in place of the controls, where they would not be heard."""

    def __init__(self, job: Watched, kit: Kit, feeds: Feeds, hint: str) -> None:
        self.chosen = markup.first_choice(job._state)
        self.stacks = ""
        self._job = job
        self._state = job._state
        self._kit = kit
        self._feeds = feeds
        self._hint = hint
        self._actions: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._cards: dict[int, Card] = {}
        self._next_card = 0
        self._points_drawn = 0
        self._chart_due = 0.0
        self._cancelled = False
        self._asking_stacks = False

        self._title = kit.make("HTML", value=markup.title(self._state, hint))
        self._notes, self._stacks, self._chart, self._grid = (kit.make("HTML") for _ in range(4))
        self._top = kit.make("Box", "stm-top", children=(self._title,))
        self._shelf = kit.make("Box", "stm-cards")
        self._chooser: Any = None
        if not hint:
            self._stacks_button = self._button(self._ask_stacks, "Stacks", tooltip="Show where each rank is")
            self._cancel_button = self._button(self._cancel, "Cancel", button_style="danger", icon="stop")
            self._lay_controls()
        parts = (self._top, self._notes, self._stacks, self._chart, self._grid, self._shelf)
        self.widget = kit.make("Box", *markup.ROOT_CLASSES, children=(kit.make("HTML", value=STYLE_SHEET), *parts))

    def draw(self) -> None:
        while not self._actions.empty():
            self._actions.get()()
        kit, state = self._kit, self._state
        numbers = markup.with_culprit(state, self.chosen)
        kit.set(self._title, value=markup.title(state, self._hint))
        kit.set(self._notes, value=markup.notes(state))
        kit.set(self._stacks, value=self.stacks)
        kit.set(self._grid, value=markup.grid(state, numbers))
        if not self._hint:
            kit.set(self._stacks_button, disabled=self._asking_stacks)
            kit.set(self._cancel_button, disabled=self._cancelled or state.phase is Phase.CANCELLING)
        self._draw_chart()
        self._shelve(numbers)
        self._draw_cards()

    def _draw_chart(self) -> None:
        points = self._state.metrics.point_count
        if points != self._points_drawn and time.monotonic() >= self._chart_due:
            self._points_drawn = points
            html = chart.html(self._state.metrics, saved=False)
            self._chart_due = time.monotonic() + max(CHART_INTERVAL, len(html) / CHART_BYTES_PER_SECOND)
            self._kit.set(self._chart, value=html)

    def _shelve(self, numbers: list[int]) -> None:
        """Bring the set of cards up to date, as far as there is room for the messages."""
        feeds = {number: self._feeds.of(self._state.ranks[number]) for number in numbers}
        for number, card in list(self._cards.items()):
            if feeds.get(number) is not card.feed and self._kit.has_room:
                del self._cards[number]
                self._kit.set(self._shelf, children=tuple(w for w in self._shelf.children if w is not card.widget))
                card.close()
        for number, feed in feeds.items():
            if number not in self._cards and self._kit.has_room:
                self._cards[number] = Card(self._kit, feed)
        if self._cards.keys() <= feeds.keys():
            self._kit.set(self._shelf, children=tuple(self._cards[n].widget for n in numbers if n in self._cards))

    def _draw_cards(self) -> None:
        """In turn, so that a shortage of messages starves none."""
        cards = list(self._cards.items())
        for _ in cards:
            if not self._kit.has_room:
                return
            self._next_card = (self._next_card + 1) % len(cards)
            number, card = cards[self._next_card]
            card.draw(culprit=number == self._state.failed_rank)

    def _button(self, action: Callable[[], None], description: str, **traits: Any) -> Any:
        button = self._kit.make("Button", description=description, **traits)
        # The kernel's own route serves a background job where there is no hook. Only one of them fires.
        button.on_click(lambda _: self._actions.put(action))
        kernel_hook.listeners[button.model_id] = lambda _: self._actions.put(action)
        return button

    def _lay_controls(self) -> None:
        """A browser holds back a widget's next value until the kernel has handled the last, which a busy
        kernel cannot do. So each choice of ranks is made in a new box.
        """
        old, controls = self._chooser, [self._stacks_button, self._cancel_button]
        if len(self._state.ranks) > markup.ALL_CARDS_UP_TO:
            self._chooser = self._kit.make(
                "Text",
                "stm-chooser",
                value=formatting.ranges(self.chosen),
                description="Show ranks",
                tooltip=f"Up to {markup.ALL_CARDS_UP_TO}, such as 0-3, 17. Then press Enter.",
                continuous_update=False,
            )
            self._chooser.observe(lambda change: self._hear_choice(change["new"]), "value")
            kernel_hook.listeners[self._chooser.model_id] = lambda data: self._hear_choice(
                data.get("state", {}).get("value")
            )
            controls.insert(0, self._chooser)
        self._kit.set(self._top, children=(self._title, *controls))
        self._kit.discard([old] if old else [])

    def _hear_choice(self, text: object) -> None:
        if isinstance(text, str):
            self._actions.put(lambda: self._choose(text))

    def _choose(self, text: str) -> None:
        numbers = formatting.parse_ranges(text, len(self._state.ranks))
        self.chosen = sorted(numbers[: markup.ALL_CARDS_UP_TO]) or self.chosen
        self._lay_controls()

    def _cancel(self) -> None:
        self._cancelled = True
        self._job.cancel()

    def _ask_stacks(self) -> None:
        if not self._asking_stacks:
            self._asking_stacks = True
            threading.Thread(target=self._fetch_stacks, name="torch-distribute-stacks", daemon=True).start()

    def _fetch_stacks(self) -> None:
        try:
            self.stacks = markup.stacks(self._job.stacks(), self._state.elapsed)
        except Exception as error:
            self.stacks = markup.note(f"The stacks could not be read: {error}", AMBER)
        self._asking_stacks = False
