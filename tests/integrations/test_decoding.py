"""Our loop of `generate` beside transformers' own."""

import copy
import threading

import pytest
import torch
from torch import nn

import mylib
from tests.helpers import ALWAYS
from tests.integrations.models import SIZES, hf, llama, prompt, tokenizer


class Recording(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def counted(monkeypatch, owner, name):
    """Gives a list with each call's result."""
    results, plain = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: results.append(plain(*a, **k)) or results[-1])
    return results


def reply(model, call):
    torch.manual_seed(1)
    return model.generate(**{"max_new_tokens": 12} | call)


@pytest.fixture
def own_steps(monkeypatch):
    """Nothing is compiled, since only the loop matters."""
    from mylib.integrations.functions import Function
    from mylib.integrations.transformers import kv_cache, steps

    monkeypatch.setattr(kv_cache, "_FIRST_ROOM", 4)
    monkeypatch.setattr(Function, "__call__", lambda _, plain, a, k, **__: plain(*a, **k))
    return counted(monkeypatch, steps.Steps, "next")


def model_of(family):
    if family == "T5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
        config = hf.T5Config(**sizes, vocab_size=300, decoder_start_token_id=0, eos_token_id=None)
        return hf.T5ForConditionalGeneration(config).eval()
    sizes = SIZES | {"initializer_range": 0.3}  # so that the mask and the positions matter
    config = getattr(hf, f"{family}Config")(**sizes, num_key_value_heads=2, eos_token_id=None)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "T5"])
def test_the_same_tokens(family, own_steps):
    eager = model_of(family)
    model = mylib.compile(copy.deepcopy(eager))
    ends = {"eos_token_id": list(range(5, 300, 9)), "pad_token_id": 1, "do_sample": True}
    for call in (
        prompt(1, 5),
        prompt(1, 1) | {"max_new_tokens": 2},
        prompt(3, 7, 4) | {"max_new_tokens": 30},
        prompt(2, 6, 1) | {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        prompt(2, 6) | {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        prompt(4, 6, 2) | ends | {"min_new_tokens": 3, "max_new_tokens": 60},
        {"inputs_embeds": torch.randn(2, 5, 64)},
    ):
        own_steps.clear()
        assert torch.equal(reply(model, call), reply(eager, call))
        assert own_steps


def test_callbacks_see_what_they_see_in_transformers(own_steps):
    def seen_by_callbacks(model):
        seen, streamer = [], Recording()

        def processor(input_ids, scores):
            seen.append((input_ids.tolist(), scores.argmax(-1).tolist()))
            return scores.roll(1, -1)

        def criterion(input_ids, scores):
            seen.append((input_ids.tolist(), scores))
            return torch.tensor([input_ids.shape[1] == 8, input_ids.shape[1] == 11])

        call = inputs | {"logits_processor": [processor], "stopping_criteria": [criterion]}
        tokens = reply(model, call | {"streamer": streamer, "eos_token_id": 299})
        return tokens.tolist(), seen, streamer

    eager, inputs = model_of("Llama"), prompt(2, 5, 1)
    assert seen_by_callbacks(mylib.compile(copy.deepcopy(eager))) == seen_by_callbacks(eager)
    assert len(own_steps) == 5


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"num_beams": 2},
        lambda: {"generation_config": hf.GenerationConfig(num_beams=2, max_new_tokens=5)},
        lambda: {"use_cache": False, "streamer": Recording()},
        lambda: {"cache_implementation": "static", "streamer": Recording()},
        lambda: {"prompt_lookup_num_tokens": 2},
        lambda: {"tokenizer": tokenizer(), "max_new_tokens": 3},
        lambda: {"custom_generate": lambda model, input_ids, **_: input_ids + 1},
    ],
)
def test_other_calls_are_left_to_transformers(settings, own_steps):
    eager, inputs, ours, theirs = model_of("Llama"), prompt(1, 5), settings(), settings()
    model = mylib.compile(copy.deepcopy(eager))
    assert torch.equal(reply(model, inputs | ours), reply(eager, inputs | theirs))
    assert ours.get("streamer") == theirs.get("streamer") and not own_steps


def test_steps_are_replayed_only_while_nothing_could_have_changed(monkeypatch):
    from mylib.integrations.transformers import kv_cache
    from mylib.runtime.replay import Replay

    def swap(layer):
        layer.weight = nn.Parameter(layer.weight * -80)

    def move(layer):
        layer.weight.data = layer.weight.data / -80

    def write(layer):
        layer.weight.data.mul_(-80)

    def changing(model, after, how):
        """As another thread would, and at a known step. It passes for transformers' own."""

        def change():
            how(model.model.layers[0].mlp.down_proj)

        class Streamer(Recording):
            __module__ = "transformers.generation.streamers"

            def put(self, tokens):
                self.append(tokens)
                if len(self) == after:
                    (thread := threading.Thread(target=change)).start()
                    thread.join()

        return inputs | {"streamer": Streamer()}

    def assert_same(call, eagers_call=None):
        replays.clear()
        assert torch.equal(reply(model, call), reply(eager, eagers_call or call))

    monkeypatch.setattr(kv_cache, "_FIRST_ROOM", 8)
    eager, inputs = llama(initializer_range=0.3), prompt(1, 4) | {"max_new_tokens": 30}
    model = mylib.compile(copy.deepcopy(eager), options=ALWAYS)
    replays = counted(monkeypatch, Replay, "__call__")
    for _ in range(2):
        assert_same(inputs)
    assert len(replays) > 15 and all(logits is not None for logits in replays)

    assert_same(inputs | {"streamer": Recording()})
    assert not replays
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(1)):
        assert_same(inputs)
    assert len(calls) == 30 and not replays

    for how in swap, move, write:
        unchanged = reply(eager, inputs)
        assert_same(changing(model, 20, how), changing(eager, 20, how))
        assert sum(logits is None for logits in replays) == (how is not write)
        assert not torch.equal(reply(eager, inputs), unchanged)
