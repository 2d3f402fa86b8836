"""What a run costs, beside torchrun, pyspark's TorchDistributor and accelerate's notebook_launcher."""

import os
import subprocess
import sys
import textwrap
import time

import psutil
from harness import main, show, take_turns, target, timed

# isort: split
from helpers.kernels import Kernel
from helpers.sparks import QUIET, classic_kernel
from helpers.support import warm_processes

GIB = 1 << 30
SPARK_FORGETS_WORKERS = 75  # Seconds: it looks every 10 s for workers that have been idle for 60.
MAGIC = "%%torch_distribute --cpu --display widgets"
SET_UP = """\
import torch
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
STEP = SET_UP + "model(torch.ones(8, 64)).sum().backward()\noptimizer.step()\n"
# Peers keep their group alive, or gloo could deadlock as the function returns.
JOIN = """\
import builtins, torch.distributed as dist
if not dist.is_initialized(): dist.init_process_group("gloo")
builtins.kept = dist.group.WORLD
"""
STEP_FUNCTION = "def step():\n" + textwrap.indent(JOIN + STEP, "    ")
SAME_IMPORTS = "import os, torch, torch._dynamo; os.environ['GLOO_SOCKET_IFNAME'] = 'lo'; torch.set_num_threads(1)"
FLOOR = """
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
import socket
def floor():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = LaunchConfig(
        1, 1, 2, run_id="floor", rdzv_backend="static", rdzv_endpoint=f"127.0.0.1:{port}", rdzv_configs={"rank": 0},
        max_restarts=0, monitor_interval=0.005, start_method="fork", local_addr="127.0.0.1",
    )
    elastic_launch(config, step)()
"""
EMPTY_STAGE = "spark.range(0, 2, 1, 2).mapInArrow(lambda batches: batches, 'id long', barrier=True).collect();"
PYSPARK = "from pyspark.ml.torch.distributor import TorchDistributor as Peer"
# The tests hold the JIT compiler back, and users do not.
FULL_JVM = {name: "" for name in QUIET if name.endswith("JavaOptions")}


def torchrun(folder, code):
    (folder / "peer.py").write_text(JOIN + code + "import os; os._exit(0)\n")
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    start = time.perf_counter()
    with (folder / "peer.log").open("w") as log:
        subprocess.run([*command, "peer.py"], cwd=folder, env=env, stdout=log, stderr=log, check=True)
    return time.perf_counter() - start


def reruns(kernel, code, count=7, pause=0.3):
    """With a pause before each, as when somebody edits the cell."""
    return [time.sleep(pause) or timed(kernel, code) for _ in range(count)]


def warmed(stack, folder):
    kernel = stack.enter_context(Kernel(folder))
    reruns(kernel, f"{MAGIC}\n{STEP}", 3)
    return kernel


def pyspark_kernel(stack, folder):
    kernel = stack.enter_context(classic_kernel(folder, "local[2]", FULL_JVM, {"GLOO_SOCKET_IFNAME": "lo"}))
    kernel.run(f"{PYSPARK}\n{STEP_FUNCTION}")
    return kernel


def local_rerun(stack, folder, rounds):
    ours, pyspark = warmed(stack, folder), pyspark_kernel(stack, folder)
    forker = stack.enter_context(Kernel(folder, {"ACCELERATE_USE_CPU": "1"}, load=False))
    forker.run(f"{SAME_IMPORTS}\nfrom accelerate import notebook_launcher\n{STEP_FUNCTION}{FLOOR}")
    launcher = "notebook_launcher(step, num_processes=2)"
    samples = take_turns(
        rounds,
        ours=lambda: reruns(ours, f"{MAGIC}\n{STEP}"),
        floor=lambda: reruns(forker, "floor()"),
        notebook_launcher=lambda: reruns(forker, launcher),
        TorchDistributor=lambda: timed(pyspark, "Peer(2, use_gpu=False).run(step)"),
    )
    median = show("Local rerun", samples)
    target("times faster than TorchDistributor", median["TorchDistributor"] / median["ours"], at_least=25)
    target("times the floor", median["ours"] / median["floor"], at_most=2.5)
    print(f"  times notebook_launcher: {median['ours'] / median['notebook_launcher']:.3g}")
    memory = [
        sum(process.memory_full_info().pss for process in [warm, *warm.children(True)]) / 1e6
        for warm in warm_processes(ours.marker)
    ]
    show("Idle memory (PSS)", {"warm process": memory}, "MB")

    def rerun(checks):
        ours.run(f"%config TorchDistribute.checks = {checks}")
        return reruns(ours, f"{MAGIC}\n{STEP}", 1)

    median = show("With and without checks", take_turns(15 * rounds, on=lambda: rerun(True), off=lambda: rerun(False)))
    target("times the time without", median["on"] / median["off"], at_most=1.05)


def first_run(stack, folder, rounds):
    loads = []

    def ours():
        with Kernel(folder, load=False) as kernel:
            loads.append(timed(kernel, "%load_ext spark_torch_magic"))
            return loads[-1] + timed(kernel, f"{MAGIC}\n{STEP}")

    samples = take_turns(rounds, ours=ours, torchrun=lambda: torchrun(folder, STEP))
    median = show("First local run, %load_ext included", {**samples, "%load_ext": loads})
    target("times faster than torchrun", median["torchrun"] / median["ours"], at_least=1.5)
    target("seconds for %load_ext", median["%load_ext"], at_most=0.3)


def against_pyspark_on_spark(stack, folder, rounds, title, **pace):
    ours = stack.enter_context(classic_kernel(folder, "local[2]", FULL_JVM))
    pyspark = pyspark_kernel(stack, folder)
    reruns(ours, f"{MAGIC}\n{STEP}", 3)
    samples = take_turns(
        rounds,
        ours=lambda: reruns(ours, f"{MAGIC}\n{STEP}", **pace),
        TorchDistributor=lambda: timed(pyspark, "Peer(2, local_mode=False, use_gpu=False).run(step)"),
    )
    median = show(title, samples)
    return median["TorchDistributor"] / median["ours"]


def spark_rerun(stack, folder, rounds):
    times = against_pyspark_on_spark(stack, folder, rounds, "Spark rerun on local[2]")
    target("times faster than TorchDistributor", times, at_least=12)


def spark_floor(stack, folder, rounds):
    ours = stack.enter_context(classic_kernel(folder, "local[2]", FULL_JVM))
    cells = {"ours": f"{MAGIC}\n{STEP}", "ours_empty": f"{MAGIC}\npass", "empty_stage": EMPTY_STAGE}
    contenders = {name: lambda cell=cell: reruns(ours, cell, 1) for name, cell in cells.items()}
    take_turns(5, **contenders)
    median = show("Spark rerun on local[2], beside an empty barrier stage", take_turns(7 * rounds, **contenders))
    target("times the stage", median["ours"] / median["empty_stage"], at_most=2)
    target("the same for an empty cell", median["ours_empty"] / median["empty_stage"], at_most=2)


def spark_rerun_after_a_pause(stack, folder, rounds):
    title = "Spark rerun on local[2], after Spark has ended its idle Python workers"
    times = against_pyspark_on_spark(stack, folder, rounds, title, count=1, pause=SPARK_FORGETS_WORKERS)
    print(f"  times faster than TorchDistributor: {times:.3g}")


def large_tensor(stack, folder, rounds):
    ours, pyspark = warmed(stack, folder), pyspark_kernel(stack, folder)
    for kernel in (ours, pyspark):
        kernel.run("import torch; big, small = torch.rand(1 << 28), torch.rand(25 << 20)")
    peaks = []

    def round_trip(name, change="+= 1"):
        ours.run(f"back = None; {name} {change}")
        with open(f"/proc/{ours.pid}/clear_refs", "w") as file:
            file.write("5")  # Resets the peak.
        before = psutil.Process(ours.pid).memory_info().rss
        seconds = timed(ours, f"{MAGIC} --out back\nback = {name}")
        with open(f"/proc/{ours.pid}/status") as file:
            peak = int(file.read().split("VmHWM:")[1].split()[0]) * 1024
        if name == "big":
            peaks.append((peak - before) / GIB)
        return seconds

    samples = take_turns(
        rounds,
        ours=lambda: round_trip("big"),
        ours_unchanged=lambda: round_trip("big", ""),
        ours_100_MiB=lambda: round_trip("small"),
        TorchDistributor=lambda: timed(pyspark, "back = None; back = Peer(2, use_gpu=False).run(lambda x: x, big)"),
    )
    median = show("1 GiB there and back", samples)
    target("times faster than TorchDistributor", median["TorchDistributor"] / median["ours"], at_least=12)
    target("the same, if it is unchanged", median["TorchDistributor"] / median["ours_unchanged"], at_least=12)
    target("GiB of extra peak memory in the kernel", max(peaks), at_most=1.2)
    target("times the time of 100 MiB", median["ours"] / median["ours_100_MiB"], at_most=10.24)


def output(stack, folder, rounds):
    ours = warmed(stack, folder)
    flood = """\
import time
start = time.perf_counter()
for line in range({}): print("step", line, "loss 0.123456 lr 0.001")
with open("seconds", "w") as file: file.write(str(time.perf_counter() - start))
"""
    printing = []

    def peer():
        whole = torchrun(folder, flood.format(200_000))
        printing.append(float((folder / "seconds").read_text()))
        return whole

    samples = take_turns(
        rounds,
        ours=lambda: timed(ours, f"{MAGIC}\n{flood.format(200_000)}"),
        ours_2_million=lambda: timed(ours, f"{MAGIC}\n{flood.format(2_000_000)}"),
        torchrun=peer,
    )
    median = show("200,000 lines a rank", {**samples, "torchrun, its loop alone": printing})
    target("times torchrun", median["ours"] / median["torchrun"], at_most=1.5)
    target("times torchrun's loop alone", median["ours"] / median["torchrun, its loop alone"], at_most=1.5)
    target("times the time at 10 times the lines", median["ours_2_million"] / median["ours"], at_most=11)


def many_ranks(stack, folder, rounds):
    ours = warmed(stack, folder)
    samples = take_turns(
        rounds,
        two=lambda: [each / 2 for each in reruns(ours, f"{MAGIC} -n 2\n{STEP}", 3)],
        sixteen=lambda: [each / 16 for each in reruns(ours, f"{MAGIC} -n 16\n{STEP}", 3)],
    )
    median = show("Launch cost per rank", samples)
    target("times the cost at 2 ranks", median["sixteen"] / median["two"], at_most=1)
    reply = ours.run(f"{MAGIC} -n 16\nimport time\nfor step in range(500): print(step); time.sleep(0.01)")
    ours.run("import time; time.sleep(2)")  # Its widgets are still being closed.
    busiest = max(sum(start <= at < start + 1 for at in reply.comm_times) for start in reply.comm_times)
    target("messages in the view's busiest second", busiest, at_most=100)


if __name__ == "__main__":
    main(
        __doc__,
        [local_rerun, first_run, spark_rerun, spark_floor, spark_rerun_after_a_pause, large_tensor, output, many_ranks],
    )
