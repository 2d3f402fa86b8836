"""Every change that a rank makes to another library, in a file for each.

Runs in a rank, and may import what `rank` may. None of those libraries is imported here: `when_imported` patches each
as it is imported, and gives a notice if it cannot.

Three patches run in other processes, and are with their code: the kernel's hook for clicks (in `view`), the warm
process's record of the environment variables that are read (`system/preload`, `warm`) and torchrun's pipes
(`agent/torchrun_main`).
"""

from __future__ import annotations

from . import (
    accelerate,
    ipython_display,
    lightning,
    lightning_checkpoints,
    lightning_loaders,
    pandas,
    python_environ,
    python_prompts,
    rich,
    torch_collectives,
    torch_extensions,
    torch_features,
    torch_groups,
    torch_meshes,
    tqdm,
    transformers,
    transformers_checkpoints,
)
from .patching import report_missed

__all__ = ["install", "report_missed"]


def install(*, on_gpu: bool, shares_gpu: bool, folder: str | None) -> None:
    """Call once, before the user's code. `folder` is the gang's, which a saved script does not have."""
    ipython_display.install()
    tqdm.install()
    rich.install()
    pandas.install()
    torch_features.install()
    torch_groups.install(shares_gpu)
    torch_collectives.install()
    torch_meshes.install()
    accelerate.install(on_gpu)
    lightning.install(on_gpu, shares_gpu)
    lightning_checkpoints.install()
    lightning_loaders.install()
    transformers.install()
    transformers_checkpoints.install()
    if folder is not None:
        torch_extensions.install(folder)
        python_prompts.install(folder)
    if on_gpu:
        python_environ.install()
