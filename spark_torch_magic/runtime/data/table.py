"""`Table`, the base of `Shard` and `ParquetData`, which checks `loader`'s arguments. It imports no torch or pyarrow."""

from __future__ import annotations

import abc
import difflib
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..protocol.frame_spec import ColumnSpec, DataError, FrameSpec

if TYPE_CHECKING:
    import torch

    from .columns import ColumnTypes, Output

VALID = "_valid"
_CAST_REMEDY = "Cast it in Spark, for instance to a string."


class Batching(NamedTuple):
    """The arguments of `loader` that decide which rows are in which batch."""

    batch_size: int
    shuffle: bool
    seed: int
    even: bool
    pad: bool
    drop_last: bool


class Table(abc.ABC):
    """Rows that ranks share out, and load in batches."""

    def __init__(self, spec: FrameSpec, notify: Callable[[str], None]) -> None:
        self._spec, self._notify = spec, notify
        self._by_name = {column.name: column for column in spec.columns}
        self.default_dtypes: Mapping[str, Any] = {}  # A `TorchEstimator`'s, which a loader's own override.

    def loader(
        self,
        batch_size: int,
        columns: str | Iterable[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        even: bool = True,
        dtypes: Mapping[str, torch.dtype | type[list[Any]]] | None = None,
        *,
        stack: Mapping[str, Iterable[str]] | None = None,
        pad: bool = False,
        **dataloader_options: Any,
    ) -> torch.utils.data.DataLoader[dict[str, Any]]:
        """Return a DataLoader of this rank's `{column: tensor}` batches. Text, binary and ragged arrays come as lists.

        Each pass over the loader is the next epoch, so make it once, before the loop.

        Args:
            batch_size: The rows in a batch, on this rank.
            columns: The names to load, without backticks. Other columns cannot fail the loader. Default: all that are
                not stacked.
            shuffle: Whether each epoch has a new order, which depends on `seed`, the rank and the epoch.
            seed: The seed of the shuffle.
            even: True gives every rank the same number of steps, as DDP needs, by repeating at most one row on each.
                False serves every row exactly once, for evaluation.
            dtypes: A torch dtype, or `list`, by the name of a column or a stack. A stack also takes a dtype that all
                its columns are given. Default: torch's default float type, int64 or bool.
            stack: Columns to join side by side, by the name of their tensor: `{"x": ["a", "b"]}`. Numbers, arrays and
                vectors can be mixed.
            pad: True gives all ranks batches of the same sizes, and each row once. A batch's boolean `"_valid"` is
                False for a filler row.
            dataloader_options: Passed to the DataLoader: `num_workers`, `drop_last`, `pin_memory`, `collate_fn` and
                so on, but no sampler.

        Example:
            ```python
            import pandas as pd
            from spark_torch_magic import ParquetData

            pd.DataFrame({"a": [1.0], "b": [2.0], "label": [1]}).to_parquet("row.parquet")
            next(iter(ParquetData("row.parquet").loader(8, stack={"x": ["a", "b"]})))
            ```
            ```text
            {'x': tensor([[1., 2.]]), 'label': tensor([1])}
            ```
        """
        from .loader import already_collated

        if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or int(batch_size) < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")
        for option in ("sampler", "batch_sampler"):
            if dataloader_options.pop(option, None) is not None:
                raise TypeError(f"loader() takes no {option}: it serves this rank's part already. Use shuffle=.")
        drop_last = bool(dataloader_options.get("drop_last"))
        if pad and drop_last:
            raise ValueError("pad=True serves every row, and drop_last=True leaves some out. Pass only one of them.")
        if not dataloader_options.get("in_order", True):
            raise ValueError("With in_order=False a loader cannot tell which rows it has served. Leave it out.")
        outputs = self._choose_outputs(columns, dtypes, stack)
        if pad and VALID in outputs:
            raise DataError(f"pad=True adds {VALID!r} to each batch, so leave that column of {self._spec.name} out.")
        batching = Batching(int(batch_size), bool(shuffle), operator.index(seed), even or pad, pad, drop_last)
        dataloader_options["collate_fn"] = dataloader_options.get("collate_fn") or already_collated
        return self._make_loader(outputs, batching, dataloader_options)

    @abc.abstractmethod
    def _column_types(self) -> ColumnTypes: ...

    @abc.abstractmethod
    def _make_loader(self, outputs: dict[str, Output], batching: Batching, options: dict[str, Any]) -> Any: ...

    def _choose_outputs(self, columns: str | Iterable[str] | None, dtypes: Any, stack: Any) -> dict[str, Output]:
        if not isinstance(dtypes, Mapping | None):
            raise TypeError(f"dtypes maps columns to types, such as {{'label': torch.int64}}; got {dtypes!r}.")
        if not isinstance(stack, Mapping | None):
            raise TypeError(f"stack maps a name to its columns, such as {{'x': ['a', 'b']}}; got {stack!r:.80}.")
        dtypes = {**self.default_dtypes, **(dtypes or {})}
        stacks = {name: self._select_columns(names) for name, names in (stack or {}).items()}
        for name in dtypes.keys() - stacks.keys():
            self._find_column(name)
        stacked = {column.name for members in stacks.values() for column in members if columns is None}
        chosen = [column for column in self._select_columns(columns) if column.name not in stacked]
        if not (chosen or stacks) or not all(stacks.values()):
            raise DataError(
                f"There is no column of {self._spec.name} to load. Name at least one in columns= or stack=."
            )
        for name in stacks.keys() & {column.name for column in chosen}:
            raise DataError(f"{name!r} is both a stack and a column of {self._spec.name}. Give the stack another name.")
        types = self._column_types()
        outputs = {
            name: types.stack(name, members, _stack_dtype(name, members, dtypes)) for name, members in stacks.items()
        }
        return outputs | {column.name: types.column(column, dtypes.get(column.name)) for column in chosen}

    def _select_columns(self, names: str | Iterable[str] | None) -> Sequence[ColumnSpec]:
        """Look up columns by name. With None, return all of them, with a notice for each that could not be sent."""
        if names is not None:
            return [self._find_column(name) for name in ([names] if isinstance(names, str) else names)]
        for name, kind in self._spec.left_out.items():
            self._notify(
                f"{self._spec.name}: column {name!r} is left out, as a shard cannot hold {kind}. {_CAST_REMEDY}"
            )
        return self._spec.columns

    def _find_column(self, name: str) -> ColumnSpec:
        spec = self._spec
        if isinstance(name, str) and name in self._by_name:
            return self._by_name[name]
        if name in spec.left_out:
            raise DataError(
                f"Column {name!r} of {spec.name} has the type {spec.left_out[name]}, which a shard cannot hold. "
                f"{_CAST_REMEDY}"
            )
        raise DataError(no_such_column(spec.name, name, list(self._by_name)))


def _stack_dtype(name: str, members: Sequence[ColumnSpec], dtypes: Mapping[str, Any]) -> Any:
    """Return the dtype that is given for a stack, or else the one that is given for each of its columns, or None."""
    given = {dtypes.get(column.name) for column in members}
    return dtypes.get(name, given.pop() if len(given) == 1 and list not in given else None)


def point_out_unevenness(
    frame: str, batching: Batching, rows: int, shortest: int, repeats: int, notify: Callable[[str], None]
) -> None:
    """Give a notice if evening the ranks out leaves no batch, or repeats rows in what may be an evaluation."""
    if batching.drop_last and rows and shortest < batching.batch_size:
        notify(
            f"{frame}: with drop_last=True the loader gives no batch, since a rank has only {shortest:,} of its "
            f"{batching.batch_size:,} rows. Lower batch_size."
        )
    elif repeats > 0 and not (batching.shuffle or batching.pad):  # Training can bear a row twice.
        notify(
            f"{frame}: even=True repeats {repeats:,} of {rows:,} rows, so that all ranks take the same "
            "steps. For evaluation, pass even=False, or pad=True and mask by batch['_valid']."
        )


def note_pass(
    passes: deque[Any], frame: str, notify: Callable[[str], None], order: tuple[int, ...], is_start: bool
) -> None:
    """Give a notice if a shuffled pass repeats the last one. One earlier look at a few batches does not count."""
    if is_start and passes.count(order) == 2:
        notify(
            f"{frame}: this pass is shuffled in the same order as the last. For a new order in each epoch, make the "
            "loader once, before the loop, or pass seed=epoch."
        )
    passes.append(order)


def no_such_column(frame: str, name: object, names: list[str]) -> str:
    """Write the error message for an unknown column, with a suggestion and the known names."""
    folded = {known.casefold(): known for known in names}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    suggestion = f" Did you mean {folded[close[0]]!r}?" if close else ""
    listed = ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    return f"{frame} has no column {name!r}.{suggestion} Its columns are {listed}."
