"""Writes a file for the ranks as pieces, and stores only those that the kernel's cache lacks."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import tempfile
from typing import Any

from ...runtime.system import all_cores
from ...runtime.system.pieced_files import PAGE_BYTES, RECIPE_HEADER, Recipe, StoredPiece, map_file
from ...settings import Settings
from . import segments

_LARGE_BYTES = 1 << 20
_LEAST_PIECE_BYTES = 1 << 16
_SEGMENTS_IN_A_FULL_CACHE = 8  # Eviction takes whole segments, so none that is cached should be most of the cache.
_MOST_REUSED_SEGMENTS = 32  # Their descriptors, and those of the new ones, must fit in one message.
_LONGEST_LEAD = 16  # The furthest into a page that a block which the pickler has aligned can start.


def content_hash(data: Any) -> str:
    """Hash these bytes. torch's version counter would miss a write through `.numpy()` or `.data`."""
    import xxhash  # Only large values need it.

    return str(xxhash.xxh3_128_hexdigest(data))


class OutgoingFile:
    """An unnamed temporary file for the ranks, such as a payload. Call `write` and `cut`, and at the end `flush`.

    Large data goes to the cache as pieces, and the file itself then holds only a recipe: see `pieced_files`. With no
    settings, or if it is small, it is a plain file. With `only_measures`, it counts the bytes that it could reuse, and
    stores nothing.
    """

    def __init__(self, settings: Settings | None = None, *, only_measures: bool = False) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = self.reused = 0
        self.pieces: dict[str, StoredPiece] = {}
        self._settings = settings
        self._only_measures = only_measures
        self._recipe: Recipe = []
        self._pending = bytearray()
        self._suspended: bytes | None = None
        self._known: dict[str, segments.Segment] | None = None
        self._sources: list[segments.Segment] = []
        self._new_segments: list[segments.Segment] = []

    @classmethod
    def received(cls, descriptors: list[int], size: int, reused: int, pieces: dict[str, StoredPiece]) -> OutgoingFile:
        """Take over a finished file from another process, given its `descriptors`."""
        (new := cls()).file.close()
        new.file, new.size, new.reused, new.pieces = open(descriptors[0], "r+b"), size, reused, pieces  # noqa: SIM115
        new._sources = [segments.Segment(each) for each in descriptors[1:]]
        return new

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        if self._settings is None:
            self.file.write(view)
        elif len(view) < _LARGE_BYTES:
            self._pending += view
            if len(self._pending) >= all_cores.PIECE_BYTES:
                whole, self._pending = self._pending, self._pending[all_cores.PIECE_BYTES :]
                self._store([memoryview(whole)[: all_cores.PIECE_BYTES]])
        else:
            # Only a piece that starts on a page can be mapped, and a block may start a few bytes into one.
            head = -self.size % PAGE_BYTES if self.size % PAGE_BYTES < _LONGEST_LEAD else 0
            self._pending += view[:head]
            self.cut()
            self._store(all_cores.split(view[head:]))
        self.size += len(view)

    def cut(self) -> None:
        """Start a new piece, so that a change before this point does not move the boundaries after it."""
        pending, self._pending = self._pending, bytearray()
        if len(pending) >= _LEAST_PIECE_BYTES and self.size >= _LARGE_BYTES:
            self._store([memoryview(pending)])
        elif pending:
            self._recipe.append(bytes(pending))

    def flush(self) -> None:
        if self._settings is not None:
            self.cut()
            for segment in self._new_segments:
                segment.mark_complete()
            if self._sources and not self._only_measures:
                limit = self._settings.max_cache_bytes if self._settings.warm_for else 0
                segments.keep(self._sources, limit, self._settings.warm_idle_timeout)
            plain = (each for each in self._recipe if isinstance(each, bytes))
            self.file.writelines([RECIPE_HEADER, pickle.dumps(self._recipe)] if self.pieces else plain)
            self._settings, self._recipe, self._known = None, [], None
        self.file.flush()

    @property
    def descriptors(self) -> list[int]:
        """The file's own descriptor, followed by those of the segments that hold its pieces."""
        return [self.file.fileno(), *(each.descriptor for each in self._sources)]

    @property
    def is_intact(self) -> bool:
        return all(each.is_intact for each in self._sources)

    def read_all(self) -> bytes:
        if not self.size:
            return b""
        with map_file(self.descriptors) as whole:
            return whole[:]

    def share(self) -> OutgoingFile:
        """Return another handle on the finished file, which stays usable after this one is closed."""
        vars(other := object.__new__(OutgoingFile)).update(vars(self))
        other.file = open(os.dup(self.file.fileno()), "r+b")  # noqa: SIM115
        return other

    def suspend(self) -> None:
        """Hold a small, finished file in memory until `resume`, so that a waiting job takes no descriptor."""
        if self._suspended is None and (size := os.fstat(self.file.fileno()).st_size) < _LARGE_BYTES:
            self._suspended = os.pread(self.file.fileno(), size, 0)
            self.file.close()

    def resume(self) -> None:
        if self._suspended is not None:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self.file.write(self._suspended)
            self.file.flush()
            self._suspended = None

    def close(self) -> None:
        self._sources, self._new_segments, self._known, self.pieces = [], [], None, {}
        self._suspended = None
        with contextlib.suppress(OSError):  # On a full disk, its buffer cannot be flushed.
            self.file.close()

    def _store(self, views: list[memoryview]) -> None:
        known = self._known = segments.by_piece() if self._known is None else self._known
        for name, view in zip(all_cores.map_over(content_hash, views), views, strict=True):
            if name in known and known[name] not in self._sources and len(self._sources) >= _MOST_REUSED_SEGMENTS:
                del known[name]
            if name in known and known[name] not in self._new_segments:
                self.reused += len(view)
            if self._only_measures:
                continue
            if name not in known:
                offset = (new := self._segment_for(len(view))).append(view)
                # If another thread changed the data meanwhile, the hash is wrong, and later jobs must not find it.
                name = name if content_hash(view) == name else secrets.token_hex(16)
                new.offsets[name], known[name] = offset, new
            if (segment := known[name]) not in self._sources:
                self._sources.append(segment)
            self.pieces[name] = StoredPiece(name, len(view), self._sources.index(segment), segment.offsets[name])
            self._recipe.append(self.pieces[name])

    def _segment_for(self, size: int) -> segments.Segment:
        """Return the segment to add a piece to. The last one takes all that is more than the cache can hold."""
        assert self._settings is not None
        new, limit = self._new_segments, self._settings.max_cache_bytes
        is_full = bool(new) and new[-1].size + size > limit // _SEGMENTS_IN_A_FULL_CACHE
        if not new or (is_full and sum(each.size for each in new[:-1]) < limit):
            new.append(segments.Segment())
        return new[-1]
