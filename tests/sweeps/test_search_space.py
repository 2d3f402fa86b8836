"""Reading a search space into trials."""

import itertools
import json
import re

import numpy as np
import optuna
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_torch_magic import LaunchError
from spark_torch_magic.cell import sweep_plan
from spark_torch_magic.placement.choice import side_by_side
from spark_torch_magic.placement.local import LocalPlacement
from spark_torch_magic.settings import Settings

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=80) | st.builds(object),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner),
    max_leaves=4,
) | st.sampled_from(["[1]", [1], "<object object>", np.float64(1), 1.0, np.int64(1), 1])
SAMPLED = {"lr": optuna.distributions.FloatDistribution(0, 1)}


def read(space, trials=None, prune=False, study=None, **options):
    options = {"minimize": "loss"} | options
    return sweep_plan.read(space, Settings(**options), trials=trials, parallel=None, prune=prune, study=study)


def typed(params):
    return {name: (type(value), value) for name, value in params.items()}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(st.sampled_from("abc"), st.lists(VALUES, min_size=1, max_size=4), min_size=1))
def test_a_grid_is_nested_loops_and_each_value_survives_its_record(space):
    expected = [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]
    for plan in (read(space), read(expected)):
        stored = json.loads(json.dumps(plan.points))
        assert [typed(plan.for_user(each)) for each in stored] == [typed(each) for each in expected]


def test_arrays_tuples_and_ranges_are_lists():
    plan = read({"a": np.array([0.5]), "b": torch.tensor([2]), "c": (3,), "d": range(4, 5)})
    assert [typed(each) for each in plan.points] == [typed({"a": 0.5, "b": 2, "c": 3, "d": 4})]


def test_fewer_trials_than_a_grid_has_are_drawn_without_repeats_and_alike_in_a_rerun():
    space = dict.fromkeys("abcdefghij", range(100))
    assert read(space, 5).points == read(space, 9).points[:5] != read(space, 5, seed=1).points
    assert len({each["a"] for each in read({"a": range(10)}, 9).points}) == 9
    assert read({"a": range(10)}, 99).total == 10


@pytest.mark.parametrize(
    ("space", "options", "why"),
    [
        ({}, {}, "is empty"),
        ([{}], {}, "is empty"),
        ([1, 2], {}, "of the type list"),
        ({"lr": 0.1}, {}, "`lr` has the type float. Give a list"),
        ({"kind": "adam"}, {}, "`kind` has the type str"),
        ({"lr": []}, {}, "from 1 to 100,000 values"),
        ({"lr": range(10**30)}, {}, "from 1 to 100,000 values"),
        ({"learning rate": [1]}, {}, "'learning rate' cannot be a variable's name"),
        (dict.fromkeys("abcdef", range(10)), {}, "1,000,000 trials"),
        ({"lr": [1]}, {"trials": 0}, "trials must be a positive"),
        (SAMPLED, {}, "--trials N"),
        (SAMPLED, {"trials": 2, "minimize": None}, "need a metric"),
        ({"lr": [1]}, {"prune": True, "on_spark": True, "link": "none"}, "--link none"),
        ({"lr": [1]}, {"study": "name"}, "this is a str"),
        ({"lr": [1]}, {"study": optuna.create_study(direction="maximize")}, "direction='minimize'"),
        ({"lr": [1]}, {"study": optuna.create_study(), "detach": True}, "in the kernel's memory"),
        ({"lr": [1]}, {"out_table": {"rows": ""}}, "same --out-table"),
    ],
)
def test_a_bad_space_or_option_is_explained(space, options, why):
    with pytest.raises(LaunchError, match=re.escape(why)):
        read(space, **options)


def test_a_study_cannot_change_its_choices():
    (study := optuna.create_study()).ask({"a": optuna.distributions.CategoricalDistribution([1, 2])})
    assert read({"a": [1, 2]}, study=study).total == 2
    with pytest.raises(LaunchError, match="other choices for `a`"):
        read({"a": [1, 2, 3]}, study=study)


def test_only_a_pruner_that_was_asked_for_prunes():
    pruners = None, optuna.pruners.NopPruner(), optuna.pruners.MedianPruner(1), optuna.pruners.HyperbandPruner()
    assert [read({"a": [1]}, study=optuna.create_study(pruner=each)).prunes for each in pruners] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda rate: rate, "missing a required argument: 'rate'"),
        (lambda: 0, "unexpected keyword argument 'lr'"),
        (lambda lr: 0, "never reads `lr`"),
        (lambda lr: lambda: lr, ""),
        (lambda lr: locals(), ""),
        (lambda **values: values, ""),
    ],
)
def test_a_function_must_take_and_read_each_value(function, why):
    try:
        said = sweep_plan.check_keywords(read({"lr": [1]}), function, Settings()) or ""
    except LaunchError as error:
        said = str(error)
    assert (why in said, bool(said)) == (True, bool(why))


@pytest.mark.parametrize(("ranks", "wanted", "at_once"), [(1, None, 4), (2, None, 2), (3, None, 1), (4, 3, 3)])
def test_as_many_trials_run_at_once_as_there_are_gpus_for(ranks, wanted, at_once):
    assert side_by_side(LocalPlacement(Settings(ranks), list("0123")), 9, wanted) == at_once
