"""Values that are tied to the kernel's process, its files or its compilers."""

import pytest

pytestmark = [
    pytest.mark.parametrize(
        "_any_place", ["local", pytest.param("spark-cluster", marks=pytest.mark.spark)], indirect=True
    ),
    pytest.mark.slow,
]


@pytest.mark.repeat("spark-cluster")
def test_ranks_write_to_a_mapped_file_and_views_and_gradients_arrive(place):
    kernel = place.kernel
    kernel.run("""
        import numpy as np
        out = np.lib.format.open_memmap("p.npy", "w+", "f4", (2, 2))
        A = np.zeros(4); v = A[:2]
        model = nn.Linear(1, 1); model(torch.ones(1)).backward()
        features = model(torch.ones(1))
    """)
    kernel.run("""
        %%torch_distribute --out A,v,x,model,grad --job job
        out[rank] = rank + 1; out.flush()
        A += 1
        grad = model.bias.grad.item()
        (model(x := torch.ones(1, requires_grad=True)) + features).backward()
    """)
    assert kernel.value("out.tolist(), v.tolist(), bool(np.shares_memory(A, v))") == ([[1, 1], [2, 2]], [1, 1], True)
    assert kernel.value("grad, x.grad.item() == model.weight.item(), model.bias.grad") == (1, True, None)
    assert kernel.value("[notice[:35] for notice in job.notices]") == ["`features` came without its history"]


@pytest.mark.repeat("spark-cluster")
def test_idle_helpers_arrive_usable(place):
    kernel = place.kernel
    kernel.run("""
        import queue, threading, types, zipfile
        with zipfile.ZipFile("rows.zip", "w") as archive:
            archive.writestr("row", "zipped")
        holder = types.SimpleNamespace(
            lock=threading.Lock(), ready=threading.Condition(), local=threading.local(), stream=sys.stderr,
            archive=zipfile.ZipFile("rows.zip"), file=open("rows.zip", "rb"),
        )
        holder.local.value = holder.file.read(1)
        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
        next(iter(loader))
        results = queue.Queue()
    """)
    kernel.run("""
        %%torch_distribute -n 1 --out got,holder --job job
        with holder.lock, holder.ready:
            print("to the card", file=holder.stream)
        results.put(1)
        got = holder.local.value + holder.file.read(1), holder.archive.read("row"), [each.tolist() for each in loader]
    """)
    assert kernel.value("got, job.logs(0)") == ((b"PK", b"zipped", [[0, 1], [2, 3]]), "to the card\n")
    assert kernel.value("[notice[:34] for notice in job.notices]") == ["Each rank gets a copy of `results`"]
    kernel.run("import sqlite3; holder.database = sqlite3.connect(':memory:'); del loader")
    assert "`holder.database` is a sqlite3" in kernel.fail("%%torch_distribute\nholder", "LaunchError").message


@pytest.mark.long
@pytest.mark.repeat("spark-cluster")
def test_compiled_and_scripted_code_and_long_chains_travel(place):
    kernel = place.kernel
    kernel.run("""
        SCALE = 2
        @torch.compile(backend="eager", fullgraph=True)
        def fast(x): return x * SCALE + torch.compiler.is_compiling()
        @torch.compile(mode="reduce-overhead")
        def tuned(x): return x
        @torch.jit.script
        def scripted(x): return x + 1
        traced = torch.jit.trace(nn.Linear(1, 1), torch.ones(1))
        optimizer = torch.optim.SGD(traced.parameters(), 1.0)
        wrapped = torch.compile(nn.Identity(), backend="eager")
        def f0(): return 0
        for n in range(1, 200): exec(f"def f{n}(): return f{n - 1}() + 1")
    """)
    kernel.run("""
        %%torch_distribute -n 1 --out got,traced
        SCALE, one = 3, torch.ones(1)
        before = traced(one); before.backward(); optimizer.step()
        got = [round(each.item()) for each in (fast(one), scripted(one), wrapped(one), before - traced(one))]
        got += [f199(), tuned.get_compiler_config()["triton.cudagraphs"]]
    """)
    assert kernel.value("got, list(traced(torch.ones(1)).shape)") == ([4, 2, 1, 2, 199, True], [1])


@pytest.mark.parametrize("lookup", ["globals()['Net']", "getattr(sys.modules['__main__'], 'Net')"])
@pytest.mark.long("spark-cluster")
def test_a_name_that_is_found_by_string_gets_the_hint(place, lookup):
    place.kernel.run("class Net: pass")
    assert "Add --in Net" in place.kernel.fail(f"%%torch_distribute -n 1\n{lookup}", "RankError").traceback


@pytest.mark.repeat("spark-cluster")
def test_a_package_goes_whole_and_what_stays_behind_is_named(place):
    kernel = place.kernel
    (code := kernel.folder / "own_package" / "3f9a-hash").mkdir(parents=True)
    (code.parent / "__init__.py").touch()
    (code.parent / ".git").mkdir()
    (code.parent / "loop").symlink_to(code.parent)
    (code.parent / "weights.bin").write_bytes(bytes(2 << 20))
    (code / "modeling.py").write_text("class Model: pass")
    kernel.run("import importlib; model = importlib.import_module('own_package.3f9a-hash.modeling').Model()")
    kernel.run("%%torch_distribute --out model --job job\nmodel.rank = rank")
    named = [notice.partition(": ")[2].partition(". ")[0] for notice in kernel.value("job.notices")]
    assert named == ([] if place.name == "local" else ["own_package/weights.bin"])


@pytest.mark.repeat("spark-cluster")
def test_a_class_from_a_module_that_only_the_rank_found_comes_back_and_goes_out_again(place, tmp_path):
    kernel = place.kernel
    kernel.run(f"""
        %%torch_distribute -n 1 --out model
        import importlib, pathlib
        # As `trust_remote_code` does it, but under the job's own folder, which the notebook will never see.
        root = pathlib.Path({str(tmp_path)!r} if {place.name == "local"} else os.path.dirname(__file__), "hub")
        (root / "remote_code" / "ab-12").mkdir(parents=True)
        (root / "remote_code" / "ab-12" / "layers.py").write_text("WIDTH = 3")
        (root / "remote_code" / "ab-12" / "modeling.py").write_text(
            "from .layers import WIDTH\\nclass Model:\\n    def width(self): return WIDTH"
        )
        sys.path.append(str(root))
        model = importlib.import_module("remote_code.ab-12.modeling").Model()
    """)
    assert kernel.value("model.width()") == 3
    kernel.run("%%torch_distribute -n 1 --out width\nwidth = model.width()")
    assert kernel.value("width") == 3
