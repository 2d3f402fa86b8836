"""Kept ranks: the cost of a cell, the time to recover from an error, idle CPU, and 500 cells on the same ranks."""

import random
import time
from collections import Counter

import psutil
from harness import main, show, take_turns, target, timed

# isort: split
from helpers.kept import Kept, training
from helpers.places import open_place
from helpers.sparks import ConnectServer
from helpers.support import marked_processes

CELLS = 500
SETTLED_AFTER = 100
IDLE_SECONDS = 20
# A step's ends are the hardest places to be stopped in, so the cell spends its time on nothing else.
STEPS = "for _ in range(30): step()"
CHECKSUM = "sum(each.double().sum().item() for each in net.parameters())"


def measure(place, rounds, most_times, most_idle):
    kept, kernel = Kept(place), place.kernel
    place.reset()
    kept.run(training("ddp") + "step()")

    def recover():
        kept.fail("step(lambda: rank and (open(f'{HERE}/stamp', 'w').write(str(time.time())), 1 / 0))", "RankError")
        kept.run("step(); now = time.time()", "--out now")
        return kernel.value("now") - float((kernel.folder / "stamp").read_text())

    cells = {"plain": "pass", "kept": f"%%torch_distribute --on {kept.label}\npass"}
    contenders = {name: lambda code=code: [timed(kernel, code) for _ in range(20)] for name, code in cells.items()}
    medians = show(f"{place.name}: an empty cell", take_turns(rounds, **contenders))
    target("times a plain cell", medians["kept"] / medians["plain"], at_most=most_times)
    samples = take_turns(2 * rounds, recover=recover)
    show("from one rank's error to the next step", samples)
    target("the slowest", max(samples["recover"]), at_most=2)
    held = idle_percent(place)
    kernel.run("%torch_ranks stop --all")
    print(f"  idle, all processes together: {held:.1f}% of a core with the ranks, {idle_percent(place):.1f}% without")
    target("percent of a core", held, at_most=most_idle)


def idle_percent(place):
    time.sleep(3)
    processes = [
        each for marker in {place.kernel.marker, place.executor_marker} - {None} for each in marked_processes(marker)
    ]
    before = {each: sum(each.cpu_times()[:2]) for each in processes}
    time.sleep(IDLE_SECONDS)
    return 100 * sum(sum(each.cpu_times()[:2]) - before[each] for each in processes if each.is_running()) / IDLE_SECONDS


def local(stack, folder, rounds):
    measure(stack.enter_context(open_place("local", folder)), rounds, 4, 1)


def classic(stack, folder, rounds):
    measure(stack.enter_context(open_place("spark-cluster", folder)), rounds, 10, 3)


def connect(stack, folder, rounds):
    server = stack.enter_context(ConnectServer(folder))
    for link in ("direct", "spark"):
        with open_place(f"connect-{link}", folder, server) as place:
            measure(place, rounds, 10, 3)


def many_cells(stack, folder, _):
    place = stack.enter_context(open_place("local", folder))
    kept, kernel, chance = Kept(place), place.kernel, random.Random(0)
    place.reset()
    kept.run(training("ddp") + "step()")
    pids = kept.each("os.getpid()")
    watched = {"kernel": kernel.pid, "agent": psutil.Process(pids[0]).ppid(), "rank 0": pids[0], "rank 1": pids[1]}
    usage, noticed, silent = {}, Counter(), 0
    for number in range(1, CELLS + 1):
        kind = chance.random()
        if kind < 0.1:
            timer = (
                f"signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.setitimer(0, {chance.uniform(1e-4, 0.05)})"
            )
            kept.fail(f"if rank == {chance.randrange(2)}: {timer}\nwhile True: step()", "RankError")
        elif kind < 0.2:
            reply = kept.start("while True: step()")
            kernel.until(lambda reply=reply: reply.count)
            time.sleep(chance.uniform(0.01, 0.1))
            kernel.interrupt()
            assert kernel.finish(reply).error == "JobCancelled", reply
        else:
            kept.run(STEPS)
        is_noticed = any("differ" in each for each in kept.notices)
        if kind < 0.2 and len(set(kept.each(CHECKSUM))) > 1:
            noticed["errors" if kind < 0.1 else "interrupts"] += is_noticed
            silent += not is_noticed
            kept.run("for each in net.parameters(): dist.broadcast(each.data, 0)")
        if number in (SETTLED_AFTER, CELLS):
            assert kept.each("os.getpid()") == pids
            time.sleep(11)  # ipykernel closes the sockets of threads that have ended every 10 s.
            usage[number] = {name: use_of(psutil.Process(pid)) for name, pid in watched.items()}
    print(f"\n{CELLS} cells: unequal replicas, with a notice, after {dict(noticed)}. MiB, threads and descriptors:")
    for name in watched:
        before, after = usage[SETTLED_AFTER][name], usage[CELLS][name]
        print(f"  {name:<8} after {SETTLED_AFTER}: {before}, after {CELLS}: {after}")
        target("growth of memory", after[0] / before[0], at_most=1.1)
        target("more threads or descriptors", max(after[1] - before[1], after[2] - before[2]), at_most=0)
    target("unequal replicas with no notice", silent, at_most=0)


def use_of(process):
    return process.memory_info().rss >> 20, process.num_threads(), process.num_fds()


if __name__ == "__main__":
    main(__doc__, [local, classic, connect, many_cells])
