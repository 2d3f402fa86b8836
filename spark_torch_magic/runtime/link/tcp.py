"""TCP connections between hosts. Each end proves that it belongs to the job before anything is unpickled."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Protocol

from ..protocol.spark_messages import Keys
from ..system import log, wire
from ..system.network import endpoint
from .channel import HEARTBEAT, RECONNECTED
from .node_claims import GRANTED, DuplicateAttempt, NodeClaims
from .tls import TlsConnection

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


def set_timeout(stream: socket.socket, seconds: float) -> None:
    """Set a timeout for receiving, and none for sending. 0 is no timeout."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))


def hang_up(stream: socket.socket) -> None:
    """Wake whoever is blocked on a connection, here and at the other end. Closing it would not."""
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


def _prepare(stream: socket.socket) -> socket.socket:
    stream.setblocking(True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.close_in_forks(stream)
    set_timeout(stream, _HANDSHAKE_SECONDS)
    return stream


def dial(host: str, port: int, keys: Keys, node: int, seconds: float, token: bytes = b"") -> TlsConnection:
    """Connect to a `tls_server` as this node. Raises DuplicateAttempt if a caller with another token came first."""
    stream = _prepare(socket.create_connection((host, port), seconds))
    try:
        connection = TlsConnection(stream, keys, is_server=False)
        connection.send_bytes(_NODE.pack(node) + token)
        verdict = connection.recv_bytes()
    except (OSError, EOFError) as error:
        stream.close()
        raise OSError(f"{endpoint(host, port)} does not belong to this job") from error
    if verdict != GRANTED:
        stream.close()
        raise DuplicateAttempt(verdict)
    return connection


def tls_server(host: str, keys: Keys, serve: Callable[[int, TlsConnection], None]) -> ThreadedServer:
    """Listen for `dial`. Call `serve(node, connection)` for each caller that has the keys and may be that node."""
    claims = NodeClaims()

    def admit(stream: socket.socket) -> Callable[[], None]:
        connection = TlsConnection(stream, keys, is_server=True)
        greeting = connection.recv_bytes()
        (node,) = _NODE.unpack_from(greeting)
        connection.send_bytes(verdict := claims.claim(node, greeting[_NODE.size :]))
        return functools.partial(serve_node, node, connection) if verdict == GRANTED else lambda: None

    def serve_node(node: int, connection: TlsConnection) -> None:
        with claims.connected(node):
            serve(node, connection)

    return ThreadedServer(host, admit)


def loopback_server(secret: bytes, serve: Callable[[Connection], None]) -> ThreadedServer:
    """Listen on loopback for `multiprocessing` clients whose `authkey` is `secret`. They need no code of ours."""

    def admit(stream: socket.socket) -> Callable[[], None]:
        connection = Connection(os.dup(stream.fileno()))
        deliver_challenge(connection, secret)
        answer_challenge(connection, secret)
        return functools.partial(serve, connection)

    return ThreadedServer("127.0.0.1", admit)


class ThreadedServer:
    """A TCP server with a thread for each caller.

    `admit` authenticates a caller, and returns the function that then serves it.
    """

    def __init__(self, host: str, admit: Callable[[socket.socket], Callable[[], None]]) -> None:
        self._listener = listen(host)
        wire.close_in_forks(self._listener)
        self.port: int = self._listener.getsockname()[1]
        self._admit = admit
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._streams: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = False
        threading.Thread(target=self._accept, name="hub", daemon=True).start()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                with contextlib.suppress(OSError):  # `close` wakes us with one, and a caller may hang up at once.
                    stream = _prepare(self._listener.accept()[0])
                    if self._handshakes.acquire(blocking=False):
                        threading.Thread(target=self._handle, args=(stream,), name="link", daemon=True).start()
                    else:
                        stream.close()

    def _handle(self, stream: socket.socket) -> None:
        try:
            try:
                with self._lock:
                    if self._closed:
                        return
                    self._streams.add(stream)
                serve = self._admit(stream)
            except (OSError, *_HANDSHAKE_ERRORS) as error:
                log.debug(f"dropped a caller at port {self.port}: {type(error).__name__}")
                return
            finally:
                self._handshakes.release()
            serve()
        finally:
            with self._lock:
                self._streams.discard(stream)
                hang_up(stream)
                stream.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for stream in self._streams:
                hang_up(stream)
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:  # Only Linux wakes `accept` that way.
            self._listener.close()


class PacketEnd(Protocol):
    """What a `PacketPump` takes packets from and gives them to, such as a `Channel`."""

    def next_packet(self, wait: float) -> bytes | None: ...

    def receive(self, packet: bytes) -> None: ...


class PacketPump:
    """Moves packets between one `PacketEnd` and its newest connection, in both directions.

    A connection counts as broken when it has been silent for `silence` seconds. 0 is no limit.
    """

    def __init__(self, end: PacketEnd, silence: float = _SILENCE_SECONDS) -> None:
        self._end = end
        self._silence = silence
        self._running = threading.Lock()
        self._lock = threading.Lock()
        self._newest: TlsConnection | None = None

    def run(self, connection: TlsConnection, on_end: Callable[[Exception], object] = lambda _: None) -> None:
        """Move packets until the connection breaks or is replaced. `on_end` gets the error, before we hang up."""
        self.hang_up(successor=connection)
        with self._running:
            set_timeout(connection.stream, self._silence)
            self._end.receive(RECONNECTED)
            broken = threading.Event()
            writer = threading.Thread(target=self._write, args=(connection, broken), name="link", daemon=True)
            writer.start()
            try:
                while True:
                    self._end.receive(connection.recv_bytes())
            except (EOFError, OSError) as error:  # Every connection ends this way, so it is not logged here.
                on_end(error)
            finally:
                broken.set()
                hang_up(connection.stream)
                writer.join()
                with self._lock:
                    self._newest = None if self._newest is connection else self._newest

    def hang_up(self, successor: TlsConnection | None = None) -> None:
        with self._lock:
            if self._newest is not None:
                hang_up(self._newest.stream)
            self._newest = successor

    def _write(self, connection: TlsConnection, broken: threading.Event) -> None:
        try:
            while not broken.is_set():
                if (packet := self._end.next_packet(HEARTBEAT)) is not None:
                    connection.send_bytes(packet)
        except ssl.SSLError:
            pass  # The reader has met the same error, and may still have to send its alert.
        except OSError:
            hang_up(connection.stream)
