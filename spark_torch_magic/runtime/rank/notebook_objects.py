"""Fits training libraries' objects that were made in the notebook to this rank, or refuses them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from ..system.imports import is_a
from . import groups
from .patches import lightning

# These settle the number of processes when they are made, and in the notebook that is 1.
_MADE_FOR_ONE_PROCESS = (
    ("accelerate.accelerator", "Accelerator"),
    ("transformers.trainer", "Trainer"),
    *lightning.DRIVERS,
)


def adopt(values: Iterable[object], world_size: int) -> None:
    for value in values:
        if type(value) is functools.partial:
            adopt([*value.args, *value.keywords.values()], world_size)
        elif is_a(value, "transformers.training_args", "TrainingArguments"):
            _set_up_devices_again(value)
        elif world_size > 1 and any(is_a(value, *kind) for kind in _MADE_FOR_ONE_PROCESS):
            raise RuntimeError(
                f"This {type(value).__name__} was made in the notebook, for one process, so each rank would train "
                "a copy of its own. Create it in the code that the ranks run."
            )


def _set_up_devices_again(training_arguments: Any) -> None:
    """Clear the device set-up that `TrainingArguments` cached in the notebook, and redo it for this rank."""
    vars(training_arguments).pop("_setup_devices", None)
    training_arguments.device  # noqa: B018  Reading it does the work, and makes the process group.
    groups.treat_default_as_ours()
