"""Starts, identifies and signals our processes, and makes sure that no descendant outlives a job."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from . import disk, log

LINUX = sys.platform == "linux"
PACKAGE_FOLDER = Path(__file__).absolute().parents[2]
# On an executor the package is a zip in the temporary folder, from which some modules are imported only hours later.
_ARCHIVE = PACKAGE_FOLDER.parent.read_bytes() if PACKAGE_FOLDER.parent.is_file() else b""
UNSAFE_TO_FORK = 3  # The exit code of a warm process that has found that it cannot fork safely.
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MADV_HUGEPAGE = 14
_HUGE_PAGES_FROM = 4 << 20
_TIDY_UP_SECONDS = 0.2
_libc = ctypes.CDLL(None)


def command(module: str, *arguments: object, package: str = "runtime") -> list[str]:
    """Return the command that runs `main` of one of our modules in a new interpreter, from this copy of them."""
    # Take the working folder off sys.path, where a user's `random.py` would shadow the real one.
    boot = (
        "import sys; sys.path[:1] = [sys.argv[1]] + [entry for entry in sys.path[:1] if entry]; "
        "import spark_torch_magic, cloudpickle; del sys.path[0]; "
        f"from spark_torch_magic.{package}.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-u", "-c", boot, str(PACKAGE_FOLDER.parent), *map(str, arguments)]


def run_from_copy(copy: Path) -> None:
    """From now on, import our modules and start our programs from this copy, which no upgrade changes."""
    global PACKAGE_FOLDER
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == PACKAGE_FOLDER.name and hasattr(module, "__path__"):
            module.__path__ = [str(copy.parent.joinpath(*name.split(".")))]
    PACKAGE_FOLDER = copy


def fork(child: Callable[[], object]) -> int:
    """Run `child` in a fork that never returns into the caller's stack."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        child()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def inherit_only(descriptors: list[int]) -> None:
    """Let the next `exec` keep only these descriptors and the standard streams. Received ones would all be kept."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The descriptor that `listdir` used is closed by now.
            os.set_inheritable(descriptor, descriptor <= 2 or descriptor in descriptors)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even if it is stuck in native code."""
    if LINUX:
        _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def set_process_name(role: str) -> None:
    """Name this process for `top` and `ps`, where forks share a command line."""
    if LINUX:
        _libc.prctl(_PR_SET_NAME, f"stm-{role}".encode(), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, such as daemons, so that `end_descendants` finds them."""
    if LINUX:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages for memory that is about to be filled. Small pages' faults cost more than the copy."""
    if LINUX and size >= _HUGE_PAGES_FROM:
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), _MADV_HUGEPAGE)


def flush_native_streams() -> None:
    _libc.fflush(None)


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def parent_of(pid: int) -> int:
    return int(fields[1]) if (fields := stat_fields(pid)) else 0


def identity(pid: int | str) -> str:
    """Return a process's pid and start time, which unlike a pid alone are never reused. Empty if it has ended."""
    fields = stat_fields(pid)
    return f"{pid}-{int(fields[19])}" if fields and fields[0] != b"Z" else ""


def started_at() -> float:
    """When this process began, in seconds since the epoch. 0 where the system does not say."""
    if not (fields := stat_fields("self")):
        return 0.0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + int(fields[19]) / os.sysconf("SC_CLK_TCK")


def is_running(known: str) -> bool:
    """Whether the process with this `identity` is still running."""
    return bool(known) and identity(known.partition("-")[0]) == known


def _parents() -> dict[int, int]:
    if LINUX:
        pids = filter(str.isdigit, os.listdir("/proc"))
        return {int(pid): int(fields[1]) for pid in pids if (fields := stat_fields(pid))}
    table = subprocess.run(["ps", "-axo", "pid=,ppid="], capture_output=True, text=True).stdout
    return {int(pid): int(parent) for pid, parent in map(str.split, table.splitlines())}


def descendants(root: int | None = None) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents().items():
        children.setdefault(parent, []).append(pid)
    found = children.pop(root or os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def send_signal(pids: list[int], number: int) -> None:
    for pid in filter(None, pids):  # 0 stands for a rank that has not started. To `kill` it means our whole group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def reap(*, continue_stopped: bool = False) -> tuple[dict[int, int], bool]:
    """Return the exit codes of children that have ended, and whether any child remains."""
    codes: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG | (os.WUNTRACED if continue_stopped else 0))
        except ChildProcessError:
            return codes, False
        if not pid:
            return codes, True
        if os.WIFSTOPPED(status):
            send_signal([pid], signal.SIGCONT)
        else:
            codes[pid] = os.waitstatus_to_exitcode(status)


def resume_warm_processes(host: str) -> None:
    """Undo a SIGSTOP of the warm processes that were started for `host`, and of their spare agents."""
    for pid in _parents():
        with contextlib.suppress(OSError):
            if stat_fields(pid)[:1] == [b"T"] and f"\0{host}\0".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                name = Path(f"/proc/{pid}/comm").read_text()
                if name.startswith(("python", "stm-")) and not name.startswith("stm-rank"):
                    os.kill(pid, signal.SIGCONT)


def end_descendants(timeout: float = 10.0) -> None:
    """Send all descendants SIGTERM, and a moment later SIGKILL, until none is left or `timeout` has passed."""
    if not reap()[1]:
        return
    start = time.monotonic()
    send_signal(descendants(), signal.SIGTERM)
    while reap()[1] and (waited := time.monotonic() - start) < timeout:
        if waited > _TIDY_UP_SECONDS:
            send_signal(descendants(), signal.SIGKILL)
        time.sleep(0.005)


def restore_archive() -> None:
    """Write the zip that this package runs from again, if the temporary folder has been emptied."""
    if _ARCHIVE and not (path := PACKAGE_FOLDER.parent).exists():
        with log.ignoring(OSError, doing="restoring the runtime's zip"):
            (draft := Path(disk.private_folder(str(path.parent)), str(os.getpid()))).write_bytes(_ARCHIVE)
            draft.replace(path)


class _ArchiveRestorer:
    """An import hook that finds no module, and only restores the zip before one of ours is imported from it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(("spark_torch_magic.", "cloudpickle.")):
            restore_archive()


if _ARCHIVE:
    sys.meta_path.insert(0, _ArchiveRestorer)
