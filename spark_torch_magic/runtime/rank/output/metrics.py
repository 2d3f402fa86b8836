"""Turns the values that are given to `report`, or that a library logs, into numbers for the live chart."""

from __future__ import annotations

import contextlib
import numbers
import sys
import time
from collections.abc import Mapping
from typing import Any

from ...protocol.messages import FromLibrary
from ..uplink import current, uplink
from ..uplink.gpu_values import GpuValue


def report_logged(step: int, logged: Mapping[str, Any]) -> None:
    """Chart what a library has logged. Whatever is not a number is left out."""
    values: dict[str, Any] = FromLibrary()
    for name, value in logged.items():
        with contextlib.suppress(TypeError, ValueError):
            values[str(name)] = to_number(name, value)
    if values and uplink.current is not None:
        current.note_score(values)
        from_gpu = any(type(number) is GpuValue for number in values.values())
        uplink.current.report((step, time.time(), values), from_gpu=from_gpu)


def to_number(name: str, value: Any) -> float | GpuValue:
    if type(value) is int:
        if abs(value) > sys.float_info.max:
            raise ValueError(f"report() keeps numbers as floats, and `{name}` is too large for one. Scale it down.")
        return float(value)
    if getattr(value, "is_cuda", False) and value.numel() == 1 and not value.is_complex():
        return GpuValue(value)  # Reading it here would make training wait for the GPU.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        number = value.item() if hasattr(value, "item") else value
        if type(number) is float or isinstance(number, numbers.Real):
            return float(number)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(f"report() takes numbers and one-element tensors, and `{name}` is a {type(value).__name__}{shape}.")
