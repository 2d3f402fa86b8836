"""Transformers and PEFT on executors that have only torch, pandas and pyarrow, and no route to an index."""

import pytest
from helpers.hosts import network
from helpers.packages import executors_python
from helpers.sparks import classic_kernel, spark_env
from helpers.support import runtime_processes, wait_until

SET_UP = """
    import copy, torch
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    torch.manual_seed(0)
    no_dropout = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    base = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, **no_dropout))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(16, (4, 6))]

    def train(model, batch):
        options = dict(max_steps=3, learning_rate=1, optim="sgd", save_strategy="no", report_to=[], use_cpu=True)
        arguments = TrainingArguments("out", per_device_train_batch_size=batch, label_names=["labels"], **options)
        Trainer(model, arguments, train_dataset=rows).train()

    def weights(model):
        return torch.cat([each.detach().flatten() for each in model.parameters()])

    train(reference := copy.deepcopy(model), 4)
    assert not torch.allclose(weights(model), weights(reference), atol=1e-5)
"""
CELL = "%%torch_distribute -n 2 --out model {}\ntrain(model, 2)"


@pytest.mark.spark
@pytest.mark.namespaces
def test_a_lora_model_trains_there_as_it_does_in_the_notebook(tmp_path):
    python = executors_python(tmp_path / "python")
    with (
        network(1) as (host,),
        classic_kernel(tmp_path, "local[2]", {}, spark_env(host.address, python), prefix=host.prefix) as kernel,
    ):
        kernel.run(SET_UP)
        assert "--pip peft --pip transformers" in kernel.fail(CELL.format("--cold"), "LaunchError").message
        kernel.run(CELL.format("--cold --pip auto"))
        assert kernel.value("torch.allclose(weights(model), weights(reference), atol=1e-6)")
        wait_until(lambda: not runtime_processes(kernel.marker))
