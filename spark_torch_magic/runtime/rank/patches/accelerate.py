"""Accelerate, and the Transformers `Trainer` that is built on it."""

from __future__ import annotations

import functools
import inspect
import os
from types import ModuleType
from typing import Any

from ...system import imports
from .. import uplink
from . import torch_groups


def install(on_gpu: bool) -> None:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if not on_gpu:
        imports.when_imported("accelerate.state", _stay_on_cpu)
    if world_size > 1 and not on_gpu:
        imports.when_imported("accelerate.state", _share_gradients_on_cpu)
    imports.when_imported("accelerate.accelerator", _leave_shards_whole)
    imports.when_imported("accelerate", functools.partial(_launch_in_place, world_size=world_size))


def _stay_on_cpu(state: ModuleType) -> None:
    """No variable hides Apple's GPU from a CPU job, and Accelerate would choose it."""
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")


def _share_gradients_on_cpu(state: ModuleType) -> None:
    """Unless told `cpu=True`, Accelerate takes a CPU rank for a lone process.

    ACCELERATE_USE_CPU would not do: a bare `PartialState()` ignores it, and it turns DeepSpeed off.
    """
    real = state.PartialState._prepare_backend

    @functools.wraps(real)
    def prepare_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        return real(self, True, *args, **kwargs)

    state.PartialState._prepare_backend = prepare_backend


def _leave_shards_whole(accelerator: ModuleType) -> None:
    """A shard's loader is this rank's part already. Split again, most rows would never be seen."""
    real = accelerator.prepare_data_loader

    @functools.wraps(real)
    def prepare_data_loader(loader: Any, *args: Any, **options: Any) -> Any:
        if not imports.is_a(getattr(loader, "sampler", None), "spark_torch_magic.runtime.data.loader", "Epochs"):
            return real(loader, *args, **options)
        options.update(num_processes=1, process_index=0, split_batches=False, dispatch_batches=False)
        options.pop("torch_device_mesh", None)
        prepared = real(loader, *args, **options)
        prepared._drop_last = True  # Or `gather_for_metrics` cuts off padding that nobody added.
        return prepared

    vars(accelerator)["prepare_data_loader"] = prepare_data_loader


def _launch_in_place(accelerate: ModuleType, world_size: int) -> None:
    real = accelerate.notebook_launcher

    @functools.wraps(real)
    def notebook_launcher(*args: Any, **kwargs: Any) -> None:
        options = inspect.signature(real).bind(*args, **kwargs).arguments
        if options.get("num_processes") not in (None, world_size):
            uplink.notify(f"notebook_launcher's num_processes is ignored: it runs on this job's {world_size} ranks.")
        if precision := options.get("mixed_precision"):
            os.environ["ACCELERATE_MIXED_PRECISION"] = precision.lower()
        options["function"](*options.get("args", ()))

    for module in (accelerate, accelerate.launchers):
        vars(module)["notebook_launcher"] = notebook_launcher


def set_up_devices_again(training_arguments: Any) -> None:
    """They remember the notebook's single process."""
    vars(training_arguments).pop("_setup_devices", None)
    training_arguments.device  # noqa: B018  Reading it does the work, and makes the process group.
    torch_groups.treat_default_as_ours()
