"""The folder of an `--out-table`. Readers of Parquet skip names that begin with an underscore.

_staging/TOKEN/_job, attempt-N/   a job's files, until they are published
_publishing-TOKEN                 that job is copying them up; the file holds the time
part-...-TOKEN.parquet, _SUCCESS  the table
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...runtime.protocol.messages import CheckpointPolicy
from ...runtime.protocol.table_spec import TableSpec
from ...runtime.system import log, processes
from ...runtime.system.checkpoint_folder import FolderInUse, prepare_folder
from ...runtime.system.storage import at_launch, locate

_STAGING, _CLAIM, _SUCCESS = "_staging", "_publishing-", "_SUCCESS"
_CLAIM_LIFE = 3600.0  # After this, a publisher that we cannot see is taken for dead.
_COPIES_AT_ONCE = 8
Retry = Callable[[Callable[[], Any]], Any]


def _owner() -> str:
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    return f"{host}-{processes.identity(os.getpid()) or os.getpid()}"


def _has_ended(token: str) -> bool:
    """Whether another job that wrote to a folder, whose lock we hold, is known to be over."""
    host, _, process = (owner := token.rpartition("-")[0]).partition("-")
    is_here = processes.LINUX and _owner().startswith(f"{host}-")
    return owner == _owner() or (is_here and not processes.is_running(process))


class TableFolder:
    """One job's hold on the place of a table. Every failure is an OSError."""

    def __init__(self, name: str, given: str) -> None:
        self.name, self.location = name, locate(given)
        self.token = f"{_owner()}-{os.urandom(4).hex()}"
        self.own = f"{_STAGING}/{self.token}"
        self.staging = ""  # The folder of the latest attempt.
        self.keeps_staging = self._is_tidy = False
        # It is made, tried and locked as a checkpoint folder is.
        self._folder = prepare_folder(CheckpointPolicy(given, self.location, keep=1))
        self.storage, self.unlock = self._folder.storage, self._folder.close

    def reserve(self) -> None:
        try:
            self._folder.lock()
        except FolderInUse:
            raise OSError("another running job writes there. Wait for it, or choose another place.") from None
        self._require_empty()
        self.storage.write(f"{self.own}/_job", lambda file: file.write(self.name.encode()))

    def begin(self, attempt: int) -> TableSpec:
        with self._tidying():
            if self.staging:
                self.storage.remove(self.staging)
        self.staging = f"{self.own}/attempt-{attempt}"
        return TableSpec(self.name, self.location, self.staging, f"{self.own}/_job", self.token)

    def publish(self, files: Collection[str], retry: Retry) -> None:
        """Copy the attempt's files up, and mark the table as whole. The staged ones stay, whatever happens."""
        storage = self.storage
        try:
            # A store has no lock. Of two jobs that each write a claim and then look, at least one sees the other's.
            retry(lambda: storage.write(_CLAIM + self.token, lambda file: file.write(b"%d" % time.time())))
            retry(self._require_empty)
            with ThreadPoolExecutor(_COPIES_AT_ONCE, "publish") as pool:
                list(pool.map(lambda name: retry(lambda: storage.copy(f"{self.staging}/{name}", name)), files))
            retry(lambda: storage.write(_SUCCESS, lambda _: None))
        except BaseException:
            with self._tidying():
                self._withdraw(self.token)
            raise
        with self._tidying():
            storage.remove(_CLAIM + self.token)

    def remove_leftovers(self) -> bool:
        """Delete what ended jobs have staged. Returns whether any other job's files remain."""
        tokens: set[str] = set()
        with self._tidying():
            tokens = self.storage.list(_STAGING).keys() - {self.token}
            for token in filter(_has_ended, sorted(tokens)):
                self.storage.remove(f"{_STAGING}/{token}")
                tokens.remove(token)
        return bool(tokens)

    def tidy(self) -> None:
        """Delete this job's staged files, unless they are wanted. Its ranks must have ended."""
        if not (self._is_tidy or self.keeps_staging):
            self._is_tidy = True
            with self._tidying():
                self.storage.remove(self.own)
                if not self.storage.list(_STAGING):
                    self.storage.remove(_STAGING)

    def _require_empty(self) -> None:
        names = self.storage.list()
        claims = {name.removeprefix(_CLAIM) for name in names if name.startswith(_CLAIM)} - {self.token}
        for token in () if _SUCCESS in names else claims:
            if not (_has_ended(token) or time.time() > float(self.storage.read(_CLAIM + token)) + _CLAIM_LIFE):
                raise OSError("another job is putting its table there. Choose another place.")
            self._withdraw(token)
            names = self.storage.list()
        if found := sorted(name for name in names if name not in (_STAGING, _CLAIM + self.token) and name[0] != "."):
            raise OSError(
                f"it holds a table or other files already, such as {found[0]}, and nothing is ever overwritten. "
                "Delete it, or choose another place."
            )

    def _withdraw(self, token: str) -> None:
        """Undo a publishing that was cut short. The claim goes last, since it marks the files as no table."""
        names = self.storage.list()
        copies = [name for name in names if name.endswith(f"-{token}.parquet")]
        # With the marker the table is whole: only the store's answer to that write was lost.
        for name in [*(() if _SUCCESS in names else copies), _CLAIM + token]:
            self.storage.remove(name)

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        with log.ignoring(OSError, doing="tidying a table's folder"), at_launch():  # A later job tries again.
            yield
