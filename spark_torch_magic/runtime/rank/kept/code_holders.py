"""Tells which values cannot lead to the user's functions, so that a task which reads them needs no other globals."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

_ATOMS = (int, float, complex, bool, str, bytes, range, type(None), ModuleType)
# The search is shallow, since it runs on every variable after every cell.
_MOST_ITEMS, _MOST_LEVELS = 64, 2


def is_plain_function(value: Any, name: str) -> bool:
    """Whether a value is the top-level function of this name, and holds only data."""
    if type(value) is not FunctionType or value.__qualname__ != name or value.__code__.co_name != name:
        return False
    return not value.__closure__ and all(map(is_data, (value.__defaults__, value.__kwdefaults__, vars(value))))


def is_data(value: Any, levels: int = _MOST_LEVELS) -> bool:
    """Whether a value surely holds no code: a number, text, an array, a tensor, or a few of those."""
    kind = type(value)
    if kind in (list, tuple, set, dict):
        if not levels or len(value) > _MOST_ITEMS:
            return False
        return all(is_data(each, levels - 1) for each in [*value, *(value.values() if kind is dict else ())])
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return not value.dtype.hasobject
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return not (value.requires_grad or vars(value))  # Hooks and a graph need a gradient.
    return kind in _ATOMS or kind is getattr(sys.modules.get("torch"), "device", None)
