"""What a generated script calls before and after the user's code. It works under plain torchrun too."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import warnings
from typing import Any

from ..pickling import payload
from ..pickling.manifest import MANIFEST, SHARED, SWEPT
from ..protocol.messages import CheckpointPolicy, SweptObject
from ..protocol.spark_messages import piece_path
from ..system import imports, pieced_files, stacks, storage
from . import patches
from .groups import cuda, groups, tensorflow_workers
from .kept import training_state
from .patches import python_multiprocessing
from .script import exiting, notebook_objects, notebook_settings
from .uplink import current, uplink

PAYLOAD_FILE = "train_payload.bin"
RANK_NAMES = ("rank", "local_rank", "world_size", "device")
shards = current.shards


def restore_variables(namespace: dict[str, Any], device: str = "cpu") -> None:
    """Load the notebook's variables from the task's payload into the script's globals."""
    task = current.task
    task.payload = task.payload or [
        os.open(os.path.join(os.path.dirname(namespace["__file__"]), PAYLOAD_FILE), os.O_RDONLY)
    ]
    folder = os.path.join(uplink.current.folder, piece_path(task.id)) if uplink.current else ""
    try:
        mapping = pieced_files.map_file(task.payload, folder)
    finally:
        task.close_payload()
    context = payload.Context(namespace, device=current.device or device, notify=uplink.notify_once)
    before, loaded = namespace.copy(), {}
    for name, value in payload.load_mapped(mapping, context):
        if name == MANIFEST:
            task.manifest = value
        elif name == SWEPT:
            task.variables = SweptObject.resolve(task.variables, value)
        elif name != SHARED:
            namespace[name] = loaded[name] = value

    manifest = task.manifest
    for owner, holders in notebook_objects.find_stale_holders(before, loaded).items():
        uplink.notify(
            f"The notebook's `{owner}` has replaced the ranks' own, and the old one is still held by their "
            f"`{'`, `'.join(holders)}`. Make that again, or it will not train the new one."
        )
    for name, value in loaded.items():
        if (lost := training_state.wrappers_in(before.get(name))) and not training_state.wrappers_in(value):
            uplink.notify(
                f"The notebook's `{name}` has replaced the ranks' own, and has no wrapper ({', '.join(lost)}). Wrap "
                "its model again before you train it. Without DDP or sharding, each rank trains alone."
            )
    notebook_objects.redirect_references(before, loaded, manifest.changed_in_place)
    for name, edits in manifest.edits.items():
        notebook_objects.apply_edits(name, edits)
    for number, original in zip(manifest.numbers, manifest.originals, strict=True):
        current.originals += [None] * (number + 1 - len(current.originals))
        current.originals[number] = original
    for name in manifest.submodules:
        importlib.import_module(name)
    for original, name in zip(manifest.originals, manifest.qualified_names, strict=True):
        if name:
            # `torch.save` and `pickle` find a class by its name in `__main__`.
            original.__qualname__ = name
            if name.isidentifier():
                namespace.setdefault(name, original)
    for filename, (text, label) in manifest.sources.items():
        stacks.register_source(filename, text, label)
    stacks.register_classes(manifest.class_sources)
    # With this, multiprocessing does not run the script again in the workers that it spawns.
    namespace["__spec__"] = importlib.machinery.ModuleSpec("__main__", None)
    python_multiprocessing.install(namespace)
    notebook_objects.adapt_to_rank([*loaded.values(), *task.variables.values()], int(os.environ.get("WORLD_SIZE", 1)))


def follow_notebook(namespace: dict[str, Any], seed: int | None = None) -> None:
    """Apply the notebook's process settings and the seed. Call last, so that they affect only the user's code."""
    notebook_settings.apply_settings(current.task.manifest)
    if any(imports.is_a(value, "torch.optim.lr_scheduler", "LRScheduler") for value in namespace.values()):
        # An optimizer is pickled without the patched `step` that its scheduler looks for.
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
    notebook_settings.seed(seed)


def keywords() -> dict[str, Any]:
    """Return what a function gets beside its own arguments: `--data` shards, tables, and a trial's values."""
    return {**shards, **current.task.tables, **current.task.variables}


def _rank_numbers() -> dict[str, int]:
    alone = {"rank": 0, "local_rank": 0, "world_size": 1}
    return {name: int(os.environ.get(name.upper(), default)) for name, default in alone.items()}


def _bind_once(namespace: dict[str, Any], /, **values: object) -> None:
    """Bind the names that are not bound yet. An earlier cell on a kept rank may have changed the others."""
    namespace.update({name: value for name, value in values.items() if name not in namespace})


def enter_cell(
    namespace: dict[str, Any],
    *,
    gpu: bool,
    backend: str,
    seed: int | None = None,
    checkpoint_dir: str | None = None,
    **policy: Any,
) -> None:
    """Bind the notebook's variables and the rank's own names, and make the process group.

    `checkpoint_dir` and `policy` say where a saved script's `resumable` loops save.
    """
    import torch

    if checkpoint_dir and uplink.current is None:
        current.task.checkpoints = CheckpointPolicy(checkpoint_dir, storage.locate(checkpoint_dir), **policy)
    numbers = _rank_numbers()
    device = torch.device(current.device or _set_up_saved_script(numbers["local_rank"], gpu, backend))
    if gpu:
        cuda.select(device, is_required="nccl" in backend)
    _bind_once(namespace, **numbers, device=device, **shards)
    restore_variables(namespace, str(device))
    namespace.update(current.task.variables)
    if backend != "none":
        groups.make_default(backend)
    follow_notebook(namespace, seed)


def _set_up_saved_script(local_rank: int, gpu: bool, backend: str) -> str:
    """Install the patches that a job's rank has from its start, and return the name of this rank's device."""
    import torch

    shares_gpu = False
    if gpu and "nccl" not in backend and (count := torch.cuda.device_count()):
        local_rank, shares_gpu = local_rank % count, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count
    patches.install(on_gpu=gpu, shares_gpu=shares_gpu, folder=None)
    return f"cuda:{local_rank}" if gpu else "cpu"


def enter_tensorflow_cell(
    namespace: dict[str, Any], *, gpu: bool, make_strategy: bool, seed: int | None = None
) -> None:
    """Like `enter_cell`. The strategy comes first, so that models from the notebook are mirrored as they load."""
    if current.device is None:
        patches.install(on_gpu=gpu, shares_gpu=False, folder=None)
    _bind_once(namespace, **_rank_numbers(), device="/GPU:0" if gpu else "/CPU:0", **shards)
    if make_strategy and "strategy" not in namespace:
        namespace["strategy"] = tensorflow_workers.enter_strategy()
    restore_variables(namespace)
    namespace.update(current.task.variables)
    follow_notebook(namespace, seed)


def leave_cell() -> None:
    """End a saved script: wait for its threads and queued work, then exit without Python's shutdown.

    A normal exit could abort, if a gloo thread wants the GIL while Python shuts down.
    """
    current.task.end_loops()
    exiting.join_threads()
    exiting.finish_queued_work()
    tensorflow_workers.finish_together()
    exiting.exit_process(0)
