"""A gang on Spark: one stage, with an agent in each of its tasks. It is a barrier stage wherever Spark allows one."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ...errors import LaunchError
from ...runtime.protocol import messages as m
from ...runtime.protocol.frame_spec import FrameSpec
from ...runtime.protocol.plan import Plan
from ...runtime.protocol.spark_messages import (
    FILES_INPUT,
    PACKAGES_INPUT,
    PAYLOAD_INPUT,
    Endpoint,
    Keys,
    SparkTaskConfig,
)
from ...runtime.spark_task.main import ROW_SCHEMA
from ...runtime.system import log, network
from ...runtime.system.sizes import format_size
from ...runtime.system.stopping import StopRequest
from ...settings import Settings
from .. import bundle, dataframes
from ..cache.outgoing import OutgoingFile
from ..gang import Gang
from ..planning import size_notices
from . import bootstrap, executor_python, inputs, routes
from .extra_demand import ExtraDemand
from .session import Session, is_local_master
from .sizing import Sizing
from .stage import QueuedCommand, Stage
from .tagged_job import TaggedJob

if TYPE_CHECKING:
    from .gang_packages import GangPackages

# Spark Connect refuses a message over 128 MiB, and a closure is copied several times on the driver's heap.
LARGEST_CLOSURE = 100 << 20
_LARGEST_CLOSURE_WITH_RELAY = 4 << 20
_REPORT_WAIT_AFTER = 1.5
_EXPLAIN_WAIT_AFTER = 5.0
_NO_LINK = "There is no live link to the executors. Output and results arrive when the job ends; Cancel still works."
_FIND_A_LINK = " To see why, run %torch_doctor with the same options."
_WAITING = (
    "Spark has not started the tasks yet. A barrier stage needs all its slots at once: other jobs may hold "
    "them, executors may be starting, or the cluster may have fewer slots or GPUs than this job needs."
)
_NEEDS_A_LINK = (
    "Under dynamic allocation the tasks meet through the notebook, which needs a live link, and this job has none. "
    "Run %torch_doctor, or start Spark with spark.dynamicAllocation.enabled=false."
)
_RANGE_NEEDS_A_LINK = (
    "This session cannot count its slots, so -n MIN:MAX counts the tasks that reach the notebook. That needs a live "
    "link, and this job has none. Run %torch_doctor, or give -n one number."
)
_TOO_FEW = "Spark has room for {} of the {} tasks that -n {} needs at least. Add executors, or lower the first number."
_MOST_REPLACEMENTS = 2  # Of stages that met a dead executor. More would hide workers that always crash.
_SOME_HAVE_SLOTS = (
    "{} of {} tasks have a slot. The rest wait for executors: other jobs may hold them, or the cluster or "
    "spark.dynamicAllocation.maxExecutors may allow too few."
)
_OWN_EXECUTORS = (
    " With {}, Spark starts new executors for such tasks. On a full cluster they wait until idle ones leave, after "
    "spark.dynamicAllocation.executorIdleTimeout, or shuffleTracking.timeout if they hold a query's shuffle files."
)
# The route that worked for each SparkSession, so that only its first job has to try them.
_found_routes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def why_a_link_is_needed(session: Session) -> str:
    return _NEEDS_A_LINK if session.is_elastic() else _RANGE_NEEDS_A_LINK


class SparkPlacementLike(Protocol):
    """What a `SparkGang` needs of the `SparkPlacement` that opens it."""

    settings: Settings
    plan: Plan  # For a range of ranks, the gang sets it.
    largest: Plan
    session: Session | None
    master: str
    driver_host: str
    profile: Any
    env: dict[str, str]
    notebook_folder: tuple[str, int]
    sys_path: tuple[str, ...]
    files: dict[str, Path]
    data_specs: tuple[FrameSpec, ...]

    def connect(self) -> Session: ...

    def awaits_slots(self, session: Session, *, has_fitted: bool = False) -> bool: ...


class SparkGang(Gang):
    """Opens routes to the kernel and submits the stage. If the Spark tasks cannot connect, it tries another route.

    The link is the connection between a Spark task and the kernel. A route is one way to make it: direct, or relayed.
    """

    def __init__(self, placement: SparkPlacementLike, attempt: int, taken: Callable[[], int]) -> None:
        super().__init__()
        self._placement = placement
        self._settings = placement.settings
        self._attempt = attempt
        self._taken = taken
        self._sizing: Sizing | None = None
        self._replacements = 0
        self._packages: GangPackages | None = None
        self._lock = threading.Lock()
        self._stage: Stage | None = None
        self._stop_request = StopRequest()
        self._queued: dict[int, QueuedCommand] = {}  # The tasks by id until they are forgotten, and `Close` after them.

    def gather_packages(self, task: m.Task, cancel: threading.Event) -> None:
        from .gang_packages import GangPackages  # Most jobs need not wait for this import.

        self._packages = self._packages or GangPackages(self._settings, self.emit)
        self._packages.gather(task, self._search_path(task), self._connect(), self._stage, cancel)

    def _search_path(self, task: m.Task) -> tuple[str, ...]:
        return (*self._placement.sys_path, *task.search_path)

    def _connect(self) -> Session:
        if self._placement.session is None:
            self.emit(m.Progress(m.Phase.STARTING_SPARK))
        return self._placement.connect()

    def send(self, command: m.Immediate) -> None:
        with self._lock:
            if isinstance(command, m.Stop):
                self._stop_request.request(command.grace)
            if self._stage is not None:
                per_node = self._placement.plan.ranks_per_node
                self._stage.send(command, command.rank // per_node if isinstance(command, m.Reply) else None)

    def forget(self, task: int) -> None:
        super().forget(task)
        with self._lock:
            queued = self._queued.pop(task, None)
        for file in (queued.files | queued.on_request).values() if queued else ():
            file.close()

    def _is_idle(self) -> bool:
        return not (self._queued or self._stop_request.is_set())

    def dispose(self) -> None:
        super().dispose()
        for task in list(self._queued):
            self.forget(task)

    def _queue(self, command: m.Run | m.Close, payload: OutgoingFile | None) -> None:
        if isinstance(command, m.Run) and payload:
            self._queue_task(command, payload, self._placement.files if command.task.brings_files else {})
        else:
            self._add_to_queue(sys.maxsize, QueuedCommand(command, {}))

    def _queue_task(self, run: m.Run, payload: OutgoingFile, work_files: dict[str, Path]) -> m.Run:
        """Queue a `Task` with its payload and its archive of files, and return its `Run` with their pieces listed."""
        task, gathered = run.task, self._packages.take() if self._packages and run.task.pip else None
        editable = self._packages.editable_modules if self._packages else {}
        modules = bundle.own_modules(task, self._search_path(task), lambda text: self.emit(m.Notice(text)), editable)
        with contextlib.closing(OutgoingFile(self._settings)) as archive:
            inputs.write_archive(archive, modules.files, work_files, task.path)
            # Shared, since the caller closes `payload` once the task has started, when a slow node may still need it.
            files = {PAYLOAD_INPUT: payload.share(), FILES_INPUT: archive.share()}
        pieces = {piece.name: piece.size for file in files.values() for piece in file.pieces.values()}
        required = tuple(name for name, is_required in modules.imported.items() if is_required)
        task, packages = dataclasses.replace(task, required_modules=required), gathered.packages if gathered else None
        run = dataclasses.replace(run, task=task, pieces=pieces, packages=packages)
        on_request = {m.file_name(run.id, PACKAGES_INPUT): gathered.file.share()} if gathered and gathered.file else {}
        by_path = {m.file_name(run.id, name): file for name, file in files.items()}
        self._add_to_queue(run.id, QueuedCommand(run, by_path, on_request))
        return run

    def _add_to_queue(self, position: int, queued: QueuedCommand) -> None:
        with self._lock:
            self._queued[position] = queued
            if self._stage is not None:
                self._stage.send_later_commands()

    def _launch_and_follow(self, first: m.Run, payload: OutgoingFile) -> None:
        session = self._connect()
        self.emit(m.Progress(spark_ui=session.ui_url()))
        if (largest := self._placement.largest).least_nodes:
            self._sizing = Sizing(largest, session, self._placement.profile, self._settings, self._taken)
        self._await_room(session, has_fitted=self._attempt > 0)
        first = self._queue_task(first, payload, self._placement.files)
        names = self._routes_to_offer(session)
        # A stage whose tasks could not reach us ran nothing, so it is safe to submit another.
        while not self._run_stage(session, names, first):
            if not (self._stage and self._stage.is_withdrawn):
                has_tried_all = "spark" in names or self._settings.link != "auto"
                names = [] if has_tried_all else ["spark"]
            elif largest.is_barrier:
                self._await_room(session, has_fitted=True)
            with self._lock:
                self._stage = None

    def _await_room(self, session: Session, *, has_fitted: bool) -> None:
        """Wait until the cluster can hold the gang, and size it. Spark would look for slots again only every 15 s."""
        sizing, least = self._sizing, self._placement.plan.smallest.nodes
        while True:
            is_short, stall = self._placement.awaits_slots(session, has_fitted=has_fitted), None
            if sizing and (free := sizing.free_slots()) is not None:
                stall = _TOO_FEW.format(free, least, self._settings.num_processes) if free < least else None
                is_short = free < least or (not has_fitted and sizing.may_grow())
            if not is_short:
                break
            self.emit(m.Progress(m.Phase.WAITING_FOR_SLOTS, stall=stall))
            if self._stop_request.wait(0.2):
                break
        if sizing:
            self._placement.plan = sizing.first_plan()

    def _announce_size(self) -> None:
        if self._sizing:
            plan = self._placement.plan
            self.emit(m.Sized(plan.world_size, plan.nodes))
            for text in size_notices(plan, self._settings, self._attempt):
                self.emit(m.Notice(text))

    def _routes_to_offer(self, session: Session) -> list[str]:
        link = self._settings.link
        if link == "auto":
            link = _found_routes.get(session.spark, "auto")
            link = "auto" if link == "none" and not self._placement.plan.is_barrier else link
        if link == "auto":
            # Classic executors can reach the driver, which is on the kernel's machine, so they need no relay. And with
            # two routes, two attempts of a non-barrier task could each connect as the same node.
            return ["direct", "spark"] if session.is_remote and self._placement.plan.is_barrier else ["direct"]
        return [] if link == "none" else [link]

    def _run_stage(self, session: Session, names: Sequence[str], first: m.Run) -> bool:
        """Submit a stage and follow it. Returns False if nothing ran: its tasks had no link, or it was withdrawn."""
        from .certificate import make_keys  # Local jobs need not wait for this import.

        keys, plan = make_keys(), self._placement.plan
        # A barrier stage's size is known beforehand, and its tasks may have no link by which to come.
        on_filled = (lambda: None) if plan.is_barrier else self._announce_size
        stage = Stage(plan, self.folder, self._queued, self._settings.grace, self._stop_request, self.emit, on_filled)
        with contextlib.ExitStack() as stack:
            opened = self._open_routes(session, names, keys, stage, stack)
            if not opened and not plan.is_barrier:
                if "spark" in names or not names:
                    raise LaunchError(why_a_link_is_needed(session))
                return False
            if not opened and not first.then_close:
                raise LaunchError(
                    "Kept ranks need a live link to the executors, and none works here. Run %torch_doctor."
                )
            log.debug(
                f"submitting {plan.nodes} Spark tasks, with the routes {[each.endpoint.route for each in opened]}"
            )
            config = self._task_config(session, keys, tuple(route.endpoint for route in opened), first)
            with self._lock:
                if self._stop_request.is_set():
                    return True
                self._stage = stage
            if plan.is_barrier:
                self._announce_size()
            if not opened:
                self.emit(m.Notice(_NO_LINK + _FIND_A_LINK * (self._settings.link == "auto")))
                self.emit(m.Progress(route=routes.ROUTE_NAMES["none"]))
            description = f"torch_distribute: {first.task.title}, {plan.world_size} ranks"
            has_query = bool(self._placement.data_specs)
            demand = None if plan.is_barrier else ExtraDemand(session, self._placement.profile, plan.nodes)
            if demand:
                stack.callback(demand.close)
            job = TaggedJob(session, description, lambda: self._submit(session, config), has_query=has_query)
            report = self._start_up_reporter(stage, job, bool(opened))

            def on_tick() -> None:
                report()
                if demand:
                    demand.update(0 if self._stop_request.is_set() else len(stage.routes))
                # With no link, a stage that is running cannot be told from one that waits.
                sizing = self._sizing if opened and len(stage.routes) < plan.nodes else None
                if sizing and (smaller := sizing.smaller_plan(plan, len(stage.routes))) and stage.withdraw():
                    self._placement.plan = smaller

            may_replace = bool(opened) and self._replacements < _MOST_REPLACEMENTS
            stage.follow(job, on_tick, may_replace=may_replace, is_sized=bool(self._sizing))
        if first.task.pip and not stage.has_launched:
            executor_python.forget(session)
        if stage.is_withdrawn:
            self._replacements += self._placement.plan is plan
            return self._stop_request.is_set()
        taken = set(stage.routes.values())
        if self._settings.link == "auto" and taken:
            _found_routes[session.spark] = next(name for name in ("none", "spark", "direct") if name in taken)
        if "none" not in taken or not opened or self._stop_request.is_set():
            return True
        if self._settings.link != "auto":
            endpoint = opened[0].endpoint
            raise LaunchError(
                f"Executors could not connect to {network.endpoint(endpoint.host, endpoint.port)} for "
                f"--link {endpoint.route}. Open that path, or use --link auto."
            )
        return False

    def _open_routes(
        self, session: Session, names: Sequence[str], keys: Keys, stage: Stage, stack: contextlib.ExitStack
    ) -> list[routes.Route]:
        opened = []
        for name in names:
            try:
                opened.append(routes.open_route(name, session, keys, stage.channels, self._is_idle))
                stack.callback(opened[-1].close)
            except OSError as error:
                log.debug(f"no {name} route: {error}")
                if self._settings.link != "auto":
                    raise LaunchError(f"--link {name} is not possible: {error}. Use --link auto.") from None
        return opened

    def _task_config(
        self, session: Session, keys: Keys, endpoints: tuple[Endpoint, ...], first: m.Run
    ) -> SparkTaskConfig:
        files = self._queued[first.id].files | self._queued[first.id].on_request
        total, settings = sum(file.size for file in files.values()), self._settings
        if not endpoints and total > LARGEST_CLOSURE:
            raise LaunchError(
                f"The job's variables{', packages' * bool(first.packages)} and files take {format_size(total)}, and "
                f"with no live link the limit is {format_size(LARGEST_CLOSURE)}. Use a live --link, or have the ranks "
                "read the data from storage."
            )
        in_closure = {}
        # The closure may travel unencrypted, so inputs go in it only if they would pass through Spark anyway.
        is_relayed = all(endpoint.route == "spark" for endpoint in endpoints)
        if not endpoints or (is_relayed and total <= _LARGEST_CLOSURE_WITH_RELAY):
            in_closure = {name: file.read_all() for name, file in files.items()}
            packages = first.packages and dataclasses.replace(first.packages, pieces={})
            first = dataclasses.replace(first, pieces={}, packages=packages)
        return SparkTaskConfig(
            first=first,
            plan=self._placement.plan,
            attempt=self._attempt,
            run_id=secrets.token_hex(8),
            keys=keys,
            env=self._placement.env,
            grace=settings.grace,
            warm_for=settings.warm_for,
            startup_timeout=settings.startup_timeout,
            endpoints=endpoints,
            files=in_closure,
            notebook_folder=self._placement.notebook_folder,
            driver_host=self._placement.driver_host,
            on_one_machine=is_local_master(self._placement.master),
            watch_kernel=session.is_remote,
            session_token=session.cache_token,
            max_cache_bytes=settings.max_cache_bytes,
            is_logged=log.is_on(),
            data_specs=self._placement.data_specs,
            sets_omp_threads=bool(session.conf("spark.executorEnv.OMP_NUM_THREADS")),
        )

    def _submit(self, session: Session, config: SparkTaskConfig) -> Any:
        nodes = config.plan.nodes
        if config.data_specs:
            source = dataframes.barrier_input(self._settings.data, config.data_specs, nodes)
        else:
            source = session.spark.range(0, nodes, 1, nodes)
        function = bootstrap.task_function(pickle.dumps(config), "spark_task.main", "run")
        profile = {"profile": self._placement.profile} if self._placement.profile else {}
        # Nothing may follow the barrier: Spark never retries a barrier stage that is the job's last.
        return source.mapInArrow(function, ROW_SCHEMA, barrier=config.plan.is_barrier, **profile).collect()

    def _start_up_reporter(self, stage: Stage, job: TaggedJob, is_live: bool) -> Callable[[], None]:
        """Return a function to call often, which reports what the job is waiting for until its tasks have slots."""
        submitted_at = time.monotonic()
        next_report_at = submitted_at + _REPORT_WAIT_AFTER

        def report() -> None:
            nonlocal next_report_at
            if (now := time.monotonic()) < next_report_at or stage.has_slots:
                return
            next_report_at = now + 1
            plan, has_data = self._placement.plan, bool(self._placement.data_specs)
            if not plan.is_barrier:
                reason = _SOME_HAVE_SLOTS.format(len(stage.routes), plan.nodes)
                if len(stage.routes) < plan.least_nodes:
                    reason = _TOO_FEW.format(len(stage.routes), plan.least_nodes, self._settings.num_processes)
                elif self._sizing:
                    reason = f"{len(stage.routes)} of {plan.nodes} tasks have a slot. If no more get one, that will do."
                if (flags := self._settings.resource_flags) and job.session.is_elastic():
                    reason += _OWN_EXECUTORS.format(flags)
                is_in_query = has_data and not stage.routes and job.has_running_tasks()
                waiting = m.Progress(m.Phase.WAITING_FOR_SLOTS, stall=reason)
                stage.emit_while_waiting(m.Progress(m.Phase.LOADING_DATA, may_wait=True) if is_in_query else waiting)
            elif job.has_running_tasks():
                # With no link, nothing more is reported until the job ends.
                starting = m.Phase.LOADING_DATA if has_data else m.Phase.STARTING
                self.emit(m.Progress(starting if is_live else m.Phase.RUNNING))
            elif (is_busy := job.session.is_busy()) or (is_busy is None and not has_data):
                causes = _WAITING if now - submitted_at > _EXPLAIN_WAIT_AFTER else None
                self.emit(m.Progress(m.Phase.WAITING_FOR_SLOTS, stall=causes))
            else:  # Spark is planning, or between two stages of the query.
                self.emit(m.Progress(m.Phase.LOADING_DATA if has_data else m.Phase.STARTING, may_wait=True))

        return report
