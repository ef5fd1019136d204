"""What a step saves for weights that do not train."""

import torch
import torch.nn.functional as F
from torch import randn

from mylib.compile_backend.recorder import Recorder
from tests.compile_backend.training.test_loss import LOSSES, head
from tests.helpers import ALWAYS, trained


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
