"""DataLoaders that can say how far their pass has come, and go on from there: their base, and that of a shard."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..system.storage import StoreUnavailable
from .loader import EpochSampler, already_collated


@dataclass
class Progress:
    """How far one pass has come."""

    served: int = 0  # Batches.
    began_at: Any = None  # In the sampler's terms, once that has begun.
    is_exhausted: bool = False


class StatefulLoader(DataLoader):
    """A DataLoader with `state_dict` and `load_state_dict`. The batches that were served are not read again."""

    _progress = Progress()  # Of the pass that was used last.
    _loaded: dict[str, Any] | None = None  # A state, until a batch has been served from it.
    _blanks = 0  # How many times to serve None first, which brings a counter around the loader to its place.

    def __iter__(self) -> Any:
        return LoaderIterator(self)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how much of it has been served. After its last batch, that is the next epoch."""
        return self._state_of_pass(self._progress)

    def _state_of_pass(self, progress: Progress | None) -> dict[str, Any]:
        """The state of a certain pass, or with None of one that is yet to serve a batch."""
        unused = Progress() if self._progress.served else self._progress
        return dict(self._loaded or self._describe(progress or unused))

    def _describe(self, progress: Progress) -> dict[str, Any]:
        raise NotImplementedError

    def _start_pass(self, progress: Progress) -> Any:
        """Return an iterator of batches, from the state that was loaded or else of the next epoch."""
        raise NotImplementedError

    def _iterate(self, *, is_resumed: bool) -> Any:
        # A pass drew its workers' seed when it first began. Drawing it again must not shift the global stream.
        with torch.random.fork_rng(devices=[], enabled=is_resumed):
            return super().__iter__()


class ShardLoader(StatefulLoader):
    """The DataLoader of a shard. It can go on within an epoch only on the same shard."""

    sampler: EpochSampler
    notify: Callable[[str], None] = print

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next batch be the one that was due. With another batch size or shard, its epoch begins again."""
        if state.get("version") != 1 or "batches" not in state:
            raise ValueError("This is not the state of a shard's loader, or it is from a newer release.")
        self.sampler.set_epoch(state["epoch"])
        changed = [name.replace("_", " ") for name, value in self._layout().items() if state[name] != value]
        if changed and state["batches"]:
            self.notify(f"A loader begins its epoch again, since its state is for other {' and '.join(changed)}.")
        self._loaded = {**state, **self._layout(), "batches": 0 if changed else state["batches"]}
        self.sampler.resumes_at = state["epoch"], self._loaded["batches"] * self.batch_size

    def _describe(self, progress: Progress) -> dict[str, Any]:
        is_in_pass = progress.began_at is not None and progress.served < len(self)
        epoch, batches = (progress.began_at, progress.served) if is_in_pass else (self.sampler.epoch, 0)
        return {"version": 1, "epoch": epoch, "batches": batches, **self._layout()}

    def _layout(self) -> dict[str, Any]:
        return {"ranks": self.sampler.num_replicas, "rows": len(self.sampler), "rows_per_batch": self.batch_size}

    def _start_pass(self, progress: Progress) -> Any:
        if self._loaded is None:
            return self._iterate(is_resumed=False)
        progress.served = served = self._loaded["batches"]
        # A collate_fn may draw from its worker's random stream, which only running it again puts right.
        replayed = served if self.num_workers and self.collate_fn is not already_collated else 0
        self.sampler.resumes_at = self._loaded["epoch"], (served - replayed) * self.batch_size
        return itertools.islice(self._iterate(is_resumed=served > 0), replayed, None)


class LoaderIterator:
    """One pass over a `StatefulLoader`, which counts its batches, and starts afresh if a state is loaded meanwhile."""

    def __init__(self, loader: StatefulLoader) -> None:
        self._loader = loader
        self._start()

    def _start(self) -> None:
        loader = self._loader
        self._started_from, self._was_interrupted = loader._loaded, False
        self._progress = loader._progress = Progress()
        self._batches = loader._start_pass(self._progress)
        if loader.num_workers:  # They begin a pass before its first batch is asked for.
            self._note_beginning()

    def _note_beginning(self) -> None:
        if self._progress.began_at is None:  # Lightning's `predict` makes a copy of the loader with another sampler.
            self._progress.began_at = getattr(self._loader.sampler, "began_at", None)

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._was_interrupted:  # torch may have dropped a batch.
            loader.load_state_dict(loader._state_of_pass(self._progress))
        if loader._loaded is not None and loader._loaded is not self._started_from:
            self._start()
        if loader._blanks:
            loader._blanks -= 1
            return None
        progress = loader._progress = self._progress
        try:
            batch = next(self._batches)
        except StopIteration:
            progress.is_exhausted, loader._loaded = True, None
            raise
        except BaseException as error:
            self._was_interrupted = isinstance(error, StoreUnavailable) or not isinstance(error, Exception)
            raise
        finally:
            self._note_beginning()
        progress.served, loader._loaded = progress.served + 1, None
        return batch
