"""Runs the test jobs of `%torch_doctor`: an `all_reduce`, and on Spark a job over each live route."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..cell import prepare
from ..cell.notebook import Notebook
from ..errors import DistributeError, LaunchError
from ..handles.lookup import handle_of
from ..job.diagnosis.diagnosis import DOCTOR_HINT, activity
from ..job.runner.runner import Runner
from ..placement.gang import Placement
from ..placement.local import LocalPlacement
from ..placement.planning import describe
from ..placement.spark import own_session
from ..placement.spark import session as sessions
from ..placement.spark.cluster import SparkPlacement
from ..placement.spark.routes import ROUTE_NAMES
from ..runtime.rank import doctor_trial
from ..runtime.system import devices, storage
from ..settings import Settings
from . import machine
from .findings import Finding, failed, fine, noted

_SECONDS_FOR_A_ROUTE = 8.0
_REMEDIES = {
    "could not start an agent": "Python itself cannot start with these variables. Check --env and PYTHONHOME.",
    r"^--files": "Correct the path, which is read on the notebook's machine.",
    r"(?i)(unknown|invalid) (c10d )?backend": "Use --backend gloo, nccl or none, or leave it out.",
    r"ModuleNotFoundError: (?:No module named '|import of )(\w+)": "Install {0} where the ranks run.",
    r"NCCL|nccl": "Run a job with --env NCCL_DEBUG=INFO for NCCL's own account, or use --backend gloo.",
    r"[Gg]loo|connect": "Ranks must reach each other on any TCP port. --env GLOO_SOCKET_IFNAME=NAME picks the network.",
}
_LAST_REMEDY = "Try --cold, then --launcher torchrun. If those fail too, please report this."
_OWN_REMEDY = re.compile(r"(?s)(?<=[.:] )(Check|Choose|Connect|Install|Pass|Raise|Set|Start|Try|Update|Use|pip|run) .*")


class Trial:
    """Runs the doctor's test jobs.

    `check` runs on one thread. The other methods are for the thread that waits for it.
    """

    def __init__(self, settings: Settings, session: sessions.Session | None, deadline: float) -> None:
        self._settings = dataclasses.replace(settings, timeout=None, grace=0, restarts=0, log_dir=None, profile=False)
        folders = (settings.checkpoint_dir, settings.log_dir)
        self._urls = dict.fromkeys(each for each in folders if each and storage.is_url(each))
        if settings.checkpoint_dir in self._urls:  # A store's fault must not keep the test jobs from running.
            self._settings = dataclasses.replace(self._settings, checkpoint_dir=None)
        self._is_detached, self._settings = settings.detach, dataclasses.replace(self._settings, detach=False)
        self._session = session
        self._deadline = deadline
        self._job: Runner | None = None
        self._is_abandoned = False

    def check(self) -> Iterator[Finding]:
        yield from map(_check_store, self._urls)
        try:
            if self._is_detached and self._settings.on_spark and self._session:
                own_session.check(self._session, {})
            placement = self._place(self._settings)
            yield fine("place", describe(placement.plan))
            yield from (noted("place", notice) for notice in placement.notices)
            yield from self._check_all_reduce(placement)
        except LaunchError as error:
            yield _explain("place", error)

    def stop_own_session(self) -> None:
        """Stop the embedded session, if the trial made one: the user's own `getOrCreate` would get it.

        Only for a trial that has ended. Once the magic has returned, the user may be holding that session.
        """
        if self._settings.on_spark and self._session is None and (embedded := sessions.active()):
            embedded.spark.stop()

    def explain_timeout(self) -> Finding:
        state = self._job.record if self._job else None
        doing = (
            f"the test job was still {activity(state)}. {state.stall}" if state else "Spark's driver did not answer."
        )
        remedy = "Run this again, since a first start is the slowest. If it repeats, free the slots or lower -n."
        if self._settings.on_spark and self._session is None:
            remedy = "Run this again: the embedded SparkSession is left running, and only its first job is slow."
        return failed("time", f"The time ran out: {doing}".strip(), remedy)

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._job is not None:
            self._job.cancel()

    def _place(self, settings: Settings) -> Placement:
        if not settings.on_spark:
            return LocalPlacement(settings)
        return SparkPlacement(settings, self._session or sessions.active())

    def _run(self, placement: Placement, settings: Settings, function: Callable[..., Any], *args: str) -> Runner:
        """Start a job that `%torch_jobs` does not list."""
        submission = prepare.from_function(
            function, args, {}, Notebook(None), placement.plan, settings, every_rank=True
        )
        job = self._job = Runner(submission, placement, settings, has_folder=False)
        if self._is_abandoned:
            job.cancel()
        job.start()
        return job

    def _check_all_reduce(self, placement: Placement) -> Iterator[Finding]:
        plan = placement.plan
        runner = self._run(placement, self._settings, doctor_trial.examine, plan.framework, plan.backend)
        runner.wait()
        job, plan = handle_of(runner), placement.plan  # A range of ranks has its size only now.
        if isinstance(placement, SparkPlacement):
            yield _count_slots(placement)
            found = re.findall(rf"^\[rank \d+\] {doctor_trial.MARK}(.*)", job.logs(), re.MULTILINE)
            yield from machine.check_executors([json.loads(line) for line in found])
        else:
            yield fine("slots", f"{devices.usable_cores()} cores for {plan.world_size} ranks")
        try:
            totals, expected = set(job.results), sum(plan.gpus_per_node) or plan.world_size
        except DistributeError as error:
            yield _explain("all_reduce", error)
            return
        if totals == {expected}:
            yield fine("all_reduce", f"{plan.world_size} ranks agree, {runner.record.elapsed:.1f} s after the launch")
        else:
            yield failed("all_reduce", f"The sum is {totals}, not {expected}.", "Try --backend gloo, and report this.")
        for off in re.findall(rf"^\[rank 0\] {doctor_trial.CHECKS_MARK}(.*)", job.logs(), re.MULTILINE):
            is_whole = self._settings.checks and not off
            yield fine("checks", "all on") if is_whole else noted("checks", f"Off: {off or 'all, by the setting'}.")
        if plan.on_spark:
            yield from self._check_routes(runner.record.route)

    def _check_routes(self, taken: str) -> Iterator[Finding]:
        findings = [self._try_route(name, taken) for name in ("direct", "spark")]
        yield from findings
        if taken == ROUTE_NAMES["none"] and not any(finding.mark == "ok" for finding in findings):
            remedy = "Let executors reach this machine or Spark's driver on any TCP port. Jobs still run meanwhile."
            yield failed("routes", "With no live route, output comes at the end and checkpoints do not work.", remedy)

    def _try_route(self, name: str, taken: str) -> Finding:
        if ROUTE_NAMES[name] == taken:
            return fine("routes", f"--link {name} works, and is the one in use")
        settings = dataclasses.replace(self._settings, link=name)
        seconds = min(_SECONDS_FOR_A_ROUTE, self._deadline - time.monotonic() - 2)
        if seconds > 1:
            job = self._run(self._place(settings), settings, doctor_trial.do_nothing)
            if job.wait(seconds) and job.error is None:
                return fine("routes", f"--link {name} works")
            if job.record.done:
                return noted("routes", job.record.failure)
            job.cancel()
            job.wait(1)
        return noted("routes", f"--link {name} could not be tried in the time left. Give that option to try it first.")


def _check_store(url: str) -> Finding:
    try:
        with storage.hurrying(lambda _: True):
            storage.prove_writable(storage.open_storage(url))
    except OSError as error:
        return _explain("storage", LaunchError(storage.explain_refusal(error)), "Check the URL and the store.")
    return fine("storage", f"{url} can be written from this machine")


def _count_slots(placement: SparkPlacement) -> Finding:
    session = placement.session
    slots = session.slots() if session else None
    known = "cannot count its slots" if slots is None else f"has {slots}"
    return fine("slots", f"{placement.name} ({placement.master}) {known}, and the job needs {placement.plan.nodes}")


def _explain(topic: str, error: DistributeError, otherwise: str = _LAST_REMEDY) -> Finding:
    """Split an error into its cause and its remedy, with which most of our messages end."""
    text = str(error).removesuffix(DOCTOR_HINT).partition("\n\n")[0]
    if own := _OWN_REMEDY.search(text):
        return failed(topic, text[: own.start()].strip(), own[0])
    for pattern, remedy in _REMEDIES.items():
        if match := re.search(pattern, text):
            return failed(topic, text, remedy.format(*match.groups()))
    return failed(topic, text, otherwise)
