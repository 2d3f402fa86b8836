"""`load_checkpoint`: finds a checkpoint of any kind, and loads it."""

from __future__ import annotations

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

from ...protocol.checkpoint_requests import LoadCheckpoint
from ...protocol.messages import CheckpointPolicy
from ...system.checkpoint_folder import RESUMABLE, Checkpoint, CheckpointFolder, prune_resume_files
from ...system.storage import LocalStorage, is_url, locate
from ..checkpointing import resharding
from ..uplink import current, folder_access, uplink
from .reading import CheckpointReader


def load_from(given: str, *, best: bool, may_be_new: bool = False) -> Any:
    """Load from a folder that this process can read."""
    folder = CheckpointFolder(CheckpointPolicy(given, location := locate(given), keep=1))
    if not (folder.storage.list() if is_url(location) else os.path.isdir(location)):
        if may_be_new:
            return None
        where = "" if is_url(location) else f" on {socket.gethostname()}"
        raise FileNotFoundError(f"There is no checkpoint folder {location}{where}.")
    checkpoint, skipped = folder.choose(best=best)
    if skipped:
        uplink.notify_or_print(skipped)
    return None if checkpoint is None else _load(folder, checkpoint)


def load_through_kernel(connection: uplink.Uplink, *, best: bool) -> Any:
    """Load from the job's folder. The kernel chooses, so that all ranks get the same checkpoint."""
    request = LoadCheckpoint(next(current.task.counters["loads"]), best)
    for is_last_try in (False, True):
        reply = connection.ask(request)
        if reply.value is not None and current.task.checkpoints is not None:
            return _load(folder_access.open_folder(current.task.checkpoints), reply.value)
        if not (name := reply.file):
            break
        try:
            file = open(os.path.join(connection.folder, name), "rb")  # noqa: SIM115
        except FileNotFoundError:  # A rank that is several checkpoints ahead has just removed it.
            if is_last_try:
                raise
            continue
        with file:
            prune_resume_files(connection.folder, keeping=name)
            return resharding.load(file, name.partition("resume-")[2])
    return None


def _load(folder: CheckpointFolder, checkpoint: Checkpoint) -> Any:
    manifest, name = checkpoint.manifest, checkpoint.name
    if manifest.get("kind") == RESUMABLE:
        return CheckpointReader(folder, checkpoint).whole_state()
    if not checkpoint.is_file and not manifest.get("main_file"):
        raise RuntimeError(
            f"{folder.label(name)} is a folder that {manifest['kind'].title()} has written. Load it with that library."
        )
    path = name if checkpoint.is_file else f"{name}/{manifest['main_file']}"
    with tempfile.TemporaryDirectory() as temporary:
        if isinstance(folder.storage, LocalStorage):
            local = folder.storage.path / path
        else:
            folder.storage.fetch(path, local := Path(temporary, "checkpoint"))
        with local.open("rb") as file:
            return resharding.load(file, name)
