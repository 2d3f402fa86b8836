"""A standalone cluster of 16 hosts, each a network namespace: what a launch costs as hosts are added, and `--pip`.

It needs root, and about 16 GB of memory.
"""

from harness import main, show, take_turns, target, timed
from launch import MAGIC, STEP, reruns

# isort: split
from helpers.standalone import standalone_cluster

MIB = 1 << 20
# Hosts share the machine's cores, so they are slow to answer as they all start.
PATIENT = {"spark.executor.memory": "512m", "spark.network.timeout": "600s", "spark.locality.wait": "0"}


def many_hosts(stack, folder, rounds):
    kernel, (driver, *executors), _ = stack.enter_context(standalone_cluster(folder, 16, PATIENT))
    kernel.run("%config TorchDistribute.startup_timeout = 900")
    reruns(kernel, f"{MAGIC} -n 16\n{STEP}", 3)

    def launch(hosts):
        return [each / hosts for each in reruns(kernel, f"{MAGIC} -n {hosts}\n{STEP}", 3)]

    median = show("A warm launch, for each host", take_turns(rounds, two=lambda: launch(2), sixteen=lambda: launch(16)))
    target("times the cost at 2 hosts", median["sixteen"] / median["two"], at_most=1)

    kernel.run("import torch; big = torch.rand(64 << 20)")
    seconds, passed_on = {1: [], 8: []}, []

    def send(hosts):
        kernel.run("big += 1")
        before = {host.address: host.bytes_sent for host in (driver, *executors)}
        seconds[hosts].append(timed(kernel, f"{MAGIC} -n {hosts}\nbig[0]"))
        passed_on.append(max(host.bytes_sent - before[host.address] for host in executors) / MIB)
        return (driver.bytes_sent - before[driver.address]) / MIB

    samples = take_turns(rounds, one=lambda: send(1), eight=lambda: send(8))
    median = show("Bytes that leave the notebook's host for a new variable of 256 MiB", samples, "MiB")
    target("times those for 1 host", median["eight"] / median["one"], at_most=1.2)
    print(f"  the most that one executor's host sent: {max(passed_on):.0f} MiB")
    show("The time of those cells", {"one": seconds[1], "eight": seconds[8]})


def packages(stack, folder, rounds):
    kernel, _, _ = stack.enter_context(standalone_cluster(folder, 2, PATIENT))
    cells = {"without": f"{MAGIC}\n{STEP}", "named": f"{MAGIC} --pip scikit-learn --pip tqdm\n{STEP}"}
    cells["auto"] = f"{MAGIC} --pip auto\n{STEP}def unused(): import sklearn, tqdm\n"
    reruns(kernel, cells["without"], 3)
    show("The first job with scikit-learn, SciPy and tqdm", {"named": reruns(kernel, cells["named"], 1)})
    print(" ", kernel.run(cells["auto"].replace("widgets", "text")).text.splitlines()[0])
    contenders = {name: lambda cell=cell: reruns(kernel, cell, 1) for name, cell in cells.items()}
    take_turns(5, **contenders)
    median = show("A rerun on 2 hosts", take_turns(7 * rounds, **contenders))
    for name in ("named", "auto"):
        target(f"{name}, times a rerun without", median[name] / median["without"], at_most=1.1)


if __name__ == "__main__":
    main(__doc__, [many_hosts, packages])
