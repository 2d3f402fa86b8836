"""torch's process groups.

- `init_process_group` accepts that a cell has a group already, and always meets at the agent's store, under a prefix
  of its own. So code written for a script, or for another launcher's port, runs unchanged.
- Every group is kept alive, since freeing one can deadlock.
- A group that asks for "nccl" gets gloo beside it in a cell, and in its place where ranks share a GPU.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from datetime import timedelta
from types import ModuleType
from typing import Any

from ...protocol.plan import GPU_BACKEND
from .. import groups
from .applying import expect_parameters, replace, when_imported

_DEFAULT_TIMEOUT = timedelta(minutes=30)


def install(shares_gpu: bool) -> None:
    groups.remember_store_address()
    when_imported("torch.distributed", _patch_init, otherwise="a cell cannot call init_process_group itself")
    otherwise = "freeing a DDP model may hang, and GPU groups take no CPU tensors"
    when_imported("torch.distributed", functools.partial(_patch_making, shares_gpu=shares_gpu), otherwise=otherwise)


def _patch_making(dist: ModuleType, shares_gpu: bool) -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    real, world = c10d._new_process_group_helper, c10d._world
    expect_parameters(real, "backend")
    signature = inspect.signature(real)

    @functools.wraps(real)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        is_widened = groups.nccl_takes_cpu_tensors and asked == "nccl"
        if is_widened:
            call.arguments["backend"] = dist.Backend(GPU_BACKEND)
        elif shares_gpu and ("nccl" in asked or asked == "undefined"):  # Device meshes and libraries ask for it.
            call.arguments["backend"] = dist.Backend("gloo")
        groups.kept_alive.append(made := real(*call.args, **call.kwargs))
        if is_widened and (entry := world.pg_map.get(made[0])):
            world.pg_map[made[0]] = (asked, *entry[1:])
        return made

    c10d._new_process_group_helper = new_group


def _patch_init(dist: ModuleType) -> None:
    if not dist.is_available():
        return
    real = dist.distributed_c10d.init_process_group
    expect_parameters(real, "backend", "init_method", "timeout", "world_size", "rank", "store")
    signature, generations = inspect.signature(real), itertools.count()

    @functools.wraps(real)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        options = dict(signature.bind(*args, **kwargs).arguments)
        if groups.made_for_cell is not None and groups.made_for_cell is dist.group.WORLD:
            groups.made_for_cell = None
            if _asks_for_nothing_new(dist, options):
                return
            dist.destroy_process_group()
        address = groups.store_address
        by_env = options.get("store") is None and options.get("init_method") in (None, "env://")
        if (
            address
            and by_env
            and not dist.is_initialized()
            and options.get("world_size", -1) in (-1, address.world_size)
        ):
            # Without a prefix of its own, a second group would read the first one's stale addresses.
            prefix = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(generations)}"
            store = groups.connect_to_store(address, prefix, options.get("timeout") or _DEFAULT_TIMEOUT)
            options.update(store=store, init_method=None, world_size=address.world_size)
            if options.get("rank", -1) == -1:
                options["rank"] = address.rank
        real(**options)

    for module in (dist.distributed_c10d, dist):
        replace(module, "init_process_group", init_process_group)


def _asks_for_nothing_new(dist: ModuleType, options: dict[str, Any]) -> bool:
    present = {
        "backend": dist.get_backend(),
        "init_method": "env://",
        "rank": dist.get_rank(),
        "world_size": dist.get_world_size(),
    }
    return all(value in (None, present.get(name)) for name, value in options.items())
