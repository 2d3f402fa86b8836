"""The agent's parent. It does nothing but clean up, so that even a SIGKILLed agent leaves nothing."""

from __future__ import annotations

import dataclasses
import os
import shutil
import signal
from multiprocessing.connection import Connection, wait

from ..protocol.messages import Launch, Ready
from ..rank.patches import torch_extensions
from ..system import log, preload, processes, wire
from . import supervisor


def run(owner: Connection, ready: Ready, lifeline: int | None = None) -> None:
    """Serve one job for `owner`: the kernel, or the stub in a Spark task.

    Both processes may be forked long before their job. Until it comes, they leave when `lifeline` closes.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.take_name("spare")
    log.hold("keeper")
    log.debug("forking an agent")
    processes.adopt_orphans()
    folder_reader, folder_writer = os.pipe()
    keeper = os.getpid()

    def serve() -> None:
        os.close(folder_reader)
        if lifeline is not None:
            if owner not in wait([owner, lifeline]):
                return
            os.close(lifeline)
        try:
            owner.recv_bytes()
            if os.getppid() != keeper:
                return  # It was killed while we waited. The owner then asks for another agent.
            processes.take_name("agent")
            log.hold("agent")
            helpers = (processes.identity(keeper), processes.identity(os.getpid()))
            # Asked only now, since this process may have been forked long ago.
            owner.send(
                dataclasses.replace(ready, helpers=helpers, recipe="" if preload.is_outdated() else ready.recipe)
            )
            with open(folder_writer, "wb") as pipe:
                pipe.write(os.fsencode(owner.recv()))
            launch: Launch = owner.recv()
            listener = wire.receive_descriptors(owner)
        except (EOFError, OSError):
            return
        supervisor.Agent(owner, launch, listener, keeper).run()

    pid = processes.fork(serve)
    os.close(folder_writer)
    signal.signal(signal.SIGCHLD, lambda *_: os.kill(pid, signal.SIGCONT))  # As below, while we wait for the folder.
    os.kill(pid, signal.SIGCONT)
    with open(folder_reader, "rb") as pipe:
        folder = pipe.read()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.take_name("keeper")
    while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
        os.kill(pid, signal.SIGCONT)  # Its ranks would hang on it.
    processes.end_descendants()
    if folder:
        torch_extensions.release_abandoned(os.fsdecode(folder))
        shutil.rmtree(folder, ignore_errors=True)
    # Only now does the owner see the connection close, so a closed one means that all is gone.
    owner.close()


def main(descriptor: str) -> None:
    run(Connection(int(descriptor)), Ready({}))
    os._exit(0)
