"""Pickles tensor storage as plain buffers. torch's own way copies it twice, and unshares views."""

from __future__ import annotations

import ctypes
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ..system import processes


class StorageBytes:
    """Marks the ctypes arrays that expose a storage's memory."""

    storage: Any


def _memory_of(storage: Any) -> Any:
    array_type = type("Bytes", (ctypes.c_ubyte * storage.nbytes(), StorageBytes), {})
    memory = array_type.from_address(storage.data_ptr())  # type: ignore[attr-defined]
    memory.storage = storage
    return memory


def reduce_storage(item: Any, rebuild: Callable[[Any, bool], Any]) -> tuple[Any, ...] | None:
    """Return how to rebuild a storage that has data, or None for anything else."""
    if type(item).__module__ != "torch.storage":
        return None
    torch = sys.modules["torch"]
    if type(item) is torch.TypedStorage:
        return _typed, (item._untyped_storage, item.dtype)
    if type(item) is not torch.UntypedStorage or item.device.type == "meta":
        return None
    data = pickle.PickleBuffer(_memory_of(item.cpu())) if item.nbytes() else b""
    return rebuild, (data, item.device.type == "cuda")


def _typed(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=getattr(storage, "_untyped_storage", storage), dtype=dtype, _internal=True)


def allocate_storage(size: int) -> tuple[Any, Any]:
    """A new storage, and its memory as a writable buffer."""
    import torch

    storage = torch.UntypedStorage(size)
    processes.prefer_huge_pages(storage.data_ptr(), size)
    return storage, _memory_of(storage)


def rebuild_storage(data: Any, device: str) -> Any:
    import torch

    if isinstance(data, torch.UntypedStorage):
        storage = data
    elif isinstance(data, memoryview):
        storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    else:
        # A small one is copied, so that it owns its memory and can be resized like any other.
        storage = torch.UntypedStorage(len(data))
        ctypes.memmove(storage.data_ptr(), bytes(data), len(data))
    if device != "cpu":
        storage = storage.cuda(torch.device(device).index)
    # Typed, as torch's own unpickling gives: that is what its tensor rebuilders expect.
    return _typed(storage, torch.uint8)
