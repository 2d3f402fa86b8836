"""The live panel: a header with its controls, notes, the ranks' cards, charts, and a drawer."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ...job.runner.control import JobControl
from ...runtime.protocol.messages import Phase
from .. import kernel_hook, record
from ..charts import chart
from ..feed import Feed, Feeds
from ..groups import Group, group_ranks
from ..html import markup, profile_table
from ..html.theme import PANEL_SHEET, STYLE_SHEET, sheet
from . import snapshot
from .card import Card
from .drawer import Drawer
from .log_browser import Page
from .rank_chooser import RankChooser
from .search import SearchBox
from .widgets import WidgetKit

READ_BYTES = 16 * 1024
MOST_RANKS_COMPARED = 64
PROFILE_SECONDS = 5
CHART_INTERVAL = 0.5
CHART_BYTES_PER_SECOND = 60_000
_FULL_WIDTH = sheet(".stm-live>.widget-html {flex:1; min-width:0; margin:0}")


@dataclass
class ClosedPanel:
    """The outermost widget of a closed panel, and the record that it can show."""

    html: str
    holder: Any
    widgets: list[Any]

    def fill(self) -> None:
        self.holder.value = self.html

    def resend(self) -> None:
        with kernel_hook.widgets_lock:
            for widget in self.widgets:
                if widget.comm is not None:
                    widget.send_state()

    def close(self) -> None:
        with kernel_hook.widgets_lock:
            for widget in reversed(self.widgets):
                widget.close()


class PanelFrame(ABC):
    """What the panels of a job and of a sweep share.

    `hint` is shown in place of the controls, if the kernel cannot receive clicks.
    """

    def __init__(self, job: JobControl, hint: str, token: str, own_sheet: str = "") -> None:
        self._job, self._state, self._hint, self._token = job, job.record, hint, token
        self._kit = kit = WidgetKit()
        self._cancelled = False
        self._sheets = kit.make("HTML", value=STYLE_SHEET + PANEL_SHEET + own_sheet + snapshot.hiding_sheet(token))
        self._title, self._notes, self._chart = (kit.make("HTML") for _ in range(3))
        self._top, self._drawer = kit.make("Box", "stm-top"), Drawer(kit)
        if not hint:
            self._cancel_button = kit.button(self._cancel, "Cancel", button_style="danger", icon="times")

    @property
    def chosen(self) -> list[int]:
        """The ranks that have cards."""
        return []

    @property
    def open_page(self) -> Page | None:
        return None

    def remember(self) -> None:  # noqa: B027
        """Have the job's record show what the user has asked this panel for."""

    @abstractmethod
    def draw(self) -> None: ...

    def close(self, saved: str) -> ClosedPanel:
        kit, html = self._kit, snapshot.hiding_sheet(self._token)
        self._drawer.show("")
        kit.set(self.widget, children=(self._sheets,), _dom_classes=("stm-live", f"stm-live-{self._token}"))
        kit.set(self._sheets, value="")
        return ClosedPanel(html + _FULL_WIDTH + saved, self._sheets, kit.close(keeping=(self._sheets, self.widget)))

    def _assemble(self, *body: Any) -> None:
        classes = (*markup.ROOT_CLASSES, "stm-live", f"stm-live-{self._token}")
        parts = (self._sheets, self._top, self._notes, *body, self._drawer.widget)
        self.widget = self._kit.make("Box", *classes, children=parts)

    def _cancel(self) -> None:
        self._cancelled = True
        self._job.cancel()


class Panel(PanelFrame):
    """The widgets of one job."""

    def __init__(self, job: JobControl, feeds: Feeds, hint: str, token: str) -> None:
        super().__init__(job, hint, token)
        kit, state = self._kit, self._state
        self._stacks = ""
        self._feeds = feeds
        self._groups: list[Group] = []
        self._merges = True
        self._compares_all = False
        self._cards: dict[int, Card] = {}  # By the first rank of each.
        self._next_card = 0
        self._points_drawn = 0
        self._chart_due = 0.0

        self._grid, self._card_box = kit.make("HTML"), kit.make("Box", "stm-cards")
        self._chips = kit.make("Box", "stm-choice")
        self._chooser: RankChooser | None = None
        self._rank_count = 0
        self._fit_to_ranks()
        if not hint:
            self._stacks_button = kit.button(self._ask_stacks, "Stacks", tooltip="Show where each rank is")
            self._profile_button = kit.button(self._ask_profile, "Profile", tooltip="Show where the time goes")
            tip = "Stop where this iteration ends, and bring back the results as they stand"
            self._keep_button = kit.button(job.finish, "Stop & keep", tooltip=tip) if state.can_finish else None
            self._search = SearchBox(kit, self._drawer, lambda: state)
            tip = "Ranks with the same output share a card"
            self._merge_button = kit.button(self._switch_merging, "Each rank", tooltip=tip)
        self._assemble(self._grid, self._chips, self._card_box, self._chart)

    @property
    def chosen(self) -> list[int]:
        return self._chooser.chosen if self._chooser else markup.default_ranks(self._state)

    @property
    def has_chosen(self) -> bool:
        return bool(self._chooser and self._chooser.has_chosen)

    @property
    def answers(self) -> str:
        """The last stacks, and the search results if they are open."""
        return self._stacks + (self._drawer.html if 'stm-found"' in self._drawer.html else "")

    def remember(self) -> None:
        record.remember(self._state, self.chosen if self.has_chosen else None, self.answers)

    @property
    def open_page(self) -> Page | None:
        pagers = [card.pager for card in self._cards.values() if card.pager and card.pager.page]
        pages = ((rank.rank, pager.span) for pager in pagers for rank in self._state.all_ranks if rank.log is pager.log)
        return next(pages, None)

    def _fit_to_ranks(self) -> None:
        """Set up for the job's number of ranks, which can grow if it was given a range."""
        if (count := len(self._state.all_ranks)) == self._rank_count:
            return
        self._rank_count, self._compares_all = count, markup.ALL_CARDS_UP_TO < count <= MOST_RANKS_COMPARED
        if self._chooser:
            self._chooser.renew_chips()
        elif count > markup.ALL_CARDS_UP_TO and not self._hint:
            self._chooser = RankChooser(self._kit, self._state, self._token)

    def draw(self) -> None:
        self._fit_to_ranks()
        kit, state, chooser = self._kit, self._state, self._chooser
        kit.begin_tick()
        self._groups = self._group_ranks()
        numbers = sorted(rank.rank for group in self._groups for rank in group.ranks)
        kit.set(self._title, value=markup.title(state, self._hint, is_live=True))
        kit.set(self._notes, value=markup.notes(state) + (chooser.refusal if chooser else ""))
        controls = []
        if not self._hint:
            kit.set(self._cancel_button, disabled=self._cancelled or state.phase is Phase.CANCELLING)
            if keep := self._keep_button if state.is_live else None:
                kit.set(
                    keep,
                    disabled=self._cancel_button.disabled or state.is_finishing or state.phase is not Phase.RUNNING,
                )
            controls = [
                each
                for each in (
                    self._stacks_button,
                    self._profile_button if state.is_live else None,
                    keep,
                    self._cancel_button,
                    self._search.widget,
                )
                if each
            ]
        if chooser:
            chooser.draw(numbers)
            kit.set(self._chips, children=(chooser.colours, chooser.chips, chooser.entry))
        else:
            kit.set(self._grid, value=markup.grid(state, numbers))
        kit.set(self._top, children=(self._title, *controls))
        self._drawer.draw()
        self._draw_chart()
        self._update_cards()
        self._draw_cards()

    def _draw_chart(self) -> None:
        points = self._state.metrics.point_count
        if points != self._points_drawn and time.monotonic() >= self._chart_due:
            self._points_drawn = points
            html = chart.html(self._state, saved=False)
            self._chart_due = time.monotonic() + max(CHART_INTERVAL, len(html) / CHART_BYTES_PER_SECOND)
            self._kit.set(self._chart, value=html)

    def _group_ranks(self) -> list[Group]:
        """Group all of a large job's ranks while a few cards can show them, and from then on only the chosen ones."""
        state = self._state
        if self._compares_all and not self.has_chosen:
            feeds = [self._feeds.of(rank) for rank in state.all_ranks]
            is_flooded = sum(feed.backlog for feed in feeds) > markup.ALL_CARDS_UP_TO * READ_BYTES
            if not is_flooded and len(groups := self._read_and_group(feeds)) <= markup.CARDS_AT_FIRST:
                return groups
            self._compares_all = False
        numbers = markup.with_failed_rank(state, self.chosen)
        return self._read_and_group([self._feeds.of(state.all_ranks[number]) for number in numbers])

    def _read_and_group(self, feeds: list[Feed]) -> list[Group]:
        for feed in feeds:
            feed.advance(READ_BYTES)
        return group_ranks(self._state, feeds, merge=self._merges and not self.has_chosen)

    def _update_cards(self) -> None:
        """Add and remove cards to match the groups, as far as the budget of widget messages allows."""
        groups = {group.ranks[0].rank: group for group in self._groups}
        for number, card in list(self._cards.items()):
            if number in groups:
                card.group = groups[number]
            elif self._kit.has_room:
                del self._cards[number]
                self._kit.set(
                    self._card_box, children=tuple(w for w in self._card_box.children if w is not card.widget)
                )
                card.close()
        for number, group in groups.items():
            if number not in self._cards and self._kit.has_room:
                self._cards[number] = Card(self._kit, group, receives_clicks=not self._hint)
        if self._cards.keys() <= groups.keys():
            self._kit.set(self._card_box, children=tuple(self._cards[n].widget for n in groups if n in self._cards))

    def _draw_cards(self) -> None:
        """Redraw the cards in rotation, so that none is left stale when the budget of messages runs out."""
        cards, groups = list(self._cards.values()), self._groups
        merged = next((group for group in groups if len(group.ranks) > 1), None)
        with_button = None if self._hint or self._chooser else merged if self._merges else groups[0]
        if with_button:
            self._kit.set(self._merge_button, description="Each rank" if self._merges else "Merge ranks")
        for _ in cards:
            if not self._kit.has_room:
                return
            self._next_card = (self._next_card + 1) % len(cards)
            card = cards[self._next_card]
            card.draw(
                markup.card_classes(card.group, groups), self._merge_button if card.group is with_button else None
            )

    def _switch_merging(self) -> None:
        self._merges = not self._merges

    def _ask_stacks(self) -> None:
        def fetch(_: object) -> str:
            self._stacks = markup.stacks(self._job.stacks(), self._state.elapsed)
            return self._stacks

        self._drawer.ask("Asking the ranks", fetch)

    def _ask_profile(self) -> None:
        self._drawer.ask(
            f"Profiling for {PROFILE_SECONDS} s", lambda _: profile_table.html(self._job.profile(PROFILE_SECONDS))
        )
