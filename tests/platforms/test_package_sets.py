"""A short cut of the contract, in real kernels on the packages that hosted platforms pin, and on every torch.

`make test-platforms` and `make test-torches` choose the sets.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import killed_runs, package_sets
from helpers.detached import GATE, open_gate, reach
from helpers.kept import REFERENCE, Kept, training
from helpers.kernels import Kernel
from helpers.manual import blocks_in, run_block
from helpers.packages import install
from helpers.pipelines import define_pipeline
from helpers.places import Place
from helpers.sparks import spark_env, start_session
from helpers.support import assert_gone, require

from spark_torch_magic.view.panel.live import WIDGET_VIEW

ROOT = Path(__file__).parents[2]
README_SET_UP, README_CELL, README_USE = (
    each for each in blocks_in((ROOT / "README.md").read_text()) if each.language == "python"
)
LIST_PACKAGES = "import json, importlib.metadata as m; print(json.dumps({d.name:d.version for d in m.distributions()}))"

pytestmark = pytest.mark.timeout(1800)  # The first test of a set builds it.


def packages_of(python):
    listed = json.loads(subprocess.run([python, "-I", "-c", LIST_PACKAGES], check=True, capture_output=True).stdout)
    return {name.lower().replace("-", "_"): version for name, version in listed.items()}


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=package_sets.SETS)
def package_set(request):
    return request.param


@pytest.fixture(scope="module")
def installed(package_set, wheel):
    """The set's Python, and its packages before and after pip installed our wheel."""
    require(shutil.which("micromamba"), "micromamba")
    python = package_sets.build(package_set)
    subprocess.run([python, "-m", "pip", "uninstall", "-qqy", "spark-torch-magic"], check=True)
    before = packages_of(python)
    extra = "[spark]" if package_set in package_sets.PLATFORMS else ""
    env = {**os.environ, "PIP_CONSTRAINT": os.devnull}  # Only our own requirements are on trial, not a pip.conf's.
    subprocess.run([python, "-m", "pip", "install", "-qq", f"{wheel}{extra}"], check=True, env=env)
    return python, before, packages_of(python)


@pytest.fixture(scope="module")
def _notebook(installed, tmp_path_factory):
    python = installed[0]
    home = next(python.parents[1].glob("lib/python3.??/site-packages")) / "pyspark"
    with Kernel(tmp_path_factory.mktemp("notebook"), spark_env(python=python, home=home), python) as kernel:
        assert kernel.value("__import__('spark_torch_magic').__file__").startswith(str(python.parents[1]))
        yield Place("local", kernel)


@pytest.fixture
def notebook(_notebook):
    yield from _notebook.lend()


def test_installing_replaces_nothing(package_set, installed):
    _, before, after = installed
    added = {name: after[name] for name in ("xxhash", "markdown_it_py", "mdurl")}
    assert after == {**added, **before, "spark_torch_magic": after["spark_torch_magic"]}
    for name, version in package_sets.SETS[package_set].pins.items():
        assert re.match(rf"{re.escape(version)}(?!\.?\d)", after[name]), name


def test_the_readmes_cell_trains_in_a_panel_and_its_model_comes_back(notebook):
    kernel = notebook.kernel
    run_block(kernel, README_SET_UP)
    reply = kernel.finish(kernel.start(README_CELL.code, in_browser=True))
    assert (reply.error, reply.stderr) == ("", ""), reply.traceback
    assert any(WIDGET_VIEW in data for data in reply.displays)
    assert re.search(
        rf"trained on 500 rows.*Cell In\[{reply.count}\] succeeded", reply.displays[-1]["text/plain"], re.DOTALL
    )
    run_block(kernel, README_USE)


def test_a_ranks_error_points_at_its_cells(notebook):
    kernel = notebook.kernel
    defining = kernel.run("class BadBatch(ValueError):\n    pass\n\ndef check():\n    raise BadBatch('nan')\n\n")
    reply = kernel.fail("%%torch_distribute\nif rank == 1:\n    check()\ndist.all_reduce(torch.ones(1))", "RankError")
    assert f"Cell In[{reply.count}], line 3" in reply.traceback
    assert f"Cell In[{defining.count}], line 5, in check" in reply.traceback
    assert "spark_torch_magic" not in reply.traceback
    assert kernel.value("sys.last_value.rank, type(sys.last_value.__cause__) is BadBatch") == (1, True)


def test_the_newest_syntax_that_this_python_has_is_read_for_its_names(notebook):
    kernel = notebook.kernel
    kernel.run("L, B, E, T, U, e = list, int, KeyError, 1, 2, 3")
    cell = "match L:\n    case [T, *U] if B: pass\nx = E"
    if kernel.value("sys.version_info >= (3, 12)"):
        cell = "type A[T] = L[T]\ndef f[U: B](u: U): pass\ntry: x = A\nexcept* E as e: x = e\nx"
    plan = kernel.run(f"%%torch_distribute --dry-run\n{cell}").text
    assert sorted(re.findall(r"^  (\w) .* B$", plan, re.MULTILINE)) == ["B", "E", "L"]


def test_values_settings_and_typing_work_on_these_versions(notebook):
    kernel = notebook.kernel
    kernel.run("""
        import logging, numpy
        logging.getLogger("train").setLevel("INFO"); logging.getLogger("train").addHandler(logging.StreamHandler())
        A = numpy.zeros(4); view, tensor = A[:2], torch.from_numpy(A)
        out = numpy.memmap("out", "f4", "w+", shape=2)
        w = torch.ones(1, requires_grad=True); w.sum().backward()
        @torch.compile(backend="eager")
        def fast(x): return x + 1
    """)
    kernel.run("""
        # A comment first.
        %%torch_distribute --seed 0 --job job --out got
        logging.getLogger("train").info("logged"); tensor += 1; out[rank] = 1
        got = view.tolist(), fast(w.grad).item()
    """)
    assert kernel.value("got, out.tolist(), job.logs(0), job.notices") == (([1, 1], 2), [1, 1], "logged\n", [])
    assert "--checkpoint-dir" in kernel.completions("%%torch_distribute --ch")


def test_a_click_on_cancel_ends_every_process(notebook):
    kernel = notebook.kernel
    # With over 8 ranks the panel has a text box too.
    reply = kernel.start("%%torch_distribute -n 9 --grace 0.2\nprint('alive'); resist(f'rank{rank}')", in_browser=True)
    queued = kernel.start("after = 'in order'")
    kernel.until(lambda: reply.done or "alive" in str(reply.widgets))
    pids = notebook.pids(*(f"rank{rank}" for rank in range(9)))
    assert any("press Enter" in str(state) for state in reply.widgets.values())
    kernel.click(reply, "Cancel")
    assert (kernel.finish(reply).error, reply.stderr) == ("JobCancelled", "")
    assert_gone(pids)
    assert not kernel.finish(queued).error
    assert kernel.value("after") == "in order"


def test_a_collective_in_flight_outlasts_its_rank_and_the_store_is_private(notebook):
    notebook.kernel.run("""
        %%torch_distribute --gather total --out listening
        import socket
        total = torch.ones(1)
        if rank == 0:
            rows = [line.split() for line in open("/proc/net/tcp").readlines() + open("/proc/net/tcp6").readlines()]
            port = f":{int(os.environ['MASTER_PORT']):04X}"
            listening = [row[1].removesuffix(port) for row in rows if row[1].endswith(port) and row[3] == "0A"]
            time.sleep(0.5)
        dist.all_reduce(total, async_op=rank == 1)
    """)
    assert notebook.kernel.value("[each.item() for each in total], listening") == ([2, 2], ["0100007F"])


def test_kept_ranks_are_repaired_debugged_and_stopped(notebook):
    kept, kernel = Kept(notebook), notebook.kernel
    kind = "fsdp2" if kernel.value("torch.__version__ >= '2.11'") else "ddp"  # Older ones may need a GPU for it.
    kernel.run(REFERENCE)
    try:
        kept.run(training(kind) + "step()")
        assert "are kept" in kept.fail("step(lambda: 1 / rank)", "RankError").message
        kernel.converse(reply := kernel.start("%debug", in_browser=True), "all steps + 100", "q")
        assert "[rank 0] 101\n[rank 1] 101" in reply.text
        kept.run("step(); check_in(f'rank{rank}')\nwhile True: step()", "--background --out model,steps")
        notebook.pids("rank0", "rank1")
        kernel.run("job.finish(); job.result()")
        assert kernel.value("distance(model, reference(steps))") < 1e-5
    finally:
        kernel.run("%torch_ranks stop --all")


def test_a_loop_stops_between_iterations_and_its_model_is_guarded(notebook):
    kept, kernel = Kept(notebook), notebook.kernel
    start = """
torch.manual_seed(0); model = DDP(nn.Linear(2, 1)); optimizer = torch.optim.Adam(model.parameters()); done = 0
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
scaler = torch.amp.GradScaler("cpu", 4.0) if torch.__version__ >= "2.3" else torch.cuda.amp.GradScaler(enabled=False)
"""
    loop = """
while done < last:
    scaler.scale(model(torch.ones(2) * rank).sum()).backward(); scaler.unscale_(optimizer); 1 / (done != failing)
    scaler.step(optimizer); scaler.update(); scheduler.step(); optimizer.zero_grad(); done += 1
    if done == 5: check_in(f"rank{rank}")
"""
    try:
        kept.fail(f"{start}last, failing = 10**9, 2{loop}", "RankError")
        kept.run("", "--out model")
        kept.run(f"failing = -1{loop}", "--background")
        notebook.pids("rank0", "rank1")
        assert kernel.value("job.cancel(), str(job.wait()), job.notices") == (None, "cancelled", [])
        kernel.run("model = model.to('cpu'); model.bias.requires_grad_(False)")
        assert "--in model" in kept.fail("model", "LaunchError").message
        kept.run("", "--out model")
        kept.run(f"last = done + 3{loop}stopped = model.module{start}{loop}")
        assert kept.each("torch.equal(stopped.weight, model.module.weight)") == [True, True]
    finally:
        kernel.run("%torch_ranks stop --all")


def test_a_loop_is_resumed_bit_for_bit_and_a_break_finishes_it(notebook):
    kernel = notebook.kernel
    kernel.run(killed_runs.NOTEBOOK)
    version = kernel.value("tuple(map(int, torch.__version__.split('.')[:2]))")
    for kind, ranks in [("ddp", 3), *[("fsdp" if version >= (2, 11) else "tp", 2)] * (version >= (2, 3))]:
        kernel.run(f"""
            %%torch_distribute -n {ranks} --restarts 1 --checkpoint-dir {kind} --gather same --job job
            from tqdm import tqdm
            for turn in tqdm(resumable(range(9), seen=(seen := []))):
                seen.append(turn)
                if turn == 1:
                    break
            is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            got = train({kind!r}, resumable, 5, epochs=2, at_step=lambda step: 1 / (step != 17 or not is_first))
            same = got == train({kind!r}, plain_loop, epochs=2), seen
        """)
        assert kernel.value("same") == [(True, [0, 1])] * ranks
        assert kernel.value(
            "'ended with a break' in str(job.notices), 'inside it at iteration 4' in str(job.notices)"
        ) == (
            True,
            True,
        )
        kernel.run(f"""
            from torch.distributed.checkpoint import FileSystemReader
            import glob; stored = FileSystemReader(max(glob.glob("{kind}/*"))).read_metadata().state_dict_metadata
        """)
        assert kernel.value("'optimizer.state.0.exp_avg' in stored")


def test_mistakes_are_named_and_a_large_variable_is_reused(notebook):
    kernel = notebook.kernel
    kernel.run("rows = torch.utils.data.TensorDataset(torch.rand(64, 8192))")
    cell = """
        %%torch_distribute --job job --out model --profile
        model = DDP(nn.Linear(8192, 1)); optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for (x,) in torch.utils.data.DataLoader(rows, 8): model(x).sum().backward(); optimizer.step()
        optimizer.param_groups[0]["lr"] *= rank; optimizer.step()
    """
    assert ["2.0 MiB reused" in kernel.run(cell).text for _ in range(2)] == [False, True]
    assert kernel.value("[each[:14] for each in job.notices]") == ["Every rank tra", "Weights differ"]


def test_the_checks_do_not_disturb_a_compiled_model(notebook):
    notebook.kernel.run("""
        %%torch_distribute --job job --out model
        class Doubled(nn.Linear):
            def forward(self, x): return 2 * nn.functional.linear(x, self.weight, self.bias)
        model = torch.compile(DDP(Doubled(4, 1)), backend="eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.utils.data.DataLoader(torch.arange(128.0).view(32, 4), 8):
            model(x).sum().backward(); optimizer.step()
    """)
    assert notebook.kernel.value("[each[:14] for each in job.notices]") == ["Every rank tra"]


def test_a_breakpoint_and_a_failed_ranks_copy_have_prompts(notebook):
    kernel = notebook.kernel
    cell = "%%torch_distribute\nx = torch.ones(2)\nif rank: breakpoint()\nx @ torch.ones(2 + rank)"
    kernel.converse(reply := kernel.start(cell, in_browser=True), "x *= 21", "c")
    assert "x: float32 (2,) on cpu" in reply.traceback
    kernel.converse(reply := kernel.start("%debug", in_browser=True), "x.sum()", "list", "q")
    assert ("tensor(42.)" in reply.plain, "x = torch.ones(2)" in reply.plain) == (True, True)


def test_a_restart_leaves_a_detached_job_running(notebook):
    kernel, definition = notebook.kernel, "class Outcome(int): pass"
    kernel.run(f"{GATE}{definition}")
    kernel.start("%%torch_distribute --detach --name night --out outcome\ngate('a')\noutcome = Outcome(7)")
    reach(kernel, "a")
    assert "Still running: `night`" in kernel.restart().text
    kernel.run(definition)
    kernel.run("job = %torch_attach night")
    open_gate(kernel, "a")
    assert kernel.value("str(job.wait()), type(outcome) is Outcome") == ("succeeded", True)


def test_a_sweep_has_a_panel_and_binds_its_best_trial(notebook):
    kernel = notebook.kernel
    kernel.run("space = {'width': [1, 2, 3]}")
    cell = "model = nn.Linear(1, width); report(loss=abs(width - 2)); time.sleep(0.3)"
    line = "%%torch_distribute -n 1 --sweep space --minimize loss --out model --job sweep"
    reply = kernel.finish(kernel.start(f"{line}\n{cell}", in_browser=True))
    assert (reply.error, reply.stderr, "stm-trials" in str(reply.widgets)) == ("", "", True)
    assert kernel.value("model.out_features, [each['loss'] for each in sweep.metrics]") == (2, [1, 0, 1])


def test_the_real_torchrun_starts_the_ranks(notebook):
    notebook.kernel.run("""
        %%torch_distribute --launcher torchrun --gather got
        dist.all_reduce(total := torch.tensor(rank + 1))
        got = total.item(), "TORCHELASTIC_ERROR_FILE" in os.environ
    """)
    assert notebook.kernel.value("got") == [(3, True)] * 2


def test_the_doctor_finds_nothing_wrong(package_set, notebook):
    report = notebook.kernel.run("%torch_doctor").text
    assert f"torch {package_sets.SETS[package_set].torch}" in report
    assert report.endswith("No problem found.\n"), report


@pytest.mark.spark
def test_a_dataframe_trains_on_the_platforms_spark(package_set, notebook):
    kernel = notebook.kernel
    start_session(kernel, "local[2]")
    assert kernel.value("spark.version") == package_sets.SETS[package_set].pins["pyspark"]
    kernel.run("df = spark.range(1000).selectExpr('id', 'array(id / 1000, 1d) as x', 'id / 500 + 1 as y')")
    install(site := kernel.folder / "only-here" / "site-packages", "extra", "1.0", ["numpy"])
    kernel.run(f"sys.path.append({str(site)!r})")
    kernel.run("""
        %%torch_distribute --spark -n 2 --data df --pip extra --out model --gather ids
        import extra
        model = DDP(nn.Linear(2, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(20):
            for batch in df.loader(50, shuffle=True):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"]).backward()
                optimizer.step()
        ids = df.to_arrow()["id"].to_pylist()
    """)
    assert kernel.value("[round(w, 2) for w in model.weight.flatten().tolist()]") == [2, 1]
    assert kernel.value("sorted(ids[0] + ids[1]), len(ids[0])") == (list(range(1000)), 500)
    kernel.run("""
        model.register_buffer("ballast", torch.rand(1 << 19))
        errors = predict(model, df, "x").selectExpr("abs(prediction[0] - y) < 0.02 as is_close").groupBy("is_close")
    """)
    assert kernel.value("[tuple(row) for row in errors.count().collect()]") == [(True, 1000)]
    kernel.run("""
        from spark_torch_magic import ParquetData
        df.selectExpr("id", "x", "timestamp_seconds(id) as at", "id % 2 as odd").write.partitionBy("odd").parquet("in")
        table = ParquetData("in")
    """)
    kernel.run("""
        %%torch_distribute --local -n 3 --out-table rows=written
        for batch in table.loader(64, shuffle=True, pad=True, stack={"x": ["x", "odd"]}):
            rows.write({name: batch[name] for name in ("id", "at", "x")}, mask=batch["_valid"])
    """)
    found = kernel.value("sorted((row.id, row.at, row.x[1:]) for row in rows.collect())")
    assert found == [(each, each * 10**6, [1, each % 2]) for each in range(1000)]
    kernel.run("""
        def keyed(ids): return [{"odd": [1.0]} if each % 2 else {"even": [2.0]} for each in ids]
        as_struct, as_map = (predict(keyed, df, "id", output_type=kind) for kind in (None, "map<string,array<float>>"))
    """)
    assert kernel.value(
        "[each.where('id = 41').first().asDict(True)['prediction'] for each in (as_struct, as_map)]"
    ) == [
        {"odd": [1], "even": None},
        {"odd": [1]},
    ]
    define_pipeline(kernel)
    kernel.run("(fitted := pipeline.fit(rows)).save('fitted'); loaded = PipelineModel.load('fitted')")
    assert kernel.value("BinaryClassificationEvaluator().evaluate(loaded.transform(rows))") > 0.99
    assert kernel.value("chances(loaded) == chances(fitted)")
    kernel.run("spark.stop()\n%config TorchDistribute.spark = False")
