import math
import sys
import tracemalloc
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_torch_magic.job.metrics import MAX_BUCKETS, Metrics
from spark_torch_magic.view import chart


def reported(*by_rank):
    metrics = Metrics()
    for rank, values in enumerate(by_rank):
        metrics.add(rank, [(step, 0.0, {"loss": value}) for step, value in enumerate(values)])
    return metrics


def test_records_keep_every_point_in_order():
    metrics = Metrics()
    metrics.add(1, [(5, 10.0, {"loss": 0.5, "lr": 0.1}), (5.5, 11.0, {})])
    metrics.add(0, [(5, 12.0, {"time": 3.0})])
    metrics.add(1, [(5, 13.0, {"loss": 0.4, "lr": 0.2})])
    assert metrics.records() == [
        {"rank": 1, "step": 5, "time": 10.0, "loss": 0.5, "lr": 0.1},
        {"rank": 1, "step": 5.5, "time": 11.0},
        {"rank": 0, "step": 5, "time": 12.0, "time_": 3.0},
        {"rank": 1, "step": 5, "time": 13.0, "loss": 0.4, "lr": 0.2},
    ]
    assert type(metrics.records()[0]["step"]) is int


def test_unaligned_ranks_meet_at_their_steps():
    (curve,) = reported([1.0, 2.0, 9.0], [3.0, 6.0]).curves(1)
    assert curve.spans == [(0, 2, 1, 3), (1, 4, 2, 6), (2, 9, 9, 9)]
    assert (curve.last_step, curve.latest) == (2, [9, 6])


def test_the_latest_value_follows_a_restart_back():
    metrics = reported([4.0, 3.0, 2.0, 1.0])
    metrics.add(0, [(1, 0.0, {"loss": 5.0})])
    assert chart.summary(metrics) == ["loss 5 at step 1"]
    assert [span.step for span in metrics.curves(1)[0].spans] == [0, 1, 2, 3]


def test_a_million_points_make_a_small_chart_that_keeps_its_spikes():
    metrics, odd = Metrics(), {123_457: 50.0, 765_431: -50.0, 900_001: math.nan}
    for start in range(0, 1_000_000, 10_000):
        metrics.add(0, [(step, 0.0, {"loss": odd.get(step, 1.0)}) for step in range(start, start + 10_000)])
    (curve,) = metrics.curves(1)
    assert MAX_BUCKETS / 2 <= len(curve.spans) <= MAX_BUCKETS
    assert [span.step for span in curve.spans if span.high == 50] == [pytest.approx(123_457, abs=5000)]
    assert [span.step for span in curve.spans if span.low == -50] == [pytest.approx(765_431, abs=5000)]
    assert curve.not_finite == [(900_001, "nan")]
    assert len(chart.svg(curve)) < 15_000


def test_a_point_takes_a_few_dozen_bytes():
    tracemalloc.start()
    metrics = reported([0.5] * 20_000)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / metrics.point_count < 60


@pytest.mark.parametrize(
    ("by_rank", "summary", "label"),
    [
        (([1.0, math.nan], [1.0, 2.0]), "loss NaN on 1 of 2 ranks at step 1", ">NaN<"),
        (([math.inf],), "loss ∞ at step 0", ">∞<"),
        (([1.0, -math.inf],), "loss -∞ at step 1", ">-∞<"),
        (([0.0, 1.0], [0.0, 2.0]), "loss 1.5 (1 to 2) at step 1", "<polygon"),
    ],
)
def test_latest_values_and_marks(by_rank, summary, label):
    metrics = reported(*by_rank)
    assert chart.summary(metrics) == [summary]
    assert label in chart.html(metrics, saved=False)


def test_only_the_first_metrics_are_charted():
    metrics = Metrics()
    metrics.add(0, [(0, 0.0, {f"m{number}": 1.0 for number in range(100)})])
    html = chart.html(metrics, saved=False)
    assert html.count("<svg") == chart.MAX_CHARTS
    assert "88 more metrics in job.metrics" in html


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.floats() | st.integers(-sys.maxsize, sys.maxsize), st.floats()), max_size=8))
def test_any_numbers_give_a_well_formed_chart(points):
    metrics = Metrics()
    for rank, (step, value) in enumerate(points):
        metrics.add(rank % 2, [(step, 0.0, {"loss": value})])
    assert len(metrics.records()) == len(points)
    for curve in metrics.curves(1):
        for element in ElementTree.fromstring(chart.svg(curve)).iter():
            for pair in element.get("points", "").split():
                x, y = map(float, pair.split(","))
                assert 0 <= x <= chart.WIDTH
                assert 0 <= y <= chart.HEIGHT
        assert chart.summary(metrics)[0].startswith("loss ")
