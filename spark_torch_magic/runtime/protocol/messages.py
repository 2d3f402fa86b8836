"""What the kernel, agents and ranks say to each other. It is plain data, and never holds a user's object.

Commands go towards the ranks, and events towards the kernel. A message with a `file` names a file in the gang's
folder, which reaches the other side before the message does.
"""

from __future__ import annotations

import enum
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from .frame_spec import FrameSpec
from .packages import PackageSet
from .table_spec import TableSpec

# In place of a task's id, on an event that is about the gang itself. Tasks count from 1.
WHOLE_GANG = 0


def file_name(task: int, name: str) -> str:
    """Name a file of one task, so that it cannot be taken for that of another task on the same gang."""
    return f"task{task}-{name}"


@dataclass(frozen=True)
class Limits:
    """The kernel's umask, resource limits, CPU affinity and niceness, for ranks to adopt. Empty ones are skipped."""

    umask: int | None = None
    resources: dict[int, tuple[int, int]] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    niceness: int = 0


@dataclass(frozen=True)
class CheckpointPolicy:
    """Where a job's checkpoints are stored, and which of them are kept."""

    given: str  # As the user wrote it, for messages.
    location: str  # An absolute path, or a URL.
    keep: int
    metric: str = ""  # From --minimize or --maximize.
    maximize: bool = False
    inode: int = 0  # Of a local folder on the kernel's machine.
    job: str = field(default_factory=lambda: secrets.token_hex(8), compare=False)  # The same in all its attempts.


@dataclass(frozen=True)
class SweptObject:
    """Stands for a trial's value that is no plain number or text. The payload has a list of those for all trials."""

    index: int

    @staticmethod
    def resolve(variables: dict[str, Any], objects: Sequence[Any]) -> dict[str, Any]:
        return {name: objects[each.index] if type(each) is SweptObject else each for name, each in variables.items()}


@dataclass(frozen=True)
class Task:
    """What every rank runs: a cell, a function or a file. Not to be confused with Spark's tasks, which are nodes."""

    kind: Literal["cell", "function", "file", "post-mortem"]
    title: str
    script: str
    path: str = ""  # Only for a file. Other scripts are written to the gang's folder.
    args: tuple[str, ...] = ()
    out: tuple[str, ...] = ()  # Names wanted back from rank 0.
    gather: tuple[str, ...] = ()  # Names wanted back from every rank.
    tables: tuple[TableSpec, ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)  # A trial's values, each plain or a `SweptObject`.
    modules: tuple[str, ...] = ()  # The top-level packages that it refers to.
    required_modules: tuple[str, ...] = ()  # On Spark, those that it imports whatever happens.
    pip: tuple[str, ...] = ()  # The words of `--pip`.
    package_folders: tuple[str, ...] = ()  # Where the node has unpacked the packages of `--pip`.
    package_problem: str = ""  # Why a node could not. Kept ranks then refuse the task, and keep their state.
    # Where the user's own modules are, for those that no `sys.path` entry leads to.
    module_files: dict[str, str] = field(default_factory=dict)
    # JSON that each rank writes to the gang's folder. That file's path is its last argument.
    config: str = field(default="", repr=False)
    seed: int | None = None
    limits: Limits = field(default_factory=Limits)
    shares_files: bool = False  # The ranks are on the kernel's machine.
    checkpoints: CheckpointPolicy | None = None
    watched_env: tuple[str, ...] = ()  # Variables whose values on the ranks the kernel wants to compare with its own.
    open_runs: dict[str, dict[str, Any]] = field(
        default_factory=dict, repr=False
    )  # The notebook's MLflow and W&B runs.
    is_checked: bool = False
    is_profiled: bool = False
    may_pause: bool = False  # Its code has a breakpoint or asks for input, and somebody could answer.
    # For kept ranks, what has changed in the notebook since they started.
    search_path: tuple[str, ...] = ()
    cwd: str = ""
    brings_files: bool = False  # `--files` was given again.


@dataclass(frozen=True)
class RankSpec:
    """What sets one rank apart from the others on its node."""

    rank: int
    device: str
    env: dict[str, str]  # Added to the node's environment.
    shares_gpu: bool = False  # Some ranks of the gang share a GPU, so none can use NCCL.


class Phase(enum.Enum):
    """What a job is doing, in finer steps than its status. `view.formatting` has the words for each."""

    WAITING_FOR_ANOTHER_JOB = enum.auto()
    QUEUED = enum.auto()
    STARTING = enum.auto()
    STARTING_SPARK = enum.auto()
    WAITING_FOR_SLOTS = enum.auto()
    GATHERING_PACKAGES = enum.auto()
    LOADING_VARIABLES = enum.auto()
    LOADING_DATA = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    CANCELLING = enum.auto()
    FINISHING = enum.auto()
    REPAIRING = enum.auto()
    FETCHING_RESULTS = enum.auto()
    ENDED = enum.auto()


@dataclass(frozen=True)
class Ready:
    """An agent's first message, from which its owner tells whether the warm process that forked it fits the job."""

    # The variables that the preloaded libraries read as they were imported, each with the values that a job may have.
    env_read: dict[str, tuple[str | None, ...]] = field(repr=False)
    fingerprint: str = ""  # What the owner that started the warm process put in FINGERPRINT_VARIABLE.
    identities: tuple[str, ...] = ()  # The `processes.identity` of the keeper and the agent.


FINGERPRINT_VARIABLE = "SPARK_TORCH_MAGIC_FINGERPRINT"


@dataclass(frozen=True)
class Launch:
    """Tells an agent to start its ranks. On node 0 of a torch job, the store's listening socket follows it."""

    ranks: tuple[RankSpec, ...]
    folder: str
    cwd: str
    sys_path: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    grace: float
    cold: bool  # Start the ranks as new interpreters, not as forks of the agent.
    data_specs: tuple[FrameSpec, ...]  # Their shards are in the folder.
    launcher: str
    is_logged: bool  # The kernel wants our debug log.


# Commands.


@dataclass(frozen=True)
class Run:
    """Run a task on every rank, after those sent before it. To an agent, the payload's descriptors follow it."""

    id: int
    task: Task
    # Ranks exit when they have run it, as a script would, and one's failure stops the others.
    then_close: bool
    # On Spark, the names and sizes of the pieces that its input files consist of. A node fetches those that it lacks.
    pieces: dict[str, int] = field(default_factory=dict, repr=False)
    packages: PackageSet | None = None  # On Spark, what `--pip` adds for it and for later tasks.


@dataclass(frozen=True)
class Close:
    """Let the ranks exit once they have run every task sent before this."""


@dataclass(frozen=True)
class Stop:
    """End the ranks now: SIGTERM, and SIGKILL after `grace` seconds."""

    grace: float
    has_lost_rank: bool = False  # So the others need not try to save a checkpoint together.


@dataclass(frozen=True)
class KernelGone:
    """Tells an agent to stop its ranks, and to answer their last requests itself."""


@dataclass(frozen=True)
class DumpStacks:
    """Ask for each rank's stack. The answer is a `Stacks` with the same `request` number."""

    request: int


@dataclass(frozen=True)
class Reply:
    """The kernel's answer to a rank's `Request`: an error, or else a value, a file or nothing."""

    rank: int
    request: int
    error: str = ""
    file: str = ""
    value: Any = None


@dataclass(frozen=True)
class Control:
    """A command about the task that the ranks are on, which the agent passes to each. `control.py` has the kinds."""

    task: int


Immediate = Stop | DumpStacks | Reply | Control  # These are sent at once, and do not queue behind tasks.
Command = Run | Close | KernelGone | Immediate


@dataclass(frozen=True, kw_only=True)
class Event:
    """A message towards the kernel. On a rank's events, the agent sets `task` to the task that the rank is on."""

    task: int = WHOLE_GANG


@dataclass(frozen=True)
class Sized(Event):
    """A gang with a range of sizes has chosen one. It comes before any event of a rank."""

    ranks: int
    nodes: int


@dataclass(frozen=True)
class Placed(Event):
    """A rank has its host and device, and is being started."""

    rank: int
    host: str
    device: str
    master: str


@dataclass(frozen=True)
class Loaded(Event):
    """How many rows of each DataFrame a rank has so far."""

    rank: int
    rows: dict[str, int]


@dataclass(frozen=True)
class Transferred(Event):
    """How many bytes of a task's large variables and files were sent, and how many the hosts already had."""

    sent: int
    reused: int


@dataclass(frozen=True)
class Started(Event):
    """A rank is about to run the user's code. `env` has a digest of each watched variable that it has."""

    rank: int
    env: dict[str, str] = field(default_factory=dict, repr=False)


class FromLibrary(dict[str, float]):
    """Marks the values of a `Metric` point that came from a library's logging, and not from `report`."""


@dataclass(frozen=True)
class Metric(Event):
    """A rank's calls of `report`. Each point is a step, a time and the values."""

    rank: int
    points: list[tuple[float, float, dict[str, float]]]


@dataclass(frozen=True)
class Usage(Event):
    """What a rank's process is using, measured once a second."""

    rank: int
    cpu_percent: float
    memory_bytes: int
    gpu_memory_bytes: int | None


@dataclass(frozen=True)
class Stacks(Event):
    """The stack of each rank of one node, as faulthandler prints it."""

    request: int
    dumps: dict[int, str]


@dataclass(frozen=True, kw_only=True)
class Request(Event):
    """A rank asks the kernel for something, and waits for the `Reply`. Its uplink fills in `rank` and `number`."""

    subject: ClassVar[str] = "These calls"  # For messages: "Checkpoints need a live route".
    # While the link is down, a Spark task replies itself and delivers the request later.
    can_wait: ClassVar[bool] = False

    rank: int = 0
    number: int = 0
    file: str = ""
    fault: str = ""  # Why the file did not arrive.


@dataclass(frozen=True)
class Postponed(Request):
    """A Spark task has replied to a request itself, as the link was down. The kernel tells the user the outcome."""

    request: int  # The number of that request.


@dataclass(frozen=True)
class MakeRoom(Request):
    """Asks the kernel to free space in the temporary folder. The reply says whether it freed any."""


@dataclass(frozen=True)
class Returned(Event):
    """A rank has finished a task. `file` has the values that were wanted, and `problems` says why any is missing."""

    rank: int
    file: str
    problems: dict[str, str]
    # The path and source of modules that the values need, and that the kernel may be unable to import.
    modules: dict[str, tuple[str, bytes]] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Raised(Event):
    """A task has failed on a rank."""

    rank: int
    summary: str
    traceback: str
    where: str  # The innermost line of the user's code, with the collective that it called.
    pickled: bytes
    lost_peer: bool  # The error only says that another rank went away.
    after_stop: bool = False  # The rank had already been told to stop.
    in_collective: bool = False  # It came out of a collective or a backward pass.
    rank_stays: bool = False  # It is a kept rank, which waits for the next task. Its agent fills this in.


@dataclass(frozen=True)
class Imported(Event):
    """Installed modules that a rank had to import itself, which the warm process should preload."""

    modules: tuple[str, ...]
    is_early: bool = False  # The rank still runs, and a restart would need them.


@dataclass(frozen=True)
class Exited(Event):
    """A rank's process has ended."""

    rank: int
    code: int  # Negative for a signal.
    after_stop: bool
    crash_dump: str = ""
    after_raise: bool = False  # The rank exits because its task raised, which `Raised` has reported already.


@dataclass(frozen=True)
class Notice(Event):
    """One line for the user, shown above the cards."""

    text: str
    is_lasting: bool = False  # It would be as true of the next job, so a loop of jobs shows it once.


@dataclass(frozen=True)
class Logged(Event):
    """One line of our debug log."""

    process: str
    time: float
    text: str


@dataclass(frozen=True)
class Progress(Event):
    """An update on a gang's launch. Fields left at None stay as they were."""

    phase: Phase | None = None
    route: str | None = None
    spark_ui: str | None = None
    stall: str | None = None  # Why nothing is happening; shown until something does.
    may_wait: bool = False  # `phase` is a guess: the job may really be waiting for slots.


@dataclass(frozen=True)
class Lost(Event):
    """The gang cannot go on, for a reason other than a rank's error or exit.

    "launch" is a problem with the set-up, whose `reason` includes the remedy. "killed" means that a process was lost,
    and "vanished" that a Spark task was. "results" means that the ranks had finished, but their results were lost.
    """

    reason: str
    kind: Literal["launch", "failure", "cancelled", "killed", "vanished", "results"] = "failure"


@dataclass(frozen=True)
class Ended(Event):
    """The last event of an agent or a gang: its processes are gone."""
