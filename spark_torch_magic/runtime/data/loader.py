"""The parts of `Shard.loader`'s DataLoader: how columns become tensors, the Dataset and the sampler."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import Dataset, DistributedSampler

from ..protocol.frame_spec import ColumnSpec, DataError
from . import order, readers
from .files import MappedShard
from .stats import RAGGED, ColumnStats

# A column's reader, with the dtype of its tensors, or None if it is loaded as lists.
Source = tuple[Any, Any]


class ColumnReaders:
    """Opens readers for a shard's columns, checks that they can become tensors, and caches them."""

    def __init__(self, frame: str, shard: MappedShard, stats: dict[str, Any], notify: Callable[[str], None]) -> None:
        self._frame, self._shard, self._notify = frame, shard, notify
        self._stats = {key: ColumnStats(*values) for key, values in stats.items()}
        self._schema = next(shard.batches()).schema
        self._opened: dict[tuple[str, Any], Any] = {}

    def open(self, column: ColumnSpec, wanted: Any) -> Source:
        """Open one column. `wanted` is the user's dtype: a torch dtype, `list`, or None for the default."""
        if not (wanted is None or wanted is list or isinstance(wanted, torch.dtype)):
            raise TypeError(f"dtypes[{column.name!r}] must be a torch dtype or `list`, not {wanted!r}.")
        nulls, lengths = self._stats[column.key]
        kind = readers.item_type(self._schema.field(column.key).type, column.is_vector)
        stored = readers.storage_dtype(kind)
        title = f"Column {column.name!r} of {self._frame}"
        if wanted is list or stored is None or RAGGED in lengths:
            if isinstance(wanted, torch.dtype):
                cause, remedy = ("holds no numbers", "Encode") if stored is None else ("varies in length", "Pad")
                raise DataError(
                    f"{title} ({column.spark_type}) {cause}, so it cannot become a {wanted} tensor. "
                    f"{remedy} it in Spark or in a collate_fn, and take it out of dtypes."
                )
            return readers.ObjectReader(self._shard, column), None
        if nulls:
            tools = "array_compact, transform, dropna" if lengths and not column.is_vector else "fillna, dropna"
            raise DataError(
                f"{title} has {nulls:,} null{'s' * (nulls != 1)}, which a tensor cannot hold. Fill or drop them in "
                f"Spark ({tools}), leave the column out of columns=, or pass dtypes={{{column.name!r}: list}} "
                "for lists with None."
            )
        if wanted is None:
            # int64 is what losses and embeddings take.
            wanted = {"f": torch.get_default_dtype(), "i": torch.int64, "b": torch.bool}[stored.kind]
            is_wide = stored == np.float64 and (pa.types.is_decimal(kind) or wanted != torch.float64)
            numbers = (readers.flat_items(chunk, column.is_vector) for chunk in self._shard.chunks(column.key))
            if is_wide and any(_loses_distinct_integers(each, wanted) for each in numbers):
                self._notify(
                    f"{title} ({column.spark_type}) has whole numbers that become equal as {wanted}. To keep them "
                    f"apart, pass dtypes={{{column.name!r}: torch.int64}}."
                )
        elif wanted == torch.int64 and pa.types.is_decimal(kind) and kind.scale == 0:
            stored = np.dtype(np.int64)  # Long ids would lose digits in a float64.
        if (column.key, stored) not in self._opened:
            shape = tuple(length or 0 for length in lengths)
            self._opened[column.key, stored] = readers.open_numbers(self._shard, column, shape, stored)
        return self._opened[column.key, stored], wanted

    def stack(self, name: str, members: Sequence[ColumnSpec], wanted: Any) -> Source:
        """Open several columns as one tensor, each flattened. Those that are not vectors are copied into one file."""
        if not (wanted is None or isinstance(wanted, torch.dtype)):
            raise TypeError(f"dtypes[{name!r}] must be a torch dtype, since a stack is a tensor, not {wanted!r}.")
        kinds = {column.key: self._stackable_dtype(name, column) for column in members}
        families = {kind.kind for kind in kinds.values()}
        default = torch.get_default_dtype() if "f" in families else torch.int64 if "i" in families else torch.bool
        wanted = default if wanted is None else wanted
        stored = np.dtype("f8" if wanted == torch.float64 else "f4" if wanted.is_floating_point else "i8")
        if (key := (" ".join(column.key for column in members), stored)) not in self._opened:
            parts: list[Any] = []
            for is_vector, run in itertools.groupby(members, lambda column: column.is_vector):
                if is_vector:
                    parts += [self.open(column, wanted)[0] for column in run]
                else:
                    widths = [(each, math.prod(size or 0 for size in self._stats[each.key].shape)) for each in run]
                    parts.append(readers.write_stack(self._shard, widths, stored))
            self._opened[key] = readers.StackReader(parts) if parts[1:] else parts[0]
        return self._opened[key], wanted

    def _stackable_dtype(self, name: str, column: ColumnSpec) -> Any:
        """Return the numpy dtype in which a column is stored. Raise a DataError if it cannot be stacked."""
        nulls, lengths = self._stats[column.key]
        stored = readers.storage_dtype(readers.item_type(self._schema.field(column.key).type, column.is_vector))
        title = f"Column {column.name!r} of {self._frame} ({column.spark_type}) cannot be stacked into {name!r}"
        if stored is None or RAGGED in lengths:
            cause, remedy = ("holds no numbers", "Encode") if stored is None else ("varies in length", "Pad")
            raise DataError(f"{title}, as it {cause}. {remedy} it in Spark, or leave it out.")
        if nulls:
            raise DataError(f"{title}, as it has {nulls:,} null{'s' * (nulls != 1)}. Use fillna or dropna in Spark.")
        return stored


def _loses_distinct_integers(items: Any, dtype: Any) -> bool:
    """Whether these are all whole numbers, and converting them to `dtype` would make some of them equal."""
    extremes = pc.min_max(items).as_py()
    if not len(items) or not max(abs(extremes["min"]), abs(extremes["max"])) > 2 / torch.finfo(dtype).eps:
        return False
    values = torch.tensor(items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    # From 2**53 on every double is whole, so that tells nothing.
    is_whole = (values == values.round()) & ((values.abs() < 2.0**53) | pa.types.is_decimal(items.type))
    return bool(is_whole.all()) and len(values.to(dtype).unique()) < len(items.unique())


class ShardDataset(Dataset):
    """A Dataset that fetches a whole batch at once. For a user's `collate_fn`, it splits that into samples."""

    def __init__(self, rows: int, sources: dict[str, Source], as_samples: bool) -> None:
        self._rows, self._sources, self._as_samples = rows, sources, as_samples

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = range(self._rows)[index]
        return {name: values[0] for name, values in self._gather([row]).items()}

    def __getitems__(self, indices: list[int]) -> Any:
        batch = self._gather(indices)
        if self._as_samples:
            return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        return batch

    def _gather(self, indices: list[int]) -> dict[str, Any]:
        consecutive, rows, batch = _as_range(indices), None, {}
        for name, (reader, dtype) in self._sources.items():
            if consecutive and isinstance(reader, readers.NumberReader):
                values = reader.take_range(consecutive)
            else:
                rows = np.fromiter(indices, np.int64, len(indices)) if rows is None else rows
                values = reader.take(rows)
            if dtype is not None:
                values = torch.from_numpy(values)
                values = values if values.dtype == dtype else values.to(dtype)
            batch[name] = values
        return batch


def _as_range(indices: list[int]) -> range | None:
    if not isinstance(indices, list) or not indices:
        return None
    span = range(indices[0], indices[-1] + 1)
    return span if len(span) == len(indices) and indices == list(span) else None


class EpochSampler(DistributedSampler):
    """Yields `length` row numbers, wrapping round if the shard is shorter. Each iteration is a new epoch.

    Being a DistributedSampler gives it `set_epoch`, and tells trainers that the data is already split.
    """

    def __init__(self, dataset: ShardDataset, length: int, rank: int, ranks: int, shuffle: bool, seed: int) -> None:
        super().__init__(dataset, ranks, rank, shuffle, operator.index(seed))
        self.num_samples = length
        # Gets a shuffled pass's seed and epoch, with True as it starts and with False if it reaches its end.
        self.on_pass: Callable[[tuple[int, int], bool], None] | None = None
        self.resumes_at: tuple[int, int] | None = None  # The next pass's epoch and first row, if it is not a new one.
        self.epoch_of_pass = 0

    def __iter__(self) -> Iterator[int]:
        (self.epoch_of_pass, start), self.resumes_at = self.resumes_at or (self.epoch, 0), None
        rows, seeds = len(self.dataset), (self.seed, self.rank, self.epoch_of_pass)
        self.set_epoch(self.epoch_of_pass + 1)
        passes = (order.shuffled(rows, seeds) if self.shuffle else [range(rows)] for _ in range(2))
        indices = itertools.islice(
            itertools.chain.from_iterable(itertools.chain.from_iterable(passes)), start, len(self)
        )
        if not self.shuffle:
            return indices
        return itertools.chain(self._announce(seeds[::2], True), indices, self._announce(seeds[::2], False))

    def _announce(self, seed_and_epoch: tuple[int, int], is_start: bool) -> Iterator[int]:
        """Call `on_pass` when iteration gets here, which costs the rows between nothing."""
        if self.on_pass:
            self.on_pass(seed_and_epoch, is_start)
        yield from ()


def already_collated(batch: Any) -> Any:
    return batch
