"""Sharded checkpoints with real CUDA and NCCL."""

import pytest
import torch

from spark_torch_magic import RankError

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6 on")

NOTEBOOK = """
    from torch.distributed.fsdp import fully_shard
    from spark_torch_magic import load_checkpoint, save_checkpoint

    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))

    def train(model, steps, device, saved=None):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.arange(12.0, device=device).view(4, 3) / 10) - 1).square().mean().backward()
            optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
"""


@pytest.mark.parametrize("fewer", [0, 1])
def test_fsdp2_resumes_whatever_the_default_device(notebook, gpus, tmp_path, fewer):
    notebook.run(NOTEBOOK)
    cell = """
        saved, model = load_checkpoint(), build(int(resumes))
        torch.set_default_device(device)
        save_checkpoint(train(fully_shard(model.to(device)), 2, device, saved))
    """
    for notebook["resumes"], ranks in ((False, gpus), (True, max(1, gpus - fewer))):
        notebook.distribute(f"-n {ranks} --checkpoint-dir {tmp_path}", cell)
    notebook.run("expected = train(build(0), 4, 'cpu')")
    saved = torch.load(tmp_path / "checkpoint-000002.stm-v1.pt", weights_only=True)
    torch.testing.assert_close(saved["model"], notebook["expected"]["model"], atol=1e-4, rtol=1e-3)


def test_rank_0_cannot_save_a_shard_while_the_others_wait_in_nccl(notebook, gpus, tmp_path):
    if gpus < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    notebook.run(NOTEBOOK)
    cell = """
        state = train(model := fully_shard(build(0).to(device)), 1, device)
        if rank == 0:
            save_checkpoint(state)
        train(model, 1, device)
        torch.cuda.synchronize()
    """
    with pytest.raises(RankError, match="Call save_checkpoint on every rank"):
        notebook.distribute(f"-n {gpus} --checkpoint-dir {tmp_path}", cell)


@pytest.mark.parametrize("wrap", ["fully_shard", "nn.parallel.DistributedDataParallel"])
def test_a_resumable_loop_with_dropout_and_a_scaler_goes_on_bit_for_bit(notebook, gpus, tmp_path, wrap):
    notebook.run(NOTEBOOK + "    import os; from spark_torch_magic import resumable")
    cell = f"""
        model = {wrap}(build(0).append(nn.Dropout(0.3)).to(device))
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler(growth_interval=3)
        totals = {{"loss": torch.zeros((), device=device)}}
        for step in resumable(range(12), model=model, optimizer=optimizer, scaler=scaler, totals=totals, every=5):
            assert (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) != (failing, "0")
            loss = model(torch.rand(16, 3, device=device) + rank).square().mean()
            optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
            totals["loss"] = totals["loss"] + loss.detach()
    """
    results = []
    for notebook["failing"] in (None, 7):
        notebook.distribute(
            f"-n {gpus} --restarts 1 --checkpoint-dir {tmp_path}/{len(results)} --out model,totals", cell
        )
        results.append([notebook["model"].state_dict(), notebook["totals"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
