"""The text of notebook code on a rank, for tracebacks and `inspect`."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Mapping
from typing import Any

# The file name under which generated lines are compiled.
HIDDEN = "<spark_torch_magic>"

# What a notebook calls each file name: "Cell In[3]".
labels: dict[str, str] = {}


def is_ours(filename: str) -> bool:
    return filename in (HIDDEN, "<string>") or "spark_torch_magic/runtime/" in filename


def register(filename: str, text: str, label: str = "") -> None:
    # With no modification time, linecache never looks for the file.
    lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
    linecache.cache[filename] = (len(text), None, lines, filename)
    if label:
        labels[filename] = label


def register_classes(texts: Mapping[str, str]) -> None:
    """`inspect` looks for a class of `__main__` in the script, so add earlier cells' to its cached text."""
    main = sys.modules["__main__"]
    if not texts or not main.__file__:
        return
    text = "".join(linecache.getlines(main.__file__))
    for name, source in texts.items():
        cls: Any = vars(main).get(name, object)
        if "__firstlineno__" in vars(cls):
            cls.__firstlineno__ = text.count("\n") + 1
        text += source + "\n"
    register(main.__file__, text)
