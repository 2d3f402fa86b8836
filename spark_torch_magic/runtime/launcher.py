"""Gets an agent, warm if it can, for the kernel or for the stub in a Spark task."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO

from . import imports, processes, wire
from .messages import Ended, Event, Imported, Launch, Ready

# Read by the interpreter or by native libraries as they load, where no recording sees it.
_READ_NATIVELY = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|GOTO|BLIS|NUMEXPR|LD|MALLOC|GLIBC|LC|TORCH|PYTORCH|C10|ATEN|DNNL|ONEDNN|NPY"
    r"|CUDA|CUBLAS|CUDNN|HIP|ROCR|ARROW|GLOG)_.*|KMP_(?!DUPLICATE_LIB_OK|INIT_AT_FORK).*|PYTHON.*|LANG|TZ"
)
_ASSIGNED_VARIABLE = re.compile(r"""(?:environ\[|environ\.setdefault\(|putenv\()\s*["'](\w+)["']\s*(?:,|\]\s*=[^=])""")
_MOST_WARM_PROCESSES = 2
_CANCEL_CHECK_SECONDS = 0.05


class _Interpreter:
    """A process of ours, a connection to it, and whatever it prints."""

    def __init__(self, role: str, env: Mapping[str, str], *arguments: object) -> None:
        self.log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = wire.pair()
        with theirs:
            self.process = subprocess.Popen(
                processes.command(role, theirs.fileno(), *arguments),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
            )

    def close(self) -> None:
        self.connection.close()
        self.process.wait()
        self.log.close()


class _WarmProcess(_Interpreter):
    def __init__(self, env: Mapping[str, str], idle_timeout: float) -> None:
        self.env = env
        self.idle_timeout = idle_timeout
        self.packages = _packages_stamp()
        self.ready = Ready({})
        self.spare: Connection | None = None
        super().__init__("warm", env, idle_timeout)

    def fits(self, env: Mapping[str, str]) -> bool:
        native = filter(_READ_NATIVELY.fullmatch, {*env, *self.env})
        return all(env.get(name) == self.env.get(name) for name in native) and all(
            env.get(name) in values for name, values in self.ready.env_read.items()
        )

    def fork_agent(self) -> Connection:
        """The one forked ahead of time, if there is one."""
        with _lock:
            if self.spare is not None:
                connection, self.spare = self.spare, None
                return connection
            connection, theirs = wire.pair()
            with theirs, contextlib.suppress(OSError):  # If this process is dead, `connection` says so.
                self.connection.send(())
                wire.send_descriptors(self.connection, [theirs.fileno()])
            return connection

    def prepare(self, modules: Sequence[str]) -> None:
        """Get ready for a job like the last, which had to import these."""
        with _lock, contextlib.suppress(OSError):
            if modules:
                self.connection.send(modules)  # A spare would be forked too soon to have them.
            elif self in _pool:
                self.spare = self.fork_agent()

    def close(self) -> None:
        if self.spare is not None:
            self.spare.close()
        self.process.kill()  # Its agents are in sessions of their own, and carry on.
        super().close()


def _packages_stamp() -> dict[str, int]:
    """Installing or removing a package changes its folder's modification time."""
    stamp = {}
    for entry in sys.path:
        if entry.endswith("-packages") and imports.is_installed(entry):
            with contextlib.suppress(OSError):
                stamp[entry] = os.stat(entry).st_mtime_ns
    return stamp


class AgentLine:
    """The owner's end of one agent."""

    def __init__(self, connection: Connection, parent: _Interpreter) -> None:
        self.connection = connection
        self._parent = parent
        self._has_ended = False
        self._imported: tuple[str, ...] = ()

    @property
    def is_warm(self) -> bool:
        return isinstance(self._parent, _WarmProcess)

    def needs_fresh_ranks(self, script: str) -> bool:
        """A script that sets a variable before importing a library expects that library to see it."""
        if not isinstance(self._parent, _WarmProcess):
            return True
        assigned = set(_ASSIGNED_VARIABLE.findall(script)) - {"CUDA_VISIBLE_DEVICES"}
        return any(name in self._parent.ready.env_read or name.startswith(("OMP_", "MKL_")) for name in assigned)

    def claim(self, folder: str) -> None:
        """The first message: from now on the keeper removes this folder, however the job ends."""
        self.connection.send(folder)

    def launch(self, launch: Launch, descriptors: list[int]) -> None:
        self.connection.send(launch)
        wire.send_descriptors(self.connection, descriptors)

    def receive(self) -> Event | None:
        """None for an event that was meant for us. Raises EOFError or OSError if the agent was killed."""
        event: Event = self.connection.recv()
        self._has_ended = isinstance(event, Ended)
        if isinstance(event, Imported):
            self._imported = event.modules
            return None
        return event

    def last_words(self) -> str:
        if self.is_warm:
            return ""
        return os.pread(self._parent.log.fileno(), 4000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        """When this returns, no rank is left."""
        if not (self._has_ended and self.is_warm):
            with contextlib.suppress(EOFError, OSError):
                with wire.as_socket(self.connection) as channel:
                    channel.shutdown(socket.SHUT_WR)
                while True:
                    self.connection.recv_bytes()
        self.connection.close()
        if isinstance(self._parent, _WarmProcess):
            self._parent.prepare(self._imported)
        else:
            self._parent.close()


_lock = threading.RLock()
_pool: list[_WarmProcess] = []  # The most recently used comes last.
# Elsewhere, system libraries do not survive a fork.
_can_fork = processes.LINUX


def warm_up(env: Mapping[str, str], private: Collection[str], idle_timeout: float) -> _WarmProcess | None:
    """A warm process that suits `env`, which may still be importing.

    It gets the variables named in `private` only if imports depend on them.
    """
    global _can_fork
    with _lock:
        stamp = _packages_stamp()
        for warm in list(_pool):
            code = warm.process.poll()
            _can_fork = _can_fork and code != processes.UNSAFE_TO_FORK
            if code is not None or warm.packages != stamp or warm.idle_timeout != idle_timeout:
                _retire(warm)
        if not _can_fork:
            return None
        chosen = next((warm for warm in reversed(_pool) if warm.fits(env)), None)
        if chosen is None:
            read = {name for warm in _pool for name in warm.ready.env_read}
            withheld = {name for name in private if name not in read and not _READ_NATIVELY.fullmatch(name)}
            chosen = _WarmProcess({name: env[name] for name in env.keys() - withheld}, idle_timeout)
        _pool[:] = [*(warm for warm in _pool if warm is not chosen), chosen]
        for warm in _pool[:-_MOST_WARM_PROCESSES]:
            _retire(warm)
        return chosen


def _retire(warm: _WarmProcess) -> None:
    _pool.remove(warm)
    warm.close()


@atexit.register
def cool_down() -> None:
    with _lock:
        for warm in list(_pool):
            _retire(warm)


os.register_at_fork(after_in_child=_pool.clear)


def open_agent(
    env: Mapping[str, str],
    private: Collection[str],
    idle_timeout: float | None,
    cancelled: Callable[[], bool],
) -> AgentLine | None:
    """An agent that awaits its `Launch`, or None if cancelled. With no `idle_timeout` it is a cold one."""
    for _ in range(3):
        warm = None if idle_timeout is None else warm_up(env, private, idle_timeout)
        if warm is None:
            break
        connection = warm.fork_agent()
        try:
            connection.send_bytes(b"")
            while not connection.poll(_CANCEL_CHECK_SECONDS):
                if cancelled():
                    connection.close()
                    return None
            warm.ready = connection.recv()
            if warm.fits(env):
                return AgentLine(connection, warm)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                warm.process.wait(1)  # It died; the next round replaces it.
        connection.close()

    keeper = _Interpreter("keeper", env)
    line = AgentLine(keeper.connection, keeper)
    try:
        keeper.connection.send_bytes(b"")
        keeper.connection.recv()
    except (EOFError, OSError):
        words = line.last_words()
        line.close()
        raise OSError(f"{sys.executable} could not start an agent: {words}") from None
    return line
