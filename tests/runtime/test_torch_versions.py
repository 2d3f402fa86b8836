"""What differs between the supported versions of torch."""

from unittest import mock

import pytest
import torch.distributed as dist

from spark_torch_magic.runtime.system.torch_versions import read_without_waiting
from spark_torch_magic.runtime.torch_internals import features


@pytest.mark.parametrize(("version", "is_safe"), [((2, 3), False), ((2, 5), True)])
def test_a_store_is_polled_with_compare_set_only_where_that_holds_the_gil(monkeypatch, version, is_safe):
    monkeypatch.setattr(features, "torch_version", lambda: version)
    store = mock.Mock(wraps=dist.HashStore())
    assert read_without_waiting(store, "key") == b""
    store.set("key", "value")
    assert read_without_waiting(store, "key") == b"value"
    assert store.compare_set.called == is_safe
