"""A detached job's results in its folder: its runner stores them, and any kernel loads them.

`results.json` is written last, and names the other files: each rank's payload as the rank wrote it, and a Parquet file
for each `--out-table`, with its schema and, if it has no URL, its rows.
"""

from __future__ import annotations

import base64
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import DistributeError
from ...placement.spark.session import Session
from ...runtime.pickling.payload import Context
from ...runtime.protocol.messages import Returned, Task
from ...runtime.protocol.table_spec import PARTS_NAME
from ..record.job_record import JobRecord
from ..storage import home
from ..storage.record_files import replace_text
from . import returned_values
from .control import Values
from .out_tables import FinishedTable, Unfinished, open_table

FORMAT = 1


class Loaded(NamedTuple):
    """A job's results in this kernel."""

    values: Values
    may_bind: bool  # Every `--out` and `--gather` name is there.
    error: DistributeError | None


def keep_file(source: BufferedReader, target: Path) -> None:
    """Give an open file a name in the job's folder. Only if that is on another disk is it copied."""
    target.unlink(missing_ok=True)
    try:
        os.link(source.name, target)
    except OSError:
        source.seek(0)
        with target.open("wb") as file:
            shutil.copyfileobj(source, file, 1 << 20)


def store(
    folder: Path,
    by_rank: Mapping[int, Returned],
    files: Mapping[str, BufferedReader],
    tables: Mapping[str, FinishedTable],
    numbering: list[int | None] | None,
) -> None:
    """Write results into a job's folder. `numbering` is as for `renumbered`."""
    for rank, returned in by_rank.items():
        if returned.file in files:  # Otherwise loading it will say that it is missing.
            keep_file(files[returned.file], folder / file_of(rank))
    for number, table in enumerate(tables.values()):
        from ...runtime.data.table_columns import to_bytes  # Not at the top: it needs pyarrow.

        (folder / _table_name(number)).write_bytes(to_bytes(table.rows, as_parquet=True))
    listed = {name: {"place": table.place, "files": table.files} for name, table in tables.items()}
    index = {"format": FORMAT, "ranks": describe_ranks(by_rank), "tables": listed, "numbering": numbering}
    replace_text(folder / home.RESULTS_FILE, json.dumps(index))


def file_of(rank: int) -> str:
    return f"result-{rank}.bin"


def describe_ranks(by_rank: Mapping[int, Returned]) -> dict[int, Any]:
    """Return what each rank has returned as JSON's types, with its file named by `file_of`."""
    return {
        rank: {
            "file": each.file and file_of(rank),
            "problems": each.problems,
            "modules": {key: [path, base64.b64encode(text).decode()] for key, (path, text) in each.modules.items()},
        }
        for rank, each in by_rank.items()
    }


def read_ranks(described: Mapping[str, Any]) -> dict[int, Returned]:
    return {
        int(rank): Returned(
            int(rank),
            each["file"],
            each["problems"],
            {key: (path, base64.b64decode(text)) for key, (path, text) in each["modules"].items()},
        )
        for rank, each in described.items()
    }


def renumbered(context: Context, numbering: list[int | None] | None) -> Context:
    """Return the context for an earlier run's results. `numbering` has this run's index for each of its definitions."""
    return context if numbering is None else replace(context, originals=_Renumbered(context.originals, numbering))


class _Renumbered(Sequence[Any]):
    """Definitions in another order. Each is looked up only when a result needs it."""

    def __init__(self, originals: Sequence[Any], numbering: list[int | None]) -> None:
        self._originals, self._numbering = originals, numbering

    def __len__(self) -> int:
        return len(self._numbering)

    def __getitem__(self, index: Any) -> Any:
        if (number := self._numbering[index]) is None:
            raise LookupError("it refers to a function that the code no longer uses. Use another --checkpoint-dir")
        return self._originals[number]


def load(folder: Path, task: Task, context: Context, record: JobRecord, session: Session | None) -> Loaded | None:
    """Load a job's results, if its folder has any. Once all have loaded, the folder may make room for newer ones."""
    if not (folder / home.RESULTS_FILE).exists():
        return None
    index = json.loads((folder / home.RESULTS_FILE).read_text())
    if index["format"] > FORMAT:
        raise DistributeError(f"{folder} has results of a newer spark_torch_magic. Upgrade this one to load them.")
    by_rank, context = read_ranks(index["ranks"]), renumbered(context, index.get("numbering"))
    values, missing = returned_values.read_values(task, context, by_rank, str(folder), record)
    for each in values:
        each.pop(PARTS_NAME, None)
    problems = [str(missing)] if missing and returned_values.NOT_REBUILT in str(missing) else []
    for number, (name, table) in enumerate(index["tables"].items()):
        from pyarrow import parquet

        file = folder / _table_name(number)
        try:
            finished = FinishedTable(table["place"] or str(file), table["files"], parquet.ParquetFile(file).read())
            values[0][name] = open_table(name, finished, session)
        except Unfinished as problem:
            problems.append(f"`{name}` was not bound: {problem}")
    if not problems:
        (folder / home.UNFETCHED_FILE).unlink(missing_ok=True)
        return Loaded(values, missing is None, missing)
    again = f"The results stay on disk. Once that is put right, run `%torch_attach {record.address}`."
    error = missing or DistributeError()
    error.args = (" ".join([*problems, again]),)
    return Loaded(values, missing is None, error)


def _table_name(number: int) -> str:
    return f"table-{number}.parquet"
