"""Ranks on the kernel's own machine."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import re
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import LaunchError
from ..paths import working_folder
from ..runtime.owner import agent_client, kernel_pool
from ..runtime.protocol.frame_spec import DataError
from ..runtime.protocol.messages import Close, Ended, Immediate, Launch, Lost, Placed, Run, Stop, Task
from ..runtime.system import devices, disk, environment, log
from ..runtime.system.network import LOOPBACK_INTERFACE
from ..settings import Settings
from . import dataframes
from .cache.outgoing import OutgoingFile
from .gang import Gang
from .planning import ignored_option_notices, plan_local, sharing_notices, size_notices
from .spark import session, stage_errors
from .spark.tagged_job import TaggedJob

_CANCEL_CHECK_SECONDS = 0.05


def visible_gpus(settings: Settings) -> list[str]:
    variable = devices.selection({**os.environ, **settings.env})
    if settings.use_gpu is False or (variable is None and settings.framework == "torch" and _torch_is_a_cpu_build()):
        return []
    return devices.visible_gpus(variable, devices.machine_gpus())


def _torch_is_a_cpu_build() -> bool:
    """Whether torch has neither CUDA nor ROCm, by its version file: importing it here would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    with log.ignoring(OSError, doing="reading torch's version file"):
        version = Path(spec.origin).with_name("version.py").read_text()
        return not re.search(r"""^(cuda|hip)\b.*= ['"]""", version, re.MULTILINE)
    return False


def search_path() -> tuple[str, ...]:
    """Return the kernel's sys.path with absolute entries, which mean the same in any working folder."""
    return tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))


class LocalPlacement:
    """A job's plan for this machine, with the folder, path and environment that the kernel had when it began."""

    name = "local"
    cluster = None

    def __init__(self, settings: Settings, gpus: Sequence[str] | None = None) -> None:
        self.settings = settings
        # Taken now: the notebook may change these while a background job waits or restarts.
        self.cwd = working_folder()
        self.sys_path = search_path()
        self.gpu_choices = visible_gpus(settings) if gpus is None else gpus
        self.plan = plan_local(settings, self.gpu_choices, devices.usable_cores())
        self.notices = sharing_notices(self.plan) + ignored_option_notices(self.plan, settings)
        self.notices += size_notices(self.plan, settings)
        may_miss_gpus = settings.use_gpu is None and settings.framework == "torch" and not self.plan.gpus
        if may_miss_gpus and _torch_is_a_cpu_build() and devices.machine_gpus():
            self.notices.append("This machine has GPUs, but torch is a CPU build. Install a GPU build, or pass --cpu.")
        self.notices += [
            f"--files {path}: there is no such file or folder. Correct it, since on Spark that is an error."
            for path in settings.files
            if not os.path.exists(os.path.expanduser(path))
        ]
        self.data_specs = dataframes.describe(settings.data)
        self.session = session.of_frames(settings.data) if settings.data else None
        self.share_cores(1)

    def share_cores(self, jobs: int) -> None:
        """Set the ranks' environment, with the threads that each gets if this many such jobs run at once."""
        threads, chosen = devices.usable_cores() // (self.plan.world_size * jobs), self.settings.env
        self.env = environment.node_environment(os.environ, chosen, self.plan.gpus, threads, LOOPBACK_INTERFACE)

    def use_gpus(self, gpus: Sequence[str]) -> None:
        self.plan = dataclasses.replace(self.plan, gpus=tuple(gpus))
        self.env = {**self.env, **{name: ",".join(gpus) for name in devices.SELECTION_VARIABLES if name in self.env}}

    def warm_up(self) -> agent_client.WarmProcess | None:
        return kernel_pool.warm_up(self.env, self.settings.env, self.settings.warm_for)

    def slots(self) -> None:
        return None

    def open(self, attempt: int, taken: Callable[[], int] = int) -> Gang:
        return _LocalGang(self, attempt)


class _LocalGang(Gang):
    """A gang of one node, whose agent the kernel owns."""

    def __init__(self, placement: LocalPlacement, attempt: int) -> None:
        super().__init__()
        self._placement = placement
        self._before_launch: list[tuple[Run | Close, OutgoingFile | None]] = []
        self._attempt = attempt
        self._lock = threading.Lock()
        self._agent: agent_client.AgentConnection | None = None
        self._is_launching = self._launched = False
        self._stopped = False

    def _launch_and_follow(self, first: Run, payload: OutgoingFile) -> None:
        placement, settings = self._placement, self._placement.settings
        if not os.path.isdir(placement.cwd):  # The job may have waited, or be restarting.
            raise LaunchError(f"The job's working folder, {placement.cwd}, has been deleted. Run the job again.")
        agent = agent_client.open_agent(placement.env, settings.warm_for, placement.warm_up, lambda: self._stopped)
        if agent is None:
            return
        self._agent = agent
        agent.claim(self.folder)
        disk.with_room(lambda: os.mkdir(self.folder, 0o700))
        if placement.data_specs and not self._load_data(first.task):
            return
        with self._lock, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            if self._stopped:
                return
            master, self._is_launching = listener.getsockname(), True
            launch = self._make_launch(first.task, agent, master)
            store = [listener.fileno()] if settings.framework == "torch" else []
            agent.launch(launch, store)
            for command, file in [(first, payload), *self._before_launch]:
                agent.send(command, file.descriptors if file else None)
            self._launched = True
        for spec in launch.ranks:
            self.emit(Placed(spec.rank, socket.gethostname(), spec.device, f"{master[0]}:{master[1]}"))
        try:
            while not isinstance(event := agent.receive(), Ended):
                if event is not None:
                    self.emit(event)
        except (EOFError, OSError):
            reason = f"The agent on {socket.gethostname()} was killed, and its ranks with it."
            self.emit(Lost(f"{reason} {agent.cold_output()}".strip(), "killed"))

    def _load_data(self, task: Task) -> bool:
        """Stream the DataFrames through the kernel into the ranks' shards."""
        from ..runtime.data.loading import load_shards

        data, frames, ranks = (
            self._placement.settings.data,
            self._placement.data_specs,
            self._placement.plan.ranks_of(0),
        )

        def is_stopped() -> bool:
            return self._stopped

        def load() -> bool:
            batches = dataframes.stream(data, frames, is_stopped)
            return load_shards(self.folder, frames, ranks, batches, lambda own: [own], self.emit, is_stopped)

        assert self._placement.session is not None
        work = TaggedJob(self._placement.session, f"torch_distribute: data for {task.title}", load, has_query=True)
        while not work.finished.wait(_CANCEL_CHECK_SECONDS):
            if self._stopped:
                work.cancel()
        if work.error is not None and not self._stopped:
            is_ours = isinstance(work.error, DataError)
            self.emit(Lost(str(work.error), "launch") if is_ours else stage_errors.explain(work.error))
        return bool(work.value)

    def _make_launch(self, task: Task, agent: agent_client.AgentConnection, master: tuple[str, int]) -> Launch:
        placement, plan = self._placement, self._placement.plan
        beside_script = (os.path.dirname(os.path.realpath(task.path)),) if task.path else ()
        cluster = [(master[0], port) for port in environment.free_ports(plan, master[0])]
        return Launch(
            ranks=environment.rank_specs(plan, 0, plan.gpus, master, secrets.token_hex(8), self._attempt, cluster),
            folder=self.folder,
            cwd=placement.cwd,
            sys_path=beside_script + placement.sys_path,
            env=placement.env,
            grace=placement.settings.grace,
            data_specs=placement.data_specs,
            is_logged=log.is_on(),
            launcher=plan.launcher,
            cold=agent.needs_fresh_ranks(task.script),
        )

    def send(self, command: Immediate) -> None:
        # Before the lock, which a launch holds for as long as a stuck agent does not read.
        if isinstance(command, Stop) and self._is_launching and (agent := self._agent):
            agent.watchdog.expect_end(command.grace)
        with self._lock:
            self._stopped = self._stopped or isinstance(command, Stop)
            if self._launched and self._agent is not None:
                self._agent.send(command)

    def _queue(self, command: Run | Close, payload: OutgoingFile | None) -> None:
        with self._lock:
            if not self._launched:
                self._before_launch.append((command, payload))
            elif self._agent is not None:
                self._agent.send(command, payload.descriptors if payload else None)

    def dispose(self) -> None:
        super().dispose()
        with self._lock:
            agent, self._agent = self._agent, None
        if agent is not None:
            agent.close()
