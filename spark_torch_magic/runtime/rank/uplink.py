"""A rank's line to its agent."""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection

from ..protocol.messages import Event, Metric, Notice, Reply
from . import gpu_values

_METRIC_INTERVAL = 0.1
_POINTS_PER_MESSAGE = 5000


class Uplink:
    """All I/O happens on threads of its own.

    A signal handler can then use it while the code that it interrupted is halfway through a call.
    """

    def __init__(self, connection: Connection, rank: int, folder: str) -> None:
        self.rank = rank
        self.folder = folder
        self._points: deque[gpu_values.Point] = deque()
        self._gpu_reader: gpu_values.Reader | None = None
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[Event, queue.SimpleQueue[None]]] = queue.SimpleQueue()
        self._requests = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply]] = {}
        threading.Thread(target=self._write, name="uplink", daemon=True).start()

    def send(self, event: Event) -> None:
        """Returns once the agent can read the event, so a crash just afterwards does not lose it."""
        sent: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outbox.put((event, sent))
        sent.get()

    def report(self, point: gpu_values.Point, *, from_gpu: bool) -> None:
        """Never blocks. After the first point from a GPU, all take its route, which keeps them in order."""
        if from_gpu and self._gpu_reader is None:
            self._gpu_reader = gpu_values.Reader(self._points.append)
        (self._gpu_reader.add if self._gpu_reader else self._points.append)(point)

    def wait_for_gpu_values(self) -> None:
        if self._gpu_reader is not None:
            self._gpu_reader.flush()

    def ask(self, question: Callable[[int], Event]) -> Reply:
        request = next(self._requests)
        if request == 0:
            threading.Thread(target=self._read, name="uplink replies", daemon=True).start()
        self._waiting[request] = answer = queue.SimpleQueue[Reply]()
        self.send(question(request))
        return answer.get()

    def _write(self) -> None:
        while True:
            try:
                event, sent = self._outbox.get(timeout=_METRIC_INTERVAL)
            except queue.Empty:
                self._send_points()
            else:
                self._send_points()
                self._send(event)
                sent.put(None)

    def _send_points(self) -> None:
        for left in range(len(self._points), 0, -_POINTS_PER_MESSAGE):
            self._send(Metric(self.rank, [self._points.popleft() for _ in range(min(left, _POINTS_PER_MESSAGE))]))

    def _send(self, event: Event) -> None:
        try:
            self._connection.send(event)
        except OSError:
            os._exit(1)  # The agent is gone, and nobody else would end this rank.

    def _read(self) -> None:
        try:
            while True:
                reply = self._connection.recv()
                self._waiting.pop(reply.request).put(reply)
        except (EOFError, OSError):
            os._exit(1)


# None outside a job, and in a rank's own children.
current: Uplink | None = None


def notify(text: str) -> None:
    """Show one line above the cards. The job drops repeats."""
    if current is not None:
        current.send(Notice(text))


def _forget() -> None:
    global current
    current = None


os.register_at_fork(after_in_child=_forget)
