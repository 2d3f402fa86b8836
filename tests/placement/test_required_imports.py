"""Which imports count as certain. Calling a conditional one certain would refuse a job that works."""

import ast
import random
import textwrap
from contextlib import suppress

import pytest

from spark_torch_magic.cell import needed_modules
from spark_torch_magic.placement import bundle
from spark_torch_magic.placement.required_imports import CertainCode
from spark_torch_magic.runtime.protocol.messages import Task
from spark_torch_magic.settings import Settings


def certain_in(source):
    (code := CertainCode()).add(ast.parse(source).body)
    return {name for name in code.imports if "." not in name}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for _ in range(9): train()\nimport a, b.c\nfrom d import e", "a d"),
        ("try: import a\nexcept ImportError: import b", ""),
        ("if rank == 0: import a", ""),
        ("with suppress(ImportError): import a", ""),
        ("def plot(): import a", ""),
        ("def plot(): import a\nx = [plot()]", "a"),
        ("def plot(): import a\nx = done and plot()", ""),
        ("def plot(): import a\nif other: plot = print\nplot()", ""),
        ("def plot(): import a\ndef run(plot): plot()\nrun(print)", ""),
        ("def plot():\n import a\n if quiet: return\n import b\nplot()\nimport c", "a c"),
        ("def rows():\n import a\n yield\nrows()", ""),
        ("@rank_zero_only\ndef plot(): import a\nplot()", ""),
        ("def main():\n import a\n main()\nif __name__ == '__main__': main()", "a"),
        ("import a\nif rank: sys.exit()\nimport b", "a"),
        ("def leave(): raise SystemExit\nif rank: leave()\nimport b", ""),
    ],
)
def test_examples(source, expected):
    assert certain_in(source) == set(expected.split())


def drawn_block(chance, depth, functions, *, in_function):
    lines = []
    for _ in range(chance.randint(1, 4)):
        kind = chance.choice(["import"] * 3 + ["call", "leave"] + ["if", "for", "try", "def"] * (depth > 0))
        if kind in ("if", "for", "try", "def"):
            name = f"f{chance.randrange(10**9)}"
            inner = drawn_block(chance, depth - 1, list(functions), in_function=in_function or kind == "def")
            head = {"if": "if coin():", "for": "for _ in range(coin()):", "try": "try:", "def": f"def {name}():"}[kind]
            lines += [head, textwrap.indent(inner, " "), *["except ImportError: pass"] * (kind == "try")]
            functions += [name] * (kind == "def")
        elif kind == "call" and functions:
            lines.append(
                chance.choice(["{}()", "x = coin() and {}()", "print([{}()])"]).format(chance.choice(functions))
            )
        elif kind == "leave":
            lines.append(f"if coin(): {chance.choice(['exit()', *['return'] * in_function])}")
        else:
            lines.append(f"import m{chance.randrange(99)}")
    return "\n".join(lines)


def test_a_certain_import_happens_in_every_run_of_a_drawn_program():
    def leave():
        raise SystemExit

    found = 0
    for seed in range(500):
        chance = random.Random(seed)
        certain = certain_in(source := drawn_block(chance, 3, [], in_function=False))
        found += len(certain)
        for _ in range(8):
            imported = set()
            builtins = {"__import__": lambda name, *_, seen=imported: seen.add(name), "range": range, "print": id}
            builtins["ImportError"] = ImportError
            with suppress(SystemExit):
                exec(source, {"__builtins__": builtins, "exit": leave, "coin": lambda c=chance: c.randrange(2)})
            assert certain <= imported, source
    assert found > 300


def test_the_users_modules_are_followed_unless_one_changes_the_path(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").write_text("from . import nets\nif __name__ == '__main__': import cli")
    (tmp_path / "lib/nets.py").write_text("import einops\ndef plot(): import seaborn")
    (tmp_path / "lib/test_nets.py").write_text("import pytest")
    task = Task("cell", "", "", modules=("lib",), required_modules=("lib",))

    def imported():
        return bundle.own_modules(task, [str(tmp_path)], print).imported

    assert imported() == {"lib": True, "einops": True, "cli": False, "seaborn": False, "pytest": False}
    (tmp_path / "lib/nets.py").write_text("import sys; sys.path.append('/mnt/libs')\nimport einops")
    assert not imported()["einops"]


@pytest.mark.parametrize(
    ("url", "required", "used"),
    [("az://container/x", {"fsspec", "adlfs"}, "adlfs"), ("s3://bucket/x", {"fsspec"}, "s3fs")],
)
def test_a_checkpoint_folders_driver_is_required_unless_pyarrows_will_do(url, required, used):
    task = needed_modules.add_to(Task("cell", "", ""), "", {}, Settings(checkpoint_dir=url))
    assert (set(task.required_modules), set(task.modules)) == (required, {"fsspec", used})
