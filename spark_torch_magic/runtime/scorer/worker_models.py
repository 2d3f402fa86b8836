"""Caches the models that a Spark Python worker has loaded. Spark reuses workers, so later tasks skip the load."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from pyspark import TaskContext

from ..pickling import payload
from ..protocol.scoring_plan import ScoringPackages, ScoringPlan
from ..protocol.spark_messages import MODULES_FOLDER
from ..rank.results.unwrap import unwrap
from ..system import devices, executor_cache, package_folders, processes, stacks
from ..system.pieced_files import map_file
from . import stored_models
from .file_rows import open_packed
from .private_modules import PrivateModules

_MAX_CACHED_MODELS = 2
_WRONG_DEVICE = re.compile("same device|should be the same|expected (to be on )?(device|cuda)", re.IGNORECASE)
_loaded: dict[object, LoadedModel] = {}  # The most recently used comes last.
_packages: dict[str, _Packages] = {}  # By folder. They stay, since a compiled module cannot be imported twice.


class _Packages:
    """The packages of `pip`, as this worker has imported them."""

    def __init__(self, folder: package_folders.PackageFolder, pip: ScoringPackages) -> None:
        self._folder = folder
        if not folder.open():
            with open_packed(pip.archive) as archive:
                folder.unpack(archive)
            executor_cache.trim(executor_cache.scratch_folder(), pip.max_cache_bytes)
        self._modules = PrivateModules(os.path.join(folder.path, package_folders.LIBRARY), has_namespaces=True)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before = {name: os.environ.get(name) for name in ("PYTHONPATH", "PATH")}
        package_folders.add_to_environment(os.environ, self._folder.path)
        try:
            with self._modules.in_use():
                yield
        finally:  # The worker's next task may start ranks, which inherit these.
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})


def _packages_for(pip: ScoringPackages) -> _Packages:
    folder = package_folders.PackageFolder(executor_cache.scratch_folder(), pip.session_token, pip.packages)
    if folder.path not in _packages:
        _packages[folder.path] = _Packages(folder, pip)
    return _packages[folder.path]


class LoadedModel:
    """A model, and the user's modules as they were when it was sent."""

    def __init__(self, plan: ScoringPlan, device: str) -> None:
        self.device = device
        self._packages = _packages_for(plan.pip) if plan.pip else None
        # Next to the runtime's own files, so that Spark removes it.
        self._folder = tempfile.mkdtemp(prefix="modules-", dir=processes.PACKAGE_FOLDER.parent.parent)
        atexit.register(self.remove_files)
        for modules in (*([plan.pip.editable_modules] if plan.pip else ()), plan.modules):
            with open_packed(modules) as file, tarfile.open(fileobj=file) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(self._folder)
        self._modules = PrivateModules(os.path.join(self._folder, MODULES_FOLDER))
        with self.in_use(), open_packed(plan.model) as file:
            read, source = (payload.load, file) if plan.model.data else (payload.load_mapped, map_file([file.fileno()]))
            loaded = stored_models.load(read, source, device)
        for filename, (text, label) in loaded.sources.items():
            stacks.register_source(filename, text, label)
        for layer in loaded.layers:
            layer.eval().to(device)
        self._tensors = [each for each in loaded.movable if isinstance(each, torch.Tensor)]
        for pipeline in (each for each in loaded.movable if not isinstance(each, torch.Tensor)):
            pipeline.device = torch.device(device)
        self._call = unwrap(loaded.model)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model. Tensors that it refers to stay on the CPU, where its code may want them, until that fails."""
        try:
            return self._call(*args, **kwargs)
        except RuntimeError as error:
            if self.device == "cpu" or not self._tensors or not _WRONG_DEVICE.search(str(error)):
                raise
        while self._tensors:
            move(self._tensors.pop(), self.device)
        return self._call(*args, **kwargs)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this model's packages, and its copies of the user's modules, the ones that are imported."""
        with self._packages.in_use() if self._packages else contextlib.nullcontext(), self._modules.in_use():
            if self.device != "cpu":  # Or `.cuda()` would mean GPU 0 in every task.
                torch.cuda.set_device(self.device)
            yield

    def remove_files(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def move(tensor: Any, device: str) -> None:
    """Move a tensor in place, so that all that refers to it follows."""
    tensor.data = tensor.data.to(device)


def model_for(plan: ScoringPlan) -> LoadedModel:
    pip = plan.pip and (plan.pip.packages.key, plan.pip.editable_modules.name)
    key = plan.model.name, plan.modules.name, _choose_device(plan.use_gpu), pip
    model = _loaded.pop(key, None)
    while len(_loaded) >= _MAX_CACHED_MODELS:
        _loaded.pop(next(iter(_loaded))).remove_files()
    _loaded[key] = model or LoadedModel(plan, key[2])
    return _loaded[key]


def _choose_device(use_gpu: bool | None) -> str:
    task = TaskContext.get()
    given = task.resources().get("gpu")
    if use_gpu is False or not (use_gpu or (given and torch.cuda.is_available())):
        return "cpu"
    if not (count := torch.cuda.device_count()):
        raise ValueError("use_gpu=True, but torch finds no GPU on the executor. Install a GPU build, or leave it out.")
    if not given:
        return f"cuda:{task.partitionId() % count}"
    # Spark's address is either a device's own id, or an index into the visible devices.
    address, visible = min(given.addresses), devices.parse_visible(devices.selection(os.environ) or "")
    return f"cuda:{visible.index(address) if address in visible else int(address) % count if address.isdigit() else 0}"
