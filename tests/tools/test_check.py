"""`mylib.check` names each planted fault, and passes what is right."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, randn

import mylib
from tests.helpers import fused, kernels_that_run
from tests.kernels.matrix import MAKERS


def declare():
    @mylib.fused_op("demo::shifted", examples=lambda: [(randn(8, 64), randn(64))])
    def shifted(x: Tensor, bias: Tensor, scale: float = 1.0) -> Tensor:
        return (x + bias).relu() * scale

    return shifted


def right(x, bias, scale):
    return (bias + x).clamp_min(0).mul(scale)


def ignores_strides(x, bias, scale):
    return right(x.as_strided(x.shape, (x.shape[1], 1)), bias, scale)


def reuses_its_input(x, bias, scale):
    out = right(x, bias, scale)
    return x.copy_(out)


def drops_the_tail(x, bias, scale):
    out = right(x, bias, scale)
    out[:, x.shape[1] // 8 * 8 :] = 0
    return out


FAULTS = [
    ("wrong value", "example 1", lambda x, bias, scale: right(x, -bias, scale)),
    ("wrong value", "in place of 64", drops_the_tail),
    ("ignored scalar", "scale=", lambda x, bias, scale: right(x, bias, 1.0)),
    ("lost precision", "example 1", lambda x, bias, scale: right(x, bias, scale).half().float()),
    ("lost NaN", "nan in `x`", lambda x, bias, scale: right(x, bias, scale).fmax(x.new_zeros(()))),
    ("assumed contiguity", "transposed", ignores_strides),
    ("wrong strides", "example 1", lambda x, bias, scale: right(x, bias, scale).T.contiguous().T),
    ("mutated input", "example 1", lambda x, bias, scale: x.add_(bias).relu() * scale),
    ("mutated input", "example 1", reuses_its_input),
    ("aliased output", "example 1", lambda x, bias, scale: x.view(x.shape)),
    ("wrong dtype", "bfloat16", lambda x, bias, scale: right(x, bias, scale).float()),
    ("wrong shape", "example 1", lambda x, bias, scale: right(x, bias, scale).flatten()),
    ("raises", "empty", lambda x, bias, scale: right(x, bias, scale) + 0 / x.numel()),
]


@pytest.mark.core
@pytest.mark.parametrize(("kind", "given", "kernel"), FAULTS)
def test_planted_fault_is_named(kind, given, kernel):
    op = declare()
    op.kernel("cpu", name="right")(right)
    op.kernel("cpu", name="planted")(kernel)
    result = mylib.check(op)
    assert not result.ok
    assert {failure.subject for failure in result.failures} == {"kernel planted"}
    failure = result.failures[0]
    assert failure.kind == kind
    assert given in failure.input
    assert f"kernel planted: {kind}" in str(result)


@pytest.mark.core
def test_a_right_kernel_passes_every_part():
    op = declare()
    op.kernel("cpu")(right)
    op.kernel("cuda")(right)
    result = mylib.check("demo::shifted")
    assert result.ok, result
    assert result.trials["kernel cpu"] > 20
    assert {"opcheck", "dynamic shapes", "export", "vmap"} <= result.trials.keys()
    assert torch.cuda.is_available() or "kernel cuda: there is no GPU" in str(result)


def gradients(grads, inputs, outputs, saved, needs_grad):
    grad = grads[0] * (inputs.x + inputs.bias > 0) * inputs.scale
    return grad, grad


def forgets_the_scale(grads, inputs, outputs, saved, needs_grad):
    return gradients(grads, inputs._replace(scale=1.0), outputs, saved, needs_grad)


@pytest.mark.parametrize("subject", ["the backward", "backward kernel cpu"])
def test_wrong_backward(subject):
    op = declare()
    backward = op.backward(forgets_the_scale if subject == "the backward" else gradients)
    backward.kernel("cpu")(forgets_the_scale)
    (failure,) = mylib.check(op).failures
    assert (failure.subject, failure.kind) == (subject, "wrong backward")
    assert "the gradient of `x`" in failure.cause


def test_a_kernel_that_never_runs_fails():
    op = declare()
    op.kernel("cpu", supports=lambda x, bias, scale: False)(right)
    assert [failure.kind for failure in mylib.check(op).failures] == ["never ran"]


def test_a_matcher_or_a_pattern_that_is_not_the_reference():
    op = declare()
    op.kernel("cpu")(right)
    op.pattern(lambda x, bias, scale: (x + bias).abs() * scale)
    op.matcher(anchor="sin")(lambda term: None)
    found = {(failure.subject, failure.kind) for failure in mylib.check(op).failures}
    assert found == {("the reference as a pattern", "not found"), ("pattern 1", "wrong value")}


def test_the_oracle_sees_through_a_cast_to_float32():
    @mylib.fused_op("demo::total", examples=lambda: [(randn(8, 999),)])
    def total(x: Tensor) -> Tensor:
        return x.float().exp().cumsum(-1).log().diff().to(x.dtype)

    total.kernel("cpu")(lambda x: x.double().exp().cumsum(-1).log().diff().to(x.dtype))
    assert mylib.check(total).ok


QUICK = "linear", "gated_linear.steps", "conv", "rms_norm", "glu", "rope", "discounted_cumsum"
BUILT_IN = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
    for name in dict.fromkeys(name.partition("/")[0] for name in MAKERS)
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_op(name):
    result = mylib.check(name)
    assert result.ok, result
    assert result.trials["saving kernel cpp" if name == "gated_linear" else "kernel cpp"] > 10


def test_numpy_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/numpy_sine.py"), run_name="__main__")
    wrong, corrected = capsys.readouterr().out.split("demo::sine: ")[1:]
    assert "kernel numpy: wrong strides" in wrong
    assert "transposed" in wrong
    assert corrected.startswith("ok")


def test_a_function_of_arrays_as_a_kernel():
    op, seen = declare(), []

    @op.kernel("cpu", numpy=True)
    def _(x, bias, scale):
        seen.append((type(x), x.flags.writeable))
        return np.maximum(x + bias, 0)[::-1].copy()[::-1] * scale

    assert fused(lambda x, b: 3 * (b + x).relu(), randn(4, 5), randn(5)).counts() == {op.name: 1}
    assert set(seen) == {(np.ndarray, False)}
    assert "not bfloat16" in str(fused(op.reference, randn(4, 5).bfloat16(), randn(5).bfloat16()))


def test_a_custom_op_as_a_kernel():
    @torch.library.custom_op("elsewhere::shifted", mutates_args=())
    def existing(x: Tensor, bias: Tensor, scale: float) -> Tensor:
        return right(x, bias, scale)

    @torch.library.custom_op("elsewhere::other", mutates_args=())
    def other(x: Tensor) -> Tensor:
        return x + 1

    op = declare()
    op.kernel("cpu")(existing)
    assert fused(op.reference, randn(4, 5), randn(5)).counts() == {op.name: 1}
    with pytest.raises(mylib.DeclarationError, match="signature"):
        op.kernel("cpu")(other)


@pytest.mark.triton
def test_a_triton_op_as_a_kernel(triton_target):
    from tests.tools.swish import swish_kernel

    @torch.library.triton_op("elsewhere::swish", mutates_args=())
    def existing(x: Tensor, y: Tensor) -> Tensor:
        out, count = torch.empty_like(x), x.numel()
        torch.library.wrap_triton(swish_kernel)[(1,)](x, y, out, count, 32)
        return out

    @mylib.fused_op("demo::swish")
    def swish(x: Tensor, y: Tensor) -> Tensor:
        return x * x.sigmoid() * y

    swish.kernel("cuda")(existing)
    x, y = randn(2, 3, 7)
    with kernels_that_run() as ran:
        torch.testing.assert_close(swish(x, y), swish.reference(x, y))
    assert ran == ["demo::swish"]


def masked_total(x: Tensor, keep: Tensor) -> Tensor:
    return (x * keep).sum(0)


def masked_softmax(x: Tensor, keep: Tensor) -> Tensor:
    return x.masked_fill(~keep, -torch.inf).softmax(-1)


def total_by_length(x: Tensor, keep: Tensor) -> Tensor:
    return (x * (torch.arange(x.shape[0])[:, None] < keep)).sum(0)


def skips_rows(x, keep):
    return torch.where(keep != 0, x * keep, 0).sum(0)


def gives_zeros(x, keep):
    return torch.where(keep.any(-1, keepdim=True), masked_softmax(x, keep), 0)


def stops_early(x, keep):
    return skips_rows(x, torch.arange(x.shape[0])[:, None] < keep)


@pytest.mark.parametrize(
    ("reference", "keep", "kernel"),
    [
        (masked_total, torch.arange(6)[:, None] < 4, skips_rows),
        (masked_total, torch.ones(6, 1), skips_rows),
        (masked_softmax, torch.ones(6, 16, dtype=torch.bool), gives_zeros),
        (total_by_length, torch.full((16,), 4), stops_early),
    ],
)
def test_a_nan_that_is_dropped_in_a_masked_row(reference, keep, kernel):
    op = mylib.fused_op("demo::masked", examples=lambda: [(randn(6, 16), keep)])(reference)
    op.kernel("cpu", name="right", dtypes=[torch.float32])(lambda x, keep: reference(x, keep))
    op.kernel("cpu", name="planted", dtypes=[torch.float32])(kernel)
    failures = {(failure.subject, failure.kind) for failure in mylib.check(op).failures}
    assert failures == {("kernel planted", "lost NaN")}
