"""Converts a model's output to Arrow, for `predict` and `--out-table`. It does not import torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..protocol.frame_spec import DataError
from ..system.imports import is_a

# Spark has no unsigned integers and no 16-bit floats.
_WIDENED = {"float16": "float32", "uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_CACHE_KEYS = ("past_key_values", "cache_params")  # What Transformers' models keep for generating their next token.
_SCALARS = (bool, int, float, str, bytes, type(None))


class AmbiguousList(DataError):
    """A list of tensors could be a batch's rows, or a model's heads. A batch of another size tells which."""


def to_arrow(output: Any, rows: int, title: str = "The model's output", kind: Any = None, may_ask: bool = False) -> Any:
    """Convert a model's output for a batch of `rows` to an Arrow array. Tuples and dicts become structs.

    `kind` is the Arrow type that it will be cast to, if that is known, and settles what is ambiguous. Without one, and
    with `may_ask`, that raises AmbiguousList.
    """
    if isinstance(output, list) and output and all(tuple(getattr(each, "shape", ()))[:1] == (rows,) for each in output):
        if may_ask and kind is None and len(output) == rows:
            raise AmbiguousList(title)
        output = tuple(output) if len(output) != rows or _is(kind, pa.types.is_struct) else output
    if _is_dataclass(output) or is_a(output, "pandas", "DataFrame"):
        output = _as_dict(output)
    if isinstance(output, Mapping | tuple):
        pairs = output.items() if isinstance(output, Mapping) else zip(_names_of(output, kind), output, strict=True)
        parts = {
            str(name): to_arrow(part, rows, f"{title} {name!r}", _field_type(kind, str(name)), may_ask)
            for name, part in pairs
            if not (part is None or name in _CACHE_KEYS or is_a(part, "transformers.cache_utils", "Cache"))
        }
        if not parts:
            raise DataError(f"{title} is empty. Return a tensor with a row for each input row.")
        return pa.StructArray.from_arrays(list(parts.values()), list(parts))
    if is_a(output, "torch", "Tensor"):
        output = output.detach().cpu()
        output = (output.float() if output.is_floating_point() and output.element_size() < 4 else output).numpy()
    shape = (len(output),) if isinstance(output, list) else getattr(output, "shape", None)
    if shape is None or tuple(shape[:1]) != (rows,):
        found = f"is a {type(output).__name__}" if shape is None else f"has the shape {tuple(shape)}"
        raise DataError(
            f"{title} {found} for a batch of {rows}. It needs one row for each input row: a tensor, an array or a "
            "list, or a tuple or dict of those. Mind that squeeze() also drops a batch of 1."
        )
    try:
        if isinstance(output, list) or (output := np.asarray(output)).dtype == object:
            return pa.array([_plain(each.tolist() if hasattr(each, "tolist") else each, kind) for each in output])
        return _from_numpy(output, title)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(
            f"{title} cannot be stored ({error}). Convert it to numbers, text, or lists and dicts of those."
        ) from None


def _from_numpy(array: Any, title: str) -> Any:
    if array.dtype == np.uint64 and array.size and array.max() >= 1 << 63:
        raise DataError(f"{title} has a number of 2**63 or more, which Spark cannot hold. View it as int64.")
    values = pa.array(array.astype(_WIDENED.get(array.dtype.name, array.dtype), copy=False).reshape(-1))
    for depth in range(array.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(array.shape[:depth]) + 1, dtype=np.int32) * array.shape[depth]
        values = pa.ListArray.from_arrays(offsets, values)
    return values


def _plain(value: Any, kind: Any) -> Any:
    """Turn one row's value into what pyarrow takes. A map becomes a list of its entries."""
    if type(value) in _SCALARS:
        return value
    if hasattr(value, "tolist"):  # Arrow takes numpy's numbers and flat arrays itself, and keeps their width.
        is_native = isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 1)
        return value if is_native and value.dtype.name not in (*_WIDENED, "object") else _plain(value.tolist(), kind)
    if _is_dataclass(value):
        value = _as_dict(value)
    if isinstance(value, tuple) and (_is(kind, pa.types.is_struct) or _is_mixed(value)):
        value = dict(zip(_names_of(value, kind), value, strict=True))
    if isinstance(value, Mapping) and _is(kind, pa.types.is_map):
        return [{"key": _plain(key, None), "value": _plain(each, kind.item_type)} for key, each in value.items()]
    if isinstance(value, Mapping):
        return {str(name): _plain(each, _field_type(kind, str(name))) for name, each in value.items()}
    if isinstance(value, list | tuple) and not all(type(each) in _SCALARS for each in value):
        return [_plain(each, kind.value_type if _is(kind, pa.types.is_list) else None) for each in value]
    return value


def _is_mixed(items: tuple[Any, ...]) -> bool:
    """Whether a tuple has both text and something else, such as a label with its score, and so can be no array."""
    return len({isinstance(each, str) for each in items if each is not None}) > 1


def _is(kind: Any, test: Any) -> bool:
    return kind is not None and bool(test(kind))


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type)


def _as_dict(value: Any) -> dict[str, Any]:
    names = [each.name for each in dataclasses.fields(value)] if _is_dataclass(value) else None
    return dict(value.items()) if names is None else {name: getattr(value, name) for name in names}


def _names_of(items: tuple[Any, ...], kind: Any) -> list[str]:
    """Name a tuple's items: by its own fields, by those of the wanted struct, or else by position."""
    numbered = [f"_{number + 1}" for number in range(len(items))]
    wanted = [each.name for each in kind] if _is(kind, pa.types.is_struct) else []
    is_renamed = len(wanted) == len(items) and not set(wanted) & set(numbered)
    return list(getattr(items, "_fields", None) or (wanted if is_renamed else numbered))


def _field_type(kind: Any, name: str) -> Any:
    return next((each.type for each in kind if each.name == name), None) if _is(kind, pa.types.is_struct) else None
