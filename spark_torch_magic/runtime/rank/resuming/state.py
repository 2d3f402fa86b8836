"""The values that were given to `resumable` by keyword: copies them for a checkpoint, and restores them in place."""

from __future__ import annotations

import io
import pickle
from collections.abc import Collection, Iterator
from typing import Any

from ...system import log
from ...system.imports import is_a
from ..checkpointing import marks
from ..results import sharded, unwrap
from . import pieces
from .buckets import GradientOrder

Path = tuple[Any, ...]  # A keyword, and then keys and indices.
_DEEPEST_PATH = 16
_SCHEDULER_ARGUMENTS = {"T_max", "T_0", "total_steps", "total_iters", "step_size", "gamma", "eta_min"}


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_loader(value: Any) -> bool:
    return is_stateful(value) and hasattr(type(value), "__iter__") and not is_model(value)


def is_parquet_loader(value: Any) -> bool:
    """Whether this is a loader that any number of ranks can resume."""
    return is_a(value, "spark_torch_magic.runtime.rank.parquet.loader", "ParquetLoader")


def is_model(value: Any) -> bool:
    return is_a(value, "torch.nn", "Module")


def is_optimizer(value: Any) -> bool:
    return is_a(value, "torch.optim", "Optimizer")


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def is_lazy(value: Any) -> bool:
    return is_a(value, "torch.nn.parameter", "UninitializedTensorMixin")


def can_restore_in_place(value: Any) -> bool:
    return is_stateful(value) or is_tensor(value) or issubclass(type(value), dict | list)


def parts_of(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a dict, a list or a tuple."""
    if is_stateful(value) or not issubclass(type(value), dict | list | tuple):
        return []
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def walk(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """A value, and all that its dicts, lists and tuples hold, except for numbers and text."""
    yield path, value
    for key, part in parts_of(value) if len(path) < _DEEPEST_PATH else ():
        if not isinstance(part, int | float | str):
            yield from walk((*path, key), part)


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def describe(value: Any) -> dict[str, Any]:
    """What a checkpoint records of an object in order to tell that it fits, and what its `state_dict` omits."""
    if is_tensor(value):
        return {"kind": "tensor", "shapes": {"": tuple(value.shape)}}
    if is_model(model := unwrap.unwrap(value)):
        return {
            "kind": "model",
            "shapes": {key: _shape(each) for key, each in model.state_dict(keep_vars=True).items()},
            "modes": {name: each.training for name, each in model.named_modules()},
            "trainable": {name: each.requires_grad for name, each in model.named_parameters()},
        }
    if is_optimizer(value):
        shapes = {
            f"parameter {number} of group {index}": _shape(each)
            for index, group in enumerate(value.param_groups)
            for number, each in enumerate(group["params"])
        }
        arguments = {key: each for key, each in value.defaults.items() if isinstance(each, float | tuple)}
        return {"kind": type(value).__name__, "shapes": shapes, "arguments": repr_by_key(arguments), "groups": None}
    if is_a(value, "torch.optim.lr_scheduler", "LRScheduler"):
        arguments = {key: each for key, each in vars(value).items() if key in _SCHEDULER_ARGUMENTS}
        return {"kind": type(value).__name__, "arguments": repr_by_key(arguments)}
    if is_stateful(value):
        return {"kind": type(value).__name__}
    return {"kind": "dict" if isinstance(value, dict) else "list"}


def repr_by_key(values: dict[str, Any]) -> dict[str, str]:
    return {key: repr(each) for key, each in values.items()}


def _shape(value: Any) -> tuple[int, ...] | None:
    """None for a lazy or empty tensor, which has no shape yet, and for what is no tensor."""
    return tuple(value.shape) if is_tensor(value) and not is_lazy(value) and value.numel() else None


class State:
    """The values by keyword. What they held when they were given is restored in place, and the rest is replaced."""

    def __init__(self, world_size: int) -> None:
        self.values: dict[str, Any] = {}
        self.pinned: dict[Path, Any] = {}  # The objects that are restored in place.
        self.gradient_orders: dict[Path, GradientOrder] = {}
        self._world_size = world_size

    @property
    def optimizers(self) -> list[Any]:
        return list(filter(is_optimizer, self.pinned.values()))

    def parameters(self) -> dict[tuple[Path, str], Any]:
        """The models' parameters, by the model's path and their own name."""
        models = {path: unwrap.unwrap(each) for path, each in self.pinned.items() if is_model(each)}
        return {(path, name): each for path, model in models.items() for name, each in model.named_parameters()}

    def add(self, keyword: str, value: Any) -> str:
        """Take a value under a name that no other has, and return that name. Raises if it could not be saved."""
        name, number = keyword, 1
        while name in self.values:
            name = f"{keyword} ({(number := number + 1)})"
        self.values[name] = value
        for path, part in walk((name,), value):
            if can_restore_in_place(part) or type(part) is tuple:
                _refuse_if_split(keyword, part)
                self.pinned[path] = part
                if is_model(part) and self._world_size > 2 and not any(map(_has_no_plain_hooks, part.parameters())):
                    self.gradient_orders[path] = GradientOrder(unwrap.unwrap(part))
        if not is_loader(value):  # Asking torchdata's loader for its state would start a pass.
            self.capture([name], copies_tensors=False)
        return name

    def drop(self, names: Collection[str]) -> None:
        self.stop_recording(names)
        self.values = {name: each for name, each in self.values.items() if name not in names}
        self.pinned = {path: each for path, each in self.pinned.items() if path[0] not in names}
        self.gradient_orders = {path: each for path, each in self.gradient_orders.items() if path[0] not in names}

    def stop_recording(self, names: Collection[str] | None = None) -> None:
        for path, order in self.gradient_orders.items():
            if path[0] in names if names is not None else order.names:
                order.stop()

    def capture(
        self, names: Collection[str], *, copies_tensors: bool = True
    ) -> tuple[dict[str, bytes], dict[Path, Any], dict[str, pieces.Pieces]]:
        """Return each value's pickle, a description of each object that is restored in place, and the tensors."""
        pickles, traits, tensors = {}, dict[Path, Any](), dict[str, pieces.Pieces]()
        copies: dict[Any, tuple[Any, pieces.Pieces]] = {}

        def copy(path: Path, tensor: Any) -> pieces.Pieces:
            if not copies_tensors:
                return pieces.Pieces(path, (), None, {}, False)
            local = tensor.detach().to_local() if sharded.is_dtensor(tensor) else tensor
            memory = local.data_ptr(), local.device, local.dtype, local.stride(), local.shape, tensor.shape
            if memory not in copies:  # Tied weights are copied once. The tensor is held, so its address is not reused.
                copies[memory] = tensor, pieces.copy_pieces(path, tensor, self._world_size)
            return copies[memory][1]._replace(path=path)

        for name in names:
            try:
                pickles[name] = _pickle(name, self._extract((name,), self.values[name], traits), tensors, copy)
            except Exception as error:
                raise TypeError(f"resumable cannot save `{name}` ({log.describe(error)}).") from error
        return pickles, traits, tensors

    def _extract(self, path: Path, value: Any, traits: dict[Path, Any]) -> Any:
        if path not in self.pinned or id(self.pinned[path]) != id(value):
            return value
        traits[path] = describe(value)
        if "groups" in traits[path]:
            places = {id(each): place for place, each in self.parameters().items()}
            traits[path]["groups"] = [[places.get(id(each)) for each in one["params"]] for one in value.param_groups]
        if path in self.gradient_orders:
            traits[path]["gradient_order"] = list(self.gradient_orders[path].names)
        if is_stateful(value):
            return unwrap.unwrap(value).state_dict()
        if is_tensor(value):
            return value
        parts = {
            key: part if isinstance(part, int | float | str) else self._extract((*path, key), part, traits)
            for key, part in parts_of(value)
        }
        return parts if isinstance(value, dict) else (tuple if type(value) is tuple else list)(parts.values())


def _has_no_plain_hooks(parameter: Any) -> bool:
    return sharded.is_dtensor(parameter) or is_lazy(parameter)


def _refuse_if_split(keyword: str, value: Any) -> None:
    parts = [*value.modules(), *value.parameters()] if is_model(value) else [value]
    for part in parts:
        is_zero = is_a(part, "deepspeed.runtime.engine", "DeepSpeedEngine")
        is_zero = is_zero or (sharded.is_sharded(part) and not sharded.is_dtensor(part))
        if kind := "DeepSpeed model" if is_zero else unwrap.split_by(part):
            raise TypeError(
                f"resumable cannot save `{keyword}`: only its own library can save a {kind}. Use that library's "
                "checkpoints, or DDP, FSDP2 or tensor parallelism."
            )


def _pickle(name: str, tree: Any, tensors: dict[str, pieces.Pieces], copy: Any) -> bytes:
    """Pickle a value without its tensors, which are added to `tensors` under the keys that torch's tools expect."""
    import torch

    paths = {id(part): path for path, part in reversed(list(walk((name,), tree))) if is_tensor(part)}
    references: dict[int, tuple[Any, dict[str, Any]]] = {}

    def refer_to(tensor: Any) -> dict[str, Any]:
        path = paths.get(id(tensor)) or (f"{name}: tensor {len(references)}",)
        holder, parent, names = None, tree, [path[0]]
        for step in path[1:]:  # To torch, a number means a list.
            names.append(str(step) if isinstance(parent, dict) else step)
            holder, parent = parent, parent[step]
        key = ".".join(map(str, names))
        if type(holder) is list and type(tensor) is torch.Tensor and not tensor.ndim:  # A list of losses may be long.
            dtype = str(tensor.dtype).removeprefix("torch.")
            return {"key": key, "value": tensor.item(), "dtype": dtype, "device": tensor.device.type}
        while key in tensors:
            key += "'"
        tensors[key] = copy(tuple(names) if key == ".".join(map(str, names)) else (key,), tensor)
        return {
            "key": key,
            "path": path,
            "device": tensor.device.type,
            "requires_grad": tensor.requires_grad,
            "is_parameter": isinstance(tensor, torch.nn.Parameter),
            "sharding": marks.describe(tensor) if sharded.is_dtensor(tensor) else None,
        }

    class Pickler(pickle.Pickler):
        """Writes a reference in place of each dense tensor."""

        def persistent_id(self, item: Any) -> Any:
            is_plain = type(item) in (torch.Tensor, torch.nn.Parameter)
            if is_plain and (item.layout != torch.strided or item.is_quantized or item.is_meta):
                return None
            if not (is_plain or (isinstance(item, torch.Tensor) and sharded.is_dtensor(item))):
                return None
            if id(item) not in references:
                references[id(item)] = item, refer_to(item)
            return references[id(item)][1]

    Pickler(file := io.BytesIO(), 4).dump(tree)
    return file.getvalue()
