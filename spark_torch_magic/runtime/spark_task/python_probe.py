"""The entry point of the Spark task that tells the kernel what the executors' Python has."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow

from ..system.installed import describe_python


def run(_config: bytes, batches: Iterator[Any]) -> Iterator[Any]:
    for _ in batches:  # Spark reuses a Python worker only if it has read its input to the end.
        pass
    yield pyarrow.RecordBatch.from_arrays([pyarrow.array([pickle.dumps(describe_python())])], ["python"])
