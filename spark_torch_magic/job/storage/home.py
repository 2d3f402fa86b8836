"""`SPARK_TORCH_MAGIC_HOME`: the folder that has a subfolder for each kernel, with that kernel's jobs in it.

    HOME/jobs/KERNEL/lock         locked for as long as the kernel lives
                     socket       where it takes requests about its jobs
                     temporary    a line for each temporary folder that only this kernel would remove
                     N/           job N

A detached process has such a folder too. The home may be on a slow disk, so no job's thread waits for it.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import TypeVar

from ...runtime.system import disk, log
from ..poller import Poller

Found = TypeVar("Found")
CODE_FOLDER = "code"  # A detached process's copy of this package.
UNFETCHED_FILE = "unfetched"  # In the folder of a detached job, until it has no results that nobody has loaded.
PROCESS_FILE = "detached.json"
RESULTS_FILE = "results.json"
_SLOW_SECONDS = 2.0
_KERNEL_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")  # The user may have other things in a folder called `jobs`.
_TEMPORARY_NAME = re.compile(r"(spark_torch_magic|stm)-[\w-]+")
_CHOOSE_ANOTHER = "Jobs run as ever. To keep their folders elsewhere, set SPARK_TORCH_MAGIC_HOME."
poller = Poller("job folders")
on_open: list[Callable[[Path], None]] = []  # Each is called with this process's folder, whenever that is made.


class Home:
    """This process's part of one home."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / "jobs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        self.device: int | None = None  # Of its file system, once it has been opened.
        self.inherited: list[tuple[Path, int]] = []  # Dead kernels' job folders with their sizes, oldest first.
        self.is_locked = False
        self._lock_file: FileIO | None = None
        self._problem = ""
        self._has_told = False
        self._opening = threading.Lock()

    def open(self) -> None:
        """Make this kernel's folder unless it is there, and clean up after dead kernels."""
        with self._opening:
            if not (self.path / "lock").exists():
                self._open()

    def _open(self) -> None:
        disk.private_folder(str(self.root / "jobs"))
        disk.private_folder(str(self.path))
        lock_file = FileIO(self.path / ".lock", "w")
        with log.ignoring(OSError, doing="locking the home"):  # Without locks, no kernel is ever taken for dead.
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_locked = True
        (self.path / ".lock").rename(self.path / "lock")  # Only now, or another kernel could find it unlocked.
        self._lock_file, self.device = lock_file, self.path.stat().st_dev
        for listener in on_open:
            listener(self.path)
        found: list[tuple[float, Path, int]] = []
        for kernel in self.kernels():
            with log.ignoring(OSError, ValueError, doing=f"cleaning up {kernel}"):  # Another kernel may be at it too.
                found += _clean_up(kernel) if kernel != self.path and has_died(kernel) else ()
        self.inherited = [(folder, size) for _, folder, size in sorted(found)]

    def kernels(self) -> list[Path]:
        """List the folders of all of this user's kernels and detached processes, living or not."""
        with contextlib.suppress(OSError):
            if (jobs := self.path.parent).stat().st_uid == os.geteuid():
                return sorted(each for each in jobs.iterdir() if _KERNEL_NAME.fullmatch(each.name))
        return []

    def note_temporary(self, folder: str) -> None:
        """Have the next kernel on this machine remove a temporary folder, should this one die first."""

        def append() -> None:
            self.open()
            with (self.path / "temporary").open("a") as file:
                print(json.dumps([socket.gethostname(), folder]), file=file)

        poller.add(append)

    def report(self, error: OSError) -> None:
        self._problem = f"Jobs' folders cannot be written in {self.root} ({error.strerror}). {_CHOOSE_ANOTHER}"

    def take_notice(self) -> str:
        """Return a notice if the home is unwritable or slow. A kernel gets only one."""
        if not self._problem and poller.seconds_in_call > _SLOW_SECONDS:
            self._problem = f"{self.root} is slow, so jobs' folders there lag behind. {_CHOOSE_ANOTHER}"
        notice = "" if self._has_told else self._problem
        self._has_told = self._has_told or bool(notice)
        return notice


def current() -> Home:
    """Return the home that the environment names now."""
    state_folder = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    given = os.environ.get("SPARK_TORCH_MAGIC_HOME") or os.path.join(state_folder, "spark_torch_magic")
    root = Path(os.path.abspath(os.path.expanduser(given)))
    return _homes.setdefault(root, Home(root))


def key_of(kernel: Path) -> str:
    """The random part of a kernel folder's name, with which the ids of its jobs begin."""
    return kernel.name.rpartition("-")[2]


def address_of(job: Path) -> str:
    """The id by which other kernels and the command line know the job in this folder."""
    return f"{key_of(job.parent)}-{job.name}"


def unless_slow(look: Callable[[], list[Found]]) -> list[Found]:
    """Return what `look` finds in the home, or nothing if the home is too slow for a caller that can do without."""
    found: list[Found] = []
    if poller.seconds_in_call < _SLOW_SECONDS:
        thread = threading.Thread(target=lambda: found.extend(look()), name="home", daemon=True)
        thread.start()
        thread.join(_SLOW_SECONDS)
    return found.copy()


def has_unfetched_results(job: Path) -> bool:
    return (job / UNFETCHED_FILE).exists() and (job / RESULTS_FILE).exists()


def has_died(kernel: Path) -> bool:
    """Whether the process that wrote this kernel's folder is known to be gone."""
    with contextlib.suppress(OSError), (kernel / "lock").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _clean_up(kernel: Path) -> list[tuple[float, Path, int]]:
    """Remove a dead kernel's temporary files. Returns the time, path and size of each job folder that may go."""
    shutil.rmtree(kernel / CODE_FOLDER, ignore_errors=True)
    if (listing := kernel / "temporary").exists():
        noted = [json.loads(line) for line in listing.read_text().split("\n")[:-1]]
        if all(host == socket.gethostname() for host, _ in noted):
            for _, folder in noted:
                if _TEMPORARY_NAME.fullmatch(os.path.basename(folder)):
                    shutil.rmtree(folder, ignore_errors=True)
            listing.unlink()
    folders = []
    for folder in (each for each in kernel.iterdir() if each.name.isdecimal()):
        if (draft := folder / ".status.json").exists():
            draft.unlink()
        files = [file.stat() for file in folder.iterdir()]
        folders.append((max((each.st_mtime for each in files), default=0), folder, sum(each.st_size for each in files)))
    if not folders:
        shutil.rmtree(kernel)
    return [each for each in folders if not has_unfetched_results(each[1])]


_homes: dict[Path, Home] = {}
os.register_at_fork(after_in_child=_homes.clear)  # That closes the child's copy of each lock.
