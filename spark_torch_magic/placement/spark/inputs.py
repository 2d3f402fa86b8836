"""Writes the archive of the user's modules, script and `--files` that is sent to each Spark task."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import LaunchError
from ...runtime.protocol.spark_messages import MODULES_FOLDER, WORK_FOLDER
from ...runtime.system.all_cores import PIECE_BYTES


def find_files(paths: Sequence[str]) -> dict[str, Path]:
    """Check the paths of `--files`, and return them by their names in the task's folder.

    Each appears under its base name, as in Spark, and also under the relative path that was given.
    """
    found: dict[str, Path] = {}
    for given in paths:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if not path.exists():
            remedy = " For several paths, repeat --files." if "," in given else ""
            raise LaunchError(f"--files {given}: there is no such file or folder in {path.parent}.{remedy}")
        relative = os.path.normpath(given)
        is_below = not relative.startswith(("/", "..", "~"))
        for name in [relative] if relative == "." else [path.name, relative if is_below else path.name]:
            if found.setdefault(name, path) != path:
                raise LaunchError(f"--files has two entries called {name}: {found[name]} and {path}. Rename one.")
    return found


def write_archive(target: Any, modules: dict[str, Path], files: dict[str, Path], script: str = "") -> None:
    if script and os.path.isfile(script):
        modules = {**modules, os.path.basename(script): Path(script)}
    with tarfile.open(fileobj=target, mode="w", dereference=True, copybufsize=PIECE_BYTES) as archive:  # type: ignore[call-overload]
        for name, file in modules.items():
            archive.add(file, f"{MODULES_FOLDER}/{name}")
        first_names: dict[Path, str] = {}
        for name, file in files.items():
            if (first := first_names.setdefault(file, name)) == name:
                archive.add(file, f"{WORK_FOLDER}/{name}")
            elif not any(name.startswith(f"{other}/") or other == "." for other in files):
                link = tarfile.TarInfo(f"{WORK_FOLDER}/{name}")
                link.type, link.linkname = tarfile.SYMTYPE, os.path.relpath(first, os.path.dirname(name) or ".")
                archive.addfile(link)
    target.flush()
