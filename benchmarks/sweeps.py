"""Sweeps beside Ray Tune, at ten times the trials, and with pruning."""

import statistics
import textwrap

import psutil
from harness import main, show, take_turns, target, timed, with_ray
from launch import MAGIC, STEP, warmed

# isort: split
from helpers.kernels import Kernel

MIB = 1 << 20
SWEEP = f"{MAGIC} --sweep space --minimize loss --job sweep"
REPORTS = "from spark_torch_magic import report\nreport(loss=lr)\n"
PLAIN_STEP = STEP.replace("torch.nn.parallel.DistributedDataParallel", "")
RAY = """
import ray, sys, time
from ray import tune
folder = sys.argv[1]
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, log_to_driver=False, num_cpus={cpus})
{trial}
def fit(trials):
    start = time.perf_counter()
    results = tune.Tuner(
        trial,
        param_space={{"lr": tune.grid_search(list(range(trials)))}},
        tune_config=tune.TuneConfig(reuse_actors={reuses}, max_concurrent_trials={at_once}),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    assert len(results) == trials and not results.errors, results.errors
    return trials / (time.perf_counter() - start)
rate = fit(int(sys.argv[2]))
ray.shutdown()
print(rate)
"""
RAY_ALONE = f"""
def trial(config):
{textwrap.indent(PLAIN_STEP, "    ")}
    tune.report({{"loss": config["lr"]}})
"""
RAY_TRAINER = f"""
import ray.train.torch
def loop(config):
{textwrap.indent(STEP, "    ")}
    ray.train.report({{"loss": config["lr"]}})
def trial(config):
    run = ray.train.RunConfig(name=f"trial-{{time.time_ns()}}", storage_path=folder)
    scale = ray.train.ScalingConfig(num_workers=2)
    ray.train.torch.TorchTrainer(loop, train_loop_config=config, scaling_config=scale, run_config=run).fit()
    tune.report({{"loss": config["lr"]}})
"""
DIGITS = """
import optuna, torch
from optuna.distributions import FloatDistribution, IntDistribution
from sklearn.datasets import load_digits
from spark_torch_magic import report
X, y = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(X), generator=torch.manual_seed(0))
X, y = X[order].float() / 16, y[order]
ranges = {"lr": FloatDistribution(1e-4, 1, log=True), "width": IntDistribution(8, 256, log=True)}
"""
TRAIN = """
model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
for epoch in range(60):
    for rows in torch.randperm(1200).split(16):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimizer.step()
    report(step=epoch, accuracy=100 * (model(X[1200:]).argmax(1) == y[1200:]).float().mean(), epochs=epoch + 1)
"""


def our_rate(kernel, ranks, trials, body):
    kernel.run(f"space = {{'lr': range({trials})}}")
    seconds = timed(kernel, f"{SWEEP} -n {ranks}\n{body}{REPORTS}")
    assert kernel.value("[str(job.status) for job in sweep.jobs]") == ["succeeded"] * trials
    return trials / seconds


def two_ranks(stack, folder, rounds):
    kernel = warmed(stack, folder)
    our_rate(kernel, 2, 3, STEP)
    # Ray needs a third core on paper, for the process that drives the trainer.
    program = RAY.format(trial=RAY_TRAINER, cpus=3, reuses=False, at_once=1)
    samples = take_turns(rounds, ours=lambda: our_rate(kernel, 2, 30, STEP), ray=lambda: with_ray(program, folder, 3))
    median = show("2-rank trials of one step", samples, "trials/s")
    target("times Ray Tune over TorchTrainer", median["ours"] / median["ray"], at_least=100)


def one_rank(stack, folder, rounds):
    kernel = warmed(stack, folder)
    our_rate(kernel, 1, 4, PLAIN_STEP)
    program = RAY.format(trial=RAY_ALONE, cpus=2, reuses=True, at_once=2)
    for trials in (40, 400):
        samples = take_turns(
            rounds,
            ours=lambda count=trials: our_rate(kernel, 1, count, PLAIN_STEP),
            ray=lambda count=trials: with_ray(program, folder, count),
        )
        median = show(f"{trials} 1-rank trials of one step, ours each in a fresh process", samples, "trials/s")
        target("times Ray Tune with reuse_actors", median["ours"] / median["ray"], at_least=2)


def ten_times(stack, folder, rounds):
    def measure(trials):
        with Kernel(folder) as kernel:
            kernel.run("space = {'lr': range(4)}")
            cell = f"{SWEEP} -n 1\n{PLAIN_STEP}{REPORTS}"
            kernel.run(cell)
            kernel.run(f"space = {{'lr': range({trials})}}")
            return timed(kernel, cell) / trials, psutil.Process(kernel.pid).memory_info().rss / MIB

    runs = take_turns(rounds, **{f"{count} trials": lambda count=count: measure(count) for count in (100, 1000)})
    for at, (title, unit, most) in enumerate([("A trial's share of the time", "s", 1.1), ("The kernel", "MiB", 1.5)]):
        small, large = show(title, {name: [run[at] for run in each] for name, each in runs.items()}, unit).values()
        target("at ten times the trials", large / small, at_most=most)


def pruning(stack, folder, rounds):
    kernel = warmed(stack, folder)
    kernel.run(DIGITS)
    epochs, accuracy = {"all": [], "pruned": []}, {"all": [], "pruned": []}
    for seed in range(rounds):
        for name, flag in (("all", ""), ("pruned", "--prune")):
            kernel.run(
                f"{MAGIC} -n 1 --sweep ranges --trials 30 --maximize accuracy --job sweep --seed {seed} {flag}{TRAIN}"
            )
            epochs[name].append(kernel.value("float(sweep.table().epochs.sum())"))
            accuracy[name].append(kernel.value("sweep.best.metrics[-1]['accuracy']"))
    median = show("30 trials on digits, of up to 60 epochs", epochs, "epochs")
    target("of the steps without pruning", median["pruned"] / median["all"], at_most=0.5)
    show("The best trial's accuracy", accuracy, "%")
    losses = [full - pruned for full, pruned in zip(*accuracy.values(), strict=True)]
    target("points lost to pruning", statistics.median(losses), at_most=1)


if __name__ == "__main__":
    main(__doc__, [two_ranks, one_rank, ten_times, pruning])
