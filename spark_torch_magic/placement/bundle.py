"""Lists the source files to send with a job: this package's runtime, and the user's own modules."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import machinery
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from ..errors import LaunchError
from ..runtime.protocol.messages import Task
from ..runtime.system import imports, processes
from ..runtime.system.parsing import parse_or_empty
from .required_imports import CHANGES_IMPORTS, CertainCode

# Platforms put these on sys.path by hand, and every executor has its own.
_NEVER_SENT = {"cloudpickle", "py4j", "pyspark", "spark_torch_magic", "tensorflow", "torch"}
_LARGEST_DATA_FILE = 1 << 20
_MOST_FILES_IN_A_PACKAGE = 20_000
# What tools leave in a folder, and no program reads.
_TOOL_FILES = re.compile(r"__pycache__|\.(git\w*|ipynb_checkpoints|DS_Store|\w+_cache|idea|vscode|venv)")
_COMPILED = (
    "{} is not sent, since it has code that was compiled for this machine. Install it where the ranks run, or for "
    "Spark install it here with %pip install -e, and add --pip auto."
)


@functools.cache
def runtime() -> dict[str, Path]:
    """List the runtime's files by their path in a bundle.

    Payloads refer to cloudpickle's internals, so the kernel's version of cloudpickle is included.
    """
    pickler, package = Path(cloudpickle.__file__).parent, processes.PACKAGE_FOLDER
    ours = [package / "__init__.py", *sorted((package / "runtime").rglob("*.py"))]
    return {
        **{str(file.relative_to(package.parent)): file for file in ours},
        **{f"cloudpickle/{file.name}": file for file in sorted(pickler.glob("*.py"))},
    }


class OwnModules(NamedTuple):
    """The user's modules that a task imports, directly or through each other."""

    files: dict[str, Path]
    imported: dict[str, bool]  # The top-level modules that it and they name, each with whether it is surely imported.


def own_modules(
    task: Task, search_path: Sequence[str], notify: Callable[[str], None], editable: Mapping[str, str] = {}
) -> OwnModules:
    """Find a task's own modules. `editable` has the files of packages from `--pip`, which are sent whole."""
    path = [os.path.dirname(os.path.realpath(task.path)), *search_path] if task.path else list(search_path)
    files: dict[str, Path] = {}
    pending, seen = [*task.modules, *editable], {*_NEVER_SENT, *sys.builtin_module_names}
    for name in pending:
        if name not in seen:
            seen.add(name)
            origin = task.module_files.get(name) or editable.get(name)
            for relative, file in _files_of(name, path, origin, notify, is_whole=name in editable).items():
                files.setdefault(relative, file)
                if file.suffix == ".py":
                    pending.extend(_scan(relative, file).named)
    return OwnModules(files, dict.fromkeys(pending, False) | dict.fromkeys(_required(task, files), True))


def _required(task: Task, files: Mapping[str, Path]) -> list[str]:
    """List the top-level modules that a task surely imports, itself or through the user's modules."""
    required = list(task.required_modules)
    for name in required:
        parts = name.split(".")
        for stem in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
            for relative in files.keys() & {f"{stem}.py", f"{stem}/__init__.py"}:
                if (scan := _scan(relative, files[relative])).changes_imports:
                    return []
                required += [each for each in scan.certain if each not in required]
    return list(dict.fromkeys(name.partition(".")[0] for name in required))


def _files_of(
    name: str, path: list[str], loaded_from: str | None, notify: Callable[[str], None], *, is_whole: bool
) -> dict[str, Path]:
    """List the files of one top-level module or package, or none if it is installed or cannot be sent."""
    spec = machinery.PathFinder.find_spec(name, path)
    origin = loaded_from or (spec.origin if spec else None)
    if origin is None:  # A folder with no __init__.py, which may as well be the user's data.
        folders = [each for each in (spec and spec.submodule_search_locations) or () if not imports.is_installed(each)]
    elif imports.is_installed(origin) or not os.path.isfile(origin):
        return {}
    elif os.path.basename(origin) == "__init__.py":
        folders = [os.path.dirname(origin)]
    elif origin.endswith(".py") or is_whole:
        return {f"{name}.py" if origin.endswith(".py") else os.path.basename(origin): Path(origin)}
    else:
        notify(_COMPILED.format(name))
        return {}
    files = {key: file for folder in folders for key, file in _walk(name, Path(folder))}
    if is_whole:
        return {key: file for key, file in files.items() if not file.name.startswith(".")}
    if origin and any(file.suffix == ".so" for file in files.values()):
        notify(_COMPILED.format(name))
        return {}
    if not any(file.suffix == ".py" for file in files.values()):
        return {}
    largest, kind = (_LARGEST_DATA_FILE, "hidden or over 1 MiB") if origin else (-1, "it has no __init__.py")
    left_out = [key for key, file in files.items() if _is_left_out(file, largest)]
    if left_out:
        listed = ", ".join(left_out[:3]) + (f" and {len(left_out) - 3:,} more" if len(left_out) > 3 else "")
        notify(f"Left out of the package {name}, as {kind}: {listed}. Send what the job needs with --files.")
    return {key: file for key, file in files.items() if not _is_left_out(file, largest)}


def _is_left_out(file: Path, largest_data: int) -> bool:
    return file.name.startswith(".") or (file.suffix != ".py" and file.stat().st_size > largest_data)


def _walk(name: str, package: Path) -> Iterator[tuple[str, Path]]:
    """List a package's files, and its hidden folders without what is in them."""
    count = 0
    for folder, subfolders, names in os.walk(package, followlinks=True):
        # A link may lead back to a folder above it.
        above = {os.path.realpath(each) for each in (Path(folder), *Path(folder).parents)}
        names += [each for each in subfolders if each.startswith(".")]
        subfolders[:] = [
            each
            for each in subfolders
            if not (
                each.startswith(".") or _TOOL_FILES.fullmatch(each) or os.path.realpath(Path(folder, each)) in above
            )
        ]
        if (count := count + len(names)) > _MOST_FILES_IN_A_PACKAGE:
            raise LaunchError(
                f"The package {package} has over {_MOST_FILES_IN_A_PACKAGE:,} files, too many to send with a job. "
                "Move the data out of it, or install it."
            )
        for file in (Path(folder, each) for each in sorted(names) if not _TOOL_FILES.fullmatch(each)):
            if file.is_file() or file.is_dir():
                yield f"{name}/{file.relative_to(package)}", file


class _Scan(NamedTuple):
    """What one module imports."""

    named: list[str]  # Top-level modules, wherever it imports them.
    certain: list[str]
    changes_imports: bool


def _scan(relative: str, file: Path) -> _Scan:
    status = file.stat()
    return _scan_file(os.path.dirname(relative).replace("/", "."), file, status.st_ctime_ns, status.st_size)


@functools.lru_cache(maxsize=4096)
def _scan_file(package: str, file: Path, *_stamp: int) -> _Scan:
    # A module that does not parse is sent all the same, and the rank that imports it says why.
    tree, certain = parse_or_empty(source := file.read_bytes()), CertainCode(package=package)
    certain.add(tree.body)
    return _Scan(_imports_in(tree), list(certain.imports), bool(CHANGES_IMPORTS.search(source.decode("latin-1"))))


def _imports_in(tree: ast.Module) -> list[str]:
    found: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                found += [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(module), level=0):
                found.append(module)
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if getattr(function, "attr", getattr(function, "id", "")) in ("import_module", "__import__"):
                    found.append(module)
    return [package for name in found if (package := name.partition(".")[0]).isidentifier()]
