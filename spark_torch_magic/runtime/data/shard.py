"""`Shard`, a rank's part of a Spark DataFrame. Importing this module loads neither torch nor pyarrow."""

from __future__ import annotations

import difflib
import functools
import json
import multiprocessing.context
import numbers
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..protocol.frame_spec import ColumnSpec, DataError, FrameSpec
from .files import MappedFile, MappedShard, manifest_path, shard_path

if TYPE_CHECKING:
    import pandas
    import pyarrow
    import torch

    from .loader import ColumnReaders

_CAST_REMEDY = "Cast it in Spark, for instance to a string."


class Shard:
    """This rank's rows of a DataFrame named in `--data`, mapped from a local file that lasts as long as the job."""

    def __init__(
        self,
        spec: FrameSpec,
        path: str,
        rank: int,
        counts: dict[int, int],
        stats: dict[str, Any],
        notify: Callable[[str], None],
    ) -> None:
        self._spec, self._rank, self._counts, self._stats, self._notify = spec, rank, counts, stats, notify
        self._file = MappedShard(MappedFile(path), counts[rank])
        self._by_name = {column.name: column for column in spec.columns}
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
        """The rows as a table that points into the mapped file. Vectors keep Spark's struct layout."""
        import pyarrow as pa

        columns = self._select_columns(None)
        table = pa.Table.from_batches(self._file.batches()).select([column.key for column in columns])
        for index, field in enumerate(table.schema):
            # Spark labels them with the session's zone on some routes, and with UTC on others.
            if pa.types.is_timestamp(field.type) and field.type.tz:
                table = table.set_column(index, field.name, table[index].cast(pa.timestamp(field.type.unit, "UTC")))
        return table.rename_columns([column.name for column in columns]) if columns else table

    def to_pandas(self) -> pandas.DataFrame:
        """A copy of the rows in memory. Vectors become dense numpy arrays."""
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

    def loader(
        self,
        batch_size: int,
        columns: str | Iterable[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        even: bool = True,
        dtypes: Mapping[str, torch.dtype | type[list[Any]]] | None = None,
        *,
        stack: Mapping[str, Iterable[str]] | None = None,
        **dataloader_options: Any,
    ) -> torch.utils.data.DataLoader[dict[str, Any]]:
        """A DataLoader of `{column: tensor}` batches. Strings, binary and ragged arrays come as lists.

        Args:
            batch_size: Rows in a batch, on this rank.
            columns: The names to load. Default: all that are not stacked.
            shuffle: Use a new order in each pass, decided by `seed`, the rank and the number of the pass.
            even: Give every rank the same number of steps, as DDP needs, by repeating at most one row on each.
                With False every row is seen exactly once, for evaluation.
            dtypes: A torch dtype, or `list`, by column name. Default: torch's default float type, int64 or bool.
            stack: Columns to join side by side, by the name of their tensor: `{"x": ["a", "b"]}`.
            dataloader_options: For the DataLoader, such as `num_workers`, `drop_last` or `collate_fn`.
        """
        from .loader import ColumnReaders, EpochSampler, ShardDataset, already_collated
        from .stateful_loader import StatefulLoader

        if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or int(batch_size) < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")
        for option in ("sampler", "batch_sampler"):
            if dataloader_options.pop(option, None) is not None:
                raise TypeError(f"loader() takes no {option}: a shard is this rank's part already. Use shuffle=.")
        if not isinstance(dtypes, Mapping | None):
            raise TypeError(f"dtypes maps columns to types, such as {{'label': torch.int64}}; got {dtypes!r}.")
        dtypes, batch_size = dtypes or {}, int(batch_size)
        if not isinstance(stack, Mapping | None):
            raise TypeError(f"stack maps a name to its columns, such as {{'x': ['a', 'b']}}; got {stack!r:.80}.")
        stacks = {name: self._select_columns(names) for name, names in (stack or {}).items()}
        for name in dtypes.keys() - stacks.keys():
            self._find_column(name)
        stacked = {column.name for members in stacks.values() for column in members if columns is None}
        chosen = [column for column in self._select_columns(columns) if column.name not in stacked]
        if not (chosen or stacks) or not all(stacks.values()):
            raise DataError(
                f"There is no column of {self._spec.name} to load. Name at least one in columns= or stack=."
            )
        for name in stacks.keys() & {column.name for column in chosen}:
            raise DataError(f"{name!r} is both a stack and a column of {self._spec.name}. Give the stack another name.")

        self._columns = self._columns or ColumnReaders(self._spec.name, self._file, self._stats, self._notify)
        sources = {name: self._columns.stack(name, members, dtypes.get(name)) for name, members in stacks.items()}
        sources |= {column.name: self._columns.open(column, dtypes.get(column.name)) for column in chosen}
        dataset = ShardDataset(len(self), sources, as_samples=dataloader_options.get("collate_fn") is not None)
        length = (
            self._even_length(batch_size, bool(dataloader_options.get("drop_last")), shuffle) if even else len(self)
        )
        sampler = EpochSampler(dataset, length, self._rank, max(self._counts) + 1, shuffle, seed)
        sampler.on_pass = functools.partial(_note_pass, self._passes, self._spec.name, self._notify)
        dataloader_options["collate_fn"] = dataloader_options.get("collate_fn") or already_collated
        loader = StatefulLoader(dataset, batch_size, sampler=sampler, **dataloader_options)
        loader.notify = self._notify
        return loader

    def _even_length(self, batch_size: int, drop_last: bool, shuffle: bool) -> int:
        """Return how many rows each rank loads so that all take the same steps, with a notice if that may do harm."""
        counts, name = self._counts.values(), self._spec.name
        length = min(counts) // batch_size * batch_size if drop_last else max(counts)
        if sum(counts) and not length:
            self._notify(
                f"{name}: with drop_last=True the loader gives no batch, since a rank has only {min(counts):,} of its "
                f"{batch_size:,} rows. Lower batch_size."
            )
        elif not shuffle and (repeats := length * len(counts) - sum(counts)) > 0:  # Training can bear a row twice.
            self._notify(
                f"{name}: even=True repeats {repeats:,} of {sum(counts):,} rows, so that all ranks take the same "
                "steps. For evaluation, pass even=False."
            )
        return length

    def _select_columns(self, names: str | Iterable[str] | None) -> Sequence[ColumnSpec]:
        """Look up columns by name. With None, return all of them, with a notice for each that could not be sent."""
        if names is not None:
            return [self._find_column(name) for name in ([names] if isinstance(names, str) else names)]
        for name, kind in self._spec.left_out.items():
            self._notify(
                f"{self._spec.name}: column {name!r} is left out, as a shard cannot hold {kind}. {_CAST_REMEDY}"
            )
        return self._spec.columns

    def _find_column(self, name: str) -> ColumnSpec:
        spec = self._spec
        if isinstance(name, str) and name in self._by_name:
            return self._by_name[name]
        if name in spec.left_out:
            raise DataError(
                f"Column {name!r} of {spec.name} has the type {spec.left_out[name]}, which a shard cannot hold. "
                f"{_CAST_REMEDY}"
            )
        raise DataError(no_such_column(spec.name, name, list(self._by_name)))


def _note_pass(
    passes: deque[tuple[int, int]], frame: str, notify: Callable[[str], None], order: tuple[int, int], is_start: bool
) -> None:
    """Give a notice if a shuffled pass repeats the last one. One earlier look at a few batches does not count."""
    if is_start and passes.count(order) == 2:
        notify(
            f"{frame}: this pass is shuffled in the same order as the last. For a new order in each epoch, make the "
            "loader once, before the loop, or pass seed=epoch."
        )
    passes.append(order)


def forget_passes(shards: Iterable[Shard]) -> None:
    """Call before each task. A new trial on kept ranks is meant to start with the order of the last."""
    for shard in shards:
        shard._passes.clear()


def no_such_column(frame: str, name: object, names: list[str]) -> str:
    """Write the error message for an unknown column, with a suggestion and the known names."""
    folded = {known.casefold(): known for known in names}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    suggestion = f" Did you mean {folded[close[0]]!r}?" if close else ""
    listed = ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    return f"{frame} has no column {name!r}.{suggestion} Its columns are {listed}."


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
