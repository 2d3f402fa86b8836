"""Each block of Python in the manual runs, in its page's order, unless its first line calls it a sketch."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: runnable
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (runnable := re.findall(r"```python\n(?!# A sketch)(.*?)```", page.read_text(), re.DOTALL))
}
# What the pages take from "earlier cells".
EARLIER = """
import pandas as pd
from pathlib import Path
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
X = torch.randn(64, 4); y = (X[:, 0] > 0).long()
def Net(): return nn.Linear(4, OUTPUTS)
def load(): pass
def train(*args, **options): pass
Path("train.py").write_text("")
"""
HOUSES = """
houses = spark.range(100).selectExpr("array_repeat(id / 100, 4) as features", "id / 50 as price", "1 as a", "2 as b")
houses.selectExpr("*", "3 as c", "4.0 as d").write.mode("overwrite").parquet(f"{HERE}/houses")
"""
ON_SPARK = ("data.md", "packages.md", "spark-ml.md")
SET_UP = {
    "data.md": f"OUTPUTS = 1{HOUSES}",
    "spark-ml.md": "df = spark.range(99).selectExpr('sin(id) as a', 'cos(id) as b', 'string(sin(id) > 0) as kind')",
    "long-runs.md": "TorchDistributor(1, use_gpu=False, log_dir='logs').run(lambda: report(loss=1))",
    "tracking.md": "import mlflow; mlflow.set_tracking_uri(f'sqlite:///{HERE}/tracked.db')",
}


@pytest.mark.parametrize(
    ("page", "_any_place"),
    [
        pytest.param(page, "spark-cluster", marks=pytest.mark.spark) if page in ON_SPARK else (page, "local")
        for page in BLOCKS
    ],
    indirect=["_any_place"],
)
@pytest.mark.long("spark-cluster")
@pytest.mark.slow
def test_a_page_runs(place, page):
    place.kernel.run(f"{EARLIER}OUTPUTS = 2\n{SET_UP.get(page, '')}")
    try:
        for block in BLOCKS[page]:
            place.kernel.run(block)
        place.kernel.run("'job' in dir() and job.result()")
    finally:
        place.kernel.run("%torch_ranks stop --all\n'mlflow' in dir() and mlflow.set_tracking_uri(None)")


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_the_tables_of_options_are_those_of_the_source():
    script = runpy.run_path(ROOT / "scripts" / "write_reference.py")
    page = script["PAGE"].read_text()
    assert script["rewritten"](page) == page, "run `python scripts/write_reference.py`"
