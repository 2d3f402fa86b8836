"""What holds for the manual's pages and the docstrings without running their code."""

import ast
import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from helpers.manual import PAGES, ROOT, SKETCH, blocks_in, examples

REFERENCE = runpy.run_path(ROOT / "scripts" / "write_reference.py")
PUBLIC, MAGICS = REFERENCE["PUBLIC"], REFERENCE["MAGICS"]
BLOCKS = [block for page in PAGES for block in blocks_in(page.read_text())]


def test_the_generated_pages_are_up_to_date():
    for path, text in REFERENCE["pages"]().items():
        assert path.read_text() == text, "run `python scripts/write_reference.py`"


def test_help_gives_an_example_of_each_public_name():
    assert [name for name, each in (PUBLIC | MAGICS).items() if "\nExample:\n" not in inspect.getdoc(each)] == []


def test_help_explains_each_argument():
    callables = {name: PUBLIC[name] for name in PUBLIC if REFERENCE["has_public_signature"](name)}
    callables |= {f"{name}.{key}": each for name in PUBLIC for key, each in REFERENCE["members_of"](name).items()}
    assert {"predict", "TorchDistributor.run", "Shard.loader", "TorchModel.loadWeights"} < callables.keys()
    unexplained = [
        f"{name}({argument})"
        for name, each in callables.items()
        if callable(each)
        for argument in inspect.signature(each).parameters.keys() - {"self"}
        if f"\n    {argument}: " not in inspect.getdoc(each)
    ]
    assert unexplained == []


def test_no_code_block_escapes_the_tests():
    opened = [language for page in PAGES for language in re.findall(r"(?m)^ *```(\w+)", page.read_text())]
    assert len(opened) == len(BLOCKS) + sum(bool(block.result) for block in BLOCKS)
    lacking = {block.code.partition("\n")[0].removeprefix(SKETCH) for block in BLOCKS if block.is_sketch}
    assert lacking <= {"Databricks.", "Colab.", "a cluster with GPUs."}


def test_each_example_states_a_result():
    every = [example for needs in ("torch", "spark", "frameworks") for example in examples(needs)]
    assert [each.name for each in every if not any(block.result for block in each.blocks)] == []


def test_the_commands_for_a_clone_exist():
    """CI and test_install.py run them for real."""
    targets = re.findall(r"make ([\w-]+)", "".join(block.code for block in BLOCKS if block.sets_up_a_clone))
    assert {"demo", "docs", "test"} < set(targets)
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    ours = (ROOT / "docs" / "troubleshooting.md").read_text().partition("package's own:")[2].partition("These come")[0]
    quoted = [part.strip() for text in re.findall(r"(?m)^\| `(.*?)` \|", ours) for part in text.split("...")]
    trees = (ast.parse(path.read_text()) for path in (ROOT / "spark_torch_magic").rglob("*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    assert len(quoted) > 10
    assert [text for text in quoted if text not in texts] == []


def test_all_but_the_reference_and_the_architecture_is_under_15000_words():
    texts = [page.read_text() for page in PAGES if page.parent.name != "reference" and page.stem != "architecture"]
    for notebook in (ROOT / "example_notebooks").glob("*.ipynb"):
        cells = json.loads(notebook.read_text())["cells"]
        texts += ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"]
    assert len(" ".join(texts).split()) < 15_000


@pytest.mark.slow
def test_the_site_does_not_build_with_a_broken_link(tmp_path):
    """CI runs `make docs` on the manual itself. This shows that its command can fail."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.md"))
    (tmp_path / "docs" / "README.md").write_text("# Contents\n")
    (tmp_path / "README.md").write_text(
        "# Home\n[a](docs/no-page.md) [b](docs/README.md#no-heading) ![c](no-image.png)"
    )
    command = re.search(r"sphinx-build (.*)", (ROOT / "Makefile").read_text())[1].split()
    build = subprocess.run([sys.executable, "-m", "sphinx", *command], cwd=tmp_path, capture_output=True, text=True)
    assert build.returncode == 1
    assert all(name in build.stderr for name in ("no-page", "no-heading", "no-image")), build.stderr
