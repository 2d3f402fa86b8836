"""One prompt for all of a job's paused ranks. It knows `rank`, `all`, `c` and `q`, and passes on the rest."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection

from ...job.record.ranges import name_ranks
from ...job.runner.control import JobControl
from ...runtime.protocol.prompts import Prompt
from .. import kernel_hook
from ..frontend import Frontend
from . import commands, keyboard

_TIME_TO_GATHER = 0.5  # For the other ranks to reach the same breakpoint.
# A line may need other ranks, in a collective, and they cannot move while we wait for it.
_TIME_TO_STEP, _TIME_TO_EVALUATE = 3.0, 10.0
_SLICE = 0.05
# The protocol has no way to withdraw a question, and JupyterLab runs no cell while one is open.
_BOX_IS_LEFT = "The prompt has ended. If its box is still there, press Enter in it before you run another cell."
_TIME_FOR_THE_PANEL = 0.35  # So that the panel is drawn above the prompt.
_CONTINUE = re.compile(r"c|cont|continue")
_QUIT = re.compile(r"q|quit|exit")
_STEP = re.compile(r"n|next|s|step|r|return|(unt|until)( \d+)?")
_HELP = "rank N: go to that rank.  all LINE: run it on each, as in `all p loss` or `all n`.  c: go on, all.  q: {}.\n"
_AFTER_A_RELOAD = (
    "If this page has no box for the ranks' prompt, run any cell, such as `pass`. The box appears below it."
)


class Console:
    """Prompts the user for as long as any rank is paused. `first` is the rank to begin with, in a post-mortem."""

    def __init__(self, job: JobControl, first: int | None = None) -> None:
        self._job = job
        self._pauses = job.pauses
        self._rank = first
        self._is_post_mortem = first is not None
        self._shown: dict[int, Prompt] = {}
        self._has_explained = False
        self._last_line = ""
        self._pages_at_start = kernel_hook.pages_loaded

    def serve(self) -> None:
        """Prompt until no rank is paused any more. KeyboardInterrupt is not caught."""
        everyone = range(len(self._job.record.ranks))
        if self._pauses.waiting:
            self._wait_for(everyone, None if self._is_post_mortem else _TIME_TO_GATHER)
            wait_until(lambda: self._is_post_mortem or self._job.record.elapsed > _TIME_FOR_THE_PANEL)
        if (frontend := Frontend.current()).in_kernel:
            kernel_hook.install(frontend.shell.kernel)
        if kernel_hook.pages_loaded > self._pages_at_start and self._pauses.waiting:
            self._on_page_load()
        kernel_hook.page_listeners.add(self._on_page_load)
        try:
            while waiting := self._pauses.waiting:
                if self._rank not in waiting:
                    self._rank = min(waiting)
                assert self._rank is not None
                self._ask_for_line(waiting[self._rank])
        finally:
            kernel_hook.page_listeners.discard(self._on_page_load)

    def _on_page_load(self) -> None:
        if not kernel_hook.cell_of_another_page():
            self._job.record.notify(_AFTER_A_RELOAD)

    def _ask_for_line(self, prompt: Prompt) -> None:
        rank, page = prompt.rank, kernel_hook.cell_of_another_page()

        def is_on_same_page() -> bool:
            return kernel_hook.cell_of_another_page() is page

        if prompt.kind == "debugger":
            self._introduce()
        self._show(prompt)
        try:
            line = keyboard.read(
                f"(rank {rank}) {prompt.question}",
                lambda: self._pauses.waiting.get(rank) is prompt and is_on_same_page(),
                is_secret=prompt.kind == "password",
            )
        except EOFError:
            if prompt.kind != "nested":
                self._quit()
                return
            line = "exit"
        if line is None and not is_on_same_page():
            self._has_explained = False
            self._shown.clear()
            keyboard.write(f"Job {self._job.record.id} is paused {prompt.where}. This cell runs after it.\n")
        elif line is None:
            keyboard.write(f"{_BOX_IS_LEFT if Frontend.current().in_kernel else ''}\n")
        elif prompt.kind == "debugger":
            self._last_line = line = line.strip() or self._last_line
            self._run_command(rank, line)
        elif prompt.kind == "nested":
            self._send_line([rank], line)
        else:
            self._pauses.answer(rank, line)

    def _introduce(self) -> None:
        if not self._has_explained and len(paused := self._paused()) > 1:
            self._has_explained = True
            keyboard.write(
                f"{name_ranks(paused).capitalize()} are {'at hand' if self._is_post_mortem else 'paused'}.\n"
            )
            self._show_help()

    def _show_help(self) -> None:
        keyboard.write(_HELP.format("leave" if self._is_post_mortem else "cancel the job"))

    def _paused(self) -> list[int]:
        return sorted(rank for rank, prompt in self._pauses.waiting.items() if prompt.kind == "debugger")

    def _show(self, prompt: Prompt, prefix: str = "") -> None:
        if self._shown.get(prompt.rank) is not prompt:
            self._shown[prompt.rank] = prompt
            keyboard.write("".join(f"{prefix}{line}\n" for line in commands.with_hint(prompt.printed).splitlines()))

    def _run_command(self, rank: int, typed: str) -> None:
        paused, for_all = self._paused(), commands.line_for_all(typed)
        line = for_all or typed
        if _QUIT.fullmatch(line):
            self._quit()
        elif _CONTINUE.fullmatch(line) or (self._is_post_mortem and _STEP.fullmatch(line)):
            self._continue()
        elif (chosen := commands.rank_chosen(line)) is not None:
            if chosen in self._pauses.waiting:
                self._rank = chosen
            else:
                keyboard.write(f"Rank {chosen} is not paused: only {name_ranks(self._pauses.waiting)}.\n")
        elif for_all:
            self._send_line(paused, line)
            for each in paused:
                if prompt := self._pauses.waiting.get(each):
                    self._show(prompt, f"[rank {each}] ")
        else:
            self._send_line([rank], line)
            if line in ("h", "help"):
                self._show_help()

    def _send_line(self, ranks: Collection[int], line: str) -> None:
        others, is_step = set(self._paused()) - set(ranks), _STEP.fullmatch(line)
        for rank in ranks:
            self._pauses.answer(rank, line)
        self._wait_for(ranks, (_TIME_TO_STEP if is_step else _TIME_TO_EVALUATE) if others else None)
        if others and (late := [each for each in ranks if self._is_running(each) and each not in self._pauses.waiting]):
            keyboard.write(
                f"{name_ranks(late).capitalize()} {'are' if late[1:] else 'is'} still in that "
                f"{'step' if is_step else 'line'}, and may be waiting for {name_ranks(others)}. If it has a "
                "collective, type it here too, and next time put `all` before it.\n"
            )

    def _continue(self) -> None:
        for rank in self._paused():
            self._pauses.answer(rank, "continue")

    def _quit(self) -> None:
        if self._is_post_mortem:
            self._continue()
        else:
            self._job.cancel()
            self._pauses.drop_all()

    def _is_running(self, rank: int) -> bool:
        state = self._job.record
        return not state.done and state.ranks[rank].phase in ("starting", "running")

    def _wait_for(self, ranks: Collection[int], seconds: float | None) -> None:
        deadline = time.monotonic() + seconds if seconds else None
        wait_until(lambda: all(each in self._pauses.waiting or not self._is_running(each) for each in ranks), deadline)


def wait_until(condition: Callable[[], object], deadline: float | None = None) -> None:
    """Wait for a condition. It polls, since an interrupt inside a lock's wait could leave that lock held."""
    pause = _SLICE / 16
    while not condition() and (deadline is None or time.monotonic() < deadline):
        kernel_hook.pump()
        time.sleep(pause := min(_SLICE, pause * 1.5))
