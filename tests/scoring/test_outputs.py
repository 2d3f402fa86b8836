"""What a model's output becomes, and its inputs, on the executor's side and without Spark."""

import dataclasses
import math
import pickle
import re
from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_torch_magic.runtime.protocol.frame_spec import DataError
from spark_torch_magic.runtime.protocol.scoring_plan import Input, PackedFile, ScoringPlan, Source
from spark_torch_magic.runtime.scorer import output_types, scoring_task, worker_models
from spark_torch_magic.scoring import model_transfer

EIGHT = [float(each) for each in range(8)]


@pytest.fixture(autouse=True)
def _worker(monkeypatch, tmp_path):
    monkeypatch.setattr(worker_models, "_choose_device", lambda _: "cpu")
    monkeypatch.setattr(worker_models, "_loaded", {})
    monkeypatch.setattr(worker_models.processes, "PACKAGE_FOLDER", tmp_path / "runtime" / "package")


def plan_of(model, dtype=None, declared=None, head=None, batch_size=4):
    packed = model_transfer.pack(model)
    files = (PackedFile(each.digest, each.mapped()[:]) for each in (packed.model, packed.modules))
    call = (Source("Column 'v'"),), (Input("v", (0,), False, dtype),), "positional"
    return ScoringPlan(*files, *call, batch_size, "float32", None, declared, head)


def sample(model, values=EIGHT, **options):
    (answer,) = scoring_task.score_sample(pickle.dumps(plan_of(model, **options)), [pa.record_batch({"v": values})])
    return pickle.loads(answer[0][0].as_py())


def scored(model, values=EIGHT, tried=32, **options):
    found = sample(model, values[:tried], **options)
    if found.problem:
        raise DataError(found.problem)
    (column,) = scoring_task.score(pickle.dumps((plan_of(model, **options), found.kind)), [pa.array(values)])
    assert column.type == found.kind
    return column.to_pylist()


def ham_or_spam(values):
    return [{"ham": 1.0} if each < 4 else {"spam": 0.9} for each in values]


def test_keys_that_the_first_rows_lack_are_kept_or_named():
    assert scored(ham_or_spam)[3:5] == [{"ham": 1, "spam": None}, {"ham": None, "spam": 0.9}]
    with pytest.raises(DataError, match=re.escape('output_type="struct<ham:double,spam:double>"')):
        scored(ham_or_spam, tried=2)
    as_map = scored(ham_or_spam, declared=pa.map_(pa.string(), pa.float64()))
    assert as_map[3:5] == [[("ham", 1)], [("spam", 0.9)]]


def test_empty_lists_do_not_fix_the_type():
    def hits(values):
        return [["hit"] if each > 100 else [] for each in values]

    many = [float(each) for each in range(200)]
    assert scored(hits, many, tried=1000)[100:102] == [[], ["hit"]]
    unknown = sample(hits, many[:32])
    assert (unknown.needs_more_rows, 'output_type="array<string>"' in unknown.problem) == (True, True)
    assert scored(hits, declared=pa.list_(pa.string())) == [[]] * 8


def test_a_tensors_type_takes_only_two_rows():
    def few(values):
        assert len(values) <= 2
        return values

    assert sample(few, batch_size=1024).kind == pa.float32()


@pytest.mark.parametrize(
    ("first", "later", "remedy"),
    [
        (1, 0.5, 'output_type="struct<x:double>"'),
        (np.float32(1), 0.1, 'output_type="struct<x:double>"'),
        (True, 2, "return one type"),
        ("text", 5, "return one type"),
        (5, "7", "return one type"),
        (0.5, 2**53 + 1, "return one type"),
        (0.5, [0.5], 'like these, pass output_type="struct<x:array<double>>"'),
        (Decimal("1.5"), Decimal("1.2345"), 'output_type="struct<x:decimal(38, 4)>"'),
        (Decimal("1.5"), 1.25, 'output_type="struct<x:double>"'),
        (0.5, Decimal("0.12345678901234567890"), "cannot hold all"),
        ([{"a": 1}], [{"a": 1, "b c": "x"}], 'output_type="struct<x:array<struct<a:bigint,`b c`:string>>>"'),
    ],
)
def test_a_later_value_that_does_not_fit_is_an_error(first, later, remedy):
    with pytest.raises(DataError, match=re.escape(remedy)):
        scored(lambda values: [{"x": first if values[0] < 4 else later}] * len(values), tried=2)


LEAVES = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(allow_nan=False) | st.text(max_size=2)
ROWS = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner))


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


@settings(derandomize=True, max_examples=500, deadline=None)
@given(ROWS, ROWS, st.booleans())
def test_a_cast_keeps_every_value_or_refuses(first, later, has_null):
    try:
        kind, values = pa.array([first]).type, pa.array([later, None, later] if has_null else [later, later])[1:]
    except pa.ArrowException:
        return
    for wanted in (kind, output_types.common_type(kind, values.type)):
        try:
            fitted = values if wanted is None else output_types.fit(values, wanted, is_declared=False)
        except DataError:
            continue
        assert wanted in (None, fitted.type)
        assert without_nulls(fitted.to_pylist()) == without_nulls(values.to_pylist())


def test_usual_outputs_become_structs():
    @dataclasses.dataclass
    class Found:
        label: str
        box: torch.Tensor

    def detect(values):
        return [{"boxes": torch.ones(int(each), 2), "labels": torch.arange(int(each))} for each in values]

    assert scored(detect)[:2] == [{"boxes": [], "labels": []}, {"boxes": [[1, 1]], "labels": [0]}]
    assert scored(lambda v: [Found("a", each[None]) for each in v])[1] == {"label": "a", "box": [1]}
    assert scored(lambda v: [("a", each.item()) for each in v])[1] == {"_1": "a", "_2": 1}
    assert scored(lambda v: {"logits": v, "past_key_values": object()})[1] == {"logits": 1}
    assert scored(lambda v: v.to(torch.float8_e4m3fn))[1] == 1


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_list_of_heads_is_told_from_a_list_of_rows(batch_size):
    assert scored(lambda v: [v, -v], batch_size=batch_size) == [{"_1": each, "_2": -each} for each in EIGHT]
    assert scored(lambda v: [torch.stack([e, -e]) for e in v], batch_size=batch_size) == [[e, -e] for e in EIGHT]


def test_a_declared_type_names_a_tuple_and_may_round_but_not_overflow():
    kind = pa.struct({"half": pa.float32(), "whole": pa.int32()}.items())
    assert scored(lambda v: (v.double() / 10, v), declared=kind)[1] == {"half": np.float32(0.1), "whole": 1}
    for model in (lambda v: (v.double() * 1e300, v), lambda v: (v, v / 2), lambda v: (v, v.long() << 40)):
        with pytest.raises(DataError, match="output_type is struct<half:float,whole:int>, which cannot hold"):
            scored(model, declared=kind)


def test_inputs_are_not_rounded_in_silence(capsys):
    times = [1.7e9 + each / 2 for each in range(8)]
    for values in (times, [0.1] * 20 + times):
        assert "dtypes={'v': torch.float64}" in sample(abs, values).notices[0]
    assert (sample(abs, times, dtype="float64").notices, sample(abs, [0.1, math.nan, 2.0**40]).notices) == ([], [])
    assert scored(abs, times, dtype="float64") == times
    scored(abs, [0.1, 0.2, *times], tried=2)
    assert "gets them rounded" in capsys.readouterr().err
    for values, dtype in (([1.0, 0.7], "int64"), ([math.nan], "int64"), ([1 << 40], "int32")):
        assert f"which is no torch.{dtype}" in sample(abs, values, dtype=dtype).problem


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (lambda v: torch.stack([v, 2 * v - 3], 1), "logits"),
        (lambda v: {"logits": v[:, None] - 3}, "logits"),
        (lambda v: (v - 3).sigmoid(), "probabilities"),
        (lambda v: torch.stack([v, 2 * v - 3], 1).softmax(1).numpy(), "probabilities"),
    ],
)
def test_a_binary_classifiers_raw_score_is_its_margin(model, head):
    for value, row in zip([1, 5], scored(model, [1.0, 5.0], head=head), strict=True):
        chance = 1 / (1 + math.exp(3 - value))
        assert [row["prediction"], *row["raw"]] == pytest.approx([int(value > 3), 3 - value, value - 3], abs=1e-5)
        assert row["probability"] == pytest.approx([1 - chance, chance], abs=1e-6)


def test_a_head_says_what_does_not_fit_it():
    def three(v):
        return torch.stack([v, v * 2, v * 0], 1)

    assert 'scores="probabilities"' in sample(lambda v: three(v).softmax(1), head="logits").notices[0]
    assert 'scores="probabilities"' in sample(torch.sigmoid, head="logits").notices[0]
    assert not sample(lambda v: v, head="logits").notices  # Though its first two are 0 and 1.
    for classes in (lambda v: three(v).argmax(1), lambda v: v > 3):
        assert "not the class" in sample(classes, head="logits").problem
    assert 'scores="logits"' in sample(three, head="probabilities").problem
    assert "shape (2, 3)" in sample(three, head="regression").problem
    assert scored(lambda v: v[:, None].squeeze(), [1.0], head="regression") == [1]
    assert math.isnan(scored(three, [math.nan], head="logits")[0]["prediction"])


def test_a_missing_module_is_named_with_its_host():
    found = sample(lambda v: __import__("not_installed_here"))
    assert (found.missing_module, f"{found.host} has none. Pass pip" in found.problem) == ("not_installed_here", True)


def test_on_a_gpu_the_device_is_current_and_captured_tensors_follow_when_they_must(monkeypatch):
    scale, moved, real_to = torch.ones(1), [], torch.Tensor.to

    def model(values):
        if not scale.requires_grad:  # Stands for its being on the GPU.
            raise RuntimeError("Expected all tensors to be on the same device, but found cuda:1 and cpu!")
        return values * scale

    monkeypatch.setattr(worker_models, "_choose_device", lambda _: "cuda:1")
    monkeypatch.setattr(worker_models, "move", lambda tensor, to: moved.append(to) or tensor.requires_grad_())
    monkeypatch.setattr(torch.Tensor, "to", lambda self, to, **kw: self if to == "cuda:1" else real_to(self, to, **kw))
    with mock.patch("torch.cuda.set_device") as set_device:
        assert (scored(model), moved) == (EIGHT, ["cuda:1"])
    assert {each.args for each in set_device.call_args_list} == {("cuda:1",)}


def test_a_model_that_fails_on_text_is_told_to_tokenize():
    assert "tokenize" in sample(torch.nn.Embedding(3, 2), ["a", "b"]).problem
    assert "tokenize" not in sample(torch.nn.Embedding(3, 2)).problem
