"""Libraries' own objects on their way to the ranks and back."""

from pathlib import Path

import pytest
from helpers.differential import assert_same_or_told, read_notebooks, restoring
from helpers.places import open_place

NOTEBOOKS = read_notebooks(Path(__file__).with_name("libraries.ipy"))
METRIC = """
import datasets
import evaluate

class Matches(evaluate.Metric):
    def _info(self):
        features = datasets.Features(dict.fromkeys(["predictions", "references"], datasets.Value("int32")))
        return evaluate.MetricInfo(description="", citation="", features=features)
    def _compute(self, predictions, references):
        return {"matches": sum(a == b for a, b in zip(predictions, references))}
"""
REMOTE_CODE = """
import torch, transformers

class TinyConfig(transformers.PretrainedConfig):
    model_type = "tiny"

class Tiny(transformers.PreTrainedModel):
    config_class = TinyConfig
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(1, 1)
"""
CONFIG = '{"model_type": "tiny", "auto_map": {"AutoConfig": "tiny.TinyConfig", "AutoModel": "tiny.Tiny"}}'


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    with open_place("cold", tmp_path_factory.mktemp("cold")) as place:
        yield place


@pytest.mark.parametrize("notebook", NOTEBOOKS)
@pytest.mark.parametrize("where", ["local", "cold", pytest.param("on_spark", marks=pytest.mark.spark)])
@pytest.mark.repeat("cold", "on_spark")
def test_a_notebook(request, where, notebook, tmp_path):
    assert_same_or_told(request.getfixturevalue(where), notebook, tmp_path)


@pytest.mark.repeat("on_spark")
def test_a_metric_that_was_used_once_travels(either, tmp_path):
    (tmp_path / "matches.py").write_text(METRIC)
    with restoring(either.kernel):
        either.kernel.run(f"""
            import evaluate
            metric = evaluate.load({str(tmp_path / "matches.py")!r}, cache_dir={str(tmp_path)!r})
            metric.compute(predictions=[1], references=[1])
        """)
        either.kernel.run(
            "%%torch_distribute --gather got\ngot = metric.compute(predictions=[0, 1], references=[0, rank])"
        )
        assert either.kernel.value("got") == [{"matches": 1}, {"matches": 2}]


@pytest.mark.long
@pytest.mark.repeat("on_spark")
def test_a_remote_code_model_that_the_cell_loads_comes_back_and_goes_out_again(either, tmp_path):
    kernel = either.kernel
    (tmp_path / "tiny.py").write_text(REMOTE_CODE)
    (tmp_path / "config.json").write_text(CONFIG)
    kernel.run(f"""
        %%torch_distribute -n 1 --out model
        from transformers import AutoConfig, AutoModel
        config = AutoConfig.from_pretrained({str(tmp_path)!r}, trust_remote_code=True)
        model = AutoModel.from_config(config, trust_remote_code=True)
        nn.init.constant_(model.layer.weight, 3);
    """)
    kernel.run("%%torch_distribute -n 1 --out weight\nweight = model.layer.weight.item()")
    assert kernel.value("type(model).__name__, weight") == ("Tiny", 3)


def test_a_trainer_is_refused_with_what_to_ask_for_before_launch_if_the_code_shows_it(local):
    kernel = local.kernel
    kernel.run("""
        from transformers import Trainer, TrainingArguments
        class Net(nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).sum()}
        def arguments(): return dict(
            model=Net(1, 1), args=TrainingArguments("out", max_steps=1, save_strategy="no", report_to=[]),
            train_dataset=[{"x": torch.ones(1)}] * 2,
        )
        def make(): return Trainer(**arguments())
    """)
    cell = "%%torch_distribute -n 1 --out model,trainer --job job\ntrainer = {}\ntrainer.train(); model = trainer.model"
    assert "trainer.state.log_history" in kernel.fail(cell.format("Trainer(**arguments())"), "LaunchError").message
    message = kernel.fail(cell.format("make()"), "RankError").message
    assert ("trainer.state.log_history" in message, "weakref" in message, ".results`" in message) == (
        True,
        False,
        True,
    )
    assert kernel.value("type(job.results[0]['model']) is Net")


HIDDEN_STATES = """
import torch, transformers as hf
config = hf.{0}Config(vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=1, intermediate_size=8)
def states(model): return torch.stack(model.eval()(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states)
"""


def test_a_transformers_model_gives_its_hidden_states_wherever_it_was_built(local):
    kernel = local.kernel
    kernel.run(f"{HIDDEN_STATES.format('Electra')}\nteacher = hf.ElectraForMaskedLM(config)")
    for _ in ("before the notebook has asked for them", "and after"):
        kernel.run("%%torch_distribute -n 1 --out got\ngot = states(teacher)")
        assert kernel.value("len(got), got.allclose(states(teacher), atol=1e-5)") == (3, True)
    kernel.run(HIDDEN_STATES.format("Roberta"))
    for sharding in ("", "torch.distributed.fsdp.fully_shard(student.encoder)"):
        kernel.run(f"""
            %%torch_distribute -n 2 --out student,got
            import torch.distributed.fsdp
            torch.manual_seed(0)
            student = hf.RobertaModel(config)
            {sharding}
            got = states(student)
        """)
        assert kernel.value("len(got), got.allclose(states(student), atol=1e-5)") == (3, True)
