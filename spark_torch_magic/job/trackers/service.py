"""Runs the ranks' tracker calls in order on a background thread, so that no tracker can delay or fail a job."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import queue
import tarfile
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from ...runtime.pickling import payload
from ...runtime.protocol.messages import Reply
from ...runtime.protocol.tracker_calls import OwnRun, Row, TrackerCall, TrackerQuestion, WantReports
from ...runtime.rank.tracking import remote_calls
from ...runtime.rank.tracking.remote_calls import describe_error
from ...runtime.system import log
from ..record.job_record import JobRecord
from . import adapters
from .reports import ReportFeed

_MOST_WAITING_BYTES = 256 << 20
_CALL_BYTES = 500  # Roughly the memory of a queued call, without its arguments.
_MOST_REMEMBERED = 100_000
_ANSWER_PATIENCE = 30.0  # A tracker is down if one call takes longer, with a second more for each of these bytes:
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_END_PATIENCE = 15.0
_TICK = 0.05


@dataclass
class _Repeats:
    """Counts how often each rank has made one particular call, with the outcome of each time that it was run."""

    by_rank: Counter[int] = field(default_factory=Counter)
    outcomes: list[Future[bytes] | None] = field(default_factory=list)


class _Queued(NamedTuple):
    """Something to do with one tracker's adapter."""

    tracker: str
    action: Callable[[Any], object]
    size: int  # In memory.
    extra_seconds: float  # How much longer than usual it may take.


class TrackerService:
    """Runs one attempt's tracker calls, once each even if every rank makes the same call.

    The job's thread calls it. `open_runs` describes the notebook's runs, by library.
    """

    def __init__(
        self, state: JobRecord, context: payload.Context, open_runs: Mapping[str, dict[str, Any]], tracks_reports: bool
    ) -> None:
        self._state, self._context = state, context
        self._run_keys = {library: facts["key"] for library, facts in open_runs.items() if facts["id"]}
        self._feeds = {
            library: ReportFeed(state, library, self._report_writer(library))
            for library in ("mlflow", "wandb")
            if tracks_reports
        }
        self._adapters: dict[str, adapters.Adapter] = {}
        self._repeats: dict[Hashable, _Repeats] = {}
        self._waiting: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self._bytes_queued = self._bytes_done = 0
        self._unanswered: dict[Future[bytes], float] = {}  # Each with the time by which it is due.
        self._failed_at = -math.inf
        self._overdue_at = math.inf  # When the call that is running will have taken too long.
        self._failed: set[tuple[str, type]] = set()
        self._thread: threading.Thread | None = None

    def hear(
        self, event: TrackerCall | TrackerQuestion | OwnRun | WantReports, folder: str, send: Callable[[Reply], None]
    ) -> None:
        """Handle a rank's message. Its attached files, if any, are in `folder`, and `send` takes its reply."""

        def reply(message: Reply) -> None:
            with log.ignoring(OSError, doing="replying to a rank"):
                send(message)

        match event:
            case TrackerCall():
                self._take(event, folder)
            case TrackerQuestion():
                self._answer(event, reply)
            case OwnRun() if self._feeds:
                self._feeds[event.library].note_run(event)
            case WantReports() if self._feeds:
                self._feeds[event.library].answer(event, reply)
            case WantReports():
                reply(Reply(event.rank, event.number, value=[]))

    def tick(self) -> None:
        """Pass on `report`'s values, and stop the ranks' waiting for a tracker that is stuck or keeps failing."""
        for feed in self._feeds.values():
            feed.tick()
        for outcome, due_at in self._unanswered.copy().items():
            # A question waits its turn for as long as the calls before it get through.
            if outcome.done() or time.monotonic() > self._overdue_at or self._failed_at > due_at:
                del self._unanswered[outcome]
                with contextlib.suppress(InvalidStateError):  # It has its answer.
                    outcome.set_exception(RuntimeError("a call has taken too long."))

    def _take(self, call: TrackerCall, folder: str) -> None:
        """Queue a call that needs no reply."""
        archive, upload_bytes = None, 0
        if call.file:
            try:  # Open it now, since the folder may be deleted before the call runs.
                archive = open(os.path.join(folder, call.file), "rb")  # noqa: SIM115
                upload_bytes = os.fstat(archive.fileno()).st_size
                os.unlink(archive.name)
            except OSError:
                return self._state.notify(
                    f"An artifact was not logged, since no copy of it could be made in {folder}. Free some space there."
                )
        if self._count_call(call.digest, call.rank)[0] and self._has_room():
            action = functools.partial(self._run_call, call, archive)
            self._queue(call.tracker, action, len(call.arguments), upload_bytes / _SLOWEST_BYTES_PER_SECOND)
        elif archive is not None:
            archive.close()
        return None

    def _report_writer(self, library: str) -> Callable[[list[Row]], None] | None:
        def write(rows: list[Row]) -> None:
            if self._has_room():
                self._queue(self._run_keys[library], operator.methodcaller("report", rows), len(rows) * _CALL_BYTES)

        return write if library in self._run_keys else None

    def _answer(self, question: TrackerQuestion, send: Callable[[Reply], None]) -> None:
        """Queue a call whose result the rank waits for. It keeps its turn, so that it sees all that was logged."""
        call, is_new, outcome = question.call, True, Future[bytes]()
        if call.digest:
            is_new, outcome = self._count_call(call.digest, call.rank, outcome)
        if is_new:
            self._unanswered[outcome] = time.monotonic() + _ANSWER_PATIENCE
            self._queue(call.tracker, functools.partial(self._ask, call, outcome), 0, question.extra_seconds)

        def reply(done: Future[bytes]) -> None:
            error = done.exception()
            send(Reply(question.rank, question.number, str(error or ""), value=None if error else done.result()))

        outcome.add_done_callback(reply)

    def close(self, is_in_a_hurry: Callable[[], bool]) -> None:
        """Wait for the queued calls while they make progress, so that the next cell finds them in the run."""
        for feed in self._feeds.values():
            feed.close()
        if self._thread is None:
            return
        self._waiting.put(None)
        done, since = self._bytes_done, time.monotonic()
        while self._thread.is_alive():
            self._thread.join(_TICK)
            if done != self._bytes_done and not is_in_a_hurry():
                done, since = self._bytes_done, time.monotonic()
            if time.monotonic() - since > (1 if is_in_a_hurry() else _END_PATIENCE):
                self._state.notify(
                    "A tracker is slow or down, and what the ranks logged is still being written. Keep this kernel "
                    "running until it shows in the run."
                )
                return

    def _count_call(self, key: Hashable, rank: int, outcome: Any = None) -> tuple[bool, Any]:
        """Count a rank's call. Return whether no other rank has made it this many times, and that repeat's outcome."""
        repeats = self._repeats.setdefault(key, _Repeats())
        repeats.by_rank[rank] += 1
        if is_new := repeats.by_rank[rank] > len(repeats.outcomes):
            repeats.outcomes.append(outcome)
        if repeats.by_rank.total() == len(repeats.outcomes) * len(self._state.ranks):
            del self._repeats[key]
        elif len(self._repeats) > _MOST_REMEMBERED:
            self._repeats = dict([*self._repeats.items()][_MOST_REMEMBERED // 2 :])
        return is_new, repeats.outcomes[repeats.by_rank[rank] - 1]

    def _has_room(self) -> bool:
        if not (has_room := self._bytes_queued - self._bytes_done <= _MOST_WAITING_BYTES):
            self._state.notify("A tracker fell too far behind, so some calls were dropped. Log less, or less often.")
        return has_room

    def _queue(self, key: str, action: Callable[[Any], object], size: int, extra_seconds: float = 0) -> None:
        self._bytes_queued += size + _CALL_BYTES
        self._waiting.put(_Queued(key, action, size + _CALL_BYTES, extra_seconds))
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_queue, name=f"job {self._state.id} trackers", daemon=True)
            self._thread.start()

    def _run_queue(self) -> None:
        with adapters.in_mlflow_run(self._run_keys.get("mlflow")):
            for queued in iter(self._waiting.get, None):
                self._overdue_at = time.monotonic() + _ANSWER_PATIENCE + queued.extra_seconds
                self._run_or_notify(queued.tracker, queued.action)
                self._overdue_at = time.monotonic() + _ANSWER_PATIENCE
                for each in list(self._adapters) if self._waiting.empty() else ():
                    self._run_or_notify(each, lambda adapter: adapter.write_batched())
                self._overdue_at = math.inf
                self._bytes_done += queued.size
            for each in list(self._adapters):
                self._run_or_notify(each, lambda adapter: adapter.finish())

    def _run_or_notify(self, key: str, action: Callable[[Any], object]) -> None:
        try:
            action(self._adapters.get(key) or self._adapters.setdefault(key, adapters.find(key)))
        except Exception as error:  # Whatever a server, a disk or the call's own arguments bring.
            self._failed_at = time.monotonic()
            if (key, type(error)) not in self._failed:
                self._failed.add((key, type(error)))
                self._state.notify(
                    f"{self._adapters[key].title} did not take all that the ranks logged. Log the rest again once this "
                    f"is fixed: {describe_error(error)}"
                )

    def _run_call(self, call: TrackerCall, archive: IO[bytes] | None, adapter: adapters.Adapter) -> Any:
        with contextlib.ExitStack() as stack:
            if archive is not None:
                remote_calls.attachments_folder.set(folder := stack.enter_context(tempfile.TemporaryDirectory()))
                with archive, tarfile.open(fileobj=archive) as members:
                    members.extraction_filter = getattr(tarfile, "data_filter", None)
                    members.extractall(folder)
            return adapter.run_call(call, self._context)

    def _ask(self, call: TrackerCall, outcome: Future[bytes], adapter: adapters.Adapter) -> None:
        if outcome.done():  # The rank has been told that there is no answer.
            return
        self._run_or_notify(call.tracker, lambda _: adapter.write_batched())
        with contextlib.suppress(InvalidStateError):
            try:
                outcome.set_result(payload.dumps(self._value_or_error(call, adapter), payload.Context()))
            except Exception as error:
                outcome.set_exception(RuntimeError(describe_error(error)))

    def _value_or_error(self, call: TrackerCall, adapter: adapters.Adapter) -> tuple[Any, Exception | None]:
        try:
            return self._run_call(call, None, adapter), None
        except Exception as error:
            if not adapter.is_callers_error(error):
                raise
            return None, error
