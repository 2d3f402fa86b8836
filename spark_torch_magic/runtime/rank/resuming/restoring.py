"""Puts a checkpoint's state back into the user's objects, once it is sure that they fit."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...torch_internals import dtensor
from ..checkpointing import resharding
from ..results import sharded, unwrap
from ..uplink import uplink
from . import state as kinds
from .reading import CheckpointReader
from .state import Path, State

_MOST_NAMED = 3


class Mismatch(RuntimeError):
    """A checkpoint is not from this code."""

    def __init__(self, label: str, difference: str = "") -> None:
        remedy = "Put the code back as it was, or use a new --checkpoint-dir. load_checkpoint(folder) gives its state."
        super().__init__(f"{label} does not fit this code: {difference}. {remedy}" if difference else label)


def list_some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"`{name}`" for name in list(names)[:_MOST_NAMED]) + more


def name_difference(saved: Collection[str], now: Collection[str], owner: str) -> str:
    """Say which names only one side has, or return "" if they have the same."""
    only_saved, only_now = [each for each in saved if each not in now], [each for each in now if each not in saved]
    phrases = [f"only the checkpoint's {owner} has {list_some(only_saved)}"] * bool(only_saved)
    return ", and ".join(phrases + [f"only this code's {owner} has {list_some(only_now)}"] * bool(only_now))


def _title(path: Path) -> str:
    return f"`{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}`"


class Restorer:
    """Restores values from one checkpoint. It keeps what it has read, since values may be restored twice."""

    def __init__(self, reader: CheckpointReader, state: State, *, has_same_ranks: bool) -> None:
        self._reader, self._state, self._has_same_ranks = reader, state, has_same_ranks
        self.record = reader.record()
        self._traits: dict[Path, Any] = self.record["traits"]
        self._read: dict[str, Any] = {}

    def restore(self, names: Collection[str], *, is_last: bool) -> None:
        """Restore these values. None is changed unless all fit. With `is_last`, nothing is restored again."""
        found = {path: value for name in names for path, value in kinds.walk((name,), self._state.values[name])}
        for path, saved in self._traits.items():
            value: Any = found.get(path)
            if kinds.is_optimizer(value) and saved.get("groups", [])[len(value.param_groups) :]:
                # Training has added groups. Until the last restore, the code that runs again may still add them.
                if is_last:
                    self._add_groups(value, saved["groups"])
                else:
                    names = [name for name in names if name != path[0]]
        for path, saved in self._traits.items():
            if path[0] in names and (difference := self._difference(path, saved, found.get(path))):
                raise Mismatch(self._reader.label, difference)
        templates = dict(self._templates(found))
        for name in names:
            pickled = self.record["state"][name]
            saved = self._reader.unpickle(pickled, lambda each: self._load_tensor(each, templates, is_last))
            self._state.pinned = {path: each for path, each in self._state.pinned.items() if path[0] != name}
            self._merge((name,), self._state.values[name], saved)

    def _add_groups(self, optimizer: Any, groups: list[list[Any]]) -> None:
        parameters, taken = self._state.parameters(), set(map(id, kinds.parameters_of(optimizer)))
        for places in groups[len(optimizer.param_groups) :]:
            if all(each in parameters and id(parameters[each]) not in taken for each in places):
                optimizer.add_param_group({"params": [parameters[each] for each in places]})

    def _difference(self, path: Path, saved: dict[str, Any], value: Any) -> str:
        title, is_given = _title(path), len(path) == 1
        if not is_given and saved["kind"] in ("tensor", "dict", "list") and not kinds.is_stateful(value):
            is_same = not (kinds.is_tensor(value) and saved["kind"] == "tensor") or saved == kinds.describe(value)
            if is_same:
                return ""  # What is missing from a dict or a list is put there.
        if value is None or not (kinds.can_restore_in_place(value) or type(value) is tuple):
            return f"only the checkpoint has a {saved['kind']} as {title}"
        now = kinds.describe(value)
        if now["kind"] != saved["kind"]:
            return f"{title} was of the kind {saved['kind']}, and is now {now['kind']}"
        shapes, saved_shapes = now.get("shapes", {}), saved.get("shapes", {})
        if difference := name_difference(saved_shapes, shapes, title):
            return difference
        for key, shape in shapes.items():
            if None not in (shape, saved_shapes[key]) and shape != saved_shapes[key]:
                return f"{f'`{key}` of ' * bool(key)}{title} had the shape {saved_shapes[key]}, and now has {shape}"
        for key, argument in now.get("arguments", {}).items():
            if saved.get("arguments", {}).get(key, argument) != argument:
                uplink.notify_or_print(
                    f"{title} is made with {key}={argument}, but goes on from the checkpoint, where it was made with "
                    f"{saved['arguments'][key]}. To start afresh, use a new --checkpoint-dir."
                )
        return ""

    def _templates(self, found: dict[Path, Any]) -> Any:
        """By path, the tensors whose sharding the saved ones must take. An optimizer's state takes its parameter's."""
        for path, value in found.items():
            if kinds.is_optimizer(value):
                yield from (((*path, "state", at), each) for at, each in enumerate(kinds.parameters_of(value)))
            elif kinds.is_stateful(value) and not kinds.is_loader(value):
                yield from (
                    each for each in kinds.walk(path, unwrap.unwrap(value).state_dict()) if kinds.is_tensor(each[1])
                )
            elif kinds.is_tensor(value):
                yield path, value

    def _load_tensor(self, reference: dict[str, Any], templates: dict[Path, Any], is_last: bool) -> Any:
        import torch

        was_on_gpu = reference["device"] == "cuda" and torch.cuda.is_available()
        if "value" in reference:
            return self._reader.whole_tensor(reference).to("cuda" if was_on_gpu else "cpu")
        key, path = reference["key"], reference["path"]
        shape = self._reader.shape(key)
        owners = (self._traits.get(path[:length], {}) for length in range(len(path), 0, -1))
        owner: dict[str, Any] = next(filter(None, owners), {})
        template = templates.get(path, templates.get(path[:-1]) if "groups" in owner else None)
        layout = None
        if template is None or (sharded.is_dtensor(template) and tuple(template.shape) != shape):
            layout = reference["sharding"] and resharding.layout_for(reference["sharding"], self._reader.label)
        elif sharded.is_dtensor(template) and (shape or reference["sharding"]):
            layout = template.device_mesh, template.placements
        if (part := self._read.pop(key, None)) is None:
            if layout and layout[0].get_coordinate() is None:
                part = torch.empty(0, device="cpu")
            else:
                part = self._reader.tensor(key, sharded.own_positions(shape, *layout) if layout else None)
        if not is_last:
            self._read[key] = part
            part = part if owner.get("kind") == "model" else part.clone()  # A model takes only the values.
        if layout:
            stride = torch.empty(shape, device="meta").stride()
            make = dtensor.import_api().DTensor.from_local
            return make(part, *layout, run_check=False, shape=torch.Size(shape), stride=stride)
        # Models and optimizers move what they load to their own devices.
        return part.cuda() if was_on_gpu and ("shapes" not in owner or "param_groups" in path) else part

    def _merge(self, path: Path, current: Any, saved: Any) -> Any:
        """Restore in place what was saved as such, and return the value that belongs at this path."""
        import torch

        if (traits := self._traits.get(path)) is None:
            return saved
        if kinds.is_stateful(current):
            self._load_state(path, current, saved, traits)
        elif traits["kind"] == "tensor" and kinds.is_tensor(current):
            with torch.no_grad():
                current.copy_(saved)
        elif traits["kind"] == "tensor":
            current = saved
        else:
            before = dict(kinds.parts_of(current))
            parts = {key: self._merge((*path, key), before.get(key), part) for key, part in kinds.parts_of(saved)}
            if isinstance(saved, dict):
                current = current if isinstance(current, dict) else {}
                current.clear()
                current.update(parts)
            elif isinstance(current, list):
                current[:] = parts.values()
            else:
                current = type(saved)(parts.values())
        self._state.pinned[path] = current
        return current

    def _load_state(self, path: Path, value: Any, saved: Any, traits: dict[str, Any]) -> None:
        if kinds.is_loader(value) and not (self._has_same_ranks or kinds.is_parquet_loader(value)):
            return uplink.notify_or_print(f"{_title(path)} begins a new pass, since the number of ranks has changed.")
        if kinds.is_optimizer(value):
            return _load_optimizer(value, saved)
        (value := unwrap.unwrap(value)).load_state_dict(saved)
        if kinds.is_model(value):
            for name, module in value.named_modules():
                module.training = traits["modes"].get(name, module.training)
            for name, parameter in value.named_parameters():
                parameter.requires_grad_(traits["trainable"].get(name, parameter.requires_grad))
            if path in self._state.gradient_orders:
                self._state.gradient_orders[path].replay(traits.get("gradient_order", []))
        return None


def _load_optimizer(optimizer: Any, saved: Any) -> None:
    """Load into the tensors that the optimizer has already, since a CUDA graph may have their addresses."""
    parameters = kinds.parameters_of(optimizer)

    def tables() -> list[dict[str, Any]]:
        return [*optimizer.param_groups, *(optimizer.state.get(each, {}) for each in parameters)]

    before = [dict(each) for each in tables()]
    optimizer.load_state_dict(saved)
    for earlier, table in zip(before, tables(), strict=True):
        for key, old in earlier.items():
            if (
                kinds.is_tensor(old)
                and key in table
                and type(table[key]) is type(old)
                and table[key].shape == old.shape
            ):
                old.detach().copy_(table[key])
                table[key] = old
    for parameter in parameters:
        if parameter.grad is not None:  # From half an iteration of an earlier cell.
            parameter.grad.detach().zero_()
