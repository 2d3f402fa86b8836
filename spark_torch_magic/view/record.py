"""What stays in the notebook: plain HTML and text of bounded size, needing no kernel and no widgets."""

from __future__ import annotations

import uuid

from ..job.state import JobState, RankState
from . import chart, formatting, markup
from .feed import Feed, Feeds, is_rich, text_of
from .frontend import Frontend
from .terminal.line import Line
from .theme import BORDER, MUTED, RED, STYLE_SHEET

# Each is for the whole job, and is shared between its ranks.
READ_BYTES = 512 * 1024
TAIL_BYTES = 128 * 1024
DISPLAY_BYTES = 4 << 20

MOST_READ_BYTES = 64 * 1024
MOST_TAIL_BYTES = 16 * 1024
PLAIN_TAIL_LINES = 20
# Said beforehand, since a scheduler has stopped recording by the time that it ends the kernel.
_UNFINISHED = "If this is the last word, the kernel's exit cancelled the job. Its wait() or result() lets it finish."


def bundle(
    state: JobState, feeds: Feeds, chosen: list[int] | None = None, extra: str = "", *, in_background: bool = False
) -> dict[str, str]:
    """The record of a job. `chosen` ranks are in view; the others are folded away."""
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

    afterword = (formatting.unraised_failure(state) if state.done else _UNFINISHED) if in_background else ""
    parts = [
        STYLE_SHEET,
        f'<div class="stm-top">{markup.title(state)}</div>',
        markup.notes(state),
        markup.preformatted(afterword),
        extra,
        chart.html(state.metrics, saved=True),
        markup.grid(state, shown),
        cards(shown),
    ]
    if others:
        summary = f'<summary style="{MUTED}">{formatting.count(len(others), "other rank")}</summary>'
        parts.append(f"<details>{summary}{cards(others)}</details>")
    html = f'<div class="{" ".join(markup.ROOT_CLASSES)} stm-record">{"".join(parts)}</div>'
    return {"text/plain": "\n".join(filter(None, [_plain(state, tails), afterword])), "text/html": html}


def _tail(feed: Feed, sharers: int, *, final: bool) -> list[Line]:
    feed.advance(min(MOST_READ_BYTES, READ_BYTES // sharers), final=final)
    room = min(MOST_TAIL_BYTES, TAIL_BYTES // sharers)
    lines = [*feed.recent, *feed.unsettled()]
    tail: list[Line] = []
    for line in reversed(lines):
        room -= len(line.html()) + 1
        if room < 0:
            if not tail:  # The last line is worth having even cut short and without its colours.
                tail.append(Line(f"{line.text[:200]} [...]"))
            break
        tail.append(line)
    if len(tail) < len(lines) or feed.line_count > len(feed.recent):
        tail.append(Line.remark("[earlier output: see job.logs()]"))
    return tail[::-1]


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


def _card(rank: RankState, tail: list[Line], gallery: str, culprit: bool) -> str:
    body = ""
    if tail:
        # Reversed, so that it opens scrolled to its end.
        style = "display:flex;flex-direction:column-reverse;max-height:284px;overflow:auto;padding:6px 8px"
        text = markup.pre(map(Line.html, tail))
        body = f'<div class="stm-scroll stm-log" style="{style}"><div>{text}</div></div>'
    if gallery:
        body += f'<div class="stm-scroll stm-gallery"><div class="stm-flow">{gallery}</div></div>'
    return (
        f'<div class="stm-card{" stm-culprit" if culprit else ""}" '
        f'style="margin-top:8px;border:1px solid {RED if culprit else BORDER}">'
        f"{markup.card_head(rank)}{body}</div>"
    )


def _plain(state: JobState, tails: dict[int, list[Line]]) -> str:
    lines = [f"[job] {notice[: markup.MAX_NOTE_CHARACTERS]}" for notice in state.notices[-markup.MAX_NOTICES :]]
    for rank in state.ranks:
        figures = [line for shown in rank.displays if is_rich(shown) for line in text_of(shown)[:1]]
        tail = tails[rank.rank][-PLAIN_TAIL_LINES:] + [Line(line.text[:80]) for line in figures[-3:]]
        lines += [f"[rank {rank.rank}] {line.plain()}" for line in tail]
    lines += [f"[job] {line}" for line in chart.summary(state.metrics)]
    lines.append(formatting.outcome(state) if state.done else f"{state.title} {formatting.phase(state)}")
    return "\n".join(lines)


class PinnedView:
    """A background job without widgets, in a kernel: the record, redrawn in place.

    Text printed from a thread would land in whichever cell happens to be running.
    """

    def __init__(self, state: JobState, frontend: Frontend) -> None:
        self.pause = 0.25
        self._state = state
        self._frontend = frontend
        self._feeds = Feeds()
        self._display_id = uuid.uuid4().hex
        self._drawn: object = None
        frontend.display({"text/plain": f"{state.title} runs in the background. {_UNFINISHED}"}, self._display_id)

    def tick(self) -> None:
        state = self._state
        ranks = [(rank.log.size, rank.phase, rank.displays[-1:]) for rank in state.ranks]
        progress = (state.phase, state.stall, len(state.notices), state.metrics.point_count, ranks)
        if progress != self._drawn:
            self._drawn = progress
            self.finish()

    def finish(self) -> None:
        record = bundle(self._state, self._feeds, in_background=True)
        self._frontend.update(record, self._display_id)
        self.pause = max(0.25, len(record["text/html"]) / 100_000)  # At most about 100 kB a second.

    def repeat(self) -> None:
        # A headless runner hears only what is sent while a cell runs.
        if not self._frontend.in_browser:
            self.finish()
