"""What the panel, the checks and the profiler take from training, beside plain torchrun."""

import contextlib
import random
import socket
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import main, show, take_turns, target
from launch import MAGIC, torchrun, warmed

# isort: split
from helpers.kept import Kept, training
from helpers.places import open_place
from helpers.support import marked_processes

BURSTS, STEPS_A_BURST = 20, 120
PATIENCE = 120
MODEL = """\
import socket, time, torch, torch.distributed as dist
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer, x = torch.optim.SGD(model.parameters(), 0.001), torch.randn(128, 256)
"""
BURST = textwrap.indent(
    f"""\
for step in range({STEPS_A_BURST}):
    optimizer.zero_grad(); loss = model(x).square().mean(); loss.backward(); optimizer.step()
    print("step", step, "loss", loss.item())
""",
    "    ",
)


@contextlib.contextmanager
def job_in_bursts(run, marker=None):
    """Start a job, and yield a function that lets it train for one burst and returns its steps a second.

    Between bursts the marked processes are suspended, so that a kernel costs nothing in another job's turn.
    """
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server.settimeout(PATIENCE)
        turns = f"line = socket.create_connection({server.getsockname()})\nwhile line.recv(1):\n"
        job = pool.submit(run, f"{MODEL}{turns}{BURST}    line.send(b'.')\n")
        lines = [stack.enter_context(server.accept()[0]) for _ in range(2)]
        processes = marked_processes(marker) if marker else []

        def resume():
            for process in processes:
                process.resume()

        def burst():
            resume()
            start = time.perf_counter()
            for line in lines:
                line.send(b".")
            assert all(line.recv(1) for line in lines), "A rank has ended."
            seconds = time.perf_counter() - start
            for process in processes:
                process.suspend()
            return STEPS_A_BURST / seconds

        stack.callback(resume)
        burst()  # The first steps, and the opening of the panel, count in `whole_runs`.
        yield burst
    job.result()


def in_bursts(stack, folder, rounds):
    """A virtual machine's speed drifts by a quarter within a minute, so the jobs take turns of under a second."""
    plain, profiled = warmed(stack, folder), warmed(stack, folder)
    jobs = {
        "ours": (lambda code: plain.run(f"{MAGIC}\n{code}"), plain.marker),
        "profiled": (lambda code: profiled.run(f"{MAGIC} --profile\n{code}"), profiled.marker),
        "torchrun": (partial(torchrun, folder),),
        "torchrun again": (partial(torchrun, folder / "again"),),
    }
    (folder / "again").mkdir()
    samples, chance = {name: [] for name in jobs}, random.Random(0)
    for _ in range(2 * rounds):
        with contextlib.ExitStack() as running:
            bursts = {name: running.enter_context(job_in_bursts(*job)) for name, job in jobs.items()}
            for _ in range(BURSTS):
                for name in chance.sample(list(jobs), len(jobs)):
                    samples[name].append(bursts[name]())
    show("Training that prints each step, with the panel and the checks on, in bursts", samples, "steps/s")

    def share(name):
        return statistics.harmonic_mean(samples[name]) / statistics.harmonic_mean(samples["torchrun"])

    print(f"  the noise: torchrun again has {share('torchrun again'):.3f} of its own rate")
    target("share of torchrun's rate", share("ours"), at_least=0.99)
    target("the same while profiling", share("profiled"), at_least=0.95)


def whole_runs(stack, folder, rounds):
    ours = warmed(stack, folder)
    loop = f"""\
{MODEL}start, steps, going = time.perf_counter(), 0, torch.ones(1)
while going:
{BURST}    steps += {STEPS_A_BURST}
    going.fill_(time.perf_counter() - start < 10); dist.broadcast(going, 0)
if dist.get_rank() == 0:
    with open("rate", "w") as file: file.write(str(steps / (time.perf_counter() - start)))
"""

    def rate(_):
        return float((folder / "rate").read_text())

    samples = take_turns(
        2 * rounds,
        ours=lambda: rate(ours.run(f"{MAGIC}\n{loop}")),
        torchrun=lambda: rate(torchrun(folder, loop)),
        profiled=lambda: rate(ours.run(f"{MAGIC} --profile\n{loop}")),
    )
    median = show("The same in whole runs of 10 s", samples, "steps/s")
    target("share of torchrun's rate", median["ours"] / median["torchrun"], at_least=0.99)
    target("the same while profiling", median["profiled"] / median["torchrun"], at_least=0.95)


def watching(stack, folder, rounds):
    """The machine's drift hides a cost of 1% in long runs, so these are short, and compared in pairs."""
    place = stack.enter_context(open_place("local", folder))
    kept, kernel = Kept(place), place.kernel
    place.reset()
    kept.run(training("ddp").replace("(4, 8)", "(4, 8192)").replace("(8, 2)", "(8192, 2)"))
    cell = "start = time.perf_counter()\nfor _ in range(200): step()\nseconds = time.perf_counter() - start"

    kinds = {"off": (False, ""), "off again": (False, ""), "checks": (True, ""), "profile": (True, "--profile")}
    samples, chance = {name: [] for name in kinds}, random.Random(0)
    for _ in range(40 * rounds):
        # Shuffled, so that none always follows the same other.
        for name, (checks, options) in chance.sample(list(kinds.items()), len(kinds)):
            kernel.run(f"%config TorchDistribute.checks = {checks}")
            kept.run(cell, f"--out seconds {options}")
            samples[name].append(kernel.value("seconds"))
    show("200 steps on the same ranks", samples)

    def share(name):
        return statistics.median(off / on for off, on in zip(samples["off"], samples[name], strict=True))

    print(f"  the noise: the same cell again has {share('off again'):.3f} of the speed")
    target("share of the speed with checks", share("checks"), at_least=0.99)
    target("share of the speed while profiling", share("profile"), at_least=0.95)


if __name__ == "__main__":
    main(__doc__, [in_bursts, whole_runs, watching])
