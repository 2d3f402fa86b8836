"""Decides which notebook variables one task sends to kept ranks, and refuses to overwrite what they have trained."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..errors import LaunchError
from ..runtime.pickling.manifest import Part
from ..runtime.protocol.control import Holdings
from ..runtime.rank.kept import training_state
from ..runtime.rank.kept.code_holders import is_plain_function
from ..runtime.rank.script.notebook_objects import own_object
from ..runtime.system.imports import is_a
from . import definitions, fingerprint, model_edits
from .bytecode import references
from .fingerprint import Fingerprint
from .function_reads import FunctionReads, functions_in
from .mirror import Baseline, Mirror

_NEVER_SHARED = (ModuleType, int, float, complex, str, bytes, type(None))


@dataclass(eq=False)
class _RankReference:
    """A reference that a rank unpickles as its own variable `name`, or as the layer or tensor at `path` in it."""

    name: str
    path: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return own_object, (self.name, self.path)


class Expected(NamedTuple):
    """A name that a task relies on, and that an earlier one, which has not ended, is to give the ranks."""

    task: str
    name: str
    needs_loading: bool  # The ranks lack it if that task's variables never arrive,
    needs_binding: bool  # or if they do, and its code does not bind the name.


class Outline(NamedTuple):
    """What a detached process needs of a `NamespaceDiff`, so that queued tasks are checked without the kernel."""

    task: str
    surely_binds: list[str]
    missing: list[str]
    expected: list[Expected]


class NamespaceDiff:
    """The variables that one task sends to kept ranks, and those that it expects them to have already.

    `Capture` fills it in while it pickles. `commit` applies it to the `Mirror` when the task is queued, and `settle`
    corrects that when the task ends. `forced` are the names given to `--in`, which are always sent.
    """

    def __init__(self, mirror: Mirror, forced: Collection[str] = ()) -> None:
        self.mirror = mirror
        mirror.match_inherited()
        self.edits: dict[str, dict[Part, Any]] = {}  # Changes to apply in place to the ranks' objects.
        self.changed_in_place: list[str] = []  # Sent again because the notebook mutated them.
        self.notices: list[str] = []
        self.is_read_certain = True  # False while adding names that only some earlier function might read.
        self.replaced: list[str] = []  # Variables that are sent whole.
        self._forced = forced
        self._conflicts: dict[str, None] = {}  # Changed by both the notebook and the ranks.
        self._withheld: dict[str, None] = {}  # Changed, but not sent: the ranks have trained theirs.
        self._holds_parts_of: dict[tuple[str, str], None] = {}
        self._reads: dict[str, set[str]] = {}
        self._namespace = mirror.notebook.namespace
        self._fingerprints: dict[str, tuple[Fingerprint, set[int]]] = {}
        self._relied_on: dict[str, Baseline] = {}  # Not sent, because the ranks have them or will have.
        self._sent: dict[str, Baseline] = {}
        self._written: dict[str, Baseline] = {}  # Names that the task's code may bind on the ranks.
        self._previous: dict[str, Baseline | None] = {}  # The baselines that `commit` replaced.
        self._binds: Collection[str] = ()
        self._surely_binds: Collection[str] = ()
        self._codes: list[CodeType] = []
        self._definitions: list[str] = []
        self._function_reads = FunctionReads()
        self._facts: set[Hashable] = set()
        self._key = secrets.token_hex(8)

    def is_news(self, fact: Hashable) -> bool:
        """Whether no earlier task on these ranks has met this fact, such as the text of a notice that stays true."""
        self._facts.add(fact)
        return fact not in self.mirror.known_facts

    def _fingerprint(self, name: str) -> tuple[Fingerprint, set[int]]:
        """Return a variable's fingerprint and the ids of the objects in it, computed once for each task."""
        if name not in self._fingerprints:
            self._fingerprints[name] = fingerprint.take(self._namespace[name], self.mirror.shares_files)
        return self._fingerprints[name]

    def is_needed(self, name: str) -> bool:
        """Whether to send a notebook variable that the task may read. Conflicts are recorded for `check`."""
        if self._is_current_on_ranks(name):
            return False
        if name in self._forced or name in self.replaced or not self._would_replace_training(name):
            return True
        baseline = self.mirror.baselines.get(name)
        if not self.is_read_certain:
            self._withheld[name] = None
        elif baseline and baseline.is_same_model_as(self._namespace[name]):
            self._conflicts[name] = None
        else:
            return True
        return False

    def _would_replace_training(self, name: str) -> bool:
        """Whether sending a variable would overwrite a model, optimizer or the like that the ranks have trained."""
        mirror, objects = self.mirror, training_state.objects_in(self._namespace[name])
        # A task that is still running may be training it.
        if not (name in mirror.trained or (objects and mirror.pending and name in mirror.names)):
            return False
        # An object that the ranks have under another name is sent as a reference, which replaces nothing.
        others = [other for other, baseline in mirror.baselines.copy().items() if other != name and baseline.is_copy]
        return not objects or not all(
            any(self._namespace.get(other) is each and self._is_current_on_ranks(other) for other in others)
            for each in objects
        )

    def _is_current_on_ranks(self, name: str) -> bool:
        """Whether the ranks' copy of a variable is up to date, or can be made so by the edits that this records."""
        baseline, value = self.mirror.baselines.get(name), self._namespace[name]
        if name in self._forced or baseline is None or not baseline.is_same_object(value):
            return False
        if isinstance(value, ModuleType) and not baseline.is_from_ranks:
            return False  # Sending a module costs only its name, and this code may need more submodules.
        now = self._fingerprint(name)[0]
        if now != baseline.fingerprint or baseline.edited:
            changed, predicted = model_edits.split_edits_from_forward_writes(value, baseline, now)
            has_new_attribute = baseline.edited - {part.name.rpartition(".")[2] for part, _ in now.parts}
            if now.digest != baseline.fingerprint.digest or has_new_attribute or (changed and not baseline.is_copy):
                return False
            if name in self.mirror.trained and model_edits.has_been_cast(value, baseline.fingerprint, now, changed):
                return False
            if any(part.kind == "tensor" for part in changed) and not predicted:
                self._warn_of_older_weights(name, baseline, now)
            # Edit in place: resending after `model.eval()` or a new learning rate would lose DDP and momentum.
            parts = fingerprint.parts_of(value)
            if changed:
                self.edits[name] = {
                    part: parts[part].detach() if part.kind == "tensor" else parts[part] for part in changed
                }
            if predicted and baseline.is_copy:
                self.notices.append(
                    f"The buffer `{predicted[0].name}` of the notebook's `{name}` has changed, as it does by "
                    f"predicting in train mode. The ranks keep their own. To send the notebook's, add --in {name}."
                )
            self._sent[name] = dataclasses.replace(baseline, fingerprint=now, edited=set())
        self._relied_on[name] = baseline
        return True

    def _warn_of_older_weights(self, name: str, baseline: Baseline, now: Fingerprint) -> None:
        """Add a notice if the last fetched weights replace newer ones, as after `deepcopy` or a save and a load."""
        weights = fingerprint.tensor_digests(now)
        is_as_fetched = baseline.is_fetched and weights == fingerprint.tensor_digests(baseline.fingerprint)
        if weights and is_as_fetched and name in self.mirror.trained:
            self.notices.append(
                f"The notebook's `{name}` was assigned or loaded with the weights that were last fetched, and these "
                "have replaced the ranks' newer ones. To experiment with a copy, give it another name."
            )

    def send(self, name: str) -> list[tuple[object, object]]:
        """Record that a variable is sent. Return the objects in it that the ranks have, each with a reference to it."""
        value, (now, inside) = self._namespace[name], self._fingerprint(name)
        earlier = self.mirror.baselines.get(name)
        if earlier and earlier.is_copy and earlier.is_same_object(value) and name not in self._forced:
            self.changed_in_place.append(name)
        if earlier and name not in self._forced:
            self._warn_of_older_weights(name, earlier, now)
        self._sent[name] = Baseline.of(value, now, is_copy=True)
        self._sent[name].portable_digest = definitions.portable_digest(value) if self.mirror.is_detached else ""
        self.replaced.append(name)
        self._reads[name] = _globals_read_by(value)
        if name in self._forced:
            inside = inside - {id(part) for part, _ in _shareable_parts(value)}
        shared: dict[int, tuple[object, object]] = {}
        for other, baseline in self.mirror.baselines.copy().items():
            is_model = is_a(self._namespace.get(other), "torch.nn", "Module")
            if other != name and (baseline.is_copy or is_model) and other in self._namespace:
                found = [(part, path) for part, path in _shareable_parts(self._namespace[other]) if id(part) in inside]
                if found and self._is_current_on_ranks(other) and baseline.is_copy:
                    shared.update({id(part): (part, _RankReference(other, path)) for part, path in found})
                elif found and is_model:
                    self._holds_parts_of[name, other] = None
        return list(shared.values())

    def check(self) -> None:
        """Raise if both sides have changed a variable. Add notices for variables held back or no longer shared."""
        if names := list(self._conflicts):
            shown, listed = "`" + "`, `".join(names) + "`", ",".join(names)
            raise LaunchError(
                f"Both the notebook and the ranks have changed {shown} since the last sync, and sending the "
                "notebook's would undo the ranks' training. Nothing was sent. To take the notebook's, add "
                f"--in {listed}. To take the ranks', run an empty cell on them with --out {listed}."
            )
        inherited = [(name, each.differs_from_ranks) for name, each in self._relied_on.items() if each.is_inherited]
        if names := [name for name, differs in inherited if differs or self.is_news(("inherited", name))]:
            self.notices.append(
                f"The ranks keep their own `{'`, `'.join(names)}` from before this kernel started. To send the "
                f"notebook's instead, add --in {','.join(names)}."
            )
        self.notices += [
            f"The notebook has changed `{name}`, but this cell does not name it, so the ranks keep the one that they "
            f"have trained. To send the notebook's, add --in {name}."
            for name in self._withheld
        ]
        self.notices += [
            f"`{name}` holds parts of the notebook's `{other}`, and the ranks have another `{other}`. Make "
            f"`{name}` on the ranks, or first bring theirs back with --out {other}."
            for name, other in self._holds_parts_of
            if other not in self.replaced
        ]

    def reference_to_ranks_class(self, kind: type) -> tuple[Any, ...] | None:
        """Reduce a class that the ranks defined to a reference. A copy would overwrite their methods with old ones."""
        name = kind.__qualname__
        is_theirs = (
            kind.__module__ == "__main__" and name in self.mirror.classes and self._namespace.get(name) is not kind
        )
        return (own_object, (name, None)) if is_theirs else None

    def names_reached_through(self, name: str) -> list[str]:
        """List the names that the ranks' `name` uses: a function's globals, or a wrapper's or optimizer's model."""
        if name in self.replaced:
            return []
        copies = [
            other
            for other in self.mirror.holds.get(name, ())
            if (baseline := self.mirror.baselines.get(other))
            and baseline.is_copy
            and baseline.is_same_object(self._namespace.get(other))
        ]
        return [*sorted(self.mirror.globals_read_by.get(name, ())), *copies]

    def names_possibly_read(self, reads: Iterable[str]) -> list[str]:
        """List the globals of the earlier functions on the ranks that any of `reads` could lead to."""
        return sorted(self.mirror.function_reads.reached_from(reads, self._may_hold_code))

    def _may_hold_code(self, name: str) -> bool:
        mirror = self.mirror
        if name in mirror.without_code and not mirror.pending and name not in self.replaced:
            return False
        is_simple = name in self._namespace and isinstance(self._namespace[name], _NEVER_SHARED)
        return name in mirror.names and not is_simple

    def record_code(self, cell: CodeType | None, functions: Collection[CodeType], named: Iterable[str]) -> None:
        """Record the cell's code, the code of the functions sent, and the names of the functions and classes sent."""
        self._codes = [*(functions_in(cell) if cell else ()), *functions]
        self._reads |= {code.co_name: set(references(code).reads) for code in (functions_in(cell) if cell else ())}
        self._definitions = [name for name in named if name.isidentifier()]
        reads, sent = self._function_reads, {name: self._namespace[name] for name in self.replaced if cell}
        plain = {name: each.__code__ for name, each in sent.items() if is_plain_function(each, name)}
        reads.add_sent(functions, list(plain.values()))
        reads.indirect.update(set(self._definitions) - plain.keys())
        for name in {*plain, *self.mirror.function_reads.by_name} & self._namespace.keys():
            if any(id(self._namespace[name]) in self._fingerprint(other)[1] for other in sent if other != name):
                reads.passed_on.add(name)

    def record_cell(self, cell: CodeType, source: str) -> None:
        self._function_reads.add_cell(cell, source)

    def record_binds(self, binds: Collection[str], surely: Collection[str]) -> None:
        """Record the names that the task may bind. Their values on the ranks will then be newer than the notebook's."""
        self._binds, self._surely_binds = {*binds}.union(*(references(code).writes for code in self._codes)), surely
        for name in filter(self.mirror.notebook.has, self._binds):
            value, earlier = self._namespace[name], self._sent.get(name) or self._relied_on.get(name)
            # After `model = DDP(model)`, the ranks' value still corresponds to the notebook's model.
            is_copy = bool(earlier and earlier.is_copy and is_a(value, "torch.nn", "Module"))
            self._written[name] = Baseline.of(value, self._fingerprint(name)[0], is_copy=is_copy, is_from_ranks=True)
            self._written[name].is_fetched = bool(is_copy and earlier and earlier.is_fetched)

    def commit(self, classes: Iterable[str]) -> None:
        """Update the mirror as if the task had succeeded, so that tasks queued after it can build on it."""
        mirror = self.mirror
        with mirror.lock:
            for name, baseline in {**self._sent, **self._written}.items():
                self._previous[name] = mirror.baselines.get(name)
                mirror.set(name, baseline)
            mirror.globals_read.update(self._definitions, *(references(code).reads for code in self._codes))
            mirror.globals_read_by.update(self._reads)
            mirror.function_reads.update(self._function_reads)
            mirror.classes.update(classes)
            mirror.known_facts.update(self._facts)
            mirror.names = mirror.names.union(self._sent, self._binds)
            mirror.pending.append(self)
        self._fingerprints.clear()

    def missing(self) -> list[str]:
        """List the names that this task needs, and that an earlier queued task failed to send or bind."""
        return sorted(name for name, baseline in self._relied_on.items() if baseline.is_void)

    @property
    def assumed_names(self) -> list[str]:
        """The names whose baselines `commit` has set, and which hold only if the task runs."""
        return list(self._previous)

    def outline(self) -> Outline:
        with self.mirror.lock:
            expected = [
                Expected(
                    earlier._key,
                    name,
                    needs_loading=_differs(earlier._previous[name], baseline),
                    needs_binding=_differs(earlier._sent.get(name, earlier._previous[name]), baseline),
                )
                for name, baseline in self._relied_on.items()
                for earlier in self.mirror.pending
                if (earlier._written.get(name) or earlier._sent.get(name)) is baseline
            ]
            return Outline(self._key, list(self._surely_binds), self.missing(), expected)

    def _outcome(self, holdings: Collection[Holdings], is_whole: bool) -> tuple[bool, set[str]]:
        """Return whether the task's variables arrived on every rank, and the names that its code has bound."""
        bound = set(self._surely_binds if is_whole else ()).union(*(each.rebound for each in holdings))
        return bool(holdings) and all(each.has_loaded for each in holdings), bound

    def settle(self, holdings: Collection[Holdings], *, is_whole: bool) -> None:
        """Correct the mirror from what the ranks report when the task ends.

        `holdings` is empty if the task never ran. `is_whole` says that it ran to its end on every rank.
        """
        mirror, (has_loaded, bound) = self.mirror, self._outcome(holdings, is_whole)
        with mirror.lock:
            mirror.pending.remove(self)
            for name, previous in self._previous.items():
                assumed = self._written.get(name) or self._sent[name]
                actual = assumed if name in bound else self._sent.get(name, previous) if has_loaded else previous
                if actual is not assumed:
                    assumed.is_void = _differs(actual, assumed)
                    if mirror.baselines.get(name) is assumed:
                        mirror.set(name, None if actual is None or actual.is_void else actual)
            if not holdings:
                return
            mirror.trained -= {*(self.replaced if has_loaded else ()), *bound}
            mirror.trained = mirror.trained.union(*(each.trained for each in holdings))
            mirror.holds = {name: others for each in holdings for name, others in each.holds.items()}
            mirror.without_code = set.intersection(*(set(each.without_code) for each in holdings))
            for name in self._written.keys() & {name for each in holdings for name in each.other_models}:
                self._written[name].is_copy = False
            for name in bound - self._previous.keys() - set(self._binds):  # Bound through `globals()`, say.
                if mirror.notebook.has(name):
                    mirror.set(name, mirror.baseline_of(self._namespace.get(name), is_copy=False))
            mirror.names = {name for each in holdings for name in each.names}.union(
                *({*each._sent, *each._binds} for each in mirror.pending)
            )
            for name in mirror.baselines.keys() - mirror.names:
                del mirror.baselines[name]
            mirror.trained &= mirror.names
            mirror.inherited = {name: mirror.inherited[name] for name in mirror.inherited.keys() & mirror.names - bound}


def _differs(actual: Baseline | None, assumed: Baseline) -> bool:
    return actual is None or actual.fingerprint != assumed.fingerprint


def _globals_read_by(value: object) -> set[str]:
    members = vars(value).values() if isinstance(value, type) else [value]
    functions = [each for each in members if isinstance(each, FunctionType) and each.__module__ == "__main__"]
    return set[str]().union(*(references(each.__code__).reads for each in functions))


def _shareable_parts(value: Any) -> Iterator[tuple[object, str | None]]:
    """Yield what another variable could share with this value: the value, or a model's layers and tensors by path."""
    if is_a(value, "torch.nn", "Module"):
        for listing in (value.named_modules, value.named_parameters, value.named_buffers):
            yield from ((part, path) for path, part in listing())
    elif not issubclass(type(value), _NEVER_SHARED):
        yield value, None
