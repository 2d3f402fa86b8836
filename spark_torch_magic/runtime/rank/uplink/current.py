"""The state of this rank's process: its device, its `--data` shards and the task that it is running.

A saved script under plain torchrun has the default values.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...pickling.manifest import Manifest
from ...protocol.control import Why
from ...protocol.messages import CheckpointPolicy, MakeRoom
from . import uplink


@dataclass
class RunningTask:
    """The state that lasts for one task."""

    id: int = 0
    payload: list[int] = field(default_factory=list)  # File descriptors. Empty in a saved script, which has a file.
    shares_files: bool = False
    is_kept: bool = False  # The rank is kept for further tasks.
    checkpoints: CheckpointPolicy | None = None
    score: Any = None  # The last value of the checkpoints' metric, until a checkpoint takes it.
    returns_values: bool = False  # An error would lose results: the ranks end with the task, which has `--out`.
    loop: Any = None  # The `Nest` of `resumable` loops that is running.
    last_loop: tuple[object, int, list[Any]] | None = None  # The last such nest's line, number and models.
    last_finished_loop: str | None = None  # Identifies how far the last one has trained.
    loop_error: BaseException | None = None  # From a `break`, where it could not be raised.
    stop_between_iterations: Callable[[Why], object] = lambda _: None  # Raises as a halt does.
    on_success: list[Callable[[], None]] = field(default_factory=list)  # Called if the code runs to its end.
    tables: dict[str, Any] = field(default_factory=dict)  # The `TableWriter` of each `--out-table`.
    variables: dict[str, Any] = field(default_factory=dict)  # The values of a sweep's trial.
    manifest: Manifest = field(default_factory=Manifest)
    counters: defaultdict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(itertools.count))

    def end_loops(self) -> None:
        """Close a `resumable` loop whose iterator is still held, and raise an error that one could not."""
        if self.loop is not None:
            self.loop.say_unfinished("while a variable still held its iterator")
            self.loop.close()
        if (error := self.loop_error) is not None:
            self.loop_error = None
            raise error

    def close_payload(self) -> None:
        while self.payload:
            os.close(self.payload.pop())


task = RunningTask()
device: str | None = None
# The notebook's classes and functions that any task has brought, at the indices that the kernel gave them.
originals: list[Any] = []
shards: dict[str, Any] = {}
search_path: list[str] = []  # `sys.path` before any of the user's code.
# In a notebook's kernel, gives the policy that `%config` sets for plain cells.
configured_checkpoints: Callable[[], CheckpointPolicy | None] | None = None


def checkpoint_policy() -> CheckpointPolicy | None:
    return task.checkpoints or (configured_checkpoints() if configured_checkpoints else None)


def note_score(values: dict[str, Any]) -> None:
    """Remember the value of the checkpoints' metric, if it is among these reported ones."""
    if task.checkpoints is not None and task.checkpoints.metric in values:
        task.score = values[task.checkpoints.metric]


def take_score() -> float | None:
    """The metric's last value since this was last called. None if there is none, or if it is not finite."""
    score, task.score = task.score, None
    return value if score is not None and math.isfinite(value := float(score)) else None


def ask_for_room() -> bool:
    """Ask the kernel to free space in the temporary folder, if it is on this machine. Returns whether it did."""
    with contextlib.suppress(RuntimeError):  # There is no link to the kernel.
        return bool(task.shares_files and uplink.current and uplink.current.ask(MakeRoom()).value)
    return False
