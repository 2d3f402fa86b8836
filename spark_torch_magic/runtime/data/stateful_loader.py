"""DataLoaders that can say how far their pass has come, and go on from there: their base, and that of a shard."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from .loader import EpochSampler, already_collated


class StatefulLoader(DataLoader):
    """A DataLoader with `state_dict` and `load_state_dict`. The batches that were served are not read again."""

    _served = 0  # The batches of the newest pass.
    _is_exhausted = False
    _loaded: dict[str, Any] | None = None  # A state in the middle of a pass, until the next batch is asked for.
    _blanks = 0  # How many times to serve None first, which brings a counter around the loader to its place.

    def __iter__(self) -> Any:
        return LoaderIterator(self)

    def _start_pass(self) -> Any:
        """Return an iterator of batches, from the state that was loaded or else of the next epoch."""
        raise NotImplementedError

    def _iterate(self, *, is_resumed: bool) -> Any:
        self._is_exhausted = False
        # A pass drew its workers' seed when it first began. Drawing it again must not shift the global stream.
        with torch.random.fork_rng(devices=[], enabled=is_resumed):
            return super().__iter__()


class ShardLoader(StatefulLoader):
    """The DataLoader of a shard. It can go on within an epoch only on the same shard."""

    notify: Callable[[str], None] = print
    _is_prefetching = False

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the number of its batches that have been served. After its last, that is the next epoch."""
        sampler, is_in_pass = self._epoch_sampler, 0 < self._served < len(self)
        # Workers start a pass before its first batch is asked for.
        has_begun = is_in_pass or (self._served == 0 and self._is_prefetching)
        place = {"epoch": sampler.epoch_of_pass if has_begun else sampler.epoch, "batches": self._served * is_in_pass}
        return self._loaded or {"version": 1, **place, **self._layout()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next batch be the one that was due. With another batch size or shard, its epoch begins again."""
        if state.get("version") != 1 or "batches" not in state:
            raise ValueError("This is not the state of a shard's loader, or it is from a newer release.")
        self._epoch_sampler.set_epoch(state["epoch"])
        changed = [name.replace("_", " ") for name, value in self._layout().items() if state[name] != value]
        if changed and state["batches"]:
            self.notify(f"A loader begins its epoch again, since its state is for other {' and '.join(changed)}.")
        self._loaded = {**state, **self._layout(), "batches": 0 if changed else state["batches"]}

    @property
    def _epoch_sampler(self) -> EpochSampler:
        sampler: EpochSampler = self.sampler
        return sampler

    def _layout(self) -> dict[str, Any]:
        sampler = self._epoch_sampler
        return {"ranks": sampler.num_replicas, "rows": len(sampler), "rows_per_batch": self.batch_size}

    def _start_pass(self) -> Any:
        loaded, self._loaded, self._served, self._is_prefetching = self._loaded, None, 0, self.num_workers > 0
        if loaded is None:
            return self._iterate(is_resumed=False)
        self._served = loaded["batches"]
        # A collate_fn may draw from its worker's random stream, which only running it again puts right.
        replayed = self._served if self.num_workers and self.collate_fn is not already_collated else 0
        self._epoch_sampler.resumes_at = loaded["epoch"], (self._served - replayed) * self.batch_size
        return itertools.islice(self._iterate(is_resumed=self._served > 0), replayed, None)


class LoaderIterator:
    """One pass over a `StatefulLoader`, which counts its batches, and starts afresh if a state is loaded meanwhile."""

    def __init__(self, loader: StatefulLoader) -> None:
        self._loader = loader
        self._batches = loader._start_pass()

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if loader._loaded is not None:
            self._batches = loader._start_pass()
        if loader._blanks:
            loader._blanks -= 1
            return None
        try:
            batch = next(self._batches)
        except StopIteration:
            loader._is_exhausted = True
            raise
        loader._served += 1
        return batch
