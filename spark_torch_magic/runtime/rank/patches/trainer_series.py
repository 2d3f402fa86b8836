"""One `fit` or `train` call's series of checkpoints: copies each that the trainer saves, and resumes from the newest.

What is particular to a library is in `lightning_checkpoints` and `transformers_checkpoints`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import operator
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ...protocol.messages import CheckpointPolicy, file_name
from ...system import log
from ...system.checkpoint_folder import MANIFEST, Checkpoint, CheckpointFolder, FolderInUse, UnusableCheckpoints
from ...system.storage import link_or_copy
from ..groups.peers import Peers
from ..uplink import current, folder_access, uplink
from . import trainer_files
from .trainer_files import Stamps, retrying

START_AFRESH = "Use a new --checkpoint-dir to start afresh."
_NO_RESUMING = "so a restart would train from the beginning"
# The task in which a trainer first moved each model's weights. Only kept ranks have more than one task.
_trained_in: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Training:
    """What a library says of one call of its trainer."""

    kind: str
    model: Any
    world_size: int
    settings: dict[str, Any]  # The user is told if these differ from a checkpoint's.
    step: Callable[[], int]
    has_own_start: bool  # The user has named a checkpoint, or asked for none.
    asks_for_newest: bool
    how_to_save: str  # Empty if it is set up to save checkpoints that it can resume from.


@contextlib.contextmanager
def following(training: Training) -> Iterator[Series | None]:
    """Surround a trainer's call, on every rank. Gives None if the trainer is to be left alone."""
    policy, connection = current.task.checkpoints, uplink.current
    if policy is None or connection is None:
        yield None
        return
    if training.world_size != int(os.environ.get("WORLD_SIZE", 1)):
        uplink.notify(f"A trainer that does not use all ranks keeps no checkpoints in {policy.given}, {_NO_RESUMING}.")
        yield None
        return
    if current.task.loop is not None:  # A restart skips its turns, so the count of calls would name another series.
        uplink.notify(f"In a `resumable` loop, a trainer's own checkpoints are not copied to {policy.given}.")
        yield None
        return
    name = f"{training.kind} {next(current.task.counters[training.kind])}"
    peers = Peers(name)
    if _loads_its_own(peers, policy):
        yield None
        return
    series = Series(training, name, peers, policy, Path(connection.path_for(file_name(current.task.id, name))))
    try:
        try:
            series.begin()
        except FolderInUse as problem:
            uplink.notify(f"The trainer's checkpoints are not copied, {_NO_RESUMING}: {problem}.")
            yield None
        else:
            yield series
            series.finish()
    finally:
        series.close()


@contextlib.contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Pass one object's calls of a method through `wrapper`, which gets the method first. This covers subclasses."""
    own = vars(owner).get(name)
    if hasattr(owner, name):
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        if own is not None:
            setattr(owner, name, own)


def _loads_its_own(peers: Peers, policy: CheckpointPolicy) -> bool:
    """Whether the code resumes by itself. It may then skip a trainer or shorten it, and ours would resume wrongly."""
    if has_loaded := any(peers.agree("loads", "loads" in current.task.counters)):
        uplink.notify_once(
            f"This code calls load_checkpoint, so its trainer's own checkpoints are not copied to {policy.given}, "
            "nor resumed from."
        )
    return has_loaded


class Series:
    """The checkpoints of one call of a trainer. Every rank calls the same methods in the same order.

    A library gives each checkpoint a key, by which later ones say that they need it, as its best so far.
    """

    def __init__(self, training: Training, name: str, peers: Peers, policy: CheckpointPolicy, downloads: Path) -> None:
        self._training, self._name, self._peers, self._policy = training, name, peers, policy
        # In the gang's folder. A node's first rank downloads, and the others link to that, so each can delete its own.
        self._downloads, self._first_downloads = (Path(f"{downloads}-{n}") for n in (os.getenv("LOCAL_RANK", 0), 0))
        self._is_first_on_node = self._downloads == self._first_downloads
        # `commit` would delete checkpoints that newer ones need, so `_prune` deletes instead.
        self._folder = folder_access.open_folder(dataclasses.replace(policy, keep=sys.maxsize))
        self._model_digest = _describe_parameters(training.model)
        settings = training.settings | {"ranks": peers.size}
        self._settings = {str(k): repr(v) for k, v in settings.items() if isinstance(v, int | float | str | None)}
        self._stored: dict[str, str] = {}  # Each key's subfolder.
        self._on_this_disk: set[str] = set()  # Keys.
        self._first_step = training.step()
        self._can_resume = False
        self._changes = ""
        self._passed_over: set[str] = set()  # An earlier job's last checkpoints, which this one does not prune.
        self.resumed: Checkpoint | None = None
        self.resume_path = ""  # Of this rank's copy.

    @property
    def label(self) -> str:
        return self._folder.label(self.resumed.name) if self.resumed else ""

    @property
    def had_stopped(self) -> bool:
        """Whether an earlier attempt of this job stopped early at the resumed checkpoint. A later job may go on."""
        manifest = self.resumed.manifest if self.resumed else {}
        return bool(manifest.get("stops")) and manifest["job"] == self._policy.job

    def begin(self) -> None:
        """Choose the checkpoint to resume from, if any, and bring it to every node."""
        self.resumed = resumed = self._on_rank_0(self._choose)
        if resumed is not None:
            self._stored, self._first_step = dict(resumed.manifest["needs"]), resumed.manifest["step"]
            self._can_resume = True
            if self._is_first_on_node:
                trainer_files.download(self._folder, resumed, self._downloads / resumed.name)
            self._wait_for_all()
            if not self._is_first_on_node:
                shutil.copytree(self._first_downloads, self._downloads, copy_function=_link)
            self._wait_for_all()
            self.resume_path = str(self._downloads / resumed.name / resumed.manifest.get("main_file", ""))

    def _choose(self) -> Checkpoint | None:
        training, given = self._training, self._policy.given
        if training.how_to_save:
            uplink.notify(f"This trainer saves nothing to resume from, {_NO_RESUMING}. {training.how_to_save}")
        else:
            folder_access.lock(self._folder)
        if training.has_own_start and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            return None
        newest, skipped = retrying(lambda: self._folder.choose(self._name))
        if newest is None or (training.has_own_start and newest.manifest["job"] != self._policy.job):
            return None
        label, saved = self._folder.label(newest.name), newest.manifest
        if _trained_in.get(training.model, current.task.id) != current.task.id:
            uplink.notify(f"Not resuming from {given}: these ranks have trained this model, and it keeps its weights.")
            return None
        is_unasked = saved["job"] != self._policy.job and not training.asks_for_newest
        if is_unasked and (saved.get("job_succeeded") or saved["model"] != self._model_digest):
            which = "a job that succeeded" if saved.get("job_succeeded") else "another model"
            uplink.notify(
                f"Training from the beginning, since {label} is of {which}. To go on from a job's end, pass "
                'ckpt_path="last" or resume_from_checkpoint=True.'
            )
            self._passed_over = {newest.name, *saved["needs"].values()}
            return None
        if saved["model"] != self._model_digest:
            raise UnusableCheckpoints(
                f"{label} is of another model: its parameters have other names or shapes than this "
                f"{type(training.model).__name__}'s. {START_AFRESH}"
            )
        if skipped:
            uplink.notify(skipped)
        uplink.notify(f"Resuming from {label}.")
        self._changes = ", ".join(
            f"{key}={value} (now {self._settings[key]})"
            for key, value in saved["settings"].items()
            if self._settings.get(key, value) != value
        )
        if self._changes:
            uplink.notify(
                f"{label} was saved with {self._changes}. The optimizer's settings and the count of steps come from "
                f"there. {START_AFRESH}"
            )
        return newest

    def restore(self, key: str, target: Path, *, on_every_node: bool) -> bool:
        """Put an earlier checkpoint where the trainer looks for it. Returns whether it is there now."""
        is_wanted = self._is_first_on_node if on_every_node else self._peers.rank == 0
        if not any(self._peers.agree("lacks", lacks := is_wanted and key not in self._on_this_disk)):
            return True

        def find() -> Checkpoint | None:
            stored = retrying(self._folder.checkpoints) if key in self._stored else []
            return next((each for each in stored if each.series and each.name == self._stored[key]), None)

        if (checkpoint := self._on_rank_0(find)) is None:
            return False
        if lacks:
            if checkpoint != self.resumed:
                trainer_files.download(self._folder, checkpoint, self._downloads / checkpoint.name)
            trainer_files.put_back(checkpoint, self._downloads / checkpoint.name, target)
            if checkpoint != self.resumed:
                shutil.rmtree(self._downloads / checkpoint.name)
            self._on_this_disk.add(key)
        self._wait_for_all()
        return True

    def from_rank_0(self, value: Any) -> Any:
        return self._on_rank_0(lambda: value)

    def _wait_for_all(self) -> None:
        self._peers.agree("wait", None)

    def copy(
        self, path: Path, before: Stamps, key: str, *, needs: Collection[str], is_resumable: bool, stops: bool
    ) -> None:
        """Store the file or folder that the trainer has just saved. `before` is what was there on this rank's disk.

        A failure costs a notice, and not the training.
        """
        if _loads_its_own(self._peers, self._policy):  # Also waits until every rank has written its files.
            return
        self._stored.pop(key, None)
        self._on_this_disk.discard(key)
        try:
            name, sizes, is_file = self._upload(path, before, key)
            stored = self._stored | {key: name}
            details = {
                "kind": self._training.kind,
                **({"main_file": next(iter(sizes))} if is_file else {}),
                "job": self._policy.job,
                "step": self._training.step(),
                "stops": stops,
                "needs": {each: stored[each] for each in needs if each in stored},
                "model": self._model_digest,
                "settings": self._settings,
            }
            series = self._name if is_resumable else f"{self._name} weights"
            self._on_rank_0(lambda: self._commit(name, series, sizes, details))
        except OSError as error:
            uplink.notify(
                f"A checkpoint of the trainer did not reach {self._policy.given}: {str(error).rstrip('.')}. Training "
                "goes on, and earlier checkpoints are untouched."
            )
        else:
            self._stored, self._can_resume = stored, self._can_resume or is_resumable

    def _upload(self, path: Path, before: Stamps, key: str) -> tuple[str, dict[str, int], bool]:
        """Upload each new file from one rank that has it. Returns the subfolder, the sizes, and if it is one file."""
        here, is_file = trainer_files.stamps(path), path.is_file()
        # What has not changed is left from an earlier run, perhaps one that had its ranks on other hosts.
        written = {file: stamp for file, stamp in here.items() if is_file or before.get(file) != stamp}

        def share_out(lists: list[Stamps]) -> list[Any]:
            lists = lists[:1] if is_file else lists
            if not lists[0]:
                raise OSError(f"rank 0 finds nothing new on its disk in {path.parent}")
            folder_access.lock(self._folder)
            return [
                (retrying(self._folder.next_subfolder), trainer_files.choose_owners(lists), is_file)
            ] * self._peers.size

        name, owners, is_file = self._peers.agree("files", written, share_out)
        if all(here.get(file) == stamp for file, (_, stamp) in owners.items()):
            self._on_this_disk.add(key)
        outcome: dict[str, int] | OSError
        try:
            outcome = {
                file: trainer_files.upload(self._folder, f"{name}/{file}", path if is_file else path / file)
                for file, (rank, _) in owners.items()
                if rank == self._peers.rank
            }
        except OSError as error:
            outcome = error
        sizes: dict[str, int] = {}
        for each in self._peers.agree("uploaded", outcome):
            if isinstance(each, OSError):
                self._on_rank_0(lambda: self._discard(name))
                raise each
            sizes |= each
        return name, sizes, is_file

    def _discard(self, name: str) -> None:
        with log.ignoring(OSError, doing="deleting an incomplete checkpoint"):  # It may be what fills the disk.
            self._folder.storage.remove(name)

    def _commit(self, name: str, series: str, sizes: dict[str, int], details: dict[str, Any]) -> None:
        score = current.take_score()
        retrying(lambda: self._folder.commit(name, series, sizes, score, **details))
        with log.ignoring(OSError, UnusableCheckpoints, doing="deleting old checkpoints"):  # The next save tries again.
            self._prune()

    def _prune(self) -> None:
        """Delete all but the newest few checkpoints, those that they need, and the one with the best score."""
        found, own, spared = self._folder.checkpoints(), list[Checkpoint](), set(self._passed_over)
        for series in (self._name, f"{self._name} weights"):
            own += (checkpoints := [each for each in found if each.series == series])
            for each in checkpoints[-self._policy.keep :]:
                spared |= {each.name, *each.manifest["needs"].values()}
            if any("score" in each.manifest for each in checkpoints):
                spared |= {best.name for best in self._folder.choose(series, best=True)[:1] if best}
        for name in sorted({each.name for each in own} - spared):
            self._folder.storage.remove(f"{name}/{MANIFEST}")  # First, so that a kill leaves no checkpoint in part.
            self._folder.storage.remove(name)

    def finish(self) -> None:
        """Say what the user might not expect of a call that has returned."""
        has_trained = self._training.step() != self._first_step
        is_rerun = self.resumed is not None and self.resumed.manifest["job"] != self._policy.job

        def tell() -> None:
            if is_rerun and self._changes and not has_trained:
                raise UnusableCheckpoints(
                    f"Nothing was trained: {self.label} is the end of a run with {self._changes}. {START_AFRESH}"
                )
            if is_rerun and not has_trained:
                uplink.notify(f"Nothing was left to train after {self.label}. {START_AFRESH}")
            if has_trained and not (self._can_resume or self._training.how_to_save or "loads" in current.task.counters):
                uplink.notify(f"The trainer has ended with nothing to resume from in {self._policy.given}.")

        self._on_rank_0(tell)
        if self._peers.rank == 0 and self._can_resume:
            current.task.on_success.append(functools.partial(_mark_succeeded, self._folder, self._name))

    def close(self) -> None:
        if self._training.step() > self._first_step:
            _trained_in.setdefault(self._training.model, current.task.id)
        shutil.rmtree(self._downloads, ignore_errors=True)

    def _on_rank_0(self, action: Callable[[], Any]) -> Any:
        """Call `action` on rank 0 once all ranks are here. Each gets its result or its exception."""
        return self._peers.agree("rank 0", None, lambda values: [action()] * len(values))


def _mark_succeeded(folder: CheckpointFolder, series: str) -> None:
    """Note in the newest checkpoint that its job has succeeded, so that the next job trains anew."""
    with log.ignoring(OSError, doing="marking a trainer's last checkpoint"):  # The next job then resumes, and says so.
        for newest in [each for each in folder.checkpoints(series) if each.series][-1:]:
            manifest = json.dumps(newest.manifest | {"job_succeeded": True}, indent=1).encode()
            folder.storage.write(f"{newest.name}/{MANIFEST}", operator.methodcaller("write", manifest))


def _link(source: str, target: str) -> None:
    link_or_copy(Path(source), Path(target))


def _describe_parameters(model: Any) -> str:
    """A digest of the parameters' names and shapes. Transformers would load the ones that match, and train on."""
    from torch.nn.parameter import is_lazy

    shapes = sorted(
        (name.replace("_orig_mod.", ""), () if is_lazy(each) else tuple(getattr(each, "ds_shape", each.shape)))
        for name, each in model.named_parameters()
    )
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
