"""A chart for each metric: a plot, with its caption, labels and hover values in HTML, so in the page's own colour."""

from __future__ import annotations

import base64
import bisect
import functools
import math
from collections.abc import Callable, Sequence
from html import escape
from itertools import pairwise

from ..job import hints
from ..job.metrics import Curve, Metrics
from ..job.state import JobState
from . import axes, formatting, markup
from .plot import HEIGHT, WIDTH, Plot, pen
from .theme import MUTED, STYLE_SHEET

MAX_CHARTS = 12
_HOVER_STOPS = 40
_LABEL_HEIGHT = 14
_SMALL = f"font-size:11px;{MUTED}"
_BAND = (
    "The line is the mean over ranks. The band runs from the lowest value to the highest, over ranks and close steps."
)

Writer = Callable[[float], str]


def html(state: JobState, *, saved: bool) -> str:
    """All of a job's charts. Saved plots are images, because an untrusted notebook loses inline SVG."""
    curves = state.metrics.curves(MAX_CHARTS)
    remarks = _legend_of_band(curves)
    if (more := state.metrics.name_count - MAX_CHARTS) > 0:
        remarks.append(f"For {formatting.count(more, 'more metric')}, {hints.to_reach(state.id, 'metrics')}.")
    return _shelf([_chart({0: curve}, [""], saved) for curve in curves], remarks)


def summary(metrics: Metrics) -> list[str]:
    return [f"{curve.name} {' '.join(_latest(curve, formatting.number))}" for curve in metrics.curves(MAX_CHARTS)]


def bundle(state: JobState) -> dict[str, str]:
    """The charts as a display of their own; empty if nothing was reported."""
    charts = html(state, saved=True)
    return {"text/plain": "\n".join(summary(state.metrics)), "text/html": _standalone(charts)} if charts else {}


def comparison(states: Sequence[JobState]) -> dict[str, str]:
    """Several jobs' metrics on shared charts, under a legend with their last values."""
    by_name: dict[str, dict[int, Curve]] = {}
    for index, state in enumerate(states):
        for curve in state.metrics.curves(MAX_CHARTS):
            by_name.setdefault(curve.name, {})[index] = curve
    shown = list(by_name.values())[:MAX_CHARTS]
    rows, lines = [], []
    for index, state in enumerate(states):
        last = ", ".join(f"{c.name} {formatting.number(c.last_value)}" for each in shown if (c := each.get(index)))
        lines.append(f"job {state.id}: {state.title}, {state.status}: {last or 'no metrics'}")
        colour, _, sample = pen(index)
        rows.append(
            f'<div class="stm-legend"><span class="stm-mark" style="color:{colour}">{sample}</span> job {state.id} '
            f"<b>{escape(state.title)}</b> "
            f'<span style="{MUTED}">{state.status}: {escape(last or "no metrics")}</span></div>'
        )
    remarks = _legend_of_band([curve for each in shown for curve in each.values()])
    if len(by_name) > MAX_CHARTS:
        remarks.append(f"These are the first {MAX_CHARTS} metrics.")
    labels = [f"job {state.id}: " for state in states]
    charts = _shelf([_chart(curves, labels, True) for curves in shown], remarks)
    return {"text/plain": "\n".join(lines), "text/html": _standalone("".join(rows) + charts)}


def _standalone(body: str) -> str:
    return f'<div class="{" ".join(markup.ROOT_CLASSES)} stm-record">{STYLE_SHEET}{body}</div>'


def _legend_of_band(curves: Sequence[Curve]) -> list[str]:
    return [_BAND] if any(span.low < span.high for curve in curves for span in curve.spans) else []


def _shelf(charts: list[str], remarks: list[str]) -> str:
    if not charts:
        return ""
    return (
        f'<div class="stm-charts">{"".join(charts)}</div><div style="{_SMALL}">{markup.prose(" ".join(remarks))}</div>'
    )


def _chart(curves: dict[int, Curve], labels: Sequence[str], saved: bool) -> str:
    first = next(iter(curves.values()))
    ticks = axes.value_ticks(list(curves.values()))
    plot, write = Plot(curves, ticks), _writer(ticks)
    picture, name = plot.svg(), escape(first.name)
    if saved:
        source = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
        picture = f'<img alt="chart of {name}" style="width:100%;height:{HEIGHT + 6}px;margin:0" src="{source}">'
    caption = f'<span class="stm-name" title="{name}">{name}</span>'
    if not labels[0]:
        value, detail = _latest(first, write)
        caption += f' <b>{value}</b> <span class="stm-detail" style="{_SMALL}">{detail}</span>'
    words = [write(tick) for tick in reversed(ticks)]
    margin, gap = 8 + 7 * max(4, *map(len, words)), HEIGHT / (len(ticks) - 1)
    heights = [gap] * (len(ticks) - 1) + [_LABEL_HEIGHT]
    scale = "".join(f'<div style="height:{h:g}px">{word}</div>' for word, h in zip(words, heights, strict=True))
    remarks = " ".join(
        labels[index] + remark for index, curve in curves.items() for remark in _remarks(curve, ticks, write)
    )
    # Floats and margins, which an untrusted notebook keeps.
    return (
        f'<div class="stm-chart" style="max-width:600px"><div class="stm-caption">{caption}</div>'
        f'<div class="stm-values" style="float:left;width:{margin - 4}px;text-align:right;'
        f'line-height:{_LABEL_HEIGHT}px;{_SMALL}">{scale}</div>'
        f'<div style="margin-left:{margin}px;padding-top:4px">'
        f'<div class="stm-plot">{picture}<div class="stm-hover">{_hover(plot, curves, labels, write)}</div></div>'
        f'<div class="stm-steps" style="text-align:center;{_SMALL}">'
        f'<span style="float:left">{formatting.step(plot.first_step)}</span> step '
        f'<span style="float:right">{formatting.step(plot.last_step)}</span></div>'
        f'<div class="stm-remarks" style="{_SMALL}">{remarks}</div></div></div>'
    )


def _writer(ticks: Sequence[float]) -> Writer:
    """One notation for all of a chart's values, with the fewest digits that tell its ticks apart."""
    scale = max(map(abs, ticks))
    digits = max(4, math.ceil(math.log10(scale / (ticks[1] - ticks[0]))) + 2)
    return functools.partial(formatting.number, scale=scale, digits=digits)


def _remarks(curve: Curve, ticks: Sequence[float], write: Writer) -> list[str]:
    """What the line cannot show: the furthest values that are off the scale, and the first that are not finite."""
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
    """Where a span is. One that merges whole steps lies between them."""
    is_between = step != int(step) and all(end == int(end) for end in curve.reach) and curve.reach[1] > 100
    return f"near step {formatting.step(round(step))}" if is_between else f"at step {formatting.step(step)}"


def _hover(plot: Plot, curves: dict[int, Curve], labels: Sequence[str], write: Writer) -> str:
    """Strips across the plot. The style sheet shows the text of the one under the pointer."""
    steps = sorted({span.step for curve in curves.values() for span in curve.spans})
    if len(steps) > _HOVER_STOPS:
        steps = [steps[round(index * (len(steps) - 1) / (_HOVER_STOPS - 1))] for index in range(_HOVER_STOPS)]
    edges = [0, *((plot.x(left) + plot.x(right)) // 2 for left, right in pairwise(steps)), WIDTH]
    strips = []
    for step, (left, right) in zip(steps, pairwise(edges), strict=False):
        lines = []
        for index, curve in curves.items():
            if curve.spans and plot.x(curve.reach[0]) <= plot.x(step) <= plot.x(curve.reach[1]):
                place = bisect.bisect_left(curve.spans, step, key=lambda span: span.step)
                span = curve.spans[min(place, len(curve.spans) - 1)]
                band = f" ({write(span.low)} to {write(span.high)})" if write(span.low) != write(span.high) else ""
                lines.append(f"{labels[index]}{write(span.mean)}{band} {_at(curve, span.step)}")
        strips.append(f'<i style="flex:{right - left}" data-values="{"&#10;".join(lines)}"></i>')
    return "".join(strips)


def _latest(curve: Curve, write: Writer) -> tuple[str, str]:
    """The mean of each rank's newest value; and their range and the step."""
    detail = f"at step {' to '.join(dict.fromkeys(map(formatting.step, curve.last_steps)))}"
    numbers = [value for value in curve.latest if not math.isnan(value)]
    if numbers and len(numbers) < len(curve.latest):
        detail = f"on {len(curve.latest) - len(numbers)} of {len(curve.latest)} ranks {detail}"
    elif numbers and (low := write(min(numbers))) != (high := write(max(numbers))):
        detail = f"({low} to {high}) {detail}"
    return write(curve.last_value), detail
