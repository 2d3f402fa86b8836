"""An executor's warm process, which all its tasks with the same GPUs share.

Spark ends a Python worker that has been idle for a minute, and editing a cell takes longer. So the warm process
belongs to the workers' parent, and tasks find it by an abstract Unix address, which leaves no file behind.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection

from ..system import executor_cache, log, processes, wire
from . import agent_client

_CONNECT_TRIES = 100
_started: list[subprocess.Popen[bytes]] = []  # The warm processes that this worker started, and has to reap.
_can_fork = processes.LINUX


def _key_of(env: Mapping[str, str]) -> str:
    # The runtime's zip is named after its content, so another version of this package gets another process.
    runtime = processes.PACKAGE_FOLDER.parent.name
    return agent_client.digest(processes.identity(os.getppid()), runtime, env["CUDA_VISIBLE_DEVICES"])


def cache_root_for(env: Mapping[str, str]) -> str:
    """The folder of cached pieces that the warm process for this environment removes as it exits."""
    return os.path.join(executor_cache.scratch_folder(), executor_cache.PIECES_PREFIX + _key_of(env))


class SharedWarmProcess(agent_client.WarmProcess):
    """A Spark task's handle on its executor's warm process. Jobs with `--pip` packages share one of their own."""

    def __init__(
        self, env: Mapping[str, str], private: Collection[str], idle_timeout: float | None, *, has_packages: bool
    ) -> None:
        self._env = env
        self.host = processes.identity(os.getppid())
        self._key = _key_of(env) + "-pip" * has_packages
        self._cache_root = cache_root_for(env)
        self._private = private
        self._idle_timeout = idle_timeout
        self._child: subprocess.Popen[bytes] | None = None

    def find(self) -> SharedWarmProcess | None:
        """Connect to the executor's warm process, starting one if needed. None if the job must be cold."""
        if self._idle_timeout is None or not _can_fork:
            return None
        _started[:] = [process for process in _started if process.poll() is None]
        host, key, self._child = self.host, self._key, None
        for _ in range(_CONNECT_TRIES):
            with socket.socket(socket.AF_UNIX) as client:
                client.setblocking(True)
                try:
                    client.connect(f"\0stm-warm-{key}")
                except ConnectionRefusedError:
                    self._start(f"\0stm-warm-{key}", host, self._idle_timeout)
                    continue
                if not wire.trusted_peer_pid(client):
                    return None
                self.connection = Connection(client.detach())
                return self
        return None

    def _start(self, address: str, host: str, idle_timeout: float) -> None:
        with socket.socket(socket.AF_UNIX) as listener, tempfile.TemporaryFile() as output:
            try:
                listener.bind(address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(0.005)  # Another task has bound the address, and is about to listen.
                return
            listener.listen(socket.SOMAXCONN)
            fingerprint = agent_client.fingerprint_for(self._env, idle_timeout)
            env = agent_client.warm_environment(self._env, self._private, self.ready.env_read, fingerprint)
            self._child = agent_client.start(
                "warm.server", env, output, listener.fileno(), idle_timeout, host, self._cache_root
            )
            _started.append(self._child)
            log.debug(f"started warm process {self._child.pid}")

    def reject(self, *, has_died: bool) -> None:
        global _can_fork
        with self.connection, contextlib.suppress(EOFError, ConnectionError, subprocess.TimeoutExpired):
            if not has_died:
                # Tell it to exit. If old ones stayed, a sweep over a variable could fill the executor's memory.
                self.connection.send(None)
                self.connection.recv()
            elif self._child is not None:
                _can_fork = self._child.wait(1) != processes.UNSAFE_TO_FORK

    def release(self, imported: Sequence[str]) -> None:
        with self.connection, log.ignoring(ConnectionError, doing="releasing the warm process"):
            if imported:
                self.connection.send(imported)
