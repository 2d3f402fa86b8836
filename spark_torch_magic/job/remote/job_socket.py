"""The Unix socket in a kernel's or a detached process's folder, which only its user can reach.

A request is a JSON object with `format`, `do` and that request's own fields. So is its reply, or it has `error`. Being
JSON, they work between releases. Only what gives a detached process a job is pickled.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...errors import DistributeError
from ...runtime.system import log, processes, wire

FORMAT = 1
Message = dict[str, Any]
# Takes a request and its connection. It returns the reply, or None once it is done with the connection.
Handler = Callable[[Message, Connection], Message | None]


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """Name the socket through a descriptor of its folder, since an address has room for only 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket" if processes.LINUX else str(folder / "socket")
    finally:
        os.close(descriptor)


def _as_connection(connected: socket.socket) -> Connection:
    connected.setblocking(True)  # Whatever the notebook has given to `socket.setdefaulttimeout`.
    wire.close_in_forks(connection := Connection(connected.detach()))
    return connection


def listen(folder: Path, handle: Handler) -> None:
    """Answer requests from now on, on a thread for each connection."""
    with socket.socket(socket.AF_UNIX) as bound, _address(folder) as address:
        bound.bind(address)
        bound.listen(socket.SOMAXCONN)
        wire.close_in_forks(listener := bound.dup())
    listener.setblocking(True)

    def accept() -> None:
        while True:
            with log.ignoring(OSError, RuntimeError, doing="accepting a request"):
                arguments = _as_connection(listener.accept()[0]), handle
                threading.Thread(target=_serve, args=arguments, name="job request", daemon=True).start()
                continue
            time.sleep(0.1)  # It is out of descriptors or threads.

    threading.Thread(target=accept, name="job socket", daemon=True).start()


def _serve(connection: Connection, handle: Handler) -> None:
    with log.ignoring(EOFError, OSError, ValueError, doing="serving a request"):
        while True:
            request = json.loads(connection.recv_bytes())
            try:
                if request["format"] > FORMAT:
                    raise DistributeError("An older spark_torch_magic runs this job, and cannot take that request.")
                if (answer := handle(request, connection)) is None:
                    return
            except DistributeError as error:
                answer = {"error": str(error)}
            reply(connection, answer)
    connection.close()


def reply(connection: Connection, answer: Message) -> None:
    connection.send_bytes(json.dumps(answer).encode())


def connect(folder: Path) -> Connection:
    """Connect to the process of a kernel's folder. Raises OSError if it has ended, or is on another machine."""
    with socket.socket(socket.AF_UNIX) as caller, _address(folder) as address:
        caller.connect(address)
        return _as_connection(caller)


def ask(connection: Connection, do: str, patience: float | None = None, **fields: Any) -> Message:
    """Send a request, and return its reply. Raises DistributeError for a refusal, and OSError for no answer."""
    connection.send_bytes(json.dumps({"format": FORMAT, "do": do, **fields}).encode())
    if not connection.poll(patience):
        raise TimeoutError
    try:
        answer: Message = json.loads(connection.recv_bytes())
    except EOFError:
        raise ConnectionResetError from None
    if "error" in answer:
        raise DistributeError(answer["error"])
    return answer
