"""The warm process: imports torch once, then forks an agent for each job.

It never sees a job's script, payload or environment. Those go straight to the agent, on a connection
that this process only hands over.
"""

from __future__ import annotations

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
from ..protocol.messages import RECIPE_VARIABLE, Ready
from ..system import log, preload, processes, torch_versions, wire
from .learning import Learner

_ORPHAN_CHECK_SECONDS = 0.25


def main(descriptor: str, idle_timeout: str, host: str, cache: str = "") -> None:
    """Import torch, and serve until `host` ends. Then remove the folder `cache`.

    `descriptor` is the kernel's connection, or a listener for tasks.
    """
    recipe = os.environ.pop(RECIPE_VARIABLE, "")
    log.hold("warm")
    _leave_with(host, cache)
    gc.disable()  # Collecting while torch imports finds next to nothing, and takes a tenth of the time.
    for name in torch_versions.FIRST_STEP_MODULES:
        preload.load(name)
    gc.freeze()
    gc.enable()
    if not preload.is_safe_to_fork():
        os._exit(processes.UNSAFE_TO_FORK)
    log.debug("imported torch")
    processes.take_name("warm")
    (server := _Server(socket.socket(fileno=int(descriptor)), host, recipe)).serve(float(idle_timeout))
    _leave("" if server.has_successor else cache)


def _leave(cache: str) -> None:
    shutil.rmtree(cache, ignore_errors=True)
    os._exit(0)


def _leave_with(host: str, cache: str) -> None:
    """Exit soon after `host` does, even in the middle of an import. It need not be our parent, so we poll."""

    def check(*_: object) -> None:
        if not processes.is_running(host):
            _leave(cache)

    signal.signal(signal.SIGALRM, check)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _ORPHAN_CHECK_SECONDS, _ORPHAN_CHECK_SECONDS)


class _Server:
    """Answers owners, and learns modules in between."""

    def __init__(self, given: socket.socket, host: str, recipe: str) -> None:
        self.has_successor = False
        self._host = host
        self._recipe = recipe
        self._listener = given if given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else None
        self._owners = [] if self._listener else [Connection(given.detach())]
        self._lifeline, self._held_open = multiprocessing.Pipe(duplex=False)
        self._learner = Learner(in_scout=self._close)

    def serve(self, idle_timeout: float) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: processes.reap(continue_stopped=True))
        learner, last_used = self._learner, time.monotonic()
        while (self._listener or self._owners) and time.monotonic() < last_used + idle_timeout:
            # Frozen objects are left alone by a fork's collector, so their pages stay shared.
            gc.freeze()
            watched: list[Connection | socket.socket] = [
                *filter(None, [self._listener]),
                *self._owners,
                *learner.connections,
            ]
            readable = wait(watched, 0 if learner.has_work else last_used + idle_timeout - time.monotonic())
            if owner := next((each for each in self._owners if each in readable), None):
                self._hear(owner)
                last_used = time.monotonic()
            elif self._listener and self._listener in readable:
                self._admit(self._listener.accept()[0])
            else:
                learner.step(scout_answered=bool(readable))

    def _admit(self, caller: socket.socket) -> None:
        """Accept a caller if it is one of the executor's own workers. Anybody can call an abstract address."""
        with caller:
            worker = wire.own_peer(caller)
            if worker and processes.identity(processes.parent_of(worker)) == self._host:
                self._owners.append(Connection(caller.detach()))

    def _hear(self, owner: Connection) -> None:
        """An owner sends modules to learn, none to ask for an agent, or None to have us make way."""
        try:
            modules = owner.recv()
            if modules is None:
                self.has_successor = True
                self._close()
            elif modules:
                self._learner.want(modules)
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
            processes.fork(partial(serve, Ready(preload.fitting_values(), self._recipe)))
        log.forget_held()  # The fork carries them to the kernel.

    def _close(self) -> None:
        # The listener goes first: an owner that sees its connection close will claim the address.
        for end in filter(None, [self._listener, *self._owners, self._held_open, *self._learner.connections]):
            end.close()
        self._listener, self._owners = None, []
