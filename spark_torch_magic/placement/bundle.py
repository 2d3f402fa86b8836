"""The files that a job needs on a machine that has neither this package nor the notebook's folder."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib import machinery
from pathlib import Path

import cloudpickle

from ..errors import LaunchError
from ..runtime.protocol.messages import Task
from ..runtime.system import imports
from ..runtime.system.processes import PACKAGE_FOLDER

# Platforms put these on sys.path by hand, and every executor has its own.
_NEVER_SENT = {"cloudpickle", "py4j", "pyspark", "spark_torch_magic", "tensorflow", "torch"}
_LARGEST_DATA_FILE = 1 << 20
_MOST_FILES_IN_A_PACKAGE = 20_000


@functools.cache
def runtime() -> dict[str, Path]:
    """List the runtime's files by their path in a bundle.

    Payloads name cloudpickle's internals, so this very version of it goes along.
    """
    pickler = Path(cloudpickle.__file__).parent
    ours = [PACKAGE_FOLDER / "__init__.py", *sorted((PACKAGE_FOLDER / "runtime").rglob("*.py"))]
    return {
        **{str(file.relative_to(PACKAGE_FOLDER.parent)): file for file in ours},
        **{f"cloudpickle/{file.name}": file for file in sorted(pickler.glob("*.py"))},
    }


def own_modules(task: Task, search_path: Sequence[str]) -> dict[str, Path]:
    """The user's modules and packages that the task imports, directly or through each other."""
    path = [os.path.dirname(os.path.realpath(task.path)), *search_path] if task.path else list(search_path)
    files: dict[str, Path] = {}
    pending, seen = list(task.modules), {*_NEVER_SENT, *sys.builtin_module_names}
    for name in pending:
        if name not in seen:
            seen.add(name)
            for relative, file in _files_of(name, path, task.module_files.get(name)).items():
                files.setdefault(relative, file)
                if file.suffix == ".py":
                    pending.extend(_imports_in(file))
    return files


def _files_of(name: str, path: list[str], loaded_from: str | None) -> dict[str, Path]:
    spec = machinery.PathFinder.find_spec(name, path)
    origin = loaded_from or (spec.origin if spec else None)
    if origin is None:  # A folder with no __init__.py, which may as well be the user's data.
        folders = [each for each in (spec and spec.submodule_search_locations) or () if not imports.is_installed(each)]
        return {key: file for each in folders for key, file in _walk(name, Path(each)) if file.suffix == ".py"}
    if imports.is_installed(origin) or not origin.endswith(".py") or not os.path.isfile(origin):
        return {}
    if os.path.basename(origin) != "__init__.py":
        return {f"{name}.py": Path(origin)}
    files = dict(_walk(name, Path(origin).parent))
    if any(file.suffix == ".so" for file in files.values()):
        return {}  # Built for this machine, so it has to be installed on the others.
    return {
        key: file for key, file in files.items() if file.suffix == ".py" or file.stat().st_size <= _LARGEST_DATA_FILE
    }


def _walk(name: str, package: Path) -> Iterator[tuple[str, Path]]:
    count = 0
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = [each for each in subfolders if each.isidentifier() and each != "__pycache__"]
        if (count := count + len(names)) > _MOST_FILES_IN_A_PACKAGE:
            raise LaunchError(
                f"The package {package} has over {_MOST_FILES_IN_A_PACKAGE:,} files, too many to send with a job. "
                "Move the data out of it, or install it."
            )
        for file in (Path(folder, each) for each in names if not each.startswith(".")):
            if file.is_file():
                yield f"{name}/{file.relative_to(package)}", file


def _imports_in(file: Path) -> list[str]:
    found: list[str] = []
    # A module that does not parse is sent all the same, and the rank that imports it says why.
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import(names=aliases):
                    found += [alias.name for alias in aliases]
                case ast.ImportFrom(module=str(module), level=0):
                    found.append(module)
                case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                    if getattr(function, "attr", getattr(function, "id", "")) in (
                        "import_module",
                        "__import__",
                    ):
                        found.append(module)
    return [package for name in found if (package := name.partition(".")[0]).isidentifier()]
