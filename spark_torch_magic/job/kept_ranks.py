"""Ranks that stay between jobs, and the kernel's list of them."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import itertools
import os
import queue
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..cell.mirror import Mirror
from ..cell.notebook import Notebook
from ..errors import LaunchError
from ..placement.gang import Gang, Placement
from ..runtime.protocol import messages as m
from ..runtime.protocol.output_events import RankOutput
from ..runtime.protocol.plan import Plan
from ..settings import Settings
from .record.displays import Displays
from .record.job_record import JobRecord, RankState, prefixed_output
from .record.logs import RankLog
from .scheduler import scheduler

_EXIT_PATIENCE = 1.0
_NOT_NOW = "No cell is running on these ranks, so nobody can answer."
_numbers = itertools.count(1)


class Ending(NamedTuple):
    """Why some kept ranks are gone."""

    reason: str  # Completes "They ended because ...".
    was_asked_for: bool = False


class KeptRanks:
    """A gang that jobs borrow in turn. Between them, a thread reads its events and watches the idle timeout.

    To a job it is a `Placement`.
    """

    outlives_kernel = False

    def __init__(self, label: str | None, placement: Placement, settings: Settings, notebook: Notebook) -> None:
        if settings.on_spark and settings.link == "none":
            raise LaunchError(
                "Kept ranks need a live link to the executors, and --link none has none. Try --link auto."
            )
        self.label = label or f"keep-{next(_numbers)}"
        self.settings = settings
        self.name = placement.name
        self._placement = placement
        self.mirror = Mirror(notebook, self.plan.shares_files)
        self.ending: Ending | None = None
        self.has_run = False  # They have run some of the user's code, so they have a state to lose.
        self.holds_frames_of: int | None = None  # The failed or stopped job whose frames %debug can open on them.
        self.gone = threading.Event()
        self.idle_since: float | None = None
        self.ranks = self._new_states(self.plan.smallest.world_size)
        self._gang: Gang | None = None
        self._last_job: JobRecord | None = None
        self._notices: list[str] = []
        self._idle_thread: threading.Thread | None = None
        self._is_wanted = False
        self._lock = threading.RLock()

    @property
    def notices(self) -> list[str]:
        if self.has_started:
            return []
        full = f"These ranks take all of Spark's task slots, so queries wait until `%torch_ranks stop {self.label}`."
        return self._placement.notices + [full] * scheduler.would_fill_cluster(self._placement)

    @property
    def plan(self) -> Plan:
        return self._placement.plan

    @property
    def gpu_choices(self) -> Sequence[str]:
        return self._placement.gpu_choices

    def use_gpus(self, gpus: Sequence[str]) -> None:
        self._placement.use_gpus(gpus)

    @property
    def cluster(self) -> object:
        return self._placement.cluster

    @property
    def has_started(self) -> bool:
        return self._gang is not None

    @property
    def end_message(self) -> str:
        """The sentence that tells the user why the ranks have ended."""
        reason = self.ending.reason if self.ending else ""
        return f"The ranks `{self.label}` have ended, and their state is lost: {reason}."

    @property
    def debugger_settings(self) -> Settings:
        return dataclasses.replace(
            self.settings, timeout=None, log_dir=None, checkpoint_dir=None, name=None, out_table={}
        )

    def slots(self) -> int | None:
        return self._placement.slots()

    def refresh(self) -> None:
        """Bring `plan`, `ranks`, `idle_since` and `ending` up to date, if another process has the ranks."""

    def _new_states(self, count: int) -> list[RankState]:
        return [RankState(rank, RankLog(self.settings.max_log_bytes)) for rank in range(count)]

    def register(self) -> None:
        """Put the ranks in the kernel's list, when they get their first job."""
        if by_label.get(self.label) is not self:
            by_label[self.label] = self
            self.mirror.watch_cells()

    def open(self, attempt: int, taken: Callable[[], int] = int) -> Gang:
        """Lend the gang to a job, which must call `take_back`."""
        with self._lock:
            idle_thread, self._idle_thread, self._is_wanted = self._idle_thread, None, True
        if idle_thread is not None and self._gang is not None:
            self._gang.wake()
            idle_thread.join()
        with self._lock:
            if self.ending is not None:
                raise LaunchError(f"{self.end_message} Run this cell again to start new ones.")
            self.idle_since = None
            if self._gang is None:
                self._gang = self._placement.open(attempt, taken)
                scheduler.add_kept(self.label, self)
            return self._gang

    def hand_over(self, record: JobRecord) -> None:
        """Tell a job what is known of the ranks, and give it what they have printed since the last."""
        if self._last_job is not None:
            record.resize(len(self.ranks), self.plan.nodes, self.settings.max_log_bytes)
        for own, rank in zip(self.ranks, record.ranks, strict=True):
            rank.host, rank.device, rank.rows, rank.memory_bytes = own.host, own.device, own.rows, own.memory_bytes
        if self._last_job is not None:
            record.route, record.spark_ui = self._last_job.route, self._last_job.spark_ui
        self._move_output_to(record)
        self._last_job = record

    def take_back(self, record: JobRecord, loss: str) -> None:
        """Take the gang back from a job. If the ranks have ended, `loss` says why."""
        if len(self.ranks) != len(record.ranks):  # Their first job has sized them.
            self.ranks = self._new_states(len(record.ranks))
        for own, rank in zip(self.ranks, record.ranks, strict=True):
            own.host, own.device, own.rows = rank.host, rank.device, rank.rows
            own.memory_bytes, own.gpu_memory_bytes = rank.memory_bytes, rank.gpu_memory_bytes or own.gpu_memory_bytes
        if loss:
            self._dispose(Ending(loss))
            return
        with self._lock:
            self._is_wanted, self.idle_since = False, time.monotonic()
            self._idle_thread = threading.Thread(target=self._watch_while_idle, name=f"ranks {self.label}", daemon=True)
            self._idle_thread.start()

    def stop(self, ending: Ending, *, is_gentle: bool = True) -> None:
        """End the ranks, and return at once. Idle ones exit as a script does, with their files flushed."""
        with self._lock:
            self.ending, gang = self.ending or ending, self._gang
            if gang is None:
                self._dispose(ending)
            elif is_gentle and self.idle_since is not None:
                gang.close()
                gang.wake()
            else:
                gang.send(m.Stop(self.settings.grace if is_gentle else 0))

    def printed_since(self) -> str:
        """Return what the ranks have printed that no job has shown."""
        return prefixed_output(self.ranks)

    def _move_output_to(self, record: JobRecord) -> None:
        for own, rank in zip(self.ranks, record.ranks, strict=True):
            if own.log.size:
                for piece in own.log.pieces():
                    rank.log.append(piece)
                own.log = RankLog(self.settings.max_log_bytes)
            for shown in own.displays.current:
                rank.show(shown.data)
            own.displays = Displays()
        while self._notices:
            record.notify(self._notices.pop(0))

    def _watch_while_idle(self) -> None:
        gang, settings = self._gang, self.settings
        assert gang is not None
        due_at, is_closing = time.monotonic() + settings.kept_idle_timeout, False
        while self.ending or not self._is_wanted:
            if self.ending and not is_closing:
                due_at, is_closing = time.monotonic() + settings.grace, True
            if time.monotonic() >= due_at and is_closing:
                due_at += settings.kept_idle_timeout
                gang.send(m.Stop(0))
            elif time.monotonic() >= due_at:
                self.stop(Ending(f"they ran nothing for kept_idle_timeout, {settings.kept_idle_timeout:g} s"))
                continue
            with contextlib.suppress(queue.Empty):
                event = gang.events.get(timeout=max(0.0, min(due_at - time.monotonic(), threading.TIMEOUT_MAX)))
                if isinstance(event, m.Ended):
                    return self._dispose(Ending("their processes ended"))
                self._on_event(gang, event)
        return None

    def _on_event(self, gang: Gang, event: m.Event | None) -> None:
        match event:
            case RankOutput(rank):
                self.ranks[rank].take(event)
            case m.Usage(rank, _, memory, gpu_memory):
                self.ranks[rank].memory_bytes, self.ranks[rank].gpu_memory_bytes = memory, gpu_memory
            case m.Metric(rank, points) if self._last_job is not None:
                self._last_job.metrics.add(rank, points)
            case m.Notice(text) if text not in self._notices:
                self._notices.append(text)
            case m.Request():
                gang.send(m.Reply(event.rank, event.number, _NOT_NOW))
            case m.Exited(rank, code) if self.ending is None:
                self.stop(Ending(f"rank {rank} {'died' if code else 'exited'} between cells"), is_gentle=False)
            case m.Lost(reason) if self.ending is None:
                self.stop(Ending(reason.partition("\n")[0].rstrip(".")), is_gentle=False)

    def _dispose(self, ending: Ending) -> None:
        if self.gone.is_set():
            return
        self.ending, self.idle_since = self.ending or ending, None
        if self._gang is not None:
            self._gang.dispose()
            scheduler.remove_kept(self.label)
        self.mirror.close()
        self.gone.set()


# Those that have ended stay until their name is used again, so that the next cell can say what became of them.
by_label: dict[str, KeptRanks] = {}


def living() -> list[KeptRanks]:
    return [ranks for ranks in by_label.copy().values() if not ranks.gone.is_set()]


@atexit.register
def _stop_at_exit() -> None:
    """Stop all kept ranks. Agents notice our exit by themselves, but a Spark Connect server would not."""
    everyone = [ranks for ranks in living() if not ranks.outlives_kernel]
    for ranks in everyone:
        ranks.stop(Ending("Python exited"))
    for ranks in everyone:
        if not ranks.gone.wait(_EXIT_PATIENCE) and ranks.plan.on_spark and ranks._gang:
            shutil.rmtree(ranks._gang.folder, ignore_errors=True)  # No keeper has the kernel's side of it.


os.register_at_fork(after_in_child=by_label.clear)
