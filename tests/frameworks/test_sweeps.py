"""Sweeps whose metric comes from a library's own logs."""

import pytest

LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
    def training_step(self, batch, index):
        self.log("score", level + self.global_rank)
        time.sleep(0.05 * (level > 5))
        return self.layer(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.0)
trainer = L.Trainer(
    devices=2, max_steps=steps, log_every_n_steps=1, enable_checkpointing=False, enable_progress_bar=False,
    logger=L.pytorch.loggers.CSVLogger(f"{HERE}/logs-{level}"),
)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(100, 1)))
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
class Model(nn.Linear):
    def forward(self, x):
        time.sleep(0.05 * (level > 5))
        return {"loss": 0 * super().forward(x).sum() + level + rank}
arguments = TrainingArguments(
    f"{HERE}/out-{level}", max_steps=steps, logging_steps=1, use_cpu=True, report_to=[], save_strategy="no"
)
Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 100).train()
"""


@pytest.mark.parametrize(("cell", "metric"), [(LIGHTNING, "score"), (TRANSFORMERS, "loss")], ids=["lightning", "hf"])
@pytest.mark.repeat(TRANSFORMERS)
def test_a_trainers_logs_rank_and_prune_trials(kernel, cell, metric):
    kernel.run("""
        import optuna
        space = [{"level": 1.0, "steps": 3}, {"level": 9.0, "steps": 100_000}]
        study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1))
    """)
    kernel.run(f"%%torch_distribute -n 2 --cpu --sweep space --minimize {metric} --study study --job sweep{cell}")
    assert kernel.value("list(sweep.table().status), study.best_value") == (["succeeded", "pruned"], 1.5)
