"""A rank's connection to its agent, through which it also reaches the kernel."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import pickle
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection

from ...protocol.messages import Close, Control, Event, Metric, Notice, Reply, Request, Run, file_name
from ...protocol.output_events import Bars, InOrder
from ...system import disk, wire
from . import gpu_values

_METRIC_INTERVAL = 0.1
_POINTS_PER_MESSAGE = 5000


def run_path(folder: str, task: int) -> str:
    """The file in which the agent puts a `Run`. It sends ranks only the id, so that a long script cannot block it."""
    return os.path.join(folder, file_name(task, "run.pickle"))


class Uplink:
    """Sends a rank's events, and receives its tasks and replies.

    All I/O happens on threads of its own. A signal handler can then use it while the code that it interrupted is
    halfway through a call.
    """

    def __init__(self, connection: Connection, rank: int, folder: str) -> None:
        self.rank = rank
        self.folder = folder
        self._points: deque[gpu_values.Point] = deque()
        self._bars: deque[tuple[str, ...]] = deque(maxlen=1)
        self._gpu_reader: gpu_values.GpuReader | None = None
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[Event, queue.SimpleQueue[None]] | None] = queue.SimpleQueue()
        self._is_asleep = False  # The writer has no points or bars, so it looks for none until it is woken.
        self._requests = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply]] = {}
        self._tasks: queue.SimpleQueue[tuple[int, list[int]] | Control | None] = queue.SimpleQueue()
        # Gets each `Control` on the reading thread, and returns whether it has dealt with it.
        self.on_control: Callable[[Control], bool] = lambda _: False
        threading.Thread(target=self._write, name="uplink", daemon=True).start()
        threading.Thread(target=self._read, name="uplink commands", daemon=True).start()

    def next_task(self) -> tuple[Run, list[int]] | Control | None:
        """Wait for a task and its payload's descriptors, or for a command. None means that the gang closes."""
        if not isinstance(assigned := self._tasks.get(), tuple):
            return assigned
        with open(run_path(self.folder, assigned[0]), "rb") as file:
            return pickle.load(file), assigned[1]

    def path_for(self, name: str) -> str:
        """The path in the gang's folder at which to write a file that a message will name."""
        return os.path.join(disk.private_folder(self.folder), name)

    def send(self, event: Event) -> None:
        """Send an event, and wait until the agent can read it, so that a crash just afterwards does not lose it."""
        sent: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outbox.put((event, sent))
        sent.get()

    def post(self, event: Event) -> None:
        """Send an event, in order, without waiting."""
        self._outbox.put((event, queue.SimpleQueue()))

    def report(self, point: gpu_values.Point, *, from_gpu: bool) -> None:
        """Queue a metric point without blocking. After one from a GPU, all go through the reader, to stay in order."""
        if from_gpu and self._gpu_reader is None:
            self._gpu_reader = gpu_values.GpuReader(self._add_point)
        (self._gpu_reader.add if self._gpu_reader else self._add_point)(point)

    def _add_point(self, point: gpu_values.Point) -> None:
        self._points.append(point)
        self._wake_writer()

    def _wake_writer(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._outbox.put(None)

    def show_bars(self, lines: tuple[str, ...]) -> None:
        """Replace the progress bars in this rank's card. Only the latest is sent, with the metric points."""
        self._bars.append(lines)
        self._wake_writer()

    def wait_for_gpu_values(self) -> None:
        if self._gpu_reader is not None:
            self._gpu_reader.flush()

    def ask(self, request: Request | InOrder, timeout: float | None = None) -> Reply:
        """Send a request and wait for the reply. Raises RuntimeError for an error, and queue.Empty on a timeout."""
        number = next(self._requests)
        self._waiting[number] = answer = queue.SimpleQueue[Reply]()
        self.send(dataclasses.replace(request, rank=self.rank, number=number))
        if (reply := answer.get(timeout=timeout)).error:
            raise RuntimeError(reply.error)
        return reply

    def _write(self) -> None:
        while True:
            self._is_asleep = True  # Before looking, so that a point which comes just after that wakes us.
            if has_queued := bool(self._points or self._bars):
                self._is_asleep = False
            try:
                posted = self._outbox.get(timeout=_METRIC_INTERVAL if has_queued else None)
            except queue.Empty:
                self._send_queued()
                continue
            if posted is not None:
                event, sent = posted
                self._send_queued()
                self._send(event)
                sent.put(None)

    def _send_queued(self) -> None:
        for left in range(len(self._points), 0, -_POINTS_PER_MESSAGE):
            self._send(Metric(self.rank, [self._points.popleft() for _ in range(min(left, _POINTS_PER_MESSAGE))]))
        if self._bars:
            self._send(Bars(self.rank, self._bars.pop()))

    def _send(self, event: Event) -> None:
        try:
            self._connection.send(event)
        except OSError:
            os._exit(1)  # The agent is gone, and nobody else would end this rank.

    def _read(self) -> None:
        try:
            while True:
                match self._connection.recv():
                    case Reply() as reply:
                        self._waiting.pop(reply.request).put(reply)
                    case Close():
                        self._tasks.put(None)
                    case Control() as control if not self.on_control(control):
                        self._tasks.put(control)
                    case int(task):
                        for descriptor in (payload := wire.receive_descriptors(self._connection)):
                            os.set_inheritable(descriptor, False)
                        self._tasks.put((task, payload))
        except (EOFError, OSError):
            os._exit(1)


# None outside a job, and in a rank's own children.
current: Uplink | None = None


def send_if_connected(event: Event) -> None:
    if current is not None:
        current.send(event)


def notify(text: str) -> None:
    """Show a notice to the user, above the ranks' cards. The job drops repeats."""
    send_if_connected(Notice(text))


def notify_or_print(text: str) -> None:
    """Show a notice, or outside a job print it."""
    notify(text) if current is not None else print(text, file=sys.stderr)


@functools.cache
def notify_once(text: str) -> None:
    """Show a notice that stays true. Later tasks on this rank, and later jobs of the same cell, do not repeat it."""
    send_if_connected(Notice(text, is_lasting=True))


def _disconnect_child() -> None:
    global current
    current = None


os.register_at_fork(after_in_child=_disconnect_child)
