"""Writes the values that the notebook asked for, in a form that it can use."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import sys
from typing import IO, Any

from ...pickling import blame, payload, reducers
from ...protocol.messages import Notice, Returned, Run, file_name
from .. import current, tensorflow_workers
from ..uplink import Uplink
from . import gather, sharded, unwrap


class _ResultWriter(payload.Writer):
    """Pickles results without their wrappers, and with whole tensors in place of sharded ones."""

    def __init__(self, file: IO[bytes] | None, whole: dict[int, Any]) -> None:
        super().__init__(file, payload.Context(originals=current.task.manifest.originals))
        self._whole = whole

    def reducer_override(self, item: Any) -> Any:
        if (plain := unwrap.make_plain(item, self._whole)) is not item:
            return reducers.itself, (plain,)
        if (copy := unwrap.stripped(item)) is not item:
            # Pickled as the item itself, not as an argument, so that its parts may refer back to it.
            make, arguments, *rest = reducers.reduce(copy) or copy.__reduce_ex__(5)
            return functools.partial(make), arguments, *rest  # pickle would check a bare `__newobj__`'s class.
        return super().reducer_override(item)


def collect(run: Run, namespace: dict[str, Any], line: Uplink) -> Returned:
    """Write this rank's wanted values to a file. Every rank calls this, since some values are spread over all."""
    task = run.task
    wanted = [*(task.out if line.rank == 0 else ()), *task.gather]
    values = {name: namespace[name] for name in wanted if name in namespace}
    problems = {name: _never_set(name, namespace) for name in wanted if name not in namespace}
    if line.rank == 0 and task.kind == "cell" and (name := _forgotten_model(namespace, values)):
        line.send(Notice(f"`{name}` was trained on the ranks only. Add `--out {name}` to bring it back."))
    whole = gather.whole_tensors(run.id, namespace, [*task.out, *task.gather], values)
    if line.rank and tensorflow_workers.has_peers():
        _read_along([namespace[name] for name in task.out if name in namespace])
    return _write_all(file_name(run.id, f"result-{line.rank}.bin"), values, problems, whole, line)


def _read_along(values: list[Any]) -> None:
    """Pickle values and throw them away, since saving a Keras model needs every worker to take part."""
    for value in values:
        with contextlib.suppress(payload.Unsendable):
            _ResultWriter(None, {}).add("", value)


def _write_all(
    file: str, values: dict[str, Any], problems: dict[str, str], whole: dict[int, Any], line: Uplink
) -> Returned:
    as_weights: dict[str, str] = {}
    while values:
        name, problem = _write(os.path.join(line.folder, file), values, whole)
        if not problem:
            for notice in [text for name, text in as_weights.items() if name in values]:
                line.send(Notice(notice))
            return Returned(line.rank, file, problems)
        if name not in as_weights and sharded.may_exist():
            as_weights[name] = f"`{_shown(name)}` came back with a full state dict in place of its model: {problem}."
            values[name] = unwrap.with_state_dicts(values[name])
            continue
        # One bad value must not cost the others.
        problems[name] = problem
        del values[name]
    return Returned(line.rank, "", problems)


def _write(path: str, values: dict[str, Any], whole: dict[int, Any]) -> tuple[str, str]:
    with open(path, "wb") as file:
        writer = _ResultWriter(file, whole)
        for name, value in values.items():
            try:
                writer.add(name, value)
            except unwrap.Fragment as error:
                return name, f"`{_shown(name)}` {error}"
            except payload.Unsendable as error:
                return name, blame.explain(_shown(name), value, error)
        writer.finish()
    return "", ""


def _shown(name: str) -> str:
    return "result" if name.startswith("__") else name


def _never_set(name: str, namespace: dict[str, Any]) -> str:
    close = difflib.get_close_matches(name, [known for known in namespace if isinstance(known, str)], 1)
    return f"`{name}` was never set" + (f" (did you mean `{close[0]}`?)" if close else "")


def _forgotten_model(namespace: dict[str, Any], returned: dict[str, Any]) -> str | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None

    def holds_weights(value: Any) -> bool:
        parts = value.values() if isinstance(value, dict) else [value]
        kinds = (torch.nn.Module, torch.Tensor) if isinstance(value, dict) else torch.nn.Module
        return any(issubclass(type(part), kinds) for part in parts)

    if any(map(holds_weights, returned.values())):
        return None
    optimizers = [value for value in namespace.values() if issubclass(type(value), torch.optim.Optimizer)]
    optimized = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    for name, value in namespace.items():
        is_model = issubclass(type(value), torch.nn.Module)
        if is_model and any(id(p) in optimized or p.grad is not None for p in value.parameters()):
            return None if any(map(unwrap.split_by, value.modules())) else name
    return None
