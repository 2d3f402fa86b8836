"""Captures and restores a rank's random streams: the global ones, and those of its generators and DataLoaders."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...system.imports import is_a
from ...torch_internals import core
from ..results.unwrap import unwrap

_GENERATOR_CLASSES = ("Generator", "RandomState", "Random")
Captured = dict[str, Any]


class _Stream(NamedTuple):
    """The functions that read and set one stream's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def is_generator(value: Any) -> bool:
    return _stream_of(value) is not None


def _stream_of(value: Any) -> _Stream | None:
    import torch

    if type(value) is torch.Generator:
        return _torch_stream(value.get_state, value.set_state)
    if is_a(value, "numpy.random", "RandomState"):
        return _Stream(lambda: value.get_state(legacy=False), value.set_state)
    if is_a(value, "numpy.random", "Generator"):
        return _attribute_stream(value.bit_generator, "state")
    if is_a(value, "random", "Random") and not isinstance(value, random.SystemRandom):
        return _Stream(value.getstate, value.setstate)
    return None


def _torch_stream(get: Callable[[], Any], put: Callable[[Any], object]) -> _Stream:
    import torch

    # As bytes, since a pickled tensor differs from process to process, and states are compared.
    return _Stream(
        lambda: bytes(get().tolist()), lambda state: put(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    )


def _attribute_stream(owner: Any, name: str) -> _Stream:
    return _Stream(lambda: getattr(owner, name), lambda state: setattr(owner, name, state))


def _workers_stream(loader: Any) -> _Stream:
    """Whether a loader's persistent workers run. Only the pass that starts them draws a seed, which shifts the rest."""

    def are_running() -> bool:
        return vars(loader).get(core.LOADER_ITERATOR) is not None

    def start_or_stop(should_run: bool) -> None:
        if not should_run:
            vars(loader)[core.LOADER_ITERATOR] = None
        elif not are_running():
            iter(loader)

    return _Stream(are_running, start_or_stop)


def _files_stream(table: Any) -> _Stream | None:
    """A ParquetData's files. They cannot be restored, so other ones are refused."""
    if not is_a(table, "spark_torch_magic.runtime.rank.parquet.parquet_data", "ParquetData"):
        return None
    return _Stream(lambda: table._index.fingerprint, table._require_same_files)


def _streams_of_loader(name: str, loader: Any) -> dict[str, _Stream | None]:
    """What a DataLoader carries from one pass to the next."""
    batch_sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # Accelerate wraps it.
    sampler = getattr(batch_sampler, "sampler", loader.sampler)
    return {
        f"{name}.workers": _workers_stream(loader) if loader.persistent_workers else None,
        f"{name}.generator": _stream_of(loader.generator),
        f"{name}.files": _files_stream(getattr(sampler, "table", None)),
        f"{name}.sampler.generator": _stream_of(getattr(sampler, "generator", None)),
        f"{name}.sampler.epoch": _attribute_stream(sampler, "epoch")
        if "epoch" in getattr(sampler, "__dict__", ())
        else None,
    }


def _streams_in(name: str, owner: Any) -> dict[str, _Stream | None]:
    attributes = getattr(owner, "__dict__", {}).items()
    return {f"{name}.{key}": _stream_of(each) for key, each in attributes if type(each).__name__ in _GENERATOR_CLASSES}


def _global_stream(name: str) -> _Stream:
    import torch

    if name == "<numpy>":
        import numpy

        return _Stream(lambda: numpy.random.get_state(legacy=False), numpy.random.set_state)
    if name == "<random>":
        return _Stream(random.getstate, random.setstate)
    module = torch.cuda if name == "<cuda>" else torch
    return _torch_stream(module.get_rng_state, module.set_rng_state)


class Streams:
    """The global random streams, and those that belong to some variables. A stream is known by the variable's name."""

    def __init__(self, variables: Mapping[str, Any], outer: Streams | None = None) -> None:
        found: dict[str, _Stream | None] = {**outer._streams} if outer else {}
        for name, value in variables.items():
            if is_a(value, "accelerate.data_loader", "DataLoaderAdapter"):
                found[f"{name}.iteration"] = _attribute_stream(value, "iteration")
                value = value.base_dataloader
            if is_a(value, "torch.utils.data", "DataLoader"):
                found |= _streams_of_loader(name, value) | _streams_in(f"{name}.dataset", value.dataset)
            elif outer is None and is_a(value, "torch.nn", "Module"):
                for path, module in unwrap(value).named_modules(prefix=name):
                    found |= _streams_in(path, module)
            else:
                found[name] = _stream_of(value) or _files_stream(value)
        self._streams: dict[str, _Stream] = {name: stream for name, stream in found.items() if stream}

    def capture(self) -> Captured:
        import torch

        in_use = ["<random>", "<torch>"]
        in_use += ["<numpy>"] * ("numpy.random" in sys.modules) + ["<cuda>"] * torch.cuda.is_initialized()
        streams = self._streams | {name: _global_stream(name) for name in in_use}  # In the order of restoring.
        return {name: stream.get() for name, stream in streams.items()}

    def restore(self, captured: Captured | None) -> None:
        import torch

        for name, state in (captured or {}).items():
            if name in self._streams:
                self._streams[name].set(state)
            elif name.startswith("<") and (name != "<cuda>" or torch.cuda.is_available()):
                _global_stream(name).set(state)
