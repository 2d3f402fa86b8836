"""Real CUDA and NCCL, on one GPU or up to four. With one, NCCL has one rank, and two ranks share it over gloo."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from spark_torch_magic import RankError

NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 1)
        def forward(self, x):
            return self.down(self.up(x).relu())

    X = torch.randn(60, 8, generator=torch.Generator().manual_seed(1))

    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(5):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model
"""
# A program of its own, since the other tests start CUDA in this process.
WARM_RERUNS = """
import os, torch
from pathlib import Path
from spark_torch_magic import TorchDistributor

def train():
    agent = os.getppid()
    forked = Path("/proc/self/cmdline").read_bytes() == Path(f"/proc/{agent}/cmdline").read_bytes()
    return forked, torch.ones(2, device="cuda").sum().item(), has_context(agent)

def has_context(pid):
    return any("nvidia-uvm" in os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())

for _ in range(2):
    assert (got := TorchDistributor(1).run(train)) == (True, 2, False), got
children = [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]
(warm,) = (pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == "stm-warm\\n")
assert not has_context(warm) and not has_context("self") and not torch.cuda.is_initialized()
"""


@pytest.fixture(params=["nccl", "shared"])
def ranks(request, gpus):
    """The options for one rank on each GPU, or for one rank more than that, and the backend to expect."""
    if request.param == "nccl":
        return f"-n {gpus}", "nccl"
    if torch.cuda.device_count() > gpus:
        return "-n 2 --env CUDA_VISIBLE_DEVICES=0", "gloo"
    return f"-n {gpus + 1}", "gloo"


def assert_trained_as_on_one_cpu(notebook):
    notebook.run("expected = train(Net(), X)")
    assert type(notebook["model"]) is notebook["Net"]
    torch.testing.assert_close(notebook["model"].state_dict(), notebook["expected"].state_dict(), atol=1e-4, rtol=1e-3)


def test_ranks_are_warm_forks_and_only_they_have_a_cuda_context():
    subprocess.run([sys.executable, "-c", WARM_RERUNS], cwd=Path(__file__).parents[2], check=True, timeout=300)


@pytest.mark.parametrize("launcher", ["builtin", "torchrun"])
def test_ddp_trains_and_its_model_comes_back_on_the_cpu(notebook, ranks, launcher):
    notebook.run(NET)
    cell = """
        model = train(nn.parallel.DistributedDataParallel(Net().to(device)), X.chunk(world_size)[rank].to(device))
        seen = dist.get_backend(), device == torch.device("cuda", torch.cuda.current_device())
    """
    notebook.distribute(f"{ranks[0]} --launcher {launcher} --out model --gather seen", cell)
    assert set(notebook["seen"]) == {(ranks[1], True)}
    assert_trained_as_on_one_cpu(notebook)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6 on")
def test_fsdp2_comes_back_whole_whatever_the_default_device(notebook, gpus):
    notebook.run(NET)
    cell = """
        from torch.distributed.fsdp import fully_shard
        model = Net().to(device)
        fully_shard(model.up)
        train(fully_shard(model), X.chunk(world_size)[rank].to(device))
        torch.set_default_device(device)
    """
    notebook.distribute(f"-n {gpus} --out model", cell)
    assert_trained_as_on_one_cpu(notebook)


@pytest.mark.parametrize("own_group", ["", "dist.init_process_group('nccl', device_id=device)"])
def test_a_group_takes_both_kinds_of_tensor_and_a_rank_may_end_on_a_collective(notebook, ranks, own_group):
    cell = f"""
        {own_group}
        dist.all_reduce(on_cpu := torch.ones(1))
        time.sleep(1 if rank == 0 else 0)
        dist.all_reduce(on_gpu := torch.ones(1 << 20, device=device), async_op=True)
    """
    notebook.distribute(f"{ranks[0]} --gather on_cpu,on_gpu", cell)
    count = len(notebook["on_gpu"])
    assert {each.mean().item() for each in notebook["on_cpu"] + notebook["on_gpu"]} == {count}


def test_gpu_tensors_travel_both_ways(notebook, ranks):
    notebook.run("big = torch.arange(1 << 20, device='cuda'); tail = big[-2:]; small = torch.ones(2).bfloat16().cuda()")
    cell = "here = {big.device, tail.device, small.device} == {device}; big += 1; small *= 3"
    notebook.distribute(f"{ranks[0]} --out tail,small --gather here", cell)
    assert all(notebook["here"])
    assert (notebook["tail"].tolist(), notebook["tail"].device.type) == ([(1 << 20) - 1, 1 << 20], "cpu")
    assert (notebook["small"].tolist(), notebook["small"].dtype) == ([3, 3], torch.bfloat16)


def test_report_reads_gpu_values_in_order_and_on_any_stream(notebook):
    cell = """
        with torch.cuda.stream(torch.cuda.Stream()):
            loss = torch.zeros(1, device=device)
            for step in range(200):
                torch.cuda._sleep(1_000_000)  # So that the host runs ahead.
                report(loss=loss.add_(1))
    """
    assert [point["loss"] for point in notebook.distribute("-n 1", cell).metrics] == list(range(1, 201))


def test_running_out_of_memory_is_the_ranks_own_error(notebook, ranks):
    with pytest.raises(RankError, match="out of memory") as caught:
        notebook.distribute(ranks[0], "if rank == 0: torch.empty(1 << 42, device=device)\ndist.barrier()")
    assert (caught.value.rank, type(caught.value.__cause__)) == (0, torch.cuda.OutOfMemoryError)


@pytest.mark.parametrize("then", ["bad.sum().item()", "pass"], ids=["in the cell", "after its last line"])
def test_a_device_side_assert_fails_the_job_even_after_a_report(notebook, then):
    cell = f"""
        bad = torch.ones(3, device=device)[torch.tensor([7], device=device)]
        report(loss=bad)
        {then}
    """
    with pytest.raises(RankError, match="device-side assert"):
        notebook.distribute("-n 1 --backend none", cell)
    notebook.distribute("-n 1 --out fine", "fine = torch.ones(1, device=device).item()")
    assert notebook["fine"] == 1


def test_a_device_side_assert_under_ddp_is_quoted_and_not_called_a_missed_collective(notebook, gpus):
    cell = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).to(device))
        for label in [0] * 5 + [7] * 100:
            loss = nn.functional.cross_entropy(model(torch.ones(1, 4, device=device)), torch.tensor([label]).to(device))
            loss.backward()
            report(loss=loss)
    """
    with pytest.raises(RankError, match=r"Assertion `.*n_classes` failed") as caught:
        notebook.distribute(f"-n {gpus}", cell)
    assert "did not join" not in str(caught.value)


def test_a_variable_that_comes_too_late_gets_a_notice(notebook, capsys):
    notebook.distribute("-n 1", "os.environ['CUDA_LAUNCH_BLOCKING'] = '1'")
    assert "--env CUDA_LAUNCH_BLOCKING" in capsys.readouterr().out


def test_cancel_inside_a_collective_frees_the_gpus_memory(notebook, gpus):
    def free_bytes():
        notebook.distribute("-n 1 --out free", "free = torch.cuda.mem_get_info()[0]")
        return notebook["free"]

    before = free_bytes()
    cell = f"""
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        held = torch.empty({before // 4}, dtype=torch.uint8, device=device)
        dist.all_reduce(torch.ones(1, device=device)); torch.cuda.synchronize()
        print("ready")
        if rank == 0:
            dist.all_reduce(torch.ones(1, device=device)); torch.cuda.synchronize()
        time.sleep(600)
    """
    job = notebook.distribute(f"-n {max(2, gpus)} --background --grace 1", cell)
    while job.logs().count("ready") < max(2, gpus) or "all_reduce" not in job.stacks()[0]:
        assert job.status in ("starting", "running"), job.logs()
        time.sleep(0.05)
    assert free_bytes() < before * 7 / 8
    job.cancel()
    assert job.wait(30) == "cancelled"
    assert free_bytes() > before * 7 / 8


def test_the_profile_gives_gpu_time_to_the_line_that_launched_it(notebook):
    cell = """\
        x = torch.randn(8192, 8192, device=device)
        for _ in range(40):
            y = x @ x
            y[0, 0].item()
    """
    rows = [row for row in notebook.distribute("-n 1 --profile", cell).profile().rows if row["kind"] == "compute"]
    assert rows[0]["source"] == "y = x @ x"
    assert sum(row["seconds"] for row in rows if "item()" in row["source"]) < rows[0]["seconds"] / 10


def test_the_profile_blames_a_slow_line_on_the_cpu_while_the_gpu_idles(notebook):
    cell = """\
        x = torch.randn(512, 512, device=device)
        for _ in range(20):
            time.sleep(0.2)
            (x @ x)[0, 0].item()
    """
    assert notebook.distribute("-n 1 --profile", cell).profile().rows[0]["source"] == "time.sleep(0.2)"


def test_a_large_gpu_tensor_is_reused_and_never_stale(notebook):
    notebook.run("big = torch.rand(3 << 20, device='cuda')")
    for _ in range(2):
        notebook.run("big[0] += 1")
        notebook.distribute("-n 1 --out seen", "seen = big.is_cuda, big[0].item()")
        assert notebook["seen"] == (True, notebook["big"][0].item())


def test_jobs_at_the_same_time_get_gpus_of_their_own(notebook, gpus, tmp_path):
    cell = f"""
        uuid = str(torch.cuda.get_device_properties(device).uuid)
        while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.01)
    """
    jobs = [notebook.distribute("-n 1 --background --out uuid", cell) for _ in range(gpus)]
    (tmp_path / "go").touch()
    assert len({job.result()["uuid"] for job in jobs}) == gpus


def test_a_sweep_runs_a_trial_on_each_gpu(notebook, gpus):
    notebook["space"] = {"number": range(gpus)}
    cell = "report(gpu=hash(str(torch.cuda.get_device_properties(device).uuid)) % 10**9 + 0 * number); time.sleep(2)"
    sweep = notebook.distribute("-n 1 --sweep space", cell)
    assert len({point["gpu"] for point in sweep.metrics}) == gpus


def test_predict_makes_its_gpu_current_and_moves_the_tensors_that_it_needs(gpus, tmp_path):
    """In a process of its own, as on an executor, since this one must not get a CUDA context."""
    program = f"""
import pickle, pathlib, pyarrow as pa, torch
from spark_torch_magic.runtime.protocol.scoring_plan import *
from spark_torch_magic.runtime.scorer import scoring_task, worker_models
from spark_torch_magic.scoring import model_transfer
scale = torch.full((1,), 3.0)
packed = model_transfer.pack(lambda x: x * scale + torch.ones(1).cuda())
worker_models._choose_device = lambda _: "cuda:{gpus - 1}"
worker_models.processes.PACKAGE_FOLDER = pathlib.Path({str(tmp_path / "a/b")!r})
files = (PackedFile(each.digest, each.mapped()[:]) for each in packed[:2])
plan = ScoringPlan(*files, (Source("x"),), (Input("x", (0,), False, None),), "positional", 8, "float32", True)
print(next(scoring_task.score(pickle.dumps((plan, pa.float32())), [pa.array([2.0])])).to_pylist())
"""
    pytest.importorskip("pyspark")
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[7.0]\n"
