"""Lightning, Accelerate and Transformers. Half the rows pull a weight to 0 and half to 2, and each rank
sees one half, so only shared gradients bring it to 1."""

import re
import textwrap

import pytest
from helpers.support import wait_until
from helpers.tables import write_ids

SETUP = """
    import lightning as L
    from accelerate import Accelerator, notebook_launcher
    from accelerate.state import AcceleratorState
    from torch.utils.data import DataLoader
    from transformers import Trainer, TrainingArguments

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))
        def forward(self, x):
            return {"loss": (self.weight * x - 2 * dist.get_rank()).square().mean()}

    class Lit(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
        def training_step(self, batch):
            return self.net(**batch)["loss"]
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.25)

    rows = [{"x": torch.ones(1)}] * 40
    QUIET = dict(logger=False, enable_checkpointing=False, enable_model_summary=False)
"""


# First, so that the other tests run on forks that have these libraries already.
def test_the_warm_process_learns_them(local):
    kernel = local.kernel
    cell = """
        %%torch_distribute -n 2 --gather zero_only
        from lightning.pytorch.utilities import rank_zero_only
        from transformers import Trainer
        import sklearn.ensemble
        zero_only = rank_zero_only(lambda: "ran")()
    """

    def is_learnt():
        wanted = {"lightning", "transformers.trainer", "sklearn.ensemble"}
        kernel.run(f"%%torch_distribute -n 2 --out got\ngot = {wanted} <= {{*sys.modules}}")
        return kernel.value("got")

    kernel.run(cell)
    wait_until(is_learnt, 180, "the warm process to import the libraries")
    kernel.run(cell)
    assert kernel.value("zero_only") == ["ran", None]


@pytest.mark.repeat("on_spark")
def test_each_library_joins_the_ranks(either):
    kernel = either.kernel
    kernel.run(SETUP)
    kernel.run("""
        args = TrainingArguments(
            "out", per_device_train_batch_size=1, num_train_epochs=1, learning_rate=0.25, optim="sgd",
            lr_scheduler_type="constant", max_grad_norm=0, save_strategy="no", report_to=[],
        )
    """)
    reply = kernel.run("""
        %%torch_distribute -n 2 --out lit,prepared,tuned,woven --gather sizes,zero_only,launched --job job
        zero_only = L.pytorch.utilities.rank_zero_only(lambda: "ran")()
        sizes = []
        for options in ({}, dict(devices=2, strategy="ddp_notebook")):
            lit, trainer = Lit(), L.Trainer(max_epochs=1, **QUIET, **options)
            trainer.fit(lit, DataLoader(rows))
            sizes.append(trainer.world_size)

        fabric, net = L.Fabric(), Net()
        fabric.launch()
        woven, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.25))
        for row in rows:
            optimizer.zero_grad()
            fabric.backward(woven(**row)["loss"])
            optimizer.step()

        tuned = Net()
        Trainer(tuned, args, train_dataset=rows).train()
        sizes += [fabric.world_size, args.world_size]
        AcceleratorState._reset_state()  # Accelerate keeps one precision for a whole process.

        def loop():
            global prepared, launched
            accelerator, net = Accelerator(), Net()
            optimizer = torch.optim.SGD(net.parameters(), 0.25)
            prepared, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(rows))
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(prepared(**batch)["loss"])
                optimizer.step()
            launched = accelerator.num_processes, len(loader), accelerator.mixed_precision
        notebook_launcher(loop, num_processes=2, mixed_precision="bf16")
    """)
    assert kernel.value("sizes, zero_only, launched") == ([[2] * 4] * 2, ["ran", None], [(2, 20, "bf16")] * 2)
    models = "(lit.net, prepared, tuned, woven)"
    assert kernel.value(f"[(type(m) is Net, round(m.weight.item(), 2)) for m in {models}]") == [(True, 1.0)] * 4
    assert kernel.value("type(lit) is Lit, lit._trainer, [*vars(prepared).keys() - vars(Net())]") == (True, None, [])
    assert not re.search("Weights differ|same batches|same way|of its own|straggler", str(kernel.value("job.notices")))
    assert "Epoch 0" in reply.text
    assert "20/20" in reply.text


@pytest.mark.spark
def test_accelerate_and_transformers_do_not_split_a_shard_again(on_spark):
    kernel = on_spark.kernel
    kernel.run(SETUP)
    kernel.run("train_df = spark.range(26).selectExpr('id', 'array(1.0F) as x')")
    kernel.run("""
        %%torch_distribute -n 2 --data train_df --gather epochs,steps --out tuned
        accelerator = Accelerator()
        batches = accelerator.prepare(train_df.loader(4, ["id"], shuffle=True))
        epochs = [[i for b in batches for i in accelerator.gather_for_metrics(b["id"]).tolist()] for _ in range(2)]

        args = TrainingArguments(
            "out", num_train_epochs=2, learning_rate=0.25, optim="sgd", lr_scheduler_type="constant",
            max_grad_norm=0, save_strategy="no", report_to=[],
        )
        trainer = Trainer(tuned := Net(), args, train_dataset=train_df)
        trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(train_df.loader(1, ["x"], shuffle=True))
        steps = trainer.train().global_step
    """)
    (first, second), _ = kernel.value("epochs")
    assert sorted(first) == sorted(second) == list(range(26))
    assert first != second
    assert kernel.value("steps, round(tuned.weight.item(), 2)") == ([26, 26], 1.0)


def test_the_checks_pass_healthy_trainers_and_name_one_that_repeats_its_data(local):
    kernel = local.kernel
    kernel.run(SETUP)
    kernel.run("rows = [{'x': torch.tensor([number / 64])} for number in range(64)]")
    # Ranks whose losses differ by the rank are not repeating each other's work.
    kernel.run("Net.forward = lambda self, x: {'loss': (self.weight * x - 1).square().mean()}")
    lightning = """
        trainer = L.Trainer(max_epochs=3, accumulate_grad_batches=2, use_distributed_sampler={}, **QUIET)
        trainer.fit(model := Lit(), DataLoader(rows, 2, shuffle={}))"""
    transformers = """
        args = TrainingArguments(
            "out", num_train_epochs=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            eval_strategy="epoch", save_strategy="no", report_to=[],
        )
        Trainer(model := Net(), args, train_dataset=rows, eval_dataset=rows).train()"""
    said = []
    for cell in (lightning.format(True, True), transformers, lightning.format(False, False)):
        kernel.run(f"%%torch_distribute -n 2 --out model --job job{textwrap.dedent(cell)}")
        said.append([each[:37] for each in kernel.value("job.notices")])
    assert said == [[], [], ["Every rank trains on the same batches"]]


def test_a_cpu_job_stays_off_apples_gpu(local):
    local.kernel.run(SETUP)
    local.kernel.run("""
        %%torch_distribute -n 1 --out chosen
        from unittest import mock
        from lightning.fabric.accelerators import MPSAccelerator as FabricMps
        from lightning.pytorch.accelerators import MPSAccelerator
        MPSAccelerator.is_available = FabricMps.is_available = staticmethod(lambda: True)
        with mock.patch("accelerate.state.get_torch_accelerator_backend", lambda: ("mps", None)):
            drivers = L.Trainer(**QUIET).strategy.root_device, L.Fabric().device, Accelerator().device
        chosen = [each.type for each in drivers]
    """)
    assert local.kernel.value("chosen") == ["cpu"] * 3


def test_lightning_says_that_it_cannot_share_a_gpu(local):
    cell = "%%torch_distribute -n 2 --env CUDA_VISIBLE_DEVICES=0\nimport lightning; lightning.Trainer()"
    assert "Lightning needs a GPU for each rank" in local.kernel.fail(cell, "RankError").message


def test_separate_copies_are_refused(local):
    kernel = local.kernel
    kernel.run(SETUP)
    kernel.run("""
        %%torch_distribute -n 2 --out errors
        errors = []
        for devices in (1, 3):
            try:
                L.Trainer(devices=devices, **QUIET).fit(Lit(), DataLoader(rows))
            except ValueError as error:
                errors.append(str(error))
    """)
    assert kernel.value("['devices=2, num_nodes=1' in error for error in errors]") == [True, True]
    kernel.run("trainer = L.Trainer(**QUIET)")
    reply = kernel.finish(kernel.start("%%torch_distribute -n 2\ntrainer.fit(Lit(), DataLoader(rows))"))
    assert "Create it in the code that the ranks run" in reply.traceback


def test_lightning_names_the_root_cause_and_can_be_cancelled(local):
    kernel = local.kernel
    kernel.run(SETUP)
    cell = """
        %%torch_distribute -n 2 --job job --grace 1
        class Stepping(Lit):
            def on_train_batch_start(self, batch, index):
                if index == 3:
                    {}
        L.Trainer(max_epochs=-1, enable_progress_bar=False, **QUIET).fit(Stepping(), DataLoader(rows))
    """
    reply = kernel.fail(cell.format("assert rank == 0, 'bad batch'"), "RankError")
    assert "bad batch" in reply.traceback
    assert kernel.value("sys.last_value.rank") == 1
    reply = kernel.start(cell.format("check_in(str(rank))"))
    local.pids("0", "1")
    kernel.interrupt()
    assert kernel.finish(reply).error == "JobCancelled"


def test_what_lightning_and_transformers_log_is_charted_with_no_report(local):
    kernel = local.kernel
    kernel.run(SETUP)
    kernel.run("""
        %%torch_distribute -n 2 --job job
        class Logging(Lit):
            def training_step(self, batch, index):
                self.log("index", float(index), on_epoch=True, sync_dist=True, batch_size=1)
                if index == 1:
                    self.log("rare", 7.0)
                return super().training_step(batch)
            def validation_step(self, batch, index):
                self.log("val", float(index + rank), sync_dist=True, batch_size=1)
        L.Trainer(max_epochs=2, **QUIET).fit(Logging(), DataLoader(rows[:6]), DataLoader(rows[:6]))
    """)
    points = "[(m['step'], m[{0!r}]) for m in job.metrics if m['rank'] == 0 and {0!r} in m]"
    assert {
        name: kernel.value(points.format(name)) for name in ("index_step", "index_epoch", "rare", "val", "index")
    } == {
        "index_step": [(1, 0), (2, 1), (3, 2), (4, 0), (5, 1), (6, 2)],
        "index_epoch": [(3, 1), (6, 1)],
        "rare": [(2, 7), (5, 7)],
        "val": [(3, 1.5), (6, 1.5)],
        "index": [],
    }
    kernel.run("""
        %%torch_distribute -n 2 --job job --out history
        args = TrainingArguments("out", max_steps=4, logging_steps=2, save_strategy="no", report_to=[])
        (trainer := Trainer(Net(), args, train_dataset=rows)).train()
        history = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    """)
    assert kernel.value(points.format("loss")) == kernel.value("history") != []
    assert kernel.value("sorted({name for m in job.metrics for name in m})") == sorted(
        ["rank", "step", "time", "loss", "grad_norm", "learning_rate"]
    )


def test_lightning_finishes_an_epoch_of_parquet_on_more_ranks(kernel, tmp_path):
    kernel.run(SETUP)
    kernel.run(f"""
        from spark_torch_magic import ParquetData
        table = ParquetData({str(write_ids(tmp_path / "t", [[10]] * 6))!r})
        def fit(epochs, start=None, **options):
            seen, model = [[], []], Lit()
            def step(batch):
                seen[model.current_epoch] += batch["id"].tolist()
                return model.net(batch["x"])["loss"]
            model.training_step = step
            saver = L.pytorch.callbacks.ModelCheckpoint(HERE, "{{step}}", every_n_train_steps=4, save_top_k=-1)
            trainer = L.Trainer(max_epochs=epochs, logger=False, callbacks=[saver][: not start], **options)
            trainer.fit(model, table.loader(5, shuffle=True), ckpt_path=start)
            return seen
    """)
    kernel.run("%%torch_distribute -n 1 --out first\nfirst = fit(1)")
    kernel.run("""
        %%torch_distribute -n 2 --gather resumed,limited
        resumed, limited = fit(2, f"{HERE}/step=4.ckpt"), fit(2, f"{HERE}/step=8.ckpt", limit_train_batches=5)
    """)
    first, (zero, one) = kernel.value("first[0], resumed")
    assert sorted(first[:20] + zero[0] + one[0]) == sorted(zero[1] + one[1]) == list(range(60))
    assert kernel.value("[len(each[1]) for each in limited]") == [25, 25]
