"""The table of the magic's options, with the check and the help for each."""

from __future__ import annotations

import argparse
import functools
import keyword
import os
import re
import textwrap
import unicodedata
from typing import Any, NoReturn

from ..errors import LaunchError
from ..settings import CHOICES, parse_duration

_INTRODUCTION = """\
Run a cell, or a script, on several ranks.

    %%torch_distribute [options]
    %torch_distribute [options] train.py [its arguments]

In a cell, rank, local_rank, world_size and device are set and the process
group is ready. The notebook variables that it uses are sent to every rank.
"""
_EXPANSION = """\
{expression}, $name and ${name} take their values from the notebook, and each
value stays one word. Write {{, }} and $$ for the characters themselves, or use
single quotes, inside which nothing is expanded.
"""


class Parser(argparse.ArgumentParser):
    """An argparse parser that raises LaunchError, and keeps its options by spelling."""

    def __init__(self) -> None:
        super().__init__(
            prog="torch_distribute", add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        self.flags: dict[str, argparse.Action] = {}

    def error(self, message: str) -> NoReturn:
        if "not allowed with" in message:
            message = message.replace(": not allowed with argument", " conflicts with") + ". Keep one of them."
        raise LaunchError(message.removeprefix("argument ").replace("/--num_processes", ""))

    def option(self, flags: str, metavar: str, text: str, **details: Any) -> None:
        self._register(self.add_argument(*flags.split(), metavar=metavar, help=text, **details))

    def switch(self, flag: str, text: str) -> None:
        self._register(self.add_argument(flag, action="store_true", help=text))

    def choice(self, name: str, text: str) -> None:
        self.option(f"--{name}", "|".join(CHOICES[name]), text, choices=CHOICES[name])

    def either(self, dest: str, *alternatives: tuple[str, bool, str]) -> None:
        group = self.add_mutually_exclusive_group()
        for flag, value, text in alternatives:
            self._register(group.add_argument(flag, dest=dest, action="store_const", const=value, help=text))

    def _register(self, action: argparse.Action) -> None:
        self.flags.update(dict.fromkeys(action.option_strings, action))


def name_list(text: str) -> list[str]:
    return [_name(piece) for piece in text.split(",") if piece.strip()]


def _name(text: str) -> str:
    # Python normalises the names in source code the same way.
    name = unicodedata.normalize("NFKC", text.strip())
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(
            f"{text[:60]!r} is not a variable name. Assign the value to a variable, and give that name."
        )
    return name


def _label(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,59}", text):
        raise argparse.ArgumentTypeError(f"{text[:60]!r} will not do. Use up to 60 letters, digits, dots and dashes.")
    return text


def _count(text: str, least: int) -> int:
    try:
        if int(text) >= least:
            return int(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text[:60]!r} will not do. Give a whole number, {least} or more.")


def _duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _timeout(text: str) -> float:
    if seconds := _duration(text):
        return seconds
    raise argparse.ArgumentTypeError("it must be longer than 0 s. Leave the option out for no limit.")


@functools.cache
def parser() -> Parser:
    table = Parser()
    names: dict[str, Any] = {"type": name_list, "action": "extend"}
    path = os.path.expanduser
    table.option(
        "-n --num-processes --num_processes",
        "N",
        "Ranks in total. Default: one per visible GPU, else 2.",
        type=functools.partial(_count, least=1),
    )
    table.either(
        "on_spark",
        ("--local", False, "Run on this machine. The default."),
        ("--spark", True, "Run in Spark barrier tasks."),
    )
    table.either(
        "use_gpu",
        ("--gpu", True, "Use GPUs. The default where the chosen place has them."),
        ("--cpu", False, "Use no GPUs."),
    )
    table.option("--on", "NAME", "Run on the kept ranks called NAME, starting them if there are none.", type=_label)
    table.option("--out", "a,b", "Bind rank 0's values in the notebook, on success only.", **names)
    table.option("--gather", "a,b", "The same, each as a list in rank order.", **names)
    table.option("--in", "a,b", "Also send names that reading the code cannot reveal.", dest="inputs", **names)
    table.option("--job", "NAME", "Bind the Job to NAME before launch.", type=_name)
    table.switch("--background", "Return at once. Names are bound by the time job.wait() returns.")
    table.option("--timeout", "T", "Cancel after T: 90, 90s, 10m or 1.5h.", type=_timeout)
    table.option("--grace", "T", "Time between SIGTERM and SIGKILL. Default: 3s.", type=_duration)
    table.option("--env", "NAME[=VALUE]", "Set or forward an environment variable. Repeatable.")
    table.option(
        "--files",
        "PATH",
        "Copy a file or folder into each Spark task's working folder. Repeatable.",
        type=path,
        action="append",
    )
    table.option(
        "--backend", "B", "Default: nccl for GPU tensors, gloo for others. With none, no process group is made."
    )
    table.choice("display", "Default: widgets in a browser, else text with rank prefixes.")
    table.switch("--dry-run", "Show the plan, the names to be sent and the script. Launch nothing.")
    table.option("--save-script", "DIR", "Also write train.py and its payload to DIR, for torchrun.", type=path)
    table.choice("link", "The route for live output from executors. Default: auto.")
    table.choice("framework", "Default: torch.")
    table.choice("launcher", "What starts each node's ranks. Default: builtin, which is much faster.")
    table.switch("--cold", "Start fresh interpreters instead of warm ones.")
    table.option("--data", "df1,df2", "On each rank these Spark DataFrames become that rank's Shard.", **names)
    table.option(
        "--restarts",
        "N",
        "Relaunch all ranks up to N times after a failure. Default: 0.",
        type=functools.partial(_count, least=0),
    )
    table.option(
        "--seed", "N", "Seed random, numpy and torch with N on every rank.", type=functools.partial(_count, least=0)
    )
    table.option("--checkpoint-dir", "DIR", "Where save_checkpoint lands, on this machine.", type=path)
    table.option("--name", "TEXT", "A label for the job, in its panel, in the list of jobs and on shared charts.")
    table.option("--log-dir", "DIR", "Write logs, metrics and status there as the job runs.", type=path)
    table.switch("--profile", "Profile the whole job, and show the result when it ends.")
    for kind, least, what in (("gpus", 0, "GPUs"), ("cpus", 1, "Cores")):
        text = f"{what} for each of this job's Spark tasks, whatever the session's default."
        table.option(f"--{kind}-per-task", "N", text, type=functools.partial(_count, least=least))
    return table


def help_text() -> str:
    """The magic's docstring. Laid out here since argparse's own varies with the terminal and the version."""
    entries = []
    for action in {action.option_strings[0]: action for action in parser().flags.values()}.values():
        spellings = ", ".join(flag for flag in action.option_strings if "_" not in flag)
        entries.append(f"{spellings} {action.metavar or ''}".rstrip())
        entries += textwrap.wrap(action.help or "", 79, initial_indent="    ", subsequent_indent="    ")
    return "\n".join([_INTRODUCTION, *entries, "", _EXPANSION])
