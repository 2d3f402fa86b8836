"""Search and paging for a job that has ended, below a record that has only the end of its output."""

from __future__ import annotations

import threading
import weakref
from collections import deque

from ...errors import DistributeError
from ...job.poller import NextCall, Poller
from ...job.record.job_record import JobRecord
from ...job.record.logs import RankLog
from ...job.storage import history
from ..html import markup
from ..html.theme import AMBER, PANEL_SHEET, STYLE_SHEET
from .drawer import Drawer
from .pager import Pager
from .search import SearchBox
from .widgets import WidgetKit

MOST_OPEN = 50
Page = tuple[int, tuple[int, int]]  # A rank, and two offsets in its log.

_poller = Poller("log browsers")
_open: deque[LogBrowser] = deque()


class LogBrowser:
    """A row of widgets that is redrawn after each click. It does not keep its job from making room for newer ones."""

    def __init__(self, state: JobRecord, page: Page | None) -> None:
        self._kit = kit = WidgetKit(lambda: _poller.add(self._draw, now=True))
        self._lock = threading.Lock()
        self._is_closed = False
        self._id, self._weak_state, self._rank_count = state.id, weakref.ref(state), len(state.all_ranks)
        self._rank = page[0] if page else state.failed_rank or 0
        self._sheets = kit.make("HTML", value=STYLE_SHEET + PANEL_SHEET)
        self._drawer = Drawer(kit)
        self._search = SearchBox(kit, self._drawer, self._state)
        self._pager = Pager(kit, self._end_of_log, "Hide")
        self._chooser = self._make_chooser()
        self._tools, self._top = kit.make("Box", "stm-tools"), kit.make("Box", "stm-top")
        self.widget = kit.make("Box", *markup.ROOT_CLASSES, "stm-browser", "stm-tall")
        if page:
            self._pager.show(state.all_ranks[self._rank].log, page[1])
        self._draw()
        _open.append(self)
        if len(_open) > MOST_OPEN:
            _open.popleft().close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._kit.close()

    def _state(self) -> JobRecord:
        if (state := self._weak_state() or history.find(self._id)) is None:
            raise DistributeError(f"Job {self._id} has made room for newer ones. To keep logs, pass --log-dir.")
        return state

    def _end_of_log(self) -> tuple[RankLog, int]:
        log = self._state().all_ranks[self._rank].log
        return log, log.size

    def _make_chooser(self) -> object:
        options = [f"rank {number}" for number in range(self._rank_count)]
        return self._kit.single_use(self._choose, "index", "Dropdown", "stm-rank", options=options, index=self._rank)

    def _choose(self, rank: int) -> None:
        self._rank = rank
        self._kit.discard([self._chooser])
        self._chooser = self._make_chooser()
        self._pager.hide()
        self._pager.show_earlier()

    def _draw(self) -> NextCall:
        with self._lock:
            if self._is_closed:
                return None
            kit, drawer = self._kit, self._drawer
            try:
                kit.begin_tick()
            except DistributeError as error:
                drawer.show(markup.note(str(error), AMBER))
            is_working = (
                drawer.is_working
            )  # Read first, so that an answer which comes during the drawing is not missed.
            drawer.draw()
            kit.set(self._tools, children=(self._chooser, *self._pager.buttons))
            kit.set(self._top, children=(self._tools, self._search.widget))
            kit.set(self.widget, children=(self._sheets, self._top, *filter(None, [self._pager.page]), drawer.widget))
            return "soon" if is_working else None


def close_all() -> None:
    while _open:
        _open.pop().close()
