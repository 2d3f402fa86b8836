"""Builds the `Submission` for a cell, a function or a file: its script, its pickled variables and its notices."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import sys
import tempfile
import tokenize
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import LaunchError
from ..paths import local_path, working_folder
from ..placement.cache.outgoing import OutgoingFile
from ..placement.local import search_path
from ..runtime.pickling.manifest import SWEPT
from ..runtime.pickling.payload import Context
from ..runtime.protocol.messages import Task
from ..runtime.protocol.plan import Plan
from ..runtime.rank.prologue import RANK_NAMES
from ..runtime.rank.script.execution import CALL_NAME, RESULT_NAME
from ..runtime.system import imports
from ..runtime.system.parsing import compile_quietly
from ..runtime.system.sizes import format_size
from ..settings import Settings
from . import definitions, names, needed_modules, open_trackers, script
from .bytecode import references
from .call_label import describe_call
from .capture import Capture
from .mirror import Mirror
from .namespace_diff import NamespaceDiff
from .notebook import Notebook
from .output_names import (
    check_output_names,
    check_swept_names,
    check_table_names,
    filler_notices,
    suggest,
    swept_global_notices,
)
from .process_notices import ProcessInspection
from .submission import Submission
from .sweep_plan import SweepPlan
from .syntax import parse_cell

_MAX_NAMES_LISTED = 12
_SIZE_WORTH_SHOWING = 1 << 20


@dataclass(frozen=True)
class Names:
    """The names given to `--out`, `--gather`, `--in` and `--data`."""

    out: tuple[str, ...] = ()
    gather: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    data: tuple[str, ...] = ()


@contextlib.contextmanager
def _payload_file(settings: Settings | None = None, *, only_measures: bool = False) -> Iterator[OutgoingFile]:
    """Open an unlinked file for the payload. It stays open for the job, unless writing it fails."""
    with contextlib.ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(contextlib.closing(OutgoingFile(settings, only_measures=only_measures)))
            yield file
            file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                on_failure.close()
            raise LaunchError(
                f"Could not write the job's variables to {tempfile.gettempdir()}: {error.strerror}. Free some "
                "space there, or start the kernel with another TMPDIR."
            ) from None
        on_failure.pop_all()


def from_cell(
    body: str,
    notebook: Notebook,
    wanted: Names,
    plan: Plan,
    settings: Settings,
    *,
    is_saved: bool = False,
    measure_only: bool = False,
    diff: NamespaceDiff | None = None,
    sweep: SweepPlan | None = None,
) -> Submission:
    """Prepare a cell. `is_saved` is for `--save-script`, and `measure_only` for a dry run, which writes nothing."""
    # A comment replaces the magic's line: line numbers then match the editor, and secret options are left out.
    source = "# %%torch_distribute\n" + body.replace("\r\n", "\n").replace("\r", "\n")
    title = notebook.running_cell()
    if diff is not None:
        title = diff.mirror.unique_title(source, title)
    tree = parse_cell(source, title, may_be_empty=diff is not None)
    usage = names.analyse(tree)
    code = compile_quietly(source, title)
    swept, always_swept = (sweep.names, sweep.common_names) if sweep else ((), frozenset[str]())
    for name in wanted.inputs:
        if not notebook.has(name) and name not in swept:
            raise LaunchError(f"--in {name}: the notebook has no such name.{suggest(name, notebook.namespace)}")

    # TensorFlow allows one strategy in a process, so a cell that makes its own gets none from us.
    make_strategy = plan.framework == "tensorflow" and "strategy" not in usage.binds
    provided = (*RANK_NAMES, "strategy") if make_strategy else RANK_NAMES
    with _payload_file(None if is_saved else settings, only_measures=measure_only) as file:
        shares_files = plan.shares_files and not is_saved  # A saved script may run anywhere.
        limit = settings.max_variable_bytes
        not_sent = (*provided, *wanted.data, *settings.out_table, *always_swept)
        capture = Capture(file, notebook, not_sent, limit, shares_files, diff)
        capture.proxies_trackers = not is_saved
        for name in wanted.inputs:
            capture.add_name(name)
        for name, rebound in usage.reads.items():
            capture.add_name(name, rebound)
        _add_swept_objects(capture, sweep)
        check_swept_names(swept, provided, usage, capture)
        on_ranks = diff.mirror.names if diff else set(swept)
        for name in (outputs := (*wanted.out, *wanted.gather)):
            if name not in usage.binds and name not in RANK_NAMES and name not in on_ranks:
                capture.add_name(name)  # The cell may change it in place, through another name.
        capture.add_reads_of_earlier_code(usage.surely_binds)
        capture.close(code)
        check_output_names(outputs, wanted.data, usage, capture, tree, notebook.namespace, on_ranks)
        check_table_names(settings, provided, usage, capture, tree, diff.mirror.globals_read if diff else ())
        if diff is not None:
            diff.record_binds(usage.binds, usage.surely_binds)
            diff.record_cell(code, source)

    sent, futures = list(capture.sizes), notebook.future_imports()
    seed, policy = _seed(settings), settings.checkpoint_policy if is_saved else None
    text = script.cell_script(source, tree, title, sent, plan, futures, make_strategy, seed, bool(diff), policy)
    task = Task("cell", title, text, out=wanted.out, gather=wanted.gather, **module_fields(capture.modules))
    if plan.on_spark:
        task = needed_modules.add_to(task, source, notebook.namespace, settings, capture)
    notices = [
        f"`{name}` is each rank's own here, and hides the notebook's `{name}` ({notebook.namespace[name]!r:.40}). "
        "Rename yours to use it."
        for name in capture.hidden
        if name in provided
        and _differs_on_ranks(name, notebook.namespace[name], plan)
        and (diff is None or diff.is_news(("hidden", name)))
    ]
    if "backward" in code.co_names:
        notices += [
            f"`{name}` came without its history, so backward() stops there. Compute it in the cell, or detach() it."
            for name in capture.sizes
            if imports.is_a(value := notebook.namespace[name], "torch", "Tensor") and value.grad_fn is not None
        ]
    inspection = ProcessInspection(notebook, [code, *capture.codes], capture.modules, source, diff)
    notices += inspection.notices(plan, settings) + filler_notices(settings, [code, *capture.codes])
    submission = _from_capture(task, file, capture, {title: (source, title)}, notices)
    classes = tuple(node.name for node in tree.body if isinstance(node, ast.ClassDef))
    submission = _with_sweep(replace(submission, classes=classes), sweep, notebook, settings)
    return _complete(submission, inspection, plan, settings, diff)


def from_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    notebook: Notebook,
    plan: Plan,
    settings: Settings,
    every_rank: bool,
    diff: NamespaceDiff | None = None,
    sweep: SweepPlan | None = None,
) -> Submission:
    """Prepare a function call. With `every_rank` each rank's result is returned, and otherwise only rank 0's."""
    name = getattr(function, "__name__", type(function).__name__)
    with _payload_file(settings) as file:
        capture = Capture(file, notebook, (), settings.max_variable_bytes, plan.shares_files, diff)
        # Pickle each argument alone first, so that an error names it. Pickle's memo stops it being sent twice.
        positional = {f"args[{index}]": arg for index, arg in enumerate(args)}
        for shown_as, value in {name: function, **positional, **kwargs}.items():
            capture.add_value(CALL_NAME, value, shown_as)
        capture.add_value(CALL_NAME, functools.partial(function, *args, **kwargs), name)
        _add_swept_objects(capture, sweep)
        capture.add_reads_of_earlier_code()
        capture.close(None)
        if diff is not None:
            diff.record_binds((), ())
    wanted: dict[str, Any] = {"gather" if every_rank else "out": (RESULT_NAME,)}
    task = Task("function", f"{name}()", script.function_script(name), **wanted, **module_fields(capture.modules))
    if plan.on_spark:
        task = needed_modules.add_to(task, "", notebook.namespace, settings, capture, function)
    inspection = ProcessInspection(notebook, capture.codes, capture.modules, "", diff)
    submission = _from_capture(
        task, file, capture, {}, inspection.notices(plan, settings) + filler_notices(settings, capture.codes)
    )
    submission = _with_sweep(
        replace(submission, label=describe_call(function, args, kwargs)), sweep, notebook, settings
    )
    return _complete(submission, inspection, plan, settings, diff)


def from_file(
    path: str,
    args: Sequence[str],
    notebook: Notebook,
    wanted: Names,
    plan: Plan,
    settings: Settings,
    diff: NamespaceDiff | None = None,
) -> Submission:
    """Prepare a script. On Spark, an absolute path that does not exist here is taken to exist on the executors."""
    path = local_path(path, "The script")
    may_be_on_executors = plan.on_spark and os.path.isabs(path)
    path = os.path.abspath(os.path.expanduser(path))
    source, codes = ("", []) if may_be_on_executors and not os.path.exists(path) else _read_script(path)
    modules = {module for code in codes for module in references(code).imports}
    fields = module_fields(modules)
    task = Task("file", os.path.basename(path), source, path, tuple(args), wanted.out, wanted.gather, **fields)
    if plan.on_spark:
        task = needed_modules.add_to(task, source, {}, settings)
    inspection = ProcessInspection(notebook, codes, modules, source, diff)
    with _payload_file() as empty:
        return _complete(Submission(task, empty), inspection, plan, settings, diff)


def for_post_mortem(mirror: Mirror) -> Submission:
    """Prepare a task that opens the debugger on the traceback that kept ranks still hold."""
    with _payload_file() as empty:
        return Submission(Task("post-mortem", "%debug", "", may_pause=True), empty, diff=NamespaceDiff(mirror))


def _add_swept_objects(capture: Capture, sweep: SweepPlan | None) -> None:
    if sweep is not None:
        capture.add_value(SWEPT, sweep.objects, "the search space")


def _with_sweep(submission: Submission, sweep: SweepPlan | None, notebook: Notebook, settings: Settings) -> Submission:
    if sweep is None:
        return submission
    if settings.checkpoint_dir:  # A rerun must know whether the stored trials fit its values and classes.
        described = definitions.describe(submission.context.originals, notebook.namespace)
        digests = [definitions.value_digest(each, notebook.namespace) for each in sweep.objects]
        sweep = replace(sweep, definitions=described, digests=digests)
    if sweep.study is not None and not sweep.prunes and type(sweep.study.pruner).__name__ == "MedianPruner":
        submission.notices.append("The study has Optuna's default pruner, which is used only with --prune.")
    if (task := submission.task).kind == "cell" and (task.out or task.gather):
        unbound = set(sweep.names) - set(task.out)
        submission.notices.extend(swept_global_notices(unbound, submission.context.originals, notebook.namespace))
    if "wandb" in open_trackers.open_runs():
        submission.notices.append(
            "Every trial logs to the open W&B run. For a run each, finish that one, and call wandb.init in the code."
        )
    return replace(submission, sweep=sweep)


def _seed(settings: Settings) -> int | None:
    return None if settings.seed is None else int(settings.seed)  # It may be a numpy integer.


def _complete(
    submission: Submission, inspection: ProcessInspection, plan: Plan, settings: Settings, diff: NamespaceDiff | None
) -> Submission:
    """Fill in the fields that every kind of task takes from the plan, the settings and the notebook's process."""
    if settings.pip:
        from ..placement.packages import notebook_packages  # Most jobs need not wait for this import.

        try:
            notebook_packages.current().check(settings.pip, is_local=not plan.on_spark)
        except LaunchError:
            submission.payload.close()
            raise
    open_runs = open_trackers.open_runs()
    watched = inspection.watched_variables(plan, settings, [name for name, facts in open_runs.items() if facts["id"]])
    task = replace(
        submission.task,
        seed=_seed(settings),
        pip=settings.pip if plan.on_spark else (),
        limits=inspection.limits(plan),
        shares_files=plan.shares_files,
        watched_env=tuple(watched),
        may_pause=inspection.may_pause(),
        open_runs=open_runs,
        is_checked=bool(settings.checks),
        is_profiled=bool(settings.profile),
    )
    submission = replace(submission, task=task, watched_env=watched)
    return submission if diff is None else _for_kept_ranks(submission, diff)


def _for_kept_ranks(submission: Submission, diff: NamespaceDiff) -> Submission:
    """Add what kept ranks need: earlier cells' source for tracebacks, and the notebook's current folder and path."""
    mirror, cwd = diff.mirror, working_folder()
    mirror.labels.update(submission.labels)
    mirror.texts.update(submission.texts)
    has_moved, mirror.cwd = mirror.shares_files and cwd != mirror.cwd, cwd
    mirror.may_pause = mirror.may_pause or submission.task.may_pause  # An earlier cell's breakpoint may be hit.
    task = replace(submission.task, search_path=search_path(), cwd=cwd if has_moved else "", may_pause=mirror.may_pause)
    sent = _describe_sent(submission, diff)
    return replace(submission, task=task, labels=mirror.labels, texts=mirror.texts, diff=diff, sent=sent)


def _describe_sent(submission: Submission, diff: NamespaceDiff) -> str:
    """List for the user the variables and edits that a task sends to kept ranks, large ones first."""
    namespace = diff.mirror.notebook.namespace
    listed = [
        name + f" ({format_size(size)})" * (size >= _SIZE_WORTH_SHOWING)
        for name, size in sorted(submission.sizes.items(), key=lambda item: -(item[1] // _SIZE_WORTH_SHOWING))
        if not isinstance(namespace[name], types.ModuleType)
    ]
    listed += dict.fromkeys(
        f"{name}'s {part.name if part.kind != 'mode' else 'train mode' if value else 'eval mode'}"
        for name, edits in diff.edits.items()
        for part, value in edits.items()
    )
    more = f" and {len(listed) - _MAX_NAMES_LISTED:,} more" if len(listed) > _MAX_NAMES_LISTED else ""
    return ", ".join(listed[:_MAX_NAMES_LISTED]) + more


def _read_script(path: str) -> tuple[str, list[types.CodeType]]:
    try:
        with tokenize.open(path) as file:
            source = file.read()
        return source, [compile_quietly(source, path)]
    except OSError as error:
        raise LaunchError(f"Cannot read the script {path}: {error.strerror}. Give the path of a Python file.") from None
    except SyntaxError as error:
        place = f"{path}, line {error.lineno}" if error.lineno else path
        raise LaunchError(
            f"{place}: {type(error).__name__}: {error.msg}\n    {(error.text or '').strip():.200}"
        ) from None
    except ValueError as error:
        raise LaunchError(f"{path} is not Python source ({error}). Save it as UTF-8.") from None


def _from_capture(
    task: Task, file: OutgoingFile, capture: Capture, cell_source: dict[str, tuple[str, str]], notices: list[str]
) -> Submission:
    sources = {**capture.manifest.sources, **cell_source}
    labels = {filename: label for filename, (_, label) in sources.items() if label}
    texts = {filename: text for filename, (text, _) in sources.items()}
    context, unsent = Context(originals=capture.originals), capture.unsent_names() if cell_source else frozenset()
    return Submission(task, file, context, labels, texts, capture.sizes, unsent, [*notices, *capture.notices])


def module_fields(modules: set[str]) -> dict[str, Any]:
    """Return the `Task` fields that list the packages which a job imports, and the paths of those not installed."""
    packages = sorted({name.partition(".")[0] for name in modules if name} - {"__main__"})
    files = {name: imports.file_of(sys.modules.get(name)) for name in packages}
    own = {name: os.path.abspath(file) for name, file in files.items() if file and not imports.is_installed(file)}
    return {"modules": tuple(packages), "module_files": own}


def _differs_on_ranks(name: str, value: object, plan: Plan) -> bool:
    """Whether the notebook's value for `rank`, `device` or the like differs from what some rank will set it to."""
    if inspect.isfunction(value) and imports.is_installed(value.__code__.co_filename):
        return False  # Not the user's: `from pyspark.sql.functions import *` brings a `rank`.
    if name == "strategy":
        return True
    if name == "device":
        # A plain "cuda" means the current device, which is the rank's.
        return str(value) != ("cuda" if plan.gpus_per_node else "cpu")
    count = {"rank": plan.world_size, "local_rank": plan.ranks_per_node}.get(name)
    on_ranks = {plan.world_size} if count is None else set(range(count))
    return not isinstance(value, int) or on_ranks != {value}
