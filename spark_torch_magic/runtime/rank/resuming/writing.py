"""Writes a checkpoint in the layout of `torch.distributed.checkpoint`, to which each rank adds one file.

torch's own `save` is not called. It needs a process group, which a repair would cut. It keeps one rank's copy of every
plain tensor, though ranks' copies may differ. And up to torch 2.6 it cannot write to an object store.
"""

from __future__ import annotations

import io
import json
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from ...system import log
from ...system.checkpoint_folder import CheckpointFolder
from ...torch_internals import dcp
from ..groups.peers import Peers
from ..uplink import uplink
from . import pieces
from .pieces import Offsets, Pieces

INDEX = "index.json"
_WRITE_BYTES = 4 << 20
_LONGEST_LIST_SPLIT = 64
Span = tuple[int, int]  # A start and a length in a file.
BoxId = tuple[str, Offsets, str]  # The tensor's key, the box's offsets, and its digest if other ranks may have it too.


class Snapshot(NamedTuple):
    """One rank's copy of all that a checkpoint holds, which training can no longer change."""

    tensors: dict[str, Pieces]
    record: dict[str, Any]  # Plain data, with the pickled state under "state".
    place: str  # Where the loops are, in words. It is the same on all ranks.
    score: float | None
    details: dict[str, Any]  # For the manifest.


class _Held(NamedTuple):
    """What one rank has of a tensor, as it tells rank 0."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any
    boxes: dict[BoxId, tuple[int, ...]]  # Their sizes.


class _Part(NamedTuple):
    """One rank's file, and where each item is in it."""

    file: str
    size: int
    boxes: dict[BoxId, Span]
    record: Span
    values: dict[tuple[Any, ...], Span]  # The state's other values, by path, for torch's tools. Only rank 0 has them.


class _CountingFile:
    """Writes in small steps, and keeps any error for later: torch would hide it, or abort as it closes its archive."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size = 0
        self._file = file
        self._error: Exception | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view) if self._error is None else 0, _WRITE_BYTES):
                self._file.write(view[start : start + _WRITE_BYTES])
        except Exception as error:
            self._error = error
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        pass

    def add(self, value: Any, save: Callable[[Any, Any], object]) -> Span:
        start = self.size
        save(value, self)
        if self._error is not None:
            raise self._error
        return start, self.size - start


class CheckpointWrite:
    """One rank's share in writing one checkpoint. Equal boxes of different ranks are written once."""

    def __init__(
        self, snapshot: Snapshot, folder: CheckpointFolder, peers: Peers, retry: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._snapshot, self._folder, self._peers, self._retry = snapshot, folder, peers, retry
        self._boxes: dict[BoxId, Any] = {}
        self._held_by_rank: list[dict[str, _Held]] = []

    def run(self, series: str, writer: str, choose_name: Callable[[], str]) -> str:
        """Write this rank's file, and return the checkpoint's name once it is complete. Any rank's error is raised."""
        held = {key: self._describe(key, each) for key, each in self._snapshot.tensors.items()}
        offer = self._snapshot.place, held
        name, assigned = self._peers.agree("plan", offer, lambda offers: self._plan(offers, choose_name))
        outcome: _Part | OSError
        try:
            # With the writer in its name, a file cannot be replaced by that of a lost rank which is still running.
            outcome = self._retry(lambda: self._write_part(name, f"__{self._peers.rank}_{writer}.distcp", assigned))
        except Exception as error:
            outcome = OSError(f"rank {self._peers.rank} could not write its part: {error}")

        def commit(parts: list[Any]) -> list[None]:
            for part in parts:
                if isinstance(part, OSError):
                    raise part
            self._retry(lambda: self._commit(name, series, parts))
            return [None] * len(parts)

        self._peers.agree("commit", outcome, commit)
        return str(name)

    def _describe(self, key: str, held: Pieces) -> _Held:
        ids = {(key, at, pieces.digest(box) if held.may_be_replicated else ""): box for at, box in held.boxes.items()}
        self._boxes |= ids
        return _Held(held.path, held.shape, held.dtype, {each: tuple(box.shape) for each, box in ids.items()})

    def _plan(self, offers: list[Any], choose_name: Callable[[], str]) -> list[tuple[str, set[BoxId]]]:
        """On rank 0: give each box to the rank that has it and has the least to write."""
        holders, sizes = defaultdict[BoxId, list[int]](list), {}
        for rank, (place, held) in enumerate(offers):
            if place != offers[0][0]:
                raise RuntimeError(
                    f"rank 0 is {offers[0][0]}, and rank {rank} is {place}. All ranks must run the same iterations"
                )
            self._held_by_rank.append(held)
            for box, shape in (item for tensor in held.values() for item in tensor.boxes.items()):
                holders[box].append(rank)
                sizes[box] = math.prod(shape)
        loads, assigned = Counter[int](), [set[BoxId]() for _ in offers]
        for box in sorted(holders, key=lambda each: (len(holders[each]), -sizes[each])):
            rank = min(holders[box], key=loads.__getitem__)
            loads[rank] += sizes[box]
            assigned[rank].add(box)
        name = self._retry(choose_name)
        return [(name, each) for each in assigned]

    def _write_part(self, name: str, file_name: str, assigned: set[BoxId]) -> _Part:
        import torch

        written, record = [], self._snapshot.record

        def fill(target: IO[bytes]) -> None:
            file = _CountingFile(target)
            record_span = file.add(record, pickle.dump)
            boxes = {each: file.add(box, torch.save) for each, box in self._boxes.items() if each in assigned}
            others = _other_values(record["state"]) if self._peers.rank == 0 else ()
            values = {path: file.add(value, torch.save) for path, value in others}
            written.append(_Part(file_name, file.size, boxes, record_span, values))

        self._folder.storage.write(f"{name}/{file_name}", fill)
        return written[-1]

    def _commit(self, name: str, series: str, parts: list[_Part]) -> None:
        """On rank 0: write our index and torch's, and then the manifest."""
        stored = {box: [part.file, *span] for part in parts for box, span in part.boxes.items()}

        def entry(held: _Held) -> dict[str, Any]:
            boxes = [[box[1], sizes, *stored[box]] for box, sizes in held.boxes.items()]
            return {"shape": held.shape, "dtype": str(held.dtype).removeprefix("torch."), "boxes": boxes}

        common, own = _merge(self._held_by_rank)
        index = {
            "records": [[part.file, *part.record] for part in parts],
            "tensors": {key: entry(held) for key, held in common.items()},
            "own": [{key: entry(held) for key, held in each.items()} for each in own],
        }
        tensors = {key: (held.path, held.shape, held.dtype, entry(held)["boxes"]) for key, held in common.items()}
        values = {path: (parts[0].file, *span) for path, span in parts[0].values.items()}
        index_bytes, storage = json.dumps(index).encode(), self._folder.storage
        try:
            metadata = pickle.dumps(dcp.metadata(tensors, values))
        except (AttributeError, TypeError) as error:  # We do not read it ourselves.
            uplink.notify_once(f"torch's own tools cannot read these checkpoints, as its format has changed: {error}")
        else:
            storage.write(f"{name}/{dcp.METADATA_FILE}", lambda file: file.write(metadata))
        storage.write(f"{name}/{INDEX}", lambda file: file.write(index_bytes))
        files = {INDEX: len(index_bytes)} | {part.file: part.size for part in parts}
        self._retry(lambda: self._folder.commit(name, series, files, self._snapshot.score, **self._snapshot.details))


def _merge(held_by_rank: list[dict[str, _Held]]) -> tuple[dict[str, _Held], list[dict[str, _Held]]]:
    """Join the ranks' boxes into whole tensors, lower ranks first, and list each rank's tensors that differ."""
    common: dict[str, _Held] = {}
    taken: dict[tuple[str, Offsets], BoxId] = {}
    own: list[dict[str, _Held]] = [{} for _ in held_by_rank]
    for rank, held in enumerate(held_by_rank):
        for key, tensor in held.items():
            whole = common.setdefault(key, tensor._replace(boxes={}))
            if (whole.shape, whole.dtype) != (tensor.shape, tensor.dtype) or any(
                taken.get(box[:2], box) != box for box in tensor.boxes
            ):
                own[rank][key] = tensor
            else:
                whole.boxes.update(tensor.boxes)
                taken |= {box[:2]: box for box in tensor.boxes}
    return common, own


class _TensorKey(str):
    """Stands for a tensor in a pickled state."""


def _other_values(state: Mapping[str, bytes]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The state's values that are not tensors, at the paths where torch's `load` looks for them."""

    def is_split(value: Any) -> bool:
        if type(value) is list and len(value) <= _LONGEST_LIST_SPLIT:
            return any(type(each) is _TensorKey or isinstance(each, Mapping) or is_split(each) for each in value)
        return isinstance(value, Mapping) or (type(value) is list and _TensorKey in map(type, value))

    def walk(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        if len(path) < _LONGEST_LIST_SPLIT and is_split(value):
            for key, part in enumerate(value) if type(value) is list else ((str(k), v) for k, v in value.items()):
                yield from walk((*path, key), part)
        elif type(value) is not _TensorKey and _is_plain_data(value):
            yield path, value

    class Unpickler(pickle.Unpickler):
        """Gives each tensor's key in its place."""

        def persistent_load(self, reference: Any) -> Any:
            return reference["value"] if "value" in reference else _TensorKey(reference["key"])

    for name, pickled in state.items():
        # The user's classes may expect real tensors as they are unpickled. Our own loading does not use this copy.
        with log.ignoring(Exception, doing=f"listing the values of `{name}` for torch's tools"):
            yield from walk((name,), Unpickler(io.BytesIO(pickled)).load())


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str, bytes)
