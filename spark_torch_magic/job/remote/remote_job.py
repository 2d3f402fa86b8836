"""`RemoteJob`: this kernel's hold on a job that another process runs, or has run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...cell.definitions import StoredDefinitions
from ...cell.notebook import current_shell
from ...errors import DistributeError, RankError
from ...placement.spark.session import Session
from ...runtime.pickling import payload
from ...runtime.protocol.messages import Task
from ...runtime.protocol.prompts import Prompt
from ...runtime.protocol.table_spec import TableSpec
from ...runtime.system import log
from ..record.job_record import UNDER_WAY, JobRecord
from ..record.profile import ProfileData
from ..runner import frames_copy, stored_results
from ..runner.control import JobControl, OnSuccess, Values
from ..runner.detached_runner import CAUSE_FILE, FRAMES_FILE, FRAMES_INDEX_FILE
from ..runner.pauses import Pauses, last_error_mark
from ..storage import history
from ..storage.folder_reader import FolderReader, read_status
from . import job_socket
from .job_socket import Message

_INTERVAL = 0.1
_PATIENCE = 10.0
# To restart or shut down a kernel, Jupyter interrupts it first. So an Interrupt counts only if no exit follows.
_TIME_FOR_AN_EXIT = 2.0


class RemoteJob(JobControl):
    """Copies a job's record from its folder on a thread, and passes requests to its process.

    `namespace` is where this kernel's classes are. `own` and `first` are as for `StoredDefinitions`.
    """

    def __init__(
        self, path: Path, number: int, namespace: dict[str, Any], own: Sequence[Any] = (), first: int = 0
    ) -> None:
        self.path = path
        self._reader = reader = FolderReader(path, number)
        self._prompts = _RemotePauses(reader.record, self._tell)
        super().__init__(reader.record, self._prompts)
        self.untold: dict[str, None] = {}  # Notices about its results, which a user with no view of it must get too.
        self.context = payload.Context(
            originals=StoredDefinitions(
                path.parent, namespace, functools.partial(_notify, self.record, self.untold), own, first
            )
        )
        self.session: Session | None = None  # For its tables, if not the active one.
        self.before_end: Callable[[Message], None] = lambda _: None  # Takes the job's last status.
        self._on_success: OnSuccess | None = None
        self._loaded: stored_results.Loaded | None = None
        self._connection: Connection | None = None
        self._lock = threading.RLock()

    def start(self, on_success: OnSuccess | None = None) -> None:
        """Follow the job. One that has ended has its outcome, and its names bound, when this returns."""
        self._on_success = on_success
        self.launched.set_result(None)
        if self._reader.has_ended:
            self._end(self._reader.error())
            self._note_gone()
        else:
            if self.placement is None:  # So that a `%debug` straight after attaching finds a paused job.
                with contextlib.suppress(OSError, DistributeError), job_socket.connect(self.path.parent) as connection:
                    reply = job_socket.ask(connection, "follow", _INTERVAL * 10, job=int(self.path.name), wait=0)
                    self._prompts.update(reply.get("prompts", ()), 0)
            threading.Thread(target=self._follow, name=f"job {self.record.id}", daemon=True).start()

    def bind_with(self, on_success: OnSuccess | None) -> bool:
        """Have the job's names bound when it succeeds, unless that is arranged. Returns False if it is too late."""
        with self._lock:
            self._on_success = self._on_success or on_success
            return not self.record.done

    @property
    def task(self) -> Task:
        """What the job returns. Only a detached job's folder says."""
        wanted = self._reader.status.get("task", {"kind": "cell", "out": (), "gather": (), "tables": ()})
        out, gather, tables = tuple(wanted["out"]), tuple(wanted["gather"]), tuple(map(TableSpec, wanted["tables"]))
        return Task(wanted["kind"], self.record.title, self.record.script, out=out, gather=gather, tables=tables)

    @property
    def is_left_running(self) -> bool:
        return bool(getattr(current_shell(), "exit_now", False))

    @property
    def has_ranks(self) -> bool:
        return not self.gone.done() and self.record.failure != ""

    def returned_values(self) -> Values | None:
        with self._lock:
            if self._loaded is None and (loaded := self._load()) and loaded.error and not self.error:
                self._loaded = None
                raise loaded.error
            if self._loaded is None and not (self.error or self.record.has_values):
                return [{} for _ in self.record.ranks]
            return self._loaded.values if self._loaded else None

    def cancel(self) -> None:
        self._tell("cancel")

    def interrupt(self, acknowledgement: str) -> None:
        self.record.interrupted = acknowledgement
        self._prompts.drop_all()
        self._tell_unless_exiting("interrupt")

    def kill(self) -> None:
        self._tell_unless_exiting("kill")

    def finish(self) -> None:
        self._tell("finish")

    def stacks(self) -> dict[int, str]:
        return dict(self._ask("stacks").get("stacks") or ((rank.rank, rank.phase) for rank in self.record.ranks))

    def profile(self, seconds: float, wait: Callable[[float], object] | None = None) -> ProfileData:
        reply = Future[Message]()

        def ask() -> None:
            try:
                reply.set_result(self._ask("profile", None, seconds=seconds))
            except DistributeError as error:
                reply.set_exception(error)

        threading.Thread(target=ask, name=f"job {self.record.id} profile", daemon=True).start()
        while not (reply.done() or self.record.done):
            (wait or self.wait)(_INTERVAL / 2)
        if "profile" not in reply.result():
            return self.record.last_profile()
        self.record.profile = taken = ProfileData.load(reply.result()["profile"])
        return taken

    def _ask(self, do: str, patience: float | None = _PATIENCE, **fields: Any) -> Message:
        """Send a request about the job, and return its reply, which is empty if the job is over."""
        if self.gone.done():
            return {}
        return ask_about(self.path, do, patience, **fields)

    def _tell(self, do: str, **fields: Any) -> None:
        with contextlib.suppress(_NoAnswer):  # Its process is suspended or busy, and finds the request when it goes on.
            self._ask(do, _INTERVAL * 10, **fields)

    def _tell_unless_exiting(self, do: str) -> None:
        def tell() -> None:
            try:
                if not self.is_left_running:
                    self._tell(do)
            except DistributeError as error:
                self.record.notify(str(error))

        timer = threading.Timer(_TIME_FOR_AN_EXIT if hasattr(current_shell(), "kernel") else 0, tell)
        timer.name, timer.daemon = f"job {self.record.id} interrupt", True
        timer.start()

    def _follow(self) -> None:
        try:
            while not self._take_news():
                pass
        except Exception as problem:
            address, cause = self.record.address, log.describe(problem)
            self._end(DistributeError(f"This kernel has lost sight of job {address}, which may still run: {cause}"))
        finally:
            if self._connection is not None:
                self._connection.close()
            self._note_gone()

    def _take_news(self) -> bool:
        """Wait a moment, and update the record. Returns whether the job and its ranks are gone."""
        reader, reply, answers = self._reader, {}, self._prompts.answers
        try:
            self._connection = self._connection or job_socket.connect(self.path.parent)
            reply = job_socket.ask(self._connection, "follow", job=int(self.path.name), wait=_INTERVAL)
        except OSError:  # The folder says whether its process has ended, or is only out of reach.
            self._connection = None
        if not self.record.done:
            reader.update(reply.get("status") or read_status(self.path))
            self._prompts.update(reply.get("prompts", ()), answers)
        if reader.has_ended:
            self._end(reader.error())
        elif not reply:
            time.sleep(_INTERVAL)
        return bool(reply.get("is_gone", reader.has_ended))

    def _load(self) -> stored_results.Loaded | None:
        self._loaded = stored_results.load(self.path, self.task, self.context, self.record, self.session)
        return self._loaded

    def _end(self, error: DistributeError | None) -> None:
        """Give the job its outcome here: bind its names, close its record, and wake those who wait."""
        record = self.record
        if record.done:
            return
        before_end, self.before_end = self.before_end, lambda _: None
        with log.ignoring(Exception, doing="taking in a job's last status"):
            before_end(self._reader.status)
        with self._lock:
            try:
                error = self._bind(error)
            except Exception as problem:  # Whatever it is, the job must end here too.
                error = DistributeError(
                    f"The results of job {record.id} could not be loaded: {log.describe(problem).rstrip('.')}. They "
                    f"stay on disk, for `%torch_attach {record.address}`."
                )
                error.__cause__ = problem
            if isinstance(error, RankError):
                record.error_mark = last_error_mark()
                frames_copy.drop()
            with log.ignoring(Exception, doing="rebuilding a rank's exception"):
                if error is not None and record.has_raised:
                    error.__cause__ = payload.loads((self.path / CAUSE_FILE).read_bytes(), self.context)
            self.error = error
            self._prompts.drop_all()
            self._reader.close(error)
        history.note_ending(record)
        self.ended_future.set_result(None)
        self.ended.set()

    def _bind(self, error: DistributeError | None) -> DistributeError | None:
        """Load the results if this kernel is to bind them, and return the error that the job then has."""
        record = self.record
        if self._on_success is None:
            return error
        if (loaded := self._load()) is None:
            if record.has_values:
                _notify(record, self.untold, why_no_results(record))
            elif error is None:
                record.notices += self._on_success([{} for _ in record.ranks])
            return error
        if loaded.may_bind and not (record.sweep and error):  # A sweep that is cut short stores its best so far.
            record.notices += self._on_success(loaded.values)
        return loaded.error or error

    def _note_gone(self) -> None:
        # Any error, since another release may have pickled the index.
        with log.ignoring(Exception, doing="opening a failed rank's variables"):
            if self.record.has_raised and (self.path / FRAMES_INDEX_FILE).exists():
                index, labels = pickle.loads((self.path / FRAMES_INDEX_FILE).read_bytes())
                index = dataclasses.replace(index, file=FRAMES_FILE)
                frames_copy.hold(self.record.id, index, str(self.path), self.context, labels)
        self._on_success = None
        self.gone.set_result(None)


class _NoAnswer(DistributeError):
    """A job's process has a request, and has not answered yet."""


def ask_about(path: Path, do: str, patience: float | None, **fields: Any) -> Message:
    """Send a request about the job of this folder. The reply is empty if the job is over."""
    try:
        with job_socket.connect(path.parent) as connection:
            return job_socket.ask(connection, do, patience, job=int(path.name), **fields)
    except TimeoutError:
        raise _NoAnswer("The process that runs this job does not answer. It may be suspended, or busy.") from None
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            # Its lock may outlast its socket for a moment.
            for _ in range(10):
                if (status := read_status(path))["status"] not in UNDER_WAY:
                    return {}
                time.sleep(_INTERVAL)
            raise DistributeError(
                f"This job runs on {status['host']}, and its process cannot be reached from here. Do that there."
            ) from None
        return {}


def _notify(record: JobRecord, untold: dict[str, None], text: str) -> None:
    if text not in record.notices:
        untold[text] = None
    record.notify(text)


def why_no_results(record: JobRecord) -> str:
    if record.is_detached:
        return f"The results of job {record.id} had been fetched, and have since made room for newer ones."
    return f"Job {record.id} was not detached, so its results went only to the kernel that ran it."


class _RemotePauses(Pauses):
    """The prompts of a detached job, as its process last listed them."""

    def __init__(self, record: JobRecord, tell: Callable[..., None]) -> None:
        super().__init__(record)
        self.answers = 0
        self._tell = weakref.WeakMethod(tell)  # A cycle would keep the job's results.

    def update(self, prompts: Sequence[Message], answers_before: int) -> None:
        """Take a new list, unless it may be older than an answer. A prompt that stays is the same object."""
        listed = [Prompt(**fields) for fields in prompts if not self._record.interrupted]
        with self._lock:
            if answers_before != self.answers:
                return
            known = list(self.waiting.values())
            self._set({each.rank: known[known.index(each)] if each in known else each for each in listed})
        for prompt in (each for each in listed if each not in known):
            self._record.error_mark = last_error_mark()
            if not self.is_attended:
                self.announce(prompt)

    def answer(self, rank: int, line: str) -> None:
        if tell := self._tell():
            tell("answer", rank=rank, line=line)
        with self._lock:
            self.answers += 1
            self._set({each: prompt for each, prompt in self.waiting.items() if each != rank})
