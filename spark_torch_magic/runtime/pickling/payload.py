"""Named Python values in a file: the notebook's variables on the way out, results on the way back.

Format 1: a header line; one pickle of `(name, value)` after another, all sharing a memo, so two names for
one object stay one object; large buffers, each on a page boundary; a JSON index; the index's length.
"""

from __future__ import annotations

import contextvars
import io
import json
import mmap
import pickle
import struct
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle

from . import reducers, tensors

HEADER = b"spark_torch_magic payload 1\n"
_PYTHON = "{}.{}".format(*sys.version_info)
_PAGE = 4096
_INDEX_LENGTH = struct.Struct("<Q")
_OUT_OF_BAND_BYTES = 1 << 20


@dataclass(frozen=True)
class Context:
    """What both sides have already, and so travels by reference."""

    # Functions whose globals are this dict get the other side's, so that all code shares one namespace.
    namespace: dict[str, Any] | None = None
    # Notebook classes and functions. Loading a copy of a class would overwrite the original's methods.
    originals: Sequence[Any] = ()
    device: str = "cpu"


_loading: contextvars.ContextVar[Context] = contextvars.ContextVar("loading")


def _namespace() -> dict[str, Any] | None:
    return _loading.get().namespace


def _original(index: int) -> Any:
    return _loading.get().originals[index]


def _storage(data: Any, was_on_gpu: bool) -> Any:
    return tensors.rebuild_storage(data, _loading.get().device if was_on_gpu else "cpu")


class _NamespaceReference:
    """Stands for the notebook's globals, and is loaded as the other side's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, ()


class Unsendable(pickle.PicklingError):
    """A value cannot be pickled. `culprit` is the part of it that is at fault."""

    def __init__(self, culprit: object, reason: str) -> None:
        super().__init__(reason)
        self.culprit = culprit


class TooLarge(Exception):
    """A value is over the limit that it was added with."""


class _CountingFile:
    """Counts what is written, and stops at a limit. With no file, it only counts."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self.size = 0
        self.limit = float("inf")
        self.failure: OSError | None = None

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > self.limit:
            raise TooLarge
        if self._file is not None:
            try:
                self._file.write(data)
            except OSError as error:
                self.failure = error
                raise


class Writer(cloudpickle.Pickler):
    """Writes a payload: call `add` for each value, then `finish`. With no file, it only measures."""

    def __init__(self, file: IO[bytes] | None, context: Context) -> None:
        self._file = _CountingFile(file)
        self._buffers: list[memoryview] = []
        # The callback must not refer to `self`: a cycle would keep the user's tensors alive.
        super().__init__(self._file, protocol=5, buffer_callback=_collector(self._buffers))
        self._count = 0
        self._latest: object = None
        self._original_index = {id(item): index for index, item in enumerate(context.originals)}
        if context.namespace is not None:
            self.globals_ref[id(context.namespace)] = _NamespaceReference()
        self._file.write(HEADER)

    def add(self, name: str, value: object, limit: float = float("inf")) -> int:
        """Add a value, and return the bytes that it takes. Raises Unsendable, TooLarge or the disk's OSError."""
        start, first_buffer = self._file.size, len(self._buffers)
        self._file.limit, self._latest = start + limit, value
        try:
            self.dump((name, value))
        except (TooLarge, Unsendable):
            raise
        except Exception as error:
            if error is self._file.failure:
                raise
            raise Unsendable(self._latest, str(error) or type(error).__name__) from error
        size = self._file.size - start + sum(len(buffer) for buffer in self._buffers[first_buffer:])
        if size > limit:
            raise TooLarge
        self._file.limit = float("inf")
        self._count += 1
        return size

    def finish(self) -> None:
        extents = []
        for buffer in self._buffers:
            self._file.write(bytes(-self._file.size % _PAGE))
            extents.append((self._file.size, len(buffer), isinstance(buffer.obj, tensors.StorageBytes)))
            self._file.write(buffer)
        index = json.dumps({"python": _PYTHON, "values": self._count, "buffers": extents}).encode()
        self._file.write(index + _INDEX_LENGTH.pack(len(index)))
        self._buffers.clear()
        self.clear_memo()

    def reducer_override(self, item: Any) -> Any:
        self._latest = item
        if (index := self._original_index.get(id(item))) is not None:
            return _original, (index,)
        if (reduced := reducers.reduce(item) or tensors.reduce_storage(item, _storage)) is not None:
            return reduced
        return super().reducer_override(item)


def _collector(buffers: list[memoryview]) -> Any:
    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < _OUT_OF_BAND_BYTES:
            return True
        buffers.append(raw)
        return False

    return keep_in_band


def _read_index(file: Any) -> dict[str, Any]:
    file.seek(0)
    if (header := file.read(len(HEADER))) != HEADER:
        raise ValueError(f"Not a payload that this version reads: it starts with {header!r}.")
    file.seek(-_INDEX_LENGTH.size, io.SEEK_END)
    (length,) = _INDEX_LENGTH.unpack(file.read(_INDEX_LENGTH.size))
    file.seek(-_INDEX_LENGTH.size - length, io.SEEK_END)
    index: dict[str, Any] = json.loads(file.read(length))
    if index["python"] != _PYTHON:
        raise ValueError(f"These variables hold Python {index['python']} code, and this is {_PYTHON}. Use the former.")
    return index


def _unpickle(file: Any, count: int, buffers: list[Any], context: Context) -> Iterator[tuple[str, Any]]:
    file.seek(len(HEADER))
    unpickler = pickle.Unpickler(file, buffers=buffers)
    for _ in range(count):
        token = _loading.set(context)
        try:
            entry = unpickler.load()
        finally:
            _loading.reset(token)
        yield entry


def load_mapped(descriptor: int, context: Context) -> Iterator[tuple[str, Any]]:
    """Load each name and value, leaving large buffers in the file.

    A node's ranks share those until one of them writes to a page.
    """
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    index, whole = _read_index(mapping), memoryview(mapping)
    buffers = [whole[start : start + size] for start, size, _ in index["buffers"]]
    return _unpickle(mapping, index["values"], buffers, context)


def load(file: io.BufferedIOBase, context: Context) -> Iterator[tuple[str, Any]]:
    """Load each name and value, reading large buffers straight into the memory that the values will own."""
    index, buffers = _read_index(file), []
    for start, size, is_storage in index["buffers"]:
        owner, memory = tensors.allocate_storage(size) if is_storage else (bytearray(size),) * 2
        file.seek(start)
        file.readinto(memory)
        buffers.append(owner)
    return _unpickle(file, index["values"], buffers, context)


def dumps(value: object, context: Context, limit: float = float("inf")) -> bytes:
    file = io.BytesIO()
    writer = Writer(file, context)
    writer.add("", value, limit)
    writer.finish()
    return file.getvalue()


def loads(data: bytes, context: Context) -> Any:
    return next(load(io.BytesIO(data), context))[1]


def is_definition(item: object) -> bool:
    # Not isinstance: proxies and mocks lie about their class.
    return issubclass(type(item), type) or type(item) is types.FunctionType
