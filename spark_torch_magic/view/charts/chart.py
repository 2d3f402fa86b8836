"""Renders a chart for each metric. The plot is SVG, and its text is HTML, which takes the page's own colour."""

from __future__ import annotations

import base64
import bisect
import functools
import math
from collections.abc import Callable, Sequence
from html import escape
from itertools import pairwise

from ...job.diagnosis import hints
from ...job.record.job_record import JobRecord
from ...job.record.metrics import Curve, Metrics
from .. import formatting
from ..html import export, markup
from ..html.theme import MUTED
from . import axes
from .plot import HEIGHT, WIDTH, Plot, line_style

MAX_CHARTS = 12
_HOVER_STOPS = 40
_LABEL_HEIGHT = 14
_SMALL = f"font-size:11px;{MUTED}"
_BAND_LEGEND = (
    "The line is the mean over ranks. The band runs from the lowest value to the highest, over ranks and close steps."
)

Formatter = Callable[[float], str]


def html(state: JobRecord, *, saved: bool) -> str:
    """Render all of a job's charts. With `saved` the plots are images, as an untrusted notebook loses inline SVG."""
    curves = state.metrics.curves(MAX_CHARTS)
    remarks = []
    if (more := state.metrics.name_count - MAX_CHARTS) > 0:
        remarks.append(f"For {formatting.count(more, 'more metric')}, {hints.how_to_reach(state.id, 'metrics')}.")
    return _layout([_chart({0: curve}, [""], saved) for curve in curves], curves, remarks)


def summary(metrics: Metrics) -> list[str]:
    return [f"{curve.name} {' '.join(_latest(curve, formatting.number))}" for curve in metrics.curves(MAX_CHARTS)]


def bundle(state: JobRecord) -> dict[str, str]:
    """Return the charts as a MIME bundle for `display`, which is empty if nothing was reported."""
    charts = html(state, saved=True)
    return {"text/plain": "\n".join(summary(state.metrics)), "text/html": markup.standalone(charts)} if charts else {}


def comparison(states: Sequence[JobRecord]) -> dict[str, str]:
    """Return a MIME bundle with several jobs' metrics on shared charts, under a legend with their last values."""
    by_name: dict[str, dict[int, Curve]] = {}
    for index, state in enumerate(states):
        for curve in state.metrics.curves(MAX_CHARTS):
            by_name.setdefault(curve.name, {})[index] = curve
    shown = list(by_name.values())[:MAX_CHARTS]
    rows, lines = [], []
    for index, state in enumerate(states):
        last = ", ".join(f"{c.name} {formatting.number(c.last_value)}" for each in shown if (c := each.get(index)))
        lines.append(f"job {state.id}: {state.title}, {state.status}: {last or 'no metrics'}")
        colour, _, sample = line_style(index)
        rows.append(
            f'<div class="stm-legend"><span class="stm-mark" style="color:{colour}">{sample}</span> job {state.id} '
            f"<b>{escape(state.title)}</b> "
            f'<span style="{MUTED}">{state.status}: {escape(last or "no metrics")}</span></div>'
        )
    remarks = [f"These are the first {MAX_CHARTS} metrics."] * (len(by_name) > MAX_CHARTS)
    all_curves = [curve for each in shown for curve in each.values()]
    labels = [f"job {state.id}: " for state in states]
    charts = _layout([_chart(curves, labels, True) for curves in shown], all_curves, remarks)
    return {"text/plain": "\n".join(lines), "text/html": markup.standalone("".join(rows) + charts)}


def _layout(charts: list[str], curves: Sequence[Curve], remarks: list[str]) -> str:
    if not charts:
        return ""
    has_band = any(span.low < span.high for curve in curves for span in curve.spans)
    legend = export.instead(_BAND_LEGEND, "The blocks show the mean over ranks.") if has_band else ""
    below = legend + markup.prose(" ".join(remarks))
    return f'<div class="stm-charts">{"".join(charts)}</div><div style="{_SMALL}">{below}</div>'


def _chart(curves: dict[int, Curve], labels: Sequence[str], saved: bool) -> str:
    first = next(iter(curves.values()))
    ticks = axes.value_ticks(list(curves.values()))
    plot, write = Plot(curves, ticks), _formatter(ticks)
    name = escape(first.name)
    caption = f'<span class="stm-name" title="{name}">{name}</span>'
    if not labels[0]:
        value, detail = _latest(first, write)
        caption += f' <b>{value}</b> <span class="stm-detail" style="{_SMALL}">{detail}</span>'
    remarks = " ".join(
        labels[index] + remark for index, curve in curves.items() for remark in _remarks(curve, ticks, write)
    )
    picture = as_image(plot.svg(), name) if saved else plot.svg()
    picture += f'<div class="stm-hover">{_hover(plot, curves, labels, write)}</div>'
    steps = x_axis(formatting.step(plot.first_step), "step", formatting.step(plot.last_step))
    drawing, margin = with_axes(picture, ticks, steps)
    if saved:
        rows = [row for index in curves for row in (labels[index], *plot.text(index, write)) if row]
        drawing = export.instead(drawing, export.pre(map(escape, rows)))
    return (
        f'<div class="stm-chart" style="max-width:600px"><div class="stm-caption">{caption}</div>{drawing}'
        f'<div class="stm-remarks" style="margin-left:{margin}px;{_SMALL}">{remarks}</div></div>'
    )


def as_image(svg: str, name: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img alt="chart of {name}" style="width:100%;height:{HEIGHT + 6}px;margin:0" src="{source}">'


def x_axis(first: str, title: str, last: str) -> str:
    return f'<span style="float:left">{first}</span> {title} <span style="float:right">{last}</span>'


def with_axes(picture: str, ticks: Sequence[float], below: str) -> tuple[str, int]:
    """Put the ticks' values beside a plot, and labels below it. Also returns how many pixels the values take."""
    words = list(map(_formatter(ticks), reversed(ticks)))
    margin, gap = 8 + 7 * max(4, *map(len, words)), HEIGHT / (len(ticks) - 1)
    heights = [gap] * (len(ticks) - 1) + [_LABEL_HEIGHT]
    scale = "".join(f'<div style="height:{h:g}px">{word}</div>' for word, h in zip(words, heights, strict=True))
    # Laid out with floats and margins, which an untrusted notebook's sanitiser keeps.
    drawing = (
        f'<div class="stm-values" style="float:left;width:{margin - 4}px;text-align:right;'
        f'line-height:{_LABEL_HEIGHT}px;{_SMALL}">{scale}</div>'
        f'<div style="margin-left:{margin}px;padding-top:4px"><div class="stm-plot">{picture}</div>'
        f'<div class="stm-steps" style="text-align:center;{_SMALL}">{below}</div></div>'
    )
    return drawing, margin


def _formatter(ticks: Sequence[float]) -> Formatter:
    """Return a formatter that uses one notation for a whole chart, with enough digits to tell its ticks apart."""
    scale = max(map(abs, ticks))
    digits = max(4, math.ceil(math.log10(scale / (ticks[1] - ticks[0]))) + 2)
    return functools.partial(formatting.number, scale=scale, digits=digits)


def _remarks(curve: Curve, ticks: Sequence[float], write: Formatter) -> list[str]:
    """Describe what the line cannot show: the extreme values off the scale, and the first that are not finite."""
    remarks, slack = [], (ticks[1] - ticks[0]) / 100
    if curve.spans:
        top, bottom = max(curve.spans, key=lambda span: span.high), min(curve.spans, key=lambda span: span.low)
        if top.high > ticks[-1] + slack:
            remarks.append(f"\u25b2 {write(top.high)} {_at(curve, top.step)} is off the scale.")
        if bottom.low < ticks[0] - slack:
            remarks.append(f"\u25bc {write(bottom.low)} {_at(curve, bottom.step)} is off the scale.")
    firsts = {kind: step for step, kind in reversed(curve.not_finite)}
    return remarks + [
        f"Red rules: <b>{formatting.NOT_FINITE[kind]}</b>, first at step {formatting.step(step)}."
        for kind, step in firsts.items()
    ]


def _at(curve: Curve, step: float) -> str:
    """Write "at step N", or "near step N" for a span that averages several whole steps."""
    is_between = step != int(step) and all(end == int(end) for end in curve.step_range) and curve.step_range[1] > 100
    return f"near step {formatting.step(round(step))}" if is_between else f"at step {formatting.step(step)}"


def _hover(plot: Plot, curves: dict[int, Curve], labels: Sequence[str], write: Formatter) -> str:
    """Render invisible strips across the plot. The style sheet shows the values of the one under the pointer."""
    steps = sorted({span.step for curve in curves.values() for span in curve.spans})
    if len(steps) > _HOVER_STOPS:
        steps = [steps[round(index * (len(steps) - 1) / (_HOVER_STOPS - 1))] for index in range(_HOVER_STOPS)]
    edges = [0, *((plot.x(left) + plot.x(right)) // 2 for left, right in pairwise(steps)), WIDTH]
    strips = []
    for step, (left, right) in zip(steps, pairwise(edges), strict=False):
        lines = []
        for index, curve in curves.items():
            if curve.spans and plot.x(curve.step_range[0]) <= plot.x(step) <= plot.x(curve.step_range[1]):
                place = bisect.bisect_left(curve.spans, step, key=lambda span: span.step)
                span = curve.spans[min(place, len(curve.spans) - 1)]
                band = f" ({write(span.low)} to {write(span.high)})" if write(span.low) != write(span.high) else ""
                lines.append(f"{labels[index]}{write(span.mean)}{band} {_at(curve, span.step)}")
        strips.append(f'<i style="flex:{right - left}" data-values="{"&#10;".join(lines)}"></i>')
    return "".join(strips)


def _latest(curve: Curve, write: Formatter) -> tuple[str, str]:
    """Format the mean of the ranks' newest values, and a detail with their range and step."""
    detail = f"at step {' to '.join(dict.fromkeys(map(formatting.step, curve.last_steps)))}"
    numbers = [value for value in curve.latest if not math.isnan(value)]
    if numbers and len(numbers) < len(curve.latest):
        detail = f"on {len(curve.latest) - len(numbers)} of {len(curve.latest)} ranks {detail}"
    elif numbers and (low := write(min(numbers))) != (high := write(max(numbers))):
        detail = f"({low} to {high}) {detail}"
    return write(curve.last_value), detail
