"""A rank's process, as its agent sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import struct
from multiprocessing.connection import Connection

from ..protocol.messages import Launch, RankSpec, Reply
from ..rank import lifecycle
from ..system import processes

# The length prefix of `multiprocessing.connection`, which the rank's end uses.
_LENGTH = struct.Struct("!i")


class Child:
    """The pipes to one rank, and what is known of its life. Either `fork` or torchrun starts the process."""

    def __init__(self, launch: Launch, spec: RankSpec) -> None:
        self.pid = 0
        self.rank = spec.rank
        self.on_gpu = spec.device.startswith("cuda")
        self.exit_code: int | None = None
        self.raised = False
        self.returned = False
        self.overstayed = False
        self.output_closed = False
        self.channel_closed = False
        self._dump_path = lifecycle.dump_path(launch, spec.rank)
        self._dump_start = 0
        self._received = bytearray()
        self._launch = launch
        self._spec = spec

        self.output, self.output_writer = os.pipe()
        self.channel, far_end = socket.socketpair()
        self.far_channel = far_end.detach()
        self.descriptors = [self.output, self.channel.fileno()]
        os.set_blocking(self.output, False)

    def fork(self, payload: int, *, cold: bool, close: list[int]) -> None:
        self.pid = processes.fork(lambda: self._become_rank(payload, cold, close))
        self.close_far_ends()

    def close_far_ends(self) -> None:
        os.close(self.output_writer)
        os.close(self.far_channel)

    @staticmethod
    def orders_path(launch: Launch, local_rank: str) -> str:
        return os.path.join(launch.folder, f"orders-{local_rank}")

    def write_orders(self, payload: int) -> str:
        """Write the file from which a fresh interpreter learns which rank it is, and return its path."""
        with open(self.orders_path(self._launch, self._spec.env["LOCAL_RANK"]), "wb") as file:
            pickle.dump((dataclasses.replace(self._launch, env={}), self._spec, payload, self.far_channel), file)
        return file.name

    def _become_rank(self, payload: int, cold: bool, close: list[int]) -> None:
        processes.die_with_parent()
        os.setsid()
        os.dup2(self.output_writer, 1)
        os.dup2(self.output_writer, 2)
        for descriptor in (self.output_writer, *close):
            os.close(descriptor)
        os.chdir(self._launch.cwd)
        if not cold:
            lifecycle.run(self._launch, self._spec, payload, Connection(self.far_channel))
        command = processes.command("rank.lifecycle", self.write_orders(payload))
        processes.inherit_only([self.far_channel, payload])
        os.execve(command[0], command, {**self._launch.env, **self._spec.env})

    def read_output(self) -> bytes:
        try:
            data = os.read(self.output, 1 << 20)
        except BlockingIOError:
            return b""
        self.output_closed = not data
        return data

    def read_frames(self) -> list[bytes]:
        """Never blocks, since a rank can be stopped or killed halfway through a message."""
        try:
            while data := self.channel.recv(1 << 18, socket.MSG_DONTWAIT):
                self._received += data
            self.channel_closed = True
        except BlockingIOError:
            pass
        except OSError:
            self.channel_closed = True
        frames = []
        while len(self._received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            frames.append(bytes(self._received[_LENGTH.size : end]))
            del self._received[:end]
        return frames

    def send(self, reply: Reply) -> None:
        frame = pickle.dumps(reply)
        with contextlib.suppress(OSError):
            self.channel.sendall(_LENGTH.pack(len(frame)) + frame)

    def request_dump(self) -> None:
        with contextlib.suppress(OSError):
            self._dump_start = os.path.getsize(self._dump_path)
        processes.send_signal([self.pid], lifecycle.DUMP_SIGNAL)

    def read_dump(self) -> str:
        try:
            with open(self._dump_path, "rb") as file:
                file.seek(self._dump_start)
                return file.read(1 << 16).decode(errors="replace")
        except OSError:
            return ""

    def end_group(self) -> None:
        """Only Linux can adopt orphans. Elsewhere the rank's process group is the best handle on them."""
        if self.pid and not processes.LINUX:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
