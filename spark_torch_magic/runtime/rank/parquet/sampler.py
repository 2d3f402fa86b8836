"""The samplers and the Dataset of a `ParquetData`'s loader.

The batch sampler reads the rows, and gives them to the Dataset in place of indices. So a rank reads each row group
once, and DataLoader workers, which only collate, change neither the rows nor their order.
"""

from __future__ import annotations

import contextlib
import os
import random
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, get_worker_info

from ...data.columns import Output
from ...data.loader import PartSampler, as_batch
from ...data.parquet.dealing import Mixing, Stage, deal, rows_left, share_of
from ...data.parquet.held_rows import Cursor
from ...data.parquet.windows import RowStream
from ...data.table import VALID, Batching, note_pass, point_out_unevenness
from ...protocol.frame_spec import DataError
from ...system.storage import OUTAGE_PATIENCE, StoreUnavailable, retrying
from ..groups import groups
from ..groups.peers import Peers
from ..uplink import current, uplink

if TYPE_CHECKING:
    from .parquet_data import ParquetData

_STEPS_BEFORE_COMPARING = 64  # A look at a few batches, which one rank alone may take, is no epoch.


class Place(NamedTuple):
    """How far an epoch has come. It is the same on all ranks. With no stages, the epoch has not begun."""

    epoch: int
    stages: tuple[Stage, ...] = ()

    def on(self, ranks: int) -> Place:
        """The same place, with a last stage that is on this number of ranks."""
        stages = tuple(stage for stage in self.stages if stage.served)
        return Place(self.epoch, stages if stages and stages[-1].ranks == ranks else (*stages, Stage(ranks, 0)))

    def after(self, rows: int) -> Place:
        *earlier, (ranks, served) = self.stages
        return Place(self.epoch, (*earlier, Stage(ranks, served + rows)))


def rank_and_ranks() -> tuple[int, int]:
    """Asked at each use, since a loader may be made in the notebook and then travel to the ranks."""
    if address := groups.store_address:
        return address.rank, address.world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class ParquetSampler(PartSampler):
    """Holds the epoch, and works out how many rows and steps a rank has."""

    rank = property(lambda self: rank_and_ranks()[0])
    num_replicas = property(lambda self: rank_and_ranks()[1])

    def __init__(self, table: ParquetData, outputs: dict[str, Output], batching: Batching) -> None:
        self.table, self.outputs, self.batching = table, outputs, batching
        self.epoch, self.shuffle, self.seed = 0, batching.shuffle, batching.seed
        self.resumes_at: Place | None = None  # For the next pass, if it is not a new epoch.
        self.began_at: Place | None = None  # For the newest pass.

    def __len__(self) -> int:
        return self.length(Place(0).on(self.num_replicas), self.rank)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def own_rows(self, place: Place, rank: int) -> int:
        """The rows that a rank has left."""
        *earlier, (ranks, served) = place.stages
        return max(share_of(rows_left(len(self.table), earlier), ranks, rank) - served, 0)

    def length(self, place: Place, rank: int) -> int:
        """The rows that a rank will still serve, with any filler."""
        size, _, _, even, pad, drop_last = self.batching
        own, most, fewest = (self.own_rows(place, each) for each in (rank, 0, place.stages[-1].ranks - 1))
        if drop_last:
            return (fewest if even else own) // size * size
        # A shorter last batch makes the steps equal too, unless it would be empty.
        return most if pad or (even and own % size == 0) else own

    def steps(self, place: Place, rank: int) -> int:
        return -(-self.length(place, rank) // self.batching.batch_size)

    def check_size(self) -> None:
        name, rows, ranks = self.table._spec.name, len(self.table), self.num_replicas
        if rows < ranks:
            raise DataError(f"{name} has {rows:,} rows, and each of the {ranks} ranks needs at least one.")
        if self.batching.even:
            repeats = sum(self.length(Place(0).on(ranks), rank) for rank in range(ranks)) - rows
            point_out_unevenness(name, self.batching, rows, rows // ranks, repeats, uplink.notify_or_print)

    def point_out_poor_mixing(self) -> None:
        """Give a notice if the table is sorted by a loaded column that has more values than the ranks have lanes."""
        index, ranks = self.table._index, self.num_replicas
        mixing, loaded = (
            Mixing(*index.mixing),
            {each.column.name for out in self.outputs.values() for each in out.members},
        )
        places = min(mixing.lanes * ranks, max(mixing.pieces, len(index.groups)))
        for name in (
            loaded & index.sorted_by.keys() if self.shuffle and len(self.table) > ranks * mixing.whole_rows else ()
        ):
            if index.sorted_by[name] > places:
                uplink.notify_or_print(
                    f"{self.table._spec.name} is sorted or partitioned by {name!r}, and this shuffle draws from "
                    f"{places:,} places at once, so many of its values are missing from long runs of batches. If it is "
                    "a label, write the table shuffled: df.orderBy(F.rand()).write.parquet(url)."
                )

    def begin_pass(self) -> Place:
        self.began_at, self.resumes_at = (self.resumes_at or Place(self.epoch)).on(self.num_replicas), None
        self.set_epoch(self.began_at.epoch + 1)
        return self.began_at


class Rows:
    """The values of one batch, and the numbers that seed a worker for it."""

    def __init__(self, columns: dict[str, Any], count: int, seeds: tuple[int, ...]) -> None:
        self._columns, self._count, self.seeds = columns, count, seeds

    def hand_over(self) -> dict[str, Any]:
        """Give the values away, since Lightning's `predict` keeps all that it takes for indices."""
        columns, self._columns = self._columns, {}
        return columns

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.hand_over(), self._count, self.seeds)  # To a worker.

    def __len__(self) -> int:
        return self._count


class RowBatches(BatchSampler):
    """Yields `Rows`. Each iteration is a new epoch."""

    sampler: ParquetSampler

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self.sampler)


class _Pass:
    """One pass over a rank's part. After an error or an interrupt, the next batch is still the one that was due."""

    def __init__(self, sampler: ParquetSampler) -> None:
        self._sampler, self._table, self._batching = sampler, sampler.table, sampler.batching
        self._began_at: Place | None = None  # Not before the first batch: a DataLoader with workers iterates twice.
        self._batches: Generator[Rows, None, None] | None = None
        self._step = self._steps = self._rank = self._step_for_comparing = 0

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Rows:
        if self._began_at is None:
            self._begin()
        if self._step >= self._steps:
            self._end()
            raise StopIteration
        if self._step == self._step_for_comparing and self._batching.shuffle:
            self._require_same_order()
        try:
            return self._next()
        except StoreUnavailable:
            return retrying(self._next, uplink.notify_or_print, lambda seconds: seconds > OUTAGE_PATIENCE, comfort="")

    def _begin(self) -> None:
        sampler = self._sampler
        self._rank, self._began_at = sampler.rank, sampler.begin_pass()
        self._steps = sampler.steps(self._began_at, self._rank)
        fewest = sampler.steps(self._began_at, sampler.num_replicas - 1)
        self._step_for_comparing = min(fewest - 1, _STEPS_BEFORE_COMPARING)
        self._announce(is_start=True)

    def _end(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None
            self._announce(is_start=False)

    def _announce(self, *, is_start: bool) -> None:
        assert self._began_at is not None
        is_resumed = any(stage.served for stage in self._began_at.stages)
        if self._batching.shuffle and not is_resumed:
            order = current.task.id, self._batching.seed, self._began_at.epoch
            note_pass(self._table._passes, self._table._spec.name, uplink.notify_or_print, order, is_start)

    def _require_same_order(self) -> None:
        """Ranks that deal the table differently would serve some rows twice, and others never. Nobody waits here."""
        assert self._began_at is not None
        self._step_for_comparing, own = -1, (self._batching.seed, self._began_at.epoch)
        topic = f"parquet/{self._table._index.fingerprint}/{self._batching.batch_size}"
        first = own
        with contextlib.suppress(RuntimeError):  # There is no store to compare in.
            first = Peers(topic).first(str(next(current.task.counters[topic])), own)
        if first != own:
            raise DataError(
                f"Rank {self._rank} shuffles {self._table._spec.name} with the seed {own[0]} in epoch {own[1]}, and "
                f"another rank with the seed {first[0]} in epoch {first[1]}, so their rows would overlap. Give all "
                "ranks the same seed, and start the same passes on all, or call loader.sampler.set_epoch(epoch)."
            )

    def _next(self) -> Rows:
        self._batches = self._batches or _read(self._sampler, self._place(), self._rank)
        try:
            rows = next(self._batches)
        except BaseException:
            self._batches = None
            raise
        self._step += 1
        return rows

    def _place(self) -> Place:
        assert self._began_at is not None
        return self._began_at.after(self._step * self._batching.batch_size)


def _read(sampler: ParquetSampler, place: Place, rank: int) -> Generator[Rows, None, None]:
    """Yield a rank's batches from a place on. Dropping the generator stops the threads that read ahead."""
    index, batching, length = sampler.table._index, sampler.batching, sampler.length(place, rank)
    seeds, served = (batching.seed, place.epoch), place.stages[-1].served
    group_rows, own = [rows for _, _, rows in index.groups], sampler.own_rows(place, rank)
    part = deal(group_rows, Mixing(*index.mixing), seeds if batching.shuffle else None, place.stages, rank)
    filler = (rank + place.epoch) % len(group_rows) if length > own else None
    stream = RowStream(index, sampler.table._open_files(), sampler.outputs, uplink.notify_or_print)
    with contextlib.closing(stream):
        cursor = Cursor(stream.windows(part, served, filler, compares_files=rank == 0))
        for start in range(0, length, batching.batch_size):
            columns = cursor.take(count := min(batching.batch_size, length - start))
            if batching.pad:
                columns[VALID] = np.arange(start, start + count) < own
            yield Rows(columns, count, (*seeds, rank, len(place.stages), served + start))


class ParquetDataset(Dataset):
    """Turns `Rows` into a batch."""

    def __init__(self, sampler: ParquetSampler, as_samples: bool) -> None:
        self._rows, self._as_samples = len(sampler.table), as_samples
        self._dtypes = {name: output.dtype for name, output in sampler.outputs.items()}

    def __len__(self) -> int:
        rank, ranks = rank_and_ranks()
        return share_of(self._rows, ranks, rank)

    def __getitem__(self, index: object) -> Any:
        raise TypeError("A ParquetData's rows are streamed, so they have no index. Iterate over its loader.")

    def __getitems__(self, rows: Rows) -> Any:
        if self._as_samples and get_worker_info() is not None:
            # A resume does not collate the earlier batches again, so a worker's streams must not depend on them.
            seed = hash(rows.seeds) % 2**32
            for reseed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                reseed(seed)
        return as_batch(rows.hand_over(), self._dtypes, self._as_samples)
