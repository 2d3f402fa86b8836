"""Reads and writes the files under one folder, which is on this machine or at a URL. Every failure is an OSError."""

from __future__ import annotations

import abc
import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TypeVar

from . import log
from .urls import tidy_url

Result = TypeVar("Result")
Fill = Callable[[IO[bytes]], object]
_PARTIAL = re.compile(r"\.checkpoint-(\d{1,9})-\w+\.stm-v1\.partial")
_FIRST_PAUSE, _LONGEST_PAUSE, _LOOK_INTERVAL = 0.25, 5.0, 0.05
OUTAGE_PATIENCE = 600.0  # How long saving or loading a checkpoint waits for a store.
_LAUNCH_PATIENCE = 10.0
_hurry: ContextVar[Callable[[float], bool]] = ContextVar("hurry", default=lambda _: False)


class StoreUnavailable(OSError):
    """A remote store has failed in a way that may pass, so the call is worth making again."""


class Storage(abc.ABC):
    """A folder of files. Names are relative to it, with "/" between their parts."""

    location: str  # An absolute path, or a URL.

    @abc.abstractmethod
    def list(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file in a folder, and None for each subfolder. A missing subfolder is empty."""

    @abc.abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes: ...

    @abc.abstractmethod
    def write(self, name: str, fill: Fill) -> None:
        """Write a file with `fill`, and make its subfolder. The file appears whole, or not at all."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, or a subfolder with all that is in it. It need not exist."""

    def stamp(self, name: str) -> tuple[int, str]:
        """A file's size, and a text that changes whenever the file is written."""
        raise NotImplementedError

    def store(self, name: str, source: Path) -> None:
        """Write a copy of a local file, which nobody may change afterwards."""
        with source.open("rb") as file:
            self.write(name, lambda target: shutil.copyfileobj(file, target, 1 << 20))

    def copy(self, name: str, target: str) -> None:
        """Copy a file that fits in memory to another name. Nobody may change either afterwards."""
        self.write(target, lambda file: file.write(self.read(name)))

    @abc.abstractmethod
    def fetch(self, name: str, target: Path) -> None:
        """Copy a file to a new local one, which nobody may change afterwards."""


class LocalStorage(Storage):
    """A folder that exists on this machine. It is never made again here: it may be a mount that has gone."""

    def __init__(self, path: str) -> None:
        self.location, self.path = path, Path(path)

    def list(self, folder: str = "") -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        with contextlib.suppress(*[FileNotFoundError] * bool(folder)), os.scandir(self.path / folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return sizes

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(None if stop is None else stop - start)

    def stamp(self, name: str) -> tuple[int, str]:
        status = (self.path / name).stat()
        return status.st_size, str(status.st_mtime_ns)

    def write(self, name: str, fill: Fill) -> None:
        def make(partial: Path) -> None:
            with partial.open("wb") as file:
                fill(file)

        self._publish(name, make)

    def store(self, name: str, source: Path) -> None:
        self._publish(name, lambda partial: link_or_copy(source, partial))

    def copy(self, name: str, target: str) -> None:
        self.store(target, self.path / name)

    def fetch(self, name: str, target: Path) -> None:
        link_or_copy(self.path / name, target)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if (path := self.path / name).is_dir() else path.unlink()

    def _publish(self, name: str, make: Callable[[Path], None]) -> None:
        for folder in reversed(Path(name).parents[:-1]):
            (self.path / folder).mkdir(exist_ok=True)
        target = self.path / name
        # Anybody may probe, from any host, so the folder's writer must not take a probe's file for a dead writer's.
        kind = "probe" if name.startswith(".probe-") else "checkpoint"
        partial = target.with_name(f".{kind}-{os.getpid()}-{os.urandom(4).hex()}.stm-v1.partial")
        try:
            make(partial)
            _sync(partial)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)
        with log.ignoring(OSError, doing="syncing a folder"):  # Not every file system can.
            _sync(target.parent)

    def remove_abandoned(self) -> None:
        """Delete the partial files of writers that have died. Only the folder's one writer may call this."""
        for file in self.path.iterdir():
            if match := _PARTIAL.fullmatch(file.name):
                try:
                    os.kill(int(match[1]), 0)
                except ProcessLookupError:
                    file.unlink(missing_ok=True)
                except PermissionError:
                    pass


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_url(location: str) -> bool:
    return re.match(r"\s*[A-Za-z][\w+.-]+://", location) is not None


def locate(given: str) -> str:
    """A URL in its one spelling, and a path as an absolute one."""
    return tidy_url(given) if is_url(given) else str(Path(given).expanduser().absolute())


def open_storage(location: str) -> Storage:
    """Open a URL, or a path on this machine."""
    if is_url(location):
        from .url_storage import UrlStorage  # It imports this module.

        return UrlStorage(location)
    return LocalStorage(locate(location))


def prove_writable(storage: Storage, look: Callable[[str], object] | None = None) -> None:
    """Write a small file, read it back with `look` or the storage itself, and delete it."""
    name = f".probe-{os.urandom(8).hex()}.stm"
    storage.write(name, lambda file: file.write(b"probe"))
    try:
        (look or storage.read)(name)
    finally:
        storage.remove(name)


def explain_refusal(error: OSError) -> str:
    """Why a folder failed its first use, with the remedy."""
    if isinstance(error, StoreUnavailable):
        return f"{error} Check the endpoint and the network, and run this again."
    return f"{error.strerror}. Choose another folder." if error.strerror else str(error)


@contextlib.contextmanager
def hurrying(when: Callable[[float], bool]) -> Iterator[None]:
    """Have this thread wait only a few seconds for a silent store, once `when` is true of the silence's length."""
    token = _hurry.set(when)
    try:
        yield
    finally:
        _hurry.reset(token)


def at_launch() -> contextlib.AbstractContextManager[None]:
    """Hurry soon, since the user is waiting, and some drivers try a dead endpoint for minutes."""
    deadline = time.monotonic() + _LAUNCH_PATIENCE
    return hurrying(lambda _: time.monotonic() > deadline)


def is_hurried(silence: float) -> bool:
    return _hurry.get()(silence)


def retrying(
    action: Callable[[], Result],
    notify: Callable[[str], None],
    gives_up: Callable[[float], bool],
    comfort: str = "Earlier checkpoints are untouched.",
) -> Result:
    """Call `action` again while the store is unavailable, until `gives_up`, which gets the seconds so far, is true."""
    began, pause = time.monotonic(), _FIRST_PAUSE
    while True:
        try:
            with hurrying(gives_up):
                return action()
        except StoreUnavailable as error:
            if pause == _FIRST_PAUSE:
                notify(f"{str(error).rstrip('.')}. Trying again. {comfort}".rstrip())
            retry_at, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
            while time.monotonic() < retry_at:
                if gives_up(time.monotonic() - began):
                    raise
                time.sleep(_LOOK_INTERVAL)
