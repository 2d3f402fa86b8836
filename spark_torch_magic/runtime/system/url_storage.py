"""A `Storage` at a URL, through fsspec."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from pathlib import Path

import fsspec

from . import log
from .storage import Fill, Storage, StoreUnavailable

_BLOCK_BYTES = 16 << 20


class UrlStorage(Storage):
    """A folder in S3, GCS, Azure, HDFS or whatever else fsspec has a driver for."""

    def __init__(self, url: str) -> None:
        self.location = url
        with self._translating():
            self._files, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            raise StoreUnavailable(f"{self.location} did not answer ({log.describe(error)})") from None

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")

    def list(self, folder: str = "") -> dict[str, int | None]:
        with contextlib.suppress(FileNotFoundError), self._translating():
            entries = self._files.ls(self._path(folder), detail=True)
            return {
                posixpath.basename(each["name"].rstrip("/")): each["size"] if each["type"] == "file" else None
                for each in entries
            }
        return {}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with self._translating():
            return bytes(self._files.cat_file(self._path(name), start=start or None, end=stop))

    def write(self, name: str, fill: Fill) -> None:
        with self._translating():
            file = self._files.open(self._path(name), "wb", block_size=_BLOCK_BYTES, autocommit=False)
            try:
                fill(file)
                file.close()
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard()
                file.closed = True
                raise
            file.commit()

    def fetch(self, name: str, target: Path) -> None:
        with self._translating():
            self._files.get_file(self._path(name), str(target))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._translating():
            self._files.rm(self._path(name), recursive=True)
