"""A small plain-HTML summary of a running job, so that a notebook saved during the job shows something.

It is a second output below the panel, whose style sheet hides it. So it shows only where there is no panel: in a file
opened without its kernel, or after a restart. There its own style sheet hides JupyterLab's error about the missing
widget.
"""

from __future__ import annotations

from html import escape

from ...job.diagnosis import hints
from ...job.record.job_record import JobRecord
from .. import formatting, sweep_text
from ..charts import chart
from ..feed import Feeds
from ..html import markup
from ..html.theme import AMBER, BORDER, sheet

LINES = 24
MOST_COLUMNS = 200
# The snapshot stays hidden for a second, which gives the panel time to appear.
_SHEET = sheet("""
.jp-OutputArea-child:has(+ .jp-OutputArea-child .stm-snapshot):not(:has([data-mime-type], .stm-live)) {display:none}
.stm-snapshot {animation:stm-wait 1s}
@keyframes stm-wait {from, to {position:absolute; visibility:hidden}}
.stm-snapshot.stm-snapshot pre {margin:0; background:none; color:inherit; font-size:12px; white-space:pre-wrap}
""")


def hiding_sheet(token: str) -> str:
    """Return the panel's style sheet that hides the snapshot, until ipywidgets marks the panel as disconnected."""
    dead = f".stm-live-{token}.jupyter-widgets-disconnected"
    return sheet(f"""
        .stm-snapshot-{token}, {dead}.stm.stm {{display:none}}
        .jp-OutputArea:has({dead}.stm) .stm-snapshot-{token} {{display:block}}
        .stm-live-{token}::before, .stm-live-{token}>::before {{display:none}}
    """)


def bundle(state: JobRecord, feeds: Feeds, numbers: list[int], token: str) -> dict[str, str]:
    """Render the snapshot as a MIME bundle. `numbers` are the ranks that have cards, whose feeds are up to date."""
    lines = [
        f"[rank {number}] {line.plain()[:MOST_COLUMNS]}"
        for number, feed in ((number, feeds.of(state.all_ranks[number])) for number in numbers)
        for line in [*feed.recent, *feed.unsettled()][-max(2, LINES // len(numbers)) :]
    ]
    lines += [line[:MOST_COLUMNS] for line in sweep_text.lines(state.sweep, LINES // 2)] if state.sweep else []
    lines += [f"[job] {line[:MOST_COLUMNS]}" for line in chart.summary(state.metrics)]
    advice = "This is a snapshot, and is not live. " + (
        f"The job is detached, so it outlives its kernel. {hints.how_to_attach(state.address)}"
        if state.is_detached
        else f"To get the job back, {hints.how_to_reach(state.id)} in the kernel that started it. If that is busy, "
        f"{hints.how_to_attach(state.address)} If it has ended, so has the job."
    )
    html = (
        f'<div class="stm-snapshot stm-snapshot-{token} {" ".join(markup.ROOT_CLASSES[1:])}" '
        f'style="padding:8px 10px;border:1px solid {BORDER};border-radius:8px">{_SHEET}'
        f"{markup.title(state)}{markup.note(advice, AMBER)}{markup.pre(['', *map(escape, lines)])}</div>"
    )
    status = f"{state.title} was {formatting.phase(state)} at {formatting.time_of_day()}."
    return {"text/plain": "\n".join([*lines, status, advice]), "text/html": html}
