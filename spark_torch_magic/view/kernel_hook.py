"""Hears our widgets while a cell blocks.

The kernel handles a click only after the running cell, so we look at shell messages as they come off the
socket. Those for our own widgets stop here. All others, such as the cells queued by Run All, go on
untouched and in order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from ..runtime.system import log

Listener = Callable[[dict[str, Any]], None]

# By comm id. A listener is called on the thread that reads the socket, and must return at once.
listeners: dict[str, Listener] = {}
_tap: _Tap | None = None


class _Tap:
    """Stands in for the kernel's receive callback, and takes out the messages for our widgets."""

    def __init__(self, kernel: Any) -> None:
        self.session = kernel.session
        self.stream = kernel.shell_stream
        self.original = self.stream._recv_callback
        # ipykernel 7 reads the socket on a thread of its own; 6 on the main one, between cells.
        self.needs_pump = getattr(kernel, "shell_channel_thread", None) is None

    def __call__(self, frames: list[Any]) -> Any:
        # What we cannot read is the kernel's to judge.
        with log.ignoring(ValueError, KeyError, TypeError, IndexError, AttributeError, doing="reading a shell message"):
            if listeners and self._deliver(frames):
                return None
        return self.original(frames)  # A coroutine on ipykernel 7, which the stream awaits.

    def _deliver(self, frames: list[Any]) -> bool:
        _, parts = self.session.feed_identities(frames, copy=False)
        # This checks the signature. With content=True the kernel would later reject it as a duplicate.
        message = self.session.deserialize(parts, content=False, copy=False)
        if message["header"]["msg_type"] != "comm_msg":
            return False
        content = self.session.unpack(message["content"])
        listener = listeners.get(content["comm_id"])
        if listener is None or content["data"]["method"] not in ("custom", "update"):
            return False
        listener(content["data"])
        return True


def install(kernel: Any) -> bool:
    """Whether listeners will be called even while the calling thread blocks, provided that it pumps."""
    global _tap
    if _tap is None:
        stream = getattr(kernel, "shell_stream", None)
        if not callable(getattr(stream, "_recv_callback", None)) or getattr(stream, "_recv_copy", True):
            return False
        _tap = _Tap(kernel)
    if _tap.stream._recv_callback is _tap.original:
        # Unlike on_recv, a plain assignment does not touch the event loop, so any thread may do it.
        _tap.stream._recv_callback = _tap
    return not _tap.needs_pump or threading.current_thread() is threading.main_thread()


def pump() -> None:
    """On ipykernel 6, move waiting messages from the socket to the kernel's queue."""
    tap = _tap
    if tap and tap.needs_pump and listeners and threading.current_thread() is threading.main_thread():
        import zmq

        tap.stream.flush(zmq.POLLIN)


def uninstall() -> None:
    global _tap
    # If someone has wrapped us in turn we must stay, and only pass messages on.
    if _tap is not None and _tap.stream._recv_callback is _tap:
        _tap.stream._recv_callback = _tap.original
        _tap = None
