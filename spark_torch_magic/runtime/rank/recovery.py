"""Makes a kept rank fit for its next task, after one that failed or was halted."""

from __future__ import annotations

import gc
import sys
from typing import Any

from ..protocol.control import Recover, Replicas
from ..system import log
from . import cuda, repair, replicas, tensorflow_workers, wrappers


def recover(order: Recover, rank: int, namespace: dict[str, Any]) -> Replicas:
    if tensorflow_workers.has_peers():
        return Replicas(rank, problem="TensorFlow's collectives cannot be")
    try:
        if order.groups is not None:
            repair.rebuild_groups(order.groups, f"repair/{order.task}")
        if order.group_count:
            sys.modules["torch.distributed"].distributed_c10d._world.group_count = order.group_count
        cuda.synchronise()  # After a device-side assert, this GPU is of no more use to the process.
        gc.collect()  # Wrappers that the user has dropped are neither reset nor compared.
        wrappers.reset_all()
        return replicas.survey(rank, namespace)
    except repair.Irreparable as error:
        return Replicas(rank, problem=str(error))
    except Exception as error:  # All of this rests on torch's private parts, which any version may change.
        version = getattr(sys.modules.get("torch"), "__version__", "")
        return Replicas(rank, problem=f"on rank {rank}, torch {version} raised {log.describe(error).splitlines()[0]}")
