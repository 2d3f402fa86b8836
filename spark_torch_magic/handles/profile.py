"""`Profile`, the user's handle on where a job's time went."""

from __future__ import annotations

import json
import os
from typing import Any

from ..job.record.profile import ProfileData
from ..paths import local_path
from ..runtime.protocol.observations import Stretch
from ..view.html import profile_table


class Profile:
    """Where each rank's time went, by line of your code. `job.profile()` gives one, and it displays as a table.

    Example:
        ```python
        %%torch_distribute -n 1 --profile --job job
        import time
        time.sleep(0.5)
        ```
        ```python
        job.profile().rows[0]["source"]
        ```
        ```text
        'time.sleep(0.5)'
        ```
    """

    def __init__(self, data: ProfileData, hosts: list[str]) -> None:
        self._data = data
        self._hosts = hosts

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Dicts with `rank`, `location`, `source`, `seconds` and `kind` (compute, data or waiting), longest first."""
        return self._data.rows

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens with all ranks on one time line. Hosts' clocks are not aligned.

        Args:
            path: The JSON file to write.
        """
        stretches = self._data.stretches.copy()
        origin = min((each.start for _, each in stretches), default=0.0)
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank} on {host}"}}
            for rank, host in enumerate(self._hosts)
        ]
        events += [
            {"ph": "M", "pid": rank, "tid": track, "name": "thread_name", "args": {"name": name}}
            for rank, (track, name) in sorted({(rank, _track(each)) for rank, each in stretches})
        ]
        ends: dict[tuple[int, int], int] = {}
        for rank, each in sorted(stretches, key=lambda item: item[1].start):
            track = _track(each)[0]
            # Whole microseconds that never overlap, or Perfetto would nest or drop them.
            start = max(round((each.start - origin) * 1e6), ends.get((rank, track), 0))
            ends[rank, track] = end = max(start, round((each.start + each.seconds - origin) * 1e6))
            name, details = f"{each.kind}: {each.source or each.location}", {"location": each.location}
            events.append(
                {
                    "ph": "X",
                    "pid": rank,
                    "tid": track,
                    "ts": start,
                    "dur": end - start,
                    "name": name,
                    "cat": each.kind,
                    "args": details,
                }
            )
        with open(os.path.expanduser(local_path(os.fspath(path), "The trace's path")), "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)

    def __repr__(self) -> str:
        return self._data.as_text()

    def _repr_html_(self) -> str:
        return profile_table.standalone(self._data)


def _track(stretch: Stretch) -> tuple[int, str]:
    if not stretch.is_device:
        return 0, "Python"
    return (2, "GPU collectives") if stretch.kind == "waiting" else (1, "GPU")
