"""Finding a user's op from its declaration alone."""

from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, fused


def with_kernel(op):
    """The kernel computes in float64, and notes the arguments that it was given."""
    calls = []

    @op.kernel("cpu")
    def _(*args):
        calls.append(args)
        result = op.reference(*(x.double() if torch.is_tensor(x) else x for x in args))
        return (
            result.to(args[0].dtype)
            if torch.is_tensor(result)
            else [y.to(args[0].dtype) for y in result]
        )

    return calls


def only(*names):
    return ALWAYS | {"mylib.only": list(names)}


@pytest.fixture
def bias_gelu():
    @mylib.fused_op("demo::bias_gelu", examples=lambda: [(randn(8, 64), randn(64))])
    def bias_gelu(x: Tensor, bias: Tensor, scale: float = 1.0) -> Tensor:
        return F.gelu(x + bias) * scale

    return with_kernel(bias_gelu)


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda x, b: F.gelu(b + x), 1.0),
        (lambda x, b: 3 * F.gelu(x + b) / 4, 0.75),
        (lambda x, b: (h := x + b) * (1 + torch.erf(h / 2**0.5)), 2.0),
        (lambda x, b: -F.gelu(x + b[None, None]), -1.0),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scalars_and_operand_order(bias_gelu, function, scale, dtype):
    report = fused(function, randn(2, 3, 5).to(dtype), randn(5).to(dtype))
    assert report.counts() == {"demo::bias_gelu": 1}
    assert (bias_gelu[-1][1].shape, bias_gelu[-1][2]) == ((5,), scale)


def test_bias_is_taken_out_of_a_linear_layer(bias_gelu):
    args = randn(2, 3, 5), randn(7, 5), randn(7)
    function = lambda x, w, b: F.gelu(F.linear(x, w, b))  # noqa: E731
    assert fused(function, *args, options=only("demo::bias_gelu")).counts() == {
        "demo::bias_gelu": 1
    }
    assert fused(function, *args).counts() == {"mylib::linear": 1}  # covers more


@pytest.mark.parametrize("kind", ["size", "float"])
def test_dynamic_scalar_is_guarded(bias_gelu, kind):
    def function(x, b, factor):
        return F.gelu(x + b) * (factor if kind == "float" else 1 / x.shape[0])

    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS, dynamic=True)
    for rows, factor in [(4, 0.25), (8, 0.125)]:
        args = randn(rows, 5), randn(5), factor
        torch.testing.assert_close(compiled(*args), function(*args))
        assert bias_gelu[-1][2] == factor


def test_folded_scalars_are_solved():
    @mylib.fused_op("demo::blend")
    def blend(x: Tensor, y: Tensor, gain: float, cap: float, mix: float) -> Tensor:
        return cap * torch.tanh(x * gain / cap) + (1 - mix) * y.exp()

    calls = with_kernel(blend)
    assert fused(lambda x, y: y.exp() / 4 + (x / 10).tanh() * 5, randn(7), randn(7)).counts()
    assert calls[-1][2:] == (0.5, 5.0, 0.75)


def test_a_constant_that_follows_a_size_is_solved_at_each_site():
    @mylib.fused_op("demo::damped")
    def damped(x: Tensor, gain: float) -> Tensor:
        return torch.tanh(x * (gain / x.shape[-1]))

    calls = with_kernel(damped)
    function = lambda *xs: [(x / 4).tanh() for x in xs]  # noqa: E731
    assert fused(function, randn(8), randn(20), randn(3, 6)).counts() == {"demo::damped": 3}
    assert sorted(gain for _, gain in calls[-3:]) == [1.5, 2.0, 5.0]


def test_variants_axes_and_integers():
    @mylib.fused_op("demo::pool", examples=lambda: [(randn(6, 6), 0, 2)])
    def pool(
        x: Tensor,
        dim: mylib.Axis,
        skip: int,
        kind: Literal["sum", "max"] = "sum",
        weight: Tensor | None = None,
    ) -> Tensor:
        x = (x if weight is None else x * weight).exp()[skip:]
        return x.sum(dim) if kind == "sum" else x.amax(dim)

    calls = with_kernel(pool)
    x, w = randn(7, 4, 5), randn(5)
    assert fused(lambda x: x.exp()[3:].amax(-1), x).counts()
    assert calls[-1][1:] == (2, 3, "max", None)
    assert fused(lambda x, w: (w * x).exp()[1:].sum(1), x, w).counts()
    assert calls[-1][1:4] == (1, 1, "sum")
    assert calls[-1][4].shape == (5,)


def test_products_match_at_any_rank_and_orientation():
    @mylib.fused_op("demo::tanh_layer", examples=lambda: [(randn(3, 4), randn(5, 4), randn(5))])
    def tanh_layer(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.linear(x, w, b).tanh()

    with_kernel(tanh_layer)
    for function in (lambda x, w, b: F.linear(x, w, b).tanh(), lambda x, w, b: (x @ w + b).tanh()):
        assert fused(function, randn(2, 3, 20), randn(20, 20), randn(20)).counts() == {
            "demo::tanh_layer": 1
        }


def test_further_pattern():
    @mylib.fused_op("demo::softplus")
    def softplus(x: Tensor) -> Tensor:
        return x.exp().log1p()

    with_kernel(softplus)
    assert not fused(lambda x: (1 + x.exp()).log(), randn(9)).counts()
    softplus.pattern(lambda x: torch.log(x.exp() + 1))
    assert fused(lambda x: (1 + x.exp()).log(), randn(9)).counts()


def test_matcher():
    @mylib.fused_op("demo::sine_of_relu")
    def sine_of_relu(x: Tensor) -> Tensor:
        return x.relu().sin()

    @sine_of_relu.matcher(anchor="relu")
    def _(term):
        out = term.then(torch.sin)
        return mylib.Found(out, x=term.args[0]) if out else "no sine follows"

    with_kernel(sine_of_relu)
    assert fused(lambda x: x.relu().sin(), randn(9)).counts()
    assert "nearly matched: no sine follows" in str(fused(lambda x: x.relu().cos(), randn(9)))


@pytest.fixture
def two_outputs():
    @mylib.fused_op("demo::pair")
    def pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return (s := x.sin()), (s * y).cos()

    with_kernel(pair)


def test_input_made_after_an_output_is_used(two_outputs):
    def function(x, z):
        early = (s := x.sin()).exp()
        return early, (s * z.tanh()).cos()

    assert fused(function, randn(9), randn(9)).counts() == {"demo::pair": 1}


def test_cycle_is_declined(two_outputs):
    report = fused(lambda x: ((s := x.sin()) * s.exp()).cos(), randn(9))
    assert not report.counts()
    assert "computed from one of its outputs" in str(report)


def test_overlaps():
    def declare(name, **options):
        @mylib.fused_op(name)
        def op(x: Tensor) -> Tensor:
            return x.flip(0).cumsum(0).flip(0)

        op.kernel("cpu", **options)(lambda x: x.double().flip(0).cumsum(0).flip(0).float())

    def winner():
        return list(fused(lambda x: x.flip(0).cumsum(0).flip(0), randn(9)).counts())

    declare("demo::first")
    assert winner() == ["demo::first"]
    declare("demo::second")
    assert winner() == ["demo::second"]
    declare("demo::second", supports=lambda x: "not today")
    assert winner() == ["demo::first"]


def test_output_strides_are_eagers(bias_gelu):
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert fused(lambda x, b: F.gelu(x + b).permute(0, 2, 3, 1).view(-1), x, randn(5)).counts()


def test_tensor_constants_must_be_equal():
    @mylib.fused_op("demo::luma", examples=lambda: [(randn(5, 3),)])
    def luma(x: Tensor) -> Tensor:
        return (x * torch.tensor([0.25, 0.5, 0.25])).sum(-1)

    with_kernel(luma)
    x = randn(7, 3)
    assert fused(lambda x: (torch.tensor([0.25, 0.5, 0.25]) * x).sum(1), x).counts()
    assert not fused(lambda x: (torch.tensor([0.5, 0.25, 0.25]) * x).sum(1), x).counts()
    assert not fused(lambda x, w: (w * x).sum(1), x, randn(3)).counts()


def test_dynamic_factor_of_one_is_no_identity():
    def function(x, y, factor):
        return x * torch.sigmoid(factor * x) * y

    compiled = torch.compile(function, backend=Recorder(), options=ALWAYS, dynamic=True)
    for factor in (1.0, 1.5):
        args = randn(4, 5), randn(4, 5), factor
        torch.testing.assert_close(compiled(*args), function(*args))


def test_reference_may_change_its_own_temporaries():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().mul_(3).cos_()

    with_kernel(wave)
    assert fused(lambda x: (3 * x.sin()).cos(), randn(9)).counts()
