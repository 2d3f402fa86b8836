"""Pickles Transformers' models so that they still give hidden states and attentions in another process.

The library keeps two things for that in globals of its own: which layers each class records, which it notes only when a
model is constructed, and the collector that its hooks write to.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ..system.imports import is_a

_MODELS = "transformers.modeling_utils"
_CAPTURING = "transformers.utils.output_capturing"


def reduce(item: Any) -> tuple[Any, ...] | None:
    """Return how to rebuild a model or the hooks' collector, or None for anything else."""
    if is_a(item, _MODELS, "PreTrainedModel") and type(item).__reduce__ is vars(object)["__reduce__"]:
        make, arguments, state, *_ = item.__reduce_ex__(5)
        return make, arguments, state, None, None, _restore
    if is_a(item, _CAPTURING, "CompileableContextVar") and item is _collector():
        return _collector, ()
    return None


def _collector() -> Any:
    return importlib.import_module(_CAPTURING)._active_collector


def _restore(model: Any, state: Any) -> None:
    model.__setstate__(state)
    if (registry := getattr(sys.modules[_MODELS], "_CAN_RECORD_REGISTRY", None)) is not None:
        registry.update({str(type(model)): model._can_record_outputs})  # Versions differ in `__setitem__`'s key.
