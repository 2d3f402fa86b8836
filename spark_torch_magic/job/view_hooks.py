"""What a `Job` asks of the view, which lies above this layer and so puts its functions here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

display: Callable[[Any], None] = print
# Where the kernel reads its socket only between cells: lets the panel hear the page while `wait()` blocks.
pump: Callable[[], None] | None = None
# Shows the prompt of a job that has paused, to a cell that waits for it.
attend: Callable[[Any], None] = lambda _: None  # noqa: E731
draw_profile: Callable[[Any], str | None] = lambda _: None  # noqa: E731
