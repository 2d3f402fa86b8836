"""Draws a sweep's charts: its trials' curves together, and its metric against each setting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from ...job.record.metrics import Curve, Span
from ...job.record.trials import UNFINISHED, SweepRecord, Trial
from .. import formatting, sweep_text
from ..html import export
from ..html.theme import AMBER, BLUE, GREEN, GREY, MUTED, RED
from . import axes, chart
from .plot import WIDTH, Plot

_MOST_CURVES = 50
_MOST_SETTINGS = 8
_MOST_CATEGORIES = 6
_LOG_RATIO = 30
_LARGEST = 1e200  # Beyond this the chart's arithmetic would overflow.
# The colour and opacity of each kind of trial, in the order of drawing.
_KINDS = {
    "failed": (RED, 0.5),
    "cancelled": (GREY, 0.5),
    "pruned": (AMBER, 0.55),
    "succeeded": (GREY, 0.7),
    "running": (BLUE, 1.0),
    "best": (GREEN, 1.0),
}
Point = tuple[int, float]


def html(sweep: SweepRecord, *, saved: bool) -> str:
    """Render the charts. Their size is bounded, whatever the number of trials."""
    ranked = sweep_text.ranked(sweep)
    drawn = [trial for trial in ranked if _spans(trial.curve)]
    if len(drawn) > _MOST_CURVES:  # The leaders, and an even sample of the rest.
        half = _MOST_CURVES // 2
        drawn = drawn[:half] + drawn[half :: math.ceil((len(drawn) - half) / half)]
    scored = [each for each in ranked if each.status in ("succeeded", "pruned") and _is_drawable(sweep.value(each))]
    has_curves = any(len(trial.curve) > 1 for trial in drawn)
    charts = [_curves(sweep, drawn, saved)] if has_curves else []
    varied = [name for name in sweep.names if len({repr(each.params.get(name)) for each in scored}) > 1]
    charts += [_scatter(sweep, scored, name, saved) for name in varied[:_MOST_SETTINGS]]
    if not charts:
        return ""
    kinds = {_kind(sweep, trial) for trial in (*drawn * has_curves, *scored)}
    legend = [
        f'<span style="color:{_KINDS[kind][0]}">\u25cf</span> {kind}' for kind in reversed(_KINDS) if kind in kinds
    ]
    remarks = [f"The curves are those of {len(drawn)} trials."] * (has_curves and len(ranked) > _MOST_CURVES)
    remarks += [f"These are the first {_MOST_SETTINGS} settings."] * (len(varied) > _MOST_SETTINGS)
    body = f'<div class="stm-charts">{"".join(charts)}</div><div style="font-size:11px;{MUTED}">'
    body += f"{' &nbsp; '.join(legend + remarks)}</div>"
    return export.instead(body, "<i>The charts are not exported.</i>") if saved else body


def _is_drawable(value: float | None) -> bool:
    return value is not None and abs(value) < _LARGEST


def _spans(points: Sequence[Sequence[float]]) -> list[Span]:
    return [Span(step, value, value, value) for step, value in points if _is_drawable(value)]


def _as_curve(spans: list[Span]) -> Curve:
    ends = min(span.step for span in spans), max(span.step for span in spans)
    return Curve("", spans, [], ends, ends, [])


def _kind(sweep: SweepRecord, trial: Trial) -> str:
    if sweep.best and trial.number == sweep.best.number:
        return "best"
    return "running" if trial.status in UNFINISHED else trial.status


def _curves(sweep: SweepRecord, trials: list[Trial], saved: bool) -> str:
    curves = {trial.number: _as_curve(_spans(trial.curve)) for trial in trials}
    plot = Plot(curves, ticks := axes.value_ticks(list(curves.values())))
    lines = {each.number: [(plot.x(at.step), plot.y(at.mean)) for at in curves[each.number].spans] for each in trials}
    shapes = _paths(sweep, trials, lambda trial: lines[trial.number], 1.2)
    shapes += _paths(sweep, trials, lambda trial: lines[trial.number][-1:], 4)
    axis = chart.x_axis(formatting.step(plot.first_step), "step", formatting.step(plot.last_step))
    return _figure(f"{sweep.metric} in each trial", plot.picture(shapes), ticks, axis, saved)


def _scatter(sweep: SweepRecord, trials: list[Trial], name: str, saved: bool) -> str:
    trials = [trial for trial in trials if name in trial.params]
    # A curve for each, so that the scale leaves out trials that have diverged.
    curves = [_as_curve(_spans([(0, trial.metrics[sweep.metric])])) for trial in trials]
    plot = Plot({0: curves[0]}, ticks := axes.value_ticks(curves))
    place, axis = _setting_axis(name, [trial.params[name] for trial in sorted(trials, key=lambda each: each.number)])

    def dot(trial: Trial) -> list[Point]:  # Rounded, so that dots which would cover each other are drawn once.
        return [
            (round(place(trial.params[name]) * WIDTH / 10) * 10, round(plot.y(trial.metrics[sweep.metric]) / 3) * 3)
        ]

    return _figure(f"{sweep.metric} by {name}", plot.picture(_paths(sweep, trials, dot, 6)), ticks, axis, saved)


def _setting_axis(name: str, given: list[Any]) -> tuple[Callable[[Any], float], str]:
    """Return what places a setting's value between 0 and 1, and the labels of that axis."""
    distinct = list({repr(each): each for each in given}.values())
    are_numbers = all(type(each) in (int, float) and abs(each) < _LARGEST for each in distinct)
    if are_numbers and len(distinct) > _MOST_CATEGORIES:
        low, high = min(distinct), max(distinct)
        scale: Callable[[float], float] = math.log if 0 < low * _LOG_RATIO < high else float
        title = f"{escape(name)}{', on a log scale' * (scale is math.log)}"
        start, length = scale(low), (scale(high) - scale(low)) or 1
        return lambda each: (scale(each) - start) / length, chart.x_axis(*map(sweep_text.value, (low, title, high)))
    distinct = sorted(distinct) if are_numbers else distinct
    places = {repr(each): (index + 0.5) / len(distinct) for index, each in enumerate(distinct)}
    words = [escape(sweep_text.value(each)) for each in distinct]
    if len(words) > _MOST_CATEGORIES:
        return lambda each: places[repr(each)], chart.x_axis(words[0], f"{len(words):,} values", words[-1])
    style = f"float:left;width:{100 / len(words):.2f}%;overflow:hidden;white-space:nowrap;text-overflow:ellipsis"
    labels = "".join(f'<span style="{style}" title="{word}">{word}</span>' for word in words)
    return lambda each: places[repr(each)], labels


def _paths(
    sweep: SweepRecord, trials: list[Trial], points_of: Callable[[Trial], list[Point]], width: float
) -> list[str]:
    """Draw each trial's points as a line, or as a dot if there is one, in one path for each kind of trial."""
    by_kind: dict[str, dict[str, None]] = {kind: {} for kind in _KINDS}
    for trial in trials:
        by_kind[_kind(sweep, trial)]["M" + " ".join(f"{x},{y:g}" for x, y in points_of(trial)) + "h.01"] = None
    return [
        f'<path d="{"".join(by_kind[kind])}" stroke="{colour}" stroke-opacity="{opacity}" '
        f'stroke-width="{width * (1.7 if kind == "best" else 1):g}"/>'
        for kind, (colour, opacity) in _KINDS.items()
        if by_kind[kind]
    ]


def _figure(title: str, picture: str, ticks: Sequence[float], axis: str, saved: bool) -> str:
    name = escape(title)
    drawing, _ = chart.with_axes(chart.as_image(picture, name) if saved else picture, ticks, axis)
    caption = f'<div class="stm-caption"><span class="stm-name" title="{name}">{name}</span></div>'
    return f'<div class="stm-chart" style="max-width:600px">{caption}{drawing}<div style="clear:both"></div></div>'
