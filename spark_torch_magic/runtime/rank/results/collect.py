"""Writes the values that the notebook asked for, in a form that it can use."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import re
import sys
from collections.abc import Collection
from importlib import machinery
from pathlib import Path
from typing import IO, Any

from ...pickling import payload, reducers, unpicklable
from ...protocol.messages import Notice, Returned, Run, Task, file_name
from ...protocol.table_spec import PARTS_NAME
from ...system import disk, imports
from ..groups import tensorflow_workers
from ..uplink import current
from ..uplink.uplink import Uplink
from . import gather, sharded, unwrap

_SAVES = re.compile(r"\b(save(_checkpoint|_pretrained|_model|_file)?|log_model)\(")

TRAINER_REMEDY = "Ask for what you need of it instead, such as the model, or `history = {name}.state.log_history`."


class ResultWriter(payload.Writer):
    """Pickles results without their wrappers, and with whole tensors in place of sharded ones."""

    sends_parameter_gradients = False  # They would double the size of every model.

    def __init__(
        self, file: IO[bytes] | None, whole: dict[int, Any], shares_files: bool = False, namespace: Any = None
    ) -> None:
        super().__init__(file, payload.Context(namespace, current.originals, shares_files=shares_files))
        self.packages: set[str] = set()  # The packages that the kernel will have to import.
        self._whole = whole

    def reducer_override(self, item: Any) -> Any:
        if (plain := unwrap.make_plain(item, self._whole)) is not item:
            return reducers.itself, (plain,)
        if (copy := unwrap.stripped(item)) is not item:
            # Pickled as the item itself, not as an argument, so that its parts may refer back to it.
            make, arguments, *rest = reducers.reduce(copy) or copy.__reduce_ex__(5)
            return functools.partial(make), arguments, *rest  # pickle would check a bare `__newobj__`'s class.
        reduced = super().reducer_override(item)
        if reduced is NotImplemented and payload.is_definition(item):
            self.packages.add(str(item.__module__).partition(".")[0])
        return reduced


def wanted_names(task: Task, rank: int) -> list[str]:
    """The names that a rank must return: those of `--gather`, and on rank 0 those of `--out`."""
    return [*(task.out if rank == 0 else ()), *task.gather]


def collect(run: Run, namespace: dict[str, Any], connection: Uplink, left_out: Collection[str]) -> Returned:
    """Write this rank's wanted values to a file. Every rank must call this, since each may hold shards of them."""
    task = run.task
    wanted = [name for name in wanted_names(task, connection.rank) if name not in left_out]
    values = {name: namespace[name] for name in wanted if name in namespace}
    problems = {name: _describe_unset(name, namespace) for name in wanted if name not in namespace}
    if (
        connection.rank == 0
        and task.kind == "cell"
        and run.then_close
        and not _SAVES.search(task.script)
        and (name := _forgotten_model(namespace, values))
    ):
        connection.send(Notice(f"`{name}` was trained on the ranks only. Add `--out {name}` to bring it back."))
    whole = gather.whole_tensors(run.id, namespace, [*task.out, *task.gather], values)
    if connection.rank and tensorflow_workers.has_peers():
        _pickle_and_discard([namespace[name] for name in task.out if name in namespace])
    if task.tables:  # After the collectives, which a slow store must not hold up.
        # First in the file, so that a detached job's runner can read it and leave the user's values alone.
        values = {PARTS_NAME: {name: table.hand_in() for name, table in current.task.tables.items()}, **values}
    file = file_name(run.id, f"result-{connection.rank}.bin")
    try:
        return disk.with_room(lambda: _write_all(file, values, problems, whole, connection, task), current.ask_for_room)
    except OSError as error:  # Not raised as the task's failure, since a restart would only repeat it.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(connection.folder, file))
        return Returned(
            connection.rank, "", {"": f"its values could not be written: {disk.explain(error, connection.folder)}"}
        )


def _pickle_and_discard(values: list[Any]) -> None:
    """Pickle the values that rank 0 returns and discard them, since saving a Keras model needs every worker."""
    for value in values:
        with contextlib.suppress(payload.Unsendable):
            ResultWriter(None, {}).add("", value)


def _write_all(
    file: str, values: dict[str, Any], problems: dict[str, str], whole: dict[int, Any], connection: Uplink, task: Task
) -> Returned:
    """Write the values to one payload. After each that fails, start again with its state dict, or without it."""
    state_dict_notices: dict[str, str] = {}
    while values:
        with open(connection.path_for(file), "wb") as target:
            writer = ResultWriter(target, whole, task.shares_files)
            name, problem = _write(writer, values)
        if not problem:
            for notice in [text for name, text in state_dict_notices.items() if name in values]:
                connection.send(Notice(notice))
            return Returned(
                connection.rank, file, problems, _task_only_modules(writer.packages - task.module_files.keys())
            )
        if name not in state_dict_notices and sharded.may_exist():
            state_dict_notices[name] = (
                f"`{_display_name(name)}` came back with a full state dict in place of its model: {problem}."
            )
            values[name] = unwrap.with_state_dicts(values[name])
            continue
        # One bad value must not cost the others.
        problems[name] = problem
        del values[name]
    return Returned(connection.rank, "", problems)


def _write(writer: ResultWriter, values: dict[str, Any]) -> tuple[str, str]:
    """Write every value, or return the name of the first that cannot be, and why."""
    for name, value in values.items():
        try:
            writer.add(name, value)
        except unwrap.Fragment as error:
            return name, f"`{_display_name(name)}` {error}"
        except payload.Unsendable as error:
            if imports.is_a(value, "transformers.trainer", "Trainer"):
                remedy = TRAINER_REMEDY.format(name=_display_name(name)).removesuffix(".")
                return name, f"`{_display_name(name)}` is a Trainer, which cannot leave its rank. {remedy}"
            return (
                name,
                f"{unpicklable.explain(_display_name(name), value, error)}. Ask for the parts that you need instead",
            )
    writer.finish()
    return "", ""


def _task_only_modules(packages: set[str]) -> dict[str, tuple[str, bytes]]:
    """The source of the modules that only this task made importable, as `trust_remote_code` does, for the kernel."""
    foreign = {
        name
        for name in packages - {"__main__", "spark_torch_magic", *sys.stdlib_module_names}
        if not imports.is_installed(imports.file_of(sys.modules.get(name)))
        and machinery.PathFinder.find_spec(name, current.search_path) is None
    }
    found = {}
    for name, module in sys.modules.copy().items() if foreign else ():
        if (
            name.partition(".")[0] in foreign
            and (file := imports.file_of(module)).endswith(".py")
            and os.path.isfile(file)
        ):
            found[name] = (file, Path(file).read_bytes())
    return found


def _display_name(name: str) -> str:
    """A variable's name as the user knows it: a function's return value is "result"."""
    return "result" if name.startswith("__") else name


def _describe_unset(name: str, namespace: dict[str, Any]) -> str:
    close = difflib.get_close_matches(name, [known for known in namespace if isinstance(known, str)], 1)
    return f"`{name}` was never set" + (f" (did you mean `{close[0]}`?)" if close else "")


def _forgotten_model(namespace: dict[str, Any], returned: dict[str, Any]) -> str | None:
    """The name of a model that was trained, if no weights at all are being returned."""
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
