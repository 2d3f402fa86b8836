"""Chooses a job's placement, this machine or Spark, from its settings."""

from __future__ import annotations

from ..errors import LaunchError
from ..runtime.system import devices
from ..settings import Settings
from .gang import Placement
from .local import LocalPlacement
from .spark import session
from .spark.cluster import SparkPlacement


def place(settings: Settings) -> Placement:
    """Check the place that the settings choose, and plan the job there. Raises LaunchError if it cannot run."""
    return SparkPlacement(settings, session.active()) if settings.on_spark else LocalPlacement(settings)


def side_by_side(placement: Placement, jobs: int, wanted: int | None) -> int | None:
    """Prepare a placement for this many like jobs, and return how many run at once: `wanted`, or as many as fit.

    None means as many as Spark has slots for.
    """
    plan, at_once = placement.plan, wanted
    if at_once is None and plan.gpus and placement.gpu_choices:
        at_once = max(1, len(placement.gpu_choices) // len(plan.gpus))
    if isinstance(placement, LocalPlacement):
        at_once = min(jobs, at_once or max(1, devices.usable_cores() // plan.world_size))
        if at_once * plan.world_size > (limit := placement.settings.max_local_ranks):
            raise LaunchError(
                f"{at_once} trials at once have {at_once * plan.world_size} ranks, and the limit for one machine is "
                f"{limit}. Pass a lower --parallel, or raise TorchDistribute.max_local_ranks."
            )
        placement.share_cores(at_once)
    return at_once
