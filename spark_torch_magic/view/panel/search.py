"""Searches all of a job's logs for a text, for the panel's search box."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from ...job.record.job_record import JobRecord
from ...job.record.logs import RankLog
from .. import formatting
from ..html import markup
from ..html.theme import AMBER, MUTED
from .drawer import Drawer
from .widgets import WidgetKit

MOST_SHOWN = 200
MOST_CHARACTERS = 200
_CONTEXT = 100
_LONGEST_LINE = 1 << 20
_ESCAPE = re.compile(r"\x1b\[[0-?]{0,64}[ -/]{0,4}[@-~]")


class SearchBox:
    """A text box whose results appear in a drawer. `job` gives the record to search."""

    def __init__(self, kit: WidgetKit, drawer: Drawer, job: Callable[[], JobRecord]) -> None:
        self._kit, self._drawer, self._job = kit, drawer, job
        self.widget = self._make()

    def _make(self) -> Any:
        traits = {"placeholder": "Search all logs", "continuous_update": False}
        return self._kit.single_use(self._search, "value", "Text", "stm-entry", **traits)

    def _search(self, entry: object) -> None:
        self._kit.discard([self.widget])
        self.widget = self._make()
        if text := str(entry).strip():
            self._drawer.ask("Searching", lambda is_wanted: results(self._job(), text, is_wanted))


def matches(log: RankLog, text: str, is_wanted: Callable[[], bool]) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the number of each line that contains the text, ignoring case, with the first match in it."""
    pattern, number = re.compile(re.escape(text), re.IGNORECASE), 1
    for block in _whole_lines(log):
        if not is_wanted():
            return
        block, position = _ESCAPE.sub("", block), 0
        while found := pattern.search(block, position):
            number += block.count("\n", position, found.start())
            yield number, found
            position = newline if (newline := block.find("\n", found.end())) >= 0 else len(block)
        number += block.count("\n", position)


def _in_context(found: re.Match[str]) -> str:
    before = re.split("[\r\n]", found.string[max(0, found.start() - _CONTEXT) : found.start()])[-1]
    after = re.split("[\r\n]", found.string[found.end() : found.end() + _CONTEXT])[0]
    mark = f"background-color:{markup.tint(AMBER, 0.3)}"
    return f'{escape(before)}<b style="{mark}">{escape(found[0])}</b>{escape(after)}'


def _whole_lines(log: RankLog) -> Iterator[str]:
    """Yield the log in blocks that end at a newline, unless a line is very long."""
    rest = b""
    for piece in log.pieces():
        lines, newline, rest = (rest + piece).rpartition(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines, newline, rest = lines + newline + rest, b"", b""
        yield (lines + newline).decode(errors="replace")
    yield rest.decode(errors="replace")


def results(state: JobRecord, text: str, is_wanted: Callable[[], bool]) -> str:
    """Render how many lines contain the text, and each rank's first few matches."""
    if len(text) > MOST_CHARACTERS:
        return markup.note(f"Search for at most {MOST_CHARACTERS} characters.", AMBER)
    found_by_rank, total = dict[int, list[str]](), 0
    when = "" if state.done else f". This was searched {formatting.duration(state.elapsed)} into the job"
    for rank in state.all_ranks:
        for number, found in matches(rank.log, text, is_wanted):
            total += 1
            if len(own := found_by_rank.setdefault(rank.rank, [])) < MOST_SHOWN:
                own.append(f'<span style="{MUTED}">rank {rank.rank}, line {number:,}:</span> {_in_context(found)}')
    # Each rank's first match is shown before any rank's second.
    places = sorted((index, rank) for rank, own in found_by_rank.items() for index in range(len(own)))[:MOST_SHOWN]
    rows = [found_by_rank[rank][index] for index, rank in sorted(places, key=lambda place: place[::-1])]
    heading = f"\u201c{text}\u201d is in {formatting.count(total, 'line')}"
    if found_by_rank:
        heading += f" of {formatting.rank_names(found_by_rank)}"
    if len(rows) < total:
        heading += f". These are the first {len(rows)}"
    if any(rank.log.truncated for rank in state.all_ranks):
        heading += ". Some output was not kept, so lines after it are numbered too low"
    return markup.excerpt(markup.pre(rows) if rows else "No rank has printed it.", f"{heading}{when}.", "stm-found")
