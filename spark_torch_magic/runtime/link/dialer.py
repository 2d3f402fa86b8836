"""A task's live link to the kernel. It dials again for as long as the task lives."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable

from ..protocol.orders import Door, Orders
from ..system import log
from . import seats, tcp
from .channel import Channel
from .tls import SecureLine

# As a packet, from a relay: nobody has polled it for too long.
CLIENT_GONE = b"gone"
_DIAL_SECONDS = 1.0
_LAST_DOOR_SECONDS = 1.5
_REDIAL_PAUSE = 0.5


class Dialer:
    """Takes the first door that answers, and carries a channel through it. `route` names the one taken."""

    def __init__(self, orders: Orders, node: int, channel: Channel, on_kernel_gone: Callable[[], None]) -> None:
        self.route = "none"
        self._orders = orders
        self._node = node
        self._channel = channel
        self._on_kernel_gone = on_kernel_gone
        self._carrier = tcp.Carrier(self)
        self._closed = threading.Event()
        self._token = secrets.token_bytes(8)
        for door in orders.doors:
            seconds = _LAST_DOOR_SECONDS if door is orders.doors[-1] else _DIAL_SECONDS
            try:
                connection = self._claim(door, seconds)
            except OSError as error:
                log.debug(f"no {door.route} route at {door.host}, port {door.port}: {error}")
                continue
            self.route = door.route
            threading.Thread(target=self._keep_up, args=(door, connection), name="link", daemon=True).start()
            break

    def _claim(self, door: Door, seconds: float) -> SecureLine:
        """A task's second attempt waits here: its success would kill the first, and its failures the stage."""
        taken = None
        while True:
            try:
                return tcp.dial(door.host, door.port, self._orders.keys, self._node, seconds, self._token)
            except seats.SeatTaken as refusal:
                if refusal.args == (seats.ABANDONED,):
                    raise
                taken = refusal
            except OSError as error:
                raise taken or error from None
            time.sleep(_REDIAL_PAUSE)

    def next_packet(self, wait: float) -> bytes | None:
        return self._channel.next_packet(wait)

    def receive(self, packet: bytes) -> None:
        if packet == CLIENT_GONE:
            self._on_kernel_gone()
        else:
            self._channel.receive(packet)

    def _keep_up(self, door: Door, connection: SecureLine | None) -> None:
        while True:
            if connection is not None:
                with contextlib.closing(connection):
                    self._carrier.carry(connection)
            if self._closed.wait(_REDIAL_PAUSE):
                return
            if connection is not None:
                log.debug("the live link broke; dialling again")
            try:
                connection = tcp.dial(
                    door.host, door.port, self._orders.keys, self._node, _LAST_DOOR_SECONDS, self._token
                )
            except OSError as error:
                connection = None
                # A cut link is silent. A refusal comes from the kernel's machine, where nobody listens now.
                if isinstance(error, ConnectionRefusedError) and door.route == "direct" and self._orders.watch_kernel:
                    self._on_kernel_gone()

    def close(self) -> None:
        self._closed.set()
        self._carrier.hang_up()
