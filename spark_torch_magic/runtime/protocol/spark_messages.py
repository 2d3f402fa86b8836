"""The configuration of a Spark task, and the messages that it exchanges with the kernel before ranks get a task."""

from __future__ import annotations

from dataclasses import dataclass, field

from .frame_spec import FrameSpec
from .messages import Run, file_name
from .plan import Plan

# Each task has two input files, named with `messages.file_name`: its pickled variables, and an archive.
PAYLOAD_INPUT = "payload.bin"
FILES_INPUT = "files.tar"
PACKAGES_INPUT = "packages.bin"  # A third, with `--pip`.
# The folders in the archive of files: the user's modules, and `--files`.
MODULES_FOLDER = "modules"
WORK_FOLDER = "work"


def piece_path(task: int, name: str = "") -> str:
    """The path in the gang's folder of a piece of a task's input files. With no name, the folder of all its pieces."""
    return file_name(task, f"pieces/{name}")


@dataclass(frozen=True)
class Endpoint:
    """An address at which Spark tasks can reach the kernel, directly or through the relay."""

    route: str
    host: str
    port: int


@dataclass(frozen=True)
class Keys:
    """The TLS certificate and private key, as PEM, that both ends of all of one stage's connections use."""

    certificate: bytes
    private: bytes = field(repr=False)


@dataclass(frozen=True)
class SparkTaskConfig:
    """All that a Spark task needs in order to start.

    It travels in the task's closure, so Spark's own channels are all that ever carry the secrets.
    """

    first: Run  # The gang's first task. Later ones come over the live link.
    plan: Plan
    attempt: int
    run_id: str
    keys: Keys
    env: dict[str, str] = field(repr=False)
    grace: float
    warm_for: float | None  # The warm process's idle timeout. None for a cold job.
    startup_timeout: float
    endpoints: tuple[Endpoint, ...]  # To be tried in order.
    files: dict[str, bytes] = field(
        repr=False
    )  # The first task's input files by name, or none if they must be fetched.
    notebook_folder: tuple[str, int]  # Its path and inode.
    driver_host: str
    on_one_machine: bool
    # A Connect server does not cancel the job of a client that died, so tasks must notice themselves.
    watch_kernel: bool
    data_specs: tuple[FrameSpec, ...]
    session_token: str  # Names this SparkSession's folder in the executors' caches.
    max_cache_bytes: int
    is_logged: bool  # The kernel wants our debug log.
    sets_omp_threads: bool  # The user set spark.executorEnv.OMP_NUM_THREADS.


@dataclass(frozen=True)
class Hello:
    """A Spark task's address, ports and GPUs, which every other task needs before ranks can start."""

    node: int
    host: str
    machine: str  # Tells containers with one host name apart.
    address: str
    store_port: int
    peer_port: int
    rank_ports: tuple[int, ...]
    route: str  # By which it has connected to the kernel, or "none".
    gpu_addresses: tuple[str, ...]  # As Spark names them.
    visible_devices: str | None  # The task's CUDA_VISIBLE_DEVICES.
    installed_gpus: tuple[str, ...]
    problem: str = ""  # Why this task has no address or ports.


@dataclass(frozen=True)
class AllHellos:
    """Every Spark task's `Hello`, from the kernel. None if some have no link, so all must use Spark's `allGather`."""

    hellos: tuple[Hello, ...] | None


@dataclass(frozen=True)
class WantFiles:
    """A Spark task asks for the input files or pieces of a task that it lacks, by their paths in its folder."""

    task: int
    paths: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True)
class FilesSent:
    """Follows the files that `WantFiles` asked for, so they have all arrived."""


@dataclass(frozen=True)
class Fetching:
    """Some Spark task lacks pieces of this task, so none will run it before `AllFetched`."""

    task: int


@dataclass(frozen=True)
class AllFetched:
    """Every Spark task has its inputs. Until the kernel says so, it can replace the stage with no code having run."""
