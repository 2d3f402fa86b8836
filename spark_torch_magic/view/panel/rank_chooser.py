"""The controls for choosing which ranks get a card, in a job with too many ranks to show them all."""

from __future__ import annotations

from typing import Any

from ...job.record.job_record import JobRecord
from ...job.record.ranges import consecutive_runs
from .. import formatting
from ..html import markup
from ..html.theme import AMBER, STATES, sheet
from .widgets import WidgetKit


class RankChooser:
    """A text box for ranges of ranks, and a chip for each rank. The chips are one widget, coloured by a style sheet."""

    def __init__(self, kit: WidgetKit, state: JobRecord, token: str) -> None:
        self.chosen = markup.default_ranks(state)
        self.has_chosen = False
        self.refusal = ""
        self._kit = kit
        self._state = state
        self._scope = f".stm.stm.stm-live-{token} .stm-chips .jupyter-button"
        self.colours = kit.make("HTML")
        self.entry = self._make_entry()
        self.chips = self._make_chips()

    def draw(self, with_cards: list[int]) -> None:
        rules = []
        for phase, (_, mark) in STATES.items():
            if chips := self._selector([rank.rank for rank in self._state.all_ranks if rank.phase == phase]):
                rules.append(f"{chips} {{background:{markup.chip_tint(phase)}}} {chips}::before {{content:'{mark} '}}")
        rules.append(f"{self._selector(with_cards)} {{box-shadow:inset 0 0 0 1.5px currentColor; font-weight:bold}}")
        self._kit.set(self.colours, value=sheet(" ".join(rules)))
        self._kit.set(self.chips, tooltips=tuple(map(markup.chip_tip, self._state.all_ranks)))

    def _selector(self, numbers: list[int]) -> str:
        """Return a CSS selector for these ranks' chips, or "" if there are none."""
        ends = consecutive_runs(numbers)
        places = ",".join(f":nth-child(n+{first + 1}):nth-child(-n+{last + 1})" for first, last in ends)
        return places and f"{self._scope}:is({places})"

    def _make_entry(self) -> Any:
        return self._kit.single_use(
            self._on_entry,
            "value",
            "Text",
            "stm-entry",
            value=formatting.ranges(self.chosen) if self.has_chosen else "",
            placeholder="e.g. 0-3, 7",
            description="Show ranks",
            tooltip=f"Up to {markup.ALL_CARDS_UP_TO}, such as 0-3, 17. Then press Enter.",
            continuous_update=False,
        )

    def _make_chips(self) -> Any:
        labels = [str(rank.rank) for rank in self._state.all_ranks]
        tips = tuple(map(markup.chip_tip, self._state.all_ranks))
        return self._kit.single_use(
            self._on_chip, "index", "ToggleButtons", "stm-chips", options=labels, value=None, tooltips=tips
        )

    def _on_entry(self, text: object) -> None:
        last = len(self._state.all_ranks) - 1
        try:
            numbers = sorted(formatting.parse_ranges(str(text), markup.ALL_CARDS_UP_TO))
            if numbers[-1] > last:
                raise ValueError(f"There is no rank {numbers[-1]}.")
            self.has_chosen = True
            self._choose(numbers)
        except ValueError as error:
            self._choose(self.chosen)
            advice = f"Give up to {markup.ALL_CARDS_UP_TO} ranks from 0 to {last}, such as 0-3, {last}."
            self.refusal = markup.note(f"Show ranks: {error} {advice}", AMBER)

    def _on_chip(self, number: int) -> None:
        """Show the clicked rank's card first, nearest to the chips."""
        if number in range(len(self._state.all_ranks)):
            self.has_chosen = True
            self._choose(list(dict.fromkeys([number, *self.chosen]))[: markup.ALL_CARDS_UP_TO])
        self.renew_chips()

    def renew_chips(self) -> None:
        self._kit.discard([self.chips])
        self.chips = self._make_chips()

    def _choose(self, numbers: list[int]) -> None:
        self.chosen, self.refusal = numbers, ""
        self._kit.discard([self.entry])
        self.entry = self._make_entry()
