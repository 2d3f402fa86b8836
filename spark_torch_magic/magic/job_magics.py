"""`%torch_job`, `%torch_jobs`, `%torch_attach` and `%torch_cancel`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from IPython.core.error import UsageError

from .. import view
from ..handles import lookup
from ..handles.job import Job
from ..job import registry
from ..job.remote.remote_job import RemoteJob
from ..job.runner.control import OnSuccess
from ..job.storage import catalog, history, home
from ..view import formatting, listing
from ..view.charts import plot
from . import binding
from .tokens import expand, split

Found = TypeVar("Found")


def _words(line: str) -> list[str]:
    """Split a line into words, dropping a comment. An id may be written `#3`, or be an expanded `Job`."""
    return re.sub(r"<(?:Job|Sweep) (\d+): .*? (?:ranks|trials), \w+>|#(\d+)\b", r"\1\2", line).partition("#")[0].split()


def find(line: str) -> Job:
    match _words(line):
        case [] if listed := history.summaries():
            return _look_up(listed[-1].id, lookup.find)
        case []:
            raise UsageError("This kernel has run no job yet.")
        case [word] if word.isdecimal() and len(word) < 10:
            return _look_up(int(word), lookup.find)
        case _:
            raise UsageError("Write %torch_job for the newest job, or %torch_job ID. %torch_jobs lists the ids.")


def attach(line: str, namespace: dict[str, Any]) -> Job | None:
    def make_binder(job: RemoteJob) -> OnSuccess:
        if job.task.kind == "function":
            return lambda _: []
        return binding.binder(namespace, job.task, [each.name for each in job.task.tables], None, job.path.parent)

    if not (given := " ".join(expand(word, namespace) for word in split(line))):
        print(listing.table())
        return None
    is_number = given.isdecimal() and len(given) < 10 and not any(job.name == given for job in catalog.jobs())
    if is_number and (record := history.find(int(given))):
        given = record.address
    return lookup.attach_with(given, make_binder)


def _look_up(number: int, finder: Callable[[int], Found | None]) -> Found:
    listed = history.ids()
    if not (listed and 0 < number <= listed[-1]):
        raise UsageError(f"There is no job {number} in this kernel. %torch_jobs lists those that there are.")
    if (found := finder(number)) is None:
        raise UsageError(
            f"Job {number} has made room for newer ones. To keep more, raise TorchDistribute.max_history_bytes, or "
            "pass --log-dir."
        )
    return found


def show(line: str) -> None:
    if text := " ".join(_words(line)):
        try:
            numbers = formatting.parse_ranges(text.strip("[]()"), plot.MOST_LINES)
        except ValueError as error:
            raise UsageError(f"{error} Write %torch_jobs, or %torch_jobs 3 4 7-9 to compare those.") from None
        view.compare([_look_up(number, history.find) for number in numbers])
    elif history.summaries():
        _list()
    else:
        print(_none_here("No jobs yet"))


def _none_here(sentence: str) -> str:
    reminder = home.unless_slow(listing.reminder)
    return f"{sentence} in this kernel. {reminder[0]}" if reminder else f"{sentence}."


def _list() -> None:
    entries = history.summaries()
    width = min(40, max(len(entry.title) for entry in entries))
    print(f"{'id':>4}  {'status':<9}  {'ranks':>5}  {'seconds':>8}  {'place':<13}  {'what':<{width}}  last metrics")
    for entry in entries:
        figures = ", ".join(f"{_shortened(name)} {formatting.number(value)}" for name, value in entry.metrics.items())
        facts = f"{entry.id:>4}  {entry.status:<9}  {entry.ranks:>5}  {entry.seconds:>8.1f}  {entry.place:<13}"
        print(f"{facts}  {entry.title:<{width}}  {figures}".rstrip())


def _shortened(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:11]}\u2026{name[-12:]}"


def cancel(line: str) -> None:
    running = registry.running()
    # One that is only attached must be named, and so must a sweep's trial.
    own = [job for job in running if job.placement is not None and not job.record.trial_of]
    match _words(line):
        case []:
            chosen = own[-1:]
        case ["--all"]:
            chosen = own
        case [word] if word.isdecimal() and len(word) < 10:
            chosen = [job for job in running if job.record.id == int(word)]
            if not chosen:
                if not 1 <= int(word) <= max(history.ids(), default=0):
                    raise UsageError(f"There is no job {word}. %torch_jobs lists them.")
                print(f"Job {word} has ended already.")
                return
        case _:
            raise UsageError("Write %torch_cancel, %torch_cancel ID or %torch_cancel --all.")
    if not chosen and running:
        print(f"No job of this kernel is running. For an attached one, run %torch_cancel {running[-1].record.id}.")
    elif not chosen:
        print(_none_here("No job is running"))
    have_failed = {job for job in chosen if job.record.done}
    for job in reversed(chosen):  # Newest first, so that none gets its turn in between.
        job.cancel()
    for job in chosen:
        view.wait_for(job)
        if job in have_failed:
            job.gone.result()
            print(f"Job {job.record.id} had {job.record.status}, and its last ranks are gone now.")
        else:
            print(f"Job {job.record.id} {job.record.status}.")
