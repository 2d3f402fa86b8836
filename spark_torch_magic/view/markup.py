"""The pieces of HTML that the live panel and the saved record share. All text is escaped here."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from html import escape

from ..job.state import JobState, RankState, Shown
from . import formatting
from .feed import RICH_TYPES, text_of
from .terminal.line import Line
from .theme import AMBER, BLUE, BORDER, MUTED, RED, STATE_COLOURS, TINT

ALL_CARDS_UP_TO = 8
CARDS_AT_FIRST = 4
MAX_NOTICES = 20
MAX_NOTE_CHARACTERS = 4000
MAX_STACKS_CHARACTERS = 100_000
MAX_DISPLAY_BYTES = 3 << 20
# Without these, text between two dollar signs would be typeset.
ROOT_CLASSES = ("stm", "tex2jax_ignore", "mathjax_ignore")
_DOT = " \u00b7 "


def first_choice(state: JobState) -> list[int]:
    count = len(state.ranks)
    return list(range(count if count <= ALL_CARDS_UP_TO else CARDS_AT_FIRST))


def with_culprit(state: JobState, chosen: list[int]) -> list[int]:
    """The ranks that get a card: those chosen, and the one that failed."""
    culprit = state.failed_rank
    numbers = chosen if culprit is None or culprit in chosen else [*chosen, culprit]
    return [number for number in numbers if 0 <= number < len(state.ranks)]


def title(state: JobState, hint: str = "") -> str:
    status = state.status
    facts = [state.place, formatting.count(len(state.ranks), "rank")]
    phases = Counter(rank.phase for rank in state.ranks)
    if len(phases) > 1:
        facts.append(", ".join(f"{count} {phase}" for phase, count in phases.items()))
    facts += [formatting.duration(state.elapsed, tenths=state.done), state.route, f"job {state.id}", hint]
    detail = _DOT.join(escape(fact) for fact in facts if fact)
    if state.spark_ui.startswith(("http://", "https://")):
        detail += f'{_DOT}<a href="{escape(state.spark_ui)}" target="_blank" rel="noopener">Spark UI</a>'
    badge = _badge(str(status) if state.done else formatting.phase(state), STATE_COLOURS[str(status)])
    return (
        f'<div class="stm-title"><b>{escape(state.title)}</b> &nbsp;{badge}'
        f'<span style="{MUTED}">{_DOT}{detail}</span></div>'
    )


def notes(state: JobState) -> str:
    """The failure, the stall and the notices."""
    found = [(state.failure, STATE_COLOURS["cancelled"] if state.status == "cancelled" else RED)]
    if not state.done:
        found.append((state.stall, AMBER))
    if (older := len(state.notices) - MAX_NOTICES) > 0:
        found.append((formatting.count(older, "earlier notice"), BLUE))
    found += [(notice, BLUE) for notice in state.notices[-MAX_NOTICES:]]
    return "".join(note(text, colour) for text, colour in found if text)


def note(text: str, colour: str) -> str:
    style = f"margin-top:6px;padding:3px 8px;border-left:3px solid {colour};background-color:{_tint(colour, 0.1)}"
    return f'<div class="stm-note" style="{style}">{escape(text[:MAX_NOTE_CHARACTERS])}</div>'


def preformatted(text: str) -> str:
    style = f"margin-top:6px;padding:4px 8px;background-color:{TINT}"
    return f'<div class="stm-stacks" style="{style}"><pre>{escape(text)}</pre></div>' if text else ""


def stacks(by_rank: Mapping[int, str], elapsed: float) -> str:
    groups = formatting.grouped_stacks(by_rank)
    most = MAX_STACKS_CHARACTERS // max(1, len(groups))
    body = "".join(f"<div><b>{who}</b></div><pre>{escape(stack[-most:])}</pre>" for who, stack in groups)
    return (
        f"<details open><summary>Stacks at {formatting.duration(elapsed)}</summary>"
        f'<div class="stm-stacks" style="padding:4px 8px;background-color:{TINT}">'
        f"{body or 'No rank answered.'}</div></details>"
    )


def grid(state: JobState, chosen: Collection[int]) -> str:
    """Every rank's state at a glance, for jobs with too many ranks for a card each."""
    if len(state.ranks) <= ALL_CARDS_UP_TO:
        return ""
    cells = []
    for rank in state.ranks:
        tip = escape(" ".join(filter(None, (f"rank {rank.rank}", rank.phase, rank.host, rank.device))))
        tint = _tint(STATE_COLOURS[rank.phase], 0.75 if rank.phase == "failed" else 0.25)
        classes = ' class="stm-chosen"' if rank.rank in chosen else ""
        cells.append(f'<span{classes} title="{tip}" style="padding:0 2px;background-color:{tint}">{rank.rank}</span>')
    return f'<div class="stm-grid">{" ".join(cells)}</div>'


def card_head(rank: RankState) -> str:
    where = escape(_DOT.join(filter(None, (rank.host, rank.device))))
    usage = escape(_DOT.join(formatting.usage(rank)))
    return (
        f'<div class="stm-head" style="padding:4px 8px;background-color:{TINT}"><b>rank {rank.rank}</b> '
        f'<span class="stm-where" title="{where}" style="{MUTED}">{where}</span> '
        f'<span class="stm-usage" style="{MUTED}">{usage}</span> '
        f"{_badge(rank.phase, STATE_COLOURS[rank.phase])}</div>"
    )


def pre(lines_of_html: Iterable[str]) -> str:
    # A browser drops a newline that comes straight after <pre>, so give it one to drop.
    return "\n".join(["<pre>", *lines_of_html, "</pre>"])


def display(shown: Shown, most_bytes: int = MAX_DISPLAY_BYTES) -> str:
    """A figure or other rich display; its text if it is too large. HTML that a rank displays stays HTML."""
    kind = next((kind for kind in RICH_TYPES if len(shown.data.get(kind, "")) in range(1, most_bytes)), None)
    if kind is None:
        body = pre(map(Line.html, [*text_of(shown)[:5], Line.remark("[too large to show here]")]))
    elif kind == "text/html":
        body = shown.data[kind]
    else:
        content = shown.data[kind]
        if kind == "image/svg+xml":
            content = base64.b64encode(content.encode(errors="replace")).decode()
        label = escape(shown.data.get("text/plain", "")[:200])
        body = f'<img alt="{label}" src="data:{kind};base64,{escape(content)}">'
    return f'<div class="stm-shown" style="padding:6px 8px;border-top:1px solid {BORDER}">{body}</div>'


def _badge(label: str, colour: str) -> str:
    return f'<span class="stm-badge" style="color:{colour}">\u25cf {escape(label)}</span>'


def _tint(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"
