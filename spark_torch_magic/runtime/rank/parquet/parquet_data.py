"""`ParquetData`, a table of Parquet files that ranks stream. Importing this module loads neither torch nor pyarrow."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...data.table import Batching, Table
from ...protocol.frame_spec import ColumnSpec, DataError, FrameSpec
from ...system import storage
from ...system.urls import checked_url
from ..uplink import uplink

if TYPE_CHECKING:
    from ...data.columns import ColumnTypes, Output
    from ...data.parquet.index import TableIndex
    from ...data.parquet.row_groups import Files

_PATIENCE = 10.0  # The user is waiting.
_FORMAT = 1  # Of its pickle, which a saved script holds.


class ParquetData(Table):
    """A Parquet table that each rank streams its part of. It holds no rows, so a cell can use it like any variable.

    `len()` counts all its rows. Outside a job, its loader serves them all.

    Args:
        url: A folder or a file, at a path or a URL. Every rank must be able to read it there.
        columns: The names that its loaders may load. Default: all.

    Example:
        ```python
        import pandas as pd
        from spark_torch_magic import ParquetData

        pd.DataFrame({"x": range(100)}).to_parquet("numbers.parquet")
        numbers = ParquetData("numbers.parquet")
        ```
        ```python
        %%torch_distribute -n 2
        print(sum(len(batch["x"]) for batch in numbers.loader(10, shuffle=True)), "of", len(numbers))
        ```
        ```text
        [rank 0] 50 of 100
        [rank 1] 50 of 100
        ```
    """

    def __init__(self, url: str | os.PathLike[str], columns: str | Iterable[str] | None = None) -> None:
        from ...data.parquet.index import read_index

        if not isinstance(url, str | os.PathLike):
            is_many = isinstance(url, list | tuple)
            remedy = "Give the files' folder." if is_many else "Write a DataFrame first: df.write.parquet(url)."
            raise TypeError(f"ParquetData takes a path or a URL, not a {type(url).__name__}. {remedy}")
        names = None if columns is None else list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
        if names == []:
            raise ValueError("columns is empty. Name at least one, or leave it out for all.")
        location = _locate(os.fspath(url))
        index, files = storage.retrying(
            lambda: read_index(location, names, uplink.notify_or_print),
            uplink.notify_or_print,
            lambda seconds: seconds > (_PATIENCE if uplink.current is None else storage.OUTAGE_PATIENCE),
            comfort="",
        )
        self._set_up(location, index, files.stamps)

    def _set_up(self, location: str, index: TableIndex, stamps: dict[str, tuple[int, str]]) -> None:
        from ...data.parquet import schemas

        columns = (
            ColumnSpec(field.name, field.name, schemas.type_name(field.type), schemas.is_vector(field.type))
            for field in index.schema
        )
        super().__init__(FrameSpec(location, tuple(columns)), uplink.notify_or_print)
        self._index, self._rows = index, sum(rows for _, _, rows in index.groups)
        self._stamps = stamps
        self._storage: storage.Storage | None = None
        self._passes: deque[tuple[int, ...]] = deque(maxlen=2)  # The task, seed and epoch, as a pass starts and ends.

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        columns, files = self._spec.columns, len(self._index.files)
        shown = [f"{column.name}: {column.spark_type}" for column in columns[:20]]
        shown += [f"and {len(columns) - 20:,} more"] * (len(columns) > 20)
        return (
            f"<ParquetData of {self._spec.name}: {len(self):,} rows in {files:,} file{'s' * (files != 1)}; "
            f"{', '.join(shown)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        index = {field.name: getattr(self._index, field.name) for field in dataclasses.fields(self._index)}
        return {"format": _FORMAT, "location": self._spec.name, "index": index, "stamps": {self._host(): self._stamps}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ...data.parquet.index import TableIndex

        if state["format"] != _FORMAT:
            raise DataError(f"The ParquetData of {state['location']} is from a newer release. Make it again.")
        self._set_up(state["location"], TableIndex(**state["index"]), {})
        self._stamps = state["stamps"].get(self._host(), {})

    def _host(self) -> str:
        """Another machine may have a copy of a folder, or a mount that rounds times, so its stamps are its own."""
        return "" if storage.is_url(self._index.folder) else socket.gethostname()

    if not TYPE_CHECKING:

        def __getitem__(self, key: object) -> Any:
            raise TypeError(
                "A ParquetData cannot be indexed or used as a Dataset. Iterate over its loader(batch_size), which is "
                "a DataLoader."
            )

    def _open_files(self) -> Files:
        from ...data.parquet.row_groups import Files

        self._storage = self._storage or storage.open_storage(self._index.folder)
        return Files(self._storage, self._stamps)

    def _require_same_files(self, fingerprint: str) -> None:
        """Raise unless a checkpoint that has this fingerprint was taken on these very files."""
        if fingerprint != self._index.fingerprint:
            raise DataError(
                f"The files of {self._spec.name} have changed since the state that is being resumed was saved, so it "
                "cannot tell which rows were served. Put them back. Or use a new --checkpoint-dir, and take the old "
                "weights from load_checkpoint(folder)."
            )

    def _column_types(self) -> ColumnTypes:
        from ...data.columns import ColumnTypes

        return ColumnTypes(self._spec.name, self._index.schema, self._index.stats)

    def _make_loader(self, outputs: dict[str, Output], batching: Batching, options: dict[str, Any]) -> Any:
        from ...data.loader import already_collated
        from .loader import ParquetLoader
        from .sampler import ParquetDataset, ParquetSampler

        sampler = ParquetSampler(self, outputs, batching)
        sampler.check_size()
        sampler.point_out_poor_mixing()
        dataset = ParquetDataset(sampler, as_samples=options["collate_fn"] is not already_collated)
        return ParquetLoader(dataset, batching.batch_size, sampler=sampler, **options)


def _locate(given: str) -> str:
    if not given.strip():
        raise ValueError("ParquetData needs a path or a URL, and this one is empty.")
    if given.startswith("file:"):  # As Spark spells a local path.
        return storage.locate("/" + given.removeprefix("file:").lstrip("/"))
    if not (storage.is_url(given) or given.partition(":/")[0] in ("dbfs", "s3", "s3a", "gs", "hdfs", "abfss")):
        return os.path.normpath(storage.locate(given))
    try:
        return checked_url(given)
    except OSError as problem:
        raise ValueError(f"ParquetData {problem}") from None
