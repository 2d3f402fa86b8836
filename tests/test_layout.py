"""What keeps the source easy to enter. import-linter holds its layers."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "spark_torch_magic").rglob("*.py")}
MESSAGE_FILES = (
    "messages",
    "output_events",
    "spark_messages",
    "control",
    "prompts",
    "observations",
    "tracker_calls",
    "checkpoint_requests",
    "table_requests",
)
ABOVE_JOBS = ("view/", "handles/", "doctor/", "magic/", "distributors/", "scoring/")
CLASSES = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_every_module_and_class_says_what_it_is():
    missing = [str(path) for path, tree in TREES.items() if not ast.get_docstring(tree)]
    assert missing + [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []


def class_named(name):
    (found,) = (node for _, node in CLASSES if node.name == name)
    return found


def attributes_in(folders):
    """Each use of an attribute there, other than on `self` or `super()`."""
    for path, tree in TREES.items():
        for node in ast.walk(tree) if str(path.relative_to("spark_torch_magic")).startswith(folders) else ():
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                yield f"{path}:{node.lineno}", node


def test_nothing_else_touches_a_private_attribute_of_a_job():
    inside = (node for name in ("Job", "Runner", "JobRecord") for node in ast.walk(class_named(name)))
    names = {getattr(node, "attr", None) or getattr(node, "name", None) or "" for node in inside}
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    assert {"_record", "_runner", "_stop_reason"} < private
    assert [where for where, node in attributes_in((*ABOVE_JOBS, "job/")) if node.attr in private] == []


def test_only_the_job_folder_writes_a_record():
    fields = {node.target.id for node in class_named("JobRecord").body if isinstance(node, ast.AnnAssign)}
    assert {"status", "stall"} < fields
    written = [
        where for where, node in attributes_in(ABOVE_JOBS) if node.attr in fields and type(node.ctx) is ast.Store
    ]
    assert written == []


def test_the_architecture_page_lists_every_message():
    page = (ROOT / "docs" / "architecture.md").read_text()
    messages = [node.name for path, node in CLASSES if path.stem in MESSAGE_FILES]
    assert len(messages) > 30
    assert [name for name in messages if f"`{name}`" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marker", "is_refused"), [("repeat(1)", False), ("repeat(1, 2)", True), ("places('x')", True)]
)
def test_collection_fails_if_ci_would_never_run_a_test(tmp_path, marker, is_refused):
    (tmp_path / "conftest.py").write_text("from conftest_of_ours import pytest_collection_modifyitems")
    (tmp_path / "conftest_of_ours.py").write_text((ROOT / "tests" / "conftest.py").read_text())
    marks = f"@pytest.mark.{marker}\n@pytest.mark.parametrize('number', [1, 2])"
    (tmp_path / "test_x.py").write_text(f"import pytest\n{marks}\ndef test_y(number): pass")
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-o", f"pythonpath={ROOT / 'tests'}"]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (run.returncode != 0, "test_x.py::test_y" in run.stderr) == (is_refused, is_refused), run
