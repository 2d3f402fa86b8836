"""Python's debugger on a rank, with its prompt in the notebook."""

from __future__ import annotations

import contextlib
import io
import pdb
import re
import sys
from types import FrameType, TracebackType
from typing import Any

from ...protocol.prompts import DEBUGGER_PROMPT, PASSED_OVER, Prompt
from ...system import stacks
from ..uplink import uplink
from .interact import interact

_MOST_CHARACTERS = 200_000
# Before Python 3.13, pdb takes `q.shape` and `q = 1` for its command to quit.
_USES_A_VARIABLE = re.compile(r"\w+(\.\w|\[| *[-+*/]?=)")
_IPYTHON_ONLY = re.compile(r"[\w.]+\?\??|(pinfo2?|pdef|pdoc|pfile|psource|context|skip_hidden) +\w.*")


class _Escape(BaseException):
    """Carries a cancel out of the prompt, where pdb would take a KeyboardInterrupt for a typing mistake."""


class RankPdb(pdb.Pdb):
    """A pdb that reads each command from the kernel, and sends it all that was printed since the previous command."""

    def __init__(self, connection: uplink.Uplink) -> None:
        self.refusal = ""  # Why nobody can answer a prompt.
        self._uplink = connection
        self._printed = io.StringIO()
        stdin: Any = self
        skipped = ["spark_torch_magic.*", "__prologue__"]
        super().__init__(stdin=stdin, stdout=self._printed, skip=skipped, nosigint=True, readrc=False)
        self.prompt = DEBUGGER_PROMPT

    def readline(self) -> str:
        """Ask the kernel for a line. Whoever wants one has just printed its question, as the last line."""
        text = _with_cell_labels(self._printed.getvalue())
        self._printed.truncate(self._printed.seek(0))
        is_command = text.endswith(DEBUGGER_PROMPT)
        question = DEBUGGER_PROMPT if is_command else text.rpartition("\n")[2]
        if len(text := text.removesuffix(question)) > _MOST_CHARACTERS:
            text = f"{text[:_MOST_CHARACTERS]} [{len(text) - _MOST_CHARACTERS:,} more characters]\n"
        frames = [stacks.StackFrame(frame.f_code.co_filename, number, "") for frame, number in self.stack]
        where = stacks.locate(frames, stacks.cell_labels) or "outside your code"
        try:
            reply = self._uplink.ask(Prompt("debugger" if is_command else "nested", question, where, text))
        except RuntimeError as refusal:
            self.refusal = str(refusal)
            uplink.notify(PASSED_OVER.format(where=where, why=refusal))
            self.clear_all_breaks()
            return "continue\n"
        except KeyboardInterrupt as cancel:
            raise _Escape from cancel
        return f"{reply.value}\n"

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        try:
            with contextlib.redirect_stdout(self._printed):
                super().interaction(frame, traceback)
        except _Escape as escape:
            raise escape.__cause__ or escape from None

    def precmd(self, line: str) -> str:
        if _IPYTHON_ONLY.fullmatch(line.strip()):
            self.error("That works only in IPython's debugger. On a rank, use whatis NAME, source NAME or !help(NAME).")
            return "!pass"
        return super().precmd(f"!{line}" if _USES_A_VARIABLE.match(line) else line)

    def do_interact(self, _: str) -> None:
        """interact: open Python's prompt on this frame's names, until you type exit."""

        def read_line(question: str) -> str:
            self._printed.write(f"\n{question}" if self._printed.getvalue()[-1:] not in "\n" else question)
            line = self.readline()
            if self.refusal:
                raise EOFError
            return line.removesuffix("\n")

        assert self.curframe is not None
        interact({**self.curframe.f_globals, **self.curframe_locals}, read_line)

    def do_run(self, arg: str) -> None:
        """run, restart: not on a rank, where they would end the job."""
        self.error("A rank cannot be restarted from here. Type q, and run the cell again.")

    do_restart = do_run

    def lookupmodule(self, filename: str) -> str | None:
        """Let `break Cell In[3]:2` name a cell as `where` does."""
        cells = (name for name, label in stacks.cell_labels.items() if label == filename)
        return next(cells, None) or super().lookupmodule(filename)

    def get_stack(self, frame: FrameType | None, traceback: TracebackType | None) -> tuple[list[Any], int]:
        stack, index = super().get_stack(frame, traceback)
        kept = [number for number, (each, _) in enumerate(stack) if not stacks.is_ours(each.f_code.co_filename)]
        if not kept:
            return stack, index
        if frame is None:  # After an error, and not at a breakpoint.
            index = stacks.innermost_of_users(stack, default=index)
        return [stack[number] for number in kept], max(0, sum(number <= index for number in kept) - 1)

    def canonic(self, filename: str) -> str:
        return filename if filename in stacks.cell_labels else super().canonic(filename)


def _with_cell_labels(text: str) -> str:
    """Replace a cell's temporary file name with its label, wherever pdb has put a line number after it."""
    for filename, label in stacks.cell_labels.items():
        text = text.replace(f"{filename}(", f"{label}(").replace(f"{filename}:", f"{label}:")
    return text


def post_mortem(connection: uplink.Uplink, error: BaseException | None) -> None:
    """Open the debugger on an error's frames. On a rank that had no error, open it on the globals."""
    if error is None:
        try:
            exec(compile("raise LookupError", "<this rank had finished>", "exec"), vars(sys.modules["__main__"]))
        except LookupError as stand_in:
            error = stand_in
    assert error is not None
    debugger = RankPdb(connection)
    debugger.reset()
    debugger.interaction(None, error.__traceback__)
