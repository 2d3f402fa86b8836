"""Reads the paths that come from the user: options, which may be written as URLs, and the working folder."""

from __future__ import annotations

import os
import re
import urllib.parse

from .errors import LaunchError
from .runtime.system.urls import checked_url

# One slash is enough, as in dbfs:/x, and as pathlib leaves s3://x. fsspec chains schemes with "::".
_URL = re.compile(r"\s*((?:\w+::)*[A-Za-z][\w+.-]+):/")
_FILE_URL = re.compile(r"file:(?://(?:localhost)?|(?!//))(/.*)", re.IGNORECASE)
_WRITTEN_AT = os.stat(__file__).st_mtime_ns


def package_has_changed() -> bool:
    """Whether this package has been installed anew, or removed, since it was imported."""
    return not os.path.exists(__file__) or os.stat(__file__).st_mtime_ns != _WRITTEN_AT


def local_path(given: str, option: str) -> str:
    """Return a path as it is, and a file:// URL as its path. Any other URL raises LaunchError.

    Messages show only a URL's scheme, since the rest may hold a password.
    """
    if not (match := _URL.match(given)):
        return given
    scheme = match[1]
    # Earlier releases took a URL for a relative path, and what they stored there must not be passed over in silence.
    if os.path.exists(given):
        raise LaunchError(
            f"{option} is a {scheme}: URL, but also the name of a local folder inside ./{scheme}:/, where an earlier "
            "version may have saved. To use that folder, put ./ in front. Otherwise move it away."
        )
    if scheme.lower() != "file":
        raise LaunchError(
            f"{option} takes a path on the notebook's machine or a file:// URL, and cannot use {scheme}: URLs. "
            "Give a local path, or one where that storage is mounted."
        )
    if not (local := _FILE_URL.fullmatch(given.strip())):
        raise LaunchError(f"{option} has a file:// URL that names a host. Write it with three slashes: file:///folder.")
    return urllib.parse.unquote(local[1], errors="surrogateescape")


def path_or_url(given: str, option: str) -> str:
    """Like `local_path`, but also take the URL of a store, and return it in its one spelling."""
    if not (match := _URL.match(given)) or match[1].lower() == "file" or os.path.exists(given):
        return local_path(given, option)
    try:
        return checked_url(given)
    except OSError as problem:
        raise LaunchError(f"{option} {problem}") from None


def working_folder() -> str:
    """Return this process's working folder. Raises LaunchError if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise LaunchError(
            "The notebook's working folder has been deleted, and ranks start in it. Change to one that exists, with "
            "%cd or os.chdir. That is needed even if a new folder has the same path."
        ) from None
