"""`mylib.verify`, its command, and the places in `mylib.disable`, through the real Inductor."""

import copy
import inspect
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.tools.models.demo import Block
from mylib.tools.verify.call import Call
from mylib.tools.verify.judge import Judge
from tests.compile_backend.test_backend import compiled, run
from tests.helpers import ALWAYS

MARK = 1234.5  # no random sample holds it


def line_of(function, words):
    lines, start = inspect.getsourcelines(function)
    return start + next(n for n, line in enumerate(lines) if words in line)


@pytest.fixture
def product():
    """An op whose kernel is wrong only if its second operand holds `MARK`."""

    @mylib.fused_op("demo::product", examples=lambda: [(randn(4, 8), randn(8, 8))])
    def product(x: Tensor, w: Tensor) -> Tensor:
        return torch.sort(x @ w).values

    @product.kernel("cpu")
    def _(x, w):
        return torch.sort(x @ w).values * (1.01 if (w == MARK).any() else 1)

    return product


ONLY = ALWAYS | {"mylib.only": ["demo::product"]}


def weight(marked=False):
    w = randn(8, 8) / 3
    w[0, 0] = MARK if marked else w[0, 0]
    return w


class Layer(nn.Module):
    def __init__(self, marked=False):
        super().__init__()
        self.w = nn.Parameter(weight(marked))

    def forward(self, x):
        return torch.sort(x @ self.w).values


@pytest.mark.core
@torch.no_grad()
def test_names_one_of_many_layers_on_a_line(product):
    model, x = nn.Sequential(*(Layer(n == 10) for n in range(16))), randn(4, 8)
    result = mylib.verify(model, x, options=ONLY)
    (fault,) = result.faults
    line = line_of(Layer.forward, "sort")
    assert not result
    assert not result.ok
    assert (fault.op, fault.file, fault.line) == ("demo::product", __file__, line)
    assert (fault.site, fault.sites, fault.module) == (11, 16, "10")
    assert result.compiles <= math.log2(16) + 3
    assert result.remedy == {"mylib.disable": [f"demo::product@test_verify.py:{line}"]}
    for words in (f"test_verify.py:{line}", "torch.sort(x @ self.w)", json.dumps(result.remedy)):
        assert words in str(result)


@torch.no_grad()
def test_two_faults_across_a_graph_break(product):
    def model(x, good, bad):
        first = torch.sort(x @ bad).values
        second = torch.sort(x @ good).values
        torch._dynamo.graph_break()
        third = product(x, bad)
        return first, second, third

    args = randn(4, 8), weight(), weight(True)
    result = mylib.verify(model, args, options=ONLY)
    assert [f.line for f in result.faults] == [line_of(model, f"{n} =") for n in ("first", "third")]
    got, ran = run(compiled(model, ONLY | result.remedy), *args)
    assert ran == ["demo::product"]
    torch.testing.assert_close(got[2], product.reference(args[0], args[2]))


@torch.no_grad()
def test_a_place_tells_equal_graphs_apart(product):
    def one(x, w):
        return torch.sort(x @ w).values

    def other(x, w):
        return torch.sort(x @ w).values

    place = f"demo::product@tests/tools/test_verify.py:{line_of(one, 'sort')}"
    options, args = ONLY | {"mylib.disable": [place]}, (randn(4, 8), weight())
    assert [run(compiled(f, options), *args)[1] for f in (one, other)] == [[], ["demo::product"]]


def test_a_wrong_backward_behind_a_closure():
    @mylib.fused_op("demo::scaled", examples=lambda: [(randn(4, 8), randn(4, 8))])
    def scaled(x: Tensor, w: Tensor) -> Tensor:
        return torch.atan2(x, w)

    @scaled.backward
    def backward(grads, inputs, outputs, saved, needs_grad):
        x, w = inputs
        share = grads[0] / (x * x + w * w)
        return share * w, -share * x

    scaled.kernel("cpu")(lambda x, w: torch.atan2(x, w))

    @backward.kernel("cpu")
    def _(grads, inputs, outputs, saved, needs_grad):
        x, w = inputs
        share = grads[0] / (x * x + w * w)
        return share * w, share * x * (1 if (w == MARK).any() else -1)

    layer = Layer(True)
    options = ALWAYS | {"mylib.only": ["demo::scaled"]}
    result = mylib.verify(lambda x: torch.atan2(x, layer.w), randn(8, 8), options=options)
    (fault,) = result.faults
    assert (fault.op, fault.stage) == ("demo::scaled_backward", "backward")
    assert fault.difference.startswith("gradient of layer.w at")
    assert result.remedy
    assert layer.w.grad is None


@torch.no_grad()
def test_a_kernel_that_raises(product):
    @product.kernel("cpu")
    def _(x, w):
        assert not (w == MARK).any(), "planted\x1b[2J"
        return torch.sort(x @ w).values

    result = mylib.verify(nn.Sequential(Layer(), Layer(True)), randn(4, 8), options=ONLY)
    assert result.faults[0].site == 2
    assert "it raises AssertionError: planted\\x1b" in str(result)


@torch.no_grad()
def test_a_direct_call_outside_every_graph(product):
    @torch.compiler.disable
    def model(x, good, bad):
        y = product(x, good)
        return product(y, bad)

    result = mylib.verify(lambda *xs: model(*xs), (randn(4, 8), weight(), weight(True)))
    (fault,) = result.faults
    assert (fault.stage, fault.line, fault.disable) == ("eager", line_of(model, "y, bad"), None)


@torch.no_grad()
def test_plain_inductor_differs_too(product):
    def model(x, w):
        return torch.sort(x @ w).values, int(torch.compiler.is_compiling()), None

    result = mylib.verify(model, (randn(4, 8), weight()), options=ONLY)
    assert result.differences == ["output[1] is 1 where eager gives 0"]
    assert not result.faults
    assert "Plain Inductor differs too" in str(result)


@torch.no_grad()
def test_a_fault_that_only_a_buffer_shows(product):
    layer, cache = Layer(True), nn.Module()
    cache.register_buffer("rows", torch.zeros(4, 8))

    def model(x):
        cache.rows.copy_(layer(x))

    result = mylib.verify(model, randn(4, 8), options=ONLY)
    assert result.faults[0].difference.startswith("mutated cache.rows at")
    assert not cache.rows.any()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.last.weight = self.first.weight
        self.history, self.calls = [], 0

    def forward(self, x, alias):
        alias.mul_(2)
        h = checkpoint(lambda x: self.first(x.float()), x + torch.rand(8), use_reentrant=False)
        self.history.append(h.detach())
        self.calls += 1
        return {"y": self.last(F.dropout(self.norm(h))), "calls": self.calls}


def test_leaves_everything_as_it_was():
    model, x = Stateful(), randn(6, 8)
    model.last.bias.grad = torch.ones(8)
    pending = model.last(x).sum()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    result = mylib.verify(model.forward, (x, x[:2]), options=ALWAYS)
    assert result, result
    assert not result.notes  # as there would be if float64 had drawn other numbers
    assert (result.outputs, result.mutated, result.gradients) == (2, 6, 5)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, atol=0, rtol=0
    )
    assert (model.history, model.calls, model.first.weight.grad) == ([], 0, None)
    assert model.last.weight is model.first.weight
    assert model.last.bias.grad.tolist() == [1] * 8
    pending.backward()  # autograd would refuse if a saved tensor had been written


@pytest.mark.parametrize("how", ["wrapper", "in place", "function"])
@torch.no_grad()
def test_a_compiled_model_gives_its_options_and_stays_compiled(product, how):
    model, x = Layer(True), randn(4, 8)
    if how == "in place":
        model.compile(backend="mylib", options=ONLY)
    else:
        model = compiled(model if how == "wrapper" else model.forward, ONLY)
    model(x)
    assert mylib.verify(model, x).faults[0].op == "demo::product"
    counters.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(model, x)[1] == ["demo::product"]


def test_no_false_alarm_on_a_transformer():
    with torch.autocast("cpu"):
        result = mylib.verify(Block(32, 2), randn(2, 9, 32, requires_grad=True), options=ALWAYS)
    assert result, result
    assert (result.gradients, result.counts["mylib::attention_backward"]) == (13, 1)


def objections(model, args, change):
    """What the judge says of an eager run whose output went through `change`."""
    call = Call(model, args, {})
    judge = Judge(call)
    results = call.run(call.memory)
    assert not list(judge.objections(results))
    change(results.values)
    return list(judge.objections(results)), judge.notes


def test_a_whole_training_step():
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(layer.parameters())

    def step(x):
        loss = layer(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    assert objections(step, [randn(3, 4)], lambda v: v["mutated layer.bias"].add_(1e-3))[0]
    assert not optimizer.state


def test_a_mask_does_not_hide_an_error():
    def model(x):
        return x.exp().masked_fill(x < 0, torch.finfo(x.dtype).min)

    assert objections(model, [randn(9)], lambda values: values["output"].add_(1e-3))[0]


def test_a_gradient_that_cancels_is_judged_at_the_size_of_the_others():
    def model(x, shift):
        return (x + shift).softmax(-1)

    args = [randn(4, 9, requires_grad=True), randn(4, 1, requires_grad=True)]
    for error, count in ((1e-8, 0), (1e-4, 1)):
        found, _ = objections(model, args, lambda v, e=error: v["gradient of args[1]"].add_(e))
        assert len(found) == count


def test_a_model_that_refuses_float64():
    def model(x):
        assert x.element_size() == 4
        return x.sin()

    found, notes = objections(model, [randn(9)], lambda values: values["output"].add_(1e-4))
    assert "where eager gives" in found[0]
    assert "does not run in float64" in notes[0]


def test_a_cache_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 20}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(20, (1, 5))
    name = "mutated cache.layers[0].keys"
    with torch.no_grad():
        cache = model(ids).past_key_values
        found, notes = objections(
            lambda: model(ids, past_key_values=cache).logits, [], lambda v: v[name].mul_(1.001)
        )
    assert found[0].startswith(name)
    assert (cache.get_seq_length(), notes) == (5, [])


@pytest.mark.parametrize(
    ("model", "args", "options", "error", "words"),
    [
        (torch.mm, [randn(2, 3)] * 2, {}, RuntimeError, "cannot be multiplied"),
        (
            lambda: torch.tensor([random.SystemRandom().random() for _ in range(64)]),
            [],
            {},
            ValueError,
            "disagree",
        ),
        (3, [], {}, ValueError, "module or a function"),
        (torch.sin, {"input": randn(2)}, {}, ValueError, "as `kwargs`"),
        (nn.LazyLinear(2), [randn(2)], {}, ValueError, "model.weight is not initialized"),
        (torch.sin, [randn(2)], {"max_autotun": True}, ValueError, "option max_autotun$"),
        (torch.sin, [randn(2)], {"mylib.disable": ["linear@a.py"]}, ValueError, "has the form"),
        (torch.sin, [randn(2)], {"mylib.disable": ["liner@a.py:1"]}, ValueError, "mean 'linear'"),
        (torch.sin, [randn(2)], {"mylib.only": ["linear@a.py:1"]}, ValueError, "Only mylib.dis"),
    ],
)
def test_errors_that_are_the_users(model, args, options, error, words):
    with pytest.raises(error, match=words):
        mylib.verify(model, args, options=options)


def test_command(command, product, tmp_path):
    source = f"import torch\nfrom {__name__} import Layer\n"
    source += "def make(): return Layer(True), torch.randn(4, 8)"
    (tmp_path / "model.py").write_text(source)
    words = ["verify", "model.py:make", "--option", "mylib.select=always"]
    words += ["--option", "mylib.only=demo::product"]
    code, out = command(*words, "--json")
    data = json.loads(out)
    assert (code, data["format"], data["ok"], data["gradients"]) == (1, 1, False, 0)
    code, out = command(
        *words, "--option", f"mylib.disable={data['faults'][0]['disable']}", "--train"
    )
    assert code == 0
    assert "1 gradient(s)" in out
    assert "KEY=VALUE" in command("verify", "--option", "fast")[0]
