"""Declares each setting of a job. Its flag, `%config` trait, keyword and line of the reference all come from here."""

from __future__ import annotations

import keyword
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from .errors import LaunchError
from .paths import local_path, path_or_url
from .pip_option import read_requirements
from .rank_range import RankRange, parse_range
from .runtime.protocol.messages import CheckpointPolicy
from .runtime.system.storage import is_url, locate

GIB = 1 << 30
MAX_NAME_CHARACTERS = 200
KEPT_GRACE = 10.0
# Two threads of torch's NCCL back end can end a process. The watchdog does when a peer has aborted. The heartbeat
# monitor does 8 minutes after a collective has timed out, whatever the first variable says.
_KEPT_RANKS_ENV = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_LONGEST_POLL = 24 * 24 * 3600.0  # The system's calls take their timeout as a 32-bit number of milliseconds.


@dataclass(frozen=True)
class Option:
    """How one setting is given and checked."""

    kind: Literal[
        "switch", "count", "ranks", "bytes", "duration", "text", "choice", "folder", "paths", "packages", "env"
    ]
    text: str  # In Markdown, with links into the manual.
    # Its spellings on the magic's line, then its value's name. A switch may have a second flag, which means False.
    usage: str = ""
    least: int = 0  # Of a number. For a duration, 1 means longer than 0 s.
    choices: tuple[str, ...] = ()
    is_fixed: bool = False  # Kept ranks cannot change it once they have started.

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]


def _setting(default: Any, *declaration: Any, **details: Any) -> Any:
    metadata = {"option": Option(*declaration, **details)}
    if isinstance(default, dict):
        return field(default_factory=dict, repr=False, metadata=metadata)  # Its values may be secrets.
    return field(default=default, metadata=metadata)


def _choice(choices: str, text: str, flag: str, *, is_fixed: bool = True) -> Any:
    """Declare a setting that is one of these words, by default the first."""
    words = tuple(choices.split())
    return _setting(words[0], "choice", text, f"{flag} {'|'.join(words)}", choices=words, is_fixed=is_fixed)


def describe_count(least: int) -> str:
    return "a positive whole number" if least == 1 else f"a whole number, {least} or more"


@dataclass(frozen=True)
class Settings:
    """A job's options and limits. Times are in seconds, bad values raise ValueError, and URLs LaunchError."""

    num_processes: int | RankRange | None = _setting(  # noqa: RUF009
        None,
        "ranks",
        "The number of ranks. Default: one for each visible GPU, else 2. "
        "More ranks than GPUs [share them](gpus.md#sharing-a-gpu). "
        "With `MIN:MAX`, each attempt takes [as many as there is room for](spark.md#a-range-of-ranks).",
        "-n --num-processes --num_processes N",
        least=1,
        is_fixed=True,
    )
    on_spark: bool = _setting(
        False,
        "switch",
        "Run in [Spark tasks](spark.md), or on this machine, which is the default.",
        "--spark --local",
        is_fixed=True,
    )
    use_gpu: bool | None = _setting(
        None,
        "switch",
        "Run on GPUs, or on CPUs, whose cores the ranks share out. Default: GPUs if there are any.",
        "--gpu --cpu",
        is_fixed=True,
    )
    gpus_per_task: int | None = _setting(
        None,
        "count",
        "[GPUs](spark.md#tasks-and-gpus) for each of this job's Spark tasks.",
        "--gpus-per-task N",
        is_fixed=True,
    )
    cpus_per_task: int | None = _setting(
        None, "count", "Cores for each of this job's Spark tasks.", "--cpus-per-task N", least=1, is_fixed=True
    )
    timeout: float | None = _setting(
        None,
        "duration",
        "Cancel the job this long after the cell starts: `90`, `90s`, `10m`, `1.5h`.",
        "--timeout T",
        least=1,
    )
    grace: float = _setting(
        3.0,
        "duration",
        "Time between SIGTERM and SIGKILL. Default: 3 s, or 10 s for kept ranks to stop their cell.",
        "--grace T",
    )
    env: Mapping[str, str] = _setting(
        {},
        "env",
        "Set or forward an environment variable. Repeatable. Values reach no script, command line or message.",
        "--env NAME[=VALUE]",
        is_fixed=True,
    )
    files: tuple[str, ...] = _setting(
        (),
        "paths",
        "Copy a file or folder into each Spark task's working folder. Repeatable.",
        "--files PATH",
        is_fixed=True,
    )
    pip: tuple[str, ...] = _setting(
        (),
        "packages",
        "[Give executors](packages.md) a package, or with `auto` all that the job imports and they lack. Repeatable.",
        "--pip REQUIREMENT",
    )
    backend: str | None = _setting(
        None,
        "text",
        "The process group's backend. Default: [NCCL for GPU tensors](gpus.md#the-process-group), gloo for others. "
        "With `none`, no group is made.",
        "--backend B",
        is_fixed=True,
    )
    display: str = _choice(
        "auto widgets text",
        "How output is shown. Default: [widgets](view.md) in a browser, else text with rank prefixes.",
        "--display",
        is_fixed=False,
    )
    link: str = _choice("auto direct spark none", "The [route](network.md) for live output from executors.", "--link")
    framework: str = _choice(
        "torch tensorflow", "The [framework](frameworks.md) that a cell trains with.", "--framework"
    )
    launcher: str = _choice(
        "builtin torchrun", "[What starts](options.md#the-real-torchrun) each node's ranks.", "--launcher"
    )
    cold: bool = _setting(
        False,
        "switch",
        "Start fresh interpreters, not [warm ones](performance.md#warm-launch).",
        "--cold",
        is_fixed=True,
    )
    seed: int | None = _setting(
        None, "count", "Seed `random`, numpy and torch (or TensorFlow) on every rank. From 0 to 2**32 - 1.", "--seed N"
    )
    restarts: int = _setting(
        0, "count", "[Relaunch](long-runs.md#restarts) all ranks up to N times after a failure.", "--restarts N"
    )
    checkpoint_dir: str | None = _setting(
        None,
        "folder",
        "Where [checkpoints](long-runs.md#checkpoints) are stored: a folder on the notebook's machine, or a URL.",
        "--checkpoint-dir DIR",
    )
    minimize: str | None = _setting(
        None,
        "text",
        "The reported metric whose lowest value makes a checkpoint, or a trial, the best.",
        "--minimize NAME",
    )
    maximize: str | None = _setting(None, "text", "Like `--minimize`, for the highest value.", "--maximize NAME")
    name: str | None = _setting(
        None,
        "text",
        "A [label](sweeps.md#comparing-single-jobs) for the job, of at most 200 characters.",
        "--name TEXT",
    )
    log_dir: str | None = _setting(
        None,
        "folder",
        "Write [logs, metrics and status](long-runs.md#files-that-outlive-the-kernel) there as the job runs.",
        "--log-dir DIR",
    )
    profile: bool = _setting(
        False, "switch", "[Profile](checks.md#where-the-time-goes) the whole job, and show it at the end.", "--profile"
    )
    detach: bool = _setting(
        False,
        "switch",
        "The job, or with `--on` the ranks, [outlive the kernel](detached.md). `%torch_attach` gets it back.",
        "--detach",
        is_fixed=True,
    )
    data: Mapping[str, Any] = field(default_factory=dict, repr=False)  # Spark DataFrames by name.
    out_table: Mapping[str, str] = field(default_factory=dict)  # As `read_tables` gives them.
    tables_session: Any = field(default=None, repr=False)  # The SparkSession for those, if not the active one.

    checks: bool = _setting(
        True, "switch", "[Watch](checks.md) for deadlocks, unequal replicas, repeated data and stragglers."
    )
    track_reports: bool = _setting(
        True, "switch", "Send `report`'s values to the open [MLflow or W&B run](tracking.md)."
    )
    max_local_ranks: int = _setting(256, "count", "More ranks on one machine are refused.", least=1)
    max_variable_bytes: int = _setting(16 * GIB, "bytes", "A larger variable is refused.", least=1)
    max_log_bytes: int = _setting(
        GIB, "bytes", "Past this, or when the disk is short, a rank's log keeps its start and its last 64 KiB.", least=1
    )
    max_history_bytes: int = _setting(
        GIB, "bytes", "What [ended jobs' folders](view.md#jobs-folders) may take on disk."
    )
    max_debug_bytes: int = _setting(
        256 << 20,
        "bytes",
        "How much of a failed rank's variables is copied for [`%debug`](debugging.md), or 0 for none.",
    )
    max_cache_bytes: int = _setting(
        8 * GIB, "bytes", "What the kernel and each executor [keep for reruns](performance.md#nothing-is-sent-twice)."
    )
    keep_checkpoints: int = _setting(3, "count", "How many of the newest checkpoints are kept.", least=1)
    startup_timeout: float = _setting(
        300.0,
        "duration",
        "A job fails if it has not started by then. Loading data and your other jobs do not count.",
        least=1,
    )
    silence_timeout: float = _setting(
        60.0, "duration", "After this long without output, the panel says where the ranks are.", least=1
    )
    warm_idle_timeout: float = _setting(3600.0, "duration", "An unused warm process exits after this.", least=1)
    kept_idle_timeout: float = _setting(
        3600.0, "duration", "Kept ranks that have run nothing for this long end.", least=1
    )

    def for_kept_ranks(self, *, is_grace_given: bool) -> Settings:
        """Return these settings as kept ranks need them: no restarts, and longer to stop, since a kill loses state."""
        grace = self.grace if is_grace_given or self.grace != Settings.grace else KEPT_GRACE
        return replace(self, restarts=0, grace=grace, env={**_KEPT_RANKS_ENV, **self.env})

    @property
    def warm_for(self) -> float | None:
        """How long an unused warm process lives, or None if this job starts cold."""
        is_cold = self.cold or self.framework != "torch" or self.launcher == "torchrun"
        return None if is_cold else self.warm_idle_timeout

    @property
    def resource_flags(self) -> str:
        """The flags that ask Spark for other resources than the session's defaults, as they would be typed."""
        given = {"--gpus-per-task": self.gpus_per_task, "--cpus-per-task": self.cpus_per_task}
        return " ".join(f"{flag} {count}" for flag, count in given.items() if count is not None)

    @property
    def checkpoint_policy(self) -> CheckpointPolicy | None:
        if not (given := self.checkpoint_dir):
            return None
        metric = self.minimize or self.maximize or ""
        return CheckpointPolicy(given, locate(given), self.keep_checkpoints, metric, bool(self.maximize))

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if (value := getattr(self, name)) is not None or option.choices:
                object.__setattr__(self, name, _checked(name, option, value))
        if self.launcher == "torchrun" and self.framework != "torch":
            raise ValueError("torchrun cannot start TensorFlow workers. Use the builtin launcher.")
        if self.minimize and self.maximize:
            raise ValueError("One metric chooses the best checkpoint or trial. Give minimize or maximize, not both.")
        if self.gpus_per_task is not None and self.use_gpu is not None and bool(self.gpus_per_task) != self.use_gpu:
            raise ValueError(
                f"gpus_per_task={self.gpus_per_task} contradicts use_gpu={self.use_gpu}. Keep one of them."
            )
        if self.name is not None and not (isinstance(self.name, str) and len(self.name) <= MAX_NAME_CHARACTERS):
            raise ValueError(f"name must be text of at most {MAX_NAME_CHARACTERS} characters.")
        if self.seed is not None and self.seed >= 1 << 32:
            raise ValueError(f"seed must be below 2**32, which is numpy's limit, not {self.seed}.")
        others = [self.checkpoint_dir, self.log_dir, *self.out_table.values()]
        for name, place in self.out_table.items():
            if place and sum(f"{locate(each)}/".startswith(f"{locate(place)}/") for each in others if each) > 1:
                raise LaunchError(
                    f"--out-table {name}: {place} would also hold checkpoints, logs or another table. Give the table "
                    "a folder of its own."
                )
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError("An env name cannot be empty or hold '=', nor can a name or value hold NUL.")
            if re.search("[\ud800-\udc7f\udd00-\udfff]", name + value):
                raise ValueError("An env name or value holds half of a surrogate pair, which is no text. Retype it.")


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings) if each.metadata}


def _checked(name: str, option: Option, value: Any) -> Any:
    """Check one setting's value, and return it as it is used: a file:// URL as a path, and a huge wait cut short."""
    match option.kind:
        case "ranks" if isinstance(value, RankRange):
            pass
        case "ranks" if isinstance(value, str) and ":" in value:
            return parse_range(value)
        case "count" | "ranks" | "bytes" if not (hasattr(value, "__index__") and value >= option.least):
            raise ValueError(f"{name} must be {describe_count(option.least)}, not {value!r}.")
        case "duration" if option.least and value <= 0:
            raise ValueError(f"{name} must be longer than 0 s.")
        case "duration" if name not in ("timeout", "kept_idle_timeout"):  # Those would end training too early.
            return min(value, _LONGEST_POLL)
        case "choice" if value not in option.choices:
            raise ValueError(f"{name} must be one of {', '.join(option.choices)}, not {value!r}.")
        case "folder" if value:
            return path_or_url(value, option.flags[0])
        case "packages":
            return read_requirements(value)
        case "paths":
            return tuple(local_path(each, option.flags[0]) for each in value)
    return value


def read_tables(given: Mapping[str, Any] | Iterable[str] | str) -> dict[str, str]:
    """Read words like NAME or NAME=URL, or a mapping. Each name gets its folder or URL, or "" if it has none."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(given, Mapping):
        pairs = given.items()
    else:
        words = (word.partition("=") for word in ([given] if isinstance(given, str) else given))
        pairs = ((name, place if equals else None) for name, equals, place in words)
    tables: dict[str, str] = {}
    for typed, place in pairs:
        name = unicodedata.normalize("NFKC", str(typed))
        if not name.isidentifier() or keyword.iskeyword(name):  # It is not shown, since a URL may hold a secret.
            raise LaunchError("--out-table starts with one variable's name: --out-table NAME or --out-table NAME=URL.")
        if name in tables:
            raise LaunchError(f"--out-table {name} is given twice. Keep one of them.")
        if place is not None and not (place := os.fspath(place)).strip():
            raise LaunchError(f"--out-table {name} has an empty URL. Give a folder or a URL, or only the name.")
        tables[name] = checked = path_or_url(place, "--out-table") if place else ""
        if is_url(checked):  # Spark's drivers tell s3a: from s3:.
            tables[name] = f"{str(place).strip().partition(':')[0].lower()}:{checked.partition(':')[2]}"
    return tables


def plain_text(markdown: str) -> str:
    """Drop the links and backquotes from an option's text."""
    return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", markdown).replace("`", "")
