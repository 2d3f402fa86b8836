"""Process groups on a rank, and the store where they meet."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import socket
from datetime import timedelta
from types import ModuleType
from typing import Any

from ...system import imports, torch_versions
from ...system.environment import GPU_BACKEND

# If a DDP model is a gloo group's last owner, freeing it joins a thread that needs the GIL: a deadlock.
_kept_alive: list[Any] = []
_made_for_cell: Any = None
_agent_env: dict[str, str] = {}
_nccl_takes_cpu_tensors = False


def host_store(listener: int, *, multi_tenant: bool = False) -> Any:
    """Serve the store on a socket that is already bound: no race for the port, and no other interface."""
    from torch.distributed import TCPStore

    with socket.socket(fileno=os.dup(listener)) as bound:
        host, port = bound.getsockname()[:2]
    options = torch_versions.store_server_options(listener)
    return TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=multi_tenant, **options)


def make_default(backend: str) -> None:
    global _nccl_takes_cpu_tensors
    import torch.distributed as dist

    # Users' code and libraries compare `get_backend()` with "nccl", so our GPU groups keep that name.
    _nccl_takes_cpu_tensors = backend == GPU_BACKEND
    dist.init_process_group("nccl" if _nccl_takes_cpu_tensors else backend)
    treat_default_as_ours()


def treat_default_as_ours() -> None:
    """The next `init_process_group` then keeps or replaces it, and does not fail."""
    global _made_for_cell
    import torch.distributed as dist

    _made_for_cell = dist.group.WORLD


def install(*, shares_gpu: bool) -> None:
    # Read now: tutorials overwrite these with values that only suit their own launcher.
    env = {name: os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")}
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        env = {}
    _agent_env.update(env)
    imports.when_imported("torch.distributed", functools.partial(_patch, env=env, shares_gpu=shares_gpu))


def meet(purpose: str, timeout: timedelta) -> tuple[Any, int, int] | None:
    """A corner of the agent's store, which outlives every group, with this rank and the number of ranks."""
    import torch.distributed as dist

    if not (env := _agent_env):
        return None
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timeout)
    return dist.PrefixStore(purpose, store), int(env["RANK"]), int(env["WORLD_SIZE"])


def side_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A CPU group that works whatever the user's code did to its own."""
    import torch.distributed as dist

    _kept_alive.append(group := dist.ProcessGroupGloo(store, rank, size, timeout))
    return group


def _patch(dist: ModuleType, env: dict[str, str], shares_gpu: bool) -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    real_new_group, real_init = c10d._new_process_group_helper, c10d.init_process_group
    signature, group_signature = inspect.signature(real_init), inspect.signature(real_new_group)
    generations = itertools.count()

    @functools.wraps(real_new_group)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = group_signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        is_widened = _nccl_takes_cpu_tensors and asked == "nccl"
        if is_widened:
            call.arguments["backend"] = dist.Backend(GPU_BACKEND)
        elif shares_gpu and ("nccl" in asked or asked == "undefined"):  # Device meshes and libraries ask for it.
            call.arguments["backend"] = dist.Backend("gloo")
        _kept_alive.append(made := real_new_group(*call.args, **call.kwargs))
        if is_widened and (entry := c10d._world.pg_map.get(made[0])):
            c10d._world.pg_map[made[0]] = (asked, *entry[1:])
        return made

    @functools.wraps(real_init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        global _made_for_cell
        options = dict(signature.bind(*args, **kwargs).arguments)
        if _made_for_cell is not None and _made_for_cell is dist.group.WORLD:
            _made_for_cell = None
            if _asks_for_nothing_new(dist, options):
                return
            dist.destroy_process_group()
        by_env = options.get("store") is None and options.get("init_method") in (None, "env://")
        if env and by_env and not dist.is_initialized():
            world_size = int(env["WORLD_SIZE"])
            if options.get("world_size", -1) in (-1, world_size):
                timeout = options.get("timeout") or timedelta(minutes=30)
                store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timeout)
                # Without a prefix of its own, a second group would read the first one's stale addresses.
                prefix = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(generations)}"
                options.update(store=dist.PrefixStore(prefix, store), init_method=None, world_size=world_size)
                if options.get("rank", -1) == -1:
                    options["rank"] = int(env["RANK"])
        real_init(**options)

    c10d._new_process_group_helper = new_group
    for module in (c10d, dist):
        vars(module)["init_process_group"] = init_process_group


def _asks_for_nothing_new(dist: ModuleType, options: dict[str, Any]) -> bool:
    present = {
        "backend": dist.get_backend(),
        "init_method": "env://",
        "rank": dist.get_rank(),
        "world_size": dist.get_world_size(),
    }
    return all(value in (None, present.get(name)) for name, value in options.items())
