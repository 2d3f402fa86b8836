"""Answers the checkpoint requests of ranks, on the notebook's machine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ...errors import LaunchError
from ...runtime.protocol.checkpoint_requests import AwaitRanks, LoadCheckpoint, SaveCheckpoint, UseFolder
from ...runtime.protocol.control import AskPosition
from ...runtime.protocol.messages import CheckpointPolicy, Postponed, file_name
from ...runtime.system import disk
from ...runtime.system.checkpoint_folder import (
    CheckpointFolder,
    FolderInUse,
    UnusableCheckpoints,
    prepare_folder,
    prune_resume_files,
)
from ...runtime.system.storage import OUTAGE_PATIENCE, Result, at_launch, explain_refusal, is_url, retrying
from ..record.job_record import JobRecord
from ..record.ranges import name_ranks
from ..storage import history
from . import alignment
from .attempt import Attempt
from .requests import Answer, Dispatcher, Refusal

_LONG_WAIT = 60.0
_ON_EVERY_RANK = "Call save_checkpoint on every rank, with the same keys, and not under `if rank == 0`."


def make_folder(policy: CheckpointPolicy) -> CheckpointFolder:
    try:
        with at_launch():
            return prepare_folder(policy)
    except OSError as error:
        raise LaunchError(f"Cannot keep checkpoints in {policy.location}: {explain_refusal(error)}") from None


def check_metric(folder: CheckpointFolder, record: JobRecord) -> None:
    """Give a notice if a job has reported metrics, but not the one that chooses its best checkpoint."""
    if (metric := folder.policy.metric) and record.metrics.name_count and not record.metrics.has(metric):
        record.notify(f"No checkpoint of this job is the best, since it reported no `{metric}`. Check that name.")


class CheckpointService:
    """Answers the checkpoint requests of one gang's ranks. Files pass through the gang's folder."""

    def __init__(self, folder: CheckpointFolder | None, attempt: Attempt, record: JobRecord) -> None:
        self._folder = folder
        self._attempt = attempt
        self._gang_folder = attempt.gang.folder
        self._record = record
        self._has_saved = False
        self._last_save = (-1, "")  # The request's number, and its outcome in words.
        self._given: dict[tuple[int, int], Answer] = {}
        self._saves = 0
        self._suspects: dict[int, tuple[int, list[int]]] = {}  # By the rank that waits, with its call.

    def serve(self, dispatcher: Dispatcher) -> None:
        dispatcher.register(SaveCheckpoint, self._save)
        dispatcher.register(LoadCheckpoint, self._load)
        dispatcher.register(UseFolder, self._use_folder)
        dispatcher.register(Postponed, self._tell_outcome)
        dispatcher.register(AwaitRanks, self._look_for_absent)

    @contextlib.contextmanager
    def _usable_folder(self) -> Iterator[CheckpointFolder]:
        if self._folder is None:
            raise Refusal("This job has no folder for checkpoints. Pass --checkpoint-dir DIR (checkpoint_dir=...).")
        try:
            yield self._folder
        except FolderInUse as problem:
            raise Refusal(f"Nothing was saved: {problem}. Give each job a --checkpoint-dir of its own.") from None
        except UnusableCheckpoints as problem:
            raise Refusal(str(problem)) from None
        except OSError as problem:
            raise Refusal(
                f"Could not use the checkpoint folder: {problem}. Earlier checkpoints are untouched."
            ) from None

    def _save(self, request: SaveCheckpoint) -> Answer:
        source = Path(self._gang_folder, request.file)
        self._saves += 1
        try:
            if request.fault:
                raise Refusal(f"The checkpoint did not reach the notebook. {request.fault}")
            with self._usable_folder() as folder:
                add = functools.partial(self._retrying, lambda: folder.add(source, request.score))
                where = folder.policy.location
                stored = disk.with_room(add, lambda: not is_url(where) and history.free_disk_of(Path(where)))
                outcome = f"has been saved as {folder.label(stored)}."
        except Refusal as refusal:
            self._last_save = (request.number, f"was not saved. {refusal}")
            raise
        finally:
            source.unlink(missing_ok=True)
        self._has_saved, self._last_save = True, (request.number, outcome)
        return Answer()

    def _tell_outcome(self, note: Postponed) -> Answer:
        number, outcome = self._last_save
        if number == note.request:  # Otherwise a newer one took its place before it was sent.
            self._record.notify(f"The pending checkpoint {outcome}")
        return Answer()

    def _look_for_absent(self, request: AwaitRanks) -> Answer:
        """Answer a rank that waits for others' shards: with an error if those ranks will never save, else with nothing.

        It judges by the positions that the last call asked for, which is safe since their counts only grow.
        """
        attempt, halting, asker = self._attempt, self._attempt.halting, request.rank
        if not halting.running <= halting.started:  # A kept rank would tell of its last task.
            return Answer()
        attempt.gang.send(AskPosition(attempt.task))
        known = {rank: halting.positions[rank] for rank in request.absent if rank in halting.positions}
        finished = [
            rank for rank in request.absent if rank in halting.ended or (rank in known and known[rank].has_finished)
        ]
        ahead = [
            rank
            for rank, position in known.items()
            if alignment.find_blocked_rank({rank: position, asker: replace(position, groups=request.groups)}, [asker])
            == rank
        ]
        # Twice, since a count can be off while a call is made.
        is_sure = ahead and self._suspects.get(asker) == (request.calls, ahead)
        self._suspects[asker] = request.calls, ahead
        if not (finished or is_sure):
            if request.waited > _LONG_WAIT and request.absent:
                self._record.notify(
                    f"A checkpoint has waited a minute for the shards of {name_ranks(request.absent)}. {_ON_EVERY_RANK}"
                )
            return Answer()
        if asker and self._saves >= request.calls:
            return Answer("")
        instead = "finished" if finished else "went on to a collective"
        return Answer(
            f"Nothing was saved: the object is sharded, and {name_ranks(finished or ahead)} {instead} without giving "
            f"save_checkpoint the other shards. {_ON_EVERY_RANK}"
        )

    def _load(self, request: LoadCheckpoint) -> Answer:
        # Every rank's nth call gets the same file, even if rank 0 has saved a newer one in between.
        answer = self._given.get(call := (request.task, request.call))
        if answer and answer.file and not Path(self._gang_folder, answer.file).exists():
            self._record.notify(
                "A rank's load_checkpoint came several checkpoints after the others', so it got a newer one. "
                "Put a barrier before the call."
            )
            answer = None
        if answer is None:
            with self._usable_folder() as folder:
                answer = self._given[call] = self._retrying(lambda: self._offer(folder, request))
        return answer

    def _offer(self, folder: CheckpointFolder, request: LoadCheckpoint) -> Answer:
        newest, skipped = folder.choose(best=request.best, trainers=False)
        if newest is None:
            return Answer()
        if skipped:
            self._record.notify(skipped)
        if not newest.is_file:
            return Answer(newest)
        if not (self._has_saved or request.best):
            self._record.notify(f"Resuming from {folder.label(newest.name)}.")
        offered = Path(self._gang_folder, file_name(request.task, f"resume-{newest.name}"))
        if not offered.exists():
            disk.private_folder(self._gang_folder)
            folder.storage.fetch(newest.name, partial := offered.with_name("offer.partial"))
            partial.rename(offered)
            prune_resume_files(self._gang_folder, keeping=offered.name)
        return Answer(file=offered.name)

    def _use_folder(self, request: UseFolder) -> Answer:
        """Act on the folder for a rank. The rank retries, so that a store's outage holds up no other request."""
        source = Path(self._gang_folder, request.file)
        with self._usable_folder() as folder:
            try:
                if request.fault:
                    raise OSError(f"The file did not reach the notebook. {request.fault}")
                if request.method == "lock":
                    folder.lock()
                    return Answer()
                arguments = (*request.arguments, source) if request.file else request.arguments
                return Answer(getattr(folder.storage, request.method)(*arguments))
            except OSError as error:
                return Answer(error)
            finally:
                if request.file:
                    source.unlink(missing_ok=True)

    def _retrying(self, action: Callable[[], Result]) -> Result:
        return retrying(action, self._record.notify, lambda seconds: self._attempt.ended or seconds > OUTAGE_PATIENCE)
