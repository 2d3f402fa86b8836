"""Describes the jobs and detached ranks of all of this user's kernels, as text."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..job.storage import catalog, home
from ..job.storage.catalog import DetachedProcess, ListedJob
from . import formatting

_ENDED_LISTED = 20
_NAMED_IN_A_LINE = 4


def table() -> str:
    """List the jobs that run or have results waiting, the last that have ended, and detached ranks."""
    jobs, ranks = catalog.jobs(), catalog.running_ranks()
    ended = [job for job in jobs if not (job.is_running or job.results_waiting)]
    left_out = set(ended[:-_ENDED_LISTED])
    rows = [_row(job) for job in jobs if job not in left_out]
    lines = _aligned([("id", "status", "started", "took", "ranks", "place", "name"), *rows]) if rows else ["No jobs."]
    lines += [f"{formatting.count(len(left_out), 'older job')} not shown."] if left_out else []
    return "\n".join([*lines, *map(of_ranks, ranks)])


def _row(job: ListedJob) -> tuple[str, ...]:
    remarks = [f"on {job.on}"] * bool(job.on) + ["detached"] * job.detached + ["results waiting"] * job.results_waiting
    name = printable(job.name) + f" ({', '.join(remarks)})" * bool(remarks)
    started = time.strftime("%b %d %H:%M", time.localtime(job.start_time))
    return job.id, job.status, started, formatting.duration(job.seconds), str(job.ranks), job.place, name


def printable(name: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in name)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def of_ranks(process: DetachedProcess) -> str:
    facts = f"{formatting.count(process.ranks, 'rank')}, {process.place}, {'GPU' if process.gpus else 'CPU'}"
    return f"{process.label}: {facts}, detached, id {home.key_of(process.folder)}"


def reminder() -> list[str]:
    """Return the line that says what is detached and still runs or has results waiting, if anything is."""
    found = catalog.processes()
    jobs = catalog.jobs(each.folder for each in found if any(each.folder.glob(f"*/{home.UNFETCHED_FILE}")))
    parts = {
        "Still running": [f"`{printable(job.name):.40}`" for job in jobs if job.is_running]
        + [f"the ranks `{each.label}`" for each in found if each.label and each.is_running],
        "Results waiting": [f"`{printable(job.name):.40}`" for job in jobs if job.results_waiting],
    }
    said = [f"{title}: {_some(names)}." for title, names in parts.items() if names]
    return [" ".join([*said, "`%torch_attach` lists them."])] if said else []


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_IN_A_LINE
    return ", ".join(names[:_NAMED_IN_A_LINE]) + f" and {more:,} more" * (more > 0)
