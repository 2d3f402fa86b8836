"""Stores the metrics that ranks report: every point in compact arrays, and a bounded summary of each for charts."""

from __future__ import annotations

import math
import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...runtime.protocol.messages import FromLibrary

MAX_BUCKETS = 400
_BUCKET_BYTES = 250
_FINEST_WIDTH = 2.0**-30
# Beyond these the chart's arithmetic would overflow. `records` has the true figures.
_LARGEST_STEP = 1e100
_LARGEST_VALUE = 1e200
_OWN_KEYS = ("rank", "step", "time")


class Span(NamedTuple):
    """The mean and range of all ranks' finite values at one step, or over a few neighbouring steps."""

    step: float
    mean: float
    low: float
    high: float


class Cursor(NamedTuple):
    """A position in `Metrics`, for reading on from: a point's index, and the index of its first number."""

    point: int = 0
    number: int = 0


@dataclass(frozen=True)
class Curve:
    """One metric, summarised for its chart."""

    name: str
    spans: list[Span]  # In order of step.
    not_finite: list[tuple[float, str]]  # A step, and "nan", "inf" or "-inf".
    step_range: tuple[float, float]  # The lowest step and the highest.
    last_steps: tuple[float, float]  # The lowest and highest of the ranks' newest steps.
    latest: list[float]  # Each rank's newest value.

    @property
    def last_value(self) -> float:
        """The mean of each rank's newest value."""
        return sum(value / len(self.latest) for value in self.latest)


class _Summary:
    """One metric in buckets of steps, which double in width when there are too many. Each keeps its extremes."""

    def __init__(self, is_library: bool) -> None:
        self.is_library = is_library
        self.width = _FINEST_WIDTH
        self.lowest_step, self.highest_step = math.inf, -math.inf
        self.buckets: dict[float, list[float]] = {}  # Count, sum of steps, sum of values, low, high.
        self.not_finite: dict[tuple[float, str], float] = {}
        self.latest: dict[int, tuple[float, float]] = {}

    def add(self, step: float, value: float) -> None:
        key = step // self.width
        if step > self.highest_step:
            self.highest_step = step
        if step < self.lowest_step:
            self.lowest_step = step
        if not -_LARGEST_VALUE <= value <= _LARGEST_VALUE:
            if not math.isfinite(value):
                self.not_finite.setdefault((key, str(value)), step)
                self._merge_buckets()
                return
            value = math.copysign(_LARGEST_VALUE, value)
        bucket = self.buckets.get(key)
        if bucket is None:
            self.buckets[key] = [1, step, value, value, value]
            self._merge_buckets()
            return
        bucket[0] += 1
        bucket[1] += step
        bucket[2] += value
        if value < bucket[3]:
            bucket[3] = value
        elif value > bucket[4]:
            bucket[4] = value

    def _merge_buckets(self) -> None:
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
            step_range=(self.lowest_step, self.highest_step),
            last_steps=(min(self.latest.values())[0], max(self.latest.values())[0]),
            latest=[value for _, (_, value) in sorted(self.latest.items())],
        )


class Metrics:
    """Every point that a job's ranks have reported. Written by the job's thread and read from any."""

    def __init__(self) -> None:
        # A shape is a rank, its metrics' names and whether a library logged them. Each has an id.
        self._shapes: dict[tuple[int, tuple[str, ...], bool], int] = {}
        self._shape_of_point = array("I")
        self._numbers = array("d")  # For each point: its step, its time, its values.
        self._summaries: dict[str, _Summary] = {}
        self._lock = threading.Lock()

    @property
    def point_count(self) -> int:
        return len(self._shape_of_point)

    @property
    def number_count(self) -> int:
        return len(self._numbers)

    @property
    def end(self) -> Cursor:
        """Where the next point will be."""
        return Cursor(self.point_count, self.number_count)

    def leave_out_of_latest(self, first_rank: int) -> None:
        """Stop counting the last values of ranks that are gone, from this one up, as the job's newest."""
        with self._lock:
            for summary in self._summaries.values():
                staying = {rank: point for rank, point in summary.latest.items() if rank < first_rank}
                summary.latest = staying or summary.latest

    @property
    def name_count(self) -> int:
        return len(self._summaries)

    @property
    def memory_bytes(self) -> int:
        buckets = sum(len(summary.buckets) for summary in self._summaries.copy().values())
        return 8 * len(self._numbers) + 4 * len(self._shape_of_point) + _BUCKET_BYTES * buckets

    def has(self, name: str) -> bool:
        return name in self._summaries

    def add(self, rank: int, points: Iterable[tuple[float, float, Mapping[str, float]]]) -> None:
        """Add points, each a step, a time and values by name. Steps may come in any order, and repeat."""
        shapes, summaries = self._shapes, self._summaries
        with self._lock:
            for step, time, values in points:
                self._numbers.fromlist([step, time, *values.values()])
                is_library = type(values) is FromLibrary
                self._shape_of_point.append(shapes.setdefault((rank, tuple(values), is_library), len(shapes)))
                if not -_LARGEST_STEP <= step <= _LARGEST_STEP:
                    continue
                for name, value in values.items():
                    summary = summaries.get(name)
                    # `report` and a library may count steps differently, so `report` replaces a library's curve.
                    if summary is None or summary.is_library > is_library:
                        summary = summaries[name] = _Summary(is_library)
                    if summary.is_library == is_library:
                        summary.latest[rank] = step, value
                        summary.add(step, value)

    def records(self) -> list[dict[str, Any]]:
        """Return the points given to `report`, in order of arrival. If there are none, return what libraries logged."""
        has_reports = not all(is_library for _, _, is_library in self._shapes.copy())
        return self.read(Cursor(), self.point_count, with_libraries=not has_reports)[0]

    def read(
        self, start: Cursor, most: int, *, with_libraries: bool = True, own_keys: tuple[str, ...] = ()
    ) -> tuple[list[dict[str, Any]], Cursor]:
        """Return up to `most` points as dicts, and the next cursor. A name that clashes with a key gets a "_"."""
        batch, after = self.export(start, most)
        shapes, shape_of_point, numbers = batch["shapes"], batch["points"], iter(batch["numbers"])
        keys = [[f"{name}_" if name in _OWN_KEYS + own_keys else name for name in names] for _, names, _ in shapes]
        records = []
        for shape in shape_of_point:
            step, (rank, _, is_library) = next(numbers), shapes[shape]
            record = {"rank": rank, "step": int(step) if step.is_integer() else step, "time": next(numbers)}
            record.update(zip(keys[shape], numbers, strict=False))
            if with_libraries or not is_library:
                records.append(record)
        return records, after

    def reported(self, start: Cursor, most: int) -> tuple[list[tuple[int, float, float, dict[str, float]]], Cursor]:
        """Read up to `most` points. Return the rank, step, time and values of `report`'s, and the next cursor."""
        batch, after = self.export(start, most)
        return [point for point in _unpack(batch) if type(point[3]) is not FromLibrary], after

    def values_of(self, name: str, start: Cursor, most: int) -> tuple[list[tuple[int, float, float]], Cursor]:
        """Read up to `most` points. Return the rank, step and value of those on this curve, and the next cursor."""
        batch, after = self.export(start, most)
        is_library = name in self._summaries and self._summaries[name].is_library
        points = (each for each in _unpack(batch) if name in each[3] and (type(each[3]) is FromLibrary) == is_library)
        return [(rank, step, values[name]) for rank, step, _, values in points], after

    def export(self, start: Cursor, most: int) -> tuple[dict[str, list[Any]], Cursor]:
        """Return up to `most` points as a batch of plain lists, which `load` takes, and the next cursor."""
        with self._lock:
            known, points = list(self._shapes), self._shape_of_point[start.point : start.point + most]
            end = start.number + sum(2 + len(known[shape][1]) for shape in points)
            numbers = self._numbers[start.number : end].tolist()
        used = {shape: index for index, shape in enumerate(dict.fromkeys(points))}
        batch: dict[str, list[Any]] = {
            "shapes": [known[each] for each in used],
            "points": [used[each] for each in points],
            "numbers": numbers,
        }
        return batch, Cursor(start.point + len(points), end)

    def load(self, batch: dict[str, list[Any]]) -> None:
        for rank, step, time, values in _unpack(batch):
            self.add(rank, [(step, time, values)])

    def curves(self, most: int, lead: str = "") -> list[Curve]:
        """Summarise the first `most` metrics: `lead`, those given to `report`, and those that libraries logged."""
        with self._lock:
            first = sorted(self._summaries.items(), key=lambda item: (item[0] != lead, item[1].is_library))[:most]
            return [summary.curve(name) for name, summary in first]


def _unpack(batch: dict[str, list[Any]]) -> Iterator[tuple[int, float, float, dict[str, float]]]:
    """Yield the rank, step, time and values of each point in a batch."""
    numbers = iter(batch["numbers"])
    for rank, names, is_library in (batch["shapes"][shape] for shape in batch["points"]):
        step, time = next(numbers), next(numbers)
        yield rank, step, time, (FromLibrary if is_library else dict)(zip(names, numbers, strict=False))
