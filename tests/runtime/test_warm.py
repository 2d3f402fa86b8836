"""A warm run cannot be told from a cold one."""

import os
import signal

import pytest
from helpers.kernels import Kernel
from helpers.support import assert_gone, wait_until, warm_processes

pytestmark = pytest.mark.slow
LIBRARIES = {
    "plain": "",
    "restarted": "",
    "threaded": "import threading, time; threading.Thread(target=time.sleep, args=(600,), daemon=True).start()",
    "chatty": "print('hello from import')",
    "ranked": "RANK = os.environ.get('RANK')",
    "holding": "FILE = open(__file__)",
    "drawing": "import numpy; RNG = numpy.random.default_rng()",
    "picking": "import random; NAME = random.random()",
    "logged": "import logging; logging.basicConfig(format='theirs %(message)s')",
    "seeding": "import torch; torch.manual_seed(0)",
    "shuffling": "import random; FREE, FIXED = random.Random(), random.Random(1)",
    "configured": "LEVEL = os.environ.get('CONFIGURED_LEVEL')",
}


@pytest.fixture(scope="module")
def _warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    (packages := folder / "site-packages").mkdir()
    for name, code in LIBRARIES.items():
        (packages / f"{name}.py").write_text(f"import os\nIMPORTED_BY = os.getpid()\n{code}\n")
    with Kernel(folder, {"PYTHONPATH": str(packages)}) as kernel:
        kernel.run("import os, sys")
        yield kernel


@pytest.fixture
def kernel(_warm):
    yield _warm
    _warm.assert_no_job_is_left()


def gathered(kernel, expression, options="", setup=""):
    kernel.run(f"%%torch_distribute --gather got {options}\n{setup}\ngot = {expression}")
    return kernel.value("got")


def learn(kernel, name):
    setup = f"import {name}"
    wait_until(lambda: gathered(kernel, f"{name}.IMPORTED_BY != os.getpid()", setup=setup) == [True, True])


def test_ranks_are_new_forks_with_their_own_random_streams(kernel):
    wait_until(lambda: warm_processes(kernel.marker))
    draws = "os.getpid(), random.random(), float(numpy.random.rand()), torch.rand(1, dtype=torch.float64).item()"
    runs = [each for _ in range(2) for each in gathered(kernel, draws, setup="import random, numpy, torch")]
    assert all(len(set(column)) == 4 for column in zip(*runs, strict=True))
    assert gathered(kernel, "'torch._dynamo' in sys.modules") == [True, True]
    assert gathered(kernel, "'torch._dynamo' in sys.modules", "--cold -n 1") == [False]


def test_nothing_of_one_job_reaches_the_next(kernel):
    gathered(kernel, "0", "--env TOKEN=hunter2", "import torch, builtins; torch.MARK = builtins.MARK = 1")
    probe = "hasattr(torch, 'MARK'), hasattr(builtins, 'MARK'), 'TOKEN' in os.environ"
    assert gathered(kernel, probe, setup="import torch, builtins") == [(False, False, False)] * 2
    assert all("TOKEN" not in warm.environ() for warm in warm_processes(kernel.marker))


@pytest.mark.long
def test_a_new_folder_and_a_module_that_shadows_a_loaded_one_take_effect(kernel):
    (other := kernel.folder / "other").mkdir()
    (other / "mpmath.py").write_text("MINE = True")
    kernel.run("os.chdir('other')")
    try:
        assert gathered(kernel, "os.getcwd(), mpmath.MINE", "-n 1", "import mpmath") == [(str(other), True)]
    finally:
        kernel.run("os.chdir('..')")


def test_libraries_are_learned_only_where_a_fork_cannot_tell(kernel):
    unsafe = "threaded, chatty, ranked, holding, drawing, picking, logged, seeding"
    setup = f"import {unsafe}"
    gathered(kernel, "0", setup=setup)
    learn(kernel, "plain")  # Scouts work in order, so the others have had their turn.
    probe = f"[each.IMPORTED_BY == os.getpid() for each in ({unsafe})], ranked.RANK"
    assert gathered(kernel, probe, setup=setup) == [([True] * 8, "0"), ([True] * 8, "1")]


@pytest.mark.long
def test_a_learned_librarys_own_generator_is_new_on_every_rank_and_an_edit_to_its_file_is_seen(kernel):
    learn(kernel, "shuffling")
    draws = "shuffling.FREE.random(), shuffling.FIXED.random()"
    free, fixed = zip(
        *(each for _ in range(2) for each in gathered(kernel, draws, setup="import shuffling")), strict=True
    )
    assert (len(set(free)), len(set(fixed))) == (4, 1)
    with (kernel.folder / "site-packages" / "shuffling.py").open("a") as file:
        file.write("EDITED = True\n")
    assert gathered(kernel, "shuffling.EDITED", setup="import shuffling") == [True, True]


@pytest.mark.long
def test_variables_that_are_read_at_import_take_effect(kernel):
    learn(kernel, "configured")
    setup = "os.environ['CONFIGURED_LEVEL'] = 'in the cell'\nimport configured"
    assert gathered(kernel, "configured.LEVEL", setup=setup) == ["in the cell"] * 2
    assert gathered(kernel, "configured.LEVEL", "--env CONFIGURED_LEVEL=2", "import configured") == ["2", "2"]
    assert gathered(kernel, "configured.LEVEL", setup="import configured") == [None, None]

    probe = "torch.get_num_threads(), logging.getLogger('torch._dynamo').level"
    kernel.run("os.environ.update(OMP_NUM_THREADS='2', TORCH_LOGS='+dynamo')")
    try:
        assert gathered(kernel, probe, setup="import torch, logging") == [(min(2, os.cpu_count()), 10)] * 2
    finally:
        kernel.run("del os.environ['OMP_NUM_THREADS'], os.environ['TORCH_LOGS']")


@pytest.mark.long
def test_an_upgraded_package_takes_effect(kernel):
    learn(kernel, "plain")
    file = kernel.folder / "site-packages" / "plain.py"
    text = file.read_text()
    file.unlink()  # As pip does.
    file.write_text(text + "VERSION = 2\n")
    assert gathered(kernel, "plain.VERSION", setup="import plain") == [2, 2]


def test_a_killed_warm_process_is_replaced_silently_and_its_job_carries_on(kernel):
    kernel.run(
        "%%torch_distribute --background --job job\nimport time\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    wait_until(lambda: kernel.value("str(job.status)") == "running")
    for warm in warm_processes(kernel.marker):
        warm.send_signal(signal.SIGKILL)
    (kernel.folder / "go").touch()
    assert kernel.value("str(job.wait())") == "succeeded"
    assert gathered(kernel, "'torch._dynamo' in sys.modules") == [True, True]


@pytest.mark.long
def test_it_starts_on_load_only_if_wanted_and_leaves_when_idle(fresh_kernel):
    kernel = fresh_kernel
    kernel.run("%config TorchDistribute.warm_on_load = False\n%config TorchDistribute.warm_idle_timeout = 2")
    kernel.run("%load_ext spark_torch_magic")
    assert kernel.value("get_ipython().magics_manager.registry['TorchDistribute'].warming") is None
    kernel.run("%%torch_distribute --out keeper\nimport os, psutil\nkeeper = psutil.Process().parents()[2].pid")
    assert_gone([kernel.value("keeper")], 30)


def test_large_tensors_are_mapped_not_copied(kernel):
    kernel.run("import torch, numpy; big, array = torch.ones(50_000_000), numpy.ones(25_000_000)")
    private = "int(open('/proc/self/status').read().split('RssAnon:')[1].split()[0])"
    without, _ = gathered(kernel, private)
    for total, private_kib in gathered(kernel, f"big.sum().item() + float(array.sum()), {private}"):
        assert total == 75e6
        assert private_kib - without < 40_000  # Copies would take 400,000.


@pytest.mark.long
def test_warm_and_cold_ranks_all_order_a_set_of_strings_alike(kernel):
    orders = [each for how in ("", "--cold") for each in gathered(kernel, "list(set('abcdefghijklmnop'))", how)]
    assert orders == [orders[0]] * 4


def test_a_restart_finds_what_the_killed_attempt_had_imported(kernel):
    learn(kernel, "plain")  # The first import makes __pycache__, which retires the warm process.
    kernel.run("""
        %%torch_distribute --restarts 1 --gather got --background --job job
        import restarted, time
        got = restarted.IMPORTED_BY != os.getpid()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print(os.getpid(), flush=True); time.sleep(600)
    """)
    try:
        # Another job shows what the warm process has, without teaching it.
        wait_until(lambda: gathered(kernel, "'restarted' in sys.modules") == [True, True], 30)
    finally:
        os.kill(int(wait_until(lambda: kernel.value("job.logs(0)"))), signal.SIGKILL)
        kernel.run("job.result()")
    assert kernel.value("got") == [True, True]
