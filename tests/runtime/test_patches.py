"""A patch that finds its library changed says so. Made-up libraries of the same names stand for future versions."""

import pytest

STATE = "class PartialState:\n    def _prepare_backend(self, cpu): pass\n"
LAUNCHER = "def notebook_launcher(function, args, num_processes, mixed_precision): pass\n"
PREPARE = "def prepare_data_loader(num_processes, process_index, split_batches, dispatch_batches): pass"
ACCELERATE = {
    "accelerate/__init__.py": "from . import launchers\nfrom .launchers import *\n__version__ = '99'",
    "accelerate/launchers.py": LAUNCHER,
    "accelerate/state.py": STATE,
    "accelerate/accelerator.py": PREPARE,
}
OTHER_HOOK = "import importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder); "


@pytest.mark.parametrize(
    ("changes", "before", "expected"),
    [
        ({}, "", None),
        ({"accelerate/state.py": "class PartialState: pass"}, "", "no attribute '_prepare_backend'"),
        ({"accelerate/state.py": STATE.replace("cpu", "device")}, "", "_prepare_backend takes no cpu"),
        ({"accelerate/accelerator.py": None}, "", "accelerate.accelerator: it has no such module"),
        ({}, OTHER_HOOK, "accelerate.state: another import hook loaded it"),
    ],
    ids=["unchanged", "renamed", "other parameters", "moved", "bypassed"],
)
def test_a_changed_library_draws_a_notice_and_the_job_goes_on(kernel, tmp_path, changes, before, expected):
    (tmp_path / "accelerate").mkdir()
    for name, text in (ACCELERATE | changes).items():
        if text is not None:
            (tmp_path / name).write_text(text)
    kernel.run(f"sys.path.insert(0, {str(tmp_path)!r})")
    try:
        text = kernel.run(f"%%torch_distribute\n{before}import accelerate.state").text
    finally:
        kernel.run("del sys.path[0]")
    if expected is None:
        assert "[job]" not in text
    else:
        assert "[job] accelerate 99 is not as spark_torch_magic expects (" in text
        assert expected in text


def test_the_libraries_that_are_installed_draw_none(kernel):
    cell = "%%torch_distribute\nimport IPython.display, rich.console, tqdm.notebook, torch.utils.file_baton"
    assert "[job]" not in kernel.run(cell).text
