"""Gives a detached process a SparkSession that outlives the notebook's: a clone on Connect, or else an application."""

from __future__ import annotations

import copy
import os
import pickle
import secrets
import shlex
import shutil
import sys
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from ...errors import LaunchError
from ...runtime.system import log
from . import session as sessions
from . import stage_errors
from .session import Session, spark_errors

# These name the notebook's own application, or its driver's ports and files.
_OF_ONE_APPLICATION = (
    *("spark.app.", "spark.driver.port", "spark.driver.blockManager.port", "spark.driver.appUIAddress"),
    *("spark.executor.id", "spark.repl.class.", "spark.ui.filters", "spark.ui.proxyBase", "spark.org.apache.hadoop."),
    *("spark.kubernetes.executor.podNamePrefix", "spark.yarn.app.id", "spark.sql.session.id"),
)
_USE_PARQUET = "Write the DataFrame as Parquet, and read it on the ranks with ParquetData."
_OR_LOCAL = "Use Spark Connect, or --local, or leave --detach out."


@dataclass(frozen=True)
class ClonedSession:
    """How to join a session on the notebook's Connect server. It holds the token, so it is never written to disk."""

    channel_builder: bytes = field(repr=False)
    views: dict[str, str]  # The temporary view of each `--data` frame.

    def open(self) -> tuple[Session, dict[str, Any]]:
        from pyspark.sql.connect.session import SparkSession

        spark = SparkSession.builder.channelBuilder(pickle.loads(self.channel_builder)).create()
        return sessions.wrap(spark), {name: spark.table(view) for name, view in self.views.items()}


@dataclass(frozen=True)
class OwnApplication:
    """How to start a classic application like the notebook's."""

    conf: dict[str, str] = field(repr=False)
    python: str
    python_files: list[str]  # From `addPyFile`.

    def with_files_in(self, folder: Path) -> OwnApplication:
        """Copy the files out of the notebook's application, which deletes them as it ends."""
        return OwnApplication(self.conf, self.python, [str(shutil.copy(each, folder)) for each in self.python_files])

    def start(self) -> Session:
        from pyspark.sql import SparkSession

        for name in ("PYSPARK_GATEWAY_PORT", "PYSPARK_GATEWAY_SECRET"):  # They lead to the notebook's JVM.
            os.environ.pop(name, None)
        try:
            # In a private file, since pyspark would put the settings and their secrets on the JVM's command line.
            with tempfile.NamedTemporaryFile("w", suffix=".properties") as file:
                file.writelines(f"{_escaped(key)}={_escaped(value)}\n" for key, value in self.conf.items())
                file.flush()
                os.environ["PYSPARK_SUBMIT_ARGS"] = shlex.join(["--properties-file", file.name, "pyspark-shell"])
                spark = SparkSession.builder.getOrCreate()
            spark.sparkContext.pythonExec = self.python
            for path in self.python_files:
                spark.sparkContext.addPyFile(path)
        except Exception as error:  # Whatever the JVM, py4j or the cluster's manager raises.
            cause = stage_errors.first_cause(log.describe(error))
            raise LaunchError(f"--detach could not start a Spark application of its own: {cause} {_OR_LOCAL}") from None
        return sessions.wrap(spark)


def _escaped(text: str) -> str:
    """Write each character as a Java properties file's escape, so that none has a meaning there."""
    digits = text.encode("utf-16-be").hex()
    return "".join(f"\\u{digits[at : at + 4]}" for at in range(0, len(digits), 4))


def check(session: Session, frames: Mapping[str, Any]) -> None:
    """Raise LaunchError if a detached job cannot have a session like this one."""
    if session.is_remote:
        if "SPARK_LOCAL_REMOTE" in os.environ and getattr(
            getattr(sys.modules["pyspark"], "SparkContext", None), "_jvm", None
        ):
            raise LaunchError(
                "--detach needs a Spark Connect server that outlives the kernel, and this one runs inside it. Connect "
                "to a server by its sc:// URL."
            )
        return
    if frames:
        raise LaunchError(
            "--detach cannot be used with --data on classic Spark, whose DataFrames end with the kernel's driver. "
            + _USE_PARQUET
        )
    if "DATABRICKS_RUNTIME_VERSION" in os.environ or session.conf("spark.submit.deployMode") == "cluster":
        raise LaunchError(f"--detach needs a second Spark application, which cannot be started from here. {_OR_LOCAL}")
    has_limit = session.conf("spark.cores.max") or session.conf("spark.deploy.defaultCores") or session.is_elastic()
    if session.conf("spark.master").startswith("spark://") and not has_limit:
        raise LaunchError(
            "--detach runs a Spark application of its own, and on a standalone cluster the notebook's takes every "
            "core. Start its session with spark.cores.max at half of them or less, or with dynamic allocation."
        )


def describe_application(session: Session) -> OwnApplication:
    from pyspark import SparkFiles

    context = session.spark.sparkContext
    given = {**dict(context.getConf().getAll()), **getattr(session.spark.conf, "getAll", {})}
    conf = {key: value for key, value in given.items() if key.startswith("spark.")}
    conf = {key: value for key, value in conf.items() if not key.startswith(_OF_ONE_APPLICATION)}
    conf |= {f"spark.executorEnv.{name}": value for name, value in context.environment.items()}
    conf["spark.app.name"] = f"{context.appName} (detached)"
    files = [SparkFiles.get(name) for name in context._python_includes]
    return OwnApplication(conf, context.pythonExec, list(filter(os.path.isfile, files)))


def clone(session: Session, frames: Mapping[str, Any]) -> ClonedSession:
    """Make a session on the same Connect server, with these frames as its temporary views."""
    spark, views = session.spark, {name: f"stm_detached_{secrets.token_hex(8)}" for name in frames}
    try:
        builder = copy.deepcopy(spark.client._builder)
        builder.set("session_id", _clone_with_views(spark, {views[name]: frames[name] for name in frames}))
        return ClonedSession(cloudpickle.dumps(builder), views)
    except Exception as error:  # Platforms have their own kinds of connection, and their own errors.
        cause = stage_errors.first_cause(log.describe(error)).rstrip(".")
        if frames:
            raise LaunchError(
                f"--detach with --data needs a clone of the session, which takes Spark 4.1 or later ({cause}). "
                + _USE_PARQUET
            ) from None
        raise LaunchError(f"--detach cannot pass this Spark Connect session's connection on ({cause}).") from None


def _clone_with_views(spark: Any, views: Mapping[str, Any]) -> str:
    """Return the id of a clone. If there are no views and Spark cannot clone, return the id of a new session."""
    try:
        for name, frame in views.items():
            frame.createTempView(name)
        cloned = spark.cloneSession()
        for name in views:
            cloned.table(name).schema  # noqa: B018  A clone copies the views only when it first looks one up.
    except spark_errors():
        if views:
            raise
        return str(uuid.uuid4())
    finally:
        for name in views:
            spark.catalog.dropTempView(name)
    cloned.client.close()  # Unlike `stop`, this leaves the session on the server.
    return str(cloned.session_id)
