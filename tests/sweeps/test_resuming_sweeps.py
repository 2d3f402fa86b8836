"""A sweep's `--checkpoint-dir`, and sweeps that outlive their kernel."""

import json

import pytest
from helpers.detached import GATE, listed, open_gate, reach, restart, terminal
from helpers.kernels import Kernel
from helpers.places import Place

SWEEP = "%%torch_distribute --cpu --sweep space --minimize loss --job sweep"
NET = """
import torch
from torch import nn
from spark_torch_magic import *
class Net(nn.Linear):
    pass
def note(text): open(f"{HERE}/ran.pids", "a").write(f"{text} ")
"""
RAN = "sorted(open('ran.pids').read().split()), os.remove('ran.pids')"
QUICK = "note(x); model = Net(1, x); report(loss=abs(x - 2))"
SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
model = fully_shard(Net(2, 2), mesh=init_device_mesh("cpu", (world_size,)))
optimizer = torch.optim.Adam(model.parameters(), lr)
for step in resumable(range(4), model=model, optimizer=optimizer, every=1):
    if rank == 0: note(f"{lr}:{step}")
    if (lr, step) == stop_at: check_in(f"rank{rank}"); time.sleep(600)
    optimizer.zero_grad(); (loss := model(torch.rand(4, 2) + rank).square().mean()).backward(); optimizer.step()
    report(step=step, loss=loss)
"""


@pytest.mark.long
def test_after_a_kill_a_rerun_skips_finished_trials_and_resumes_the_others(tmp_path):
    cell = f"{SWEEP} -n 2 --seed 0 --out model --checkpoint-dir {{}}{{}}"
    earlier = f"{GATE}{NET}space = {{'lr': [0.1, 0.01, 0.02]}}\n"
    with Kernel(tmp_path) as kernel:
        kernel.run(f"{earlier}stop_at = 0.01, 3\ndef check_in(name): gate(name)")
        kernel.start(cell.format("run", SHARDED))
        for rank in range(2):
            reach(kernel, f"rank{rank}")
        kernel.until(lambda: any(tmp_path.glob("run/trial-0001/*/checkpoint.json")))
        restart(kernel, kill=True)
        kernel.assert_no_job_is_left()
        (tmp_path / "ran.pids").unlink()
        kernel.run(f"{earlier}stop_at = None")
        reply = kernel.run(cell.format("run", SHARDED))
        ran = kernel.value(RAN)[0]
        assert ("1 of 3 trials had finished" in reply.text, "0.01:3" in ran, "0.01:0" in ran) == (True, True, False)
        assert [each for each in ran if each.startswith("0.1:")] == []
        kernel.run("resumed, table = model, sweep.table()")
        kernel.run(cell.format("plain", SHARDED))
        assert kernel.value("list(table.loss) == list(sweep.table().loss), sweep.best_params") == (True, {"lr": 0.1})
        assert kernel.value("type(resumed) is Net, torch.equal(resumed.weight, model.weight)") == (True, True)


@pytest.mark.parametrize("where", ["folder", pytest.param("url", marks=pytest.mark.long)])
def test_a_rerun_runs_only_what_is_new_or_failed_and_binds_the_stored_best(request, tmp_path, where):
    if where == "url":
        s3 = request.getfixturevalue("s3")
        folder, kernel = f"{s3.new_bucket()}/run", Kernel(tmp_path, s3.env)
        request.addfinalizer(kernel.close)
        Place("local", kernel).reset()
    else:
        folder, kernel = tmp_path / "run", request.getfixturevalue("kernel")
    line = f"{SWEEP} -n 1 --checkpoint-dir {folder} --out model"
    kernel.run(f"{NET}space = {{'x': [3, 2, 1]}}")
    kernel.run(f"{line}\n{QUICK}; assert x != 1")
    kernel.run(f"first = model; {RAN}\nspace = {{'x': [1, 2, 4]}}\ndef another(): pass")
    reply = kernel.run(f"{line}\nanother(); {QUICK}")  # The classes now have other places in the payload.
    assert ("leaves out 1 of the trials" in reply.text, kernel.value(RAN)[0]) == (True, ["1", "4"])
    assert kernel.value("sweep.table().x.to_dict()") == {1: 2, 2: 1, 3: 4}
    assert (
        kernel.value("type(model) is Net, model is not first, torch.equal(model.weight, first.weight)") == (True,) * 3
    )
    assert kernel.value("sweep.best.result()['model'] is model, sweep.best.metrics[0]['loss']") == (True, 0)
    if where == "folder":
        assert [each.parent.name for each in folder.glob("*/best")] == ["trial-0001"]


@pytest.mark.parametrize("change", ["class", "names", "files"])
def test_the_best_trial_runs_again_if_its_stored_results_will_not_do(kernel, tmp_path, change):
    line = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path} --out model"
    kernel.run(f"{NET}space = {{'x': [1, 2]}}")
    kernel.run(f"{line}\n{QUICK}")
    kernel.run(f"{RAN}; del model\n" + "class Net(nn.Linear): scale = 2" * (change == "class"))
    if change == "files":
        (tmp_path / "trial-0001/best/result-0.bin").unlink()
    reply = kernel.run(f"{line}{',x' * (change == 'names')}\n{QUICK}")
    assert ("it runs again" in reply.text, kernel.value(RAN)[0]) == (True, ["2"])
    assert kernel.value("type(model) is Net, model.out_features, len(sweep.table())") == (True, 2, 2)


def test_a_best_trial_that_fails_when_run_again_costs_nothing_that_is_stored(kernel, tmp_path):
    line = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path} --out model"
    kernel.run(f"{NET}space = {{'x': [1, 2, 3]}}")
    kernel.run(f"{line}\n{QUICK}")
    kernel.run(f"{RAN}; first = model")
    assert "run again" in kernel.fail(f"{line},more\n{QUICK}; more = 1 / 0", "RankError").message
    kernel.run(f"{line}\n{QUICK}")
    assert kernel.value(f"{RAN}, torch.equal(model.weight, first.weight)") == (["2"], None, True)


def test_objects_are_matched_by_their_contents_and_not_by_their_place(kernel, tmp_path):
    define = """
class Config:
    def __init__(self, value): self.value = value
    def __call__(self): return self.value
def constant(value): return lambda: value
"""
    cell = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path}\nnote(float(get())); report(loss=get())"
    kernel.run(f"{NET}{define}space = {{'get': [Config(torch.ones(1)), constant(2), lambda: 3, Config(4)]}}")
    kernel.run(cell)
    values = "Config(torch.zeros(1)), constant(5), lambda: 6, Config(torch.ones(1)), lambda: 3, constant(2)"
    kernel.run(f"{RAN}{define}space = {{'get': [{values}]}}")
    kernel.run(cell)
    assert kernel.value(RAN)[0] == ["0.0", "5.0", "6.0"]
    assert kernel.value("[float(row.get() - row.loss) for row in sweep.table().itertuples()]") == [0] * 6


@pytest.mark.parametrize("loop", ["range(2)", "resumable(range(2), every=1)"])
def test_a_failed_runs_metric_is_not_a_later_runs_score(kernel, tmp_path, loop):
    line = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path}"
    kernel.run("space = {'x': [1]}; name, failing = 'loss', 1")
    cell = f"{line}\nfor step in {loop}:\n    report(**{{name: x}}); assert step != failing"
    kernel.fail(cell, "RankError")
    kernel.run("name, failing = 'other', None")
    assert "never reported" in kernel.fail(cell, "DistributeError").message


def test_a_trial_that_failed_after_its_loop_keeps_its_score(kernel, tmp_path):
    cell = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path}\nfor _ in resumable(range(2)): report(loss=x)\nreport(y=1 / y)"
    kernel.run("space, y = {'x': [7]}, 0")
    kernel.fail(cell, "RankError")
    kernel.run("y = 1")
    assert "succeeded, loss 7" in kernel.run(cell).text


OWN_LOOP = "for step in range(load_checkpoint() or 0, 3):\n    save_checkpoint(step + 1)"


@pytest.mark.parametrize("loop", ["for step in resumable(range(3), every=1):", OWN_LOOP], ids=["resumable", "own"])
def test_a_trial_that_resumes_after_its_last_report_runs_again_and_that_run_resumes_too(local, tmp_path, loop):
    kernel, line = local.kernel, f"{SWEEP} -n 1 --checkpoint-dir {tmp_path}"
    cell = f"{line}\n{loop}\n    assert step != failing; note(step); report(**{{name: x + step}})"
    kernel.run(f"{NET}space, name, failing = {{'x': [1]}}, 'other', None")
    kernel.fail(cell, "DistributeError")  # As after a kill, the checkpoint has got further than any stored score.
    kernel.run("name, failing = 'loss', 1")
    assert "Trial 0 resumed and then never reported `loss`" in kernel.fail(cell, "RankError").text
    kernel.run("failing = None; os.remove('ran.pids')")
    assert "succeeded, loss 3" in kernel.run(cell).text
    assert "0" not in kernel.value(RAN)[0]


def test_a_folder_in_use_or_of_another_goal_or_format_is_refused(local, tmp_path):
    kernel, line = local.kernel, f"{SWEEP} -n 1 --checkpoint-dir {tmp_path}"
    kernel.run("space = {'x': [1]}")
    kernel.run(f"{line} --background\ncheck_in('running'); time.sleep(600 * x)")
    local.pids("running")
    assert "another running job" in kernel.fail(f"{line}\nprint(x)", "LaunchError").message
    kernel.run("sweep.cancel(); sweep.wait()")
    other_goal = line.replace("--minimize", "--maximize")
    assert "a sweep with --minimize loss" in kernel.fail(f"{other_goal}\nprint(x)", "LaunchError").message
    stored = json.loads((file := tmp_path / "trial-0000/trial.json").read_text())
    file.write_text(json.dumps(stored | {"format": 2}))
    assert "Upgrade" in kernel.fail(f"{line}\nprint(x)", "LaunchError").message


@pytest.mark.slow
def test_a_sampled_sweep_goes_on_with_new_values_and_tells_the_study_each_trial_once(kernel, tmp_path):
    line = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path} --seed 1 --in pair --trials"
    kernel.run("import optuna; space = {'x': optuna.distributions.FloatDistribution(0, 1)}")
    kernel.run("space['pair'] = optuna.distributions.CategoricalDistribution([(1, 2), abs])")
    kernel.run(f"{line} 2\nreport(loss=x)")
    kernel.run("first = list(sweep.table().x); study = optuna.create_study()")
    kernel.run(f"{line} 3\nreport(loss=x)")
    key = json.loads((tmp_path / "trial-0000/trial.json").read_text())["key"]
    kernel.run(f"study.ask().set_user_attr('spark_torch_magic.trial', {key!r})  # As a kill would leave it.")
    for trials in (4, 5):
        kernel.run(f"{line} {trials} --study study\nreport(loss=x)")
    values = kernel.value("list(sweep.table().x)")
    assert (values[:2], len(set(values))) == (kernel.value("first"), 5)
    assert kernel.value("[each.value for each in study.trials[1:]], study.trials[0].state.name") == (values, "FAIL")


def test_a_low_trials_drops_no_finished_trial_and_keeps_the_best_of_them(kernel, tmp_path):
    cell = f"{SWEEP} -n 1 --checkpoint-dir {tmp_path} --out kept {{}}\nkept = x; report(loss=-x)"
    kernel.run("space = {'x': [0.1, 0.2, 0.3]}")
    kernel.run(cell.format(""))
    kernel.run("import optuna; space = {'x': optuna.distributions.FloatDistribution(0, 1)}; del kept")
    assert "For new trials, pass --trials above 3" in kernel.run(cell.format("--trials 2")).text
    assert kernel.value("kept, list(sweep.table().x), '3 of 3' in repr(sweep)") == (0.3, [0.1, 0.2, 0.3], True)


@pytest.mark.long
def test_a_detached_sweep_outlives_its_kernel(tmp_path):
    earlier = f"{GATE}{NET}space = {{'x': [3, 2, 9, 1]}}"
    line = f"{SWEEP} -n 1 --parallel 1 --detach --name night --out model --checkpoint-dir run --study study"
    study = "import optuna; pruner = optuna.pruners.ThresholdPruner(upper=5)\n"
    study += "study = optuna.create_study(study_name='s', storage='sqlite:///s.db', pruner=pruner, load_if_exists=True)"
    with Kernel(tmp_path) as kernel:
        kernel.run(f"{earlier}\n{study}")
        kernel.start(f"{line}\nprint('with', x)\nif x == 2: gate('a')\n{QUICK}\nif x == 9: time.sleep(600)")
        reach(kernel, "a")
        assert "Still running: `night`" in restart(kernel, kill=True)
        kernel.run(f"{earlier}\nsweep = %torch_attach night")
        assert kernel.value("list(sweep.table().status), sweep.best_params") == (["succeeded", "running"], {"x": 3})
        open_gate(kernel, "a")
        kernel.run(f"sweep.result(); first = model\n{study}")
        assert kernel.value("list(sweep.table().status)") == ["succeeded", "succeeded", "pruned", "succeeded"]
        assert kernel.value("type(model) is Net, model.out_features, sweep.best.logs(0), study.best_params") == (
            (True, 2, "with 2\n", {"x": 2})
        )
        assert "[trial 2] x=9: pruned" in terminal(kernel, "logs", "night")
        assert ("trial" in terminal(kernel, "list"), listed(kernel, "night")["results_waiting"]) == (False, False)

        kernel.run("space['x'].append(4); study = optuna.create_study(storage='sqlite:///s.db')\ndef another(): pass")
        kernel.run(f"{line} --background\nanother(); {QUICK}; gate('b')")
        reach(kernel, "b")
        assert "cancelled" in terminal(kernel, "cancel", "night")
        kernel.run("sweep.wait()")
        assert kernel.value("model is first, torch.equal(sweep.best.result()['model'].weight, first.weight)") == (
            (True, True)
        )
        kernel.assert_no_job_is_left()
