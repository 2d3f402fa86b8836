"""The kernel's side of kept ranks that a detached process has. One kernel drives them at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...cell.definitions import StoredDefinitions
from ...cell.namespace_diff import NamespaceDiff
from ...cell.notebook import Notebook
from ...cell.submission import Submission
from ...errors import DistributeError, LaunchError
from ...placement.gang import Placement
from ...runtime.protocol.control import Holdings
from ...runtime.protocol.plan import Plan
from ...runtime.system import log
from ...settings import Settings
from ..kept_ranks import Ending, KeptRanks
from ..storage import catalog, home
from ..storage.record_files import replace_text
from . import job_socket
from .hand_over import RanksDescription, code_version
from .job_socket import Message

_NAMESPACE_FILE = "namespace.json"
_PATIENCE = 10.0
_KILLED = "the process that kept them was killed"


class DetachedRanks(KeptRanks):
    """Keeps the notebook's account of the ranks' variables, and a copy of it in their folder for the next kernel."""

    outlives_kernel = True

    def __init__(self, label: str, placement: Placement, settings: Settings, notebook: Notebook) -> None:
        super().__init__(label, placement, settings, notebook)
        self.mirror.is_detached = True
        self.folder: Path | None = None
        self.first_definition = 0  # Earlier kernels sent those before it.
        self.stored_definitions = 0
        self._job_ends: list[threading.Event] = []  # Of this kernel's jobs that may not have ended.
        self._printed = ""

    @property
    def notices(self) -> list[str]:
        return super().notices if self.cluster != "classic" or self.has_started else self._placement.notices

    @property
    def place(self) -> Placement:
        return self._placement

    @property
    def has_started(self) -> bool:
        return self.folder is not None

    def drive(self, folder: Path, connection: Connection) -> None:
        """Become the ranks' kernel, for as long as this connection to their process is open."""

        def await_end() -> None:
            with connection, contextlib.suppress(EOFError, OSError):
                connection.recv_bytes()
            process = catalog.read_process(folder)
            self._printed = process.printed if process else ""
            self._dispose(Ending((process and process.ending) or _KILLED))
            _note_ending_is_known(folder)

        self.folder = folder
        self.register()
        threading.Thread(target=await_end, name=f"ranks {self.label}", daemon=True).start()

    def refresh(self) -> None:
        with contextlib.suppress(OSError), job_socket.connect(self.folder or Path()) as connection:
            reply = job_socket.ask(connection, "describe ranks", _PATIENCE)
            self.idle_since = None if reply["idle"] is None else time.monotonic() - reply["idle"]
            self._placement = _described(self.name, self.plan.within(reply["nodes"]))
            self.ranks = self._new_states(len(reply["memory"]))
            for rank, (memory, gpu_memory) in zip(self.ranks, reply["memory"], strict=True):
                rank.memory_bytes, rank.gpu_memory_bytes = memory, gpu_memory
            self.ending = self.ending or (reply["ending"] and Ending(*reply["ending"]))

    def commit(self, submission: Submission, number: int, ended: threading.Event) -> Callable[[Message], None]:
        """Count job `number` as given to the ranks, and return the function that takes its last status."""
        assert submission.diff is not None
        submission.diff.commit(submission.classes)
        self._save_namespace()
        earlier = [end for end in self._job_ends if not end.is_set()]
        self._job_ends = [*earlier, ended]
        return functools.partial(self._settle, submission.diff, number, earlier)

    def _settle(self, diff: NamespaceDiff, number: int, earlier: list[threading.Event], status: Message) -> None:
        """Take in what the ranks reported at the end of job `number`, once the `earlier` jobs have ended here."""
        kept = status.get("kept", {"holdings": [], "is_whole": False, "has_run": False, "ending": None})
        for end in earlier if kept["holdings"] else ():
            end.wait()
        diff.settle([_as_holdings(each) for each in kept["holdings"]], is_whole=kept["is_whole"])
        self.has_run = self.has_run or kept["has_run"]
        self.ending = self.ending or (kept["ending"] and Ending(*kept["ending"]))
        if kept["holdings"] and status["task"]["kind"] != "post-mortem":
            self.holds_frames_of = number if status["error_class"] else None
        if status["status"] == "lost":
            self.gone.wait(_PATIENCE)
        self._save_namespace()

    def _save_namespace(self) -> None:
        assert self.folder is not None
        with self.mirror.lock, log.ignoring(OSError, doing="storing the ranks' names"):
            replace_text(self.folder / _NAMESPACE_FILE, json.dumps(self.mirror.export()))

    def stop(self, ending: Ending, *, is_gentle: bool = True) -> None:
        self.ending = self.ending or ending
        if self.folder is None:
            self._dispose(ending)
        else:
            stop(self.folder, ending.reason)

    def printed_since(self) -> str:
        return self._printed


def _described(name: str, plan: Plan) -> Any:
    """Stand in for the placement of ranks that have started in another process."""
    return SimpleNamespace(name=name, plan=plan, cluster=None)


def look_for(label: str, notebook: Notebook) -> tuple[DetachedRanks | None, list[str]]:
    """Take over the detached ranks of this name, if there are any, and return notices. May raise LaunchError."""
    if not (found := home.unless_slow(lambda: [catalog.processes()])):
        return None, [f"{home.current().root} is slow, so any detached ranks called `{label}` could not be found."]
    notices = []
    for process in (each for each in found[0] if each.label == label):
        if process.is_running and not process.ending and (adopted := _adopt(process, notebook)):
            return adopted
        if not process.is_ending_known:
            _note_ending_is_known(process.folder)
            why = process.ending or _KILLED
            notices = [f"The detached ranks `{label}` have ended, and their state is lost: {why}."]
    return None, notices


def _adopt(process: catalog.DetachedProcess, notebook: Notebook) -> tuple[DetachedRanks, list[str]] | None:
    label = process.label
    end_them = f"To end them, and lose what they hold, run `torch-distribute cancel {home.key_of(process.folder)}`."
    try:
        connection = job_socket.connect(process.folder)
        job_socket.ask(connection, "drive ranks", _PATIENCE, version=code_version(), pid=os.getpid())
        theirs: RanksDescription = connection.recv()
    except DistributeError as refusal:
        raise LaunchError(f"The ranks `{label}` are detached. {refusal} {end_them}") from None
    except (EOFError, OSError):
        if home.has_died(process.folder):
            return None
        raise LaunchError(
            f"The ranks `{label}` are detached on {process.host}, and do not answer from here. Choose another name."
        ) from None
    settings = dataclasses.replace(
        theirs.settings, data={name: notebook.namespace.get(name) for name in theirs.settings.data}
    )
    ranks = DetachedRanks(label, _described(theirs.place, theirs.plan), settings, notebook)
    mirror, stored = ranks.mirror, process.folder / _NAMESPACE_FILE
    exported = json.loads(stored.read_text()) if stored.exists() else mirror.export()
    mirror.inherit(exported, theirs.holdings, is_busy=bool(theirs.unfinished))
    count = ranks.first_definition = ranks.stored_definitions = len(StoredDefinitions(process.folder, {}, print))
    mirror.originals, mirror.environment = [object() for _ in range(count)], theirs.environment
    ranks.has_run = theirs.has_run
    ranks.drive(process.folder, connection)
    busy = "This cell waits for a job that an earlier kernel gave the ranks. `%torch_attach {}` shows it."
    return ranks, [busy.format(address) for address in theirs.unfinished[:1]]


def driver_of(folder: Path) -> int | None:
    """Return the pid of the kernel that is using a detached process's ranks, if one is."""
    with contextlib.suppress(OSError), job_socket.connect(folder) as connection:
        return job_socket.ask(connection, "describe ranks", _PATIENCE)["driver"]  # type: ignore[no-any-return]
    return None


def stop(folder: Path, reason: str) -> None:
    """End the ranks of a detached process, with their jobs, and wait until that process has gone."""
    try:
        with job_socket.connect(folder) as connection, contextlib.suppress(ConnectionError):
            job_socket.ask(connection, "stop ranks", reason=reason)  # There is no reply: the process exits.
    except OSError:
        if (process := catalog.read_process(folder)) and process.is_running and not process.ending:
            raise DistributeError(f"These ranks are on {process.host}, and cannot be reached from here.") from None


def _note_ending_is_known(folder: Path) -> None:
    with contextlib.suppress(OSError):
        fields = json.loads((folder / home.PROCESS_FILE).read_text())
        replace_text(folder / home.PROCESS_FILE, json.dumps(fields | {"is_ending_known": True}))


def _as_holdings(fields: dict[str, Any]) -> Holdings:
    holdings = Holdings(**fields)
    return dataclasses.replace(holdings, holds={name: tuple(others) for name, others in holdings.holds.items()})
