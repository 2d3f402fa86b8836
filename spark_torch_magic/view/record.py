"""Renders the record of a job that is saved in the notebook: HTML and text of bounded size, with no widgets."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from ..job.diagnosis import hints
from ..job.record.displays import Shown
from ..job.record.job_record import JobRecord
from . import formatting, sweep_html, sweep_text
from .charts import chart
from .feed import Feed, Feeds, text_of
from .groups import Group, group_ranks
from .html import export, markup, profile_table
from .html.theme import BLUE, BORDER, LOG_HEIGHT, MUTED, RED
from .terminal.line import Line

# Budgets for the whole job, which its ranks share.
READ_BYTES = 512 * 1024
TAIL_BYTES = 128 * 1024
DISPLAY_BYTES = 4 << 20

# Limits for one card.
MOST_READ_BYTES = 64 * 1024
MOST_TAIL_BYTES = 64 * 1024
PLAIN_TAIL_LINES = 20

Bundle = dict[str, str]


class _Tail(NamedTuple):
    """The end of a card's output."""

    lines: list[Line]
    is_whole: bool


@dataclass(frozen=True)
class _AsLeft:
    """What the user had asked the panel for when its job ended."""

    chosen: list[int] | None = None
    answers: str = ""  # Stacks and search results, in HTML.


_as_left: dict[int, _AsLeft] = {}  # By the id of the `JobRecord` object.


def remember(state: JobRecord, chosen: list[int] | None, answers: str) -> None:
    """Have every later record of this job show any ranks that the user chose, and this HTML below its charts."""
    _as_left[id(state)] = _AsLeft(chosen, answers)
    weakref.finalize(state, _as_left.pop, id(state), None)


class Record:
    """A job's record, laid out like its panel. `afterword` is plain text for its end, such as a traceback."""

    def __init__(self, state: JobRecord, feeds: Feeds, afterword: str = "") -> None:
        self._state, self._afterword = state, afterword
        self._as_left = _as_left.get(id(state), _AsLeft())
        self._chosen = markup.with_failed_rank(state, self._as_left.chosen or markup.default_ranks(state))
        others = [number for number in range(len(state.all_ranks)) if number not in self._chosen]
        self._feeds = {
            number: _up_to_date(feeds.of(state.all_ranks[number]), len(numbers), final=state.done)
            for numbers in (self._chosen, others)
            for number in numbers
        }
        groups = group_ranks(state, self._feeds.values())
        if len(groups) <= markup.CARDS_AT_FIRST and not self._as_left.chosen:
            self._chosen = sorted(self._feeds)
        self._shown = [group for group in groups if group.ranks[0].rank in self._chosen]
        self._folded = [group for group in groups if group.ranks[0].rank not in self._chosen]
        self._tails = {
            id(group): _tail(group.longest, group.unsettled(), min(MOST_TAIL_BYTES, TAIL_BYTES // len(part)))
            for part in (self._shown, self._folded)
            for group in part
        }
        self._displays = _displays_that_fit([*self._shown, *self._folded])
        self.is_whole = all(tail.is_whole for tail in self._tails.values())

    def bundle(self) -> Bundle:
        """Render it as one output, with the ranks' displays inside their cards."""
        return {"text/plain": self._plain_text(), "text/html": self._html(embed=True)}

    def outputs(self) -> list[Bundle]:
        """Render it as an output, followed by the ranks' displays. Only so do exports and viewers keep those."""
        outputs = [{"text/plain": self._plain_text(), "text/html": self._html(embed=False)}]
        having = [group for group in self._shown if self._displays[id(group)]]
        for group in having:
            if len(having) > 1:
                names = formatting.rank_names([rank.rank for rank in group.ranks])
                outputs.append({"text/plain": f"[{names}]", "text/html": f"<b>{names}</b>"})
            outputs += [shown.data for shown in self._displays[id(group)]]
        return outputs

    def _html(self, *, embed: bool) -> str:
        state = self._state
        top = f'<div class="stm-top">{markup.title(state)}</div>{markup.notes(state)}'
        parts = sweep_html.record_parts(state, state.sweep) if state.sweep else self._parts(embed)
        return markup.standalone("".join([top, *parts, markup.preformatted(self._afterword)]))

    def _parts(self, embed: bool) -> list[str]:
        state = self._state
        parts = [
            markup.grid(state, self._chosen),
            self._cards(self._shown, embed),
            chart.html(state, saved=True),
            profile_table.html(state.profile) if state.profile else "",
            self._as_left.answers,
        ]
        if self._folded:
            others = formatting.count(sum(len(group.ranks) for group in self._folded), "other rank")
            cards = f'<details><summary style="{MUTED}">{others}</summary>{self._cards(self._folded, True)}</details>'
            parts.append(export.instead(cards, f"<i>{others} not exported.</i>"))
        if not self.is_whole:
            hint = f"To search or page through all of the output, {hints.how_to_reach(state.id)}."
            parts.append(f'<div class="stm-more">{markup.note(hint, BLUE)}</div>')
        return parts

    def _cards(self, groups: Sequence[Group], embed: bool) -> str:
        return f'<div class="stm-cards">{"".join(self._card(group, groups, embed) for group in groups)}</div>'

    def _card(self, group: Group, groups: Sequence[Group], embed: bool) -> str:
        tail, displays = self._tails[id(group)], self._displays[id(group)]
        lines = list(tail.lines)
        if left_out := (group.displays[-1].place + 1 if group.displays else 0) - len(displays):
            lines.append(Line.remark(f"[{formatting.count(left_out, 'display')} left out to keep the notebook small]"))
        if displays and not embed:
            lines.append(Line.remark(f"[{formatting.count(len(displays), 'display')} below]"))
        body = ""
        if lines or not displays:
            text = export.pre(map(markup.line, lines or [Line.remark("No output.")]))
            # Reversed, so that it opens scrolled to its end.
            style = f"display:flex;flex-direction:column-reverse;max-height:{LOG_HEIGHT}px;overflow:auto;margin:6px 0"
            body = f'<div class="stm-log" style="{style};padding:0 8px"><div>{text}</div></div>'
        if displays and embed:
            how = escape(f"[To export its displays, {hints.how_to_reach(self._state.id)} in a cell of its own.]")
            body += f'<div class="stm-gallery">{export.instead("".join(map(markup.display, displays)), how)}</div>'
        shown, printed = len(tail.lines), group.longest.rank.log.line_count
        extent = "" if tail.is_whole else f"last {shown:,} of {printed:,} lines" if shown < printed else "cut short"
        return (
            f'<div class="{" ".join(markup.card_classes(group, groups))}" '
            f'style="margin-top:8px;border:1px solid {RED if group.is_culprit else BORDER}">'
            f"{markup.card_head(group.ranks, extent, group.describe_end(group.behind()))}{body}</div>"
        )

    def _plain_text(self) -> str:
        state, is_whole = self._state, True
        lines = [f"[job] {line}" for line in state.sent_lines]
        lines += [f"[job] {notice[: markup.MAX_NOTE_CHARACTERS]}" for notice in state.notices[-markup.MAX_NOTICES :]]
        for number, feed in sorted(self._feeds.items()):
            tail = _tail(feed, feed.unsettled(), TAIL_BYTES // max(8, len(state.all_ranks)))
            figures = [Line(line.text[:80]) for shown in feed.rank.displays.current[-3:] for line in text_of(shown)[:1]]
            lines += [f"[rank {number}] {line.plain()}" for line in tail.lines[-PLAIN_TAIL_LINES:] + figures]
            is_whole = is_whole and tail.is_whole and len(tail.lines) <= PLAIN_TAIL_LINES
        if not is_whole:
            lines.append(f"[job] These are the last lines. {logs_hint(state)}")
        lines += sweep_text.lines(state.sweep, sweep_html.SAVED_ROWS) if state.sweep else []
        lines += [f"[job] {line}" for line in chart.summary(state.metrics)]
        lines += [f"[job] {line}" for line in state.profile.as_text().splitlines()] if state.profile else []
        lines.append(formatting.outcome(state) if state.done else f"{state.title} {formatting.phase(state)}")
        return "\n".join(filter(None, [*lines, self._afterword]))


def logs_hint(state: JobRecord) -> str:
    return f"For all of the output, {hints.how_to_reach(state.id, 'logs()')}."


def _up_to_date(feed: Feed, rank_count: int, *, final: bool) -> Feed:
    size = min(MOST_READ_BYTES, READ_BYTES // rank_count)
    if final and (feed.has_skipped or feed.backlog > size):  # It has a gap, or would get one.
        return Feed.of_last_page(feed.rank, size)
    feed.advance(size, final=final)
    return feed


def _tail(feed: Feed, unsettled: list[Line], room: int) -> _Tail:
    lines = [*feed.recent, *unsettled]
    tail: list[Line] = []
    for line in reversed(lines):
        room -= len(markup.line(line)) + 1
        if room < 0:
            # The last line is worth having even cut short and without its colours.
            return _Tail(tail[::-1] or [Line(f"{line.text[:200]} [...]")], False)
        tail.append(line)
    return _Tail(lines, feed.line_count == len(feed.recent) and not feed.has_skipped)


def _displays_that_fit(groups: Sequence[Group]) -> dict[int, list[Shown]]:
    """Choose each group's displays within the budget. Every group's newest is kept before any group's older ones."""
    newest_first = {id(group): group.displays[::-1] for group in groups}
    kept: dict[int, list[Shown]] = {key: [] for key in newest_first}
    room = DISPLAY_BYTES
    for age in range(max(map(len, newest_first.values()), default=0)):
        for key, displays in newest_first.items():
            if age < len(displays) and (size := sum(map(len, displays[age].data.values()))) <= room:
                kept[key].insert(0, displays[age])
                room -= size
    return kept
