"""Pickles the notebook's values that a job needs, following its functions to the globals that they read."""

from __future__ import annotations

import builtins
import re
import sys
import types
from collections import deque
from collections.abc import Collection
from typing import Any

import cloudpickle

from ..errors import LaunchError
from ..runtime.pickling import compiled, payload, tensors, unpicklable
from ..runtime.pickling.manifest import MANIFEST, Manifest
from ..runtime.rank.kept import training_state
from ..runtime.rank.output import display
from ..runtime.rank.parquet.parquet_data import ParquetData
from ..runtime.system import imports, process_settings, reporting
from ..runtime.system.sizes import format_size
from ..runtime.torch_internals import core
from . import open_trackers
from .bytecode import references, with_nested
from .namespace_diff import NamespaceDiff
from .notebook import Notebook, excerpt

_SPARK_CLASSES = {"SparkSession", "SparkContext", "DataFrame", "RDD"}
# Globals of these types go inside the function that reads them, because unpickling may call it, as it does `__hash__`.
_INLINED_TYPES = (types.ModuleType, types.FunctionType, type, int, float, type(None))
_MAX_INLINED_STRING = 1000
_MAX_NESTING = 20  # Pickling recurses, so the rest of a longer call chain is sent as separate variables.
_OPTUNA_NOTICE = (
    "Each rank gets a copy of the Optuna trial or study, so ranks suggest different values, and the notebook's study "
    "may hear of none. Suggest and report in the notebook, and pass only the values."
)
_QUEUE_NOTICE = (
    "Each rank gets a copy of `{name}`, which is not connected to the notebook's. "
    "Use report, --gather or job.cancel() in its place."
)
_KERNEL_CLASS = ("ipykernel.kernelbase", "Kernel")
_QUEUE_AND_EVENT = (("queue", "Queue"), ("threading", "Event"))


class Capture(payload.Writer):
    """Writes a job's payload: notebook variables by name, and the globals that their functions read.

    `provided` are names that each rank sets itself, so they are not sent. `limit` is the largest size of one variable.
    For kept ranks, `diff` decides which variables they already have.
    """

    proxies_trackers = True  # Send trackers as proxies, whose calls come back to this kernel.

    def __init__(
        self,
        file: payload.Sink,
        notebook: Notebook,
        provided: Collection[str],
        limit: int,
        shares_files: bool,
        diff: NamespaceDiff | None = None,
    ) -> None:
        super().__init__(file, payload.Context(notebook.namespace, shares_files=shares_files))
        self.sizes: dict[str, int] = {}
        self.hidden: list[str] = []  # Provided names that would otherwise have been sent.
        self.notices: dict[str, None] = {}
        self.modules: set[str] = set()
        self.pickled_modules: set[str] = set()  # Those of them that loading the payload imports.
        self.table_urls: list[str] = []  # Of each `ParquetData`.
        self.codes: list[types.CodeType] = []
        self.manifest = Manifest()
        self.originals: list[Any] = []  # Classes and functions sent by value. Results refer to them by index.
        self._notebook = notebook
        self._provided = provided
        self._diff = diff
        self._displays = notebook.platform_displays()
        self._limit = limit
        self._pending: deque[str] = deque()
        self._rebound: Collection[str] = ()
        # Each name that the task reads, paired with the names that it has assigned before that read.
        self._reads: list[tuple[str, frozenset[str]]] = []
        self._seen_reads: set[tuple[str, frozenset[str]]] = set()  # The same pairs, for fast look-up.
        self._sent_modules: list[types.ModuleType] = []
        self._depths: dict[int, int] = {}  # By id, how deeply a function or class is nested in others' pickles.

    def add_name(self, name: str, rebound: Collection[str] = ()) -> None:
        """Send a notebook variable, unless it does not exist or the ranks do not need it.

        `rebound` are the names that the cell assigns before it first uses this one, which therefore need not be sent.
        """
        self._rebound = rebound
        if self._is_needed(name):
            self._pending.append(name)
        self._add_pending()

    def add_value(self, name: str, value: object, shown_as: str) -> None:
        self._add_or_refuse(name, value, shown_as)
        self._add_pending()

    def add_reads_of_earlier_code(self, surely_bound: Collection[str] = ()) -> None:
        """Send changed variables that this task may read through functions that kept ranks got from earlier cells."""
        if (diff := self._diff) is None:
            return
        for name, rebound in self._reads:  # `add_name` appends to this list during the loop.
            for read in diff.names_reached_through(name):
                self.add_name(read, rebound)
        diff.is_read_certain = False
        for name in diff.names_possibly_read([name for name, _ in self._reads]):
            # A model that the cell creates again need not be sent.
            if not (name in surely_bound and training_state.objects_in(self._notebook.namespace.get(name))):
                self.add_name(name)

    @property
    def names_read(self) -> set[str]:
        """The globals that the code added so far may read, before it has set them."""
        return {name for name, _ in self._reads}

    def unsent_names(self) -> frozenset[str]:
        return frozenset(self._notebook.namespace.keys() - self.sizes.keys())

    def _is_needed(self, name: str) -> bool:
        """Record that the task reads `name`, and return whether it has to be sent."""
        if name in self._rebound:
            return False
        if (read := (name, frozenset(self._rebound))) not in self._seen_reads:
            self._seen_reads.add(read)
            self._reads.append(read)
        if not self._notebook.has(name):
            return False
        if name in self._provided and name not in self.hidden:
            self.hidden.append(name)
        return name not in self._provided and (self._diff is None or self._diff.is_needed(name))

    def _add_pending(self) -> None:
        while self._pending:
            if (name := self._pending.popleft()) not in self.sizes:
                if self._diff is not None:
                    self.refer_to(self._diff.send(name))
                self.sizes[name] = self._add_or_refuse(name, self._notebook.namespace[name], name)

    def _add_or_refuse(self, name: str, value: object, shown_as: str) -> int:
        if any(imports.is_a(value, *kind) for kind in _QUEUE_AND_EVENT):
            self.notices[_QUEUE_NOTICE.format(name=shown_as)] = None
        try:
            return self.add(name, value, self._limit)
        except payload.TooLarge:
            raise LaunchError(
                f"`{shown_as}` is over the limit of {format_size(self._limit)} for one variable. Load it from a "
                "file on the ranks, or raise TorchDistribute.max_variable_bytes."
            ) from None
        except payload.Unsendable as error:
            problem = unpicklable.explain(shown_as, value, error)
            remedy = _remedy(error, problem, shown_as)
            raise LaunchError(f"Cannot send `{shown_as}` to the ranks: {problem}. {remedy}") from None

    def reducer_override(self, item: Any) -> Any:
        """Pickle's hook: replace objects that only work in the kernel, and record the modules and code sent."""
        if plain := tensors.reduce_plain(item, self._ledger):
            return plain
        kind = type(item)
        if (ours := self._displays.get(id(item))) is not None:
            return getattr, (display, ours.__name__)
        if self.proxies_trackers and (stand_in := open_trackers.reduce(item)):
            return stand_in
        if kind is types.MethodType and item.__name__ == "getpass" and imports.is_a(item.__self__, *_KERNEL_CLASS):
            return getattr, (sys.modules["getpass"], "getpass")
        if kind.__name__ in _SPARK_CLASSES and re.match(r"pyspark\.(sql|core|context|rdd)", kind.__module__):
            raise payload.Unsendable(item, "it only works on the Spark driver")
        if issubclass(kind, types.ModuleType) and item is not display:
            self.modules.add(item.__name__)
            self._sent_modules.append(item)
        if imports.is_a(item, "torch", "Tensor") and core.has_backward_hooks(item):
            self.notices["Hooks from `register_hook` are not sent with a tensor. Register them in this cell."] = None
        if issubclass(kind, ParquetData):
            self.table_urls.append(item.__getstate__()["location"])
        if kind.__module__.startswith("optuna.") and kind.__name__ in ("Trial", "Study"):
            self.notices[_OPTUNA_NOTICE] = None
        if not payload.is_definition(item):
            return super().reducer_override(item)
        if (item.__module__, item.__name__) == ("IPython.core.display_functions", "display"):
            return getattr, (builtins, "display")  # Executors may have no IPython.
        if (item.__module__, item.__name__) == ("IPython.core.display_functions", "clear_output"):
            return getattr, (display, "clear_output")
        if item.__name__ == "set_trace" and item.__module__.startswith("IPython."):  # ipykernel puts it in pdb.
            return getattr, (sys.modules["pdb"], "set_trace")
        if self._diff and isinstance(item, type) and (theirs := self._diff.reference_to_ranks_class(item)):
            return theirs
        reduced = super().reducer_override(item)
        if reduced is NotImplemented:
            self.modules.add(item.__module__)
        elif kind is not types.FunctionType:
            self.manifest.originals.append(item)
            self._depths.update(dict.fromkeys(map(id, vars(item).values()), self._depths.get(id(item), 0)))
        elif len(reduced) > 2:
            self._record_function(item, globals_sent=reduced[2][1]["__globals__"])
        elif not compiled.is_compiled(item):
            self.manifest.originals.append(item)
        return reduced

    def _record_function(self, function: types.FunctionType, globals_sent: dict[str, Any]) -> None:
        """Record a function that is sent by value, and queue the notebook globals that it reads."""
        self.codes.append(function.__code__)
        # Training may change a closure's variables, so a closure returns as a copy and not as the original.
        if function.__closure__ is None or self._is_bound_by_name(function):
            self.manifest.originals.append(function)
        if function.__globals__ is self._notebook.namespace:
            globals_sent.clear()
            depth = self._depths.get(id(function), 0)
            for name in filter(self._is_needed, sorted(references(function.__code__).reads)):
                self._pending.append(name)
                value = function.__globals__[name]
                if payload.is_definition(value) and self._depths.setdefault(id(value), depth + 1) > _MAX_NESTING:
                    del self._depths[id(value)]  # It is sent as a variable of its own, at depth 0.
                elif isinstance(value, _INLINED_TYPES) or (type(value) is str and len(value) < _MAX_INLINED_STRING):
                    globals_sent[name] = value

    def _is_bound_by_name(self, definition: Any) -> bool:
        """Whether the qualified name of a function or class still leads to it in the notebook's namespace."""
        first, *rest = definition.__qualname__.split(".")
        found = self._notebook.namespace.get(first)
        for part in rest:
            found = getattr(found, part, None)
        return found is definition and definition.__module__ == "__main__"

    def close(self, cell: types.CodeType | None) -> None:
        """Finish the payload by writing its manifest. `cell` is the compiled cell, if the task is one."""
        manifest, notebook = self.manifest, self._notebook
        mirror = self._diff.mirror if self._diff else None
        first_lines, self.originals = (mirror.first_lines, mirror.originals) if mirror else ({}, [])
        for code in self.codes:
            first_lines.setdefault(code.co_filename, set()).add(code.co_firstlineno)
        for filename in {code.co_filename for code in self.codes}:
            if not imports.is_installed(filename) and (text := excerpt(filename, first_lines[filename])):
                manifest.sources[filename] = (text, notebook.label(filename))
        numbers = {id(original): number for number, original in enumerate(self.originals)}
        for original in manifest.originals:
            manifest.numbers.append(numbers.setdefault(id(original), len(numbers)))
            self.originals += [original] * (len(numbers) - len(self.originals))
            # A class keeps its name even if it has since been redefined: `torch.save` looks classes up by name.
            is_top_level_class = isinstance(original, type) and original.__qualname__.isidentifier()
            is_named = (is_top_level_class and original.__module__ == "__main__") or self._is_bound_by_name(original)
            name = original.__qualname__ if is_named else ""
            manifest.qualified_names.append(name)
            if isinstance(original, type) and name.isidentifier() and (text := notebook.class_source(original)):
                manifest.class_sources[name] = text
        codes = [*self.codes, *filter(None, [cell])]
        manifest.submodules = _submodules_used(self._sent_modules, codes)
        self.pickled_modules = set(filter(_is_imported_by_name, self.modules))
        self.modules.update(manifest.submodules, *(references(code).imports for code in codes))
        self._record_process_state()
        if self._diff is not None:
            self._diff.check()
            manifest.replaced = self._diff.replaced
            manifest.edits, manifest.changed_in_place = self._diff.edits, self._diff.changed_in_place
            self.notices.update(dict.fromkeys(self._diff.notices))
            self._diff.record_code(cell, self.codes, manifest.qualified_names)
        self._add_or_refuse(MANIFEST, manifest, "the notebook's classes")
        self.finish()

    def _record_process_state(self) -> None:
        self.manifest.loggers = reporting.read_loggers(self._shares_files)
        self.manifest.warning_filters = reporting.read_warning_filters()
        for name, value in process_settings.read_changed().items():
            try:
                self.manifest.settings[name] = cloudpickle.dumps(value)
            except Exception as error:  # A setting can hold a user's function, which can refer to anything.
                self.notices[f"The ranks do not get {name} ({error}). Set that in the cell."] = None


def _is_imported_by_name(name: str | None) -> bool:
    """Whether a rank must find this module, which is not sent by value, nor made by the import of another."""
    if not (name and imports.file_of(module := sys.modules.get(name))):
        return False
    is_by_value = any(f"{name}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value())
    return getattr(vars(module).get("__spec__"), "name", None) == name and not is_by_value


def _submodules_used(modules: list[types.ModuleType], codes: list[types.CodeType]) -> list[str]:
    """List the loaded submodules that this code reaches as attributes.

    After `import xml.etree.ElementTree` the variable is just `xml`, but ranks must import the submodules too.
    """
    attributes = {name for code in with_nested(codes) for name in code.co_names}
    found = list(dict.fromkeys(module.__name__ for module in modules))
    roots = len(found)
    for parent in found:
        for attribute in sorted(attributes):
            if imports.file_of(sys.modules.get(name := f"{parent}.{attribute}")) and name not in found:
                found.append(name)
    return found[roots:]


def _remedy(error: payload.Unsendable, problem: str, name: str) -> str:
    if "torch.compile" in str(error):
        return "Define it without the decorator, and call torch.compile on it in the code that the ranks run."
    is_spark_ml_stage = "._java_obj" in problem  # Its culprit is the socket to the JVM.
    if not (is_spark_ml_stage or type(error.culprit).__module__.startswith("pyspark.")):
        return "Create it in the code that the ranks run, or remove it from what that code uses."
    if type(error.culprit).__name__ == "DataFrame":
        return (
            f"To give each rank its share of the rows, add --data {name} (in Python, data={{{name!r}: {name}}}). To "
            f"write a new table of that name, add --out-table {name}."
        )
    return "Do the Spark work in an ordinary cell, and use its plain result here."
