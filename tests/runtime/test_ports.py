"""The ports that are chosen for TensorFlow's workers, seconds before they listen."""

import socket
from types import SimpleNamespace

import pytest

from spark_torch_magic.runtime.system.environment import free_ports


def test_a_port_stays_taken_except_for_a_server_that_asks_for_it():
    plan = SimpleNamespace(framework="tensorflow", world_size=2, ranks_of=lambda _: range(2))
    first, second = free_ports(plan, "127.0.0.1")
    for port in (first, second):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()  # With SO_REUSEADDR, as gRPC does.
