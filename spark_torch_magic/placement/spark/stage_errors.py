"""Turns the error of a failed Spark stage into one message for the user, with no Java trace."""

from __future__ import annotations

import itertools
import re

from ...runtime.protocol.messages import Lost
from ...runtime.system import log

_MISMATCH = re.compile(
    r"Python in worker has different version:? \(?(\d+)[.,] ?(\d+)\)? than that in driver:? (\d+\.\d+)"
)
_HOST = re.compile(r"\(TID \d+\) \(([^ ()]+) executor")
_PYTHON_ERROR = re.compile(r"^\s*((?:\w+\.)*\w*(?:Error|Exception): .*)$", re.MULTILINE)
_AFTER_A_MESSAGE = re.compile(r"$|\s|Caused by|Driver stacktrace|== ")
_STOPPED = re.compile(
    r"SparkContext (was|has been) (shut ?down|stopped)|stopped SparkContext|SESSION_CLOSED|NO_ACTIVE_SESSION"
    r"|[Cc]hannel closed|closed channel"
)
_CANCELLED = re.compile(r"SPARK_JOB_CANCELLED|OPERATION_CANCELED|Job \d+ cancelled|[Ss]tage \d+ (was )?cancelled")
_EXECUTOR_LOST = re.compile(r"ExecutorLostFailure \(executor (\S+)|Python worker exited unexpectedly")
_OVER_MEMORY = re.compile(
    r"(exceeding|beyond) .{0,15}memory limit|OOMKilled|exit (code|status)( is|:)? (137|-10[34])", re.IGNORECASE
)
_DRIVER_LOST = re.compile(r"Py4JNetworkError|Py4JError|ConnectionRefusedError|UNAVAILABLE|RETRIES_EXCEEDED")


def explain(error: BaseException) -> Lost:
    text = log.describe(error)
    log.debug(f"Spark's job failed: {text}")
    where = f" on {match[1]}" if (match := _HOST.search(text)) else ""
    if match := _MISMATCH.search(text):
        theirs, ours = f"{match[1]}.{match[2]}", match[3]
        return Lost(
            f"The executors' Python is {theirs}{where}, and the notebook's is {ours}. They must match: run the "
            f"notebook on Python {theirs}, or start Spark with PYSPARK_PYTHON set to a Python {ours}.",
            "launch",
        )
    # After `stop()`, pyspark's own clean-up fails on the missing context and hides the real error.
    if _STOPPED.search(text) or "'NoneType' object has no attribute 'setCallSite'" in text:
        return Lost("The job was cancelled because its SparkSession was stopped.", "cancelled")
    if _CANCELLED.search(text):
        return Lost("The job was cancelled in Spark, from its UI or by a call that cancels jobs.", "cancelled")
    if _EXECUTOR_LOST.search(text) and _OVER_MEMORY.search(text):
        return Lost(
            f"An executor's container{where} was killed, most likely for using too much memory. Ranks live outside "
            "the JVM's heap, so raise spark.executor.memoryOverhead, not spark.executor.memory. YARN counts shared "
            "pages once for each process: allow 1 GiB for each rank, on top of what it allocates.",
            "killed",
        )
    if match := _EXECUTOR_LOST.search(text):
        what = f"executor {match[1]}" if match[1] else "a Python worker of an executor"
        return Lost(
            f"Spark lost {what}{where}. It was killed, ran out of memory or lost its machine: see its log.", "killed"
        )
    if "DuplicateAttempt" in text:
        return Lost("Spark lost a task's executor, or its Python worker, and ran the task again.", "killed")
    if "maxResultSize" in text:
        return Lost("The results are over spark.driver.maxResultSize. Raise that, or use a live --link.", "results")
    if "BarrierJobSlotsNumberCheckFailed" in text or "SPARK-24819" in text:
        return Lost("The cluster has fewer task slots than the job has tasks. Use fewer ranks.", "launch")
    if "SPARK-24942" in text:
        return Lost(
            "This session hides that spark.dynamicAllocation.enabled is true. Start Spark with it false.", "launch"
        )
    if match := re.search(r"No module named '(\w+)|(PyArrow|Pandas) >= [\d.]+ must be installed", text):
        package = match[1] or match[2].lower()
        return Lost(f"The executors' Python{where} has no {package}. Install it there.", "launch")
    if _DRIVER_LOST.search(text.partition("\n")[0]) or text == type(error).__name__:  # An error with no message.
        return Lost("The connection to Spark's driver was lost. Check that it is running.")
    return Lost(f"Spark could not run the job{where}: {first_cause(text)}")


def why_no_relay(error: BaseException) -> str:
    """Explain the error that Spark raised when it was asked to start a relay."""
    text = log.describe(error)
    if match := _MISMATCH.search(text):
        return f"Spark's Python is {match[1]}.{match[2]} and the notebook's is {match[3]}, and they must match"
    return f"a relay needs Spark 4.0 or later and Python table functions ({first_cause(text)[:200]})"


def first_cause(text: str) -> str:
    lines = [line for line in text.partition("JVM stacktrace")[0].splitlines() if not line.strip().startswith("at ")]
    causes = [cause for cause in _PYTHON_ERROR.findall("\n".join(lines[1:])) if not cause.startswith(("org.", "java."))]
    start = next((index for index, line in enumerate(lines) if line.startswith(": ")), 0)
    # Spark wraps some messages, and the remedy is then on the second line.
    rest = itertools.takewhile(lambda line: not _AFTER_A_MESSAGE.match(line), lines[start + 1 :])
    wanted = causes[-1] if causes else " ".join([lines[start], *rest])
    return re.sub(r"^: |\b(org|java)\.[\w.]+\.", "", wanted).strip()[:1000]
