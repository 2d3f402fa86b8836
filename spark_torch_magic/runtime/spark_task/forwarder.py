"""Passes events from a Spark task's agent to the kernel, and commands back.

While the link is down, it answers the ranks' requests itself, and limits the output that waits to be sent.
"""

from __future__ import annotations

import math
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..link.channel import Channel
from ..owner.agent_client import AgentConnection
from ..protocol import messages as m
from ..protocol.prompts import FramesCopy
from ..protocol.spark_messages import SparkTaskConfig
from ..protocol.tracker_calls import TrackerCall
from ..system.stopping import StopRequest
from .peers import Stopped

_TICK, _QUIET_TICK = 0.1, 1.0
_LINK_DOWN_AFTER = 3.0  # Seconds of silence.
_BACKLOG_BYTES = 4 << 20  # With more output than this waiting on a live link, we stop reading from the agent.
_HELD_BYTES = 128 << 20  # The most output that a node keeps for a link that is down.
_TAIL_BYTES = 1 << 20  # The most output of one rank that is returned in the task's rows.
_REQUEST_FAILS_AFTER = 60.0  # Seconds of silence, for a request that cannot be postponed.
_PENDING = "save_checkpoint returned while the notebook did not answer, so that checkpoint is pending."
_OUTPUT_DROPPED = (
    "With no live link to carry it all, only the end of some output was kept. Print less, or log to a shared file."
)
_NO_ROUTE = "{} need a live route to the notebook, and this job has none. Try --link direct or --link spark."


class Forwarder:
    """Connects one Spark task's agent to its channel. `stop_peers` tells the other Spark tasks to stop."""

    def __init__(
        self, channel: Channel, config: SparkTaskConfig, stop_request: StopRequest, stop_peers: Callable[[], None]
    ):
        self._channel = channel
        self._config = config
        self._stop_request = stop_request
        self._stop_peers = stop_peers
        self._lock = threading.Lock()
        self._agent: AgentConnection | None = None
        self._unanswered: dict[tuple[int, int], m.Request] = {}
        self._postponed: dict[tuple[int, int], m.Request] = {}
        self._is_kernel_gone = False

    def launch(self, agent: AgentConnection, launch: m.Launch, listener: list[int]) -> None:
        with self._lock:
            if self._stop_request.is_set():
                raise Stopped
            agent.launch(launch, listener)
            self._agent = agent

    def stop(self) -> None:
        if not self._stop_request.is_set():
            self.command(m.Stop(self._config.grace))

    def on_kernel_gone(self) -> None:
        if not self._is_kernel_gone:
            self._is_kernel_gone = True
            self.command(m.KernelGone())
        self.stop()

    def command(self, command: m.Command, payload: list[int] | None = None) -> None:
        # Set the deadline before taking the lock, which a send to a stuck agent may be holding.
        if isinstance(command, m.Stop) and (agent := self._agent):
            agent.watchdog.expect_end(command.grace)
        with self._lock:
            is_first_stop = isinstance(command, m.Stop) and self._stop_request.request(command.grace)
            if isinstance(command, m.Reply):
                key = command.rank, command.request
                if (request := self._unanswered.pop(key, None) or self._postponed.pop(key, None)) and request.file:
                    Path(self._channel.folder, request.file).unlink(missing_ok=True)
                if reason := self._channel.failures.get(command.file):
                    command = m.Reply(*key, reason)
                elif command.file:
                    self._channel.report_if_deleted(command.file)  # The rank will ask again.
            if self._agent is not None:
                self._agent.send(command, payload)
        if is_first_stop:
            self._stop_peers()

    def follow(self, *, is_linked: bool) -> None:
        """Forward the agent's events until its ranks are gone. `is_linked` is false if the job has no live route."""
        agent, channel = self._agent, self._channel
        assert agent is not None
        next_trim_at, kept_bytes = 0.0, 0
        try:
            while True:
                now, is_live = time.monotonic(), channel.heard_within(_LINK_DOWN_AFTER)
                if self._stop_request.is_due:
                    self.stop()
                if not is_live and (now >= next_trim_at or channel.output_bytes > kept_bytes + _BACKLOG_BYTES):
                    next_trim_at = now + 1
                    self._answer_without_kernel(is_linked)
                    self._drop_old_output(_HELD_BYTES // self._config.plan.ranks_per_node if is_linked else _TAIL_BYTES)
                    kept_bytes = channel.output_bytes
                if is_live and channel.output_bytes > _BACKLOG_BYTES:
                    time.sleep(_TICK / 10)
                elif agent.connection.poll(_QUIET_TICK if is_live and self._stop_request.due_at == math.inf else _TICK):
                    event = agent.receive()
                    if isinstance(event, m.Ended):
                        break
                    if event is not None:
                        self._forward_event(event, is_linked)
        except (EOFError, OSError):
            reason = f"The agent on {socket.gethostname()} was killed, and its ranks with it."
            self._forward_event(m.Lost(reason, "killed"), is_linked)
        with self._lock:
            self._agent = None
        if (due_at := self._stop_request.due_at) < math.inf:  # The other nodes still have to be stopped.
            self._stop_request.wait(due_at - time.monotonic())
            self.stop()

    def _forward_event(self, event: m.Event, is_linked: bool) -> None:
        if isinstance(event, m.Request):
            # Once the kernel is gone, the agent has answered this request itself, and may have moved its file.
            if self._is_kernel_gone or (event.file and not Path(self._channel.folder, event.file).exists()):
                return
            self._unanswered[event.rank, event.number] = event
            if not is_linked:
                self._answer_without_kernel(is_linked)
                return
        self._channel.post(event)
        if isinstance(event, m.Returned | FramesCopy | TrackerCall) and event.file:
            Path(self._channel.folder, event.file).unlink(missing_ok=True)  # The channel has it open.
        self._stop_request.note(event)

    def _answer_without_kernel(self, is_linked: bool) -> None:
        for (rank, number), request in self._unanswered.copy().items():
            if not is_linked:
                self.command(m.Reply(rank, number, _NO_ROUTE.format(request.subject)))
            elif request.can_wait:
                self._postpone(request)
            elif not self._channel.heard_within(_REQUEST_FAILS_AFTER):
                self.command(m.Reply(rank, number, f"{request.subject} need the link to the notebook, which is down."))

    def _postpone(self, request: m.Request) -> None:
        """Reply to a request now so that training goes on. It stays in the channel until the link is back."""
        key = request.rank, request.number
        with self._lock:
            if self._is_kernel_gone or self._agent is None or self._unanswered.pop(key, None) is None:
                return
            self._postponed[key] = request
            self._channel.post(m.Notice(_PENDING, task=request.task))
            self._channel.post(m.Postponed(request.number, rank=request.rank, number=-1, task=request.task))
            self._agent.send(m.Reply(*key))

    def trim_output_for_rows(self) -> None:
        if self._channel.heard_at is None:
            self._drop_old_output(_TAIL_BYTES)

    def _drop_old_output(self, bytes_per_rank: int) -> None:
        if self._channel.drop_old_output(bytes_per_rank):
            self._channel.post(m.Notice(_OUTPUT_DROPPED))
