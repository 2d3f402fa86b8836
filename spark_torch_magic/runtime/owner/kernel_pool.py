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
from ..system import log, processes
from . import agent_client

_MOST_WARM_PROCESSES = 2


class _KernelWarmProcess(agent_client.Interpreter, agent_client.WarmProcess):
    """A warm process that is the kernel's child."""

    def __init__(self, env: Mapping[str, str], idle_timeout: float, fingerprint: str) -> None:
        self.ready = Ready({}, fingerprint)
        self.spare: Connection | None = None
        self.host = processes.identity(os.getpid())
        super().__init__("warm.server", env, idle_timeout, self.host)
        log.debug(f"started warm process {self.process.pid}")

    def fork_agent(self) -> Connection:
        """Return a connection to a new agent: the one forked ahead of time, if there is one."""
        with _lock:
            connection, self.spare = self.spare or super().fork_agent(), None
            return connection

    def learn(self, imported: Sequence[str]) -> None:
        with _lock:
            super().learn(imported)

    def reject(self, *, has_died: bool) -> None:
        if has_died:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)  # So that `warm_up` sees it, and replaces it.

    def release(self, imported: Sequence[str]) -> None:
        with _lock, log.ignoring(OSError, doing="releasing the warm process"):
            if imported:
                self.connection.send(imported)  # No spare agent: it would be forked before these are imported.
            elif self in _pool:
                self.spare = self.fork_agent()

    def close(self) -> None:
        if self.spare is not None:
            self.spare.close()
        self.process.kill()  # Its agents are in sessions of their own, and carry on.
        super().close()


_lock = threading.RLock()
_pool: list[_KernelWarmProcess] = []  # The most recently used comes last.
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
            code = warm.process.poll()
            _can_fork = _can_fork and code != processes.UNSAFE_TO_FORK
            # One with other variables may fit a later job. One with outdated packages never will.
            if code is not None or warm.ready.fingerprint.partition("/")[0] != fingerprint.partition("/")[0]:
                _retire(warm)
        if not _can_fork:
            return None
        chosen = next((warm for warm in reversed(_pool) if warm.fits(env, fingerprint)), None)
        if chosen is None:
            read = {name for warm in _pool for name in warm.ready.env_read}
            chosen = _KernelWarmProcess(
                agent_client.warm_environment(env, private, read, fingerprint), idle_timeout, fingerprint
            )
        _pool[:] = [*(warm for warm in _pool if warm is not chosen), chosen]
        for warm in _pool[:-_MOST_WARM_PROCESSES]:
            _retire(warm)
        return chosen


def _retire(warm: _KernelWarmProcess) -> None:
    _pool.remove(warm)
    warm.close()


@atexit.register
def stop_warm_processes() -> None:
    with _lock:
        for warm in list(_pool):
            _retire(warm)


os.register_at_fork(after_in_child=_pool.clear)
