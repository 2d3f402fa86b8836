"""The main loop of a rank's process: it runs each task's script in the same `__main__`, and reports how it ended."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import io
import os
import pickle
import signal
import sys
import threading
import types
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ..protocol.control import AskPosition, Halt, LoopStage, Position, Recover, SaveAndStop
from ..protocol.messages import Control, Imported, Launch, Raised, RankSpec, Returned, Run, Started, file_name
from ..protocol.observations import WHOLE_JOB, Sample
from ..system import environment, imports, log, package_folders, preload, process_settings, processes, wire
from ..torch_internals import c10d, features
from . import patches
from .debugging import failure
from .groups import groups, tensorflow_workers, wrappers
from .kept import gradients, recovery, replicas
from .kept.namespace_tracker import NamespaceTracker
from .kept.stopping import TaskStopper
from .output import bars, display
from .patches import mlflow_run, python_prompts, torch_optimizers, torch_timeouts, wandb_run
from .results import collect
from .script import execution, exiting, notebook_settings
from .tracking import mlflow_autolog, own_runs
from .uplink import current, uplink
from .watching.sampler import Sampler
from .watching.task_checks import TaskChecks

# Makes a rank dump its stack. It is ignored by default, so it cannot kill a rank that has no handler yet.
DUMP_SIGNAL = signal.SIGURG


def script_path(folder: str, run: Run) -> str:
    return run.task.path or os.path.join(folder, file_name(run.id, "script"), "train.py")


def _may_be_halted(run: Run) -> bool:
    """Whether a task runs on kept ranks, or has something for Stop & keep to bring back."""
    return not run.then_close or (run.task.kind != "function" and bool(run.task.out or run.task.gather))


def dump_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"stack-{rank}.txt")


def main(start_file: str) -> NoReturn:
    """The entry point of a rank that is a fresh interpreter. Its environment variables are already set."""
    with open(start_file, "rb") as file:
        launch, spec, channel = pickle.load(file)
    _Rank(launch, spec, Connection(channel)).serve()


def run_forked(launch: Launch, spec: RankSpec, channel: Connection) -> NoReturn:
    """The entry point of a rank that the agent has forked."""
    preload.reset_forked_rank({**launch.env, **spec.env})
    _Rank(launch, spec, channel).serve()


class _Rank:
    """Runs the tasks that the agent sends, until it is told to close."""

    def __init__(self, launch: Launch, spec: RankSpec, channel: Connection) -> None:
        processes.set_process_name(f"rank-{spec.rank}")
        os.set_inheritable(channel.fileno(), False)
        wire.close_in_forks(channel)
        self._launch = launch
        self._spec = spec
        self._pid = os.getpid()
        self._uplink = uplink.current = uplink.Uplink(channel, spec.rank, launch.folder)
        self._namespace: dict[str, Any] | None = None
        self._stopper = TaskStopper(spec.rank, guards_steps=False)
        self._leftovers = recovery.Leftovers()
        self._synced: dict[str, object] = {}
        self._tracker = NamespaceTracker(self._synced)
        self._wanted: list[str] = []
        self._checks: TaskChecks | None = None
        self._sampler: Sampler | None = None
        self._uplink.on_control = self._on_control
        log.hold(f"rank {spec.rank}")
        log.clear_buffer()  # Those lines are the agent's, inherited in the fork.
        if launch.is_logged:
            log.forward(uplink.send_if_connected)

    def serve(self) -> NoReturn:
        loaded_before = len(sys.modules)
        if self._spec is self._launch.ranks[0] and self._spec.env["TORCHELASTIC_MAX_RESTARTS"] != "0":
            # A killed rank cannot say what it has imported, and by then it would be too late for the restart.
            watched = loaded_before, lambda modules: self._uplink.post(Imported(modules, is_early=True))
            threading.Thread(target=imports.watch_new_modules, args=watched, name="imports", daemon=True).start()
        while (assignment := self._uplink.next_task()) is not None:
            if isinstance(assignment, Recover):
                self._uplink.send(recovery.recover(assignment, self._spec.rank, self._namespace or {}, self._leftovers))
            if isinstance(assignment, Control):
                continue
            run, payload = assignment
            current.task = current.RunningTask(run.id, payload, run.task.shares_files, is_kept=not run.then_close)
            current.task.checkpoints, current.task.variables = run.task.checkpoints, run.task.variables
            current.task.returns_values = run.then_close and bool(run.task.out or run.task.gather or run.task.tables)
            code = self._run_task(run)
            if run.then_close:
                break
        else:
            code = 0  # Any failure was an earlier task's, and has been reported.
            exiting.join_threads()
            tensorflow_workers.finish_together()
        if self._spec is self._launch.ranks[0]:
            self._uplink.send(Imported(imports.installed_modules_after(loaded_before)))
        log.debug(f"leaving with code {code}")
        exiting.exit_process(code)

    def _on_control(self, control: Control) -> bool:
        """Handle a command on the uplink's thread. Returns False if it must wait for the main thread instead."""
        match control:
            case AskPosition(why=why):
                if why:
                    self._stopper.pause_at_iteration_end(why)
                self._uplink.post(self._position())
            case Halt():
                self._stopper.halt(control)
            case SaveAndStop(why=why):
                if not ((loop := current.task.loop) and loop.stop(why)):
                    self._uplink.post(LoopStage(self._spec.rank, "over"))
            case Sample(_, number, seconds) if self._sampler:
                self._sampler.add(number, seconds)
            case _:
                return False
        return True

    def _position(self) -> Position:
        position = self._stopper.position()
        return dataclasses.replace(position, unset=self._unset())

    def _unset(self) -> tuple[str, ...]:
        """The names that the notebook wants back, and that the task has not set."""
        stopper = self._stopper
        stack = stopper.last_stack if stopper.was_halted or not stopper.has_finished else []
        return self._tracker.unset(self._wanted, self._namespace or {}, stack)

    def _run_task(self, run: Run) -> int:
        """Run one task and report how it ended. Returns the exit code that a script would have had."""
        log.debug(f"task {run.id} begins")
        stopper = self._stopper = TaskStopper(self._spec.rank, guards_steps=_may_be_halted(run))
        current.task.stop_between_iterations = stopper.stop_between_iterations
        self._tracker, self._wanted, code = (
            NamespaceTracker(self._synced),
            collect.wanted_names(run.task, self._spec.rank),
            0,
        )
        if run.task.kind != "post-mortem":
            self._leftovers.release()
            self._leftovers = recovery.Leftovers()
        leftovers = self._leftovers
        ending: Returned | Raised
        try:
            namespace = self._namespace = self._namespace or self._set_up()
            stopper.run("code", lambda: self._run_script(run, namespace))
            if os.getpid() != self._pid:
                exiting.exit_process(0)  # The script forked, and the child ran to its end.
            ending = self._return_results(run, namespace)
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
            if os.getpid() != self._pid:
                if not isinstance(error, SystemExit):
                    sys.excepthook(type(error), error, error.__traceback__)
                exiting.exit_process(code)
            ending = dataclasses.replace(failure.describe(error, self._spec.rank), after_stop=stopper.has_caused(error))
            leftovers.error = leftovers.error or error
            self._uplink.wait_for_gpu_values()
        stopper.end()
        for name, table in current.task.tables.items():
            table.discard()
            if (self._namespace or {}).get(name) is table:
                del (self._namespace or {})[name]
        if self._checks:
            self._checks.end()
        mlflow_autolog.flush()
        own_runs.end_task(has_failed=isinstance(ending, Raised))
        patches.report_missed()
        bars.forget()
        if not run.then_close:
            has_failed = isinstance(ending, Raised)
            for name in (execution.CALL_NAME, execution.RESULT_NAME):
                (self._namespace or {}).pop(name, None)
            self._uplink.post(
                self._tracker.end(self._spec.rank, self._namespace or {}, run.task.out, has_failed=has_failed)
            )
        if stopper.why or not run.then_close:
            self._uplink.post(dataclasses.replace(self._position(), has_trained=leftovers.watch.has_trained))
        self._uplink.send(ending)
        if isinstance(ending, Raised) and not (ending.lost_peer or ending.after_stop):
            os.write(2, f"{ending.summary}\n".encode(errors="replace"))
        if isinstance(ending, Raised) and run.then_close and leftovers.error and not ending.after_stop:
            from .debugging import copy_frames

            copy_frames.offer(leftovers.error, self._namespace or {}, self._uplink)
        return code

    def _return_results(self, run: Run, namespace: dict[str, Any]) -> Returned:
        """Wait for the work that the user's code has started, and write the values that the notebook wants."""
        stopper, connection, written = self._stopper, self._uplink, list[Returned]()
        if run.then_close and not stopper.was_halted:
            exiting.join_threads()
        stopper.run("queued work", exiting.finish_queued_work)
        connection.wait_for_gpu_values()
        display.show_open_figures()
        if stopper.was_halted:
            if not stopper.is_between_iterations:
                with contextlib.suppress(features.Unavailable):  # The weights can be gathered without a reset.
                    self._leftovers.has_stale_gradients = wrappers.reset_fsdp2_models()
                gradients.reset_scalers()  # A scaler cannot be pickled in the middle of an iteration.
            if run.then_close:  # Kept ranks do this as they recover.
                connection.send(replicas.describe_models(connection.rank, namespace))
        elif self._checks:
            self._checks.succeed({name: namespace.get(name) for name in run.task.out})
        unset = self._unset() if stopper.why == "keep" else ()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user's "error" filter is for their own code.
            stopper.run("results", lambda: written.append(collect.collect(run, namespace, connection, unset)))
        if run.then_close:
            tensorflow_workers.finish_together()
        return written[0]

    def _run_script(self, run: Run, namespace: dict[str, Any]) -> None:
        task, path = run.task, script_path(self._launch.folder, run)
        namespace["__file__"] = path
        sys.argv = [path, *task.args, *self._write_config(run)]
        imports.add_own_modules(task.module_files, os.path.dirname(os.path.realpath(path)) if task.path else None)
        sys.path += [entry for entry in task.search_path if entry not in sys.path]
        if task.cwd:
            os.chdir(task.cwd)
        elif task.brings_files and not os.stat(".").st_nlink:  # The folder of `--files` was removed, and is new.
            os.chdir(self._launch.cwd)
        if task.package_problem:
            raise OSError(task.package_problem)
        for folder in task.package_folders:
            package_folders.activate(folder)
        imports.require(task.required_modules)
        process_settings.write_limits(task.limits)
        if not run.then_close and c10d.has_default_group():
            groups.mark_default_replaceable()  # So that a cell which calls `init_process_group` can run again.
        if current.shards:
            from ..data.shard import forget_passes

            forget_passes(current.shards.values())
        if task.tables:
            from .results.table_writer import TableWriter  # It needs pyarrow.

            current.task.tables = {spec.name: TableWriter(spec) for spec in task.tables}
            namespace.update(current.task.tables if task.kind == "cell" else {})
        mlflow_run.join(task.open_runs.get("mlflow"))
        wandb_run.join(task.open_runs.get("wandb"))
        is_checked = task.is_checked and int(self._spec.env["WORLD_SIZE"]) > 1 and "TF_CONFIG" not in self._spec.env
        self._checks = TaskChecks(self._uplink) if is_checked else None
        sampler = self._sampler = Sampler(self._uplink, on_gpu=self._spec.device != "cpu")
        if self._checks or _may_be_halted(run):
            torch_optimizers.install()
            torch_optimizers.listeners[:] = filter(None, [self._stopper, self._leftovers.watch, self._checks])

        def on_start() -> None:
            if task.kind != "cell":  # A cell's script sets its own seed, so that a saved copy does too.
                notebook_settings.seed(task.seed)
            if not run.then_close:
                self._tracker.begin(namespace)
            self._uplink.send(Started(self._spec.rank, environment.digests(task.watched_env)))
            if task.is_profiled:
                sampler.add(WHOLE_JOB)

        torch_timeouts.lengthen_all() if task.may_pause else torch_timeouts.restore_all()
        try:
            if task.kind == "post-mortem":
                from .debugging import rank_pdb

                on_start()
                rank_pdb.post_mortem(self._uplink, self._leftovers.error)
            else:
                execution.run(task, path, namespace, on_start)
            for action in current.task.on_success:
                action()
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        finally:
            sampler.end()
            python_prompts.stop_tracing()
            current.task.close_payload()  # Still open if the task is a file, which loads no variables.
            current.task.end_loops()

    def _set_up(self) -> dict[str, Any]:
        """Make this process look like a script's, and return the globals of its `__main__`."""
        launch, spec = self._launch, self._spec
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            raw = io.FileIO(descriptor, "w", closefd=False)
            raw.name = f"<{name}>"
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            vars(stream)["mode"] = "w"
            vars(sys).update({name: stream, f"__{name}__": stream})
        # faulthandler needs no GIL, so it can dump the stack even while native code holds the GIL.
        dump = os.open(dump_path(launch.folder, spec.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.enable(dump)
        faulthandler.register(DUMP_SIGNAL, dump, all_threads=False)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

        module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
        imports.use_path(launch.sys_path)
        current.device, current.search_path = spec.device, list(sys.path)
        if launch.data_specs:
            from ..data.shard import open_shards

            current.shards.update(open_shards(launch.folder, launch.data_specs, spec.rank, uplink.notify_once))
        patches.install(on_gpu=spec.device != "cpu", shares_gpu=spec.shares_gpu, folder=launch.folder)
        return vars(module)

    def _write_config(self, run: Run) -> list[str]:
        """If the task has a config, write it to a file, and return that file's path as a script argument."""
        if not run.task.config:
            return []
        path = self._uplink.path_for(file_name(run.id, f"config-{self._spec.rank}.json"))
        with open(path, "w", encoding="utf-8") as file:
            file.write(run.task.config)
        return [path]
