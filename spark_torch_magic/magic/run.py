"""One use of `%%torch_distribute` or `%torch_distribute`, from parsed options to bound names."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple

from .. import view
from ..cell import prepare, sweep_plan
from ..cell.namespace_diff import NamespaceDiff
from ..cell.notebook import Notebook
from ..cell.output_names import suggest
from ..cell.save import save_script
from ..cell.submission import Submission
from ..errors import LaunchError
from ..handles.lookup import handle_of
from ..job import registry
from ..job.interrupts import Interrupts, plain_interrupt
from ..job.kept_ranks import KeptRanks
from ..job.remote import detaching
from ..job.runner.control import JobControl
from ..job.scheduler import scheduler
from ..placement.choice import place
from ..placement.gang import Placement
from ..placement.planning import describe
from ..placement.spark import session
from ..rank_range import RankRange
from ..runtime.system import disk
from ..runtime.system.sizes import format_size
from ..settings import Settings
from ..view import sweep_text
from ..view.formatting import ranges
from . import binding, on_option, sparkmagic
from .options import Options


class Prepared(NamedTuple):
    """A job that is ready to launch."""

    options: Options
    submission: Submission
    placement: Placement
    settings: Settings


class _Origin(NamedTuple):
    """The run of a cell that started a job."""

    cell: str  # Its id, which outlasts edits. Where the front end sends none, its text.
    run: int


_origins: weakref.WeakKeyDictionary[JobControl, _Origin] = weakref.WeakKeyDictionary()


def prepare_job(shell: Any, options: Options, settings: Settings, cell: str | None) -> Prepared | None:
    """Do all that comes before the launch, which an interrupt may cut short. A dry run ends here, with None."""
    if cell is None and options.save_script:
        raise LaunchError("--save-script is for cells: a script that is run by its path is saved already.")
    if options.data and options.save_script:
        raise LaunchError("--save-script cannot be used with --data: plain torchrun has no Spark to read from.")
    if options.out_table and options.save_script:
        raise LaunchError("--save-script cannot be used with --out-table: plain torchrun has no notebook to finish it.")
    in_sparkmagic = sparkmagic.is_kernel_of(shell)
    if in_sparkmagic and (settings.on_spark or options.data or options.out_table) and session.active() is None:
        raise LaunchError(sparkmagic.WARNING)
    for name in options.data:
        if name not in shell.user_ns:
            raise LaunchError(f"--data {name}: the notebook has no such name.{suggest(name, shell.user_ns)}")
    frames = {name: shell.user_ns[name] for name in options.data}
    settings = dataclasses.replace(settings, data=frames, out_table=options.out_table)
    notebook = Notebook(shell)
    sweep = _read_sweep(options, settings, shell.user_ns)
    placement: Placement
    if options.on is None:
        placement, notices = place(settings), list[str]()
    else:
        placement, settings, notices = on_option.ranks_for(options, settings, notebook)
    sweep = sweep and sweep.placed(placement)
    diff = NamespaceDiff(placement.mirror, options.inputs) if isinstance(placement, KeptRanks) else None
    wanted = prepare.Names(options.out, options.gather, options.inputs, tuple(settings.data))
    plan = placement.plan
    if cell is None:
        submission = prepare.from_file(
            options.script or "", options.script_args, notebook, wanted, plan, settings, diff
        )
    else:
        is_saved = bool(options.save_script)
        measure_only = options.dry_run and not is_saved
        submission = disk.with_room(
            lambda: prepare.from_cell(
                cell,
                notebook,
                wanted,
                plan,
                settings,
                is_saved=is_saved,
                measure_only=measure_only,
                diff=diff,
                sweep=sweep,
            )
        )
    submission.notices[:0] = filter(diff.is_news, notices) if diff else notices
    if diff is not None and "files" in options.settings:
        submission = dataclasses.replace(submission, task=dataclasses.replace(submission.task, brings_files=True))
    if in_sparkmagic:
        submission.notices.extend(sparkmagic.unshown_warnings)
    if options.save_script:
        folder = save_script(submission, options.save_script)
        submission.notices.append(f"Saved as {folder / 'train.py'}.")
    if options.dry_run:
        submission.payload.close()
        if settings.detach:
            detaching.check(placement, settings)
        if not (isinstance(placement, KeptRanks) and placement.has_started):
            scheduler.choose_gpus(placement)
        print(_dry_run_report(submission, placement, settings))
        return None
    return Prepared(options, submission, placement, settings)


def _read_sweep(options: Options, settings: Settings, namespace: dict[str, Any]) -> sweep_plan.SweepPlan | None:
    if options.sweep is None:
        return None
    for flag, name in {"--sweep": options.sweep, "--study": options.study}.items():
        if name is not None and name not in namespace:
            raise LaunchError(f"{flag} {name}: the notebook has no such name.{suggest(name, namespace)}")
    if (options.out or options.gather) and not (settings.minimize or settings.maximize):
        raise LaunchError(
            "A sweep binds its best trial's values. Name a reported metric with --minimize or --maximize."
        )
    space, study = namespace[options.sweep], options.study and namespace[options.study]
    return sweep_plan.read(
        space, settings, trials=options.trials, parallel=options.parallel, prune=options.prune, study=study
    )


def launch(shell: Any, prepared: Prepared, interrupts: Interrupts) -> None:
    options, submission, placement, settings = prepared
    namespace = shell.user_ns

    def bind_job(runner: JobControl) -> None:
        view.prepare_for(runner, in_background=options.background)
        if options.job:
            namespace[options.job] = handle_of(runner)

    bind_results = binding.binder(namespace, submission.task, options.out_table, submission.diff)
    origin = _origin(shell, submission)
    submission.notices.extend(_still_running(origin))
    runner = registry.start(submission, placement, settings, bind_job, bind_results)
    job, _origins[runner] = handle_of(runner), origin
    if options.background and not interrupts.count:
        view.watch_in_background(runner, settings.display)
        if not interrupts.count:
            return
        runner.interrupt("")
    else:
        view.watch(runner, settings.display, interrupts)
    job.result()
    if interrupts.count:
        raise plain_interrupt(f"Job {job.id} had finished already, so its names are bound.")  # Run All must stop.


def _origin(shell: Any, submission: Submission) -> _Origin:
    request = getattr(shell, "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    return _Origin(cell or submission.task.script, shell.execution_count)


def _still_running(origin: _Origin) -> list[str]:
    """Return a notice if running this cell again has taken away the panels of jobs that go on."""
    earlier = [(job.record.id, _origins.get(job)) for job in registry.running() if not job.record.done]
    ids = [number for number, other in earlier if other and other.cell == origin.cell and other.run != origin.run]
    if not ids:
        return []
    jobs = f"Jobs {ranges(ids)} from this cell still run" if ids[1:] else f"Job {ids[0]} from this cell still runs"
    return [f"{jobs}. `%torch_job {ids[0]}` shows job {ids[0]}, and `%torch_cancel {ids[0]}` ends it."]


def _dry_run_report(submission: Submission, placement: Placement, settings: Settings) -> str:
    task, width = submission.task, max(map(len, submission.sizes), default=0)
    lines = [f"Plan: {describe(placement.plan)}", *placement.notices, *submission.notices]
    if isinstance(wanted_ranks := settings.num_processes, RankRange) and not submission.diff:
        lines.append(f"Each attempt takes as many ranks as there is room for then, within {wanted_ranks}.")
    if submission.sweep:
        lines += sweep_text.plan(submission.sweep)
    if settings.env:
        lines.append(f"Environment: {', '.join(settings.env)}")
    if task.pip:
        from ..placement.packages import gathering  # Most jobs need not wait for this import.

        named = ", ".join(gathering.asked_for(task.pip, task.modules)) or "none"
        lines.append(f"Packages to send with their dependencies, unless executors have them: {named}")
    if task.kind == "cell":
        lines.append("To send:" if submission.sizes else "To send: nothing")
        lines += [f"  {name:<{width}}  {format_size(size):>10}" for name, size in submission.sizes.items()]
        if reused := submission.payload.reused:
            where = ", where executors still have it" * placement.plan.on_spark
            lines.append(f"To reuse from an earlier job{where}: {format_size(reused)} of that")
    if settings.data:
        lines.append(f"To shard: {', '.join(settings.data)}")
    if wanted := [*task.out, *task.gather]:
        lines.append(f"To bring back: {', '.join(wanted)}")
    lines += [f"To write: {name}, to {place or 'the notebook'}" for name, place in settings.out_table.items()]
    return "\n".join([*lines, "", f"{task.path or 'train.py'}:", task.script.rstrip()])
