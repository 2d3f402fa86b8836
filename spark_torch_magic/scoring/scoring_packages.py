"""Gathers the packages of `predict`'s `pip`, and has Spark send them to each executor once."""

from __future__ import annotations

import dataclasses
import re
import threading
import weakref
from collections.abc import Sequence

from ..cell import replaced_packages
from ..placement import bundle
from ..placement.local import search_path
from ..placement.packages import gathering, notebook_packages
from ..placement.spark import executor_python, inputs
from ..placement.spark.session import Session
from ..runtime.protocol.messages import Task
from ..runtime.protocol.scoring_plan import ScoringPackages
from ..runtime.system.pieced_files import map_file
from ..settings import Settings
from .model_transfer import HashedFile, Packed, send

_archives: weakref.WeakKeyDictionary[gathering.Gathered, HashedFile] = weakref.WeakKeyDictionary()


def send_packages(words: Sequence[str], packed: Packed, session: Session) -> tuple[ScoringPackages | None, list[str]]:
    """Return what the scoring tasks need to have the packages, and the notices about the model that still hold."""
    path, never, settings = search_path(), threading.Event(), Settings()  # Interrupt reaches this thread itself.
    with gathering.one_at_a_time(never):
        python = executor_python.describe(session, notebook_packages.current(path), never)
        found = gathering.gather(words, packed.imported, path, python, settings, never)
        if found.packages is None or found.file is None:
            return None, [*packed.notices, *found.notices]
        if (archive := _archives.get(found)) is None:
            with map_file(found.file.descriptors) as whole:
                (archive := HashedFile(is_named=False)).write(whole)
            _archives[found] = archive
    editable, task = HashedFile(), Task("function", "predict", "")
    inputs.write_archive(editable, bundle.own_modules(task, path, lambda _: None, found.editable_modules).files, {})
    files = send(archive, session), send(editable, session)
    packages = dataclasses.replace(found.packages, pieces={})
    # An editable package is now sent whole, so what was said of its files being left out is wrong.
    notices = [
        each for each in packed.notices if found.editable_modules.keys().isdisjoint(re.findall(r"\w+", each)[:6])
    ]
    sent = ScoringPackages(packages, *files, session.cache_token, settings.max_cache_bytes)
    return sent, [
        *notices,
        found.summary.removeprefix("--"),
        *found.notices,
        *replaced_packages.notices(packed.imported),
    ]
