"""Turns a model as it was trained into one that works in a notebook."""

from __future__ import annotations

from typing import Any

from .imports import is_a

# A wrapper's module and class, and the attribute that holds what it wraps.
_WRAPPERS = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
)


def unwrap(item: Any) -> Any:
    """What a wrapper holds, or else the item itself."""
    if is_a(item, "torch.nn", "Module"):
        for module, name, attribute in _WRAPPERS:
            if is_a(item, module, name):
                return getattr(item, attribute)
    return item
