"""What the kernel, agents and ranks say to each other. Plain data only: no user object rides here.

A message with a `file` names a file in the job's folder, which reaches the other side first.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .frame_spec import FrameSpec


@dataclass(frozen=True)
class Task:
    """What every rank runs."""

    kind: Literal["cell", "function", "file"]
    title: str
    script: str
    path: str = ""  # Of a file; other scripts are written to the job's folder.
    args: tuple[str, ...] = ()
    out: tuple[str, ...] = ()  # Names wanted back from rank 0.
    gather: tuple[str, ...] = ()  # Names wanted back from every rank.
    modules: tuple[str, ...] = ()  # The top-level packages that it refers to.
    # Where the user's own modules are, for those that no `sys.path` entry leads to.
    module_files: dict[str, str] = field(default_factory=dict)
    # JSON that each rank writes to the job's folder. That file's path is its last argument.
    config: str = field(default="", repr=False)


@dataclass(frozen=True)
class RankSpec:
    rank: int
    device: str
    env: dict[str, str]  # On top of the node's.
    shares_gpu: bool = False  # Some ranks of the job do, so none can use NCCL.


# Commands, towards an agent.


@dataclass(frozen=True)
class Launch:
    """Followed by two descriptors: the payload, and on node 0 of a torch job the store's listening socket."""

    task: Task
    ranks: tuple[RankSpec, ...]
    folder: str
    cwd: str
    sys_path: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    grace: float
    cold: bool
    frames: tuple[FrameSpec, ...]  # Their shards are in the folder.
    launcher: str


@dataclass(frozen=True)
class Stop:
    grace: float


@dataclass(frozen=True)
class DumpStacks:
    request: int


@dataclass(frozen=True)
class Reply:
    """The answer to a rank's request."""

    rank: int
    request: int
    error: str = ""
    file: str = ""


# Events, towards the job.


RECIPE_VARIABLE = "SPARK_TORCH_MAGIC_RECIPE"


@dataclass(frozen=True)
class Ready:
    """An agent's first word: the variables that its libraries read while they were imported."""

    env_read: dict[str, tuple[str | None, ...]] = field(repr=False)  # With the values that fit.
    recipe: str = ""  # What the task that started the warm process put in RECIPE_VARIABLE.


@dataclass(frozen=True)
class Placed:
    rank: int
    host: str
    device: str
    master: str


@dataclass(frozen=True)
class Started:
    """The rank is about to run the user's code."""

    rank: int


@dataclass(frozen=True)
class Output:
    rank: int
    data: bytes


@dataclass(frozen=True)
class Display:
    rank: int
    data: dict[str, str]


@dataclass(frozen=True)
class Metric:
    rank: int
    points: list[tuple[float, float, dict[str, float]]]  # Step, time, values.


@dataclass(frozen=True)
class Usage:
    rank: int
    cpu_percent: float
    memory_bytes: int
    gpu_memory_bytes: int | None


@dataclass(frozen=True)
class Stacks:
    request: int
    dumps: dict[int, str]  # faulthandler's text, by rank.


@dataclass(frozen=True)
class SaveCheckpoint:
    rank: int
    request: int
    file: str


@dataclass(frozen=True)
class LoadCheckpoint:
    rank: int
    request: int
    call: int  # Counts this rank's calls of `load_checkpoint`.


@dataclass(frozen=True)
class Loaded:
    rank: int
    rows: dict[str, int]


@dataclass(frozen=True)
class Imported:
    """Installed modules that a rank had to import itself."""

    modules: tuple[str, ...]


@dataclass(frozen=True)
class Returned:
    rank: int
    file: str
    problems: dict[str, str]  # Why a wanted name is not in the file.


@dataclass(frozen=True)
class Raised:
    rank: int
    summary: str
    traceback: str
    where: str  # The innermost line of the user's code, with the collective that it called.
    pickled: bytes
    lost_peer: bool  # The error only says that another rank went away.
    after_stop: bool = False


@dataclass(frozen=True)
class Exited:
    rank: int
    code: int  # Negative for a signal.
    after_stop: bool
    crash_dump: str = ""


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Progress:
    """News from the placement. Fields left at None stay as they were."""

    phase: str | None = None
    route: str | None = None
    spark_ui: str | None = None
    stall: str | None = None  # Why nothing is happening; shown until something does.


@dataclass(frozen=True)
class Lost:
    """The job cannot go on, through no fault of a rank. The kind "launch" says that the reason has its remedy."""

    reason: str
    kind: Literal["launch", "failure", "cancelled", "vanished"] = "failure"


@dataclass(frozen=True)
class Ended:
    """The last event of an agent or a gang: its processes are gone."""


Command = Stop | DumpStacks | Reply
Event = (
    Placed | Started | Output | Display | Metric | Usage | Stacks | SaveCheckpoint | LoadCheckpoint | Loaded
    | Imported | Returned | Raised | Exited | Notice | Progress | Lost | Ended
)  # fmt: skip
