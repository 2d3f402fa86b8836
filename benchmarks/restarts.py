"""The time from a rank's SIGKILL to the first training step of the next attempt, which resumes a checkpoint."""

import os
import signal
import time

from harness import main, show, target

# isort: split
from helpers.places import open_place
from helpers.sparks import ConnectServer

TRAIN = """
    %%torch_distribute -n 2 --restarts 1 --background --job job --checkpoint-dir {{os.urandom(4).hex()}}
    {}
    model, attempt = DDP(nn.Linear(8, 1)), os.environ["TORCHELASTIC_RESTART_COUNT"]
    optimizer = torch.optim.Adam(model.parameters())
    for step in resumable(range(10**9), model=model, optimizer=optimizer, every=20):
        optimizer.zero_grad(); model(torch.ones(4, 8)).sum().backward(); optimizer.step()
        if step == 50 or attempt == "1": check_in(f"{{attempt}}-{{rank}}")
        if attempt == "1":
            assert step
            break
        time.sleep(0.01)
"""


def restart(place, victim, imports="", seconds=1):
    place.reset()
    place.kernel.run(TRAIN.format(imports))
    ranks = place.pids("0-0", "0-1")
    time.sleep(seconds)
    start = time.perf_counter()
    os.kill(ranks[victim], signal.SIGKILL)
    place.pids("1-0", "1-1")
    taken = time.perf_counter() - start
    place.kernel.run("job.result()")
    return taken


def measure(place, rounds, limit):
    samples = {"torch alone": [restart(place, number % 2) for number in range(2 * rounds)]}
    samples["first job with scikit-learn"] = [restart(place, 0, "import sklearn.linear_model, pandas", 20)]
    target("seconds to the next step", max(show(f"A restart, {place.name}", samples).values()), at_most=limit)


def local(stack, folder, rounds):
    measure(stack.enter_context(open_place("local", folder)), rounds, 2)


def classic(stack, folder, rounds):
    measure(stack.enter_context(open_place("spark-cluster", folder)), rounds, 5)


def connect(stack, folder, rounds):
    server = stack.enter_context(ConnectServer(folder))
    measure(stack.enter_context(open_place("connect-direct", folder, server)), rounds, 5)


if __name__ == "__main__":
    main(__doc__, [local, classic, connect])
