"""What a rank asks of the kernel while it writes an `--out-table`."""

from __future__ import annotations

from dataclasses import dataclass

from .messages import Request


@dataclass(frozen=True)
class CheckTable(Request):
    """Asks whether this rank's columns fit the other ranks'. `size` is the bytes that it holds of a table with no URL.

    The reply's value is the problem or "", and the sum of all ranks' sizes.
    """

    subject = "Tables"

    name: str
    schema: bytes
    size: int
