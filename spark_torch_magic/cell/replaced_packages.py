"""Warns of a package that pip has replaced since the notebook imported it. Ranks import the new version."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..runtime.system import imports, processes


def notices(modules: Iterable[str]) -> Iterator[str]:
    """Yield a notice for each of these top-level modules whose `__version__` is no longer the installed one."""
    started_at = processes.started_at()
    for name in sorted(modules):
        file = imports.file_of(module := sys.modules.get(name))
        loaded = vars(module).get("__version__") if file and imports.is_installed(file) else None
        with contextlib.suppress(OSError):
            if isinstance(loaded, str) and os.stat(file).st_ctime > started_at and (now := _other(name, loaded, file)):
                yield (
                    f"The notebook still runs {name} {loaded}, and {now} has been installed since. Ranks that get the "
                    "notebook's packages run that. Restart the kernel, so that both run the same."
                )


def _other(module: str, loaded: str, file: str) -> str | None:
    """Return the installed version of a module's package, if the loaded one cannot be from it."""
    from ..placement.packages import notebook_packages  # Most jobs need not wait for this import.

    notebook = notebook_packages.current()
    versions = [notebook.versions[each] for each in notebook.providers_of(module)]
    if not versions or any(f"{each}.".startswith(loaded.partition("+")[0]) for each in versions):
        return None
    # Some packages number their module apart from their releases.
    sources = Path(file).parent.glob("*.py") if file.endswith("__init__.py") else [Path(file)]
    quoted = [f"{quote}{loaded}{quote}".encode() for quote in "'\""]
    return None if any(text in each.read_bytes() for each in sources for text in quoted) else versions[0]
