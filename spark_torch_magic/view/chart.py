"""A small SVG line chart for each metric: the mean over ranks, in a band from the lowest to the highest."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from html import escape

from ..job.metrics import Curve, Metrics
from . import formatting
from .theme import BLUE, GREY, MUTED, RED

MAX_CHARTS = 12
WIDTH, HEIGHT = 340, 150
LEFT, RIGHT, TOP, BOTTOM = 50, 326, 14, 130
_NOT_FINITE = {"nan": "NaN", "inf": "\u221e", "-inf": "-\u221e"}

Scale = Callable[[float], float]


def html(metrics: Metrics, *, saved: bool) -> str:
    """All charts. Saved ones are images, because an untrusted notebook loses inline SVG."""
    figures = []
    for curve in metrics.curves(MAX_CHARTS):
        picture = svg(curve)
        if saved:
            source = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
            picture = f'<img alt="chart of {escape(curve.name)}" width="{WIDTH}" src="{source}">'
        value, detail = _latest(curve)
        figures.append(
            f'<div class="stm-chart" style="display:inline-block;vertical-align:top;width:{WIDTH}px">'
            f"<div>{escape(curve.name)} <b>{value}</b> "
            f'<span style="font-size:11px;{MUTED}">{detail}</span></div>'
            f"{picture}</div>"
        )
    if (more := metrics.name_count - MAX_CHARTS) > 0:
        figures.append(f'<div style="{MUTED}">{formatting.count(more, "more metric")} in job.metrics</div>')
    return f'<div class="stm-charts">{"".join(figures)}</div>' if figures else ""


def summary(metrics: Metrics) -> list[str]:
    return [f"{curve.name} {' '.join(_latest(curve))}" for curve in metrics.curves(MAX_CHARTS)]


def bundle(metrics: Metrics) -> dict[str, str]:
    """The charts as a display of their own; empty if nothing was reported."""
    markup = html(metrics, saved=True)
    return {"text/plain": "\n".join(summary(metrics)), "text/html": markup} if markup else {}


def svg(curve: Curve) -> str:
    steps = [span.step for span in curve.spans] + [step for step, _ in curve.not_finite]
    x, x_ticks = _axis(min(steps), max(steps), LEFT, RIGHT)
    parts = [f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="{GREY}" stroke-opacity=".6"/>']
    if all(step == int(step) for step in steps):
        x_ticks = [tick for tick in x_ticks if tick == int(tick)]
    for tick, label in zip(x_ticks, _labels(x_ticks), strict=True):
        parts.append(f'<text x="{x(tick):.1f}" y="{BOTTOM + 14}" text-anchor="middle">{label}</text>')
    if curve.spans:
        parts += _line(curve, x)
    parts += _marks(curve, x)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" role="img" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="10" fill="{GREY}" '
        'stroke-linejoin="round">'
        f"{''.join(parts)}</svg>"
    )


def _line(curve: Curve, x: Scale) -> list[str]:
    spans = curve.spans
    y, ticks = _axis(min(span.low for span in spans), max(span.high for span in spans), BOTTOM - 3, TOP + 3)
    parts = [
        f'<path d="M{LEFT} {y(tick):.1f}H{RIGHT}" stroke="{GREY}" stroke-opacity=".2"/>'
        f'<text x="{LEFT - 5}" y="{y(tick) + 3:.1f}" text-anchor="end">{label}</text>'
        for tick, label in zip(ticks, _labels(ticks), strict=True)
    ]
    if any(span.low < span.high for span in spans):
        outline = [(span.step, span.high) for span in spans] + [(span.step, span.low) for span in spans[::-1]]
        points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in outline)
        # Stroked too, or a spike narrower than a pixel would not show.
        parts.append(f'<polygon points="{points}" fill="{BLUE}" stroke="{BLUE}" opacity=".3"/>')
    points = " ".join(f"{x(span.step):.1f},{y(span.mean):.1f}" for span in spans)
    return [
        *parts,
        f'<polyline points="{points}" fill="none" stroke="{BLUE}" stroke-width="1.5"/>',
        f'<circle cx="{x(spans[-1].step):.1f}" cy="{y(spans[-1].mean):.1f}" r="2.5" fill="{BLUE}"/>',
    ]


def _marks(curve: Curve, x: Scale) -> list[str]:
    """A red rule wherever a value was not finite, and a label on the first of each kind."""
    if not curve.not_finite:
        return []
    rules = "".join(f"M{x(step):.1f} {TOP}V{BOTTOM}" for step, _ in curve.not_finite)
    parts = [f'<path d="{rules}" stroke="{RED}" stroke-opacity=".4"/>']
    firsts = {kind: step for step, kind in reversed(curve.not_finite)}
    position = -math.inf
    for kind, step in sorted(firsts.items(), key=lambda first: first[1]):
        position = max(x(step), position + 22)
        label = _NOT_FINITE[kind]
        parts.append(f'<text x="{position:.1f}" y="{TOP - 3}" text-anchor="middle" fill="{RED}">{label}</text>')
    return parts


def _axis(low: float, high: float, start: float, end: float) -> tuple[Scale, list[float]]:
    """A scale from values to pixels, and a few round values on it."""
    if high - low <= max(abs(low), abs(high), 1e-200) * 1e-9:
        return lambda _: (start + end) / 2, [low]
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.5)
    ticks = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    return lambda value: start + (value - low) / (high - low) * (end - start), ticks


def _labels(ticks: list[float]) -> list[str]:
    """With the fewest digits that tell the ticks apart."""
    largest = max(map(abs, ticks), default=0)
    unit, suffix = next(((u, s) for u, s in ((1e6, "M"), (1e3, "k")) if u <= largest / 2 < u * 1e3), (1, ""))
    for digits in range(4, 12):
        labels = [f"{tick / unit:.{digits}g}{suffix}" if tick else "0" for tick in ticks]
        if len(set(labels)) == len(labels):
            break
    return labels


def _latest(curve: Curve) -> tuple[str, str]:
    """The mean of each rank's newest value; and their range and the step."""
    mean = sum(value / len(curve.latest) for value in curve.latest)
    step = curve.last_step
    detail = f"at step {int(step):,}" if step == int(step) else f"at step {step:g}"
    numbers = [value for value in curve.latest if not math.isnan(value)]
    if numbers and len(numbers) < len(curve.latest):
        detail = f"on {len(curve.latest) - len(numbers)} of {len(curve.latest)} ranks {detail}"
    elif numbers and (low := _number(min(numbers))) != (high := _number(max(numbers))):
        detail = f"({low} to {high}) {detail}"
    return _number(mean), detail


def _number(value: float) -> str:
    return _NOT_FINITE.get(str(value)) or (f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}")
