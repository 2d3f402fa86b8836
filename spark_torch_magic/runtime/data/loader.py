"""The parts of `Shard.loader`'s DataLoader: the readers of its columns, the Dataset and the sampler."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from . import order, readers
from .columns import Output, merged_ids_notice
from .files import MappedShard
from .table import VALID, Batching


class ColumnReaders:
    """Opens readers for a shard's columns, and caches them."""

    def __init__(self, frame: str, shard: MappedShard) -> None:
        self._frame, self._shard = frame, shard
        self._opened: dict[tuple[Any, ...], Any] = {}

    def open(self, output: Output, notify: Callable[[str], None]) -> Any:
        column, shape = output.members[0]
        if output.dtype is None:
            return readers.ObjectReader(self._shard, column)
        if notice := merged_ids_notice(self._frame, output, self._shard.chunks(column.key)):
            notify(notice)
        if (key := (output.members, output.stored, output.is_stack)) not in self._opened:
            self._opened[key] = (
                self._open_stack(output, notify)
                if output.is_stack
                else readers.open_numbers(self._shard, column, shape, output.stored)
            )
        return self._opened[key]

    def _open_stack(self, output: Output, notify: Callable[[str], None]) -> Any:
        """Columns that are not vectors are copied into one file."""
        parts: list[Any] = []
        for is_vector, run in itertools.groupby(output.members, lambda member: member.column.is_vector):
            if is_vector:
                parts += [self.open(Output((each,), output.dtype, np.dtype("f8")), notify) for each in run]
            else:
                parts.append(
                    readers.write_stack(self._shard, [(each.column, each.width) for each in run], output.stored)
                )
        return readers.StackReader(parts) if parts[1:] else parts[0]


def as_batch(columns: dict[str, Any], dtypes: dict[str, Any], as_samples: bool) -> Any:
    """Turn arrays into tensors. For a user's `collate_fn`, split the batch into samples."""
    batch = {}
    for name, values in columns.items():
        if not isinstance(values, list):
            values = torch.from_numpy(values)
            values = values if values.dtype == (dtype := dtypes.get(name, torch.bool)) else values.to(dtype)
        batch[name] = values
    if as_samples:
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    return batch


class ShardDataset(Dataset):
    """A Dataset that fetches a whole batch at once. With `pad`, an index past the end is a filler row."""

    def __init__(self, rows: int, opened: dict[str, Any], dtypes: dict[str, Any], pad: bool, as_samples: bool) -> None:
        self._rows, self._readers, self._dtypes, self._pad, self._as_samples = rows, opened, dtypes, pad, as_samples

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        return as_batch(self._gather([range(self._rows)[index]]), self._dtypes, as_samples=True)[0]

    def __getitems__(self, indices: list[int]) -> Any:
        return as_batch(self._gather(indices), self._dtypes, self._as_samples)

    def _gather(self, indices: list[int]) -> dict[str, Any]:
        valid = {VALID: np.less(indices, self._rows)} if self._pad else {}
        indices = [index % self._rows for index in indices] if self._pad else indices
        consecutive, rows, batch = _as_range(indices), None, {}
        for name, reader in self._readers.items():
            if consecutive and isinstance(reader, readers.NumberReader):
                batch[name] = reader.take_range(consecutive)
            else:
                rows = np.fromiter(indices, np.int64, len(indices)) if rows is None else rows
                batch[name] = reader.take(rows)
        return batch | valid


def _as_range(indices: list[int]) -> range | None:
    if not isinstance(indices, list) or not indices:
        return None
    span = range(indices[0], indices[-1] + 1)
    return span if len(span) == len(indices) and indices == list(span) else None


class PartSampler(DistributedSampler):
    """The base of our samplers. It gives them `set_epoch`, and tells trainers that the data is already split."""


class EpochSampler(PartSampler):
    """Yields `length` row numbers, wrapping round if the shard is shorter. Each iteration is a new epoch."""

    def __init__(self, dataset: ShardDataset, length: int, rank: int, ranks: int, batching: Batching) -> None:
        super().__init__(dataset, ranks, rank, batching.shuffle, batching.seed)
        self.num_samples, self._pad = length, batching.pad
        # Gets a shuffled pass's seed and epoch, with True as it starts and with False if it reaches its end.
        self.on_pass: Callable[[tuple[int, int], bool], None] | None = None
        self.resumes_at: tuple[int, int] | None = None  # The next pass's epoch and first row, if it is not a new one.
        self.began_at = 0  # The epoch of the newest pass.

    def __iter__(self) -> Iterator[int]:
        (self.began_at, start), self.resumes_at = self.resumes_at or (self.epoch, 0), None
        rows, seeds = len(self.dataset), (self.seed, self.rank, self.began_at)
        self.set_epoch(self.began_at + 1)
        passes = (order.shuffled(rows, seeds) if self.shuffle else [range(rows)] for _ in range(2))
        own, again = map(itertools.chain.from_iterable, passes)
        indices = itertools.islice(
            itertools.chain(own, itertools.count(rows) if self._pad else again), start, len(self)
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
