"""Makes a folder's modules importable only while a model runs. Spark's worker also runs other models and UDFs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib import machinery
from typing import Any


class PrivateModules:
    """The modules that have been imported from one folder. With `has_namespaces`, it may share namespace packages."""

    def __init__(self, folder: str, *, has_namespaces: bool = False) -> None:
        self._folder = folder
        self._prefixes = tuple(f"{name}." for name in _modules_in(folder, has_namespaces))
        self._roots = {prefix.partition(".")[0] for prefix in self._prefixes}
        self._modules: dict[str, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Swap these modules into `sys.modules`, in the place of any others with their names."""
        others = self._remove_from_sys_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, self._folder)
        try:
            yield
        finally:
            sys.path.remove(self._folder)
            self._modules = self._remove_from_sys_modules()
            sys.modules.update(others)

    def _remove_from_sys_modules(self) -> dict[str, Any]:
        loaded = list(sys.modules) if self._roots else ()  # There are thousands, and this runs for each batch.
        near = (name for name in loaded if name.partition(".")[0] in self._roots)
        return {name: sys.modules.pop(name) for name in near if f"{name}.".startswith(self._prefixes)}


def _modules_in(folder: str, has_namespaces: bool) -> Iterator[str]:
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        if entry.name.endswith((".py", *machinery.EXTENSION_SUFFIXES)):
            yield entry.name.partition(".")[0]
        elif entry.is_dir() and entry.name.isidentifier():
            if has_namespaces and not os.path.exists(os.path.join(entry, "__init__.py")):
                yield from (f"{entry.name}.{name}" for name in _modules_in(entry.path, has_namespaces))
            else:
                yield entry.name
