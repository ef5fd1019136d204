"""Models from GGUF files, beside the models that were written to them."""

import copy
import pickle
from collections import Counter

import pytest
import torch

import mylib
from benchmarks.memory import peak_bytes
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, kernels_that_run
from tests.integrations.gguf_models import MODELS, gguf, mixed_types, random_model, written
from tests.integrations.models import hf

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "moe_intermediate_size": 256}


def tokens(length=40):
    return torch.randint(3, 300, (2, length))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_each_architecture(name, tmp_path):
    source, ids = random_model(name), tokens()
    model = mylib.load_gguf(written(tmp_path, source, "F32"))
    torch.testing.assert_close(model(ids).logits, source(ids).logits, rtol=0, atol=2e-4)
    assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))

    del model  # it maps the file
    model = mylib.load_gguf(file := written(tmp_path, source, "Q8_0"))
    with kernels_that_run() as ran:
        logits = model(ids).logits
    torch.testing.assert_close(
        logits, mylib.load_gguf(file, expand=True)(ids).logits, rtol=0, atol=2e-4
    )
    assert "mylib::linear" in ran and ("mylib::experts" in ran) == (
        "moe" in name or name == "mixtral"
    )
    assert sum(x.nbytes for x in model.parameters()) < file.stat().st_size


@torch.no_grad()
def test_the_logits_of_transformers_own_expansion(tmp_path):
    file, ids = written(tmp_path, random_model("llama", **WIDE), mixed_types), tokens()
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name)
    ours = mylib.load_gguf(tmp_path, file.name)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "kind", "ops"),
    [
        ("llama", "Q4_0", ["qkv_linear", "gated_linear"]),
        pytest.param("qwen3 moe", mixed_types, ["experts"], marks=pytest.mark.slow),
    ],
)
def test_compiled_generate(name, kind, ops, tmp_path, all_compiled):
    file = written(tmp_path, random_model(name, **WIDE, num_hidden_layers=1), kind)
    before, eager = file.read_bytes(), mylib.load_gguf(file, expand=True)
    model = mylib.compile(mylib.load_gguf(file), options={"mylib.strict": True})
    call = {"input_ids": tokens(9)[:1], "min_new_tokens": 12, "max_new_tokens": 12}
    expected = eager.generate(**call)
    with all_compiled(model, 2, [*ops, "linear"]):
        assert torch.equal(model.generate(**call), expected)
    assert file.read_bytes() == before


@torch.no_grad()
def test_int8_activations(tmp_path):
    source = random_model(
        "qwen2 moe", **WIDE, num_hidden_layers=1, shared_expert_intermediate_size=256
    )
    model, ids = mylib.load_gguf(written(tmp_path, source, mixed_types)), tokens()
    recorder, options = Recorder(), ALWAYS | {"mylib.activations": "int8"}
    logits = torch.compile(model, backend=recorder, options=options)(ids).logits
    rounded = [x.op for x in recorder.report().decisions if "with int8 activations" in x.reason]
    assert Counter(rounded) == {"mylib::linear": 6, "mylib::gated_linear": 1, "mylib::experts": 1}
    errors = (logits - model(ids).logits).norm(dim=-1) / logits.norm(dim=-1)
    assert 0 < errors.median() < 0.05  # a few tokens may go to other experts


@pytest.mark.slow
@torch.no_grad()
def test_layers_of_one_type_are_compiled_once(tmp_path, caplog, no_codegen):
    def encode(name, values):
        is_wide = name.startswith(("blk.0.", "blk.3.", "blk.4.", "blk.6.")) and "ffn_down" in name
        kind = gguf.GGMLQuantizationType["Q8_0" if is_wide else "Q4_0"]
        return gguf.quantize(values, kind), kind

    model = mylib.load_gguf(written(tmp_path, random_model("llama", num_hidden_layers=9), encode))
    ids = tokens()
    expected = model(ids).logits
    with caplog.at_level("INFO", "mylib"):
        logits = mylib.compile(model, options=ALWAYS)(ids, use_cache=False).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-2)
    assert "of which 4 were compiled" in caplog.text


def test_a_split_file(tmp_path):
    source, ids = random_model("llama"), tokens()
    whole = mylib.load_gguf(written(tmp_path, source))
    written(tmp_path, source, split_max_tensors=8)
    parts = sorted(tmp_path.glob("model-*"))
    assert len(parts) == 3
    assert torch.equal(mylib.load_gguf(parts[1])(ids).logits, whole(ids).logits)
    parts[2].write_bytes(parts[2].read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"its part model-00003.*truncated"):
        mylib.load_gguf(parts[0])
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003"):
        mylib.load_gguf(parts[0])
    with pytest.raises(ValueError, match="it has 3 parts"):
        mylib.load_gguf(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_hub_repository(tmp_path, monkeypatch):
    written(tmp_path, random_model("llama"), split_max_tensors=12)
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *x: asked.append(x) or str(tmp_path / x[1])
    )
    mylib.load_gguf("owner/name", "model-00001-of-00002.gguf")
    assert asked == [("owner/name", f"model-0000{n}-of-00002.gguf") for n in (1, 2)]


def test_other_types_are_expanded_with_one_message(tmp_path):
    def encode(name, values):
        kind = gguf.GGMLQuantizationType["Q4_1" if "ffn" in name or "embd" in name else "Q8_0"]
        return gguf.quantize(values, kind), kind

    file = written(tmp_path, random_model("llama"), encode)
    with pytest.warns(UserWarning, match=r"Q4_1 to 0\.2 MB") as caught:
        model = mylib.load_gguf(file)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert model.lm_head.weight is model.model.embed_tokens.weight
    ids, expanded = tokens(), mylib.load_gguf(file, expand=True)
    torch.testing.assert_close(model(ids).logits, expanded(ids).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_file_of_halves_keeps_them(kind, dtype, tmp_path):
    source = random_model("llama").to(dtype)
    model = mylib.load_gguf(written(tmp_path, source, kind))
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_casts_copies_and_writes(tmp_path):
    file, ids = written(tmp_path, random_model("gemma2")), tokens()
    before, model = file.read_bytes(), mylib.load_gguf(file)
    logits = model(ids).logits
    model.tie_weights()
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(ids).logits, logits)
        assert other.lm_head.blocks is other.model.embed_tokens.blocks
    narrow = mylib.load_gguf(file, dtype=torch.bfloat16)(ids).logits
    assert narrow.dtype == model.to(torch.bfloat16)(ids).logits.dtype == torch.bfloat16
    assert model.lm_head.weight.dtype == model.dtype == torch.bfloat16
    assert (narrow - logits).norm() < 0.1 * logits.norm()
    model.lm_head.blocks.zero_()
    assert not model(ids).logits.any() and file.read_bytes() == before


def test_a_weight_reads_as_floats_and_refuses_writes(tmp_path):
    file = written(tmp_path, random_model("llama", vocab_size=8000))
    model, plain = mylib.load_gguf(file), mylib.load_gguf(file, expand=True).lm_head.weight
    weight, x = model.lm_head.weight, torch.randn(3, 64)
    for read in (torch.clone, lambda w: x @ w[5:9].t(), lambda w: w[7] + 1, lambda w: w[:, 3:5]):
        assert torch.equal(read(weight), read(plain.detach()))
    assert peak_bytes(lambda: weight[100:200].t().sum()) < plain.nbytes / 10
    for write in (
        lambda: weight.data.add_(1),
        lambda: weight[3].zero_(),
        lambda: weight.__setitem__((slice(None), 0), 0),
        lambda: torch.neg(plain.detach(), out=weight),
        lambda: model.save_pretrained(tmp_path / "saved"),
    ):
        with pytest.raises(RuntimeError, match="expand=True"):
            write()


def test_an_expanded_model_saves_unless_its_rope_would_be_lost(tmp_path):
    source, ids = random_model("llama 3"), tokens()
    mylib.load_gguf(written(tmp_path, source, "F32")).save_pretrained(tmp_path / "saved")
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved(ids).logits, source(ids).logits, rtol=0, atol=2e-4)
    model = mylib.load_gguf(written(tmp_path, random_model("llama, other factors"), "F32"))
    with pytest.raises(RuntimeError, match="RoPE"):
        model.save_pretrained(tmp_path / "other")


def with_adapters(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    targets = ["q_proj", "k_proj", "o_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )


def adapters_gradients(model, ids):
    model(ids, labels=ids).loss.backward()
    return [x.grad for x in model.parameters() if x.requires_grad]


@pytest.mark.parametrize("name", ["llama", "qwen3 moe"])
def test_lora_has_the_expanded_models_gradients(name, tmp_path):
    file, ids = written(tmp_path, random_model(name)), tokens()
    model, expanded = (with_adapters(mylib.load_gguf(file, expand=x)) for x in (False, True))
    got, expected = adapters_gradients(model, ids), adapters_gradients(expanded, ids)
    assert len(got) == 12
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * max(x.abs().max() for x in got))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lora_makes_no_float_copy_of_a_weight(is_compiled, tmp_path):
    source = random_model("llama", intermediate_size=32768, num_hidden_layers=1)
    file, ids = written(tmp_path, source), tokens(3)[:1]
    expected = adapters_gradients(with_adapters(mylib.load_gguf(file, expand=True)), ids)
    model = with_adapters(mylib.load_gguf(file))
    model = mylib.compile(model, options={"mylib.strict": True}) if is_compiled else model
    got = adapters_gradients(model, ids)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3 * max(x.abs().max() for x in got))
    assert peak_bytes(lambda: adapters_gradients(model, ids)) < 32768 * 64 * 4 / 2


def test_sft_trainer_and_its_adapter(tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    from tests.integrations.models import tokenizer

    file, ids = written(tmp_path, random_model("llama")), tokens()
    data, words = datasets.Dataset.from_dict({"input_ids": ids.tolist()}), tokenizer()
    words.eos_token = "[SEP]"

    def trained(expand):
        settings = {"max_steps": 2, "learning_rate": 0.01, "bf16": False, "use_cpu": True}
        config = trl.SFTConfig(tmp_path / "out", report_to=[], save_strategy="no", **settings)
        model = with_adapters(mylib.load_gguf(file, expand=expand))
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=words)
        return trainer.train().training_loss, model.eval()

    (loss, model), (expected, _) = trained(False), trained(True)
    assert loss == pytest.approx(expected, rel=1e-4)
    model.save_pretrained(tmp_path / "adapter")
    again, expanded = (
        peft.PeftModel.from_pretrained(mylib.load_gguf(file, expand=x), tmp_path / "adapter")
        for x in (False, True)
    )
    logits = model(ids).logits
    assert torch.equal(again(ids).logits, logits)
    torch.testing.assert_close(expanded.merge_and_unload()(ids).logits, logits, rtol=0, atol=1e-3)
    for safe_merge in False, True:
        with pytest.raises(RuntimeError, match="expand=True"):
            again.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(again(ids).logits, logits)
