import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mylib
from tests.integrations.models import hf, llama, prompt

pytestmark = pytest.mark.usefixtures("no_codegen")


def replies(model, calls):
    torch.manual_seed(1)
    return [model.generate(**{"max_new_tokens": 5} | call) for call in calls]


def assert_same_replies(model, calls, context):
    expected = replies(model, calls)
    mylib.compile(model)
    with context:
        got = replies(model, calls)
    assert all(map(torch.equal, got, expected))


def test_chat_at_any_size(all_compiled):
    model = llama()
    settings = copy.deepcopy((model.config, model.generation_config))
    calls = [prompt(1, length) for length in (9, 2, 16, 64)]
    calls += [prompt(2, 11, 3), prompt(3, 17, 5), prompt(2, 2), prompt(4, 4)]
    calls += [prompt(1, 7) | {"do_sample": True}, prompt(2, 7, 1) | {"num_beams": 3}]
    assert_same_replies(model, calls, all_compiled(model, 6, ("attention", "gated_linear")))
    assert (model.config, model.generation_config) == settings


def test_the_cache_grows(all_compiled, monkeypatch):
    from mylib.integrations.transformers import kv_cache

    capacities, grow = [], kv_cache.GrowingLayer.grow
    monkeypatch.setattr(kv_cache, "_FIRST_ROOM", 2)
    monkeypatch.setattr(
        kv_cache.GrowingLayer, "grow", lambda self, n: capacities.append(n) or grow(self, n)
    )
    model, call = llama(), prompt(1, 4) | {"max_new_tokens": 30, "num_beams": 2}
    assert_same_replies(model, [call], all_compiled(model, 2))
    assert capacities == [12, 24, 33]


def test_a_streamer_in_a_worker_thread(all_compiled):
    class Streamer(list):
        put, end = list.append, lambda self: None

    model, streamer, inputs = llama(), Streamer(), prompt(1, 6)
    (expected,) = replies(model, [inputs])
    mylib.compile(model)

    def serve():
        with all_compiled(model, 2):
            replies(model, [inputs | {"streamer": streamer}, prompt(1, 4), prompt(1, 13)])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve).result()
    assert torch.equal(torch.cat([x.flatten() for x in streamer]), expected[0])


def test_a_cache_of_ones_own_between_turns(all_compiled):
    def chat():
        cache, tokens = hf.DynamicCache(config=model.config), turns[0][:, :0]
        for turn in turns:
            tokens = torch.cat([tokens, turn], 1)
            mask = torch.ones_like(tokens)
            tokens = model.generate(
                tokens, attention_mask=mask, past_key_values=cache, max_new_tokens=4
            )
        return tokens, cache.layers[0].keys

    model, turns = llama(), [prompt(1, length)["input_ids"] for length in (5, 3, 8, 4)]
    expected = chat()
    mylib.compile(model)
    with all_compiled(model, 3):
        torch.testing.assert_close(chat(), expected)


def test_a_returned_cache_is_the_default_one():
    model = mylib.compile(llama())
    with torch.compiler.set_stance("force_eager"):
        output = model.generate(**prompt(1, 5), max_new_tokens=2, return_dict_in_generate=True)
    assert type(output.past_key_values) is hf.DynamicCache


@pytest.mark.parametrize("case", ["prompt tuning", "another compile"])
def test_long_replies_where_the_cache_could_not_count_the_tokens(case):
    peft, model = pytest.importorskip("peft"), llama()
    if case == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=7)
        model = peft.get_peft_model(model, config).eval()
    calls = [prompt(1, 5) | {"max_new_tokens": 140}]
    expected = replies(model, calls)
    plain = model.forward
    mylib.compile(model)
    if case == "another compile":
        model.forward = plain
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(*replies(model, calls), *expected)


def test_what_is_saved_is_the_plain_model(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "plain")
    mylib.compile(model).save_pretrained(tmp_path / "compiled")
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "compiled" / file.name).read_bytes()
    assert b"mylib" not in pickle.dumps(model)


@pytest.mark.slow
def test_a_window_that_is_passed(all_compiled):
    config = hf.MistralConfig(**llama().config.to_diff_dict() | {"sliding_window": 8})
    model = hf.MistralForCausalLM(config).eval()
    calls = [prompt(1, length) | {"max_new_tokens": 12} for length in (3, 5, 20, 11)]
    assert_same_replies(model, calls, all_compiled(model, 8))


def test_steps_of_one_token_ask_for_cuda_graphs(monkeypatch):
    """The CPU stands in for a GPU, where Inductor ignores the request."""
    from mylib.compile_backend.entry import Backend
    from mylib.integrations.transformers import kv_cache

    asked, compile = [], Backend.compile
    monkeypatch.setattr(kv_cache, "_is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(hf.GenerationMixin, "_valid_auto_compile_criteria", lambda *_: True)
    monkeypatch.setattr(
        Backend, "compile", lambda *a: asked.append(a[-1].get("triton.cudagraphs")) or compile(*a)
    )
    model, calls = llama(), [prompt(1, 5), prompt(1, 9)]
    with torch.compiler.set_stance("force_eager"):
        expected = replies(model, calls)
    assert all(map(torch.equal, replies(mylib.compile(model), calls), expected))
    assert asked == [None, True]


@pytest.mark.slow
def test_warm(all_compiled):
    model = llama().train()
    state = torch.get_rng_state()
    mylib.compile(model, warm=True)
    assert torch.equal(state, torch.get_rng_state()) and all(x.training for x in model.modules())
    with all_compiled(model, len(mylib.status(model).graphs)):
        calls = [prompt(1, 7), prompt(3, 12, 4), prompt(1, 5) | {"num_beams": 2}]
        replies(model.eval(), calls)


@pytest.mark.slow
def test_t5(all_compiled):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(**sizes, vocab_size=300, decoder_start_token_id=0, eos_token_id=None)
    model = hf.T5ForConditionalGeneration(config).eval()
    calls = [prompt(1, length) for length in (9, 4, 20)]
    assert_same_replies(model, calls, all_compiled(model, 3))


def test_whisper(all_compiled):
    sizes = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 20, "vocab_size": 300}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    model = hf.WhisperForConditionalGeneration(config).eval()
    calls = [{"input_features": torch.randn(count, 8, 40)} for count in (2, 3, 5)]
    calls.append(calls[0] | {"num_beams": 2, "max_new_tokens": 7})
    assert_same_replies(model, calls, all_compiled(model, 4))


@pytest.mark.parametrize("tokens", [[3], [0, 299, 3], [-1, 300, 7], []])
def test_forbidden_tokens_are_those_of_transformers(tokens):
    from mylib.integrations.transformers.processors import QuickProcessors

    class Own(hf.SuppressTokensLogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores.mul_(2)

    ids = torch.tensor(tokens, dtype=torch.long)
    for processor in (
        hf.MinLengthLogitsProcessor(4, ids),
        hf.MinNewTokensLengthLogitsProcessor(2, 3, ids),
        hf.SuppressTokensAtBeginLogitsProcessor(tokens, 3),
        hf.SuppressTokensLogitsProcessor(tokens),
    ):
        for length in range(1, 7):
            arguments = torch.ones(2, length, dtype=torch.long), torch.randn(2, 300)
            both = [processor, Own([1])]
            expected = hf.LogitsProcessorList(both)(*copy.deepcopy(arguments))
            assert torch.equal(QuickProcessors(both)(*arguments), expected)
