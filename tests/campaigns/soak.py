"""`make soak`: too long for the ordinary suite."""

import psutil
import pytest
from helpers.support import marked_processes, wait_until, warm_processes

CELL = """
    %%torch_distribute --out model --display {}
    model = DDP(nn.Linear(8, 8))
    model(torch.ones(8)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    print("done")
"""


@pytest.mark.timeout(1200)
def test_200_ddp_jobs_leave_nothing_behind(kernel):
    def resources():
        process, (warm,) = psutil.Process(kernel.pid), warm_processes(kernel.marker)
        return {
            "processes": len(marked_processes(kernel.marker)),
            "zombies": sum(child.status() == psutil.STATUS_ZOMBIE for child in process.children(recursive=True)),
            "threads": process.num_threads(),
            "descriptors": process.num_fds() + warm.num_fds(),
            "files": len(list(kernel.temp.rglob("*"))),
        }

    for display in ("text", "widgets"):
        kernel.run(CELL.format(display))
    before = resources()
    for number in range(200):
        kernel.run(CELL.format(("text", "widgets")[number % 2]))
    wait_until(lambda: all(now <= before[name] for name, now in resources().items()), 10, f"a return to {before}")
