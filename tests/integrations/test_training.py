import copy

import pytest
import torch
from torch import nn

import mylib
from tests.integrations.models import hf, llama, tokenizer

pytestmark = pytest.mark.usefixtures("no_codegen")
pytest.importorskip("accelerate")

LENGTHS = 9, 40, 23, 70, 5, 31, 18, 55
SETTINGS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
SETTINGS |= {"num_train_epochs": 1, "learning_rate": 0.5, "save_strategy": "no"}
SETTINGS |= {"disable_tqdm": True, "use_cpu": True}


def rows():
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(5, 300, (n,), generator=generator)} for n in LENGTHS]


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )


def assert_trains_alike(model, train, context):
    first, twin = copy.deepcopy(model), copy.deepcopy(model)
    train(twin)
    with context:
        train(mylib.compile(model))
    for ours, theirs, start in zip(*(x.parameters() for x in (model, twin, first)), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * (theirs - start).norm()
        assert torch.equal(ours, start) != ours.requires_grad


@pytest.mark.parametrize(
    ("lora", "checkpointing"), [pytest.param(False, False, marks=pytest.mark.slow), (True, True)]
)
def test_trainer(lora, checkpointing, all_compiled, tmp_path):
    def train(model):
        settings = hf.TrainingArguments(tmp_path, gradient_checkpointing=checkpointing, **SETTINGS)
        hf.Trainer(model, settings, padded, rows()).train()

    model = with_lora(llama()) if lora else llama()
    ops = "attention", "linear_cross_entropy"
    assert_trains_alike(model, train, all_compiled(model, 1, ops))


def test_a_trainer_that_reads_the_logits(all_compiled, tmp_path):
    class Distilling(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    def train(model):
        Distilling(model, hf.TrainingArguments(tmp_path, **SETTINGS), padded, rows()).train()

    model = llama()
    assert_trains_alike(model, train, all_compiled(model, 1))


def test_a_hook_under_trainer_gets_the_logits(tmp_path):
    model, seen = mylib.compile(llama()), []
    model.register_forward_hook(lambda module, args, output: seen.append(output.logits.shape[-1]))
    hf.Trainer(model, hf.TrainingArguments(tmp_path, **SETTINGS), padded, rows()).train()
    assert seen == [300] * 4


@pytest.mark.parametrize("late", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sft_trainer(late, all_compiled, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = tokenizer()
    words.eos_token = "[SEP]"
    data = datasets.Dataset.from_list([{"input_ids": x["input_ids"].tolist()} for x in rows()])

    def train(model):
        is_compiled = mylib.status(model).is_compiled
        if late:
            mylib.uncompile(model)
        settings = trl.SFTConfig(str(tmp_path), **SETTINGS, bf16=False)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=words)
        if is_compiled:
            mylib.compile(model)
        trainer.train()

    model = with_lora(llama())
    assert_trains_alike(model, train, all_compiled(model, 1))
    assert [graph.method for graph in mylib.status(model).graphs] == ["LlamaModel.forward"]
