"""What a kernel pickles for a detached process. Both must have the same code, which `code_version` tells."""

from __future__ import annotations

import functools
import hashlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...cell.namespace_diff import Outline
from ...cell.submission import Submission
from ...placement.spark.own_session import ClonedSession, OwnApplication
from ...runtime.protocol.control import Holdings
from ...runtime.protocol.messages import Ready
from ...runtime.protocol.plan import Plan
from ...runtime.system import processes
from ...runtime.system.pieced_files import StoredPiece
from ...settings import Settings
from ..trackers.handover import Trackers


@dataclass(frozen=True)
class Setup:
    """Where a new detached process is to run its jobs. A warm process's connection follows it, if there is one."""

    kernel_pid: int
    sys_path: list[str]
    placement: Any  # Without its session or DataFrames.
    session: ClonedSession | OwnApplication | None
    label: str  # Of the ranks that it keeps.
    warm: tuple[Ready, str] | None  # With the `host` of that process.


@dataclass(frozen=True)
class JobRequest:
    """One job for a detached process. Its payload's descriptors follow it."""

    number: int  # Its id in the kernel.
    submission: Submission  # Without its payload, context and diff.
    payload: tuple[int, int, dict[str, StoredPiece]]  # Its size, the bytes reused, and its pieces.
    outline: Outline | None
    settings: Settings
    trackers: Trackers
    cwd: str
    env: dict[str, str] = field(repr=False)
    kernel_folder: Path


@dataclass(frozen=True)
class RanksDescription:
    """What a kernel needs in order to take over detached ranks."""

    settings: Settings  # Without DataFrames.
    place: str
    plan: Plan
    has_run: bool
    environment: dict[str, str] = field(repr=False)  # Of their first kernel, when they started.
    holdings: list[Holdings]
    unfinished: list[str]  # The ids of the jobs that run or wait.


@functools.cache
def code_version() -> str:
    """Hash this package's source and Python's version."""
    digest = hashlib.sha256(repr(sys.version_info[:2]).encode())
    for file in sorted(processes.PACKAGE_FOLDER.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
