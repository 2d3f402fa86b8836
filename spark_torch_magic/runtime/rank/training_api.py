"""`report`, `resumable`, `save_checkpoint` and `load_checkpoint`: the public functions that training code calls."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from ..protocol.checkpoint_requests import SaveCheckpoint
from ..protocol.messages import file_name
from ..system import disk, storage
from .output import metrics
from .uplink import current, uplink
from .uplink.gpu_values import GpuValue

Item = TypeVar("Item")
_RESERVED = frozenset({"rank", "time"})


def report(step: Any = None, **values: Any) -> None:
    """Feed the live chart with numbers or one-element tensors. Outside a job it does nothing.

    With no `step`, calls are counted from 0.
    """
    connection = uplink.current
    if connection is None:
        return current.note_score(values)
    from_gpu = False
    for name, value in values.items():
        if type(value) is not float:
            values[name] = number = metrics.to_number(name, value)
            from_gpu = from_gpu or type(number) is GpuValue
    current.note_score(values)
    if not _RESERVED.isdisjoint(values):
        raise ValueError("A metric cannot be called `rank` or `time`: job.metrics has those columns. Rename it.")
    if step is None:
        step = next(current.task.counters["reports"])
    elif isinstance(step, dict):
        raise TypeError("report() takes its values as keywords. For a dict, write report(**values).")
    elif type(step) is not int or abs(step) > 1 << 53:
        step = float(metrics.to_number("step", step))
        step = int(step) if step.is_integer() else step
    return connection.report((step, time.time(), values), from_gpu=from_gpu)


def save_checkpoint(obj: object) -> None:
    """Store rank 0's object in the job's checkpoint folder, on the notebook's machine.

    Returns once it is safely there. On other ranks it does nothing, unless the object holds sharded tensors: those are
    stored whole, so every rank must call it.
    """
    from .checkpointing import saving  # Not at the top: the kernel imports this module, and needs none of it.

    connection = _require_uplink("save_checkpoint")
    calls = next(current.task.counters["saves"]) + 1
    if connection.rank != 0:
        saving.send_shards(obj, connection, calls)
        return
    write_to = saving.writer(obj, connection, calls)
    name = file_name(current.task.id, f"checkpoint-{calls}.pt")
    path = connection.path_for(name)

    def write() -> None:
        with open(path, "wb") as file:
            write_to(file)

    try:
        disk.with_room(write, current.ask_for_room)
    except BaseException as error:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        if isinstance(cause := error.__context__, OSError):  # torch hides a full disk behind an error of its own.
            raise OSError(cause.errno, disk.explain(cause, connection.folder)) from None
        raise
    connection.ask(SaveCheckpoint(current.take_score(), file=name))


def resumable(iterable: Iterable[Item], /, *, every: int | str | None = None, **state: Any) -> Iterable[Item]:
    """Yield the items that are not done yet, so that a rerun or a restart goes on where the loop was.

    It saves `state`, the random streams and the place in every enclosing `resumable` loop to the job's checkpoint
    folder, and restores them. With no folder it only iterates.

    Args:
        iterable: What the loop iterates over. Put `enumerate` inside, and not around `resumable`.
        every: How often to save: a duration such as "5m", or a number of the innermost loop's turns. Default: "10m".
        state: Whatever has `state_dict`, and tensors, dicts and lists. All are restored in place.
    """
    from .resuming.iterable import Resumable

    return Resumable(iterable, every, state)


def load_checkpoint(folder: str | os.PathLike[str] | None = None, *, best: bool = False) -> Any:
    """The newest checkpoint, with its tensors on the CPU, or None if there is none yet.

    Of `resumable` it gives a dict by keyword, with whole tensors. Tensors that `save_checkpoint` got sharded are
    sharded again, over this job's ranks and on their mesh's device.

    Args:
        folder: A path or URL. Default: the job's `--checkpoint-dir`, or in the notebook that of `%config`.
        best: Give the one with the best value of `--minimize` or `--maximize` instead.
    """
    from .resuming import loading

    policy = current.checkpoint_policy()
    if folder is not None and not (policy and policy.location == storage.locate(os.fspath(folder))):
        return loading.load_from(os.fspath(folder), best=best)
    if uplink.current is not None:
        return loading.load_through_kernel(uplink.current, best=best)
    if policy is None:
        raise RuntimeError(
            "Outside a job that has --checkpoint-dir, load_checkpoint needs the folder: load_checkpoint('runs/first')."
        )
    return loading.load_from(policy.given, best=best, may_be_new=True)


def _require_uplink(function: str) -> uplink.Uplink:
    if uplink.current is None:
        raise RuntimeError(
            f"{function} works on the ranks of a job that has --checkpoint-dir. Elsewhere, use torch.save."
        )
    return uplink.current
