"""`--log-dir`: files that are written as the job runs, and outlive the kernel."""

import json
import math
import os
import shutil
import signal

import pandas as pd
import pytest
from helpers.kernels import Kernel
from helpers.places import Place
from helpers.sparks import classic_kernel
from helpers.support import wait_until

from spark_torch_magic.job.storage import folder_reader


def status(folder):
    return json.loads((folder / "status.json").read_text())


@pytest.mark.long
def test_the_files_have_all_up_to_a_killed_kernel(fresh_kernel):
    kernel, run = fresh_kernel, fresh_kernel.folder / "logs" / "run-0001"
    kernel.run("%load_ext spark_torch_magic")
    kernel.start("""
        %%torch_distribute -n 2 --cpu --log-dir logs --name "café run" --env HIDDEN=hunter2
        import time
        from spark_torch_magic import report
        from tqdm.auto import tqdm
        bar = tqdm(total=2, bar_format="{n} of {total}")
        print(f"café {rank}"); report(step=7, loss=0.5)
        time.sleep(600)
    """)
    wait_until(lambda: (run / "status.json").exists() and (run / "metrics.jsonl").read_text().count("\n") == 2)
    wait_until(lambda: status(run)["ranks"] == ["running"] * 2 and all(log.stat().st_size for log in run.glob("*.log")))
    wait_until(lambda: status(run)["bars"] == [["0 of 2"]] * 2)
    os.kill(kernel.pid, signal.SIGKILL)
    kernel.assert_no_job_is_left(30)
    assert [(run / f"rank-{rank}.log").read_text("utf-8") for rank in range(2)] == ["café 0\n", "café 1\n"]
    assert status(run).items() >= {"format": 1, "run": 1, "name": "café run", "status": "running"}.items()
    assert not any("hunter2" in file.read_text("utf-8") for file in run.iterdir())


@pytest.mark.long
def test_a_failed_run_and_its_resumption_are_read_together(kernel, tmp_path):
    cell = f"%%torch_distribute -n 1 --log-dir {tmp_path}\nfor step in {{}}: report(step, loss=float('nan'), run=5)\n"
    kernel.fail(cell.format("0, 1") + "def helper(): raise KeyError('lost')\nhelper()", "RankError")
    kernel.run(cell.format("2, 3"))
    first, second = sorted(tmp_path.iterdir())
    assert [status(each)["status"] for each in (first, second)] == ["failed", "succeeded"]
    assert "in helper" in status(first)["error"]
    assert (first / "rank-0.log").read_text().count("in helper") == 1
    table = pd.concat(pd.read_json(file, lines=True) for file in sorted(tmp_path.glob("*/metrics.jsonl")))
    assert table[["run", "step", "run_"]].to_numpy().tolist() == [[1, 0, 5], [1, 1, 5], [2, 2, 5], [2, 3, 5]]
    assert all(map(math.isnan, table["loss"]))


@pytest.mark.parametrize("path", ["file", "file/below"])
def test_a_folder_that_cannot_be_made_is_refused(kernel, tmp_path, path):
    (tmp_path / "file").touch()
    refusal = kernel.fail(f"%%torch_distribute --log-dir {tmp_path / path}\ncheck_in('ran')", "LaunchError")
    assert ("--log-dir" in refusal.message, (kernel.folder / "ran.pids").exists()) == (True, False)


def test_a_folder_that_goes_away_costs_a_notice_and_not_the_job(local, tmp_path):
    kernel = local.kernel
    kernel.run(f"""
        %%torch_distribute -n 1 --background --job job --out value --log-dir {tmp_path / "logs"}
        check_in("rank")
        while not os.path.exists("go.pids"): time.sleep(0.01)
        print(value := 7)
    """)
    local.pids("rank")
    shutil.move(tmp_path / "logs", tmp_path / "moved")
    (kernel.folder / "go.pids").touch()
    assert kernel.value("job.result(), ['could not be written' in each for each in job.notices]") == (
        {"value": 7},
        [True],
    )


@pytest.mark.long
@pytest.mark.parametrize("master", ["", pytest.param("local[2]", marks=pytest.mark.spark)])
@pytest.mark.repeat("local[2]")
def test_a_kernels_shutdown_leaves_the_status_cancelled_though_the_ranks_outlast_it(tmp_path, master):
    with classic_kernel(tmp_path, master) if master else Kernel(tmp_path) as kernel:
        (place := Place("local", kernel)).reset()
        kernel.run("%%torch_distribute -n 1 --background --log-dir logs --grace 4\nresist('rank')")
        place.pids("rank")
    left = status(tmp_path / "logs" / "run-0001")
    assert (left["status"], left["ranks"]) == ("cancelled", ["stopped"])
    assert "the exit of Python cancelled it" in left["error"]
    (folder,) = tmp_path.glob(".home/jobs/*/1")
    assert folder_reader.read(folder).status == "cancelled"
