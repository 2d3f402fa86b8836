"""`-n MIN:MAX`: the bounds within which each attempt takes as many ranks as there is room for."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class RankRange:
    """The fewest and the most ranks that a job may have."""

    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least}:{self.most}"

    def fit(self, room: int) -> int:
        return max(self.least, min(room, self.most))


def parse_range(text: str) -> int | RankRange:
    """Read "2:4". "2:2" is the plain number. Raises ValueError, with the remedy, for anything else."""
    remedy = "Write MIN:MAX with two whole numbers, such as 2:4."
    if match := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", text.strip()):
        least, most = int(match[1]), int(match[2])
        if 0 < least <= most:
            return RankRange(least, most) if least < most else least
        remedy = f"Put the smaller number first: {most}:{least}."
        if not (least and most):
            remedy = f"A job needs at least one rank: write 1:{max(least, most, 2)}."
    raise ValueError(f"{text[:60]!r} is not a range of ranks. {remedy}")
