"""Passes pieces from host to host, so that the kernel sends each only once.

The hosts form a ring. Each asks the one before it for what it lacks, and passes a piece on as soon as it has arrived.
The first asks the kernel for the pieces that no host has. All go through the pieces in the same order, so no two can
wait for each other.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ..link import tcp
from ..link.tls import TlsConnection
from ..protocol.spark_messages import Keys
from ..system import disk, log

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = 10.0
_HEARTBEAT = 0.25  # While a piece has not arrived, an empty message says this often that it is still expected.
_POLL = 0.002


class PieceServer:
    """Serves the pieces in a folder to the next host, waiting for those that are still on their way."""

    def __init__(self, address: str, keys: Keys, folder: str) -> None:
        self._folder = folder
        self._closed = threading.Event()
        self._server = tcp.tls_server(address, keys, self._serve)
        self.port = self._server.port

    def _serve(self, _node: int, connection: TlsConnection) -> None:
        with log.ignoring(OSError, EOFError, doing="passing pieces on"):
            for name, size in pickle.loads(connection.recv_bytes()).items():
                path, heard_at = Path(self._folder, name), time.monotonic()
                while not _has_arrived(path, size):
                    if self._closed.wait(_POLL):
                        return
                    if time.monotonic() - heard_at > _HEARTBEAT:
                        connection.send_bytes(b"")
                        heard_at = time.monotonic()
                connection.send_bytes(path.read_bytes())

    def close(self) -> None:
        self._closed.set()
        self._server.close()


def _has_arrived(path: Path, size: int) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_size == size  # A piece is written from its start to its end.
    return False


def pull(
    source: tuple[str, int],
    keys: Keys,
    node: int,
    sizes: Mapping[str, int],
    folder: str,
    is_stopped: Callable[[], bool],
) -> dict[str, int]:
    """Fetch pieces from another host's `PieceServer` into a folder. If that host fails, return those that are left."""
    left = dict(sizes)
    with (
        log.ignoring(OSError, EOFError, doing=f"fetching pieces from {source[0]}"),
        contextlib.closing(tcp.dial(*source, keys, node, _CONNECT_SECONDS)) as connection,
    ):
        tcp.set_timeout(connection.stream, _SILENCE_SECONDS)
        connection.send_bytes(pickle.dumps(left))
        while left and not is_stopped():
            if data := connection.recv_bytes():
                name = next(iter(left))
                disk.with_room(lambda: Path(folder, name).write_bytes(data))  # noqa: B023
                del left[name]
    return left
