"""Turns a job's `--pip` into an archive of packages. The last few are kept, so a rerun costs only a look-up."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import IO, Any

from packaging.requirements import Requirement

from ...errors import JobCancelled, LaunchError
from ...pip_option import AUTO
from ...runtime.protocol.packages import ExecutorPython, PackageSet
from ...runtime.system import all_cores
from ...runtime.system.sizes import format_size
from ...settings import Settings
from ..cache.outgoing import OutgoingFile, content_hash
from . import archive, notebook_packages, wheels
from .notebook_packages import NotebookPackages
from .resolver import Conflict, Resolver, is_executors_own

_MOST_KEPT = 4
_PACKED_AT_ONCE = 16  # Each has an open file.
_MOST_NAMES_LISTED = 12
_LOCK_CHECK_SECONDS = 0.05
_lock = threading.Lock()
_kept: dict[Any, Gathered] = {}  # The most recently used comes last.


@dataclass(eq=False)
class Gathered:
    """The packages for a job. It has no `packages` or `file` if the executors lack nothing."""

    versions: dict[str, str] = field(default_factory=dict)
    editable_modules: dict[str, str] = field(default_factory=dict)  # The file of each top-level module.
    notices: list[str] = field(default_factory=list)
    packages: PackageSet | None = None
    file: OutgoingFile | None = None

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()

    @property
    def summary(self) -> str:
        listed = [f"{name} {version}" for name, version in self.versions.items()]
        more = f" and {len(listed) - _MOST_NAMES_LISTED:,} more" if len(listed) > _MOST_NAMES_LISTED else ""
        size = format_size(self.file.size if self.file else 0)
        return f"--pip gives the executors {', '.join(listed[:_MOST_NAMES_LISTED])}{more} ({size})."


@contextlib.contextmanager
def one_at_a_time(cancel: threading.Event) -> Iterator[None]:
    """Hold this while gathering, so that a sweep's trials do the work once."""
    while not _lock.acquire(timeout=_LOCK_CHECK_SECONDS):
        if cancel.is_set():
            raise JobCancelled("Gathering packages was cancelled.")
    try:
        yield
    finally:
        _lock.release()


def gather(
    words: Sequence[str],
    imported: Mapping[str, bool],
    search_path: Sequence[str],
    executors: ExecutorPython,
    settings: Settings,
    cancel: threading.Event,
    *,
    are_running: bool = False,
) -> Gathered:
    """Gather what the executors lack, or raise LaunchError.

    `imported` has the job's top-level modules, each with whether it is imported whatever happens.
    """
    notebook = notebook_packages.current(search_path)
    notebook.check(words, is_local=False)
    wanted = dict(_lacking(imported, notebook, executors)) if AUTO in words else {}
    wanted |= dict.fromkeys(map(str, notebook.read(words)), True)
    theirs = executors.platform, executors.glibc, tuple(executors.versions.items()), executors.gained
    key = tuple(sorted(wanted.items())), notebook, theirs, are_running
    found = _kept.pop(key, None)
    if found is None or not (found.file is None or found.file.is_intact):
        with tempfile.TemporaryDirectory(prefix="stm-wheels-") as scratch:
            fetch = functools.cache(lambda requirement: wheels.fetch(requirement, executors, scratch, cancel))
            resolver, notices = _resolve(wanted, lambda: Resolver(notebook, executors, fetch, are_running=are_running))
            found = _pack(resolver, executors, settings, cancel)
        found.notices = notices
        if absent := ", ".join(name for name in found.versions if name not in notebook.versions):
            found.notices.append(
                f"The notebook has no {absent}, so no object from there can come back. If you want one, cancel and "
                "%pip install that first."
            )
    _kept[key] = found
    while len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return found


def asked_for(words: Sequence[str], modules: Collection[str]) -> list[str]:
    """List what `--pip` asks for, as far as that is known without asking an executor."""
    notebook = notebook_packages.current()
    imported = (name for each in modules for name in notebook.providers_of(each) if not _is_provided(name))
    return sorted({*map(str, notebook.read(words)), *(imported if AUTO in words else ())})


def _is_provided(name: str) -> bool:
    return is_executors_own(name) or name == "cloudpickle"  # The runtime has a copy.


def _lacking(
    imported: Mapping[str, bool], notebook: NotebookPackages, executors: ExecutorPython
) -> Iterator[tuple[str, bool]]:
    """Yield the packages that `--pip auto` asks for, each with whether the job cannot do without it."""
    for module, is_required in sorted(imported.items(), key=lambda pair: pair[1]):
        for name in notebook.providers_of(module):
            theirs = executors.versions.get(name)
            has_other_build = theirs is None and module in executors.modules  # Such as tensorflow-cpu.
            if theirs != notebook.versions[name] and not has_other_build and not _is_provided(name):
                yield name, is_required and theirs is None


def _resolve(wanted: Mapping[str, bool], make_resolver: Callable[[], Resolver]) -> tuple[Resolver, list[str]]:
    """Resolve the requirements. One that the job can do without is left out if it conflicts, with a notice."""
    left_out: dict[str, str] = {}
    while True:
        resolver = make_resolver()
        for text in sorted(wanted.keys() - left_out.keys(), key=lambda each: (not wanted[each], each)):
            try:
                resolver.add(Requirement(text))
            except Conflict as conflict:
                if wanted[text]:
                    raise LaunchError(str(conflict)) from None
                left_out[text] = f"The executors do not get the notebook's {text}. {conflict}"
                break
        else:
            return resolver, list(left_out.values())


def _pack(resolver: Resolver, executors: ExecutorPython, settings: Settings, cancel: threading.Event) -> Gathered:
    chosen = dict(sorted(resolver.chosen.items()))
    gathered = Gathered({name: each.version for name, each in chosen.items()}, dict(_editable_modules(chosen.values())))
    if not chosen:
        return gathered
    gathered.file = file = OutgoingFile(settings)
    relies_on = {name: version for name, version in resolver.relies_on.items() if name not in executors.gained}
    sizes, digests = [], [repr(sorted(relies_on.items()))]

    def compress(job: tuple[metadata.Distribution, IO[bytes]]) -> int:
        if cancel.is_set():
            raise JobCancelled("Gathering packages was cancelled.")
        return archive.write(*job)

    unpacked, packages, step = 0, list(chosen.values()), _PACKED_AT_ONCE
    for some in (packages[at : at + step] for at in range(0, len(packages), step)):
        with contextlib.ExitStack() as stack:
            parts = [stack.enter_context(tempfile.TemporaryFile()) for _ in some]
            unpacked += sum(all_cores.map_over(compress, list(zip(some, parts, strict=True))))
            for part in parts:
                sizes.append(part.tell())
                part.seek(0)
                while data := part.read(all_cores.PIECE_BYTES):
                    file.write(data)
                    digests.append(content_hash(data))
                file.cut()  # So that another set with this package has the same pieces of it.
    file.flush()
    pieces = {piece.name: piece.size for piece in file.pieces.values()}
    key = content_hash("".join(digests).encode())
    gathered.packages = PackageSet(key, unpacked, tuple(sizes), executors.platform, relies_on, pieces)
    return gathered


def _editable_modules(chosen: Collection[metadata.Distribution]) -> Iterator[tuple[str, str]]:
    for distribution in chosen:
        if project := notebook_packages.editable_project(distribution):
            for module in notebook_packages.top_level_modules(distribution):
                if origin := notebook_packages.origin_of(module, project):
                    yield module, origin


def with_packages(executors: ExecutorPython, added: Sequence[Gathered]) -> ExecutorPython:
    """Describe the Python of running ranks that have been sent these packages."""
    versions = {name: version for each in added for name, version in each.versions.items()}
    return dataclasses.replace(executors, versions=executors.versions | versions, gained=frozenset(versions))
