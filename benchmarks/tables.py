"""`ParquetData` beside pyarrow and Ray Data, from a slow store, at ten times the rows, and on a sorted table."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import main, show, take_turns, target, with_ray
from launch import MAGIC, reruns, warmed

from spark_torch_magic import ParquetData

HERE, MIB = Path(__file__).parent, 1 << 20
FILE_ROWS, WIDTH, BATCH_SIZE = 125_000, 64, 256
SEEDS = itertools.count()
RAY = f"""
import ray, sys, time
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[2], log_to_driver=False)
table = ray.data.read_parquet(sys.argv[1])
for _ in range(2):  # The first epoch starts its workers.
    start = time.perf_counter()
    batches = table.iter_torch_batches(batch_size={BATCH_SIZE}, local_shuffle_buffer_size=100_000)
    rate = sum(len(batch["x"]) for batch in batches) / (time.perf_counter() - start)
ray.shutdown()
print(rate)
"""


def as_arrays(matrix):
    return pa.ListArray.from_arrays(np.arange(0, matrix.size + 1, matrix.shape[1], dtype="i4"), matrix.ravel())


def write(folder, files, rows=FILE_ROWS, width=WIDTH, as_scalars=False):
    """Files of one row group each, as Spark writes them. They are links to one file, which spares the disk."""
    folder.mkdir(parents=True)
    matrix = np.random.default_rng(0).random((rows, width), dtype="f4")
    columns = {f"c{at}": matrix[:, at].copy() for at in range(width)} if as_scalars else {"x": as_arrays(matrix)}
    pq.write_table(pa.table(columns), folder / "0.parquet", use_dictionary=False)  # Spark drops it for such numbers.
    for number in range(1, files):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")
    return folder


def rate(count_rows):
    start = time.perf_counter()
    return count_rows() / (time.perf_counter() - start)


def our_rate(table, shuffle=True, **options):
    return rate(
        lambda: sum(len(batch["x"]) for batch in table.loader(BATCH_SIZE, None, shuffle, next(SEEDS), **options))
    )


def bare_read(files):
    """The least that gives shuffled tensors: pyarrow on one thread, and a shuffle within each file."""
    count = 0
    for file in files.iterdir():
        column = pq.ParquetFile(file).read(use_threads=False)["x"].combine_chunks()
        rows, order = column.flatten().to_numpy().reshape(-1, WIDTH), np.random.permutation(len(column))
        batches = (rows.take(order[at : at + BATCH_SIZE], axis=0) for at in range(0, len(rows), BATCH_SIZE))
        count += sum(len(torch.from_numpy(batch)) for batch in batches)
    return count


def local(stack, folder, rounds):
    files = write(folder / "t", 16)
    table = ParquetData(files)
    samples = take_turns(
        rounds,
        ours=lambda: [our_rate(table) for _ in range(3)],
        read_table=lambda: [rate(lambda: len(pq.read_table(files))) for _ in range(3)],
        bare=lambda: [rate(lambda: bare_read(files)) for _ in range(3)],
        ray=lambda: with_ray(RAY, files, folder),
    )
    median = show(f"{len(table):,} rows of {WIDTH} floats; read_table neither shuffles nor batches", samples, "rows/s")
    target("times Ray Data", median["ours"] / median["ray"], at_least=8)
    target("of a bare shuffled read", median["ours"] / median["bare"], at_least=0.8)
    target("of read_table on all cores", median["ours"] / median["read_table"], at_least=0.8)


def slow_store(stack, folder, rounds):
    write(folder / "bucket/t", 64)
    keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_EC2_METADATA_DISABLED": "true"}
    tables = {}
    for delay in (0, 0.05):
        command = [sys.executable, HERE / "slow_s3.py", folder, str(delay)]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        stack.callback(server.kill)
        with mock.patch.dict(os.environ, keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{int(server.stdout.readline())}"):
            tables[delay] = ParquetData("s3://bucket/t")
            next(iter(tables[delay].loader(1)))  # It keeps this connection.
    for shuffle in (True, False):
        samples = take_turns(
            rounds, prompt=lambda s=shuffle: our_rate(tables[0], s), delayed=lambda s=shuffle: our_rate(tables[0.05], s)
        )
        median = show(f"{len(tables[0]):,} rows from S3 on loopback, {shuffle=}", samples, "rows/s")
        target("with 50 ms for each request, of that with none", median["delayed"] / median["prompt"], at_least=0.8)


def first_batch_and_memory(files):
    """In a new process: the seconds to make a ParquetData and then to a batch, and an epoch's peak in MiB."""
    torch.set_num_threads(1)
    next(iter(ParquetData(files.parent / "tiny").loader(1)))  # For the imports.
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    table, made = ParquetData(files), time.perf_counter()
    next(batches := iter(table.loader(BATCH_SIZE, shuffle=True)))
    seconds = made - start, time.perf_counter() - made
    return *seconds, (max(process.memory_info().rss for at, _ in enumerate(batches) if at % 50 == 0) - before) / MIB


def ten_times(stack, folder, rounds):
    write(folder / "tiny", 1, rows=1)
    pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1))
    for files in (8, 32):
        sizes = {f"{count} files": write(folder / f"{files}-{count}", count) for count in (files, 10 * files)}
        runs = take_turns(
            rounds, **{name: lambda at=at: pool.apply(first_batch_and_memory, [at]) for name, at in sizes.items()}
        )
        for at, title in enumerate(["Making the ParquetData", "The first batch", "A rank's extra memory"]):
            samples = {name: [run[at] for run in each] for name, each in runs.items()}
            small, large = show(title, samples, ["s", "s", "MiB"][at]).values()
            if at:
                target("at ten times the rows", large / small, at_most=[None, 1.5, 1.2][at])


def rerun(stack, folder, rounds):
    kernel = warmed(stack, folder)
    kernel.run(f"from spark_torch_magic import ParquetData; table = ParquetData({str(write(folder / 't', 8))!r})")
    cell = f"{MAGIC}\nnext(iter(table.loader({BATCH_SIZE}, shuffle=True)))"
    reruns(kernel, cell, 5)
    samples = take_turns(rounds, empty=lambda: reruns(kernel, f"{MAGIC}\npass"), batch=lambda: reruns(kernel, cell))
    median = show("A rerun on 2 ranks that takes a shuffled batch of 1,000,000 rows", samples)
    target("times an empty one", median["batch"] / median["empty"], at_most=2)


def wide(stack, folder, rounds):
    array, scalars = (ParquetData(write(folder / str(each), 8, 25_000, 1000, each)) for each in (False, True))
    stacked = {"x": [f"c{at}" for at in range(1000)]}
    samples = take_turns(rounds, array=lambda: our_rate(array), scalars=lambda: our_rate(scalars, stack=stacked))
    median = show("A shuffled epoch of 1,000 values a row", samples, "rows/s")
    target("times the time of one array column", median["array"] / median["scalars"], at_most=2)


def accuracy(batches, classes, test, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 128), torch.nn.ReLU(), torch.nn.Linear(128, classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
        optimizer.step()
    return 100 * (model(test["x"]).argmax(1) == test["label"]).float().mean().item()


def sorted_labels(stack, folder, rounds):
    """One epoch on 4,000,000 points from overlapping clouds, which is too many to be shuffled as a whole."""
    for classes in (10, 100, 1000):
        centres = 0.4 * torch.randn(classes, WIDTH, generator=torch.manual_seed(0))
        train, test = (
            {"x": centres[label] + torch.randn(len(label), WIDTH), "label": label}
            for label in (torch.arange(rows) * classes // rows for rows in (4_000_000, 50_000))
        )
        columns = pa.table({"x": as_arrays(train["x"].numpy()), "label": train["label"].numpy()})
        loaders = {}
        for groups in (8, 256):
            pq.write_table(
                columns, folder / str(groups), row_group_size=-(-len(columns) // groups), use_dictionary=False
            )
            loaders[f"{groups} row groups"] = ParquetData(folder / str(groups)).loader(BATCH_SIZE, shuffle=True)
        loaders["unshuffled"] = ParquetData(folder / "8").loader(BATCH_SIZE)
        samples = {
            name: [accuracy(each, classes, test, seed) for seed in range(rounds)] for name, each in loaders.items()
        }
        samples["a full shuffle in memory"] = [
            accuracy(({name: train[name][rows] for name in train} for rows in order), classes, test, seed)
            for seed in range(rounds)
            for order in [torch.randperm(len(columns)).split(BATCH_SIZE)]
        ]
        show(f"Accuracy from a table that is sorted by its {classes} labels", samples, "%")


if __name__ == "__main__":
    torch.set_num_threads(1)  # As on a rank.
    main(__doc__, [local, slow_store, ten_times, rerun, wide, sorted_labels])
