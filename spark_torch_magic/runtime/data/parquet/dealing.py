"""Decides which rank serves which rows in an epoch, and in what order. It reads no file.

The row groups are shuffled, and cut into one `Part` for each rank. A part is divided into lanes, each from its own
stretch of the table, and served in windows: each takes its share of every lane, and is shuffled in memory. So even a
sorted table gives mixed batches, while each row group is read once, from its start to its end.

A loader's saved state means rows only by way of this order, so changing it needs a new version of that state.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_WINDOW_BYTES, _LANES_BYTES = 64 << 20, 128 << 20
_FEWEST_WINDOW_ROWS, _MOST_WINDOW_ROWS = 64, 1 << 19
_FEWEST_LANES, _MOST_LANES = 4, 16
_FEWEST_PIECES = 8
_FEWEST_WINDOWS = 4  # In a part with many row groups, so that a resume can leave most of the served ones unread.
_FIRST_WINDOWS = 16, 8, 4, 2  # These are smaller by such factors, so that the first batch comes soon.
# A label that is missing from a window is forgotten, so a table that is sorted by one is given more.
_LANES_FOR_A_VALUE, _SORTED_LANES_FACTOR, _SORTED_WINDOWS_AT_ONCE = 4, 8, 12


class Mixing(NamedTuple):
    """How much of a table a rank holds at once."""

    window_rows: int
    lanes: int
    pieces: int  # Fewer row groups are cut into this many, though reaching the middle of one means decoding its start.
    whole_rows: int  # A part of up to this size is one window.


def choose_mixing(row_bytes: float, open_group_bytes: float, sorted_values: int) -> Mixing:
    """`open_group_bytes` is the memory for reading a typical row group. A table that is not sorted has no values."""
    rows = min(max(int(_WINDOW_BYTES / max(row_bytes, 1)), _FEWEST_WINDOW_ROWS), _MOST_WINDOW_ROWS)
    room = _LANES_BYTES / max(open_group_bytes, 1)
    if not sorted_values:
        return Mixing(rows, max(min(int(room), _MOST_LANES), _FEWEST_LANES), _FEWEST_PIECES, 0)
    wanted = max(_LANES_FOR_A_VALUE * sorted_values, _MOST_LANES)
    lanes = max(min(int(_SORTED_LANES_FACTOR * min(room, _MOST_LANES)), wanted), _FEWEST_LANES)
    return Mixing(rows, lanes, max(lanes, _FEWEST_PIECES), _SORTED_WINDOWS_AT_ONCE * rows)


class Stage(NamedTuple):
    """A stretch of an epoch on one number of ranks, each of which has served this many rows, or all that it had."""

    ranks: int
    served: int


class Piece(NamedTuple):
    """Some rows of a row group."""

    group: int
    rows: Any  # Their numbers in the group, in rising order: a range or an array.


class Segment(NamedTuple):
    """The rows that a window takes from a piece."""

    piece: tuple[int, int]  # Its lane, and its place there.
    group: int
    rows: Any
    ends_piece: bool


def _permutation(count: int, seeds: Sequence[int]) -> Any:
    # Unlike a Generator's, RandomState's numbers are the same in every version of numpy, and so on every host.
    words = [word for seed in seeds for word in divmod(seed % 2**64, 2**32)]
    return np.random.RandomState(np.array(words, np.uint32)).permutation(count)


def _ends(pieces: Iterable[Piece]) -> list[int]:
    return list(itertools.accumulate((len(piece.rows) for piece in pieces), initial=0))


def _cut(pieces: Sequence[Piece], ends: list[int], start: int, stop: int) -> list[tuple[int, Piece]]:
    """The rows from `start` to `stop` of pieces that are laid end to end, with each piece's index."""
    touched = range(bisect.bisect_right(ends, start) - 1, bisect.bisect_left(ends, stop)) if start < stop else ()
    return [
        (at, Piece(pieces[at].group, pieces[at].rows[max(start - ends[at], 0) : stop - ends[at]])) for at in touched
    ]


def _in_table_order(pieces: Iterable[Piece]) -> list[Piece]:
    return sorted(pieces, key=lambda piece: (piece.group, piece.rows[0]))


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """One piece for each row group, so that none is read twice."""
    joined = []
    for group, same in itertools.groupby(_in_table_order(pieces), lambda piece: piece.group):
        rows = [piece.rows for piece in same]
        joined.append(Piece(group, np.sort(np.concatenate([as_array(each) for each in rows])) if rows[1:] else rows[0]))
    return joined


def as_array(rows: Any) -> Any:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


class Part:
    """One rank's rows in one stage. Without `seeds` they are served in the table's order."""

    def __init__(self, pieces: list[Piece], mixing: Mixing, seeds: tuple[int, ...] | None, was_cut: bool) -> None:
        self.rows, self._seeds = sum(len(piece.rows) for piece in pieces), seeds
        size = mixing.window_rows
        if seeds is not None:
            size = min(size, max(self.rows // _FEWEST_WINDOWS, mixing.lanes * self.rows // max(len(pieces), 1)))
            # Holding a few windows' worth at once costs less than decoding the same row groups again and again.
            size = self.rows if self.rows <= max(was_cut * _FEWEST_WINDOWS * size, mixing.whole_rows) else size
        if seeds is None or self.rows <= size:
            self._lanes = [pieces if seeds is None else _joined(pieces)]
        else:
            self._lanes = self._divide(_in_table_order(pieces), mixing.lanes, seeds)
        self._ends = [_ends(lane) for lane in self._lanes]
        first = [max(size // factor, 1) for factor in _FIRST_WINDOWS] if self.rows > size == mixing.window_rows else []
        self._cuts = [0, *itertools.accumulate(first)]
        rest = self.rows - self._cuts[-1]
        count = -(-rest // max(size, 1))
        self._cuts += [self._cuts[-1] + rest * number // count for number in range(1, count + 1)]
        self.lanes, self.windows = len(self._lanes), len(self._cuts) - 1
        self.most_rows = size + self.lanes  # In a window. Each lane's share of it is rounded.

    def _divide(self, pieces: list[Piece], count: int, seeds: tuple[int, ...]) -> list[list[Piece]]:
        lanes: list[list[Piece]] = [[] for _ in range(count)]
        ends = _ends(pieces)
        for at in _permutation(len(pieces), (*seeds, -1)).tolist():
            lanes[(ends[at] + ends[at + 1]) * count // (2 * self.rows)].append(pieces[at])
        return [lane for lane in lanes if lane]

    def start_of(self, window: int) -> int:
        """How many rows are served before a window."""
        return sum(ends[-1] * self._cuts[window] // self.rows for ends in self._ends)

    def window_at(self, served: int) -> int:
        """The window that has the next row. Call it only if there is one."""
        return bisect.bisect_right(range(self.windows), served, key=self.start_of) - 1

    def segments(self, window: int, last: int | None = None) -> list[Segment]:
        """The rows of a window, or of all from there to `last`."""
        cuts, found = (self._cuts[window], self._cuts[(window if last is None else last) + 1]), []
        for number, (lane, ends) in enumerate(zip(self._lanes, self._ends, strict=True)):
            start, stop = (ends[-1] * cut // self.rows for cut in cuts)
            found += [
                Segment((number, at), *piece, ends[at + 1] <= stop) for at, piece in _cut(lane, ends, start, stop)
            ]
        return found

    def order(self, window: int) -> Any:
        """The order in which a window's rows are served, as their places in its segments."""
        rows = self.start_of(window + 1) - self.start_of(window)
        return np.arange(rows) if self._seeds is None else _permutation(rows, (*self._seeds, window))

    def unserved(self, window: int, served: int) -> tuple[list[Segment], Any]:
        """A window's segments without the rows that have been served, and the order of the others."""
        segments, order = self.segments(window), self.order(window)
        if (done := served - self.start_of(window)) <= 0:
            return segments, order
        is_left = np.ones(len(order), bool)
        is_left[order[:done]] = False
        masks = np.split(is_left, list(itertools.accumulate(len(segment.rows) for segment in segments)))
        left = [each._replace(rows=as_array(each.rows)[mask]) for each, mask in zip(segments, masks, strict=False)]
        return [each for each in left if len(each.rows)], (is_left.cumsum() - 1)[order[done:]]

    def rest(self, served: int) -> list[Piece]:
        """The rows that are left once this many have been served."""
        if served >= self.rows:
            return []
        window = self.window_at(served)
        later = self.segments(window + 1, self.windows - 1) if window + 1 < self.windows else []
        return [Piece(each.group, each.rows) for each in self.unserved(window, served)[0] + later]


def share_of(rows: int, ranks: int, rank: int) -> int:
    """How many of these rows a rank gets. No rank has more than rank 0."""
    return rows // ranks + (rank < rows % ranks)


def rows_left(rows: int, stages: Iterable[Stage]) -> int:
    for ranks, served in stages:
        rows -= min(ranks * served, rows)
    return rows


class _Deal:
    """The rows of one stage, in the order in which they are cut into parts."""

    def __init__(self, pieces: list[Piece], ranks: int, mixing: Mixing, seeds: tuple[int, ...] | None) -> None:
        self._ranks, self._mixing, self._seeds = ranks, mixing, seeds
        self._rows, self._pieces = sum(len(piece.rows) for piece in pieces), _in_table_order(pieces)
        if seeds is not None:
            cut = [each for piece in self._pieces for each in self._cut_if_large(piece)]
            self._pieces = [cut[at] for at in _permutation(len(cut), seeds).tolist()]
        self._was_cut, self._ends = len(self._pieces) > len(pieces), _ends(self._pieces)

    def _cut_if_large(self, piece: Piece) -> list[Piece]:
        size = len(piece.rows)
        if (count := min(round(size * self._mixing.pieces / self._rows), size)) < 2:
            return [piece]
        return [Piece(piece.group, piece.rows[size * at // count : size * (at + 1) // count]) for at in range(count)]

    def part(self, rank: int) -> Part:
        start = self._rows // self._ranks * rank + min(rank, self._rows % self._ranks)
        own = _cut(self._pieces, self._ends, start, start + share_of(self._rows, self._ranks, rank))
        seeds = None if self._seeds is None else (*self._seeds, rank)
        return Part([piece for _, piece in own], self._mixing, seeds, self._was_cut)


def deal(
    group_rows: Sequence[int], mixing: Mixing, seeds: tuple[int, ...] | None, stages: Sequence[Stage], rank: int
) -> Part:
    """A rank's part in the last of an epoch's stages. Each stage shares out the rows that the earlier ones left."""
    pieces = [Piece(group, range(rows)) for group, rows in enumerate(group_rows)]
    for number, (ranks, served) in enumerate(stages):
        dealt = _Deal(pieces, ranks, mixing, None if seeds is None else (*seeds, number))
        if number + 1 < len(stages):
            pieces = [piece for each in range(ranks) for piece in dealt.part(each).rest(served)]
    return dealt.part(rank)
