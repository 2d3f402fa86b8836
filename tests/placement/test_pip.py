"""`--pip` in real jobs. The notebook has a folder of packages that the executors' Python does not look in."""

import os
import random
import shutil

import psutil
import pytest
from helpers.kept import REFERENCE, Kept, training
from helpers.packages import install
from helpers.support import wait_until

TOOL = "import helper\ndef scale(x): return helper.FACTOR * x\n"
USE = """%%torch_distribute --job job --gather got {}
import tool
got = tool.scale(rank + 1), os.stat(tool.__file__).st_ino
"""


@pytest.fixture
def kernel(place):
    site, kernel = place.kernel.folder / "only-here" / "site-packages", place.kernel
    if not site.exists():
        install(site, "tool", "1.0", ["helper>=2"], {"tool.py": TOOL})
        install(site, "helper", "2.0", files={"helper.py": "FACTOR = 3", "h.bin": random.Random(0).randbytes(2 << 20)})
        install(site, "late", "1.0")
        install(site, "needless", "1.0")
        install(site, "needy", "1.0", ["absent"])
    kernel.run(f"sys.path.append({str(site)!r})")
    yield kernel
    kernel.run(f"%torch_ranks stop --all\nsys.path.remove({str(site)!r})")


@pytest.mark.places("spark-cluster", "connect-direct", "connect-spark", "connect-none", "spark-elastic")
@pytest.mark.long
@pytest.mark.repeat("connect-direct")
def test_a_job_gets_packages_that_each_host_unpacks_once(kernel):
    message = kernel.fail(
        USE.format("").replace("\n", "\nprint('began')\nimport late, nowhere\n", 1), "LaunchError"
    ).message
    assert "Add --pip late --pip tool, or --pip auto.\nNo package in the notebook has `nowhere` either" in message
    assert "began" not in kernel.value("job.logs(0)")
    assert "--pip gives the executors helper 2.0, tool 1.0 (2.0 MiB)." in kernel.run(USE.format("--pip tool")).text
    (_, file), _ = first = kernel.value("got")
    assert first == [(3, file), (6, file)]
    assert "unless executors have them: tool\n" in kernel.run(USE.format("--pip auto --dry-run")).text
    assert " sent, " not in kernel.run(USE.format("--pip auto")).text
    assert kernel.value("got") == first
    assert "Add --pip tool" in kernel.fail(USE.format(""), "LaunchError").message


@pytest.mark.places("spark-cluster")
@pytest.mark.long
def test_a_storage_driver_counts_as_imported_and_a_cell_may_provide_a_module_itself(kernel):
    kernel.run("from spark_torch_magic import ParquetData; where = 'az://container'")
    cell = "%%torch_distribute\nassert not 'begun'\nParquetData(f'{where}/table')"
    assert "No module named 'adlfs'" in kernel.fail(cell, "LaunchError").message
    kernel.run("def extend(): sys.path.append(f'{HERE}/only-here/site-packages')")
    kernel.run("%%torch_distribute --out got\nextend()\nimport late\ngot = late.VERSION")
    assert kernel.value("got") == "1.0"
    (kernel.folder / "note.txt").touch()
    write = "with open('made.py', 'w') as file: file.write('x = 1')"
    kernel.run(f"%%torch_distribute -n 1 --files note.txt --out got\n{write}\nimport made\ngot = made.x")
    assert kernel.value("got") == 1


@pytest.mark.places("connect-direct", "spark-cluster", "connect-spark")
@pytest.mark.long
@pytest.mark.repeat("spark-cluster")
def test_kept_ranks_gain_packages_and_keep_their_training_through_refusals(kernel, place):
    kept = Kept(place)
    kernel.run(REFERENCE)
    kept.run(training("fsdp2") + "step()")
    assert "Add --pip tool" in kept.fail("step(); import tool", "LaunchError").message
    kernel.run("before = dict(os.environ); os.environ.update(PIP_NO_INDEX='1', PIP_FIND_LINKS='')")
    try:
        refusal = kept.fail("step()", "LaunchError", "--pip needy").message
        assert refusal.startswith("needy 1.0 needs absent. pip found no wheel of absent for the executors")
        os.mkfifo(pipe := kernel.folder / f"{kept.label}.html")  # pip waits for ever at this.
        kernel.run(f"os.environ['PIP_FIND_LINKS'] = {pipe.as_uri()!r}")
        reply = kept.start("step()", "--pip unknown-package")
        wait_until(lambda: any("--only-binary" in each.cmdline() for each in kernel_children(kernel)))
        kernel.interrupt()
        assert kernel.finish(reply).error == "JobCancelled"
        assert not any("--only-binary" in each.cmdline() for each in kernel_children(kernel))
    finally:
        kernel.run("os.environ.clear(); os.environ.update(before)")

    kept.run("step(); import tool", "--pip auto")
    in_the_way = "os.path.join(sys.modules['tool'].__file__.rsplit('/', 3)[0], 'draft')"
    kept.run(f"if rank == 1: os.symlink('nowhere', {in_the_way})")
    assert "--pip could not unpack" in kept.fail("step()", "LaunchError", "--pip late --pip needless").message
    kept.run(f"if rank == 1: os.unlink({in_the_way})")
    assert (
        kept.each("tool.scale(2), __import__('late').VERSION", "--pip late --pip tool --pip needless")
        == [(6, "1.0")] * 2
    )
    kept.run("step()", "--out model")
    assert kernel.value("distance(model, reference(3))") < 1e-6


def kernel_children(kernel):
    return [each for each in psutil.Process(kernel.pid).children() if each.status() != "zombie"]


@pytest.mark.places("spark-cluster")
@pytest.mark.long
def test_sweeps_restarts_and_predict(kernel):
    kernel.run("import tool; space = {'x': [1, 2]}")
    kernel.run("%%torch_distribute -n 1 --sweep space --maximize y --pip auto --out y\nreport(y=(y := tool.scale(x)))")
    assert kernel.value("y") == 6
    kernel.run("""
        def twice(): return tool.scale(int(os.environ["TORCHELASTIC_RESTART_COUNT"])) or os._exit(1)
        got = TorchDistributor(2, False, False, restarts=1, pip="tool").run(twice)
        rows = spark.range(4).repartition(2)
    """)
    assert kernel.value("got") == 3
    assert kernel.value("{row[1] for row in predict(tool.scale, rows, 'id', pip='auto').collect()}") == {0, 3, 6, 9}
    assert "Pass pip=['tool']" in kernel.fail("predict(tool.scale, rows, 'id')", "LaunchError").message
    kernel.run("from spark_torch_magic.ml import TorchModel; stage = TorchModel(tool.scale, 'id', pip='auto')")
    assert kernel.value("stage.transform(rows).agg({'prediction': 'sum'}).first()[0]") == 18


@pytest.mark.places("connect-direct")
@pytest.mark.long
def test_a_detached_job_gathers_them_in_its_own_process(kernel):
    kernel.run(USE.format("--detach --pip auto"))
    assert [value for value, _ in kernel.value("got")] == [3, 6]


@pytest.mark.places("local")
def test_local_ranks_have_the_notebooks_packages(kernel):
    kernel.run(USE.format("--pip auto --pip 'tool>=1'"))
    assert [value for value, _ in kernel.value("got")] == [3, 6]
    assert "Repeat --pip for each" in kernel.fail(USE.format("--pip tool late"), "LaunchError").message
    assert 'Run %pip install "other" first' in kernel.fail(USE.format("--pip other"), "LaunchError").message


@pytest.mark.places("local")
def test_a_package_that_was_replaced_after_its_import_draws_a_notice(kernel):
    site, cell = kernel.folder / "only-here" / "site-packages", "%%torch_distribute -n 1\nimport moving, offbeat"
    install(site, "moving", "1.0", files={"moving.py": "__version__ = '1.0'"})
    install(site, "offbeat", "2027.1", files={"offbeat.py": "__version__ = '2.5'"})
    kernel.run("import importlib; importlib.invalidate_caches(); import moving, offbeat")
    assert "still runs" not in kernel.run(cell).text
    # A rerun reads no package's metadata again, which on Spark would also gather the packages again.
    reads = "sys.modules['spark_torch_magic.placement.packages.notebook_packages']._read.cache_info().misses"
    kernel.run(with_pip := cell.replace("-n 1", "-n 1 --pip auto"))
    before = kernel.value(reads)
    kernel.run(with_pip)
    assert kernel.value(reads) == before
    shutil.rmtree(site / "moving-1.0.dist-info")
    install(site, "moving", "1.1", files={"moving.py": "__version__ = '1.1'"})
    assert "The notebook still runs moving 1.0, and 1.1 has been installed since." in kernel.run(cell).text
