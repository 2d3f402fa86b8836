"""W&B: `wandb.run`, `wandb.log` and the rest are the notebook's open run, until the code calls `wandb.init`."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from ..tracking.stand_ins import RunStandIn, stand_in
from .applying import replace, when_imported

_GLOBALS = (
    "config",
    "summary",
    "log",
    "save",
    "log_artifact",
    "log_model",
    "define_metric",
    "alert",
    "watch",
    "unwatch",
)
_OTHERWISE = "what ranks log does not reach the notebook's W&B run"
_run: RunStandIn | None = None


def join(facts: dict[str, Any] | None) -> None:
    """Call before each task, with None if the notebook has no open run."""
    global _run
    had_run, _run = _run is not None, stand_in(RunStandIn, facts["key"], facts) if facts else None
    if _run is not None:
        _install()
    if had_run or _run is not None:
        when_imported("wandb", _point_at_notebook, otherwise=_OTHERWISE)


def _point_at_notebook(wandb: Any) -> None:
    _let_go(wandb)
    if _run is not None and wandb.run is None:
        wandb.sdk.lib.module.set_global(run=_run, **{name: getattr(_run, name) for name in _GLOBALS})


def _let_go(wandb: Any) -> None:
    if type(wandb.run) is RunStandIn:
        wandb.sdk.lib.module.unset_globals()


@functools.cache
def _install() -> None:
    when_imported("wandb", _patch, otherwise=_OTHERWISE)


def _patch(wandb: ModuleType) -> None:
    real_init, globals_module = wandb.init, wandb.sdk.lib.module
    real_unset = globals_module.unset_globals

    @functools.wraps(real_init)
    def init(*args: Any, **kwargs: Any) -> Any:
        _let_go(wandb)
        return real_init(*args, **kwargs)

    def unset_globals() -> None:
        """When a run of the code's own has finished, the notebook's is the open one again."""
        was_own = type(wandb.run) is not RunStandIn
        real_unset()
        if was_own:
            _point_at_notebook(wandb)

    for module in (wandb, sys.modules[real_init.__module__]):
        replace(module, "init", init)
    replace(globals_module, "unset_globals", unset_globals)
