"""Lays out a resumed DDP model's gradient buckets as they were, so that its sums are rounded in the same way.

DDP orders its buckets by its first backward pass. With three ranks or more, a gradient's place in its bucket decides
the order in which the ranks' values are added, so the first step after a resume would differ in its last bits.
"""

from __future__ import annotations

import functools
from typing import Any

from ...torch_internals import ddp, features
from ..groups import wrappers


class GradientOrder:
    """Records the order in which a model's parameters get their first gradients."""

    def __init__(self, model: Any) -> None:
        self.names: list[str] = []
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._hooks = {
            name: each.register_post_accumulate_grad_hook(functools.partial(self._note, name))
            for name, each in self._parameters.items()
        }

    def _note(self, name: str, _: Any) -> None:
        if name not in self.names:
            self.names.append(name)

    def stop(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def replay(self, names: list[str]) -> None:
        """Have each DDP model that these parameters cover lay out its buckets in their order."""
        for model in wrappers.ddp_models() if names and features.DDP_BUCKETS.is_on else ():
            own = {id(each) for each in model.parameters() if each.requires_grad}
            order = [each for name in names if id(each := self._parameters.get(name)) in own]
            if len(order) == len(own):
                ddp.replay_first_backward(model, order)
        self.stop()
        self.names = list(names)
