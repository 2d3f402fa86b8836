"""What the drop-in classes share: the magic's options as keywords, and running a function or a file."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import view
from ..cell import prepare
from ..cell.namespace_diff import NamespaceDiff
from ..cell.notebook import Notebook, current_shell
from ..cell.submission import Submission
from ..cell.sweep_plan import SweepPlan
from ..errors import LaunchError
from ..handles.job import Job
from ..handles.lookup import handle_of
from ..job import registry
from ..job.interrupts import Interrupts, plain_interrupt
from ..job.runner.control import JobControl
from ..placement import local
from ..placement.gang import Placement
from ..placement.spark.session import Session
from ..runtime.protocol.messages import Task
from ..runtime.spark_task import gpus
from ..runtime.system import devices, disk
from ..runtime.system.durations import parse_duration
from ..settings import OPTIONS, Settings, read_tables

Trainable = Callable[..., Any] | str | os.PathLike[str]
OPTION_NAMES = {field.name for field in dataclasses.fields(Settings)} - {
    "num_processes",
    "on_spark",
    "use_gpu",
    "tables_session",
}


def read_options(class_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Check a class's keywords, and convert their values to what `Settings` takes."""
    for name in options.keys() - OPTION_NAMES:
        close = difflib.get_close_matches(name, OPTION_NAMES, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Its options are {', '.join(sorted(OPTION_NAMES))}."
        raise TypeError(f"{class_name} got an unexpected keyword argument {name!r}. {hint}")
    values = {name: value for name, value in options.items() if value is not None}
    for name in values.keys() & OPTIONS.keys():
        values[name] = _READERS.get(OPTIONS[name].kind, lambda value: value)(values[name])
    if not isinstance(values.get("data", {}), Mapping):
        raise TypeError("data maps names to Spark DataFrames, like data={'train_df': df}.")
    values["out_table"] = read_tables(values.get("out_table", ()))
    for name in values["out_table"].keys() & {"result", *values.get("data", ())}:
        raise LaunchError(f"out_table: `{name}` is taken, by data or by the function's result. Choose another name.")
    return values


def _read_env(env: Mapping[str, object] | Iterable[str] | str) -> dict[str, str]:
    """Read the `env` keyword, which is a mapping, or words like those of `--env`."""
    if isinstance(env, Mapping):
        return {name: str(value) for name, value in env.items()}
    values = {}
    for word in [env] if isinstance(env, str) else env:
        name, has_value, value = word.partition("=")
        if not has_value and name not in os.environ:
            raise ValueError(f"env forwards {name}, which is not set here. Set it, or write {name}=VALUE.")
        values[name] = value if has_value else os.environ[name]
    return values


def _read_paths(paths: Any) -> tuple[str, ...]:
    return tuple(os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths))


_READERS: dict[str, Callable[[Any], Any]] = {
    "duration": parse_duration,
    "env": _read_env,
    "paths": _read_paths,
    "folder": os.fspath,
}


def local_gpus(session: Session | None, settings: Settings, resource: str) -> list[str]:
    """Return the GPUs that Spark gave a classic driver, or else all that this machine shows."""
    addresses = session.driver_gpus(resource) if session is not None and not session.is_remote else []
    if not addresses:
        return local.visible_gpus(settings)
    variable = devices.selection(os.environ)
    try:
        return list(gpus.translate(addresses, variable, addresses))
    except ValueError as error:
        raise LaunchError(f"Spark gave its driver {error}") from None


def launch(
    make: Callable[[], tuple[Submission, Placement]],
    settings: Settings,
    *,
    in_background: bool,
    on_start: Callable[[JobControl], None] = lambda _: None,
) -> Job:
    """Start the job that `make` prepares, and show it. Unless it is in the background, wait for it."""
    with Interrupts() as interrupts:
        if (made := interrupts.allow(lambda: disk.with_room(make))) is not None:
            job = registry.start(*made, settings, lambda job: view.prepare_for(job, in_background=in_background))
            on_start(job)
            if not in_background or interrupts.count:
                view.watch(job, settings.display, interrupts)
            else:
                view.watch_in_background(job, settings.display)
        if made is not None and not interrupts.count:
            return handle_of(job)
        if made is not None:
            job.interrupt("")
            view.wait_for(job)
        raise plain_interrupt()  # Not JobCancelled, which an `except Exception` in the caller's loop would swallow.


def submission_of(
    trainable: Trainable,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    placement: Placement,
    settings: Settings,
    *,
    every_rank: bool,
    adjust: Callable[[Task], Task],
    diff: NamespaceDiff | None = None,
    sweep: SweepPlan | None = None,
) -> tuple[Submission, Placement]:
    notebook, plan = Notebook(current_shell()), placement.plan
    if isinstance(trainable, str | os.PathLike):
        if kwargs:
            raise ValueError("A file takes no keyword arguments. Pass its command line as positional arguments.")
        if settings.data:
            raise ValueError("data needs a function, which receives each shard as a keyword argument.")
        if settings.out_table:
            raise ValueError("out_table needs a function, which receives each table as a keyword argument.")
        words = [str(arg) for arg in args]
        submission = prepare.from_file(os.fspath(trainable), words, notebook, prepare.Names(), plan, settings, diff)
    elif callable(trainable):
        submission = prepare.from_function(trainable, args, kwargs, notebook, plan, settings, every_rank, diff, sweep)
    else:
        raise TypeError(f"Expected a function or the path of a Python file, not a {type(trainable).__name__}.")
    return dataclasses.replace(submission, task=adjust(submission.task)), placement
