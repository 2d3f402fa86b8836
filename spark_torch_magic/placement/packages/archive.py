"""Packs installed packages into the archive that executors unpack. The same files always give the same bytes."""

from __future__ import annotations

import csv
import gzip
import io
import os
import re
import tarfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import IO

from ...runtime.system import installed
from ...runtime.system.package_folders import LIBRARY, PROGRAMS, PYTHON_SHEBANG
from .notebook_packages import editable_project

# These say where a package came from, and a URL may hold credentials.
_ORIGIN_FILES = re.compile(r"\.dist-info/(direct_url\.json|provenance_url\.json|uv_cache\.json|uv_build\.json)$")
_METADATA_FILES = ("METADATA", "entry_points.txt", "top_level.txt")
_CONSOLE_SCRIPT = """\
import sys
from importlib.metadata import EntryPoint
if __name__ == "__main__":
    sys.exit(EntryPoint({0.name!r}, {0.value!r}, {0.group!r}).load()())
"""


def write(distribution: metadata.Distribution, target: IO[bytes]) -> int:
    """Write a package as a gzipped tar file, and return its unpacked size."""
    size = 0
    with (
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=target, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", copybufsize=1 << 20) as archive,  # type: ignore[call-overload]
    ):
        for name, content in dict(_files_of(distribution)).items():
            entry = tarfile.TarInfo(name)
            is_program = name.startswith(PROGRAMS) or (isinstance(content, Path) and os.access(content, os.X_OK))
            entry.size = content.stat().st_size if isinstance(content, Path) else len(content)
            entry.mode = 0o755 if is_program else 0o644
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                archive.addfile(entry, file)
            size += entry.size
    return size


def _files_of(distribution: metadata.Distribution) -> Iterator[tuple[str, Path | bytes]]:
    yield from _metadata_of(distribution) if editable_project(distribution) else _installed_files(distribution)
    for entry in distribution.entry_points:
        if entry.group in ("console_scripts", "gui_scripts"):
            yield f"{PROGRAMS}/{entry.name}", PYTHON_SHEBANG + _CONSOLE_SCRIPT.format(entry).encode()


def _metadata_of(distribution: metadata.Distribution) -> Iterator[tuple[str, bytes]]:
    """An editable package's code travels with each job, as the user's own modules do."""
    folder = f"{installed.normalise(distribution.name).replace('-', '_')}-{distribution.version}.dist-info"
    for name in _METADATA_FILES:
        if text := distribution.read_text(name) or (name == "METADATA" and distribution.read_text("PKG-INFO")):
            yield f"{LIBRARY}/{folder}/{name}", text.encode()


def _installed_files(distribution: metadata.Distribution) -> Iterator[tuple[str, Path | bytes]]:
    for line in csv.reader((distribution.read_text("RECORD") or "").splitlines()):
        listed = PurePosixPath(line[0] if line else "")
        path = Path(os.path.normpath(str(distribution.locate_file(listed))))
        if ".." not in listed.parts and not listed.is_absolute():
            if "__pycache__" not in listed.parts and not _ORIGIN_FILES.search(str(listed)) and path.is_file():
                yield f"{LIBRARY}/{listed}", path
        elif listed.parent.name == PROGRAMS:
            moved = Path(str(distribution.locate_file(f"{PROGRAMS}/{listed.name}")))  # By `pip install --target`.
            if program := next(filter(Path.is_file, (moved, path)), None):
                yield f"{PROGRAMS}/{listed.name}", _for_any_python(program)


def _for_any_python(program: Path) -> Path | bytes:
    with program.open("rb") as file:
        is_python = re.match(rb"#!.*python", file.readline(1000))
        return PYTHON_SHEBANG + file.read() if is_python else program
