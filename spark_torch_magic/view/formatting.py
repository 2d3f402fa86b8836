"""Formats numbers, durations and a job's state as plain text, so that every view words them alike."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ..job.record.job_record import RESULT_RAISES, JobRecord, RankState
from ..job.record.ranges import consecutive_runs
from ..runtime.protocol.messages import Phase

NOT_FINITE = {"nan": "NaN", "inf": "\u221e", "-inf": "-\u221e"}
_MOST_FAILURE_CHARACTERS = 20_000
_PHASES = {
    Phase.WAITING_FOR_ANOTHER_JOB: "waiting for the last ranks of {jobs} to end",
    Phase.QUEUED: "queued behind {jobs}",
    Phase.STARTING: "starting",
    Phase.STARTING_SPARK: "starting Spark",
    Phase.WAITING_FOR_SLOTS: "waiting for {state.nodes} slots{behind}",
    Phase.GATHERING_PACKAGES: "gathering packages",
    Phase.LOADING_VARIABLES: "loading variables",
    Phase.LOADING_DATA: "loading data",
    Phase.RUNNING: "running",
    Phase.STOPPING: "stopping",
    Phase.CANCELLING: "cancelling",
    Phase.FINISHING: "stopping, to keep its results",
    Phase.REPAIRING: "repairing the ranks",
    Phase.FETCHING_RESULTS: "fetching results",
    Phase.ENDED: "{state.status}",
}


def phase(state: JobRecord, which: Phase | None = None) -> str:
    """Describe a phase of this job, by default its current one."""
    if which is None and any(rank.paused_at for rank in state.ranks):
        return "paused"
    ids = state.waits_for
    jobs = f"job{'s' * (len(ids) > 1)} {ranges(ids)}"
    return _PHASES[which or state.phase].format(state=state, jobs=jobs, behind=f", behind {jobs}" if ids else "")


def rank_state(rank: RankState) -> str:
    return "paused" if rank.paused_at else rank.phase


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1000:
            return f"{size_bytes:.{1 if size_bytes < 10 and unit != 'B' else 0}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def duration(seconds: float, *, tenths: bool = False) -> str:
    minutes, whole_seconds = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    if minutes:
        return f"{minutes}m {whole_seconds:02}s"
    return f"{seconds:.1f}s" if tenths else f"{whole_seconds}s"


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as ranges, such as `0-3, 7`."""
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in consecutive_runs(numbers))


def parse_ranges(text: str, most: int) -> list[int]:
    """Parse a text such as `0-3, 7` into at most `most` numbers, in its order. A ValueError explains a refusal."""
    numbers: dict[int, None] = {}
    for word in re.sub(r" ?[-\u2013] ?", "-", " ".join(text.split())).replace(",", " ").split():
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)):
            raise ValueError(f"{word[:40]!r} is neither a number nor a range.")
        low, high = sorted((int(match[1]), int(match[2] or match[1])))
        numbers.update(dict.fromkeys(range(low, min(high, low + most) + 1)))
        if len(numbers) > most:
            raise ValueError(f"At most {most} can be shown at once.")
    if not numbers:
        raise ValueError("No number was given.")
    return list(numbers)


def number(value: float, scale: float | None = None, digits: int = 4) -> str:
    """Format a metric's value. Values with the same `scale`, their largest magnitude, get the same notation."""
    if not math.isfinite(value) or not value:
        return NOT_FINITE.get(str(value), "0")
    if not 1e-3 <= (scale or abs(value)) < 1e7 or not 1e-9 <= abs(value) < 1e15:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}".rstrip("0").rstrip(".") if decimals else f"{value:,.0f}"


def step(value: float) -> str:
    return f"{int(value):,}" if value == int(value) and abs(value) < 1e15 else number(value)


def time_of_day() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z")


def status(state: JobRecord) -> str:
    return (
        f"{state.status}, stopped early" if state.stopped_early and state.status == "succeeded" else str(state.status)
    )


def place(state: JobRecord) -> str:
    return f"{state.place}, on {state.kept_as}" if state.kept_as else state.place


def size_of(state: JobRecord) -> str:
    return count(len(state.ranks), "rank") + " in each trial" * bool(state.sweep)


def outcome(state: JobRecord) -> str:
    """Write a finished job's final status line."""
    line = (
        f"{state.title} {status(state)}{',' * state.stopped_early} after {duration(state.elapsed, tenths=True)} "
        f"({size_of(state)}, {place(state)})"
    )
    return f"{line}: {state.failure}" if state.failure else line


def traceback(state: JobRecord) -> str:
    """Return a failure's message without its first line, which the status line already has."""
    return state.failure_in_full.partition("\n")[2].strip("\n")[-_MOST_FAILURE_CHARACTERS:]


def unraised_failure(state: JobRecord) -> str:
    """Return the traceback to show for a failed background job, whose error no cell raises."""
    return f"{traceback(state)}\n\n{RESULT_RAISES}".lstrip("\n") if state.failure_in_full else ""


def usage(ranks: Sequence[RankState]) -> list[str]:
    """Describe what these ranks hold and use. Where they differ, it gives the lowest and the highest."""
    active = [rank for rank in ranks if rank.phase in ("starting", "running")]
    rows = {name: [each.rows.get(name) for each in ranks] for rank in ranks for name in rank.rows}
    facts = {
        **{f"{name}:": _span(counts, lambda number: count(number, "row")) for name, counts in rows.items()},
        "CPU": _span((rank.cpu_percent for rank in active), "{:.0f}%".format),
        "RAM": _span((rank.memory_bytes for rank in ranks), size),
        "GPU": _span((rank.gpu_memory_bytes for rank in ranks), size),
    }
    return [f"{name} {value}" for name, value in facts.items() if value]


def _span(values: Iterable[Any], write: Callable[[Any], str]) -> str:
    known = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(map(write, known[:1] + known[-1:])))


def rank_names(numbers: Collection[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {ranges(numbers)}"


def grouped_stacks(stacks: Mapping[int, str]) -> list[tuple[str, str]]:
    """Group ranks that have the same stack. The smallest group comes first, as it is usually the cause of a hang."""
    groups: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault(stack.rstrip(), []).append(rank)
    return [(rank_names(ranks), stack) for stack, ranks in sorted(groups.items(), key=lambda group: len(group[1]))]
