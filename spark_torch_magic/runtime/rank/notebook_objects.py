"""Makes training libraries join the job's ranks. None is imported here: each is patched if it arrives."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from ..system.imports import is_a
from .patches import accelerate, lightning
from .results import sharded

# These settle the number of processes when they are made, and in the notebook that is 1.
_MADE_FOR_ONE_PROCESS = (
    ("accelerate.accelerator", "Accelerator"),
    ("transformers.trainer", "Trainer"),
    *lightning.DRIVERS,
)


def install(*, on_gpu: bool, shares_gpu: bool) -> None:
    accelerate.install(on_gpu)
    lightning.install(on_gpu, shares_gpu)
    sharded.install()


def adopt(values: Iterable[object], world_size: int) -> None:
    """Fit what the notebook sent to this rank, or refuse it."""
    for value in values:
        if type(value) is functools.partial:
            adopt([*value.args, *value.keywords.values()], world_size)
        elif is_a(value, "transformers.training_args", "TrainingArguments"):
            accelerate.set_up_devices_again(value)
        elif world_size > 1 and any(is_a(value, *kind) for kind in _MADE_FOR_ONE_PROCESS):
            raise RuntimeError(
                f"This {type(value).__name__} was made in the notebook, for one process, so each rank would train "
                "a copy of its own. Create it in the code that the ranks run."
            )
