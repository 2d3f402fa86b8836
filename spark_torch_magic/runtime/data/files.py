"""A node's data folder: an Arrow file for each rank and frame, and one manifest."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..protocol.frame_spec import DataError


def manifest_path(folder: str) -> str:
    return os.path.join(folder, "shards.json")


def shard_path(folder: str, frame: int, rank: int) -> str:
    return os.path.join(folder, f"frame{frame}-rank{rank}.arrow")


class MappedShard:
    """A shard's batches, which point into the mapped file. The file may end with rows that were given away."""

    def __init__(self, path: str, rows: int) -> None:
        import pyarrow as pa

        self.path, self.rows = path, rows
        with pa.memory_map(path) as file:
            self.buffer = file.read_buffer()
        self._reader = pa.ipc.open_file(self.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedShard, (self.path, self.rows)

    def batches(self) -> Iterator[Any]:
        left = self.rows
        for index in range(self._reader.num_record_batches):
            if not left:
                return
            batch = self._reader.get_batch(index)
            if batch.num_rows > left:
                batch = batch.slice(0, left)
            left -= batch.num_rows
            yield batch

    def chunks(self, key: str) -> Iterator[Any]:
        return (batch.column(key) for batch in self.batches())


@contextmanager
def explaining_full_disk(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DataError(
            f"The disk is full on {socket.gethostname()}: the shards do not fit in {folder} "
            f"({os.strerror(error.errno)}). Select fewer columns or rows, use more nodes, or choose a larger disk: "
            "spark.local.dir for executors, TMPDIR for local ranks."
        ) from None
