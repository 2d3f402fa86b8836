"""A short cut of `make campaign`."""

import pytest

pytestmark = pytest.mark.long


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.repeat(2, 3)
def test_a_drawn_notebook_equals_its_reference(stage, seed, record_property):
    stage.play("local", seed, record_property)
