"""`report`, `save_checkpoint` and `load_checkpoint`: the public functions that training code calls on a rank."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from ..protocol.checkpoint_requests import LoadCheckpoint, SaveCheckpoint
from ..protocol.messages import file_name
from ..system import disk
from ..system.checkpoint_folder import prune_resume_files
from .output import metrics
from .uplink import current, uplink
from .uplink.gpu_values import GpuValue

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


def load_checkpoint() -> Any:
    """The newest checkpoint, with its tensors on the CPU, or None if there is none yet.

    Tensors that were sharded are sharded again, over this job's ranks and on their mesh's device.
    """
    from .checkpointing import resharding

    connection = _require_uplink("load_checkpoint")
    request = LoadCheckpoint(next(current.task.counters["loads"]))
    for is_last_try in (False, True):
        if not (name := connection.ask(request).file):
            break
        try:
            file = open(os.path.join(connection.folder, name), "rb")  # noqa: SIM115
        except FileNotFoundError:  # A rank that is several checkpoints ahead has just removed it.
            if is_last_try:
                raise
            continue
        with file:
            prune_resume_files(connection.folder, keeping=name)
            return resharding.load(file, name.partition("resume-")[2])
    return None


def _require_uplink(function: str) -> uplink.Uplink:
    if uplink.current is None:
        raise RuntimeError(
            f"{function} works on the ranks of a job that has --checkpoint-dir. Elsewhere, use torch.save and "
            "torch.load."
        )
    return uplink.current
