"""Checks the words of `--pip` and of the `pip` keyword."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .errors import LaunchError

AUTO = "auto"
_FILE_OR_URL = re.compile(r"^-[re]$|[/\\@]|^\.|\.(txt|whl|zip|tar\.gz|toml)$")


def read_requirements(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return the requirements without repeats, or raise LaunchError."""
    words = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return tuple(dict.fromkeys(map(_checked, words)))


def _checked(word: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    if not isinstance(word, str):
        raise LaunchError(f'pip takes "auto", a requirement such as "peft>=0.10", or a list of them, not {word!r:.60}.')
    if _FILE_OR_URL.search(word := word.strip()):  # It is not shown, since a URL may hold a secret.
        raise LaunchError(
            "--pip takes a package's name, not a file or a URL. Install that in the notebook with %pip install, and "
            "then give its name, or --pip auto."
        )
    try:
        Requirement(word)
    except InvalidRequirement:
        raise LaunchError(
            f'--pip {word!r:.80} is not one requirement, such as peft, peft==0.10 or "peft>=0.10". For several, '
            "repeat --pip, or in Python pass a list."
        ) from None
    return AUTO if word.lower() == AUTO else word
