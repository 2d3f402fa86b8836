"""Sweeps that Optuna samples and prunes."""

import pytest
from helpers.support import assert_gone

pytestmark = pytest.mark.slow
SWEEP = "%%torch_distribute --cpu --sweep space --minimize loss --job sweep"
OPTUNA = "import optuna; from optuna.distributions import *"


@pytest.mark.parametrize("reporters", ["True", "rank == 0"])
def test_a_trial_that_falls_behind_is_pruned_on_all_ranks(local, reporters):
    kernel = local.kernel
    kernel.run("space = {'level': [1, 2, 3, 9, 0]}")
    reply = kernel.run(f"""
        {SWEEP} -n 2 --prune --out level
        check_in(f"trial{{level}}-{{rank}}"); dist.barrier()
        for step in range(3):
            if {reporters}: report(step=step, loss=level if level or step else 99)  # The best starts badly.
            time.sleep(0.3 * (level == 0))
        if level == 9: time.sleep(600)
    """)
    assert_gone(local.pids("trial9-0", "trial9-1"))
    assert "[trial 3] level=9: pruned at step 2, loss 9" in reply.text
    assert kernel.value("level, sweep.table().status[3], sweep.jobs[3].status == 'pruned'") == (0, "pruned", True)
    assert "pruned" in kernel.fail("sweep.jobs[3].result()", "TrialPruned").message


def test_a_study_samples_and_gets_the_mean_over_ranks(kernel):
    kernel.run(f"""
        {OPTUNA}
        space = {{"x": FloatDistribution(0, 1), "kind": [min, max]}}
        make = lambda: optuna.create_study(sampler=optuna.samplers.RandomSampler(3), pruner=optuna.pruners.NopPruner())
        study, twin = make(), make()
        study.enqueue_trial({{"x": 0.5, "kind": "max"}})
    """)
    kernel.run(f"""
        {SWEEP} -n 2 --study study --trials 3
        time.sleep(0.2 * rank)
        for step in (0, 5): report(step=step, loss=kind(x, 2) + step + rank)
    """)
    kernel.run("expected = [twin.ask(study.trials[0].distributions).params for _ in range(2)]")
    assert kernel.value("[each.params for each in study.trials[1:]] == expected")
    assert kernel.value("study.trials[0].intermediate_values, study.trials[0].value") == ({0: 2.5, 5: 7.5}, 7.5)
    assert kernel.value("[each.value for each in study.trials] == list(sweep.table().loss)")
    assert kernel.value("sweep.best_params['x'] == study.best_params['x'], callable(sweep.best_params['kind'])") == (
        (True, True)
    )


def test_a_studys_own_pruner_is_used_and_many_steps_are_thinned_alike(kernel):
    kernel.run(f"""
        {OPTUNA}
        study, space = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=5)), {{"level": [1, 9, 2]}}
    """)
    kernel.run(f"""
        {SWEEP} -n 1 --study study
        for step in range(20_000): report(step=step, loss=level)
        if level == 9: time.sleep(600)
    """)
    assert kernel.value("[(each.params['level'], each.state.name) for each in study.trials]") == (
        [(1, "COMPLETE"), (9, "PRUNED"), (2, "COMPLETE")]
    )
    first, _, last = kernel.value("[list(each.intermediate_values) for each in study.trials]")
    assert (first == last, first[:128] == list(range(128)), len(first) < 700) == (True, True, True)


def test_a_sampler_that_runs_out_ends_the_sweep(kernel):
    kernel.run(f"{OPTUNA}\nstudy = optuna.create_study(sampler=optuna.samplers.GridSampler({{'x': [1, 2]}}))")
    kernel.run("space = {'x': IntDistribution(1, 2)}")
    kernel.run(f"{SWEEP} -n 1 --parallel 1 --study study --trials 9\nreport(loss=x)")
    assert kernel.value("sorted(sweep.table().x), study.best_value") == ([1, 2], 1)


def test_a_study_that_fails_lets_running_trials_end_and_keeps_the_best(kernel):
    kernel.run(f"""
        {OPTUNA}
        class Tired(optuna.samplers.RandomSampler):
            def sample_independent(self, study, trial, *rest):
                if trial.number: check_in("failed"); raise OSError("the database is down")
                return 4
        study, space = optuna.create_study(sampler=Tired()), {{"x": IntDistribution(1, 9)}}
    """)
    cell = "while not os.path.exists(f'{HERE}/failed.pids'): time.sleep(0.01)\nreport(loss=x)"
    reply = kernel.fail(f"{SWEEP} -n 1 --parallel 2 --study study --trials 5 --out x\n{cell}", "DistributeError")
    assert "the database is down" in reply.message
    assert kernel.value("sweep.best.result(), 'x' in globals()") == ({"x": 4}, False)


def test_a_grid_needs_no_optuna(fresh_kernel):
    fresh_kernel.run("import sys; sys.modules['optuna'] = None\n%load_ext spark_torch_magic\nspace = {'x': [2, 1]}")
    cell = "from spark_torch_magic import report; report(loss=x)"
    assert "Best: trial 1" in fresh_kernel.run(f"{SWEEP} -n 1 --cold --backend none\n{cell}").text
    assert "%pip install optuna" in fresh_kernel.fail(f"{SWEEP} --prune\n{cell}", "LaunchError").message
