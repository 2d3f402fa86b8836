"""`Shard`, a rank's part of a Spark DataFrame. Importing this module loads neither torch nor pyarrow."""

from __future__ import annotations

import functools
import json
import multiprocessing.context
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..protocol.frame_spec import FrameSpec
from .files import MappedFile, MappedShard, manifest_path, shard_path
from .table import Batching, Table, note_pass, point_out_unevenness

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from .columns import ColumnTypes, Output
    from .loader import ColumnReaders


class Shard(Table):
    """This rank's rows of a DataFrame that `--data` names. `len(shard)` counts them.

    The rows are mapped from a file on the rank's machine, which lasts as long as the job.

    Example:
        ```python
        from pyspark.sql import SparkSession

        numbers = SparkSession.builder.getOrCreate().range(10)
        ```
        ```python
        %%torch_distribute --spark -n 2 --data numbers
        print(len(numbers), "rows, in batches of", [len(batch["id"]) for batch in numbers.loader(3)])
        ```
        ```text
        [rank 0] 5 rows, in batches of [3, 2]
        [rank 1] 5 rows, in batches of [3, 2]
        ```
    """

    def __init__(
        self,
        spec: FrameSpec,
        path: str,
        rank: int,
        counts: dict[int, int],
        stats: dict[str, Any],
        notify: Callable[[str], None],
    ) -> None:
        super().__init__(spec, notify)
        self._rank, self._counts, self._stats = rank, counts, stats
        self._file = MappedShard(MappedFile(path), counts[rank])
        self._columns: ColumnReaders | None = None
        self._passes: deque[tuple[int, int]] = deque(maxlen=2)  # The seed and epoch, as a pass starts and ends.

    def __len__(self) -> int:
        return self._counts[self._rank]

    def __repr__(self) -> str:
        columns = ", ".join(f"{column.name}: {column.spark_type}" for column in self._spec.columns)
        return f"<Shard of {self._spec.name}: {len(self):,} of {sum(self._counts.values()):,} rows; {columns}>"

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is None:
            raise TypeError("A Shard's file is removed when the job ends. Send its to_arrow() or to_pandas() instead.")
        return {**vars(self), "_notify": print}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"A Shard has no attribute {name!r}. On a rank, a DataFrame named in --data is a Shard, with len(), "
                "loader(), to_arrow() and to_pandas(). Use Spark's methods before the job."
            )

        def __getitem__(self, key: object) -> Any:
            raise TypeError(
                f"A Shard cannot be indexed or used as a Dataset. Iterate over {self._spec.name}.loader(batch_size), "
                "which is a DataLoader, or use to_arrow() or to_pandas()."
            )

    def to_arrow(self) -> pyarrow.Table:
        """Return the rows as a table that points into the mapped file. Vectors keep Spark's struct layout."""
        import pyarrow as pa

        columns = self._select_columns(None)
        table = pa.Table.from_batches(self._file.batches()).select([column.key for column in columns])
        for index, field in enumerate(table.schema):
            # Spark labels them with the session's zone on some routes, and with UTC on others.
            if pa.types.is_timestamp(field.type) and field.type.tz:
                table = table.set_column(index, field.name, table[index].cast(pa.timestamp(field.type.unit, "UTC")))
        return table.rename_columns([column.name for column in columns]) if columns else table

    def to_pandas(self) -> pandas.DataFrame:
        """Return a copy of the rows in memory. Vectors become dense numpy arrays, and timestamps are in UTC."""
        import pandas as pd

        from .readers import dense_vector

        table = self.to_arrow()
        plain = [index for index, column in enumerate(self._spec.columns) if not column.is_vector]
        # Otherwise one null turns a column of long ids into rounded floats.
        frame = table.select(plain).to_pandas(integer_object_nulls=True)
        for index, column in enumerate(self._spec.columns):
            if column.is_vector:
                frame.insert(index, column.name, pd.Series(map(dense_vector, table[index]), dtype=object))
        return frame

    def _column_types(self) -> ColumnTypes:
        from .columns import ColumnTypes

        return ColumnTypes(self._spec.name, next(self._file.batches()).schema, self._stats)

    def _make_loader(self, outputs: dict[str, Output], batching: Batching, options: dict[str, Any]) -> Any:
        from .loader import ColumnReaders, EpochSampler, ShardDataset, already_collated
        from .stateful_loader import ShardLoader

        self._columns = self._columns or ColumnReaders(self._spec.name, self._file)
        opened = {name: self._columns.open(output, self._notify) for name, output in outputs.items()}
        dtypes = {name: output.dtype for name, output in outputs.items()}
        dataset = ShardDataset(len(self), opened, dtypes, batching.pad, options["collate_fn"] is not already_collated)
        length = self._even_length(batching) if batching.even else len(self)
        sampler = EpochSampler(dataset, length, self._rank, max(self._counts) + 1, batching)
        sampler.on_pass = functools.partial(note_pass, self._passes, self._spec.name, self._notify)
        loader = ShardLoader(dataset, batching.batch_size, sampler=sampler, **options)
        loader.notify = self._notify
        return loader

    def _even_length(self, batching: Batching) -> int:
        """Return how many rows each rank loads so that all take the same steps, with a notice if that may do harm."""
        counts, size = self._counts.values(), batching.batch_size
        length = min(counts) // size * size if batching.drop_last else max(counts)
        repeats = length * len(counts) - sum(counts)
        point_out_unevenness(self._spec.name, batching, sum(counts), min(counts), repeats, self._notify)
        return length


def forget_passes(shards: Iterable[Shard]) -> None:
    """Call before each task. A new trial on kept ranks is meant to start with the order of the last."""
    for shard in shards:
        shard._passes.clear()


def open_shards(
    folder: str | os.PathLike[str], specs: Sequence[FrameSpec], rank: int, notify: Callable[[str], None]
) -> dict[str, Shard]:
    """Open `rank`'s shards in a folder that a `ShardWriter` has finished writing. Return them by DataFrame name."""
    folder = os.path.abspath(folder)
    with open(manifest_path(folder), encoding="utf-8") as file:
        manifest = json.load(file)
    return {
        spec.name: Shard(spec, shard_path(folder, frame, rank), rank, dict(counts), stats, notify)
        for frame, (spec, counts, stats) in enumerate(zip(specs, manifest["rows"], manifest["stats"], strict=True))
    }
