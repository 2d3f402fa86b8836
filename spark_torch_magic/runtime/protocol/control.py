"""The messages that end a task early without ending its ranks, and that prepare those ranks for the next task."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .messages import Control, Event

# Why ranks are halted. "keep": Stop & keep. "cancel": Cancel, Interrupt or the timeout. "peer": another rank's error.
Why = Literal["keep", "cancel", "peer"]
# "writing" and "written" enclose each save, and come beside the others.
Stage = Literal["running", "stopping", "saving", "over", "writing", "written"]


class GroupUse(NamedTuple):
    """One rank's counts of calls in one process group. Members that are in step have the same counts."""

    members: tuple[int, ...]
    collectives: tuple[int, ...]  # A count for each of the group's back ends.
    sent: dict[int | None, int]  # The count of messages, by the peer's global rank.
    received: dict[int | None, int]  # The same. None stands for any sender.


@dataclass(frozen=True)
class AskPosition(Control):
    """Ask each rank for its `Position`. If `why` is given, the rank then pauses at the end of its iteration."""

    why: Why | None = None


@dataclass(frozen=True)
class Halt(Control):
    """Stop the user's code at the end of the iteration that reaches `step` optimizer steps, or at once if None."""

    why: Why
    step: int | None


@dataclass(frozen=True)
class SaveAndStop(Control):
    """Have a `resumable` loop save a last checkpoint between two iterations. "peer" says that there can be none."""

    why: Why


@dataclass(frozen=True)
class LoopStage(Event):
    """What a rank's `resumable` loop is doing. After `SaveAndStop`, the kernel stops the ranks once all are "over"."""

    rank: int
    stage: Stage


@dataclass(frozen=True)
class Recover(Control):
    """After a task that was cut short: recreate these process groups, if any, and reset the models' wrappers."""

    groups: tuple[str, ...] | None
    group_count: int
    resets: bool  # False if all ranks stopped where the same iteration ends, which leaves nothing half done.
    drops_gradients: bool  # True if any rank has trained, and so may hold partial gradients.


@dataclass(frozen=True)
class Position(Event):
    """A rank's counts of optimizer steps and collectives, in answer to `AskPosition`.

    A kept rank, or one that was asked to halt, also sends one as its task ends.
    """

    rank: int
    expects_halt: bool  # It has been told that a halt is coming.
    steps: int
    pace: float  # The longest of the last few intervals between two steps, in seconds.
    since_step: float
    groups: dict[str, GroupUse]
    group_count: int  # torch's counter of process groups, from which it names the next one.
    was_halted: bool = False
    is_cut_off: bool = False  # Its connections to the other ranks were cut.
    has_finished: bool = False  # The user's code has ended, though the rank may still be handing back its results.
    next_stop: int = 1  # The fewest steps after which it can still stop between iterations.
    is_in_loop: bool = False  # It is, or was halted, in a training loop.
    is_between_iterations: bool = False
    has_trained: bool = False  # It has made a forward pass with gradients. Known only as its task ends.
    unset: tuple[str, ...] = ()  # The `--out` and `--gather` names that its code has not set.


@dataclass(frozen=True)
class Holdings(Event):
    """The variables that a kept rank has after a task, and which of them the task has changed."""

    rank: int
    names: tuple[str, ...]
    rebound: tuple[str, ...]  # Those that the task's code has bound to other objects.
    has_loaded: bool  # The task's variables all arrived.
    other_models: tuple[str, ...] = ()  # Rebound names whose model is a new one, and not the old in a wrapper.
    trained: tuple[str, ...] = ()  # Models, optimizers and the like that have changed since they were sent or fetched.
    holds: dict[str, tuple[str, ...]] = field(default_factory=dict)  # For a wrapper or optimizer: its models' names.
    without_code: tuple[str, ...] = ()  # Plain data, and functions that hold no other code.


class Replica(NamedTuple):
    """One rank's copy of a DDP model."""

    name: str
    members: tuple[int, ...]
    checksums: tuple[tuple[str, int], ...]  # By parameter.


@dataclass(frozen=True)
class Replicas(Event):
    """Checksums of a rank's models, for the kernel to compare between ranks. It is also the answer to `Recover`."""

    rank: int
    models: tuple[Replica, ...] = field(default=(), repr=False)
    has_shards: bool = False
    problem: str = ""  # Why the rank cannot go on.
    schedules: dict[str, str] = field(default_factory=dict)  # The state of optimizers, schedulers and scalers.
    has_lost_gradients: bool = False
