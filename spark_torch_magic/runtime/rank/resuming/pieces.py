"""Takes a rank's part of a tensor apart into boxes, which are what a checkpoint stores, and puts one together again."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..results import sharded

_LARGEST_PIECE_BYTES = 32 << 20  # Loading needs memory for one piece beside the tensors.
Offsets = tuple[int, ...]


class Pieces(NamedTuple):
    """A copy on the CPU of what one rank has of a tensor."""

    path: tuple[Any, ...]  # Where the tensor is in the state.
    shape: tuple[int, ...]  # Of the whole tensor.
    dtype: Any
    boxes: dict[Offsets, Any]  # By where each begins in the whole tensor.
    may_be_replicated: bool


def _boxes(shape: Sequence[int], positions: Sequence[Any]) -> Iterator[tuple[Offsets, tuple[slice, ...]]]:
    """The contiguous boxes of a rank's part: where each begins in the whole tensor, and where it is in the part."""
    runs_by_dim = []
    for size, indices in zip(shape, positions, strict=True):
        if indices is None:
            runs_by_dim.append([(0, slice(0, size))])
            continue
        gaps = ((indices[1:] - indices[:-1]) != 1).nonzero().flatten() + 1
        edges = itertools.pairwise([0, *gaps.tolist(), len(indices)])
        runs_by_dim.append([(int(indices[start]), slice(start, stop)) for start, stop in edges if stop > start])
    for runs in itertools.product(*runs_by_dim):
        yield tuple(offset for offset, _ in runs), tuple(within for _, within in runs)


def copy_pieces(path: tuple[Any, ...], tensor: Any, world_size: int) -> Pieces:
    import torch

    local, positions, may_be_replicated = tensor.detach(), [None] * tensor.ndim, world_size > 1
    if sharded.is_dtensor(tensor):
        mesh, placements = tensor.device_mesh, tensor.placements
        if any(each.is_partial() for each in placements):
            raise ValueError("it holds a DTensor with a Partial placement. Keep its `full_tensor()` instead")
        if mesh.get_coordinate() is None:
            return Pieces(path, tuple(tensor.shape), tensor.dtype, {}, False)
        local, positions = local.to_local(), sharded.own_positions(tensor.shape, mesh, placements)
        may_be_replicated = mesh.size() < world_size or any(each.is_replicate() for each in placements)
    boxes = {}
    for offsets, within in _boxes(tensor.shape, positions):
        box = local[within]
        rows = max(1, _LARGEST_PIECE_BYTES // max(1, math.prod(box.shape[1:]) * box.element_size()))
        for number, part in enumerate(box.split(rows) if box.ndim else [box]):
            start = (offsets[0] + number * rows, *offsets[1:]) if offsets else ()
            boxes[start] = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
    return Pieces(path, tuple(tensor.shape), tensor.dtype, boxes, may_be_replicated)


def assemble(
    shape: Sequence[int],
    dtype: Any,
    positions: Sequence[Any],
    stored: Sequence[tuple[Sequence[int], Sequence[int], Callable[[], Any]]],
) -> Any:
    """Build on the CPU the part of a tensor at these positions, or return None if some of it is not stored.

    Each stored box has its offsets, its sizes and a function that reads it. Only those that are needed are read.
    """
    import torch

    sizes = [size if indices is None else len(indices) for size, indices in zip(shape, positions, strict=True)]
    part, filled = torch.empty(sizes, dtype=dtype, device="cpu"), 0
    for offsets, within in _boxes(shape, positions):
        ends = [start + each.stop - each.start for start, each in zip(offsets, within, strict=True)]
        for stored_offsets, stored_sizes, read in stored:
            limits = zip(offsets, ends, stored_offsets, stored_sizes, strict=True)
            overlap = [range(max(start, at), min(end, at + size)) for start, end, at, size in limits]
            if all(overlap):
                part[within][_relative(overlap, offsets)] = read()[_relative(overlap, stored_offsets)]
                filled += math.prod(map(len, overlap))
    return part if filled == part.numel() else None


def _relative(box: Sequence[range], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(each.start - at, each.stop - at) for each, at in zip(box, origin, strict=True))


def digest(tensor: Any) -> str:
    """A hash of a contiguous CPU tensor's type, shape and bytes."""
    hashed = hashlib.sha1(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), usedforsecurity=False)
    if size := tensor.numel() * tensor.element_size():
        hashed.update((ctypes.c_char * size).from_address(tensor.data_ptr()))  # numpy lacks some of torch's types.
    return hashed.hexdigest()
