"""Reads a duration as users type it."""

from __future__ import annotations

import math
import re
import sys

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


def parse_duration(value: str | float) -> float:
    """Return the seconds in `90`, `"90s"`, `"10m"` or `"1.5h"`. Raises ValueError for anything else."""
    seconds = math.nan
    if isinstance(value, str):
        if match := re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?([smh]?)", value.strip().lower()):
            seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value) if abs(value) <= sys.float_info.max else math.inf
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{value!r} is not a duration. Write it like 90, 90s, 10m or 1.5h.")
    return seconds
