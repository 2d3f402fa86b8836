"""The entry point of a gang's Spark task. It owns this node's agent, as the kernel does for a local job.

    kernel <== channel, over the live link or in the task's rows ==> Spark task <--> agent
                                                                         `--> the other Spark tasks

It never raises when the job fails: Spark would bury that in a Java trace, and drop every task's rows.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import queue
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..link import tcp
from ..link.channel import Channel
from ..link.dialer import Dialer
from ..owner import agent_client
from ..owner.executor_pool import SharedWarmProcess, cache_root_for
from ..protocol import messages as m
from ..protocol.frame_spec import DataError
from ..protocol.packages import DescribePython
from ..protocol.spark_messages import PAYLOAD_INPUT, AllFetched, AllHellos, FilesSent, Hello, SparkTaskConfig
from ..system import disk, environment, executor_cache, log, network, package_folders
from ..system.stopping import StopRequest
from . import gpus, node, piece_cache
from .forwarder import Forwarder
from .input_fetcher import InputFetcher
from .peers import Peers, Stopped

ROW_SCHEMA = "node int, number long, frame binary"
_FRAMES_PER_BATCH = 8
_TICK = 0.05
_ALL_HELLOS_SILENCE = 10.0
# How long a finished task waits for a silent link before it returns the rest in its rows.
_DELIVERY_SILENCE = 3.0
_LARGE_DELIVERY_SILENCE = 60.0
_LARGE_DELIVERY_BYTES = 64 << 20
_Answer = AllHellos | FilesSent | AllFetched


def run(pickled_config: bytes, batches: Iterator[Any]) -> Iterator[Any]:
    """Run the Spark task on its `--data` batches. Yields, as rows, the messages that the link did not deliver."""
    import pyarrow
    from pyspark import BarrierTaskContext, TaskContext

    config = pickle.loads(pickled_config)
    runner = SparkTaskRunner(config, (BarrierTaskContext if config.plan.is_barrier else TaskContext).get())
    with runner.resources:
        runner.work(batches)
        frames = runner.undelivered()
        while some := list(itertools.islice(frames, _FRAMES_PER_BATCH)):
            numbers, data = zip(*some, strict=True)
            nodes = pyarrow.array([runner.node] * len(some), pyarrow.int32())
            columns = [nodes, pyarrow.array(numbers, pyarrow.int64()), pyarrow.array(data, pyarrow.binary())]
            yield pyarrow.RecordBatch.from_arrays(columns, ["node", "number", "frame"])


class SparkTaskRunner:
    """Takes one Spark task through its steps: connect to the others, start an agent, launch, and forward events."""

    def __init__(self, config: SparkTaskConfig, context: Any) -> None:
        self.node: int = context.partitionId()
        self.resources = contextlib.ExitStack()
        log.hold(f"Spark task {self.node}")
        log.clear_buffer()  # Spark reuses its workers, and those lines were another job's.
        self._config = config
        self._context = context
        self._folder = os.path.join(executor_cache.scratch_folder(), f"spark_torch_magic-{config.run_id}-{self.node}")
        self._hellos: list[Hello] = []
        self._answers: queue.SimpleQueue[_Answer] = queue.SimpleQueue()
        self._later_tasks: queue.SimpleQueue[m.Run | m.Close | DescribePython | None] = queue.SimpleQueue()
        self._channel = Channel(self._folder, self._on_command)
        self._stop_request = StopRequest()
        self._peers = Peers(self.node, config.plan.nodes, config.keys, self._stop_request, self._on_peer_stop)
        self._inputs = InputFetcher(
            config, self.node, self._channel, self._next_answer, self._peers.all_gather, self._stop_request
        )
        self._forwarder = Forwarder(self._channel, config, self._stop_request, self._peers.stop_all)
        self._link = Dialer(config, self.node, self._channel, self._forwarder.on_kernel_gone)
        self.resources.callback(shutil.rmtree, self._folder, ignore_errors=True)  # In case the keeper was killed.
        self.resources.callback(self._inputs.close)
        self.resources.callback(self._link.close)
        self.resources.callback(self._peers.close)

    def work(self, batches: Iterator[Any]) -> None:
        if self._config.is_logged:
            log.forward(self._channel.post)
        log.debug(f"its route to the kernel is {self._link.route}")
        try:
            self._launch_and_follow(batches)
        except Stopped:
            pass
        except DataError as error:
            self._channel.post(m.Lost(str(error), "launch"))
            self._forwarder.stop()
        except (OSError, ValueError) as error:
            reason = disk.explain(error, self._folder) if isinstance(error, OSError) else error
            self._channel.post(m.Lost(f"Task {self.node} on {socket.gethostname()}: {reason}"))
            self._forwarder.stop()
        self._peers.finish(self._config.grace + 5)
        log.hold(f"Spark task {self.node}")  # Nothing may follow `Ended`.
        self._channel.post(m.Ended())

    def undelivered(self) -> Iterator[tuple[int, bytes]]:
        """Wait for as long as the link is delivering, then close it, and return the frames that are left."""
        channel = self._channel
        silence = _LARGE_DELIVERY_SILENCE if channel.upload_bytes > _LARGE_DELIVERY_BYTES else _DELIVERY_SILENCE
        while channel.heard_within(silence) and not channel.wait_until_delivered(_TICK):
            pass
        self._link.close()
        self._forwarder.trim_output_for_rows()
        return channel.undelivered_frames()

    def _launch_and_follow(self, batches: Iterator[Any]) -> None:
        config = self._config
        with contextlib.ExitStack() as until_launch:
            listeners: list[socket.socket] = []
            self._hellos = hellos = self._exchange_hellos(self._make_hello(listeners, until_launch))
            self._check_hellos(hellos)
            self._peers.connect(hellos, config.startup_timeout)
            devices = self._assign_gpus(hellos)
            env = node.rank_environment(config, self._context, hellos[self.node].address, devices)
            self._inputs.address, has_packages = hellos[self.node].address, config.first.packages is not None
            if has_packages:  # First, so that the warm process imports the same packages as a cold rank would.
                self._open_folder(cache_root_for(env) if config.warm_for else "")
                if problem := self._inputs.fetch_packages(config.first):
                    raise OSError(problem)
                package_folders.add_to_environment(env, self._inputs.package_folders[0].path)
            warm = SharedWarmProcess(env, config.env, config.warm_for, has_packages=has_packages)
            agent = agent_client.open_agent(env, config.warm_for, warm.find, self._stop_request.is_set)
            if agent is None:
                raise Stopped
            self.resources.callback(agent.close)
            agent.claim(self._folder)  # From here on the keeper removes it, even if Spark kills this worker.
            if not has_packages:
                self._open_folder(cache_root_for(env) if agent.is_warm else "")
            first = self._inputs.fetch(config.first)
            written = node.WrittenFiles(config, self._folder)
            self._load_data(batches)
            cold = agent.needs_fresh_ranks(first.task.script)
            launch = node.make_launch(config, first.task, hellos, self.node, devices, self._folder, env, cold)
            store = [listener.fileno() for listener in listeners if config.plan.framework == "torch"]
            self._forwarder.launch(agent, launch, store)
            self._send_to_agent(first)
            threading.Thread(target=self._forward_later_tasks, name="later tasks", daemon=True).start()
            self.resources.callback(self._later_tasks.put, None)
            # Send `Placed` last: it tells the kernel that it may send more tasks.
            master = network.endpoint(hellos[0].address, hellos[0].store_port)
            for spec in launch.ranks:
                self._channel.post(m.Placed(spec.rank, hellos[self.node].host, spec.device, master))
        self._forwarder.follow(is_linked=self._link.route != "none")
        if notice := written.notice():
            self._channel.post(m.Notice(notice))

    def _make_hello(self, listeners: list[socket.socket], until_launch: contextlib.ExitStack) -> Hello:
        hello = node.make_hello(self._config, self._context, self._link.route)
        try:
            address = node.task_address(self._config, self._context)
            ports = environment.free_ports(self._config.plan, address)
            hello = dataclasses.replace(hello, address=address, rank_ports=ports)
            if self.node == 0:
                listeners.append(until_launch.enter_context(tcp.listen(address)))
                store_port = listeners[0].getsockname()[1]
                hello = dataclasses.replace(hello, store_port=store_port, peer_port=self._peers.listen(address))
        except OSError as error:
            return dataclasses.replace(hello, problem=str(error))  # Do not raise: the others are waiting for our hello.
        return hello

    def _exchange_hellos(self, hello: Hello) -> list[Hello]:
        """Return every task's hello, through the kernel if all have a link, and otherwise through Spark."""
        self._channel.post(hello)  # It also tells the kernel our route.
        if self._config.plan.nodes == 1:
            return [hello]
        if hello.route != "none":
            answer = self._next_answer(_ALL_HELLOS_SILENCE)
            if isinstance(answer, AllHellos) and answer.hellos is not None:
                return list(answer.hellos)
        if not self._config.plan.is_barrier:
            if hello.route == "none":
                raise Stopped  # The kernel tries another route.
            raise OSError("The link to the notebook was lost while the other tasks were waiting for slots.")
        # This takes a second, since Spark polls for the answer at that rate.
        gathered = self._context.allGather(base64.b64encode(pickle.dumps(hello)).decode())
        return [pickle.loads(base64.b64decode(each)) for each in gathered]

    def _check_hellos(self, hellos: list[Hello]) -> None:
        if problem := hellos[self.node].problem:
            raise OSError(problem)
        unlinked = any(hello.route == "none" for hello in hellos)
        # If a task has no link, the kernel submits the stage again, with another route or with none.
        if any(hello.problem for hello in hellos) or (unlinked and self._config.endpoints):
            raise Stopped

    def _assign_gpus(self, hellos: list[Hello]) -> tuple[str, ...]:
        assigned = gpus.assign(self._config.plan, hellos)
        if not self._config.plan.shares_gpus and (shared := gpus.find_shared(hellos, assigned)):
            if self._config.plan.backend != "gloo":
                remedy = "Set spark.task.resource.gpu.amount to 1, or share it with --backend gloo."
                raise ValueError(f"{shared} NCCL ranks cannot share one. {remedy}")
            self._channel.post(
                m.Notice(f"{shared} For one each, set spark.task.resource.gpu.amount to 1.", is_lasting=True)
            )
        return assigned[self.node]

    def _open_folder(self, cache_root: str) -> None:
        """Make the gang's folder, and use this cache of pieces, if any."""
        os.mkdir(self._folder, 0o700)
        self._inputs.cache_root = cache_root
        if cache_root:
            disk.reclaimers.append(drop_cache := functools.partial(piece_cache.drop_all, cache_root))
            self.resources.callback(disk.reclaimers.remove, drop_cache)
        self._inputs.write_closure_files()

    def _load_data(self, batches: Iterator[Any]) -> None:
        if not self._config.data_specs:
            for _ in batches:  # Spark reuses a Python worker only if it has read its input to the end.
                pass
            return
        from ..data.loading import load_shards

        ranks, frames, stop = self._config.plan.ranks_of(self.node), self._config.data_specs, self._stop_request
        if not load_shards(
            self._folder, frames, ranks, batches, self._peers.all_gather, self._channel.post, stop.is_set
        ):
            raise Stopped

    def _on_command(self, command: m.Command | _Answer | DescribePython) -> None:
        if isinstance(command, _Answer):
            self._answers.put(command)
        elif isinstance(command, m.Run | m.Close | DescribePython):
            self._later_tasks.put(command)
        else:
            self._forwarder.command(command)

    def _next_answer(self, silence: float) -> _Answer | None:
        """Wait for the kernel's next answer. Return None if the link has been silent for this many seconds."""
        start = time.monotonic()
        while time.monotonic() - start < silence or self._channel.heard_within(silence):
            if self._stop_request.is_set():
                raise Stopped
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=_TICK)
        return None

    def _forward_later_tasks(self) -> None:
        """Fetch the inputs of each task after the first, and send it to the agent.

        This needs a thread of its own, since the link's thread has to receive the files that it waits for.
        """
        for command in iter(self._later_tasks.get, None):
            if isinstance(command, m.Close):
                self._forwarder.command(command)
            elif isinstance(command, DescribePython):
                from ..system.installed import describe_python

                self._channel.post(describe_python())
            elif not self._stop_request.is_set():
                try:
                    self._send_to_agent(self._inputs.fetch(command, self._inputs.fetch_packages(command)))
                except Stopped:
                    return
                except OSError as error:
                    self._channel.post(m.Lost(f"Task {self.node} on {socket.gethostname()}: {error}", task=command.id))
                    self._forwarder.stop()

    def _send_to_agent(self, run: m.Run) -> None:
        with open(os.path.join(self._folder, m.file_name(run.id, PAYLOAD_INPUT)), "rb") as payload:
            self._forwarder.command(run, [payload.fileno()])
        os.unlink(payload.name)  # Its data lasts for as long as a rank maps it.

    def _on_peer_stop(self, vanished: int | None) -> None:
        if vanished is not None and not self._stop_request.is_set():
            host = f" on {self._hellos[vanished].host}" if self._hellos else ""
            remedy = "If it ran out of memory, raise spark.executor.memoryOverhead."
            reason = f"Task {vanished}{host} vanished: its executor was lost or killed. {remedy}"
            self._channel.post(m.Lost(reason, "vanished"))
        self._forwarder.stop()
