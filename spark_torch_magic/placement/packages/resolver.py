"""Chooses the packages to send to executors for some requirements, by following their dependencies.

A package that is asked for is sent unless the executors have the notebook's version. A dependency is sent unless they
have one that will do. Whatever is sent has the notebook's version, if the notebook has it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from ...runtime.protocol.packages import ExecutorPython
from ...runtime.system.installed import normalise
from . import wheels
from .notebook_packages import NEVER_REPLACED, NotebookPackages, allows, editable_project

# These belong to the executors' torch, their Spark or our runtime, even where the executors do not list them.
_NEVER_SENT = re.compile(
    r"nvidia-(cu|nccl|nvjitlink|nvtx|nvshmem).*|cuda-.*|(pytorch-)?triton(-.*)?"
    r"|py4j|pyspark-(client|connect)|databricks-connect|spark-torch-magic"
)


class Conflict(Exception):
    """A package cannot be sent beside what the executors have."""


def is_executors_own(name: str) -> bool:
    return name in NEVER_REPLACED or bool(_NEVER_SENT.fullmatch(name))


class Resolver:
    """Collects the packages for one requirement after another.

    `fetch` gets a requirement from an index. With `are_running`, ranks may have imported what the executors have, so
    none of that is replaced.
    """

    def __init__(
        self,
        notebook: NotebookPackages,
        executors: ExecutorPython,
        fetch: Callable[[str], metadata.Distribution],
        *,
        are_running: bool,
    ) -> None:
        self.chosen: dict[str, metadata.Distribution] = {}
        self.relies_on: dict[str, str] = {}  # The executors' own packages that the chosen ones need.
        self._notebook = notebook
        self._executors = executors
        self._fetch = fetch
        self._are_running = are_running
        self._followed: set[tuple[str, str, str]] = set()  # Each is a name, a version and an extra.
        self._limits: dict[str, SpecifierSet] = {}  # For packages that the notebook lacks, so that we choose a version.
        self._torchs = {normalise(each.name): each for each in self._that_apply(executors.torch_requires, "")}

    def add(self, wanted: Requirement) -> None:
        if wanted.marker is None or wanted.marker.evaluate({**self._executors.markers, "extra": ""}):
            self._add(wanted, "", is_notebooks=False)
            if wanted.extras:
                self._check_extras(wanted)

    def _add(self, wanted: Requirement, needed_by: str, *, is_notebooks: bool) -> None:
        """Meet a requirement. If a package of the notebook's has it, then the notebook's version is known to do."""
        name = normalise(wanted.name)
        ours, theirs = self._notebook.versions.get(name), self._executors.versions.get(name)
        need = f"{needed_by} needs {wanted.name}{wanted.specifier}" if needed_by else f"The job needs {wanted}"
        limit = self._limits[name] = self._limits.get(name, SpecifierSet()) & wanted.specifier

        def will_do(version: str | None) -> bool:
            return version is not None and (allows(wanted.specifier, version) or (is_notebooks and version == ours))

        if is_executors_own(name):
            if not will_do(theirs) and (theirs or name in NEVER_REPLACED):
                raise Conflict(
                    f"{need}, and the executors have {f'{name} {theirs}' if theirs else 'none'}, which --pip never "
                    f"replaces. Install a version of {(needed_by or name).split()[0]} in the notebook that suits the "
                    "executors, or use a cluster with another Python."
                )
            self.relies_on |= {name: theirs} if theirs else {}
            return
        if name not in self.chosen and theirs and will_do(theirs) and (needed_by or ours in (None, theirs)):
            self.relies_on[name] = theirs
            if ours:  # Their metadata is not here, and an extra's packages hardly change between versions.
                self._follow(name, self._notebook.by_name[name], wanted.extras, is_installed=True)
            return
        if ours and not will_do(ours):
            raise Conflict(
                f"{need}, and the notebook has {name} {ours}. Install both in the notebook, so that they fit."
            )
        if name not in self.chosen or not will_do(self.chosen[name].version):
            if theirs and self._are_running:
                raise Conflict(
                    f"{need}, and these ranks have {name} {theirs}{f' where the notebook has {ours}' if ours else ''}. "
                    "Running ranks can only gain packages, so start new ones with this --pip."
                )
            torchs = self._torchs.get(name)
            self.chosen[name] = self._source_of(name, limit & torchs.specifier if torchs else limit, needed_by)
            self.relies_on.pop(name, None)
            if torchs and not allows(torchs.specifier, version := self.chosen[name].version):
                raise Conflict(
                    f"The notebook has {name} {version}, and the executors' torch needs {name}{torchs.specifier}. "
                    "Install such a version in the notebook."
                )
        self._follow(name, self.chosen[name], {"", *wanted.extras}, is_installed=False)

    def _check_extras(self, wanted: Requirement) -> None:
        name = normalise(wanted.name)
        if distribution := self.chosen.get(name) or self._notebook.by_name.get(name):
            known = sorted(map(normalise, distribution.metadata.get_all("Provides-Extra") or ()))
            if unknown := sorted({normalise(each) for each in wanted.extras}.difference(known)):
                raise Conflict(f"{name} has no extra named {unknown[0]}. It has {', '.join(known) or 'none'}.")

    def _follow(
        self, name: str, distribution: metadata.Distribution, extras: Iterable[str], *, is_installed: bool
    ) -> None:
        """Meet a package's requirements for these extras. If executors have it installed, they have its plain ones."""
        version, requires = distribution.version, distribution.requires or []
        plain = set(map(str, self._that_apply(requires, ""))) if is_installed else set()
        for extra in sorted(extras):
            if (name, version, extra) not in self._followed:
                self._followed.add((name, version, extra))
                for each in self._that_apply(requires, extra):
                    if str(each) not in plain:
                        self._add(each, f"{name} {version}", is_notebooks=name in self._notebook.versions)

    def _that_apply(self, requires: Iterable[str], extra: str) -> Iterator[Requirement]:
        for text in requires:
            with contextlib.suppress(InvalidRequirement):  # Old packages have some, and pip has accepted them.
                each = Requirement(text)
                if each.marker is None or each.marker.evaluate({**self._executors.markers, "extra": extra}):
                    yield each

    def _source_of(self, name: str, limit: SpecifierSet, needed_by: str) -> metadata.Distribution:
        """Return the notebook's own copy of a package if the executors can run that, or else one from an index."""
        ours = self._notebook.by_name.get(name)
        if ours and editable_project(ours):
            if ours.read_text("WHEEL") and not wheels.runs_on(ours, self._executors):
                raise Conflict(
                    f"{name} is an editable install that was compiled for this machine, and the executors have "
                    f"{wheels.describe_platform(self._executors)}. Build a wheel there, add its folder to "
                    "PIP_FIND_LINKS, and install it here without -e."
                )
            return ours
        if ours and ours.read_text("RECORD") and wheels.runs_on(ours, self._executors):
            return ours
        try:
            return self._fetch(f"{name}=={ours.version}" if ours else f"{name}{limit}")
        except wheels.NoWheel as error:
            raise Conflict(f"{needed_by} needs {name}. {error}" if needed_by else str(error)) from None
