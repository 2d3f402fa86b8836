"""The DataLoader of a `ParquetData`, whose state any number of ranks can go on from."""

from __future__ import annotations

from typing import Any

from ...data.parquet.dealing import Stage
from ...data.stateful_loader import Progress, StatefulLoader
from .sampler import ParquetSampler, Place, RowBatches


class ParquetLoader(StatefulLoader):
    """Its state is the same on all ranks, and counts rows, so the batch size may change too."""

    sampler: ParquetSampler

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Passing a batch sampler would leave `batch_size` and `sampler`, which trainers read, unset.
        if isinstance(self.sampler, ParquetSampler):
            self.__dict__["batch_sampler"] = RowBatches(self.sampler, self.batch_size, self.drop_last)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next batches hold exactly the rows of that epoch which no rank had served."""
        if state.get("version") != 1 or "stages" not in state:
            raise ValueError("This is not the state of a ParquetData's loader, or it is from a newer release.")
        self.sampler.table._require_same_files(state["files"])
        if state["stages"] and state["seed"] != self._describe(Progress())["seed"]:
            was = "shuffle=False" if state["seed"] is None else f"shuffle=True, seed={state['seed']}"
            raise ValueError(f"This state is from the middle of an epoch with {was}. Make the loader with that.")
        self.sampler.set_epoch(state["epoch"])
        # The sampler has it too, since Accelerate's `prepare` builds a loader of its own around that.
        self._loaded, self.sampler.resumes_at = dict(state), _place_in(state)

    def _steps_done(self) -> int:
        """How many batches to count as served, so that the pass of the present state ends at the loader's length."""
        sampler = self.sampler
        return len(self) - sampler.steps(_place_in(self.state_dict()).on(sampler.num_replicas), sampler.rank)

    def _describe(self, progress: Progress) -> dict[str, Any]:
        sampler, began_at, place = self.sampler, progress.began_at, Place(self.sampler.epoch)
        # Rank 0's steps count, so that a rank which has one fewer gives the same state.
        if began_at is not None and not progress.is_exhausted and progress.served < sampler.steps(began_at, 0):
            place = began_at.after(progress.served * self.batch_size)
        return {
            "version": 1,
            "files": sampler.table._index.fingerprint,
            "seed": sampler.seed if sampler.shuffle else None,
            "epoch": place.epoch,
            "stages": [list(stage) for stage in place.stages if stage.served],
        }

    def _start_pass(self, progress: Progress) -> Any:
        if self._loaded is not None:
            self.sampler.resumes_at = _place_in(self._loaded)
        return self._iterate(is_resumed=bool(self._loaded and self._loaded["stages"]))


def _place_in(state: dict[str, Any]) -> Place:
    return Place(state["epoch"], tuple(Stage(*each) for each in state["stages"]))
