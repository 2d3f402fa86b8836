"""Wraps each kind of tracker with the extra methods that ranks call. They all run on the service's thread."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import posixpath
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...cell import open_trackers
from ...runtime.pickling import payload
from ...runtime.protocol.tracker_calls import Row, TrackerCall
from ...runtime.rank.tracking import stand_ins
from ...runtime.rank.tracking.report_logs import MOST_MLFLOW_METRICS, MlflowLog, WandbLog, write_metrics
from ...runtime.system.imports import is_a


class Adapter:
    """Passes calls on to a tracker. It serves TensorBoard writers as it is, and is the base of the other adapters."""

    title = "TensorBoard"

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker

    def __getattr__(self, name: str) -> Any:
        return self._tracker._get_file_writer() if name == "file_writer" else getattr(self._tracker, name)

    def run_call(self, call: TrackerCall, context: payload.Context) -> Any:
        args, kwargs = payload.loads(call.arguments, context)
        method: Any = functools.reduce(getattr, call.method.split("."), self)
        return self._tracker.__setattr__(*args) if call.method == "__setattr__" else method(*args, **kwargs)

    def write_batched(self) -> None:
        """Write any values that were held back for batching."""

    def finish(self) -> None:
        """Flush everything at the end of the job, so that the notebook can read what it logged."""
        self._tracker.flush()

    def is_callers_error(self, error: Exception) -> bool:
        """Whether to raise this error in the rank that called, rather than treat the tracker as down."""
        return False


class _Wandb(Adapter):
    """The adapter for a W&B run."""

    title = "W&B"

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        log = WandbLog(run, run.log)
        self.log, self.report = log.log, log.report

    def read_summary(self) -> dict[str, Any]:
        return {name: value for name, value in self._tracker.summary._as_dict().items() if name != "_wandb"}

    def save_copy(self, source: str, name: str) -> None:
        """Copy a file into the run's folder and save it from there, since W&B uploads it only later."""
        (target := Path(self._tracker.dir, name.replace("../", ""))).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        self._tracker.save(str(target), base_path=self._tracker.dir, policy="now")

    def finish(self) -> None:
        pass


class _Deleted(Adapter):
    """The adapter for a tracker that the notebook no longer has."""

    title = "A tracker"

    def __getattr__(self, name: str) -> Any:
        raise LookupError("the notebook has deleted it")

    def finish(self) -> None:
        pass


class _Mlflow(Adapter):
    """The adapter for the notebook's MLflow store, and its open run if it has one."""

    title = "MLflow"

    def __init__(self, key: str) -> None:
        self._uri, run = open_trackers.mlflow_places[key]
        self._run_id = run.info.run_id if run else ""
        self._metrics: dict[str, list[Any]] = {}
        self._log = MlflowLog()

    @functools.cached_property
    def store(self) -> Any:
        from mlflow.tracking import _get_store

        return _get_store(self._uri)

    @functools.cached_property
    def client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(self._uri)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def add_metrics(self, run_id: str, metrics: list[Any]) -> None:
        for each in metrics if run_id == self._run_id else ():
            self._log.note_logged(each.key, each.step)
        self._batch(run_id, metrics)

    def report(self, rows: list[Row]) -> None:
        self._batch(self._run_id, self._log.to_metrics(rows))

    def _batch(self, run_id: str, metrics: list[Any]) -> None:
        (batch := self._metrics.setdefault(run_id, [])).extend(metrics)
        if len(batch) >= MOST_MLFLOW_METRICS:
            self.write_batched()

    def write_batched(self) -> None:
        while self._metrics:
            write_metrics(self.store, *self._metrics.popitem())

    finish = write_batched

    def on_artifacts(self, uri: str, method: str, *arguments: Any) -> Any:
        """Call the repository that the notebook's own client would use for an artifact URI."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
        from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

        options = {"tracking_uri": self._uri} if _takes(get_artifact_repository, "tracking_uri") else {}
        repository = get_artifact_repository(add_databricks_profile_info_to_artifact_uri(uri, self._uri), **options)
        return getattr(repository, method)(*arguments)

    def log_folder(self, uri: str, members: dict[str, str], inside: str | None) -> None:
        for name, path in members.items():
            if os.path.isdir(path):
                self.on_artifacts(uri, "log_artifacts", path, posixpath.join(inside or "", name))
            else:
                self.on_artifacts(uri, "log_artifact", path, inside)

    def read_artifact(self, uri: str, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.on_artifacts(uri, "download_artifacts", path, folder)).read_bytes()

    def register_model(self, *args: Any, **kwargs: Any) -> Any:
        import mlflow

        return mlflow.register_model(*args, **kwargs)

    def create_run(self, name: str | None, tags: dict[str, str] | None) -> Any:
        """Make a run in the notebook's experiment, as `start_run` would."""
        from mlflow.tracking.context.registry import resolve_tags
        from mlflow.tracking.fluent import _get_experiment_id

        return self.client.create_run(_get_experiment_id(), tags=resolve_tags(tags), run_name=name)

    def is_callers_error(self, error: Exception) -> bool:
        return str(getattr(error, "error_code", "")).startswith(("RESOURCE_", "INVALID_PARAMETER"))


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


makers: dict[str, Callable[[], Adapter]] = {}  # By key, in a detached process, which lacks the notebook's trackers.


def find(key: str) -> Adapter:
    """Make the adapter for a tracker's key."""
    if key in makers:
        return makers[key]()
    if key in open_trackers.mlflow_places:
        return _Mlflow(key)
    if (tracker := stand_ins.real.get(key)) is None:
        return _Deleted(None)
    return _Wandb(tracker) if is_a(tracker, "wandb.sdk.wandb_run", "Run") else Adapter(tracker)


@contextlib.contextmanager
def in_mlflow_run(key: str | None) -> Iterator[None]:
    """Make the notebook's MLflow run active on this thread. Autolog would else start one for each TensorBoard call."""
    held = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", None)
    if key is None or held is None or isinstance(held, list):  # Before MLflow 2.18, all threads share a list.
        yield
        return
    held.set([open_trackers.mlflow_places[key].run])
    try:
        yield
    finally:
        held.set([])
