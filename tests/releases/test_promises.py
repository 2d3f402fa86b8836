"""What was written for a release keeps working, and what a release stored still opens.

`programs/` uses the whole public interface. A program that has been released is never edited: new names get a new one.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers.history import RELEASES, ROOT, assert_notebooks_run, unpack
from helpers.kernels import Kernel

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.ipy"))
NET = """
    import torch, helper
    from spark_torch_magic import load_checkpoint, report, save_checkpoint
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * helper.SCALE
"""
WITH_LOG_DIR = RELEASES[RELEASES.index("c0c0d6e") :]


@pytest.fixture(scope="module", params=RELEASES)
def tree(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp(f"release{RELEASES.index(request.param)}-"))


def release_of(tree):
    return RELEASES[int(re.match(r"release(\d+)-", tree.name)[1])]


@pytest.fixture(scope="module")
def stored(tree, tmp_path_factory):
    """A folder in which the release has saved a script, a checkpoint and, if it could, a `--log-dir`."""
    folder = tmp_path_factory.mktemp("stored")
    (folder / "helper.py").write_text("SCALE = 3\n")
    with Kernel(folder, {"PYTHONPATH": str(tree)}) as kernel:
        assert kernel.value("__import__('spark_torch_magic').__file__").startswith(str(tree))
        kernel.run(NET + "    model, big = Net(1, 1, bias=False), torch.ones(1 << 19); model.weight.data.fill_(2)")
        if release_of(tree) in WITH_LOG_DIR:
            kernel.run("%config TorchDistribute.log_dir = 'logs'")
        kernel.run("""
            %%torch_distribute -n 1 --save-script script --checkpoint-dir checkpoints
            print("got", model(big.sum().view(1)).item())
            report(loss=1)
            if "checkpoint" in __import__("os").environ.get("ALSO", "checkpoint"):
                save_checkpoint({"model": model, "big": big, "callback": report})
        """)
    return folder


def public_names(options_page):
    """Magics, options, settings, classes and members: the code in the page's tables and on its lists."""
    magics = re.findall(r"^%%?torch_\w+", options_page, re.MULTILINE)
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", options_page, re.MULTILINE))
    defaults = options_page.partition("sets a default.")[2].partition("and these")[0]
    code = " ".join(re.findall(r"`(.*?)`", first_cells + defaults))
    return {*magics, *re.findall(r"--[a-z-]+|\b[A-Z][a-z]\w+|\b[a-z_]{2,}\b", code)} - {"None"}


def reference_of(tree):
    """The pages that list the interface. The first releases had it all in one."""
    if (page := tree / "docs" / "options.md").exists():
        return page.read_text()
    options, api = ((tree / "docs" / "reference" / name).read_text() for name in ("options.md", "api.md"))
    api = re.sub(r"(?m)^\| argument \|.*\n(\|.*\n)*", "", api)
    return options + re.sub(r"(?m)^##+ (`.*`)$", r"| \1 |", api)


def unused_by(programs, tree):
    words = set(re.findall(r"%%?\w+|--[a-z-]+|\w+", " ".join(program.read_text() for program in programs)))
    names = public_names(reference_of(tree))
    assert {"%torch_cancel", "--checkpoint-dir", "restarts", "max_log_bytes", "stacks", "JobTimeout"} <= names
    return names - words


def test_the_programs_use_every_name_of_today_and_of_each_release_and_none_was_edited(tree):
    assert unused_by(PROGRAMS, ROOT) == unused_by(PROGRAMS, tree) == set()
    for released in (tree / "tests" / "releases" / "programs").glob("*.ipy"):
        assert released.read_text() == (PROGRAMS[0].parent / released.name).read_text()


@pytest.mark.parametrize("_any_place", [pytest.param("spark-local", marks=pytest.mark.spark)], indirect=True)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
@pytest.mark.also_in("spark-local")
def test_a_program_runs(place, program):
    magics = "get_ipython().magics_manager.registry['TorchDistribute']"
    place.kernel.run(f"_defaults = {magics}.trait_values(config=True)")
    try:
        for cell in program.read_text().split("# ----\n"):
            place.kernel.run(cell)
    finally:
        place.kernel.run(f"get_ipython().config.TorchDistribute.clear()\n{magics}._trait_values.update(_defaults)")


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.repeat(*RELEASES[:-1])
def test_the_releases_example_notebooks_run(tree):
    assert_notebooks_run(tree, "0[1-59]*.ipynb", "1*.ipynb")


@pytest.mark.slow
def test_a_stored_checkpoint_opens_whole_and_is_followed_by_new_ones(kernel, stored):
    kernel.run(f"sys.path.append({str(stored)!r})")
    try:
        kernel.run(NET)
        kernel.run(f"""
            %%torch_distribute -n 1 --in Net --checkpoint-dir {stored}/checkpoints --out got
            saved = load_checkpoint()
            got = saved["model"](saved["big"].sum().view(1)).item(), saved["callback"] is report
            save_checkpoint("newer")
        """)
    finally:
        kernel.run("sys.path.pop(); sys.modules.pop('helper', None)")
    assert kernel.value("got") == (6 << 19, True)
    assert sorted(os.listdir(stored / "checkpoints")) == [f"checkpoint-00000{each}.stm-v1.pt" for each in (1, 2)]


@pytest.mark.slow
def test_a_stored_script_runs_beside_todays_package_and_can_be_saved_over(kernel, stored):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", "--standalone", "train.py"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "ALSO": ""}
    run = subprocess.run(torchrun, cwd=stored / "script", env=env, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, f"got {6 << 19}.0\n"), run.stderr
    kernel.run(f"%%torch_distribute --dry-run --save-script {stored}/script\nprint('newer')")
    assert "newer" in (stored / "script" / "train.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("tree", WITH_LOG_DIR, indirect=True)
def test_a_stored_log_dir_is_left_whole_and_reads_together_with_a_new_run(kernel, stored):
    logs = stored / "logs"
    before = {file: file.read_bytes() for file in logs.glob("*/*")}
    kernel.run(f"%%torch_distribute -n 1 --log-dir {logs}\nreport(loss=2)")
    assert {file: file.read_bytes() for file in logs.glob("run-0001/*")} == before
    assert (logs / "run-0001" / "rank-0.log").read_text() == f"got {6 << 19}.0\n"
    old, new = (json.loads(file.read_text()) for file in sorted(logs.glob("*/status.json")))
    assert (old["status"], old["format"]) == ("succeeded", new["format"])
    assert old.keys() <= new.keys()
    metrics = pd.concat(pd.read_json(file, lines=True, convert_dates=False) for file in sorted(logs.glob("*/*.jsonl")))
    assert metrics[["run", "rank", "step", "loss"]].values.tolist() == [[1, 0, 0, 1], [2, 0, 0, 2]]
