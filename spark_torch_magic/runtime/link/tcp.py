"""TCP connections between hosts. Each end proves that it has the job's secret before anything is unpickled."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Protocol

from ..system import log, wire
from ..system.network import endpoint
from .channel import HEARTBEAT, RECONNECTED

_HANDSHAKE_SECONDS = 10.0
_SILENCE_SECONDS = 10.0
_MOST_HANDSHAKES = 256
_NODE = struct.Struct("!i")
# multiprocessing asserts on a malformed challenge.
_HANDSHAKE_ERRORS = (AuthenticationError, AssertionError, EOFError, ValueError, struct.error)


def listen(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=1024)
    listener.setblocking(True)
    return listener


def set_timeout(connection: Connection, seconds: float) -> None:
    """0 for none. In the kernel, not in Python, since `Connection` reads the bare descriptor."""
    with wire.as_socket(connection) as channel:
        interval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)


def _wrap(stream: socket.socket, seconds: float) -> Connection:
    stream.setblocking(True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection = Connection(stream.detach())
    wire.keep_from_forks(connection)
    set_timeout(connection, seconds)
    return connection


def dial(host: str, port: int, secret: bytes, node: int, seconds: float) -> Connection:
    connection = _wrap(socket.create_connection((host, port), seconds), _HANDSHAKE_SECONDS)
    try:
        answer_challenge(connection, secret)
        deliver_challenge(connection, secret)
        connection.send_bytes(_NODE.pack(node))
    except (OSError, *_HANDSHAKE_ERRORS) as error:
        connection.close()
        raise OSError(f"{endpoint(host, port)} does not belong to this job") from error
    return connection


class Hub:
    """Listens, and calls `serve(node, connection)` on a thread of its own for each caller with the secret."""

    def __init__(self, host: str, secret: bytes, serve: Callable[[int, Connection], None]) -> None:
        self._listener = listen(host)
        wire.keep_from_forks(self._listener)
        self.port: int = self._listener.getsockname()[1]
        self._secret = secret
        self._serve = serve
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._connections: set[Connection] = set()
        self._lock = threading.Lock()
        self._closed = False
        threading.Thread(target=self._accept, name="hub", daemon=True).start()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                with contextlib.suppress(OSError):  # `close` wakes us so, and a caller may hang up at once.
                    stream, _ = self._listener.accept()
                    connection = _wrap(stream, _HANDSHAKE_SECONDS)
                    if self._handshakes.acquire(blocking=False):
                        threading.Thread(target=self._admit, args=(connection,), name="link", daemon=True).start()
                    else:
                        connection.close()

    def _admit(self, connection: Connection) -> None:
        try:
            try:
                with self._lock:
                    if self._closed:
                        return
                    self._connections.add(connection)
                deliver_challenge(connection, self._secret)
                answer_challenge(connection, self._secret)
                (node,) = _NODE.unpack(connection.recv_bytes(_NODE.size))
            except (OSError, *_HANDSHAKE_ERRORS) as error:
                log.debug(f"dropped a caller at port {self.port}: {type(error).__name__}")
                return
            finally:
                self._handshakes.release()
            self._serve(node, connection)
        finally:
            with self._lock:
                self._connections.discard(connection)
                connection.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._connections:
                wire.hang_up(connection)
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:  # Only Linux wakes `accept` that way.
            self._listener.close()


class PacketEnd(Protocol):
    """What a `Carrier` takes packets from and gives them to."""

    def next_packet(self, wait: float) -> bytes | None: ...

    def receive(self, packet: bytes) -> None: ...


class Carrier:
    """Carries one end's packets, over one connection at a time."""

    def __init__(self, end: PacketEnd) -> None:
        self._end = end
        self._turn = threading.Lock()
        self._lock = threading.Lock()
        self._newest: Connection | None = None

    def carry(self, connection: Connection) -> None:
        """Carry packets until the connection breaks, falls silent, or is replaced."""
        self.hang_up(successor=connection)
        with self._turn:
            set_timeout(connection, _SILENCE_SECONDS)
            self._end.receive(RECONNECTED)
            broken = threading.Event()
            writer = threading.Thread(target=self._write, args=(connection, broken), name="link", daemon=True)
            writer.start()
            try:
                # Every link ends so. The dialer logs those that end early.
                with contextlib.suppress(EOFError, OSError):
                    while True:
                        self._end.receive(connection.recv_bytes())
            finally:
                broken.set()
                wire.hang_up(connection)
                writer.join()
                with self._lock:
                    self._newest = None if self._newest is connection else self._newest

    def hang_up(self, successor: Connection | None = None) -> None:
        with self._lock:
            if self._newest is not None:
                wire.hang_up(self._newest)
            self._newest = successor

    def _write(self, connection: Connection, broken: threading.Event) -> None:
        try:
            while not broken.is_set():
                if (packet := self._end.next_packet(HEARTBEAT / 5)) is not None:
                    connection.send_bytes(packet)
        except OSError:
            wire.hang_up(connection)
