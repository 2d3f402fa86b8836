"""Detached jobs and ranks, after the kernel that started them has ended."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers.detached import (
    GATE,
    detached_processes,
    listed,
    open_gate,
    reach,
    restart,
    second_kernel,
    terminal,
)
from helpers.hosts import with_small_disks
from helpers.kernels import Kernel
from helpers.support import wait_until

import spark_torch_magic

pytestmark = [pytest.mark.slow, pytest.mark.long]
CLASSES = """
import torch
from torch import nn
from spark_torch_magic import *
SCALE = 3
class Block(nn.Linear):
    pass
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(2, 1)
    def forward(self, x):
        assert isinstance(self.block, Block)
        return SCALE * self.block(x)
"""
TRAIN = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
model = fully_shard(Net(), mesh=init_device_mesh("cpu", (world_size,)))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
for step in resumable(range(8), model=model, optimizer=optimizer, every=1):
    optimizer.zero_grad()
    model(torch.rand(4, 2) + rank).square().mean().backward()
    optimizer.step()
    print("step", step)
    report(step=step, loss=step)
    if step == 4 and os.environ.get("GATED") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        gate("half")
        os._exit(1)
"""
PREDICTION = "model(torch.ones(1, 2)).item()"


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run(GATE)
        yield kernel


def test_a_restart_leaves_a_blocking_job_running_and_its_model_comes_back(kernel):
    kernel.run(CLASSES)
    kernel.run(f"%%torch_distribute -n 2 --seed 0 --checkpoint-dir plain --out model{TRAIN}")
    expected = kernel.value(PREDICTION)
    options = "--seed 0 --checkpoint-dir saved --restarts 1 --env GATED=1 --detach --name night --out model"
    kernel.run("from spark_torch_magic.job.remote import remote_job; remote_job._TIME_FOR_AN_EXIT = 600")
    reply = kernel.start(f"%%torch_distribute -n 2 {options}{TRAIN}")
    reach(kernel, "half")
    kernel.interrupt()  # As if the request to restart were slow to follow its interrupt.
    kernel.until_printed(reply, "Stopping.")
    assert psutil.Process(kernel.pid) not in detached_processes(kernel)[0].parents()
    assert restart(kernel) == "Still running: `night`. `%torch_attach` lists them.\n"

    kernel.run(CLASSES)
    kernel.run("job = %torch_attach night")
    assert kernel.value("str(job.status), job.logs(0)") == ("running", "".join(f"step {n}\n" for n in range(5)))
    open_gate(kernel, "half")
    assert kernel.value(f"str(job.wait()), type(model) is Net, {PREDICTION}") == ("succeeded", True, expected)
    assert kernel.value("[each['step'] for each in job.metrics if each['rank']][-3:]") == [5, 6, 7]
    kernel.assert_no_job_is_left()

    kernel.run("del model; SCALE = 100\nclass Net(nn.Module):\n    forward = None")
    assert "`Net` came as a copy" in kernel.run("job = %torch_attach night").stderr
    assert kernel.value(f"type(model) is Net, type(model.block) is Block, {PREDICTION}") == (False, True, expected)


def test_results_wait_whatever_the_room_and_only_their_user_sees_them(kernel):
    kernel.run(CLASSES)
    kernel.run("""
        %%torch_distribute -n 1 --detach --name night --out model,weight --background
        gate("a")
        model = Net()
        weight = model(torch.ones(1, 2)).item()
    """)
    reach(kernel, "a")
    for process in psutil.Process(kernel.pid).children(recursive=True):  # As VS Code does.
        process.kill()
    restart(kernel, kill=True)
    folder = Path(listed(kernel, "night")["folder"])
    if os.geteuid() == 0:
        opening = f"import os, socket; jobs = os.open({str(folder.parents[1])!r}, os.O_PATH); os.setuid(65534); "
        for attempt in ("socket.socket(socket.AF_UNIX).connect('{}/socket')", "open('{}/1/status.json')"):
            code = opening + attempt.replace("'{}", f"f'/proc/self/fd/{{jobs}}/{folder.parent.name}")
            assert (
                "PermissionError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
            )
    open_gate(kernel, "a")
    kernel.assert_no_job_is_left(60)
    assert restart(kernel) == "Results waiting: `night`. `%torch_attach` lists them.\n"

    def make_room():
        kernel.run("%config TorchDistribute.max_history_bytes = 0")
        kernel.run("%%torch_distribute -n 1\npass")
        kernel.run("from spark_torch_magic.job.storage import home; home.poller.flush(60)")

    make_room()
    kernel.run("%torch_attach night\nimport torch")
    assert kernel.value(f"{PREDICTION} == weight, type(model).__name__") == (True, "Net")
    assert restart(kernel) == ""
    make_room()
    assert not folder.exists()


def test_stop_and_keep_profile_and_displays_reach_two_watching_kernels(kernel):
    kernel.run("""
        %%torch_distribute -n 2 --detach --name night --out steps --background
        import torch
        from IPython.display import HTML
        display(HTML("<i>early</i>"))
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        for steps in range(1, 10**9):
            optimizer.step()
            time.sleep(0.01)
            open(f"{HERE}/loop.reached", "w").close()
    """)
    reach(kernel, "loop")
    restart(kernel, kill=True)
    with second_kernel(kernel) as other:
        other.run("job = %torch_attach night")
        reply = kernel.start("job = %torch_attach night\ndisplay(job)\njob.wait()", in_browser=True)
        kernel.until(lambda: "<i>early</i>" in str(reply.widgets) and "Stop & keep" in str(reply.widgets))
        assert "time.sleep(0.01)" in other.value("job.profile(0.5).rows[0]['source']")
        kernel.click(reply, "Stop & keep")
        kernel.finish(reply)
        assert other.value("str(job.wait()), steps") == ("succeeded", kernel.value("steps"))


def test_kept_ranks_keep_their_state_through_a_restart(kernel):
    earlier_cells = f"{CLASSES}\nmodel, rate = Net(), 1"
    step = (
        "%%torch_distribute --on big{}\noptimizer.zero_grad(); ddp(torch.ones(1, 2)).sum().backward(); optimizer.step()"
    )
    kernel.run(earlier_cells)
    kernel.run("""
        %%torch_distribute -n 2 --on big --detach --gather pid
        ddp, pid = nn.parallel.DistributedDataParallel(model), os.getpid()
        optimizer = torch.optim.SGD(ddp.parameters(), rate)
        def fail(): raise ValueError("old cell")
    """)
    pids, bias = kernel.value("pid, model.block.bias.item()")
    kernel.run(step.format(""))
    with second_kernel(kernel) as other:
        assert f"process {kernel.pid}, is using them" in other.fail(step.format(""), "LaunchError").message
        assert "big: 2 ranks, local, CPU, detached" in other.run("%torch_ranks").text
        assert "are not this kernel's" in other.run("%torch_ranks stop --all").text
    kernel.run(step.format(" --background") + "\ngate('a')")
    reach(kernel, "a")
    assert "the ranks `big`" in restart(kernel, kill=True)

    kernel.run(earlier_cells + "\nrate = 5")
    reply = kernel.start(step.format(" --out model,seen --gather pid") + "\nseen = rate, model.training")
    open_gate(kernel, "a")
    assert "The ranks keep their own `rate`, `model` from before" in kernel.finish(reply).text
    assert kernel.value("pid, seen, type(model) is Net, model.block.bias.item()") == (
        pids,
        (1, True),
        True,
        pytest.approx(bias - 3 * 3, abs=1e-4),
    )
    assert "keep their own `rate`" in kernel.run("%%torch_distribute --on big\nrate").text  # It surely differs.
    kernel.run("rate = 7")
    assert "[rank 1] 7" in kernel.run("%%torch_distribute --on big\nprint(rate)").text
    assert 'raise ValueError("old cell")' in kernel.fail("%%torch_distribute --on big\nfail()", "RankError").traceback
    kernel.converse(debugging := kernel.start("%debug", in_browser=True), "p rate * 6", "q")
    assert "42" in debugging.text
    (ranks,) = json.loads(terminal(kernel, "list", "--json"))["ranks"]
    assert "have ended" in terminal(kernel, "cancel", ranks["id"])
    kernel.assert_no_job_is_left()


def test_detached_ranks_keep_their_idle_timeout(kernel):
    kernel.run("%config TorchDistribute.kept_idle_timeout = 1")
    kernel.run("%%torch_distribute -n 1 --on big --detach --background\ngate('a')")
    reach(kernel, "a")
    restart(kernel)
    open_gate(kernel, "a")
    kernel.assert_no_job_is_left(60)
    reply = kernel.run("%%torch_distribute -n 1 --on big\npass")
    assert ("they ran nothing for kept_idle_timeout" in reply.text, "are not detached" in reply.text) == (True, True)


def test_an_upgrade_harms_no_running_job(tmp_path):
    installed = shutil.copytree(Path(spark_torch_magic.__file__).parent, tmp_path / "site/spark_torch_magic")
    with Kernel(tmp_path, {"PYTHONPATH": str(installed.parent)}) as kernel:
        kernel.run(GATE)
        lazy = "gate('a')\nimport spark_torch_magic.runtime.scorer.arrow_tensors"  # No rank has imported it yet.
        kernel.run(f"%%torch_distribute -n 1 --on big --detach --background\n{lazy}")
        kernel.run("""
            %%torch_distribute -n 1 --detach --name night --restarts 1 --out seen --background
            import os
            os.environ["OMP_NUM_THREADS"] = "1"  # So that each attempt starts a new interpreter.
            gate("a")
            from spark_torch_magic import ParquetData
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
            seen = ParquetData.__name__
        """)
        reach(kernel, "a")
        kernel.restart(kill=True, load=False)
        shutil.copytree(installed, tmp_path / "aside")
        for file in installed.rglob("*.py"):
            file.write_text("raise ImportError('of another version')")
        open_gate(kernel, "a")
        wait_until(
            lambda: terminal(kernel, "list").count(" succeeded ") == 2 or "failed" in terminal(kernel, "list"), 120
        )
        shutil.rmtree(installed)
        (tmp_path / "aside").rename(installed)
        with (installed / "errors.py").open("a") as file:
            file.write("# A later version.\n")
        restart(kernel)
        kernel.run("job = %torch_attach big\njob.result()\n%torch_attach night")
        assert kernel.value("seen") == "ParquetData"
        assert "Another version" in kernel.fail("%%torch_distribute --on big\npass", "LaunchError").message
        assert "have ended" in kernel.run("%torch_ranks stop big").text


def test_trackers_go_on_without_the_kernel_or_say_that_they_will_not(kernel):
    kernel.run("""
        import mlflow, wandb
        from torch.utils.tensorboard import SummaryWriter
        from spark_torch_magic import report
        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        run_id, board, run = mlflow.start_run().info.run_id, SummaryWriter("board"), wandb.init(mode="offline")
    """)
    run_id = kernel.value("run_id")
    kernel.run("""
        %%torch_distribute -n 1 --detach --name night --background --job job
        run.summary["early"] = 7
        gate("a")
        report(step=3, loss=0.5)
        mlflow.log_param("late", 1)
        board.add_scalar("late", 2.0, 4)
        run.log({"late": 1})
    """)
    assert "W&B logging stops when this kernel ends" in str(kernel.value("job.notices"))
    wait_until(lambda: kernel.value("run.summary.get('early')") == 7, 120)
    restart(kernel)
    open_gate(kernel, "a")
    kernel.run(f"""
        job = %torch_attach night
        job.result()
        import mlflow
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        logged = mlflow.MlflowClient("sqlite:///mlflow.db").get_run({run_id!r}).data
        (point,) = EventAccumulator("board").Reload().Scalars("late")
    """)
    assert kernel.value("logged.metrics, logged.params, point.value") == ({"loss": 0.5}, {"late": "1"}, 2.0)
    assert "the kernel that had this run has ended" in str(kernel.value("job.notices"))


@pytest.mark.namespaces
def test_results_wait_for_room_in_a_full_home(tmp_path):
    (tmp_path / ".home").mkdir()
    with Kernel(tmp_path, prefix=with_small_disks(tmp_path / ".home", megabytes=24)) as kernel:
        kernel.run(GATE)
        reply = kernel.start("%%torch_distribute -n 1 --detach --out blob\ngate('a')\nblob = b'x' * 4_000_000")
        reach(kernel, "a")
        filler = Path(f"/proc/{kernel.pid}/root{tmp_path}/.home/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(24 << 20))
        open_gate(kernel, "a")
        kernel.until_printed(reply, "The results cannot be stored")
        filler.unlink()
        assert (kernel.finish(reply).error, kernel.value("len(blob)")) == ("", 4_000_000)


def test_a_new_kernel_knows_what_the_ranks_really_got_and_a_dead_ones_prompt_does_not_hold_them(kernel):
    kernel.run("rate = 1")
    kernel.run("%%torch_distribute -n 1 --on big --detach --background\nprint(rate)\ngate('a')")
    kernel.run("rate, fresh = 2, 9")
    kernel.run("%%torch_distribute --on big --background --name queued\nprint(rate, fresh)")
    restart(kernel, kill=True)
    terminal(kernel, "cancel", "queued")
    open_gate(kernel, "a")
    wait_until(lambda: " running " not in (said := terminal(kernel, "list")) and " starting " not in said, 120)
    kernel.run("rate, fresh = 2, 9\n%env LATER=set")
    cell = "%%torch_distribute --on big\nimport os\nprint(rate, fresh, os.environ.get('LATER'))\n1 / 0"
    reply = kernel.finish(kernel.start(cell))
    assert [
        words for words in ("keep their own `rate` from", "changed LATER", "1 9 None") if words not in reply.text
    ] == []
    assert kernel.prompt(kernel.start("%debug", in_browser=True))
    restart(kernel, kill=True)
    assert "[rank 0] 9" in kernel.run("%%torch_distribute --on big\nprint(fresh)").text
    kernel.run("%torch_ranks stop big")


def test_a_job_that_was_paused_at_the_restart_says_so_and_is_debugged_at_once(kernel):
    cell = "%%torch_distribute -n 1 --detach --out value\nvalue = 3\nbreakpoint()\nvalue += 1"
    assert kernel.prompt(kernel.start(cell, in_browser=True))
    address = re.fullmatch(r"Still running: `([0-9a-f]{8}-1)` \(paused\)\. .*\n", restart(kernel))[1]
    kernel.converse(kernel.start(f"job = %torch_attach {address}\n%debug", in_browser=True), "value *= 10", "c")
    assert kernel.value("str(job.wait()), value") == ("succeeded", 31)


def test_a_restart_that_comes_as_the_job_is_handed_over_does_not_cancel_it(kernel):
    kernel.run("""
        from spark_torch_magic.job.remote import detaching
        def submit_slowly(*arguments, real=detaching._submit):
            open("handing.reached", "w").close()
            while not get_ipython().exit_now:
                time.sleep(0.01)
            return real(*arguments)
        detaching._submit = submit_slowly
    """)
    kernel.start("%%torch_distribute -n 1 --detach --name night\ngate('a')")
    reach(kernel, "handing")
    restart(kernel)
    open_gate(kernel, "a")
    kernel.run("job = %torch_attach night\njob.result()")
