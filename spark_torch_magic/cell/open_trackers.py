"""Finds the MLflow run, the W&B run and the TensorBoard writers that are open in the notebook."""

from __future__ import annotations

import copyreg
import pickle
import secrets
import sys
from typing import Any, NamedTuple

import cloudpickle

from ..runtime.rank.tracking import mlflow_autolog, stand_ins
from ..runtime.system.imports import is_a

_TENSORBOARD_WRITERS = (("torch.utils.tensorboard.writer", "SummaryWriter"), ("tensorboardX.writer", "SummaryWriter"))
_LIGHTNING_LOGGERS = tuple(
    (f"{package}.loggers.tensorboard", "TensorBoardLogger") for package in ("lightning.fabric", "lightning_fabric")
)
_RUN_FIELDS = ("id", "name", "project", "entity", "group", "job_type", "tags", "notes", "dir", "offline", "disabled")


class MlflowPlace(NamedTuple):
    """Where the notebook's MLflow logs to."""

    uri: str  # It stays in the kernel, because it may hold a password.
    run: Any  # The active one, or None.


mlflow_places: dict[str, MlflowPlace] = {}  # By the key with which the ranks' calls name them.


def open_runs() -> dict[str, dict[str, Any]]:
    """Describe the open MLflow and W&B runs for the ranks, without importing either library or calling a server.

    With `autolog` on, MLflow is described even if it has no run open. Its `id` is then None.
    """
    found = {}
    if hasattr(mlflow := sys.modules.get("mlflow"), "active_run") and (facts := _describe_mlflow(mlflow)):
        found["mlflow"] = facts
    if is_a(run := getattr(sys.modules.get("wandb"), "run", None), "wandb.sdk.wandb_run", "Run"):
        found["wandb"] = _describe_wandb_run(run)
    return found


def reduce(item: Any) -> tuple[Any, ...] | None:
    """Reduce a tracker for pickle, so that a rank loads it as a proxy. Return None for any other object."""
    if any(is_a(item, *kind) for kind in _TENSORBOARD_WRITERS):
        return stand_ins.stand_in, (stand_ins.BoardStandIn, _register(item), {"log_dir": item.get_logdir()})
    if is_a(item, "wandb.sdk.wandb_run", "Run"):
        return stand_ins.stand_in, (stand_ins.RunStandIn, (facts := _describe_wandb_run(item))["key"], facts)
    if any(is_a(item, *kind) for kind in _LIGHTNING_LOGGERS):  # Its own pickle would lose the writer.
        return vars(copyreg)["__newobj__"], (type(item),), {"_experiment": item.experiment} | vars(item)
    if is_a(item, "wandb.sdk.wandb_config", "Config") and item is sys.modules["wandb"].config:
        return getattr, (sys.modules["wandb"].run, "config")
    return None


def _register(tracker: Any) -> str:
    """Register a tracker, and return the key by which the ranks' calls name it."""
    key = next((key for key, known in stand_ins.real.items() if known is tracker), None) or secrets.token_hex(8)
    stand_ins.real[key] = tracker
    return key


def _describe_mlflow(mlflow: Any) -> dict[str, Any] | None:
    active, autolog = mlflow.active_run(), _autolog_options()
    if active is None and not autolog:
        return None
    return describe_mlflow_run(mlflow.get_tracking_uri(), active) | {"autolog": autolog}


def describe_mlflow_run(uri: str, run: Any) -> dict[str, Any]:
    """Register an MLflow store with one of its runs, or with None, and describe them for the ranks."""
    key = next((key for key, known in mlflow_places.copy().items() if known.run is run and known.uri == uri), None)
    mlflow_places[key := key or secrets.token_hex(8)] = MlflowPlace(uri, run)
    if run is None:
        return {"key": key, "id": None}
    entities = sys.modules["mlflow"].entities
    # An active run has no `inputs`, which early MLflow 3 expects of a run from the store. Before 2.4 there are none.
    inputs = [entities.RunInputs([])] if hasattr(entities, "RunInputs") else []
    return {"key": key, "id": run.info.run_id, "run": pickle.dumps(entities.Run(run.info, run.data, *inputs))}


def _autolog_options() -> dict[str, bytes]:
    """The pickled options of `autolog`, for each flavor that has it on."""
    configs, found = mlflow_autolog.configs(), {}
    for flavor in mlflow_autolog.LIBRARIES:
        options = configs.get(flavor)
        # `mlflow.autolog` leaves a flavor alone until its library is imported, which may be only on the ranks.
        if not options and (for_all := configs.get("mlflow")) and flavor not in (for_all.get("exclude_flavors") or ()):
            options = {**for_all, mlflow_autolog.IS_FOR_ALL: True}
        if options and not options.get("disable"):
            found[flavor] = cloudpickle.dumps(options)
    return found


def _describe_wandb_run(run: Any) -> dict[str, Any]:
    facts = {name: getattr(run, name, None) for name in _RUN_FIELDS}
    return {**facts, "url": run.settings.run_url, "key": _register(run), "config": run.config.as_dict()}
