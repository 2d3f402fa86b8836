"""Accelerate, and the Transformers `Trainer` that is built on it.

CPU ranks stay on the CPU and share gradients, a shard's loader is not split again, and `notebook_launcher` runs its
function on the ranks that exist. Each function below gives its reason.
"""

from __future__ import annotations

import functools
import inspect
import os
from types import ModuleType
from typing import Any

from ...system import imports
from ..uplink import uplink
from .patching import expect_parameters, replace, when_imported


def install(on_gpu: bool) -> None:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if not on_gpu:
        when_imported("accelerate.state", _stay_on_cpu, otherwise="it may choose a GPU in a CPU job")
    if world_size > 1 and not on_gpu:
        when_imported("accelerate.state", _share_gradients_on_cpu, otherwise="ranks share gradients only with cpu=True")
    when_imported("accelerate.accelerator", _leave_shards_whole, otherwise="do not `prepare` a shard's loader")
    launch_in_place = functools.partial(_launch_in_place, world_size=world_size)
    when_imported("accelerate", launch_in_place, otherwise="notebook_launcher starts processes of its own on each rank")


def _stay_on_cpu(state: ModuleType) -> None:
    """Keep Accelerate on the CPU in a CPU job. No environment variable hides Apple's GPU from it."""
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")


def _share_gradients_on_cpu(state: ModuleType) -> None:
    """Make Accelerate act as if told `cpu=True`. Otherwise it takes a CPU rank for a lone process.

    ACCELERATE_USE_CPU would not do: a bare `PartialState()` ignores it, and it turns DeepSpeed off.
    """
    real = state.PartialState._prepare_backend
    expect_parameters(real, "cpu")

    @functools.wraps(real)
    def prepare_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        return real(self, True, *args, **kwargs)

    state.PartialState._prepare_backend = prepare_backend


def _leave_shards_whole(accelerator: ModuleType) -> None:
    """Stop `prepare` from splitting a shard's loader, which is this rank's part already."""
    real = accelerator.prepare_data_loader
    expect_parameters(real, "num_processes", "process_index", "split_batches", "dispatch_batches")

    @functools.wraps(real)
    def prepare_data_loader(loader: Any, *args: Any, **options: Any) -> Any:
        if not imports.is_a(getattr(loader, "sampler", None), "spark_torch_magic.runtime.data.loader", "PartSampler"):
            return real(loader, *args, **options)
        options.update(num_processes=1, process_index=0, split_batches=False, dispatch_batches=False)
        options.pop("torch_device_mesh", None)
        prepared = real(loader, *args, **options)
        prepared._drop_last = True  # Or `gather_for_metrics` cuts off padding that nobody added.
        return prepared

    vars(accelerator)["prepare_data_loader"] = prepare_data_loader


def _launch_in_place(accelerate: ModuleType, world_size: int) -> None:
    """Make `notebook_launcher` call its function on this rank, instead of starting processes."""
    real = accelerate.notebook_launcher
    expect_parameters(real, "function", "args", "num_processes", "mixed_precision")

    @functools.wraps(real)
    def notebook_launcher(*args: Any, **kwargs: Any) -> None:
        options = inspect.signature(real).bind(*args, **kwargs).arguments
        if options.get("num_processes") not in (None, world_size):
            uplink.notify_once(
                f"notebook_launcher's num_processes is ignored: it runs on this job's {world_size} ranks. "
                "Choose their number with -n."
            )
        if precision := options.get("mixed_precision"):
            os.environ["ACCELERATE_MIXED_PRECISION"] = precision.lower()
        options["function"](*options.get("args", ()))

    for module in (accelerate, accelerate.launchers):
        replace(module, "notebook_launcher", notebook_launcher)
