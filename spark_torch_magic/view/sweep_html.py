"""The HTML that a sweep's live panel and its saved record share: progress, the table of trials, a trial's output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from html import escape

from ..job.diagnosis import hints
from ..job.record.job_record import JobRecord
from ..job.record.trials import SweepRecord, Trial
from ..job.storage import history
from . import formatting, sweep_text
from .charts import trial_charts
from .feed import Feed
from .html import export, markup
from .html.theme import BLUE, BORDER, GREEN, MUTED, RED, STATES, sheet
from .terminal.line import Line

ROW_HEIGHT = 24
SAVED_ROWS = 20
_SAVED_FAILURES = 5
_SAVED_OUTPUT_BYTES = 1500
_MOST_ERRORS = 3
_MOST_VALUE_COLUMNS, _MOST_METRIC_COLUMNS = 8, 3
_MOST_RANKS = 4
_CELL = "padding:0 8px;text-align:left;white-space:nowrap"
SHEET = sheet(f"""
.stm.stm .stm-table {{flex:1; min-width:0; overflow-x:auto}}
.stm.stm .stm-trials {{width:100%; margin:0; border:0; border-collapse:collapse; table-layout:auto; font-size:12px;
  color:inherit; font-variant-numeric:tabular-nums}}
.stm.stm .stm-trials tr {{height:{ROW_HEIGHT}px; border:0; background:none}}
.stm.stm .stm-trials :is(td, th) {{max-width:220px; overflow:hidden; text-overflow:ellipsis; border:0;
  line-height:{ROW_HEIGHT}px; box-shadow:inset 0 -1px {BORDER}}}
.stm.stm .stm-trials td:last-child {{width:100%; min-width:80px; max-width:0}}
.stm.stm .stm-trials summary {{margin:0}}
.stm.stm .stm-trials tr:has(details[open]) + .stm-output {{display:table-row !important}}
.stm.stm .stm-trials .stm-output>td {{padding:0 0 6px; text-align:left; line-height:1.5}}
.stm.stm .stm-rows {{align-items:flex-start; overflow:visible; margin-top:6px}}
.stm.stm .stm-openers {{flex:none; flex-direction:column; padding-top:{ROW_HEIGHT}px}}
.stm.stm .stm-openers>.jupyter-button {{height:{ROW_HEIGHT - 4}px; margin:2px 0; padding:0 8px; font-size:11px;
  line-height:{ROW_HEIGHT - 4}px; background:{BORDER}; color:inherit}}
.stm.stm .stm-tools.stm-pages {{margin-top:4px; background:none}}
""")


def record_parts(state: JobRecord, sweep: SweepRecord) -> list[str]:
    """Render a sweep for its saved record: its leading trials and some failed ones, each with the end of its output."""
    ranked = sweep_text.ranked(sweep)
    rows = ranked[:SAVED_ROWS] + [each for each in ranked[SAVED_ROWS:] if each.status == "failed"][:_SAVED_FAILURES]
    parts = [
        export.instead(SHEET),
        overview(sweep),
        table(sweep, rows, saved=True),
        trial_charts.html(sweep, saved=True),
    ]
    if len(rows) < len(ranked):
        hint = f"These are {len(rows)} of {len(ranked):,} trials. For all, {hints.how_to_reach(state.id, 'table()')}."
        parts.append(markup.note(hint, BLUE))
    return parts


def overview(sweep: SweepRecord) -> str:
    """Render the progress bar, the best trial, and the commonest errors."""
    tally = sweep_text.tally(sweep)
    segments = "".join(
        f'<div style="float:left;height:6px;width:{100 * count / sweep.total:.2f}%;'
        f'background-color:{STATES[status][0]}"></div>'
        for status, count in sorted(tally, key=lambda each: each[0] in ("starting", "running"))
    )
    counts = " ".join(f"&nbsp; {markup.badge(f'{count:,} {status}', status)}" for status, count in tally)
    errors = Counter(trial.error for trial in sweep.trials if trial.error).most_common(_MOST_ERRORS)
    return "".join(
        [
            f'<div style="margin-top:6px;height:6px;overflow:hidden;background-color:{BORDER}">{segments}</div>',
            f'<div class="stm-tally">{sweep_text.progress(sweep)} {counts}</div>',
            markup.note(best, GREEN) if (best := sweep_text.best(sweep)) else "",
            *(markup.note(f"{formatting.count(count, 'trial')} failed: {error}", RED) for error, count in errors),
        ]
    )


def table(sweep: SweepRecord, trials: Sequence[Trial], *, saved: bool) -> str:
    """Render these trials' rows. A saved table begins with their numbers, for which the panel has buttons."""
    if not trials:
        return ""
    names = sweep.names[:_MOST_VALUE_COLUMNS]
    reported = dict.fromkeys([*filter(None, [sweep.metric]), *(name for each in trials for name in each.metrics)])
    metrics = list(reported)[:_MOST_METRIC_COLUMNS]
    goal = {sweep.metric: f"{sweep.metric} " + ("\u2191" if sweep.maximize else "\u2193")}
    headings = [*["trial"] * saved, "status", *names, *(goal.get(name, name) for name in metrics), "step", "time", ""]
    rows, plain = ["<tr>" + "".join(f'<th style="{_CELL}">{escape(each)}</th>' for each in headings) + "</tr>"], []
    for trial in trials:
        is_best = sweep.best is not None and trial.number == sweep.best.number
        texts = [sweep_text.value(trial.params.get(name, "")) for name in names]
        texts += [formatting.number(trial.metrics[name]) if name in trial.metrics else "" for name in metrics]
        texts += [formatting.step(round(trial.curve[-1][0], 2)) if trial.curve else ""]
        texts += [formatting.duration(trial.seconds, tenths=trial.seconds % 1 > 0)]
        texts += [trial.error or ("" if trial.job else "from an earlier run")]
        cells = [f"<details><summary>{trial.number}</summary></details>"] * saved
        cells += [markup.badge("best" if is_best else trial.status, "best" if is_best else trial.status)]
        tint = f' style="font-weight:bold;background-color:{markup.tint(GREEN, 0.12)}"' * is_best
        row = [f'<td style="{_CELL}">{cell}</td>' for cell in cells]
        row += [f'<td style="{_CELL}" title="{text}">{text}</td>' for text in map(escape, texts)]
        rows.append(f"<tr{tint}>{''.join(row)}</tr>")
        if saved:
            opened = output(sweep, trial, _SAVED_OUTPUT_BYTES)
            rows.append(f'<tr class="stm-output" style="display:none"><td colspan="{len(row)}">{opened}</td></tr>')
            plain.append(escape(sweep_text.line(sweep, trial)))
    html = f'<div class="stm-table"><table class="stm-trials">{"".join(rows)}</table></div>'
    return export.instead(html, export.pre(plain)) if saved else html


def output(sweep: SweepRecord, trial: Trial, room: int) -> str:
    """Render a trial's notices, its error, and the end of its ranks' output, in about `room` bytes each."""
    heading = f"Trial {trial.number}: {sweep_text.values(trial.params)}"
    if (job := history.find_trial(sweep, trial)) is None:
        why = "It has made room for newer jobs." if trial.job else "This trial is from an earlier run."
        return markup.excerpt(f"Its output is not kept. {why}", heading)
    ranks = [job.all_ranks[number] for number in markup.with_failed_rank(job, list(range(_MOST_RANKS)))]
    lines = [escape(f"[job] {notice}"[: room // 3]) for notice in job.notices[-3:]]
    for rank in ranks:
        feed = Feed.of_last_page(rank, room // len(ranks))
        shown = [*[Line.remark("[earlier lines left out]")] * feed.has_skipped, *feed.recent, *feed.unsettled()]
        lines += [f"[rank {rank.rank}] {markup.line(line)}" for line in shown]
    lines += [escape(job.failure_in_full[-room:])] * bool(job.failure_in_full)
    more = "" if sweep.folder else markup.prose(f"For all of it, with its charts, {hints.how_to_reach(job.id)}.")
    # Reversed, so that it opens scrolled to its end.
    style = "display:flex;flex-direction:column-reverse;max-height:300px;overflow:auto"
    body = f'<div style="{style}"><div>{markup.pre(lines or ["No output."])}</div></div>'
    return markup.excerpt(f'{body}<div style="{MUTED}">{more}</div>', heading)
