"""While its kernel lives, a detached cell is like any other."""

from pathlib import Path

import pytest
from helpers.detached import GATE, command, detached_processes, listed, open_gate, reach, second_kernel, terminal
from helpers.support import assert_gone, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.long]
DETACHED = "%%torch_distribute -n 2 --detach"


@pytest.fixture
def kernel(kernel):
    for file in [*kernel.folder.glob("*.reached"), *kernel.folder.glob("*.open")]:
        file.unlink()
    kernel.run(GATE)
    return kernel


def test_it_gives_what_a_plain_cell_gives(kernel):
    kernel.run("""
        class Net(nn.Linear):
            pass
        big = torch.arange(1 << 20)
    """)
    body = """--seed 1 --out model --gather total --job job
        from IPython.display import HTML
        model = Net(2, 1)
        total = int(big.sum()) + rank
        print("line", rank)
        display(HTML(f"<b>shown {rank}</b>"))
        report(step=1, loss=rank)
    """.replace("\n        ", "\n")
    seen = []
    for magic in ("%%torch_distribute -n 2", DETACHED):
        reply = kernel.run(f"{magic} {body}")
        shown = sorted(each["text/html"] for each in reply.displays if each.get("text/html", "")[:3] == "<b>")
        points = "sorted((each['rank'], each['loss']) for each in job.metrics)"
        seen.append((shown, kernel.value(f"type(model) is Net, model.weight.tolist(), total, job.logs(), {points}")))
    assert seen[0] == seen[1]
    assert seen[1][0] == ["<b>shown 0</b>", "<b>shown 1</b>"]
    assert "This job is detached. `%torch_attach " in reply.text


def test_an_error_has_its_cause_and_its_frames(kernel):
    kernel.run("class Mine(Exception): pass")
    cell = f"{DETACHED} --job job\nsecret = 41 + rank\nif rank: raise Mine('no')\ntime.sleep(60)"
    reply = kernel.finish(kernel.start(cell, in_browser=True))
    assert (reply.error, "raise Mine('no')" in reply.traceback) == ("RankError", True)
    assert kernel.value("sys.last_value.rank, type(sys.last_value.__cause__) is Mine") == (1, True)
    kernel.converse(debugging := kernel.start("%debug", in_browser=True), "p secret", "q")
    assert "42" in debugging.text


def test_a_breakpoint_and_input_are_answered(kernel):
    cell = f"{DETACHED} --out said\nsaid = input('word? ') if rank == 0 else ''\nif rank == 0: breakpoint()\npass"
    prompts = kernel.converse(kernel.start(cell, in_browser=True), "hello", "said += '!'", "said += '!'", "c")
    assert (prompts[0], kernel.value("said")) == ("(rank 0) word? ", "hello!!")


def test_an_interrupt_cancels_it(local, kernel):
    reply = kernel.start(f"{DETACHED}\ncheck_in(f'r{{rank}}')\ntime.sleep(600)")
    pids = local.pids("r0", "r1")
    kernel.interrupt()
    assert kernel.finish(reply).error == "JobCancelled"
    assert_gone(pids)


def test_restarts_checkpoints_and_the_timeout_go_on_there(kernel, tmp_path):
    reply = kernel.fail(
        f"""
        {DETACHED} --restarts 1 --checkpoint-dir {tmp_path} --timeout 6 --job job
        if (saved := load_checkpoint()) is None:
            dist.barrier()
            save_checkpoint("first")
            os.kill(os.getpid(), signal.SIGKILL) if rank == 0 else time.sleep(60)
        time.sleep(600)
        """,
        "JobTimeout",
    )
    assert "Restart 1 of 1" in reply.text
    assert reply.message.startswith(f"Job {kernel.value('job.id')} was cancelled after its timeout")
    assert kernel.value(f"load_checkpoint({str(tmp_path)!r})") == "first"


def test_a_refusal_comes_before_there_is_a_job(kernel):
    reply = kernel.fail(f"{DETACHED} --checkpoint-dir /proc/none --job refused\npass", "LaunchError")
    assert ("Cannot keep checkpoints" in reply.message, kernel.value("'refused' in dir()")) == (True, False)
    home = kernel.value("os.environ['SPARK_TORCH_MAGIC_HOME']")
    kernel.run("%env SPARK_TORCH_MAGIC_HOME=/proc/none")
    reply = kernel.finish(kernel.start(f"{DETACHED}\npass"))
    kernel.run(f"%env SPARK_TORCH_MAGIC_HOME={home}")
    assert (reply.error, "Set SPARK_TORCH_MAGIC_HOME" in reply.message) == ("LaunchError", True)
    assert "no SparkSession" in kernel.fail(f"{DETACHED} --out-table t\nt.write({{}})", "LaunchError").message
    assert "Use --on" in kernel.fail("TorchDistributor(use_gpu=False, detach=True).keep()", "ValueError").message


def test_a_running_jobs_name_is_refused_if_either_is_detached(kernel):
    for first, second in [(DETACHED, DETACHED), (DETACHED, "%%torch_distribute"), ("%%torch_distribute", DETACHED)]:
        reply = kernel.run(f"{first} --name 'one  name' --background --job job\ntime.sleep(600)")
        assert ("exit cancels it" in str(reply.displays)) == (first != DETACHED)
        assert "%torch_attach " in kernel.fail(f"{second} --name 'one name'\npass", "LaunchError").message
        assert kernel.run("%torch_cancel").text == f"Job {kernel.value('job.id')} cancelled.\n"
    kernel.run(f"{DETACHED} --name 'one name'\npass")
    kernel.run("%%torch_distribute -n 1 --name shared --background\ntime.sleep(600)")
    kernel.run("%%torch_distribute -n 1 --name shared\npass")
    kernel.run("%torch_cancel")


def test_a_killed_runner_takes_its_ranks_along_and_reads_as_lost(local, kernel):
    reply = kernel.start(f"{DETACHED} --name doomed --grace 0.1\nresist(f'r{{rank}}')")
    pids = local.pids("r0", "r1")
    (process,) = detached_processes(kernel)
    process.kill()
    assert "was lost" in kernel.finish(reply).message
    assert_gone(pids, 20)
    assert listed(kernel, "doomed")["status"] == "lost"


def test_a_runner_that_is_told_to_end_cancels_its_job(local, kernel):
    reply = kernel.start(f"{DETACHED}\ncheck_in(f'r{{rank}}')\ntime.sleep(600)")
    local.pids("r0", "r1")
    detached_processes(kernel)[0].terminate()
    assert (kernel.finish(reply).error, "told to end" in reply.message) == ("JobCancelled", True)


def test_the_classes_take_detach_and_attach_binds_nothing(kernel):
    kernel.run("""
        def work(number): return int(os.environ["RANK"]) + number
        job = TorchDistributor(2, use_gpu=False, detach=True, name="function").submit(work, 10)
    """)
    assert kernel.value("job.results") == [10, 11]
    kernel.assert_no_job_is_left()
    assert kernel.value("attach('function').results") == [10, 11]
    kernel.run(f"{DETACHED} --name cell --out value\nvalue = 5")
    kernel.assert_no_job_is_left()
    kernel.run("del value")
    assert kernel.value("attach('cell').result(), 'value' in dir()") == ({"value": 5}, False)
    kernel.run(f"name = {listed(kernel, 'cell')['folder']!r}\n%torch_attach {{name}}  # By its folder.")
    assert kernel.value("value") == 5
    assert "Did you mean 'function'?" in kernel.fail("%torch_attach fnuction", "DistributeError").message


def test_a_blocking_plain_job_is_watched_and_cancelled_from_outside(kernel):
    reply = kernel.start("%%torch_distribute -n 2 --name plain\nprint('before')\ngate('a')\nprint('after')\ngate('b')")
    reach(kernel, "a")
    wait_until(lambda: "plain" in terminal(kernel, "list"))
    with command(kernel, "logs", "-f", "plain") as following, second_kernel(kernel) as other:
        other.run("job = %torch_attach plain")
        assert "gate('a')" in other.value("job.stacks()[1]")
        assert "No job of this kernel" in other.run("%torch_cancel --all").text
        open_gate(kernel, "a")
        wait_until(lambda: other.value("job.logs(0) + job.logs(1)") == "before\nafter\n" * 2)
        assert "cancelled" in terminal(kernel, "cancel", listed(kernel, "plain")["id"])
        assert (kernel.finish(reply).error, other.value("str(job.wait())")) == ("JobCancelled", "cancelled")
        lines, said = following.communicate(timeout=60)
    assert sorted(lines.splitlines()) == [f"[rank {rank}] {word}" for rank in (0, 1) for word in ("after", "before")]
    assert "[job] cancelled" in said
    assert "has ended already" in terminal(kernel, "cancel", "plain")
    assert "No job" in terminal(kernel, "logs", "absent", code=1)


def test_a_queued_cell_is_refused_if_its_variables_never_came(kernel):
    kernel.run(f"value = 1\n{GATE}")
    kernel.run(f"{DETACHED} --on queue --background\ngate('a')")
    kernel.run("%%torch_distribute --on queue --background --job sender\nprint(value)")
    kernel.run("%%torch_distribute --on queue --background --job reader\nprint(value)")
    kernel.run("sender.cancel(); sender.wait()")
    open_gate(kernel, "a")
    assert "was to give the ranks `value`" in kernel.fail("reader.result()", "LaunchError").message
    assert "[rank 1] 1" in kernel.run("%%torch_distribute --on queue\nprint(value)").text
    kernel.run("%torch_ranks stop queue")


def test_results_are_bound_in_the_order_of_their_cells(kernel):
    kernel.run("""
        class Slow:
            def __setstate__(self, state):
                gate("loading")
    """)
    kernel.run(f"{DETACHED} --on order --background --out value\ngate('a')\n(value := Slow()).filled = True")
    kernel.run("%%torch_distribute --on order --background --job between\npass")
    kernel.run("%%torch_distribute --on order --background --job last --name last --out value\nvalue = 'newer'")
    kernel.run("between.cancel(); between.wait()")
    open_gate(kernel, "a")
    wait_until(lambda: listed(kernel, "last")["status"] == "succeeded")
    assert kernel.value("str(last.wait(0.5))") != "succeeded"
    open_gate(kernel, "loading")
    assert kernel.value("str(last.wait()), value") == ("succeeded", "newer")
    kernel.run("%torch_ranks stop order")


def test_a_fault_in_loading_results_ends_the_job_here_and_loses_nothing(kernel):
    kernel.run("from unittest import mock\nfrom spark_torch_magic.job.runner import stored_results")
    kernel.run("(patch := mock.patch.object(stored_results, 'load', side_effect=ImportError('absent'))).start()")
    reply = kernel.finish(kernel.start(f"{DETACHED} --name unloaded --out value\nvalue = 5"))
    kernel.run("patch.stop()")
    assert "ImportError: absent" in reply.message
    assert listed(kernel, "unloaded")["results_waiting"]
    kernel.run("%torch_attach unloaded")
    assert kernel.value("value") == 5


def test_new_output_shows_past_the_limit_of_a_log(kernel):
    kernel.run("""
        def flood():
            print(*range(100_000), sep="\\n")
            gate("a")
        job = TorchDistributor(use_gpu=False, detach=True, max_log_bytes=100_000).submit(flood)
    """)
    wait_until(lambda: kernel.value("job.logs(0)[-6:]") == "99999\n")
    open_gate(kernel, "a")
    assert kernel.value("job.result(), job.logs(0)[:4], 'bytes not kept' in job.logs(0)") == (None, "0\n1\n", True)


def test_no_global_stays_on_disk_unless_results_need_it(kernel):
    kernel.run("TOKEN = 'sk-' + 'made-up'\ndef use(): return len(TOKEN)")
    kernel.run(f"{DETACHED} --name secretive --env OTHER={{TOKEN}}\nuse()")
    kernel.assert_no_job_is_left()
    files = [each for each in Path(listed(kernel, "secretive")["folder"]).parent.rglob("*") if each.is_file()]
    assert [each.name for each in files if b"sk-made-up" in each.read_bytes()] == []
