"""What the name of an `--out-table` is on a rank."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from ...data import table_columns
from ...protocol.frame_spec import DataError
from ...protocol.table_requests import CheckTable
from ...protocol.table_spec import IN_RESUMABLE_LOOP, INLINE_LIMIT, TablePart, TableSpec
from ...system import log, storage
from ...system.sizes import format_size
from ..uplink import current, uplink

_FILE_BYTES = 64 << 20  # The rows that wait in memory for the next Parquet file.
_MOST_LOOSE_BATCHES = 256  # Each has an overhead, so this many are made into one.
_CHECK_BYTES = INLINE_LIMIT // 64


class TableWriter:
    """One rank's end of a table, for one task. Any thread may write to it."""

    def __init__(self, spec: TableSpec, *, is_open: bool = True) -> None:
        self._spec, self._is_open, self._pid = spec, is_open, os.getpid()
        self._lock = threading.Lock()
        self._part = TablePart()
        self._schema: Any = None
        self._joined: list[Any] = []
        self._loose: list[Any] = []
        self._size = self._checked_size = 0
        self._others_size: int | None = None  # As the kernel last said.
        self._storage = self._open_storage() if spec.location else None

    def write(self, columns: Any, mask: Any = None) -> None:
        """Add a batch of rows. They are copied, so the tensors may be changed afterwards.

        Args:
            columns: A dict of tensors, arrays or lists, each with an item for each row.
            mask: True for each row to keep, such as a padded batch's "_valid".
        """
        name = self._spec.name
        if os.getpid() != self._pid or not self._is_open:
            raise RuntimeError(
                f"This `{name}` is a copy, or is from a job that has ended. Write in the rank's own process, not in a "
                "DataLoader's worker, to the table that this job's --out-table gives."
            )
        try:
            if current.task.loop is not None:
                raise RuntimeError(IN_RESUMABLE_LOOP.format(name=name))
            try:
                self._add(table_columns.to_rows(columns, mask))
            except DataError as error:
                raise DataError(f"{name}.write: {error}") from None
        except Exception as error:  # A thread, or an `except` block, may hide it.
            self._part.problem = self._part.problem or f"a write failed ({log.describe(error).rstrip('.')})"
            raise

    def hand_in(self) -> TablePart:
        """Store the last rows. It does not raise, since the task's other results must still come back."""
        with self._lock:
            self._is_open, part = False, self._part
            try:
                if self._schema is not None:
                    part.schema = bytes(self._schema.serialize())
                    self._flush()
            except Exception as error:
                part.problem = part.problem or f"its last rows could not be stored ({log.describe(error)})"
        return part

    def discard(self) -> None:
        """Refuse further rows, and free those that are held."""
        self._is_open, self._joined, self._loose, self._part = False, [], [], TablePart()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model whose methods name the table can still be saved, or sent back."""
        return _named, (self._spec.name,)

    def __repr__(self) -> str:
        return f"<the table {self._spec.name}: call its write(columns, mask=None)>"

    def _add(self, rows: Any) -> None:
        with self._lock:
            if not self._is_open:
                raise DataError("the cell has ended. Wait for the threads that write.")
            schema = table_columns.merged(self._schema, rows.schema, "earlier batches had")
            size, is_inline = self._size + rows.nbytes, self._storage is None
            if (
                self._schema is None
                or schema != self._schema
                or (is_inline and size > self._checked_size + _CHECK_BYTES)
            ):
                self._ask_kernel(schema, size if is_inline else 0)
            if is_inline:
                self._check_limit(size)
            self._schema, self._size = schema, size
            self._loose.append(rows)
            if len(self._loose) >= _MOST_LOOSE_BATCHES:
                self._joined.append(table_columns.joined(self._loose, schema).combine_chunks())
                self._loose = []
            if not is_inline and size >= _FILE_BYTES:
                self._flush()

    def _ask_kernel(self, schema: Any, size: int) -> None:
        problem, self._checked_size = "", size
        with contextlib.suppress(RuntimeError):  # With no link, the kernel compares the columns at the end.
            if uplink.current is not None:
                problem, total = uplink.current.ask(CheckTable(self._spec.name, bytes(schema.serialize()), size)).value
                self._others_size = total - size
        if problem:
            raise DataError(problem)

    def _check_limit(self, size: int) -> None:
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if (size * ranks if self._others_size is None else size + self._others_size) > INLINE_LIMIT:
            shared = ", in equal shares since this job has no live link" * (self._others_size is None and ranks > 1)
            raise DataError(
                f"a table with no URL can hold {format_size(INLINE_LIMIT)} from all ranks{shared}. Give it a folder "
                f"or a URL: --out-table {self._spec.name}=URL."
            )

    def _flush(self) -> None:
        spec, part, store = self._spec, self._part, self._storage
        rows = table_columns.joined([self._schema.empty_table(), *self._joined, *self._loose], self._schema)
        if store is None:
            part.rows = table_columns.to_bytes(rows, as_parquet=False)
        elif len(rows):
            name = f"part-{uplink.current.rank if uplink.current else 0:05}-{len(part.files):05}-{spec.token}.parquet"
            data = table_columns.to_bytes(rows, as_parquet=True)
            _patiently(lambda: store.write(f"{spec.staging}/{name}", lambda file: file.write(data)))
            part.files[name] = bytes(self._schema.serialize())
        self._joined, self._loose, self._size = [], [], 0

    def _open_storage(self) -> storage.Storage:
        """Prove that this machine writes where the kernel reads. It may have a folder of that name on its own disk."""
        spec = self._spec

        def prove() -> storage.Storage:
            (store := storage.open_storage(spec.location)).read(spec.marker)
            storage.prove_writable(store)
            return store

        try:
            return _patiently(prove)
        except FileNotFoundError:
            problem = "it is not the same place as in the notebook. Give a URL, or a folder that all machines mount."
        except OSError as error:
            problem = storage.explain_refusal(error)
        raise OSError(f"--out-table {spec.name}: {socket.gethostname()} cannot write to {spec.location}: {problem}")


def _patiently(action: Callable[[], storage.Result]) -> storage.Result:
    return storage.retrying(action, uplink.notify, lambda seconds: seconds > storage.OUTAGE_PATIENCE, comfort="")


def _named(name: str) -> TableWriter:
    """The running task's table of this name, or else one that refuses all rows."""
    return current.task.tables.get(name) or TableWriter(TableSpec(name), is_open=False)
