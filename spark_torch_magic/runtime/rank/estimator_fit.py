"""What the ranks of a `TorchEstimator` run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .groups import cuda, groups
from .uplink import current


def fit(train: Callable[..., Any], params: dict[str, Any], dtypes: dict[str, str], backend: str, *, shard: Any) -> Any:
    """Set the rank up as a cell's is, call `train`, and return its model."""
    import torch

    if (device := torch.device(current.device or "cpu")).type == "cuda":
        cuda.select(device, is_required="nccl" in backend)
    if backend != "none":
        groups.make_default(backend)
    shard.default_dtypes = {name: list if kind == "list" else getattr(torch, kind) for name, kind in dtypes.items()}
    model = train(shard, **params)
    # So that a notebook's function comes back as a copy, with the globals that were trained here.
    current.originals[:] = [each if isinstance(each, type) else None for each in current.originals]
    return model
