"""The functions that `predict` runs in Spark tasks. They give one prediction for each row, in the rows' order."""

from __future__ import annotations

import contextlib
import pickle
import re
import socket
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..data.outputs import AmbiguousList, to_arrow
from ..protocol.frame_spec import DataError
from ..protocol.scoring_plan import ROWS_TRIED, Sample, ScoringPlan
from ..system import log, stacks
from . import arrow_tensors, heads, output_types
from .worker_models import LoadedModel, model_for

_FIRST_ROWS = 2
_LOGGED: set[str] = set()


def score(pickled_plan: bytes, batches: Iterator[Any]) -> Iterator[Any]:
    """Score batches as an Arrow UDF, which is given only the input columns."""
    plan, kind = pickle.loads(pickled_plan)
    for columns in batches:
        yield _score_rows(plan, list(columns) if isinstance(columns, tuple) else [columns], kind)


def score_keeping_columns(pickled_plan: bytes, batches: Iterator[Any]) -> Iterator[Any]:
    """Score batches for `mapInArrow`. The input columns come last in each batch, and the prediction replaces them."""
    plan, kind = pickle.loads(pickled_plan)
    for batch in batches:
        kept = batch.num_columns - len(plan.sources)
        scored = _score_rows(plan, batch.columns[kept:], kind)
        yield pa.RecordBatch.from_arrays([*batch.columns[:kept], scored], [*batch.schema.names[:kept], "scored"])


def score_sample(pickled_plan: bytes, batches: Iterator[Any]) -> Iterator[Any]:
    """Score as few of these rows as show the output's type, and yield a pickled `Sample`."""
    if not (given := [each for each in batches if len(each)]):
        return
    columns, notices = [each.combine_chunks() for each in pa.Table.from_batches(given).columns], set[str]()
    try:
        sample = _sample(pickle.loads(pickled_plan), columns, notices)
    except _MissingModule as error:
        sample = Sample(None, [], str(error), missing_module=error.name, host=socket.gethostname())
    except Exception as error:
        sample = Sample(
            None, [], str(error) if isinstance(error, DataError) else f"On an executor: {log.describe(error)}"
        )
    yield pa.RecordBatch.from_arrays([pa.array([pickle.dumps(sample)])], ["answer"])


def _sample(plan: ScoringPlan, columns: list[Any], notices: set[str]) -> Sample:
    kind, total, start = pa.null(), len(columns[0]), 0
    stop = ROWS_TRIED[0] if plan.head == "logits" else _FIRST_ROWS  # Two logits may well look like probabilities.
    with _loaded(plan) as model:
        for rows in _batches(plan, columns):  # Only for the notices about them.
            _arguments(plan, [each.take(rows) for each in columns], notices)
        while start < total:
            some, is_inferred = [each.slice(start, stop - start) for each in columns], False
            for rows in _batches(plan, some):
                values, output = _call_model(
                    model, plan, [each.take(rows) for each in some], plan.declared_type, notices
                )
                is_inferred = is_inferred or _has_lists(output)
                both = output_types.common_type(kind, values.type)
                kind = next(each for each in (plan.declared_type, both, kind) if each is not None)
                output_types.fit(values, kind, is_declared=plan.declared_type is not None)
            is_known = pa.null() not in output_types.leaves(kind)
            # Python's values, unlike a tensor, may have other keys or be no whole numbers in later rows.
            may_vary = is_inferred and plan.declared_type is None and re.search("struct<|int", output_types.ddl(kind))
            if is_known and (stop >= ROWS_TRIED[0] or not may_vary):
                break
            start, stop = stop, max(ROWS_TRIED[0], 2 * stop)
    if pa.null() not in output_types.leaves(kind):
        return Sample(kind, sorted(notices))
    example = output_types.ddl(kind).replace("struct<>", "map<string,double>")
    problem = (
        f"In the first {total:,} rows the model's output has only None or empty lists in some place, so its type is "
        f'not known. Pass it, as in output_type="{example}", with the type that later rows have in that place.'
    )
    return Sample(None, sorted(notices), problem, needs_more_rows=total >= ROWS_TRIED[0])


def _has_lists(output: Any) -> bool:
    if isinstance(output, Mapping | tuple):
        return any(map(_has_lists, output.values() if isinstance(output, Mapping) else output))
    return isinstance(output, list)


class _MissingModule(DataError):
    """The executor's Python lacks a module that the model needs."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The model needs {name}, and the Python on {socket.gethostname()} has none. Pass pip='auto'.")
        self.name = name


@contextlib.contextmanager
def _loaded(plan: ScoringPlan) -> Iterator[LoadedModel]:
    try:
        with (model := model_for(plan)).in_use(), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Arrow's is copied at once.
            yield model
    except ModuleNotFoundError as error:
        raise _MissingModule(error.name or str(error)) from None


def _score_rows(plan: ScoringPlan, columns: list[Any], kind: Any) -> Any:
    """Score one Arrow batch, as the Arrow type `kind`. Rows with a null get a null."""
    total, parts, places, notices = len(columns[0]), list[Any](), list[Any](), set[str]()
    with _loaded(plan) as model:
        for rows in _batches(plan, columns):
            is_run = rows[-1] - rows[0] == len(rows) - 1
            chosen = [each.slice(rows[0], len(rows)) if is_run else each.take(rows) for each in columns]
            values, _ = _call_model(model, plan, chosen, kind, notices)
            parts.append(output_types.fit(values, kind, is_declared=plan.declared_type is not None))
            places.append(rows)
    for notice in notices - _LOGGED:  # An executor has no other way to the user.
        _LOGGED.add(notice)
        print(f"spark_torch_magic: {notice}", file=sys.stderr)
    if not parts:
        return pa.nulls(total, kind)
    scored, order = pa.concat_arrays(parts), np.concatenate(places)
    if np.array_equal(order, np.arange(total)):
        return scored
    (back := np.full(total, -1))[order] = np.arange(len(order))
    return scored.take(pa.array(back, mask=back < 0))


def _batches(plan: ScoringPlan, columns: list[Any]) -> Iterator[Any]:
    """Yield the row numbers of each batch for the model. Rows with nulls are skipped, and a batch has one shape."""
    as_lists = {each for wanted in plan.inputs if wanted.dtype == "list" for each in wanted.sources}
    tensors = [
        at for at, each in enumerate(columns) if at not in as_lists and arrow_tensors.is_numeric(each, plan.sources[at])
    ]
    nulls = [arrow_tensors.has_null(each, is_tensor=at in tensors) for at, each in enumerate(columns)]
    valid = np.flatnonzero(~np.logical_or.reduce(nulls))
    whole = len(valid) == len(columns[0])
    found = (
        arrow_tensors.shapes(columns[at] if whole else columns[at].take(valid), plan.sources[at]) for at in tensors
    )
    groups: list[Any] = [valid]
    if ragged := [each for each in found if each is not None]:
        by_shape = defaultdict(list)
        for row, shape in zip(valid, zip(*ragged, strict=True), strict=True):
            by_shape[shape].append(row)
        groups = list(map(np.array, by_shape.values()))
    return (rows[start : start + plan.batch_size] for rows in groups for start in range(0, len(rows), plan.batch_size))


def _arguments(plan: ScoringPlan, columns: list[Any], notices: set[str]) -> dict[str, Any]:
    default = getattr(torch, plan.float_dtype)
    return {each.name: arrow_tensors.argument(each, columns, plan.sources, default, notices) for each in plan.inputs}


def _call_model(
    model: LoadedModel, plan: ScoringPlan, columns: list[Any], kind: Any, notices: set[str], *, is_retry: bool = False
) -> tuple[Any, Any]:
    """Return a batch's output as an Arrow array, and as the model gave it."""
    made, rows, before = _arguments(plan, columns, notices), len(columns[0]), torch.get_default_dtype()
    given = {name: each.to(model.device) if isinstance(each, torch.Tensor) else each for name, each in made.items()}
    args = {"positional": given.values(), "dict": [given], "keywords": ()}[plan.call]
    torch.set_default_dtype(getattr(torch, plan.float_dtype))
    try:
        output = model.call(*args, **(given if plan.call == "keywords" else {}))
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise DataError(_explain(error, given, plan.call == "dict")) from None
    finally:
        torch.set_default_dtype(before)
    try:
        output = heads.apply(plan.head, output, notices) if plan.head else output
        return to_arrow(output, rows, kind=kind, may_ask=not is_retry), output
    except DataError as error:
        # `squeeze()` drops the batch dimension of one row, and any partition can end in one.
        if is_retry or not (isinstance(error, AmbiguousList) or (rows == 1 and plan.batch_size > 1)):
            raise
    with_one_more = [each.take([*range(rows), 0]) for each in columns]
    values, output = _call_model(model, plan, with_one_more, kind, notices, is_retry=True)
    return values.slice(0, rows), output


def _explain(error: Exception, given: dict[str, Any], is_dict: bool) -> str:
    frames = [
        stacks.StackFrame(each.filename, each.lineno or 0, each.name)
        for each in traceback.extract_tb(error.__traceback__)
    ]
    own = [each for each in frames if stacks.is_users_file(each.filename)]
    where = f" at {own[-1].place(stacks.cell_labels)}" if own else ""
    described = ", ".join(
        f"{name} as {str(each.dtype).removeprefix('torch.')} {tuple(each.shape)}"
        if isinstance(each, torch.Tensor)
        else f"{name} as a list of {len(each)}"
        for name, each in list(given.items())[:8]
    )
    described = f"one dict, with {described}" if is_dict else described
    has_text = any(isinstance(each, list) and isinstance(each[0], str) for each in given.values())
    return (
        f"The model was given {described}, and raised{where}: {log.describe(error)}\nCheck that these are the columns, "
        "lengths and types that it was trained on. dtypes= changes a type, and inputs=[[a, b]] stacks columns."
        + " Text arrives as a list of strings: tokenize it in a function that calls the model."
        * has_text
    )
