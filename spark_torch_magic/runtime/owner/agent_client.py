"""Starts an agent for the kernel or a Spark task, and connects to it.

A warm agent is forked from a process that has already imported torch. A cold one is a new interpreter.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import hashlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO

from ..protocol.messages import FINGERPRINT_VARIABLE, Command, Ended, Event, Imported, Launch, Ready
from ..system import devices, environment, imports, log, processes, wire
from .watchdog import Watchdog

# Variables that the interpreter or native libraries read as they load, which watching `os.environ` does not show.
_READ_NATIVELY = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|GOTO|BLIS|NUMEXPR|LD|MALLOC|GLIBC|LC|TORCH|PYTORCH|C10|ATEN|DNNL|ONEDNN|NPY"
    r"|CUDA|CUBLAS|CUDNN|HIP|ROCR|ARROW|GLOG)_.*|KMP_(?!DUPLICATE_LIB_OK|INIT_AT_FORK).*|PYTHON.*|LANG|TZ"
)
_READ_AS_TORCH_LOADS = re.compile(r"OMP_|MKL_|PYTORCH_\w*ALLOC_CONF")
_CANCEL_CHECK_SECONDS = 0.05
_CHECKS_BETWEEN_RESUMES = 10
_WARM_TRIES = 4


def fingerprint_for(env: Mapping[str, str], idle_timeout: float) -> str:
    """Hash the installed packages and the natively read variables, as "PACKAGES/VARIABLES".

    A warm process serves only jobs that have the fingerprint with which it was started.
    """
    packages = {}
    for entry in sys.path:
        if entry.endswith("-packages") and imports.is_installed(entry):
            with contextlib.suppress(FileNotFoundError):
                packages[entry] = os.stat(entry).st_mtime_ns  # Installing or removing a package changes it.
    native: dict[str, object] = {name: env[name] for name in sorted(env) if _READ_NATIVELY.fullmatch(name)}
    # The driver reads which GPUs to use only when CUDA starts, after the fork. So jobs on any GPUs can share one.
    native |= {name: bool(env[name]) for name in devices.SELECTION_VARIABLES if name in env}
    return f"{digest(packages, idle_timeout)}/{digest(native)}"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def warm_environment(
    env: Mapping[str, str], private: Collection[str], read: Collection[str], fingerprint: str
) -> dict[str, str]:
    """The environment for a new warm process. It gets a job's `private` variables only if imports depend on them."""
    withheld = {name for name in private if name not in read and not _READ_NATIVELY.fullmatch(name)}
    return {**{name: value for name, value in env.items() if name not in withheld}, FINGERPRINT_VARIABLE: fingerprint}


def start(
    module: str, env: Mapping[str, str], output: IO[bytes], descriptor: int, *more: object
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        processes.command(module, descriptor, *more),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[descriptor],
        start_new_session=True,  # Jupyter and Spark signal whole process groups.
    )


class Interpreter:
    """A child Python process that runs one of our modules, with a connection to it and a file of its output."""

    def __init__(self, module: str, env: Mapping[str, str], *arguments: object) -> None:
        self.output: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = wire.pair()
        with theirs:
            self.process = start(module, env, self.output, theirs.fileno(), *arguments)

    def close(self) -> None:
        self.connection.close()
        self.process.wait()
        self.output.close()


class WarmProcess(abc.ABC):
    """An owner's handle on a warm process, which may still be importing."""

    connection: Connection
    host: str  # The `processes.identity` of the process whose end makes it exit.
    ready = Ready({})

    def fork_agent(self) -> Connection:
        connection, theirs = wire.pair()
        with theirs, contextlib.suppress(OSError):  # If it has died or was retired, reading `connection` will raise.
            self.connection.send(())
            wire.send_descriptors(self.connection, [theirs.fileno()])
        return connection

    def fits(self, env: Mapping[str, str], fingerprint: str) -> bool:
        """Whether its forks would behave like fresh interpreters with this environment, as far as is known yet."""
        was_read_alike = all(env.get(name) in values for name, values in self.ready.env_read.items())
        return self.ready.fingerprint == fingerprint and was_read_alike

    def learn(self, imported: Sequence[str]) -> None:
        """Tell it to preload these modules, while their job still runs."""
        with log.ignoring(OSError, doing="teaching the warm process"):
            self.connection.send(imported)

    @abc.abstractmethod
    def reject(self, *, has_died: bool) -> None:
        """Stop using this warm process, because it has died or does not fit the job."""

    @abc.abstractmethod
    def release(self, imported: Sequence[str]) -> None:
        """Finish using it for a job, and tell it to preload the modules that the job had to import itself."""


class AgentConnection:
    """The owner's connection to one agent."""

    def __init__(self, connection: Connection, parent: Interpreter | WarmProcess, identities: Sequence[str]) -> None:
        self.connection = connection
        self.watchdog = Watchdog(identities, connection.poll)
        self._parent = parent
        self._has_ended = False
        self._imported: tuple[str, ...] = ()

    @property
    def is_warm(self) -> bool:
        return isinstance(self._parent, WarmProcess)

    def needs_fresh_ranks(self, script: str) -> bool:
        """Whether the ranks must be new interpreters.

        A script that sets a variable before importing a library expects that library to see it.
        """
        if not isinstance(self._parent, WarmProcess):
            return True
        assigned = environment.assigned_in(script) - {"CUDA_VISIBLE_DEVICES"}
        return any(name in self._parent.ready.env_read or _READ_AS_TORCH_LOADS.match(name) for name in assigned)

    def claim(self, folder: str) -> None:
        """Tell the keeper the gang's folder. From now on it removes that folder, however the job ends."""
        self.connection.send(folder)

    def launch(self, launch: Launch, listener: list[int]) -> None:
        self.connection.send(launch)
        wire.send_descriptors(self.connection, listener)

    def send(self, command: Command, payload: list[int] | None = None) -> None:
        """Send a command, with its payload's descriptors if it is a `Run`. A dead agent shows in `receive`."""
        with log.ignoring(ConnectionError, doing=f"sending {type(command).__name__} to the agent"):
            self.connection.send(command)
            if payload is not None:
                wire.send_descriptors(self.connection, payload)

    def receive(self) -> Event | None:
        """Return the next event, or None for one that is handled here. Raises EOFError or OSError if the agent died."""
        event: Event = self.connection.recv()
        self.watchdog.heard_at = time.monotonic()
        self._has_ended = isinstance(event, Ended)
        if self._has_ended:
            self.watchdog.pause()  # The agent stays while its owner reads the results.
        if isinstance(event, Imported):
            self._imported = event.modules
            if event.is_early and event.modules and isinstance(self._parent, WarmProcess):
                self._parent.learn(event.modules)
            return None
        return event

    def cold_output(self) -> str:
        """What a cold agent has printed, which may say why it died."""
        if isinstance(self._parent, WarmProcess):
            return ""
        return os.pread(self._parent.output.fileno(), 4000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        """Close the connection, and wait until no rank is left."""
        self.watchdog.expect_exit()
        if not (self._has_ended and isinstance(self._parent, WarmProcess)):
            with contextlib.suppress(EOFError, OSError):
                with wire.as_socket(self.connection) as channel:
                    channel.shutdown(socket.SHUT_WR)
                while True:
                    self.connection.recv_bytes()
        self.watchdog.close()
        self.connection.close()
        if isinstance(self._parent, WarmProcess):
            self._parent.release(self._imported)
        else:
            self._parent.close()


def open_agent(
    env: Mapping[str, str],
    idle_timeout: float | None,
    find_warm: Callable[[], WarmProcess | None],
    cancelled: Callable[[], bool],
) -> AgentConnection | None:
    """Return an agent that awaits its `Launch`, or None if cancelled. It is cold if no warm process fits."""
    for _ in range(_WARM_TRIES):
        if idle_timeout is None or (warm := find_warm()) is None:
            break
        connection = warm.fork_agent()
        try:
            ready = _await_ready(connection, cancelled, functools.partial(processes.resume_warm_processes, warm.host))
            if ready is None:
                connection.close()
                warm.release(())
                return None
            warm.ready = ready
        except (EOFError, OSError):
            log.debug("the warm process, or its spare agent, has died")
            warm.reject(has_died=True)
        else:
            if warm.fits(env, fingerprint_for(env, idle_timeout)):
                return AgentConnection(connection, warm, ready.identities)
            log.debug("the warm process was made for other packages or variables")
            warm.reject(has_died=False)
        connection.close()

    log.debug("starting a cold agent")
    keeper = Interpreter("agent.keeper", env)

    def signal_all(number: int) -> None:
        processes.send_signal([*processes.descendants(keeper.process.pid), keeper.process.pid], number)

    try:
        ready = _await_ready(keeper.connection, cancelled, lambda: signal_all(signal.SIGCONT))
    except (EOFError, OSError):
        output = os.pread(keeper.output.fileno(), 4000, 0).decode(errors="replace").strip()
        keeper.close()
        raise OSError(f"{sys.executable} could not start an agent: {output or 'it was killed.'}") from None
    if ready is None:
        signal_all(signal.SIGKILL)
        keeper.close()
        return None
    return AgentConnection(keeper.connection, keeper, ready.identities)


def _await_ready(connection: Connection, cancelled: Callable[[], bool], resume: Callable[[], None]) -> Ready | None:
    """Wake an agent and wait for its `Ready`, or return None if cancelled. `resume` undoes a SIGSTOP of it."""
    connection.send_bytes(b"")
    ticks = itertools.count(1)
    while not connection.poll(_CANCEL_CHECK_SECONDS):
        if cancelled():
            return None
        if next(ticks) % _CHECKS_BETWEEN_RESUMES == 0:
            resume()
    ready: Ready = connection.recv()
    return ready
