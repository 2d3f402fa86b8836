"""The folders on an executor into which `--pip` packages are unpacked. Nothing is installed into its Python.

A set of packages is unpacked once, and stays until it is evicted or Spark removes the executor's scratch folder. Each
user of a set holds a shared lock on its folder, so that none is evicted while it is in use.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shlex
import shutil
import site
import socket
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

from ..protocol.packages import PackageSet
from . import disk

LIBRARY, PROGRAMS = "site-packages", "bin"  # The two folders of a set.
PYTHON_SHEBANG = b"#!python\n"  # Starts a script that is to run on the executor's Python.
_ROOT = "stm-packages"


class OtherExecutor(OSError):
    """This executor is unlike the one for which the packages were chosen."""


class PackageFolder:
    """One session's folder for one set of packages."""

    def __init__(self, scratch: str, session_token: str, packages: PackageSet) -> None:
        self.packages = packages
        self.path = os.path.join(scratch, f"{_ROOT}-{session_token}", f"{packages.key}-{packages.unpacked_bytes}")
        self._lock: int | None = None

    def open(self) -> bool:
        """Keep the set from being evicted until `close`. Returns False if it is not unpacked."""
        self.close()
        with contextlib.suppress(FileNotFoundError):
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(self._lock), os.stat(self.path)):  # Unless it was evicted meanwhile.
                os.utime(self.path)
                return True
        return False

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def unpack(self, archive: Any) -> None:
        """Unpack the set from a file object, and open it."""

        def fill(draft: str) -> None:
            start = 0
            for size in self.packages.archive_sizes:
                archive.seek(start)
                with tarfile.open(fileobj=archive, mode="r|gz", bufsize=1 << 16) as package:
                    package.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)  # We packed it.
                    package.extractall(draft)
                start += size
            for script in Path(draft, PROGRAMS).glob("*"):
                _set_interpreter(script)

        self._make(fill)

    def link_from(self, other: str) -> None:
        """Make the set from hard links to another executor's, and open it."""
        self._make(functools.partial(shutil.copytree, other, copy_function=_link, dirs_exist_ok=True))

    def _make(self, fill: Callable[[str], object]) -> None:
        self._check_executor()
        root = disk.private_folder(os.path.dirname(self.path))
        with _locked(root):  # The executor's other tasks wait here, and then find it made.
            while not self.open():
                shutil.rmtree(draft := os.path.join(root, "draft"), ignore_errors=True)
                try:
                    disk.with_room(functools.partial(fill, draft))
                    os.rename(draft, self.path)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)

    def _check_executor(self) -> None:
        from . import installed

        found = {"the platform": sysconfig.get_platform()}
        found |= {name: installed.version_of(name) or "missing" for name in self.packages.relies_on}
        for name, expected in {"the platform": self.packages.platform, **self.packages.relies_on}.items():
            if found[name] != expected:
                raise OtherExecutor(
                    f"--pip chose packages for executors where {name} is {expected}, and on {socket.gethostname()} it "
                    f"is {found[name]}. Run the job again. If the executors differ, give them all the same Python."
                )


def _link(source: str, target: str) -> None:
    if "__pycache__" not in source:  # The other executor's ranks may be writing those.
        os.link(source, target)


def _set_interpreter(script: Path) -> None:
    with script.open("rb") as file:
        if file.read(len(PYTHON_SHEBANG)) != PYTHON_SHEBANG:
            return
        body = file.read()
    # Through the shell, since a shebang cannot have a path that is long or has spaces.
    start = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n' '''\n"
    script.write_bytes(os.fsencode(start) + body)


@contextlib.contextmanager
def _locked(folder: str | Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def held_in(scratch: str) -> Iterator[tuple[int, int, Path]]:
    """Yield the time of last use, the size and the folder of each set in an executor's scratch folder."""
    for path in Path(scratch).glob(f"{_ROOT}-*/*-*"):
        with contextlib.suppress(FileNotFoundError, ValueError):
            yield path.stat().st_ctime_ns, int(path.name.partition("-")[2]), path


def evict(path: Path) -> bool:
    """Remove a set's folder, unless it is in use. Returns whether it is gone."""
    with contextlib.suppress(OSError), _locked(path, fcntl.LOCK_NB):
        # Rename it first, so that nobody opens a half-removed set.
        shutil.rmtree(path.rename(path.with_name(f"evicted.{os.urandom(8).hex()}")))
    return not path.exists()


def add_to_environment(env: MutableMapping[str, str], folder: str) -> None:
    """Let the programs that start with this environment find a set's packages and scripts."""
    for name, entry in {"PYTHONPATH": os.path.join(folder, LIBRARY), "PATH": os.path.join(folder, PROGRAMS)}.items():
        if entry not in env.get(name, "").split(os.pathsep):
            env[name] = os.pathsep.join(filter(None, [entry, env.get(name)]))


@functools.cache
def activate(folder: str) -> None:
    """Put a set ahead of this process's installed packages, and behind the user's own modules."""
    library = os.path.join(folder, LIBRARY)
    if library not in sys.path:
        installed = (at for at, entry in enumerate(sys.path) if entry.endswith("-packages"))
        sys.path.insert(next(installed, len(sys.path)), library)
    site.addsitedir(library)  # For its .pth files.
    add_to_environment(os.environ, folder)
