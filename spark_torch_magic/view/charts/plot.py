"""Draws the lines of one chart as an SVG that stretches to any width. It has no text, which would stretch too."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

from ...job.record.metrics import Curve
from .. import formatting
from ..html.theme import BLUE, GREY, RED

WIDTH, HEIGHT = 1000, 120
_TEXT_COLUMNS, _TEXT_ROWS = 40, 5
_BLOCKS = " " + "".join(map(chr, range(0x2581, 0x2589)))
_COLOURS = (BLUE, "#e8710a", "#2e9e4f", "#c052c9", "#1b9aaa", "#b8860b", "#f0609e", GREY)
# Each SVG dash pattern, with characters that look like it for the legend.
_DASHES = (("none", "\u2501\u2501"), ("7 4", "\u254d\u254d"), ("1 4", "\u2509\u2509"))
MOST_LINES = len(_COLOURS) * len(_DASHES)


def line_style(index: int) -> tuple[str, str, str]:
    """Return the colour, the dash pattern and the legend's sample for a chart's nth line."""
    return _COLOURS[index % len(_COLOURS)], *_DASHES[index // len(_COLOURS)]


class Plot:
    """Draws curves on shared axes. Each curve's key in `curves` chooses its line style."""

    def __init__(self, curves: dict[int, Curve], ticks: Sequence[float]) -> None:
        self.first_step = min(curve.step_range[0] for curve in curves.values())
        self.last_step = max(curve.step_range[1] for curve in curves.values())
        self._curves = curves
        self._ticks = ticks

    def x(self, step: float) -> int:
        steps = self.last_step - self.first_step
        return round(WIDTH * min(1, max(0, (step - self.first_step) / steps))) if steps else WIDTH // 2

    def y(self, value: float) -> float:
        bottom, top = self._ticks[0], self._ticks[-1]
        return round(HEIGHT * (top - min(top, max(bottom, value))) / (top - bottom), 1)

    def svg(self) -> str:
        parts = []
        for index, curve in self._curves.items():
            parts += self._line(curve, *line_style(index)[:2])
            if rules := "".join(f"M{self.x(step)} 0V{HEIGHT}" for step, _ in curve.not_finite):
                parts.append(f'<path d="{rules}" stroke="{RED}" stroke-opacity=".5"/>')
        return self.picture(parts)

    def picture(self, parts: Sequence[str]) -> str:
        """Return the SVG of these shapes, over the grid."""
        grid = "".join(f"M0 {self.y(tick):g}H{WIDTH}" for tick in self._ticks)
        parts = [f'<path d="{grid}" stroke="{GREY}" stroke-opacity=".3"/>', *parts]
        shapes = "".join(parts).replace("/>", ' vector-effect="non-scaling-stroke"/>')
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="-8 -3 {WIDTH + 16} {HEIGHT + 6}" role="img" '
            f'preserveAspectRatio="none" fill="none" stroke-linejoin="round" stroke-linecap="round">{shapes}</svg>'
        )

    def text(self, index: int, write: Callable[[float], str]) -> list[str]:
        """Draw one curve's means as rows of block characters, with its axes, for where no picture can be shown."""
        if not (spans := self._curves[index].spans):
            return []
        columns = [self.x(span.step) * (_TEXT_COLUMNS - 1) // WIDTH for span in spans]
        eighths = [0] * _TEXT_COLUMNS
        for column in range(columns[0], columns[-1] + 1):
            mean = spans[bisect.bisect_right(columns, column) - 1].mean
            eighths[column] = max(1, round(8 * _TEXT_ROWS * (1 - self.y(mean) / HEIGHT)))
        labels = [write(self._ticks[-1]), *[""] * (_TEXT_ROWS - 2), write(self._ticks[0])]
        margin = max(map(len, labels))
        rows = [
            f"{label:>{margin}} " + "".join(_BLOCKS[min(8, max(0, height - floor))] for height in eighths).rstrip()
            for label, floor in zip(labels, range(8 * (_TEXT_ROWS - 1), -1, -8), strict=True)
        ]
        first, last = f"step {formatting.step(self.first_step)}", formatting.step(self.last_step)
        return [*rows, f"{'':{margin}} {first}{last:>{_TEXT_COLUMNS - len(first)}}"]

    def _line(self, curve: Curve, colour: str, dashes: str) -> list[str]:
        if not (spans := curve.spans):
            return []
        parts = []
        if any(span.low < span.high for span in spans):
            outline = [(span.step, span.high) for span in spans] + [(span.step, span.low) for span in spans[::-1]]
            opacity = ".3" if len(self._curves) == 1 else ".15"
            # Stroked too, or a spike narrower than a pixel would not show.
            band = f'points="{self._points(outline)}" fill="{colour}" stroke="{colour}" opacity="{opacity}"'
            parts.append(f"<polygon {band}/>")
        means = [(span.step, span.mean) for span in spans]
        stroke = f'stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"'
        return [
            *parts,
            f'<polyline points="{self._points(means)}" {stroke}/>',
            f'<path d="M{self._points(means[-1:])}h.01" stroke="{colour}" stroke-width="5"/>',
        ]

    def _points(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(step)},{self.y(value):g}" for step, value in points)
