"""IPython 7.34 and later."""

from __future__ import annotations

import linecache
from typing import Any


def cell_label(shell: Any, filename: str) -> str:
    """Return "Cell In[3]" for the file name that a cell was compiled under, and "" for any other."""
    if hasattr(shell.compile, "format_code_name"):
        return " ".join(shell.compile.format_code_name(filename) or ())
    # Older versions name cells by a hash, so the number has to come from the cell's place in the history.
    entry = getattr(linecache, "_ipython_cache", {}).get(filename)
    if entry is None:
        return ""
    text = "".join(entry[2]).rstrip()
    # Counted from the end, since %reset empties the history but keeps the count.
    for age, source in enumerate(reversed(shell.history_manager.input_hist_parsed)):
        if "\n".join(source.splitlines()).rstrip() == text:
            return f"Cell In[{shell.execution_count - age}]"
    return ""
