"""Collects the samples of a profile: where each rank's time went, by line of the user's code."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

from ...runtime.protocol.gpu_times import GpuStretches, Work
from ...runtime.protocol.observations import Stretch, Stretches
from .ranges import name_ranks

_MOST_STRETCHES = 500_000  # For the trace, of all ranks together. The sums go on.
_STRETCH_BYTES = 300
_LINES_IN_TEXT = 12
_RANKS_IN_TEXT = 8
_WAITING_MATTERS = 0.25
KINDS = {"compute": "compute", "data": "data loading", "waiting": "waiting for other ranks"}


class ProfileData:
    """The samples of one profile, and their sums by rank and line."""

    def __init__(self, rank_count: int) -> None:
        self.rank_count = rank_count
        self._seconds: defaultdict[tuple[int, Work], float] = defaultdict(float)  # The CPU's, by rank and line.
        self._causes: dict[tuple[int, Work], defaultdict[Work, float]] = {}  # What the GPU's recordings say of those.
        self.stretches: list[tuple[int, Stretch]] = []
        self.remarks: dict[str, None] = {}
        self.ended: set[int] = set()  # The ranks that have sent all their samples.
        self._lock = threading.Lock()

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Dicts with `rank`, `location`, `source`, `kind` and `seconds`, the longest first."""
        seconds: defaultdict[tuple[int, str, str, str], float] = defaultdict(float)
        with self._lock:
            for (rank, line), spent in self._seconds.items():
                # The GPU is timed only for a while, so its proportions are applied to all of the line's time.
                split = self._causes.get((rank, line)) or {line: 1.0}
                scale = spent / sum(split.values())
                for cause, part in split.items():
                    seconds[(rank, *cause)] += part * scale
        names = ("rank", "location", "source", "kind")
        ordered = sorted(seconds.items(), key=lambda item: -item[1])
        return [{**dict(zip(names, key, strict=True)), "seconds": value} for key, value in ordered]

    @property
    def memory_bytes(self) -> int:
        return _STRETCH_BYTES * len(self.stretches)

    def export(self) -> dict[str, Any]:
        """Return the profile as JSON's types, for another process to `load`."""
        stretches, remarks = self.stretches.copy(), list(self.remarks)
        return {"ranks": self.rank_count, "rows": self.rows, "stretches": stretches, "remarks": remarks}

    @classmethod
    def load(cls, exported: dict[str, Any]) -> ProfileData:
        profile = cls(exported["ranks"])
        for row in exported["rows"]:
            profile._seconds[row["rank"], (row["location"], row["source"], row["kind"])] = row["seconds"]
        profile.stretches = [(rank, Stretch(*fields)) for rank, fields in exported["stretches"]]
        profile.remarks = dict.fromkeys(exported["remarks"])
        return profile

    def as_text(self) -> str:
        ranks, lines = range(min(self.rank_count, _RANKS_IN_TEXT)), self.lines()
        table = ["".join(f"rank {rank}".rjust(9) for rank in ranks) + "  kind     line"] if lines else []
        for (location, source), by_kind in list(lines.items())[:_LINES_IN_TEXT]:
            for kind in (kind for kind in KINDS if any(kind in each for each in by_kind.values())):
                figures = "".join(f"{by_kind.get(rank, {}).get(kind, 0):>8.2f}s" for rank in ranks)
                table.append(f"{figures}  {kind:<7}  {location}{source and ': '}{source:.60}")
        return "\n".join([self.headline(), *self.remarks, *table])

    def add(self, event: Stretches) -> None:
        with self._lock:
            for each in event.stretches:
                if not each.is_device:
                    self._seconds[event.rank, (each.location, each.source, each.kind)] += each.seconds
            for line, split in event.causes.items() if isinstance(event, GpuStretches) else ():
                for cause, seconds in split.items():
                    self._causes.setdefault((event.rank, line), defaultdict(float))[cause] += seconds
            room = _MOST_STRETCHES - len(self.stretches)
            self.stretches += [(event.rank, each) for each in event.stretches[:room]]
            if len(event.stretches) > room:
                self.remarks["The sums are whole, but save() writes only the start of this profile."] = None
            if event.remark:
                self.remarks[event.remark] = None

    def lines(self) -> dict[tuple[str, str], dict[int, dict[str, float]]]:
        """Return the seconds by line, rank and kind. The line on which any one rank spent the most comes first."""
        lines: dict[tuple[str, str], dict[int, dict[str, float]]] = {}
        for row in self.rows:
            lines.setdefault((row["location"], row["source"]), {}).setdefault(row["rank"], {})[row["kind"]] = row[
                "seconds"
            ]
        return dict(sorted(lines.items(), key=lambda item: -max(sum(each.values()) for each in item[1].values())))

    def headline(self) -> str:
        """Say what dominates. Waiting is only ever a symptom, so look for the rank that the others wait for."""
        if not (rows := self.rows):
            return "Nothing was sampled: the ranks ran for too short a time."
        totals = _sums(rows, "rank")
        waits = _sums([row for row in rows if row["kind"] == "waiting"], "rank")
        shares = {rank: waits.get(rank, 0) / total for rank, total in totals.items() if total}
        slow = min(shares, key=shares.__getitem__)
        waiting = [rank for rank, share in shares.items() if share - shares[slow] >= _WAITING_MATTERS]
        rows = [row for row in rows if not waiting or (row["rank"] == slow and row["kind"] != "waiting")]
        (kind, location), seconds = max(_sums(rows, "kind", "location").items(), key=lambda item: item[1])
        if not waiting:
            kinds = _sums(rows, "kind")
            kind = max(kinds, key=kinds.__getitem__)
            lines = _sums([row for row in rows if row["kind"] == kind], "location")
            share, line = kinds[kind] / sum(totals.values()), max(lines, key=lines.__getitem__)
            return f"{KINDS[kind].capitalize()} takes {share:.0%} of the time, most of all at {line}."
        return (
            f"{name_ranks(waiting).capitalize()} spent {min(shares[rank] for rank in waiting):.0%} of the time "
            f"waiting, while rank {slow} spent {seconds / totals[slow]:.0%} on {KINDS[kind]} at {location}."
        )


def _sums(rows: list[dict[str, Any]], *names: str) -> dict[Any, float]:
    sums: defaultdict[Any, float] = defaultdict(float)
    for row in rows:
        sums[tuple(row[name] for name in names) if names[1:] else row[names[0]]] += row["seconds"]
    return sums
