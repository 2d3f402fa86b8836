"""Lets a detached process log to the notebook's trackers.

It opens MLflow's store and TensorBoard's folder itself. A W&B run belongs to the process that began it, so those calls
go back to the kernel for as long as that lives.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...cell import open_trackers
from ...runtime.pickling import payload
from ...runtime.protocol.tracker_calls import Row, TrackerCall
from ...runtime.rank.tracking import remote_calls, stand_ins
from ...runtime.system.imports import is_a
from . import adapters

WANDB_ENDS = (
    "W&B logging stops when this kernel ends, since its run lives here. To keep it going, call wandb.init in the cell."
)


class Trackers(NamedTuple):
    """The notebook's trackers, by key."""

    mlflow: dict[str, tuple[str, str]]  # The tracking URI, and the id of the open run.
    boards: dict[str, tuple[str, str]]  # The writer's package, and its folder.
    wandb: list[str]


def describe() -> Trackers:
    places, real = open_trackers.mlflow_places.copy().items(), dict(stand_ins.real)
    runs = [key for key, each in real.items() if is_a(each, "wandb.sdk.wandb_run", "Run")]
    boards = {
        key: (
            "tensorboardX" if is_a(each, "tensorboardX.writer", "SummaryWriter") else "torch.utils.tensorboard",
            os.path.abspath(folder) if "://" not in (folder := str(each.get_logdir())) else folder,
        )
        for key, each in real.items()
        if key not in runs
    }
    return Trackers({key: (uri, run.info.run_id if run else "") for key, (uri, run) in places}, boards, runs)


def take_over(trackers: Trackers, kernel: Connection) -> None:
    """In the detached process, make the notebook's trackers known to the adapters."""
    for key, (uri, run_id) in trackers.mlflow.items():
        run = SimpleNamespace(info=SimpleNamespace(run_id=run_id)) if run_id else None
        open_trackers.mlflow_places[key] = open_trackers.MlflowPlace(uri, run)
    adapters.makers.update({key: functools.partial(_OwnBoard, *place) for key, place in trackers.boards.items()})
    lock = threading.Lock()
    adapters.makers.update({key: functools.partial(_InKernel, key, kernel, lock) for key in trackers.wandb})


def serve(process: Connection, context: payload.Context) -> None:
    """In the kernel, make the W&B calls of a detached process until it closes the connection."""
    adapter_of = functools.cache(adapters.find)
    with process, contextlib.suppress(EOFError, OSError):
        while True:
            key, call, folder = process.recv()
            value, problem = payload.dumps(None, payload.Context()), ""
            try:
                if isinstance(call, TrackerCall):
                    remote_calls.attachments_folder.set(folder)
                    result = adapter_of(key).run_call(call, context)
                    with contextlib.suppress(payload.Unsendable):
                        value = payload.dumps(result, payload.Context())
                else:
                    adapter_of(key).report(call)
            except Exception as error:  # Whatever the run or the call's own arguments bring.
                problem = remote_calls.describe_error(error)
            process.send((value, problem))


class _OwnBoard(adapters.Adapter):
    """A second TensorBoard writer, in the folder of the notebook's."""

    def __init__(self, package: str, folder: str) -> None:
        super().__init__(None)
        self._open = lambda: importlib.import_module(package).SummaryWriter(folder)

    def run_call(self, call: TrackerCall, context: payload.Context) -> Any:
        self._tracker = self._tracker or self._open()
        return super().run_call(call, context)

    def finish(self) -> None:
        if self._tracker is not None:
            self._tracker.close()


class _InKernel(adapters.Adapter):
    """Passes the calls on a W&B run to the kernel that has it."""

    title = "W&B"

    def __init__(self, key: str, kernel: Connection, lock: threading.Lock) -> None:
        super().__init__(None)
        self._key, self._kernel, self._lock = key, kernel, lock

    def run_call(self, call: TrackerCall, context: payload.Context) -> Any:
        return payload.loads(self._ask(call), context)

    def report(self, rows: list[Row]) -> None:
        self._ask(rows)

    def finish(self) -> None:
        pass

    def _ask(self, call: TrackerCall | list[Row]) -> bytes:
        try:
            with self._lock:
                self._kernel.send((self._key, call, remote_calls.attachments_folder.get("")))
                value, problem = self._kernel.recv()
        except (EOFError, OSError):
            raise LookupError("the kernel that had this run has ended") from None
        if problem:
            raise RuntimeError(problem)
        return bytes(value)
