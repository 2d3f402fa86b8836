import random
import threading

import numpy as np
import pytest
import torch
from helpers.support import wait_until

from spark_torch_magic.runtime.rank.uplink import current
from spark_torch_magic.settings import Settings


@pytest.fixture
def run(tmp_path):
    """Calls a function as one rank's task would, in a new process's random state, and leaves no thread behind."""

    def run(function, *arguments, folder="run", seed=0, **settings):
        policy = Settings(checkpoint_dir=str(tmp_path / folder), **settings).checkpoint_policy if folder else None
        current.task = current.RunningTask(checkpoints=policy)
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(seed)
        try:
            return function(*arguments)
        finally:
            task, current.task = current.task, current.RunningTask()
            task.end_loops()

    yield run
    wait_until(lambda: not {"checkpoint", "save requests"} & {each.name for each in threading.enumerate()}, 10)
