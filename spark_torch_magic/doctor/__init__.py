"""`%torch_doctor`: checks the place that a job's options choose, and prints a report fit for a bug report."""

from __future__ import annotations

import queue
import re
import textwrap
import threading
import time
from collections.abc import Iterable

from ..placement.spark import session
from ..settings import Settings
from . import machine
from .findings import Finding, failed
from .trial import Trial

TIME_LIMIT = 30.0
_SECONDS_TO_TIDY_UP = 2.0
_SHORTEST_SECRET = 4  # Hiding every "1" would garble the report, and protect nothing.
_CREDENTIALS = re.compile(r"(?i)(?<=token=)[^;&\s]+|(?<=password=)[^;&\s]+|(?<=://)[^/\s@]+(?=@)")


def run(settings: Settings) -> None:
    deadline = time.monotonic() + TIME_LIMIT - _SECONDS_TO_TIDY_UP
    # These two belong to the notebook's thread. All that could hang is on another.
    trial, cancel_hook = Trial(settings, session.active(), deadline), machine.check_cancel_hook()
    findings: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()

    def examine() -> None:
        try:
            for group in (machine.check_kernel(settings), [cancel_hook], trial.check()):
                for finding in group:
                    findings.put(finding)
        except Exception as error:
            findings.put(failed("doctor", f"{type(error).__name__}: {error}", "Please report this, with these lines."))
        findings.put(None)

    worker = threading.Thread(target=examine, name="doctor", daemon=True)
    worker.start()
    problems = 0
    try:
        while finding := findings.get(timeout=max(0.0, deadline - time.monotonic())):
            problems += _show(finding, settings.env.values())
    except queue.Empty:
        problems += _show(trial.explain_timeout(), settings.env.values())
    finally:
        trial.abandon()
        worker.join(_SECONDS_TO_TIDY_UP * 0.75)
    print(f"{problems} problem{'s' * (problems > 1)} found." if problems else "No problem found.")


def _show(finding: Finding, secrets: Iterable[str]) -> bool:
    """Print one finding, and return whether it is a problem."""
    text = "\n".join(filter(None, [finding.text, finding.remedy and f"Remedy: {finding.remedy}"]))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SECRET else text
    heading = f"{finding.mark:<5}{finding.topic:<11}"
    print(heading + textwrap.indent(_CREDENTIALS.sub("[hidden]", text), " " * len(heading)).lstrip(), flush=True)
    return finding.mark == "FAIL"
