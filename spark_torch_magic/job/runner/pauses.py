"""Tracks the ranks of one job that are paused at a breakpoint or at `input()`."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from ...runtime.protocol.messages import Reply
from ...runtime.protocol.prompts import Prompt
from ..record.job_record import JobRecord

_NOBODY = "Nobody can answer, since this front end takes no input."
_IN_BACKGROUND = "The job runs in the background, where nobody would see the question."


def last_error_mark() -> int:
    """Return a number that changes when a cell raises, to tell whether that came after a pause or a failure."""
    return id(getattr(sys, "last_value", None))


class Pauses:
    """The prompts that a job's ranks wait at. The job's thread adds them, and the main thread answers them."""

    def __init__(self, record: JobRecord) -> None:
        self.takes_input = False  # The front end that started the job takes input.
        self.is_attended = False  # A cell is waiting for this job, and shows its prompts.
        self._lock = threading.Lock()
        self.waiting: dict[int, Prompt] = {}  # By rank. Replaced, never changed in place.
        self._record = record
        self._send: Callable[[Reply], None] = lambda _: None
        self._later: list[Prompt] = []  # From other threads of ranks that are waiting already.
        self._since: float | None = None
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """For how long any rank has been paused, in all."""
        return self._seconds + (time.monotonic() - since if (since := self._since) else 0.0)

    def add(self, prompt: Prompt, send: Callable[[Reply], None]) -> None:
        self._send = send
        if not self.takes_input or (prompt.kind in ("input", "password") and not self.is_attended):
            send(Reply(prompt.rank, prompt.number, _IN_BACKGROUND if self.takes_input else _NOBODY))
            return
        with self._lock:
            if prompt.rank in self.waiting:
                self._later.append(prompt)
                return
            self._record.error_mark = last_error_mark()
            self._set({**self.waiting, prompt.rank: prompt})
        if not self.is_attended:
            self.announce(prompt)

    def announce(self, prompt: Prompt) -> None:
        self._record.notify(f"Job {self._record.id} has paused {prompt.where}. `%debug` attaches to it.")

    def answer(self, rank: int, line: str) -> None:
        with self._lock:
            waiting = dict(self.waiting)
            prompt, send = waiting.pop(rank, None), self._send
            if following := next((each for each in self._later if each.rank == rank), None):
                self._later.remove(following)
                waiting[rank] = following
            self._set(waiting)
        if prompt is not None:
            send(Reply(rank, prompt.number, value=line))

    def note_error_is_seen(self) -> None:
        """Count the pause as newer than the last error of a cell, so that `%debug` chooses it."""
        self._record.error_mark = last_error_mark()

    def drop_all(self) -> None:
        """Forget every prompt, since the ranks are being stopped."""
        with self._lock:
            self._later.clear()
            self._send = lambda _: None  # It would keep the gang alive.
            self._set({})

    def _set(self, waiting: dict[int, Prompt]) -> None:
        self._seconds, self._since = self.seconds, time.monotonic() if waiting else None
        self.waiting = waiting
        for rank in self._record.ranks:
            rank.paused_at = waiting[rank.rank].where if rank.rank in waiting else ""
