"""How a rank imports: the user's own modules always afresh, and patches applied when a library arrives."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from importlib import machinery
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python or to an installed package, rather than to the user."""
    parts = path.split(os.sep)
    return "site-packages" in parts or "dist-packages" in parts or _is_standard(path)


def _is_standard(path: str) -> bool:
    return (path + os.sep).startswith(_STANDARD_LIBRARY + os.sep) or path == _standard_zip()


@functools.cache
def _standard_zip() -> str:
    name = f"python{sysconfig.get_config_var('py_version_nodot')}.zip"
    return os.path.join(os.path.dirname(_STANDARD_LIBRARY), name)


def file_of(module: object) -> str:
    # Not getattr: lazy modules import things, or warn, when asked for an attribute.
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else ""


def is_a(item: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is an instance."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(item), kind)


def installed_modules_after(count: int) -> tuple[str, ...]:
    """Those that came after the first `count`. Merely touching the older ones would copy their pages."""
    try:
        new = list(itertools.islice(reversed(sys.modules.items()), max(0, len(sys.modules) - count)))
    except RuntimeError:  # A thread is importing.
        return ()
    return tuple(name for name, module in reversed(new) if name != "__mp_main__" and is_installed(file_of(module)))


def shadows_loaded_module(path: Sequence[str]) -> bool:
    """Whether a fresh interpreter with this `sys.path` would import something else than we have."""
    for entry in set(path).difference(sys.path):
        try:
            names = {name.removesuffix(".py") for name in os.listdir(entry)}
        except OSError:
            continue
        for name in filter(sys.modules.__contains__, names - {"__main__", "spark_torch_magic"}):
            spec = machinery.PathFinder.find_spec(name, list(path))
            # Built-in and frozen modules win over any path.
            if spec and spec.origin and file_of(sys.modules[name]) not in ("", spec.origin):
                return True
    return False


class _UncachedLoader(machinery.SourceFileLoader):
    """A .pyc is checked by size and whole seconds only, so it can hide a quick edit."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError


class _KnownFiles:
    """Finds modules that the notebook loaded by file name."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> machinery.ModuleSpec | None:
        file = self._files.get(name)
        if file is None or not os.path.exists(file):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_UncachedLoader(name, file))


def use_path(path: Sequence[str], module_files: Mapping[str, str]) -> None:
    make_finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def find_own(entry: str) -> Any:
        if is_installed(entry):
            raise ImportError
        return make_finder(entry)

    sys.path[:] = dict.fromkeys([*path, *sys.path])
    sys.path_hooks.insert(0, find_own)
    for entry in sys.path:
        if not is_installed(entry):
            sys.path_importer_cache.pop(entry, None)
    sys.meta_path.append(_KnownFiles(module_files))


class _ImportWatcher:
    def __init__(self) -> None:
        self.patches: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> machinery.ModuleSpec | None:
        if name not in self.patches:
            return None
        spec = machinery.PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(spec.loader, machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in self.patches.pop(name, ()):
                patch(module)

        vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


_watcher = _ImportWatcher()


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call `patch` on a module now if it is loaded, or else as soon as somebody imports it."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _watcher.patches.setdefault(name, []).append(patch)
    with contextlib.suppress(ValueError):
        sys.meta_path.remove(_watcher)
    sys.meta_path.insert(0, _watcher)
