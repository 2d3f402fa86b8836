"""The warm process: imports torch once, then forks an agent for each job.

It never sees a job's script, payload or environment. Those go straight to the agent, on a connection
that this process only hands over.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import time
from functools import partial
from multiprocessing.connection import Connection, wait

from ..agent import keeper
from ..protocol.messages import FINGERPRINT_VARIABLE, Ready
from ..system import log, preload, processes, torch_versions, wire
from .preloader import Preloader

_ORPHAN_CHECK_SECONDS = 0.25
_IDLE_ORPHAN_CHECK_SECONDS = 5.0  # For a kernel's, which also sees the end of its connection.


def main(descriptor: str, idle_timeout: str, host: str, cache: str = "") -> None:
    """Import torch, and serve until the process `host` ends or the idle timeout passes. Then remove `cache`.

    `descriptor` is a connection to the kernel or, on an executor, a socket on which Spark tasks connect.
    """
    fingerprint = os.environ.pop(FINGERPRINT_VARIABLE, "")
    log.hold("warm")
    _exit_with(host, cache)
    gc.disable()  # Collecting during the import frees almost nothing, and takes a tenth of its time.
    for name in torch_versions.FIRST_STEP_MODULES:
        preload.load(name)
    gc.freeze()
    gc.enable()
    if not preload.is_safe_to_fork():
        os._exit(processes.UNSAFE_TO_FORK)
    log.debug("imported torch")
    processes.set_process_name("warm")
    (server := _Server(socket.socket(fileno=int(descriptor)), host, fingerprint)).serve(float(idle_timeout))
    _clean_up_and_exit("" if server.has_successor else cache)


def _clean_up_and_exit(cache: str) -> None:
    shutil.rmtree(cache, ignore_errors=True)
    os._exit(0)


def _exit_with(host: str, cache: str) -> None:
    """Exit soon after `host` does, even during an import. It may not be our parent, so a timer polls for it."""

    def check(*_: object) -> None:
        if not processes.is_running(host):
            _clean_up_and_exit(cache)

    signal.signal(signal.SIGALRM, check)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _ORPHAN_CHECK_SECONDS, _ORPHAN_CHECK_SECONDS)


class _Server:
    """Forks an agent for each owner that asks, and preloads modules while it is idle."""

    def __init__(self, given: socket.socket, host: str, fingerprint: str) -> None:
        self.has_successor = False
        self._host = host
        self._fingerprint = fingerprint
        self._listener = given if given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else None
        self._owners = [] if self._listener else [Connection(given.detach())]
        self._lifeline, self._held_open = multiprocessing.Pipe(duplex=False)
        self._preloader = Preloader(in_scout=self._close)

    def serve(self, idle_timeout: float) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: processes.reap(continue_stopped=True))
        preloader, last_used = self._preloader, time.monotonic()
        while (self._listener or self._owners) and time.monotonic() < last_used + idle_timeout:
            # Frozen objects are left alone by a fork's collector, so their pages stay shared.
            gc.freeze()
            if self._host and not self._listener:
                seconds = _ORPHAN_CHECK_SECONDS if preloader.has_work else _IDLE_ORPHAN_CHECK_SECONDS
                signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
            readable = wait(self._sockets(), 0 if preloader.has_work else last_used + idle_timeout - time.monotonic())
            if owner := next((each for each in self._owners if each in readable), None):
                self._handle_request(owner)
                last_used = time.monotonic()
            elif self._listener and self._listener in readable:
                self._accept(self._listener.accept()[0])
            else:
                preloader.step(scout_answered=bool(readable))

    def _sockets(self) -> list[Connection | socket.socket]:
        return [*filter(None, [self._listener]), *self._owners, *self._preloader.connections]

    def _accept(self, caller: socket.socket) -> None:
        """Accept a caller only if it is one of this executor's workers: anyone can reach an abstract address."""
        with caller:
            worker = wire.trusted_peer_pid(caller)
            if worker and processes.identity(processes.parent_of(worker)) == self._host:
                self._owners.append(Connection(caller.detach()))

    def _handle_request(self, owner: Connection) -> None:
        """Handle one request: modules to preload, an empty list to fork an agent, or None to exit for a replacement.

        A number asks for a copy of this process with that idle timeout.
        """
        try:
            modules = owner.recv()
            if modules is None:
                self.has_successor = True
                self._close()
            elif isinstance(modules, float):
                self._fork_copy(Connection(wire.receive_descriptors(owner)[0]), modules)
            elif modules:
                self._preloader.want(modules)
            else:
                self._fork_agent(Connection(wire.receive_descriptors(owner)[0]))
        except (EOFError, OSError):
            self._owners.remove(owner)
            owner.close()

    def _fork_agent(self, owner: Connection) -> None:
        def serve(ready: Ready) -> None:
            os.setsid()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # A fork inherits the handler, though not the timer.
            self._close()
            preload.disown_finalizers()
            keeper.run(owner, ready, self._lifeline.fileno())

        with owner:
            processes.fork(partial(serve, Ready(preload.compatible_values(), self._fingerprint)))
        log.clear_buffer()  # The agent has inherited the buffered log lines, and sends them to the kernel.

    def _fork_copy(self, owner: Connection, idle_timeout: float) -> None:
        """Fork a warm process for a detached process. It leaves the kernel's tree, which a front end may kill."""

        def serve() -> None:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            with contextlib.suppress(EOFError, OSError):
                processes.run_from_copy(owner.recv())
                server = _Server(wire.as_socket(owner), "", self._fingerprint)
                owner.close()
                server.serve(idle_timeout)

        def leave_the_tree() -> None:
            os.setsid()
            self._close()
            preload.disown_finalizers()
            processes.fork(serve)

        with owner:
            processes.fork(leave_the_tree)

    def _close(self) -> None:
        # Close the listener first: an owner that sees its connection close will bind the same address.
        for end in [*self._sockets(), self._held_open]:
            end.close()
        self._listener, self._owners = None, []
