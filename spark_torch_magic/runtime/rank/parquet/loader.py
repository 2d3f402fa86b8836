"""The DataLoader of a `ParquetData`, whose state any number of ranks can go on from."""

from __future__ import annotations

from typing import Any

from ...data.parquet.dealing import Stage
from ...data.stateful_loader import StatefulLoader
from .sampler import ParquetSampler, Place, RowBatches


class ParquetLoader(StatefulLoader):
    """Its state is the same on all ranks, and counts rows, so the batch size may change too."""

    sampler: ParquetSampler

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Passing a batch sampler would leave `batch_size` and `sampler`, which trainers read, unset.
        if isinstance(self.sampler, ParquetSampler):
            self.__dict__["batch_sampler"] = RowBatches(self.sampler, self.batch_size, self.drop_last)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many rows each rank has served of it. After its last batch, that is the next epoch."""
        sampler, place = self.sampler, self._place()
        return {
            "version": 1,
            "files": sampler.table._index.fingerprint,
            "seed": sampler.seed if sampler.shuffle else None,
            "epoch": place.epoch,
            "stages": [list(stage) for stage in place.stages if stage.served],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next batches hold exactly the rows of that epoch which no rank had served."""
        if state.get("version") != 1 or "stages" not in state:
            raise ValueError("This is not the state of a ParquetData's loader, or it is from a newer release.")
        self.sampler.table._require_same_files(state["files"])
        if state["stages"] and state["seed"] != self.state_dict()["seed"]:
            was = "shuffle=False" if state["seed"] is None else f"shuffle=True, seed={state['seed']}"
            raise ValueError(f"This state is from the middle of an epoch with {was}. Make the loader with that.")
        self.sampler.set_epoch(state["epoch"])
        self._loaded = dict(state)

    def _steps_left(self) -> int:
        return self.sampler.steps(self._place().on(self.sampler.num_replicas), self.sampler.rank)

    def _place(self) -> Place:
        sampler, began_at = self.sampler, self.sampler.began_at
        if self._loaded is not None:
            return Place(self._loaded["epoch"], tuple(Stage(*each) for each in self._loaded["stages"]))
        # Rank 0's steps count, so that a rank which has one fewer gives the same state.
        if began_at is not None and not self._is_exhausted and self._served < sampler.steps(began_at, 0):
            return began_at.after(self._served * self.batch_size)
        return sampler.resumes_at or Place(sampler.epoch)

    def _start_pass(self) -> Any:
        place = None if self._loaded is None else self._place()
        self._loaded, self._served = None, 0
        if isinstance(self.sampler, ParquetSampler):  # Not in the copy that Lightning's `predict` makes.
            self.sampler.resumes_at, self.sampler.began_at = place, None
        return self._iterate(is_resumed=bool(place and place.stages))
