"""Fits objects that were made in the notebook to this rank, and to what it holds already, or refuses them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..pickling.manifest import Part
from ..system.imports import is_a
from . import groups, references
from .patches import lightning
from .results.unwrap import unwrap

# These settle the number of processes when they are made, and in the notebook that is 1.
_MADE_FOR_ONE_PROCESS = (
    ("accelerate.accelerator", "Accelerator"),
    ("transformers.trainer", "Trainer"),
    *lightning.DRIVERS,
)


def adopt(values: Iterable[object], world_size: int) -> None:
    for value in values:
        if type(value) is functools.partial:
            adopt([*value.args, *value.keywords.values()], world_size)
        elif is_a(value, "transformers.training_args", "TrainingArguments"):
            _set_up_devices_again(value)
        elif world_size > 1 and any(is_a(value, *kind) for kind in _MADE_FOR_ONE_PROCESS):
            raise RuntimeError(
                f"This {type(value).__name__} was made in the notebook, for one process, so each rank would train "
                "a copy of its own. Create it in the code that the ranks run."
            )


def _set_up_devices_again(training_arguments: Any) -> None:
    """Clear the device set-up that `TrainingArguments` cached in the notebook, and redo it for this rank."""
    vars(training_arguments).pop("_setup_devices", None)
    training_arguments.device  # noqa: B018  Reading it does the work, and makes the process group.
    groups.treat_default_as_ours()


def left_behind(namespace: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each model or optimizer that `new` replaces, the wrappers, optimizers and schedulers that keep the old."""
    replaced = {key: name for name in new for key in _trained_parts(namespace.get(name), is_holder=False)}
    for value in new.values() if replaced else ():
        for key in _trained_parts(value, is_holder=False):
            replaced.pop(key, None)
    found: dict[str, list[str]] = {}
    for name, value in list(namespace.items()) if replaced else ():
        owner = next(filter(None, map(replaced.get, _trained_parts(value, is_holder=True))), None)
        if owner and name not in new and not name.startswith("_"):
            found.setdefault(owner, []).append(name)
    return found


def _trained_parts(value: Any, *, is_holder: bool) -> list[int]:
    if is_a(value, "torch.nn", "Module"):
        return [id(each) for each in value.parameters()] if not is_holder or unwrap(value) is not value else []
    if is_a(value, "torch.optim", "Optimizer"):
        return [id(each) for group in value.param_groups for each in group["params"]] if is_holder else [id(value)]
    is_scheduler = is_holder and is_a(value, "torch.optim.lr_scheduler", "LRScheduler")
    return [id(vars(value).get("optimizer"))] if is_scheduler else []


def share_new_values(before: Mapping[str, Any], loaded: Mapping[str, Any], names: Iterable[str]) -> None:
    """Give what holds a variable's old value its new one, since in the notebook that was a change in place."""
    pairs = [(before[name], loaded[name]) for name in names if name in before and name in loaded]
    new_by_id = {
        id(old): new for old, new in pairs if type(old) is type(new) and not _trained_parts(old, is_holder=False)
    }
    if new_by_id := {key: new for key, new in new_by_id.items() if not isinstance(new, type | tuple | frozenset)}:
        references.replace_everywhere(new_by_id)


def edit(name: str, edits: Mapping[Part, Any]) -> None:
    """Make to the ranks' model or optimizer the changes that the notebook has made to its own."""
    for part, value in edits.items():
        if part.kind == "setting":
            own_object(name, None).param_groups[part.group][part.name] = value
        elif part.kind == "tensor":
            _copy_into(own_object(name, part.name), value)
        else:
            own_object(name, part.name).training = value
            if not part.name:
                own_object(name, None).training = value  # Its wrapper's.


def _copy_into(tensor: Any, value: Any) -> None:
    import torch

    if mesh := getattr(tensor, "device_mesh", None):
        value = sys.modules["torch.distributed.tensor"].distribute_tensor(value, mesh, tensor.placements)
    with torch.no_grad():
        tensor.copy_(value)


def own_object(name: str, path: str | None) -> Any:
    """Find what this rank already has of a variable that it is being sent: another variable, or a part of a model."""
    try:
        value = vars(sys.modules["__main__"])[name]
        if path is None:
            return value
        return functools.reduce(
            lambda owner, part: unwrap(getattr(owner, part)), filter(None, path.split(".")), unwrap(value)
        )
    except (KeyError, AttributeError):
        raise RuntimeError(
            f"A variable shares parts with `{name}`, which the ranks no longer have as it was. Add --in {name}."
        ) from None
