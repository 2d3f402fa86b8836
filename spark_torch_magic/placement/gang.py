"""The interfaces between a job and the place where it runs: a `Placement` opens a `Gang` of ranks, which runs tasks."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import secrets
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from ..errors import DistributeError
from ..runtime.protocol.messages import Close, Ended, Event, Immediate, Logged, Lost, Run, Task, file_name
from ..runtime.protocol.plan import Plan
from ..runtime.system import disk, log
from .cache.outgoing import OutgoingFile

_MOST_QUEUED_EVENTS = 64


class Gang(ABC):
    """A set of live ranks, which run tasks one after another and keep their variables in between.

    The ranks start with the first task, since its script decides whether they can be warm. From then on, read
    `events` until `Ended`, which comes whatever happens, and then call `dispose`.
    """

    def __init__(self) -> None:
        # Bounded, so that a flood of output slows its ranks rather than filling the kernel.
        self.events: queue.Queue[Event | None] = queue.Queue(_MOST_QUEUED_EVENTS)
        # Files that messages name are in here. It is made, private to the user, when the first one is.
        self.folder = os.path.join(tempfile.gettempdir(), f"spark_torch_magic-{secrets.token_hex(8)}")
        self._task_ids = itertools.count(1)
        self._is_disposed = False
        self._thread: threading.Thread | None = None

    def gather_packages(self, task: Task, cancel: threading.Event) -> None:  # noqa: B027
        """Get the packages of a task's `--pip` ready, before `run`. Read `events` meanwhile. May raise LaunchError."""

    def run(self, task: Task, payload: OutgoingFile, *, then_close: bool = False) -> int:
        """Queue a task, and return the id that its events will have. Keep `payload` open until it has started.

        On each rank it ends with `Returned` or `Raised`. With `then_close`, the ranks then exit as a script's would.
        """
        run = Run(next(self._task_ids), task, then_close)
        log.debug(f"task {run.id} of a gang is {task.title}")
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve_to_end, args=(run, payload), name="gang", daemon=True)
            self._thread.start()
        else:
            self._queue(run, payload)
        return run.id

    def close(self) -> None:
        """Let the ranks exit once they have run every task. Returns at once."""
        if self._thread is None:
            self.events.put(Ended())
        else:
            self._queue(Close(), None)

    @abstractmethod
    def send(self, command: Immediate) -> None:
        """Send a command at once, from any thread. A `Stop` before the launch prevents it."""

    def emit(self, event: Event) -> None:
        """Add an event, from any thread. Gives up after `dispose`, when nobody reads them any more."""
        if isinstance(event, Logged):
            log.write(event)
            return
        while not self._is_disposed:
            with contextlib.suppress(queue.Full):
                self.events.put(event, timeout=0.1)
                return

    def wake(self) -> None:
        """Make a reader of `events` get None, if it is waiting."""
        with contextlib.suppress(queue.Full):
            self.events.put_nowait(None)

    def forget(self, task: int) -> None:
        """Forget a task that has ended on every rank, and delete its files."""
        for path in Path(self.folder).glob(file_name(task, "*.*")):
            path.unlink(missing_ok=True)

    def dispose(self) -> None:
        """Remove the folder, and with it the results. Call after `Ended`."""
        self._is_disposed = True
        if self._thread is not None:
            self._thread.join()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _serve_to_end(self, first: Run, payload: OutgoingFile) -> None:
        try:
            self._launch_and_follow(first, payload)
        except DistributeError as error:
            self.events.put(Lost(str(error), "launch"))
        except ConnectionError:
            self.events.put(Lost("The agent was killed as the job began.", "killed"))
        except OSError as error:
            self.events.put(Lost(disk.explain(error, self.folder), "launch" if disk.is_full(error) else "failure"))
        except Exception as error:
            self.events.put(Lost(log.describe(error)))
        finally:
            self.events.put(Ended())

    @abstractmethod
    def _launch_and_follow(self, first: Run, payload: OutgoingFile) -> None:
        """Launch the ranks with their first task, and pass on their events until they are gone."""

    @abstractmethod
    def _queue(self, command: Run | Close, payload: OutgoingFile | None) -> None:
        """Send a command that must keep its place after the first task, even if that is not on its way yet."""


class Placement(Protocol):
    """A place that has been checked, with the plan for a job there."""

    name: str

    @property
    def plan(self) -> Plan: ...

    @property
    def gpu_choices(self) -> Sequence[str]:
        """The GPUs among which the scheduler may choose the plan's. Empty where Spark assigns them."""

    def use_gpus(self, gpus: Sequence[str]) -> None:
        """Replace the plan's GPUs by as many of `gpu_choices`."""

    @property
    def notices(self) -> list[str]: ...

    @property
    def cluster(self) -> object:
        """A key that is equal for jobs that compete for the same Spark slots. None for local ranks."""

    def slots(self) -> int | None:
        """How many tasks that cluster can run at once, if that can be known."""

    def open(self, attempt: int, taken: Callable[[], int] = int) -> Gang:
        """Make a gang. `attempt` counts the job's restarts, and `taken` the slots that our other gangs hold."""
