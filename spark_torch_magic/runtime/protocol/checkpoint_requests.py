"""What ranks ask of the kernel in order to save and load checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .control import GroupUse
from .messages import Request


@dataclass(frozen=True)
class SaveCheckpoint(Request):
    """Store `file` as the newest checkpoint."""

    subject = "Checkpoints"
    can_wait = True

    score: float | None = None  # The value of the --minimize or --maximize metric.


@dataclass(frozen=True)
class UseFolder(Request):
    """Call a method of the checkpoint folder's `Storage`, for a rank that cannot reach it. "store" takes `file`.

    "lock" makes the job the folder's one writer. The reply's value is the result, or the OSError.
    """

    subject = "Checkpoints"

    method: Literal["list", "read", "store", "remove", "lock"]
    arguments: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class LoadCheckpoint(Request):
    """Send the newest checkpoint. `call` counts this rank's calls: the nth call of every rank gets the same file.

    If the newest is a subfolder, the reply has its `Checkpoint` as the value, and the rank reads it.
    """

    subject = "Checkpoints"

    call: int
    best: bool = False


@dataclass(frozen=True)
class AwaitRanks(Request):
    """Asks whether the `absent` ranks can still join this rank's `save_checkpoint`.

    The reply is None if they can, "" if rank 0 has saved without this rank, and otherwise the reason why they cannot.
    """

    subject = "Checkpoints"

    absent: tuple[int, ...]
    groups: dict[str, GroupUse]  # As in this rank's `Position`.
    calls: int  # This rank's calls of `save_checkpoint` so far.
    waited: float
