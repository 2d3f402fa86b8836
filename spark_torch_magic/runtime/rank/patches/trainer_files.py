"""Copies the files of a trainer's checkpoint between a rank's disk and the checkpoint folder.

No file of the trainer's is ever linked to a stored one: trainers write over theirs in place, which would spoil both.
"""

from __future__ import annotations

import contextlib
import filecmp
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ...system import storage
from ...system.checkpoint_folder import Checkpoint, CheckpointFolder
from ..uplink import uplink

Stamps = dict[str, tuple[int, int]]  # Each file's size and time of change, by its path in a folder.


def retrying(action: Callable[[], storage.Result]) -> storage.Result:
    return storage.retrying(action, uplink.notify, lambda seconds: seconds > storage.OUTAGE_PATIENCE)


def stamps(path: Path) -> Stamps:
    """Describe the files under a folder, or one file under its name. Empty if there is no such path here."""
    files, root = ([path], path.parent) if path.is_file() else (list(path.rglob("*")), path)
    found = {}
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # Another rank may be saving to the same disk.
            if not file.is_dir():
                found[file.relative_to(root).as_posix()] = (status := file.stat()).st_size, status.st_mtime_ns
    return found


def choose_owners(lists: list[Stamps]) -> dict[str, tuple[int, tuple[int, int]]]:
    """For each file in the ranks' lists, the rank that uploads it and its stamp. Ranks on one disk share the work."""
    owners, loads = {}, [0] * len(lists)
    for file in sorted(set[str]().union(*lists)):
        stamp = next(each[file] for each in lists if file in each)
        owner = min((rank for rank, each in enumerate(lists) if each.get(file) == stamp), key=loads.__getitem__)
        owners[file] = owner, stamp
        loads[owner] += stamp[0]
    return owners


def upload(folder: CheckpointFolder, name: str, source: Path) -> int:
    """Store a copy of a file, and return its size."""
    with source.open("rb") as file:

        def fill(target: IO[bytes]) -> None:
            file.seek(0)
            shutil.copyfileobj(file, target, 1 << 20)

        retrying(lambda: folder.storage.write(name, fill))
        return file.tell()


def download(folder: CheckpointFolder, checkpoint: Checkpoint, target: Path) -> None:
    """Fetch a checkpoint's files into a folder of ours. They may be links, so replace them instead of writing."""

    def fetch(file: str) -> None:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        (target / file).unlink(missing_ok=True)
        folder.storage.fetch(f"{checkpoint.name}/{file}", target / file)

    for file in checkpoint.manifest["files"]:
        retrying(functools.partial(fetch, file))


def put_back(checkpoint: Checkpoint, downloaded: Path, target: Path) -> None:
    """Copy a downloaded checkpoint to where the trainer expects its own: a file, or a folder."""
    main_file = checkpoint.manifest.get("main_file")
    for file in checkpoint.manifest["files"]:
        source, copy = downloaded / file, target if main_file else target / file
        if copy.exists():
            if filecmp.cmp(source, copy, shallow=False):
                continue
            if main_file:  # It may be another run's, which Lightning would not write over either.
                with contextlib.suppress(FileNotFoundError):
                    copy.rename(copy.with_stem(f"{copy.stem}-replaced-{os.urandom(4).hex()}"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        partial = copy.with_name(f".{copy.name}.{os.urandom(4).hex()}.partial")  # Several nodes may share this disk.
        try:
            shutil.copyfile(source, partial)
            partial.replace(copy)
        finally:
            partial.unlink(missing_ok=True)
