"""Describes the jobs and detached ranks of all of this user's kernels, as text."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..job.storage import catalog, home
from ..job.storage.catalog import DetachedProcess, ListedJob
from . import formatting

_ENDED_LISTED = 20
_NAMED_IN_A_LINE = 4
_LONGEST_NAME = 40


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
    facts = {
        f"on {job.on}": job.on,
        "detached": job.detached,
        "paused": job.paused,
        "results waiting": job.results_waiting,
    }
    remarks = [fact for fact, holds in facts.items() if holds]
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
        "Still running": [_handle(job) for job in jobs if job.is_running]
        + [f"the ranks `{each.label}`" for each in found if each.label and each.is_running],
        "Results waiting": [_handle(job) for job in jobs if job.results_waiting],
    }
    said = [f"{title}: {_some(names)}." for title, names in parts.items() if names]
    return [" ".join([*said, "`%torch_attach` lists them."])] if said else []


def _handle(job: ListedJob) -> str:
    """Name a job by what attaches to it. A cell's number is no such name, since each kernel has those."""
    is_named = not job.name.startswith("Cell In[") and len(job.name) <= _LONGEST_NAME
    return f"`{printable(job.name) if is_named else job.id}`{' (paused)' * job.paused}"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_IN_A_LINE
    return ", ".join(names[:_NAMED_IN_A_LINE]) + f" and {more:,} more" * (more > 0)
