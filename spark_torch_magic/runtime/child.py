"""A rank's process, as its agent sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import struct
from functools import partial
from multiprocessing.connection import Connection

from . import processes, rank
from .messages import Launch, RankSpec, Reply

# The length prefix of `multiprocessing.connection`, which the rank's end uses.
_LENGTH = struct.Struct("!i")


class Child:
    def __init__(self, launch: Launch, spec: RankSpec, payload: int, *, cold: bool, close: list[int]) -> None:
        self.rank = spec.rank
        self.on_gpu = spec.device.startswith("cuda")
        self.exit_code: int | None = None
        self.raised = False
        self.returned = False
        self.overstayed = False
        self.output_closed = False
        self.channel_closed = False
        self._dump_path = rank.dump_path(launch, spec.rank)
        self._dump_start = 0
        self._received = bytearray()

        self.output, output_writer = os.pipe()
        self.channel, far_end = socket.socketpair()
        self.descriptors = [self.output, self.channel.fileno()]
        become = partial(_become_rank, launch, spec, payload, output_writer, far_end.fileno(), cold)
        self.pid = processes.fork(partial(become, close=[*close, *self.descriptors]))
        os.close(output_writer)
        far_end.close()
        os.set_blocking(self.output, False)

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
        processes.send_signal([self.pid], rank.DUMP_SIGNAL)

    def read_dump(self) -> str:
        try:
            with open(self._dump_path, "rb") as file:
                file.seek(self._dump_start)
                return file.read(1 << 16).decode(errors="replace")
        except OSError:
            return ""

    def end_group(self) -> None:
        """Only Linux can adopt orphans. Elsewhere the rank's process group is the best handle on them."""
        if not processes.LINUX:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)


def _become_rank(
    launch: Launch, spec: RankSpec, payload: int, output: int, channel: int, cold: bool, close: list[int]
) -> None:
    processes.die_with_parent()
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    for descriptor in (output, *close):
        os.close(descriptor)
    os.chdir(launch.cwd)
    if not cold:
        rank.run(launch, spec, payload, Connection(channel))
    orders = os.path.join(launch.folder, f"orders-{spec.rank}")
    with open(orders, "wb") as file:
        pickle.dump((dataclasses.replace(launch, env={}), spec), file)
    os.set_inheritable(channel, True)
    os.set_inheritable(payload, True)
    arguments = processes.command("rank", orders, payload, channel)
    os.execve(arguments[0], arguments, {**launch.env, **spec.env})
