"""`job.finish()` on ordinary jobs."""

from helpers.kept import training

START = "%%torch_distribute --background --job job"


def finish(local, options, cell):
    local.kernel.run(f"{START} {options}\n{cell}")
    local.pids("rank0", "rank1")
    return local.kernel.value("job.finish(), job.finish(), str(job.wait())")[2]


def test_ranks_that_are_apart_stop_after_the_same_step(local):
    cell = training("ddp") + "while True:\n    step(); check_in(f'rank{rank}'); time.sleep(0.02 * rank)\nafter = 1"
    assert finish(local, "--gather model,steps", cell) == "succeeded"
    weights = local.kernel.value("[[each.tolist() for each in one.parameters()] for one in model]")
    assert (weights[0] == weights[1], len(set(local.kernel.value("steps")))) == (True, 1)
    assert "succeeded, stopped early" in local.kernel.run("job").displays[-1]["text/html"]


def test_a_step_that_is_longer_than_the_grace_period_is_waited_for(local):
    cell = training("ddp") + "while True:\n    step(lambda: time.sleep(0.5)); steps > 1 and check_in(f'rank{rank}')"
    assert finish(local, "--grace 0.1 --gather steps", cell) == "succeeded"
    assert local.kernel.value("steps") == [3, 3]


def test_a_step_is_ended_with_its_wrappers(local):
    cell = """
from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-4)
while True:
    model(torch.ones(2)).sum().backward()
    with torch.no_grad(): optimizer.step()
    check_in(f"rank{rank}")"""
    assert finish(local, "--out model", cell) == "succeeded"
    assert len(local.kernel.value("job.notices")) == 1  # None about unequal replicas.


def test_code_with_no_step_stops_where_it_is_even_inside_a_collective(local):
    cell = """
try:
    found = rank; check_in(f"rank{rank}")
    time.sleep(600) if rank else dist.all_reduce(torch.ones(1))
    found = "too far"
finally:
    tidy = True"""
    assert finish(local, "--gather found,tidy", cell) == "succeeded"
    assert local.kernel.value("found, tidy, job.notices") == (
        [0, 1],
        [True, True],
        [
            "Stopped early by Stop & keep.",
            "A collective was cut short, so the tensors that it was writing to are not valid.",
        ],
    )


def test_a_name_that_is_not_yet_set_gives_the_usual_error_and_no_restart(local):
    assert finish(local, "--out model --restarts 1", "check_in(f'rank{rank}'); time.sleep(600); model = 1") == "failed"
    assert "`model` was never set" in local.kernel.fail("job.result()", "RankError").message


def test_a_job_with_nothing_to_keep_is_not_stopped(kernel):
    kernel.run(f"{START}\ntime.sleep(600)")
    assert "no --out or --gather" in kernel.fail("job.finish()", "DistributeError").message
    assert "cancelled" in kernel.run("%torch_cancel").text


def test_the_button_works_while_the_cell_blocks(local):
    kernel = local.kernel
    reply = kernel.start("%%torch_distribute --out best\nbest = 7; time.sleep(600)", in_browser=True)
    button = {"description": "Stop & keep", "disabled": False}
    kernel.until(lambda: any(button.items() <= state.items() for state in reply.widgets.values()))
    kernel.click(reply, "Stop & keep")
    assert (kernel.finish(reply).error, kernel.value("best")) == ("", 7)
