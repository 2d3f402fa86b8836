"""What a notebook that is saved during a job holds of it: a small output of plain HTML below the panel.

The panel's style sheet hides it. So it shows exactly where there is no panel: in a file that is opened without its
kernel, or after a restart. There its own style sheet hides JupyterLab's complaint about the missing widget.
"""

from __future__ import annotations

from html import escape

from ..job import hints
from ..job.state import JobState
from . import chart, formatting, markup
from .feed import Feeds
from .theme import AMBER, BORDER, sheet

LINES = 24
MOST_COLUMNS = 200
# It waits a second before it shows, which is the panel's time to appear.
_SHEET = sheet("""
.jp-OutputArea-child:has(+ .jp-OutputArea-child .stm-snapshot):not(:has([data-mime-type], .stm-live)) {display:none}
.stm-snapshot {animation:stm-wait 1s}
@keyframes stm-wait {from, to {position:absolute; visibility:hidden}}
.stm-snapshot.stm-snapshot pre {margin:0; background:none; color:inherit; font-size:12px; white-space:pre-wrap}
""")


def hiding_sheet(token: str) -> str:
    """For the panel. ipywidgets marks a widget as disconnected when its kernel has gone."""
    dead = f".stm-live-{token}.jupyter-widgets-disconnected"
    return sheet(f"""
        .stm-snapshot-{token}, {dead}.stm.stm {{display:none}}
        .jp-OutputArea:has({dead}.stm) .stm-snapshot-{token} {{display:block}}
        .stm-live-{token}::before, .stm-live-{token}>::before {{display:none}}
    """)


def bundle(state: JobState, feeds: Feeds, numbers: list[int], token: str) -> dict[str, str]:
    """`numbers` are the ranks that have cards, whose feeds are therefore up to date."""
    lines = [
        f"[rank {number}] {line.plain()[:MOST_COLUMNS]}"
        for number, feed in ((number, feeds.of(state.ranks[number])) for number in numbers)
        for line in [*feed.recent, *feed.unsettled()][-max(2, LINES // len(numbers)) :]
    ]
    lines += [f"[job] {line[:MOST_COLUMNS]}" for line in chart.summary(state.metrics)]
    advice = (
        f"This is a snapshot, and is not live. To get the job back, {hints.to_reach(state.id)} in the kernel that "
        "started it. If that kernel has ended, so has the job."
    )
    html = (
        f'<div class="stm-snapshot stm-snapshot-{token} {" ".join(markup.ROOT_CLASSES[1:])}" '
        f'style="padding:8px 10px;border:1px solid {BORDER};border-radius:8px">{_SHEET}'
        f"{markup.title(state)}{markup.note(advice, AMBER)}{markup.pre(['', *map(escape, lines)])}</div>"
    )
    status = f"{state.title} was {formatting.phase(state)} at {formatting.time_of_day()}."
    return {"text/plain": "\n".join([*lines, status, advice]), "text/html": html}
