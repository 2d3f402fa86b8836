"""Reads what `writing` has stored: a rank's record, and any part of any tensor."""

from __future__ import annotations

import functools
import io
import json
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from ...system.checkpoint_folder import Checkpoint, CheckpointFolder
from ...system.storage import OUTAGE_PATIENCE, retrying
from ..uplink import uplink
from . import pieces
from .writing import INDEX

_READ_AHEAD_BYTES = 2 << 20  # Small tensors lie side by side, and a request for each would be slow.


class CheckpointReader:
    """One checkpoint of `resumable`, as one of the ranks that saved it had it."""

    def __init__(self, folder: CheckpointFolder, checkpoint: Checkpoint, rank: int = 0) -> None:
        self.label = folder.label(checkpoint.name)
        self._storage, self._checkpoint, self._rank = folder.storage, checkpoint, rank
        self._read_ahead: dict[str, tuple[int, bytes]] = {}
        self._index = json.loads(self._read(INDEX, 0, checkpoint.manifest["files"][INDEX]))

    @property
    def unequal_tensors(self) -> list[str]:
        """The tensors in which some rank had other values than rank 0."""
        return sorted({key for own in self._index["own"] for key in own})

    def record(self, rank: int | None = None) -> dict[str, Any]:
        return dict(pickle.loads(self._read(*self._index["records"][self._rank if rank is None else rank])))

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._entry(key)["shape"])

    def tensor(self, key: str, positions: Sequence[Any] | None = None) -> Any:
        """A tensor on the CPU, or its part at the positions that `sharded.own_positions` gives."""
        import torch

        entry = self._entry(key)
        boxes = [(offsets, sizes, functools.partial(self._load, *span)) for offsets, sizes, *span in entry["boxes"]]
        shape = entry["shape"]
        part = pieces.assemble(shape, getattr(torch, entry["dtype"]), positions or [None] * len(shape), boxes)
        if part is None:
            raise RuntimeError(
                f"{self.label} lacks the part of `{key}` that this rank needs. The ranks that saved it did not hold "
                "one tensor between them, so resume with as many ranks, sharded in the same way."
            )
        return part

    def whole_tensor(self, reference: dict[str, Any]) -> Any:
        import torch

        if "value" in reference:
            return torch.tensor(reference["value"], dtype=getattr(torch, reference["dtype"]), device="cpu")
        return self.tensor(reference["key"])

    def unpickle(self, pickled: bytes, load_tensor: Callable[[dict[str, Any]], Any]) -> Any:
        """Unpickle one keyword's state. `load_tensor` makes a tensor from what the pickle says of it."""
        import torch

        loaded: dict[str, Any] = {}

        class Unpickler(pickle.Unpickler):
            """Loads each tensor once."""

            def persistent_load(self, reference: Any) -> Any:
                if (key := reference["key"]) not in loaded:
                    tensor = load_tensor(reference)
                    is_parameter = reference.get("is_parameter")
                    loaded[key] = torch.nn.Parameter(tensor, reference["requires_grad"]) if is_parameter else tensor
                return loaded[key]

        return Unpickler(io.BytesIO(pickled)).load()

    def whole_state(self) -> dict[str, Any]:
        """The state by keyword, with whole tensors on the CPU."""
        saved = self.record()["state"]
        return {name: self.unpickle(pickled, self.whole_tensor) for name, pickled in saved.items()}

    def _entry(self, key: str) -> dict[str, Any]:
        return dict(self._index["own"][self._rank].get(key) or self._index["tensors"][key])

    def _load(self, file: str, start: int, length: int) -> Any:
        import torch

        return torch.load(io.BytesIO(self._read(file, start, length)), map_location="cpu", weights_only=True)

    def _read(self, file: str, start: int, length: int) -> bytes:
        at, data = self._read_ahead.get(file, (0, b""))
        if not at <= start <= start + length <= at + len(data):
            stop = min(start + max(length, _READ_AHEAD_BYTES), self._checkpoint.manifest["files"][file])
            read = functools.partial(self._storage.read, f"{self._checkpoint.name}/{file}", start, stop)
            at, data = start, retrying(read, uplink.notify_or_print, lambda seconds: seconds > OUTAGE_PATIENCE)
            if length < _READ_AHEAD_BYTES:
                self._read_ahead[file] = at, data
        return data[start - at : start - at + length]
