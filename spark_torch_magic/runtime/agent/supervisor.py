"""The agent, one for each node: starts the ranks, gives them their tasks, and reports their output and exits.

    owner <-- events ---- agent <-- descriptors 1 and 2, events ---- ranks
          --- commands ->       --- tasks, replies, signals ------->

The owner is the kernel for local ranks, and otherwise a Spark task. When its connection closes, the agent stops the
ranks as for a cancel.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import resource
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from ..protocol import messages as m
from ..protocol.control import SaveAndStop
from ..protocol.output_events import InOrder, Output
from ..protocol.spark_messages import piece_path
from ..rank import lifecycle
from ..rank.patches import python_prompts, torch_extensions
from ..rank.uplink import uplink
from ..system import disk, imports, log, processes, wire
from ..system.stopping import StopRequest
from .outbox import Outbox
from .pending_requests import PendingRequests
from .rank_process import RankProcess
from .store import serve_store
from .torchrun_handle import Torchrun
from .usage import UsageMeter

EXIT_DEADLINE = 30.0  # How long the exit handlers of a finished rank may run.
# Each read of a rank's output wakes four threads on its way to the view, and they take cores from the ranks. So the
# pause between reads grows for as long as they stay small, and there is none while the pipe might fill.
_OUTPUT_PAUSE = 0.005
_LONGEST_OUTPUT_PAUSE = 0.1
_BUSY_PIPE_BYTES = 16 * 1024
_STACK_WAIT = 0.2
_USAGE_INTERVAL = 1.0
_IDLE_USAGE_EVERY = 5  # Between tasks, only the first of this many reports is sent.


class Agent:
    """Supervises the ranks of one gang on one node.

    One loop does all the work. A second thread sends events, so that a slow owner cannot hold up a `Stop`.
    """

    def __init__(self, owner: Connection, launch: m.Launch, listener: list[int], keeper_pid: int) -> None:
        self._owner = owner
        self._launch = launch
        self._listener = listener  # The listening socket of the rendezvous store, on node 0. Otherwise empty.
        self._children: list[RankProcess] = []
        self._events = Outbox(owner)
        self._requests = PendingRequests(launch.folder, launch.env, self._events.put)
        self._timers: list[tuple[float, Callable[[], object]]] = []
        self._output_pauses: dict[int, float] = {}  # By rank.
        self._torchrun: Torchrun | None = None
        self._stop_request = StopRequest()
        self._keeper_pid = keeper_pid
        self._meter = UsageMeter()
        self._idle_reports = 0

    def run(self) -> None:
        sender = threading.Thread(target=self._events.send_all, daemon=True)
        if self._launch.is_logged:
            log.forward(self._events.put)
        try:
            try:
                self._start_ranks()
            finally:
                sender.start()  # Only now: a fork must not copy a process that has threads.
            self._supervise()
        except Exception as error:
            detail = disk.explain(error, self._launch.folder) if isinstance(error, OSError) else traceback.format_exc()
            is_full = isinstance(error, OSError) and disk.is_full(error)
            self._events.put(
                m.Lost(detail if is_full else f"The agent on {socket.gethostname()} could not go on: {detail}")
            )
        processes.end_descendants()
        torch_extensions.release_abandoned(self._launch.folder)  # Or a restart would wait for their build locks.
        self._events.put(m.Ended())
        sender.join()
        # The keeper removes the folder when we exit, and the owner still has results to read from it.
        with contextlib.suppress(ConnectionError):
            while os.read(self._owner.fileno(), 1 << 16):
                pass
        if os.getppid() != self._keeper_pid:  # The keeper was killed.
            shutil.rmtree(self._launch.folder, ignore_errors=True)

    def _start_ranks(self) -> None:
        processes.adopt_orphans()
        processes.restore_archive()
        launch = self._launch
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < (needed := 64 + 8 * len(launch.ranks)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
        if launch.launcher == "torchrun":
            self._children = [RankProcess(launch, spec) for spec in launch.ranks]
            listener = self._listener.pop() if self._listener else None
            self._torchrun = Torchrun(launch, self._children, listener)
            return
        cold = launch.cold or imports.shadows_loaded_module(launch.sys_path)
        for spec in launch.ranks:
            self._children.append(RankProcess(launch, spec))
            ours = [self._owner.fileno(), *self._listener]
            ours += [descriptor for child in self._children for descriptor in child.descriptors]
            self._children[-1].fork(cold=cold, close=ours)
        log.debug(f"started {'cold' if cold else 'warm'} ranks: pids {[child.pid for child in self._children]}")

    def _supervise(self) -> None:
        disk.protect_from_cleaning(self._launch.folder)
        if self._listener:
            threading.Thread(target=self._host_store, daemon=True).start()
        self._selector = selectors.DefaultSelector()
        wakeup, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._watch(wakeup.fileno(), lambda: self._on_signals(wakeup.recv(4096)))
        self._watch(self._owner.fileno(), self._on_command)
        for child in self._children:
            self._watch_output(child)
            self._watch_channel(child)
        if self._torchrun:
            self._watch(self._torchrun.reports, self._on_exits)
        self._after(_USAGE_INTERVAL, self._report_usage)

        self._on_exits()
        # torchrun stays until the other nodes have finished, since it serves their store.
        while self._alive() or (self._torchrun and not (self._torchrun.has_ended or self._stop_request.is_set())):
            soonest = min(self._stop_request.due_at, *(when for when, _ in self._timers))
            for key, _ in self._selector.select(max(0.0, soonest - time.monotonic())):
                if key.fd in self._selector.get_map():
                    key.data()
            if self._stop_request.is_due:
                self._stop()
            now, timers, self._timers = time.monotonic(), self._timers, []
            for when, action in timers:
                if when <= now:
                    action()
                else:
                    self._timers.append((when, action))
        processes.end_descendants()
        for child in self._children:
            self._forward_output(child)

    def _host_store(self) -> None:
        sys.path[:] = [*self._launch.sys_path, *sys.path]
        try:
            self._store = serve_store(self._listener[0])
        except ImportError:
            pass  # A rank that needs torch fails on its own import, with a better message.
        except Exception as error:
            reason = f"The built-in launcher could not start the ranks' store on this torch: {error}"
            self._events.put(m.Lost(f"{reason.rstrip('.')}. Try --launcher torchrun.", "launch"))

    def _alive(self) -> list[RankProcess]:
        return [child for child in self._children if child.exit_code is None]

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        self._timers.append((time.monotonic() + seconds, action))

    def _watch(self, descriptor: int, action: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, action)

    def _unwatch(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def _watch_output(self, child: RankProcess) -> None:
        self._watch(child.output, partial(self._on_output, child))

    def _on_output(self, child: RankProcess) -> None:
        # While the owner lags, we do not read. The full pipe then blocks the rank, so our memory does not grow.
        size = self._forward_output(child) if self._events.has_room else 0
        is_trickle = 0 < size < _BUSY_PIPE_BYTES / 2
        longer = min(2 * self._output_pauses.get(child.rank, _OUTPUT_PAUSE), _LONGEST_OUTPUT_PAUSE)
        pause = self._output_pauses[child.rank] = longer if is_trickle else _OUTPUT_PAUSE
        if size < _BUSY_PIPE_BYTES:
            self._unwatch(child.output)
            if not child.output_closed:
                self._after(pause, partial(self._watch_output, child))

    def _forward_output(self, child: RankProcess) -> int:
        if data := child.read_output():
            self._events.put(Output(child.rank, data, task=child.task))
        return len(data)

    def _watch_channel(self, child: RankProcess) -> None:
        if not child.channel_closed:
            self._watch(child.channel.fileno(), partial(self._on_channel, child))

    def _on_channel(self, child: RankProcess) -> None:
        if self._events.has_room:
            self._on_messages(child)
        else:
            self._unwatch(child.channel.fileno())
            self._after(_OUTPUT_PAUSE, partial(self._watch_channel, child))

    def _on_messages(self, child: RankProcess) -> None:
        for message in child.read_messages():
            self._forward_output(child)  # What was printed first comes first.
            event = dataclasses.replace(pickle.loads(message), task=child.task)
            if isinstance(event, m.Raised):
                after_stop = event.after_stop or self._stop_request.is_set()
                event = dataclasses.replace(event, after_stop=after_stop, rank_stays=child.stays)
            if isinstance(event, m.Raised | m.Returned):
                self._forward_subprocess_notices()
            if isinstance(event, m.Request):
                self._requests.add(event, child)
            else:
                self._events.put(event)
            if isinstance(event, InOrder):
                child.send(m.Reply(child.rank, event.number))
            if isinstance(event, m.Raised | m.Returned):
                self._on_task_end(child, event)
        if child.channel_closed:
            self._unwatch(child.channel.fileno())

    def _on_task_end(self, child: RankProcess, event: m.Raised | m.Returned) -> None:
        """Give a kept rank its next task. Any other rank now exits, and if it has raised, the others are stopped.

        When a kept rank raises, the kernel decides what happens to the others.
        """
        child.is_busy = False
        if child.stays:
            self._send_next_task(child)
            return
        child.is_exiting = True
        if isinstance(event, m.Raised):
            child.has_raised = True
            self._stop_request.note(event)
        else:
            self._after(EXIT_DEADLINE, partial(self._kill_if_still_alive, child))

    def _send_next_task(self, child: RankProcess) -> None:
        if not (self._stop_request.is_set() or child.is_exiting):
            child.send_next()
            if child.is_exiting:
                self._after(EXIT_DEADLINE, partial(self._kill_if_still_alive, child))

    def _on_signals(self, numbers: bytes) -> None:
        self._on_exits()
        if outside := set(numbers) - {signal.SIGCHLD}:
            name = signal.Signals(outside.pop()).name
            self._events.put(m.Lost(f"The agent on {socket.gethostname()} was told to end by {name}."))
            self._stop()

    def _on_exits(self) -> None:
        codes, _ = processes.reap()
        if self._torchrun:
            ended = self._read_torchrun_exits(self._torchrun, codes.get(self._torchrun.pid))
        else:
            ended = {child: codes[child.pid] for child in self._alive() if child.pid in codes}
        for child, code in ended.items():
            self._on_messages(child)
            self._forward_output(child)
            child.exit_code = 0 if child.exit_timed_out else code
            log.debug(f"rank {child.rank} exited with code {code}")
            child.kill_process_group()
            crash_dump = child.read_stacks() if child.exit_code < 0 else ""
            after_stop = self._stop_request.is_set()
            event = m.Exited(child.rank, child.exit_code, after_stop, crash_dump, child.has_raised, task=child.task)
            self._events.put(event)
            self._stop_request.note(event)
        if ended and self._stop_request.is_due:  # At once, so that errors which follow count as the stop's.
            self._stop()

    def _read_torchrun_exits(self, torchrun: Torchrun, torchrun_code: int | None) -> dict[RankProcess, int]:
        """Return the ranks that have just ended, with their exit codes. If torchrun has ended, so have all of them."""
        ended = torchrun.read_exits()
        if torchrun_code is None:
            return ended
        torchrun.has_ended = True
        log.debug(f"torchrun ended with code {torchrun_code}: {torchrun.log_tail()}")
        self._unwatch(torchrun.reports)
        if (left := [child for child in self._alive() if child not in ended]) and not self._stop_request.is_set():
            host = socket.gethostname()
            reason = f"torchrun's agent on {host} ended with code {torchrun_code}, and its ranks with it."
            self._events.put(m.Lost(f"{reason}\n{torchrun.log_tail()}".strip()))
            self._stop()
        return ended | dict.fromkeys(left, -signal.SIGKILL.value)

    def _on_command(self) -> None:
        try:
            command = self._owner.recv()
            descriptors = wire.receive_descriptors(self._owner) if isinstance(command, m.Run) else []
        except (EOFError, OSError):
            self._unwatch(self._owner.fileno())
            command = m.KernelGone()
        match command:
            case m.Run():
                self._queue_task(command, descriptors)
            case m.Close():
                for child in self._alive():
                    child.queue(command, [])
                    self._send_next_task(child)
            case m.Stop(grace, has_lost_rank):
                self._stop(grace, has_lost_rank=has_lost_rank)
            case m.KernelGone():
                self._requests.answer_locally_from_now()
                self._stop()
            case m.Reply():
                self._requests.deliver(command)
            case m.Control():
                for child in self._alive():
                    child.send(command)
            case m.DumpStacks(request):
                for child in self._alive():
                    child.request_stacks()
                self._after(_STACK_WAIT, partial(self._send_stacks, request))

    def _queue_task(self, run: m.Run, payload: list[int]) -> None:
        """Write a task's files and queue it for each rank. If the previous task is over, remove its files."""
        folder = disk.private_folder(self._launch.folder)
        processes.restore_archive()
        if not any(child.is_busy for child in self._children) and (last := self._children[0].run):
            for name in (m.file_name(last.id, "script"), piece_path(last.id)):
                shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
            Path(uplink.run_path(folder, last.id)).unlink(missing_ok=True)
        if not run.task.path:
            (script := Path(lifecycle.script_path(folder, run))).parent.mkdir()
            script.write_text(run.task.script, encoding="utf-8")
        Path(uplink.run_path(folder, run.id)).write_bytes(pickle.dumps(run))
        for child in self._alive():
            child.queue(run, payload)
            self._send_next_task(child)
        for descriptor in payload:
            os.close(descriptor)

    def _send_stacks(self, request: int) -> None:
        dumps = {child.rank: child.read_stacks() for child in self._alive()}
        self._events.put(m.Stacks(request, dumps, task=self._children[0].task))

    def _report_usage(self) -> None:
        usages = self._meter.measure(self._alive())
        self._idle_reports = 0 if any(child.is_busy for child in self._children) else self._idle_reports + 1
        for usage in usages if not self._idle_reports or self._idle_reports % _IDLE_USAGE_EVERY == 1 else ():
            self._events.put(usage)
        self._forward_subprocess_notices()
        processes.restore_archive()
        self._after(_USAGE_INTERVAL, self._report_usage)

    def _forward_subprocess_notices(self) -> None:
        for text in python_prompts.take_notices(self._launch.folder):
            self._events.put(m.Notice(text, task=self._children[0].task))

    def _stop(self, grace: float | None = None, *, has_lost_rank: bool = False) -> None:
        grace = self._launch.grace if grace is None else grace
        has_lost_rank = has_lost_rank or self._stop_request.is_due
        if self._stop_request.request(grace):
            log.debug("stopping the ranks")
            # Only the ranks get SIGTERM: a DataLoader worker's death would raise inside its rank's SIGTERM handler.
            working = [child.pid for child in self._alive() if not child.is_exiting]
            processes.send_signal(working, signal.SIGTERM)
            processes.send_signal(working, signal.SIGCONT)
            if not all(working):  # torchrun has yet to start them, so there is nothing to tidy up.
                grace = 0
        for child in self._alive() if has_lost_rank else ():
            child.send(SaveAndStop(child.task, "peer"))
        self._after(grace, lambda: processes.send_signal(processes.descendants(), signal.SIGKILL))

    def _kill_if_still_alive(self, child: RankProcess) -> None:
        if child.exit_code is None:
            child.exit_timed_out = True
            processes.send_signal([child.pid], signal.SIGKILL)
            text = (
                f"Rank {child.rank} finished, but its exit handlers ran for {EXIT_DEADLINE:g} s, so it was killed. If "
                "they upload or write something, call that at the end of the cell."
            )
            self._events.put(m.Notice(text, task=child.task))
