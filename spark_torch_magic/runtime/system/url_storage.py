"""A `Storage` at a URL, through fsspec."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import posixpath
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import log, url_drivers
from .storage import Fill, Result, Storage, StoreUnavailable, is_hurried
from .urls import checked_url

_BLOCK_BYTES, _PIECE_BYTES = 10 << 20, 1 << 20  # S3 takes 10,000 blocks for a file.
# How long one call on a driver may take: this long, plus the time for its bytes on a very slow line.
_PATIENCE, _HURRIED_PATIENCE, _TIDYING_PATIENCE, _LONGEST_PATIENCE = 30.0, 5.0, 1.0, 600.0
_SLOWEST_BYTES_PER_SECOND, _HURRIED_BYTES_PER_SECOND = 250_000, 2_000_000
_LOOK_INTERVAL = 0.05
_RANGE_PAST_THE_END = 416
_STAMP_KEYS = ("ETag", "generation", "etag", "mtime")  # Of s3fs, gcsfs, adlfs, and the others.


class UrlStorage(Storage):
    """A folder in S3, GCS, Azure, HDFS or whatever else fsspec has a driver for. Any thread or fork may use it.

    It keeps the credentials that it was opened with, until the store refuses them. It never calls fsspec's `exists`,
    `isdir`, `find` or `rm`, which take an outage for a missing file, or a name for a glob.
    """

    def __init__(self, url: str) -> None:
        try:
            self.location = checked_url(url)
        except OSError as problem:
            raise OSError(f"The folder {problem}") from None
        self._drivers: dict[int, url_drivers.Driver] = {}  # By process. A fork must neither use nor close its parent's.
        self._leftovers: list[tuple[int, Callable[[], object]]] = []  # Each removes what a process's failed write left.
        self._connect()

    def list(self, folder: str = "") -> dict[str, int | None]:
        entries = self._entries(self._path(folder))
        return {
            posixpath.basename(name): each["size"] if each["type"] == "file" else None
            for each in entries
            if (name := each["name"].rstrip("/")).lstrip("/") != self._path(folder).lstrip("/")  # A folder's marker.
        }

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        driver, path = self._connect(), self._path(name)
        size = (self.stamp(name)[0] if stop is None else stop) - start

        def read() -> bytes:
            if not driver.publishes_on_close:  # The `cat_file` of pyarrow's drivers cannot take every range.
                with driver.files.open(path, "rb") as file:
                    file.seek(min(start, file.seek(0, os.SEEK_END)))
                    return bytes(file.read(size))
            try:
                return bytes(driver.files.cat_file(path, start=start, end=start + size))
            except Exception as error:
                if _RANGE_PAST_THE_END in url_drivers.statuses(error):
                    return b""
                raise

        return self._call(read, missing=name, size=size) if size > 0 else b""

    def stamp(self, name: str) -> tuple[int, str]:
        files, path = self._connect().files, self._path(name)
        found = self._call(lambda: files.info(path), missing=name)
        return int(found["size"] or 0), str(next(filter(None, map(found.get, _STAMP_KEYS)), ""))

    def fetch(self, name: str, target: Path) -> None:
        size, _ = self.stamp(name)
        try:
            with target.open("wb") as copy:
                for start in range(0, size, _BLOCK_BYTES):
                    copy.write(self.read(name, start, min(start + _BLOCK_BYTES, size)))
                if copy.tell() != size:
                    raise StoreUnavailable(f"{self.location}/{name} was cut short as it was read.")
        except BaseException:
            target.unlink(missing_ok=True)
            raise

    def write(self, name: str, fill: Fill) -> None:
        driver, path = self._connect(), self._path(name)
        files, folder = driver.files, posixpath.dirname(path)
        draft = path if driver.publishes_on_close else f"{folder}/.{os.urandom(8).hex()}.stm.partial"
        if driver.has_folders:
            self._call(lambda: files.makedirs(folder, exist_ok=True))
        file = self._call(lambda: files.open(draft, "wb", block_size=_BLOCK_BYTES))
        upload = _Upload(lambda piece: self._call(lambda: file.write(piece), size=_BLOCK_BYTES))
        try:
            upload.fill_with(fill)
            self._call(file.close, size=upload.tell())
            if draft != path:
                self._call(lambda: files.mv(draft, path), size=upload.tell())
        except BaseException:
            if draft == path:
                file.closed, file.buffer = True, None  # Otherwise Python's collector would close, and so publish, it.
            undo = file.discard if draft == path else functools.partial(_remove_draft, files, file, draft)
            self._leftovers.append((os.getpid(), undo))
            raise
        finally:
            self._remove_leftovers()

    def copy(self, name: str, target: str) -> None:
        if not (driver := self._connect()).publishes_on_close:
            return super().copy(name, target)
        paths = self._path(name), self._path(target)
        self._call(lambda: driver.files.cp_file(*paths), missing=name, size=self.stamp(name)[0])  # Inside the store.
        return None

    def remove(self, name: str) -> None:
        files, path = self._connect().files, self._path(name)
        with contextlib.suppress(FileNotFoundError):
            self._remove(path, self._call(lambda: files.info(path), missing=name)["type"])

    def _remove(self, path: str, kind: str) -> None:
        driver = self._connect()
        if kind == "directory":
            for each in self._entries(path):
                if each["type"] != "directory" or each["name"].strip("/") != path.strip("/"):
                    self._remove(each["name"], each["type"])
        if kind != "directory" or not driver.publishes_on_close:
            remove = driver.files.rmdir if kind == "directory" else driver.files.rm_file
            with contextlib.suppress(FileNotFoundError):
                self._call(lambda: remove(path), missing=path)

    def _remove_leftovers(self) -> None:
        """Discard the failed writes. In an outage that fails too, so the next write tries again."""
        for _ in range(len(self._leftovers)):
            with contextlib.suppress(IndexError), log.ignoring(OSError, doing="discarding an upload"):
                pid, undo = leftover = self._leftovers.pop()
                try:
                    if pid == os.getpid():
                        self._call(undo, patience=_TIDYING_PATIENCE)
                except StoreUnavailable:
                    self._leftovers.append(leftover)
                    return

    def _entries(self, path: str) -> Any:
        files = self._connect().files

        def entries() -> Any:
            try:
                return files.ls(path, detail=True)
            except FileNotFoundError as error:
                if url_drivers.statuses(error) or "NO_SUCH_BUCKET" in str(error.__context__):
                    raise  # The request itself failed. An empty prefix is no error to a store.
                return []

        return self._call(entries)

    def _path(self, name: str) -> str:
        return posixpath.join(self._connect().root, name).rstrip("/") or "/"

    def _connect(self) -> url_drivers.Driver:
        if (driver := self._drivers.get(os.getpid())) is None:
            # Imports, a JVM or a search for credentials are slow even when the store is well.
            driver = self._call(lambda: url_drivers.connect(self.location), patience=2 * _PATIENCE)
            self._drivers[os.getpid()] = driver
        return driver

    def _call(self, action: Callable[[], Result], *, missing: str = "", size: int = 0, patience: float = 0) -> Result:
        """Call a driver on a thread that can be left behind, since not all have timeouts, and none can be interrupted.

        `missing` is the name of the file, if it need not exist. `size` is how many bytes the call may have to move.
        """
        outcome: dict[str, Any] = {}
        done = threading.Event()

        def work() -> None:
            try:
                outcome["result"] = action()
            except BaseException as error:
                outcome["error"] = error
            done.set()

        try:
            threading.Thread(target=work, name="store", daemon=True).start()
        except RuntimeError:  # Python is exiting.
            work()
        limit = patience or min(_PATIENCE + size / _SLOWEST_BYTES_PER_SECOND, _LONGEST_PATIENCE)
        hurried_limit = patience or min(_HURRIED_PATIENCE + size / _HURRIED_BYTES_PER_SECOND, 2 * _PATIENCE)
        began = time.monotonic()
        while not done.wait(_LOOK_INTERVAL):
            silence = time.monotonic() - began
            if silence > limit or (silence > hurried_limit and is_hurried(silence)):
                raise StoreUnavailable(f"The store of {self.location} is unavailable (it did not answer in time).")
        if "error" not in outcome:
            return outcome["result"]  # type: ignore[no-any-return]
        error = url_drivers.explain(outcome.pop("error"), self.location, missing, may_be_missing=bool(missing))
        if isinstance(error, PermissionError):
            self._drivers.pop(os.getpid(), None)
        raise error from None


class _Upload(io.RawIOBase):
    """Passes what `fill` writes to a driver in small pieces, since drivers copy all that they are given."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._position = 0
        self._failure: BaseException | None = None

    def fill_with(self, fill: Fill) -> None:
        stream = io.BufferedWriter(self, _PIECE_BYTES)
        try:
            fill(stream)
            stream.close()
        except Exception:
            if self._failure is None:
                raise
        finally:
            self.close()
        if self._failure is not None:  # `fill` may have put an error of its own in its place, as torch.save does.
            raise self._failure from None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        if self._failure is not None:
            raise self._failure
        piece = bytes(data[: _PIECE_BYTES - self._position % _PIECE_BYTES])  # Some stores need blocks of one size.
        try:
            self._send(piece)
        except BaseException as error:
            self._failure = error
            raise
        self._position += len(piece)
        return len(piece)


def _remove_draft(files: Any, file: Any, draft: str) -> None:
    with contextlib.suppress(Exception):  # It has failed already.
        file.close()
    files.rm_file(draft)
