"""`%torch_job`, `%torch_jobs` and `%torch_cancel`."""

from __future__ import annotations

import re

from IPython.core.error import UsageError

from .. import view
from ..job import registry
from ..job.handle import Job
from ..view import formatting


def _words(line: str) -> list[str]:
    """Without a comment. An id may also come as `#3`, or as a `Job` that was expanded into the line."""
    return re.sub(r"<Job (\d+): .*? ranks, \w+>|#(\d+)\b", r"\1\2", line).partition("#")[0].split()


def find(line: str) -> Job:
    match _words(line):
        case [] if registry.entries:
            return _job(registry.entries[-1].id)
        case []:
            raise UsageError("This kernel has run no job yet.")
        case [word] if word.isdecimal() and len(word) < 10:
            return _job(int(word))
        case _:
            raise UsageError("Write %torch_job for the newest job, or %torch_job ID. %torch_jobs lists the ids.")


def _job(number: int) -> Job:
    entries = registry.entries.copy()
    if not (entries and (0 < number < entries[0].id or any(entry.id == number for entry in entries))):
        raise UsageError(f"There is no job {number} in this kernel. %torch_jobs lists those that there are.")
    jobs = [*registry.running_jobs(), *(entry.job() for entry in entries if entry.id == number)]
    if (job := next((job for job in jobs if job and job.id == number), None)) is None:
        raise UsageError(
            f"Job {number} has made room for newer ones. To keep more, raise TorchDistribute.max_history_bytes, or "
            "pass --log-dir."
        )
    return job


def show(line: str) -> None:
    if text := " ".join(_words(line)):
        try:
            numbers = formatting.parse_ranges(text.strip("[]()"), view.MOST_COMPARED)
        except ValueError as error:
            raise UsageError(f"{error} Write %torch_jobs, or %torch_jobs 3 4 7-9 to compare those.") from None
        view.compare([_job(number)._state for number in numbers])
    elif registry.entries:
        _list()
    else:
        print("No jobs yet.")


def _list() -> None:
    entries = registry.entries.copy()
    width = min(40, max(len(entry.title) for entry in entries))
    print(f"{'id':>4}  {'status':<9}  {'ranks':>5}  {'seconds':>8}  {'place':<13}  {'what':<{width}}  last metrics")
    for entry in entries:
        status, seconds, metrics = entry.standing()
        figures = ", ".join(f"{_shortened(name)} {formatting.number(value)}" for name, value in metrics.items())
        facts = f"{entry.id:>4}  {status:<9}  {entry.ranks:>5}  {seconds:>8.1f}  {entry.place:<13}"
        print(f"{facts}  {entry.title:<{width}}  {figures}".rstrip())


def _shortened(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:11]}\u2026{name[-12:]}"


def cancel(line: str) -> None:
    running = registry.running_jobs()
    match _words(line):
        case []:
            chosen = running[-1:]
        case ["--all"]:
            chosen = running
        case [word] if word.isdecimal() and len(word) < 10:
            chosen = [job for job in running if job.id == int(word)]
            if not chosen:
                if not registry.entries or not 1 <= int(word) <= registry.entries[-1].id:
                    raise UsageError(f"There is no job {word}. %torch_jobs lists them.")
                print(f"Job {word} has ended already.")
                return
        case _:
            raise UsageError("Write %torch_cancel, %torch_cancel ID or %torch_cancel --all.")
    if not chosen:
        print("No job is running.")
    have_failed = {job.id for job in chosen if job._state.done}
    for job in chosen:
        job.cancel()
    for job in chosen:
        status = job._wait()
        if job.id in have_failed:
            job._thread.join()
        print(
            f"Job {job.id} had {status}, and its last ranks are gone now."
            if job.id in have_failed
            else f"Job {job.id} {status}."
        )
