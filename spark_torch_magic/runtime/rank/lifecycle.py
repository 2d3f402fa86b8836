"""One rank, from its first instruction to its exit. It runs each task's script in the same `__main__`."""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import signal
import sys
import types
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ..protocol.messages import Imported, Launch, RankSpec, Run, Started, file_name
from ..system import environment, imports, log, preload, process_settings, processes, wire
from . import current, display, execution, exiting, failure, following, patches, tensorflow_workers, uplink
from .results import collect

# Ignored by default, so it cannot kill a rank that has not registered its handler yet.
DUMP_SIGNAL = signal.SIGURG


def script_path(folder: str, run: Run) -> str:
    return run.task.path or os.path.join(folder, file_name(run.id, "script"), "train.py")


def dump_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"stack-{rank}.txt")


def main(start_file: str) -> NoReturn:
    """The entry point of a fresh interpreter, whose environment is already the rank's."""
    with open(start_file, "rb") as file:
        launch, spec, channel = pickle.load(file)
    _Rank(launch, spec, Connection(channel)).live()


def run_forked(launch: Launch, spec: RankSpec, channel: Connection) -> NoReturn:
    """The entry point of a fork."""
    preload.become_fresh({**launch.env, **spec.env})
    _Rank(launch, spec, channel).live()


class _Rank:
    """Runs the tasks that the agent sends, until it is told to close."""

    def __init__(self, launch: Launch, spec: RankSpec, channel: Connection) -> None:
        processes.take_name(f"rank-{spec.rank}")
        os.set_inheritable(channel.fileno(), False)
        wire.keep_from_forks(channel)
        self._launch = launch
        self._spec = spec
        self._pid = os.getpid()
        self._line = uplink.current = uplink.Uplink(channel, spec.rank, launch.folder)
        self._namespace: dict[str, Any] | None = None
        log.hold(f"rank {spec.rank}")
        log.forget_held()  # The agent's.
        if launch.is_logged:
            log.forward(uplink.send_if_connected)

    def live(self) -> NoReturn:
        loaded_before = len(sys.modules)
        while (assignment := self._line.next_task()) is not None:
            run, payload = assignment
            current.task = current.RunningTask(run.id, payload, run.task.shares_files)
            code = self._perform(run)
            if run.then_close:
                break
        else:
            code = 0  # Any failure was an earlier task's, and has been reported.
            exiting.join_threads()
            tensorflow_workers.finish_together()
        if self._spec is self._launch.ranks[0]:
            self._line.send(Imported(imports.installed_modules_after(loaded_before)))
        log.debug(f"leaving with code {code}")
        exiting.leave(code)

    def _perform(self, run: Run) -> int:
        """Run one task and report how it ended. Returns the exit code that a script would have had."""
        line = self._line
        log.debug(f"task {run.id} begins")
        try:
            namespace = self._namespace = self._namespace or self._set_up()
            self._run_script(run, namespace)
            if os.getpid() != self._pid:
                exiting.leave(0)  # The script forked, and the child ran to its end.
            if run.then_close:
                exiting.join_threads()
            exiting.finish_queued_work()
            line.wait_for_gpu_values()
            display.show_open_figures()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The user's "error" filter is for their own code.
                returned = collect.collect(run, namespace, line)
            if run.then_close:
                tensorflow_workers.finish_together()
            patches.report_missed()
            line.send(returned)
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
            if os.getpid() != self._pid:
                if not isinstance(error, SystemExit):
                    sys.excepthook(type(error), error, error.__traceback__)
                exiting.leave(code)
            raised = failure.describe(error, self._spec.rank)
            line.wait_for_gpu_values()
            patches.report_missed()
            line.send(raised)
            if not raised.lost_peer:
                os.write(2, f"{raised.summary}\n".encode(errors="replace"))
            return code
        return 0

    def _run_script(self, run: Run, namespace: dict[str, Any]) -> None:
        task, path = run.task, script_path(self._launch.folder, run)
        namespace["__file__"] = path
        sys.argv = [path, *task.args, *self._write_config(run)]
        imports.add_own_modules(task.module_files, os.path.dirname(os.path.realpath(path)) if task.path else None)
        process_settings.write_limits(task.limits)

        def on_start() -> None:
            if task.kind != "cell":  # A cell's script has its seed, so that it holds once saved too.
                following.seed(task.seed)
            self._line.send(Started(self._spec.rank, environment.digests(task.watched_env)))

        try:
            execution.run(task, path, namespace, on_start)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        finally:
            if current.task.payload is not None:  # A file has no variables to load.
                os.close(current.task.payload)

    def _set_up(self) -> dict[str, Any]:
        """Make this process look like a script's, and return the globals of its `__main__`."""
        launch, spec = self._launch, self._spec
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            raw = io.FileIO(descriptor, "w", closefd=False)
            raw.name = f"<{name}>"
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            vars(stream)["mode"] = "w"
            vars(sys).update({name: stream, f"__{name}__": stream})
        # faulthandler needs no GIL, so it can say where a rank is even when native code holds that.
        dump = os.open(dump_path(launch.folder, spec.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.enable(dump, all_threads=False)
        faulthandler.register(DUMP_SIGNAL, dump, all_threads=False)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

        module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
        imports.use_path(launch.sys_path)
        current.device, current.search_path = spec.device, list(sys.path)
        if launch.data_specs:
            from ..data.shard import open_shards

            current.shards.update(open_shards(launch.folder, launch.data_specs, spec.rank, uplink.notify))
        patches.install(on_gpu=spec.device != "cpu", shares_gpu=spec.shares_gpu, folder=launch.folder)
        return vars(module)

    def _write_config(self, run: Run) -> list[str]:
        if not run.task.config:
            return []
        path = os.path.join(self._launch.folder, file_name(run.id, f"config-{self._spec.rank}.json"))
        with open(path, "w", encoding="utf-8") as file:
            file.write(run.task.config)
        return [path]
