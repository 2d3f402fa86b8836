"""What a generated script calls before the user's code. It works under plain torchrun too."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

from ..pickling import payload
from ..system import imports, sources
from . import cuda, display, exiting, notebook_objects, tensorflow_workers
from .patches import python_multiprocessing, torch_collectives, torch_groups

PAYLOAD_FILE = "train_payload.bin"
RANK_NAMES = ("rank", "local_rank", "world_size", "device")
# The payload's last entry. No variable can have this name.
MANIFEST = "<manifest>"


@dataclass
class Manifest:
    """What a rank needs to know about the variables that it was sent."""

    # Notebook classes and functions that travelled by value. They go back by their index here.
    originals: list[Any] = field(default_factory=list)
    qualified_names: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # File name to text and label.
    class_sources: dict[str, str] = field(default_factory=dict)


manifest = Manifest()
shards: dict[str, Any] = {}
_payload_descriptor: int | None = None
_device: str | None = None


def assign(payload_descriptor: int, device: str, own_shards: dict[str, Any]) -> None:
    """Called on our own ranks. Under torchrun, the payload is a file beside the script."""
    global _payload_descriptor, _device
    _payload_descriptor, _device = payload_descriptor, device
    shards.update(own_shards)


def assigned_device() -> str:
    return _device or "cpu"


def restore_variables(namespace: dict[str, Any], device: str = "cpu") -> None:
    global manifest
    descriptor = _payload_descriptor
    if descriptor is None:
        descriptor = os.open(os.path.join(os.path.dirname(namespace["__file__"]), PAYLOAD_FILE), os.O_RDONLY)
        display.install()
    context = payload.Context(namespace, device=_device or device)
    for name, value in payload.load_mapped(descriptor, context):
        if name == MANIFEST:
            manifest = value
        else:
            namespace[name] = value
    os.close(descriptor)

    for name in manifest.submodules:
        importlib.import_module(name)
    for original, name in zip(manifest.originals, manifest.qualified_names, strict=True):
        if name:
            # `torch.save` and `pickle` find a class by its name in `__main__`.
            original.__qualname__ = name
            if name.isidentifier():
                namespace.setdefault(name, original)
    for filename, (text, label) in manifest.sources.items():
        sources.register(filename, text, label)
    sources.register_classes(manifest.class_sources)
    # With this, multiprocessing does not run the script again in the workers that it spawns.
    namespace["__spec__"] = importlib.machinery.ModuleSpec("__main__", None)
    python_multiprocessing.install(namespace)
    if any(imports.is_a(value, "torch.optim.lr_scheduler", "LRScheduler") for value in namespace.values()):
        # An optimizer is pickled without the mark that its scheduler looks for.
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
    notebook_objects.adopt(list(namespace.values()), int(os.environ.get("WORLD_SIZE", 1)))


def _rank_numbers() -> dict[str, int]:
    alone = {"rank": 0, "local_rank": 0, "world_size": 1}
    return {name: int(os.environ.get(name.upper(), default)) for name, default in alone.items()}


def enter_cell(namespace: dict[str, Any], *, gpu: bool, backend: str) -> None:
    """Bind the notebook's variables and the rank's own names, and make the process group."""
    import torch

    numbers = _rank_numbers()
    is_saved_script, index, shares_gpu = _payload_descriptor is None, numbers["local_rank"], False
    if is_saved_script and gpu and "nccl" not in backend and (count := torch.cuda.device_count()):
        index, shares_gpu = index % count, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count
    device = torch.device(_device or (f"cuda:{index}" if gpu else "cpu"))
    if gpu:
        cuda.select(device, is_required="nccl" in backend)
    namespace.update(numbers, device=device, **shards)
    restore_variables(namespace, str(device))
    if is_saved_script:
        torch_groups.install(shares_gpu=shares_gpu)
        torch_collectives.install()
        notebook_objects.install(on_gpu=gpu, shares_gpu=shares_gpu)
    if backend != "none":
        torch_groups.make_default(backend)


def enter_tensorflow_cell(namespace: dict[str, Any], *, gpu: bool, make_strategy: bool) -> None:
    """The strategy comes first, so that models from the notebook are mirrored as they load."""
    namespace.update(_rank_numbers(), device="/GPU:0" if gpu else "/CPU:0", **shards)
    if make_strategy:
        namespace["strategy"] = tensorflow_workers.enter_strategy()
    restore_variables(namespace)


def leave_cell() -> None:
    """Under plain torchrun: a gloo thread that wants the GIL while the interpreter shuts down aborts it."""
    exiting.join_threads()
    torch_collectives.drain()
    tensorflow_workers.finish_together()
    exiting.leave(0)
