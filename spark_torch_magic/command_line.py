"""`torch-distribute`: lists, follows and cancels the jobs of all of this user's kernels, from a terminal."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from .errors import DistributeError
from .job.record.job_record import UNDER_WAY, RankState
from .job.remote import detached_ranks
from .job.remote.remote_job import ask_about
from .job.storage import catalog, home
from .job.storage.folder_reader import FolderReader, read_status
from .view import listing, sweep_text

_INTERVAL = 0.2
_PATIENCE = 10.0
_JOB = "a job's name, id or folder"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="torch-distribute", description="Watch and cancel the jobs of your notebooks."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    listing_jobs = commands.add_parser("list", help="list jobs and detached ranks")
    listing_jobs.add_argument("--json", action="store_true", help="print all of them, for programs")
    logs = commands.add_parser("logs", help="print a job's output")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    logs.add_argument("job", metavar="JOB", help=_JOB)
    cancel = commands.add_parser("cancel", help="cancel a job, and wait for its end")
    cancel.add_argument("job", metavar="JOB", help=f"{_JOB}; or the id of detached ranks, to end them")
    given = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        match given.command:
            case "list":
                print(_as_json() if given.json else listing.table(), flush=True)
            case "logs":
                _print_logs(catalog.find(given.job), follow=given.follow)
            case "cancel":
                _cancel(given.job)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (DistributeError, OSError) as error:
        sys.exit(f"torch-distribute: {error}")


def _as_json() -> str:
    ranks = [
        {
            "id": home.key_of(each.folder),
            "name": each.label,
            "ranks": each.ranks,
            "place": each.place,
            "host": each.host,
        }
        for each in catalog.running_ranks()
    ]
    return json.dumps(
        {"format": 1, "jobs": [job._asdict() for job in catalog.jobs()], "ranks": ranks}, default=str, indent=1
    )


def _print_logs(path: Path, *, follow: bool) -> None:
    """Print the ranks' or trials' lines to standard output, and the job's notices and its end to standard error."""
    reader, notices, trials, offsets = FolderReader(path), 0, 0, dict[int, int]()
    while True:
        is_last = reader.has_ended or not follow
        for notice in reader.record.notices[notices:]:
            print(f"[job] {notice}", file=sys.stderr)
        notices = len(reader.record.notices)
        for rank in reader.record.all_ranks:
            offsets[rank.rank] = _print_lines(rank, offsets.get(rank.rank, 0), is_last=is_last)
        if sweep := reader.record.sweep:
            sys.stdout.writelines(f"{sweep_text.line(sweep, trial)}\n" for trial in sweep.ended[trials:])
            sys.stdout.flush()
            trials = len(sweep.ended)
        if is_last:
            break
        time.sleep(_INTERVAL)
        reader.update(read_status(path))
    error = reader.error() if reader.has_ended else None
    paused = next((f", paused {rank.paused_at}" for rank in reader.record.ranks if rank.paused_at), "")
    detail = f": {error}" if error else paused * (not reader.has_ended)
    print(f"[job] {reader.status['status']}{detail}", file=sys.stderr)


def _print_lines(rank: RankState, start: int, *, is_last: bool) -> int:
    """Print a rank's whole lines from an offset on, and return the offset of the rest."""
    prefix, rest = f"[rank {rank.rank}] ".encode(), b""
    for piece in rank.log.pieces(start):
        *lines, rest = (rest + piece).split(b"\n")
        sys.stdout.buffer.writelines(prefix + line + b"\n" for line in lines)
    if rest and is_last:
        sys.stdout.buffer.write(prefix + rest + b"\n")
    sys.stdout.buffer.flush()
    return rank.log.size - len(rest)


def _cancel(given: str) -> None:
    for ranks in catalog.running_ranks():
        if given == home.key_of(ranks.folder):
            detached_ranks.stop(ranks.folder, "torch-distribute stopped them")
            return print(f"The ranks `{ranks.label}` have ended.")
    status = read_status(path := catalog.find(given))
    job = f"Job {home.address_of(path)} ({listing.printable(status['name'])})"
    if status["status"] not in UNDER_WAY:
        print(f"{job} has ended already: {status['status']}.")
    else:
        ask_about(path, "cancel", _PATIENCE)
        while (status := read_status(path))["status"] in UNDER_WAY:
            time.sleep(_INTERVAL)
        print(f"{job} {status['status']}.")
    if any(each.folder == path.parent for each in catalog.running_ranks()):
        print(f"Its ranks are kept. To end them, run: torch-distribute cancel {home.key_of(path.parent)}")
    return None
