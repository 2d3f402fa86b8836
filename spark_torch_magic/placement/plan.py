"""How many ranks run where, on which devices. Pure functions."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import LaunchError
from ..runtime.layout import Plan
from ..settings import Settings

DEFAULT_CPU_RANKS = 2


def _backend(settings: Settings, on_gpu: bool) -> str:
    if settings.framework != "torch":
        return "none"
    backend = (settings.backend or ("nccl" if on_gpu else "gloo")).lower()
    if backend == "nccl" and not on_gpu:
        raise LaunchError("The nccl backend needs GPUs, and this job runs on CPUs. Use --backend gloo.")
    return backend


def _ranks_on_one_machine(settings: Settings, gpus: Sequence[str], machine: str) -> tuple[int, tuple[str, ...]]:
    on_gpu = bool(gpus) if settings.use_gpu is None else settings.use_gpu
    if on_gpu and not gpus:
        raise LaunchError(
            f"GPUs were asked for, but {machine} shows none. Check CUDA_VISIBLE_DEVICES and that torch is a "
            "CUDA build, or pass --cpu (use_gpu=False)."
        )
    ranks = settings.num_processes or (len(gpus) if on_gpu else DEFAULT_CPU_RANKS)
    if on_gpu and ranks > len(gpus):
        raise LaunchError(
            f"{ranks} ranks need {ranks} GPUs, but {machine} shows {len(gpus)} ({', '.join(gpus)}), and ranks "
            f"cannot share one. Pass -n {len(gpus)}, or --cpu."
        )
    if ranks > settings.max_local_ranks:
        raise LaunchError(
            f"{ranks} ranks on one machine is over the limit of {settings.max_local_ranks}. Pass a smaller -n, "
            "or raise TorchDistribute.max_local_ranks."
        )
    return ranks, tuple(gpus[:ranks]) if on_gpu else ()


def plan_local(settings: Settings, visible_gpus: Sequence[str]) -> Plan:
    ranks, gpus = _ranks_on_one_machine(settings, visible_gpus, "this machine")
    return Plan(
        on_spark=False,
        nodes=1,
        ranks_per_node=ranks,
        gpus_per_node=(len(gpus),) if gpus else (),
        backend=_backend(settings, bool(gpus)),
        gpus=gpus,
        framework=settings.framework,
        restarts=settings.restarts,
    )


def describe(plan: Plan) -> str:
    ranks = f"{plan.world_size} rank{'s' * (plan.world_size != 1)}"
    where = f"in {plan.nodes} Spark barrier task{'s' * (plan.nodes != 1)}" if plan.on_spark else "on this machine"
    devices = "CPU"
    if plan.gpus_per_node:
        devices = f"GPUs {', '.join(plan.gpus)}" if plan.gpus else "the GPUs that Spark assigns"
    return f"{ranks} {where}, on {devices}, backend {plan.backend}"
