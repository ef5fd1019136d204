"""A user's own `saves` and `backward`."""

import itertools

import pytest
import torch
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.helpers import (
    ALWAYS,
    assert_accurate,
    kernels_that_run,
    trained,
    widened,
    with_gradients,
)


def declare_softsign(calls):
    @mylib.fused_op("demo::softsign", examples=lambda: [(randn(4, 8), randn(8))])
    def softsign(x: Tensor, w: Tensor, eps: float = 1.0) -> Tensor:
        return x / (x.abs().sum(-1, keepdim=True) + eps) * w

    @softsign.saves
    def _(x, w, eps=1.0):
        return x.abs().sum(-1, keepdim=True) + eps

    @softsign.backward(ignores=(0,))
    def backward(grads, inputs, outputs, saved, needs_grad):
        (x, w, _), grad, total = inputs, grads[0], saved[0]
        through = (grad * w * x).sum(-1, keepdim=True) / total**2
        return grad * w / total - x.sign() * through, grad * x / total, None

    @softsign.kernel("cpu")
    def _(x, w, eps=1.0):
        return softsign.reference(x, w, eps)

    @backward.kernel("cpu")
    def _(grads, inputs, outputs, saved, needs_grad):
        calls.append((tuple(needs_grad), outputs))
        (x, w, _), grad, total = inputs, grads[0], saved[0]
        through = (grad * w * x).sum(-1, keepdim=True) / total**2
        return grad * w / total - x.sign() * through, (grad * x / total).sum(0)

    return softsign, backward


def test_a_users_backward():
    calls = []
    op, _ = declare_softsign(calls)

    def function(x, w):
        return w * (x / (0.5 + x.abs().sum(1, keepdim=True)))

    report = trained(function, randn(5, 9), randn(9), frozen=(1,))
    assert report.counts() == {"demo::softsign": 1, "demo::softsign_backward": 1}
    assert calls[-1] == ((True, False, False), (None,))
    assert trained(function, randn(5, 9), randn(9), dynamic=True).counts() == report.counts()
    leaves = [x.double().requires_grad_() for x in (randn(3, 4), randn(4))]
    assert torch.autograd.gradcheck(op, leaves)
    assert torch.autograd.gradgradcheck(op, leaves)


def test_a_users_backward_is_timed_and_a_wrong_one_rejected(verdict_folder):
    op, backward = declare_softsign([])
    args = randn(5, 9).requires_grad_(), randn(9)
    report = mylib.explain(op.reference, args)
    assert any("with its backward" in d.reason and " ms" in d.reason for d in report.decisions)

    backward.kernel("cpu")(lambda grads, *_: (2 * grads[0], None))
    report = mylib.explain(op.reference, args)
    assert "demo::softsign_backward" not in report.counts()
    assert any("wrong result" in d.reason for d in report.decisions)


def test_bad_declarations_of_a_backward():
    op, backward = declare_softsign([])
    with pytest.raises(mylib.DeclarationError, match="before `backward`"):
        op.saves(lambda x, w, eps: x)
    with pytest.raises(mylib.DeclarationError, match="ignores 'y'"):
        op.backward(lambda *_: None, ignores=["y"])
    with pytest.raises(mylib.DeclarationError, match="`inline` must be a function"):
        op.backward(lambda *_: None, inline=True)
    with pytest.raises(mylib.DeclarationError, match="grads, inputs, outputs"):
        backward.kernel("cpu")(lambda grad, x: grad)
    op.backward(lambda grads, *_: grads[0])
    with pytest.raises(RuntimeError, match="one entry for each parameter"):
        op(randn(4, 8), randn(8).requires_grad_()).sum().backward()


@pytest.mark.parametrize("constant", [False, True])
def test_an_inlined_backward_runs_no_kernel_unless_it_holds_a_constant(constant):
    @mylib.fused_op("demo::doubled", match=False)
    def doubled(x: Tensor) -> Tensor:
        return x * 2

    @doubled.backward(inline=lambda inputs: inputs.x.ndim == 2)
    def backward(grads, inputs, outputs, saved, needs_grad):
        return grads[0] * (torch.tensor([2.0] * 9) if constant else 2)

    calls = []
    backward.kernel("cpu")(lambda grads, *_: calls.append(grads[0].ndim) or grads[0] * 2)
    options = {"mylib.select": "rules", "mylib.strict": True}
    for shape in ((5, 9), (9,)):
        x = randn(shape, requires_grad=True)
        torch.compile(lambda x: doubled(x), backend=Recorder(), options=options)(x).sum().backward()
        assert torch.equal(x.grad, torch.full(shape, 2.0))
    assert calls == ([2, 1] if constant else [1])


@pytest.mark.parametrize("kernel", ["gives None", "gives a placeholder", "declines"])
def test_a_saved_empty_int8_tensor_is_not_none(kernel):
    @mylib.fused_op("demo::kinked", match=False)
    def kinked(x: Tensor) -> Tensor:
        return torch.where(x > 0, 3 * x, x)

    @kinked.saves
    def saving(x):
        return (x > 0).char(), None

    @kinked.backward(ignores=("x", 0))
    def backward(grads, inputs, outputs, saved, needs_grad):
        assert saved[1] is None
        return grads[0] * (1 + 2 * saved[0])

    @saving.kernel("cpu", supports=lambda x: kernel != "declines")
    def _(x):
        nothing = None if kernel == "gives None" else torch.empty(0, dtype=torch.int8)  # as in C++
        return kinked.reference(x), (x > 0).char(), nothing

    compiled = torch.compile(lambda x: kinked(x), backend=Recorder(), options=ALWAYS, dynamic=True)
    for length, function in itertools.product((5, 0, 7), (kinked, compiled)):
        args = [randn(length)]
        with kernels_that_run() as ran:
            got = with_gradients(function, args)
        assert ("demo::kinked" in ran) == (kernel != "declines")
        exact = with_gradients(kinked.reference, widened(args))
        assert_accurate(got, with_gradients(kinked.reference, args), exact)
