"""Matchers, patterns and users' kernels are claims, and are held against what they replace."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from mylib.compile_backend import memory, torch_private
from mylib.compile_backend.confirm import confirmer
from mylib.compile_backend.confirm.shrink import resizings
from mylib.compile_backend.form.normalize import short_name
from mylib.registry.definition import library_calls
from tests.helpers import ALWAYS, fused, kernels_that_run, trained

RULES = {"mylib.select": "rules", "mylib.strict": True}


def declare():
    @mylib.fused_op("demo::scaled_sine")
    def op(x: Tensor, gain: float = 1.0) -> Tensor:
        return (x * gain).sin()

    op.kernel("cpu")(lambda x, gain=1.0: (x.double() * gain).sin().to(x.dtype))
    return op


def skipping_steps(op):
    """Plants a matcher that takes whatever lies between a product and a sine for nothing."""

    @op.matcher(anchor="sin")
    def _(sine):
        term = sine.args[0]
        while term.op != "mul" and term.args:
            term = term.args[0]
        return mylib.Found(sine, x=term.args[0], gain=term.args[1]) if term.args else None


@pytest.mark.parametrize(
    "between",
    [
        lambda h: h + 1e-3,
        lambda h: h.half().to(h.dtype),
        lambda h: h.clamp(max=20),
        lambda h: h.flip(0),
        lambda h: h.T,
    ],
)
@pytest.mark.parametrize("options", [ALWAYS, RULES])
def test_a_wrong_matcher_is_declined(between, options):
    skipping_steps(declare())
    assert fused(lambda x: (2 * x).sin(), randn(9, 9), options=options).counts()
    with pytest.warns(mylib.FallbackWarning, match=r"demo::scaled_sine is wrong about .*\.py:\d+"):
        report = fused(lambda x: between(2 * x).sin(), randn(9, 9), options=options)
    assert not report.counts()
    assert "declined: it is not confirmed" in str(report)


@pytest.mark.core
def test_a_wrong_matcher_under_inductor():
    def function(x):
        return (2 * x + 1).sin(), (3 * x).sin()

    skipping_steps(declare())
    x, compiled = randn(9), torch.compile(function, backend="mylib", options=ALWAYS)
    with pytest.warns(mylib.FallbackWarning, match="is wrong"), torch_private.uncached():
        compiled(x)
    with kernels_that_run() as ran:
        torch.testing.assert_close(compiled(x), function(x))
    assert ran == ["demo::scaled_sine"]


def test_a_claim_of_another_dtype_or_shape_is_declined():
    skipping_steps(declare())
    for between, words in [(Tensor.double, "gives float32"), (Tensor.flatten, "gives the shape")]:
        with pytest.warns(mylib.FallbackWarning, match=words):
            assert not fused(lambda x, f=between: f(2 * x).sin(), randn(3, 4)).counts()


def test_a_wrong_pattern_is_declined():
    declare().pattern(lambda x, gain=1.0: (x * gain).cos())
    with pytest.warns(mylib.FallbackWarning, match="is wrong"):
        assert not fused(lambda x: (2 * x).cos(), randn(9)).counts()


def test_a_claim_that_is_wrong_only_in_its_gradient():
    @mylib.fused_op("demo::fixed_gate")
    def op(x: Tensor) -> Tensor:
        return x * x.tanh().detach()

    op.kernel("cpu")(op.reference)
    op.backward(lambda grads, inputs, *_: grads[0] * inputs.x.tanh())
    op.matcher(anchor="tanh")(lambda term: mylib.Found(term.users[0], x=term.args[0]))
    with pytest.warns(mylib.FallbackWarning, match="gradient"):
        assert "demo::fixed_gate_backward" not in trained(lambda x: x * x.tanh(), randn(9)).counts()


def test_equal_layers_are_confirmed_once_and_no_random_number_is_drawn(monkeypatch):
    def layers(x, w):
        for activation in (F.relu, F.relu, F.relu, F.silu):
            x = activation(F.linear(x, w))
        return x

    seen, real = [], confirmer._confirm
    monkeypatch.setattr(
        confirmer, "_confirm", lambda subgraph: seen.append(subgraph) or real(subgraph)
    )
    args, state = (randn(4, 8), randn(8, 8)), torch.get_rng_state()
    assert fused(layers, *args).counts() == {"mylib::linear": 4}
    assert len(seen) == 2
    assert torch.equal(torch.get_rng_state(), state)


def shifted_loss(h, w, y):
    logits = F.linear(h, w)[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, y[:, 1:].flatten(), label_smoothing=0.1)


@pytest.mark.parametrize("training", [False, True])
def test_a_large_site_is_confirmed_at_smaller_sizes(monkeypatch, training):
    monkeypatch.setattr(memory, "MOST_BYTES", 24 << 20)
    args = randn(3, 200, 80), randn(500, 80).requires_grad_(training), torch.randint(500, (3, 200))
    report = mylib.explain(shifted_loss, args, options=ALWAYS)
    assert report.counts()["mylib::linear_cross_entropy"] == 1
    assert "too large to confirm, and was confirmed at smaller sizes" in str(report)


@pytest.mark.parametrize("width", [1152, 2048])
def test_a_large_square_weight_in_groups_is_confirmed(width):
    def function(x, w, scale):
        return F.linear(x, (w.view(width, -1, 32).float() * scale).view(width, width))

    w, scale = torch.ones(width, width, dtype=torch.int8), randn(width, width // 32, 1)
    report = mylib.explain(function, (randn(384, width), w, scale), options=ALWAYS)
    assert report.counts() == {"mylib::int8_linear": 1}
    assert "confirmed at smaller sizes" in str(report)


def test_a_large_wrong_claim_is_declined(monkeypatch):
    monkeypatch.setattr(memory, "MOST_BYTES", 768 << 10)
    skipping_steps(declare())
    assert fused(lambda x: (2 * x).sin(), randn(300, 300)).counts()
    report = fused(lambda x: (2 * x + 1).sin(), randn(300, 300))
    assert "declined: it is too large to confirm" in str(report)


def test_a_resizing_keeps_reshapes_valid():
    reshapes = [((8, 511, 4096), (4088, 4096)), ((8, 512), (4096,))]
    resizing = next(resizings({8, 511, 512, 4088, 4096}, reshapes, lambda _: True))
    assert resizing(512) - 1 == resizing(511) < 64
    assert (resizing(4088), resizing(4096)) == (8 * resizing(511), 8 * resizing(512))


@pytest.mark.parametrize("select", ["auto", "rules", "always"])
def test_a_wrong_kernel_with_a_rule_is_declined(select):
    op, options = declare(), {"mylib.select": select, "mylib.strict": True}
    op.kernel("cpu", profitable=lambda x, gain: True)(lambda x, gain: (x * gain).cos())
    with pytest.warns(mylib.FallbackWarning, match="mylib check demo::scaled_sine"):
        report = fused(lambda x: (2 * x).sin(), randn(9), options=options)
    assert "declined: kernel cpu gave a wrong result" in str(report)


def test_a_wrong_backward_kernel_with_a_rule_is_declined():
    op = declare()
    backward = op.backward(lambda grads, xs, *_: grads[0] * xs.gain * (xs.x * xs.gain).cos())
    backward.kernel("cpu", profitable=lambda *_: True)(lambda grads, *_: grads[0] * 2)
    with pytest.warns(mylib.FallbackWarning, match="wrong result"):
        report = trained(lambda x: (2 * x).sin(), randn(9), options=RULES)
    assert "demo::scaled_sine_backward" not in report.counts()


def test_a_users_kernel_for_a_built_in_op_is_checked_too(monkeypatch):
    op = mylib.ops.reverse_cumsum
    monkeypatch.setattr(op, "kernels", [])
    op.kernel("cpu", name="mine", profitable=lambda x, dim: True)(lambda x, dim: x.cumsum(dim))
    with pytest.warns(mylib.FallbackWarning, match="wrong result"):
        assert not fused(lambda x: x.flip(0).cumsum(0).flip(0), randn(9), options=RULES).counts()


@pytest.mark.parametrize(("most", "shape"), [(20_000, (20, 15)), (100, (4, 4))])
def test_at_a_very_large_site_a_kernel_is_checked_on_less(monkeypatch, most, shape):
    monkeypatch.setattr(memory, "most_bytes", lambda device: most)
    shapes = []
    declare().kernel("cpu", profitable=lambda x, gain: True)(
        lambda x, gain: shapes.append(x.shape) or (x * gain).sin()
    )
    assert mylib.explain(lambda x: (2 * x).sin(), randn(20, 30), options=RULES).counts()
    assert shapes == [shape, (20, 30)]


@pytest.mark.parametrize("kind", ["flash_attention", "efficient_attention", "cudnn_attention"])
def test_cudas_backward_of_attention_has_a_stand_in(kind):
    """Only a GPU traces these calls, so their arguments come from the schema."""
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_backward").default
    q, k, v, grad, bias = randn(5, 1, 2, 4, 4, dtype=torch.float64)
    known = {"query": q, "key": k, "value": v, "grad_out": grad, "grad_out_": grad}
    known |= {"attn_bias": bias, "dropout_p": 0.0, "is_causal": False, "scale": 0.3}
    known |= {"grad_input_mask": [True] * 4}
    given = {x.name: known.get(x.name) for x in op._schema.arguments}
    got = library_calls.named(short_name(op._schema.name)).stand_in(**given)

    leaves = [x.clone().requires_grad_() for x in (q, k, v, bias)]
    scores = 0.3 * leaves[0] @ leaves[1].mT + leaves[3] * ("attn_bias" in given)
    expected = torch.autograd.grad(scores.softmax(-1) @ leaves[2], leaves, grad)
    torch.testing.assert_close(got, expected[: len(op._schema.returns)])
