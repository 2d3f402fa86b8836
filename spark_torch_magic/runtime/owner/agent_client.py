"""Gets an agent, warm if it can, for the kernel or for the stub in a Spark task."""

from __future__ import annotations

import abc
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO

from ..protocol.messages import Ended, Event, Imported, Launch, Ready
from ..system import imports, processes, wire

# Read by the interpreter or by native libraries as they load, where no recording sees it.
_READ_NATIVELY = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|GOTO|BLIS|NUMEXPR|LD|MALLOC|GLIBC|LC|TORCH|PYTORCH|C10|ATEN|DNNL|ONEDNN|NPY"
    r"|CUDA|CUBLAS|CUDNN|HIP|ROCR|ARROW|GLOG)_.*|KMP_(?!DUPLICATE_LIB_OK|INIT_AT_FORK).*|PYTHON.*|LANG|TZ"
)
_READ_AS_TORCH_LOADS = re.compile(r"OMP_|MKL_|PYTORCH_\w*ALLOC_CONF")
_ASSIGNED_VARIABLE = re.compile(r"""(?:environ\[|environ\.setdefault\(|putenv\()\s*["'](\w+)["']\s*(?:,|\]\s*=[^=])""")
_CANCEL_CHECK_SECONDS = 0.05
_WARM_TRIES = 4


def native_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in sorted(env) if _READ_NATIVELY.fullmatch(name)}


def without_private(env: Mapping[str, str], private: Collection[str], read: Collection[str]) -> dict[str, str]:
    """A warm process gets a job's own variables only if its imports depend on them."""
    withheld = {name for name in private if name not in read and not _READ_NATIVELY.fullmatch(name)}
    return {name: value for name, value in env.items() if name not in withheld}


def packages_stamp() -> dict[str, int]:
    """Installing or removing a package changes its folder's modification time."""
    stamp = {}
    for entry in sys.path:
        if entry.endswith("-packages") and imports.is_installed(entry):
            with contextlib.suppress(OSError):
                stamp[entry] = os.stat(entry).st_mtime_ns
    return stamp


def start(
    module: str, env: Mapping[str, str], log: IO[bytes], descriptor: int, *more: object
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        processes.command(module, descriptor, *more),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=[descriptor],
        start_new_session=True,  # Jupyter and Spark signal whole process groups.
    )


class Interpreter:
    """A child of ours, a connection to it, and whatever it prints."""

    def __init__(self, module: str, env: Mapping[str, str], *arguments: object) -> None:
        self.log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = wire.pair()
        with theirs:
            self.process = start(module, env, self.log, theirs.fileno(), *arguments)

    def close(self) -> None:
        self.connection.close()
        self.process.wait()
        self.log.close()


class WarmProcess(abc.ABC):
    """An owner's handle on one, which may still be importing."""

    connection: Connection
    ready = Ready({})

    def fork_agent(self) -> Connection:
        connection, theirs = wire.pair()
        with theirs, contextlib.suppress(OSError):  # If the process is dead, `connection` says so.
            self.connection.send(())
            wire.send_descriptors(self.connection, [theirs.fileno()])
        return connection

    def fits(self, env: Mapping[str, str]) -> bool:
        return all(env.get(name) in values for name, values in self.ready.env_read.items())

    @abc.abstractmethod
    def pass_over(self, *, has_died: bool) -> None:
        """It is of no use to this job, which will look for another."""

    @abc.abstractmethod
    def release(self, imported: Sequence[str]) -> None:
        """The job is over, and had to import these modules itself."""


class AgentLine:
    """The owner's end of one agent."""

    def __init__(self, connection: Connection, parent: Interpreter | WarmProcess) -> None:
        self.connection = connection
        self._parent = parent
        self._has_ended = False
        self._imported: tuple[str, ...] = ()

    def needs_fresh_ranks(self, script: str) -> bool:
        """A script that sets a variable before importing a library expects that library to see it."""
        if not isinstance(self._parent, WarmProcess):
            return True
        assigned = set(_ASSIGNED_VARIABLE.findall(script)) - {"CUDA_VISIBLE_DEVICES"}
        return any(name in self._parent.ready.env_read or _READ_AS_TORCH_LOADS.match(name) for name in assigned)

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
        if isinstance(self._parent, WarmProcess):
            return ""
        return os.pread(self._parent.log.fileno(), 4000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        """When this returns, no rank is left."""
        if not (self._has_ended and isinstance(self._parent, WarmProcess)):
            with contextlib.suppress(EOFError, OSError):
                with wire.as_socket(self.connection) as channel:
                    channel.shutdown(socket.SHUT_WR)
                while True:
                    self.connection.recv_bytes()
        self.connection.close()
        if isinstance(self._parent, WarmProcess):
            self._parent.release(self._imported)
        else:
            self._parent.close()


def open_agent(
    env: Mapping[str, str], find_warm: Callable[[], WarmProcess | None], cancelled: Callable[[], bool]
) -> AgentLine | None:
    """An agent that awaits its `Launch`, or None if cancelled. Where no warm process serves, it is a cold one."""
    for _ in range(_WARM_TRIES):
        if (warm := find_warm()) is None:
            break
        connection = warm.fork_agent()
        try:
            connection.send_bytes(b"")
            while not connection.poll(_CANCEL_CHECK_SECONDS):
                if cancelled():
                    connection.close()
                    warm.release(())
                    return None
            warm.ready = connection.recv()
        except (EOFError, OSError):
            warm.pass_over(has_died=True)
        else:
            if warm.fits(env):
                return AgentLine(connection, warm)
            warm.pass_over(has_died=False)
        connection.close()

    keeper = Interpreter("agent.keeper", env)
    line = AgentLine(keeper.connection, keeper)
    try:
        keeper.connection.send_bytes(b"")
        keeper.connection.recv()
    except (EOFError, OSError):
        words = line.last_words()
        line.close()
        raise OSError(f"{sys.executable} could not start an agent: {words}") from None
    return line
