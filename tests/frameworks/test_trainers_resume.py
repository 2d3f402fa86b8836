"""Lightning's and Transformers' own checkpoints reach --checkpoint-dir, and restarts and reruns resume from them."""

import json
import textwrap

import pytest
from helpers.hosts import with_small_disks
from helpers.kept import Kept
from helpers.places import SPARK_SLACK, Place
from helpers.standalone import cluster
from helpers.support import runtime_processes, wait_until

# An epoch has 4 steps, and a run 5 epochs. The first epoch's evaluation is the best, so its checkpoint is the oldest.
# Each `fit` has a new folder, as on a fresh disk. Rank 1 is killed at the step `die`. `steps` counts those taken.
SETUP = """
    def attempt():
        return int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def ingredients(die, dropout, width):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, width), nn.Dropout(dropout), nn.Linear(width, 1))
        rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(16, 2)]
        steps = []
        def on_step(step):
            if step == die and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            steps.append(step)
        dist.broadcast_object_list(folder := [f"{DISK}/{os.urandom(4).hex()}"])
        return net, rows, steps, on_step, folder[0]

    def flat(tensors):
        whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
        return [value for each in whole for value in each.flatten().tolist()]

    def lightning(die=None, dropout=0, lr=0.01, epochs=5, saver={}, patience=9, start=None, fsdp=False, **more):
        import lightning as L
        from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
        net, rows, steps, on_step, folder = ingredients(die, dropout, 4)
        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net
                self.save_hyperparameters({"lr": lr, "object": nn.ReLU})
            def configure_model(self):
                if fsdp:
                    from torch.distributed.fsdp import fully_shard
                    fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
            def training_step(self, batch):
                on_step(self.global_step)
                return (self.net(batch["x"]) - batch["labels"]).square().mean()
            def validation_step(self, batch):
                self.log("eval_score", float(self.global_step))
            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), lr)
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]
        best = ModelCheckpoint(**{"dirpath": folder, "monitor": "eval_score", **saver})
        latest = [] if saver else [ModelCheckpoint(folder, filename="latest", save_last=True)]
        if fsdp:
            more["strategy"] = L.pytorch.strategies.ModelParallelStrategy(2, 1)
        trainer = L.Trainer(
            max_epochs=epochs, callbacks=[best, *latest, EarlyStopping("eval_score", patience=patience)],
            logger=False, enable_progress_bar=False, enable_model_summary=False, **more,
        )
        loader = torch.utils.data.DataLoader(rows, 2, shuffle=True)
        resuming = dict(ckpt_path=start, weights_only=False) if start else {}
        trainer.fit(model := Lit(), loader, torch.utils.data.DataLoader(rows, 8), **resuming)
        result = {"steps": len(steps), "weights": flat(model.parameters()), "path": best.best_model_path}
        if dist.get_rank() == 0 and os.path.isfile(best.best_model_path):
            result["best"] = flat(torch.load(best.best_model_path, weights_only=False)["state_dict"].values())
        return result

    def transformers(die=None, dropout=0.2, width=3, lr=0.01, start=None, stop=None, model=None, **more):
        from transformers import Trainer, TrainerCallback, TrainingArguments
        net, rows, steps, on_step, folder = ingredients(die, dropout, width)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = net
            def forward(self, x, labels):
                return {"loss": (self.net(x) - labels).square().mean(), "logits": x}
        last = []
        class Watch(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                on_step(state.global_step)
            def on_step_end(self, args, state, control, model, **_):
                last[:] = flat(model.parameters())
                control.should_training_stop |= state.global_step == stop
        options = dict(
            output_dir=folder, per_device_train_batch_size=2, num_train_epochs=5, learning_rate=lr, report_to=[],
            eval_strategy="steps", eval_steps=3, save_steps=3, save_total_limit=1, disable_tqdm=True,
            metric_for_best_model="score", greater_is_better=False,
        )
        trainer = Trainer(
            model or Net(), TrainingArguments(**options | more), train_dataset=rows, eval_dataset=rows,
            callbacks=[Watch()], compute_metrics=lambda _: {"score": trainer.state.global_step},
        )
        trainer.train(start)
        return {"steps": len(steps), "weights": flat(trainer.model.parameters()), "last": last, "model": trainer.model}
"""
AFRESH = "Use a new --checkpoint-dir to start afresh."


class Trainers:
    """Runs cells that have one checkpoint folder, `saved`."""

    def __init__(self, place, folder, disk):
        self.kernel, self.folder = place.kernel, folder
        self.kernel.run(f"DISK = {str(disk)!r}\n{textwrap.dedent(SETUP)}")

    def cell(self, body, options=""):
        line = f"%%torch_distribute -n 2 --job job --grace 0.1 --checkpoint-dir {self.folder} {options}"
        return f"{line}\n{textwrap.dedent(body)}"

    def run(self, body, options=""):
        """Returns each rank's `got`, a list of results."""
        cleaned = "\ngot = [{name: each[name] for name in each if name != 'model'} for each in got]"
        self.kernel.run(self.cell(textwrap.dedent(body) + cleaned, f"--gather got {options}"))
        return self.kernel.value("got")

    def fail(self, body, options=""):
        reply = self.kernel.fail(self.cell(body, options), "RankError")
        return reply.message + reply.traceback

    def notices(self, start=""):
        return [each for each in self.kernel.value("job.notices") if each.startswith(start)]

    def manifests(self, series):
        found = [json.loads(file.read_text()) for file in sorted(self.folder.glob("*/checkpoint.json"))]
        return [each for each in found if each["series"] == series]

    def steps(self, series):
        return [each["step"] for each in self.manifests(series)]


@pytest.fixture
def trainers(local, tmp_path):
    return Trainers(local, tmp_path / "saved", tmp_path)


@pytest.fixture
def two_hosts(tmp_path):
    """Spark's workers, each on a host with a disk of its own where the notebook has its folder."""
    (folder := tmp_path / "notebook").mkdir()
    with cluster(tmp_path, folder, 2, with_small_disks(folder, megabytes=2048), lambda _: folder) as (
        kernel,
        _,
        workers,
    ):
        for place in Place("two hosts", kernel).lend():
            yield Trainers(place, folder / "saved", folder / "disk")
        for worker in workers:
            wait_until(lambda marker=worker.marker: not runtime_processes(marker), SPARK_SLACK)


@pytest.mark.spark
@pytest.mark.namespaces
@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.repeat(True)
def test_on_two_hosts_each_library_resumes_after_a_kill_and_ends_as_if_undisturbed(two_hosts, fsdp):
    # Each attempt takes long, so CI's case has one kill, before which Lightning ends an epoch short.
    first = "die=None if attempt() else 18, fsdp=True" if fsdp else "epochs=5 if attempt() else 4"
    cell = f"""
        got = [lightning({first})]
        got += [transformers(die=17 if attempt() == {int(fsdp)} else None, load_best_model_at_end=True)]
        got += [lightning(fsdp={fsdp}), transformers(load_best_model_at_end=True)]
    """
    ranks = two_hosts.run(cell, f"--restarts {1 + fsdp}")
    for lit, trainer, whole_lit, whole_trainer in ranks:
        assert [each["steps"] for each in (lit, trainer, whole_lit, whole_trainer)] == [0 if fsdp else 4, 5, 20, 20]
        assert (lit["weights"], lit.get("best")) == (whole_lit["weights"], whole_lit.get("best"))
        assert trainer["last"] == whole_trainer["last"] != trainer["weights"]
        assert trainer["weights"] == whole_trainer["weights"] == ranks[0][3]["weights"]
    assert len(two_hosts.notices("Resuming from")) == 2 + fsdp
    assert (two_hosts.steps("lightning 0"), two_hosts.steps("transformers 0")) == ([4, 12, 16, 20], [3, 15, 18, 20])
    lit, trainer = (two_hosts.manifests(series)[-1] for series in ("lightning 0", "transformers 0"))
    assert {"rng_state_0.pth", "rng_state_1.pth", "optimizer.pt"} < trainer["files"].keys()
    if fsdp:
        assert {"__0_0.distcp", "__1_0.distcp"} < lit["files"].keys()
    else:
        assert (lit["kind"], lit["main_file"]) == ("lightning", "latest.ckpt")
        assert ranks[0][0]["best"] != ranks[0][0]["weights"]
    assert not (two_hosts.kernel.folder / "disk").exists()


def test_a_failed_jobs_rerun_trains_what_is_left_and_a_finished_jobs_trains_anew(trainers):
    cell = "got = [lightning(epochs=2), transformers(max_steps=7, max_grad_norm=0)]"
    trainers.fail(f"{cell}; 1 / 0", "--maximize eval_score")
    assert trainers.manifests("transformers 0")[-1]["score"]["value"] == 7
    resumed = trainers.run(cell)[0]
    assert len(trainers.notices("Resuming from")) == len(trainers.notices("Nothing was left to train")) == 2
    anew = trainers.run(cell)[0]
    assert len(trainers.notices("Training from the beginning")) == 2
    assert [each["steps"] for each in resumed + anew] == [0, 0, 8, 7]
    assert [each["weights"] for each in resumed] == [each["weights"] for each in anew]


def check_a_changed_run_that_asks_to_resume(trainers):
    trainers.run("got = [lightning(epochs=2), transformers(max_steps=3)]")
    assert "is the end of a run with lr=0.01 (now 0.5)" in trainers.fail("lightning(epochs=2, lr=0.5, start='last')")
    assert f"names or shapes than this Net's. {AFRESH}" in trainers.fail("transformers(width=4, start=True)")
    assert trainers.run("got = [transformers(width=4, max_steps=3)]")[0][0]["steps"] == 3


def test_code_that_loads_its_own_checkpoints_is_left_alone(trainers):
    cell = """
        done = load_checkpoint() or 0
        got = [lightning(epochs=1), transformers(max_steps=3)]
        save_checkpoint(done + 1)
        got += [{"steps": done}]
    """
    assert [[each["steps"] for each in trainers.run(cell)[0]] for _ in range(2)] == [[4, 3, 0], [4, 3, 1]]
    assert {file.suffix for file in trainers.folder.iterdir()} == {".pt"}


def restarted(trainers, call, die=14):
    """Kill `call`, whose arguments are left open, on the first attempt. Returns its result and an undisturbed one's."""
    cell = f"got = [{call} die={die} if attempt() == 0 else None)]\ngot += [{call})]"
    return trainers.run(cell, "--restarts 1")[0]


def check_own_start(trainers):
    """An earlier job's checkpoints never replace what the user asked for, but this job's do."""
    trainers.run("got = [transformers()]")
    resumed, whole = restarted(trainers, "transformers(lr=0.1, start=False,", die=1)
    assert (resumed["steps"], resumed["weights"], trainers.notices("Resuming")) == (20, whole["weights"], [])
    resumed, whole = restarted(trainers, "transformers(lr=0.2, start=False,")
    assert (resumed["steps"], resumed["weights"]) == (8, whole["weights"])
    assert trainers.run("got = [transformers(lr=0.2, start=True)]")[0][0]["steps"] == 0


def check_own_path(trainers):
    path = trainers.run("got = [lightning()]")[0][0]["path"]
    resumed, whole = restarted(trainers, f"lightning(start={path!r},")
    assert (resumed["steps"], whole["steps"], resumed["weights"]) == (8, 16, whole["weights"])


def check_early_stop(trainers):
    cell = """
        got = [lightning(patience=1), transformers(stop=6)]
        assert attempt()
        got += [lightning(patience=1), transformers(stop=6)]
    """
    got = trainers.run(cell, "--restarts 1")[0]
    assert [each["steps"] for each in got] == [0, 0, 8, 6]
    assert [each["weights"] for each in got[:2]] == [each["weights"] for each in got[2:]]


def check_nothing_to_resume_from(trainers):
    cell = """
        got = [lightning(saver={"save_weights_only": True}), transformers(save_only_model=True)]
        got += [transformers(save_strategy="no"), transformers(save_strategy="steps", save_steps=0, stop=2)]
    """
    for _ in range(2):
        assert [each["steps"] for each in trainers.run(cell)[0]] == [20, 20, 20, 2]
        assert len(trainers.notices("This trainer saves nothing to resume from")) == 2
        assert trainers.notices("The trainer has ended with nothing to resume from")
    assert trainers.steps("lightning 0 weights") == [4, 4]


def check_what_lightning_does_not_restore(trainers):
    """The limits that the manual states: its checkpoints have no random state, and no place in a plain loader."""
    resumed, whole = restarted(trainers, "lightning(dropout=0.2,")
    assert (resumed["steps"], resumed["weights"] == whole["weights"]) == (8, False)
    trainers.folder = trainers.folder.with_name("within")
    resumed, whole = restarted(trainers, "lightning(saver={'monitor': None, 'every_n_train_steps': 5},")
    assert (resumed["steps"], resumed["weights"] == whole["weights"]) == (10, False)


def check_async_saves(trainers):
    trainers.kernel.run("""
        def slow_disk():
            from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
            class Slow(TorchCheckpointIO):
                def save_checkpoint(self, *args, **kwargs):
                    time.sleep(0.2)
                    super().save_checkpoint(*args, **kwargs)
            return AsyncCheckpointIO(Slow())
    """)
    resumed, whole = restarted(trainers, "lightning(plugins=[slow_disk()],")
    assert (resumed["steps"], resumed["weights"]) == (8, whole["weights"])


def check_the_tuner(trainers):
    cell = """
        import lightning as L
        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.lr, self.layer, self.steps = 0.1, nn.Linear(1, 1), 0
            def training_step(self, batch):
                self.steps += 1
                return self.layer(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.lr)
        model, loader = Lit(), torch.utils.data.DataLoader(torch.ones(8, 1))
        trainer = L.Trainer(max_epochs=2, default_root_dir=DISK, logger=False, callbacks=[%s])
        %s
        before = model.steps
        trainer.fit(model, loader)
        got = [{"steps": model.steps - before}]
    """
    tuned = cell % ("", "L.pytorch.tuner.Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)")
    assert [trainers.run(tuned)[0][0]["steps"] for _ in range(2)] == [8, 8]
    assert trainers.steps("lightning 0") == [8, 4, 8]
    resuming = cell.replace("model, loader)", "model, loader, ckpt_path='last')")
    finder = "L.pytorch.callbacks.LearningRateFinder(1e-3, 1, 3)"
    assert "call a Tuner before" in trainers.fail(resuming % (finder, ""))


def check_overwritten_files(trainers):
    """The Trainer writes over its files in place, and the best is put back where it will."""
    cell = "got = [transformers(output_dir=DISK + '/%s', max_steps=3, lr=%s)]"
    trainers.run(cell % ("one", 0.01))
    trainers.run((cell % ("other", 0.01)).replace("(output", "(start=True, output"))
    stored = {file: file.read_bytes() for file in trainers.folder.glob("*/*")}
    trainers.folder = trainers.folder.with_name("another")
    for output in ("one", "other"):
        trainers.run((cell % (output, 0.5)).replace("(output", "(start=False, output"))
    assert {file: file.read_bytes() for file in stored} == stored
    assert "Choose another output_dir" in trainers.fail(f"transformers(output_dir={str(trainers.folder)!r})")


def check_a_failed_copy(trainers):
    """One rank's upload fails at step 6, after an outage that passes at step 3."""
    cell = """
        from spark_torch_magic.runtime.system import storage
        write, errors = storage.LocalStorage.write, {"1": storage.StoreUnavailable("No answer"), "2": OSError("Full")}
        def failing(self, name, fill):
            if rank == 1 and (error := errors.pop(name.partition(".")[0][-1], None)):
                raise error
            write(self, name, fill)
        storage.LocalStorage.write = failing
        got = [transformers(max_steps=9)]
    """
    assert trainers.run(cell)[0][0]["steps"] == 9
    assert trainers.notices("No answer. Trying again")
    assert trainers.notices("A checkpoint of the trainer did not reach")
    assert (trainers.steps("transformers 0"), len(list(trainers.folder.iterdir()))) == ([3, 9], 2)


def check_a_resumable_loop(trainers):
    cell = """
        got = []
        for turn in resumable(range(2), every=1, done={}):
            got += [transformers(max_steps=6, die=1 if turn and not attempt() else None)]
    """
    assert [each["steps"] for each in trainers.run(cell, "--restarts 1")[0]] == [6]
    assert not trainers.manifests("transformers 0")


def check_kept_ranks(trainers):
    kept, option = Kept(trainers), f"--checkpoint-dir {trainers.folder}"
    trainers.run("got = [transformers(max_steps=6)]")
    try:
        kept.run("one = transformers(max_steps=9, start=True)", option)
        kept.run("two = transformers(max_steps=9, model=one['model'])", option)
        assert trainers.notices("Not resuming from")
        assert kept.each("one['steps'], two['steps']") == [(3, 9)] * 2
        assert not list(trainers.kernel.temp.rglob("optimizer.pt"))
    finally:
        trainers.kernel.run("%torch_ranks stop --all")


CHECKS = {name.removeprefix("check_"): check for name, check in globals().copy().items() if name.startswith("check_")}


@pytest.mark.parametrize("case", CHECKS)
@pytest.mark.repeat(*CHECKS.keys() - {"a_failed_copy"})
def test_special_cases(trainers, case):
    CHECKS[case](trainers)
