"""The pieces of HTML that the live panel and the saved record share. Text from ranks is escaped here."""

from __future__ import annotations

import base64
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape

from ...job.record.displays import Shown
from ...job.record.job_record import JobRecord, RankState
from .. import formatting
from ..feed import text_of
from ..groups import Group
from ..terminal.line import Line
from . import export
from .theme import AMBER, BLUE, BORDER, MUTED, RED, STATES, STYLE_SHEET, TINT

ALL_CARDS_UP_TO = 8
CARDS_AT_FIRST = 4
MAX_NOTICES = 20
MAX_NOTE_CHARACTERS = 4000
MAX_STACKS_CHARACTERS = 100_000
MAX_DISPLAY_BYTES = 3 << 20
# The last two stop MathJax from typesetting text between dollar signs.
ROOT_CLASSES = ("stm", "tex2jax_ignore", "mathjax_ignore")
_RICH_TYPES = ("text/html", "text/markdown", "image/svg+xml", "image/png", "image/jpeg")
_LONGEST_BAR = 1000
_SHADED = f"margin-top:6px;padding:4px 8px;background-color:{TINT}"
_DOT = " \u00b7 "
_TQDM = re.compile(r"(.{0,200}?([0-9]{1,3})%)(\|[ 0-9#\u2588-\u258f]*\|)(.*)")
_BOX_DRAWING = re.compile(r" *[\u2502\u2503\u250c-\u254b\u2551-\u2570]")


def standalone(body: str) -> str:
    """Wrap HTML with the style sheet, so that it can be an output of its own."""
    return f'<div class="{" ".join(ROOT_CLASSES)} stm-record">{export.instead(STYLE_SHEET)}{body}</div>'


def default_ranks(state: JobRecord) -> list[int]:
    """List the ranks that get a card until the user chooses others."""
    count = len(state.all_ranks)
    return list(range(count if count <= ALL_CARDS_UP_TO else CARDS_AT_FIRST))


def with_failed_rank(state: JobRecord, chosen: list[int]) -> list[int]:
    """List the ranks that get a card: those chosen, and the one that failed."""
    culprit = state.failed_rank
    numbers = chosen if culprit is None or culprit in chosen else [*chosen, culprit]
    return [number for number in numbers if 0 <= number < len(state.all_ranks)]


def title(state: JobRecord, hint: str = "", *, is_live: bool = False) -> str:
    """Render the header's two lines. For a running job that is not `is_live`, it says when this was its state."""
    status = str(state.status)
    facts = [formatting.place(state), formatting.size_of(state)]
    phases = Counter(map(formatting.rank_state, state.ranks))
    if len(phases) > 1:
        facts += [f"{STATES[phase][1]} {count} {phase}" for phase, count in phases.items()]
    facts += [formatting.duration(state.elapsed, tenths=state.done), state.route, f"job {state.id}"]
    facts += ["detached" * state.is_detached, hint]
    detail = _DOT.join(f"<span>{escape(fact)}</span>" for fact in facts if fact)
    if state.spark_ui.startswith(("http://", "https://")):
        detail += f'{_DOT}<a href="{escape(state.spark_ui)}" target="_blank" rel="noopener">Spark UI</a>'
    if state.done or is_live:
        mark = badge(
            formatting.status(state) if state.done else formatting.phase(state),
            "paused" if "paused" in phases else status,
        )
    else:
        mark = badge(f"was {formatting.phase(state)} at {formatting.time_of_day()}", "starting")
    name = escape(state.title)
    return (
        f'<div class="stm-title"><b title="{name}">{name}</b> {mark}</div>'
        f'<div class="stm-facts" style="{MUTED}">{detail}</div>'
    )


def notes(state: JobRecord) -> str:
    """Render the job's messages: what was sent to kept ranks, its failure, any stall, and its notices."""
    found = [(state.failure, RED if state.status == "failed" else AMBER)]
    if not state.done:
        found += [(state.interrupted, AMBER), (state.stall, AMBER)]
    if (older := len(state.notices) - MAX_NOTICES) > 0:
        found.append((formatting.count(older, "earlier notice"), BLUE))
    found += [(notice, BLUE) for notice in state.notices[-MAX_NOTICES:]]
    sent = "".join(f'<div class="stm-sent" style="{MUTED}">{escape(line)}</div>' for line in state.sent_lines)
    return sent + "".join(note(text, colour) for text, colour in found if text)


def note(text: str, colour: str) -> str:
    style = f"margin-top:6px;padding:3px 8px;border-left:3px solid {colour};background-color:{tint(colour, 0.1)}"
    return f'<div class="stm-note" style="{style}">{prose(text[:MAX_NOTE_CHARACTERS])}</div>'


def prose(text: str) -> str:
    """Escape one of our messages, and render the parts in backticks as code, which one click selects."""
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(text))


def excerpt(body: str, heading: str = "", name: str = "") -> str:
    """Wrap HTML in a shaded box that scrolls, for stacks or search results. `name` is an extra CSS class."""
    top = f'<div style="margin-top:6px;margin-right:60px"><b>{escape(heading)}</b></div>' if heading else ""
    return f'{top}<div style="{_SHADED}"><div class="stm-excerpt {name}">{body}</div></div>'


def preformatted(text: str) -> str:
    """Render text in a box that does not scroll, so that a traceback's last line is never hidden."""
    return f'<div class="stm-afterword" style="{_SHADED}"><pre>{escape(text)}</pre></div>' if text else ""


def stacks(by_rank: Mapping[int, str], elapsed: float) -> str:
    groups = formatting.grouped_stacks(by_rank)
    most = MAX_STACKS_CHARACTERS // max(1, len(groups))
    body = "".join(f"<pre><b>{who}</b></pre><pre>{escape(stack[-most:])}</pre>" for who, stack in groups)
    return excerpt(body or "No rank answered.", f"Stacks at {formatting.duration(elapsed)}", "stm-stacks")


def grid(state: JobRecord, chosen: Collection[int]) -> str:
    """Render a chip with each rank's state, if the job has too many ranks for a card each."""
    if len(state.all_ranks) <= ALL_CARDS_UP_TO:
        return ""
    cells = []
    for rank in state.all_ranks:
        classes = ' class="stm-chosen"' if rank.rank in chosen else ""
        cells.append(
            f'<span{classes} title="{escape(chip_tip(rank))}" style="background-color:{chip_tint(rank.phase)}">'
            f"{STATES[rank.phase][1]}&nbsp;{rank.rank}</span>"
        )
    return f'<div class="stm-grid">{" ".join(cells)}</div>'


def chip_tip(rank: RankState) -> str:
    return " ".join(filter(None, (f"rank {rank.rank}", rank.phase, rank.host, rank.device)))


def chip_tint(phase: str) -> str:
    return tint(STATES[phase][0], 0.5 if phase == "failed" else 0.25)


def card_classes(group: Group, groups: Sequence[Group]) -> tuple[str, ...]:
    """Return the CSS classes of a group's card. One that would be alone in its row gets all of it."""
    printing = [each for each in groups if not each.is_silent]
    is_wide = (group.is_silent and len(groups) <= len(printing) + 1) or (len(printing) % 2 and group is printing[-1])
    wanted = {"culprit": group.is_culprit, "wide": is_wide, "tall": printing == [group]}
    return ("stm-card", *(f"stm-{name}" for name, is_wanted in wanted.items() if is_wanted))


def card_head(ranks: Sequence[RankState], extent: str = "", remark: str = "") -> str:
    """Render a card's heading. `extent` says how much of the log it shows, and `remark` which ranks its end is from."""
    hosts, devices = (list(dict.fromkeys(each)) for each in zip(*((r.host, r.device) for r in ranks), strict=True))
    places = (
        f"{len(each)} {noun}" if each[2:] else ", ".join(each) for noun, each in (("hosts", hosts), ("GPUs", devices))
    )
    where, usage = escape(_DOT.join(filter(None, places))), escape(_DOT.join(formatting.usage(ranks)))
    if paused_at := ranks[0].paused_at:
        usage, where = "", ""
    states = dict.fromkeys(map(formatting.rank_state, ranks))
    return (
        f'<div class="stm-head" style="padding:4px 8px;background-color:{TINT}">'
        f"<b>{formatting.rank_names([rank.rank for rank in ranks])}</b> "
        + "".join(f'<i class="stm-extent">{each}</i> ' for each in (extent, remark) if each)
        + f'<span class="stm-where" style="{MUTED}">{where}</span> '
        f'<span class="stm-usage" style="{MUTED}">{usage}</span> '
        f"{' '.join(badge(f'{state} {paused_at}'.strip(), state) for state in states)}</div>"
    )


def line(one: Line) -> str:
    """Render a line of output. Long lines wrap, but for the rows of a drawn table. tqdm's meter fills its row."""
    if _BOX_DRAWING.match(one.text):
        return f'<span style="white-space:pre">{one.html()}</span>'
    if "%|" in one.text and len(one.text) < _LONGEST_BAR and (match := _TQDM.fullmatch(one.plain())):
        before, percent, meter, after = (escape(part) for part in match.groups())
        return (
            f'<span class="stm-bar"><span>{before}</span><span class="stm-meter" style="--done:{percent}%">{meter}'
            f"</span><span>{after}</span></span>"
        )
    return one.html()


def pre(lines_of_html: Iterable[str]) -> str:
    # A browser drops a newline that comes straight after <pre>, so give it one to drop.
    return "\n".join(["<pre>", *lines_of_html, "</pre>"])


def display(shown: Shown) -> str:
    """Render a figure or other display, or its text if it is too large. A rank's HTML is not escaped."""
    forms = [kind for kind in _RICH_TYPES if shown.data.get(kind)]
    kind = next((kind for kind in forms if len(shown.data[kind]) < MAX_DISPLAY_BYTES), None)
    if kind is None:
        lines = [*text_of(shown)[:5], Line.remark("[too large to show here]")] if forms else text_of(shown)
        body = pre(map(line, lines))
    elif kind == "text/html":
        body = shown.data[kind]
    elif kind == "text/markdown":
        from markdown_it import MarkdownIt

        body = MarkdownIt().enable(["table", "strikethrough"]).render(shown.data[kind])
    else:
        content = shown.data[kind]
        if kind == "image/svg+xml":
            content = base64.b64encode(content.encode(errors="replace")).decode()
        label = escape(shown.data.get("text/plain", "")[:200])
        body = f'<img alt="{label}" src="data:{kind};base64,{escape(content)}">'
    return f'<div class="stm-shown" style="padding:6px 8px;border-top:1px solid {BORDER}">{body}</div>'


def badge(label: str, state: str) -> str:
    colour, mark = STATES[state]
    return f'<span class="stm-badge"><span class="stm-mark" style="color:{colour}">{mark}</span> {escape(label)}</span>'


def tint(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"
