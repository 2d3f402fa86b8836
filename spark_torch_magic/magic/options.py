"""Turn the magic's line into Options.

argparse checks the values. The words are matched to options here first, because argparse would quote
`--env` values in its errors, and knows neither `a, b` nor where a script's own arguments begin.
"""

from __future__ import annotations

import argparse
import os
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import LaunchError
from ..paths import local_path
from ..settings import read_tables
from .flags import help_text, name_list, parser
from .tokens import Word, closest, expand, split

__all__ = ["HELP_FLAGS", "HelpWanted", "Options", "help_text", "parse", "parse_for_doctor"]

HELP_FLAGS = ("-h", "--help")
_NAME_FIELDS = ("out", "gather", "inputs", "data")
_SWEEP_FIELDS = ("trials", "parallel", "prune", "study")
_OTHER_FIELDS = ("on", "job", "background", "dry_run", "save_script", "sweep", *_SWEEP_FIELDS)
_LONG_DASH = re.compile("[\u2010-\u2015\u2212]")
_STARTS_AN_OPTION = re.compile(r"[-\u2010-\u2015\u2212](?![\d.])")
_ENV_NAME = re.compile(r"[A-Za-z_][\w.-]*")
_AFTER_ENV = (
    "The word after --env is not an option; it is not shown, in case it is a secret. "
    "Write --env NAME=VALUE with no space around the =, and quote a value that holds spaces."
)
# What torchrun and similar tools call the same things.
_OTHER_SPELLINGS = {
    "nproc-per-node": "--num-processes",
    "nproc": "--num-processes",
    "np": "--num-processes",
    "world-size": "--num-processes",
    "max-restarts": "--restarts",
    "gpus": "--gpu",
    "cpus": "--cpu",
}


class HelpWanted(LaunchError):
    """The line has --help among its options."""


@dataclass(frozen=True)
class Options:
    """A parsed line of the magic.

    `settings` holds only what was given, keyed by Settings field. Its repr would show env values.
    """

    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    out: tuple[str, ...] = ()
    gather: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    job: str | None = None
    background: bool = False
    dry_run: bool = False
    save_script: str | None = None
    on: str | None = None
    out_table: dict[str, str] = field(default_factory=dict)
    sweep: str | None = None
    trials: int | None = None
    parallel: int | None = None
    prune: bool = False
    study: str | None = None
    script: str | None = None
    script_args: tuple[str, ...] = ()


def parse(line: str, namespace: Mapping[str, Any], *, cell: bool) -> Options:
    """Parse a line of the magic, or raise LaunchError."""
    reader = _OptionReader(line, namespace)
    first_other = reader.read_options()
    if cell and first_other is not None:
        raise LaunchError(reader.explain_stray_word())
    given = vars(parser().parse_args(reader.arguments))
    if reader.env:
        given["env"] = reader.env
    if "files" in given:
        given["files"] = tuple(dict.fromkeys(local_path(each, "--files") for each in given["files"]))
    own: dict[str, Any] = {key: tuple(dict.fromkeys(given.pop(key, ()))) for key in _NAME_FIELDS}
    own |= {key: given.pop(key) for key in _OTHER_FIELDS if key in given}
    own["out_table"] = read_tables(given.pop("out_table", ()))
    if not cell:
        _check_script(first_other, own)
        own["script"] = os.path.expanduser(first_other or "")
        own["script_args"] = tuple(expand(word, namespace) for word in reader.words)
    options = Options(settings=given, **own)
    _check_bound_names(options)
    _check_sweep(options)
    return options


def parse_for_doctor(line: str, namespace: Mapping[str, Any]) -> Options:
    """Accept the line of a cell or of a script, as people copy it from the job that failed."""
    first_other = _OptionReader(line, namespace).read_options()
    return parse(line, namespace, cell=not (first_other or "").endswith(".py"))


def _check_script(path: str | None, names: Mapping[str, tuple[str, ...]]) -> None:
    if not path:
        raise LaunchError(
            "%torch_distribute needs a script: %torch_distribute [options] train.py [its arguments]. "
            "To run a cell, write %%torch_distribute on its first line."
        )
    for flag, key in (("--in", "inputs"), ("--data", "data"), ("--sweep", "sweep")):
        if names.get(key):
            raise LaunchError(
                f"{flag} sends notebook variables to a cell, and a script takes none. "
                "Use %%torch_distribute, or give the script arguments after its path."
            )
    if names["out_table"]:
        raise LaunchError("--out-table gives a variable to a cell, and a script takes none. Use %%torch_distribute.")


def _check_bound_names(options: Options) -> None:
    others = {"--out": options.out, "--gather": options.gather, "--in": options.inputs, "--job": (options.job,)}
    for flag, taken in (others | {"--data": options.data}).items():
        for name in options.out_table.keys() & taken:
            raise LaunchError(f"`{name}` is in both --out-table and {flag}. Give the table another name.")
    for name in options.out:
        if name in options.gather:
            raise LaunchError(f"`{name}` is in both --out and --gather. Keep it in one of them.")
    for flag, names in (("--out", options.out), ("--gather", options.gather)):
        if options.job in names:
            raise LaunchError(f"`{options.job}` is in both --job and {flag}. Give the job another name.")


def _check_sweep(options: Options) -> None:
    for name in _SWEEP_FIELDS:
        if getattr(options, name) and not options.sweep:
            raise LaunchError(f"--{name} is for a sweep. Add --sweep with the name of a search space, or leave it out.")
    if options.sweep and options.on:
        raise LaunchError(
            "--sweep cannot be used with --on: each trial needs fresh ranks, so that none affects another."
        )
    if options.sweep and options.save_script:
        raise LaunchError("--sweep cannot be used with --save-script. Set the best values, and save a single job.")


class _OptionReader:
    """Takes options off the front of `words`, leaving `--flag=value` arguments and the env."""

    def __init__(self, line: str, namespace: Mapping[str, Any]) -> None:
        self.words = deque(split(line))
        self.arguments: list[str] = []
        self.env: dict[str, str] = {}
        self._namespace = namespace
        self._word = Word("", (), False)
        self._last_action: argparse.Action | None = None

    @property
    def _after_env(self) -> bool:
        return self._last_action is parser().flags["--env"]

    def read_options(self) -> str | None:
        """Read words up to the first that is not an option, and return that one if there is one."""
        while self.words:
            typed_flag, equals, _ = self.words[0].typed.partition("=")
            action = parser().flags.get(typed_flag)
            # An unknown flag with a value may be a misspelt --env.
            secret = action.dest == "env" if action else self._after_env or bool(equals)
            text = self._take(action, secret=secret)
            if text == "--":
                return self._take(None, secret=False) if self.words else None
            if not (text.startswith("-") or _LONG_DASH.match(text)):
                return text
            self._read_option(text)
        return None

    def explain_stray_word(self) -> str:
        if self._after_env:
            return _AFTER_ENV
        shown = self._word.typed.partition("=")[0]
        if self._last_action and self._last_action.type is name_list and shown.isidentifier():
            remedy = f"Separate names with commas: {self.arguments[-1].replace('=', ' ', 1)},{shown}"
        elif self._last_action and self._last_action.dest == "name":
            remedy = "Put a name that holds spaces in quotes."
        elif self._last_action and self._last_action.dest == "pip" and not shown.endswith(".py"):
            remedy = "Repeat --pip for each package, and write a version with no spaces, as in peft>=0.10."
        elif "=" in self._word.typed and shown.isupper():
            remedy = f"To set a variable, write --env {shown}=VALUE."
        elif shown.replace(":", "", 1).isdigit():
            remedy = f"For that many ranks, write -n {shown}."
        elif shown.endswith(".py"):
            remedy = "To run a script, write %torch_distribute with one % and nothing below it."
        elif flag := _closest_flag(shown):
            remedy = f"Did you mean {flag}?"
        else:
            remedy = "Quote a value that holds spaces, and put code on the lines below."
        return f"%%torch_distribute takes only options, and `{shown}` is not one. {remedy}"

    def _take(self, action: argparse.Action | None, *, secret: bool) -> str:
        self._word = self.words.popleft()
        if self._word.has_curly_quote:
            raise LaunchError("The options hold a curly quote, as pasted text often does. Retype it as \" or '.")
        as_names = action is not None and action.type is name_list
        return expand(self._word, self._namespace, secret=secret, as_names=as_names)

    def _value_follows(self) -> bool:
        return bool(self.words) and not _STARTS_AN_OPTION.match(self.words[0].typed)

    def _read_option(self, text: str) -> None:
        flag, attached, value = text.partition("=")
        if re.fullmatch(r"-n[\d:]+", text):
            flag, attached, value = "-n", "=", text[2:]
        action = parser().flags.get(flag)
        if flag in HELP_FLAGS:
            raise HelpWanted("Run %%torch_distribute? for the list of options.")
        if action is None:
            raise LaunchError(self._explain_unknown(flag))
        self._last_action = action
        if action.nargs == 0:
            if attached:
                raise LaunchError(f"{flag} takes no value. Write it alone, or leave it out.")
            self.arguments.append(flag)
            return
        has_value = bool(attached) or self._value_follows()
        if has_value and not attached:
            value = self._take(action, secret=action.dest == "env")
        if action.type is name_list and has_value:
            while self._names_continue():
                value += self._take(action, secret=False)
            if not value and not self._word.is_literal:
                return  # An empty list of names.
        # Some versions of argparse drop a value of "--".
        if value in ("", "--"):
            raise LaunchError(f"{flag} needs a value: {flag} {action.metavar}")
        if action.dest == "env":
            self._set_env(value)
        else:
            self.arguments.append(f"{action.option_strings[-1]}={value}")

    def _names_continue(self) -> bool:
        return self._value_follows() and (self._word.typed.endswith(",") or self.words[0].typed[0] == ",")

    def _set_env(self, text: str) -> None:
        name, equals, value = text.partition("=")
        if not _ENV_NAME.fullmatch(name):
            raise LaunchError("--env must start with a variable's name: --env NAME or --env NAME=VALUE")
        if "\0" in value:
            raise LaunchError(f"The value of --env {name} holds a NUL character. Remove it.")
        if not equals and name not in os.environ:
            # In `--env $TOKEN` the supposed name is the secret itself.
            shown = name if self._word.is_literal else "NAME"
            raise LaunchError(
                f"--env {shown} forwards a variable that is not set in this kernel's environment. "
                f"Set it first, or write --env {shown}=VALUE."
            )
        self.env[name] = value if equals else os.environ[name]

    def _explain_unknown(self, flag: str) -> str:
        flag = re.split(r"\s", flag)[0]
        spelling = _closest_flag(flag)
        if self._after_env and not spelling:
            return _AFTER_ENV
        remedy = f"Did you mean {spelling}?" if spelling else "Run %%torch_distribute? for the list."
        if _LONG_DASH.search(flag):
            return f"{flag} holds a long dash, as pasted text often does. Retype it with hyphens. {remedy}"
        if flag in parser().flags:
            return f"{flag} and its value came as one word. Quote or expand the value alone."
        return f"There is no option {flag}. {remedy}"


def _closest_flag(flag: str) -> str | None:
    bare = _LONG_DASH.sub("-", flag).replace("_", "-").lstrip("-").lower()
    known = {name.lstrip("-"): name for name in parser().flags if "_" not in name} | _OTHER_SPELLINGS
    if bare in known or re.fullmatch(r"n\d+", bare):
        return known.get(bare, "-n")
    completions = [name for name in known if len(bare) > 1 and name.startswith(bare)]
    match = completions[0] if completions else closest(bare, known)
    return known[match] if match else None
