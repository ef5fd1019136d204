"""Values that look equal to a matcher and are not: detached, edited, rounded or oddly sliced."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, fused, kernels_that_run, trained, with_gradients
from tests.kernels.matrix import labels, weight

FLOAT8 = torch.float8_e4m3fn
NORMS = ALWAYS | {"mylib.disable": ["linear"]}
sdpa = F.scaled_dot_product_attention


def contrast(anchors, others):
    anchors, others = anchors.flatten(0, 1), others.flatten(0, 1)
    return F.cross_entropy(anchors @ others.T / 8, torch.arange(len(anchors)).roll(1))


def without_gradients(function):
    def call(*args):
        with torch.no_grad():
            return function(*args)

    return call


def edited(edit):
    def twin(z):
        copy = z.clone()
        edit(copy)
        return copy

    return twin


def joined_later(z):
    """The copy requires gradients in the end, but not where it is used."""
    copy = without_gradients(torch.clone)(z)
    loss = contrast(z, copy.transpose(0, 1))
    return loss + copy.add_(z).sum()


TWINS = {
    "detach": torch.detach,
    "detach_": lambda z: z.clone().detach_(),
    "clone without gradients": without_gradients(torch.clone),
    "cast without gradients": without_gradients(lambda z: z.double().to(z.dtype) + 0),
    "times one without gradients": without_gradients(lambda z: z * 1),
    "scaled copy": edited(lambda z: z.mul_(0.5)),
    "copy edited through a view": edited(lambda z: z.view(-1)[::2].zero_()),
    "copy with an item set": edited(lambda z: z.__setitem__(0, 1.0)),
    "copy edited without gradients": edited(without_gradients(lambda z: z.mul_(0.5))),
    "copy with an in-place activation": edited(lambda z: F.relu(z, inplace=True)),
    "copy transposed in place": edited(lambda z: z.transpose_(0, 1)),
}


@pytest.mark.parametrize("name", TWINS)
def test_an_operand_and_its_twin(name):
    report = trained(lambda z: contrast(z, TWINS[name](z)), randn(5, 5, 32))
    assert "mylib::linear_cross_entropy_backward" in report.counts()


def test_an_operand_and_its_data():
    """Eager saves this twin, and would not notice a write to it. Only the loss is fused."""
    report = trained(lambda z: contrast(z, z.data), randn(5, 5, 32))
    assert "hides from autograd" in str(report)
    assert "mylib::cross_entropy_backward" in report.counts()


def test_twins_without_gradients_are_one_value():
    report = fused(lambda z: F.linear(z.T, z.detach().T), randn(16, 5))
    assert report.counts() == {"mylib::linear": 1}


def test_a_twin_that_gains_a_gradient_later():
    assert trained(joined_later, randn(2, 11, 32)).counts()


def test_a_view_made_without_gradients_passes_none_on():
    def function(q, k, v):
        v = without_gradients(lambda: v[:, :, None])()
        k, v = (x.expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k[:, :, None], v))
        return sdpa(q, k, v)

    report = trained(function, randn(2, 4, 5, 16), *randn(2, 2, 2, 6, 16))
    assert "mylib::attention_backward" in report.counts()


def test_a_last_step_in_place_keeps_its_write():
    def function(gate, up):
        up = up + 1
        alias = up.view(-1)
        up.mul_(F.silu(gate))
        return alias

    trained(function, randn(4, 8), randn(4, 8))


def test_an_input_from_an_autocast_region_between_two_outputs():
    def function(x, r, w):
        total = x + r
        with torch.autocast("cpu", enabled=x.dtype != torch.float64):
            gain = (w @ w).to(x.dtype)[0]
        return F.rms_norm(total, (8,), gain, 1e-6), total

    args = randn(4, 8), randn(4, 8), randn(8, 8)
    with kernels_that_run() as ran:
        got = with_gradients(torch.compile(function, backend=Recorder(), options=NORMS), args, [2])
    torch.testing.assert_close(got, with_gradients(function, args, [2]), rtol=1e-4, atol=1e-4)
    assert "mylib::add_rms_norm_backward" in ran


def test_a_detach_in_the_reference_is_not_taken_for_granted():
    @mylib.fused_op("demo::straight_through")
    def straight_through(x: torch.Tensor) -> torch.Tensor:
        return x + (x.sin() - x).detach()

    straight_through.kernel("cpu")(lambda x: x.sin())
    straight_through.backward(lambda grads, *_: grads[0])
    report = trained(lambda x: x + (x.sin() - x), randn(9))
    assert "gradient is" in str(report)
    assert "demo::straight_through_backward" not in report.counts()


def there_and_back(x, dtype):
    return x.to(dtype).to(x.dtype)


ROUNDED = {
    "weights": lambda q, k, v, to: to((q @ k.mT).softmax(-1)) @ v,
    "scores": lambda q, k, v, to: to(q @ k.mT).softmax(-1) @ v,
    "logits": lambda q, k, v, to: F.cross_entropy(to(q[0] @ k[0].T), torch.arange(19)),
    "activation": lambda q, k, v, to: to(q[0] @ k[0].T).relu(),
}


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize(
    ("own", "narrow"),
    [
        (torch.float32, torch.float8_e4m3fn),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.int32),
    ],
)
def test_a_lossy_cast_is_a_step_or_ends_the_site(name, own, narrow):
    def function(*args):
        return ROUNDED[name](*args, lambda x: there_and_back(x, narrow))

    # The products are exact in `own`, so no tie of the rounding can fall another way.
    args = list(torch.randint(-11, 12, (3, 2, 19, 16)).to(own) / 2)
    if narrow == torch.bfloat16 and name != "weights":
        report = fused(function, *args)
        assert any("convert" in node for site in report.decisions for node in site.nodes)
        return
    report = mylib.explain(function, args, options=ALWAYS)
    assert not report.counts().keys() & {"mylib::attention", "mylib::linear_cross_entropy"}
    for site in (d for d in report.decisions if (d.op, d.status) == ("mylib::linear", "fused")):
        assert site.nodes == ("mm",)


@pytest.mark.parametrize(
    "decode",
    [
        lambda w, scale: w.to(torch.float8_e4m3fn).to(scale.dtype) * scale,
        lambda w, scale: (w.bfloat16() * scale.bfloat16()).to(scale.dtype),
    ],
)
def test_int8_weights_keep_their_roundings(decode):
    args = randn(9, 64), torch.randint(-99, 99, (32, 64), dtype=torch.int8), torch.rand(32, 1)
    assert fused(lambda x, *parts: F.linear(x, decode(*parts)), *args).counts() == {
        "mylib::linear": 1
    }


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "piece", [slice(-16, -8), slice(-3, None), slice(1, 99), slice(None, None, 2), slice(-99, 99)]
)
def test_a_slice_of_the_logits(piece, dynamic):
    def function(h, w, y):
        return F.cross_entropy(F.linear(h, w)[:, piece].flatten(0, 1), y[:, piece].flatten())

    args = randn(2, 10, 24), weight(301, 24), labels((2, 10), 301)
    assert fused(function, *args, dynamic=dynamic).counts()


def test_a_slice_from_a_dynamic_negative_start():
    def function(h, w, y):
        logits = F.linear(h, w)[:, -y.shape[1] :]
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    args = randn(2, 10, 24), weight(301, 24), labels((2, 3), 301)
    assert fused(function, *args, dynamic=True).counts()


@pytest.mark.parametrize(
    "cut",
    [
        lambda mask: F.pad(mask, (0, 19))[:, ::2],
        lambda mask: F.pad(mask, (0, 5))[:, 5:],
        lambda mask: F.pad(mask, (0, 0, 0, 19))[::2],
    ],
)
def test_a_slice_of_a_padded_mask(cut):
    args = *randn(3, 2, 4, 19, 16), randn(19, 19)
    report = fused(lambda q, k, v, mask: sdpa(q, k, v, cut(mask)), *args)
    assert report.counts() == {"mylib::attention": 1}


@pytest.mark.core
def test_all_kinds_through_inductor():
    def function(z, q, mask, h, w):
        y = torch.arange(4)
        return (
            contrast(z, z.detach()),
            contrast(z, TWINS["scaled copy"](z)),
            sdpa(q, q, q, F.pad(mask.detach(), (0, 19))[:, ::2]),
            F.cross_entropy(F.linear(h, w)[:, -16:-8].flatten(0, 1), y),
            there_and_back((q.detach().round() @ q.detach().round().mT).softmax(-1), FLOAT8) @ q,
        )

    args = randn(2, 11, 32), randn(2, 4, 19, 16), randn(19, 19), randn(2, 10, 24), weight(301, 24)
    compiled = torch.compile(function, backend="mylib", options=ALWAYS)
    with_gradients(compiled, args)
    with kernels_that_run() as ran:
        got = with_gradients(compiled, args)
    torch.testing.assert_close(got, with_gradients(function, args), rtol=1e-4, atol=1e-4)
    assert ran.count("mylib::linear_cross_entropy_backward") == 3
    assert ran.count("mylib::attention_backward") == 1
