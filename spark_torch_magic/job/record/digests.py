"""Tells whether one rank's output so far is the start of another's, without keeping either."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

_MOST_KEPT = 2000
_MOST_EXPORTED = 8


class Digests:
    """A hash of a growing sequence at each of its latest lengths. One thread adds to it, and any may read."""

    def __init__(self) -> None:
        self._hashes: deque[int] = deque(maxlen=_MOST_KEPT)
        self.last = (0, 0)  # The sequence's length, and its hash.

    @property
    def count(self) -> int:
        return self.last[0]

    def add(self, item: Hashable) -> None:
        count, digest = self.last
        self._hashes.append(digest := hash((digest, item)))
        self.last = count + 1, digest

    def export(self) -> tuple[int, list[int]]:
        """Return the length and the latest hashes, for another process to `load`."""
        return self.count, list(self._hashes.copy())[-_MOST_EXPORTED:]

    def load(self, count: int, hashes: list[int]) -> None:
        if count != self.count:
            self._hashes.extend(hashes)
            self.last = count, hashes[-1]

    def has_passed(self, point: tuple[int, int]) -> bool:
        """Whether this sequence begins with the one whose `last` is given. False too if that is long past."""
        return not point[0] or point == self.last or (point[0] < self.count and point[1] in self._hashes.copy())
