"""MLflow: the notebook's open run is the active one, and calls about it go to the notebook.

A run that the code starts itself takes its place until that ends, in the rank's own store. A nested one is its child.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from types import ModuleType
from typing import Any, cast

from ..tracking import carrying
from .applying import expect_parameters, replace, when_imported

_OTHERWISE = "what ranks log does not reach the notebook's MLflow run"
_LOGGER_HOMES = ("lightning.pytorch.loggers.mlflow", "pytorch_lightning.loggers.mlflow")
_facts: dict[str, Any] | None = None
_borrowed: Any = None
_active: Any = None  # What stands for it among MLflow's active runs.


def join(facts: dict[str, Any] | None) -> None:
    """Call before each task, with None if the notebook has no open run."""
    global _facts
    had_run, _facts = _facts is not None, facts
    if facts is not None:
        _install()
    if had_run or facts is not None:
        when_imported("mlflow", _borrow, otherwise=_OTHERWISE)


def _stack() -> list[Any]:
    held = sys.modules["mlflow.tracking.fluent"]._active_run_stack
    return held if isinstance(held, list) else cast(list[Any], held.get())  # For each thread, from MLflow 2.18.


def _borrow(mlflow: ModuleType) -> None:
    global _borrowed, _active
    from ..tracking.mlflow_store import Borrowed

    _stack()[:] = [each for each in _stack() if each is not _active]
    if _facts is None:
        _borrowed = _active = None
        return
    if _borrowed is None or _borrowed.key != _facts["key"]:
        _borrowed = Borrowed(_facts["key"], pickle.loads(_facts["run"]))
        _active = mlflow.ActiveRun(_borrowed.run)
    _stack()[:] = _stack() or [_active]


@functools.cache
def _install() -> None:
    when_imported("mlflow", _patch_stores, otherwise=_OTHERWISE)
    when_imported("mlflow", _patch_runs, otherwise="a cell cannot start an MLflow run while the notebook has one open")
    when_imported("mlflow.models.model", _patch_models, otherwise="log_model fails the job if the tracker is down")
    for home in _LOGGER_HOMES:
        when_imported(home, _patch_lightning, otherwise="give MLFlowLogger the run_id of the notebook's run")


def _patch_stores(_: ModuleType) -> None:
    from ..tracking.mlflow_store import NotebookArtifacts, RoutingStore

    stores = sys.modules["mlflow.tracking._tracking_service.utils"]._tracking_store_registry
    repositories = sys.modules["mlflow.store.artifact.artifact_repository_registry"]._artifact_repository_registry
    real_store, real_repository = stores.get_store, repositories.get_artifact_repository

    def get_store(*args: Any, **kwargs: Any) -> Any:
        open_own = functools.partial(real_store, *args, **kwargs)
        return open_own() if _borrowed is None else RoutingStore(_borrowed, open_own)

    def get_artifact_repository(artifact_uri: str, *args: Any, **kwargs: Any) -> Any:
        if _borrowed is not None and artifact_uri.startswith(tuple(_borrowed.artifact_roots)):
            return NotebookArtifacts(_borrowed.key, artifact_uri)
        return real_repository(artifact_uri, *args, **kwargs)

    stores.get_store, repositories.get_artifact_repository = get_store, get_artifact_repository


def _patch_runs(mlflow: ModuleType) -> None:
    fluent = sys.modules["mlflow.tracking.fluent"]
    real_start, real_end = fluent.start_run, fluent.end_run
    expect_parameters(real_start, "nested", "experiment_id")

    @functools.wraps(real_start)
    def start_run(*args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(real_start).bind(*args, **kwargs).arguments
        if _stack() == [_active] and not options.get("nested"):
            _stack().clear()
        elif _stack() and _borrowed is not None and _stack()[-1].info.run_id in _borrowed.entities:
            options.setdefault("experiment_id", _borrowed.run.info.experiment_id)
        return real_start(**options)

    @functools.wraps(real_end)
    def end_run(*args: Any, **kwargs: Any) -> None:
        was_own = bool(_stack()) and _stack()[-1] is not _active
        real_end(*args, **kwargs)
        if was_own and _active is not None and not _stack():
            _stack().append(_active)

    for module in (fluent, mlflow):
        replace(module, "start_run", start_run)
        replace(module, "end_run", end_run)


def _is_in_borrowed_run() -> bool:
    return _borrowed is not None and bool(_stack()) and _stack()[-1].info.run_id in _borrowed.entities


def _patch_models(module: ModuleType) -> None:
    real = module.Model.log.__func__

    @functools.wraps(real)
    def log_model(kind: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_in_borrowed_run():
            return real(kind, *args, **kwargs)
        name = kwargs.pop("registered_model_name", None)  # The rank's own registry is not the notebook's.
        with carrying.noticing_if_down("A model was not logged"):
            logged = real(kind, *args, **kwargs)
            if name:
                carrying.tell(_borrowed.key, "register_model", (logged.model_uri, name))
            return logged
        return None

    module.Model.log = classmethod(log_model)


def _patch_lightning(module: ModuleType) -> None:
    real = module.MLFlowLogger.experiment.fget

    def experiment(logger: Any) -> Any:
        is_unnamed = (logger._run_id, logger._run_name, logger._experiment_name) == (None, None, "lightning_logs")
        if is_unnamed and _is_in_borrowed_run():
            logger._run_id = _stack()[-1].info.run_id
        return real(logger)

    module.MLFlowLogger.experiment = property(experiment)
