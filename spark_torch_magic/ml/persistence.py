"""Saves and loads a stage through Spark's own reader and writer, so on any file system that Spark has.

metadata/   Spark ML's usual line of JSON, with `torch`: the format, Python's version and the files' sizes and hashes
data/       Parquet rows of 4 MiB, of two files: a payload, and a tar of the user's modules
"""

from __future__ import annotations

import functools
import importlib
import json
import math
import os
import pickle
import sys
import tarfile
import tempfile
import time
from typing import Any, NamedTuple

from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from ..errors import DistributeError
from ..job.scheduler import scheduler
from ..placement import dataframes
from ..placement.spark import bootstrap
from ..placement.spark import session as sessions
from ..runtime.pickling import payload
from ..runtime.protocol.spark_messages import MODULES_FOLDER
from ..runtime.scorer import file_rows, stored_models
from ..scoring import model_transfer, prediction
from ..scoring.arguments import CallSignature
from ..scoring.model_transfer import HashedFile, Packed

FORMAT = 1
_ROWS_IN_A_FILE = 8  # Parquet's writer and reader each hold a file's rows in the JVM's heap.
_PYTHON = "{}.{}".format(*sys.version_info)


class Stored(NamedTuple):
    """What is saved of a stage."""

    packed: Packed
    params: dict[str, Any]  # Those that are set.
    details: dict[str, Any]


class Persistent(MLReadable, MLWritable):
    """Gives a stage `save`, `write`, `load` and `read`. Loading runs code, so load only what you trust."""

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)

    def _param_values(self) -> dict[str, Any]:
        return {param.name: value for param, value in self._paramMap.items()}


class _Writer(MLWriter):
    """Writes the metadata last, so that a stage that is cut short cannot be loaded."""

    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        path, session = os.fspath(path), _session(self)
        # All that can be refused comes before an old folder is deleted.
        stored: Stored = self._stage._to_store()
        metadata = json.dumps(self._metadata(stored, session.spark.version))
        prediction.show([*scheduler.require_slots(sessions.cluster_of(session), "Saving"), *stored.packed.notices])
        files = [
            (model_transfer.send(each, session), each.size) for each in (stored.packed.model, stored.packed.modules)
        ]
        if self.shouldOverwrite and session.is_remote:
            importlib.import_module("pyspark.ml.connect.readwrite").RemoteMLWriter.handleOverwrite(path, True)
        elif self.shouldOverwrite:
            self._handleOverwrite(path)
        count = sum(math.ceil(size / file_rows.ROW_BYTES) for _, size in files)
        read = bootstrap.task_function(pickle.dumps(files), "scorer.file_rows", "read")
        rows = session.spark.range(0, count, 1, math.ceil(count / _ROWS_IN_A_FILE)).mapInArrow(read, file_rows.SCHEMA)
        rows.write.option("parquet.enable.dictionary", "false").parquet(f"{path}/data", compression="none")
        session.spark.createDataFrame([(metadata,)], "value string").coalesce(1).write.text(f"{path}/metadata")

    def _metadata(self, stored: Stored, spark_version: str) -> dict[str, Any]:
        packed, kind = stored.packed, type(self._stage)
        return {
            "class": f"{kind.__module__}.{kind.__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": spark_version,
            "uid": self._stage.uid,
            "paramMap": stored.params,
            "defaultParamMap": {},
            "torch": {
                "format": FORMAT,
                "python": _PYTHON,
                "files": [[each.size, each.digest] for each in (packed.model, packed.modules)],
                "signature": packed.signature,
                "floatDtype": packed.float_dtype,
                "imported": packed.imported,
                **stored.details,
            },
        }


class _Reader(MLReader):
    """Fetches a stage's files to this machine, so that its folder may then change."""

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        path, spark = os.fspath(path), _session(self).spark
        metadata = _read_metadata(spark, path, self._kind.__name__)
        if (details := metadata["torch"])["python"] != _PYTHON:
            weights = f" For its weights alone, TorchModel.loadWeights({path!r}) gives a state_dict on any version." * (
                self._kind.__name__ == "TorchModel"
            )
            raise DistributeError(
                f"{path} holds code for Python {details['python']}, and this is {_PYTHON}. Load it with the former."
                + weights
            )
        model, modules = _fetch(spark, path, details["files"])
        signature, imported = CallSignature(*details["signature"]), details.get("imported", {})
        packed = Packed(model, modules, signature, details["floatDtype"], [], imported)
        return self._kind._from_store(Stored(packed, metadata["paramMap"], details))._resetUid(metadata["uid"])


def _session(asker: Any) -> sessions.Session:
    return sessions.wrap(asker._sparkSession or SparkSession.active())


def _read_metadata(spark: Any, path: str, class_name: str) -> dict[str, Any]:
    metadata: dict[str, Any] = json.loads(spark.read.text(f"{path}/metadata").first()[0])
    if (found := metadata["class"].rpartition(".")[2]) != class_name or "torch" not in metadata:
        raise DistributeError(
            f"{path} holds a {found}, not a {class_name}. Call {found}.load, or give a stage's folder."
        )
    if metadata["torch"]["format"] > FORMAT:
        raise DistributeError(f"{path} was saved by a newer spark_torch_magic. Upgrade this one to load it.")
    return metadata


def _fetch(spark: Any, path: str, described: list[list[Any]]) -> list[HashedFile]:
    """Read a stage's files in pages, since a driver holds all that it collects in its heap."""
    files, table = (
        [HashedFile(is_named=False) for _ in described],
        spark.read.schema(file_rows.SCHEMA).parquet(f"{path}/data"),
    )
    count = sum(math.ceil(size / file_rows.ROW_BYTES) for size, _ in described)
    page = max(1, min(_ROWS_IN_A_FILE * 2, dataframes.page_bytes(spark) // file_rows.ROW_BYTES))
    for first in range(0, count, page):
        batches = dataframes.collect(table.where(f"part >= {first} and part < {first + page}"))
        rows = [row for batch in batches for row in zip(*batch.columns, strict=True)]
        for index, _, data in sorted(rows, key=lambda row: row[1].as_py()):
            files[index.as_py()].write(data.as_buffer())
    if [[each.size, each.digest] for each in files] != described:
        raise DistributeError(f"{path}/data is damaged or incomplete. Copy the whole folder again, or save it anew.")
    return files


def unpickle(packed: Packed) -> Any:
    """Load a stored model in this process. Its modules are used only where this process has none of that name."""
    with packed.modules.mapped() as whole, tarfile.open(fileobj=whole) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder := os.path.join(_modules_folder().name, packed.modules.digest))
    if os.path.isdir(modules := os.path.join(folder, MODULES_FOLDER)) and modules not in sys.path:
        sys.path.append(modules)
    return stored_models.load(payload.load_mapped, packed.model.mapped(), "cpu").model


@functools.cache
def _modules_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stm-modules-")


def read_first(path: str, name: str) -> Any:
    """Return the first value in a saved `TorchModel`'s payload. It has no code, so any version of Python loads it."""
    path, spark = os.fspath(path), SparkSession.active()
    model, _ = _fetch(spark, path, _read_metadata(spark, path, "TorchModel")["torch"]["files"])
    return dict([next(payload.load_mapped(model.mapped(), payload.Context(is_code_wanted=False)))])[name]
