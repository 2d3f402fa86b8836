"""Each setting of the notebook's process follows to the ranks, or draws a notice. `differential/` has more."""

import re
from pathlib import Path

import pytest
from helpers.differential import restoring

from spark_torch_magic.runtime.system.process_settings import SETTINGS

pytestmark = pytest.mark.slow

in_both_places = pytest.mark.parametrize(
    "_any_place", ["local", pytest.param("spark-cluster", marks=pytest.mark.spark)], indirect=True
)
DRAWS = "got = random.random(), float(numpy.random.rand()), torch.rand(1).item()"


@pytest.fixture
def kernel(place):
    with restoring(place.kernel):
        yield place.kernel


def notices(kernel, cell, options=""):
    kernel.run(f"%%torch_distribute --job job {options}\n{cell}")
    return kernel.value("job.notices")


@in_both_places
def test_seed_gives_every_rank_of_a_cell_a_function_and_a_file_the_notebooks_own_numbers(kernel, place):
    kernel.run(f"import random, numpy; random.seed(7); numpy.random.seed(7); torch.manual_seed(7); {DRAWS}")
    expected = [kernel.value("got")] * 2
    (kernel.folder / "draw.py").write_text(f"import random, numpy, torch\n{DRAWS}")
    assert notices(kernel, DRAWS, "--seed 7 --gather got") == []
    assert kernel.value("got") == expected
    kernel.run("del got\n%torch_distribute --seed 7 --gather got draw.py")
    assert kernel.value("got") == expected
    kernel.run(f"""
        def draw(): {DRAWS}; return got
        got = TorchDistributor(2, {place.name == "local"}, False, seed=numpy.int64(7)).submit(draw).results
    """)
    assert kernel.value("got, 'seed=7' in job.script") == (expected, True)
    assert "below 2**32" in kernel.fail("%%torch_distribute --seed 4294967296\npass", "LaunchError").message


@pytest.mark.parametrize("_any_place", ["local"], indirect=True)
@pytest.mark.parametrize(
    ("earlier", "cell", "is_said"),
    [
        ("torch.manual_seed(0)", "torch.rand(1)", True),
        ("import numpy as np\nif True: np.random.seed(0)", "pass", True),
        ("torch.manual_seed(0)", "torch.manual_seed(rank)", False),
        ("def prepare(): torch.manual_seed(1)\nprepare()", "prepare()", False),
        ("def unused(): torch.manual_seed(1)\ntorch.Generator().manual_seed(0)", "pass", False),
        ("import numpy as np; np.random.seed(0)", "torch.manual_seed(0); np.random.permutation(3)", True),
        ("import numpy as np; np.random.seed(0)", "torch.manual_seed(0); np.ones(3)", False),
        ("import numpy as np; np.random.seed(0)", "def f(): np.random.seed(rank)\nf(); np.random.rand()", False),
        ("torch.manual_seed(0)", "torch.Generator().manual_seed(1); torch.randperm(3)", True),
        ("torch.manual_seed(0); import numpy as np", "np.random.default_rng(seed=1); nn.Linear(1, 1)", True),
    ],
)
def test_a_seeded_notebook_with_an_unseeded_job_is_told(kernel, earlier, cell, is_said):
    kernel.run(earlier)
    assert ["Pass --seed N" in notice for notice in notices(kernel, cell)] == [True] * is_said


@in_both_places
def test_lightnings_seed_is_the_same_in_every_place(kernel):
    kernel.run("os.environ.update(PL_GLOBAL_SEED='3')")
    for options, expected in (("", "3"), ("--seed 4", "4")):
        assert notices(kernel, "got = os.environ['PL_GLOBAL_SEED']", f"--out got {options}") == []
        assert kernel.value("got") == expected


@in_both_places
def test_a_variable_that_does_not_reach_the_executors_is_named_and_not_sent(kernel, place):
    kernel.run("""
        os.environ.update(MY_FLAG="hunter2", UNUSED="1", SPARK_LOCAL_IP="changed", NCCL_MINE="1")
        def flag(): return os.getenv("MY_FLAG"), os.getenv("HOME"), os.getenv("SPARK_LOCAL_IP")
    """)
    found = [
        re.search(r"have (.*?)\. .*--env (\w+)", each).groups()
        for each in notices(kernel, "got = flag()[0]", "--out got")
    ]
    on_spark = [("none", "MY_FLAG"), ("none", "NCCL_MINE"), ("another value", "SPARK_LOCAL_IP")]
    assert (found, kernel.value("got")) == (([], "hunter2") if place.name == "local" else (on_spark, None))
    assert notices(kernel, "flag();", "--env MY_FLAG --env SPARK_LOCAL_IP --env NCCL_MINE") == []


@in_both_places
def test_a_log_file_gets_the_ranks_lines_where_it_can(kernel, place):
    kernel.run("""
        import logging
        logging.basicConfig(filename='run.log', filemode='w', level='INFO', format='%(message)s', force=True)
    """)
    assert notices(kernel, "pass") == []
    found = notices(kernel, "logging.info('from a rank')", "-n 1")
    kernel.run("logging.info('after')")
    if place.name == "local":
        assert (found, (kernel.folder / "run.log").read_text()) == ([], "from a rank\nafter\n")
    else:
        assert ("FileHandler" in found[0], kernel.value("job.logs(0)")) == (True, "from a rank\n")


@in_both_places
def test_the_umask_follows_and_resource_limits_do_on_this_machine(kernel, place):
    kernel.run(
        "import resource; os.umask(0o057); core = resource.RLIMIT_CORE\n"
        "resource.setrlimit(core, (4096, resource.getrlimit(core)[1]))"
    )
    found = notices(kernel, "got = os.umask(0), resource.getrlimit(resource.RLIMIT_CORE)[0] == 4096", "--out got")
    is_local = place.name == "local"
    assert (kernel.value("got"), ["resource limits" in each for each in found]) == (
        (0o057, is_local),
        [True] * (not is_local),
    )


@pytest.mark.parametrize("_any_place", ["local"], indirect=True)
@pytest.mark.parametrize(
    ("edit", "is_said"),
    [
        (("x * SCALE", "x + SCALE"), True),
        (("SCALE = 2", "SCALE = 3"), True),
        (("shift=0", "shift=1"), True),
        (("return 1", "return 2"), True),
        (("SCALE = 2", "# A comment.\n\nSCALE = 2"), False),
    ],
)
def test_a_module_that_was_edited_since_the_notebook_imported_it_is_named(kernel, tmp_path, edit, is_said):
    source = (
        "SCALE = 2\nSEEN = []\ndef prep(x, shift=0): return x * SCALE\nclass Net:\n    def forward(self): return 1\n"
    )
    (tmp_path / "inner.py").write_text(source)
    (tmp_path / "outer.py").write_text("from inner import prep\n")
    kernel.run(f"sys.path.append({str(tmp_path)!r}); import outer, inner, importlib; inner.SEEN.append(1)")
    assert notices(kernel, "outer.prep(1)") == []
    (tmp_path / "inner.py").write_text(source.replace(*edit) + "\n")
    assert ["importlib.reload(inner)" in each for each in notices(kernel, "outer.prep(1)")] == [True] * is_said
    kernel.run("importlib.reload(inner)")
    assert notices(kernel, "outer.prep(1)") == []


@pytest.mark.parametrize("_any_place", ["local"], indirect=True)
def test_every_setting_follows(kernel):
    kernel.run("""
        import decimal, locale, logging, multiprocessing, matplotlib, numpy, pandas, sklearn
        from spark_torch_magic.runtime.system.process_settings import read_changed
        torch.set_default_dtype(torch.float64); torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_anomaly_enabled(True); torch.set_float32_matmul_precision("high"); torch.set_printoptions(2)
        torch.multiprocessing.set_sharing_strategy("file_system")
        cudnn = torch.backends.cudnn
        torch.backends.cudnn.enabled = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        numpy.set_printoptions(suppress=True); numpy.seterr(divide="raise")
        pandas.options.display.max_rows = pandas.options.display.max_columns = 7
        matplotlib.rcParams["lines.linewidth"] = 9
        sklearn.set_config(assume_finite=True); decimal.getcontext().prec = 5
        logging.disable(logging.INFO); logging.captureWarnings(True); logging.addLevelName(25, "NOTE")
        locale.setlocale(locale.LC_TIME, "C.UTF-8"); sys.setrecursionlimit(2345)
        multiprocessing.set_start_method("spawn", force=True)
        here = read_changed()
    """)
    cell = "matplotlib, pandas, sklearn, decimal, multiprocessing.get_start_method()\nthere = read_changed()"
    assert notices(kernel, cell, "-n 1 --out there") == []
    assert kernel.value("sorted(here)") == sorted(SETTINGS.keys() - {"datasets' progress bars"})  # See frameworks/.
    assert kernel.value("repr(there)") == kernel.value("repr(here)")


def test_reading_the_settings_imports_nothing(fresh_kernel):
    fresh_kernel.run("%load_ext spark_torch_magic")
    fresh_kernel.run("import sys, matplotlib, numpy; import spark_torch_magic.magic.run; before = set(sys.modules)")
    fresh_kernel.run("%%torch_distribute --dry-run\npass")
    assert (
        fresh_kernel.value("[name for name in sys.modules.keys() - before if not name.startswith('encodings')]") == []
    )


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "variables.md").read_text().replace("`", "").lower()
    assert [name for name in SETTINGS if re.sub(r"^(the|\S+'s?) ", "", name.lower()) not in page] == []
