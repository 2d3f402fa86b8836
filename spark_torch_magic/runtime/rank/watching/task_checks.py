"""Runs all the checks of one task on a rank. An error inside a check ends that check, and never the task."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ...protocol.observations import CheckFailed, Observation
from ...system import log, stacks
from ...torch_internals import features
from ..patches import torch_checks
from ..uplink.uplink import Uplink
from . import main_thread, model_watch
from .data_watch import DataWatch
from .model_watch import ModelWatch
from .wait_watch import PaceWatch, StallWatch

_SAMPLE_INTERVAL = 0.05
_SAMPLES_PER_REPORT = 10
_SLOWER, _QUICK_SUMMARIES = 5, 2  # Each sample takes the GIL from training, so only the first summaries are quick.
_WEIGHTS, _DATA, _DEADLOCKS, _STRAGGLERS = "unequal weights", "repeated data", "deadlocks", "stragglers"


class TaskChecks:
    """Passes the main thread's steps, batches and models to the checks, and samples that thread from one of its own."""

    def __init__(self, connection: Uplink) -> None:
        self._uplink = connection
        self._models, self._data = ModelWatch(connection), DataWatch(connection)
        self._stall, self._pace = StallWatch(connection.rank), PaceWatch(connection.rank)
        self._is_over = threading.Event()
        self._failed: set[str] = set()
        self._safely(_WEIGHTS, self._models.begin)
        torch_checks.install()
        torch_checks.listener = self
        threading.Thread(target=self._watch, name="watch", daemon=True).start()

    def _safely(self, subject: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run a part of the check for `subject`, unless that has failed. If it raises, end it and tell the kernel."""
        try:
            return None if subject in self._failed else action(*arguments)
        except Exception as error:  # The checks read objects of any kind.
            if any(
                stacks.is_users_file(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)
            ):
                raise  # The checks run none of the user's code, so this is from their signal handler.
            self._failed.add(subject)
            if subject == _DATA:
                self._data.stop_recording()
            if not self._is_over.is_set():  # After the task, its groups may be replaced while they are read.
                self._uplink.post(CheckFailed(self._uplink.rank, subject, log.describe(error)))
            return None

    def before_step(self, optimizer: Any) -> None:
        if features.WEIGHT_CHECKS.is_on:
            self._safely(_WEIGHTS, self._models.before_step, optimizer)

    def after_step(self, optimizer: Any) -> None:
        self._pace.steps += 1
        self._safely(_WEIGHTS, self._models.after_step)
        self._safely(_DATA, self._data.after_step, optimizer)

    def on_wrapped(self, ddp: Any) -> None:
        self._safely(_WEIGHTS, model_watch.note_wrapped, ddp)

    def on_no_sync(self, ddp: Any) -> None:
        self._safely(_WEIGHTS, model_watch.note_no_sync, ddp)

    def on_split(self, parts: list[Any]) -> None:
        self._safely(_DATA, self._data.note_split, parts)

    def around_pass(self, loader: Any, begin: Callable[[Any], Any]) -> Any:
        iterator = None
        self._safely(_DATA, self._data.before_pass, loader)
        try:
            return (iterator := begin(loader))
        finally:
            self._safely(_DATA, self._data.after_pass_began, iterator)

    def on_indices(self, iterator: Any, indices: object) -> None:
        self._safely(_DATA, self._data.note_indices, iterator, indices)

    def around_batch(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        source = self._safely(_DATA, self._data.before_batch, iterator)
        batch = fetch(iterator)
        if source is not None and (recording := self._data.recording) is not None:
            self._safely(_DATA, recording.after_batch, source, batch)
        return batch

    def before_call(self, model: Any, inputs: object) -> object:
        recording = self._data.recording
        return None if recording is None else self._safely(_DATA, recording.before_call, model, inputs)

    def after_call(self, before: object, outputs: object) -> None:
        if (recording := self._data.recording) is not None:
            self._safely(_DATA, recording.after_call, before, outputs)

    def succeed(self, wanted: Mapping[str, Any]) -> None:
        """Send the last observations of a task that has succeeded. `wanted` has the values of `--out`."""
        if features.WEIGHT_CHECKS.is_on:
            self._safely(_WEIGHTS, self._models.end, wanted)
        self._post(_DEADLOCKS, self._stall.end)

    def end(self) -> None:
        torch_checks.listener = None
        self._is_over.set()
        self._data.stop_recording()

    def _post(self, subject: str, observe: Callable[[], Observation | None]) -> None:
        if observation := self._safely(subject, observe):
            self._uplink.post(observation)

    def _watch(self) -> None:
        samples, stride = 0, _SLOWER
        while not self._is_over.wait(_SAMPLE_INTERVAL * stride):
            samples += stride
            is_quick = self._pace.steps and self._pace.summaries < _QUICK_SUMMARIES and can_see_stragglers()
            stride = 1 if is_quick else _SLOWER
            if self._pace.steps and can_see_stragglers():
                self._safely(_STRAGGLERS, self._pace.tick)
            if samples >= _SAMPLES_PER_REPORT:
                samples = 0
                self._post(_DEADLOCKS, self._stall.tick)
                self._post(_STRAGGLERS, self._pace.take)


def can_see_stragglers() -> bool:
    """Whether the main thread's waits can be measured. With a GPU they say little, since the CPU runs ahead of it."""
    torch = sys.modules.get("torch")
    return main_thread.can_see_sleep() and not (
        torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized()
    )


def checks_that_are_off(*, on_gpu: bool) -> list[str]:
    """For the doctor: each check that cannot work with this torch or on this machine, and why."""
    checks = (features.GROUP_TRACKING, features.WEIGHT_CHECKS, features.DATA_CHECKS)
    off = [each.consequence for each in checks if not each.is_on]
    if not hasattr(sys.modules["torch.optim.optimizer"], "register_optimizer_step_pre_hook"):
        off.append("replicas, data and stragglers, as this torch has no hooks for optimizer steps")
    if on_gpu or not main_thread.can_see_sleep():
        off.append("stragglers, which are seen only for CPU ranks on Linux")
    return off
