"""Runs cells on one set of kept ranks, under a name that no other test has used."""

import itertools
import textwrap

_numbers = itertools.count(1)
# A model whose every step moves its weights, in `model`, `optimizer` and `step()`.
MODELS = {
    "ddp": "model = DDP(net)",
    "fsdp2": """
from torch.distributed.fsdp import fully_shard
mesh = dist.init_device_mesh("cpu", (world_size,))
fully_shard(net[0], mesh=mesh); model = fully_shard(net, mesh=mesh)""",
}
TRAINING = """
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
{wrap}
optimizer = torch.optim.SGD(model.parameters(), 0.001, foreach=False)
steps = 0
def step(before_backward=lambda: None):
    global steps
    optimizer.zero_grad()
    loss = model(torch.full((3, 4), rank + 1.0)).square().mean()
    before_backward()
    loss.backward()
    steps += 1
    optimizer.step()
"""
# The same steps in one process, as `reference(steps)`.
REFERENCE = """
def reference(steps, ranks=2):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.001)
    for _ in range(steps):
        optimizer.zero_grad()
        net(torch.arange(1.0, ranks + 1)[:, None].expand(-1, 4)).square().mean().backward()
        optimizer.step()
    return net
def distance(one, other):
    return max((a - b).abs().max().item() for a, b in zip(one.parameters(), other.parameters(), strict=True))
"""


def training(kind):
    return TRAINING.format(wrap=MODELS[kind])


class Kept:
    def __init__(self, place):
        self.place, self.kernel = place, place.kernel
        self.label = f"ranks{next(_numbers)}"

    def cell(self, body, options=""):
        return f"%%torch_distribute --on {self.label} --job job {options}\n{textwrap.dedent(body).lstrip()}"

    def run(self, body, options=""):
        return self.kernel.run(self.cell(body, options))

    def start(self, body, options="", **more):
        return self.kernel.start(self.cell(body, options), **more)

    def fail(self, body, error, options=""):
        return self.kernel.fail(self.cell(body, options), error)

    def each(self, expression, options=""):
        """A literal's value on every rank."""
        self.run(f"_got = {expression}", f"--gather _got {options}")
        return self.kernel.value("_got")

    @property
    def notices(self):
        return self.kernel.value("job.notices")

    def lend(self):
        yield self
        self.kernel.run("%torch_ranks stop --all")
