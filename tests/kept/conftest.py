import pytest
from helpers.kept import Kept


@pytest.fixture
def kept(local):
    yield from Kept(local).lend()


@pytest.fixture
def kept_anywhere(live_place):
    yield from Kept(live_place).lend()
