"""A training run with `resumable` that is killed at seeded, random moments, and compared with a plain loop."""

import collections
import contextlib
import os
import random
import signal
import time
import uuid

import fsspec
import psutil

from helpers.support import wait_until

# `train` returns every rank's whole weights, bit for bit, and its list of losses. Sizes do not divide evenly.
NOTEBOOK = """
def build(kind):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 22), nn.Tanh(), nn.Linear(22, 7), nn.LayerNorm(7), nn.Dropout(0.2))
    net.append(nn.Linear(7, 1))
    if kind == "plain":
        return net
    if kind == "ddp":
        return DDP(nn.Sequential(net, nn.Linear(1, 1), nn.BatchNorm1d(1)), bucket_cap_mb=0.0005)
    from torch.distributed.device_mesh import init_device_mesh
    size = dist.get_world_size()
    shape, names = ((size // 2, 2), ("dp", "tp")) if kind in ("hsdp", "both") else ((size,), (kind,))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    if kind in ("tp", "both"):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        net[0], net[2] = nn.Linear(6, 24), nn.Linear(24, 7)
        parallelize_module(net, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if kind != "tp":
        from torch.distributed.fsdp import fully_shard
        for part in (net[0], net):
            fully_shard(part, mesh=mesh["dp"] if kind == "both" else mesh)
    return net

def whole(state):
    return {key: (each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for key, each in state.items()}

def train(kind, loop, every=None, accumulate=1, epochs=3, at_step=lambda step: None, table=None):
    from torch.utils.data import DataLoader
    model, rank = build(kind), dist.get_rank()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    if hasattr(torch.amp, "GradScaler"):
        scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=5, enabled=kind in ("ddp", "fsdp"))
    else:
        scaler = torch.cuda.amp.GradScaler(enabled=False)
    torch.manual_seed(0 if kind in ("tp", "both") else rank)
    loader, losses = DataLoader(torch.randn(60, 6), 5, shuffle=True), []
    loader = loader if table is None else table.loader(5, shuffle=True)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, losses=losses)
    for epoch in loop(range(epochs), every=every, **state):
        for index, x in loop(enumerate(loader)):
            at_step(len(losses))
            x = x if table is None else x["x"]
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            scaler.scale(loss).backward()
            if (index + 1) % accumulate == 0:
                scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
            losses.append(loss.item())
        scheduler.step()
    return whole(dict(model.named_parameters())), losses, scaler.state_dict()

def write_table(ranks):
    import pyarrow.parquet, spark_torch_magic
    rows = torch.randn(60 * ranks, 6, generator=torch.Generator().manual_seed(0)).tolist()
    pyarrow.parquet.write_table(pyarrow.table({"x": rows}), f"{HERE}/rows.parquet", row_group_size=1)
    return spark_torch_magic.ParquetData(f"{HERE}/rows.parquet")

def plain_loop(iterable, **_):
    return iterable
"""
KILLED = """
    %%torch_distribute --background --job job -n {ranks} --gather got --restarts 5 --checkpoint-dir {folder}
    build({kind!r})
    attempt = f"attempt{{os.environ['TORCHELASTIC_RESTART_COUNT']}}"
    def at_step(step):
        rank or check_in(f"{{attempt}} step{{step}}")
        time.sleep(0.015)
    check_in(f"{{attempt}} rank{{rank}}")
    got = train({kind!r}, resumable, {every!r}, {accumulate}, at_step=at_step, table={table})
    at_step(99)
    while not os.path.exists(f"{{HERE}}/struck.pids"):
        time.sleep(0.01)
"""
_references = {}


def reference(place, kind, ranks, accumulate=1, epochs=3, table=None):
    """Each rank's result of the same training in plain loops."""
    if (key := (place.name, kind, ranks, accumulate, epochs, table)) not in _references:
        call = f"train({kind!r}, plain_loop, None, {accumulate}, {epochs}, table={table})"
        place.kernel.run(f"%%torch_distribute -n {ranks} --gather got\ngot = {call}")
        _references[key] = place.kernel.value("got")
    return _references[key]


def play(place, seed, s3=None):
    """Returns counts of what happened. With `s3`, the kernel and any executors must have its variables."""
    draw, kernel, counts = random.Random(seed), place.kernel, collections.Counter()
    kind, ranks = ["ddp", "fsdp"][seed % 2], draw.choice([2, 2, 3]) if place.name == "local" else 2
    every, accumulate = draw.choice([1, 2, 5, "0.1s"]), draw.choice([1, 1, 3])
    is_remote = s3 is not None and seed // 2 % 2
    folder = f"{s3.new_bucket()}/run" if is_remote else str(kernel.folder.parent / uuid.uuid4().hex)
    files = s3.files if is_remote else fsspec.filesystem("file")
    place.reset()
    kernel.run(NOTEBOOK)
    if table := "table" if seed // 4 % 2 else None:
        kernel.run(f"table = write_table({ranks})")
    expected, notices = reference(place, kind, ranks, accumulate, table=table), []
    cell = KILLED.format(ranks=ranks, folder=folder, kind=kind, every=every, accumulate=accumulate, table=table)
    kernel.run(cell)
    attempt = 0
    for step in sorted(draw.choices(range(36), k=draw.randint(1, 5))):
        victim = psutil.Process(draw.choice(place.pids(*(f"attempt{attempt} rank{each}" for each in range(ranks)))))
        how = draw.choice(["SIGKILL"] * 5 + ["SIGTERM", "the agent's death", "Cancel"])
        if draw.random() < 0.85:  # Otherwise it comes as the attempt starts or resumes.
            _wait_for_step(place, attempt, step)
        time.sleep(draw.uniform(0, 0.06))  # The random moment.
        counts[how], attempt = counts[how] + 1, attempt + 1
        if how == "Cancel":
            assert kernel.value("job.cancel(), str(job.wait())") == (None, "cancelled")
            notices += kernel.value("job.notices")
            for file in place.meeting_point.glob("attempt*.pids"):
                file.unlink()
            kernel.run(cell)
            attempt = 0
            continue
        victim = victim.parent() if how == "the agent's death" else victim
        os.kill(victim.pid, signal.SIGTERM if how == "SIGTERM" else signal.SIGKILL)
        wait_until(lambda victim=victim: _has_ended(victim))
        stored = {path.rpartition(".stm-v2/")[::2] for path in files.find(folder)}
        counts["kills in a save"] += any((name, "checkpoint.json") not in stored for name, _ in stored if name)
    (place.meeting_point / "struck.pids").touch()
    kernel.run("job.result()")
    place.assert_idle()
    notices += kernel.value("job.notices")
    assert kernel.value("got") == expected, notices
    expected_starts = (
        "Restart ",
        "Resuming from ",
        "Saved ",
        "Nothing was left to do",
        "The loop's iteration did not end",
    )
    expected_starts += ("Checkpoints go through the notebook",) * (place.name == "connect")
    assert [each for each in notices if not each.startswith(expected_starts)] == []
    counts["resumes in an epoch"] = sum(each.startswith("Resuming") and "inside it" in each for each in notices)
    counts["ParquetData"] = int(bool(table))
    return counts + collections.Counter([place.name, kind, "S3" if is_remote else "folder", f"{ranks} ranks"])


def _wait_for_step(place, attempt, step):
    def steps():
        return [
            int(file.stem.rpartition("step")[2]) for file in place.meeting_point.glob(f"attempt{attempt} step*.pids")
        ]

    wait_until(lambda: max(steps(), default=-1) >= step, 120, f"step {step}")


def _has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
