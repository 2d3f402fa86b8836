"""The warm processes for local ranks, which are the kernel's children. The two most recently used are kept."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import threading
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection

from ..protocol.messages import Ready
from ..system import log, processes, wire
from . import agent_client

_MOST_WARM_PROCESSES = 2


class _PooledWarmProcess(agent_client.WarmProcess):
    """A warm process of this process's own. `child` is None for a copy of the kernel's, which is nobody's child."""

    def __init__(self, connection: Connection, ready: Ready, host: str, child: agent_client.Interpreter | None) -> None:
        self.connection, self.ready, self.host, self._child = connection, ready, host, child
        self.spare: Connection | None = None

    def exit_code(self) -> int | None:
        if self._child is not None:
            return self._child.process.poll()
        return 0 if self.connection.poll() else None  # It never writes, so only its end can be read.

    def fork_agent(self) -> Connection:
        """Return a connection to a new agent: the one forked ahead of time, if there is one."""
        with _lock:
            connection, self.spare = self.spare or super().fork_agent(), None
            return connection

    def learn(self, imported: Sequence[str]) -> None:
        with _lock:
            super().learn(imported)

    def reject(self, *, has_died: bool) -> None:
        # Wait, so that `warm_up` sees its end, and replaces it.
        if has_died and self._child is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.process.wait(1)
        elif has_died:
            with contextlib.suppress(OSError):
                self.connection.poll(1)

    def release(self, imported: Sequence[str]) -> None:
        with _lock, log.ignoring(OSError, doing="releasing the warm process"):
            if imported:
                last_imported[:] = imported
                self.connection.send(imported)  # No spare agent: it would be forked before these are imported.
            elif self in _pool:
                self.spare = self.fork_agent()

    def close(self) -> None:
        if self.spare is not None:
            self.spare.close()
        if self._child is not None:
            self._child.process.kill()  # Its agents are in sessions of their own, and carry on.
            self._child.close()
        self.connection.close()


_lock = threading.RLock()
_pool: list[_PooledWarmProcess] = []  # The most recently used comes last.
last_imported: list[str] = []  # The modules that a job's ranks last had to import themselves.
# On other systems, system libraries do not survive a fork.
_can_fork = processes.LINUX


def warm_up(
    env: Mapping[str, str], private: Collection[str], idle_timeout: float | None
) -> agent_client.WarmProcess | None:
    """Find or start a warm process that fits `env`, as far as is known yet. Return None if the job must be cold."""
    global _can_fork
    if idle_timeout is None:
        return None
    with _lock:
        fingerprint = agent_client.fingerprint_for(env, idle_timeout)
        for warm in list(_pool):
            code = warm.exit_code()
            _can_fork = _can_fork and code != processes.UNSAFE_TO_FORK
            # One with other variables may fit a later job. One with outdated packages never will.
            if code is not None or warm.ready.fingerprint.partition("/")[0] != fingerprint.partition("/")[0]:
                _retire(warm)
        if not _can_fork:
            return None
        chosen = next((warm for warm in reversed(_pool) if warm.fits(env, fingerprint)), None)
        if chosen is None:
            read = {name for warm in _pool for name in warm.ready.env_read}
            own_env, host = (
                agent_client.warm_environment(env, private, read, fingerprint),
                processes.identity(os.getpid()),
            )
            child = agent_client.Interpreter("warm.server", own_env, idle_timeout, host)
            log.debug(f"started warm process {child.process.pid}")
            chosen = _PooledWarmProcess(child.connection, Ready({}, fingerprint), host, child)
        _pool[:] = [*(warm for warm in _pool if warm is not chosen), chosen]
        for warm in _pool[:-_MOST_WARM_PROCESSES]:
            _retire(warm)
        return chosen


def fork_copy(warm: agent_client.WarmProcess, idle_timeout: float) -> Connection:
    """Return a connection to a new copy of a warm process, for a detached process to `adopt`."""
    ours, theirs = wire.pair()
    with _lock, theirs, log.ignoring(OSError, doing="copying the warm process"):  # The connection then reads as closed.
        warm.connection.send(float(idle_timeout))
        wire.send_descriptors(warm.connection, [theirs.fileno()])
    return ours


def adopt(connection: Connection, ready: Ready, host: str) -> None:
    """Take a copy of the kernel's warm process, and have it run from the same files as this process."""
    with _lock, log.ignoring(OSError, doing="adopting a warm process"):
        connection.send(processes.PACKAGE_FOLDER)
        _pool.append(_PooledWarmProcess(connection, ready, host, None))


def teach(imported: Sequence[str]) -> None:
    """Have the newest warm process preload what a detached job has imported, for the copies of later ones."""
    with _lock:
        if _pool and imported:
            _pool[-1].learn(imported)


def _retire(warm: _PooledWarmProcess) -> None:
    _pool.remove(warm)
    warm.close()


@atexit.register
def stop_warm_processes() -> None:
    with _lock:
        for warm in list(_pool):
            _retire(warm)


os.register_at_fork(after_in_child=_pool.clear)
