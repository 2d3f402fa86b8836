"""Small helpers that every kind of test uses."""

import contextlib
import os
import re
import time

import psutil
import pytest


def require(condition, reason):
    """Skip on a user's machine, but never in CI."""
    if not condition:
        if os.environ.get("CI"):
            pytest.fail(f"CI needs this: {reason}")
        pytest.skip(reason)


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(pids, seconds=0):
    assert pids, "no processes to check"
    wait_until(lambda: not any(map(is_alive, pids)), seconds, f"the end of processes {pids}")


def marked_processes(marker):
    """Live processes that inherited STM_TEST_MARKER, wherever they were reparented to."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("STM_TEST_MARKER") == marker and is_alive(process.pid):
                found.append(process)
    return found


def runtime_processes(marker):
    """Keepers, agents, ranks, relays and their children: all that a job leaves but the warm processes."""
    found = []
    for process in marked_processes(marker):
        with contextlib.suppress(psutil.Error):
            if _is_runtime(process) and not _is_warm_or_scout(process):
                found.append(process)
    return found


def warm_processes(marker):
    found = []
    for process in marked_processes(marker):
        with contextlib.suppress(psutil.Error):
            if process.name() == "stm-warm":
                found.append(process)
    return found


def python_workers(marker):
    """Spark's, with their daemons."""
    found = []
    for process in marked_processes(marker):
        with contextlib.suppress(psutil.Error):
            if "pyspark.daemon" in process.cmdline():
                found.append(process)
    return found


def worker_daemon_of(pid):
    """The parent of Spark's Python workers. A warm rank need not descend from it, but its command line names it."""
    return psutil.Process(int(psutil.Process(pid).cmdline()[-2].partition("-")[0]))


def executor_of(pid):
    executor = worker_daemon_of(pid).parent()
    assert executor.name() == "java"
    return executor


def _is_runtime(process):
    return any(re.search(r"spark_torch_magic\.(runtime\.|job\.detached)", word) for word in process.cmdline())


def _is_warm_or_scout(process):
    # Until it has named itself, a warm process is known by its command line.
    starting = process.name().startswith("python") and "runtime.warm" in " ".join(process.cmdline())
    return starting or process.name() in ("stm-warm", "stm-scout", "stm-spare")
