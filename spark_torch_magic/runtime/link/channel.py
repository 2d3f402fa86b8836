"""A reliable, ordered stream of messages and files, over connections that may break or lose packets.

Each message, and each chunk of a file, is pickled into a numbered frame. A packet is a batch of frames, with the count
of those received. Frames are kept until the other end acknowledges them. They are sent again after a reconnection, or
when the other end sees a gap in the numbers, and a frame that arrives twice is skipped. A Spark task returns the frames
that never got through as its rows.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..protocol.checkpoint_requests import SaveCheckpoint
from ..protocol.messages import Usage
from ..protocol.output_events import Bars, Clear, Display, Output, output_size
from ..system import disk

HEARTBEAT = 0.5  # An end with nothing to send sends an empty packet this often.
# Passed to `receive` in place of a packet: a new connection is up, and what was sent on the old one may be lost.
RECONNECTED = b""
_CHUNK_BYTES = 1 << 20
_PACKET_BYTES = 2 << 20
_WINDOW_BYTES = 8 << 20  # The most that is sent ahead of the acknowledgements.
_DISPLAY_SHARE = 2  # `drop_old_output` allows displays this many times the bytes of a log, since figures are large.


@dataclass(frozen=True)
class _Chunk:
    """Part of a file, sent as one frame."""

    name: str
    offset: int
    data: bytes


@dataclass(frozen=True)
class _FileDeleted:
    """Tells the sender that a file was deleted after it arrived. It is sent again when a message next names it."""

    name: str


@dataclass
class _Upload:
    """A file that waits to be sent, a chunk at a time."""

    name: str
    # A file that we opened, so that it may be unlinked meanwhile, or a descriptor that the caller keeps open.
    source: IO[bytes] | int
    size: int
    start: int = 0  # Where it begins in the source.
    offset: int = 0

    def next_chunk(self) -> _Chunk:
        descriptor = self.source if isinstance(self.source, int) else self.source.fileno()
        data = os.pread(descriptor, min(_CHUNK_BYTES, self.size - self.offset), self.start + self.offset)
        chunk = _Chunk(self.name, self.offset, data)
        self.offset = self.offset + len(data) if data else self.size
        return chunk

    def __del__(self) -> None:
        if not isinstance(self.source, int):
            self.source.close()


class Channel:
    """One end of the stream between the kernel and a Spark task, or between two Spark tasks.

    Files are read from and written to `folder`. `deliver` gets each message once, in order. A channel does no
    networking: its user takes packets from `next_packet`, and passes those of the other end to `receive`.
    """

    def __init__(self, folder: str, deliver: Callable[[Any], None]) -> None:
        self.heard_at: float | None = None  # When the last packet arrived.
        self.failures: dict[str, str] = {}  # Why a file could not be written, by its name.
        self.is_receiving_file = False
        self.output_bytes = 0  # The size of the output and displays that wait to be sent.
        self.on_post: Callable[[], object] = lambda: None
        self.folder = folder
        self._deliver = deliver
        self._changed = threading.Condition()
        self._waiting: deque[Any] = deque()
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = 0
        self._sent = 0
        self._is_closed = False
        self._last_packet_at = 0.0
        self._owes_acknowledgement = False
        self._saw_gap = False
        self._files_posted: set[str] = set()
        self._files_reported_deleted: set[str] = set()
        self._receiving = threading.Lock()
        self._received = 0

    def heard_within(self, seconds: float) -> bool:
        return self.heard_at is not None and time.monotonic() - self.heard_at < seconds

    def post(self, message: Any, *, urgent: bool = False) -> None:
        """Queue a message, after the file that it names. An `urgent` one goes ahead of all that waits."""
        with self._changed:
            if name := getattr(message, "file", ""):
                self.post_file(name, os.path.join(self.folder, name))
            self.output_bytes += output_size(message)
            (self._waiting.appendleft if urgent else self._waiting.append)(message)
            self._changed.notify_all()
        self.on_post()

    def post_file(self, name: str, source: str | int, start: int = 0, size: int | None = None) -> None:
        """Queue a file, from a path or a descriptor, unless one of this name has been posted before."""
        with self._changed:
            if name not in self._files_posted:
                size = os.stat(source).st_size if size is None else size
                self._waiting.append(
                    _Upload(name, source if isinstance(source, int) else io.FileIO(source), size, start)
                )
                self._files_posted.add(name)

    def report_if_deleted(self, name: str) -> None:
        """If a received file has been deleted since, have it sent again with the next message that names it."""
        # Only once, or a second copy could overwrite the first while it is read.
        if name not in self._files_reported_deleted and not os.path.exists(os.path.join(self.folder, name)):
            self._files_reported_deleted.add(name)
            self.post(_FileDeleted(name))

    @property
    def upload_bytes(self) -> int:
        with self._changed:
            return sum(item.size - item.offset for item in self._waiting if isinstance(item, _Upload))

    def wait_until_delivered(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting and not self._unacknowledged, seconds)

    def drop_old_output(self, bytes_per_rank: int) -> bool:
        """Shorten the queue while there is no link, and return whether any output was dropped.

        Each rank keeps its newest output and displays. Usage reports go, and so do all but the newest checkpoint,
        bars and clearing.
        """
        with self._changed:
            kept: deque[Any] = deque()
            newer_bytes, superseded = Counter[tuple[int, type]](), set[str]()
            has_checkpoint, before = False, self.output_bytes
            for item in reversed(self._waiting):
                if isinstance(item, Output | Display):
                    if newer_bytes[item.rank, type(item)] > bytes_per_rank * (
                        _DISPLAY_SHARE if isinstance(item, Display) else 1
                    ):
                        self.output_bytes -= output_size(item)
                        continue
                    newer_bytes[item.rank, type(item)] += output_size(item)
                elif isinstance(item, Bars | Clear):
                    if (item.rank, type(item)) in newer_bytes:
                        continue
                    newer_bytes[item.rank, type(item)] = 0
                elif isinstance(item, SaveCheckpoint):
                    if has_checkpoint:
                        superseded.add(item.file)
                        Path(self.folder, item.file).unlink(missing_ok=True)
                        continue
                    has_checkpoint = True
                elif isinstance(item, Usage) or (isinstance(item, _Upload) and item.name in superseded):
                    continue
                kept.appendleft(item)
            self._waiting = kept
            return self.output_bytes < before

    def _next_frame(self) -> bytes:
        item = self._waiting[0]
        if isinstance(item, _Upload):
            upload, item = item, item.next_chunk()
            if upload.offset >= upload.size:
                self._waiting.popleft()
        else:
            self._waiting.popleft()
            self.output_bytes -= output_size(item)
        return pickle.dumps(item, 5)

    @property
    def has_messages(self) -> bool:
        return bool(self._waiting)

    def _has_packet(self) -> bool:
        can_add = bool(self._waiting) and sum(map(len, self._unacknowledged)) < _WINDOW_BYTES
        return can_add or self._owes_acknowledgement or self._sent < self._acknowledged + len(self._unacknowledged)

    def next_packet(self, wait: float) -> bytes | None:
        """Return the next packet to send, or None if there is none within `wait` seconds and no heartbeat is due."""
        with self._changed:
            if (
                not self._changed.wait_for(self._has_packet, wait)
                and time.monotonic() - self._last_packet_at < HEARTBEAT
            ):
                return None
            if self._is_closed:
                raise OSError("The channel is closed.")
            first, frames, size = self._sent, [], 0
            in_flight = sum(map(len, self._unacknowledged))
            while size < _PACKET_BYTES:
                position = self._sent - self._acknowledged
                if position == len(self._unacknowledged):
                    if not self._waiting or in_flight + size >= _WINDOW_BYTES:
                        break
                    self._unacknowledged.append(self._next_frame())
                frames.append(self._unacknowledged[position])
                size += len(frames[-1])
                self._sent += 1
            packet = pickle.dumps((self._received, self._saw_gap, first, frames), 5)
            self._owes_acknowledgement, self._saw_gap, self._last_packet_at = False, False, time.monotonic()
            return packet

    def receive(self, packet: bytes) -> None:
        if packet == RECONNECTED:
            with self._changed:
                self._sent, self._owes_acknowledgement = self._acknowledged, True
                self._changed.notify_all()
            return
        acknowledged, wants_resend, first, frames = pickle.loads(packet)
        self.heard_at = time.monotonic()
        for number, frame in enumerate(frames, first):
            self.receive_frame(number, frame)
        with self._changed:
            is_heartbeat = not (frames or wants_resend or first > self._received or acknowledged > self._acknowledged)
            while self._acknowledged < acknowledged and self._unacknowledged:
                self._unacknowledged.popleft()
                self._acknowledged += 1
            self._sent = self._acknowledged if wants_resend else max(self._sent, self._acknowledged)
            # A heartbeat has the next frame's number too, so even the loss of the last packet shows.
            self._saw_gap = first > self._received
            self._owes_acknowledgement = self._owes_acknowledgement or self._saw_gap or bool(frames)
            if not is_heartbeat:
                self._changed.notify_all()

    def receive_frame(self, number: int, frame: bytes) -> None:
        """Deliver a message or write a chunk of a file, if this is the frame that comes next."""
        with self._receiving:
            if number != self._received:
                return
            self._received += 1
            message = pickle.loads(frame)
            self.is_receiving_file = isinstance(message, _Chunk)
            if isinstance(message, _FileDeleted):
                self._files_posted.discard(message.name)
                return
            if not self.is_receiving_file:
                self._deliver(message)
                return
            self._files_reported_deleted.discard(message.name)
            if message.name not in self.failures:
                try:
                    disk.with_room(lambda: self._write(message))
                except OSError as error:
                    self.failures[message.name] = disk.explain(error, self.folder)
                    with contextlib.suppress(OSError):
                        os.unlink(os.path.join(self.folder, message.name))

    def _write(self, chunk: _Chunk) -> None:
        with open(os.path.join(disk.private_folder(self.folder), chunk.name), "r+b" if chunk.offset else "wb") as file:
            file.seek(chunk.offset)
            file.write(chunk.data)

    def undelivered_frames(self) -> Iterator[tuple[int, bytes]]:
        """Close the channel, and yield each frame that the other end has not acknowledged, with its number."""
        with self._changed:
            self._is_closed = True
            number, frames = self._acknowledged, list(self._unacknowledged)
        yield from enumerate(frames, number)
        number += len(frames)
        while self._waiting:
            yield number, self._next_frame()
            number += 1
