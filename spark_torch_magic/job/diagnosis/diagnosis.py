"""Writes the error for a failed job from its ranks' faults, and summarises where running ranks are waiting."""

from __future__ import annotations

import linecache
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...cell.submission import Submission
from ...errors import DistributeError, JobCancelled, LaunchError, RankError
from ...runtime.pickling import payload
from ...runtime.protocol.messages import Exited, Lost, Phase, Raised
from ...runtime.protocol.plan import Plan
from ...runtime.system import log, stacks
from ...settings import Settings
from ..record.job_record import JobRecord, RankState
from ..record.ranges import name_ranks
from . import gpu_errors, hints

Fault = Raised | Exited | Lost
_NATIVE_FRAME = re.compile(r"(\[rank\d+\]: ?)?(frame #\d+: |Exception raised from )")
_FRAME_HEADING = re.compile(r"^(Cell In\[\d*\](?: #\d+)?, line \d+|File .*:\d+| *---> \d+)", re.MULTILINE)
_LAST_LINES = 10
_LINES_SEARCHED = 300
DOCTOR_HINT = "\nTo check your setup, run %torch_doctor with the same options."
_AFTER_USER_CODE = "in an async collective or on the GPU, after the end of your code"
SAME_CALLS = (
    "Every rank must make the same collective calls, and a DDP or sharded model makes them in each step. So put none "
    "under `if rank == 0`, give each rank the same number of batches, and `break` on all ranks or none."
)
_RED, _GREEN, _PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[0m"
_SIGNAL_HINTS = {
    "SIGKILL": "That is most often the system running out of memory: try smaller batches or fewer ranks. "
    "In a container of YARN or Kubernetes, raise spark.executor.memoryOverhead.",
    "SIGSEGV": "That is a crash in native code.",
    "SIGBUS": "That often means that shared memory (/dev/shm) or the disk is full. %torch_doctor checks both.",
}


@dataclass(frozen=True)
class Deadlock(Raised):
    """A fault for a deadlock that the kernel has detected. Its summary is the whole message."""


def root_cause(faults: Sequence[Fault]) -> Fault:
    """Pick the first fault that is not just a rank noticing that its peer has gone."""
    return next((fault for fault in faults if not (isinstance(fault, Raised) and fault.lost_peer)), faults[0])


def activity(state: JobRecord) -> str:
    """Describe the job's phase, to complete the sentence "it was still ..." in an error."""
    if state.phase is Phase.WAITING_FOR_SLOTS:
        return f"waiting for {state.nodes} slots" + (f", behind job {state.waits_for[-1]}" if state.waits_for else "")
    return state.phase.name.lower().replace("_", " ").replace("spark", "Spark")


def summarise_stacks(dumps: Mapping[int, str], ranks: Sequence[RankState], labels: Mapping[str, str]) -> str:
    """Say in one sentence where the ranks are, grouping those that are at the same place."""
    groups: dict[str, list[int]] = {}
    for rank, dump in sorted(dumps.items()):
        where = stacks.locate(stacks.parse_dump(dump), labels)
        is_after_user_code = not where and " in finish_queued_work" in dump.rpartition("(most recent call first)")[2]
        groups.setdefault(_AFTER_USER_CODE if is_after_user_code else where, []).append(rank)
    sentences = []
    for where, members in groups.items():
        many = len(members) > 1
        verb = ("wait" if many else "waits") if where.startswith("in ") else ("are" if many else "is")
        sentences.append(f"{name_ranks(members)} {verb} {where or 'outside your code'}")
    if finished := [rank.rank for rank in ranks if rank.phase == "finished"]:
        sentences.append(f"{name_ranks(finished)} finished")
    return "; ".join(sentences)


def format_stack(dump: str, labels: Mapping[str, str], texts: Mapping[str, str]) -> str:
    lines = []
    for frame in stacks.parse_dump(dump):
        lines.append(frame.heading(labels))
        if frame.filename in texts:
            source = "".join(texts[frame.filename].split("\n")[frame.line - 1 : frame.line])
        else:
            source = linecache.getline(frame.filename, frame.line)
        if source.strip():
            lines.append(f"    {source.strip()}")
    return "\n".join(lines) or "outside your code: starting or exiting"


def explain(
    fault: Fault,
    ranks: Sequence[RankState],
    started: bool,
    may_have_started: bool,
    submission: Submission,
    settings: Settings,
    plan: Plan,
    last_seen: Mapping[int, str],
) -> DistributeError:
    """Build the error that the user sees. `started` says whether their code has run."""
    labels, unsent = submission.labels, submission.unsent_names
    if isinstance(fault, Lost):
        if fault.kind == "cancelled":
            return JobCancelled(fault.reason)
        if started or (may_have_started and fault.kind in ("killed", "vanished", "results")):
            return DistributeError(fault.reason)
        hint = hints.memory_limit(fault.reason, plan) or ("" if fault.kind == "launch" else DOCTOR_HINT)
        return LaunchError(fault.reason + hint)
    rank = ranks[fault.rank]
    who = f"rank {rank.rank} on {rank.host}"
    if isinstance(fault, Deadlock):
        return RankError(fault.summary, rank.rank, rank.host)
    if isinstance(fault, Exited):
        message = (
            _explain_gpu_error(fault, rank, who, labels, settings.env)
            or _explain_watchdog(fault, ranks)
            or _explain_sizes(fault, rank, last_seen)
            or _explain_exit(fault, rank, who, labels)
        )
        return RankError(message + hints.memory_limit(message, plan), rank.rank, rank.host, fault.code)

    cause = None
    # Unpickling runs the exception class's code, and many cannot be rebuilt from their arguments.
    with log.ignoring(Exception, doing="rebuilding a rank's exception"):
        cause = payload.loads(fault.pickled, submission.context) if fault.pickled else None
    error: DistributeError
    if isinstance(cause, SystemExit) and isinstance(cause.code, int):
        error = RankError(_explain_exit(Exited(rank.rank, cause.code, False), rank, who, labels, fault.where))
        error.rank, error.host, error.exit_code = rank.rank, rank.host, cause.code
    elif not started:
        detail = fault.traceback if fault.where else fault.summary
        hint = hints.missing_module(cause, rank.host, on_spark=plan.on_spark)
        hint = hint or hints.memory_limit(fault.summary, plan) or ("" if fault.where else DOCTOR_HINT)
        error = LaunchError(f"{who} could not start: {detail}{hint}")
    elif sentence := _explain_lost_peer(fault, ranks):
        # Leave out gloo's "connection closed by peer", which would make the user suspect the network.
        frames = fault.traceback.removesuffix(fault.summary).partition("\n\nFile ")[0].rstrip()
        error = RankError(f"{sentence}\n\n{frames}", rank.rank, rank.host, 1)
    else:
        hint = gpu_errors.advice(fault.summary, _printed(rank), settings.env)
        hint = hint or hints.for_error(cause, fault, rank.host, unsent, plan)
        first_line = fault.summary.partition("\n")[0]
        error = RankError(f"{who} raised {first_line}\n\n{fault.traceback}{hint}", rank.rank, rank.host, 1)
        error._rendered = [f"{_RED}RankError{_PLAIN}: {who} raised", "", _colour(fault), *filter(None, [hint])]
    error.__cause__ = cause if isinstance(cause, BaseException) else None
    return error


def _explain_lost_peer(fault: Raised, ranks: Sequence[RankState]) -> str:
    finished = [rank.rank for rank in ranks if rank.phase == "finished"]
    if not (fault.lost_peer and finished):
        return ""
    return f"{name_ranks(finished)} finished while rank {fault.rank} was waiting {fault.where}. {SAME_CALLS}"


def _printed(rank: RankState) -> str:
    return "\n".join(rank.log.last_lines(_LINES_SEARCHED, rank.attempt_start))


def _explain_gpu_error(
    fault: Exited, rank: RankState, who: str, labels: Mapping[str, str], env: Mapping[str, str]
) -> str:
    """Explain the exit of a rank that a GPU's error aborted, or return "" for any other exit.

    That happens when a destructor or NCCL's watchdog meets the error before the main thread has reported it.
    """
    if fault.code != -signal.SIGABRT or not (error := gpu_errors.fatal_error(printed := _printed(rank))):
        return ""
    where = stacks.locate(stacks.parse_dump(fault.crash_dump), labels)
    return f"{who} was aborted{where and ' '}{where} by {error}{gpu_errors.advice(error, printed, env)}"


def _explain_watchdog(fault: Exited, ranks: Sequence[RankState]) -> str:
    """Explain the exit of a rank that NCCL's watchdog aborted, or return "" for any other exit.

    NCCL raises nothing when a peer never joins a collective. After the timeout, a thread aborts the waiting rank.
    """
    who, printed = f"rank {fault.rank} on {ranks[fault.rank].host}", _printed(ranks[fault.rank])
    timeout, error = gpu_errors.timeout(printed), gpu_errors.watchdog_error(printed)
    if fault.code != -signal.SIGABRT or not (timeout or error):
        return ""
    if not timeout:
        return f"NCCL's watchdog ended {who} after {error}\nFor NCCL's own account, pass --env NCCL_DEBUG=INFO."
    waiting = f"{who} was waiting in a collective"
    if finished := [rank.rank for rank in ranks if rank.phase == "finished"]:
        cause = f"{name_ranks(finished)} finished while {waiting}. {SAME_CALLS}"
    else:
        cause = (
            f"{waiting} that another rank did not join in time. Every rank must make the same collective calls. If "
            "one is only slow, call init_process_group with a longer timeout."
        )
    return f"{cause}\nNCCL's watchdog ended rank {fault.rank}:\n    {timeout}"


def _explain_sizes(fault: Exited, rank: RankState, last_seen: Mapping[int, str]) -> str:
    """Explain the exit of a rank that gloo aborted over mismatched tensor sizes, or return "" for any other exit."""
    last_lines = "\n".join(rank.log.last_lines(_LAST_LINES, rank.attempt_start))
    if fault.code != -signal.SIGABRT or "op.preamble.length <= op.nbytes" not in last_lines:
        return ""
    groups: dict[str, list[int]] = {}
    for number, where in sorted(last_seen.items()):
        groups.setdefault(where, []).append(number)
    places = "; ".join(f"{name_ranks(members)} {where}" for where, members in groups.items() if where)
    return (
        f"The ranks called a collective with tensors of different sizes, and gloo ended rank {rank.rank} for it: "
        f"{places}. Give every rank's tensor the same shape and dtype. {SAME_CALLS}"
    )


def _explain_exit(fault: Exited, rank: RankState, who: str, labels: Mapping[str, str], where: str = "") -> str:
    where = where or stacks.locate(stacks.parse_dump(fault.crash_dump), labels)
    if fault.code > 0:
        message = f"{who} exited with code {fault.code} {where}".rstrip() + "."
    else:
        name = next((each.name for each in signal.Signals if each == -fault.code), f"signal {-fault.code}")
        # A dump that was taken earlier, to show the stacks, does not say where the rank died.
        where = f" {where}" if where and "Fatal Python error" in fault.crash_dump else ""
        message = f"{who} was killed by {name}{where}. {_SIGNAL_HINTS.get(name, '')}".rstrip()
    printed = rank.log.last_lines(_LINES_SEARCHED, rank.attempt_start)
    if lines := [line for line in printed if not _NATIVE_FRAME.match(line)]:
        message += "\nIts last lines:\n" + "\n".join(f"    {line}" for line in lines[-_LAST_LINES:])
    return message


def _colour(fault: Raised) -> str:
    """Give a traceback the colours of IPython's own."""
    text = _FRAME_HEADING.sub(rf"{_GREEN}\1{_PLAIN}", fault.traceback)
    head, summary, tail = text.rpartition(fault.summary)
    name, colon, message = summary.partition(":")
    return f"{head}{_RED}{name}{_PLAIN}{colon}{message}{tail}"
