"""Answers the nodes that lack pieces of a task's files. Each host is sent a piece once, and its tasks share that."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...runtime.link.channel import Channel
from ...runtime.protocol.messages import Event, Transferred
from ...runtime.protocol.orders import HasPieces, PiecesSent, WantPieces, piece_path
from ..cache.outgoing import OutgoingFile


@dataclass
class _Host:
    """Where one machine stands with one task's pieces."""

    fetcher: int | None = None
    folder: str = ""  # Of a node that has them all.
    waiting: list[int] = field(default_factory=list)


class Deliveries:
    """For one stage. `files_of` gives a task's files by its id."""

    def __init__(
        self,
        channels: Sequence[Channel],
        files_of: Callable[[int], Sequence[OutgoingFile]],
        emit: Callable[[Event], None],
    ) -> None:
        self._channels, self._files_of, self._emit = channels, files_of, emit
        self._lock = threading.Lock()
        self._hosts: dict[int, dict[str, _Host]] = {}
        self._sent, self._ready = Counter[int](), Counter[int]()

    def hear(self, node: int, message: WantPieces | HasPieces) -> None:
        task = message.task
        with self._lock:
            hosts = self._hosts.setdefault(task, {})
            host = hosts.setdefault(message.machine, _Host())
            if isinstance(message, HasPieces):
                host.folder, waiting, host.waiting = message.folder, host.waiting, []
                for other in waiting:
                    self._channels[other].post(PiecesSent(host.folder))
                self._ready[task] += 1
            elif message.has_looked_nearby or not (host.folder or host.fetcher is not None):
                host.fetcher = node
                self._send(node, task, message.names)
            elif host.folder:
                self._channels[node].post(PiecesSent(host.folder))
            else:
                host.waiting.append(node)
            if self._ready[task] < len(self._channels):
                return
            del self._hosts[task], self._ready[task]
            sent = self._sent.pop(task, 0)
        needed = len(hosts) * sum(piece.size for file in self._files_of(task) for piece in file.pieces.values())
        self._emit(Transferred(sent, max(0, needed - sent), task=task))

    def _send(self, node: int, task: int, names: Sequence[str]) -> None:
        for file in self._files_of(task):
            sources = file.descriptors[1:]
            for piece in filter(None, map(file.pieces.get, names)):
                self._channels[node].post_file(
                    piece_path(task, piece.name), sources[piece.source], piece.offset, piece.size
                )
                self._sent[task] += piece.size
        self._channels[node].post(PiecesSent())
