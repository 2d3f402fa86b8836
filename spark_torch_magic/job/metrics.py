"""What ranks report: every point in compact columns, and a small summary of each metric for the chart."""

from __future__ import annotations

import math
import threading
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

MAX_BUCKETS = 400
_FINEST_WIDTH = 2.0**-30
# Beyond these the chart's arithmetic would overflow. `records` has the true figures.
_LARGEST_STEP = 1e100
_LARGEST_VALUE = 1e200
_OWN_KEYS = ("rank", "step", "time")


class Span(NamedTuple):
    """The finite values of all ranks at one step, or over a few neighbouring steps."""

    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Curve:
    """One metric, summarised for its chart."""

    name: str
    spans: list[Span]  # In order of step.
    not_finite: list[tuple[float, str]]  # A step, and "nan", "inf" or "-inf".
    last_step: float
    latest: list[float]  # Each rank's newest value.


class _Summary:
    """Buckets of steps, which double in width when there are too many. Extremes survive every merge."""

    def __init__(self) -> None:
        self.width = _FINEST_WIDTH
        self.buckets: dict[float, list[float]] = {}  # Count, sum of steps, sum of values, low, high.
        self.not_finite: dict[tuple[float, str], float] = {}
        self.latest: dict[int, tuple[float, float]] = {}

    def add(self, step: float, value: float) -> None:
        key = step // self.width
        if not -_LARGEST_VALUE <= value <= _LARGEST_VALUE:
            if not math.isfinite(value):
                self.not_finite.setdefault((key, str(value)), step)
                self._shrink()
                return
            value = math.copysign(_LARGEST_VALUE, value)
        bucket = self.buckets.get(key)
        if bucket is None:
            self.buckets[key] = [1, step, value, value, value]
            self._shrink()
            return
        bucket[0] += 1
        bucket[1] += step
        bucket[2] += value
        if value < bucket[3]:
            bucket[3] = value
        elif value > bucket[4]:
            bucket[4] = value

    def _shrink(self) -> None:
        while len(self.buckets) > MAX_BUCKETS or len(self.not_finite) > MAX_BUCKETS:
            self.width *= 2
            merged: dict[float, list[float]] = {}
            for key, bucket in self.buckets.items():
                if (other := merged.setdefault(key // 2, bucket)) is not bucket:
                    sums = (other[index] + bucket[index] for index in range(3))
                    other[:] = *sums, min(other[3], bucket[3]), max(other[4], bucket[4])
            self.buckets = merged
            marks = reversed(self.not_finite.items())  # So that the first to arrive wins.
            self.not_finite = {(key // 2, kind): step for (key, kind), step in marks}

    def curve(self, name: str) -> Curve:
        return Curve(
            name,
            spans=[
                Span(steps / count, min(max(total / count, low), high), low, high)
                for _, (count, steps, total, low, high) in sorted(self.buckets.items())
            ],
            not_finite=sorted((step, kind) for (_, kind), step in self.not_finite.items()),
            last_step=max(step for step, _ in self.latest.values()),
            latest=[value for _, (_, value) in sorted(self.latest.items())],
        )


class Metrics:
    """Every point that a job's ranks have reported. Written by the job's thread and read from any."""

    def __init__(self) -> None:
        self._shapes: dict[tuple[int, tuple[str, ...]], int] = {}  # Numbers each rank and set of names.
        self._shape_of_point = array("I")
        self._numbers = array("d")  # For each point: its step, its time, its values.
        self._summaries: dict[str, _Summary] = {}
        self._lock = threading.Lock()

    @property
    def point_count(self) -> int:
        return len(self._shape_of_point)

    @property
    def name_count(self) -> int:
        return len(self._summaries)

    def add(self, rank: int, points: Iterable[tuple[float, float, Mapping[str, float]]]) -> None:
        """Add points, each a step, a time and values by name. Steps may come in any order, and repeat."""
        shapes, summaries = self._shapes, self._summaries
        with self._lock:
            for step, time, values in points:
                self._numbers.fromlist([step, time, *values.values()])
                self._shape_of_point.append(shapes.setdefault((rank, tuple(values)), len(shapes)))
                if not -_LARGEST_STEP <= step <= _LARGEST_STEP:
                    continue
                for name, value in values.items():
                    summary = summaries.get(name) or summaries.setdefault(name, _Summary())
                    summary.latest[rank] = step, value
                    summary.add(step, value)

    def records(self) -> list[dict[str, Any]]:
        """Every point in order of arrival. A value named `rank`, `step` or `time` gains an underscore."""
        with self._lock:
            shapes, shape_of_point, numbers = (
                list(self._shapes),
                self._shape_of_point[:],
                iter(self._numbers[:]),
            )
        keys = [[f"{name}_" if name in _OWN_KEYS else name for name in names] for _, names in shapes]
        records = []
        for shape in shape_of_point:
            step = next(numbers)
            record = {"rank": shapes[shape][0], "step": int(step) if step.is_integer() else step}
            record["time"] = next(numbers)
            record.update(zip(keys[shape], numbers, strict=False))
            records.append(record)
        return records

    def curves(self, most: int) -> list[Curve]:
        """The first metrics reported, each in at most MAX_BUCKETS spans."""
        with self._lock:
            return [summary.curve(name) for name, summary in islice(self._summaries.items(), most)]
