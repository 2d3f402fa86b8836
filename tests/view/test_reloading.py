"""Whatever happens to the page, the job stays within reach: in JupyterLab, on both ipykernels."""

import os
import re

import nbformat
import pytest
from helpers.support import require, wait_until

pytestmark = [pytest.mark.browser, pytest.mark.long]

LOAD = "%load_ext spark_torch_magic"
TICKS = """\
%%torch_distribute -n 2 --cpu {}
import os, time
def helper():
    raise KeyError("no such shard")
for tick in range(100_000):
    print(f"tick {{tick}}.")
    time.sleep(0.05)
    if rank == 1 and os.path.exists("fail"):
        helper()
"""


@pytest.fixture(params=["python3", "ipykernel6"])
def start(request, lab, expect):
    """Run cells in a new notebook, wait for the job's panel in the second, and return the notebook's name."""
    require(os.environ.get("IPYKERNEL6_PATH"), "IPYKERNEL6_PATH, which `make test` sets")

    def start(*cells, run=2):
        name = f"{request.node.originalname}-{request.param}.ipynb"
        (lab.folder / "fail").unlink(missing_ok=True)
        lab.open(name, [LOAD, *cells], request.param)
        for index in range(run):
            lab.run(index)
        expect(lab.output(1).locator(".stm-card").last).to_contain_text("tick 5.")
        return name

    yield start
    lab.end_kernels()


def assert_is_live(output, expect):
    card = output.locator(".stm-card").last
    expect(card).to_contain_text("tick")
    newest = int(card.inner_text().rpartition("tick ")[2].partition(".")[0])
    expect(card).to_contain_text(f"tick {newest + 5}.")
    expect(output.locator(".stm-snapshot")).to_be_hidden()


def assert_only_the_snapshot_shows(output, expect):
    expect(output.locator(".stm-snapshot")).to_be_visible()
    expect(output).to_contain_text("model not found")  # It is there, but hidden.
    shown = output.inner_text()
    assert [text for text in ("was running at", "[rank 1] tick", "%torch_job 1") if text not in shown] == []
    assert "widget" not in shown


def save_with_output(lab, expect):
    expect(lab.output(1).locator(".stm-snapshot")).to_contain_text("[rank 1] tick")
    lab.save()


def test_a_blocking_cell_is_live_after_a_reload_and_its_saved_file_has_a_snapshot(lab, expect, start):
    name = start(TICKS.format(""))
    save_with_output(lab, expect)
    nbformat.write(nbformat.read(lab.folder / name, 4), lab.folder / "copy.ipynb")
    lab.reload(name)
    assert_is_live(output := lab.output(1), expect)
    output.get_by_role("button", name="Cancel").click()
    expect(output.locator(".stm-record .stm-title")).to_contain_text("cancelled")
    expect(output.locator(".stm-snapshot")).to_be_hidden()
    expect(output).to_contain_text("To save it, run %torch_job 1")

    lab.open("copy.ipynb")  # With a kernel of its own.
    assert_only_the_snapshot_shows(output, expect)


@pytest.mark.repeat("ipykernel6")
def test_a_background_job_is_live_while_wait_blocks_and_its_failure_reaches_the_new_page(lab, expect, start):
    name = start(TICKS.format("--background --job job --log-dir logs"), "job.wait()", "%torch_job", run=3)
    save_with_output(lab, expect)
    lab.reload(name)
    assert_is_live(output := lab.output(1), expect)
    (lab.folder / "fail").touch()
    lab.run(3)
    for place in (output, lab.output(3)):
        expect(place.locator(".stm-record .stm-title")).to_contain_text("failed")
        expect(place.locator(".stm-afterword")).to_contain_text("in helper")


@pytest.mark.repeat("ipykernel6")
def test_an_unsaved_job_comes_back_and_one_that_ends_unseen_leaves_its_record(lab, expect, start):
    name = start(TICKS.format("--background --log-dir unseen"), "%torch_job 1")
    lab.reload(name)
    expect(lab.output(1)).to_be_empty()
    lab.run(2)
    assert_is_live(output := lab.output(2), expect)
    lab.save()

    def fail_unseen():
        (lab.folder / "fail").touch()
        wait_until(lambda: '"status": "failed"' in max((lab.folder / "unseen").glob("*/status.json")).read_text())

    lab.reload(name, fail_unseen)
    expect(output.locator(".stm-afterword")).to_contain_text("no such shard")


@pytest.mark.repeat("ipykernel6")
def test_reruns_name_the_jobs_that_go_on_and_a_restart_leaves_nothing_that_claims_to_be_live(lab, expect, start):
    start(TICKS.format("--background"))
    output = lab.output(1)
    lab.run(1)
    expect(output).to_contain_text("Job 1 from this cell still runs")
    lab.run(1)
    expect(output).to_contain_text("Jobs 1-2 from this cell still run")
    expect(output.locator(".stm-snapshot")).to_contain_text("[rank 1] tick")
    lab.restart_kernel()
    expect(output.get_by_role("button", name="Cancel")).to_be_hidden()
    # A kernel that is given the time cancels its jobs, and leaves their records.
    expect(output.locator(".stm-title:visible")).to_contain_text(re.compile("was running at|was cancelling|cancelled"))


@pytest.mark.repeat("ipykernel6")
def test_a_detached_job_outlives_a_restart_and_its_whole_panel_comes_back(lab, expect, start):
    cell = TICKS.format("--detach --name night --out tick") + "    report(step=tick, loss=1 / (1 + tick))"
    start(
        cell.replace("import os", "from spark_torch_magic import report\nimport os"), "%torch_attach night", "tick > 5"
    )
    expect(lab.output(1).locator(".stm-snapshot")).to_contain_text("[rank 1] tick")
    lab.restart_kernel()
    expect(lab.output(1).locator(".stm-snapshot:visible")).to_contain_text("%torch_attach")
    lab.run(0)
    expect(lab.output(0)).to_contain_text("Still running: `night`")
    lab.run(2)
    assert_is_live(output := lab.output(2), expect)
    expect(output.locator("svg").first).to_be_visible()
    output.get_by_role("button", name="Stacks").click()
    expect(output.locator(".stm-stacks")).to_contain_text("Cell In[2]")
    output.get_by_role("button", name="Stop & keep").click()
    expect(output.locator(".stm-title:visible")).to_contain_text(re.compile("succeeded|stopped early"))
    lab.run(3)
    expect(lab.output(3)).to_contain_text("True")
