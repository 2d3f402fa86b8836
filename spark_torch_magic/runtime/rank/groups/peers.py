"""Lets ranks agree on small values through the rendezvous store, from any thread and without a process group.

A collective would have to be ordered with the user's own, and a repair or a halt would cut it off.
"""

from __future__ import annotations

import itertools
import os
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from ...system.torch_versions import read_without_waiting
from ..uplink import current
from . import groups

_CONNECT_TIMEOUT = timedelta(minutes=5)
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.02


class PeerGone(RuntimeError):
    """Another rank will not take part: it has left, or the store has gone with its node."""


def _address() -> groups.StoreAddress | None:
    """The agent's store, or else the one that the default process group was made with."""
    dist = sys.modules.get("torch.distributed")
    if groups.store_address or not (dist and dist.is_available() and dist.is_initialized()):
        return groups.store_address
    if dist.get_world_size() == 1:
        return None
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise RuntimeError("The ranks cannot reach each other to save a checkpoint. Set MASTER_ADDR and MASTER_PORT.")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return groups.StoreAddress(host, port, dist.get_rank(), dist.get_world_size())


class Peers:
    """All ranks, for one purpose. Each makes its own with the same `name`. One rank alone needs no store.

    Waiting is by polling, so that signal handlers can run.
    """

    def __init__(self, name: str) -> None:
        address = _address()
        self.rank, self.size = (address.rank, address.world_size) if address else (0, 1)
        self._rounds: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._has_left = False
        if address and self.size > 1:
            prefix = f"{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{current.task.id}"
            self._store = groups.connect_to_store(address, prefix, _CONNECT_TIMEOUT)

    def agree(
        self,
        topic: str,
        value: Any,
        decide: Callable[[list[Any]], Sequence[Any]] | None = None,
        while_waiting: Callable[[int, float], object] | None = None,
    ) -> Any:
        """Give rank 0 every rank's value, and return this rank's item of what `decide` makes of them there.

        With no `decide`, each gets all values. An exception in `decide` is raised on all ranks. `while_waiting` gets
        the awaited rank and the seconds so far, and may raise. One thread at a time may use a topic.
        """
        decide = decide or (lambda values: [values] * self.size)
        key = f"{topic}/{next(self._rounds[topic])}"
        if self.rank:
            self.post(f"{key}/from {self.rank}", value)
            answer, error = self._take(f"{key}/to {self.rank}", 0, while_waiting)
            if error is not None:
                raise error
            return answer
        others = range(1, self.size)
        try:
            answers = decide([value, *(self._take(f"{key}/from {rank}", rank, while_waiting) for rank in others)])
        except Exception as error:
            sent = error if isinstance(error, OSError | RuntimeError | ValueError) else RuntimeError(repr(error))
            for rank in others:
                self.post(f"{key}/to {rank}", (None, sent))
            raise
        for rank in others:
            self.post(f"{key}/to {rank}", (answers[rank], None))
        return answers[0]

    def post(self, key: str, value: Any) -> None:
        if self.size > 1:
            self._call(self._store.set, key, pickle.dumps(value))

    def first(self, key: str, value: Any) -> Any:
        """Post a value unless another rank has, and return the one that was posted first."""
        return (
            pickle.loads(self._call(self._store.compare_set, key, "", pickle.dumps(value))) if self.size > 1 else value
        )

    def peek(self, key: str) -> Any:
        """The value that was last posted under a key, or None."""
        data = self._call(read_without_waiting, self._store, key) if self.size > 1 else b""
        return pickle.loads(data) if data else None

    def wait_for(
        self, look: Callable[[], Any], rank: int, while_waiting: Callable[[int, float], object] | None = None
    ) -> Any:
        """Return `look()` once it is not None. Raises PeerGone if `rank`, which is to bring that about, has left."""
        began = time.monotonic()
        while (found := look()) is None:
            waited = time.monotonic() - began
            if self._has_left or (waited > _LONGEST_PAUSE and self.peek(f"left/{rank}") and look() is None):
                raise PeerGone(f"rank {self.rank if self._has_left else rank} has left the loop")
            if while_waiting:
                while_waiting(rank, waited)
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        return found

    def leave(self) -> None:
        """Make every wait for this rank, and every wait of its own threads, raise PeerGone."""
        self._has_left = True
        try:
            self.post(f"left/{self.rank}", True)
        except PeerGone:
            return

    def _take(self, key: str, rank: int, while_waiting: Callable[[int, float], object] | None) -> Any:
        def look() -> bytes | None:
            return self._call(read_without_waiting, self._store, key) or None

        data = self.wait_for(look, rank, while_waiting)
        self._call(self._store.delete_key, key)
        return pickle.loads(data)

    @staticmethod
    def _call(method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except RuntimeError as error:
            raise PeerGone(f"the ranks' store has gone ({str(error).splitlines()[0]})") from None
