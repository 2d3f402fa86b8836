"""Kept ranks and Stop & keep, in every place that has a live link."""

import os
import signal

import pytest
from helpers.kept import REFERENCE, training
from helpers.support import assert_gone, wait_until


@pytest.mark.also_in("connect-spark")
@pytest.mark.repeat("connect-direct")
def test_one_model_trains_on_through_an_error_an_interrupt_and_a_stop(kept_anywhere):
    kept, kernel = kept_anywhere, kept_anywhere.kernel
    kernel.run(REFERENCE + "FAILING = 1")
    kept.run(training("ddp") + "first = os.getpid(), id(model); step()")
    reply = kept.fail("step()\nstep(lambda: 1 / (rank != FAILING))", "RankError")
    assert "rank 1 on " in reply.message
    assert "ZeroDivisionError" in reply.message
    assert f"The ranks `{kept.label}` are kept" in reply.traceback
    assert "[job] Sent: FAILING\n" in reply.text

    reply = kept.start("step(); print('training')\nwhile True: step()")
    kernel.until_printed(reply, "training", 2)
    kernel.interrupt()
    assert kernel.finish(reply).error == "JobCancelled"
    assert kept.notices == []

    kept.run("step(); check_in(f'rank{rank}')\nwhile True: step()", "--background --out model,steps")
    pids = kept.place.pids("rank0", "rank1")
    kernel.run("job.finish(); job.result()")
    assert kernel.value("distance(model, reference(steps))") < 1e-5
    assert kept.each("first == (os.getpid(), id(model)), steps") == [(True, kernel.value("steps"))] * 2

    assert "have ended" in kernel.run(f"%torch_ranks stop {kept.label}").text
    assert_gone(pids, kept.place.slack)


@pytest.mark.repeat("spark-cluster")
def test_a_rank_that_dies_between_cells_is_not_replaced_in_silence(kept_anywhere):
    kept = kept_anywhere
    kept.run("check_in(f'rank{rank}'); precious = 1")
    pids = kept.place.pids("rank0", "rank1")
    os.kill(pids[1], signal.SIGKILL)
    assert_gone(pids, 20)
    wait_until(lambda: "No ranks are kept" in kept.kernel.run("%torch_ranks").text)
    assert kept.each("'precious' in globals()") == [False] * 2
    assert kept.notices[-1:] == [
        f"The ranks `{kept.label}` have ended, and their state is lost: rank 1 died between cells. This cell runs on "
        "new, empty ones."
    ]


@pytest.mark.repeat("spark-cluster", "connect-direct")
def test_stop_and_keep_brings_an_ordinary_jobs_sharded_model_back(live_place):
    kernel = live_place.kernel
    kernel.run(REFERENCE)
    loop = (
        "try:\n    step(); check_in(f'rank{rank}')\n    while True: step()\nfinally:\n    dist.barrier(); tidy = True"
    )
    kernel.run(f"%%torch_distribute --background --job job --out model --gather steps,tidy{training('fsdp2')}{loop}")
    live_place.pids("rank0", "rank1")
    assert kernel.value("job.finish(), str(job.wait()), tidy") == (None, "succeeded", [True, True])
    steps = kernel.value("steps")
    assert steps[0] == steps[1]
    assert kernel.value("job.notices") == [f"Stopped early by Stop & keep, after optimizer step {steps[0]:,}."]
    assert kernel.value("distance(model, reference(steps[0]))") < 1e-5
