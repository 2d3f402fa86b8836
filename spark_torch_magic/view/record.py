"""What stays in the notebook: plain HTML and text of bounded size, needing no kernel and no widgets."""

from __future__ import annotations

from typing import NamedTuple

from ..job import hints
from ..job.state import JobState, RankState
from . import chart, formatting, markup, profile_table
from .feed import Feed, Feeds, is_rich, text_of
from .terminal.line import Line
from .theme import BLUE, BORDER, LOG_HEIGHT, MUTED, RED, STYLE_SHEET

# Each is for the whole job, and is shared between its ranks.
READ_BYTES = 512 * 1024
TAIL_BYTES = 128 * 1024
DISPLAY_BYTES = 4 << 20

MOST_READ_BYTES = 64 * 1024
MOST_TAIL_BYTES = 16 * 1024
PLAIN_TAIL_LINES = 20


class _Tail(NamedTuple):
    """The end of a rank's log."""

    lines: list[Line]
    is_whole: bool


def bundle(
    state: JobState, feeds: Feeds, chosen: list[int] | None = None, extra: str = "", afterword: str = ""
) -> dict[str, str]:
    """The record of a job, laid out as its panel was. `chosen` ranks are in view; the others are folded away."""
    shown = markup.with_culprit(state, markup.first_choice(state) if chosen is None else chosen)
    shown.sort(key=lambda number: number != state.failed_rank)
    others = [number for number in range(len(state.ranks)) if number not in shown]
    tails = {
        number: _tail(feeds.of(state.ranks[number]), len(group), final=state.done)
        for group in (shown, others)
        for number in group
    }
    galleries = _galleries([state.ranks[number] for number in shown + others])

    def cards(numbers: list[int]) -> str:
        each = (_card(state.ranks[n], tails[n], galleries[n], n == state.failed_rank) for n in numbers)
        return f'<div class="stm-cards">{"".join(each)}</div>'

    parts = [
        STYLE_SHEET,
        f'<div class="stm-top">{markup.title(state)}</div>',
        markup.notes(state),
        markup.grid(state, shown),
        cards(shown),
        chart.html(state, saved=True),
        profile_table.html(state.profile) if state.profile else "",
        extra,
    ]
    if others:
        summary = f'<summary style="{MUTED}">{formatting.count(len(others), "other rank")}</summary>'
        parts.append(f"<details>{summary}{cards(others)}</details>")
    way_back = f"For all of the output, {hints.to_reach(state.id, 'logs()')}."
    if not all(tail.is_whole for tail in tails.values()):
        parts.append(markup.note(way_back, BLUE))
    parts.append(markup.preformatted(afterword))
    html = f'<div class="{" ".join(markup.ROOT_CLASSES)} stm-record">{"".join(parts)}</div>'
    return {"text/plain": "\n".join(filter(None, [_plain(state, tails, way_back), afterword])), "text/html": html}


def _tail(feed: Feed, sharers: int, *, final: bool) -> _Tail:
    # A panel that skipped output leaves a gap, so read the end afresh.
    feed = Feed(feed.rank) if final and feed.has_skipped else feed
    feed.advance(min(MOST_READ_BYTES, READ_BYTES // sharers), final=final)
    room = min(MOST_TAIL_BYTES, TAIL_BYTES // sharers)
    lines = [*feed.recent, *feed.unsettled()]
    tail: list[Line] = []
    for line in reversed(lines):
        room -= len(markup.line(line)) + 1
        if room < 0:
            # The last line is worth having even cut short and without its colours.
            return _Tail(tail[::-1] or [Line(f"{line.text[:200]} [...]")], False)
        tail.append(line)
    return _Tail(lines, feed.line_count == len(feed.recent) and not feed.has_skipped)


def _galleries(ranks: list[RankState]) -> dict[int, str]:
    """Every rank's newest figure is kept before any rank's older ones."""
    rich = {rank.rank: [shown for shown in rank.displays if is_rich(shown)] for rank in ranks}
    kept: dict[int, list[str]] = {number: [] for number in rich}
    room = DISPLAY_BYTES
    for age in range(1, max(map(len, rich.values()), default=0) + 1):
        for number, displays in rich.items():
            if age <= len(displays) and room > 0:
                kept[number].insert(0, markup.display(displays[-age], min(room, markup.MAX_DISPLAY_BYTES)))
                room -= len(kept[number][0])
    for number, displays in rich.items():
        if left_out := len(displays) - len(kept[number]):
            remark = f"{formatting.count(left_out, 'display')} left out to keep the notebook small"
            kept[number].insert(0, f'<div style="padding:4px 8px;{MUTED}">{remark}</div>')
    return {number: "".join(parts) for number, parts in kept.items()}


def _card(rank: RankState, tail: _Tail, gallery: str, culprit: bool) -> str:
    # Reversed, so that it opens scrolled to its end.
    style = f"display:flex;flex-direction:column-reverse;max-height:{LOG_HEIGHT}px;overflow:auto;margin:6px 0"
    lines = tail.lines or ([] if gallery else [Line.remark("No output.")])
    text = markup.pre(map(markup.line, lines))
    body = f'<div class="stm-log" style="{style};padding:0 8px"><div>{text}</div></div>' if lines else ""
    if gallery:
        body += f'<div class="stm-gallery">{gallery}</div>'
    shown, printed = len(tail.lines), rank.log.line_count
    extent = "" if tail.is_whole else f"last {shown:,} of {printed:,} lines" if shown < printed else "cut short"
    return (
        f'<div class="stm-card{" stm-culprit" if culprit else ""}" '
        f'style="margin-top:8px;border:1px solid {RED if culprit else BORDER}">'
        f"{markup.card_head(rank, extent)}{body}</div>"
    )


def _plain(state: JobState, tails: dict[int, _Tail], way_back: str) -> str:
    lines = [f"[job] {line}" for line in state.sent_lines]
    lines += [f"[job] {notice[: markup.MAX_NOTE_CHARACTERS]}" for notice in state.notices[-markup.MAX_NOTICES :]]
    for rank in state.ranks:
        figures = [line for shown in rank.displays if is_rich(shown) for line in text_of(shown)[:1]]
        tail = tails[rank.rank].lines[-PLAIN_TAIL_LINES:] + [Line(line.text[:80]) for line in figures[-3:]]
        lines += [f"[rank {rank.rank}] {line.plain()}" for line in tail]
    if any(len(tail.lines) > PLAIN_TAIL_LINES or not tail.is_whole for tail in tails.values()):
        lines.append(f"[job] These are the last lines. {way_back}")
    lines += [f"[job] {line}" for line in chart.summary(state.metrics)]
    lines += [f"[job] {line}" for line in repr(state.profile).splitlines() if state.profile]
    lines.append(formatting.outcome(state) if state.done else f"{state.title} {formatting.phase(state)}")
    return "\n".join(lines)
