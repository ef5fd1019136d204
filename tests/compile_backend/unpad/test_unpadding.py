"""Tokens that no result depends on are left out, and only those."""

import copy
import math
import random

import pytest
import torch
from torch import randn

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.unpad import unpadding
from tests.compile_backend.unpad.encoders import (
    ATTENTIONS,
    LEAKY_ATTENTIONS,
    POOLINGS,
    WIDTH,
    Encoder,
    masks,
)
from tests.helpers import ALWAYS

LINEAR = ALWAYS | {"mylib.only": ["linear"]}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(unpadding, "LEAST_WORK", 1)
    with torch.no_grad():
        yield


def notes_of(model, shapes=((3, 10),), options=LINEAR, dynamic=False):
    """After holding one graph against eager under every kind of mask."""
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, options=options, dynamic=dynamic)
    stance = "default"
    for shape in shapes:
        for keep in masks(*shape):
            x = randn(*shape, WIDTH)
            with torch.compiler.set_stance(stance):
                got, stance = compiled(x, keep), "fail_on_recompile"
            expected = model(x, keep)
            torch.testing.assert_close(got, expected, equal_nan=True, check_stride=shape[0] > 1)
    return " ".join(recorder.notes)


def rows_multiplied(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    events = (x for x in profile.events() if "linear" in x.name and x.name.startswith("mylib::"))
    return {math.prod(x.input_shapes[0][:-1]) for x in events}


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_each_attention_under_a_classifier(attention):
    notes = notes_of(Encoder(ATTENTIONS[attention], POOLINGS["first"]))
    assert "5 linear layer(s) skip" in notes and "3 linear layer(s) run on token 0" in notes


@pytest.mark.parametrize("pooling", [name for name in POOLINGS if name != "first"])
def test_each_pooling(pooling):
    model = Encoder(ATTENTIONS["sdpa"], POOLINGS[pooling], depth=1)
    assert notes_of(model) == "4 linear layer(s) skip the padding."


@pytest.mark.parametrize("attention", LEAKY_ATTENTIONS)
def test_padding_that_shows(attention):
    assert notes_of(Encoder(LEAKY_ATTENTIONS[attention], POOLINGS["mean"], depth=1), [(8, 8)])


@pytest.mark.parametrize(
    "pooling",
    [
        lambda h, keep: (h[:, 0], h),
        lambda h, keep: h.mean(1),
        lambda h, keep: h.masked_fill(keep[..., None], 0) + h,
        lambda h, keep: (h > 0).where(h > 1, keep[..., None]),
        lambda h, keep: h * (h.sum(-1, keepdim=True) > 0),
        lambda h, keep: h.mul_(keep[..., None])[:, 0] + h[:, 1],
    ],
)
def test_results_that_show_every_token(pooling):
    assert not notes_of(Encoder(ATTENTIONS["sdpa"], pooling, depth=1))


def test_zeros_of_dead_tokens_lead_to_no_nan():
    linear = torch.nn.Linear(WIDTH, WIDTH)

    def model(x, keep):
        scores = linear(x) @ x.mT
        return ((scores / scores.abs().amax(-1, keepdim=True)) * keep[..., None]).sum(1)

    assert notes_of(model)


def test_a_nan_in_the_padding_of_an_input_spreads_as_in_eager():
    model, x = Encoder(ATTENTIONS["sdpa"], POOLINGS["mean"], depth=1), randn(3, 10, WIDTH)
    x[1, -1, 3], keep = math.nan, masks(3, 10)[0]
    got = torch.compile(model, backend=Recorder(), options=LINEAR)(x, keep)
    assert got.isnan().any(1).tolist() == [False, True, False]


def test_one_graph_serves_all_sizes():
    model = Encoder(ATTENTIONS["rotated"], POOLINGS["first"], depth=1)
    assert "skip" in notes_of(model, [(3, 10), (5, 7), (2, 33)], ALWAYS, dynamic=True)


def test_one_sequence_is_packed_if_its_first_call_is_padded():
    model = Encoder(ATTENTIONS["sdpa"], POOLINGS["mean"], depth=1)
    assert notes_of(model, [(1, 24)])
    report = mylib.explain(model, (randn(1, 24, WIDTH), torch.ones(1, 24, dtype=torch.bool)))
    assert "padding" not in str(report)


def test_training_and_the_option_keep_every_token():
    model, args = (
        Encoder(ATTENTIONS["sdpa"], POOLINGS["mean"], 1),
        (randn(3, 8, 16), masks(3, 8)[0]),
    )
    assert "skip the padding" in str(mylib.explain(model, args, options=LINEAR))
    assert "padding" not in str(mylib.explain(model, args, options=LINEAR | {"mylib.unpad": False}))
    with torch.enable_grad():
        assert "padding" not in str(mylib.explain(model, args, options=LINEAR))


def test_a_guard_on_the_count_of_tokens_undoes_it(monkeypatch):
    compile = Recorder.compile

    def guarding(self, compilation, module, inputs, config):
        assert all(x > 3 for x in inputs if isinstance(x, torch.SymInt))
        return compile(self, compilation, module, inputs, config)

    monkeypatch.setattr(Recorder, "compile", guarding)
    assert not notes_of(Encoder(ATTENTIONS["sdpa"], POOLINGS["mean"], depth=1))


@pytest.mark.core
def test_layers_through_inductor():
    model, x = Encoder(ATTENTIONS["sdpa"], POOLINGS["first"], depth=9), randn(4, 12, WIDTH)
    exact, compiled = (
        copy.deepcopy(model).double(),
        torch.compile(model, backend="mylib", options=ALWAYS),
    )
    for keep in masks(4, 12):
        torch.testing.assert_close(
            compiled(x, keep), exact(x.double(), keep).float(), rtol=0, atol=1e-4
        )
    keep = torch.arange(12) < torch.tensor([[3], [5], [1], [2]])
    assert rows_multiplied(lambda: compiled(x, keep)) == {11, 4}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_encoders(seed):
    draw = random.Random(seed)
    attentions = [*ATTENTIONS.values()] * 3 + [*LEAKY_ATTENTIONS.values()]
    model = Encoder(None, draw.choice([*POOLINGS.values()]), depth=draw.randint(1, 3))
    for layer in model.layers:
        layer.attention = draw.choice(attentions)
    shape = draw.choice([(2, 2), (8, 8), (2, 16), (3, 10), (1, 24)])
    dynamic = draw.random() < 0.4 and shape[0] != shape[1]
    assert notes_of(model, [shape], ALWAYS, dynamic) or shape[0] == 1
