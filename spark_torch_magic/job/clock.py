"""A job's timeout, and its note on a long silence. Both say where the ranks are."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping

from ..errors import JobTimeout
from ..settings import Settings
from . import diagnosis
from .attempt import Attempt
from .pauses import Pauses
from .state import JobState

STACKS_PATIENCE = 5.0
_TIMEOUT_STACKS_PATIENCE = 1.5


class Clock:
    """The job's thread calls it between events. Asking the ranks takes a thread of its own."""

    def __init__(self, state: JobState, settings: Settings, pauses: Pauses, labels: Mapping[str, str]) -> None:
        self._state, self._settings, self._pauses, self._labels = state, settings, pauses, labels
        self._inspector: threading.Thread | None = None
        self._next_silence = settings.silence_timeout

    def check(self, attempt: Attempt | None, stop: Callable[[JobTimeout], None]) -> None:
        if attempt is None or (self._inspector and self._inspector.is_alive()):
            # The inspector cannot even ask a stuck agent.
            if self._is_past_timeout(0 if attempt is None else 2 * _TIMEOUT_STACKS_PATIENCE):
                stop(self._timeout(""))
            return
        silent = time.monotonic() - attempt.heard_at
        if silent < self._settings.silence_timeout:
            self._next_silence = self._settings.silence_timeout
        if self._is_past_timeout(0):
            self._inspect(attempt, _TIMEOUT_STACKS_PATIENCE, lambda where: stop(self._timeout(where)))
        elif attempt.started and silent >= self._next_silence:
            self._next_silence *= 2
            self._inspect(attempt, STACKS_PATIENCE, lambda where: self._note_stall(attempt, where))

    def _is_past_timeout(self, margin: float) -> bool:
        limit = self._settings.timeout
        return limit is not None and self._state.elapsed - self._pauses.seconds >= limit + margin

    def _inspect(self, attempt: Attempt, patience: float, then: Callable[[str], None]) -> None:
        def look() -> None:
            then(diagnosis.summarise_stacks(attempt.dump_stacks(patience), self._state.ranks, self._labels))

        self._inspector = threading.Thread(target=look, name=f"job {self._state.id} stacks", daemon=True)
        self._inspector.start()

    def _timeout(self, where: str) -> JobTimeout:
        message = f"Job {self._state.id} was cancelled after its timeout of {self._settings.timeout:g} s"
        return JobTimeout(f"{message}: {where or f'it was still {diagnosis.activity(self._state)}'}.")

    def _note_stall(self, attempt: Attempt, where: str) -> None:
        silent = time.monotonic() - attempt.heard_at
        if where and silent >= self._settings.silence_timeout and not attempt.ended:
            self._state.stall = f"No output for {silent:.0f} s: {where}."
