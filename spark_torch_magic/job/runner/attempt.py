"""One launch of a job's ranks: applies their events to the job's record, and stops them if one fails."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from ...cell.submission import Submission
from ...errors import DistributeError, LaunchError
from ...placement.gang import Gang
from ...runtime.protocol import messages as m
from ...runtime.protocol.control import LoopStage, Position, Replicas
from ...runtime.protocol.messages import Phase
from ...runtime.protocol.observations import WHOLE_JOB, Observation, Sample, Stretches
from ...runtime.protocol.output_events import RankOutput
from ...runtime.protocol.prompts import FramesCopy, Prompt
from ...runtime.protocol.tracker_calls import OwnRun, TrackerCall, TrackerQuestion, WantReports
from ...runtime.system import disk, stacks
from ...runtime.system.stopping import stop_delay
from ...settings import Settings
from ..checks.checker import Checker
from ..diagnosis import diagnosis
from ..record.job_record import JobRecord, Status
from ..record.profile import ProfileData
from ..record.ranges import name_ranks
from ..scheduler import Lease, scheduler
from ..trackers.service import TrackerService
from . import alignment, frames_copy
from .halting import Halting
from .last_save import LastSave
from .pauses import Pauses
from .requests import Dispatcher

_TICK = 0.1
_PROFILE_PATIENCE = 10.0
# How long the notebook waits for the other ranks to end before it shows a failure anyway.
_FAILURE_PATIENCE = 1.2


def _are_not_set(names: Sequence[str]) -> str:
    return f"`{'`, `'.join(names)}` {'were' if names[1:] else 'was'} not set"


class JobContext(NamedTuple):
    """What all attempts of one job have in common."""

    record: JobRecord
    lease: Lease
    submission: Submission
    settings: Settings
    pauses: Pauses


class Attempt:
    """Follows one gang through one task, and notes what its ranks return or fail with."""

    def __init__(self, gang: Gang, job: JobContext) -> None:
        self._record, self._lease, self._submission, self._settings, self._pauses = job
        self.gang = gang
        self.dispatcher = Dispatcher(gang.send)
        self.faults: list[diagnosis.Fault] = []
        self.returned: dict[int, m.Returned] = {}
        # Opened as they come, since the folder may be emptied before the last.
        self.result_files: dict[str, BufferedReader] = {}
        self.started = False
        self.ended = self.is_kernel_exiting = False
        self.task = m.WHOLE_GANG
        self.last_seen: dict[int, str] = {}  # Where each rank was when it raised, or was ended.
        self.profiles: dict[int, ProfileData] = {}  # Those that are being taken, by number.
        self.surveys: dict[int, Replicas] = {}
        self.heard_at = time.monotonic()
        self._stopping = False
        self.last_save = LastSave(gang.send, job.record)
        self._postponed_grace: float | None = None  # Of a stop that waits for a last checkpoint.
        self._failed_at: float | None = None
        self._waiting_since = time.monotonic()
        self._master = ""
        open_runs = job.submission.task.open_runs
        self.tracking = TrackerService(job.record, job.submission.context, open_runs, job.settings.track_reports)
        self._checker = Checker(job.record)
        self._profile_numbers = itertools.count(WHOLE_JOB + 1)
        if job.submission.task.is_profiled:
            self._record.profile = self.profiles[WHOLE_JOB] = ProfileData(len(self._record.ranks))
        self._stack_requests = itertools.count()
        self._stack_replies: dict[int, queue.SimpleQueue[dict[int, str]]] = {}

    @property
    def may_have_started(self) -> bool:
        """Whether ranks may have run, though none was heard to start."""
        return bool(self._master) or not self._record.is_live

    @property
    def failure_is_overdue(self) -> bool:
        return self._failed_at is not None and time.monotonic() - self._failed_at > _FAILURE_PATIENCE

    def gather_packages(self, is_stopped: Callable[[], bool]) -> DistributeError | None:
        """Have the gang gather the task's `--pip`, and handle its events meanwhile. Returns why not, if it cannot."""
        self.halting = Halting(self.gang.send, m.WHOLE_GANG, 0, self._settings.grace, self.last_save)
        cancel = threading.Event()
        with ThreadPoolExecutor(1, f"job {self._record.id} packages") as pool:
            gathering = pool.submit(self.gang.gather_packages, self._submission.task, cancel)
            gathering.add_done_callback(lambda _: self.gang.wake())
            while not gathering.done():
                if is_stopped() or self.faults or self.ended:
                    cancel.set()
                Attempt.step(self)
        try:
            gathering.result()
        except DistributeError as error:
            return None if self.faults or self.ended else error  # Then the ranks are ending, which says more.
        except OSError as error:
            return LaunchError(f"--pip could not gather the packages: {disk.explain(error, self.gang.folder)}")
        return None

    def begin(self) -> None:
        self._run(then_close=True)

    def _run(self, *, then_close: bool) -> None:
        self.task = self.gang.run(self._submission.task, self._submission.payload, then_close=then_close)
        self.halting = Halting(self.gang.send, self.task, len(self._record.ranks), self._settings.grace, self.last_save)

    def finish(self) -> None:
        """Begin a Stop & keep, or go on with it. If it would bind nothing, the job goes on."""
        halting, task = self.halting, self._submission.task
        if halting.why is None and not (is_worth_it := halting.has_something_to_keep(wanted := task.out + task.gather)):
            if is_worth_it is False:
                self._record.is_finishing = False
                self._record.notify(
                    f"Stop & keep would bring nothing back, so the job goes on: {_are_not_set(wanted)} yet. Next "
                    "time, ask for a name that the cell itself sets before it trains."
                )
            return
        halting.begin("keep")
        if halting.running:
            self._record.stopping = self._record.stopping or Phase.FINISHING
        if halting.why == "keep" and halting.running and time.monotonic() > halting.due_at + self._settings.grace:
            late = name_ranks(halting.running)
            self._record.stall = f"Stop & keep is waiting for {late}. Stacks shows why, and Cancel does not wait."

    def report_halt(self) -> None:
        """Say in the job's state how its ranks were stopped, and whether their weights still agree."""
        record, positions, why = self._record, self.halting.positions, self.halting.why
        if why == "keep" and not self._stopping and any(each.was_halted for each in positions.values()):
            steps = {each.steps for each in positions.values()}
            record.stopped_early = True
            after = f", after optimizer step {max(steps):,}" if len(steps) == 1 and max(steps) else ""
            record.notify(f"Stopped early by Stop & keep{after}.")
            if not alignment.are_in_step({rank: replace(each, is_cut_off=False) for rank, each in positions.items()}):
                record.notify("A collective was cut short, so do not use the tensors that it was writing to.")
        if why == "keep" and not self._stopping and (unset := self.halting.unset):
            record.notify(f"Not brought back: {_are_not_set(sorted(unset))} yet.")
        if why != "peer" and (cut_short := alignment.stopped_in_mid_iteration(positions)):
            record.notify(
                f"The loop took too long to come round, so {name_ranks(cut_short)} stopped in the "
                "middle of an iteration. Check what that had left to do, such as a scheduler's step, a counter "
                "or model.train()."
            )
        for notice in alignment.differences(self.surveys, positions):
            record.notify(notice)

    def step(self) -> None:
        """Handle the next event, if one comes within a tick."""
        try:
            event = self.gang.events.get(timeout=_TICK)
        except queue.Empty:
            event = None
        if event is not None:
            self._on_event(event)
        if self._pauses.waiting:
            self._note_output()
            if self._stopping or self.halting.why:
                self._pauses.drop_all()
        if self._postponed_grace is not None:
            Attempt.stop(self, self._postponed_grace)
        self.halting.tick()
        self.tracking.tick()
        self._check_start_up()

    def stop(self, grace: float) -> None:
        self._stopping = True
        # An agent that was told to end has passed SIGTERM on, and its ranks can still save.
        has_lost_rank = any(not isinstance(each, m.Lost) or each.kind != "failure" for each in self.faults)
        is_postponed = (
            grace and not (self.faults or self.is_kernel_exiting) and self.last_save.is_awaited(self.task, "cancel")
        )
        self._postponed_grace = grace if is_postponed else None
        if not is_postponed:
            self.gang.send(m.Stop(grace, has_lost_rank))

    def close(self) -> None:
        """Wait for the last requests to be answered, and close the result files."""
        while self.task and not self.ended:  # Only after a fault of our own, which must not leave ranks behind.
            self.stop(0)
            self.step()
        self.dispatcher.close()
        for file in self.result_files.values():
            file.close()

    def dump_stacks(self, patience: float) -> dict[int, str]:
        """Ask the ranks where they are. The job's own thread must not call this, since it reads the replies."""
        request, dumps = next(self._stack_requests), dict[int, str]()
        self._stack_replies[request] = replies = queue.SimpleQueue[dict[int, str]]()
        self.gang.send(m.DumpStacks(request))
        deadline = time.monotonic() + patience
        while not self.ended and time.monotonic() < deadline:
            if all(rank.rank in dumps for rank in self._record.ranks if rank.phase == "running"):
                break
            with contextlib.suppress(queue.Empty):
                dumps.update(replies.get(timeout=_TICK))
        del self._stack_replies[request]
        return dumps

    def sample(self, seconds: float, wait: Callable[[float], object]) -> ProfileData:
        """Profile the ranks that are running. The job's own thread must not call this either."""
        number = next(self._profile_numbers)
        profile = self.profiles[number] = ProfileData(len(self._record.ranks))
        try:
            while not (self.ended or (self.task and self.halting.running <= self.halting.started)):
                wait(_TICK / 2)
            self.gang.send(Sample(self.task, number, seconds))
            deadline = time.monotonic() + seconds + _PROFILE_PATIENCE
            while not (self.ended or self.halting.running <= profile.ended) and time.monotonic() < deadline:
                wait(_TICK / 2)
            if not self.ended and (silent := self.halting.running - profile.ended):
                remark = f"No whole answer came from {name_ranks(silent)}. Stacks shows where."
                profile.remarks[remark] = None
        finally:
            del self.profiles[number]
        return profile

    def _on_event(self, event: m.Event) -> None:
        record, ranks = self._record, self._record.ranks
        if isinstance(event, m.Raised):
            self.last_seen[event.rank] = event.where
        match event:
            case RankOutput(rank):
                ranks[rank].take(event)
                self._note_output()
            case m.Metric(rank, points):
                record.metrics.add(rank, points)
                self._note_output()
            case m.Usage(rank, cpu, memory, gpu_memory) if memory:  # None is left of a rank that has just ended.
                ranks[rank].cpu_percent, ranks[rank].memory_bytes = cpu, memory
                ranks[rank].gpu_memory_bytes = gpu_memory
            case m.Sized(count, nodes):
                record.resize(count, nodes, self._settings.max_log_bytes)
                self.halting.resize(count)
                self._checker = Checker(record)
                for profile in self.profiles.copy().values():
                    profile.rank_count = count
            case m.Placed(rank, host, device, master):
                ranks[rank].host, ranks[rank].device, self._master = host, device, master
                self._waiting_since = time.monotonic()
                record.stage = Phase.STARTING
            case m.Transferred(sent, reused):
                record.note_transfer(sent, reused)
            case m.Loaded(rank, rows):
                ranks[rank].rows = rows
            case m.Started(rank, env):
                for notice in self._submission.env_notices(env):
                    record.notify(notice)
                self.started, ranks[rank].phase = True, "running"
                self.halting.started.add(rank)
                self._note_output()
                if not record.done:
                    record.status = Status.RUNNING
                record.stage = Phase.RUNNING
            case m.Returned(rank):
                self.returned[rank], ranks[rank].phase = event, "finished"
                self.halting.ended.add(rank)
                with contextlib.suppress(OSError):  # There is none, or reading it will say what is wrong.
                    self.result_files[event.file] = Path(self.gang.folder, event.file).open("rb")  # noqa: SIM115
            case m.Raised(rank, after_stop=True):
                self.halting.ended.add(rank)
            case Position(rank):
                self.halting.positions[rank] = event
            case LoopStage():
                self.last_save.hear(event)
            case Replicas(rank):
                self.surveys[rank] = event
            case m.Raised(rank):
                self.halting.ended.add(rank)
                self._fail(event)
            case m.Lost():
                self._fail(event)
            case m.Exited():
                self._on_exit(event)
            case m.Stacks(request, dumps):
                if replies := self._stack_replies.get(request):
                    replies.put(dumps)
            case Observation():
                self._checker.hear(event)
                if (deadlock := self._checker.deadlock) and not (self._stopping or self.faults or self.halting.why):
                    self._fail(
                        diagnosis.Deadlock(
                            deadlock[0], deadlock[1], "", "in a deadlock", b"", False, in_collective=True
                        )
                    )
            case Stretches(rank, numbers, _, ended):
                for number, profile in self.profiles.copy().items():
                    if number in numbers:
                        profile.add(event)
                    if number in ended:
                        profile.ended.add(rank)
            case Prompt() if not (self._stopping or self.halting.why):
                self._pauses.add(event, self.gang.send)
            case Prompt():
                pass  # It stays there until it is stopped.
            case FramesCopy():
                frames_copy.hold(record.id, event, self.gang.folder, self._submission.context, self._submission.labels)
            case TrackerCall() | TrackerQuestion() | OwnRun() | WantReports():
                self.tracking.hear(event, self.gang.folder, self.gang.send)
            case m.Request():
                self.dispatcher.submit(event)
            case m.Notice(text, is_lasting) if not is_lasting or self._submission.not_yet_shown([text]):
                record.notify(text)
            case m.Progress():
                self._on_progress(event)
            case m.Ended():
                self.ended = True

    def _on_progress(self, news: m.Progress) -> None:
        record, phase = self._record, news.phase
        record.route, record.spark_ui = news.route or record.route, news.spark_ui or record.spark_ui
        if phase is None or self.started:
            return
        may_wait = news.may_wait or phase in (Phase.WAITING_FOR_SLOTS, Phase.STARTING_SPARK)
        ahead = scheduler.slot_holders(self._lease) if may_wait else ()
        stall = "" if ahead else (may_wait and scheduler.describe_kept_slots(self._lease)) or news.stall or ""
        record.waits_for, record.stall = ahead, stall
        scheduler.update(self._lease, holds_slots=not may_wait, is_stalled=bool(stall))
        record.stage = Phase.WAITING_FOR_SLOTS if ahead else phase
        if record.phase is Phase.RUNNING:
            record.status = Status.RUNNING

    def _note_output(self) -> None:
        self.heard_at, self._record.stall = time.monotonic(), ""

    def _on_exit(self, event: m.Exited) -> None:
        rank = self._record.ranks[event.rank]
        self.halting.ended.add(event.rank)
        self.last_seen.setdefault(
            event.rank, stacks.locate(stacks.parse_dump(event.crash_dump), self._submission.labels)
        )
        has_raised = any(isinstance(fault, m.Raised) and fault.rank == event.rank for fault in self.faults)
        if event.after_stop or has_raised:
            if rank.phase in ("starting", "running"):
                rank.phase = "stopped"
        elif event.code:
            self._fail(event)
        else:
            # After os._exit(0) there is no `Returned`, and so no values.
            rank.phase = "finished"

    def _fail(self, fault: diagnosis.Fault) -> None:
        self.faults.append(fault)
        self._failed_at = self._failed_at or time.monotonic()
        record, cause = self._record, diagnosis.root_cause(self.faults)
        if record.done:
            return
        for each in self.faults:
            if not isinstance(each, m.Lost):
                is_victim = isinstance(each, m.Raised) and each.lost_peer and each is not cause
                record.ranks[each.rank].phase = "stopped" if is_victim else "failed"
        record.failed_rank = None if isinstance(cause, m.Lost) else cause.rank
        record.stopping = record.stopping if self._stopping else Phase.STOPPING
        if not self._stopping and stop_delay(fault) == 0:  # Agents apply the rule's delays themselves.
            self.stop(self._settings.grace)

    def _check_start_up(self) -> None:
        if self._stopping or self.started:
            return
        limit, phase = self._settings.startup_timeout, self._record.stage
        # The user's query takes as long as it takes, and so do the user's other jobs.
        is_behind_ours = not self._lease.holds_slots and scheduler.slot_holders(self._lease)
        if is_behind_ours or phase in (Phase.GATHERING_PACKAGES, Phase.LOADING_VARIABLES, Phase.LOADING_DATA):
            self._waiting_since = time.monotonic()
        # Where there is no live route, nothing is heard of ranks that are running well.
        if phase is Phase.RUNNING:
            return
        if time.monotonic() - self._waiting_since > limit:
            detail = f"it was still {diagnosis.activity(self._record)}"
            detail = f"its ranks did not meet at {self._master}" if self._master else detail
            remedy = "To wait longer, raise TorchDistribute.startup_timeout."
            sentences = [f"The job did not start within {limit:g} s: {detail}.", self._record.stall, remedy]
            self._fail(m.Lost(" ".join(filter(None, sentences))))
