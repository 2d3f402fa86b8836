"""Turns `predict`'s `inputs` and `dtypes` into the columns to select in Spark, and the arguments for the model."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import LaunchError
from ..placement.dataframes import converts_to_arrow
from ..runtime.data.table import no_such_column
from ..runtime.protocol.scoring_plan import Input, Source
from ..runtime.rank.results.unwrap import unwrap
from ..runtime.system.imports import is_a

_INTEGERS = {"ByteType", "ShortType", "IntegerType", "LongType"}
_SCALARS = {*_INTEGERS, "FloatType", "DoubleType", "DecimalType", "BooleanType"}
_TIMES = {"DateType", "TimestampType", "TimestampNTZType", "DayTimeIntervalType"}
_USAGE = "inputs is a column's name, a list of names or of lists to stack, or a dict of those by keyword"


class CallSignature(NamedTuple):
    """How a model can be called. It is plain data, so that a saved model need not be loaded to tell."""

    parameters: list[list[Any]] | None  # Each one's name, kind and whether it is optional. Native code may have none.
    is_module: bool

    @classmethod
    def of(cls, model: Any) -> CallSignature:
        is_module, parameters = is_a(model, "torch.nn", "Module"), None
        with contextlib.suppress(TypeError, ValueError):
            found = inspect.signature(unwrap(model).forward if is_module else model).parameters.values()
            parameters = [[each.name, each.kind.name, each.default is not each.empty] for each in found]
        return cls(parameters, is_module)

    def accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            return self.parameters is None or bool(self._signature().bind(*args, **kwargs))
        except TypeError:
            return False

    def __str__(self) -> str:
        return str(self._signature()).replace("=Ellipsis", "=...")

    def _signature(self) -> inspect.Signature:
        make = inspect.Parameter
        listed = self.parameters or ()
        return inspect.Signature(
            [
                make(name, getattr(make, kind), default=... if has_default else make.empty)
                for name, kind, has_default in listed
            ]
        )


class Arguments:
    """Checks `inputs` against a DataFrame's schema and the model's signature, and plans the call.

    `expressions` are the SQL to select, over columns renamed to `_0`, `_1` and so on. `sources` describes each
    expression, `inputs` each of the model's arguments, and `call` says how they are passed. `has_no_null` is
    the SQL condition for the rows that the model gets.
    """

    def __init__(self, signature: CallSignature, schema: Any, inputs: Any, dtypes: Mapping[str, Any]) -> None:
        self.expressions: list[str] = []
        self.sources: list[Source] = []
        self.vectors: set[str] = set()  # The expressions that are pyspark.ml vectors, which the caller unwraps.
        self._conditions: dict[str, None] = {}
        self._fields = {field.name: (f"_{at}", field.dataType) for at, field in enumerate(schema.fields)}
        self._counts = Counter(schema.names)
        self.call, named = _plan_call(signature, inputs)
        if not isinstance(dtypes, Mapping):
            raise TypeError(f"dtypes maps inputs to types, such as {{'ids': torch.int64}}; got {dtypes!r:.80}.")
        for name in dtypes.keys() - {*named, *columns_in(inputs)}:
            raise LaunchError(f"dtypes names {name!r}, which is none of the inputs.")
        self.inputs = tuple(self._add_input(name, columns, dtypes) for name, columns in named.items())
        self.has_no_null = " and ".join(self._conditions)

    def _add_input(self, name: str, columns: str | Sequence[str], dtypes: Mapping[str, Any]) -> Input:
        names, first = [columns] if isinstance(columns, str) else columns, len(self.sources)
        dtype = dtype_name(name, next((dtypes[each] for each in (name, *names) if each in dtypes), None))
        kinds = {each: self._column_type(each) for each in names}
        for each, kind in kinds.items():
            if not _holds_numbers(kind) and (not isinstance(columns, str) or dtype not in (None, "list")):
                raise LaunchError(
                    f"Column {each!r} ({kind.simpleString()}) cannot become a tensor. Encode it in Spark."
                )
        if isinstance(columns, str):
            self._add_column(columns, is_tensor=dtype != "list" and _holds_numbers(kinds[columns]))
            return Input(name, (first,), False, dtype)
        if dtype == "list":
            raise LaunchError("Stacked columns become one tensor, so their dtype cannot be `list`.")
        # Spark hands over one array much faster than a thousand columns.
        for family, run in itertools.groupby(names, lambda each: _family(kinds[each])):
            if family is None:
                for each in run:
                    self._add_column(each, is_tensor=True)
            else:
                self.expressions.append(f"array({', '.join(self._as_number(each) for each in run)})")
                self._conditions[f"not exists({self.expressions[-1]}, item -> item is null)"] = None
                self.sources.append(Source("The stacked columns"))
        return Input(name, tuple(range(first, len(self.sources))), True, dtype)

    def _as_number(self, name: str) -> str:
        alias, kind = self._fields[name]
        return f"cast({alias} as double)" if type(kind).__name__ == "DecimalType" else alias

    def _add_column(self, name: str, *, is_tensor: bool) -> None:
        alias, kind = self._fields[name]
        self._conditions[_without_nulls(alias, kind) if is_tensor else f"{alias} is not null"] = None
        self.expressions.append(alias)
        self.sources.append(Source(f"Column {name!r}", is_vector := type(kind).__name__ == "VectorUDT"))
        self.vectors |= {alias} if is_vector else set()

    def _column_type(self, name: object) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"{_USAGE}. For an expression, first add it with withColumn. Got {name!r:.80}.")
        if name not in self._fields:
            raise LaunchError(no_such_column("The DataFrame", name, list(self._fields)))
        if self._counts[name] > 1:
            raise LaunchError(f"The DataFrame has more than one column named {name!r}. Rename them with toDF(...).")
        if not converts_to_arrow(kind := self._fields[name][1]):
            raise LaunchError(f"Column {name!r} has the type {kind.simpleString()}. Cast it in Spark first.")
        return kind


def columns_in(inputs: Any) -> set[str]:
    """Return the columns and keywords that `inputs` names."""
    if isinstance(inputs, Mapping):
        return {*inputs, *columns_in(list(inputs.values()))}
    if isinstance(inputs, str) or not isinstance(inputs, Collection):
        return {inputs} if isinstance(inputs, str) else set()
    return {name for each in inputs for name in columns_in(each)}


def _without_nulls(value: str, kind: Any) -> str:
    """Write the SQL condition that neither a value nor any item in its arrays is null."""
    if type(kind).__name__ != "ArrayType":
        return f"{value} is not null"
    return f"{value} is not null and forall({value}, i{value} -> {_without_nulls(f'i{value}', kind.elementType)})"


def _family(kind: Any) -> str | None:
    """Classify a scalar type. Columns of one family can be packed into one array without loss."""
    name = type(kind).__name__
    return "whole" if name in _INTEGERS else "bool" if name == "BooleanType" else "real" if name in _SCALARS else None


def _holds_numbers(kind: Any) -> bool:
    while type(kind).__name__ == "ArrayType":
        kind = kind.elementType
    return type(kind).__name__ in (*_SCALARS, *_TIMES, "VectorUDT")


def dtype_name(name: str, dtype: Any) -> str | None:
    """Name a torch dtype, or `list`. A name, as a saved stage has it, is returned as it is."""
    if isinstance(dtype, str) and re.fullmatch(r"list|bool|u?int\d+|b?float\d+", dtype):
        return dtype
    if not (dtype is None or dtype is list or is_a(dtype, "torch", "dtype")):
        raise TypeError(f"dtypes[{name!r}] must be a torch dtype or `list`, not {dtype!r:.80}.")
    return None if dtype is None else "list" if dtype is list else str(dtype).removeprefix("torch.")


def _plan_call(signature: CallSignature, inputs: Any) -> tuple[str, dict[str, Any]]:
    """Decide how the model is called ("positional", "keywords" or "dict"), and each argument's columns."""
    is_single = isinstance(inputs, str) or not isinstance(inputs, Collection)
    entries = [inputs] if is_single else list(inputs.values() if isinstance(inputs, Mapping) else inputs)
    if not entries or not all(isinstance(each, str) or (isinstance(each, list | tuple) and each) for each in entries):
        raise TypeError(f"{_USAGE}. For an expression, first add it with withColumn. Got {inputs!r:.80}.")
    if isinstance(inputs, Mapping):
        named = dict(zip(inputs, entries, strict=True))
        return "keywords" if signature.accepts(**named) or not signature.accepts(None) else "dict", named
    named = {each if isinstance(each, str) else f"stack {at}": each for at, each in enumerate(entries)}
    if len(named) < len(entries):
        raise LaunchError("inputs names a column twice. To pass one twice, give a dict of keywords.")
    if signature.accepts(*entries):
        return "positional", named
    if not signature.accepts(None):
        raise LaunchError(f"The model takes {signature}, and inputs gives it {len(entries)} argument(s).")
    if not signature.is_module:
        return "dict", named
    flat = [name for each in entries for name in ([each] if isinstance(each, str) else each)]
    return "positional", {"stack 0": flat}
