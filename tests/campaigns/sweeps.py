"""`make campaign`: 40 sweeps that are struck 1 to 4 times each, and rerun. To replay one, pass `-k seed17-`."""

import collections
import contextlib
import os
import random
import signal
import time

import pytest
from helpers.detached import restart
from helpers.kernels import Kernel

RATES, STEPS = [0.01, 0.1, 0.03, 0.001], 6
EARLIER = f"""
import os, time, torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from spark_torch_magic import report, resumable
HERE, space = os.getcwd(), {{"lr": {RATES}}}
class Net(nn.Linear):
    def forward(self, x): return super().forward(nn.functional.dropout(x))
"""
WRAPPERS = ["DistributedDataParallel(Net(4, 2))", 'fully_shard(Net(4, 2), mesh=init_device_mesh("cpu", (2,)))']
TRAIN = """
model = {wrapped}
optimizer = torch.optim.Adam(model.parameters(), lr)
for step in {loop}:
    optimizer.zero_grad(); (loss := model(torch.rand(4, 4) + rank).square().mean()).backward(); optimizer.step()
    report(step=step, loss=loss)
    if rank == 0: open(f"{{HERE}}/steps", "a").write(f"{{os.getpid()}} ")
    time.sleep(0.02)
"""


def strike(kernel, cell, draw):
    """Run the cell, and strike after some of its steps. Returns what was struck, or None if the cell ended first."""
    (steps := kernel.folder / "steps").write_text("")
    kind, count = draw.choice(["kernel", "interrupt", "rank"]), draw.choice([1, STEPS, draw.randint(1, 2 * STEPS)])
    reply = kernel.start(cell)
    kernel.until(lambda: reply.done or len(steps.read_text().split()) >= count)
    if reply.done:
        assert not reply.error, reply
        return None
    time.sleep(draw.choice([0, draw.uniform(0, 0.2)]))
    if kind == "kernel":
        restart(kernel, kill=True)
        kernel.run(EARLIER)
    elif kind == "interrupt":
        kernel.interrupt()
        kernel.finish(reply)
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(steps.read_text().split()[-1]), signal.SIGKILL)
        assert not kernel.finish(reply).error, reply
    kernel.assert_no_job_is_left()
    return kind


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, id=f"seed{seed}-", marks=pytest.mark.part(f"sweeps{seed % 2}")) for seed in range(40)]
)
def test_a_struck_sweep_ends_as_single_jobs_do(tmp_path, seed, record_property):
    draw, line = random.Random(seed), f"%%torch_distribute -n 2 --cpu --seed {seed} --out model"
    wrapped, plain = draw.choice(WRAPPERS), f"range({STEPS})"
    loop = f"resumable({plain}, model=model, optimizer=optimizer, every={draw.choice([1, 2, 4])})"
    options = f"--parallel {draw.randint(1, 2)} --restarts {draw.randint(0, 1)} --checkpoint-dir run"
    cell = f"{line} --sweep space --minimize loss --job sweep {options}{TRAIN.format(wrapped=wrapped, loop=loop)}"
    with Kernel(tmp_path) as kernel:
        kernel.run(EARLIER)
        struck = [strike(kernel, cell, draw) for _ in range(draw.randint(1, 4))]
        kernel.run(cell)
        losses = kernel.value("dict(zip(sweep.table().lr, sweep.table().loss))")
        best = kernel.value("type(model) is Net, sweep.best_params['lr'], model.weight.tolist()")
        expected = {}
        for rate in RATES:
            kernel.run(f"lr = {rate}")
            kernel.run(f"{line} --job job{TRAIN.format(wrapped=wrapped, loop=plain)}")
            last_of_each_rank = f"[each['loss'] for each in job.metrics if each['step'] == {STEPS - 1}]"
            expected[rate] = kernel.value(f"sum({last_of_each_rank}) / 2, model.weight.tolist()")
        assert losses == pytest.approx({rate: loss for rate, (loss, _) in expected.items()})
        rate = min(expected, key=expected.get)
        assert best == (True, rate, expected[rate][1])
        kernel.assert_no_job_is_left()
    record_property("struck sweep", dict(collections.Counter(filter(None, struck))))
