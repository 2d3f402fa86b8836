"""Finds or starts a SparkSession, and wraps it so that classic Spark and Spark Connect look alike."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import secrets
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ...errors import LaunchError
from ...runtime.system import log, network

_JUST_STARTED_SECONDS = 30
_PROGRESS_INTERVAL = "spark.connect.progress.reportInterval"
_starting_lock = threading.Lock()


def is_local_master(master: str) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", master))


_cache_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def spark_errors() -> tuple[type[Exception], ...]:
    """The errors that a call into Spark raises if the session has gone, or the call is blocked or too new."""
    names = {"py4j.protocol": "Py4JError", "pyspark.errors": "PySparkException", "grpc": "RpcError"}
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in names.items())
    # pyspark sets its JVM objects to None when it stops, and gRPC raises ValueError on a closed channel.
    return AttributeError, OSError, ValueError, *filter(None, loaded)


class Session:
    """What we need of a SparkSession, whichever kind it is."""

    name = ""
    # True on Spark Connect, where a job outlives a kernel that dies.
    is_remote = False

    def __init__(self, spark: Any) -> None:
        self.spark = spark
        # Tags and local properties belong to a thread. Ours start from those of the thread that made this object.
        self._callers_tags = set(spark.getTags()) if self.is_remote else set[str]()

    @property
    def cache_token(self) -> str:
        """A random name for this SparkSession's part of the executors' caches."""
        return _cache_tokens.setdefault(self.spark, secrets.token_hex(16))

    def conf(self, key: str, default: str = "") -> str:
        try:
            return str(self.spark.conf.get(key, None) or default)
        except Exception:
            if self.is_remote:
                return default  # Managed platforms refuse to show many settings.
            raise

    def is_on(self, key: str) -> bool:
        """Whether this Spark setting is "true"."""
        return self.conf(key).strip().lower() == "true"

    def version(self) -> tuple[int, ...]:
        """The older of the server's and the client's version, as major and minor."""
        versions = (self.spark.version, sys.modules["pyspark"].__version__)
        return min(tuple(map(int, re.findall(r"\d+", each)[:2])) for each in versions)

    def is_elastic(self) -> bool:
        """Whether dynamic allocation is on, so that executors come and go with the work."""
        return self.is_on("spark.dynamicAllocation.enabled") and not is_local_master(self.conf("spark.master"))

    def register(self, profile: Any) -> None:
        """Make a ResourceProfile known to Spark, which raises if it cannot schedule by it."""
        profile.id  # noqa: B018  On Connect, reading it does that.

    def driver_gpus(self, resource: str) -> list[str]:
        raise NotImplementedError

    def slots(self, profile: Any = None) -> int | None:
        """How many tasks can run at once, if that can be known."""
        return None

    def executors(self) -> int | None:
        """How many executors there are or soon will be, if that can be known."""
        instances = self.conf("spark.executor.instances")
        return int(instances) if instances.isdigit() else None

    def awaits_executors(self) -> bool:
        """Whether fewer executors have registered than the session is known to have asked for."""
        return False

    def is_just_started(self) -> bool:
        """Whether the session started so recently that its executors may still be registering."""
        return False

    def may_be_registering(self) -> bool:
        """Whether the session has just started, and is not known to have all its executors."""
        return False

    def ui_url(self) -> str:
        return ""

    def kernel_addresses(self) -> tuple[str, str] | None:
        """The address at which the kernel should listen, and the one to which executors should connect."""
        raise NotImplementedError

    def tagged(self, tag: str, description: str) -> AbstractContextManager[None]:
        """Tag the Spark jobs of the calling thread. It must be one of our threads, since the tag is never removed."""
        raise NotImplementedError

    def has_running_tasks(self, tag: str) -> bool:
        raise NotImplementedError

    def is_busy(self) -> bool | None:
        """Whether any job's tasks are running, if that can be known."""
        return None

    def cancel(self, tag: str) -> None:
        raise NotImplementedError


class Classic(Session):
    """A session whose driver is a JVM on the kernel's machine."""

    name = "Spark"

    def __init__(self, spark: Any) -> None:
        super().__init__(spark)
        self._callers_properties = None
        # What InheritableThread calls, but a platform may block it.
        with log.ignoring(*spark_errors(), doing="copying local properties"):
            self._callers_properties = spark.sparkContext._jsc.sc().getLocalProperties().clone()
        with contextlib.suppress(*spark_errors(), RuntimeError):  # Classic sessions have tags from Spark 4 on.
            self._callers_tags = set(spark.getTags())

    def driver_gpus(self, resource: str) -> list[str]:
        found = self.spark.sparkContext.resources.get(resource)
        return list(found.addresses) if found else []

    def register(self, profile: Any) -> None:
        self.spark.sparkContext._jsc.sc().resourceProfileManager().addResourceProfile(profile._java_resource_profile)

    def slots(self, profile: Any = None) -> int | None:
        with log.ignoring(*spark_errors(), doing="counting slots"):  # A private call, which a platform may block.
            if not self.is_elastic():
                context = self.spark.sparkContext._jsc.sc()
                own = profile and profile._java_resource_profile
                return int(
                    context.maxNumConcurrentTasks(own or context.resourceProfileManager().defaultResourceProfile())
                )
        return None

    def executors(self) -> int | None:
        with log.ignoring(*spark_errors(), doing="counting executors"):  # A private call too.
            return max(self._registered_executors(), self._requested_executors()) or None
        return super().executors()

    def awaits_executors(self) -> bool:
        return (wanted := self._requested_executors()) > 0 and self._registered_executors() < wanted

    def _registered_executors(self) -> int:
        return int(self.spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size()) - 1  # It counts the driver.

    def _requested_executors(self) -> int:
        master = self.conf("spark.master")
        if match := re.match(r"local-cluster\[\s*(\d+)", master):
            return int(match[1])
        return int(self.conf("spark.executor.instances", "2")) if master.startswith(("yarn", "k8s:")) else 0

    def is_just_started(self) -> bool:
        return bool(time.time() - self.spark.sparkContext.startTime / 1000 < _JUST_STARTED_SECONDS)

    def may_be_registering(self) -> bool:
        if is_local_master(self.conf("spark.master")) or not self.is_just_started():
            return False
        return self.awaits_executors() or not self._requested_executors()

    def ui_url(self) -> str:
        url = self.spark.sparkContext.uiWebUrl
        return f"{url.rstrip('/')}/jobs/" if url else ""

    def kernel_addresses(self) -> tuple[str, str] | None:
        if is_local_master(self.conf("spark.master")):
            return "127.0.0.1", "127.0.0.1"
        host = self.conf("spark.driver.host").strip("[]")
        with log.ignoring(OSError, doing="finding the driver's address"):
            address = network.own_address(self.conf("spark.driver.bindAddress", host), ())
            return address, host
        return None

    @contextlib.contextmanager
    def tagged(self, tag: str, description: str) -> Iterator[None]:
        if self._callers_properties is not None:
            self.spark.sparkContext._jsc.sc().setLocalProperties(self._callers_properties.clone())
        for each in self._callers_tags:
            self.spark.addTag(each)
        self.spark.sparkContext.addJobTag(tag)
        self.spark.sparkContext.setJobDescription(description)
        yield

    def has_running_tasks(self, tag: str) -> bool:
        try:
            tracker = self.spark.sparkContext.statusTracker()
            jobs = map(tracker.getJobInfo, self.spark.sparkContext._jsc.sc().statusTracker().getJobIdsForTag(tag))
            stages = [tracker.getStageInfo(stage) for job in jobs if job for stage in job.stageIds]
            return any(stage and stage.numActiveTasks for stage in stages)
        except spark_errors():
            return True  # Not knowing is no reason to give up on a job.

    def is_busy(self) -> bool | None:
        with log.ignoring(*spark_errors(), doing="looking for running tasks"):
            tracker = self.spark.sparkContext.statusTracker()
            return any(
                stage and stage.numActiveTasks for stage in map(tracker.getStageInfo, tracker.getActiveStageIds())
            )
        return None

    def cancel(self, tag: str) -> None:
        self.spark.sparkContext.cancelJobsWithTag(tag)


class Connect(Session):
    """A session on a Spark Connect server."""

    name = "Spark Connect"
    is_remote = True

    def __init__(self, spark: Any) -> None:
        super().__init__(spark)
        self._seen_running: set[str] = set()

    def driver_gpus(self, resource: str) -> list[str]:
        with log.ignoring(*spark_errors(), doing="asking for the driver's GPUs"):
            found = self.spark.client._resources().get(resource)
            return list(found.addresses) if found else []
        return []

    def kernel_addresses(self) -> tuple[str, str] | None:
        address = network.address_towards(self.spark.client.host)
        return (address, address) if address else None

    @contextlib.contextmanager
    def tagged(self, tag: str, description: str) -> Iterator[None]:
        thread = threading.current_thread()

        def on_progress(*, stages: Any, inflight_tasks: int, **_: Any) -> None:
            # A handler is called for all of the session's queries, each on the thread that runs that query.
            if threading.current_thread() is thread and inflight_tasks:
                self._seen_running.add(tag)

        for each in (*self._callers_tags, tag):
            self.spark.addTag(each)
        if not hasattr(type(self.spark), "registerProgressHandler") or self.conf(_PROGRESS_INTERVAL) in ("0", "0s"):
            self._seen_running.add(tag)  # Not knowing is no reason to give up on a job.
            yield
            return
        self.spark.registerProgressHandler(on_progress)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                self.spark.removeProgressHandler(on_progress)

    def has_running_tasks(self, tag: str) -> bool:
        return tag in self._seen_running

    def cancel(self, tag: str) -> None:
        self.spark.interruptTag(tag)


def wrap(spark: Any) -> Session:
    if not hasattr(type(spark), "createDataFrame"):
        raise LaunchError(f"spark must be a SparkSession, not a {type(spark).__name__}.")
    is_connect = "_client" in vars(spark)
    if spark.is_stopped if is_connect else spark.sparkContext._jsc is None:
        raise LaunchError("The SparkSession has been stopped. Start a new one.")
    return Connect(spark) if is_connect else Classic(spark)


def cluster_of(session: Session | None) -> object:
    """A key that is equal for sessions that share task slots. All classic ones in a process share a SparkContext."""
    return session.spark if session and session.is_remote else "classic"


def of_frames(frames: Mapping[str, Any]) -> Session:
    """The session that these DataFrames belong to."""
    return wrap(next(iter(frames.values())).sparkSession)


def active() -> Session | None:
    """Return the active session, if there is one. It never imports pyspark: without it, none can exist."""
    for name in ("pyspark.sql.connect.session", "pyspark.sql.session"):
        kind = getattr(sys.modules.get(name), "SparkSession", None)
        if kind is not None:
            with contextlib.suppress(LaunchError, *spark_errors()):  # Each raises its own error for "no session".
                return wrap(kind.active())
    return None


def check_can_start() -> None:
    """Raise LaunchError if `get_or_start` could not start a session here."""
    if importlib.util.find_spec("pyspark") is None:
        raise LaunchError("Running on Spark needs pyspark: pip install pyspark pandas pyarrow. Or use --local.")
    if importlib.util.find_spec("py4j") is None:
        raise LaunchError(
            "There is no SparkSession, and pyspark-client cannot start one of its own. Connect first: "
            'SparkSession.builder.remote("sc://HOST").getOrCreate().'
        )
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        raise LaunchError(
            "There is no SparkSession, and starting one needs Java 17 or later. Install it (for example "
            "apt install openjdk-17-jre-headless) or point JAVA_HOME at it. Or use --local, which needs none."
        )


def get_or_start(threads: int) -> Session:
    """Return the active session, or start one on a local master with this many threads."""
    from pyspark.sql import SparkSession

    with _starting_lock:
        if (session := active()) is not None:
            return session
        builder = SparkSession.builder.master(f"local[{threads}]").appName("spark_torch_magic")
        builder.config("spark.driver.host", "127.0.0.1").config("spark.ui.showConsoleProgress", "false")
        spark = builder.getOrCreate()
        # Otherwise its tasks run whichever python3 is on the PATH.
        spark.sparkContext.pythonExec = os.environ.get("PYSPARK_PYTHON", sys.executable)
        return wrap(spark)
