"""A distributed cell does what a plain cell would, or says why not. `frameworks/` runs the notebooks that need them."""

from pathlib import Path

import pytest
from helpers.differential import assert_same_or_told, read_notebooks

ARRAYS = Path(__file__).with_name("numpy_and_pandas.ipy")
NOTEBOOKS = [
    *read_notebooks(*sorted(set(ARRAYS.parent.glob("*.ipy")) - {ARRAYS}), a_training_loop=pytest.mark.also_in("cold")),
    # Arrays reach Spark's ranks as tensors do.
    *(
        pytest.param(*each.values, id=each.id, marks=pytest.mark.repeat("spark-cluster"))
        for each in read_notebooks(ARRAYS)
    ),
]
PLACES = [
    pytest.param("local", marks=pytest.mark.slow),
    pytest.param("cold", marks=pytest.mark.slow),
    pytest.param("spark-cluster", marks=pytest.mark.spark),
]


@pytest.mark.parametrize("_any_place", PLACES, indirect=True)
@pytest.mark.parametrize("notebook", NOTEBOOKS)
@pytest.mark.long("spark-cluster")
def test_a_notebook(_any_place, notebook, tmp_path):
    assert_same_or_told(_any_place, notebook, tmp_path)
    _any_place.assert_idle()


def test_there_are_enough():
    assert len(NOTEBOOKS) >= 40
