"""What is known of a job. The job's thread writes it; views only read it."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from .logs import RankLog
from .metrics import Metrics

DISPLAYS_KEPT = 20
RankPhase = Literal["starting", "running", "finished", "failed", "stopped"]


class Status(str, Enum):
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Shown:
    """One `display()` call, figure or trailing expression."""

    number: int  # Counts up from 1 on each rank.
    offset: int  # The size of the rank's log when it arrived.
    data: dict[str, str]  # MIME type to content, always with text/plain. PNG and JPEG are in base64.


@dataclass
class RankState:
    rank: int
    log: RankLog
    host: str = ""
    device: str = ""
    phase: RankPhase = "starting"
    # The newest few. Replaced, never changed in place, so that a view can iterate over it.
    displays: tuple[Shown, ...] = ()
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    rows: dict[str, int] = field(default_factory=dict)  # By DataFrame. Replaced like `displays`.

    def show(self, data: dict[str, str]) -> None:
        number = self.displays[-1].number + 1 if self.displays else 1
        self.displays = (*deque(self.displays, DISPLAYS_KEPT - 1), Shown(number, self.log.size, data))


@dataclass
class JobState:
    id: int
    title: str  # "Cell In[5]", "train.py" or "train()".
    ranks: list[RankState]
    place: str = "local"
    status: Status = Status.STARTING
    phase: str = "starting"  # Finer than the status: "waiting for 4 slots", "cancelling".
    notices: list[str] = field(default_factory=list)  # Only ever appended to.
    stall: str = ""  # What can be told of silent ranks; empty again once they speak.
    failed_rank: int | None = None  # The root cause, set as soon as it is known.
    failure: str = ""  # One line on why the job did not succeed.
    route: str = ""  # How live output comes from executors.
    spark_ui: str = ""
    metrics: Metrics = field(default_factory=Metrics)
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None

    @property
    def done(self) -> bool:
        return self.status not in (Status.STARTING, Status.RUNNING)

    @property
    def elapsed(self) -> float:
        return (self.ended_at or time.monotonic()) - self.started_at

    def notify(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
