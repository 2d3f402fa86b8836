"""The magic's flags: one for each setting that has one, and those that only a cell needs."""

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
from ..rank_range import RankRange, parse_range
from ..runtime.system.durations import parse_duration
from ..settings import OPTIONS, Option, plain_text

_INTRODUCTION = """\
Run a cell, or a script, on several ranks.

    %%torch_distribute [options]
    %torch_distribute [options] train.py [its arguments]

In a cell, rank, local_rank, world_size and device are set and the process
group is ready. The notebook variables that it uses are sent to every rank.

Example:
    %%torch_distribute -n 2 --gather greeting
    greeting = f"rank {rank} of {world_size}, on {device}"

Options:"""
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
        self.reference: dict[str, str] = {}  # Each option's text, by its usage.

    def error(self, message: str) -> NoReturn:
        if "not allowed with" in message:
            message = message.replace(": not allowed with argument", " conflicts with") + ". Keep one of them."
        raise LaunchError(message.removeprefix("argument ").replace("/--num_processes", ""))

    def option(self, usage: str, text: str, **details: Any) -> None:
        """Add an option, given as in the reference: its spellings, then the name of its value if it takes one."""
        flags = [word for word in usage.split() if word.startswith("-")]
        if details.pop("has_opposite", False):
            group = self.add_mutually_exclusive_group()
            for flag, value in zip(flags, (True, False), strict=True):
                self.flags[flag] = group.add_argument(flag, action="store_const", const=value, **details)
        else:
            value_name = usage.split()[len(flags) :]
            details |= {"metavar": value_name[0]} if value_name else {"action": "store_true"}
            self.flags.update(dict.fromkeys(flags, self.add_argument(*flags, **details)))
        shown = ", ".join(flag for flag in flags if "_" not in flag)
        self.reference[" ".join([shown, *usage.split()[len(flags) :]])] = text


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


def _ranks(text: str) -> int | RankRange:
    try:
        return parse_range(text) if ":" in text else _count(text, 1)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
    for name, option in OPTIONS.items():
        if option.usage:
            table.option(option.usage, option.text, dest=name, **_reading_of(option))
    names: dict[str, Any] = {"type": name_list, "action": "extend"}
    table.option(
        "--out a,b", "Bind rank 0's variables in the notebook if the job succeeds: all of them, or none.", **names
    )
    table.option("--gather a,b", "Like `--out`, but bind a list of every rank's value, in rank order.", **names)
    table.option("--in a,b", "Also send names that [reading the code](variables.md) misses.", dest="inputs", **names)
    table.option("--data df1,df2", "These Spark DataFrames become each rank's [`Shard`](data.md).", **names)
    writing = "Ranks call `NAME.write(columns)`, and NAME becomes [a Spark DataFrame](out-tables.md). Repeatable."
    table.option("--out-table NAME[=URL]", writing, action="append")
    table.option("--on NAME", "Run on the [kept ranks](kept-ranks.md) called NAME, or start them.", type=_label)
    space = "Run [a trial for each setting](sweeps.md) in this search space. `--out` binds the best trial's values."
    table.option("--sweep NAME", space, type=_name)
    positive = functools.partial(_count, least=1)
    table.option("--trials N", "How many trials to run in all. Default: the whole grid.", type=positive)
    table.option("--parallel N", "How many trials to run at once. Default: as many as fit.", type=positive)
    table.option("--prune", "[Stop trials](sweeps.md#pruning) that fall behind. It needs Optuna.")
    table.option("--study NAME", "Use this Optuna study, with its sampler, pruner and storage.", type=_name)
    table.option("--job NAME", "Bind the `Job` before launch, so that it is there after a failure too.", type=_name)
    table.option("--background", "Return at once. Names are bound by the time `job.wait()` returns.")
    table.option("--dry-run", "Show the plan, the names to send with their sizes, and the script. Launch nothing.")
    saving = "Also write [a folder that plain torchrun runs](variables.md#saved-scripts)."
    table.option("--save-script DIR", saving, type=os.path.expanduser)
    return table


def _reading_of(option: Option) -> dict[str, Any]:
    """Return argparse's arguments for reading a setting's value."""
    by_kind: dict[str, dict[str, Any]] = {
        "switch": {"has_opposite": len(option.flags) == 2},
        "count": {"type": functools.partial(_count, least=option.least)},
        "ranks": {"type": _ranks},
        "duration": {"type": _timeout if option.least else _duration},
        "choice": {"choices": option.choices},
        "folder": {"type": os.path.expanduser},
        "packages": {"action": "append"},
        "paths": {"type": os.path.expanduser, "action": "append"},
    }
    return by_kind.get(option.kind, {})


def help_text() -> str:
    """Return the magic's docstring. It is laid out here, since argparse's varies with the terminal and the version."""
    entries = []
    for usage, text in parser().reference.items():
        entries += [usage, *textwrap.wrap(plain_text(text), 79, initial_indent="    ", subsequent_indent="    ")]
    return "\n".join([_INTRODUCTION, *entries, "", _EXPANSION])
