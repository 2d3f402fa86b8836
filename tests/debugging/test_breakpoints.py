"""`breakpoint()` and `input()` on ranks, typed at through a real kernel."""

import os
import signal
import sys
import time

import pexpect
import pytest
import zmq
from helpers.kept import Kept
from helpers.kernels import Kernel
from helpers.support import assert_gone, require, wait_until
from jupyter_client.session import Session

pytestmark = pytest.mark.slow

PAUSING = "check_in(f'rank{rank}'); dist.barrier()\nbreakpoint()\nwent_on = True"


def start(kernel, cell, options=""):
    return kernel.start(f"%%torch_distribute --job job {options}\n{cell}", in_browser=True)


def until_paused(kernel, count):
    wait_until(lambda: kernel.value("len(job._runner.pauses.waiting)") == count)


@pytest.mark.repeat("spark-cluster")
@pytest.mark.long("connect-direct")
def test_one_prompt_steps_and_switches_between_ranks(live_place):
    kernel = live_place.kernel
    kernel.run("def double(value):\n    return 2 * value")
    cell = """\
total = torch.tensor(rank + 1); dist.barrier()
breakpoint()
total = double(total)
dist.all_reduce(total)
total += 0"""
    reply = start(kernel, cell, "--gather total --background")
    kernel.finish(reply)
    until_paused(kernel, 2)
    assert "`%debug` attaches" in kernel.value("job.notices[0]")
    reply = kernel.start("%debug", in_browser=True)
    lines = ["all total", "rank 1", "total += 10", "step", "where", "return", "next", "rank 0", "next", "all next"]
    prompts = kernel.converse(reply, *["all next"] * (sys.version_info >= (3, 13)), *lines, "p total * 100", "c")
    assert "".join(prompt[6] for prompt in prompts).endswith("001111110000")
    for said in ("Ranks 0 and 1 are paused", "[rank 0] tensor(1)\n[rank 1] tensor(2)\n", "double()", "tensor(2600)"):
        assert said in reply.text
    assert "spark_torch_magic" not in reply.text
    assert kernel.value("job.result() and [each.item() for each in total]") == [26, 26]


def test_a_step_that_needs_a_paused_rank_gives_the_prompt_back(kernel):
    reply = start(kernel, "dist.barrier(); import pdb; pdb.set_trace()\ndist.barrier()\nlast = 1\nlast = 2")
    assert kernel.converse(reply, "next", "next", "c")[:2] == ["(rank 0) ipdb> ", "(rank 1) ipdb> "]
    assert "Rank 0 is still in that step, and may be waiting for rank 1" in reply.text


@pytest.mark.long
def test_a_collective_that_is_typed_at_one_rank_gives_the_prompt_back(kernel):
    kernel.run("from spark_torch_magic.view.debugger import console; usual = console._TIME_TO_EVALUATE")
    kernel.run("console._TIME_TO_EVALUATE = 0.1")
    try:
        kernel.finish(start(kernel, "x = torch.ones(1); dist.barrier(); breakpoint()\npass", "--background"))
        until_paused(kernel, 2)
        reply = kernel.start("%debug", in_browser=True)
        assert kernel.converse(reply, "dist.all_reduce(x)", "dist.all_reduce(x)", "q")[1] == "(rank 1) ipdb> "
    finally:
        kernel.run("console._TIME_TO_EVALUATE = usual")
    assert "Rank 0 is still in that line, and may be waiting for rank 1" in reply.text


def test_no_clock_runs_while_a_rank_is_paused(kernel):
    kernel.run("from pdb import set_trace; import datetime\n%config TorchDistribute.silence_timeout = 0.5")
    kernel.run("""
        def leave_two_seconds():  # From the pause on, however long the start has taken.
            while not ("job" in globals() and job._runner.pauses.waiting): time.sleep(0.01)
            job._record.started_at -= 3598 - (job._record.elapsed - job._runner.pauses.seconds)
            open(f"{HERE}/hurried", "w").close()
        __import__("threading").Thread(target=leave_two_seconds, daemon=True).start()
    """)
    cell = """\
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1))
if rank == 1: set_trace()
dist.barrier()"""
    try:
        reply = start(kernel, cell, "--timeout 1h --display text")
        assert kernel.prompt(reply) == "(rank 1) ipdb> "
        wait_until((kernel.folder / "hurried").exists)
        time.sleep(2.5)  # Longer than each of those.
        kernel.client.input("c")
        kernel.finish(reply)
    finally:
        kernel.run("%config TorchDistribute.silence_timeout = 60")
    assert (reply.error, "No output for" in reply.text) == ("", False), reply


@pytest.mark.long
def test_kept_ranks_get_their_timeout_back_only_where_nobody_can_pause_them(local):
    kept, kernel = Kept(local), local.kernel
    timeout = "dist.group.WORLD._get_backend(device).options._timeout.days"
    try:
        kept.run("import datetime; dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=1))")
        reply = kept.start("if rank: breakpoint()\ndist.barrier()", in_browser=True)
        kernel.converse(reply, "time.sleep(1.5)", "c")
        assert (reply.error, kept.each(timeout)) == ("", [0, 0])
    finally:
        kernel.run("%torch_ranks stop --all")


@pytest.mark.parametrize("is_kept", [False, True], ids=["ordinary", "kept"])
@pytest.mark.parametrize("how", ["q", "interrupt", "Cancel"])
@pytest.mark.repeat(True)
def test_every_way_to_cancel_works_at_the_prompt(local, how, is_kept):
    kept, kernel = Kept(local), local.kernel
    try:
        reply = start(kernel, PAUSING, f"--on {kept.label}" * is_kept)
        assert kernel.prompt(reply) == "(rank 0) ipdb> "
        kernel.until(lambda: "paused at Cell In[" in str(reply.widgets))
        {"q": lambda: kernel.client.input("q"), "interrupt": kernel.interrupt}.get(
            how, lambda: kernel.click(reply, how)
        )()
        assert kernel.finish(reply).error == "JobCancelled"
        if is_kept:
            assert kept.each("os.getpid(), 'went_on' in globals()") == [
                (pid, False) for pid in local.pids("rank0", "rank1")
            ]
        else:
            assert_gone(local.pids("rank0", "rank1"))
    finally:
        kernel.run("%torch_ranks stop --all")


def test_a_peers_failure_ends_the_prompt(kernel):
    reply = start(
        kernel, "if rank == 0: breakpoint()\nwhile not os.path.exists(f'{HERE}/go.pids'): time.sleep(0.01)\n1 / 0"
    )
    assert kernel.prompt(reply)
    (kernel.folder / "go.pids").touch()
    assert kernel.finish(reply).error == "RankError"


@pytest.mark.repeat("spark-cluster")
def test_where_nobody_can_answer_a_breakpoint_is_passed_over_with_a_notice(place):
    cell = "%%torch_distribute --job job --gather done\nfor _ in range(500): breakpoint()\ndone = 1"
    reply = place.kernel.finish(place.kernel.start(cell, in_browser=not place.is_live))
    notices = [each for each in place.kernel.value("job.notices") if "breakpoint" in each]
    assert [each.partition(" was passed over. ")[0] for each in notices] == [
        f"The breakpoint at Cell In[{reply.count}], line 2"
    ]
    assert place.kernel.value("done") == [1, 1]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
@pytest.mark.repeat("spawn")
def test_a_loaders_worker_and_a_switched_off_breakpoint_do_not_wait(kernel, method):
    cell = f"""\
def collate(rows):
    breakpoint()
    return rows
got = list(torch.utils.data.DataLoader([1, 2], num_workers=1, collate_fn=collate, multiprocessing_context={method!r}))
os.environ["PYTHON" + "BREAKPOINT"] = "0"; breakpoint()"""
    reply = start(kernel, cell, "--out got")
    assert kernel.converse(reply) == []
    assert kernel.value("got") == [[1], [2]]
    assert ["3 was passed over" in each and "num_workers=0" in each for each in kernel.value("job.notices")] == [True]


def test_input_asks_in_the_notebook_or_fails_with_the_reason(kernel):
    kernel.run("from getpass import getpass")
    reply = start(
        kernel, "got = input('Name? ') if rank == 0 else None\ndist.barrier()\ngot = got or getpass()", "--gather got"
    )
    assert kernel.converse(reply, "<Ada>", "secret") == ["(rank 0) Name? ", "(rank 1) Password: "]
    assert kernel.value("got") == ["<Ada>", "secret"]
    kernel.finish(start(kernel, "input()", "--background"))
    wait_until(lambda: kernel.value("str(job.status)") == "failed")
    assert "runs in the background" in kernel.fail("job.result()", "RankError").message


def test_waiting_for_a_paused_job_shows_its_prompt_and_an_ordinary_error_comes_first(kernel):
    kernel.finish(start(kernel, "if rank: breakpoint()\npass", "--background"))
    until_paused(kernel, 1)
    kernel.fail("1 / 0", "ZeroDivisionError")
    reply = kernel.start("%debug", in_browser=True)
    assert (kernel.converse(reply, "q"), "is still paused" in reply.text) == (["ipdb> "], True)
    assert kernel.converse(kernel.start("job.result()", in_browser=True), "c") == ["(rank 1) ipdb> "]


@pytest.mark.long
def test_on_ipykernel_6_cancel_is_heard_at_the_prompt_and_a_killed_kernel_ends_paused_ranks(tmp_path):
    require(os.environ.get("IPYKERNEL6_PATH"), "ipykernel 6, which `make test` installs")
    with Kernel(tmp_path, {"PYTHONPATH": os.environ["IPYKERNEL6_PATH"]}) as kernel:
        cell = "import os; print(os.getpid()); breakpoint()\npass"
        reply = start(kernel, cell)
        assert kernel.prompt(reply)
        kernel.until(lambda: "paused at" in str(reply.widgets))
        kernel.click(reply, "Cancel")
        assert kernel.finish(reply).error == "JobCancelled"
        kernel.finish(start(kernel, cell, "--background"))
        until_paused(kernel, 2)
        pids = kernel.value("[int(job.logs(rank)) for rank in (0, 1)]")
        os.kill(kernel.pid, signal.SIGKILL)
        assert_gone(pids, 20)


def test_in_a_terminal(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--colors=nocolor", "--ext", "spark_torch_magic"]
    env = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    with pexpect.spawn(sys.executable, arguments, cwd=tmp_path, env=env, encoding="utf-8", timeout=120) as terminal:
        cell = "import os\\nmine = 600 + rank\\nif rank: breakpoint()\\n1 / (1 - rank)"
        for awaited, line in [
            ("In [1]", f"get_ipython().run_cell_magic('torch_distribute', '', '{cell}')"),
            ("(rank 1) ipdb> ", "p mine + 1, os.getpid()"),
            ("(602, ", "c"),
            ("ZeroDivisionError", "%debug"),
            ("(rank 1) ipdb> ", "p mine + 2"),
            ("603", "q"),
            ("In [3]", "exit"),
        ]:
            terminal.expect_exact(awaited)
            if awaited == "(602, ":
                terminal.expect(r"\d+(?=\))")
                pid = int(terminal.after)
            terminal.sendline(line)
        terminal.expect(pexpect.EOF)
    assert_gone([pid])


@pytest.mark.long
def test_all_takes_any_line_and_pdbs_own_prompts_get_their_lines_untouched(kernel):
    count = kernel.run("def double(value):\n    return 2 * value").count
    cell = "b = n = rank + 10; dist.barrier()\nbreakpoint()\nb += 100\nb += 100\nb = double(b)\nb += 0"
    reply = start(kernel, cell, "--gather b")
    on_all = [*["all n"] * (1 + (sys.version_info >= (3, 13))), "all p b, n", "all b * 3", "all !n = 7 + rank"]
    interactive = ["interact", "c = n * 111", "c", "for q in 'xy':", "    print(q * 3)", "", "1 / 0", "exit()"]
    others = ["HERE", "q = b", "q.real", "restart", "b?", f"break Cell In[{count}]:2", "c", "p value + 1", "all c"]
    prompts = kernel.converse(reply, *on_all, *interactive, *others)
    assert [each.removeprefix("(rank 0) ") for each in prompts[len(on_all) :]] == [
        *("ipdb> ", ">>> ", ">>> ", ">>> ", "... ", "... ", ">>> ", ">>> "),
        *["ipdb> "] * len(others),
    ]
    for said in (
        "[rank 0] (110, 10)\n[rank 1] (111, 11)\n",
        "[rank 1] 333\n",
        "777\nxxx\nyyy\n",
        "ZeroDivisionError",
        "A rank cannot be restarted",
        "The notebook has `HERE`",
        "only in IPython's debugger",
        f"at Cell In[{count}]:2\n",
        f"> Cell In[{count}](2)double()",
        "211\n",
    ):
        assert said in reply.text
    assert (reply.error, kernel.value("b"), "ipykernel_" in reply.text) == ("", [420, 422], False)


@pytest.mark.long
def test_the_prompt_follows_to_a_page_that_was_reloaded(kernel):
    reply = start(
        kernel, "mine = 6000 + rank\nif rank: breakpoint()\nmine += input() == 'yes' if rank else 0", "--gather mine"
    )
    assert kernel.prompt(reply) == "(rank 1) ipdb> "
    first_page = kernel.client
    kernel.client = kernel.manager.client(session=Session(key=first_page.session.key))
    try:
        kernel.client.start_channels()
        kernel.until(lambda: kernel.client.stdin_channel.socket.poll(0, zmq.POLLOUT))
        later = kernel.start("print('afterwards', mine)", in_browser=True)
        assert kernel.converse(later, "mine + 1", "c", "yes") == ["(rank 1) ipdb> "] * 2 + ["(rank 1) "]
    finally:
        kernel.client.stop_channels()
        kernel.client = first_page
    assert [each in later.text for each in ("> Cell In[", "6002\n", "afterwards [6000, 6002]")] == [True] * 3
    assert (reply.done, reply.error) == (True, "")
