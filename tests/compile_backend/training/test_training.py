"""Ops with their own backward: what is fused, and what must be left."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.compile_backend.training.reports import both, reasons
from tests.helpers import ALWAYS, kernels_that_run, trained, with_gradients
from tests.kernels.matrix import weight


def norm(x, w):
    h = x.float() if x.itemsize < 4 else x
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_block(x, r, w):
    total = x + r
    return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w), total


def causal(q, k, v):
    keep = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).tril()
    scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))
    return scores.masked_fill(~keep, -math.inf).softmax(-1) @ v


def grouped(q, k, v):
    k, v = (t[:, :1, None].expand(2, 1, 2, 19, 16).reshape(2, 2, 19, 16) for t in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return out.transpose(1, 2).reshape(2, 19, 32)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def changed_afterwards(q, k, v):
    q = q + 1
    out = (q * 0.25 @ k.mT).softmax(-1) @ v
    out += q.mul_(2)
    return out


def in_place(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 2, 19, 19)
    scores *= 0.25
    scores += bias
    return scores.softmax(-1) @ v


def shared_keys(q, k, v):
    """Autograd sums both heads' gradients before it undoes the repeat."""
    k, v = (t[:, :1, None].expand(2, 1, 2, 19, 16).reshape(2, 2, 19, 16) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v) - F.scaled_dot_product_attention(-q, k, v) + k


def shapes(*sizes):
    return lambda: [randn(size) for size in sizes]


QKV = shapes(*[(2, 2, 19, 16)] * 3)
NORM = shapes((3, 7, 33), (33,))
SITES = {
    "norm": (norm, NORM, "rms_norm"),
    "late weight": (gemma_block, shapes((7, 33), (7, 33), (33,)), "add_rms_norm"),
    "layer norm": (lambda x, w: F.layer_norm(x, (33,), w, w), NORM, "layer_norm"),
    "glu": (lambda x: F.silu(x[:, :16]) * x[:, 16:], shapes((7, 32)), "glu"),
    "gated": (
        lambda x, g, u: F.gelu(F.linear(x, g)) * F.linear(x, u),
        lambda: [randn(2, 9, 24), weight(40, 24), weight(40, 24)],
        "gated_linear",
    ),
    "gated, cast twice": (
        lambda x, g, u: (
            F.gelu(x.to(g.dtype).flatten(0, 1) @ g.T) * (x.to(g.dtype).flatten(0, 1) @ u.T)
        ),
        lambda: [randn(2, 9, 24).half(), weight(40, 24), weight(40, 24)],
        "gated_linear",
    ),
    "causal": (causal, QKV, "attention"),
    "grouped": (grouped, QKV, "attention"),
    "bias": (
        lambda q, k, v, b: (q @ k.mT / 4 + b).softmax(-1) @ v,
        lambda: [*QKV(), randn(19, 19)],
        "attention",
    ),
    "two biases": (
        lambda q, k, v, b, m: (q @ k.mT / 4 + b + m).softmax(-1) @ v,
        lambda: [*QKV(), randn(2, 19, 19), randn(2, 1, 1, 19)],
        "attention",
    ),
    "in place": (in_place, lambda: [*QKV(), randn(19, 19)], "attention"),
    "shared keys": (shared_keys, QKV, "attention"),
    "one tensor thrice": (lambda q, *_: causal(q, q, q) + q, QKV, "attention"),
    "shifted query": (lambda q, k, v: causal(k + 1, k, v), QKV, "attention"),
    "equal slices": (lambda q, k, v: causal(q[1:], q[1:], v[1:]), QKV, "attention"),
    "frozen twin": (lambda q, k, v: causal(q.detach(), q, v), QKV, "attention"),
    "padding and causal": (
        lambda q, k, v: (
            (q @ k.mT).masked_fill(k[0, 0, :, :1] + v[0, 0, :, 0] > 9, -math.inf).softmax(-1) @ v
        ),
        QKV,
        "attention",
    ),
    "changed afterwards": (changed_afterwards, QKV, "attention"),
    "scan": (lambda x: x.flip(0).cumsum(0).flip(0), shapes((33, 7)), "reverse_cumsum"),
}


@pytest.mark.parametrize("name", SITES)
def test_site(name, target):
    function, args, op = SITES[name]
    assert trained(function, *args()).counts().keys() == both(op)


@pytest.mark.core
@pytest.mark.parametrize("name", ["norm", "late weight", "causal", "gated"])
def test_site_with_dynamic_shapes_or_checkpointed(name):
    function, args, op = SITES[name]
    assert trained(function, *args(), dynamic=True).counts().keys() == both(op)
    report = trained(lambda *xs: checkpoint(function, *xs, use_reentrant=False), *args())
    assert report.counts().keys() == both(op)


def test_the_output_has_eagers_layout_where_a_trained_bias_changes_that():
    def function(q, bias):
        return F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, bias)

    args = randn(2, 9, 4, 16, requires_grad=True), randn(9, 9, requires_grad=True)
    recorder = Recorder()
    got = torch.compile(function, backend=recorder, options=ALWAYS)(*args)
    assert got.stride() == function(*args).stride()
    assert recorder.report().counts().keys() == both("attention")


def test_rope_unless_its_tables_learn(target):
    args = shapes((2, 2, 19, 16), (19, 16), (19, 16))()
    assert trained(rope, *args, frozen=(1, 2)).counts().keys() == both("rope")
    assert "tables need gradients" in reasons(trained(rope, *args), "rope")


@pytest.mark.parametrize("read", [lambda a, b: a, lambda a, b: b, torch.mul])
def test_a_piece_of_an_operand_is_read_elsewhere(read):
    def function(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin, read(first, second).sin()

    assert trained(function, *shapes((2, 2, 19, 16), (19, 16), (19, 16))(), frozen=(1, 2)).decisions


def with_detach(x, w):
    return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6) * w


def with_data(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6).data * w


def with_no_grad(x, w):
    with torch.no_grad():
        inverse = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * inverse * w


def with_mutation(x, w):
    x = x.clone()
    variance = (x + 0).pow(2).mean(-1, keepdim=True)
    x.view(-1).mul_(2)
    return x * torch.rsqrt(variance + 1e-6) * w


def with_hook(x, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    variance.register_hook(lambda grad: 3 * grad)
    return x * torch.rsqrt(variance + 1e-6) * w


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.rsqrt(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


@torch.compiler.allow_in_graph
def hidden_function(x):
    return StraightThrough.apply(x)


def with_function(x, w):
    return x * hidden_function(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def policy():
    return create_selective_checkpoint_contexts([torch.ops.aten.rsqrt.default])


def with_policy(x, w):
    return checkpoint(norm, x, w, use_reentrant=False, context_fn=policy)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (with_detach, "gradient is cut"),
        (with_no_grad, "gradient is cut"),
        (with_policy, "selective checkpointing"),
    ],
)
def test_lookalikes_keep_eagers_gradients(function, reason):
    report = trained(function, *NORM())
    assert "mylib::rms_norm_backward" not in report.counts()
    assert reason in reasons(report, "rms_norm")


def test_a_hook_on_an_inner_value_ends_the_site():
    assert "mylib::rms_norm_backward" not in trained(with_hook, *NORM()).counts()


@pytest.mark.parametrize("function", [with_data, with_mutation, with_function])
def test_a_call_that_may_change_a_gradient_ends_the_site(function):
    report = trained(function, *NORM())
    assert "mylib::rms_norm_backward" not in report.counts()
    assert not [d for d in report.decisions if d.stage == "before autograd"]


def test_a_cut_that_samples_do_not_reach():
    """Only beyond the bound does the op's gradient differ from the graph's."""

    def function(q, k):
        scores = q @ k.mT
        with torch.no_grad():
            damping = 1 / (1 + (scores - 1000).relu())
        return (scores * damping).softmax(-1) @ k

    report = trained(function, 30 * randn(2, 9, 16), 30 * randn(2, 9, 16))
    assert "mylib::attention_backward" not in report.counts()
    assert "gradient is cut" in reasons(report, "attention")


@pytest.mark.core
def test_a_hook_on_the_result_stays():
    """It runs before any of autograd's nodes, and samples never reach its bound."""

    def function(x, w):
        out = norm(x, w)
        out.register_hook(lambda grad: grad.clamp(-50, 50))
        return out

    def gradient(function):
        x, w = (y.clone().requires_grad_() for y in args)
        return torch.autograd.grad(function(x, w), x, 100 * args[0].flip(0))

    args = NORM()
    with kernels_that_run() as ran:
        got = gradient(torch.compile(function, backend=Recorder(), options=ALWAYS))
    torch.testing.assert_close(got, gradient(function), rtol=1e-4, atol=1e-3)
    assert "mylib::rms_norm_backward" in ran


@pytest.mark.parametrize(
    "around", [lambda y, x: y, lambda y, x: y + x, lambda y, x: y * x, lambda y, x: y + x + x]
)
def test_an_op_that_hands_its_gradient_on_through_an_addition(around):
    @mylib.fused_op("demo::snake")
    def snake(x: torch.Tensor) -> torch.Tensor:
        return x + x.sin().square()

    @snake.saves
    def _(x: torch.Tensor) -> torch.Tensor:
        return (x * torch.tensor([2.0])).sin_().add_(1)

    snake.kernel("cpu")(snake.reference)
    backward = snake.backward(lambda grads, xs, ys, saved, _: grads[0] * saved[0])
    backward.kernel("cpu")(backward.declared)
    report = trained(lambda x: around(x + x.sin().square(), x), randn(9))
    assert report.counts() == {"demo::snake": 1, "demo::snake_backward": 1}


@pytest.mark.parametrize("read", [lambda y, total: y, lambda y, total: total, torch.add, torch.mul])
def test_either_or_both_outputs_get_a_gradient(read):
    def function(x, r, w):
        y, total = gemma_block(x, r, w)
        return read(y, total), y.detach(), total.detach()

    counts = trained(function, *shapes((7, 33), (7, 33), (33,))()).counts()
    assert counts.get("mylib::add_rms_norm") == 1


class ReadsStrides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.as_strided(grad.shape, (608, 304, 16, 1))


def test_a_later_node_finds_eagers_strides_in_a_gradient():
    def function(q, k, v):
        return causal(q, ReadsStrides.apply(k), v)

    assert trained(function, *QKV()).counts().keys() == both("attention")


HANDED_BACK = {
    "a cast": lambda x: x.to(x.dtype),
    "contiguous": lambda x: x.contiguous(),
    "type_as": lambda x: x.type_as(x * 2),
    "idle dropout": lambda x: F.dropout(x, 0.5, training=False),
    "one of two": lambda x: torch.atleast_2d(x, x.sum())[0],
    "in place": lambda x: x.clamp_(-9, 9),
    "after a view": lambda x: x.view(x.shape).contiguous(),
    "before a view": lambda x: x.contiguous().view(x.shape),
}


@pytest.mark.parametrize("step", HANDED_BACK)
def test_no_grad_cuts_nothing_from_a_tensor_that_is_handed_back(step):
    def function(x, w):
        x = x + 1
        with torch.no_grad():
            same = HANDED_BACK[step](x)
        return norm(same, w) + x

    assert "mylib::rms_norm_backward" in trained(function, *NORM()).counts()


def test_a_tensor_handed_back_under_no_grad_through_inductor():
    def function(x, w):
        with torch.no_grad():
            same = x.float()
        return norm(same, w)

    args = NORM()
    with kernels_that_run() as ran:
        got = with_gradients(torch.compile(function, backend="mylib", options=ALWAYS), args)
    assert "mylib::rms_norm_backward" in ran
    torch.testing.assert_close(got, with_gradients(function, args))


@pytest.mark.parametrize(("has_amx", "keys"), [(True, 512), (True, 513), (False, 513)])
def test_long_bfloat16_attention_is_left_to_amx(has_amx, keys, monkeypatch):
    features = dict(torch.cpu.get_capabilities(), amx_bf16=has_amx)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    args = [randn(1, 1, n, 64).bfloat16() for n in (16, keys, keys)]
    options = {"mylib.select": "rules", "mylib.strict": True}
    report = trained(lambda *xs: F.scaled_dot_product_attention(*xs), *args, options=options)
    assert ("AMX" in reasons(report, "attention")) == (has_amx and keys > 512)
