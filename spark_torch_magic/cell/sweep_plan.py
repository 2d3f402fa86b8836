"""Reads a sweep's search space and options into a `SweepPlan`, and refuses those that cannot work."""

from __future__ import annotations

import collections
import dis
import functools
import importlib.util
import inspect
import keyword
import math
import numbers
import random
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from ..errors import LaunchError
from ..placement.choice import side_by_side
from ..placement.gang import Placement
from ..rank_range import RankRange
from ..runtime.protocol.messages import SweptObject
from ..runtime.system.imports import is_a
from ..settings import Settings

MOST_TRIALS = 100_000
_LONGEST_LABEL = 60
_PLAIN = (type(None), bool, int, float, str)
_FORMS = "Give a dict of lists, such as {'lr': [0.01, 0.1]}, a list of dicts, or a dict with Optuna distributions."

# A trial's values as its record has them: a number, a boolean, None or a short text as it is, and else a label.
Params = dict[str, Any]


@dataclass(frozen=True)
class SweepPlan:
    """Which trials a sweep runs, and how."""

    names: tuple[str, ...]
    common_names: frozenset[str]  # Those that every trial sets. In a list of dicts, some may lack one.
    total: int
    points: Sequence[Params]  # Each trial's values. Empty if Optuna samples them.
    choices: dict[str, list[Any]]  # Of each name that has no distribution.
    distributions: dict[str, Any]
    indices: dict[tuple[str, str], int]  # In `objects`, by name and the repr of the label.
    objects: Sequence[Any] = field(repr=False)  # The values that are not plain. They travel once, in the payload.
    parallel: int | None  # None leaves it to Spark's free slots.
    prunes: bool
    study: Any = field(repr=False)
    definitions: tuple[tuple[str, str, bool], ...] = ()  # `definitions.describe` of the payload's originals.
    digests: Sequence[str] = ()  # Of each of `objects`. This and the last are only for a sweep with checkpoints.

    @property
    def needs_optuna(self) -> bool:
        return self.prunes or self.study is not None or not self.points

    def placed(self, placement: Placement) -> SweepPlan:
        """Return this plan with the number of trials that run at once there."""
        return replace(self, parallel=side_by_side(placement, self.total, self.parallel))

    def for_ranks(self, params: Params) -> dict[str, Any]:
        """Return a trial's values for its `Task`."""
        found = {name: self.indices.get((name, repr(value))) for name, value in params.items()}
        return {name: params[name] if index is None else SweptObject(index) for name, index in found.items()}

    def for_user(self, params: Params) -> dict[str, Any]:
        """Return a trial's values as the search space has them."""
        return SweptObject.resolve(self.for_ranks(params), self.objects)

    def for_storing(self, params: Params) -> dict[str, Any]:
        """Return a trial's values with a hash in place of each label, which in another run may stand for another."""
        return SweptObject.resolve(self.for_ranks(params), [{"hash": each} for each in self.digests])

    def from_stored(self, stored: dict[str, Any]) -> Params:
        """Undo `for_storing`. A hash that no value has now stays as it is."""
        found = {
            name: self._labels_by_hash.get((name, each["hash"]), each)
            for name, each in stored.items()
            if type(each) is dict
        }
        return stored | found

    @functools.cached_property
    def _labels_by_hash(self) -> dict[tuple[str, str], Any]:
        labels = (
            (name, each, self.indices.get((name, repr(each)))) for name in self.choices for each in self.choices[name]
        )
        return {(name, self.digests[index]): label for name, label, index in labels if index is not None}

    def for_another_process(self) -> SweepPlan:
        return replace(self, objects=(), study=self.study and _ByValue(self.study))


class _ByValue:
    """Pickles an object with cloudpickle, since a study's sampler may be of a class of the notebook's."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._value),)


def read(
    space: Any, settings: Settings, *, trials: int | None, parallel: int | None, prune: bool, study: Any
) -> SweepPlan:
    """Check a search space with its options, and list its trials. Raises LaunchError."""
    for option, count in {"trials": trials, "parallel": parallel}.items():
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise LaunchError(f"{option} must be a positive whole number, not {count!r:.40}.")
    labels, distributions = _Labels(), dict[str, Any]()
    if isinstance(space, Mapping) and space:
        _check_names(space, settings)
        # A categorical distribution's choices may be any objects, so they are treated as a list's are.
        lists = {name: each.choices if _is_distribution(each, "Categorical") else each for name, each in space.items()}
        distributions = {name: each for name, each in lists.items() if _is_distribution(each)}
        choices = {name: labels.of(name, _listed(name, lists[name])) for name in space if name not in distributions}
        names, size = tuple(space), math.prod(map(len, choices.values()))
        common, point_at = frozenset(names), lambda index: _grid_point(choices, index)
        is_sampled = any(map(_is_distribution, space.values())) or (study is not None and trials is not None)
    elif isinstance(space, list | tuple) and any(space) and all(isinstance(each, Mapping) for each in space):
        _check_names(names := tuple(dict.fromkeys(name for each in space for name in each)), settings)
        choices = {name: labels.of(name, [each[name] for each in space if name in each]) for name in names}
        columns = {name: iter(values) for name, values in choices.items()}
        point_at = [{name: next(columns[name]) for name in names if name in each} for each in space].__getitem__
        size, is_sampled = len(space), False
        common = frozenset(name for name in names if len(choices[name]) == size)
    else:
        is_empty = isinstance(space, Mapping | list | tuple) and not any(space)
        raise LaunchError(
            f"The search space is {'empty' if is_empty else f'of the type {type(space).__name__}'}. {_FORMS}"
        )
    if is_sampled and trials is None:
        raise LaunchError("A search space with distributions has no end. Say how many trials to run, with --trials N.")
    total = int(trials if is_sampled and trials else min(size, trials or size))
    if total > MOST_TRIALS:
        raise LaunchError(f"This sweep has {total:,} trials, and the limit is {MOST_TRIALS:,}. Pass a lower --trials.")
    points = [] if is_sampled else [point_at(index) for index in _drawn(size, total, settings.seed)]
    _check_study(study, settings, choices)
    prunes = bool(prune) or (study is not None and _has_own_pruner(study))
    at_once = parallel and int(parallel)
    plan = SweepPlan(
        names, common, total, points, choices, distributions, labels.indices, labels.objects, at_once, prunes, study
    )
    _check_settings(plan, settings)
    return plan


def check_keywords(plan: SweepPlan, function: Any, settings: Settings) -> None:
    """Raise LaunchError unless the function takes a trial's values as keywords, and reads each."""
    if not callable(function):
        raise TypeError(f"sweep takes a function, which gets a trial's values as keywords, not {function!r:.60}.")
    title = getattr(function, "__name__", type(function).__name__)
    try:
        for given in (plan.names, plan.common_names):
            inspect.signature(function).bind(**dict.fromkeys([*given, *settings.data]))
    except TypeError as error:
        raise LaunchError(f"{title}() gets a trial's values ({', '.join(plan.names)}) as keywords: {error}.") from None
    except ValueError:  # Some callables have no signature.
        return
    if inspect.isfunction(function) and "locals" not in (code := function.__code__).co_names:
        # From Python 3.13 on, one instruction may name two variables.
        named = (each.argval for each in dis.get_instructions(code) if "FAST" in each.opname)
        read = {name for each in named for name in (each if isinstance(each, tuple) else [each])}
        for name in set(plan.names).intersection(code.co_varnames) - read - set(code.co_cellvars):
            raise LaunchError(f"{title}() never reads `{name}`, so sweeping it changes nothing. Use it, or drop it.")


def _check_names(names: Collection[Any], settings: Settings) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise LaunchError(f"The search space's key {name!r:.60} cannot be a variable's name. Rename it.")
        if name in settings.data:
            raise LaunchError(f"`{name}` is in both the search space and --data. Rename one of them.")


def _is_distribution(value: object, kind: str = "Base") -> bool:
    return is_a(value, "optuna.distributions", f"{kind}Distribution")


def _listed(name: str, values: Any) -> Sequence[Any]:
    if getattr(values, "ndim", None) == 1:  # An array, a tensor or a Series.
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        raise LaunchError(
            f"The search space's `{name}` has the type {type(values).__name__}. Give a list of the values to try, "
            "even if there is only one, or an Optuna distribution."
        )
    if not values or len(values[: MOST_TRIALS + 1]) > MOST_TRIALS:
        raise LaunchError(f"The search space's `{name}` must have from 1 to {MOST_TRIALS:,} values.")
    return values


def _grid_point(choices: Mapping[str, Sequence[Any]], index: int) -> Params:
    """Return the nth combination, in the order of nested loops with the first name outermost."""
    point = {}
    for name, values in reversed(list(choices.items())):
        index, position = divmod(index, len(values))
        point[name] = values[position]
    return {name: point[name] for name in choices}


def _drawn(size: int, count: int, seed: int | None) -> Collection[int]:
    """Draw some of a grid's indices. A rerun draws the same, and one with a higher count begins with the same."""
    if count == size:
        return range(size)
    generator, drawn = random.Random(int(seed or 0)), dict[int, None]()
    while len(drawn) < count:
        drawn[generator.randrange(size)] = None
    return drawn


class _Labels:
    """Gives each value its form in `Params`, and collects those that are not plain."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.indices: dict[tuple[str, str], int] = {}

    def of(self, name: str, values: Sequence[Any]) -> list[Any]:
        uses = collections.Counter(repr(value) for value in values if _is_plain(value))
        known: dict[object, Any] = {}

        def label_of(value: Any) -> Any:
            identity = (type(value), repr(value)) if _is_literal(value) else id(value)
            if identity not in known:
                uses[repr(label := _label(value))] += 1
                known[identity] = label if uses[repr(label)] == 1 else f"{label} #{uses[repr(label)]}"
                self.indices[name, repr(known[identity])] = len(self.objects)
                self.objects.append(value)
            return known[identity]

        return [value if _is_plain(value) else label_of(value) for value in values]


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN and not (isinstance(value, str) and len(value) > _LONGEST_LABEL)


def _is_literal(value: Any) -> bool:
    """Whether the repr of this value says all there is to it."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_literal, value.items() if type(value) is dict else value))
    return type(value) in _PLAIN or _is_numpy_number(value)


def _is_numpy_number(value: object) -> bool:
    return type(value).__module__ == "numpy" and isinstance(value, numbers.Real)


def _label(value: Any) -> Any:
    if _is_numpy_number(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    is_named = (inspect.isclass(value) or inspect.isroutine(value)) and hasattr(value, "__name__")
    text = value.__name__ if is_named else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    if len(text := " ".join(text.split())) <= _LONGEST_LABEL:
        return text
    return f"{text[: _LONGEST_LABEL - 10]}\u2026 {zlib.crc32(text.encode(errors='replace')):08x}"


def _check_study(study: Any, settings: Settings, choices: Mapping[str, list[Any]]) -> None:
    if study is None:
        return
    if not is_a(study, "optuna.study", "Study"):
        raise LaunchError(f"--study takes what optuna.create_study() returns, and this is a {type(study).__name__}.")
    directions, wanted = [each.name.lower() for each in study.directions], _direction(settings)
    if wanted and directions != [wanted]:
        raise LaunchError(
            f"The study is to {' and '.join(directions)}, and the sweep to {wanted} one metric. Make the study with "
            f"direction={wanted!r}."
        )
    had = {name: each for trial in study.get_trials(False) for name, each in trial.distributions.items()}
    for name in choices.keys() & had.keys():
        if tuple(dict.fromkeys(choices[name])) != getattr(had[name], "choices", None):
            raise LaunchError(
                f"The study has other choices for `{name}`, and Optuna cannot change those. Make a new study. With "
                "--checkpoint-dir, it is given the trials that have finished."
            )
    if settings.detach and is_a(study._storage, "optuna.storages", "InMemoryStorage"):
        raise LaunchError(
            "With --detach the trials could not reach this study, which is in the kernel's memory. Make it with "
            "storage='sqlite:///study.db', or leave --study out."
        )


def _direction(settings: Settings) -> str:
    return "minimize" if settings.minimize else "maximize" if settings.maximize else ""


def _has_own_pruner(study: Any) -> bool:
    """Whether a study was given a pruner. Optuna gives every other one its default, which nobody has asked for."""
    from optuna.pruners import MedianPruner, NopPruner

    is_default = type(study.pruner) is MedianPruner and vars(study.pruner) == vars(MedianPruner())
    return not is_default and type(study.pruner) is not NopPruner


def _check_settings(plan: SweepPlan, settings: Settings) -> None:
    if plan.needs_optuna and not _direction(settings):
        raise LaunchError("Sampling and pruning need a metric. Name a reported one with --minimize or --maximize.")
    if plan.needs_optuna and importlib.util.find_spec("optuna") is None:
        raise LaunchError("--prune needs Optuna in the notebook. Run `%pip install optuna`, or leave --prune out.")
    if plan.prunes and settings.on_spark and settings.link == "none":
        raise LaunchError("Pruning needs the trials' metrics as they run, and --link none gives them only at the end.")
    if isinstance(settings.num_processes, RankRange):
        raise LaunchError("Trials with different numbers of ranks could not be compared. Give -n one number.")
    if settings.out_table:
        raise LaunchError("Every trial would write the same --out-table. Write it in a job after the sweep.")
