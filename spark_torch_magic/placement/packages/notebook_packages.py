"""The packages that the notebook's Python has installed, and the requirements of `--pip` in terms of those."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Sequence
from importlib import machinery, metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from ...errors import LaunchError
from ...pip_option import AUTO
from ...runtime.system import imports, installed
from ..local import search_path

NEVER_REPLACED = ("torch", "numpy", "pyarrow", "pyspark")
_NOT_A_PROJECTS_CODE = {"test", "tests", "docs", "examples", "benchmarks", "scripts", "setup", "conftest"}


class NotebookPackages:
    """The distributions on the notebook's search path. Get one with `current`."""

    def __init__(self, path: Sequence[str]) -> None:
        self.by_name = installed.distributions(list(path))
        self.versions = {name: each.version for name, each in self.by_name.items()}

    @functools.cached_property
    def _providers(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, each in self.by_name.items():
            for module in top_level_modules(each):
                found.setdefault(module, []).append(name)
        return found

    def providers_of(self, module: str) -> list[str]:
        """Name the distributions that a top-level module is from. A namespace package may have several."""
        return self._providers.get(module, [])

    def read(self, words: Iterable[str]) -> list[Requirement]:
        """Read the requirements among `--pip`'s words. A module's name stands for its distribution's."""
        found = []
        for word in (each for each in words if each != AUTO):
            given = Requirement(word).name
            names = [] if installed.normalise(given) in self.by_name else self.providers_of(given)
            found += [Requirement(name + word.removeprefix(given)) for name in names or [given]]
        return found

    def check(self, words: Iterable[str], *, is_local: bool) -> None:
        """Refuse a requirement that the notebook's version does not meet. Local ranks have only what it has."""
        for wanted in self.read(words):
            version = self.versions.get(installed.normalise(wanted.name))
            if version is None and is_local and (wanted.marker is None or wanted.marker.evaluate()):
                raise LaunchError(
                    f"--pip {wanted}: ranks on this machine use the notebook's packages, and it has no {wanted.name}. "
                    f'Run %pip install "{wanted}" first.'
                )
            if version is not None and not allows(wanted.specifier, version):
                raise LaunchError(
                    f"--pip {wanted} conflicts with the notebook's {wanted.name} {version}, and ranks must have the "
                    f'same. Give only the name, or run %pip install "{wanted}" and restart the kernel.'
                    + " The executors keep their own in any case."
                    * (not is_local and wanted.name in NEVER_REPLACED)
                )


def current(path: Sequence[str] = ()) -> NotebookPackages:
    """Return the packages on this path, or the notebook's. It is the same object until one is installed or removed."""
    stamps, path = [], path or search_path()
    for entry in filter(imports.is_installed, path := tuple(dict.fromkeys([*path, *sys.path]))):
        with contextlib.suppress(OSError):
            stamps.append(os.stat(entry).st_mtime_ns)
    return _read(path, tuple(stamps))


@functools.lru_cache(maxsize=1)
def _read(path: tuple[str, ...], _stamps: tuple[int, ...]) -> NotebookPackages:
    return NotebookPackages(path)


def allows(specifier: SpecifierSet, version: str) -> bool:
    with contextlib.suppress(InvalidVersion):
        return specifier.contains(version, prereleases=True)
    return not specifier


def editable_project(distribution: metadata.Distribution) -> Path | None:
    """Return the project's folder if a distribution is an editable install."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return Path(url2pathname(urlsplit(origin["url"]).path))
    beside = str(distribution.locate_file(""))  # `setup.py develop` leaves the metadata in the project.
    return None if distribution.read_text("RECORD") or imports.is_installed(beside) else Path(beside)


def top_level_modules(distribution: metadata.Distribution) -> list[str]:
    if listed := distribution.read_text("top_level.txt"):
        return listed.split()
    if not (project := editable_project(distribution)):
        firsts = {line.partition(",")[0].partition("/")[0] for line in (distribution.read_text("RECORD") or "").split()}
        names = {each.partition(".")[0] if each.endswith((".py", ".so")) else each for each in firsts}
        return sorted(name for name in names if name.isidentifier() and name != "__pycache__")
    own_name = installed.normalise(distribution.name).replace("-", "_")
    if origin_of(own_name, project):
        return [own_name]
    found = (each.parent.name for pattern in ("*", "src/*") for each in project.glob(f"{pattern}/__init__.py"))
    return sorted(set(found) - _NOT_A_PROJECTS_CODE)


def origin_of(module: str, project: Path) -> str | None:
    """Return the file of an editable project's top-level module. The kernel may have started before the install."""
    spec = machinery.PathFinder.find_spec(module, [str(project), str(project / "src")])
    with contextlib.suppress(ImportError, ValueError):
        spec = spec if spec and spec.origin else importlib.util.find_spec(module)
    return spec.origin if spec and spec.has_location else None
