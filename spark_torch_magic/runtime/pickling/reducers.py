"""Pickles things that notebooks often hold, and that cloudpickle refuses or gets wrong."""

from __future__ import annotations

import functools
import importlib
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

from ..system.imports import is_a
from . import transformers_models

# `from random import shuffle` is a method of one of these. A copy would repeat itself on every rank and run.
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
_GENERATOR_TYPES = ("Random", "RandomState", "Generator")
_HEAP_TYPE = 1 << 9
_PLAIN = {name: getattr(object, name, None) for name in ("__reduce_ex__", "__reduce__", "__getstate__")}
_CACHE_WRAPPER: type = type(functools.cache(len))


def reduce(item: Any) -> tuple[Any, ...] | None:
    """Return how to rebuild `item`, as `__reduce__` would, or None to leave it to cloudpickle."""
    kind = type(item)
    if kind is types.CodeType:
        # cloudpickle would drop the file name, which is all that ties a traceback to its cell.
        return marshal.loads, (marshal.dumps(item),)
    if kind is functools.cached_property:  # It holds a lock before Python 3.12.
        return kind, (item.func,), {"attrname": item.attrname}
    if kind is _CACHE_WRAPPER and item.__module__ == "__main__":
        return _cached, (item.__wrapped__, item.cache_parameters())
    if kind is types.FunctionType and item.__module__ == "__main__" and {"dispatch", "registry"} <= vars(item).keys():
        return _dispatcher, (dict(item.registry),)
    if kind.__name__ in _GENERATOR_TYPES:
        for module, name in _GLOBAL_GENERATORS:
            if getattr(sys.modules.get(module), name, None) is item:
                return _attribute, (module, name)
    # Like `torch.backends.cudnn` or `torch.ops`.
    if kind is not types.ModuleType and issubclass(kind, types.ModuleType):
        name = item.__name__
        return (importlib.import_module, (name,)) if sys.modules.get(name) is item else None
    # torch refuses these because their class is made on the fly, which is no obstacle here.
    if kind.__name__.startswith("Parametrized") and is_a(item, "torch.nn", "Module"):
        return _blank, (kind,), vars(item)
    if kind.__name__ == "AsyncCollectiveTensor":  # Its memory holds the result only after `wait`.
        return itself, (item.wait(),)
    return transformers_models.reduce(item)


def itself(value: Any) -> Any:
    """The rebuild function with which a reducer pickles another object in place of the one that it was given."""
    return value


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _dispatcher(registry: dict[type, Callable[..., Any]]) -> Any:
    dispatcher = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def reduce_shared_attributes(item: Any) -> tuple[Any, ...] | None:
    """Pickle an object whose `__dict__` is also referred to from elsewhere, so that it stays one dict.

    That happens after `settings = vars(args)`, and for a dict that is its own `__dict__`. pickle would copy the
    entries.
    """
    kind = type(item)
    if not (kind.__flags__ & _HEAP_TYPE and kind.__dictoffset__) or issubclass(kind, type | types.ModuleType):
        return None
    if hasattr(kind, "__setstate__") or any(getattr(kind, name, None) is not plain for name, plain in _PLAIN.items()):
        return None
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None
    if sys.getrefcount(attributes) <= 3:  # The references from the object, our variable and this argument.
        return None
    make, arguments, state, members, entries = item.__reduce_ex__(5)
    return None if type(state) is tuple else (make, arguments, attributes, members, entries, _adopt_attributes)


def _adopt_attributes(item: Any, attributes: dict[str, Any]) -> None:
    object.__setattr__(item, "__dict__", attributes)
