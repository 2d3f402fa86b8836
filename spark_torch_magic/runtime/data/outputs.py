"""Converts a model's output to Arrow, for `predict` and `--out-table`. It does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..protocol.frame_spec import DataError
from ..system.imports import is_a

# Spark has no unsigned integers and no 16-bit floats.
_WIDENED = {"float16": "float32", "uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


def to_arrow(output: Any, rows: int, title: str = "The model's output") -> Any:
    """Convert a model's output for a batch of `rows` to an Arrow array. Tuples and dicts become structs."""
    if isinstance(output, Mapping | tuple):
        names = getattr(output, "_fields", None) or [f"_{number + 1}" for number in range(len(output))]
        pairs = output.items() if isinstance(output, Mapping) else zip(names, output, strict=True)
        parts = {str(name): to_arrow(part, rows, f"{title} {name!r}") for name, part in pairs if part is not None}
        if not parts:
            raise DataError(f"{title} is empty. Return a tensor with a row for each input row.")
        return pa.StructArray.from_arrays(list(parts.values()), list(parts))
    if is_a(output, "torch", "Tensor"):
        output = output.detach().cpu()
        output = (output.float() if str(output.dtype) == "torch.bfloat16" else output).numpy()
    shape = (len(output),) if isinstance(output, list) else getattr(output, "shape", None)
    if shape is None or tuple(shape[:1]) != (rows,):
        found = f"is a {type(output).__name__}" if shape is None else f"has the shape {tuple(shape)}"
        raise DataError(
            f"{title} {found} for a batch of {rows}. It needs one row for each input row: a tensor, an array or a "
            "list, or a tuple or dict of those. Mind that squeeze() also drops a batch of 1."
        )
    if isinstance(output, list):
        return pa.array([each.tolist() if hasattr(each, "tolist") else each for each in output])
    output = np.asarray(output)
    values = pa.array(output.astype(_WIDENED.get(output.dtype.name, output.dtype), copy=False).reshape(-1))
    for depth in range(output.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(output.shape[:depth]) + 1, dtype=np.int32) * output.shape[depth]
        values = pa.ListArray.from_arrays(offsets, values)
    return values
