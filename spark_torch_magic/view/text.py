"""Shows a job as lines prefixed with their rank, for terminals, pipes and headless notebooks."""

from __future__ import annotations

import shutil
import sys
import time
import uuid

from ..job.record.displays import Shown
from ..job.record.job_record import JobRecord
from ..runtime.protocol.messages import Phase
from . import formatting, record, sweep_html, sweep_text
from .charts import chart
from .feed import Feed, Feeds, text_of
from .frontend import Frontend
from .html import markup, profile_table
from .terminal.line import Line

# Rate limits for one rank's output. In a job of more than FULL_SHARES ranks, all share that many ranks' worth.
BURST_BYTES = 256 * 1024
BYTES_PER_SECOND = 16 * 1024
FULL_SHARES = 2
LEAST_READ = 2048
# Rate limits for figures and other rich displays, for the whole job.
DISPLAY_BURST_BYTES = 16 << 20
DISPLAY_BYTES_PER_SECOND = 64 * 1024

# Where lines cannot be redrawn, an unfinished one is first printed after this many seconds, and then at growing gaps.
FIRST_PREVIEW = 0.15
FIRST_PREVIEW_OF_BAR = 2.0
LEAST_GAP, MOST_GAP = 10.0, 300.0
# Seconds between lines with the latest metrics, so that a run that is cut off still shows some.
METRICS_GAP = 60.0


class _TokenBucket:
    """A token bucket, which limits the rate of output in bytes."""

    def __init__(self, burst: float, per_second: float) -> None:
        self.left = self._burst = burst
        self._per_second = per_second
        self._at = time.monotonic()

    def refill(self) -> None:
        now = time.monotonic()
        self.left = min(self._burst, self.left + (now - self._at) * self._per_second)
        self._at = now


class _PreviewTimer:
    """Decides when to print a rank's unfinished lines, such as a progress bar: soon at first, then ever more rarely."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._printed: list[str] = []
        self._printed_at = 0.0

    def restart(self) -> None:
        self._began, self._printed = None, []

    def due(self, lines: list[Line]) -> bool:
        now, texts = time.monotonic(), [line.text for line in lines]
        if not lines:
            self.restart()
            return False
        if self._began is None:
            self._began = now
        if self._printed:
            gap = min(MOST_GAP, max(LEAST_GAP, self._printed_at - self._began))
            due_at = self._printed_at + gap
        else:
            due_at = self._began + (FIRST_PREVIEW_OF_BAR if lines[0].redrawn else FIRST_PREVIEW)
        if now < due_at or texts == self._printed:
            return False
        self._printed, self._printed_at = texts, now
        return True


class TextView:
    """Prints a job's output as it comes, with `[rank N]` before each line."""

    pause = 0.1

    def __init__(self, state: JobRecord, frontend: Frontend, *, may_redraw: bool) -> None:
        self._state = state
        self._frontend = frontend
        self._on_terminal = not frontend.in_kernel and bool(sys.stdout and sys.stdout.isatty())
        self._coloured = frontend.in_kernel or self._on_terminal
        self._is_in_background = not may_redraw
        self._redraws = may_redraw and (self._on_terminal or frontend.in_browser)
        self._feeds = Feeds()
        self._budgets: dict[int, _TokenBucket] = {}
        self._previews: dict[int, _PreviewTimer] = {}
        self._display_budget = _TokenBucket(DISPLAY_BURST_BYTES, DISPLAY_BYTES_PER_SECOND)
        self._token = uuid.uuid4().hex
        self._places: dict[int, set[int]] = {}  # By rank, those of its displays that have an output here.
        self._postponed: dict[tuple[int, int], Shown] = {}  # Redrawings that the budget held back, by rank and place.
        self._notices_printed = self._sent_lines_printed = self._trials_printed = 0
        self._status_lines = ("", "")
        self._metrics_due, self._points_printed = time.monotonic() + METRICS_GAP, 0
        self._phases_to_print = {
            Phase.QUEUED,
            Phase.WAITING_FOR_ANOTHER_JOB,
            Phase.WAITING_FOR_SLOTS,
            Phase.LOADING_DATA,
        }
        self._queued: list[str] = []
        self._footer: list[str] = []

    def tick(self) -> None:
        state = self._state
        if (phase := state.phase) in self._phases_to_print:
            self._phases_to_print.remove(phase)
            self._queued.append(f"[job] {formatting.phase(state, phase)}")
        self._collect(final=False)
        if time.monotonic() > self._metrics_due and state.metrics.point_count > self._points_printed:
            self._metrics_due, self._points_printed = time.monotonic() + METRICS_GAP, state.metrics.point_count
            self._queued += [f"[job] so far: {line}" for line in chart.summary(state.metrics)]
        printed, self._status_lines = self._status_lines, (state.interrupted, state.stall)
        self._queued += [f"[job] {line}" for line in self._status_lines if line and line not in printed]
        self._flush(self._unsettled() if self._redraws else [])

    def finish(self) -> None:
        self._collect(final=True)
        for key, shown in self._postponed.items():
            self._frontend.update(shown.data, self._display_id(*key))
        if any(self._feeds.of(rank).has_skipped for rank in self._state.all_ranks):
            self._queued.append(f"[job] {record.logs_hint(self._state)}")
        if self._frontend.in_kernel and (bundle := self._charts()):
            self._flush([])
            self._frontend.display(bundle)
        else:
            self._queued += [f"[job] {line}" for line in chart.summary(self._state.metrics)]
        if (profile := self._state.profile) and self._frontend.in_kernel:
            self._flush([])
            self._frontend.display({"text/plain": profile.as_text(), "text/html": profile_table.standalone(profile)})
        elif profile:
            self._queued += [f"[job] {line}" for line in profile.as_text().splitlines()]
        self._queued.append(formatting.outcome(self._state))
        if self._is_in_background and (detail := formatting.unraised_failure(self._state)):
            self._queued.append(detail)
        self._flush([])

    def _charts(self) -> dict[str, str]:
        if (sweep := self._state.sweep) is None:
            return chart.bundle(self._state)
        html = markup.standalone("".join(sweep_html.record_parts(self._state, sweep)))
        return {"text/plain": f"[the table and charts of {sweep_text.progress(sweep)}]", "text/html": html}

    def show_here(self) -> None:
        print(record.Record(self._state, Feeds()).bundle()["text/plain"])

    def repeat(self) -> None:
        pass

    def _collect(self, *, final: bool) -> None:
        notices = self._state.notices[self._notices_printed :]
        self._notices_printed += len(notices)
        sent = self._state.sent_lines[self._sent_lines_printed :]
        self._sent_lines_printed += len(sent)
        self._queued += [f"[job] {line}" for line in (*sent, *notices)]
        if sweep := self._state.sweep:
            ended = sweep.ended[self._trials_printed :]
            self._trials_printed += len(ended)
            self._queued += [*(sweep_text.line(sweep, trial) for trial in ended), *sweep_text.summary(sweep) * final]
        for rank in self._state.all_ranks:
            self._collect_rank(self._feeds.of(rank), final)

    def _collect_rank(self, feed: Feed, final: bool) -> None:
        number = feed.rank.rank
        share = min(1.0, FULL_SHARES / len(self._state.all_ranks))
        if number not in self._budgets:
            self._budgets[number] = _TokenBucket(BURST_BYTES * share, BYTES_PER_SECOND * share)
            self._previews[number] = _PreviewTimer()
        budget, previews = self._budgets[number], self._previews[number]
        budget.refill()
        # In a flood, wait for a second's worth of budget, or the "skipped" remarks would be a flood themselves.
        least_read = max(LEAST_READ, int(BYTES_PER_SECOND * share))
        if not final and budget.left < min(feed.backlog + 1, least_read):
            return
        items = feed.advance(max(int(budget.left), least_read), final=final)
        for item in items:
            for line in self._display(number, item) if isinstance(item, Shown) else (item,):
                self._queued.append(self._prefixed(number, line))
                budget.left -= len(self._queued[-1])
        budget.left = max(budget.left, -least_read)
        unsettled = feed.unsettled()
        # Lines that scroll past above a bar do not make it a new bar.
        if items and not (unsettled and unsettled[0].redrawn):
            previews.restart()
        if not self._redraws and previews.due(unsettled):
            self._queued += [f"{self._prefixed(number, line)} [...]" for line in unsettled if line.plain()]

    def _display(self, number: int, shown: Shown) -> list[Line]:
        """Display a rich output and return no lines. With no kernel, or no budget left, return its text instead."""
        size, key = sum(map(len, shown.data.values())), (number, shown.place)
        places = self._places.setdefault(number, set())
        self._display_budget.refill()
        self._postponed.pop(key, None)
        if shown.place in places and size > self._display_budget.left:
            self._postponed[key] = shown
            return []
        if not self._frontend.in_kernel or size > self._display_budget.left:
            return text_of(shown)
        self._display_budget.left -= size
        # One that takes an earlier display's place, after `clear_output` or as an update, replaces it here too.
        if shown.place in places:
            self._frontend.update(shown.data, self._display_id(*key))
            return []
        if (missed := shown.place - max(places, default=-1) - 1) > 0:
            self._queued.append(f"[rank {number}] [{formatting.count(missed, 'display')} not kept]")
        places.add(shown.place)
        self._queued.append(f"[rank {number}]")
        self._flush([])
        self._frontend.display(shown.data, self._display_id(*key))
        return []

    def _display_id(self, rank: int, place: int) -> str:
        return f"{self._token}-{rank}-{place}"

    def _prefixed(self, number: int, line: Line) -> str:
        return f"[rank {number}] {line.ansi() if self._coloured and line.styles else line.plain()}"

    def _unsettled(self) -> list[str]:
        lines = [
            f"[rank {rank.rank}] {line.plain().expandtabs()}"
            for rank in self._state.all_ranks
            for line in self._feeds.of(rank).unsettled()
            if line.plain()
        ]
        if self._on_terminal:
            columns, rows = shutil.get_terminal_size()
            return [line[: columns - 1] for line in lines[: max(1, rows // 2)]]
        # A notebook's stream knows \r but not cursor-up, so there the bars share one line.
        return ["  ".join(lines)[:240]] if lines else []

    def _flush(self, footer: list[str]) -> None:
        """Print the queued lines, and redraw `footer`, the unfinished lines, below them."""
        if not self._queued and footer == self._footer:
            return
        erase = ""
        if self._footer and self._on_terminal:
            erase = "\r" + "\x1b[A" * (len(self._footer) - 1) + "\x1b[J"
        elif self._footer:
            erase = "\r" + " " * len(self._footer[0]) + "\r"
        text = erase + "".join(f"{line}\n" for line in self._queued) + "\n".join(footer)
        self._queued, self._footer = [], footer
        if sys.stdout is not None:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
            sys.stdout.flush()
