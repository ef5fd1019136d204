"""Any module: it stays the model, and says what it leaves in eager."""

import copy
import inspect
import io
import pickle
import sys
import time

import pytest
import torch
from torch import nn, randn

import mylib
from mylib.integrations import progress, torch_private
from tests.helpers import ALWAYS

pytestmark = pytest.mark.core
LINEAR = ("linear",)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Dropout(0.5))
        self.decoder = nn.Sequential(nn.Linear(48, 32), nn.Tanh())

    def forward(self, x, scale=1.0):
        return self.decoder(self.encoder(x)) * scale

    def encode(self, x):
        return self.encoder(x)


@pytest.fixture
def model(no_codegen):
    with torch.no_grad():
        yield Autoencoder().eval()


def test_any_batch_and_length(model, all_compiled):
    inputs = [randn(*shape, 32) for shape in ((5, 5), (2, 9), (32, 48))]
    expected = [(model(x), model.encode(x)) for x in inputs]
    assert mylib.compile(model) is model
    with all_compiled(model, 2, LINEAR):
        torch.testing.assert_close([(model(x), model.encode(x)) for x in inputs], expected)
    assert not any(map(vars, inputs))


def test_settings_are_left_alone(model):
    def settings():
        return [x.get_config_copy() for x in (torch._dynamo.config, torch.fx.experimental._config)]

    before = settings()
    mylib.compile(model)(randn(4, 32))
    assert settings() == before and mylib.status(model).graphs


def test_a_copy_has_its_own_weights(model, all_compiled):
    x = randn(4, 32)
    original = mylib.compile(model)(x)
    twin = copy.deepcopy(model)
    twin.decoder[0].weight.neg_()
    twin.decoder[0].bias.neg_()
    with all_compiled(twin, 1, LINEAR):
        torch.testing.assert_close((twin(x), model(x)), (-original, original))
    mylib.uncompile(twin)
    assert mylib.status(model).is_compiled and not mylib.status(twin).is_compiled


def test_what_is_stored_is_the_plain_model(model):
    x, names, signature = randn(4, 32), list(model.state_dict()), inspect.signature(model.forward)
    expected = mylib.compile(model)(x)
    stored = pickle.dumps(model)
    assert b"mylib" not in stored
    loaded = pickle.loads(stored)
    model.decoder[0].weight.zero_()
    torch.testing.assert_close(loaded(x), expected)
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (names, signature)
    assert type(model) is Autoencoder


def test_a_replica_of_data_parallel_does_not_call_the_original(model):
    with pytest.warns(mylib.FallbackWarning, match="DataParallel"):
        replica = mylib.compile(model)._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_hooks_and_modes_after_the_first_call(model):
    x = randn(64, 32)
    first = mylib.compile(model)(x)
    hook = model.decoder[0].register_forward_hook(lambda module, args, y: -y)
    torch.testing.assert_close(model(x), -first)
    hook.remove()
    assert not torch.allclose(model.train()(x), first)
    assert torch.equal(model.eval()(x), first)


def test_a_second_call_and_the_way_back(model):
    x, attributes = randn(4, 32), set(vars(model))
    mylib.compile(model)(x)
    mylib.compile(model)(x)
    assert len(mylib.status(model).graphs) == 1
    mylib.compile(model, options={"mylib.disable": ["linear"]})(x)
    assert len(mylib.status(model).graphs) == 1 and not mylib.status(model).counts()
    assert mylib.uncompile(model) is model and set(vars(model)) == attributes
    assert "runs in eager" in str(mylib.status(model))


def test_the_way_back_from_under_a_wrapper(model, monkeypatch):
    inner = mylib.compile(model).forward
    model.forward = lambda x: inner(x)
    mylib.uncompile(model)
    monkeypatch.setattr(torch_private, "compile_apart", None)
    assert model(randn(4, 32)).shape == (4, 32)


def test_other_tracers_and_the_tools_see_the_plain_model(model):
    x = randn(4, 32)
    expected = model(x)
    mylib.compile(model, options=ALWAYS)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    assert mylib.explain(model, x).counts() == {"mylib::linear": 2}
    assert not mylib.status(model).graphs


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_one_warning_names_what_is_eager(no_codegen, in_a_loop):
    class Branching(Autoencoder):
        def step(self, x):
            return x if x.sum() > 0 else -x

        def forward(self, x):
            for _ in range(2 * in_a_loop):
                x = self.step(x)
            return self.step(self.encoder(x))

    model = mylib.compile(Branching())
    with pytest.warns(mylib.FallbackWarning) as caught:
        for rows in (4, 7, 1):
            model(randn(rows, 32))
    (warning,) = (str(x.message) for x in caught if x.category is mylib.FallbackWarning)
    assert "Branching.forward runs in eager, at test_modules.py:" in warning
    assert "ata-dependent" in warning and "ata-dependent" in str(mylib.status(model))


def test_too_many_graphs_warn(model, monkeypatch):
    monkeypatch.setattr(torch_private, "MOST_GRAPHS", 1)
    mylib.compile(model)(randn(4, 32))
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(mylib.FallbackWarning, match="limit"),
    ):
        model(randn(4, 3, 32))


def test_bad_arguments(model):
    with pytest.raises(TypeError, match=r"use torch\.compile"):
        mylib.compile(torch.sin)
    with pytest.raises(TypeError, match="Pass the model itself"):
        mylib.compile(torch.compile(model))
    with pytest.raises(ValueError, match=r"mylib\.select"):
        mylib.compile(model, options={"mylib.selct": "auto"})
    with pytest.warns(mylib.FallbackWarning, match="knows no inputs"):
        mylib.compile(model, warm=True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_SECONDS", 0.001)
    with progress.shown("compiling \x1b[2J"):
        deadline = time.monotonic() + (30 if is_terminal else 0.05)
        while not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.005)
    assert ("mylib: compiling" in stream.getvalue()) == is_terminal
    assert "\x1b[2J" not in stream.getvalue()


def test_status_of_a_graph_from_the_cache():
    def status():
        torch.compiler.reset()
        model = mylib.compile(nn.Sequential(nn.Linear(32, 40), nn.GELU()), options=ALWAYS)
        with torch.no_grad():
            model(randn(4, 32))
        return mylib.status(model), torch._dynamo.utils.counters["aot_autograd"][
            "autograd_cache_hit"
        ]

    (first, hits), (second, later_hits) = status(), status()
    assert later_hits == hits + 1
    assert first.counts() == second.counts() == {"mylib::linear": 1}
    assert "1 linear" in str(second)
