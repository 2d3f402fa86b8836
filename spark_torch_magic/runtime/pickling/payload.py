"""Named Python values in a file: the notebook's variables on the way out, results on the way back.

Format 2: a header line; one pickle of `(name, value)` after another, all sharing a memo, so two names for one object
stay one object; blocks of memory, the large ones on page boundaries; a JSON index; the index's length.
A saved script has its own copy of this code, so none ever meets a payload of another format.
"""

from __future__ import annotations

import io
import itertools
import json
import mmap
import os
import pickle
import struct
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import cloudpickle

from ..system import all_cores
from ..system.pieced_files import PAGE_BYTES
from . import arrays, compiled, helpers, memory, reducers, tensors
from .context import Context, Piece, loading
from .manifest import SHARED

__all__ = ["Context", "TooLarge", "Unsendable", "Writer", "dumps", "is_definition", "load", "load_mapped", "loads"]

HEADER = b"spark_torch_magic payload 2\n"
_PYTHON = "{}.{}".format(*sys.version_info)
_INDEX_LENGTH = struct.Struct("<Q")
_LARGE_BYTES = 1 << 20


def _namespace() -> dict[str, Any] | None:
    return loading.get()[0].namespace


def _original(index: int) -> Any:
    return loading.get()[0].originals[index]


class _NamespaceReference:
    """Is pickled in place of the notebook's globals, and loaded as the other side's namespace."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, ()


class Unsendable(pickle.PicklingError):
    """A value cannot be pickled. `culprit` is the part of it that is at fault."""

    def __init__(self, culprit: object, reason: str) -> None:
        super().__init__(reason)
        self.culprit = culprit


class TooLarge(Exception):
    """A value is over the limit that it was added with."""


class Sink(Protocol):
    """What a payload is written to."""

    def write(self, data: Any, /) -> object: ...


class _CountingFile:
    """Counts what is written, and stops at a limit. With no file, it only counts."""

    def __init__(self, file: Sink | None) -> None:
        self._file = file
        self.size = 0
        self.limit = float("inf")
        self.failure: OSError | None = None

    def cut(self) -> None:
        """Tell a file that is cached in pieces that a new piece may start here."""
        if cut := getattr(self._file, "cut", None):
            cut()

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

    sends_parameter_gradients = True
    keeps_shared_attributes = True

    def __init__(self, file: Sink | None, context: Context) -> None:
        self._file = _CountingFile(file)
        self._only_measures = file is None
        self._shares_files = context.shares_files
        self._ledger = memory.SpanTable(context)
        self._lazily_copied: dict[int, Any] = {}
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}
        self._buffers: list[memoryview] = []
        # The callback must not refer to `self`: a cycle would keep the user's tensors alive.
        super().__init__(self._file, protocol=5, buffer_callback=_buffer_collector(self._buffers))
        self._count = 0
        self._latest: object = None
        self._original_index = {id(item): index for index, item in enumerate(context.originals)}
        if context.namespace is not None:
            self.globals_ref[id(context.namespace)] = _NamespaceReference()
        self._file.write(HEADER)

    def add(self, name: str, value: object, limit: float = float("inf")) -> int:
        """Add a value, and return the bytes that it takes. Raises Unsendable, TooLarge or the disk's OSError."""
        start, first_buffer, noted = self._file.size, len(self._buffers), self._ledger.needed
        self._file.cut()
        self._ledger.limit = limit
        self._file.limit, self._latest = start + limit, value
        try:
            self.dump((name, value))
        except (TooLarge, Unsendable):
            raise
        except Exception as error:
            if error is self._file.failure:
                raise
            raise Unsendable(self._latest, str(error) or type(error).__name__) from error
        size = self._file.size - start + self._ledger.needed - noted
        size += sum(len(buffer) for buffer in self._buffers[first_buffer:])
        if size > limit:
            raise TooLarge
        self._file.limit = float("inf")
        self._count += 1
        return size

    def refer_to(self, stand_ins: Sequence[tuple[object, object]]) -> None:
        """From now on, write a reference in place of each pair's first object. The other side loads the second.

        This works through pickle's memo, which unlike `reducer_override` also covers lists and dicts.
        """
        written = self._memo_copy() if stand_ins else {}
        if fresh := [pair for pair in stand_ins if id(pair[0]) not in written]:
            self.add(SHARED, [stand_in for _, stand_in in fresh])
            memo = self._memo_copy()
            memo.update({id(item): (memo.pop(id(stand_in))[0], item) for item, stand_in in fresh})
            self.memo = memo  # `written` keeps the old one's objects alive, for the reason in `finish`.

    def _memo_copy(self) -> dict[int, tuple[int, object]]:
        copy: dict[int, tuple[int, object]] = self.memo.copy()
        return copy

    def finish(self) -> None:
        """Write the blocks of memory and the index, after the last value."""
        blocks: list[tuple[int, int, bool]] = []
        pieces = {}
        # The order does not depend on addresses, and small blocks stay together, so that a rerun can reuse cached
        # pieces.
        found = [] if self._only_measures else list(self._ledger.blocks())
        found.sort(key=lambda block: (block.span.needed >= _LARGE_BYTES, min(block.members)))
        if self._ledger.needed >= _LARGE_BYTES:
            self._start_page()
        for lead, span, members in found:
            plain = span.pack() if span.pack else span
            start = self._write_block(lead, memory.at(plain.start, plain.size))
            pieces.update({number: (len(blocks), offset, plain is not span) for number, offset in members})
            blocks.append((start, lead + plain.size, span.is_storage))
        index = {
            "python": _PYTHON,
            "values": self._count,
            "buffers": [(self._write_block(0, buffer), len(buffer), False) for buffer in self._buffers],
            "blocks": blocks,
            "pieces": [pieces[number] for number in sorted(pieces)],
        }
        text = json.dumps(index).encode()
        self._file.cut()
        self._file.write(text + _INDEX_LENGTH.pack(len(text)))
        for holder in (self._buffers, self._ledger.spans, self._lazily_copied, self._cells):
            holder.clear()
        # This drops the memo. `clear_memo` leaves freed objects in it meanwhile, which crashes a garbage collection.
        super().__init__(self._file)

    def _write_block(self, lead: int, data: memoryview) -> int:
        if lead + len(data) >= _LARGE_BYTES:
            self._start_page()
        start = self._file.size
        if lead:
            self._file.write(bytes(lead))
        self._file.write(data)
        return start

    def _start_page(self) -> None:
        self._file.cut()
        self._file.write(bytes(-self._file.size % PAGE_BYTES))
        self._file.cut()

    def reducer_override(self, item: Any) -> Any:
        self._latest = item
        if plain := tensors.reduce_plain(item, self._ledger):
            return plain
        if (index := self._original_index.get(id(item))) is not None:
            return _original, (index,)
        if shared := arrays.lazily_copied(item):
            if item.ndim == 1:  # A column can hold the very array of its frame, which pickle would keep as one.
                return reducers.itself, (item.copy(deep=True),)
            self._lazily_copied.update({id(array): array for array in shared})
        return (
            tensors.reduce_storage(item, self._ledger)
            or arrays.reduce_array(item, self._ledger, can_overlap=id(item) not in self._lazily_copied)
            or reducers.reduce(item)
            or tensors.reduce_with_gradient(item, of_parameters=self.sends_parameter_gradients)
            or compiled.reduce(item)
            or helpers.reduce(item, self._shares_files)
            or (
                self.keeps_shared_attributes
                and type(item) not in self.dispatch_table
                and reducers.reduce_shared_attributes(item)
            )
            or self._reduce_by_cloudpickle(item)
        )

    def _reduce_by_cloudpickle(self, item: Any) -> Any:
        reduced = super().reducer_override(item)
        if (
            type(item) is not types.FunctionType
            or not item.__closure__
            or reduced is NotImplemented
            or len(reduced) < 3
        ):
            return reduced
        # cloudpickle gives each function new cells, so two closures over one `nonlocal` would no longer share it.
        make, (*arguments, blanks), *rest = reduced
        pairs = zip(item.__closure__, blanks, strict=True)
        return (
            make,
            (*arguments, tuple(self._cells.setdefault(id(cell), (cell, blank))[1] for cell, blank in pairs)),
            *rest,
        )


def _buffer_collector(buffers: list[memoryview]) -> Any:
    """Return a `buffer_callback` for pickle that takes large buffers out of the stream, and into `buffers`."""

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < _LARGE_BYTES:
            return True
        buffers.append(raw)
        return False

    return keep_in_band


def _read_index(file: Any, context: Context) -> dict[str, Any]:
    file.seek(0)
    if (header := file.read(len(HEADER))) != HEADER:
        raise ValueError(f"Not a payload that this version reads: it starts with {header!r}.")
    file.seek(-_INDEX_LENGTH.size, io.SEEK_END)
    (length,) = _INDEX_LENGTH.unpack(file.read(_INDEX_LENGTH.size))
    file.seek(-_INDEX_LENGTH.size - length, io.SEEK_END)
    index: dict[str, Any] = json.loads(file.read(length))
    if index["python"] != _PYTHON and context.is_code_wanted:
        raise ValueError(f"These variables hold Python {index['python']} code, and this is {_PYTHON}. Use the former.")
    return index


def _unpickle(file: Any, fetch: Callable[[int, int, bool], Any], context: Context) -> Iterator[tuple[str, Any]]:
    """Yield each name and value. `fetch(start, size, is_storage)` returns the memory of a block."""
    index = _read_index(file, context)
    buffers, blocks = ([fetch(*extent) for extent in index[kind]] for kind in ("buffers", "blocks"))
    pieces = [Piece(blocks[block], offset, is_packed) for block, offset, is_packed in index["pieces"]]
    file.seek(len(HEADER))
    unpickler = pickle.Unpickler(file, buffers=buffers)
    for _ in range(index["values"]):
        token = loading.set((context, pieces))
        try:
            entry = unpickler.load()
        finally:
            loading.reset(token)
        yield entry


def _allocate(size: int, is_storage: bool) -> tuple[Any, Any]:
    """Return an owner of new memory, and that memory as a writable buffer."""
    return tensors.allocate_storage(size) if is_storage else (bytearray(size),) * 2


def load_mapped(mapping: mmap.mmap, context: Context) -> Iterator[tuple[str, Any]]:
    """Load each name and value, leaving large blocks in a private mapping.

    A node's ranks share those until one of them writes to a page.
    """
    whole = memoryview(mapping)

    def fetch(start: int, size: int, is_storage: bool) -> Any:
        if size >= _LARGE_BYTES:
            return whole[start : start + size]
        owner, target = _allocate(size, is_storage)
        target[:] = whole[start : start + size]
        return owner

    return _unpickle(mapping, fetch, context)


def load(file: io.BufferedIOBase, context: Context) -> Iterator[tuple[str, Any]]:
    """Load each name and value, reading blocks straight into the memory that the values will own."""

    def fetch(start: int, size: int, is_storage: bool) -> Any:
        owner, target = _allocate(size, is_storage)
        if size > all_cores.PIECE_BYTES and not isinstance(file, io.BytesIO):
            places = list(zip(all_cores.split(memoryview(target)), itertools.count(start, all_cores.PIECE_BYTES)))
            all_cores.map_over(lambda place: os.preadv(file.fileno(), place[:1], place[1]), places)
        else:
            file.seek(start)
            file.readinto(target)
        return owner

    return _unpickle(file, fetch, context)


def dumps(value: object, context: Context, limit: float = float("inf")) -> bytes:
    file = io.BytesIO()
    writer = Writer(file, context)
    writer.add("", value, limit)
    writer.finish()
    return file.getvalue()


def loads(data: bytes, context: Context) -> Any:
    return next(load(io.BytesIO(data), context))[1]


def is_definition(item: object) -> bool:
    """Whether an object is a class or a function."""
    # Not isinstance: proxies and mocks lie about their class.
    return issubclass(type(item), type) or type(item) is types.FunctionType
