"""The checkpoints in the user's `--checkpoint-dir`: their names, which are complete, and which are deleted.

`save_checkpoint` stores one `torch.save` file (format 1), through the kernel. If that has died, an agent that can reach
the folder stores the last one. Any other checkpoint is a subfolder (format 2), which counts once it has its manifest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..protocol.checkpoint_requests import SaveCheckpoint
from ..protocol.messages import CheckpointPolicy, Reply, Request, Task
from . import log, wire
from .storage import LocalStorage, Storage, is_url, open_storage, prove_writable

MANIFEST = "checkpoint.json"
SINGLE_FILES = "save_checkpoint"  # The series of all checkpoints of format 1.
RESUMABLE = "resumable"  # The `kind` in a manifest. Any other is the library of a trainer.
FINISHED = "finished"  # The `place` in the manifest of a loop that has ended.
_FORMAT = 2
# Only entries whose names match are ever read or deleted. The number after `v` is the format's version.
_NAME = re.compile(r"checkpoint-(\d{6,})\.stm-v(?:1\.pt|([2-9]|[1-9]\d+))")
_RESUME_COPY = re.compile(r"resume-checkpoint-(\d+)")
_ZIP_END, _ZIP_END_BYTES, _LONGEST_ZIP_COMMENT = b"PK\x05\x06", 22, 0xFFFF
_LOCK_TIMEOUT = 0.5  # A job or kernel that has just ended may not have released the lock yet.
_RESUME_FILES_KEPT = 3
_urls_in_use: dict[str, CheckpointFolder] = {}


class FolderInUse(OSError):
    """Another job saves its checkpoints in this folder."""


class UnusableCheckpoints(RuntimeError):
    """The folder has checkpoints, and none that can be loaded."""


class Checkpoint(NamedTuple):
    """One stored checkpoint. Each series is resumed and pruned by itself."""

    name: str
    series: str | None  # None if its manifest is damaged.
    manifest: dict[str, Any]  # For a single file, its size and its score if it has one.

    @property
    def is_file(self) -> bool:
        return self.series == SINGLE_FILES


class CheckpointFolder:
    """The folder given to `--checkpoint-dir`. It has one writer, and keeps the newest few checkpoints and the best."""

    def __init__(self, policy: CheckpointPolicy, storage: Storage | None = None) -> None:
        self.policy = policy
        self.storage = storage or open_storage(policy.location)
        self.write_problem = ""
        self._lock_descriptor: int | None = None
        wire.close_in_forks(self)

    def label(self, name: str) -> str:
        """A checkpoint's path or URL, with the folder as the user wrote it."""
        return f"{self.policy.given.rstrip('/')}/{name}"

    def checkpoints(self, series: str | None = None) -> list[Checkpoint]:
        """The complete checkpoints of one series, or of all, oldest first."""
        sizes, found = self.storage.list(), []
        for _, name in _numbered(sizes):
            if name.endswith(".pt"):
                if series in (None, SINGLE_FILES):
                    score = self._read_json(_score_file(name)) if _score_file(name) in sizes else {}
                    found.append(Checkpoint(name, SINGLE_FILES, {**(score or {}), "size": sizes[name]}))
            elif not name.endswith(f"-v{_FORMAT}"):
                raise UnusableCheckpoints(
                    f"{self.label(name)} was saved by a newer release of spark_torch_magic. Upgrade to load it."
                )
            elif series != SINGLE_FILES and (manifest := self._read_json(f"{name}/{MANIFEST}")) is not None:
                found.append(Checkpoint(name, manifest.get("series"), manifest))
        return [each for each in found if series is None or each.series in (series, None)]

    def choose(
        self, series: str | None = None, *, best: bool = False, trainers: bool = True
    ) -> tuple[Checkpoint | None, str]:
        """Return the newest, or the best, checkpoint that is whole, and a notice about any that were passed over."""
        candidates, damaged = self.checkpoints(series)[::-1], list[str]()
        if series is None:  # A trainer's count only if there is no other, since they are not what the user has saved.
            own = [each for each in candidates if each.manifest.get("kind", RESUMABLE) == RESUMABLE]
            candidates = own if own or not trainers else candidates
        if best and candidates and not (candidates := _by_score(candidates)):
            raise UnusableCheckpoints(
                f"No checkpoint in {self.policy.given} has a score. Run the job with --minimize NAME or --maximize "
                "NAME, and report that metric. Without best=True you get the newest."
            )
        for checkpoint in candidates:
            if self._is_intact(checkpoint):
                skipped = f"Skipped in {self.policy.given}, as damaged or cut short: {', '.join(damaged)}."
                return checkpoint, f"{skipped} It is safe to remove." if damaged else ""
            damaged.append(checkpoint.name)
        if damaged:
            raise UnusableCheckpoints(
                f"Every checkpoint in {self.storage.location} is damaged: {', '.join(damaged)}. Remove them to start "
                "afresh."
            )
        return None, ""

    def add(self, source: Path, score: float | None = None) -> str:
        """Store a file as the newest checkpoint, and return its name. The caller removes `source`."""
        self.lock()
        if isinstance(self.storage, LocalStorage):
            self.storage.remove_abandoned()
        name = f"checkpoint-{self._next_number():06}.stm-v1.pt"
        if score is None:
            self.storage.remove(_score_file(name))  # A save that was cut short may have left one.
        else:
            self._write_json(_score_file(name), self._describe_score(score))
        self.storage.store(name, source)
        self._prune(name, SINGLE_FILES)
        return name

    def next_subfolder(self) -> str:
        """The name of the subfolder for a new checkpoint. Write its files there, and then `commit` it."""
        return f"checkpoint-{self._next_number():06}.stm-v{_FORMAT}"

    def commit(self, name: str, series: str, files: dict[str, int], score: float | None, **details: Any) -> None:
        """Make a subfolder count as a checkpoint. `files` has the size of each file, by its path in the subfolder."""
        manifest = {"format": _FORMAT, "series": series, "files": files, **details}
        self._write_json(f"{name}/{MANIFEST}", manifest if score is None else manifest | self._describe_score(score))
        self._prune(name, series)

    def lock(self) -> None:
        """Become the folder's one writer, or raise FolderInUse. A URL is locked only against this process's jobs."""
        location = self.storage.location
        in_use = FolderInUse(f"another running job saves its checkpoints in {location}")
        if is_url(location) and _urls_in_use.setdefault(location, self) is not self:
            raise in_use
        if is_url(location) or self._lock_descriptor is not None:
            return None
        self._lock_descriptor, deadline = os.open(location, os.O_RDONLY), time.monotonic() + _LOCK_TIMEOUT
        while True:
            try:
                return fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    self.close()
                    raise in_use from None
                time.sleep(0.02)
            except OSError as error:  # Some network file systems cannot lock a folder.
                return log.debug(f"the checkpoint folder is not locked: {error}")

    def close(self) -> None:
        """Release the lock on the folder."""
        if _urls_in_use.get(self.storage.location) is self:
            del _urls_in_use[self.storage.location]
        descriptor, self._lock_descriptor = self._lock_descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _next_number(self) -> int:
        return max((number for number, _ in _numbered(self.storage.list())), default=0) + 1

    def _describe_score(self, score: float) -> dict[str, Any]:
        return {"score": {"metric": self.policy.metric, "maximize": self.policy.maximize, "value": score}}

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        self.storage.write(name, lambda file: file.write(json.dumps(value, indent=1).encode()))

    def _read_json(self, name: str) -> dict[str, Any] | None:
        """None for a missing file, and an empty dict for a damaged one."""
        try:
            return dict(json.loads(self.storage.read(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (TypeError, ValueError):
            return {}

    def _is_intact(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.is_file:  # A zip's index comes last, so a truncated file has none.
            size = checkpoint.manifest["size"] or 0
            start = max(0, size - _ZIP_END_BYTES - _LONGEST_ZIP_COMMENT)
            _, found, rest = (self.storage.read(checkpoint.name, start, size) if size else b"").rpartition(_ZIP_END)
            end = found + rest
            return bool(found) and len(end) >= _ZIP_END_BYTES + int.from_bytes(end[20:22], "little")
        files = {f"{checkpoint.name}/{path}": size for path, size in checkpoint.manifest.get("files", {}).items()}
        folders = {path.rpartition("/")[0] for path in files}
        stored = {f"{folder}/{name}": size for folder in folders for name, size in self.storage.list(folder).items()}
        return bool(files) and files.items() <= stored.items()

    def _prune(self, newest: str, series: str) -> None:
        """Delete a series' old checkpoints, and the incomplete subfolders from before its newest."""
        with log.ignoring(OSError, UnusableCheckpoints, doing="deleting old checkpoints"):  # The next save tries again.
            complete = self.checkpoints(None if series != SINGLE_FILES else series)
            own = [each for each in complete if each.series == series]
            goals = {_goal(each) for each in own} - {None}
            best = [_by_score([each for each in own if _goal(each) == goal])[0] for goal in goals]
            for checkpoint in own[: -self.policy.keep]:
                # Other code that goes on from a finished run may be meant as a new training.
                manifest = checkpoint.manifest
                is_others_result = manifest.get("place") == FINISHED and manifest["code"] != own[-1].manifest["code"]
                if checkpoint not in best and not is_others_result:
                    # First what makes it count, so that a kill leaves no checkpoint that lacks a part.
                    name = checkpoint.name
                    for each in (name, _score_file(name)) if checkpoint.is_file else (f"{name}/{MANIFEST}", name):
                        self.storage.remove(each)
            if series != SINGLE_FILES:
                for _, name in _numbered(self.storage.list()):
                    if name < newest and not name.endswith(".pt") and name not in {each.name for each in complete}:
                        self.storage.remove(name)


def _numbered(sizes: dict[str, int | None]) -> list[tuple[int, str]]:
    return sorted((int(match[1]), name) for name in sizes if (match := _NAME.fullmatch(name)))


def _score_file(name: str) -> str:
    return name.removesuffix(".pt") + ".json"


def _goal(checkpoint: Checkpoint) -> tuple[str, bool] | None:
    return (score["metric"], score["maximize"]) if (score := checkpoint.manifest.get("score")) else None


def _by_score(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that are scored by the same metric as the first scored one, best first, then oldest first."""
    if (goal := next(filter(None, map(_goal, checkpoints)), None)) is None:
        return []
    sign = -1 if goal[1] else 1
    scored = (each for each in checkpoints if _goal(each) == goal)
    return sorted(scored, key=lambda each: (sign * each.manifest["score"]["value"], each.name))


def best_score(checkpoints: list[Checkpoint], policy: CheckpointPolicy) -> float | None:
    """The best value of the policy's metric that any of these checkpoints has."""
    scores = [
        each.manifest["score"]["value"] for each in checkpoints if _goal(each) == (policy.metric, policy.maximize)
    ]
    return (max if policy.maximize else min)(scores, default=None)


def prepare_folder(policy: CheckpointPolicy) -> CheckpointFolder:
    """Make the folder if it is a local one, and raise OSError if it can neither be written nor loaded from."""
    if not is_url(policy.location):
        os.makedirs(policy.location, exist_ok=True)
        policy = dataclasses.replace(policy, inode=os.stat(policy.location).st_ino)
    folder = CheckpointFolder(policy)
    try:
        prove_writable(folder.storage)
    except OSError as error:
        if is_url(policy.location) or not folder.checkpoints():
            raise
        folder.write_problem = (
            f"{policy.given} cannot be written ({error.strerror}), so this job can only load from it."
        )
    return folder


def prune_resume_files(gang_folder: str, keeping: str) -> None:
    """Delete all but the newest few of the checkpoint copies that were made for ranks to load."""
    files = Path(gang_folder).glob("*resume-*")
    numbered = [(int(match[1]), file) for file in files if (match := _RESUME_COPY.search(file.name))]
    for _, file in sorted(numbered)[:-_RESUME_FILES_KEPT]:
        if file.name != keeping:
            file.unlink(missing_ok=True)


def answer_without_kernel(request: Request, task: Task, gang_folder: str) -> Reply:
    """Answer a rank's request after the kernel has died: store a checkpoint if possible, and refuse all else."""
    gone, policy = "The notebook's kernel has gone", task.checkpoints
    if not isinstance(request, SaveCheckpoint) or policy is None:
        return Reply(request.rank, request.number, f"{gone}. {request.subject} need it.")
    source = Path(gang_folder, request.file)
    try:
        if source.exists():  # Otherwise the kernel stored it before it died.
            if not (task.shares_files or is_url(policy.location)) and os.stat(policy.location).st_ino != policy.inode:
                raise OSError(f"{policy.location} here is another folder")
            with contextlib.closing(CheckpointFolder(policy)) as folder:
                folder.add(source, request.score)
            source.unlink()
    except OSError as error:
        return Reply(request.rank, request.number, f"{gone}, and this machine cannot store the checkpoint: {error}")
    return Reply(request.rank, request.number)
