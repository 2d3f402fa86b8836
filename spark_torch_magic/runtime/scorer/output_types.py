"""Fits a model's output to its column's type without losing a value, and finds the type that several outputs need."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..protocol.frame_spec import DataError

_DDL_NAMES = {
    "int8": "tinyint",
    "int16": "smallint",
    "int32": "int",
    "int64": "bigint",
    "bool": "boolean",
    "date32[day]": "date",
    "null": "string",
}
_MOST_DIGITS = 38  # In one of Spark's decimals.
_FAMILIES = (
    lambda kind: pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind),
    lambda kind: pa.types.is_string(kind) or pa.types.is_large_string(kind),
    pa.types.is_timestamp,
    pa.types.is_duration,
)


class _Misfit(Exception):
    """Some value would be dropped or changed."""


def fit(values: Any, kind: Any, *, is_declared: bool) -> Any:
    """Cast to `kind`, or raise a DataError with the `output_type` that would do. Only a declared type rounds."""
    try:
        return _cast(values, kind, is_declared)
    except (_Misfit, pa.ArrowException):
        was = f"output_type is {ddl(kind)}" if is_declared else f"The model's output was taken for {ddl(kind)}"
        both = common_type(kind, values.type)
        if both not in (None, kind):
            remedy = f'Pass output_type="{ddl(both)}".'
        else:
            remedy = f'If all rows are like these, pass output_type="{ddl(values.type)}". If not, return one type.'
        if both is not None and pa.types.is_struct(both) and len(kinds := {each.type for each in both}) == 1:
            remedy += f' For keys that differ from row to row, pass "map<string,{ddl(kinds.pop())}>".'
        raise DataError(f"{was}, which cannot hold all of a batch of {ddl(values.type)}. {remedy}") from None


def _cast(values: Any, kind: Any, may_round: bool) -> Any:
    have = values.type
    if have == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_struct(have) and pa.types.is_struct(kind):
        parts = dict(zip((each.name for each in have), values.flatten(), strict=True))
        if any(kind.get_field_index(name) < 0 and part.null_count < len(part) for name, part in parts.items()):
            raise _Misfit
        cast = [_cast(parts.get(each.name, pa.nulls(len(values))), each.type, may_round) for each in kind]
        return pa.StructArray.from_arrays(cast, fields=list(kind), mask=values.is_null())
    if pa.types.is_list(have) and (pa.types.is_map(kind) or pa.types.is_list(kind)):
        ends = np.concatenate([[0], np.cumsum(values.value_lengths().fill_null(0).to_numpy())])
        offsets = pa.array(ends, pa.int32(), mask=np.append(values.is_null().to_numpy(zero_copy_only=False), False))
        if pa.types.is_map(kind):
            entry = pa.struct({"key": kind.key_type, "value": kind.item_type}.items())
            return pa.MapArray.from_arrays(offsets, *_cast(values.flatten(), entry, may_round).flatten())
        return pa.ListArray.from_arrays(offsets, _cast(values.flatten(), kind.value_type, may_round))
    counts_as = pa.int8() if have == pa.bool_() else have
    if not any(is_in(counts_as) and is_in(kind) for is_in in _FAMILIES):
        raise _Misfit
    cast = values.cast(kind)  # Arrow itself refuses to cut a fraction off, or to overflow a whole number.
    if pa.types.is_floating(have) and kind == pa.float32():
        is_kept = pc.equal(pc.is_finite(cast), pc.is_finite(values)) if may_round else pc.equal(cast.cast(have), values)
        if pc.all(pc.or_(is_kept, pc.is_nan(values))).as_py() is False:
            raise _Misfit
    elif not may_round and any(map(pa.types.is_decimal, (have, kind))) and not cast.cast(have).equals(values):
        raise _Misfit
    return cast


def common_type(one: Any, other: Any) -> Any:
    """Return the type that holds the values of both, or None if there is none."""
    if one == other or pa.null() in (one, other):
        return other if one == pa.null() else one
    if pa.types.is_list(one) and pa.types.is_list(other):
        return None if (item := common_type(one.value_type, other.value_type)) is None else pa.list_(item)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        ours, theirs = ({each.name: each.type for each in kind} for kind in (one, other))
        fields = {name: common_type(ours.get(name, kind), kind) for name, kind in (ours | theirs).items()}
        return None if any(each is None for each in fields.values()) else pa.struct(fields.items())
    if all(map(pa.types.is_integer, (one, other))):
        return pa.int64()
    if all(map(pa.types.is_decimal, (one, other))):
        return pa.decimal128(_MOST_DIGITS, max(one.scale, other.scale))
    return pa.float64() if all(map(_FAMILIES[0], (one, other))) else None


def leaves(kind: Any) -> list[Any]:
    """List the types of the innermost values. That of an empty dict's counts as unknown, like that of a None."""
    if pa.types.is_struct(kind):
        return [leaf for each in kind for leaf in leaves(each.type)] or [pa.null()]
    return leaves(kind.value_type) if pa.types.is_list(kind) else [kind]


def _quoted(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else f"`{name.replace('`', '``')}`"


def ddl(kind: Any) -> str:
    """Write an Arrow type as Spark's. One that is unknown is written as text."""
    if pa.types.is_map(kind):
        return f"map<{ddl(kind.key_type)},{ddl(kind.item_type)}>"
    if pa.types.is_list(kind):
        return f"array<{ddl(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{','.join(f'{_quoted(each.name)}:{ddl(each.type)}' for each in kind)}>"
    if pa.types.is_timestamp(kind):
        return "timestamp" if kind.tz else "timestamp_ntz"
    return _DDL_NAMES.get(str(kind), str(kind).replace("decimal128", "decimal"))
