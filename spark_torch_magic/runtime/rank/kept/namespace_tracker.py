"""Tracks a kept rank's variables through one task, and tells the kernel which exist, were rebound or were trained."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from ...protocol.control import Holdings
from ...system import imports, log, stacks
from ..groups import cuda
from ..results.unwrap import unwrap
from ..uplink import current, uplink
from .code_holders import is_data, is_plain_function
from .control_flow import flow_of
from .iterations import CallStack
from .training_state import fingerprint, holders, objects_in


class NamespaceTracker:
    """Compares the namespace before and after a task. It holds no value, so a deleted model frees its GPU memory."""

    def __init__(self, synced: dict[str, object]) -> None:
        # By name, the fingerprint of each value whose training state equals the notebook's. It outlasts the task.
        self._synced = synced
        self._ids: dict[str, int] | None = None
        self._models: dict[str, weakref.ref[Any]] = {}

    def begin(self, namespace: dict[str, Any]) -> None:
        """Record the namespace once the task's variables have arrived, and give a notice for each stale module."""
        self._ids = {name: id(value) for name, value in namespace.copy().items()}
        self._models = {name: weakref.ref(model) for name, model in _models_in(namespace).items()}
        manifest = current.task.manifest
        self._mark_synced([*manifest.replaced, *(manifest.edits.keys() & self._synced.keys())], namespace)
        for name in imports.edited_modules():
            with contextlib.suppress(OSError):  # It is being saved again.
                _notify_of_edit(name, os.stat(imports.file_of(sys.modules[name])).st_mtime_ns)

    def unset(self, wanted: Iterable[str], namespace: dict[str, Any], stack: CallStack) -> tuple[str, ...]:
        """The wanted names that do not exist, or hold an earlier task's value that the code has yet to replace."""
        ids, top = self._ids or {}, next((each for each in stack if stacks.is_users_file(each[0].co_filename)), None)
        return tuple(
            name
            for name in wanted
            if name not in namespace
            or (top and ids.get(name) == id(namespace.get(name)) and flow_of(top[0]).has_yet_to_bind(name, top[1]))
        )

    def _mark_synced(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        """Record that the notebook has these variables in their present state."""
        self._synced.update({name: _fingerprint(namespace[name]) for name in names if name in namespace})

    def end(self, rank: int, namespace: dict[str, Any], fetched: Iterable[str], *, has_failed: bool) -> Holdings:
        """Describe the namespace after the task. `fetched` are the names that go back to the notebook."""
        now = {name: id(value) for name, value in namespace.copy().items() if _is_users_name(name)}
        models = _models_in(namespace)
        # Models are compared by weak reference, since a new one often gets the address of the one that it replaces.
        other_models = tuple(
            name for name, old in self._models.items() if old() is None or models.get(name) is not old()
        )
        ids = now if self._ids is None else self._ids
        rebound = tuple(name for name in now if ids.get(name) != now[name] or name in other_models)
        may_hang = has_failed and cuda.has_started()  # The GPU may be stuck in a collective until it is repaired.
        for name in list(self._synced):
            if may_hang or name not in namespace or _fingerprint(namespace[name]) != self._synced[name]:
                del self._synced[name]
        trainable = {name: objects for name in now if (objects := objects_in(namespace.get(name)))}
        trained = tuple(name for name in trainable if name not in self._synced)
        self._mark_synced(() if has_failed else fetched, namespace)
        plain = tuple(name for name in now if is_data(value := namespace.get(name)) or is_plain_function(value, name))
        has_loaded = self._ids is not None
        return Holdings(rank, tuple(now), rebound, has_loaded, other_models, trained, holders(trainable), plain)


@functools.cache
def _notify_of_edit(module: str, _edited_at: int) -> None:
    uplink.notify(
        f"The ranks imported {module} before its file was changed. For the new code, call "
        f"importlib.reload({module}) in a cell on these ranks."
    )


def _fingerprint(value: object) -> object:
    with log.ignoring(Exception, doing="fingerprinting a model"):  # Such as a sparse, lazy or quantized tensor.
        return fingerprint(value)
    return object()  # It equals nothing, so the value counts as trained.


def _models_in(namespace: dict[str, Any]) -> dict[str, Any]:
    """The models, without their wrappers, and the optimizers in a namespace."""
    return {
        name: unwrap(value)
        for name, value in namespace.copy().items()
        if imports.is_a(value, "torch.nn", "Module") or imports.is_a(value, "torch.optim", "Optimizer")
    }


def _is_users_name(name: object) -> bool:
    return isinstance(name, str) and not (name.startswith("__") and name.endswith("__"))
