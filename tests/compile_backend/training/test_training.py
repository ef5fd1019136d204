"""Ops with their own backward: what is fused, and what must be left."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, assert_accurate, fused, kernels_that_run, trained, with_gradients
from tests.kernels.matrix import labels, weight


def both(*names):
    return {f"mylib::{name}{suffix}" for name in names for suffix in ("", "_backward")}


def reasons(report, op):
    return " ".join(d.reason for d in report.decisions if d.op == f"mylib::{op}")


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


def widened(logits):
    return logits.float() if logits.itemsize < 4 else logits


def flat(logits, y, **keywords):
    return F.cross_entropy(widened(logits).reshape(-1, 301), y.reshape(-1), **keywords)


def weights_like(h):
    return torch.linspace(0.5, 2, 301, dtype=h.dtype, device=h.device)


LOSSES = {
    "plain": lambda h, w, b, y: flat(F.linear(h, w), y),
    "bias, per token": lambda h, w, b, y: flat(F.linear(h, w, b), y, reduction="none"),
    "by token count": lambda h, w, b, y: flat(h @ w.T, y, reduction="sum") / (y >= 0).sum(),
    "soft cap": lambda h, w, b, y: flat(torch.tanh(F.linear(h, w) / 3.0) * 3.0, y),
    "shifted": lambda h, w, b, y: flat(F.linear(h, w, b)[:, :-1].contiguous(), y[:, 1:]),
    "scaled logits": lambda h, w, b, y: flat(F.linear(h, w) * 0.3, y),
    "other steps": lambda h, w, b, y: flat(30 * torch.sigmoid(F.linear(h, w, b) / 7.5), y),
    "steps, then shifted": lambda h, w, b, y: flat(
        (F.linear(h, w, b) / 3).tanh()[:, :-1], y[:, 1:]
    ),
    "bias as a row": lambda h, w, b, y: flat(F.linear(h, w) + b[None].sin(), y),
    "smoothed": lambda h, w, b, y: flat(F.linear(h, w), y, label_smoothing=0.1),
    "class weights": lambda h, w, b, y: flat(
        F.linear(h, w), y.abs(), weight=weights_like(b), label_smoothing=0.25, ignore_index=100
    ),
    "classes second": lambda h, w, b, y: F.cross_entropy(F.linear(h, w).transpose(1, 2), y),
    "tied": lambda h, w, b, y: flat(F.linear(h + F.embedding(y.abs(), w), w), y),
    "log_softmax": lambda h, w, b, y: F.nll_loss(F.linear(h[0], w).log_softmax(-1), y[0]),
}
if hasattr(F, "linear_cross_entropy"):
    LOSSES["torch's own"] = lambda h, w, b, y: F.linear_cross_entropy(h[0], w, y[0], linear_bias=b)


def head():
    return randn(2, 9, 24), weight(301, 24), randn(301), labels((2, 9), 301)


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, target):
    assert trained(LOSSES[name], *head()).counts().keys() == both("linear_cross_entropy")


@pytest.mark.parametrize("name", LOSSES)
def test_loss_without_gradients_and_with_dynamic_shapes(name):
    assert fused(LOSSES[name], *head()).counts() == {"mylib::linear_cross_entropy": 1}
    report = trained(LOSSES[name], *head(), dynamic=True)
    assert report.counts().keys() == both("linear_cross_entropy")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_a_scalar_loss_has_its_backward_inlined(reduction, dynamic):
    def function(h, w, b, y):
        return mylib.ops.linear_cross_entropy(h, w, y, b, reduction=reduction)

    options = {"mylib.select": "rules", "mylib.strict": True}
    report = trained(function, *head(), options=options, dynamic=dynamic)
    assert ("mylib::linear_cross_entropy_backward" in report.counts()) == (reduction == "none")
    assert ("inlined" in str(report)) == (reduction == "mean")


@pytest.mark.parametrize(("has_amx", "keys"), [(True, 512), (True, 513), (False, 513)])
def test_long_bfloat16_attention_is_left_to_amx(has_amx, keys, monkeypatch):
    monkeypatch.setattr("mylib.registry.host.machine.has_feature", lambda flag: has_amx)
    args = [randn(1, 1, n, 64).bfloat16() for n in (16, keys, keys)]
    options = {"mylib.select": "rules", "mylib.strict": True}
    report = trained(lambda *xs: F.scaled_dot_product_attention(*xs), *args, options=options)
    assert ("AMX" in reasons(report, "attention")) == (has_amx and keys > 512)


def test_loss_under_autocast(target):
    def function(h, w, b, y):
        with torch.autocast(h.device.type, torch.bfloat16, enabled=h.dtype != torch.float64):
            return F.cross_entropy(F.linear(h, w, b).flatten(0, 1), y.flatten())

    def direct(h, w, b, y):
        with torch.autocast(h.device.type, torch.bfloat16):
            return mylib.ops.linear_cross_entropy(h, w, y, b)

    args = head()
    recorder = Recorder()
    exact = with_gradients(function, [x.double() if x.is_floating_point() else x for x in args])
    for ours in (torch.compile(function, backend=recorder, options=ALWAYS), direct):
        with kernels_that_run() as ran:
            outputs, gradients = with_gradients(ours, args)
        assert set(ran) == both("linear_cross_entropy")
        assert outputs[0].dtype == torch.float32
        # The operands were rounded to bfloat16, so that is the precision to judge by.
        rounded = [[y.bfloat16() for y in ys] for ys in (outputs, gradients)]
        eager = [[y.bfloat16() for y in ys] for ys in with_gradients(function, args)]
        assert_accurate(rounded, eager, exact)


def test_returned_logits_are_kept_and_the_report_says_what_to_do():
    def function(h, w, b, y):
        logits = F.linear(h, w)
        return flat(logits, y), logits

    report = trained(function, *head())
    assert both("cross_entropy") <= report.counts().keys()
    assert "returns the loss alone" in reasons(report, "linear_cross_entropy")
    assert {"forward", "backward"} <= {d.stage for d in report.decisions if d.status == "fused"}


@pytest.mark.parametrize(
    "function",
    [
        lambda h, w, b, y: F.cross_entropy(F.linear(h[0], w), F.linear(h[1], w).softmax(-1)),
        lambda h, w, b, y: F.nll_loss(F.linear(h[0], w).log_softmax(0), y[0]),
        lambda h, w, b, y: F.nll_loss(F.linear(h[0], w).log_softmax(-1) * 2, y[0]),
        lambda h, w, b, y: flat(F.linear(h, w) * b, y),
        lambda h, w, b, y: flat(F.linear(h, w) * b[0], y),
        lambda h, w, b, y: flat(F.linear(h, w).flip(1), y),
    ],
)
def test_lookalikes_of_the_loss(function):
    assert "mylib::linear_cross_entropy" not in trained(function, *head()).counts()


def saved_bytes(function, args):
    sizes = {}

    def note(x):
        sizes[x.data_ptr()] = x.nbytes
        return x

    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        compiled(*args)
    return sum(size for place, size in sizes.items() if place not in {x.data_ptr() for x in args})


def test_a_frozen_head_gets_no_gradient():
    h, w, b, y = head()
    assert saved_bytes(LOSSES["plain"], (h.requires_grad_(), w, b, y)) < 3 * h.nbytes < w.nbytes


def test_frozen_int8_weights_stay_int8(target):
    def function(x, w, scale):
        return (F.linear(x.sin(), w.to(x.dtype)) * scale).tanh()

    x, w, scale = (
        randn(4, 64),
        torch.randint(-128, 128, (96, 64), dtype=torch.int8),
        randn(96) / 500,
    )
    assert trained(function, x, w, scale, frozen=(2,)).counts() == {"mylib::int8_linear": 2}
    assert saved_bytes(function, (x.requires_grad_(), w, scale)) < 2 * w.nbytes


class DecodesTwice(torch.autograd.Function):
    """As the layers of bitsandbytes and torchao's NF4 do."""

    @staticmethod
    def forward(ctx, x, w, scale):
        ctx.save_for_backward(w, scale)
        return F.linear(x, w.to(x.dtype) * scale)

    @staticmethod
    def backward(ctx, grad):
        w, scale = ctx.saved_tensors
        return grad @ (w.to(grad.dtype) * scale), None, None


def test_int8_weights_that_eager_saves_itself_are_not_even_copied():
    def function(x, w, scale):
        return DecodesTwice.apply(x.sin(), w, scale).tanh()

    w = torch.nn.Parameter(torch.ones(2048, 1024, dtype=torch.int8), requires_grad=False)
    args = randn(4, 1024, requires_grad=True), w, randn(2048, 1)
    assert saved_bytes(function, args) < w.nbytes / 16
