"""`%torch_jobs` and `%torch_cancel`."""

from __future__ import annotations

from IPython.core.error import UsageError

from ..job import registry


def _words(line: str) -> list[str]:
    return line.partition("#")[0].split()


def show(line: str) -> None:
    if _words(line):
        raise UsageError("%torch_jobs takes no arguments.")
    if not registry.entries:
        print("No jobs yet.")
        return
    print(f"{'id':>4}  {'status':<9}  {'ranks':>5}  {'seconds':>8}  {'place':<13}  what")
    for entry in list(registry.entries):
        status, seconds = entry.status_and_seconds()
        print(f"{entry.id:>4}  {status:<9}  {entry.ranks:>5}  {seconds:>8.1f}  {entry.place:<13}  {entry.title}")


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
