"""What a job needs of the place where its ranks run."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from typing import IO, Protocol

from ..errors import DistributeError
from ..runtime.protocol.messages import Command, Ended, Event, Lost, Task
from ..runtime.system.environment import Plan

_MOST_QUEUED_EVENTS = 64


class Gang(ABC):
    """The live ranks of one attempt. `events` ends with `Ended`, whatever happens."""

    def __init__(self) -> None:
        # Bounded, so that a flood of output slows its ranks rather than filling the kernel.
        self.events: queue.Queue[Event | None] = queue.Queue(_MOST_QUEUED_EVENTS)
        # Files that messages name are in here. It is made, private to the user, when the first one is.
        self.folder = os.path.join(tempfile.gettempdir(), f"spark_torch_magic-{secrets.token_hex(8)}")
        self._closed = False
        self._thread = threading.Thread(target=self._run_to_end, name="gang", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def emit(self, event: Event) -> None:
        """From any thread. Gives up once the gang is closed, when nobody reads events any more."""
        while not self._closed:
            with contextlib.suppress(queue.Full):
                self.events.put(event, timeout=0.1)
                return

    def wake(self) -> None:
        with contextlib.suppress(queue.Full):
            self.events.put_nowait(None)

    def _run_to_end(self) -> None:
        try:
            self._run()
        except DistributeError as error:
            self.events.put(Lost(str(error), "launch"))
        except OSError as error:
            self.events.put(Lost(str(error)))
        except Exception as error:
            self.events.put(Lost(f"{type(error).__name__}: {error}"))
        finally:
            self.events.put(Ended())

    @abstractmethod
    def _run(self) -> None:
        """Launch the ranks, and pass on their events until they are gone."""

    @abstractmethod
    def send(self, command: Command) -> None:
        """From any thread, at any time. A `Stop` before the launch prevents it."""

    def close(self) -> None:
        """Called after `Ended`, once the results are read."""
        self._closed = True
        self._thread.join()
        shutil.rmtree(self.folder, ignore_errors=True)


class Placement(Protocol):
    plan: Plan
    name: str
    notices: list[str]

    def open(self, task: Task, payload: IO[bytes], attempt: int) -> Gang:
        """A gang that has not started yet."""
