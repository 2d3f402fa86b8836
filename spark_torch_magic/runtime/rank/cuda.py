"""A rank's GPU: choosing it, waiting for it, and the settings that come too late for it. ROCm shares CUDA's API."""

from __future__ import annotations

import os
import re
import sys
import warnings
from typing import Any

from ..system.stacks import Frame
from . import uplink

_READ_WHEN_CUDA_STARTS = re.compile(
    r"(CUDA|HIP)_(LAUNCH_BLOCKING|VISIBLE_DEVICES|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)"
    r"|PYTORCH_((CUDA_|HIP_)?ALLOC_CONF|NO_(CUDA|HIP)_MEMORY_CACHING)"
)


def select(device: Any, *, is_required: bool) -> None:
    """Make `device` the current one. If torch cannot use it and it is required, say why."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The error below has the same text.
        is_usable = torch.cuda.is_available()
    if is_usable:
        torch.cuda.set_device(device)
    elif is_required:
        raise RuntimeError(f"This job needs a GPU, but {why_unusable()}")


def why_unusable() -> str:
    """Explain, with a remedy, why `torch.cuda.is_available()` is false."""
    import torch

    subject = f"torch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return f"{subject} is a CPU build. Install a CUDA or ROCm build, or pass --cpu."
    reason = "it gives no reason"
    try:
        torch.cuda.init()  # Unlike `is_available`, this raises the driver's own complaint.
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].partition(" Please ")[0].rstrip(".")
    if re.search(r"too old|driver version is insufficient", reason):
        remedy = "Update the driver, or install a torch built for the CUDA version that nvidia-smi shows"
        return f"{subject} is built for CUDA {torch.version.cuda}: {reason}. {remedy}, or pass --cpu."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{subject} finds none: {reason}. Check the driver and CUDA_VISIBLE_DEVICES ({visible!r}), or pass --cpu."


def has_started() -> bool:
    return (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized()


def synchronise() -> None:
    """Wait for all that this process has queued on its GPUs, NCCL's collectives included."""
    if has_started():
        torch = sys.modules["torch"]
        for index in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(index):  # Or we would make a context on another rank's GPU.
                torch.cuda.synchronize(index)


def warn_of_late_settings() -> None:
    """Give a notice when the user's code sets a variable that CUDA or the process group has read already."""
    real_putenv = os.putenv

    def putenv(key: Any, value: Any) -> None:
        name = os.fsdecode(key)
        if _is_too_late(name) and os.environ.get(name) != os.fsdecode(value) and _is_called_by_user():
            uplink.notify(
                f"Setting {name} here has no effect, since the GPU was set up before this line. "
                f"Pass --env {name}=VALUE instead."
            )
        real_putenv(key, value)

    os.putenv = putenv  # `os.environ` calls it too.


def _is_too_late(name: str) -> bool:
    if name.startswith("TORCH_NCCL_"):
        return (dist := sys.modules.get("torch.distributed")) is not None and dist.is_initialized()
    return bool(_READ_WHEN_CUDA_STARTS.fullmatch(name)) and has_started()


def _is_called_by_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return Frame(frame.f_code.co_filename, 0, "").is_users
