"""What the kernel and executors tell each other so that `--pip` can send the packages which executors lack."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DescribePython:
    """Asks a running Spark task for its `ExecutorPython`."""


@dataclass(frozen=True)
class ExecutorPython:
    """An executor's platform and installed packages. Packages go by their normalised names."""

    host: str
    platform: str  # As `sysconfig.get_platform` gives it.
    glibc: tuple[int, ...]  # Its version, or empty on other systems.
    markers: dict[str, str]  # The values of the environment markers that may differ from the notebook's.
    versions: dict[str, str] = field(repr=False)
    modules: frozenset[str] = field(repr=False)  # Top-level modules, without namespace packages.
    torch_requires: tuple[str, ...] = field(repr=False)
    gained: frozenset[str] = frozenset()  # Those of `versions` that running ranks have from an earlier `--pip`.


@dataclass(frozen=True)
class PackageSet:
    """Packages that are unpacked into one folder. Their archive is a gzipped tar file for each, one after another."""

    key: str  # A hash of the archive, and of what it relies on.
    unpacked_bytes: int
    archive_sizes: tuple[int, ...] = field(repr=False)
    # What the kernel took the executors to have. Each checks that before it unpacks.
    platform: str
    relies_on: dict[str, str] = field(repr=False)
    pieces: dict[str, int] = field(default_factory=dict, repr=False)  # Of the archive, as in a `Run`.


@dataclass(frozen=True)
class NotUnpacked:
    """Some node could not unpack a `PackageSet`, so no rank has it."""

    key: str
