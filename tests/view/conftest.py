import importlib.util

import pytest
from helpers.browser import CHROMIUM, jupyterlab
from helpers.support import require


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    require(CHROMIUM and importlib.util.find_spec("playwright"), "Chromium or Playwright is not installed")
    with jupyterlab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def expect(lab):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect
