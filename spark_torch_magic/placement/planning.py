"""Plans a job: how many ranks run where, and on which devices. Pure functions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import LaunchError
from ..rank_range import RankRange
from ..runtime.protocol.plan import GPU_BACKEND, Plan
from ..runtime.system.devices import SELECTION_VARIABLES
from ..runtime.system.environment import RANK_VARIABLES
from ..settings import Settings

DEFAULT_CPU_RANKS = 2


def _backend(settings: Settings, on_gpu: bool, gpus: Sequence[str]) -> str:
    if settings.framework != "torch":
        return "none"
    has_own_gpus = on_gpu and len(set(gpus)) == len(gpus)
    backend = (settings.backend or (GPU_BACKEND if has_own_gpus else "gloo")).lower()
    if "nccl" in backend and not on_gpu:
        raise LaunchError("The nccl backend needs GPUs, and this job runs on CPUs. Use --backend gloo.")
    return backend


def _ranks_on_one_machine(
    settings: Settings, gpus: Sequence[str], machine: str, cores: int | None, per_task: int = 1
) -> tuple[int, tuple[str, ...]]:
    on_gpu = bool(gpus) if settings.use_gpu is None else settings.use_gpu
    if on_gpu and not gpus:
        raise LaunchError(
            f"GPUs were asked for, but {machine} shows none: spark.driver.resource.gpu.amount is unset, and it sees "
            "none itself. Check CUDA_VISIBLE_DEVICES and that torch is a CUDA or ROCm build, or pass --cpu "
            "(use_gpu=False)."
            if settings.on_spark
            else "GPUs were asked for, but this machine, the driver, shows none. Check CUDA_VISIBLE_DEVICES and that "
            "torch is a CUDA or ROCm build, or pass --cpu (use_gpu=False)."
        )
    ranks = settings.num_processes or (len(gpus) if on_gpu else DEFAULT_CPU_RANKS)
    if isinstance(ranks, RankRange):
        room = min(len(gpus) if on_gpu else cores or ranks.most, settings.max_local_ranks)
        ranks = _whole_tasks(ranks, per_task if on_gpu else 1).fit(room - room % per_task if on_gpu else room)
    if on_gpu and ranks > len(gpus):
        shortage = f"{ranks} ranks need {ranks} GPUs, but {machine} shows {len(gpus)} ({', '.join(gpus)})"
        if settings.framework != "torch":
            raise LaunchError(f"{shortage}, and TensorFlow workers cannot share one. Pass -n {len(gpus)}, or --cpu.")
        if "nccl" in (settings.backend or "").lower():
            raise LaunchError(
                f"{shortage}, and NCCL ranks cannot share one. Pass -n {len(gpus)}, or leave out --backend to share "
                "over gloo."
            )
    if ranks > settings.max_local_ranks:
        raise LaunchError(
            f"{ranks} ranks on one machine is over the limit of {settings.max_local_ranks}. Pass a smaller -n, "
            "or raise TorchDistribute.max_local_ranks."
        )
    return ranks, tuple(gpus[rank % len(gpus)] for rank in range(ranks)) if on_gpu else ()


def _whole_tasks(wanted: RankRange, per_task: int) -> RankRange:
    """Narrow a range to the multiples of a task's ranks. With none in it, its most is left, to be refused."""
    least, most = math.ceil(wanted.least / per_task) * per_task, wanted.most // per_task * per_task
    return RankRange(least, most) if least <= most else RankRange(wanted.most, wanted.most)


def plan_local(settings: Settings, visible_gpus: Sequence[str], cores: int | None = None) -> Plan:
    ranks, gpus = _ranks_on_one_machine(settings, visible_gpus, "this machine", cores)
    return Plan(
        on_spark=False,
        shares_files=True,
        nodes=1,
        # One TensorFlow worker drives all of a machine's GPUs.
        ranks_per_node=1 if gpus and settings.framework == "tensorflow" else ranks,
        gpus_per_node=(len(gpus),) if gpus else (),
        backend=_backend(settings, bool(gpus), gpus),
        gpus=gpus,
        framework=settings.framework,
        restarts=settings.restarts,
        launcher=settings.launcher,
    )


@dataclass(frozen=True)
class Cluster:
    """What planning needs to know about a SparkSession."""

    on_one_machine: bool  # A `local[N]` master.
    task_gpu_amount: str = ""
    driver_gpus: tuple[str, ...] | None = None  # None if they cannot be seen from here.
    slots: int | None = None
    gpus_per_executor: int = 0
    executors: int | None = None


def plan_spark(settings: Settings, cluster: Cluster, gpu_resource: str = "gpu") -> Plan:
    """Plan a job on Spark. For a range of ranks, this is the largest plan, which `Plan.within` cuts down."""
    key, wanted = f"spark.task.resource.{gpu_resource}.amount", settings.num_processes
    try:
        amount = float(cluster.task_gpu_amount or 0)
    except ValueError:
        raise LaunchError(f"{key} must be a number, not {cluster.task_gpu_amount!r}.") from None
    per_task, gpus = max(1, int(amount)), tuple[str, ...]()
    step = per_task if settings.framework == "torch" else 1
    most = wanted.most if isinstance(wanted, RankRange) else wanted
    if cluster.on_one_machine:
        known = cluster.driver_gpus
        if known is None:  # If the user insists, each task counts along the GPUs that it finds.
            known = tuple(map(str, range(most or 1))) if settings.use_gpu else ()
        count, gpus = _ranks_on_one_machine(settings, known, "the Spark driver", cluster.slots, step)
        on_gpu = bool(gpus)
    else:
        on_gpu = amount > 0 if settings.use_gpu is None else settings.use_gpu
        if on_gpu and amount <= 0:
            raise LaunchError(
                f"GPUs were asked for, but {key} is unset. Set it, or pass --gpus-per-task 1, or --cpu (use_gpu=False)."
            )
        count = most or (_count_gpus(cluster, amount) if on_gpu else DEFAULT_CPU_RANKS)
        if isinstance(wanted, RankRange) and on_gpu:
            # With a fraction there are more slots than GPUs, and NCCL ranks cannot share one.
            known_gpus = (cluster.executors or 0) * cluster.gpus_per_executor if amount < 1 else 0
            count = _whole_tasks(wanted, step).fit(known_gpus or count)
    per_task = per_task if on_gpu else 1
    if count % per_task and settings.framework == "torch":
        raise LaunchError(
            f"The number of ranks ({count}) must be a multiple of {key} ({per_task}), since each task runs one "
            f"rank on each of its GPUs. Use {count - count % per_task + per_task} ranks, or change that setting."
        )
    # A TensorFlow worker is one process for all its task's GPUs, so those need not divide evenly.
    nodes = math.ceil(count / per_task)
    shares = tuple(count // nodes + (node < count % nodes) for node in range(nodes))
    least_nodes = 0
    if isinstance(wanted, RankRange):
        least_nodes = 1 + sum(total < wanted.least for total in itertools.accumulate(shares))
    return Plan(
        on_spark=True,
        least_nodes=least_nodes,
        nodes=nodes,
        ranks_per_node=per_task if settings.framework == "torch" else 1,
        gpus_per_node=shares if on_gpu else (),
        backend=_backend(settings, on_gpu, gpus),
        gpus=gpus,
        framework=settings.framework,
        restarts=settings.restarts,
        gpu_resource=gpu_resource,
        launcher=settings.launcher,
    )


def _count_gpus(cluster: Cluster, task_amount: float) -> int:
    """Estimate how many GPUs a job can use on the cluster, which is the default number of ranks."""
    if task_amount < 1 and cluster.gpus_per_executor:
        # Cores limit the slots here, so those say nothing about the number of GPUs.
        count = (cluster.executors or 1) * cluster.gpus_per_executor
        return min(count, cluster.slots or count)
    return max(1, int((cluster.slots or DEFAULT_CPU_RANKS) * task_amount))


def size_notices(plan: Plan, settings: Settings, attempt: int = 0) -> list[str]:
    """Return a notice with the size that was chosen from a range, unless a first attempt got all that it wanted."""
    wanted, count = settings.num_processes, sum(plan.gpus_per_node) or plan.world_size
    if not isinstance(wanted, RankRange) or (count == wanted.most and not attempt):
        return []
    who = f"Restart {attempt}" if attempt else "This job"
    return [f"{who} has {count} rank{'s' * (count != 1)}, which is what there is room for within -n {wanted}."]


def sharing_notices(plan: Plan) -> list[str]:
    """Return a notice if several of the job's ranks share a GPU."""
    if not plan.shares_gpus:
        return []
    count = len(set(plan.gpus))
    return [
        f"{plan.world_size} ranks share {count} GPU{'s' * (count > 1)}, so they talk over gloo in place of NCCL. "
        f"That suits trying code out; -n {count} is faster."
    ]


def unused_gpu_notices(plan: Plan, settings: Settings, cluster: Cluster) -> list[str]:
    """Return a notice if executors have GPUs that the job leaves idle, unless the user chose that."""
    if cluster.on_one_machine or not cluster.gpus_per_executor:
        return []
    if not plan.gpus_per_node and settings.use_gpu is None and settings.gpus_per_task is None:
        return [
            f"The executors have GPUs, but this job runs on CPUs: spark.task.resource.{plan.gpu_resource}.amount is "
            "unset. Start Spark with that set to 1, or pass --gpus-per-task 1 or --cpu."
        ]
    if plan.gpus_per_node and settings.num_processes is None and cluster.executors is None:
        return [f"This session cannot count its GPUs, so the job uses {sum(plan.gpus_per_node)}. Pass -n for more."]
    return []


def ignored_option_notices(plan: Plan, settings: Settings) -> list[str]:
    """Return a notice for each option that has no effect on this job."""
    notices = []
    is_tensorflow = plan.framework == "tensorflow"
    has_tf_config = is_tensorflow and (plan.on_spark or plan.world_size > 1)
    if names := [name for name in settings.env if name in RANK_VARIABLES and (name != "TF_CONFIG" or has_tf_config)]:
        notices.append(
            f"--env {', '.join(names)} is ignored, since the launcher sets that for each rank. Leave it out."
        )
    if (
        plan.gpus_per_node
        and not plan.gpus
        and (names := [name for name in SELECTION_VARIABLES if name in settings.env])
    ):
        notices.append(
            f"--env {', '.join(names)} is ignored, since Spark assigns the GPUs. Use -n and --gpus-per-task instead."
        )
    if is_tensorflow and settings.backend not in (None, "none"):
        notices.append("--backend is ignored, since TensorFlow chooses its own collectives. Leave it out.")
    if not plan.on_spark and (flags := settings.resource_flags):
        notices.append(f"{flags} is for Spark's tasks, and this job runs on this machine. Add --spark.")
    return notices


def describe(plan: Plan) -> str:
    ranks = f"{plan.world_size} rank{'s' * (plan.world_size != 1)}"
    kind = "Spark barrier" if plan.is_barrier else "ordinary Spark"
    where = f"in {plan.nodes} {kind} task{'s' * (plan.nodes != 1)}" if plan.on_spark else "on this machine"
    devices = "CPU"
    if plan.gpus_per_node:
        devices = f"GPUs {', '.join(dict.fromkeys(plan.gpus))}" if plan.gpus else "the GPUs that Spark assigns"
    return f"{ranks} {where}, on {devices}, backend {plan.backend}" + ", under torchrun" * (plan.launcher == "torchrun")
