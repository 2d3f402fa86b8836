"""The kernel's side of `--out-table`: checks the places, compares the ranks' columns, and finishes each table."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import DistributeError, LaunchError
from ...placement.spark import session as sessions
from ...placement.spark import stage_errors, tables
from ...runtime.protocol.frame_spec import DataError
from ...runtime.protocol.table_requests import CheckTable
from ...runtime.protocol.table_spec import PARTS_NAME, TablePart, TableSpec
from ...runtime.system import log
from ...runtime.system.checkpoint_folder import RESUMABLE, CheckpointFolder, UnusableCheckpoints
from ...runtime.system.storage import OUTAGE_PATIENCE, at_launch, explain_refusal, is_url, retrying
from ...settings import Settings
from ..record.job_record import JobRecord
from ..storage.table_folder import Retry, TableFolder
from .requests import Answer

_MAY_RESUME = (
    "This job may resume from a checkpoint, but its tables begin empty. If the code skips work that is done, they "
    "lack those rows. Write a table in a pass of its own, after the training."
)


class FinishedTable(NamedTuple):
    """A table that the ranks have written whole: Parquet files in a place, or else its rows."""

    place: str
    files: list[str]
    rows: Any  # A `pyarrow.Table`. If there are files, it has only their schema.


class Unfinished(Exception):
    """A table has not become a DataFrame. The message says why, and where its rows are."""


class OutTables:
    """The tables of one job, if it has any. `on_refusal` gets what must be undone if the job is not launched."""

    def __init__(self, settings: Settings, record: JobRecord, on_refusal: contextlib.ExitStack) -> None:
        self.error: DistributeError | None = None
        self._places, self._record = settings.out_table, record
        self._folders: dict[str, TableFolder] = {}
        self._schemas: dict[str, Any] = {}
        self._sizes: dict[str, dict[int, int]] = {}
        self._is_detached = settings.detach  # Then the kernel that fetches the results makes the DataFrames.
        self._session = find_session(settings) if self._places and not settings.detach else None
        on_refusal.callback(self.unlock)
        on_refusal.callback(self.tidy)
        for name, place in self._places.items():
            if place:
                self._reserve(name, place)

    def _reserve(self, name: str, place: str) -> None:
        try:
            with at_launch():
                folder = self._folders[name] = TableFolder(name, place)
                folder.reserve()
        except OSError as error:
            raise LaunchError(f"--out-table {name} cannot use {place}: {explain_refusal(error)}") from None
        is_elsewhere = self._session and self._session.is_remote and not is_url(place)
        if self._session and is_elsewhere and not tables.can_see(self._session, f"{folder.location}/{folder.own}"):
            raise LaunchError(
                f"--out-table {name}: the Spark Connect server cannot see {folder.location}. Give a URL or a folder "
                "that both have, or for a small table only the name."
            )

    def begin(self, attempt: int, checkpoints: CheckpointFolder | None) -> tuple[TableSpec, ...]:
        """Forget the last attempt's rows, and say where this one writes."""
        self._schemas, self._sizes = {}, {name: {} for name in self._places}
        with log.ignoring(OSError, UnusableCheckpoints, doing="looking for checkpoints"), at_launch():
            found = checkpoints.checkpoints() if self._places and checkpoints else []
            # This job's own `resumable` loops have refused every write, so skipping their turns loses no row.
            if any(attempt == 0 or each.manifest.get("kind") != RESUMABLE for each in found):
                self._record.notify(_MAY_RESUME)
        return tuple(
            self._folders[name].begin(attempt) if place else TableSpec(name) for name, place in self._places.items()
        )

    def check(self, request: CheckTable) -> Answer:
        (sizes := self._sizes[request.name])[request.rank] = request.size
        try:
            self._merge(request.name, request.schema)
        except DataError as problem:
            return Answer((str(problem), 0))
        return Answer(("", sum(sizes.values())))

    def _merge(self, name: str, schema: bytes) -> None:
        from ...runtime.data.table_columns import merged, read_schema  # Not at the top: it needs pyarrow.

        self._schemas[name] = merged(self._schemas.get(name), read_schema(schema), "another rank has")

    def finish(self, values: list[dict[str, Any]], *, has_failed: bool, is_stopped: Callable[[], bool]) -> None:
        """Put each table's DataFrame among rank 0's values, in place of the ranks' parts, or else set `error`."""

        def retry(action: Callable[[], Any]) -> Any:
            if is_stopped():
                raise OSError("the job was cancelled.")
            return retrying(action, self._record.notify, lambda waited: is_stopped() or waited > OUTAGE_PATIENCE, "")

        by_rank, problems = [each.pop(PARTS_NAME, {}) for each in values], []
        for name in self._places:
            parts = [
                each.get(name) or TablePart(problem="the process left without handing in its rows") for each in by_rank
            ]
            try:
                table = self._finish_table(name, parts, has_failed, retry)
                values[0][name] = table if self._is_detached else open_table(name, table, self._session)
            except Unfinished as problem:
                problems.append(f"`{name}` was not bound: {problem}")
        for text in problems if has_failed or self._record.stopped_early else ():
            self._record.notify(text)
        if problems and not self._record.stopped_early:
            rest = ["Its other results have come back as usual, and are in the job's `results`."] * any(values)
            self.error = DistributeError(" ".join([f"Job {self._record.id} ran to its end, but", *problems, *rest]))

    def _finish_table(self, name: str, parts: list[TablePart], has_failed: bool, retry: Retry) -> FinishedTable:
        import pyarrow as pa

        from ...runtime.data.table_columns import joined

        folder = self._folders.get(name)
        try:
            schema = self._schema_of(name, parts)
            files = _conform(folder, parts, schema, retry) if folder else []
            if self._record.stopped_early:
                raise DataError("Stop & keep cut it short.")
            for rank, part in enumerate(parts):
                if part.problem:
                    raise DataError(f"on rank {rank}, {part.problem}.")
            if folder and has_failed:
                raise DataError("the job failed after all its rows were written.")
            if folder:
                folder.publish(files, retry)
            inline = [pa.ipc.open_stream(part.rows).read_all() for part in parts if part.rows]
            rows = joined(inline or [schema.empty_table()], schema)
        except Exception as error:  # Whatever it is, the job's other results must still be bound.
            reason = explain_refusal(error) if isinstance(error, OSError) else str(error)
            if folder and any(part.files for part in parts):
                folder.keeps_staging = True
                staged = f"{self._shown(name)}/{folder.staging}"
                reason += f" The rows that were written are in {staged}, until a later job puts a table there."
            raise Unfinished(reason) from None
        if folder and folder.remove_leftovers():
            self._record.notify(f"{self._shown(name)}/_staging has another job's files. Delete it once that has ended.")
        return FinishedTable(self._shown(name), files, rows)

    def _schema_of(self, name: str, parts: list[TablePart]) -> Any:
        from ...runtime.data.table_columns import settled

        self._schemas.pop(name, None)  # It may have the columns of a write that then failed.
        for part in parts:
            if part.schema:
                self._merge(name, part.schema)
        if name not in self._schemas:
            skipped = " If a resumed loop skipped the call, move it after that loop."
            hint = skipped * (_MAY_RESUME in self._record.notices)
            raise DataError(next((f"{p.problem}." for p in parts if p.problem), f"no rank called {name}.write.{hint}"))
        return settled(self._schemas[name])

    def _shown(self, name: str) -> str:
        """A table's absolute path, or its URL with the scheme as it was typed."""
        place = self._places[name]
        return self._folders[name].location if place and not is_url(place) else place

    def unlock(self) -> None:
        for folder in self._folders.values():
            folder.unlock()

    def tidy(self) -> None:
        for folder in self._folders.values():
            folder.tidy()


def open_table(name: str, table: FinishedTable, chosen: sessions.Session | None) -> Any:
    """Make a table's DataFrame, by default in the active session. Raises `Unfinished` if Spark cannot."""
    from ...runtime.data.table_columns import to_bytes

    place, files, rows = table
    try:
        # Wrapped again, since a session that has been stopped would still make a DataFrame.
        if (session := sessions.wrap(chosen.spark) if chosen else sessions.active()) is None:
            raise OSError("there is no SparkSession")
        return tables.from_files(session, place, rows.schema, files) if files else tables.from_rows(session, rows)
    except Exception as error:
        cause = stage_errors.first_cause(log.describe(error)).removeprefix("LaunchError: ").rstrip(".")
    if not place:
        try:
            descriptor, place = tempfile.mkstemp(".parquet", f"{name}-")
            with open(descriptor, "wb") as file:
                file.write(to_bytes(rows, as_parquet=True))
        except OSError as error:
            raise Unfinished(f"Spark could not take it ({cause}), nor could it be saved ({error}).") from None
    needs = " Spark needs that store's connector and credentials, and for S3 mostly s3a://." * is_url(place)
    raise Unfinished(f"Spark could not read it ({cause}). The table is whole, as Parquet, in {place}.{needs}")


def find_session(settings: Settings) -> sessions.Session | None:
    """Return the session that the DataFrames will belong to. None if the job itself is about to start one."""
    if importlib.util.find_spec("pyarrow") is None:
        raise LaunchError("--out-table needs pyarrow: %pip install pyarrow")
    if settings.tables_session is not None:
        return sessions.wrap(settings.tables_session)
    session = sessions.of_frames(settings.data) if settings.data else sessions.active()
    if session is None and (settings.detach or not settings.on_spark):
        raise LaunchError(
            "--out-table makes a Spark DataFrame, and there is no SparkSession. Start one first: "
            "spark = SparkSession.builder.getOrCreate(). Without Spark, --gather brings back each rank's values."
        )
    return session


def _conform(folder: TableFolder, parts: list[TablePart], schema: Any, retry: Retry) -> list[str]:
    """List the staged files, having rewritten those from before a column's type was known. No rows make one file."""
    import pyarrow as pa
    from pyarrow import parquet

    from ...runtime.data.table_columns import joined, read_schema, to_bytes

    def rewrite(name: str, *, is_new: bool = False) -> None:
        path = f"{folder.staging}/{name}"
        rows = (
            schema.empty_table() if is_new else parquet.ParquetFile(pa.BufferReader(folder.storage.read(path))).read()
        )
        folder.storage.write(path, lambda file: file.write(to_bytes(joined([rows], schema), as_parquet=True)))

    files = {name: each for part in parts for name, each in part.files.items()}
    for name, each in files.items():
        if read_schema(each) != schema:
            retry(functools.partial(rewrite, name))
    if not files:
        retry(functools.partial(rewrite, empty := f"part-00000-00000-{folder.token}.parquet", is_new=True))
    return list(files) or [empty]
