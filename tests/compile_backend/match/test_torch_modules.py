"""PyTorch's own transformer modules, each of which reaches the graph as one call."""

import pytest
import torch
from torch import nn, randn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, fused, kernels_that_run, trained, with_gradients

PADDING = torch.arange(11) >= torch.tensor([[11], [7]])
LATER = torch.ones(11, 11, dtype=torch.bool).triu(1)
TRAINED = {"mylib::attention", "mylib::attention_backward"}


def as_function(module, call):
    """Of the input and the parameters, so that the oracle can widen those."""
    names = [name for name, _ in module.named_parameters()]

    def function(x, *parameters):
        given = dict(zip(names, parameters, strict=True))
        return call(lambda *args, **kwargs: functional_call(module, given, args, kwargs), x)

    return function, *(p.detach() + randn(p.shape) / 8 for p in module.parameters())


def check(judge, module, call, x, **keywords):
    function, *parameters = as_function(module, call)
    return judge(function, x, *(p.to(x.dtype) for p in parameters), **keywords)


def layer(**settings):
    return nn.TransformerEncoderLayer(32, 2, 48, **{"dropout": 0.0, "batch_first": True} | settings)


ATTENTION_CALLS = {
    "plain": lambda m, x: m(x, x, x, need_weights=False)[0],
    "weights dropped": lambda m, x: m(x, x, x)[0],
    "padding": lambda m, x: m(x, x, x, PADDING, need_weights=False)[0],
    "both masks": lambda m, x: m(x, x, x, PADDING, attn_mask=LATER)[0],
    "causal": lambda m, x: m(x, x, x, attn_mask=LATER, is_causal=True, need_weights=False)[0],
    "across": lambda m, x: m(x[:, :5], x, x * 2, need_weights=False)[0],
}


@pytest.mark.parametrize("name", ATTENTION_CALLS)
def test_multihead_attention(name):
    module, call = nn.MultiheadAttention(32, 2, batch_first=True), ATTENTION_CALLS[name]
    assert check(trained, module, call, randn(2, 11, 32)).counts().keys() >= TRAINED
    assert "mylib::attention" in check(fused, module.eval(), call, randn(2, 11, 32)).counts()


@pytest.mark.parametrize("average", [False, True])
def test_returned_weights_keep_attention_apart(average):
    def call(module, x):
        return module(x, x, x, average_attn_weights=average)

    module = nn.MultiheadAttention(32, 2, batch_first=True)
    assert "mylib::attention" not in check(trained, module, call, randn(2, 11, 32)).counts()
    assert "mylib::attention" not in check(fused, module.eval(), call, randn(2, 11, 32)).counts()


@pytest.mark.core
def test_encoder_layer():
    def call(module, x):
        return module(x, src_key_padding_mask=PADDING)

    report = check(trained, layer(), call, randn(2, 11, 32))
    assert report.counts().keys() >= TRAINED | {"mylib::add_layer_norm_backward"}
    counts = check(fused, layer().eval(), call, randn(2, 11, 32)).counts()
    assert (counts["mylib::attention"], counts["mylib::linear"]) == (1, 4)


@pytest.mark.parametrize("training", [False, True])
def test_other_lengths_need_no_new_graph(training):
    module, recorder = nn.MultiheadAttention(32, 2, batch_first=True).train(training), Recorder()

    def function(x):
        return module(x, x, x, need_weights=False)[0]

    compiled = torch.compile(function, backend=recorder, options=ALWAYS)
    for x in (randn(2, 11, 32), randn(2, 70, 32)):
        torch._dynamo.mark_dynamic(x, 1)
        with torch.set_grad_enabled(training):
            torch.testing.assert_close(compiled(x), function(x))
    assert len(recorder.journals) == recorder.report().counts()["mylib::attention"] == 1


MASKS = {
    "none": {},
    "causal": {"src_mask": LATER},
    "both": {"src_mask": LATER, "src_key_padding_mask": PADDING},
    "for each head": {"src_mask": torch.stack([LATER, LATER.T] * 2)},
    "a row with no key": {"src_key_padding_mask": torch.arange(11) >= torch.tensor([[0], [7]])},
    "floats, which hide a key": {"src_mask": LATER * -0.5},
}


@pytest.mark.parametrize("name", MASKS)
def test_fast_path(name):
    module = layer(norm_first=name in ("none", "both"), activation="gelu").eval()
    report = check(fused, module, lambda m, x: m(x, **MASKS[name]), randn(2, 11, 32))
    assert report.counts()["mylib::attention"] == 1


def test_the_fast_path_stays_where_no_op_is_wanted():
    with torch.no_grad(), torch.profiler.profile() as profile:
        options = ALWAYS | {"mylib.only": []}
        torch.compile(layer().eval(), backend=Recorder(), options=options)(randn(2, 11, 32))
    assert "aten::_transform_bias_rescale_qkv" in {event.name for event in profile.events()}


def test_dropout_stays_in_an_unfolded_layer():
    module, recorder = nn.MultiheadAttention(32, 2, dropout=0.5), Recorder()
    compiled, x = torch.compile(module, backend=recorder, options=ALWAYS), randn(11, 2, 32)
    first, second = (compiled(x, x, x, need_weights=False)[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert recorder.report().counts().keys() >= TRAINED


@pytest.mark.parametrize("region", ["autocast", "checkpoint"])
def test_a_layer_in_a_region(region):
    module, recorder = layer(), Recorder()

    def function(x):
        if region == "checkpoint":
            return checkpoint(module, x, use_reentrant=False)
        with torch.autocast("cpu", torch.bfloat16):
            return module(x)

    x = [randn(2, 11, 32)]
    got = with_gradients(torch.compile(function, backend=recorder, options=ALWAYS), x)
    tolerance = {"atol": 5e-2, "rtol": 0} if region == "autocast" else {}
    torch.testing.assert_close(got, with_gradients(function, x), **tolerance)
    assert recorder.report().counts().keys() >= TRAINED


@pytest.mark.parametrize("training", [False, True])
def test_an_encoder_through_inductor(training):
    encoder = nn.TransformerEncoder(layer(), 1, enable_nested_tensor=False).train(training)
    compiled, x = torch.compile(encoder, backend="mylib", options=ALWAYS), randn(2, 11, 32)

    def run(model):
        if training:
            return with_gradients(lambda x: model(x, LATER, PADDING, False), [x])
        with torch.no_grad():
            return model(x, LATER, PADDING, False)

    torch.testing.assert_close(run(compiled), run(encoder))
    with kernels_that_run() as ran:
        run(compiled)
    assert ("mylib::attention_backward" if training else "mylib::attention") in ran
