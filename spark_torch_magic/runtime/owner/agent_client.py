"""Gets an agent, warm if it can, for the kernel or for the stub in a Spark task."""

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

from ..protocol.messages import RECIPE_VARIABLE, Command, Ended, Event, Imported, Launch, Ready
from ..system import environment, imports, log, processes, wire
from .watchdog import Watchdog

# Read by the interpreter or by native libraries as they load, where no recording sees it.
_READ_NATIVELY = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|GOTO|BLIS|NUMEXPR|LD|MALLOC|GLIBC|LC|TORCH|PYTORCH|C10|ATEN|DNNL|ONEDNN|NPY"
    r"|CUDA|CUBLAS|CUDNN|HIP|ROCR|ARROW|GLOG)_.*|KMP_(?!DUPLICATE_LIB_OK|INIT_AT_FORK).*|PYTHON.*|LANG|TZ"
)
_READ_AS_TORCH_LOADS = re.compile(r"OMP_|MKL_|PYTORCH_\w*ALLOC_CONF")
_CANCEL_CHECK_SECONDS = 0.05
_TICKS_BEFORE_WAKING = 10
_WARM_TRIES = 4


def recipe_for(env: Mapping[str, str], idle_timeout: float) -> str:
    """Sum up what a warm process was made with, as "INSTALLATION/VARIABLES". It serves only jobs with the same."""
    packages = {}
    for entry in sys.path:
        if entry.endswith("-packages") and imports.is_installed(entry):
            with contextlib.suppress(FileNotFoundError):
                packages[entry] = os.stat(entry).st_mtime_ns  # Installing or removing a package changes it.
    native = {name: env[name] for name in sorted(env) if _READ_NATIVELY.fullmatch(name)}
    return f"{digest(packages, idle_timeout)}/{digest(native)}"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def warm_environment(
    env: Mapping[str, str], private: Collection[str], read: Collection[str], recipe: str
) -> dict[str, str]:
    """The environment for a new warm process. It gets a job's `private` variables only if imports depend on them."""
    withheld = {name for name in private if name not in read and not _READ_NATIVELY.fullmatch(name)}
    return {**{name: value for name, value in env.items() if name not in withheld}, RECIPE_VARIABLE: recipe}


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
    """A child of ours, a connection to it, and whatever it prints."""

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
    host: str  # The identity of the process that it leaves with.
    ready = Ready({})

    def fork_agent(self) -> Connection:
        connection, theirs = wire.pair()
        with theirs, contextlib.suppress(ConnectionError):  # If the process is dead, `connection` says so.
            self.connection.send(())
            wire.send_descriptors(self.connection, [theirs.fileno()])
        return connection

    def fits(self, env: Mapping[str, str], recipe: str) -> bool:
        """Whether its forks would behave like fresh interpreters with this environment, as far as is known yet."""
        was_read_alike = all(env.get(name) in values for name, values in self.ready.env_read.items())
        return self.ready.recipe == recipe and was_read_alike

    @abc.abstractmethod
    def pass_over(self, *, has_died: bool) -> None:
        """Give up this warm process, which is of no use to the job."""

    @abc.abstractmethod
    def release(self, imported: Sequence[str]) -> None:
        """Hand it back after a job, with the modules that the job had to import itself."""


class AgentLine:
    """The owner's end of one agent."""

    def __init__(self, connection: Connection, parent: Interpreter | WarmProcess, helpers: Sequence[str] = ()) -> None:
        self.connection = connection
        self.watchdog = Watchdog(helpers, connection.poll)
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
        """Name the gang's folder. From now on the keeper removes it, however the job ends."""
        self.connection.send(folder)

    def launch(self, launch: Launch, listener: list[int]) -> None:
        self.connection.send(launch)
        wire.send_descriptors(self.connection, listener)

    def send(self, command: Command, payload: list[int] | None = None) -> None:
        """Send a command, with its payload's descriptors if it is a `Run`. `receive` tells of a dead agent."""
        with log.ignoring(ConnectionError, doing=f"sending {type(command).__name__} to the agent"):
            self.connection.send(command)
            if payload is not None:
                wire.send_descriptors(self.connection, payload)

    def receive(self) -> Event | None:
        """Return the next event, or None if it was meant for us. Raises EOFError or OSError if the agent was killed."""
        event: Event = self.connection.recv()
        self.watchdog.heard_at = time.monotonic()
        self._has_ended = isinstance(event, Ended)
        if self._has_ended:
            self.watchdog.stand_down()  # The agent stays while its owner reads the results.
        if isinstance(event, Imported):
            self._imported = event.modules
            return None
        return event

    def last_words(self) -> str:
        if isinstance(self._parent, WarmProcess):
            return ""
        return os.pread(self._parent.output.fileno(), 4000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        """Hang up, and wait until no rank is left."""
        self.watchdog.expect_exit()
        if not (self._has_ended and isinstance(self._parent, WarmProcess)):
            with contextlib.suppress(EOFError, OSError):
                with wire.as_socket(self.connection) as channel:
                    channel.shutdown(socket.SHUT_WR)
                while True:
                    self.connection.recv_bytes()
        self.watchdog.dismiss()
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
) -> AgentLine | None:
    """An agent that awaits its `Launch`, or None if cancelled. Where no warm process serves, it is a cold one."""
    for _ in range(_WARM_TRIES):
        if idle_timeout is None or (warm := find_warm()) is None:
            break
        connection = warm.fork_agent()
        try:
            ready = _await_ready(connection, cancelled, functools.partial(processes.continue_helpers_of, warm.host))
            if ready is None:
                connection.close()
                warm.release(())
                return None
            warm.ready = ready
        except (EOFError, OSError):
            log.debug("the warm process, or its spare agent, has died")
            warm.pass_over(has_died=True)
        else:
            if warm.fits(env, recipe_for(env, idle_timeout)):
                return AgentLine(connection, warm, ready.helpers)
            log.debug("the warm process was made for other packages or variables")
            warm.pass_over(has_died=False)
        connection.close()

    log.debug("starting a cold agent")
    keeper = Interpreter("agent.keeper", env)

    def signal_all(number: int) -> None:
        processes.send_signal([*processes.descendants(keeper.process.pid), keeper.process.pid], number)

    try:
        ready = _await_ready(keeper.connection, cancelled, lambda: signal_all(signal.SIGCONT))
    except (EOFError, OSError):
        words = os.pread(keeper.output.fileno(), 4000, 0).decode(errors="replace").strip()
        keeper.close()
        raise OSError(f"{sys.executable} could not start an agent: {words or 'it was killed.'}") from None
    if ready is None:
        signal_all(signal.SIGKILL)
        keeper.close()
        return None
    return AgentLine(keeper.connection, keeper, ready.helpers)


def _await_ready(connection: Connection, cancelled: Callable[[], bool], wake: Callable[[], None]) -> Ready | None:
    """Call an agent, and wait for its first word. None if cancelled."""
    connection.send_bytes(b"")
    ticks = itertools.count(1)
    while not connection.poll(_CANCEL_CHECK_SECONDS):
        if cancelled():
            return None
        if next(ticks) % _TICKS_BEFORE_WAKING == 0:
            wake()
    ready: Ready = connection.recv()
    return ready
