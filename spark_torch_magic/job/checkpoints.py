"""Checkpoints on the notebook's machine: ordinary `torch.save` files, each whole or absent."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import LaunchError
from ..placement.gang import Gang
from ..runtime.protocol.messages import LoadCheckpoint, Reply, SaveCheckpoint
from .state import JobState

# The name is the format: only files that match it are ever read or deleted. `v1` is its version.
_NAME = re.compile(r"checkpoint-(\d{6,})\.stm-v1\.pt")
_PARTIAL = re.compile(r"\.checkpoint-(\d{1,9})-\w+\.stm-v1\.partial")


class CheckpointFolder:
    def __init__(self, path: str, keep: int) -> None:
        self.given = Path(path)
        self.path = self.given.expanduser().absolute()
        self._keep = keep
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(
                f"Cannot keep checkpoints in {self.path}: {error.strerror}. Choose another folder."
            ) from None

    def _numbered(self) -> list[tuple[int, Path]]:
        return sorted((int(match[1]), file) for file in self.path.iterdir() if (match := _NAME.fullmatch(file.name)))

    def newest(self) -> Path | None:
        return next((file for _, file in reversed(self._numbered())), None)

    def add(self, source: Path) -> None:
        self._remove_abandoned()
        partial = self.path / f".checkpoint-{os.getpid()}-{os.urandom(4).hex()}.stm-v1.partial"
        try:
            shutil.move(source, partial)
            _sync(partial)
            number = max((number for number, _ in self._numbered()), default=0) + 1
            partial.rename(self.path / f"checkpoint-{number:06}.stm-v1.pt")
        finally:
            partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            _sync(self.path)
        for _, file in self._numbered()[: -self._keep]:
            file.unlink(missing_ok=True)

    def _remove_abandoned(self) -> None:
        for file in self.path.iterdir():
            if match := _PARTIAL.fullmatch(file.name):
                try:
                    os.kill(int(match[1]), 0)
                except ProcessLookupError:
                    file.unlink(missing_ok=True)
                except PermissionError:
                    pass


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class CheckpointDesk:
    """Answers one attempt's requests in order, off the job's thread, so that output keeps flowing."""

    def __init__(self, folder: CheckpointFolder | None, gang: Gang, state: JobState) -> None:
        self._folder = folder
        self._gang = gang
        self._state = state
        self._worker = ThreadPoolExecutor(1, "checkpoints")
        self._has_saved = False
        self._given: dict[int, str] = {}

    def submit(self, request: SaveCheckpoint | LoadCheckpoint) -> None:
        self._worker.submit(self._answer, request)

    def close(self) -> None:
        self._worker.shutdown()

    def _answer(self, request: SaveCheckpoint | LoadCheckpoint) -> None:
        error = file = ""
        try:
            if self._folder is None:
                error = "This job has no folder for checkpoints. Pass --checkpoint-dir DIR (checkpoint_dir=...)."
            elif isinstance(request, SaveCheckpoint):
                self._folder.add(Path(self._gang.folder, request.file))
                self._has_saved = True
            else:
                file = self._offer(self._folder, request.call)
        except OSError as problem:
            error = f"Could not use the checkpoint folder: {problem}. Earlier checkpoints are untouched."
        self._gang.send(Reply(request.rank, request.request, error, file))

    def _offer(self, folder: CheckpointFolder, call: int) -> str:
        # Every rank's nth call gets the same file, even if rank 0 has saved a newer one in between.
        if call not in self._given:
            name = ""
            if (newest := folder.newest()) is not None:
                name = f"resume-{call}.pt"
                os.makedirs(self._gang.folder, 0o700, exist_ok=True)
                try:
                    os.link(newest, Path(self._gang.folder, name))
                except OSError:
                    shutil.copyfile(newest, Path(self._gang.folder, name))
                if not self._has_saved:
                    self._state.notify(f"Resuming from {folder.given / newest.name}.")
            self._given[call] = name
        return self._given[call]
