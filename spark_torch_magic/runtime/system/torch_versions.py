"""What differs between the supported versions of torch, 2.2 and later."""

from __future__ import annotations

import re
from typing import Any

# DTensor became public in 2.5.
DTENSOR_MODULES = ("torch.distributed.tensor", "torch.distributed._tensor")
# torch, and what a first training step imports on top of it. Not every version has all of them.
FIRST_STEP_MODULES = ("torch", "torch._dynamo", "torch.profiler._cupti_monitor", "numpy.random")


def store_server_options(listener: int) -> dict[str, Any]:
    """The keywords with which `TCPStore` serves on a socket that is already bound."""
    import torch

    # libuv is the default server from 2.4 on, but takes such a socket only from 2.8. Clients can talk to either.
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    return {"master_listen_fd": listener, **({"use_libuv": False} if (2, 4) <= version < (2, 8) else {})}
