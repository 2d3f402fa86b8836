"""Stop & keep, and kept ranks, under the libraries that own the training loop."""

import pytest
from helpers.kept import Kept

SETUP = """
    import lightning as L
    from transformers import Trainer, TrainingArguments

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))
        def forward(self, x):
            if self.weight.item():
                check_in(f"rank{dist.get_rank()}")
            return {"loss": -(self.weight * x).sum() * (dist.get_rank() + 0.5)}  # Each step adds 1.
        def training_step(self, batch):
            return self(**batch)["loss"]
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    rows = [{"x": torch.ones(1)}] * 40
    def lightning(model, steps):
        quiet = dict(logger=False, enable_checkpointing=False, enable_model_summary=False, enable_progress_bar=False)
        L.Trainer(max_steps=steps, **quiet).fit(model, torch.utils.data.DataLoader(rows))
    def transformers(model, steps):
        args = TrainingArguments(
            "out", per_device_train_batch_size=1, max_steps=steps, learning_rate=1, optim="sgd", max_grad_norm=0,
            lr_scheduler_type="constant", save_strategy="no", report_to=[], disable_tqdm=True,
        )
        Trainer(model, args, train_dataset=rows).train()
"""


@pytest.mark.parametrize("library", ["lightning", "transformers"])
@pytest.mark.repeat("transformers")
def test_a_trainer_is_stopped_and_kept_and_its_model_trains_on_after_a_cancel(local, library):
    kept, kernel = Kept(local), local.kernel
    kernel.run(SETUP)
    try:
        kept.run(f"model = Net()\ntry: {library}(model, 10**9)\nfinally: tidy = 1", "--background --gather model,tidy")
        local.pids("rank0", "rank1")
        kernel.run("job.finish(); job.result()")
        one, other = kernel.value("[int(each.weight.item()) for each in model]")
        assert (one, kept.notices) == (other, [f"Stopped early by Stop & keep, after optimizer step {one:,}."])

        kept.run("os.remove(f'{HERE}/rank{rank}.pids')")
        kept.run(f"{library}(model, 10**9)", "--background")
        local.pids("rank0", "rank1")
        assert "cancelled" in kernel.run("%torch_cancel").text
        kept.run(f"before = model.weight.item(); {library}(model, 2)")
        assert kept.each("model.weight.item() - before") == [2, 2]
    finally:
        kernel.run("%torch_ranks stop --all")
