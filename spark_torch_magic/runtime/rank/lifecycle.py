"""One rank, from its first instruction to its exit. It runs the task's script as `__main__`."""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import signal
import sys
import types
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ..protocol.messages import Imported, Launch, RankSpec, Started
from ..system import imports, preload, processes, wire
from . import cuda, display, execution, exiting, failure, notebook_objects, prologue, uplink
from .patches import torch_collectives, torch_extensions, torch_groups
from .results import collect

# Ignored by default, so it cannot kill a rank that has not registered its handler yet.
DUMP_SIGNAL = signal.SIGURG


def script_path(launch: Launch) -> str:
    return launch.task.path or os.path.join(launch.folder, "train.py")


def dump_path(launch: Launch, rank: int) -> str:
    return os.path.join(launch.folder, f"stack-{rank}.txt")


def main(orders: str) -> NoReturn:
    """The entry point of a fresh interpreter, whose environment is already the rank's."""
    with open(orders, "rb") as file:
        launch, spec, payload, channel = pickle.load(file)
    _run(launch, spec, payload, Connection(channel))


def run(launch: Launch, spec: RankSpec, payload: int, channel: Connection) -> NoReturn:
    """The entry point of a fork."""
    preload.become_fresh({**launch.env, **spec.env})
    _run(launch, spec, payload, channel)


def _run(launch: Launch, spec: RankSpec, payload: int, channel: Connection) -> NoReturn:
    processes.take_name(f"rank-{spec.rank}")
    for descriptor in (payload, channel.fileno()):
        os.set_inheritable(descriptor, False)
    wire.keep_from_forks(channel)
    line = uplink.current = uplink.Uplink(channel, spec.rank, launch.folder)
    loaded_before = len(sys.modules)
    pid, code = os.getpid(), 0
    try:
        namespace = _prepare(launch, spec, payload)
        try:
            execution.run(launch.task, script_path(launch), namespace, lambda: line.send(Started(spec.rank)))
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        if os.getpid() != pid:
            exiting.leave(0)  # The script forked, and the child ran to its end.
        exiting.join_threads()
        torch_collectives.drain()
        line.wait_for_gpu_values()
        display.show_open_figures()
        line.send(collect.collect(launch.task, namespace, line))
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        if os.getpid() == pid:
            raised = failure.describe(error, spec.rank)
            line.wait_for_gpu_values()
            line.send(raised)
            if not raised.lost_peer:
                os.write(2, f"{raised.summary}\n".encode(errors="replace"))
        elif not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
    if os.getpid() == pid and spec is launch.ranks[0]:
        line.send(Imported(imports.installed_modules_after(loaded_before)))
    exiting.leave(code)


def _prepare(launch: Launch, spec: RankSpec, payload: int) -> dict[str, Any]:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        vars(stream)["mode"] = "w"
        vars(sys).update({name: stream, f"__{name}__": stream})
    # faulthandler needs no GIL, so it can say where a rank is even when native code holds that.
    dump = os.open(dump_path(launch, spec.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.register(DUMP_SIGNAL, dump, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    module = types.ModuleType("__main__")
    module.__file__ = script_path(launch)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    sys.argv = [module.__file__, *launch.task.args, *_write_config(launch, spec.rank)]
    imports.use_path(launch.sys_path, launch.task.module_files)
    prologue.assign(payload, spec.device, _open_shards(launch, spec.rank))
    display.install()
    torch_groups.install(shares_gpu=spec.shares_gpu)
    torch_collectives.install()
    if spec.device != "cpu":
        cuda.warn_of_late_settings()
    torch_extensions.track(launch.folder)
    notebook_objects.install(on_gpu=spec.device != "cpu", shares_gpu=spec.shares_gpu)
    return vars(module)


def _write_config(launch: Launch, rank: int) -> list[str]:
    if not launch.task.config:
        return []
    with open(os.path.join(launch.folder, f"config-{rank}.json"), "w", encoding="utf-8") as file:
        file.write(launch.task.config)
    return [file.name]


def _open_shards(launch: Launch, rank: int) -> dict[str, Any]:
    if not launch.frames:
        return {}
    from ..data.shard import open_shards

    return open_shards(launch.folder, launch.frames, rank, uplink.notify)
