"""An error shows its tensors, and `%debug` opens the rank's frames."""

import pytest
from helpers.kept import Kept

pytestmark = pytest.mark.slow

EARLIER = """
    def project(x, weight):
        scale = 10 + rank
        return scale * (x @ weight)
"""
FAILING = "top = f'top {rank}'\nproject(torch.ones(2, 3 + rank), torch.ones(3, 1))\ndist.barrier()"


def debug(kernel, *lines, code="%debug"):
    reply = kernel.start(code, in_browser=True)
    return kernel.converse(reply, *lines), reply


def test_the_failing_line_lists_its_tensors_and_runs_none_of_the_users_code(kernel):
    reply = kernel.fail(
        """
        %%torch_distribute
        import numpy
        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *_, **__): os._exit(7)
        class Net(nn.Linear):
            lazy = property(lambda self: os._exit(7))
            def forward(self, x, batch, table, loud, unnamed=torch.ones(9)):
                x = (self.weight @ x,
                    batch["y"], table, loud, self.lazy)
        loud = torch.Tensor._make_subclass(Loud, torch.ones(1))
        Net(3, 5)(torch.ones(13, 17), {"y": torch.ones(2).long()}, numpy.zeros((4,), "i2"), loud)
        """,
        "RankError",
    )
    listed = reply.traceback.partition("x = (self.weight @ x,\n")[2].partition("\n\n")[0]
    assert [line.strip() for line in listed.splitlines()] == [
        "self.weight: float32 (5, 3) on cpu",
        "x: float32 (13, 17) on cpu",
        "batch['y']: int64 (2,) on cpu",
        "table: int16 (4,) array",
        "loud: float32 (1,) on cpu",
    ]


@pytest.mark.parametrize("option", ["", "--on live"])
def test_debug_starts_at_the_users_line_and_down_enters_torch(kernel, option):
    kernel.run("def apply(batch):\n    return nn.Sequential(nn.Linear(3, 1))(batch)")
    try:
        kernel.fail(f"%%torch_distribute {option}\napply(torch.ones(2, 3 + rank))", "RankError")
        text = debug(kernel, "p batch.numel() * 111", "down", "p type(self).__name__ * 2", "q")[1].plain
    finally:
        kernel.run("%torch_ranks stop --all")
    assert ("888" in text, "'SequentialSequential'" in text) == (True, True), text


@pytest.mark.parametrize("is_kept", [False, True], ids=["copy", "live"])
@pytest.mark.repeat("connect-direct")
def test_debug_opens_the_failed_ranks_frames(live_place, is_kept):
    kernel = live_place.kernel
    earlier = kernel.run(EARLIER).count
    lines = ("p scale, x.shape", "x.sum().item() * 1000", "list", "interact", "scale * 101", "exit", "up", "top")
    try:
        kernel.fail(Kept(live_place).cell(FAILING) if is_kept else f"%%torch_distribute\n{FAILING}", "RankError")
        prompts, reply = debug(kernel, *lines, "where", "rank 1", "rank 5", "all p top * 2", "HERE", "q")
    finally:
        kernel.run("%torch_ranks stop --all")
    assert set(prompts) == {"(rank 1) ipdb> ", "(rank 1) >>> "}
    for said in ("(11, torch.Size([2, 4]))", "8000.0", "10 + rank", "'top 1'", "project(torch.ones(2, 3 + rank)"):
        assert said in reply.plain
    for said in (f" Cell In[{earlier}](3)project()", f" Cell In[{earlier + 1}](3)", "1111\n", "'top 1top 1'"):
        assert said in reply.plain
    assert ("Rank 5 is not paused" if is_kept else "Only rank 1 was copied") in reply.plain
    assert [each for each in ("spark_torch_magic", "ipykernel_") if each in reply.plain] == []
    assert (reply.plain.count("***"), "The notebook has `HERE`" in reply.plain) == (1, True)


def test_kept_ranks_are_live_and_all_at_hand_until_their_next_cell(local):
    kept, kernel = Kept(local), local.kernel
    kernel.run(EARLIER)
    try:
        kept.fail(f"pid = os.getpid()\n{FAILING}", "RankError")
        lines = ("all (os.getpid() == pid, top)", "rank 0", "where", "rank 7", "rank 1", "up", "top = 'mended'", "c")
        prompts, reply = debug(kernel, *lines)
        assert [int(prompt[6]) for prompt in prompts] == [1, 1, 0, 0, 0, 1, 1, 1]
        for said in ("[rank 0] (True, 'top 0')\n[rank 1] (True, 'top 1')", "dist.barrier()", "Rank 7 is not paused"):
            assert said in reply.text
        assert kernel.run("%torch_job").displays[-1]["text/plain"].count("failed after") == 1
        assert kept.each("top") == ["top 0", "mended"]
        assert "have run another cell since" in debug(kernel)[1].stderr
    finally:
        kernel.run("%torch_ranks stop --all")


def test_the_copy_is_bounded_and_is_loaded_only_when_asked_for(kernel):
    kernel.run("%config TorchDistribute.max_debug_bytes = 1_500_000")
    try:
        kernel.fail(
            """
            %%torch_distribute
            class Traced:
                def __reduce__(self): return os.mkdir, (f"{HERE}/loaded",)
            class Unloadable:
                def __reduce__(self): return int, ("x",)
            def inner():
                near, traced, broken, stream = torch.ones(250_000), Traced(), Unloadable(), (each for each in [])
                raise KeyError("the error itself")
            far = torch.ones(250_001); model = DDP(nn.Linear(1, 1)); model(torch.ones(1)).backward()
            rank or inner()
            """,
            "RankError",
        )
        assert not (kernel.folder / "loaded").exists()
        text = debug(kernel, "near.sum(), broken, stream", "up", "p far, model.weight.grad", "q")[1].plain
        assert (kernel.folder / "loaded").exists()
        assert "tensor(250000.), <Unloadable, not copied: ValueError" in text
        assert "<generator, not copied" in text
        assert "<float32 (250001,) on cpu, not copied: it is past max_debug_bytes>, tensor([[1.]])" in text
        kernel.run("earlier = sys.last_value\n%config TorchDistribute.max_debug_bytes = 0")
        kernel.fail("%%torch_distribute\n1 / 0", "RankError")
        assert "max_debug_bytes is 0" in debug(kernel)[1].stderr
        kernel.fail("raise earlier", "RankError")
        assert "no frames to debug" in debug(kernel)[1].stderr
    finally:
        kernel.run("%config TorchDistribute.max_debug_bytes = 256 << 20")


def test_a_variable_that_never_finishes_pickling_holds_up_neither_the_error_nor_the_rest(kernel):
    cell = """
        %%torch_distribute --grace 10m
        class Stuck:
            def __reduce__(self): time.sleep(600)
        stuck, small = Stuck(), 12345
        1 / 0
    """
    assert "ZeroDivisionError" in kernel.fail(cell, "RankError").message
    assert "(12345, <Stuck, not copied: there was no time" in debug(kernel, "p small, stuck", "q")[1].plain


def test_pdb_opens_by_itself_and_an_ordinary_error_is_untouched(kernel):
    kernel.run("%pdb on")
    try:
        prompts, reply = debug(kernel, "mine + 1", "q", code="%%torch_distribute\nmine = 41\n1 / rank")
    finally:
        kernel.run("%pdb off")
    assert (prompts[0], reply.error, "42" in reply.text) == ("(rank 0) ipdb> ", "RankError", True)
    kernel.fail("def here(own): 1 / 0\nhere(7654)", "ZeroDivisionError")
    prompts, reply = debug(kernel, "own", "q")
    assert (prompts[0], "7654\n" in reply.text) == ("ipdb> ", True)


def test_a_background_jobs_failure_and_a_dead_rank(kernel):
    kernel.fail("1 / 0", "ZeroDivisionError")
    kernel.run("job = TorchDistributor(2, use_gpu=False).submit(lambda given: given.missing, 987); job.wait()")
    assert "987" in debug(kernel, "given", "q")[1].text
    kernel.fail("%%torch_distribute\nos._exit(3)", "RankError")
    assert "no rank raised" in debug(kernel)[1].stderr
