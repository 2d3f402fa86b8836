"""The ranks of one attempt on Spark: one barrier stage, with an agent in each task."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any

from ...errors import LaunchError
from ...runtime.link import tcp
from ...runtime.protocol import messages as m
from ...runtime.protocol.frame_spec import LOADING
from ...runtime.protocol.orders import FILES_INPUT, PAYLOAD_INPUT, Door, Orders
from ...runtime.spark_task.main import ROW_SCHEMA
from ...runtime.system.sizes import format_size
from .. import dataframes
from ..gang import Gang
from . import bootstrap, inputs, routes
from .session import Session, is_local_master
from .stage import StageRun
from .tagged_job import TaggedWork

if TYPE_CHECKING:
    from .cluster import SparkPlacement

# Spark Connect refuses a message over 128 MiB, and a closure is copied several times on the driver's heap.
LARGEST_CLOSURE = 100 << 20
_LARGEST_CLOSURE_BESIDE_A_LINK = 4 << 20
_SLOT_PATIENCE = 1.5
_EXPLAINED_WAIT = 5.0
_NO_LINK = "There is no live link to the executors. Output and results arrive when the job ends; Cancel still works."
_WAITING = (
    "Spark has not started the tasks yet. A barrier stage needs all its slots at once: other jobs may hold "
    "them, executors may be starting, or the cluster may have fewer slots or GPUs than this job needs."
)
# The route that worked for each SparkSession, so that only its first job has to try them.
_found_routes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class SparkGang(Gang):
    def __init__(self, placement: SparkPlacement, task: m.Task, payload: IO[bytes], attempt: int) -> None:
        super().__init__()
        self._placement = placement
        self._settings = placement.settings
        self._task = task
        self._payload = payload
        self._attempt = attempt
        self._lock = threading.Lock()
        self._stage_run: StageRun | None = None
        self._stopped = threading.Event()

    def send(self, command: m.Command) -> None:
        with self._lock:
            if isinstance(command, m.Stop):
                self._stopped.set()
            if self._stage_run is not None:
                per_node = self._placement.plan.ranks_per_node
                self._stage_run.send(command, command.rank // per_node if isinstance(command, m.Reply) else None)

    def _run(self) -> None:
        session = self._placement.connect(lambda phase: self.emit(m.Progress(phase)))
        self.emit(m.Progress(spark_ui=session.ui_url()))
        self._wait_for_executors(session)
        with tempfile.TemporaryFile() as archive:
            inputs.write_archive(archive, self._task, self._placement.sys_path, self._placement.files)
            files = {PAYLOAD_INPUT: self._payload.fileno(), FILES_INPUT: archive.fileno()}
            names = self._routes_to_offer(session)
            # A stage whose tasks could not reach us ran nothing, so it is safe to submit another.
            while not self._run_stage(session, names, files):
                has_tried_all = "spark" in names or self._settings.link != "auto"
                names = [] if has_tried_all else ["spark"]

    def _wait_for_executors(self, session: Session) -> None:
        """Spark itself would look again only every 15 s."""
        needed = self._placement.plan.nodes

        def must_wait() -> bool:
            if not self._attempt:
                return self._placement.awaits_slots(session)
            return (slots := session.slots()) is not None and slots < needed  # It has fitted before.

        while must_wait():
            self.emit(m.Progress(f"waiting for {needed} slots"))
            if self._stopped.wait(0.2):
                return

    def _routes_to_offer(self, session: Session) -> list[str]:
        link = self._settings.link
        if link == "auto":
            link = _found_routes.get(session.spark, "auto")
        if link == "auto":
            # Classic executors dial the driver anyway, which is on the kernel's machine.
            return ["direct", "spark"] if session.is_remote else ["direct"]
        return [] if link == "none" else [link]

    def _run_stage(self, session: Session, names: Sequence[str], files: dict[str, int]) -> bool:
        """False if the tasks gave up before launching, for want of a link."""
        secret, nodes = secrets.token_bytes(32), self._placement.plan.nodes
        run = StageRun(nodes, self.folder, files, self._settings.grace, self.emit)
        with contextlib.ExitStack() as stack:
            opened = self._open_routes(session, names, secret, run, stack)
            orders = self._orders(session, secret, tuple(route.door for route in opened), files)
            with self._lock:
                if self._stopped.is_set():
                    return True
                self._stage_run = run
            if not opened:
                self.emit(m.Notice(_NO_LINK))
                self.emit(m.Progress(route=routes.ROUTE_NAMES["none"]))
            stage = TaggedWork(session, self._description(), lambda: self._submit(session, orders))
            run.follow(stage, self._start_up_reporter(run, stage, bool(opened)))
        taken = set(run.routes.values())
        if self._settings.link == "auto" and taken:
            _found_routes[session.spark] = next(name for name in ("none", "spark", "direct") if name in taken)
        if "none" not in taken or not opened or self._stopped.is_set():
            return True
        if self._settings.link != "auto":
            door = opened[0].door
            raise LaunchError(
                f"Executors could not connect to {tcp.endpoint(door.host, door.port)} for --link {door.route}. "
                "Open that path, or use --link auto."
            )
        return False

    def _open_routes(
        self, session: Session, names: Sequence[str], secret: bytes, run: StageRun, stack: contextlib.ExitStack
    ) -> list[routes.Route]:
        opened = []
        for name in names:
            try:
                opened.append(routes.open_route(name, session, secret, run.channels))
                stack.callback(opened[-1].close)
            except OSError as error:
                if self._settings.link != "auto":
                    raise LaunchError(f"--link {name} is not possible: {error}. Use --link auto.") from None
        return opened

    def _orders(self, session: Session, secret: bytes, ways: tuple[Door, ...], files: dict[str, int]) -> Orders:
        sizes = {name: os.fstat(descriptor).st_size for name, descriptor in files.items()}
        total, settings = sum(sizes.values()), self._settings
        if not ways and total > LARGEST_CLOSURE:
            raise LaunchError(
                f"The job's variables and files take {format_size(total)}, and with no live link the limit is "
                f"{format_size(LARGEST_CLOSURE)}. Use a live --link, or have the ranks read the data from storage."
            )
        carried_inputs = None
        if not ways or total <= _LARGEST_CLOSURE_BESIDE_A_LINK:
            carried_inputs = {name: os.pread(descriptor, sizes[name], 0) for name, descriptor in files.items()}
        return Orders(
            task=self._task,
            plan=self._placement.plan,
            attempt=self._attempt,
            run_id=secrets.token_hex(8),
            secret=secret,
            env=dict(settings.env),
            grace=settings.grace,
            warm_for=settings.warm_for,
            startup_timeout=settings.startup_timeout,
            doors=ways,
            inputs=carried_inputs,
            driver_host=self._placement.driver_host,
            on_one_machine=is_local_master(self._placement.master),
            watch_kernel=session.is_remote,
            frames=self._placement.frames,
            has_thread_setting=bool(session.conf("spark.executorEnv.OMP_NUM_THREADS")),
        )

    def _description(self) -> str:
        return f"torch_distribute: {self._task.title}, {self._placement.plan.world_size} ranks"

    def _submit(self, session: Session, orders: Orders) -> Any:
        nodes = orders.plan.nodes
        if orders.frames:
            source = dataframes.barrier_input(self._settings.data, orders.frames, nodes)
        else:
            source = session.spark.range(0, nodes, 1, nodes)
        # Nothing may follow the barrier: Spark never retries a barrier stage that is the job's last.
        return source.mapInArrow(bootstrap.task_function(pickle.dumps(orders)), ROW_SCHEMA, barrier=True).collect()

    def _start_up_reporter(self, run: StageRun, stage: TaggedWork, is_live: bool) -> Callable[[], None]:
        submitted_at = time.monotonic()
        next_look = submitted_at + _SLOT_PATIENCE

        def report() -> None:
            nonlocal next_look
            if (now := time.monotonic()) < next_look or run.routes:
                return
            next_look = now + 1
            if stage.has_running_tasks():
                # With no link, this is the last that is heard until the end.
                self.emit(m.Progress("running" if not is_live else LOADING if self._placement.frames else "starting"))
            else:
                causes = _WAITING if now - submitted_at > _EXPLAINED_WAIT else None
                self.emit(m.Progress(f"waiting for {self._placement.plan.nodes} slots", stall=causes))

        return report
