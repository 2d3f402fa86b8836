"""Training that a kill at a seeded, random moment must not change."""

import contextlib
import random
import time

import psutil

from helpers.support import executor_of, wait_until

TRAIN = """
    %%torch_distribute --background --job job --out weights --restarts 2 --grace 0.5 --checkpoint-dir {}
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer, first = torch.optim.Adam(model.parameters(), 0.05), 0
    if saved := load_checkpoint():
        model.load_state_dict(saved["model"]); optimizer.load_state_dict(saved["optimizer"]); first = saved["step"]
    ddp = DDP(model)
    check_in(f"rank{{rank}}")
    for step in range(first, 40):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step * world_size + rank))
        optimizer.zero_grad(); (ddp(x) - x.sum(1, keepdim=True)).square().mean().backward(); optimizer.step()
        save_checkpoint(dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step + 1))
        time.sleep(0.02)
    while not os.path.exists(f"{{HERE}}/struck.pids"):
        time.sleep(0.01)
    weights = model.weight.tolist()
"""


def train(place, folder, strike=None):
    place.reset()
    place.kernel.run(TRAIN.format(folder))
    ranks = place.pids("rank0", "rank1")
    if strike:
        strike(ranks)
    (place.meeting_point / "struck.pids").touch()
    place.kernel.run("job.result()")
    place.assert_idle()
    return place.kernel.value("weights")


def assert_survives(place, seed, victims):
    """The run ends with the weights of one that nobody disturbed."""
    chance = random.Random(seed)
    if not hasattr(place, "undisturbed"):
        place.undisturbed = train(place, "undisturbed")

    def strike(ranks):
        victim, kind = psutil.Process(chance.choice(ranks)), chance.choice(victims)
        if kind == "agent":
            victim = victim.parent()
        elif kind == "executor":
            victim = executor_of(victim.pid)
        time.sleep(chance.uniform(0, 1))  # The random moment.
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
        wait_until(lambda: not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE)

    assert train(place, f"seed{seed}", strike) == place.undisturbed
    assert any(notice.startswith("Restart 1") for notice in place.kernel.value("job.notices"))
