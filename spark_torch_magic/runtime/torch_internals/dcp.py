"""The private parts of the format of `torch.distributed.checkpoint`, which torch promises to keep readable."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

METADATA_FILE = ".metadata"
MODULE = "torch.distributed.checkpoint"


def metadata(tensors: Mapping[str, Any], values: Mapping[tuple[Any, ...], tuple[str, int, int]]) -> Any:
    """The contents of a checkpoint's `.metadata`.

    `tensors` has, by key, a path, a shape, a dtype and boxes: offsets, sizes, a file, a start and a length. `values`
    has the file, start and length of each other value, by its path.
    """
    import torch
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint import metadata as api

    items, paths, stored = {}, {}, {}
    for path, span in values.items():
        key = ".".join(map(str, path))
        items[key], paths[key] = api.BytesStorageMetadata(), path
        stored[api.MetadataIndex(key)] = filesystem._StorageInfo(*span)
    for key, (path, shape, dtype, boxes) in tensors.items():
        chunks = [api.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes, *_ in boxes]
        items[key], paths[key] = api.TensorStorageMetadata(api.TensorProperties(dtype), torch.Size(shape), chunks), path
        stored |= {api.MetadataIndex(key, offsets): filesystem._StorageInfo(*span) for offsets, _, *span in boxes}
    return api.Metadata(items, paths, stored)
