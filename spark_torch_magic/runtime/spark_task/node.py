"""Works out a Spark task's address, folders and environment, and from those the `Launch` for its agent."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import socket
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..protocol.messages import Launch, Run, Task, file_name
from ..protocol.spark_messages import FILES_INPUT, MODULES_FOLDER, WORK_FOLDER, Hello, SparkTaskConfig, piece_path
from ..system import devices, environment, network, package_folders, pieced_files, processes

_MOST_FOLDERS, _MOST_FILES = 100, 1000
_IGNORED_NAMES = re.compile(r"__pycache__|\..*|stdout|stderr|(spark|blockmgr|artifacts|stm)[-_].*|.*\.jar")


def task_address(config: SparkTaskConfig, context: Any) -> str:
    """The IP address at which the other tasks can reach this one."""
    if config.on_one_machine:
        return "127.0.0.1"
    if not config.plan.is_barrier:  # Spark does not tell an ordinary task the address by which it knows the executor.
        if towards := not (given := os.environ.get("SPARK_LOCAL_IP")) and network.address_towards(config.driver_host):
            given = None if network.is_loopback(towards) else towards
        return network.own_address(given or socket.gethostname(), [endpoint.host for endpoint in config.endpoints])
    hosts = [network.host_of(info.address) for info in context.getTaskInfos()]
    own = hosts[context.partitionId()]
    return network.own_address(own, [host for host in (*hosts, config.driver_host) if host != own])


def machine_identity() -> str:
    """A string that is equal for tasks that see the same files and devices, and differs between containers."""
    with contextlib.suppress(FileNotFoundError, PermissionError):  # Only Linux has it.
        return socket.gethostname() + os.readlink("/proc/self/ns/mnt")
    return socket.gethostname()


def make_hello(config: SparkTaskConfig, context: Any, route: str) -> Hello:
    """Make the message that tells the other Spark tasks this one's host and GPUs. Address and ports are left empty."""
    node, host, plan = context.partitionId(), socket.gethostname(), config.plan
    given = context.resources().get(plan.gpu_resource)
    return Hello(
        node=node,
        host=host,
        machine=machine_identity(),
        address="",
        store_port=0,
        peer_port=0,
        rank_ports=(),
        route=route,
        gpu_addresses=plan.gpus_of(node) or tuple(given.addresses if given else ()),
        visible_devices=devices.selection(os.environ),
        installed_gpus=devices.machine_gpus() if plan.gpus_per_node else (),
    )


def rank_environment(config: SparkTaskConfig, context: Any, address: str, gpus: Sequence[str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON_WORKER_")}
    if not config.sets_omp_threads:
        inherited.pop("OMP_NUM_THREADS", None)  # Spark sets it to all the task's cores, which its ranks must share.
    threads = context.cpus() // config.plan.ranks_per_node
    return environment.node_environment(inherited, config.env, gpus, threads, network.interface_with(address))


def unpack(folder: str, run: Run) -> Run:
    """Unpack a `Run`'s modules and files into `folder`, and return the `Run` with its script's path on this machine."""
    path = os.path.join(folder, file_name(run.id, FILES_INPUT))
    with open(path, "rb") as file:
        whole: Any = pieced_files.map_file([file.fileno()], os.path.join(folder, piece_path(run.id)))
    with whole, tarfile.open(mode="r:", fileobj=whole, copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    os.unlink(path)
    (modules := Path(folder, MODULES_FOLDER)).mkdir(exist_ok=True)
    return dataclasses.replace(run, task=_place_script(run.task, modules))


def working_folder(config: SparkTaskConfig, folder: str) -> str:
    """The ranks' working folder: where `--files` were unpacked, else the notebook's if it is here, else Spark's."""
    if os.path.exists(work := os.path.join(folder, WORK_FOLDER)):
        return work
    path, inode = config.notebook_folder
    with contextlib.suppress(OSError):
        if config.plan.shares_files and os.stat(path).st_ino == inode:
            return path
    return os.getcwd()


class WrittenFiles:
    """Finds files that ranks write to a working folder other than the notebook's, to tell the user where they are."""

    def __init__(self, config: SparkTaskConfig, folder: str) -> None:
        self._cwd = working_folder(config, folder)
        self._is_private = self._cwd.startswith(folder)
        self._is_notebooks = (self._cwd, os.stat(self._cwd).st_ino) == config.notebook_folder
        self._before = self._modification_times()

    def notice(self) -> str:
        if not (written := sorted(name for name, _ in self._modification_times() - self._before)):
            return ""
        names = ", ".join(written[:3]) + (f" and {len(written) - 3:,} more" if len(written) > 3 else "")
        remedy = "Use --out, save_checkpoint or a path on a shared file system."
        if self._is_private:
            return f"Removed with the working folder of --files: {names}. {remedy}"
        return f"Written to an executor's working folder, not to the notebook's: {names}. {remedy}"

    def _modification_times(self) -> set[tuple[str, int]]:
        times = set()
        # Spark's working folder can be anybody's home, so only its first folders and files are searched.
        for parent, subfolders, names in itertools.islice(
            os.walk(self._cwd), 0 if self._is_notebooks else _MOST_FOLDERS
        ):
            subfolders[:] = [name for name in subfolders if not _IGNORED_NAMES.fullmatch(name)]
            for path in (
                os.path.join(parent, name) for name in names[:_MOST_FILES] if not _IGNORED_NAMES.fullmatch(name)
            ):
                with contextlib.suppress(OSError):
                    times.add((os.path.relpath(path, self._cwd), os.stat(path).st_mtime_ns))
        return times


def make_launch(
    config: SparkTaskConfig,
    task: Task,
    hellos: Sequence[Hello],
    node: int,
    gpus: Sequence[str],
    folder: str,
    env: dict[str, str],
    cold: bool,
) -> Launch:
    """Make the message that has this node's agent start its ranks: with `cold` as new interpreters, not as forks."""
    modules, work = Path(folder, MODULES_FOLDER), Path(folder, WORK_FOLDER)
    master = (hellos[0].address, hellos[0].store_port)
    cluster = [(hello.address, port) for hello in hellos for port in hello.rank_ports]
    path = [modules, *([Path(task.path).parent] if task.path else []), processes.PACKAGE_FOLDER.parent]
    path += [work] * work.exists() + [Path(each, package_folders.LIBRARY) for each in task.package_folders]
    return Launch(
        ranks=environment.rank_specs(config.plan, node, gpus, master, config.run_id, config.attempt, cluster),
        folder=folder,
        cwd=working_folder(config, folder),
        sys_path=tuple(map(os.path.abspath, [*map(str, path), *sys.path])),
        env=env,
        grace=config.grace,
        cold=cold,
        data_specs=config.data_specs,
        is_logged=config.is_logged,
        launcher=config.plan.launcher,
    )


def _place_script(task: Task, modules: Path) -> Task:
    """Return the task without the kernel's module paths, and with the path at which its script is on this machine."""
    task = dataclasses.replace(task, module_files={}, search_path=())
    if not task.path:
        return task
    original, copy = Path(task.path), modules / os.path.basename(task.path)
    if not copy.exists():
        if not original.is_file():
            raise OSError(f"{task.path} exists neither on the notebook's machine nor here. Check the path.")
        return task
    # On a shared file system the script stays where it is, beside the data that it may look for.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        if original.read_bytes() == copy.read_bytes():
            return task
    return dataclasses.replace(task, path=str(copy))
