"""Kills, restarts or suspends the kernel of one detached job at random moments, and attaches again. A seed decides."""

import collections
import contextlib
import json
import os
import random
import signal
import time

from helpers.detached import detached_processes, restart
from helpers.support import wait_until

STEPS = 40
EARLIER_CELL = """
import dataclasses, os, time
from spark_torch_magic import report
HERE = os.getcwd()
@dataclasses.dataclass
class Outcome:
    seed: int
    total: int
"""
JOB = """\
%%torch_distribute -n 2 --detach --name seed{seed} --gather outcome {options}
import torch, torch.distributed as dist
total = 0
for step in range({steps}):
    dist.all_reduce(part := torch.tensor([step + rank]))
    total += int(part)
    print(f"step {{step}} " + "x" * (step % 4 * 2000))
    report(step=step, value=total)
    open(f"{{HERE}}/{seed}-{{step}}.step", "w").close()
    time.sleep(0.04)
outcome = Outcome({seed}, total)
"""
LOG = "".join(f"step {step} {'x' * (step % 4 * 2000)}\n" for step in range(STEPS))
POINTS = [(rank, step, (step + 1) ** 2) for rank in (0, 1) for step in range(STEPS)]


def strike_a_kernel(kernel, seed):
    """Play one job, assert that all of it arrived exactly once, and count what was done."""
    chance, counts = random.Random(seed), collections.Counter()
    is_kept, is_background = chance.random() < 0.3, chance.random() < 0.4
    kernel.run(f"{EARLIER_CELL}\nglobals().pop('outcome', None)")
    options = f"--on seed{seed} " * is_kept + "--background" * is_background
    reply = first = kernel.start(JOB.format(seed=seed, steps=STEPS, options=options))
    kernel.until(lambda: reply.count)
    # -1 is during the launch, and the last step's is around the hand-back.
    for step in sorted(chance.choice([-1, chance.randrange(STEPS), STEPS - 1]) for _ in range(chance.randint(1, 3))):
        if step >= 0:
            wait_until((kernel.folder / f"{seed}-{step}.step").exists, 120, f"step {step}")
        time.sleep(chance.uniform(0, 0.8 if step < 0 else 0.2))
        counts[fault := chance.choice(["kill", "restart", "suspend"])] += 1
        if fault == "suspend":
            os.kill(kernel.pid, signal.SIGSTOP)
            time.sleep(chance.uniform(0.1, 2))
            os.kill(kernel.pid, signal.SIGCONT)
            continue
        restart(kernel, kill=fault == "kill")
        if _was_never_started(kernel, seed):
            kernel.run(f"%torch_ranks stop seed{seed}" if "seed" in kernel.run("%torch_ranks").text else "")
            kernel.assert_no_job_is_left(60)
            assert not list(kernel.folder.glob(f"{seed}-*.step"))
            return counts + collections.Counter(["struck before the job began"])
        kernel.run(EARLIER_CELL)
        reply = kernel.start(f"job = %torch_attach seed{seed}" + "\njob.wait()" * (chance.random() < 0.5))
        kernel.until(lambda: reply.count)  # noqa: B023
    assert not kernel.finish(reply).error, reply
    if reply is first:
        kernel.run("job = %torch_job")
    assert kernel.value("str(job.wait())") == "succeeded"
    assert kernel.value("job.logs(0), job.logs(1)") == (LOG, LOG)
    assert sorted(kernel.value("[(each['rank'], each['step'], each['value']) for each in job.metrics]")) == POINTS
    assert kernel.value(f"outcome == [Outcome({seed}, {STEPS**2})] * 2")
    if is_kept:
        assert f"[rank 1] {STEPS**2}" in kernel.run(f"%%torch_distribute --on seed{seed}\nprint(total)").text
        kernel.run(f"%torch_ranks stop seed{seed}")
    kernel.assert_no_job_is_left(60)
    return counts + collections.Counter(["whole"])


def _was_never_started(kernel, seed):
    """Whether the kernel ended before its job had been taken. Then no code has run, and none may."""

    def fate():
        if (kernel.folder / f"{seed}-0.step").exists():
            return "started"
        has_process = bool(detached_processes(kernel))
        for file in kernel.folder.glob(".home/jobs/*/*/status.json"):
            with contextlib.suppress(FileNotFoundError):
                if (status := json.loads(file.read_text()))["name"] == f"seed{seed}":
                    return "never" if "its kernel ended as it launched" in status["error"] else None
        return None if has_process else "never"

    return wait_until(fate, 120, "the job's start or its end") == "never"
