"""Finds the data files of a Parquet table as Spark does, and the values that their folders' names give them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ...protocol.frame_spec import DataError
from ...system import log
from ...system.storage import Storage, StoreUnavailable, is_url, open_storage

# These formats keep files that are deleted, replaced or uncommitted among the live ones. Each has its Spark reader.
_LOGS = {
    "_delta_log": ("a Delta table", "spark.read.format('delta').load"),
    ".hoodie": ("a Hudi table", "spark.read.format('hudi').load"),
    "_spark_metadata": ("the output of a streaming query", "spark.read.parquet"),
}
_ICEBERG = "an Iceberg table", "spark.read.format('iceberg').load"
_UNFINISHED = re.compile(r"_temporary$|_publishing-")  # Of Spark, and of --out-table.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_TYPES = (
    (r"-?\d+", pa.int64()),
    (r"-?(\d{1,18}|\d*\.\d+|\d(\.\d+)?[eE][-+]?\d+)", pa.float64()),
    (r"\d{4}-\d\d-\d\d", pa.date32()),
)


def split_location(location: str) -> tuple[str, str]:
    """Return the folder to open, and the name of the one file in it, or "" if the location is that folder itself."""
    parent, _, name = location.rstrip("/").rpartition("/")
    if not is_url(location):
        if not os.path.exists(location):
            raise FileNotFoundError(_nothing_at(location))
        return (location, "") if os.path.isdir(location) else (parent or "/", name)
    if open_storage(location).list():
        return location, ""
    with contextlib.suppress(FileNotFoundError):
        if not parent.endswith(":/") and open_storage(parent).stamp(name)[0]:
            return parent, name
    raise FileNotFoundError(_nothing_at(location))


def _nothing_at(location: str) -> str:
    hint = " Give the folder itself, since patterns are not expanded." if "*" in location else " Check the spelling."
    return f"There is no file or folder at {location}.{hint}"


def refuse_part_of_a_table_format(folder: str) -> None:
    """Raise if a folder is a partition, or the data folder, of a format that has a log."""
    while re.search(r"[^/]/([^/]+=[^/]*|data)$", folder):
        folder = folder.rpartition("/")[0]
        try:
            storage = open_storage(folder)
            _refuse_table_format(storage, "", storage.list())
        except StoreUnavailable:
            raise
        except OSError:  # Credentials may be for the inner folder alone.
            return


def _refuse_table_format(storage: Storage, folder: str, names: Collection[str]) -> None:
    found = next((_LOGS[name] for name in names if name in _LOGS), None)
    if "metadata" in names and not found:
        with contextlib.suppress(NotADirectoryError):
            logged = storage.list(f"{folder}metadata")
            found = _ICEBERG if any(re.search(r"\.metadata\.json(\.gz)?$", name) for name in logged) else None
    if found:
        where = f"{storage.location}/{folder}".rstrip("/")
        raise DataError(
            f"{where} is {found[0]}. Read as plain Parquet, it would also give rows that were deleted, replaced or "
            f"never committed. Write its rows to a new folder, and give that one: {found[1]}({where!r})"
            ".write.parquet(folder). Or give that DataFrame to --data."
        )


def list_files(
    storage: Storage, only: str, pool: Executor, *, must_be_whole: bool, notify: Callable[[str], None] = log.debug
) -> dict[str, int]:
    """The size of each data file, in the order of their names. `only` names the one file of a table that is a file."""
    if only:
        _refuse_table_format(storage, "", _names_if_allowed(storage))
        return {only: storage.stamp(only)[0]}
    sizes, folders, skipped = dict[str, int](), [""], []
    while folders:
        listings, folders = list(zip(folders, pool.map(storage.list, folders), strict=True)), []
        for folder, entries in listings:
            _refuse_table_format(storage, folder, entries)
            for name in filter(_UNFINISHED.match, entries) if must_be_whole and "_SUCCESS" not in entries else ():
                raise DataError(
                    f"{storage.location} may lack rows: a job is still writing it, or has failed to. Wait for that "
                    f"job, or write the table again. If you know it to be whole, delete {folder}{name}."
                )
            visible = {name: size for name, size in entries.items() if not _is_hidden(name)}
            sizes |= (files := {folder + name: size for name, size in visible.items() if size})
            for name in (name for name, size in visible.items() if size is None):
                if files and "=" not in name:  # Such as `backup`, or a validation set.
                    skipped.append(folder + name)
                else:
                    folders.append(f"{folder}{name}/")
    if skipped:
        notify(
            f"{storage.location}: like Spark, this leaves out {min(skipped)}{' and others' * bool(skipped[1:])}, since "
            "a folder that lies beside data files is no part of their table."
        )
    return dict(sorted(sizes.items()))


def _names_if_allowed(storage: Storage) -> Collection[str]:
    try:
        return storage.list()
    except PermissionError:
        return ()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


def partition_values(location: str, names: Sequence[str]) -> dict[str, Any]:
    """For each `key=value` level of the files' folders, an Arrow array with each file's value."""
    found = [
        {unquote(key): unquote(value) for key, is_pair, value in (part.partition("=") for part in folders) if is_pair}
        for *folders, _ in (name.split("/") for name in names)
    ]
    for name, values in zip(names, found, strict=True):
        if values.keys() != found[0].keys():
            raise DataError(
                f"The files of {location} are not in one layout of partitions: compare {names[0]} with {name}. Move "
                "one kind away, or give the subfolder that is the table."
            )
    return {key: _typed([each[key] for each in found]) for key in (found[0] if found else ())}


def _typed(texts: list[str]) -> Any:
    values = [None if text == _NULL_PARTITION else text for text in texts]
    for pattern, kind in _PARTITION_TYPES:
        if all(re.fullmatch(pattern, each) for each in set(values) if each is not None):
            with contextlib.suppress(pa.ArrowInvalid):
                return pa.array(values, pa.string()).cast(kind)
    return pa.array(values, pa.string())
