"""Pickles code under `torch.compile`, which is compiled again on arrival, and TorchScript, which travels as saved."""

from __future__ import annotations

import functools
import inspect
import io
import sys
import types
import warnings
from typing import Any

from ..system.imports import is_a


def reduce(item: Any) -> tuple[Any, ...] | None:
    """Return how to rebuild compiled code, or None for anything else."""
    if type(item) is types.FunctionType:
        if not is_compiled(item) or _is_importable(item):
            return None
        return _reduce_compiled(item._torchdynamo_orig_callable, inspect.getclosurevars(item).nonlocals.get("self"))  # type: ignore[attr-defined]
    if not type(item).__module__.startswith("torch."):
        return None
    if is_a(item, "torch._dynamo.eval_frame", "OptimizedModule"):
        return _reduce_compiled(item._orig_mod, item.dynamo_ctx)
    if is_a(item, "torch.jit", "ScriptFunction"):
        return _load, (item.save_to_buffer(), {})
    if is_a(item, "torch.jit", "ScriptModule"):
        # Its tensors go beside it too, so that an optimizer still holds the very same ones.
        return _load, (item.save_to_buffer(), dict([*item.named_parameters(), *item.named_buffers()]))
    return None


def is_compiled(function: types.FunctionType) -> bool:
    # Not by its attributes alone, which `functools.wraps` copies to the wrappers around it.
    is_dynamos = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and "_torchdynamo_orig_callable" in vars(function)


def _is_importable(function: Any) -> bool:
    home: Any = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    return (
        functools.reduce(lambda owner, name: getattr(owner, name, None), function.__qualname__.split("."), home)
        is function
    )


def _reduce_compiled(original: Any, context: Any) -> tuple[Any, ...] | None:
    """torch keeps no record of the options, so they are read from the chain of wrappers around the backend."""
    if type(context).__name__ == "DisableContext":
        return sys.modules["torch"].compiler.disable, (original,)
    chain: list[Any] = [getattr(context, "callback", None)]
    while inner := getattr(
        chain[-1], "_torchdynamo_orig_backend", getattr(chain[-1], "_torchdynamo_orig_callable", None)
    ):
        chain.append(inner)
    backend = chain[-1]
    if type(backend).__name__ == "_TorchCompileInductorWrapper":
        options = {"options": backend.config or None}
    elif type(backend).__name__ == "_TorchCompileWrapper":
        is_named = backend.compiler_name in sys.modules["torch"].compiler.list_backends(())
        options = {"backend": backend.compiler_name if is_named else backend.compiler_fn, **backend.kwargs}
    elif type(original) is types.FunctionType:
        raise TypeError("torch.compile has tied it to this process, with options that cannot be read")
    else:
        return None
    is_whole = "assert" in getattr(chain[1], "__name__", type(chain[1]).__name__).lower()
    return _compile, (original, {**options, "dynamic": backend.dynamic, "fullgraph": is_whole})


def _compile(original: Any, options: dict[str, Any]) -> Any:
    import torch

    return torch.compile(original, **options)


def _load(saved: bytes, tensors: dict[str, Any]) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The user had that when the code was scripted.
        module = torch.jit.load(io.BytesIO(saved), map_location="cpu" if tensors else None)
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, module), name, tensor)
    return module
