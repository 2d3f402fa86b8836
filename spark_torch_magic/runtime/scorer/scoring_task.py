"""The functions that `predict` runs in Spark tasks. They give one prediction for each row, in the rows' order."""

from __future__ import annotations

import pickle
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..data.outputs import to_arrow
from ..protocol.frame_spec import DataError
from ..protocol.scoring_plan import ScoringPlan
from ..system import log, stacks
from . import arrow_tensors
from .worker_models import LoadedModel, model_for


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
    """Score a few sample rows, and yield the prediction's Arrow type or an error message, pickled."""
    for batch in batches:
        try:
            scored = _score_rows(pickle.loads(pickled_plan), batch.columns, None)
            answer = None if scored is None else scored.type
        except Exception as error:
            answer = str(error) if isinstance(error, DataError) else f"On an executor: {log.describe(error)}"
        yield pa.RecordBatch.from_arrays([pa.array([pickle.dumps(answer)])], ["answer"])


def _score_rows(plan: ScoringPlan, columns: list[Any], kind: Any) -> Any:
    """Score one Arrow batch. Rows with a null get a null. `kind` is the prediction's Arrow type, if it is known."""
    total, parts, places = len(columns[0]), list[Any](), list[Any]()
    model = model_for(plan)
    with model.in_use(), torch.no_grad():
        for rows in _batches(plan, columns):
            is_run = rows[-1] - rows[0] == len(rows) - 1
            chosen = [each.slice(rows[0], len(rows)) if is_run else each.take(rows) for each in columns]
            parts.append(_cast_output(_call_model(model, plan, chosen), kind or (parts[0].type if parts else None)))
            places.append(rows)
    if not parts:
        return kind and pa.nulls(total, kind)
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


def _call_model(model: LoadedModel, plan: ScoringPlan, columns: list[Any]) -> Any:
    default, before = getattr(torch, plan.float_dtype), torch.get_default_dtype()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that Arrow's memory is read-only, but it is copied at once.
        made = {each.name: arrow_tensors.argument(each, columns, plan.sources, default) for each in plan.inputs}
    given = {name: each.to(model.device) if isinstance(each, torch.Tensor) else each for name, each in made.items()}
    args = {"positional": given.values(), "dict": [given], "keywords": ()}[plan.call]
    torch.set_default_dtype(default)
    try:
        output = model.call(*args, **(given if plan.call == "keywords" else {}))
    except Exception as error:
        raise DataError(_explain(error, given, plan.call == "dict")) from None
    finally:
        torch.set_default_dtype(before)
    try:
        return to_arrow(output, len(columns[0]))
    except DataError:
        if len(columns[0]) > 1 or plan.batch_size == 1:
            raise
    # Retry with the row doubled: `squeeze()` drops the batch dimension of one row, and any partition can end in one.
    return _call_model(model, plan, [each.take([0, 0]) for each in columns]).slice(0, 1)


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
    return (
        f"The model was given {described}, and raised{where}: {log.describe(error)}\nCheck that these are the columns, "
        "lengths and types that it was trained on. dtypes= changes a type, and inputs=[[a, b]] stacks columns."
    )


def _cast_output(values: Any, kind: Any) -> Any:
    try:
        return values if kind is None or values.type == kind else values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise DataError(f"The model's output was {kind} at first, and is now {values.type}. Return one type.") from None
