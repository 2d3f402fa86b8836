"""Checks that a SparkSession can run a job, and plans it."""

from __future__ import annotations

import dataclasses
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import LaunchError
from ...paths import working_folder
from ...runtime.system import address_space, devices
from ...runtime.system.environment import FORWARDED_VARIABLES
from ...settings import Settings
from .. import dataframes, local
from ..gang import Gang
from ..planning import Cluster, ignored_option_notices, plan_spark, sharing_notices, unused_gpu_notices
from . import inputs, resources
from . import session as sessions
from .barrier_gang import SparkGang, why_a_link_is_needed

_SSL_OVERRIDES = {
    "torch": "pytorch.spark.distributor.ignoreSsl",
    "tensorflow": "tensorflow.spark.distributor.ignoreSsl",
}
_EXECUTOR_PATIENCE = 15.0


class SparkPlacement:
    """A job's plan for a SparkSession, or for an embedded one that starts with the job."""

    def __init__(
        self,
        settings: Settings,
        session: sessions.Session | None,
        ssl_override: str | None = None,
        gpu_resource: str = "gpu",
    ) -> None:
        self.settings = settings
        self.notices: list[str] = []
        self.env = {**{name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}, **settings.env}
        self.name = session.name if session else "Spark"
        self.notebook_folder = (working_folder(), os.stat(".").st_ino)
        self.sys_path = local.search_path()
        self.files = inputs.find_files(settings.files)
        self.data_specs = dataframes.describe(settings.data)
        if settings.data:
            session = sessions.of_frames(settings.data)
        self.session = session
        self.profile: Any = None
        self.start_session: Callable[[], sessions.Session] | None = None  # In a detached process, starts its own.
        self._gpu_resource = gpu_resource
        if session is None:
            sessions.check_can_start()
            resources.refuse_on_local_master(settings, "local")
            self.gpu_choices = tuple(local.visible_gpus(settings))
            cluster = Cluster(True, driver_gpus=self.gpu_choices, slots=devices.usable_cores())
            self.plan = dataclasses.replace(plan_spark(settings, cluster, gpu_resource), shares_files=True)
            self.largest = self.plan
            self._threads = max(self.plan.nodes, devices.usable_cores())
            self.master, self.driver_host = f"local[{self._threads}]", "127.0.0.1"
            self.notices.append(
                f"There is no SparkSession, so this job starts an embedded {self.master} one. For a cluster, start its "
                "session first."
            )
            self.notices += sharing_notices(self.plan) + ignored_option_notices(self.plan, settings)
            return
        self.master, self.driver_host = session.conf("spark.master"), session.conf("spark.driver.host")
        self._check_settings(session, ssl_override or _SSL_OVERRIDES[settings.framework])
        self.profile = resources.profile_for(settings, session, gpu_resource)
        cluster = describe_cluster(session, settings, gpu_resource, self.profile)
        shares_files = cluster.on_one_machine and not session.is_remote
        self.gpu_choices = (shares_files and cluster.driver_gpus) or ()
        limit = session.conf(address_space.SETTING)
        plan = plan_spark(settings, cluster, gpu_resource)
        slots = session.slots(self.profile) if plan.least_nodes else None
        is_uncounted = slots is None and plan.smallest.nodes < plan.nodes  # Only ordinary tasks can then find the room.
        self.largest = dataclasses.replace(
            plan,
            shares_files=shares_files,
            is_barrier=not (session.is_elastic() or is_uncounted),
            memory_limit=limit if re.search("[1-9]", limit) else "",  # 0 means none.
        )
        if cluster.on_one_machine:  # It never grows, and the scheduler chooses GPUs only once.
            self.largest = self.largest.within(slots)
        self.plan = self.largest.within(slots)
        if settings.link == "none" and not self.plan.is_barrier:
            raise LaunchError(why_a_link_is_needed(session))
        self.notices += sharing_notices(self.plan) + unused_gpu_notices(self.plan, settings, cluster)
        self.notices += ignored_option_notices(self.plan, settings)
        if session.is_remote or not settings.detach:  # A second application has executors of its own.
            self.awaits_slots(session)

    @property
    def cluster(self) -> object:
        return sessions.cluster_of(self.session)

    def use_gpus(self, gpus: Sequence[str]) -> None:
        self.plan = self.largest = dataclasses.replace(self.plan, gpus=tuple(gpus))

    def slots(self) -> int | None:
        return self.session.slots() if self.session else None

    def _check_settings(self, session: sessions.Session, ssl_override: str) -> None:
        if session.is_on("spark.ssl.enabled"):
            if not session.is_on(ssl_override):
                raise LaunchError(
                    "This cluster has TLS encryption on (spark.ssl.enabled), and training traffic cannot be "
                    f"encrypted. To send it in the clear anyway, set {ssl_override} to true."
                )
            self.notices.append(f"Training traffic is not encrypted, although Spark's is: {ssl_override} is true.")

    def awaits_slots(self, session: sessions.Session, *, has_fitted: bool = False) -> bool:
        """Whether the job must wait for executors that are on their way. Raises if it can never fit.

        A job that `has_fitted` before is restarting, and waits for a lost executor to be replaced.
        """
        needed, deadline = self.plan.smallest.nodes, time.monotonic() + _EXECUTOR_PATIENCE
        while (slots := session.slots(self.profile)) is not None and slots < needed:
            if has_fitted or session.awaits_executors():
                return True
            may_grow = not sessions.is_local_master(self.master) and session.is_just_started()
            # The count again, in case the last executor has just arrived.
            if (not may_grow or time.monotonic() > deadline) and session.slots(self.profile) == slots:
                whose = " for a second application, as --detach needs" * bool(self.start_session)
                raise LaunchError(
                    f"The job needs {needed} task slots at once, and {self.master} has {slots}{whose}. Use fewer "
                    "ranks, or start a session with more cores or executors."
                )
            time.sleep(0.2)
        return False

    def connect(self) -> sessions.Session:
        """Return the session, first starting one if there is none. By default that is an embedded one."""
        if self.session is None and self.start_session is not None:
            self.session = self.start_session()
            self.profile = resources.profile_for(self.settings, self.session, self._gpu_resource)
        elif self.session is None:
            self.session = sessions.get_or_start(self._threads)
        return self.session

    def open(self, attempt: int, taken: Callable[[], int] = int) -> Gang:
        return SparkGang(self, attempt, taken)


def describe_cluster(session: sessions.Session, settings: Settings, gpu_resource: str, profile: Any = None) -> Cluster:
    on_one_machine = sessions.is_local_master(session.conf("spark.master"))
    if settings.use_gpu is False:
        return Cluster(on_one_machine)
    driver_gpus: list[str] | None = None
    if on_one_machine:
        driver_gpus = session.driver_gpus(gpu_resource) or (None if session.is_remote else local.visible_gpus(settings))
    per_executor = session.conf(f"spark.executor.resource.{gpu_resource}.amount").strip()
    default = session.conf(f"spark.task.resource.{gpu_resource}.amount")
    return Cluster(
        on_one_machine,
        task_gpu_amount=default if settings.gpus_per_task is None else str(settings.gpus_per_task),
        driver_gpus=None if driver_gpus is None else tuple(driver_gpus),
        slots=session.slots(profile) if settings.num_processes is None else None,
        gpus_per_executor=int(per_executor) if per_executor.isdigit() else 0,
        executors=session.executors() if per_executor and not session.is_elastic() else None,
    )
