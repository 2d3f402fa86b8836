"""Gets the packages and input files of a `Task` (a cell, function or script) onto this node, a Spark task.

A large file consists of pieces, which its `Run` names. The node takes each from its executor's cache, from another
Spark task on the same machine, from another host, or else from the kernel.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..link.channel import Channel
from ..protocol.messages import Notice, Run, Transferred, file_name
from ..protocol.packages import NotUnpacked
from ..protocol.spark_messages import (
    FILES_INPUT,
    PACKAGES_INPUT,
    PAYLOAD_INPUT,
    WORK_FOLDER,
    AllFetched,
    Fetching,
    FilesSent,
    SparkTaskConfig,
    WantFiles,
    piece_path,
)
from ..system import disk, executor_cache, log, pieced_files
from ..system.package_folders import OtherExecutor, PackageFolder
from ..system.stopping import StopRequest
from . import node, piece_cache, piece_chain
from .peers import Stopped

_ANSWER_TIMEOUT = 60.0
_FILES_LOST = "An executor's temporary folder was emptied, with its copies of --files. Give --files again to send them."


class _Stock(NamedTuple):
    """What one node tells the others of its pieces."""

    machine: str
    folder: str
    lacking: int  # A bit for each piece, in their order.


class InputFetcher:
    """Fetches the inputs of one task after another. Every node must pass it the same tasks, in the same order.

    `next_answer` waits for the kernel's next answer, and returns None if the link is silent for that many seconds.
    """

    def __init__(
        self,
        config: SparkTaskConfig,
        number: int,
        channel: Channel,
        next_answer: Callable[[float], object],
        all_gather: Callable[[Any], list[Any]],
        stop_request: StopRequest,
    ) -> None:
        self.cache_root = ""  # Stays empty for a cold job, since it is the warm process which removes the cache.
        self.address = ""  # At which other hosts reach this one.
        self.package_folders: list[PackageFolder] = []  # Of all tasks so far.
        self._config = config
        self._number = number
        self._folder = channel.folder
        self._channel = channel
        self._next_answer = next_answer
        self._all_gather = all_gather
        self._stop_request = stop_request
        self._has_had_files = self._has_unpacked = self._is_fetching = False
        self._sent = self._reused = 0

    def write_closure_files(self) -> None:
        for name, data in self._config.files.items():
            Path(self._folder, name).write_bytes(data)

    def fetch_packages(self, run: Run) -> str:
        """Open the folder of a task's packages, which is made if need be. If any node cannot, all return why."""
        if run.packages is None:
            return ""
        folder = PackageFolder(os.path.dirname(self._folder), self._config.session_token, run.packages)
        self.package_folders.append(folder)
        has_it, machine = folder.open(), node.machine_identity()
        nodes = self._all_gather((machine, folder.path, has_it))
        if all(has_it for _, _, has_it in nodes):
            return ""
        self._has_unpacked = True
        self._fetch_files(run.id, [PACKAGES_INPUT], run.packages.pieces)
        neighbours = sorted((not has_it, at, path) for at, (its, path, has_it) in enumerate(nodes) if its == machine)
        _, first, source = neighbours[0]
        problem = ""
        for is_my_turn in (first == self._number, first != self._number):  # One executor on each machine goes first.
            if is_my_turn and not (has_it or problem):
                problem = self._make_folder(run.id, folder, "" if first == self._number else source)
            problem = next(filter(None, self._all_gather(problem)), "")
        os.unlink(os.path.join(self._folder, file_name(run.id, PACKAGES_INPUT)))
        if problem:
            self.package_folders.pop().close()
            self._channel.post(NotUnpacked(run.packages.key))
        return problem

    def _make_folder(self, task: int, folder: PackageFolder, neighbours: str) -> str:
        """Link to a neighbour's packages, or else unpack them. Returns why not, if it cannot."""
        if neighbours:
            with log.ignoring(OSError, doing=f"linking to the packages in {neighbours}"):  # Such as on another disk.
                folder.link_from(neighbours)
                return ""
        try:
            with open(os.path.join(self._folder, file_name(task, PACKAGES_INPUT)), "rb") as file:
                whole = pieced_files.map_file([file.fileno()], os.path.join(self._folder, piece_path(task)))
            with whole:
                folder.unpack(whole)
        except OtherExecutor as error:
            return str(error)
        except OSError as error:
            return f"--pip could not unpack the packages on {socket.gethostname()}: {disk.explain(error, self._folder)}"
        return ""

    def fetch(self, run: Run, package_problem: str = "") -> Run:
        """Fetch and unpack a task's files, after its packages, and return the `Run` to pass to the agent."""
        self._fetch_files(run.id, [PAYLOAD_INPUT, FILES_INPUT], run.pieces)
        if run.pieces or self._is_fetching:
            self._channel.post(Transferred(self._sent, self._reused, task=run.id))
        if self._is_fetching:
            self._await(AllFetched)
        self._sent, self._reused, self._is_fetching = 0, 0, False
        folders = tuple(each.path for each in self.package_folders)
        task = dataclasses.replace(run.task, package_folders=folders, package_problem=package_problem)
        run = dataclasses.replace(run, task=task, pieces={}, packages=None)
        return self._restore_working_folder(node.unpack(self._folder, run))

    def close(self) -> None:
        for folder in self.package_folders:
            folder.close()
        if self._has_unpacked:
            with log.ignoring(OSError, doing="trimming the cache"):
                executor_cache.trim(os.path.dirname(self._folder), self._config.max_cache_bytes)

    def _fetch_files(self, task: int, names: Sequence[str], pieces: dict[str, int]) -> None:
        """Fetch these files and their pieces. The first node on each machine collects them, and the others link."""
        # To save a round trip, the kernel may have sent the files unasked. If they have pieces, they only list them.
        files = [path for name in names if not os.path.exists(f"{self._folder}/{(path := file_name(task, name))}")]
        if not pieces:
            return self._download(task, files, {})
        config, machine = self._config, node.machine_identity()
        os.makedirs(own := os.path.join(self._folder, piece_path(task)), exist_ok=True)
        cache = os.path.join(self.cache_root, config.session_token)
        has_cache = self.cache_root and config.max_cache_bytes
        missing = uncached = piece_cache.link_pieces(pieces, cache if has_cache else own, own)
        lacking = sum(1 << at for at, name in enumerate(pieces) if name in uncached)
        stocks: list[_Stock] = self._all_gather(_Stock(machine, own, lacking))
        first, *others = [each.folder for each in stocks if each.machine == machine]
        if own == first:
            self._reused += sum(pieces.values())
        if not any(each.lacking for each in stocks):
            return self._download(task, files, {})
        if not self._is_fetching:
            self._is_fetching = True
            self._channel.post(Fetching(task))
        try:
            for folder in others if own == first else ():
                missing = piece_cache.link_pieces(missing, folder, own, may_copy=True)
            self._collect(task, files, pieces, missing if own == first else {}, stocks)
            if own != first:
                missing = piece_cache.link_pieces(missing, first, own, may_copy=True)
                self._download(task, (), missing)  # Any that could not be read from there.
            self._reused -= sum(missing.values())
        finally:  # Also if a host is lost, since the job may then be submitted again.
            piece_cache.mark_complete(uncached, own)
            if self.cache_root and uncached:
                piece_cache.store(uncached, own, cache, config.max_cache_bytes)
        return None

    def _collect(
        self, task: int, files: Sequence[str], pieces: dict[str, int], missing: dict[str, int], stocks: list[_Stock]
    ) -> None:
        """Get the missing pieces from the host before this one, or from the kernel. Returns when all hosts have all."""
        folder = stocks[self._number].folder
        hosts = sorted({stock.machine: at for at, stock in reversed(list(enumerate(stocks)))}.values())
        with contextlib.ExitStack() as stack:
            endpoint = None
            if self._number in hosts and hosts[1:]:
                server = piece_chain.PieceServer(self.address, self._config.keys, folder)
                stack.callback(server.close)
                endpoint = self.address, server.port
            endpoints = self._all_gather(endpoint) if hosts[1:] else []
            nobody_has = functools.reduce(operator.and_, (stocks[each].lacking for each in hosts))
            from_kernel = {name for at, name in enumerate(pieces) if self._number == 0 and nobody_has >> at & 1}
            wait = self._ask_kernel(task, files, {name: missing[name] for name in missing if name in from_kernel})
            left = {name: size for name, size in missing.items() if name not in from_kernel}
            if left and endpoint:
                source, is_stopped = endpoints[hosts[hosts.index(self._number) - 1]], self._stop_request.is_set
                left = piece_chain.pull(source, self._config.keys, self._number, left, folder, is_stopped)
            wait()
            self._download(task, (), left)
            piece_cache.mark_complete(missing, folder)
            self._all_gather(None)

    def _download(self, task: int, files: Sequence[str], pieces: dict[str, int]) -> None:
        self._ask_kernel(task, files, pieces)()

    def _ask_kernel(self, task: int, files: Sequence[str], pieces: dict[str, int]) -> Callable[[], None]:
        """Ask the kernel for these files and pieces, if there are any. The function that is returned waits for them."""
        if self._stop_request.is_set():
            raise Stopped
        if paths := (*files, *(piece_path(task, name) for name in pieces)):
            self._channel.post(WantFiles(task, paths))
            self._sent += sum(pieces.values())

        def wait() -> None:
            if paths:
                self._await(FilesSent)
            for path in paths:
                if reason := self._channel.failures.get(path):
                    raise OSError(reason)

        return wait

    def _await(self, kind: type) -> None:
        while not isinstance(answer := self._next_answer(_ANSWER_TIMEOUT), kind):
            if answer is None:
                raise OSError("The link to the notebook was lost while the job's variables were on their way.")

    def _restore_working_folder(self, run: Run) -> Run:
        """If the folder of `--files` has been removed, make an empty one and have the ranks move into it."""
        if os.path.exists(work := os.path.join(self._folder, WORK_FOLDER)):
            self._has_had_files = True
        elif self._has_had_files:
            os.mkdir(work)
            self._channel.post(Notice(_FILES_LOST, task=run.id))
            return dataclasses.replace(run, task=dataclasses.replace(run.task, brings_files=True))
        return run
