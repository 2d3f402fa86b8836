"""`%torch_ranks`."""

from __future__ import annotations

import time

from IPython.core.error import UsageError

from ..cell.output_names import suggest
from ..job import kept_ranks, registry
from ..job.kept_ranks import Ending, KeptRanks
from ..job.remote import detached_ranks
from ..job.storage import catalog, home
from ..view import formatting, listing
from .on_option import describe

_NAMES_LISTED = 30
_REASON = "%torch_ranks stopped them"


def run(line: str) -> None:
    living = {ranks.label: ranks for ranks in kept_ranks.living()}
    running = home.unless_slow(catalog.running_ranks)
    elsewhere = {each.label: each for each in running if each.label not in living}
    match line.partition("#")[0].split():
        case []:
            print(
                "\n".join([*map(_listing, living.values()), *map(listing.of_ranks, elsewhere.values())])
                or "No ranks are kept."
            )
        case ["stop", "--all"]:
            if living or not elsewhere:
                _stop(list(living.values()))
            for label in elsewhere:
                print(
                    f"The detached ranks `{label}` are not this kernel's. To end them, run %torch_ranks stop {label}."
                )
        case ["stop", *labels] if labels and not any(label.startswith("-") for label in labels):
            for label in set(labels) - kept_ranks.by_label.keys() - elsewhere.keys():
                raise UsageError(
                    f"No ranks are kept as `{label:.60}`.{suggest(label, living)} %torch_ranks lists them."
                )
            for label in filter(elsewhere.__contains__, labels):
                _stop_detached(elsewhere[label])
            if own := [kept_ranks.by_label[label] for label in labels if label not in elsewhere]:
                _stop(own)
        case _:
            raise UsageError("Write %torch_ranks, %torch_ranks stop NAME or %torch_ranks stop --all.")


def _listing(ranks: KeptRanks) -> str:
    ranks.refresh()
    jobs = [job.record.id for job in registry.running(ranks)]
    since = ranks.idle_since
    doing = f"idle for {formatting.duration(time.monotonic() - since)}" if since else "running an earlier kernel's job"
    doing = f"running job {jobs[0]}" if jobs else doing
    facts = [describe(ranks), "ending" if ranks.ending or not (jobs or since or ranks.outlives_kernel) else doing]
    for kind, sizes in {
        "RAM": [rank.memory_bytes for rank in ranks.ranks],
        "GPU": [rank.gpu_memory_bytes for rank in ranks.ranks],
    }.items():
        facts += [f"{kind} {formatting.size(sum(filter(None, sizes)))}"] * any(sizes)
    names = sorted(name for name in ranks.mirror.names if not name.startswith("_"))
    more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    return f"{ranks.label}: {', '.join(facts)}\n  {', '.join(names[:_NAMES_LISTED])}{more}"


def _stop_detached(process: catalog.DetachedProcess) -> None:
    if pid := detached_ranks.driver_of(process.folder):
        raise UsageError(
            f"Another kernel, process {pid}, is using the ranks `{process.label}`. Stop them there, or run "
            f"`torch-distribute cancel {home.key_of(process.folder)}` in a terminal."
        )
    detached_ranks.stop(process.folder, _REASON)
    print(f"The ranks `{process.label}` have ended.")


def _stop(chosen: list[KeptRanks]) -> None:
    were_running = [ranks for ranks in chosen if ranks.ending is None]
    registry.stop_ranks(were_running, Ending(_REASON, was_asked_for=True))
    for ranks in chosen:
        print(
            f"{ranks.printed_since()}The ranks `{ranks.label}` have ended."
            if ranks in were_running
            else ranks.end_message
        )
    if not chosen:
        print("No ranks are kept.")
