"""Opens the job's checkpoint folder on a rank: directly if this machine can write there, else through the notebook."""

from __future__ import annotations

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...protocol.checkpoint_requests import UseFolder
from ...protocol.messages import CheckpointPolicy, file_name
from ...system import disk, log
from ...system.checkpoint_folder import CheckpointFolder, prepare_folder
from ...system.storage import Fill, Storage, StoreUnavailable, is_url, link_or_copy, open_storage, prove_writable
from . import current, uplink

_REPLY_BYTES = 1 << 20  # A reply is one frame on the link.
_READS_AT_ONCE = 8


class NoRoute(StoreUnavailable):
    """The notebook cannot be asked: the job has no live link, the link is down, or the kernel has gone."""


class NotebookStorage(Storage):
    """The checkpoint folder as the kernel sees it. Each call is a request, and files pass through the gang's folder."""

    def __init__(self, location: str, connection: uplink.Uplink) -> None:
        self.location, self._uplink = location, connection

    def ask(self, method: Any, *arguments: str | int, file: str = "") -> Any:
        try:
            value = self._uplink.ask(UseFolder(method, arguments, file=file)).value
        except RuntimeError as error:
            raise NoRoute(str(error)) from None
        if isinstance(value, OSError):
            raise value
        return value

    def list(self, folder: str = "") -> dict[str, int | None]:
        return dict(self.ask("list", folder))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is None:
            folder, _, file = name.rpartition("/")
            stop = self.list(folder).get(file) or 1  # For a missing file, the read raises.
        starts = range(start, stop, _REPLY_BYTES)
        if len(starts) == 1:
            return bytes(self.ask("read", name, start, stop))
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            return b"".join(pool.map(lambda at: self.ask("read", name, at, min(at + _REPLY_BYTES, stop)), starts))

    def write(self, name: str, fill: Fill) -> None:
        def make(path: Path) -> None:
            with path.open("wb") as file:
                fill(file)

        self._send(name, make)

    def store(self, name: str, source: Path) -> None:
        self._send(name, lambda path: link_or_copy(source, path))

    def fetch(self, name: str, target: Path) -> None:
        folder, _, file = name.rpartition("/")
        size, step = self.list(folder).get(file) or 1, _READS_AT_ONCE * _REPLY_BYTES
        with target.open("wb") as copy:
            copy.writelines(self.read(name, at, min(at + step, size)) for at in range(0, size, step))

    def remove(self, name: str) -> None:
        self.ask("remove", name)

    def _send(self, name: str, make: Any) -> None:
        path = Path(self._uplink.path_for(file_name(current.task.id, f"part-{os.urandom(8).hex()}")))
        try:
            make(path)
            self.ask("store", name, file=path.name)
        except OSError as error:
            if error.filename in (None, str(path)) and disk.is_full(error) and path.exists():
                raise OSError(error.errno, disk.explain(error, self._uplink.folder)) from None
            raise
        finally:
            path.unlink(missing_ok=True)


def open_folder(policy: CheckpointPolicy) -> CheckpointFolder:
    """Open the checkpoint folder, having proved that what this process writes there arrives. Raises OSError."""
    if (connection := uplink.current) is None:
        return prepare_folder(policy)
    through_notebook, is_remote = NotebookStorage(policy.location, connection), is_url(policy.location)
    if current.task.shares_files and not is_remote:
        return CheckpointFolder(policy)

    def look(name: str) -> None:
        """An executor may have a folder of the same name on a disk of its own, or another endpoint for a URL."""
        try:
            through_notebook.ask("read", name)
        except NoRoute:
            if not is_remote:
                raise

    try:
        prove_writable(direct := open_storage(policy.location), look)
    except NoRoute:
        raise
    except OSError as error:
        log.debug(f"checkpoints go through the notebook: {log.describe(error)}")
        if is_remote:
            uplink.notify(
                f"Checkpoints go through the notebook, which is slower, since {socket.gethostname()} cannot write to "
                f"{policy.given}: {error}"
            )
        return CheckpointFolder(policy, through_notebook)
    return CheckpointFolder(policy, direct)


def lock(folder: CheckpointFolder) -> None:
    """Make this job the folder's one writer, or raise FolderInUse. In a job, the kernel holds the lock."""
    if uplink.current is None:
        folder.lock()
    else:
        with log.ignoring(NoRoute, doing="locking the checkpoint folder"):
            NotebookStorage(folder.policy.location, uplink.current).ask("lock")
