"""Real Spark from the pip package: sessions in kernels, and daemons."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from helpers.kernels import Kernel
from helpers.support import marked_processes, require, wait_until

# These JVMs live for a minute, so optimising, verifying and concurrent collection would only take cores from the tests.
SHORT_LIVED = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
if (_CLASS_ARCHIVE := Path(sys.prefix, "spark.jsa")).exists():  # A JVM with another class path ignores it.
    SHORT_LIVED += f" -Xlog:disable -XX:SharedArchiveFile={_CLASS_ARCHIVE}"
QUIET = {
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "4",
    "spark.driver.extraJavaOptions": SHORT_LIVED,
    "spark.executor.extraJavaOptions": SHORT_LIVED,
}


def spark_home():
    spec = importlib.util.find_spec("pyspark")
    require(spec and shutil.which("java"), "pyspark and Java")
    return Path(spec.origin).parent


def spark_env(address="127.0.0.1", python=sys.executable, home=None):
    return {
        "SPARK_HOME": str(home or spark_home()),
        "SPARK_LOCAL_IP": address,
        "PYSPARK_PYTHON": str(python),
        "LC_ALL": "C.UTF-8",
    }


def start_session(kernel, master, conf=None):
    conf = {**QUIET, "spark.driver.host": "127.0.0.1", **(conf or {})}
    kernel.run(f"""
        from pyspark.sql import SparkSession
        spark = SparkSession.builder.master({master!r}).config(map={conf!r}).getOrCreate()
        %config TorchDistribute.spark = True
    """)


@contextlib.contextmanager
def classic_kernel(folder, master, conf=None, env=None, **options):
    with Kernel(folder, {**spark_env(), **(env or {})}, **options) as kernel:
        start_session(kernel, master, conf)
        yield kernel


@contextlib.contextmanager
def connect_kernel(folder, url, **options):
    """Its pyspark is pyspark-client, which has no JVM side."""
    client = os.environ.get("PYSPARK_CLIENT_PATH")
    require(client, "PYSPARK_CLIENT_PATH, which `make test` sets")
    with Kernel(folder, {"PYTHONPATH": client}, **options) as kernel:
        kernel.run(f"""
            import pyspark.sql
            assert not hasattr(pyspark, "SparkContext")
            spark = pyspark.sql.SparkSession.builder.remote({url!r}).getOrCreate()
            %config TorchDistribute.spark = True
        """)
        yield kernel


class Daemon:
    """One of Spark's own programs. Closing it ends all that it started."""

    def __init__(self, folder, arguments, ready, env=None, prefix=()):
        self.marker = uuid.uuid4().hex
        self.log = folder / f"{self.marker}.log"
        variables = {**os.environ, **spark_env(), "STM_TEST_MARKER": self.marker, **(env or {})}
        with self.log.open("w") as log:
            command = [*prefix, spark_home() / "bin" / arguments[0], *arguments[1:]]
            self.process = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        self._ready = ready

    def wait(self):
        def said_so():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(self._ready, self.log.read_text())

        return wait_until(said_so, 180, f"a line like {self._ready}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while processes := marked_processes(self.marker):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()


class ConnectServer(Daemon):
    def __init__(self, folder, address="127.0.0.1", conf=None, prefix=(), master="local[2]"):
        conf = {
            **QUIET,
            "spark.driver.host": address,
            "spark.ui.enabled": "false",
            "spark.connect.grpc.binding.address": address,
            "spark.connect.grpc.binding.port": "0",
            "spark.local.dir": str(folder),
            **(conf or {}),
        }
        arguments = ["spark-submit", "--master", master, *(f"--conf={key}={value}" for key, value in conf.items())]
        arguments += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
        super().__init__(folder, arguments, r"Spark Connect server started at: \S*:(\d+)", spark_env(address), prefix)
        self.address = address

    @property
    def url(self):
        return f"sc://{self.address}:{self.wait()[1]}"
