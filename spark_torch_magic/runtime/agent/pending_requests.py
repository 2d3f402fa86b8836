"""Passes the ranks' requests to the kernel and the replies back.

Once the kernel is gone, the agent stores checkpoints itself if it can, and refuses every other request.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from ..protocol.checkpoint_requests import SaveCheckpoint
from ..protocol.messages import Event, Reply, Request
from ..system.checkpoint_folder import answer_without_kernel
from .rank_process import RankProcess


class PendingRequests:
    """The requests that await a reply. Each gets exactly one. `folder` is the gang's, which holds their files."""

    def __init__(self, folder: str, env: Mapping[str, str], emit: Callable[[Event], None]) -> None:
        self._folder = folder
        self._env = env
        self._emit = emit
        self._is_kernel_gone = False
        self._unanswered: dict[tuple[int, int], tuple[Request, RankProcess]] = {}
        self._last_save: tuple[Request, RankProcess] | None = None

    def add(self, request: Request, child: RankProcess) -> None:
        self._unanswered[request.rank, request.number] = request, child
        if isinstance(request, SaveCheckpoint):
            self._last_save = request, child
        if self._is_kernel_gone:
            self._answer(request, child)
        else:
            self._emit(request)

    def deliver(self, reply: Reply) -> None:
        if asked := self._unanswered.pop((reply.rank, reply.request), None):
            asked[1].send(reply)

    def answer_locally_from_now(self) -> None:
        """Answer all pending and future requests here, since the kernel is gone.

        The last checkpoint is stored again too: a Spark task may have acknowledged it and never delivered it.
        """
        if not self._is_kernel_gone:
            self._is_kernel_gone = True
            os.environ.clear()  # A store needs the job's credentials, and these are the warm process's.
            os.environ.update(self._env)
            for asked in [*self._unanswered.values(), *filter(None, [self._last_save])]:
                self._answer(*asked)

    def _answer(self, request: Request, child: RankProcess) -> None:
        assert child.run is not None
        self.deliver(answer_without_kernel(request, child.run.task, self._folder))
