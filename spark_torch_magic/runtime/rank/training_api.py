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
    """Record metrics for the live chart, `job.metrics`, and an open MLflow or W&B run. Outside a job it does nothing.

    It never blocks. The chart shows the mean over the ranks that report a step.

    Args:
        step: The value on the chart's x axis. Default: calls are counted from 0.
        values: Numbers or one-element tensors, by the metric's name, which cannot be `rank` or `time`.

    Example:
        ```python
        %%torch_distribute -n 1 --job job
        from spark_torch_magic import report
        for epoch in range(3):
            report(step=epoch, loss=1 / 2**epoch)
        ```
        ```python
        [point["loss"] for point in job.metrics]
        ```
        ```text
        [1.0, 0.5, 0.25]
        ```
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
    """Store rank 0's object in the job's checkpoint folder, and return once it is safely there.

    On other ranks it does nothing, unless the object holds sharded tensors. Those are stored whole, so every rank must
    call it. To save and resume a training loop, `resumable` is simpler.

    Args:
        obj: Anything that `torch.save` takes, such as a dict of `state_dict`s.

    Example:
        ```python
        %%torch_distribute -n 2 --checkpoint-dir runs/counter --out step
        from spark_torch_magic import load_checkpoint, save_checkpoint
        saved = load_checkpoint() or {"step": 0}
        step = saved["step"] + 100
        save_checkpoint({"step": step})
        ```
        ```python
        step  # A second run of the cell gives 200.
        ```
        ```text
        100
        ```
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

    It saves `state`, the random streams and the position of every enclosing `resumable` loop to the job's checkpoint
    folder, and restores them. With no folder it only iterates.

    Args:
        iterable: What the loop iterates over. Put `enumerate` inside, and not around `resumable`.
        every: How often to save: a duration such as "5m", or a number of the innermost loop's iterations. Default:
            "10m".
        state: Whatever has `state_dict`, and tensors, dicts and lists. All are restored in place.

    Example:
        ```python
        %%torch_distribute -n 1 --checkpoint-dir runs/sum --restarts 1
        import os
        from spark_torch_magic import resumable
        progress = {"total": 0}
        for number in resumable(range(10), every=2, progress=progress):
            progress["total"] += number
            assert number < 7 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"  # The first attempt fails.
        print(progress)
        ```
        ```text
        [rank 0] {'total': 45}
        ```
    """
    from .resuming.iterable import Resumable

    return Resumable(iterable, every, state)


def load_checkpoint(folder: str | os.PathLike[str] | None = None, *, best: bool = False) -> Any:
    """Return the newest checkpoint, with its tensors on the CPU, or None if there is none yet.

    It works on a rank and in the notebook. A checkpoint of `resumable` comes as a dict by keyword, with whole tensors.
    Tensors that were sharded when `save_checkpoint` stored them are sharded again, over this job's ranks.

    Args:
        folder: A path or URL. Default: the job's `--checkpoint-dir`, or in the notebook that of `%config`.
        best: Whether to return the checkpoint with the best value of `--minimize` or `--maximize` instead.

    Example:
        ```python
        from spark_torch_magic import load_checkpoint, report, save_checkpoint
        ```
        ```python
        %%torch_distribute -n 1 --checkpoint-dir runs/scored --minimize loss
        for epoch, loss in enumerate([0.9, 0.2, 0.5]):
            report(loss=loss)
            save_checkpoint({"epoch": epoch})
        ```
        ```python
        load_checkpoint("runs/scored"), load_checkpoint("runs/scored", best=True)
        ```
        ```text
        ({'epoch': 2}, {'epoch': 1})
        ```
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
