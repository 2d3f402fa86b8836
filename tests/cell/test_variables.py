"""How a cell's variables reach the ranks, and how results come back."""

import os
import subprocess
import sys

import pytest


def test_earlier_code_sees_what_the_cell_rebinds_and_aliases_stay_one_object(kernel):
    kernel.run("""
        RATE = 1
        def helper(): return RATE
        class Thing:
            def rate(self): return helper()
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
    """)
    kernel.run("""
        %%torch_distribute --out got
        before = Thing().rate()
        RATE = 5
        got = before, Thing().rate(), optimizer.param_groups[0]["params"][0] is model.weight
    """)
    assert kernel.value("got, RATE") == ((1, 5, True), 1)


def test_what_works_in_a_script_works_on_a_rank(kernel):
    kernel.run("""
        import dataclasses, inspect, xml.dom.minidom
        @dataclasses.dataclass
        class Config:
            width: int = 2
        class Net(nn.Linear):
            "An earlier class."
            def forward(self, x):
                return super().forward(x)
        model = Net(2, 2)
        def earlier(x):
            return x + 1
        password = "hunter2"
    """)
    kernel.run("""
        %%torch_distribute -n 1 --out got
        @dataclasses.dataclass
        class Local:
            name: str
        def later(): pass
        torch.save(model, "whole.pt")
        unclosed = open("unclosed.txt", "w"); unclosed.write("flushed")
        got = [inspect.getsource(each) for each in (type(model), Config, earlier, Local, later)]
        got += [dataclasses.asdict(dataclasses.replace(Config(), width=3)), xml.dom.minidom.__name__]
        got += [torch.jit.script(earlier)(torch.ones(1)).item(), inspect.findsource(earlier)[0]]
    """)
    net, config, earlier, local_class, later, *rest, cell_lines = kernel.value("got")
    assert net.startswith('class Net(nn.Linear):\n    "An earlier class."')
    assert "class Config:\n    width: int = 2" in config
    assert earlier == "def earlier(x):\n    return x + 1\n"
    assert "class Local:\n    name: str" in local_class
    assert later == "def later(): pass\n"
    assert rest == [{"width": 3}, "xml.dom.minidom", 2.0]
    assert "hunter2" not in "".join(cell_lines)
    assert kernel.value("type(torch.load('whole.pt', weights_only=False)) is Net")
    assert (kernel.folder / "unclosed.txt").read_text() == "flushed"


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_dataloader_workers_get_notebook_code_and_never_rerun_the_cell(kernel, method):
    kernel.run("""
        from collections import namedtuple
        Batch = namedtuple("Batch", "total")
        OFFSET = 100
        class Earlier(torch.utils.data.Dataset):
            def __len__(self): return 4
    """)
    kernel.run(f"""
        %%torch_distribute -n 1 --out got --job job
        import multiprocessing
        print("body")
        class Data(Earlier):
            def __getitem__(self, index): return index + OFFSET
        def collate(items): return Batch(sum(items))
        options = dict(collate_fn=collate, num_workers=1, multiprocessing_context="{method}")
        loader = torch.utils.data.DataLoader(Data(), 2, **options)
        got = [batch.total for batch in loader if type(batch) is Batch]
        with multiprocessing.get_context("{method}").Pool(1) as pool:
            got += [batch.total for batch in pool.map(collate, [[1, 2]])]
    """)
    assert kernel.value("got, job.logs(0).count('body')") == ([201, 205, 3], 1)


def test_an_unpicklable_variable_is_refused_by_name_and_attribute(kernel):
    kernel.run("""
        import socket, threading, types
        trainer = types.SimpleNamespace(parts={"guard": threading.Lock()})
        trainer.parts["guard"].acquire()
        line = socket.socket()
        def uses_line(): return line
    """)
    message = kernel.fail("%%torch_distribute\nprint(trainer)", "LaunchError").traceback
    assert "`trainer.parts['guard']` is a _thread.lock" in message
    assert "Create it" in message
    assert "`line` is a socket.socket" in kernel.fail("%%torch_distribute\nuses_line()", "LaunchError").message
    kernel.run("%%torch_distribute\ntrainer = line = 1\nprint(trainer, uses_line())")
    kernel.run("line.close()")


def test_a_module_loaded_by_file_name_travels(kernel):
    (kernel.folder / "odd name.py").write_text("def answer(): return 42\n")
    kernel.run("""
        import importlib.util
        spec = importlib.util.spec_from_file_location("odd", "odd name.py")
        odd = sys.modules["odd"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(odd)
        answer = odd.answer
    """)
    kernel.run("%%torch_distribute --out got\ngot = answer()")
    assert kernel.value("got") == 42


def test_modules_with_a_class_of_their_own_travel_by_name(kernel):
    kernel.run("from torch.backends import cudnn\ndef add(x): return torch.ops.aten.add(x, x).item()")
    kernel.run("%%torch_distribute --out got\ngot = cudnn is torch.backends.cudnn, add(torch.ones(1))")
    assert kernel.value("got") == (True, 2.0)


def test_imported_random_functions_use_the_ranks_own_generator(kernel):
    kernel.run("import random, numpy; from random import random as draw, randint; from numpy.random import rand")
    kernel.run("""
        %%torch_distribute --gather got
        got = []
        for functions in ((draw, randint, rand), (random.random, random.randint, numpy.random.rand)):
            random.seed(rank); numpy.random.seed(rank)
            got.append((functions[0](), functions[1](0, 1 << 30), functions[2]()))
    """)
    (imported, direct), (other_rank, _) = kernel.value("got")
    assert imported == direct != other_rank


def test_cached_dispatching_and_parametrized_things_travel_both_ways(kernel):
    kernel.run("""
        import functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def kind(value): return "other"
        kind.register(int, lambda value: "int")
        class Box:
            @functools.cached_property
            def size(self): return fib(10)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    """)
    kernel.run("""
        %%torch_distribute --out got,again,normed,spectral
        @functools.lru_cache(3)
        def again(n): return n and again(n - 1) + 1
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
        got = Box().size, kind(1), kind(""), normed.weight.tolist()
    """)
    assert kernel.value("got == (55, 'int', 'other', normed.weight.tolist()), again(4)") == (True, 4)
    assert kernel.value("list(spectral(torch.ones(2)).shape)") == [2]


def test_what_cannot_travel_is_pointed_out(kernel):
    kernel.run("""
        class Net(nn.Linear): pass
        model = Net(1, 1); model.weight.register_hook(print)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        class Net(nn.Linear): pass
        threshold = 1
    """)
    text = kernel.run(
        "%%torch_distribute --out model\noptimizer.step(); scheduler.step(); torch.save(model, os.devnull)"
    ).text
    assert "register_hook" in text
    assert "`optimizer` still holds the parameters of the old `model`" in text
    assert "overridden" not in text
    assert "Add --in threshold" in kernel.fail("%%torch_distribute\neval('threshold')", "RankError").traceback
    assert "takes no input" in kernel.fail("%%torch_distribute\ninput()", "RankError").traceback
    assert len(kernel.fail("%%torch_distribute\ndef f(): f()\nf()", "RankError").traceback) < 1000


def test_wrappers_come_off_and_a_class_from_the_cell_works(kernel):
    kernel.run("""
        %%torch_distribute --out bundle
        import torch.nn.functional as F
        class Local(nn.Linear):
            def forward(self, x): return F.relu(super().forward(x))
        bundle = {"model": torch.compile(DDP(Local(2, 2)))}
    """)
    facts = "type(m := bundle['model']).__name__, list(m(torch.ones(2)).shape), 'F' in dir(), 'Local' in dir()"
    assert kernel.value(facts) == ("Local", [2], False, False)


def test_tensors_of_every_kind_survive_the_round_trip(kernel):
    kernel.run("""
        import numpy
        things = [torch.ones(3, dtype=d) for d in (torch.bfloat16, torch.bool, torch.complex64, torch.uint16)]
        things += [torch.empty(0), torch.rand(700, 700).t(), torch.eye(3).to_sparse(), nn.Parameter(torch.ones(2))]
        arrays = [numpy.arange(400_000).reshape(200, -1).T, numpy.arange(400_000)[::2], numpy.array(["é"])]
        sent = things, arrays
    """)
    kernel.run("%%torch_distribute -n 1 --out back\nback = sent; arrays[0][0, 0] = 0")
    kernel.run("""
        torch.testing.assert_close(back[0], things, rtol=0, atol=0)
        assert all(numpy.array_equal(a, b) and a.flags.writeable for a, b in zip(back[1], arrays))
        assert type(back[0][-1]) is nn.Parameter
        back[0][5].resize_(800, 800)
    """)


def test_a_forgotten_model_earns_a_hint(kernel):
    cell = "%%torch_distribute {}\nmodel = nn.Linear(1, 1)\nmodel(torch.ones(1)).backward()"
    assert kernel.run(cell.format("")).text.count("--out model") == 1
    assert "--out model" not in kernel.run(cell.format("--out model")).text


def test_a_bad_out_name_is_refused_before_launch_where_that_can_be_known(kernel):
    assert "Did you mean `model`" in kernel.fail("%%torch_distribute --out modle\nmodel = 1", "LaunchError").message
    assert "line 2" in kernel.fail("%%torch_distribute --out g\ng = (x for x in [1])", "LaunchError").message


def test_values_that_did_come_back_stay_reachable_and_nothing_is_bound(kernel):
    cell = """
        %%torch_distribute --out bad,good,unset --job job
        good, bad = 1, {"rows": (row for row in [])}
        if rank == 1: unset = 1
    """
    message = kernel.fail(cell, "RankError").message
    assert "`bad['rows']` is a generator" in message
    assert "`unset` was never set" in message
    assert kernel.value("job.results[0], 'good' in dir()") == ({"good": 1}, False)


def test_rank_names_win_with_a_notice_only_when_that_matters(kernel):
    kernel.run("rank = 8; device = torch.device('cpu'); world_size = 2; local_rank = 5")
    reply = kernel.run("%%torch_distribute --gather got\ngot = rank, str(device), world_size")
    assert kernel.value("got, rank") == ([(0, "cpu", 2), (1, "cpu", 2)], 8)
    assert reply.text.count("hides the notebook's") == 1
    assert "`rank` (8)" in reply.text
    kernel.run("from json import dumps as rank")
    assert "hides" not in kernel.run("%%torch_distribute\nrank").text


def test_in_sends_hidden_names_and_the_body_is_never_expanded(kernel):
    kernel.run("hidden = 7; n = 1")
    kernel.run("%%torch_distribute -n {n} --in hidden --out got\ngot = eval('hidden'), '{n} $n', world_size")
    assert kernel.value("got") == (7, "{n} $n", 1)


def test_future_imports_keep_their_effect_and_the_line_numbers(kernel):
    cell = "%%torch_distribute\nfrom __future__ import annotations\ndef f(x: Undefined): pass\n1 / 0"
    assert "line 4" in kernel.fail(cell, "RankError").traceback


def test_dry_run_shows_the_plan_names_and_script_and_launches_nothing(kernel):
    kernel.run("X = torch.ones(1 << 20); unused = 1")
    text = kernel.run("%%torch_distribute -n 3 --dry-run --env KEY=hunter2\nopen('ran', 'w'); print(X)").text
    for part in ("3 ranks on this machine", "4.0 MiB", "KEY", "open('ran', 'w'); print(X)"):
        assert part in text
    assert "unused" not in text
    assert "hunter2" not in text
    assert not (kernel.folder / "ran").exists()


def test_limits_refuse_with_the_setting_to_change(kernel):
    kernel.run("X = torch.ones(1 << 20)\n%config TorchDistribute.max_variable_bytes = 1 << 20")
    try:
        assert "max_variable_bytes" in kernel.fail("%%torch_distribute\nX", "LaunchError").message
    finally:
        kernel.run("%config TorchDistribute.max_variable_bytes = 16 << 30")
    assert "limit of 256" in kernel.fail("%%torch_distribute -n 257\npass", "LaunchError").message


@pytest.mark.slow
def test_a_saved_script_runs_under_plain_torchrun_with_torchruns_own_variables(kernel, tmp_path):
    (kernel.folder / "saved_helper.py").write_text("WORD = 'own module'\n")
    kernel.run("import saved_helper; X = torch.tensor([20.0])")
    kernel.run(f"""
        %%torch_distribute --save-script "{tmp_path}" --gather ours
        import spark_torch_magic
        dist.all_reduce(X)
        ours = {{k: v for k, v in os.environ.items() if k.endswith(("RANK", "SIZE")) or k.startswith("ROLE")}}
        with open(f"rank{{rank}}.txt", "w") as file:
            file.write(repr((X.item(), saved_helper.WORD, "train_support" in spark_torch_magic.__file__, ours)))
        time.sleep(0.5 * (rank == 0))
        dist.barrier(async_op=rank == 1)  # Rank 1 ends with it in flight.
    """)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run([*torchrun, "train.py"], cwd=tmp_path, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    *facts, torchruns = eval((tmp_path / "rank1.txt").read_text())
    assert facts == [40.0, "own module", True]
    assert kernel.value("ours[1]") == {**torchruns, "NODE_RANK": "0"}


def test_saving_replaces_an_earlier_save_but_not_the_users_script(kernel, tmp_path):
    cell = f'%%torch_distribute --dry-run --save-script "{tmp_path}"\nprint({{}})'
    for number in (1, 2):
        kernel.run(cell.format(number))
    assert "print(2)" in (tmp_path / "train.py").read_text()
    (tmp_path / "train.py").write_text("mine")
    assert "not from --save-script" in kernel.fail(cell.format(3), "LaunchError").message
    assert (tmp_path / "train.py").read_text() == "mine"
