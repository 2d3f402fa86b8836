"""What the warm process, the agent and the ranks must know about the supported versions of torch, 2.2 and later."""

from __future__ import annotations

from typing import Any

from ..torch_internals import core, features

# torch, and what a first training step imports on top of it. Not every version has all of them.
FIRST_STEP_MODULES = ("torch", *core.LAZILY_IMPORTED_MODULES, "numpy.random")


def store_server_options(listener: int) -> dict[str, Any]:
    """The keywords with which `TCPStore` serves on a socket that is already bound. torch must be imported."""
    # libuv is the default server from 2.4 on, but takes such a socket only from 2.8. Clients can talk to either.
    needs_old_server = (2, 4) <= features.torch_version() < (2, 8)
    return {"master_listen_fd": listener, **({"use_libuv": False} if needs_old_server else {})}


def read_without_waiting(store: Any, key: str) -> bytes:
    """Return a key's value in a torch store, or b"" if it has none. Only the caller may delete the key."""
    # Old versions make the result of `compare_set` without the GIL, which corrupts memory if another thread runs.
    if features.torch_version() < (2, 5) and hasattr(store, "check"):
        return bytes(store.get(key)) if store.check([key]) else b""
    return bytes(store.compare_set(key, "", ""))
