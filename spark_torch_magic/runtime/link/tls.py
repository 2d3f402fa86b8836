"""Sends and receives whole messages over TLS, between two ends that both hold the job's own certificate."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from ..protocol.spark_messages import Keys

_LENGTH = struct.Struct("!Q")
_BYTES_AT_ONCE = 1 << 20
Result = TypeVar("Result")


@contextlib.contextmanager
def _as_path(data: bytes) -> Iterator[str]:
    """Yield the path of a pipe that holds `data`. `ssl` reads keys only from paths, and ours must stay off disks."""
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reader}"


@functools.lru_cache(maxsize=8)
def _context(keys: Keys, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # The job's certificate is the only one trusted, so names and addresses do not matter.
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=keys.certificate.decode())
    with _as_path(keys.certificate) as certificate, _as_path(keys.private) as private:
        context.load_cert_chain(certificate, private)
    return context


@functools.cache
def _reuse_large_buffers() -> None:
    """Stop glibc from mapping fresh pages for each copy of a packet, which halves the speed of a transfer.

    Once it has freed a block, it serves all smaller ones from its heap: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 * _BYTES_AT_ONCE)


class TlsConnection:
    """A TLS connection that carries length-prefixed messages. It raises OSError, or EOFError once it has ended.

    One thread may receive while others send. An `SSLSocket` does not allow that, so the TLS state is kept apart
    from the socket, behind a lock that is never held while waiting.
    """

    def __init__(self, stream: socket.socket, keys: Keys, *, is_server: bool) -> None:
        _reuse_large_buffers()
        self.stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(keys, is_server).wrap_bio(self._incoming, self._outgoing, is_server)
        self._state = threading.Lock()
        self._sending = threading.Lock()
        self._retry_with_more_data(self._handshake)

    def _handshake(self) -> None:
        try:
            self._tls.do_handshake()
        finally:
            self.stream.sendall(self._outgoing.read())

    def _retry_with_more_data(self, step: Callable[[], Result]) -> Result:
        while True:
            with self._state, contextlib.suppress(ssl.SSLWantReadError):
                return step()
            if not (data := self.stream.recv(_BYTES_AT_ONCE)):
                raise EOFError
            with self._state:
                self._incoming.write(data)

    def send_bytes(self, data: bytes) -> None:
        left = memoryview(_LENGTH.pack(len(data)) + data)
        with self._sending:
            while left:
                with self._state:
                    while left and self._outgoing.pending < _BYTES_AT_ONCE:
                        left = left[self._tls.write(left[:_BYTES_AT_ONCE]) :]
                    records = self._outgoing.read()
                self.stream.sendall(records)

    def send_alert(self) -> None:
        """After an `SSLError`, send the TLS alert, so that the other end raises an `SSLError` too."""
        with self._sending, self._state:
            self.stream.sendall(self._outgoing.read())

    def recv_bytes(self) -> bytes:
        return bytes(self._read(*_LENGTH.unpack(self._read(_LENGTH.size))))

    def _read(self, size: int) -> bytearray:
        left = memoryview(data := bytearray(size))

        def fill() -> None:
            nonlocal left
            while left:
                # Given a buffer, it returns a count.
                if not (count := cast(int, self._tls.read(len(left), left))):
                    raise EOFError
                left = left[count:]

        self._retry_with_more_data(fill)
        return data

    def close(self) -> None:
        self.stream.close()
