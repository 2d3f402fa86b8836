"""Checkpoints on the notebook's machine: ordinary `torch.save` files, each whole or absent."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import LaunchError
from ..runtime.protocol.messages import LoadCheckpoint, SaveCheckpoint, file_name
from ..runtime.system import log
from .requests import Answer, Dispatcher, Refusal
from .state import JobState

# The name is the format: only files that match it are ever read or deleted. `v1` is its version.
_NAME = re.compile(r"checkpoint-(\d{6,})\.stm-v1\.pt")
_PARTIAL = re.compile(r"\.checkpoint-(\d{1,9})-\w+\.stm-v1\.partial")


class CheckpointFolder:
    """The folder given to `--checkpoint-dir`, which holds the newest `keep` checkpoints."""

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
        with log.ignoring(OSError, doing="syncing the checkpoint folder"):  # Not every file system can sync a folder.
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


class CheckpointService:
    """Answers the checkpoint requests of one gang's ranks. Files pass through `gang_folder`."""

    def __init__(self, folder: CheckpointFolder | None, gang_folder: str, state: JobState) -> None:
        self._folder = folder
        self._gang_folder = gang_folder
        self._state = state
        self._has_saved = False
        self._given: dict[str, Answer] = {}

    def serve(self, dispatcher: Dispatcher) -> None:
        dispatcher.register(SaveCheckpoint, self._save)
        dispatcher.register(LoadCheckpoint, self._load)

    @contextlib.contextmanager
    def _usable_folder(self) -> Iterator[CheckpointFolder]:
        if self._folder is None:
            raise Refusal("This job has no folder for checkpoints. Pass --checkpoint-dir DIR (checkpoint_dir=...).")
        try:
            yield self._folder
        except OSError as problem:
            raise Refusal(
                f"Could not use the checkpoint folder: {problem}. Earlier checkpoints are untouched."
            ) from None

    def _save(self, request: SaveCheckpoint) -> Answer:
        with self._usable_folder() as folder:
            folder.add(Path(self._gang_folder, request.file))
        self._has_saved = True
        return Answer()

    def _load(self, request: LoadCheckpoint) -> Answer:
        # Every rank's nth call gets the same file, even if rank 0 has saved a newer one in between.
        name = file_name(request.task, f"resume-{request.call}.pt")
        if name not in self._given:
            with self._usable_folder() as folder:
                self._given[name] = self._offer_newest(folder, name)
        return self._given[name]

    def _offer_newest(self, folder: CheckpointFolder, name: str) -> Answer:
        if (newest := folder.newest()) is None:
            return Answer()
        os.makedirs(self._gang_folder, 0o700, exist_ok=True)
        try:
            os.link(newest, Path(self._gang_folder, name))
        except OSError:
            shutil.copyfile(newest, Path(self._gang_folder, name))
        if not self._has_saved:
            self._state.notify(f"Resuming from {folder.given / newest.name}.")
        return Answer(file=name)
