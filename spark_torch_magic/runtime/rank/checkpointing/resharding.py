"""Loads a checkpoint, and makes each tensor that was sharded a DTensor of this job's ranks."""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
from collections.abc import Callable
from typing import IO, Any

from ...torch_internals import c10d, dtensor, features
from ..patches import torch_meshes
from ..results import sharded
from ..uplink import current, uplink
from . import marks

_NO_GROUP = (
    "load_checkpoint gave whole tensors in place of sharded ones, since there is no process group. For a sharded "
    "model, call it after init_process_group."
)


def load(file: IO[bytes], name: str) -> Any:
    """Load a checkpoint to the CPU, and shard its marked tensors. `name` is the checkpoint's, for error messages."""
    import torch

    if sharded.has_mesh:
        features.SHARDED_TENSORS.require()  # Otherwise the marks might go unseen, and the tensors stay whole.

    def rebuild(real: Callable[..., Any], *arguments: Any) -> Any:
        return _reshard(real(*arguments), name)

    class Resharder(pickle.Unpickler):
        """Replaces each marked tensor as it is unpickled, so that all references to it get the same DTensor."""

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return functools.partial(rebuild, found) if (module, name) in dtensor.REBUILD_FUNCTIONS else found

    module = types.ModuleType("pickle")
    vars(module)["Unpickler"] = Resharder
    return torch.load(file, map_location="cpu", pickle_module=module, weights_only=False)


def _reshard(tensor: Any, name: str) -> Any:
    """The DTensor for a marked tensor. Any other tensor is returned as it is."""
    import torch.distributed as dist

    if is_old := sharded.is_dtensor(tensor):  # Older releases pickled rank 0's DTensors as they were.
        if (values := sharded.assemble(tensor, [sharded.own_piece(tensor)])) is None:
            raise RuntimeError(
                f"{name} holds only rank 0's shard of its tensors: an older release of spark_torch_magic saved it "
                "without the other ranks' shards, so it cannot be resumed from. Use a new --checkpoint-dir."
            )
    elif (mark := vars(tensor).pop(marks.ATTRIBUTE, None)) is None:
        return tensor
    elif mark["version"] > marks.VERSION:
        raise RuntimeError(f"{name} was saved by a newer release of spark_torch_magic. Upgrade to load it.")
    else:
        values = tensor.detach()
    if dist.is_initialized():
        values = _distribute(values, marks.describe(tensor) if is_old else mark, name)
    else:
        uplink.notify(_NO_GROUP)
    return marks.like(values, tensor)


def layout_for(mark: marks.Mark, name: str) -> tuple[Any, list[Any]]:
    """This job's mesh for a marked tensor, and the tensor's placements."""
    api = dtensor.import_api()
    features.SHARDED_TENSORS.require()
    placements = [
        dtensor.strided_shard(*each) if each[1:] else api.Shard(*each) if each else api.Replicate()
        for each in mark["placements"]
    ]
    return _mesh_for(mark, name), placements


def _distribute(whole: Any, mark: marks.Mark, name: str) -> Any:
    """Make a DTensor from a whole tensor. Every rank has the whole, so each takes its own part with no collective."""
    import torch

    api, (mesh, placements) = dtensor.import_api(), layout_for(mark, name)
    part = whole
    if mesh.get_coordinate() is not None:
        for dim, positions in enumerate(sharded.own_positions(whole.shape, mesh, placements)):
            part = part if positions is None else part.index_select(dim, positions)
    with torch.no_grad():
        return api.DTensor.from_local(part, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride())


def _mesh_for(mark: marks.Mark, name: str) -> Any:
    """The mesh for a marked tensor: one that the job has made, or else a new one equal to the one that it will make."""
    import torch
    import torch.distributed as dist

    ranks, shape, names = torch.tensor(mark["root_ranks"], device="cpu"), mark["shape"], mark["names"]
    is_flat = ranks.ndim == 1 and len(ranks) == mark["world_size"]
    if is_flat and len(ranks) != dist.get_world_size():
        ranks, shape = torch.arange(dist.get_world_size(), device="cpu"), (dist.get_world_size(),)
    device_type = "cpu" if current.device == "cpu" else mark["device_type"]
    # A strided shard's split factor is the size of another dimension, so the mesh must have the same shape.
    is_strided = any(each[1:] for each in mark["placements"])
    if (mesh := _find_existing_mesh(device_type, names, shape, is_strided)) is not None:
        return mesh
    root = _find_existing_mesh(device_type, mark["root_names"], tuple(ranks.shape), is_strided)
    if root is None and (is_flat or mark["world_size"] == dist.get_world_size()):
        root = dist.device_mesh.DeviceMesh(device_type, ranks, mesh_dim_names=mark["root_names"] or None)
    if root is not None and names == mark["root_names"]:
        return root
    if root is not None and set(names) <= set(mark["root_names"]):
        return root[names if names[1:] else names[0]]
    raise RuntimeError(
        f"{name} was sharded over a mesh of shape {shape}{f' named {names}' * bool(names)}, on {mark['world_size']} "
        f"ranks, and this job has no mesh that fits. Make one with {'that shape' if is_strided else 'those names'} "
        "before load_checkpoint, or open the file with torch.load in the notebook for whole tensors."
    )


def _find_existing_mesh(device_type: str, names: tuple[str, ...], shape: tuple[int, ...], needs_shape: bool) -> Any:
    """Of the job's live meshes with these dimension names, the one that fits best. None if there is none."""
    fitting = {}
    for (its_type, its_names, its_shape), mesh in torch_meshes.newest.items():
        if its_names == names and len(its_shape) == len(shape) and (its_shape == shape or not needs_shape):
            with contextlib.suppress(RuntimeError, LookupError, AttributeError, AssertionError):  # It has no group.
                if mesh.get_group(0) in c10d.live_groups():
                    fitting[its_shape == shape, its_type == device_type] = mesh
    return fitting[max(fitting)] if fitting else None
