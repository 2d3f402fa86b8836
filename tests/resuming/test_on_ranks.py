"""`resumable` on real ranks: killed, stopped, kept, resharded and saved as a script."""

import json
import os
import signal
import subprocess
import sys

import pytest
from helpers.kept import Kept
from helpers.killed_runs import NOTEBOOK, play, reference
from helpers.s3 import SECRET
from helpers.support import assert_gone, wait_until

pytestmark = pytest.mark.slow

# Ranks check in at step 7, and from there on their turns are slow, until the test has seen them stop.
SLOWS_DOWN = """
def slow_down(step):
    if step == 7 and not os.path.exists(f"{HERE}/again.pids"):
        check_in(f"rank{dist.get_rank()}")
    if step >= 7 and not os.path.exists(f"{HERE}/again.pids"):
        time.sleep(0.3)
def fail_once_at_17(step):
    assert (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) != (17, "0")
"""


@pytest.fixture
def line(kernel, tmp_path):
    kernel.run(NOTEBOOK + SLOWS_DOWN)
    return f"%%torch_distribute --job job --timeout 3m --checkpoint-dir {tmp_path}"


@pytest.mark.places("local", "spark-cluster", "connect-direct", "connect-spark", "torchrun")
@pytest.mark.repeat("spark-cluster")
@pytest.mark.long
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(place):
    play(place, seed=1 if place.name == "local" else 0)


@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 3), ("fsdp", 2), ("tp", 2), ("hsdp", 4), ("both", 4)])
@pytest.mark.repeat("hsdp", "tp", "fsdp")
@pytest.mark.long("both")
def test_a_restart_goes_on_bit_for_bit(local, line, tmp_path, kind, ranks):
    kernel, expected = local.kernel, reference(local, kind, ranks)
    kernel.run(f"""
        {line} -n {ranks} --restarts 1 --gather got
        got = train({kind!r}, resumable, 5, at_step=fail_once_at_17)
    """)
    assert kernel.value("got") == expected
    place = "at iteration 2 of 3, and inside it at iteration 4"
    assert f"Resuming from {tmp_path}/checkpoint-000003.stm-v2, {place}." in kernel.value("job.notices")
    kernel.run(f"saved = load_checkpoint({str(tmp_path)!r})")
    weights = {key.removeprefix("module."): each for key, each in expected[0][0].items()}
    assert weights.items() <= kernel.value("whole(saved['model'])").items()
    assert kernel.value("saved['losses'], len(saved['optimizer']['state'])") == (expected[0][1], len(weights))


def test_each_rank_writes_its_own_part_and_a_replica_is_written_once(kernel, line, tmp_path):
    kernel.run(f"""
        {line} --gather own
        from torch.distributed.fsdp import fully_shard
        split = fully_shard(nn.Linear(1024, 1024), mesh=dist.init_device_mesh("cpu", (2,)))
        same, own = DDP(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))), torch.zeros(2)
        for _ in resumable(range(1), split=split, same=same, own=own):
            own += rank + 1
    """)
    assert [file.stat().st_size >> 19 for file in tmp_path.glob("*/*.distcp")] == [6, 6]
    kernel.run(kernel.value("In[-1]"))
    assert kernel.value("[each.tolist() for each in own], job.notices[0][:16]") == (
        [[1, 1], [2, 2]],
        "Nothing was left",
    )


@pytest.mark.parametrize(("before", "after"), [(("fsdp", 2), ("fsdp", 3)), (("fsdp", 3), ("plain", 1))])
@pytest.mark.repeat(("plain", 1))
@pytest.mark.long
def test_on_other_ranks_the_state_is_resharded_and_the_epoch_begins_again(kernel, line, tmp_path, before, after):
    cell = """
        from torch.utils.data import DataLoader
        model, turns = build({!r}), []
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for epoch in resumable(range(2), model=model, optimizer=optimizer, every=1):
            for x in resumable(DataLoader(torch.randn(24, 6)[rank::world_size], 2)):
                if not turns:
                    first = whole(model.state_dict()), [*map(whole, optimizer.state_dict()["state"].values())]
                turns.append(epoch)
                assert turns[-3:] != [1] * 3 or {}
                model(x).sum().backward(); optimizer.step()
    """
    kernel.fail(f"\n        {line} -n {before[1]}" + cell.format(before[0], False), "RankError")
    kernel.run(f"saved = load_checkpoint({str(tmp_path)!r})")
    kernel.run(f"\n        {line} -n {after[1]} --gather first,turns" + cell.format(after[0], True))
    saved = kernel.value("whole(saved['model']), [whole(each) for each in saved['optimizer']['state'].values()]")
    assert kernel.value("first") == [saved] * after[1]
    assert kernel.value("turns") == [[1] * (12 // after[1])] * after[1]
    assert f"from {before[1]} ranks, and this job has {after[1]}. The data is" in kernel.value("job.notices[1]")


@pytest.mark.parametrize("how", ["cancel", "keep", "sigterm", "kept cancel", "kept keep"])
@pytest.mark.repeat("kept keep")
@pytest.mark.long("keep", "sigterm", "kept cancel")
def test_a_stop_saves_where_all_ranks_are_and_a_rerun_goes_on(local, line, tmp_path, how):
    kernel, kind = local.kernel, "fsdp" if how == "kept keep" else "ddp"
    expected, kept = reference(local, kind, 2, 3), Kept(local)
    line += f" --on {kept.label}" * how.startswith("kept")
    cell = f"{line} --background --gather got\ngot = 0\ngot = train({kind!r}, resumable, None, 3, at_step=slow_down)"
    try:
        kernel.run(cell)
        pids = local.pids("rank0", "rank1")
        if how == "sigterm":
            os.kill(pids[1], signal.SIGTERM)
        else:
            kernel.run("job.finish()" if how.endswith("keep") else "job.cancel()")
        status = {"cancel": "cancelled", "keep": "succeeded", "sigterm": "failed"}[how.split()[-1]]
        assert kernel.value("str(job.wait())") == status
        steps = kernel.value(f"len(load_checkpoint({str(tmp_path)!r})['losses'])")
        assert (steps % 3, 7 < steps < 36) == (0, True)  # Not between the steps of an accumulation.
        saved, *others = kernel.value("job.notices")
        assert saved.startswith(f"Saved {tmp_path}/checkpoint-000001.stm-v2 before stopping, at iteration ")
        assert others == [f"Stopped early by Stop & keep, after optimizer step {steps // 3}."] * how.endswith("keep")
        (local.meeting_point / "again.pids").touch()
        kernel.run(cell)
        assert kernel.value("job.result() and None, got") == (None, expected)
    finally:
        kernel.run("%torch_ranks stop --all")


@pytest.mark.parametrize("how", ["cancel", "sigterm"])
@pytest.mark.long
def test_a_stop_does_not_wait_long_for_a_turn_that_never_ends(local, line, tmp_path, how):
    local.kernel.run(f"""
        {line} --background
        for turn in resumable(range(9), every=2):
            if turn == 3:
                check_in(f"rank{{rank}}"); time.sleep(600)
    """)
    pids = local.pids("rank0", "rank1")
    os.kill(pids[0], signal.SIGTERM) if how == "sigterm" else local.kernel.run("job.cancel()")
    assert_gone(pids, 30)
    (notice,) = local.kernel.value("job.wait() and job.notices")
    assert "no last checkpoint was saved" in notice
    assert notice.endswith(f"The last good one is {tmp_path}/checkpoint-000001.stm-v2.")


@pytest.mark.long
def test_cancel_does_not_wait_for_a_save_that_a_stuck_rank_will_never_join(local, line):
    local.kernel.run(f"""
        {line} --background
        for turn in resumable(range(9), every=2):
            if turn == 3 + (not rank):
                check_in(f"rank{{rank}}"); time.sleep(600)
    """)
    pids = local.pids("rank0", "rank1")
    local.kernel.run("job.cancel()")
    assert_gone(pids, 30)


@pytest.mark.long
def test_ending_kept_ranks_waits_for_a_last_save_that_outlasts_the_grace_period(local, line, tmp_path):
    local.kernel.run(f"""
        {line} --on slow --grace 0.5 --background
        os.fsync = lambda _: time.sleep(0.3)
        for turn in resumable(range(10**9), seen=(seen := [])):
            seen[:] = [turn]; dist.barrier(); check_in(f"rank{{rank}}")
    """)
    local.pids("rank0", "rank1")
    local.kernel.run("%torch_ranks stop slow")
    assert local.kernel.value(f"len(load_checkpoint({str(tmp_path)!r})['seen'])") == 1


@pytest.mark.long
def test_a_break_for_the_users_own_sigterm_handler_does_not_finish_the_run(local, line):
    cell = f"""
        {line} --background --out seen --grace 60
        seen, stop = [], []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        for turn in resumable(range(40), seen=seen):
            if stop:
                break
            seen.append(turn); slow_down(turn)
    """
    local.kernel.run(cell)
    local.pids("rank0", "rank1")
    local.kernel.run("job.cancel(); job.wait(); check_in('again')")
    local.kernel.run(cell)
    assert local.kernel.value("job.result() and None, seen, job.notices[0][:8]") == (None, [*range(40)], "Resuming")


@pytest.mark.long
def test_ranks_that_nothing_keeps_in_step_save_at_the_same_turn_and_rank_0_chooses_the_best(kernel, line, tmp_path):
    kernel.run("%config TorchDistribute.keep_checkpoints = 1000")
    try:
        kernel.run(f"""
            {line} --maximize score
            seen = []
            for turn in resumable(range(300), seen=seen, every="0.05s"):
                seen.append(turn); time.sleep(0.002 * (1 + 2 * (rank != turn // 100 % 2)))
                if rank == 0 and turn % 50 == 0:
                    report(score=-abs(turn - 150))
        """)
    finally:
        kernel.run("%config TorchDistribute.keep_checkpoints = 3")
    assert kernel.value(f"job.notices, load_checkpoint({str(tmp_path)!r}, best=True)") == ([], {"seen": [*range(151)]})
    manifests = [json.loads(file.read_text()) for file in tmp_path.glob("*/checkpoint.json")]
    assert any("score" not in each and each["place"] != "finished" for each in manifests)


def test_save_checkpoints_best_is_never_pruned_and_a_metric_that_never_comes_is_named(kernel, line, tmp_path):
    kernel.run(f"""
        {line} --minimize loss --gather best
        for loss in [3, 1, 2, 4, 5, 6]:
            report(loss=loss); save_checkpoint(loss)
        dist.barrier(); best = load_checkpoint(best=True)
    """)
    found = f"best, job.notices, [load_checkpoint({str(tmp_path)!r}, best=each) for each in (True, False)]"
    assert kernel.value(found) == ([1, 1], [], [1, 6])
    assert len(list(tmp_path.glob("*.pt"))) == 4
    kernel.run(f"{line} --minimize los\nreport(loss=1)")
    assert "`los`" in kernel.value("job.notices[0]")


def test_a_validation_loop_may_be_uneven(kernel, line):
    kernel.run(f"""
        {line} --minimize loss --out model
        model = DDP(nn.Linear(1, 1)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in resumable(range(3), model=model, optimizer=optimizer, every=2):
            for _ in resumable(range(3)):
                model(torch.ones(1)).backward(); optimizer.step()
            report(loss=-epoch - len([each for each in resumable(iter(range(3 + rank)))]))
    """)
    assert kernel.value("job.notices") == []


def test_mistakes_are_named(kernel, line):
    kernel.run("%%torch_distribute --job job --out got\ngot = list(resumable('ab'))")
    assert kernel.value("got, job.notices") == (
        ["a", "b"],
        ["resumable saves nothing, since this job has no --checkpoint-dir."],
    )
    uneven = kernel.fail(f"{line}\nfor _ in resumable(range(3 + rank)): pass", "RankError")
    assert "rank 0 has 3 where rank 1 has 4" in uneven.message
    assert "load_checkpoint needs the folder" in kernel.fail("load_checkpoint()", "RuntimeError").message
    assert "no checkpoint folder" in kernel.fail("load_checkpoint('nowhere')", "FileNotFoundError").message


@pytest.mark.long
def test_a_plain_cell_and_a_saved_script_resume(kernel, tmp_path):
    loop = """
        seen = []
        for turn in resumable(range(5), seen=seen, every=1):
            assert turn != int(os.environ.get("LAST", -1))
            seen.append((turn, os.environ.get("LAST")))
        os.write(1, f"{seen}\\n".encode())
    """
    expected = [(0, "3"), (1, "3"), (2, "3"), (3, None), (4, None)]
    kernel.run(f"%config TorchDistribute.checkpoint_dir = '{tmp_path}/plain'\n%env LAST=3")
    try:
        kernel.fail(loop, "AssertionError")
        kernel.run("del os.environ['LAST']")
        assert "Resuming from" in kernel.run(loop).stderr
        assert kernel.value("seen, load_checkpoint()") == (expected, {"seen": expected})
    finally:
        kernel.run("%config TorchDistribute.checkpoint_dir = None")
    kernel.run(f"\n        %%torch_distribute --dry-run --save-script {tmp_path} --checkpoint-dir run{loop}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--standalone"]
    for extra in ({"LAST": "3"}, {}):
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **extra}
        run = subprocess.run([*torchrun, "--nproc-per-node=2", "train.py"], cwd=tmp_path, env=env, capture_output=True)
    assert (run.returncode, run.stdout.decode()) == (0, f"{expected}\n" * 2), run.stderr


@pytest.mark.repeat("spark-cluster")
@pytest.mark.long
def test_a_shards_loader_goes_on_in_the_middle_of_an_epoch(spark_place, tmp_path):
    kernel = spark_place.kernel
    kernel.run("df = spark.range(41)")
    cell = """
        %%torch_distribute -n 2 --data df --gather seen --restarts 1 --job job {}
        loader, seen = df.loader(3, shuffle=True), []
        for epoch in resumable(range(3), seen=seen, every=2):
            for batch in resumable(loader):
                assert len(seen) != {} or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
                seen.append((batch["id"].tolist(), torch.rand(1).item()))
                report(turn=len(seen))
    """
    kernel.run(cell.format("--seed 0", -1))
    expected = kernel.value("seen")
    kernel.run(cell.format(f"--seed 0 --checkpoint-dir {tmp_path}", 11))
    assert kernel.value("seen") == expected
    assert kernel.value("{each['turn'] - each['step'] for each in job.metrics}") == {1}
    assert kernel.value("job.notices[-1]").endswith("at iteration 2 of 3, and inside it at iteration 4 of 7.")


@pytest.mark.long
def test_an_outage_of_the_store_costs_notices_and_neither_training_nor_the_last_good_checkpoint(local, s3, s3_proxy):
    kernel, url = local.kernel, s3.new_bucket()
    with s3.given_to(kernel, s3_proxy.env):
        kernel.run(f"""
            %%torch_distribute --background --job job --checkpoint-dir {url}
            own = torch.zeros(3 << 20)
            for turn in resumable(range(5), own=own, every=1):
                own += rank + 1
                if turn in (1, 4):
                    check_in(f"{{turn}} {{rank}}")
                    while not os.path.exists(f"{{HERE}}/after {{turn}}.pids"): time.sleep(0.01)
        """)
        wait_until(lambda: s3.files.glob(f"{url}/*/checkpoint.json"))
        kernel.fail(f"load_checkpoint('{url}/typo')", "FileNotFoundError")
        s3_proxy.close(after_bytes=1 << 20)
        kernel.run("check_in('after 1')")
        local.pids("4 0", "4 1")
        assert s3.files.glob(f"{url}/*/checkpoint.json") == [f"{url[5:]}/checkpoint-000001.stm-v2/checkpoint.json"]
        s3_proxy.open()
        kernel.run("check_in('after 4'); job.result()")
        assert kernel.value(f"load_checkpoint({url!r})['own'].unique().tolist()") == [5]
    notices = "\n".join(kernel.value("job.notices"))
    assert f"The last good one is {url}/checkpoint-000001.stm-v2." in notices
    assert ("Trying again" in notices, "being saved again" in notices, SECRET in notices) == (True, True, False)
