"""Loads a model that `predict` or a `TorchModel` has pickled, with globals of its own."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..pickling import payload
from ..pickling.manifest import MANIFEST
from ..protocol.scoring_plan import LAYERS_NAME, MODEL_NAME, MOVABLE_NAME, WEIGHTS_NAME


class Unpickled(NamedTuple):
    """A model, and the objects in it that have a device."""

    model: Any
    layers: list[Any]
    movable: list[Any]
    sources: dict[str, tuple[str, str]]


def load(read: Callable[[Any, payload.Context], Iterator[tuple[str, Any]]], source: Any, device: str) -> Unpickled:
    namespace: dict[str, Any] = {"__name__": "__main__", "__builtins__": __builtins__}
    for name, value in read(source, payload.Context(namespace, device=device)):
        if name != WEIGHTS_NAME:
            namespace[name] = value
    manifest = namespace.pop(MANIFEST)
    for name in manifest.submodules:
        importlib.import_module(name)
    return Unpickled(
        namespace.pop(MODEL_NAME), namespace.pop(LAYERS_NAME), namespace.pop(MOVABLE_NAME), manifest.sources
    )
