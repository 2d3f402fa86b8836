"""How another kernel recognises the classes of a detached job, and the copies that it gets otherwise."""

import os
import random
import subprocess
import sys

import pytest

from spark_torch_magic.cell import definitions

# Each part of a class, in two spellings that behave differently.
PARTS = [
    ("width = 3", "width = 4"),
    ("names = {'a', 'b', 'c'}", "names = {'a', 'b', 'd'}"),
    ("sizes = {'k': (1, 2)}", "sizes = {'k': (2, 1)}"),
    ("def add(self, x): return x + 1", "def add(self, x): return x - 1"),
    ("def scale(self, x=2): return x", "def scale(self, x=2.0): return x"),
    ("def has(self, x): return x in {'p', 'q'}", "def has(self, x): return x in {'p', 'r'}"),
    ("def each(self): return [y * 2 for y in self]", "def each(self): return [y * 3 for y in self]"),
    ("made = staticmethod(lambda: first)", "made = staticmethod(lambda: second)"),
    ("size = property(lambda self: 1)", "size = property(lambda self: 2)"),
    ("class Kind(enum.Enum): A = 1", "class Kind(enum.Enum): A = 2"),
    ("closed = closing(1)", "closed = closing(2)"),
    ("def up(self): return super().up()", "def up(self): return super().down()"),
]
BEFORE = "import enum\ndef closing(n): return lambda self: n\n"


def source_of(parts, base="pass", gap=""):
    return f"{BEFORE}{gap}class Base:\n    {base}\nclass Net(Base):\n" + "".join(f"    {each}\n{gap}" for each in parts)


def run(source):
    exec(compile(source, f"cell{len(source)}", "exec"), namespace := {"__name__": "__main__"})
    return namespace


def digest(source):
    return definitions.portable_digest(run(source)["Net"])


@pytest.mark.parametrize("seed", range(40))
def test_a_class_is_the_same_wherever_it_stands_and_differs_after_any_edit(seed):
    chosen = (chance := random.Random(seed)).sample(PARTS, chance.randint(1, len(PARTS)))
    parts = [first for first, _ in chosen]
    assert digest(source_of(parts)) == digest(source_of(parts, gap="# A comment.\n\n"))
    assert digest(source_of(parts)) != digest(source_of([chosen[0][1], *parts[1:]]))
    assert digest(source_of(parts)) != digest(source_of(parts, base="inherited = 1"))


def test_the_digest_does_not_depend_on_the_process():
    source = source_of([first for first, _ in PARTS])
    code = f"{source}from spark_torch_magic.cell import definitions\nprint(definitions.portable_digest(Net))"
    printed = {
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    }
    assert printed == {f"{digest(source)}\n"}


def test_a_copy_has_its_own_globals_but_for_large_ones_and_leaves_the_original_alone(tmp_path):
    first = run("SMALL, LARGE = 1, bytes(17 << 20)\nclass Net:\n    def f(self): return SMALL\n    def g(self): LARGE")
    definitions.store(tmp_path, [original := first["Net"]], 0, first)
    first["SMALL"], notices = 2, []
    copy = definitions.StoredDefinitions(tmp_path, {}, notices.append)[0]
    assert (copy().f(), original().f(), "`LARGE`" in notices[-1]) == (1, 2, True)
    assert definitions.StoredDefinitions(tmp_path, first, notices.append)[0] is original


def test_a_class_whose_helper_was_edited_comes_as_a_copy_that_agrees_with_the_helpers_copy(tmp_path):
    source = "import enum\nAct = enum.Enum('Act', {!r})\ndef is_a(act): return act == Act.A\n"
    source += "class Net:\n    def f(self, act): return is_a(act)"
    first = run(source.format("A B"))
    definitions.store(tmp_path, [first["Net"], first["Act"]], 0, first)
    for members, is_own in (("A B", True), ("A B C", False)):
        stored = definitions.StoredDefinitions(tmp_path, later := run(source.format(members)), print)
        assert (stored[0] is later["Net"], stored[0]().f(stored[1].A)) == (is_own, True)
