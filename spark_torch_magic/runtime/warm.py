"""The warm process: imports torch once, then forks an agent for each job.

It never sees a job's script, payload or environment. Those go straight to the agent, on a connection
that this process only hands over.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import time
from functools import partial
from multiprocessing.connection import Connection, wait

from . import keeper, preload, processes, wire
from .learning import Learner
from .messages import Ready

_ORPHAN_CHECK_SECONDS = 0.25


def main(descriptor: str, idle_timeout: str) -> None:
    control = Connection(int(descriptor))
    _import_torch()
    if not preload.is_safe_to_fork():
        os._exit(processes.UNSAFE_TO_FORK)
    processes.take_name("warm")
    lifeline, held_open = multiprocessing.Pipe(duplex=False)
    learner = Learner(close=[control, held_open])
    signal.signal(signal.SIGCHLD, lambda *_: processes.reap())
    last_used = time.monotonic()
    while (idle_left := last_used + float(idle_timeout) - time.monotonic()) > 0:
        # Frozen objects are left alone by a fork's collector, so their pages stay shared.
        gc.freeze()
        readable = wait([control, *learner.connections], 0 if learner.has_work else min(idle_left, 3600))
        if control not in readable:
            learner.step(scout_answered=bool(readable))
            continue
        try:
            modules = control.recv()
            if modules:
                learner.want(modules)
            else:
                owner = Connection(wire.receive_descriptors(control)[0])
                _fork_agent(owner, lifeline.fileno(), [control, held_open, *learner.connections])
        except (EOFError, OSError):
            break
        last_used = time.monotonic()
    os._exit(0)


def _import_torch() -> None:
    parent = os.getppid()

    def exit_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(0)

    # Nobody reads the control connection during these seconds, so its closing would go unnoticed.
    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _ORPHAN_CHECK_SECONDS, _ORPHAN_CHECK_SECONDS)
    gc.disable()  # Collecting while torch imports finds next to nothing, and takes a tenth of the time.
    for name in preload.TORCH_MODULES:
        preload.load(name)
    gc.freeze()
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _fork_agent(owner: Connection, lifeline: int, ours: list[Connection]) -> None:
    def serve(ready: Ready) -> None:
        os.setsid()
        for connection in ours:
            connection.close()
        preload.disown_finalizers()
        keeper.run(owner, ready, lifeline)

    with owner:
        processes.fork(partial(serve, Ready(preload.fitting_values())))
