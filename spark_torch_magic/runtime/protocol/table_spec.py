"""Describes an `--out-table` to the ranks, and what each rank has written to the kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

PARTS_NAME = "__tables__"  # Among a rank's returned values, its `TablePart` of each table, by name.
INLINE_LIMIT = 128 << 20  # The most bytes of a table with no URL, over all ranks.
IN_RESUMABLE_LOOP = (
    "{name}.write is inside a resumable loop. A restart or a rerun skips the iterations that are done, so the table "
    "would lack their rows. Write it after that loop, in a plain one."
)


@dataclass(frozen=True)
class TableSpec:
    """Where the ranks of one attempt write a table. With no `location`, its rows return with their values."""

    name: str
    location: str = ""  # An absolute path, or a URL.
    staging: str = ""  # The attempt's folder in it.
    marker: str = ""  # A file there that the kernel has written.
    token: str = ""  # Ends the name of each file of this job.


@dataclass
class TablePart:
    """What one rank has written to a table. Schemas and rows are in Arrow's format."""

    schema: bytes = b""  # Empty if `write` was never called.
    files: dict[str, bytes] = field(default_factory=dict)  # The schema of each Parquet file in the staging folder.
    rows: bytes = b""  # Of a table with no URL.
    problem: str = ""  # Why rows are missing.
