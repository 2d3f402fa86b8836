"""Finds the checkpoint to resume from, and writes new ones in the background, one at a time."""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections.abc import Callable

from ...protocol.control import LoopStage
from ...protocol.messages import CheckpointPolicy
from ...system import log
from ...system.checkpoint_folder import Checkpoint, FolderInUse, best_score
from ...system.storage import OUTAGE_PATIENCE, LocalStorage, Result, prove_writable, retrying
from ...torch_internals import dcp
from ..groups.peers import PeerGone, Peers
from ..uplink import folder_access, uplink
from .writing import CheckpointWrite, Snapshot

_WAIT_PAUSE = 0.002
_LONG_WAIT = 60.0


def warn_of_long_wait(rank: int, seconds: float) -> None:
    if seconds > _LONG_WAIT:
        uplink.notify_once(
            f"resumable has waited a minute for rank {rank}. Every rank must run the loop, for the same iterations."
        )


class Saver:
    """One rank's writer of one series of checkpoints."""

    def __init__(self, policy: CheckpointPolicy, series: str, peers: Peers) -> None:
        self.is_busy = False
        self.error: Exception | None = None  # Why the last save failed.
        self.newest = ""  # The label of the last complete checkpoint.
        self.best_score: float | None = None  # Of those that are complete. Only rank 0 knows it.
        self.began_at = time.monotonic()
        self.outage_patience = OUTAGE_PATIENCE
        self._series, self._peers = series, peers
        self._scored_series = f"{series}, in the middle of an accumulation"
        self._is_abandoned = self._is_superseded = self._has_outage = False
        self._writer = self._newest_of_others = ""
        try:
            self.folder = folder_access.open_folder(policy)
            if peers.rank == 0 and isinstance(self.folder.storage, LocalStorage):  # It may be there only to be read.
                prove_writable(self.folder.storage)
        except OSError as error:
            raise OSError(f"resumable cannot keep checkpoints in {policy.given}: {error}") from None

    def find_start(self) -> Checkpoint | None:
        """Agree with the other ranks on the checkpoint to resume from."""
        if self._peers.rank == 0:  # Here, since an import on the writing thread could deadlock with a fork.
            importlib.import_module(dcp.MODULE)
        found = self._peers.agree(
            "start", None, lambda ranks: [self._retry(self._look)] * len(ranks), warn_of_long_wait
        )
        checkpoint: Checkpoint | None = found[0]
        self._writer = found[1]
        self.newest = self.folder.label(checkpoint.name) if checkpoint else ""
        return checkpoint

    def _look(self) -> tuple[Checkpoint | None, str]:
        try:
            folder_access.lock(self.folder)
        except FolderInUse as problem:
            raise RuntimeError(
                f"resumable cannot start: {problem}. Give each job a --checkpoint-dir of its own."
            ) from None
        stored = self.folder.checkpoints(self._series)
        self._newest_of_others = stored[-1].name if stored else ""
        checkpoint, skipped = self.folder.choose(self._series)
        if skipped:
            uplink.notify_or_print(skipped)
        if self.folder.policy.metric:
            self.best_score = best_score(stored + self.folder.checkpoints(self._scored_series), self.folder.policy)
        return checkpoint, os.urandom(4).hex()

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Wait for the save that is under way. It polls, so that signal handlers can run."""
        while self.is_busy and not gives_up():
            time.sleep(_WAIT_PAUSE)

    def abandon(self) -> None:
        """Stop waiting for the save that is under way, and keep it from being completed after a later run has begun."""
        self._is_abandoned = True
        if self.is_busy:
            self.error, self.is_busy = PeerGone("the loop was ended"), False

    def make_way(self) -> None:
        """Wait for the save that is under way, but not for a store that is down: a newer save is ready."""
        self._is_superseded = True
        self.wait()
        self._is_superseded = self._has_outage = False

    def start(self, snapshot: Snapshot, *, is_for_resuming: bool) -> None:
        self.is_busy, self.began_at = True, time.monotonic()
        snapshot.details["job"] = self.folder.policy.job
        # In a list that the thread empties, so that the copy is freed before the next is made.
        write = [CheckpointWrite(snapshot, self.folder, self._peers, self._retry)]
        arguments = write, self._series if is_for_resuming else self._scored_series, snapshot.score
        threading.Thread(target=self._write, args=arguments, name="checkpoint", daemon=True).start()

    def _write(self, write: list[CheckpointWrite], series: str, score: float | None) -> None:
        try:
            # This also sends the metric points so far, which a resumed run does not report again.
            uplink.send_if_connected(LoopStage(self._peers.rank, "writing"))
            label = self.folder.label(write.pop().run(series, self._writer, self._choose_name))
            self.newest = label if series == self._series else self.newest
            scores = [each for each in (score, self.best_score) if each is not None]
            self.best_score = (max if self.folder.policy.maximize else min)(scores, default=None)
            if self.error is not None:
                self._tell(f"Checkpoints are being saved again, from {label} on.")
            self.error = None
        except Exception as error:
            log.debug(f"a checkpoint failed: {log.describe(error)}")
            self.error = error.with_traceback(None)
            if not isinstance(error, PeerGone):  # That rank's own failure is the news.
                self._tell(f"A checkpoint was not saved: {str(error).rstrip('.')}. {self.last_good}")
        finally:
            uplink.send_if_connected(LoopStage(self._peers.rank, "written"))
            self.is_busy = False

    @property
    def last_good(self) -> str:
        return f"The last good one is {self.newest}." if self.newest else "There is none yet."

    def _choose_name(self) -> str:
        """Name the next checkpoint. A URL cannot be locked, so another kernel's job is known only by what it saves."""
        for newest in self.folder.checkpoints(self._series)[-1:]:
            if newest.name > self._newest_of_others and newest.manifest.get("job") != self.folder.policy.job:
                raise FolderInUse(f"another job has saved {newest.name}. Give each job a --checkpoint-dir of its own")
        return self.folder.next_subfolder()

    def _retry(self, action: Callable[[], Result]) -> Result:
        if self._is_abandoned:
            raise PeerGone("the loop was ended")
        return retrying(action, self._note_outage, self._gives_up)

    def _note_outage(self, notice: str) -> None:
        self._has_outage = True
        uplink.notify_or_print(notice)

    def _gives_up(self, seconds: float) -> bool:
        return seconds >= self.outage_patience or (self._is_superseded and self._has_outage)

    def _tell(self, text: str) -> None:
        if self._peers.rank == 0:
            uplink.notify_or_print(text)
