"""Tells from a table's footers whether it is sorted or partitioned by a column whose values repeat, as a label's do."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

_FEWEST_ROWS_FOR_A_VALUE = 16
_WIDEST_SPAN = 1 / 3  # Of all values. A row group of a shuffled table spans at least half.


class Sortedness:
    """Gathers each row group's lowest and highest value of each column."""

    def __init__(self) -> None:
        self._ranges: defaultdict[tuple[str, type], Counter[tuple[Any, Any]]] = defaultdict(Counter)

    def add_chunk(self, name: str, chunk: Any) -> None:
        """`chunk` is the footer's entry for a scalar column in one row group."""
        if (statistics := chunk.statistics) is not None and statistics.has_min_max:
            low, high, rows = statistics.min_raw, statistics.max_raw, chunk.num_values
            # Other values than whole numbers are seen to repeat if they take less than a byte each.
            if type(low) is int or (low == high and rows > 1) or chunk.total_uncompressed_size < rows:
                self.add(name, low, high)

    def add(self, name: str, low: Any, high: Any) -> None:
        if low is not None:
            self._ranges[name, type(low)][low, high] += 1

    def sorted_columns(self, rows: int) -> dict[str, int]:
        """The columns that the table is sorted by, each with an estimate of its number of values."""
        found = {}
        for (name, kind), ranges in self._ranges.items():
            bounds = sorted({bound for pair in ranges for bound in pair})
            place = {bound: at for at, bound in enumerate(bounds)}
            spans = sum((place[high] - place[low]) * count for (low, high), count in ranges.items())
            has_gaps = kind is not int or all(low == high for low, high in ranges)
            values = len(bounds) if has_gaps else bounds[-1] - bounds[0] + 1
            is_narrow = len({low for low, _ in ranges}) > 2 and spans <= _WIDEST_SPAN * len(bounds) * ranges.total()
            if is_narrow and values * _FEWEST_ROWS_FOR_A_VALUE <= rows:
                found[name] = values
        return found
