"""Standalone Spark clusters whose workers are hosts of their own, which cannot see the notebook's folder."""

import contextlib
import sys

from helpers.hosts import network
from helpers.packages import executors_python
from helpers.sparks import SHORT_LIVED, Daemon, classic_kernel, spark_env
from helpers.support import wait_until


def hiding(folder):
    """`ip netns exec` gives each command mounts of its own, so this hides the folder from it alone."""
    return ("sh", "-c", 'mount -t tmpfs hidden "$0" && exec "$@"', folder)


@contextlib.contextmanager
def cluster(logs, notebooks, count, mounts, disk_of, python=sys.executable, conf=None):
    """Yield the notebook's kernel, the hosts with the master's first, and the workers' daemons.

    `mounts` is a prefix for each worker's command, and `disk_of` gives a host's folder for Spark's files.
    """
    with network(1 + count) as (driver, *executors), contextlib.ExitStack() as stack:
        url, small = f"spark://{driver.address}:7077", {"SPARK_DAEMON_JAVA_OPTS": SHORT_LIVED}
        arguments = ["spark-class", "org.apache.spark.deploy.master.Master", "--host", driver.address]
        env = {**spark_env(driver.address), **small}
        stack.enter_context(Daemon(logs, arguments, "elected leader", env, driver.prefix)).wait()
        workers = []
        for host in executors:
            arguments = ["spark-class", "org.apache.spark.deploy.worker.Worker", "--host", host.address, "--cores", "1"]
            arguments += ["--work-dir", disk_of(host) / "work", url]
            env = {**spark_env(host.address, python), **small, "SPARK_LOCAL_DIRS": str(disk_of(host) / "local")}
            prefix = (*host.prefix, *mounts)
            workers.append(stack.enter_context(Daemon(logs, arguments, "Successfully registered", env, prefix)))
        for worker in workers:
            worker.wait()
        conf, env = {"spark.driver.host": driver.address, **(conf or {})}, spark_env(driver.address, python)
        kernel = stack.enter_context(classic_kernel(notebooks, url, conf, env, prefix=driver.prefix))
        await_executors(kernel, count)
        yield kernel, (driver, *executors), workers


def standalone_cluster(folder, count, conf=None):
    """A `cluster` whose executors have only torch, pandas and pyarrow."""
    (notebooks := folder / "notebooks").mkdir()
    python = executors_python(folder / "python")
    return cluster(folder, notebooks, count, hiding(notebooks), lambda host: folder / host.namespace, python, conf)


def await_executors(kernel, count):
    registered = "spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size()"
    wait_until(lambda: kernel.value(registered) == 1 + count, 60 * count)
