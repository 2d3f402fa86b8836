"""Inspects modules without importing anything, and makes a rank import the user's modules from their current source."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_STANDARD_ZIP = os.path.join(os.path.dirname(_STANDARD_LIBRARY), "python{}{}.zip".format(*sys.version_info))
_RUNTIME = "spark_torch_magic.runtime."
_WATCH_INTERVAL = 0.5
_loaded_sources: dict[str, tuple[str, object, bytes]] = {}  # By module: its path, that file's stamp, and its source.
_known_files: dict[str, str] = {}  # By module.


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python or to an installed package, rather than to the user."""
    parts = path.split(os.sep)
    is_standard = (path + os.sep).startswith(_STANDARD_LIBRARY + os.sep) or path == _STANDARD_ZIP
    return is_standard or "site-packages" in parts or "dist-packages" in parts


def file_of(module: object) -> str:
    # Not getattr: lazy modules import things, or warn, when asked for an attribute.
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else ""


def is_a(item: object, module: str, name: str) -> bool:
    """Whether `item` is an instance of a module's class, without importing the module."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(item), kind)


def installed_modules_after(count: int) -> tuple[str, ...]:
    """List the installed modules loaded after the first `count`. Reading older ones would copy a fork's pages."""
    try:
        new = list(itertools.islice(reversed(sys.modules.items()), max(0, len(sys.modules) - count)))
    except RuntimeError:  # A thread is importing.
        return ()
    # Our own count wherever they are: in a clone, or in an executor's zip.
    installed = (name for name, module in reversed(new) if name.startswith(_RUNTIME) or is_installed(file_of(module)))
    return tuple(name for name in installed if name != "__mp_main__")


def watch_new_modules(count: int, tell: Callable[[tuple[str, ...]], None]) -> None:
    """Call `tell` with the installed modules after the first `count`, whenever a run of imports ends. Never returns."""
    told = seen = count
    while True:
        time.sleep(_WATCH_INTERVAL)
        before, seen = seen, len(sys.modules)
        if before == seen != told:
            told = seen
            tell(installed_modules_after(count))


def shadows_loaded_module(path: Sequence[str]) -> bool:
    """Whether a fresh interpreter with this `sys.path` would import another file for a module that is loaded here."""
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
    """Loads source and ignores any .pyc, whose check by size and whole seconds can miss a quick edit."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError

    def source_to_code(self, data: Any, path: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _loaded_sources[self.name] = path, _stamp(path), bytes(data)
        return super().source_to_code(data, path, *args, **kwargs)


def _stamp(path: str) -> object:
    status = os.stat(path)
    return status.st_ctime_ns, status.st_size


def edited_modules() -> list[str]:
    """List the user's modules whose files have changed since this process imported them."""
    edited = []
    for name, (path, stamp, source) in _loaded_sources.copy().items():
        with contextlib.suppress(OSError):
            if name in sys.modules and _stamp(path) != stamp and Path(path).read_bytes() != source:
                edited.append(name)
    return edited


class _KnownFiles:
    """An import finder for modules that the notebook loaded from explicit paths, outside `sys.path`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> machinery.ModuleSpec | None:
        file = _known_files.get(name)
        if file is None or not os.path.exists(file):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_UncachedLoader(name, file))


def add_own_modules(files: Mapping[str, str], script_folder: str | None) -> None:
    """Make importable the modules that the notebook loaded from explicit paths, and those next to the script."""
    _known_files.update(files)
    if script_folder is not None and script_folder not in map(os.path.realpath, sys.path):
        sys.path.insert(0, script_folder)


def require(modules: Sequence[str]) -> None:
    """Raise ModuleNotFoundError if any of these top-level modules cannot be found. Its `names` has all that cannot."""
    if names := [name for name in modules if name not in sys.modules and importlib.util.find_spec(name) is None]:
        error = ModuleNotFoundError(f"No module named {', '.join(map(repr, names))}", name=names[0])
        vars(error)["names"] = names
        raise error


def use_path(path: Sequence[str]) -> None:
    """Put these folders first in `sys.path`, and import the user's modules without cached bytecode."""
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
    sys.meta_path.append(_KnownFiles)
