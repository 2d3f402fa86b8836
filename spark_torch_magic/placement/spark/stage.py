"""The kernel's side of one Spark stage: exchanges messages with its tasks, and cancels it if they cannot stop."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...runtime.link.channel import Channel
from ...runtime.protocol import messages as m
from ...runtime.protocol.packages import DescribePython, ExecutorPython, NotUnpacked
from ...runtime.protocol.plan import Plan
from ...runtime.protocol.spark_messages import AllFetched, AllHellos, Fetching, FilesSent, Hello, WantFiles, piece_path
from ...runtime.system.stopping import StopRequest
from ..cache.outgoing import OutgoingFile
from . import stage_errors
from .routes import ROUTE_NAMES
from .tagged_job import TaggedJob

_FIRST_TASK = 1  # Its `Run` is in the Spark tasks' closure.
_TICK = 0.25
_TICK_WHILE_STOPPING = 0.02
_HELLO_TIMEOUT = 4.0
_LIVE_SILENCE = 2.0
_LOST_SILENCE = 6.0
_STOP_MARGIN = 1.5
_CANCEL_TIMEOUT = 10.0
_EXIT_TIMEOUT = 30.0
_WITHDRAW_TIMEOUT = 2.0
# When a task vanishes, Spark usually says why a moment later.
_EXPLANATION_WAIT = 0.8
_LINK_LOST = (
    "The live link to an executor went down. Leave the job running: training goes on, and its output, checkpoints and "
    "results arrive when the link is back, or when it ends."
)
_LOST_WHILE_FETCHING = "An executor was lost before any code had run, so the job's tasks are submitted again."
_CANCEL_UNCONFIRMED = (
    "Spark has not confirmed the cancel, so its tasks may still hold their slots. Check that Spark's driver is running."
)


class QueuedCommand(NamedTuple):
    """A command, and the files that must reach a node before it."""

    command: m.Run | m.Close
    files: dict[str, OutgoingFile]
    on_request: dict[str, OutgoingFile] = {}  # noqa: RUF012  Those that most nodes have already.


class Stage:
    """Holds a channel to each Spark task. The gang keeps adding its tasks to `queued`, by id."""

    def __init__(
        self,
        plan: Plan,
        folder: str,
        queued: dict[int, QueuedCommand],
        grace: float,
        stop_request: StopRequest,
        emit: Callable[[m.Event], None],
        on_filled: Callable[[], None] = lambda: None,
    ):
        self.channels = [Channel(folder, functools.partial(self._on_message, node)) for node in range(plan.nodes)]
        self._is_barrier = plan.is_barrier
        self.routes: dict[int, str] = {}
        self.is_withdrawn = False
        self.python: ExecutorPython | None = None  # The answer to `ask_for_python`.
        self.not_unpacked: set[str] = set()  # The keys of packages that the ranks were sent in vain.
        self._emit = emit
        self._on_filled = on_filled  # Called when the last task has come, before any can launch.
        self._transfers: dict[int, list[m.Transferred]] = {}  # By task, until every node has reported.
        self._fetching: set[int] = set()  # The tasks for which the nodes wait for `AllFetched`.
        self._may_replace = False
        self._grace = grace
        self._lock = threading.Lock()
        self._hellos: dict[int, Hello] = {}
        self._first_hello_at: float | None = None
        self._has_sent_hellos = False
        self._queued = queued
        # For each node whose ranks have started, the key in `queued` of the last command that it was sent.
        self._launched: dict[int, int] = {}
        self._ended: set[int] = set()
        self._ended_at = math.inf
        self._vanished: tuple[float, m.Lost] | None = None
        self._stop_request = stop_request

    @property
    def has_slots(self) -> bool:
        return len(self.routes) >= (1 if self._is_barrier else len(self.channels))

    @property
    def has_launched(self) -> bool:
        return bool(self._launched)

    def ask_for_python(self) -> None:
        self.channels[0].post(DescribePython())

    def emit_while_waiting(self, progress: m.Progress) -> None:
        """Emit this only if the tasks are still waiting for slots."""
        with self._lock:
            if not self.has_slots:
                self._emit(progress)

    def withdraw(self) -> bool:
        """Give up the stage so that another can be submitted. Returns False if its ranks may have launched."""
        with self._lock:
            self.is_withdrawn = self.is_withdrawn or len(self.routes) < len(self.channels)
            return self.is_withdrawn

    def _withdraw_if_fetching(self) -> bool:
        """After the loss of a node, give up the stage if no node can have got past fetching its inputs."""
        with self._lock:
            is_fetching = _FIRST_TASK in self._fetching and not (self.is_withdrawn or self._stop_request.is_set())
            if self._may_replace and is_fetching:
                self.is_withdrawn = True
                self._emit(m.Notice(_LOST_WHILE_FETCHING))
            return self.is_withdrawn

    def send(self, command: m.Command, node: int | None = None) -> None:
        for channel in self.channels if node is None else [self.channels[node]]:
            channel.post(command, urgent=not isinstance(command, m.Reply | m.Control))

    def send_later_commands(self) -> None:
        """Send each node whose ranks have started the queued commands that it has not had yet."""
        with self._lock:
            for node, sent in self._launched.items():
                for position, (command, files, _) in self._queued.copy().items():
                    if position > sent:
                        for name, file in files.items():
                            self.channels[node].post_file(name, file.descriptors[0])
                        self.channels[node].post(command)
                        self._launched[node] = position

    def follow(self, job: TaggedJob, on_tick: Callable[[], None], *, may_replace: bool, is_sized: bool) -> None:
        """Wait until Spark has ended the stage, and every message of its tasks has been passed on.

        With `may_replace`, a stage that loses an executor while it fetches its inputs is withdrawn instead. One that
        `is_sized` by a range is also withdrawn if that happens before all its tasks have come.
        """
        cancelled_at, self._may_replace = None, may_replace
        while not job.finished.wait(_TICK_WHILE_STOPPING if self._stop_request.is_set() else _TICK):
            on_tick()
            if self.is_withdrawn:
                return self._dismiss_tasks(job)
            self._watch_links()
            if self._must_cancel_in_spark():
                job.cancel()
                cancelled_at = cancelled_at or time.monotonic()
                if time.monotonic() - cancelled_at > _CANCEL_TIMEOUT:
                    return self._emit(m.Notice(_CANCEL_UNCONFIRMED))
        if self.is_withdrawn and _FIRST_TASK in self._fetching:
            return self._dismiss_tasks(job)
        if job.error is None:
            for row in job.value:
                self.channels[row["node"]].receive_frame(row["number"], row["frame"])
            job.value = None
            if self._vanished:
                self._emit(self._vanished[1])
            return None
        if not job.is_cancelled and len(self._ended) < len(self.channels):
            self._vanished, lost = None, stage_errors.explain(job.error)
            if lost.kind == "killed" and (
                self._withdraw_if_fetching() or (may_replace and is_sized and self.withdraw())
            ):
                return self._dismiss_tasks(job)
            self._emit(lost)
        # Spark kills its Python workers only seconds later. Stopping over the link is quicker, and brings the logs.
        self._stop_request.request(self._grace)
        self.send(m.Stop(self._grace))
        while self._live_nodes() and not self._is_stop_overdue():
            time.sleep(_TICK_WHILE_STOPPING)
        return None

    def _dismiss_tasks(self, job: TaggedJob) -> None:
        """Free a withdrawn stage's slots. The cancel comes first, or its waiting tasks would take them."""
        job.cancel()
        job.finished.wait(_WITHDRAW_TIMEOUT)  # Spark cannot cancel a barrier stage between two checks of its slots.
        self.send(m.Stop(0))
        deadline = time.monotonic() + _WITHDRAW_TIMEOUT
        while self._live_nodes() and time.monotonic() < deadline:
            time.sleep(_TICK_WHILE_STOPPING)

    def _send_files(self, channel: Channel, request: WantFiles) -> None:
        if request.task == _FIRST_TASK:
            self._emit(m.Progress(m.Phase.LOADING_VARIABLES))
        queued, wanted = self._queued.get(request.task), set(request.paths)
        for name, file in (queued.files | queued.on_request).items() if queued else ():
            own, *sources = file.descriptors
            if name in wanted:
                channel.post_file(name, own)
            for piece in file.pieces.values():
                if (path := piece_path(request.task, piece.name)) in wanted:
                    channel.post_file(path, sources[piece.source], piece.offset, piece.size)
        channel.post(FilesSent())

    def _add_transfer(self, transfer: m.Transferred) -> None:
        """Add up the nodes' reports for one task, and pass on the total once all have come."""
        with self._lock:
            (reports := self._transfers.setdefault(transfer.task, [])).append(transfer)
            if len(reports) < len(self.channels) or self.is_withdrawn:
                return
            del self._transfers[transfer.task]
            for channel in self.channels if transfer.task in self._fetching else ():
                channel.post(AllFetched())
            self._fetching.discard(transfer.task)
        sent, reused = sum(each.sent for each in reports), sum(each.reused for each in reports)
        self._emit(m.Transferred(sent, max(0, reused), task=transfer.task))

    def _unfinished(self) -> list[int]:
        return [node for node in range(len(self.channels)) if node not in self._ended]

    def _live_nodes(self) -> list[int]:
        return [node for node in self._unfinished() if self.channels[node].heard_within(_LIVE_SILENCE)]

    def _is_stop_overdue(self) -> bool:
        return time.monotonic() > self._stop_request.deadline + _STOP_MARGIN

    def _must_cancel_in_spark(self) -> bool:
        """Whether Spark must cancel the stage. A stop over the link is better: logs return, and workers survive."""
        if not self._unfinished():  # Every node has ended, but Spark may be waiting for a stuck worker.
            return self._is_stop_overdue() or time.monotonic() > self._ended_at + _EXIT_TIMEOUT
        if not self._stop_request.is_set():
            return False
        can_stop_itself = self._live_nodes() == self._unfinished() and self._launched.keys() >= set(self._unfinished())
        # A checkpoint saved in the grace period may still be on its way.
        is_delivering = any(channel.is_receiving_file for channel in self.channels)
        return not can_stop_itself or (self._is_stop_overdue() and not is_delivering)

    def _watch_links(self) -> None:
        """Act on timeouts: hellos that never come, a task that has vanished, and a link that has gone silent."""
        now = time.monotonic()
        if self._is_barrier and self._first_hello_at and now - self._first_hello_at > _HELLO_TIMEOUT:
            if all(channel.heard_at for channel in self.channels):
                self._first_hello_at = now
            else:
                self._send_hellos(None)
        if (vanished := self._vanished) and now - vanished[0] > _EXPLANATION_WAIT:
            self._vanished = None
            self._emit(vanished[1])
        heard = [self.channels[node] for node in self._unfinished() if self.channels[node].heard_at]
        if not (self._stop_request.is_set() or all(channel.heard_within(_LOST_SILENCE) for channel in heard)):
            self._emit(m.Notice(_LINK_LOST))

    def _send_hellos(self, hellos: tuple[Hello, ...] | None) -> None:
        with self._lock:
            self._first_hello_at = None
            if not self._has_sent_hellos:
                self._has_sent_hellos = True
                for channel in self.channels:
                    channel.post(AllHellos(hellos))

    def _on_message(self, node: int, message: Any) -> None:
        channel = self.channels[node]
        match message:
            case Hello(route=route):
                with self._lock:
                    if self.is_withdrawn:
                        return
                    self.routes[node] = route
                    if len(self.routes) == len(self.channels):
                        self._on_filled()
                    self._emit(m.Progress(m.Phase.STARTING if self.has_slots else None, route=ROUTE_NAMES[route]))
                self._hellos[node] = message
                self._first_hello_at = self._first_hello_at or time.monotonic()
                if len(self._hellos) == len(self.channels):
                    self._send_hellos(tuple(self._hellos[each] for each in sorted(self._hellos)))
            case WantFiles():
                self._send_files(channel, message)
            case m.Transferred():
                self._add_transfer(message)
            case Fetching(task):
                with self._lock:
                    self._fetching.add(task)
                if task == _FIRST_TASK:
                    self._emit(m.Progress(m.Phase.LOADING_VARIABLES))
            case ExecutorPython():
                self.python = message
            case NotUnpacked(key):
                self.not_unpacked.add(key)
            case m.Lost(kind="vanished") if not self._withdraw_if_fetching():
                self._vanished = self._vanished or (time.monotonic(), message)
            case m.Ended():
                self._ended_at = time.monotonic()
                self._ended.add(node)
            case _ if self.is_withdrawn:
                pass
            case m.Returned(rank, file) if reason := channel.failures.get(file):
                problem = f"its values could not be stored: {reason}"
                self._emit(m.Returned(rank, "", {"": problem}, task=message.task))
            case m.Request() if reason := channel.failures.get(message.file):
                self._emit(dataclasses.replace(message, fault=reason))
            case _:
                if isinstance(message, m.Placed):
                    with self._lock:
                        self._launched.setdefault(node, _FIRST_TASK)
                    self.send_later_commands()
                self._emit(message)
