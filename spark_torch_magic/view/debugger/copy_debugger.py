"""IPython's debugger on the copy of a failed rank's frames, with the commands and cell labels of a live rank's."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Mapping
from types import FrameType, TracebackType
from typing import Any

from ...runtime.protocol.prompts import DEBUGGER_PROMPT
from ...runtime.rank.debugging.interact import interact
from ...runtime.system import stacks
from . import commands


def open_on(traceback: TracebackType, rank: int, labels: Mapping[str, str], shell: Any) -> None:
    """Prompt until the user leaves. `labels` has the name to show for each of the frames' files."""
    ipythons: Any = shell.InteractiveTB.debugger_cls
    only_one = f"Only rank {rank} was copied. To debug all ranks after a failure, run the cell with --on NAME."

    class CopyDebugger(ipythons):
        """The shell's debugger class is only known now: a terminal has its own."""

        def precmd(self, line: str) -> Any:
            chosen, for_all = commands.rank_chosen(line.strip()), commands.line_for_all(line.strip())
            if for_all or chosen not in (None, rank):
                self.message(only_one)
            return super().precmd("!pass" if chosen is not None else for_all or line)

        def get_stack(self, *args: Any) -> tuple[list[Any], int]:
            stack, index = super().get_stack(*args)
            return stack, stacks.innermost_of_users(stack, default=index)

        def error(self, message: str) -> None:
            super().error(commands.with_hint(str(message)))

        def do_interact(self, _: str) -> None:
            """interact: open Python's prompt on this frame's names, until you type exit."""
            names = {**self.curframe.f_globals, **self.curframe.f_locals}
            interact(names, lambda question: builtins.input(f"(rank {rank}) {question}"))

        def format_stack_entry(self, entry: tuple[FrameType, int], *args: Any, **kwargs: Any) -> Any:
            filename = entry[0].f_code.co_filename
            text = super().format_stack_entry(entry, *args, **kwargs)
            return text.replace(self.canonic(filename), labels.get(filename, filename), 1)

    print(f"This is a copy of the variables of rank {rank}, which has ended. With --on, it stays alive.")
    debugger = CopyDebugger()
    debugger.reset()
    debugger.prompt = f"(rank {rank}) {DEBUGGER_PROMPT}"
    hook, sys.displayhook = sys.displayhook, sys.__displayhook__  # As IPython does, or values would go to `Out`.
    try:
        debugger.interaction(None, traceback)
    finally:
        sys.displayhook = hook
