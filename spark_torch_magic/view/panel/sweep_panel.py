"""The live panel of a sweep: its controls, progress, a page of trials, charts, and a drawer for one trial's output."""

from __future__ import annotations

import functools
import math
import time
from typing import Any

from ...job.record.trials import SweepRecord, Trial
from ...job.runner.control import JobControl
from ...runtime.protocol.messages import Phase
from .. import sweep_html, sweep_text
from ..charts import trial_charts
from ..html import markup
from .job_panel import CHART_BYTES_PER_SECOND, CHART_INTERVAL, PanelFrame

PAGE_ROWS = 12
_TABLE_INTERVAL = 0.5
_OUTPUT_INTERVAL = 1.0
_OUTPUT_BYTES = 16 * 1024


class SweepPanel(PanelFrame):
    """The widgets of one sweep. Their number, and so that of its messages, does not grow with the trials."""

    def __init__(self, job: JobControl, sweep: SweepRecord, hint: str, token: str) -> None:
        super().__init__(job, hint, token, sweep_html.SHEET)
        kit, self._sweep = self._kit, sweep
        self._overview, self._table, self._range = (kit.make("HTML") for _ in range(3))
        self._openers, self._pages = kit.make("Box", "stm-openers"), kit.make("Box", "stm-tools", "stm-pages")
        self._buttons: list[Any] = []
        self._turners: tuple[Any, ...] = ()
        self._rows: list[Trial] = []
        self._page = 0
        self._opened: int | None = None
        self._table_of = self._chart_of = -1  # The sweep's count of changes when each was drawn.
        self._table_due = self._chart_due = self._output_due = 0.0
        if not hint:
            tip = "Cancel the other trials, and bring back the results of the best so far"
            self._keep_button = kit.button(job.finish, "Stop & keep", tooltip=tip)
        rows = kit.make("Box", "stm-rows", children=(self._openers, self._table))
        self._assemble(self._overview, rows, self._pages, self._chart)

    def draw(self) -> None:
        kit, state, sweep, now = self._kit, self._state, self._sweep, time.monotonic()
        kit.begin_tick()
        kit.set(self._title, value=markup.title(state, self._hint, is_live=True))
        kit.set(self._notes, value=markup.notes(state))
        controls = []
        if not self._hint:
            is_stopping = self._cancelled or state.phase is Phase.CANCELLING
            kit.set(self._cancel_button, disabled=is_stopping)
            kit.set(self._keep_button, disabled=is_stopping or state.is_finishing or sweep.best is None)
            controls = [*[self._keep_button] * state.can_finish, self._cancel_button]
        kit.set(self._top, children=(self._title, *controls))
        if sweep.changes != self._table_of and now >= self._table_due and kit.has_room:
            self._table_of, self._table_due = sweep.changes, now + _TABLE_INTERVAL
            self._draw_table()
        if sweep.changes != self._chart_of and now >= self._chart_due:
            self._chart_of, html = sweep.changes, trial_charts.html(sweep, saved=False)
            self._chart_due = now + max(CHART_INTERVAL, 2 * len(html) / CHART_BYTES_PER_SECOND)
            kit.set(self._chart, value=html)
        self._draw_output()

    def _draw_table(self) -> None:
        kit, ranked = self._kit, sweep_text.ranked(self._sweep)
        self._page = max(0, min(self._page, math.ceil(len(ranked) / PAGE_ROWS) - 1))
        first = self._page * PAGE_ROWS
        rows = self._rows = ranked[first : first + PAGE_ROWS]
        for index, trial in enumerate(rows):
            if index == len(self._buttons):
                action = functools.partial(self._open, index)
                self._buttons.append(kit.button(action, f"trial {trial.number}", disabled=bool(self._hint)))
            kit.set(self._buttons[index], description=f"trial {trial.number}")
        kit.set(self._openers, children=tuple(self._buttons[: len(rows)]))
        kit.set(self._overview, value=sweep_html.overview(self._sweep))
        kit.set(self._table, value=sweep_html.table(self._sweep, rows, saved=False))
        if len(ranked) > PAGE_ROWS and not self._hint:
            self._turners = self._turners or tuple(
                kit.button(functools.partial(self._turn, by), word) for word, by in (("Previous", -1), ("Next", 1))
            )
            kit.set(self._range, value=f"&nbsp;{first + 1:,} to {first + len(rows):,} of {len(ranked):,}")
            kit.set(self._pages, children=(*self._turners, self._range))

    def _turn(self, by: int) -> None:
        self._page, self._table_of, self._table_due = self._page + by, -1, 0.0

    def _open(self, index: int) -> None:
        if index < len(self._rows):
            self._opened, self._output_due = self._rows[index].number, 0.0

    def _draw_output(self) -> None:
        """Keep the opened trial's output up to date, until the drawer is closed."""
        if self._output_due and not self._drawer.html:
            self._opened = None
        trial = None if self._opened is None else self._sweep.find(self._opened)
        if trial is not None and (began := time.monotonic()) >= self._output_due:
            self._drawer.show(sweep_html.output(self._sweep, trial, _OUTPUT_BYTES))
            # That of another process is read from its folder, which takes longer the longer its logs are.
            pause = max(_OUTPUT_INTERVAL, 10 * (time.monotonic() - began))
            self._output_due = began + pause if trial.status in ("starting", "running") else math.inf
        self._drawer.draw()
