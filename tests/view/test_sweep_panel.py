"""A sweep's panel and record: in JupyterLab, and at a thousand trials."""

import math
import random
import re

import nbformat
import pytest
from helpers.fake_jobs import FakeJob

from spark_torch_magic.job.record.trials import SweepRecord, Trial
from spark_torch_magic.view.feed import Feeds
from spark_torch_magic.view.record import Record

SWEEP = """\
%%torch_distribute -n 1 --cpu --sweep space --minimize loss --parallel 2 --out level
import time
from spark_torch_magic import report
print(f"<i>level</i> {level}")
for step in range(3): report(step=step, loss=level - step / 2)
assert level != 7
while level == 0: time.sleep(0.05)
"""


@pytest.mark.browser
def test_a_click_opens_a_trial_stop_and_keep_binds_the_best_and_the_record_is_saved(lab, expect):
    first = "%load_ext spark_torch_magic\nspace = {'level': [5, 7, 3, 0]}"
    lab.open("sweep.ipynb", [first, SWEEP, "print('kept', level)"])
    lab.run_all()
    panel = lab.output(1)
    expect(panel.locator(".stm-live .stm-tally")).to_contain_text(re.compile("3 of 4 trials.*1 running.*1 failed"))
    expect(panel.locator(".stm-trials tr").nth(1)).to_contain_text("best")
    expect(panel.locator(".stm-live .stm-name")).to_have_text(["loss in each trial", "loss by level"])
    panel.get_by_role("button", name="trial 1").click()
    expect(panel.locator(".stm-drawer")).to_contain_text(re.compile("<i>level</i> 7.*AssertionError", re.DOTALL))
    panel.get_by_role("button", name="Stop & keep").click()
    expect(lab.output(2)).to_contain_text("kept 3")

    lab.save_and_close()
    assert "application/vnd.jupyter.widget" not in str(nbformat.read(lab.folder / "sweep.ipynb", 4))
    lab.open("sweep.ipynb")
    expect(panel.locator(".stm-title")).to_contain_text("succeeded, stopped early")
    expect(panel.locator("img").last).not_to_have_js_property("naturalWidth", 0)
    expect(output := panel.locator(".stm-output").first).to_be_hidden()
    panel.locator("summary").first.click()
    expect(output).to_be_visible()
    expect(output).to_contain_text("<i>level</i> 3")


def drawn_trial(number, draw, status=None):
    params = {"lr": 10 ** draw.uniform(-5, 0), "kind": f"<b>{number % 3}", "layers": str([number])}
    status = status or draw.choice(["succeeded", "pruned", "pruned", "failed"])
    last = draw.choice([math.nan, math.inf]) if status == "failed" else draw.choice([1e300, *[draw.random()] * 50])
    curve = [[step, draw.random() + 1 / (step + 1)] for step in range(39)] + [[39, last]]
    return Trial(number, params, status, 10**6 + number, {"loss": last}, curve, 1.5, "<i>no" * (status == "failed"))


def test_a_thousand_trials_stay_readable_and_within_the_budget_of_messages(show):
    job, draw = FakeJob(), random.Random(0)
    sweep = job.record.sweep = SweepRecord(("lr", "kind", "layers"), "loss", False, 1000)
    screen = show(job)
    for number in range(1000):
        sweep.put(trial := drawn_trial(number, draw))
        if trial.status == "succeeded" and (sweep.best is None or sweep.order(trial) < sweep.order(sweep.best)):
            sweep.best = trial
        if number % 5 == 0:
            screen.tick()
    for _ in range(30):
        screen.tick()
    seconds = [[size for at, size in screen.messages if start <= at < start + 1] for start, _ in screen.messages]
    assert (max(map(len, seconds)) <= 100, max(map(sum, seconds)) < 150_000) == (True, True)
    html = screen.html()
    assert ("1,000 of 1,000 trials" in html, html.count("<tr"), "lr, on a log scale" in html) == (True, 13, True)
    assert next(each for each in screen.widgets() if "trial " in getattr(each, "description", "")).description == (
        f"trial {sweep.best.number}"
    )
    screen.press("Next")
    assert "13 to 24 of 1,000" in screen.html()
    job.end()
    saved = Record(job.record, Feeds()).bundle()
    assert (len(saved["text/html"]) < 200_000, saved["text/plain"].count("\n") < 40) == (True, True)
    assert "25 of 1,000 trials" in saved["text/html"]
    assert not re.search("<b>\\d<|<i>no", html + saved["text/html"])
