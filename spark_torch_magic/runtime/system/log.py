"""Our own log, for finding faults in this package. `SPARK_TORCH_MAGIC_LOG=debug` in the kernel turns it on.

The kernel writes it to the logger "spark_torch_magic". Every other process holds its latest lines until it has a
way to the kernel, and then sends them as `Logged` events. A fork inherits the lines that its parent was holding.
Never log the value of an environment variable, nor anything of a payload.
"""

from __future__ import annotations

import logging
import os
import re
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from types import TracebackType

from ..protocol.messages import Logged

VARIABLE = "SPARK_TORCH_MAGIC_LOG"
_SHORTEST_SECRET = 4  # Hiding every "1" would garble the text, and protect nothing.
_CREDENTIALS = re.compile(r"(?i)(?<=token=)[^;&\s]+|(?<=password=)[^;&\s]+|(?<=://)[^/\s@]+(?=@)")
_LONGEST_LINE = 2000

_role = "kernel"
_held: deque[Logged] = deque(maxlen=200)
_secrets: set[str] = set()


def is_on() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() == "debug"


def debug(text: str) -> None:
    _send(Logged(f"{_role} {os.getpid()} on {socket.gethostname()}", time.time(), text))


class ignoring:
    """Like `contextlib.suppress`, for errors that we can do without but would want to know of."""

    def __init__(self, *errors: type[BaseException], doing: str) -> None:
        self._errors = errors
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if is_expected := isinstance(error, self._errors):
            debug(f"ignored while {self._doing}: {describe(error)}")
        return is_expected


def describe(error: object) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # py4j asks the JVM for the message, and the JVM may be gone.
        return type(error).__name__


def hold(role: str) -> None:
    """Name this process, and keep its lines until `forward`."""
    global _role, _send
    _role, _send = role, _held.append


def forward(send: Callable[[Logged], object]) -> None:
    """Pass on the lines that are held, and all later ones."""
    global _send
    _send = send
    while _held:
        send(_held.popleft())


def forget_held() -> None:
    _held.clear()


def keep_secret(values: Iterable[str]) -> None:
    """Hide these wherever they turn up in the kernel's log, as in the message of an error."""
    if is_on():
        _secrets.update(values)


def hide(text: str, secrets: Iterable[str]) -> str:
    """Replace the secrets in a text, and the credentials in its URLs."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SECRET else text
    return _CREDENTIALS.sub("[hidden]", text)


def write(line: Logged) -> None:
    """Write any process's line to the kernel's logger, and so to standard error unless that has a handler."""
    if not is_on():
        return
    clock = time.strftime("%H:%M:%S", time.localtime(line.time)) + f"{line.time % 1:.3f}"[1:]
    text = f"{clock} [{line.process}] {hide(line.text, _secrets.copy())[:_LONGEST_LINE]}"
    logger = logging.getLogger("spark_torch_magic")
    if logger.handlers:
        logger.setLevel(logging.DEBUG)
        logger.debug("%s", text)
    else:
        sys.stderr.write(text + "\n")


_send: Callable[[Logged], object] = write
