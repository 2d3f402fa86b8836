"""The magics and their `%config` defaults. `%load_ext` imports only this, and the rest at the first job."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import traitlets
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand

from ..errors import JobCancelled, LaunchError
from ..job.interrupts import Interrupts
from ..job.storage import home
from ..paths import working_folder
from ..rank_range import parse_range
from ..runtime.system import log
from ..runtime.system.durations import parse_duration
from ..settings import OPTIONS, Option, Settings, plain_text
from ..versions.traitlets import AnyTrait
from . import options, plain_cells, sparkmagic, typing_aids

if TYPE_CHECKING:
    from ..handles.job import Job
    from .run import Prepared

_DEFAULTS = Settings()
TRAIT_NAMES = {"on_spark": "spark"}
LINE_MAGICS = (
    "torch_distribute",
    "torch_job",
    "torch_jobs",
    "torch_attach",
    "torch_cancel",
    "torch_ranks",
    "torch_doctor",
)


class _Duration(AnyTrait):
    """A setting in seconds that also takes "10m" and the like."""

    info_text = "a duration such as 90, '90s', '10m' or '1.5h'"

    def validate(self, owner: Any, value: Any) -> float:
        try:
            return parse_duration(value)
        except ValueError:
            self.error(owner, value)


class _Ranks(AnyTrait):
    """A number of ranks, or a range of them as text."""

    info_text = "a positive whole number, or a range in quotes such as '2:4'"

    def validate(self, owner: Any, value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            try:
                parse_range(value)
            except ValueError as error:
                raise traitlets.TraitError(str(error)) from None
            return value
        if hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        return value if isinstance(value, int) and value > 0 else self.error(owner, value)

    def from_string(self, s: str) -> Any:
        """Read a value from IPython's command line."""
        return int(s) if s.isdigit() else super().from_string(s)


def _trait_of(name: str, option: Option) -> Any:
    """Make the `%config` trait of a setting."""
    default = getattr(_DEFAULTS, name)
    common: dict[str, Any] = {"help": plain_text(option.text), "allow_none": default is None}
    trait: Any
    match option.kind:
        case "count" | "bytes":
            trait = traitlets.Int(default, min=option.least, **common)
        case "ranks":
            trait = _Ranks(default, **common)
        case "choice":
            trait = traitlets.Enum(option.choices, default, **common)
        case "env" | "paths" | "packages":
            trait = (traitlets.Dict if option.kind == "env" else traitlets.List)(traitlets.Unicode(), **common)
        case kind:
            trait = {"switch": traitlets.Bool, "duration": _Duration}.get(kind, traitlets.Unicode)(default, **common)
    return trait.tag(config=True)


def _with_help(magic: Callable[..., Any]) -> Callable[..., Any]:
    """Make a magic print its docstring for --help."""

    @functools.wraps(magic)
    def run_or_help(self: Any, line: str, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(options.HelpWanted):
            if line.strip() not in options.HELP_FLAGS:
                return magic(self, line, *args, **kwargs)
        return print(inspect.getdoc(run_or_help))

    return run_or_help


@magics_class
class TorchDistribute(Magics):
    """The magics, and their `%config` settings: each is the default of the option of the same name, or a limit."""

    locals().update({TRAIT_NAMES.get(name, name): _trait_of(name, option) for name, option in OPTIONS.items()})
    warm_on_load = traitlets.Bool(True, help="Start the warm process at %load_ext.").tag(config=True)

    warming: threading.Thread | None = None

    def settings(self, given: dict[str, Any]) -> Settings:
        """Combine the `%config` defaults with what a magic's line gave."""
        values = {name: getattr(self, TRAIT_NAMES.get(name, name)) for name in OPTIONS} | given
        values["env"] = {**self.env, **given.get("env", {})}
        values |= {name: (*getattr(self, name), *given.get(name, ())) for name in ("files", "pip")}
        try:
            return Settings(**values)
        except ValueError as error:
            raise LaunchError(str(error)) from None

    @no_var_expand
    @line_cell_magic
    @_with_help
    def torch_distribute(self, line: str, cell: str | None = None) -> None:
        with Interrupts() as interrupts:
            prepared = interrupts.allow(lambda: self._prepare(line, cell))
            if interrupts.count:
                if prepared is not None:
                    prepared.submission.payload.close()
                raise JobCancelled("Interrupted before the job had started.")
            if prepared is not None:
                from . import run

                run.launch(self.shell, prepared, interrupts)

    def _prepare(self, line: str, cell: str | None) -> Prepared | None:
        from . import run

        chosen = options.parse(line, self.shell.user_ns, cell=cell is not None)
        working_folder()  # Refused here for kept ranks too, which need no new placement.
        return run.prepare_job(self.shell, chosen, self.settings(chosen.settings), cell)

    torch_distribute.__doc__ = options.help_text()

    @line_magic
    @_with_help
    def torch_job(self, line: str) -> Job:
        """%torch_job [ID]

        Return the `Job` with this number, by default the newest. It displays as its live panel, or its record.

        Example:
            ```python
            %%torch_distribute -n 1
            print("Hello")
            ```
            ```python
            job = %torch_job
            job.logs()
            ```
            ```text
            '[rank 0] Hello...'
            ```
        """
        from . import job_magics

        return job_magics.find(line)

    @line_magic
    @_with_help
    def torch_jobs(self, line: str) -> None:
        """%torch_jobs [ID ...]

        List this kernel's jobs. Given their numbers, such as `3 4 7-9`, draw their metrics on shared charts.

        Example:
            ```python
            %%torch_distribute -n 1 --name baseline
            pass
            ```
            ```python
            %torch_jobs
            ```
            ```text
            ...baseline...
            ```
        """
        from . import job_magics

        job_magics.show(line)

    @no_var_expand
    @line_magic
    @_with_help
    def torch_attach(self, line: str) -> Job | None:
        """%torch_attach [NAME | ID | FOLDER]

        Return the `Job` of any of your kernels, and bind a detached job's results. With no argument, list the jobs.

        Example:
            ```python
            %%torch_distribute -n 2 --detach --background --name night --out answer
            answer = 42
            ```
            ```python
            job = %torch_attach night
            job.wait()
            answer
            ```
            ```text
            42
            ```
        """
        from . import job_magics

        return job_magics.attach(line, self.shell.user_ns)

    @line_magic
    @_with_help
    def torch_cancel(self, line: str) -> None:
        """%torch_cancel [ID | --all]

        Cancel the job with this number, by default the newest that is running.

        Example:
            ```python
            %%torch_distribute -n 2 --background --job job
            import time
            time.sleep(600)
            ```
            ```python
            %torch_cancel
            print("It was", job.wait())
            ```
            ```text
            It was cancelled
            ```
        """
        from . import job_magics

        job_magics.cancel(line)

    @line_magic
    @_with_help
    def torch_ranks(self, line: str) -> None:
        """%torch_ranks [stop NAME | stop --all]

        List the ranks that `--on` has kept, or end them.

        Example:
            ```python
            %%torch_distribute -n 2 --on mine
            kept = rank
            ```
            ```python
            %torch_ranks stop mine
            ```
            ```text
            ...mine...
            ```
        """
        from . import kept_magics

        kept_magics.run(line)

    @no_var_expand
    @line_magic
    @_with_help
    def torch_doctor(self, line: str) -> None:
        """%torch_doctor [options]

        Check the machine or cluster that the options select. `%torch_distribute --help` lists the options.

        Example:
            ```python
            %torch_doctor -n 2 --cpu
            ```
            ```text
            ok   place      2 ranks...
            ```
        """
        from .. import doctor

        chosen = options.parse_for_doctor(line, self.shell.user_ns)
        if sparkmagic.is_kernel_of(self.shell):
            print(sparkmagic.WARNING)
        doctor.run(self.settings(chosen.settings))


def load(shell: Any) -> None:
    if os.name != "posix":
        raise LaunchError("spark_torch_magic needs Linux or macOS. On Windows, run the kernel in WSL.")
    magics = TorchDistribute(shell)
    shell.register_magics(magics)
    typing_aids.install(shell)
    plain_cells.install(shell, lambda: magics.settings({}).checkpoint_policy if magics.checkpoint_dir else None)
    if sparkmagic.is_kernel_of(shell):
        print(sparkmagic.WARNING, file=sys.stderr)
    for line in home.unless_slow(_reminder):
        print(line)
    if magics.warm_on_load and not (magics.cold or magics.spark):
        # On a thread, since asking for the machine's GPUs can take a second.
        magics.warming = threading.Thread(target=_warm_up, args=(magics,), name="warm up", daemon=True)
        magics.warming.start()


def _reminder() -> list[str]:
    """Say what is detached. Most users have nothing, and need not wait for the imports that saying it takes."""
    kernels = home.current().kernels()
    if not any((each / home.PROCESS_FILE).exists() for each in kernels):
        return []
    from ..view import listing

    return listing.reminder()


def _warm_up(magics: TorchDistribute) -> None:
    from ..placement.local import LocalPlacement

    # The first job meets the same problem, and reports it.
    with log.ignoring(LaunchError, OSError, doing="warming up"):
        LocalPlacement(magics.settings({})).warm_up()


def unload(shell: Any) -> None:
    typing_aids.uninstall(shell)
    plain_cells.uninstall(shell)
    manager = shell.magics_manager
    for name in LINE_MAGICS:
        manager.magics["line"].pop(name, None)
    manager.magics["cell"].pop("torch_distribute", None)
    if (magics := manager.registry.pop(TorchDistribute.__name__, None)) in shell.configurables:
        shell.configurables.remove(magics)
    if magics is not None and magics.warming is not None:
        magics.warming.join()
    package = __name__.partition(".")[0]
    if view := sys.modules.get(f"{package}.view"):
        view.uninstall()
    if pool := sys.modules.get(f"{package}.runtime.owner.kernel_pool"):
        pool.stop_warm_processes()
    if cache := sys.modules.get(f"{package}.placement.cache.segments"):
        cache.drop_all()
