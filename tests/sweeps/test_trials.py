"""Sweeps on real ranks: what each trial sees, which one is kept, and what a failure costs."""

import re

import pytest
from helpers.support import assert_gone
from helpers.trackers import MLFLOW

SWEEP = "%%torch_distribute --cpu --sweep space --minimize loss --job sweep"
STATUSES = "list(sweep.table().status)"
TRAIN = """
model = Net(width)
wrapped, optimizer = DDP(model), torch.optim.SGD(model.parameters(), lr)
for step in range(3):
    optimizer.zero_grad(); (loss := penalty(wrapped(X[rank::world_size]))).backward(); optimizer.step()
    report(step=step, loss=loss)
"""


def test_each_trial_equals_a_single_job_with_its_values_and_the_best_is_bound(place):
    kernel = place.kernel
    kernel.run("""
        class Net(nn.Sequential):
            def __init__(self, width): super().__init__(nn.Linear(2, width), nn.Linear(width, 1))
        def penalty(output): return (output - goal).square().mean()
        X, goal, lr = torch.arange(8.0).view(4, 2) / 8, 100, "the notebook's"
        space = [{"lr": 0.01, "width": 2, "goal": 1}, {"lr": 0.2, "width": 3, "goal": 2}]
    """)
    reply = kernel.run(f"{SWEEP} -n 2 --seed 1 --out model{TRAIN}")
    assert re.search(r"\[trial 1\] lr=0.2, width=3, goal=2: succeeded, loss \d", reply.text)
    assert kernel.value("sweep.best_params == space[1], type(model) is Net, lr, goal") == (
        (True, True, "the notebook's", 100)
    )
    kernel.run("best = model; globals().update(sweep.best_params)")
    kernel.run(f"%%torch_distribute --cpu -n 2 --seed 1 --out model --gather loss{TRAIN}")
    assert kernel.value("all(map(torch.equal, best.parameters(), model.parameters()))")
    assert kernel.value("sweep.table().loss[1].item()") == pytest.approx(kernel.value("sum(loss).item() / 2"))


def test_variables_are_pickled_once_and_trials_share_nothing(kernel):
    kernel.run("""
        class Counted(list):
            times = 0
            def __reduce__(self):
                Counted.times += 1
                return list, ([*self],)
        def double(x): return 2 * x + offset
        seen, offset, sizes = Counted(), 1, [4, 4]
        space = {"change": [double, abs, lambda x: 0, lambda x: 7], "layers": [sizes]}
    """)
    kernel.run(f"""
        {SWEEP} -n 1 --background --parallel 1
        while not os.path.exists(f"{{HERE}}/go.pids"): time.sleep(0.01)
        seen.append(1); layers.append(1)
        report(loss=change(-3), seen=len(seen), size=len(layers), pid=os.getpid())
    """)
    kernel.run("seen.append(5); offset = 50; sizes.append(4); check_in('go'); sweep.result(); table = sweep.table()")
    assert kernel.value("list(table.loss), {*table.seen}, {*table['size']}, len({*table.pid}), Counted.times") == (
        ([-5, 3, 0, 7], {1}, {3}, 4, 1)
    )
    assert kernel.value("sweep.best_params['change'] is double, table.layers[0] is sizes") == (True, True)


def test_a_function_gets_keywords_and_only_the_best_large_result_is_held(kernel):
    kernel.run("""
        def train(size, scale=1):
            report(score=-abs(size - 200_000))
            return torch.ones(size) * scale
        space = [{"size": 100_000}, {"size": 200_000, "scale": 2}, {"size": 3, "scale": 5}]
        sweep = TorchDistributor(1, use_gpu=False).sweep(train, space, maximize="score")
        order = [job.id for job in sweep.as_completed()]
    """)
    assert kernel.value("isinstance(sweep, Sweep), sorted(order) == [job.id for job in sweep.jobs]") == (True, True)
    assert kernel.value("sweep.best is sweep.jobs[1], sweep.best.result().sum().item()") == (True, 400_000)
    assert kernel.value("sweep.result() is sweep.best.result(), sweep.jobs[2].result().tolist()") == (True, [5] * 3)
    assert "only those of its best" in kernel.fail("sweep.jobs[0].result()", "DistributeError").message
    assert kernel.value("[point['trial'] for point in sweep.metrics]") == [0, 1, 2]
    last, *_ = kernel.run("%torch_jobs").text.splitlines()[::-1]
    assert re.search(r"succeeded .* train\(\) +score 0", last)
    assert kernel.value("get_ipython().run_line_magic('torch_job', '') is sweep")


@pytest.mark.parametrize(("options", "most"), [("-n 1", 2), ("-n 2", 1), ("-n 1 --parallel 3", 3)])
def test_as_many_run_at_once_as_fit_the_cores(kernel, options, most):
    kernel.run("from unittest import mock; space = {'number': range(3)}")
    kernel.run("(cores := mock.patch('spark_torch_magic.runtime.system.devices.usable_cores', lambda: 2)).start()")
    try:
        kernel.run(f"""
            {SWEEP} {options} --background
            check_in(f"trial{{number}}-{{rank}}")
            while not os.path.exists(f"{{HERE}}/go.pids"): time.sleep(0.01)
            report(loss=torch.get_num_threads())
        """)
    finally:
        kernel.run("cores.stop()")
    kernel.run(f"while not os.path.exists('trial{most - 1}-0.pids'): time.sleep(0.01)")
    started = kernel.value("len(sweep.jobs)")
    kernel.run("check_in('go'); sweep.result()")
    assert (started, kernel.value("list(sweep.table().loss)")) == (most, [1, 1, 1])


def test_an_error_a_nan_and_a_kill_each_cost_one_trial(kernel):
    kernel.run("space = {'fate': ['<b>raise', 'nan', 'kill', 'quiet', 'fine']}")
    reply = kernel.run(f"""
        {SWEEP} -n 2 --parallel 2 --out fate
        if fate == "<b>raise" and rank: raise MemoryError("<i>too large")
        if fate == "kill": os.kill(os.getpid(), signal.SIGKILL)
        if fate != "quiet": report(loss=float("nan") if fate == "nan" and rank else 1)
    """)
    assert kernel.value(f"fate, {STATUSES}") == ("fine", ["failed"] * 4 + ["succeeded"])
    errors = kernel.value("list(sweep.table().error)")
    assert errors[0] == f"MemoryError: <i>too large (at Cell In[{reply.count}], line 2)"
    assert ["NaN" in errors[1], "SIGKILL" in errors[2], "never reported" in errors[3]] == [True] * 3
    html = reply.displays[-1]["text/html"]
    assert ("&lt;i&gt;too large" in html, "<i>too" in html, "<b>raise" in html) == (True, False, False)
    assert "too large" in kernel.fail("sweep.jobs[0].result()", "RankError").message


def test_trials_that_all_fail_alike_stop_the_sweep_with_that_error(kernel):
    kernel.run("space = {'lr': range(1, 51)}")
    reply = kernel.fail(f"{SWEEP} -n 1 --parallel 1\nhalf = lr / 2\n{{}}[lr]", "RankError")
    assert f"Cell In[{reply.count}], line 3" in reply.traceback
    assert "3 trials failed alike, so 47 were not run" in reply.traceback
    assert kernel.value("type(sys.last_value.__cause__) is KeyError, sweep.best") == (True, None)
    kernel.converse(reply := kernel.start("%debug", in_browser=True), "p half * 2 == lr", "q")
    assert "True" in reply.text


def test_one_bad_value_at_the_start_of_a_grid_does_not_stop_it(kernel):
    kernel.run("space = {'scale': [0, 1], 'lr': range(4)}")
    kernel.run(f"{SWEEP} -n 1 --parallel 3\nreport(loss=lr / scale)")
    assert kernel.value(STATUSES) == ["failed"] * 4 + ["succeeded"] * 4


def test_a_metric_that_no_trial_reports_is_an_error_that_lists_the_others(kernel):
    kernel.run("space = {'lr': range(20)}")
    reply = kernel.fail(f"{SWEEP} -n 1 --parallel 1\nreport(val_loss=lr, acc=1)", "DistributeError")
    assert "`loss` was never reported, only `val_loss`, `acc`" in reply.message
    assert kernel.value("len(sweep.jobs)") == 3


@pytest.mark.parametrize(
    ("space", "options", "body", "why"),
    [
        ("{'lr': [1], 'widht': [2]}", "", "print(lr, width)", "`widht`, which neither.*Did you mean `width`"),
        ("{'lr': [1]}", "--out lr", "pass", "`lr`, which neither"),
        ("{'lr': [1]}", "", "lr = 0.1\nprint(lr)", "sets `lr` before it reads it"),
        ("{'rank': [1]}", "", "print(rank)", "Each rank has its own `rank`"),
        ("{'lr': [1]}", "--on big", "print(lr)", "fresh ranks"),
        ("{'lr': [1]}", "-n 1:2", "print(lr)", "Give -n one number"),
        ("{'lr': [1]}", "--study nope", "print(lr)", "--study nope: the notebook has no such name"),
        ("{'lr': range(300)}", "-n 1 --parallel 300", "print(lr)", "lower --parallel"),
        ("{'lr': [(each for each in ())]}", "", "print(lr)", "Cannot send `the search space`"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(kernel, space, options, body, why):
    kernel.run(f"space = {space}")
    assert re.search(why, kernel.fail(f"{SWEEP} {options}\n{body}", "LaunchError").message)
    assert not kernel.value("'sweep' in globals()")


def test_a_model_that_would_read_a_swept_global_in_the_notebook_draws_a_notice(kernel):
    kernel.run("""
        def scaled(x): return x * scale
        class Net(nn.Linear):
            def __init__(self): super().__init__(1, width)
            def forward(self, x): return scaled(x)
        space = {"scale": [2], "width": [3]}
    """)
    for names, expected in (("model", ["scale"]), ("model,scale", [])):
        said = kernel.run(f"{SWEEP} --dry-run --out {names}\nmodel = Net()").text
        assert re.findall(r"will read the notebook's `(\w+)`", said) == expected


def test_a_dry_run_lists_the_trials(kernel):
    kernel.run("space = {'lr': [0.1, 0.2], 'depth': range(6)}; lr = 5")
    plan = kernel.run(f"{SWEEP} --dry-run --parallel 2 --in depth\nprint(lr)").text
    assert "Sweep: 12 trials, 2 at once\n  lr=0.1, depth=0\n  lr=0.1, depth=1\n" in plan
    assert ("and 2 more" in plan, "To send: nothing" in plan) == (True, True)


@pytest.mark.parametrize("how", ["interrupt", "timeout", "keep"])
def test_stopping_ends_every_trial_and_keeps_the_best_so_far(local, how):
    kernel = local.kernel
    kernel.run("space = {'number': range(9)}")
    options = {"timeout": "--timeout 5", "keep": "--background"}.get(how, "")
    reply = kernel.start(f"""
        {SWEEP} -n 1 --parallel 2 --out kept --grace 0.2 {options}
        report(loss=-number); kept = number
        if number > 1: resist(f"trial{{number}}")
    """)
    pids = local.pids("trial2", "trial3")
    if how == "interrupt":
        kernel.interrupt()
    assert kernel.finish(reply).error == {"interrupt": "JobCancelled", "timeout": "JobTimeout", "keep": ""}[how]
    kernel.run("sweep.finish(); sweep.wait()")
    assert_gone(pids)
    assert kernel.value(STATUSES) == ["succeeded"] * 2 + ["cancelled"] * 2
    assert kernel.value("globals().get('kept'), sweep.best.result()") == (1 if how == "keep" else None, {"kept": 1})


def test_a_trial_restarts_and_can_be_cancelled_by_itself(local):
    local.kernel.run("space = {'number': range(3)}")
    local.kernel.run(f"""
        {SWEEP} -n 1 --restarts 1 --background
        if number == 1: check_in("slow"); time.sleep(600)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        report(loss=number)
    """)
    local.pids("slow")
    local.kernel.run("%torch_cancel {sweep.jobs[1].id}\nsweep.result()")
    assert local.kernel.value(STATUSES) == ["succeeded", "cancelled", "succeeded"]


@pytest.mark.long
@pytest.mark.repeat("spark-cluster")
def test_the_query_runs_once_for_all_trials(spark_place):
    kernel = spark_place.kernel
    kernel.run("""
        from pyspark.sql.functions import udf
        note = udf(lambda number, path=f"{HERE}/rows.pids": open(path, "a").write("x") * number, "long")
        rows, space = spark.range(0, 10, 1, 2).select(note("id").alias("x")), {"scale": [2, 1, 3]}
    """)
    for where in ("-n 1", "-n 2 --local"):
        kernel.run(
            f"{SWEEP} --data rows {where}\nreport(loss=scale * sum(rows.to_arrow()['x'].to_pylist()) * world_size)"
        )
        assert kernel.value("list(sweep.table().loss)") == [90, 45, 135]
        assert kernel.value("len(open('rows.pids').read()), os.remove('rows.pids')") == (10, None)


@pytest.mark.long
def test_on_spark_trials_fill_the_slots_and_no_more(spark_place):
    spark_place.kernel.run("space = {'number': range(6)}")
    spark_place.kernel.run(f"{SWEEP} -n 1 --background\ncheck_in(f'trial{{number}}'); time.sleep(600)")
    spark_place.pids("trial0", "trial1")
    spark_place.kernel.run("while len(sweep.jobs) < 3: time.sleep(0.01)")
    assert spark_place.kernel.value("len(sweep.jobs)") < 6
    spark_place.kernel.run("sweep.cancel(); sweep.wait()")
    assert set(spark_place.kernel.value(STATUSES)) == {"cancelled"}


@pytest.mark.long
def test_an_open_mlflow_run_gets_a_nested_run_for_each_trial(kernel):
    kernel.run(f"{MLFLOW}\nspace = {{'lr': [2, 0], 'kind': [abs]}}")
    try:
        kernel.run(f"{SWEEP} -n 2 --in kind\nreport(step=0, loss=lr + rank); mlflow.log_param('kind', 1 / lr)")
        kernel.run("""
            found = client.search_runs(run.info.experiment_id, f"tags.mlflow.parentRunId = '{run.info.run_id}'")
            runs = {each.info.run_name: (each.info.status, each.data.params, each.data.metrics) for each in found}
        """)
        assert kernel.value("runs['trial 0']") == ("FINISHED", {"lr": "2", "kind": "0.5"}, {"loss": 2.5})
        assert kernel.value("runs['trial 1'][:2], len(runs)") == (("FAILED", {"lr": "0", "kind": "abs"}), 2)
        assert kernel.value("stored().data.metrics, stored().info.status") == ({}, "RUNNING")
    finally:
        kernel.run("mlflow.end_run(); mlflow.set_tracking_uri(None)")
