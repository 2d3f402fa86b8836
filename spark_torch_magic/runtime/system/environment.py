"""Builds the environment variables of each node and rank, following torchrun's."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence

from ..protocol.messages import RankSpec
from ..protocol.plan import Plan

FIGURE_BACKEND = "module://spark_torch_magic.runtime.rank.output.figures"
# torchrun sets these for each worker, so any values inherited from the caller are stale.
RANK_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "NODE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"}
    | {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "TF_CONFIG"}
    | {f"TORCHELASTIC_{name}" for name in ("RESTART_COUNT", "MAX_RESTARTS", "RUN_ID", "USE_AGENT_STORE")}
)
# Sent to Spark's ranks, since local ranks inherit them. The first two are set by Lightning's `seed_everything`.
FORWARDED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "PYTHONBREAKPOINT")
# What ipykernel sets for itself, with the values that it uses.
_KERNEL_VARIABLES = {
    "CLICOLOR": "1",
    "CLICOLOR_FORCE": "1",
    "FORCE_COLOR": "1",
    "GIT_PAGER": "cat",
    "PAGER": "cat",
    "PYDEVD_USE_FRAME_EVAL": "NO",
    "TERM": "xterm-color",
}


def node_environment(
    inherited: Mapping[str, str], chosen: Mapping[str, str], gpus: Sequence[str], threads: int, interface: str
) -> dict[str, str]:
    """Build the environment that all of a node's ranks share. `chosen` is the user's `--env`."""
    env = {
        name: value
        for name, value in inherited.items()
        if name not in RANK_VARIABLES
        and not name.startswith(("JPY_", "TORCHELASTIC_"))
        and _KERNEL_VARIABLES.get(name) != value
    }
    env.update(MPLBACKEND=FIGURE_BACKEND, PYTHONUNBUFFERED="1")
    env.setdefault("PYTHONHASHSEED", "0")  # As Spark does, so that all ranks order a set of strings alike.
    env.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if interface:
        # By default gloo listens on the address of the host name, which may not resolve.
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
        env.setdefault("TP_SOCKET_IFNAME", interface)  # So does RPC.
        env.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # As UTF-8 bytes, which this process can pass on whatever its locale can encode.
    env.update({name: os.fsdecode(value.encode(errors="surrogateescape")) for name, value in chosen.items()})
    env["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus))
    if "HIP_VISIBLE_DEVICES" in env:  # ROCm prefers it.
        env["HIP_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"]
    return env


def free_ports(plan: Plan, address: str) -> tuple[int, ...]:
    """Find a free port for each of a node's TensorFlow workers, which cannot be handed an open socket."""
    if plan.framework != "tensorflow" or (plan.world_size == 1 and not plan.on_spark):
        return ()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((address, 0), family=family)) for _ in plan.ranks_of(0)]
        # A worker listens only after seconds of imports. Closing a connection at this end first leaves the port in
        # TIME_WAIT for a minute, during which the system gives it to nobody who does not ask for it.
        for probe in probes:
            with contextlib.suppress(OSError), socket.create_connection(probe.getsockname()[:2], timeout=1):
                probe.accept()[0].close()
        return tuple(probe.getsockname()[1] for probe in probes)


def rank_specs(
    plan: Plan,
    node: int,
    gpus: Sequence[str],
    master: tuple[str, int],
    run_id: str,
    attempt: int,
    cluster: Sequence[tuple[str, int]] = (),
) -> tuple[RankSpec, ...]:
    specs = []
    for local_rank, rank in enumerate(plan.ranks_of(node)):
        env = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": node,
            "NODE_RANK": node,
            "ROLE_RANK": rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": plan.world_size,
            "LOCAL_WORLD_SIZE": plan.ranks_per_node,
            "GROUP_WORLD_SIZE": plan.nodes,
            "ROLE_WORLD_SIZE": plan.world_size,
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": plan.restarts,
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        device = f"cuda:{list(dict.fromkeys(gpus)).index(gpus[local_rank])}" if gpus else "cpu"
        if gpus and gpus[local_rank].startswith("MIG-"):
            # CUDA gives a process only one MIG instance, however many are listed.
            env["CUDA_VISIBLE_DEVICES"], device = gpus[local_rank], "cuda:0"
        if cluster:
            workers = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in cluster]
            env["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}})
        specs.append(RankSpec(rank, device, {name: str(value) for name, value in env.items()}, plan.shares_gpus))
    return tuple(specs)


def digests(names: Iterable[str]) -> dict[str, str]:
    """Hash each of these variables that is set, so that two machines can compare values without sending them."""
    return {name: hashlib.sha256(os.fsencode(os.environ[name])).hexdigest() for name in names if name in os.environ}


def assigned_in(script: str) -> set[str]:
    """Name the environment variables that a script's source sets."""
    return set(
        re.findall(r"""(?:environ\[|environ\.setdefault\(|putenv\()\s*["'](\w+)["']\s*(?:,|\]\s*=[^=])""", script)
    )
