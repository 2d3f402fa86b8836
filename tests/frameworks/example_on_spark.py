"""For `make test-repeats`. CI runs this example locally, and kept ranks on Spark in `tests/kept/test_everywhere.py`."""

import nbformat
import pytest
from helpers.history import ROOT
from nbclient import NotebookClient


@pytest.mark.spark
def test_the_example_of_kept_ranks_runs_on_spark(tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name)
    notebook = nbformat.read(ROOT / "example_notebooks" / "08_kept_ranks.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('place = "--local"', 'place = "--spark"')
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    errors = [output.ename for cell in notebook.cells for output in cell.get("outputs", ()) if "ename" in output]
    assert errors == ["RankError", "JobCancelled"]
    assert "(2 ranks, Spark, on lm)" in str(notebook.cells[-3].outputs)
    assert "The ranks keep the model." in str(notebook.cells[-2].outputs)
