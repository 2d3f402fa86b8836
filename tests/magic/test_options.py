import contextlib
import shlex
import traceback
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spark_torch_magic.errors import LaunchError
from spark_torch_magic.magic.flags import parser
from spark_torch_magic.magic.options import Options, help_text, parse
from spark_torch_magic.settings import Settings

NAMESPACE = {"n": 4, "names": ["a", "b"], "folder": Path("my #1"), "token": "hunter2", "config": {"}": 3}}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def options(line, cell=True):
    return parse(line, NAMESPACE, cell=cell)


def refusal(line, cell=True):
    with pytest.raises(LaunchError) as caught:
        options(line, cell)
    return caught.value


def test_only_what_was_given_is_set():
    assert options("") == options("  # -n 2 it's {nothing}") == Options()
    assert options("--local --cpu").settings == {"on_spark": False, "use_gpu": False}


def test_every_option(monkeypatch):
    monkeypatch.setenv("FORWARDED", "yes")
    parsed = options(
        "-n 2 --spark --gpu --out a --gather b --in c --data d --job j --background --timeout 1.5h --grace 0 "
        "--env A=b=c --env FORWARDED --env EMPTY= --files x --files y --backend none --display text "
        "--dry-run --save-script s --link direct --framework tensorflow --cold --restarts 0 "
        "--checkpoint-dir k"
    )
    assert Settings(**parsed.settings) == Settings(
        num_processes=2,
        on_spark=True,
        use_gpu=True,
        timeout=5400,
        grace=0,
        env={"A": "b=c", "FORWARDED": "yes", "EMPTY": ""},
        files=("x", "y"),
        backend="none",
        display="text",
        link="direct",
        framework="tensorflow",
        cold=True,
        checkpoint_dir="k",
    )
    assert parsed == Options(parsed.settings, ("a",), ("b",), ("c",), ("d",), "j", True, True, "s")


@pytest.mark.parametrize(
    "line",
    [
        *["-n 4", "-n4", "-n=4", "--num-processes=4", "--num_processes 4", "-n 4\r\n", "-n\u00a04"],
        *["-n 4 # four", "-n {n}", "-n $n", "-n ${n}", "-n{n}", "-n { n * 2 - 4 }", "-n {config['}'] + 1}"],
    ],
)
def test_spellings_of_one_option(line):
    assert options(line).settings == {"num_processes": 4}


@pytest.mark.parametrize(
    "line",
    [
        *["--out a,b", "--out a, b", "--out a , b", "--out a ,b", "--out=a, b,", "--out 'a, b'"],
        *["--out a --out b --out a", "--out {names}", "--out=$names", "--out a, {names[1:]}"],
        *["--out a,b, --gather {[]}"],
    ],
)
def test_spellings_of_names(line):
    assert options(line) == Options(out=("a", "b"))


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ('"a b"', "a b"),
        (r"a\ b", "a b"),
        ("'# {n} $n'", "# {n} $n"),
        ("a#b", "a#b"),
        ('"{n} $n"', "4 4"),
        ("{{n}}$$n$", "{n}$n$"),
        ("$folder/x", "my #1/x"),
        ("${n}th.$n.txt", "4th.4.txt"),
        ("{folder / 'a b'}", "my #1/a b"),
        ('"{config["}"]}"', "3"),
        ('"Bob\u2019s"', "Bob\u2019s"),
        (r"C:\data", r"C:\data"),
        ("~/x", str(Path.home() / "x")),
    ],
)
def test_quoting_and_expansion(typed, value):
    assert options(f"--files {typed}").settings == {"files": (value,)}


def test_expansion_leaves_the_notebook_alone():
    namespace = {}
    parse("-n {(k := 2)}", namespace, cell=True)
    assert namespace == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--gpus", "Did you mean --gpu?"),
        ("--time 3", "Did you mean --timeout?"),
        ("--dry_run", "Did you mean --dry-run?"),
        ("--nproc_per_node=2", "Did you mean --num-processes?"),
        ("--zzz", "%%torch_distribute?"),
        ("\u2014out a", "Did you mean --out?"),
        ("\u2013n 2", "long dash"),
        ("--files \u201ca b\u201d", "curly quote"),
        ("--files 'a", "never closed"),
        ("-n {n", "does not start a {Python expression}"),
        ("--name lr={n:.2f}", "To format a value"),
        ("--name my run", "in quotes"),
        ("--files {fodler}", "Did you mean `folder`?"),
        ("--files {str(fodler)}", "Did you mean `folder`?"),
        ("--files $dir", "`dir`, which is not defined"),
        ("--files $PATH", "os.environ['PATH']"),
        ("-n {1 / 0}", "ZeroDivisionError"),
        ("-n 0", "1 or more"),
        ("-n -1", "1 or more"),
        ("-n two", "whole number"),
        ("-n", "needs a value"),
        ("--out --cold", "needs a value"),
        ("--cold=yes", "takes no value"),
        ("--timeout soon", "90s"),
        ("--timeout 0", "longer than 0"),
        ("--display html", "widgets"),
        ("--gpu --cpu", "--cpu conflicts with --gpu"),
        ("--spark --local", "--local conflicts with --spark"),
        ("--out model.weight", "not a variable name"),
        ("--job class", "not a variable name"),
        ("--out a b", "Separate names with commas"),
        ("--out a --gather a", "both --out and --gather"),
        ("--gather a --job a", "both --job and --gather"),
        ("--env NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE forwards a variable that is not set"),
        ("4", "-n 4"),
        ("train.py", "one %"),
        ("{'-n 2'}", "one word"),
    ],
)
def test_refusals(line, expected):
    assert expected in str(refusal(line))


@pytest.mark.parametrize(
    "line",
    [
        *["--env A=hunter2 --zzz", "--evn A=hunter2", "--evn=A=hunter2", "\u2014env=A=hunter2", "A=hunter2"],
        *["--env A=x hunter2", "--env A= hunter2", "--env A=x -hunter2", "--env =hunter2", "--env A:hunter2"],
        *["--env A='hunter2", "--env A={hunter2", "--env A=x$hunter2", "--env=A={hunter2}", "--env $token"],
        *["--env A={int(token)}", "--env A=\u201chunter2\u201d", "--env A=hunter2\0", "'--env A=hunter2'"],
        *["--out --env=A=hunter2", "--env A=$token -n 0", "--evn=A=$hunter2"],
    ],
)
def test_env_values_stay_out_of_messages(line):
    error = refusal(line)
    assert "hunter2" not in "".join(traceback.format_exception(error))


def test_env_values_stay_out_of_the_repr():
    assert "hunter2" not in repr(options("--env A=$token"))


def test_a_script_keeps_its_own_arguments():
    parsed = options("-n 2 --out a, b 'my train.py' -n 3 --out {folder} -- '' \u2014x a, # note", cell=False)
    assert parsed == Options(
        {"num_processes": 2},
        out=("a", "b"),
        script="my train.py",
        script_args=("-n", "3", "--out", "my #1", "--", "", "\u2014x", "a,"),
    )
    assert options("-- -odd.py", cell=False).script == "-odd.py"


@pytest.mark.parametrize(
    ("line", "expected"),
    [("-n 2", "needs a script"), ("--in a t.py", "--in sends"), ("--data a t.py", "--data sends")],
)
def test_script_refusals(line, expected):
    assert expected in str(refusal(line, cell=False))


def test_help_lists_every_option():
    assert all(flag in help_text() for flag in parser().flags if "_" not in flag)


awkward_text = st.text(st.sampled_from(" \t\r\n\u00a0\u201c\u2014'\"\\#{}$,=-n~é"), max_size=12)


@seeded
@given(awkward_text)
def test_any_value_survives_quoting_and_expansion(value):
    escaped = value
    for character, escape in {"\\": "\\\\", '"': '\\"', "{": "{{", "}": "}}", "$": "$$"}.items():
        escaped = escaped.replace(character, escape)
    single = shlex.quote(value)
    for typed in (single, f'"{escaped}"', "{v}", "$v", "${v}", '"$v"', f"{{{value!r}}}"):
        parsed = parse(f"--env A={typed} t.py {typed} end", {"v": value}, cell=False)
        assert (parsed.settings["env"], parsed.script_args) == ({"A": value}, (value, "end"))


def test_any_line_is_refused_or_gives_valid_settings():
    accepted = []

    @seeded
    @example(["--cold"], True)
    @given(st.lists(st.sampled_from([*parser().flags, "a", "2", "--"]) | awkward_text, max_size=5), st.booleans())
    def check(words, cell):
        with contextlib.suppress(LaunchError):
            accepted.append(Settings(**options(" ".join(words), cell).settings))

    check()
    assert any(each != Settings() for each in accepted)
