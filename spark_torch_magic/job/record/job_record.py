"""The record of one job: all that is known of it. Its runner writes it, and handles, views and history read it."""

from __future__ import annotations

import copy
import time
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from ...errors import DistributeError, JobCancelled, JobTimeout, TrialPruned
from ...placement.spark.routes import ROUTE_NAMES
from ...runtime.protocol.messages import Phase
from ...runtime.protocol.output_events import Bars, Clear, Display, Output, RankOutput
from ...runtime.system.sizes import format_size
from .displays import Displays
from .logs import RankLog
from .metrics import Metrics
from .profile import ProfileData
from .trials import SweepRecord, Trial

RESULT_RAISES = (
    "A background job's failure stops no cell. Its result() raises this error, which stops Run All and papermill."
)
RankPhase = Literal["starting", "running", "finished", "failed", "stopped"]


class Status(str, Enum):
    """A job's status. Each member equals its name in lower case."""

    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PRUNED = "pruned"

    def __str__(self) -> str:
        return self.value


UNDER_WAY = (Status.STARTING, Status.RUNNING)


@dataclass
class RankState:
    """What is known of one rank."""

    rank: int
    log: RankLog
    host: str = ""
    device: str = ""
    attempt_start: int = 0  # Where this attempt's output begins in the log.
    phase: RankPhase = "starting"
    displays: Displays = field(default_factory=Displays)
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    paused_at: str = ""  # Such as "at Cell In[5], line 7", while it waits at a prompt.
    rows: dict[str, int] = field(default_factory=dict)  # By DataFrame. Replaced, never changed in place.

    bars: tuple[str, ...] = ()  # The text of its open progress bars.
    cleared_at: int = 0  # The size of its log at its last `clear_output`.
    has_cleared: bool = False
    _clears_next: bool = False

    def take(self, event: RankOutput) -> None:
        match event:
            case Output(_, data):
                if self._clears_next:
                    self._clear()
                self.log.append(data)
            case Display(_, data, display_id, is_update):
                self.show(data, display_id, is_update=is_update)
            case Bars(_, lines):
                self.bars = lines
            case Clear(wait=wait):
                self.has_cleared = self._clears_next = True
                if not wait:
                    self._clear()

    def show(self, data: dict[str, str], display_id: str = "", *, is_update: bool = False) -> None:
        alone = self._clears_next and not is_update
        self.displays.show(data, self.log.size, display_id, is_update=is_update, alone=alone)
        if alone:
            self.cleared_at, self._clears_next = self.log.size, False

    def _clear(self) -> None:
        self.displays.current, self.cleared_at, self._clears_next = (), self.log.size, False

    def end_bars(self) -> None:
        """Move the bars that the rank never closed to its log."""
        if bars := self.bars:
            self.bars, newline = (), "\n" * self.log.is_mid_line
            self.log.append((newline + "".join(f"{bar}\n" for bar in bars)).encode(errors="replace"))


@dataclass
class JobRecord:
    """What is known of a job and its ranks. It holds none of the user's objects. Any thread may call `notify`."""

    id: int
    title: str  # "Cell In[5]", "train.py", "train(lr=0.1)" or the user's name for it.
    ranks: list[RankState]  # Those of the current attempt. See `all_ranks`.
    place: str = "local"
    nodes: int = 1
    status: Status = Status.STARTING
    script: str = ""
    stage: Phase = Phase.STARTING  # How far it has come. See `phase`.
    stopping: Phase | None = None  # FINISHING, STOPPING or CANCELLING, once its ranks have been told to stop.
    notices: list[str] = field(default_factory=list)  # Only ever appended to.
    stall: str = ""  # What can be told of silent ranks; empty again once they speak.
    failed_rank: int | None = None  # The root cause, set as soon as it is known.
    error: DistributeError | None = None  # A copy without the rank's own exception, which may hold tensors.
    has_raised: bool = False  # The root cause is a rank's exception, so there were frames to debug.
    error_mark: int = 0  # `pauses.last_error_mark()` when it last paused or failed.
    has_values: bool = False  # Its ranks returned values. Only its runner holds them.
    failure: str = ""  # One line on why the job did not succeed.
    failure_in_full: str = ""  # With its traceback.
    waits_for: tuple[int, ...] = ()  # The ids of our own jobs that are in its way.
    route: str = ""  # How live output comes from executors.
    spark_ui: str = ""
    kept_as: str = ""  # The label of its ranks, if they stay.
    sent: str = ""  # The variables that were sent to kept ranks.
    transfer: str = ""  # How much of its large variables and files had to be sent.
    can_finish: bool = False  # Whether Stop & keep would have anything to keep.
    is_finishing: bool = False  # Stop & keep has been asked for, and not turned down.
    stopped_early: bool = False
    address: str = ""  # Its id among the jobs of all kernels, if it has a folder.
    is_detached: bool = False
    sweep: SweepRecord | None = None  # Set if it is a sweep. Its ranks then only stand for those of each trial.
    trial_of: int = 0  # The id of its sweep, in the process that runs both.
    interrupted: str = ""  # What an Interrupt is doing, and what another would.
    profile: ProfileData | None = None  # That of `--profile`, or else the last that was taken.
    metrics: Metrics = field(default_factory=Metrics)
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None

    def __post_init__(self) -> None:
        # `ranks`, and then those that only a larger attempt had. It never shrinks, so any thread may index it.
        self.all_ranks = self.ranks

    @property
    def done(self) -> bool:
        return self.status not in (Status.STARTING, Status.RUNNING)

    @property
    def phase(self) -> Phase:
        """What the job is doing, for views to show."""
        if self.done:
            return Phase.ENDED
        is_past_stopping = self.stage in (Phase.REPAIRING, Phase.FETCHING_RESULTS)
        return self.stage if is_past_stopping else self.stopping or self.stage

    @property
    def is_live(self) -> bool:
        """Whether the ranks are heard while they run, which on Spark takes a live link."""
        return self.route != ROUTE_NAMES["none"]

    @property
    def elapsed(self) -> float:
        return (self.ended_at or time.monotonic()) - self.started_at

    def progress(self) -> object:
        """Return a value that compares unequal whenever there is news to show."""
        ranks = [
            (rank.log.size, rank.phase, rank.paused_at, rank.bars, rank.cleared_at, rank.displays.history.count)
            for rank in self.all_ranks
        ]
        counts = len(self.notices), self.metrics.point_count, self.sweep and self.sweep.changes
        return self.status, self.phase, self.stall, self.interrupted, counts, ranks

    def last_profile(self) -> ProfileData:
        if self.profile is None:
            raise DistributeError(f"Job {self.id} has ended, and was not profiled. Run it again with --profile.")
        return self.profile

    def notify(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def resize(self, count: int, nodes: int, log_limit: int) -> None:
        """Give the attempt that is starting this many ranks. Those beyond keep their logs."""
        new = [RankState(rank, RankLog(log_limit)) for rank in range(len(self.all_ranks), count)]
        self.all_ranks = self.all_ranks + new
        self.ranks, self.nodes = self.all_ranks[:count], nodes
        for rank in self.ranks:
            rank.phase = "starting"
        for rank in self.all_ranks[count:]:
            if rank.phase != "stopped":
                rank.log.append(b"This rank has no part in this attempt.\n")  # Alike, so that cards merge.
            rank.phase, rank.rows, rank.memory_bytes, rank.gpu_memory_bytes = "stopped", {}, None, None
        self.metrics.leave_out_of_latest(count)

    def note_transfer(self, sent: int, reused: int) -> None:
        self.transfer = f"Variables and files: {format_size(sent)} sent, {format_size(reused)} reused"

    @property
    def sent_lines(self) -> list[str]:
        return [line for line in (self.sent and f"Sent: {self.sent}", self.transfer) if line]

    def of_trial_without_output(self, trial: Trial, number: int) -> JobRecord:
        """Make a record for a trial of this sweep that is from an earlier run, or has made room for newer jobs."""
        ranks = [RankState(each.rank, RankLog(0), phase="finished") for each in self.ranks]
        record = JobRecord(number, f"{self.title}, trial {trial.number}", ranks, self.place, script=self.script)
        why = "its output has made room for newer jobs" if trial.job else "it is from an earlier run of the sweep"
        record.notify(f"Only this trial's last metrics are known, since {why}.")
        record.metrics.add(0, [(trial.curve[-1][0] if trial.curve else 0, 0.0, trial.metrics)] * bool(trial.metrics))
        record.started_at, record.ended_at = record.started_at - trial.seconds, record.started_at
        if trial.status != Status.SUCCEEDED:
            kind = DistributeError if trial.status == Status.FAILED else JobCancelled
            record.error = kind(trial.error or f"Trial {trial.number} was {trial.status}.")
        record.status, record.failure = Status(trial.status), trial.error
        return record

    def close(self, error: DistributeError | None) -> None:
        """Record how the job ended."""
        status = Status.SUCCEEDED if error is None else Status.FAILED
        if isinstance(error, JobCancelled | JobTimeout):
            status, self.failed_rank = Status.CANCELLED, None
        for rank in self.all_ranks:
            if rank.phase in ("starting", "running") or (rank.phase == "failed" and status is Status.CANCELLED):
                rank.phase = "stopped"
            rank.end_bars()
            rank.log.has_ended = True
            if rank.log.truncated:
                self.notify(
                    "Some output is not kept. Print less, raise TorchDistribute.max_log_bytes, or free disk space."
                )
        self.error = copy.copy(error)
        self.failure = _first_line(error) if error else ""
        self.failure_in_full = str(error) if error and not isinstance(error, JobCancelled) else ""
        self.stall, self.ended_at = "", time.monotonic()
        status = Status.PRUNED if isinstance(error, TrialPruned) else status
        self.status = status  # Last, since views take it to mean that all the rest is in place.


def prefixed_output(ranks: list[RankState]) -> str:
    """Return all that these ranks have printed, with `[rank N]` before each line."""
    texts = ((each.rank, each.log.text()) for each in ranks)
    lines = ((number, text.removesuffix("\n").split("\n")) for number, text in texts if text)
    return "".join(f"[rank {number}] {line}\n" for number, group in lines for line in group)


def _first_line(error: DistributeError) -> str:
    return str(error).partition("\n")[0][:500]
