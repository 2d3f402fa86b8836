"""Lightning: its count of an epoch's batches is brought into line with a `ParquetData` loader that it has resumed.

Left alone it ends the epoch when its old count reaches the new length, which on more ranks leaves rows out.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from ...system.imports import is_a
from .patching import when_imported


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.loops.fit_loop", _patch, otherwise="resume a ParquetData only on the same ranks")


def _patch(module: ModuleType) -> None:
    real = module._FitLoop._load_combined_loader_states

    @functools.wraps(real)
    def load_states(self: Any) -> None:
        real(self)
        loader, *others = self._combined_loader.flattened
        if is_a(loader, "spark_torch_magic.runtime.rank.parquet.loader", "ParquetLoader") and not others:
            _align(loader, self.epoch_loop.batch_progress.current, self.trainer.limit_train_batches)

    module._FitLoop._load_combined_loader_states = load_states


def _align(loader: Any, counts: Any, limit: int | float) -> None:
    if (state := loader._loaded) is None or not counts.processed:
        return
    steps = limit if isinstance(limit, int) else int(len(loader) * limit)
    if steps >= len(loader):
        shift = (loader._steps_done() if state["stages"] else len(loader)) - counts.processed
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, max(getattr(counts, name) + shift, 0))
    elif state["stages"] and counts.processed >= steps:  # `limit_train_batches` has ended that epoch.
        loader.load_state_dict({**state, "epoch": state["epoch"] + 1, "stages": []})
