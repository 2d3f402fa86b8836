"""Finds the MLflow run, the W&B run and the TensorBoard writers that are open in the notebook."""

from __future__ import annotations

import copyreg
import pickle
import secrets
import sys
from typing import Any

from ..runtime.rank.tracking import stand_ins
from ..runtime.system.imports import is_a

_WRITERS = (("torch.utils.tensorboard.writer", "SummaryWriter"), ("tensorboardX.writer", "SummaryWriter"))
_LOGGERS = tuple(
    (f"{home}.loggers.tensorboard", "TensorBoardLogger") for home in ("lightning.fabric", "lightning_fabric")
)
_RUN_FACTS = ("id", "name", "project", "entity", "group", "job_type", "tags", "notes", "dir", "offline", "disabled")


def open_runs() -> dict[str, dict[str, Any]]:
    """What ranks need to know of each library's open run. It imports neither, and asks no server."""
    found = {}
    if (mlflow := sys.modules.get("mlflow")) and hasattr(mlflow, "active_run") and (active := mlflow.active_run()):
        run = mlflow.entities.Run(active.info, active.data)
        key, uri = f"mlflow-{run.info.run_id}", mlflow.get_tracking_uri()
        _mlflow_uris[key] = uri
        found["mlflow"] = {"key": key, "run": pickle.dumps(run)}
    if is_a(run := getattr(sys.modules.get("wandb"), "run", None), "wandb.sdk.wandb_run", "Run"):
        found["wandb"] = _describe_run(run)
    return found


# Kept out of the facts, which travel: it may hold a password.
_mlflow_uris: dict[str, str] = {}


def mlflow_uri(key: str) -> str:
    return _mlflow_uris[key]


def reduce(item: Any) -> tuple[Any, ...] | None:
    """Return how to rebuild a tracker as its stand-in, or None for anything else."""
    if any(is_a(item, *kind) for kind in _WRITERS):
        return stand_ins.stand_in, (stand_ins.BoardStandIn, _key_of(item), {"log_dir": item.get_logdir()})
    if is_a(item, "wandb.sdk.wandb_run", "Run"):
        return stand_ins.stand_in, (stand_ins.RunStandIn, (facts := _describe_run(item))["key"], facts)
    if any(is_a(item, *kind) for kind in _LOGGERS):  # It would drop its writer, and make one on an executor.
        return vars(copyreg)["__newobj__"], (type(item),), {"_experiment": item.experiment} | vars(item)
    if is_a(item, "wandb.sdk.wandb_config", "Config") and item is sys.modules["wandb"].config:
        return getattr, (sys.modules["wandb"].run, "config")
    return None


def _key_of(tracker: Any) -> str:
    key = next((key for key, known in stand_ins.real.items() if known is tracker), None) or secrets.token_hex(8)
    stand_ins.real[key] = tracker
    return key


def _describe_run(run: Any) -> dict[str, Any]:
    facts = {name: getattr(run, name, None) for name in _RUN_FACTS}
    return {**facts, "url": run.settings.run_url, "key": _key_of(run), "config": run.config.as_dict(), "summary": {}}
