"""The process that runs a detached job, or keeps detached ranks and runs their jobs. To them it is the kernel.

It is in a session of its own and is nobody's child, and it runs from its own copy of this package.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from ..cell import diff_outline
from ..cell.definitions import StoredDefinitions
from ..cell.diff_outline import OutlinedDiff
from ..cell.notebook import Notebook
from ..errors import DistributeError, JobCancelled, LaunchError
from ..placement.cache.outgoing import OutgoingFile
from ..placement.spark.own_session import ClonedSession, OwnApplication
from ..runtime.owner import kernel_pool
from ..runtime.pickling.payload import Context
from ..runtime.system import log, processes, wire
from . import registry
from .diagnosis import hints
from .kept_ranks import Ending, KeptRanks
from .remote import job_requests, job_socket
from .remote.hand_over import JobRequest, RanksDescription, Setup, code_version
from .remote.job_socket import Message
from .runner import control
from .runner.detached_runner import CAUSE_FILE, DetachedRunner
from .storage import catalog, home
from .storage.record_files import replace_text
from .sweep.sweep_runner import DetachedSweepRunner
from .trackers import handover

_LOG_FILE = "process.log"
_CHECK_SECONDS = 0.05
_DRIVER_CHECK_SECONDS = 1.0
_MOST_PRINTED = 1 << 16


def main(descriptor: str) -> None:
    if os.fork():  # Some front ends kill all of a kernel's descendants.
        os._exit(0)
    processes.set_process_name("detached")
    sys.modules["__main__"].__file__ = __file__  # Without one, pyspark believes that it is running its doctests.
    first = Connection(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):  # The kernel has ended before it gave a job.
        process = _Process(first)
        try:
            if process.set_up():
                process.wait_for_end()
        finally:
            process.clean_up()
    os._exit(0)


class _Process:
    """Takes jobs on the socket in its folder. `first` is the connection to the kernel that has started it."""

    def __init__(self, first: Connection) -> None:
        self._first = first
        self._setup: Setup = first.recv()
        self._warm = Connection(wire.receive_descriptors(first)[0]) if self._setup.warm else None
        self._home = home.current()
        self._placement = self._setup.placement
        self._ranks: KeptRanks | None = None
        self._driver, self._driver_pid = first, self._setup.kernel_pid
        self._last_number = 0
        self._is_closing = False
        self._lock = threading.RLock()  # Held while a job is being taken.

    def set_up(self) -> bool:
        """Make the folder and the session, and tell the kernel the folder, or else why that has failed."""
        sys.path[:] = self._setup.sys_path
        try:
            self._open_folder()
            if self._warm and self._setup.warm:
                kernel_pool.adopt(self._warm, *self._setup.warm)
            self._open_session()
        except Exception as error:
            self._first.send(_as_refusal(error))
            return False
        if label := self._setup.label:
            self._ranks = KeptRanks(label, self._placement, self._placement.settings, Notebook(None))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        self._first.send(self._home.path)
        return True

    def _open_folder(self) -> None:
        try:
            home.on_open[:] = [functools.partial(job_socket.listen, handle=self._answer)]
            self._home.open()
            for package in (processes.PACKAGE_FOLDER, Path(cloudpickle.__file__).parent):
                shutil.copytree(package, self._home.path / home.CODE_FOLDER / package.name)
            log_file = os.open(self._home.path / _LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            if not self._home.is_locked:
                raise OSError("its file system has no locks")
        except OSError as error:
            raise LaunchError(
                f"--detach keeps the job and its results in {self._home.root}, which will not do: "
                f"{error.strerror or error!s:.300}. Set SPARK_TORCH_MAGIC_HOME to a folder on a local disk."
            ) from None
        for stream in (1, 2):
            os.dup2(log_file, stream)
        processes.run_from_copy(self._home.path / home.CODE_FOLDER / processes.PACKAGE_FOLDER.name)
        code_version()

    def _open_session(self) -> None:
        own, placement = self._setup.session, self._placement
        if isinstance(own, OwnApplication):
            placement.start_session = own.with_files_in(self._home.path / home.CODE_FOLDER).start
        elif isinstance(own, ClonedSession):
            session, frames = own.open()
            placement.settings = dataclasses.replace(placement.settings, data=frames)
            if placement.plan.on_spark:
                placement.start_session = lambda: session
                placement.connect()
            else:
                placement.session = session

    def wait_for_end(self) -> None:
        while not (self._last_number or self._first.poll(_CHECK_SECONDS)):
            pass
        published = None
        while self._ranks and self._last_number and not self._ranks.gone.wait(_DRIVER_CHECK_SECONDS):
            self._end_debuggers()
            if self._ranks.plan is not published:  # A range of ranks gets its size only once they start.
                with self._lock, log.ignoring(OSError, doing="noting the ranks' size"):
                    published = self._ranks.plan
                    self._publish()
        with self._lock:
            self._is_closing = True
        for job in registry.not_yet_gone():
            job.gone.result()

    def _end_debuggers(self) -> None:
        """Cancel a `%debug` whose kernel has ended, since its prompt would hold the ranks for good."""
        with self._lock:
            for job in () if self._has_driver() else registry.running():
                if job.task.kind == "post-mortem":
                    job.cancel()

    def clean_up(self) -> None:
        with self._lock:
            self._is_closing = True
        if self._ranks and not self._ranks.gone.is_set() and self._last_number:
            self._ranks.ending = self._ranks.ending or Ending("the process that kept them was told to end")
        for job in reversed(jobs := registry.not_yet_gone()):  # There are some only after SIGTERM.
            if isinstance(job, DetachedRunner) and not job.record.done:
                job.cancel_for_exit(f"Job {job.record.id} was cancelled, since its process was told to end.")
        for job in jobs:
            job.gone.result()
        if self._ranks and self._last_number:
            self._ranks.stop(Ending("their jobs had ended"))
            self._ranks.gone.wait()
            with log.ignoring(OSError, doing="noting the ranks' end"):
                self._publish()
        kernel_pool.stop_warm_processes()
        if session := self._placement.session:
            with log.ignoring(Exception, doing="stopping the session"):
                session.spark.stop()
        registry.flush_files()
        shutil.rmtree(self._home.path / home.CODE_FOLDER, ignore_errors=True)
        # Definitions have the values of globals, which may be secrets, so they stay only if something refers to them.
        if not any(any(self._home.path.glob(f"*/{name}")) for name in (home.RESULTS_FILE, CAUSE_FILE)):
            for file in self._home.path.glob("definitions-*"):
                file.unlink(missing_ok=True)

    def _publish(self) -> None:
        ranks, plan = self._ranks, self._placement.plan
        ending, was_asked_for = (ranks and ranks.ending) or Ending("")
        printed = ranks.printed_since()[-_MOST_PRINTED:] if ranks else ""
        gpus = self._placement.gpu_choices if self._placement.gpu_choices and plan.gpus else plan.gpus  # A sweep's.
        fields = (self._setup.label, plan.world_size, self._placement.name, gpus, socket.gethostname())
        described = dict(zip(catalog.DetachedProcess._fields, (*fields, ending, was_asked_for, printed), strict=False))
        replace_text(self._home.path / home.PROCESS_FILE, json.dumps({"format": 1, **described}))

    def _answer(self, request: Message, connection: Connection) -> Message | None:
        if request.get("version", code_version()) != code_version():
            raise DistributeError(
                "Another version of spark_torch_magic or of Python started them, and only that one can run cells there."
            )
        match request["do"], self._ranks:
            case "submit", _:
                self._take_job(connection)
            case "drive ranks", KeptRanks() as ranks:
                self._take_driver(ranks, connection, request["pid"])
            case "describe ranks", KeptRanks() as ranks:
                return {
                    "idle": ranks.idle_since and time.monotonic() - ranks.idle_since,
                    "nodes": ranks.plan.nodes,
                    "memory": [(rank.memory_bytes, rank.gpu_memory_bytes) for rank in ranks.ranks],
                    "ending": ranks.ending,
                    "driver": self._driver_pid if self._has_driver() else None,
                }
            case "stop ranks", KeptRanks() as ranks:
                registry.stop_ranks([ranks], Ending(request["reason"], was_asked_for=True))
                threading.Event().wait()  # The caller waits for this process's exit.
            case _:
                return job_requests.answer(registry.runners, request, connection)
        return None

    def _has_driver(self) -> bool:
        return not self._driver.poll()  # A kernel never writes there, so only its end can be read.

    def _take_driver(self, ranks: KeptRanks, connection: Connection, pid: int) -> None:
        with self._lock:
            if self._has_driver():
                raise DistributeError(
                    f"Another kernel, process {self._driver_pid}, is using them, and only one can at a time. Shut "
                    "that kernel down, or choose another name."
                )
            self._end_debuggers()
            self._driver, self._driver_pid = connection, pid
        job_socket.reply(connection, {})
        settings = dataclasses.replace(ranks.settings, data=dict.fromkeys(ranks.settings.data))
        unfinished = [job.record.address for job in registry.running() if job.task.kind != "post-mortem"]
        state = ranks.has_run, ranks.mirror.environment, diff_outline.last_holdings, unfinished
        connection.send(RanksDescription(settings, ranks.name, ranks.plan, *state))

    def _take_job(self, connection: Connection) -> None:
        job_socket.reply(connection, {})
        request: JobRequest = connection.recv()
        file = OutgoingFile.received(wire.receive_descriptors(connection), *request.payload)
        with self._lock:
            try:
                runner = self._make_runner(request, file)
            except Exception as error:
                file.close()
                return connection.send(_as_refusal(error))
            registry.add(runner)
            self._last_number = runner.record.id
        handover.take_over(request.trackers, connection)
        try:
            connection.send(runner.folder.path)
            while not (runner.is_stopped or connection.poll(_CHECK_SECONDS)):
                pass
            if not runner.is_stopped:
                runner.pauses.takes_input, runner.pauses.is_attended = connection.recv()
        except (EOFError, OSError):
            runner.stop(JobCancelled(f"Job {runner.record.id} was cancelled, since its kernel ended as it launched."))
        return runner.start()

    def _make_runner(self, request: JobRequest, file: OutgoingFile) -> DetachedRunner:
        ranks = self._ranks
        if self._is_closing or (ranks and ranks.ending):
            raise LaunchError(
                f"{ranks.end_message if ranks else 'The detached process has ended.'} Run this cell again."
            )
        os.chdir(request.cwd)
        os.environ.update(request.env)
        context = Context(originals=StoredDefinitions(self._home.path, {}, log.debug))
        diff = OutlinedDiff(ranks.mirror, request.outline) if ranks and request.outline else None
        submission = dataclasses.replace(request.submission, payload=file, context=context, diff=diff)
        settings = dataclasses.replace(request.settings, data=self._placement.settings.data)
        with (self._home.path.parent / ".names").open("w") as names:  # So that two kernels cannot take one name.
            fcntl.flock(names, fcntl.LOCK_EX)
            self._check_names(request)
            number = max(request.number, self._last_number + 1)
            kind = DetachedSweepRunner if submission.sweep else DetachedRunner
            runner = kind(submission, ranks or self._placement, settings, number=number)
            control.skip_ids_up_to(number)  # A sweep's trials take the next ones.
            if not self._last_number:
                self._publish()
                runner.record.notices.insert(0, _how_to_return(runner, settings.name))
        return runner

    def _check_names(self, request: JobRequest) -> None:
        if name := request.settings.name:
            # The kernel has checked its own jobs, whose folders lag behind.
            others = [
                each for each in self._home.kernels() if each != request.kernel_folder and not home.has_died(each)
            ]
            catalog.refuse_name_in_use(name, catalog.jobs(others))
        if not self._last_number and any(each.label == self._setup.label for each in catalog.running_ranks()):
            raise LaunchError(f"Another kernel has just started the ranks `{self._setup.label}`. Choose another name.")


def _how_to_return(runner: DetachedRunner, name: str | None) -> str:
    record = runner.record
    if label := record.kept_as:
        return f"The ranks `{label}` are detached. After a restart, `--on {label}` finds them as they were."
    is_plain_name = name and re.fullmatch(r"\w[\w. -]*", record.title) and not record.title.isdecimal()
    return f"This job is detached. {hints.how_to_attach(record.title if is_plain_name else record.address)}"


def _as_refusal(error: Exception) -> DistributeError:
    if isinstance(error, DistributeError):
        return error
    traceback.print_exception(error)
    return LaunchError(f"The detached process could not take the job: {log.hide(log.describe(error), ())}")
