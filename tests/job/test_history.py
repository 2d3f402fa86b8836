"""`%torch_job`, labels, and what the kernel keeps of ended jobs."""

import argparse
import functools
import re

import numpy as np
import pytest
from helpers.support import wait_until

from spark_torch_magic.cell.call_label import describe_call

FLOOD = "%%torch_distribute -n 1 {}\nfor number in range(5000): print(f'line {{number}}', '.' * 100)"


def newest(kernel):
    return kernel.value("get_ipython().run_line_magic('torch_job', '').id")


def follow_hint(kernel, text):
    """Run the code in a hint, and return what is in the file that it names."""
    assert "".join(kernel.run(code).text for code in re.findall(r"`([^`]+)`", text)) == ""
    return kernel.value(f"open({re.search(r'.job[0-9]+.log.', text)[0]}).read()")


def test_the_hint_under_a_tail_works_as_pasted(kernel):
    (record,) = (
        data for data in kernel.finish(kernel.start(FLOOD.format(""), True)).displays if "stm-record" in str(data)
    )
    assert re.search(r"last \d+ of 5,000 lines", record["text/html"])
    kernel.run("%%torch_distribute -n 1\nprint('a later job')")
    printed = follow_hint(kernel, record["text/plain"])
    assert len(re.findall(r"(?m)^\[rank 0\] line \d+", printed)) == 5000
    assert "a later job" not in printed


def test_a_hint_works_where_only_the_classes_were_imported(fresh_kernel):
    fresh_kernel.run("from spark_torch_magic import TorchDistributor")
    said = fresh_kernel.run("TorchDistributor(1, use_gpu=False, cold=True).run(print, 'x' * 30_000)").text
    assert "x" * 30_000 in follow_hint(fresh_kernel, said)


def test_an_ended_job_keeps_its_logs_metrics_and_error_but_not_its_results(kernel):
    kernel.run("%%torch_distribute -n 1 --out model\nmodel = nn.Linear(1, 1); print('kept'); report(loss=2)")
    kernel.run("import gc, weakref; ref = weakref.ref(model); del model; gc.collect()\njob = %torch_job")
    assert kernel.value(
        "ref() is None, isinstance(job, Job), job.logs(0), job.metrics[0]['loss'], str(job.wait())"
    ) == ((True, True, "kept\n", 2, "succeeded"))
    assert "--job NAME" in kernel.fail("job.result()", "DistributeError").message

    kernel.fail("%%torch_distribute -n 1\ndef helper(): raise KeyError('lost')\nhelper()", "RankError")
    kernel.fail("1 / 0", "ZeroDivisionError")
    kernel.run("gc.collect()\njob = %torch_job")
    assert kernel.value("job.cancel(), job.stacks()") == (None, {0: "failed"})
    for _ in range(2):
        assert "in helper" in kernel.fail("job.result()", "RankError").traceback
        assert "in helper" in kernel.run("job").displays[0]["text/html"]


def test_an_ended_job_and_its_results_go_without_waiting_for_the_collector(kernel):
    kernel.run("import gc, weakref; gc.disable()")
    try:
        kernel.run("%%torch_distribute --job job --out big\nbig = torch.ones(3)")
        kernel.run("left = [weakref.ref(job), weakref.ref(big)]; del job, big")
        wait_until(lambda: kernel.value("[each() is None for each in left]") == [True, True], 10)
    finally:
        kernel.run("gc.enable()")


@pytest.mark.long
def test_the_oldest_logs_go_first_and_their_lines_stay_in_the_list(kernel):
    kernel.run("%config TorchDistribute.max_history_bytes = 1_200_000")
    try:
        kernel.run("%%torch_distribute -n 1\nprint('small')")
        for name in ("oldest", "older", "newest"):
            kernel.run(FLOOD.format(f"--name {name}") + "\nreport(loss=0.25)")
    finally:
        kernel.run("%config TorchDistribute.max_history_bytes = 1 << 30")
    # A job stays in memory, and so in reach, until its folder is written. These may all have ended within one round.
    kernel.run("sys.modules['spark_torch_magic.job.storage.home'].poller.flush(60)")
    last = newest(kernel)
    assert "max_history_bytes" in kernel.finish(kernel.start(f"%torch_job {last - 2}")).stderr
    for number, lines in ((last - 3, 1), (last - 1, 5000), (last, 5000)):
        kernel.run(f"job = %torch_job {number}")
        assert kernel.value("job.logs().count('\\n')") == lines
    assert re.search(r"succeeded .* oldest +loss 0.25", kernel.run("%torch_jobs").text)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("%torch_job 99999", "no job 99999"),
        ("%torch_job first", "%torch_job ID"),
        ("%torch_jobs 1 x", "'x' is neither"),
        ("%torch_jobs 1-999999999", "At most 24"),
    ],
)
def test_a_wrong_id_is_explained(kernel, line, why):
    assert why in kernel.finish(kernel.start(line)).stderr


def test_a_sweep_is_labelled_listed_and_compared(kernel):
    kernel.run("""
        def train(rows, lr): report(loss=lr * 2)
        for lr in (0.1, 0.01):
            TorchDistributor(1, use_gpu=False).run(train, torch.ones(3), lr=lr)
        TorchDistributor(1, use_gpu=False, name="the\\nbaseline").run(train, None, 1)
    """)
    assert [re.split("  +", line)[-2:] for line in kernel.run("%torch_jobs").text.splitlines()[-3:]] == [
        ["train(lr=0.1, …)", "loss 0.2"],
        ["train(lr=0.01, …)", "loss 0.02"],
        ["the baseline", "loss 2"],
    ]
    last = newest(kernel)
    (shown,) = kernel.run(f"%torch_jobs {last - 2}-{last - 1}, {last}  # All three.").displays
    kernel.run(f"jobs = [get_ipython().run_line_magic('torch_job', f'#{{{last} - n}}') for n in (2, 1, 0)]")
    assert kernel.run("%torch_jobs {jobs}").displays == [shown]
    assert (shown["text/html"].count("<img"), shown["text/html"].count('class="stm-legend"')) == (1, 3)


def train(epochs=0, hf_token="", **more):
    pass


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "label"),
    [
        (train, (np.int64(3),), {"lr": np.float32(0.1), "sizes": (8, 4)}, "train(3, lr=0.1, sizes=[8, 4])"),
        (train, (1, "hunter2"), {"api_key": "k", "tokenizer": "bert"}, "train(1, tokenizer='bert', …)"),
        (train, (argparse.Namespace(lr=1e-5, password="p"),), {"config": {"n": None}}, "train(lr=1e-05, n=None, …)"),
        (functools.partial(train, 1, lr=2), (), {"text": "x" * 100, "n": 10**5000}, "train(1, lr=2, …)"),
    ],
    ids=range(4),
)
def test_a_label_has_the_short_arguments_and_no_secret(function, args, kwargs, label):
    assert describe_call(function, args, kwargs) == label
