"""What shares memory or identity in the notebook shares it on a rank, and again when it has come back."""

import io
import random
import subprocess
import sys
import tempfile
import textwrap
import types

import numpy as np
import pandas as pd
import pytest
import torch

from spark_torch_magic.runtime.pickling import payload
from spark_torch_magic.runtime.system.pieced_files import map_file


def send(values, **context):
    """As to a rank."""
    with tempfile.TemporaryFile() as file:
        write(file, values, **context)
        return dict(payload.load_mapped(map_file([file.fileno()]), payload.Context()))


def bring_back(values):
    write(file := io.BytesIO(), values)
    return dict(payload.load(file, payload.Context()))


def write(file, values, **context):
    writer = payload.Writer(file, payload.Context(**context))
    for name, value in values.items():
        writer.add(name, value)
    writer.finish()
    file.flush()


def random_graph(seed):
    """Containers with shared and cyclic parts, over arrays and tensors that are views of a few buffers."""
    chance, leaves = random.Random(seed), []
    for _ in range(chance.randint(1, 3)):
        rows = chance.choice([4, 6, 40_000])  # The last is mapped.
        root = np.arange(rows * 6, dtype=chance.choice(["f8", "i8"])).reshape(rows, 6).copy()
        leaves.append(root if chance.random() < 0.5 else torch.from_numpy(root).clone())
    for _ in range(chance.randint(2, 8)):
        base = chance.choice(leaves)
        is_array = isinstance(base, np.ndarray)
        views = [
            lambda a: a[1:],
            lambda a: a[..., ::2],
            lambda a: a.swapaxes(0, -1),
            lambda a: a[:2],
            lambda a: a[..., -1:],
        ]
        if not is_array:
            views.append(lambda tensor: tensor.numpy())
        elif min(base.strides) > 0:
            views += [torch.from_numpy, lambda array: array[::-1]]
        if 0 not in (view := chance.choice(views)(base)).shape:
            leaves.append(view)
    holders = [chance.choice([list, dict, types.SimpleNamespace])() for _ in range(chance.randint(2, 6))]
    for number in range(chance.randint(5, 20)):
        holder, part = chance.choice(holders), chance.choice(chance.choice([leaves, leaves, holders]))
        part = (part,) if chance.random() < 0.2 else part
        holder.append(part) if isinstance(holder, list) else contents(holder).update({f"part{number}": part})
    return {f"name{number}": chance.choice(holders + leaves) for number in range(4)}


def contents(holder):
    return vars(holder) if isinstance(holder, types.SimpleNamespace) else holder


def fingerprint(values):
    """The graph's shape, and what a write through each leaf in turn does to all of them."""
    numbers, shape, leaves, pending = {}, [], [], [values]
    for item in pending:
        is_new = id(item) not in numbers
        shape.append((numbers.setdefault(id(item), len(numbers)), type(item)))
        if is_new and isinstance(item, np.ndarray | torch.Tensor):
            leaves.append(item)
        elif is_new:
            pending += item if isinstance(item, list | tuple) else contents(item).values()
    for number, leaf in enumerate(leaves):
        leaf += 1000**number % 7919
    return shape, [(np.asarray(leaf).dtype, leaf.shape, np.asarray(leaf).tobytes()) for leaf in leaves]


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_aliasing_survives_the_way_out_and_the_way_back(first_seed):
    for seed in range(first_seed, first_seed + 50):
        expected = fingerprint(random_graph(seed))
        assert fingerprint(send(random_graph(seed))) == expected, seed
        assert fingerprint(bring_back(send(random_graph(seed)))) == expected, seed


def test_views_that_share_nothing_do_not_bring_their_base():
    wide = np.arange(4_000_000.0).reshape(1000, -1)
    assert len(payload.dumps([wide[:, 0], wide[:, 1], wide[:2, 5:]], payload.Context())) < 100_000


def test_what_pandas_would_copy_before_a_write_is_not_shared():
    with pd.option_context("mode.copy_on_write", True):
        frame = pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([1, None]), "c": pd.to_datetime([1, 2])})
        arrived = send({"frame": frame, **{name: frame[name] for name in frame}})
        for name in frame:
            arrived[name].iloc[0] = arrived[name].iloc[1]
        pd.testing.assert_frame_equal(arrived["frame"], frame)


@pytest.mark.parametrize("shares_files", [True, False])
def test_what_maps_a_file_maps_it_on_arrival(tmp_path, shares_files):
    out = np.lib.format.open_memmap(tmp_path / "p.npy", "w+", "f4", (3, 2000))
    values = {"out": out[1:], "column": np.asarray(out)[:, 1], "tensor": torch.from_numpy(out[2])}
    arrived = send(values, shares_files=shares_files)
    arrived["out"][0, 0], arrived["column"][0], arrived["tensor"][5] = 1, 2, 3
    arrived["out"].flush()
    on_disk = np.load(tmp_path / "p.npy")
    assert (on_disk[1, 0], on_disk[0, 1], on_disk[2, 5], on_disk.sum()) == (1, 2, 3, 6)


def test_a_mapped_file_that_is_out_of_sight_comes_as_a_copy_that_cannot_be_written(tmp_path):
    out = np.memmap(path := tmp_path / "out", "f4", "w+", shape=4)
    out[:] = 7
    data, notices = payload.dumps(out, payload.Context()), []
    too_large = payload.dumps(np.memmap(tmp_path / "huge", "u1", "w+", shape=1 << 40), payload.Context(), 1 << 20)
    path.unlink(), (tmp_path / "huge").unlink()
    copy = payload.loads(data, payload.Context(notify=notices.append))
    assert (copy.tolist(), copy.flags.writeable) == ([7] * 4, False)
    assert "writes cannot reach the file" in notices[0]
    with pytest.raises(FileNotFoundError, match="shared file system"):
        payload.loads(too_large, payload.Context())


def test_sizes_are_judged_before_anything_is_copied():
    with pytest.raises(payload.TooLarge):
        payload.dumps(np.broadcast_to(np.ones(2), (1 << 45, 2)), payload.Context(), 1 << 20)


def test_the_collector_may_run_while_a_finished_writer_frees_what_it_pickled():
    """Another thread can start a collection whenever a finalizer runs."""
    program = """
        import gc
        from spark_torch_magic.runtime.pickling import payload

        class Temporary:
            def __reduce__(self): return list, ()
            def __del__(self): print(gc.collect() >= 0)

        class Value:
            def __reduce__(self): return tuple, ([Temporary() for _ in range(20)],)

        assert payload.loads(payload.dumps(Value(), payload.Context()), payload.Context()) == ([],) * 20
    """
    # Development mode overwrites freed memory, so a look at it crashes.
    ended = subprocess.run(
        [sys.executable, "-X", "dev", "-c", textwrap.dedent(program)], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (0, "True\n" * 20), ended.stderr
