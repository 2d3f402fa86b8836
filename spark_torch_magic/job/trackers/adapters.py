"""Each kind of tracker, with the few methods that ranks need beside its own. All run on the service's threads."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ...cell import open_trackers
from ...runtime.rank.tracking import stand_ins
from ...runtime.system.imports import is_a

_MOST_METRICS = 1000  # MLflow's limit for one batch.


class Adapter:
    """For a TensorBoard writer, and the base of the others."""

    title = "TensorBoard"

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker

    def __getattr__(self, name: str) -> Any:
        return self._tracker._get_file_writer() if name == "file_writer" else getattr(self._tracker, name)

    def report(self, step: float, seconds: float, values: dict[str, float]) -> None:
        raise NotImplementedError

    def catch_up(self) -> None:
        """Write what was held back to make a batch."""

    def settle(self) -> None:
        """The job has ended, and the notebook may read what it logged."""
        self._tracker.flush()

    def is_an_answer(self, error: Exception) -> bool:
        """Whether the caller should get this error, as opposed to hearing that the tracker is down."""
        return False


class _Wandb(Adapter):
    """A W&B run."""

    title = "W&B"

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        self._defined: set[str] = set()
        self._has_open_row = False

    def log(self, data: dict[str, Any], step: int | None = None, commit: bool | None = None, **options: Any) -> None:
        """W&B drops values whose step is behind its own, as those of a slower rank are, or those after a `report`."""
        if step is not None and step < self._tracker.step:
            return self._log_against_metric(step, data)
        self._tracker.log(data if step is None else {"step": step, **data}, step=step, commit=commit, **options)
        self._has_open_row = not (step is None if commit is None else commit)
        return None

    def report(self, step: float, seconds: float, values: dict[str, float]) -> None:
        self._log_against_metric(step, values)

    def _log_against_metric(self, step: float, values: dict[str, Any]) -> None:
        """Log a row of its own, and chart its values against the metric `step`, which may go back."""
        for name in values.keys() - self._defined - {"step"}:
            self._tracker.define_metric(name, step_metric="step")
            self._defined.add(name)
        if self._has_open_row:
            self._tracker.log({}, commit=True)
        self._tracker.log({"step": step, **values})
        self._has_open_row = False

    def save_copy(self, source: str, name: str) -> None:
        """W&B uploads a saved file later, so it must be one that lasts."""
        (target := Path(self._tracker.dir, name.replace("../", ""))).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        self._tracker.save(str(target), base_path=self._tracker.dir, policy="now")

    def settle(self) -> None:
        pass


class _Mlflow(Adapter):
    """An MLflow run, and the store that it is in."""

    title = "MLflow"

    def __init__(self, key: str) -> None:
        self._run_id, self._uri = key.removeprefix("mlflow-"), open_trackers.mlflow_uri(key)
        self._metrics: dict[str, list[Any]] = {}

    @functools.cached_property
    def store(self) -> Any:
        from mlflow.tracking import _get_store

        return _get_store(self._uri)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def add_metrics(self, run_id: str, metrics: list[Any]) -> None:
        if len(self._metrics.get(run_id, ())) + len(metrics) > _MOST_METRICS:
            self.catch_up()
        self._metrics.setdefault(run_id, []).extend(metrics)

    def report(self, step: float, seconds: float, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        named = ((re.sub(r"[^\w. /-]", "_", name), value) for name, value in values.items())
        self.add_metrics(self._run_id, [Metric(name, value, int(seconds * 1000), int(step)) for name, value in named])

    def catch_up(self) -> None:
        while self._metrics:
            run_id, metrics = self._metrics.popitem()
            self.store.log_batch(run_id, metrics, [], [])

    settle = catch_up

    def on_artifacts(self, uri: str, method: str, *arguments: Any) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return getattr(get_artifact_repository(uri), method)(*arguments)

    def log_folder(self, uri: str, members: dict[str, str], inside: str | None) -> None:
        for name, path in members.items():
            if os.path.isdir(path):
                self.on_artifacts(uri, "log_artifacts", path, posixpath.join(inside or "", name))
            else:
                self.on_artifacts(uri, "log_artifact", path, inside)

    def read_artifact(self, uri: str, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.on_artifacts(uri, "download_artifacts", path, folder)).read_bytes()

    def register_model(self, uri: str, name: str) -> None:
        import mlflow

        mlflow.register_model(uri, name)

    def is_an_answer(self, error: Exception) -> bool:
        return str(getattr(error, "error_code", "")).startswith(("RESOURCE_", "INVALID_PARAMETER"))


def find(key: str) -> Adapter:
    """Raises LookupError if the notebook no longer has that tracker."""
    if key.startswith("mlflow-"):
        return _Mlflow(key)
    with contextlib.suppress(KeyError):
        tracker = stand_ins.real[key]
        return _Wandb(tracker) if is_a(tracker, "wandb.sdk.wandb_run", "Run") else Adapter(tracker)
    raise LookupError("the notebook has deleted it")
