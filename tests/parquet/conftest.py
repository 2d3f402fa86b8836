import gc

import pytest
from helpers.tables import wait_for_readers


@pytest.fixture(autouse=True)
def leaves_no_reader():
    yield
    gc.collect(1)  # A caught error's traceback may hold a pass.
    wait_for_readers()
