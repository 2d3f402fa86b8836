"""Starts a detached process, and gives it a job."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import subprocess
import sys
import tempfile
import threading
import typing
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...cell import definitions
from ...cell.notebook import Notebook, current_shell
from ...cell.submission import Submission
from ...errors import DistributeError, LaunchError
from ...paths import package_has_changed, working_folder
from ...placement.gang import Placement
from ...placement.local import LocalPlacement
from ...placement.spark import own_session
from ...placement.spark.session import Session
from ...runtime.owner import kernel_pool
from ...runtime.pickling.payload import Context
from ...runtime.system import log, processes, wire
from ...settings import Settings
from ..runner import out_tables
from ..runner.control import job_ids
from ..scheduler import Lease, scheduler
from ..storage import home
from ..trackers import handover
from . import job_socket
from .detached_ranks import DetachedRanks
from .hand_over import JobRequest, Setup, code_version
from .remote_job import RemoteJob

_HAS_CHANGED = "spark_torch_magic has been installed anew since this kernel imported it. For --detach, restart it."


def check(placement: Placement, settings: Settings) -> None:
    """Raise LaunchError if a job cannot be detached in this place."""
    if isinstance(placement, DetachedRanks) and placement.has_started:
        return
    if package_has_changed():
        raise LaunchError(_HAS_CHANGED)
    if session := getattr(_place_itself(placement), "session", None):
        own_session.check(session, settings.data)


def launch(
    submission: Submission, placement: Placement, settings: Settings, prepare: Callable[[RemoteJob], None]
) -> RemoteJob:
    """Have a detached process run a job. `prepare` gets the job before it starts."""
    namespace, ranks = Notebook(current_shell()).namespace, placement if isinstance(placement, DetachedRanks) else None
    # Closing a connection before the job has started cancels it, and ends a process that has no other.
    with contextlib.closing(submission.payload), contextlib.ExitStack() as on_failure:
        session = out_tables.find_session(settings) if settings.out_table else None
        if ranks and ranks.folder:
            folder, first_connection = ranks.folder, None
        else:
            folder, first_connection = _start_process(submission, placement, settings, ranks.label if ranks else "")
            on_failure.enter_context(first_connection)
        try:
            _store_definitions(folder, submission, ranks, namespace)
            number, connection = next(job_ids), on_failure.enter_context(job_socket.connect(folder))
            path = _submit(connection, number, submission, settings)
            job = RemoteJob(
                path, number, namespace, submission.context.originals, ranks.first_definition if ranks else 0
            )
        except (EOFError, OSError) as error:
            if ranks and ranks.has_started and ranks.gone.wait(1):
                raise LaunchError(f"{ranks.end_message} Run this cell again to start new ones.") from None
            raise LaunchError(f"--detach could not hand the job over in {folder}: {log.describe(error)}") from None
        job.placement, job.session, job.before_end = placement, session, _learn_imports
        job.sweep_plan = submission.sweep
        submission.not_yet_shown([*placement.notices, *submission.notices])
        prepare(job)
        on_failure.pop_all()
    if ranks and first_connection:
        ranks.drive(folder, first_connection)
    elif first_connection:
        first_connection.close()
    if ranks:
        job.before_end = ranks.commit(submission, number, job.ended)
    _let_start(job, connection, submission.context)
    return job


def _let_start(job: RemoteJob, connection: Connection, context: Context) -> None:
    with contextlib.suppress(OSError):  # The job then reads as lost.
        connection.send((job.pauses.takes_input, job.pauses.is_attended))
    if handover.describe().wandb:
        name = f"job {job.record.id} trackers"
        threading.Thread(target=handover.serve, args=(connection, context), name=name, daemon=True).start()
    else:
        connection.close()


def _place_itself(placement: Placement) -> Any:
    return placement.place if isinstance(placement, DetachedRanks) else placement


def _learn_imports(status: job_socket.Message) -> None:
    kernel_pool.teach(status.get("imported", ()))


def _store_definitions(
    folder: Path, submission: Submission, ranks: DetachedRanks | None, namespace: dict[str, Any]
) -> None:
    originals, task = submission.context.originals, submission.task
    first, stored = (ranks.first_definition, ranks.stored_definitions) if ranks else (0, 0)
    if len(originals) > first and (len(originals) > stored or task.out or task.gather):
        definitions.store(folder, originals, first, namespace)
        if ranks:
            ranks.stored_definitions = len(originals)


def _without_spark(settings: Settings) -> Settings:
    return dataclasses.replace(settings, data=dict.fromkeys(settings.data), tables_session=None)


def _start_process(
    submission: Submission, placement: Placement, settings: Settings, label: str
) -> tuple[Path, Connection]:
    """Start a detached process, and return its folder and a connection. Without a job, it exits when that closes."""
    check(placement, settings)
    scheduler.choose_gpus(placement)
    submission.notices.extend(scheduler.sharing_notices(Lease(0, placement)))
    ours, theirs = wire.pair()
    with tempfile.TemporaryFile() as output, contextlib.ExitStack() as unless_started:
        with theirs:
            starter = subprocess.Popen(
                processes.command("detached_process", theirs.fileno(), package="job"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        unless_started.callback(starter.wait)
        unless_started.enter_context(ours)
        try:
            _send_setup(ours, _place_itself(placement), settings, label, is_sweep=submission.sweep is not None)
            folder = ours.recv()
        except (EOFError, ConnectionError):
            starter.wait()
            said = os.pread(output.fileno(), 4000, 0).decode(errors="replace").strip()
            raise LaunchError(
                f"{sys.executable} could not start a detached process: {said or 'it was killed.'}"
            ) from None
        if isinstance(folder, DistributeError):
            raise folder
        unless_started.pop_all()
    starter.wait()
    return folder, ours


def _send_setup(connection: Connection, place: Any, settings: Settings, label: str, *, is_sweep: bool) -> None:
    warm = place.warm_up() if isinstance(place, LocalPlacement) else None
    session: Session | None = place.session
    own: Any = session and (
        own_session.clone(session, settings.data) if session.is_remote else own_session.describe_application(session)
    )
    place = copy.copy(place)
    place.settings, place.session, place.profile = _without_spark(settings), None, None
    place.gpu_choices = place.gpu_choices if is_sweep else ()  # The kernel has chosen, except for a sweep's trials.
    connection.send(Setup(os.getpid(), list(sys.path), place, own, label, (warm.ready, warm.host) if warm else None))
    if warm is not None:
        with kernel_pool.fork_copy(warm, settings.warm_idle_timeout) as warm_copy:
            wire.send_descriptors(connection, [warm_copy.fileno()])


def _submit(connection: Connection, number: int, submission: Submission, settings: Settings) -> Path:
    """Send a job, and return its folder. It starts when it has been told about prompts."""
    file, trackers, nothing = submission.payload, handover.describe(), typing.cast(Any, None)
    submission.notices.extend([handover.WANDB_ENDS] * ("wandb" in submission.task.open_runs))
    sweep = submission.sweep and submission.sweep.for_another_process()
    request = JobRequest(
        number,
        dataclasses.replace(submission, payload=nothing, context=Context(), diff=None, sweep=sweep),
        (file.size, file.reused, file.pieces),
        submission.diff.outline() if submission.diff else None,
        _without_spark(settings),
        trackers,
        working_folder(),
        dict(os.environ),
        home.current().path,
    )
    try:
        job_socket.ask(connection, "submit", version=code_version())
    except DistributeError:
        raise LaunchError(_HAS_CHANGED) from None
    connection.send(request)
    wire.send_descriptors(connection, file.descriptors)
    if isinstance(path := connection.recv(), DistributeError):
        raise path
    return Path(path)
