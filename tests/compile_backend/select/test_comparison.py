"""No kernel is taken before it has given the reference's result on this machine."""

import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from mylib.compile_backend.select import agreement

RULES = {"mylib.select": "rules", "mylib.strict": True}


def is_taken(function, *args, options=RULES):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = mylib.explain(function, args, options=options)
    assert bool(report.counts()) != any("wrong result" in str(w.message) for w in caught)
    return bool(report.counts())


def mixed(x: Tensor, codes: Tensor, keep: Tensor, places: Tensor) -> Tensor:
    return torch.where(keep, x.sin() + codes, -x)[places]


def mixed_arguments(dtype=torch.float32):
    codes = torch.randint(16, (40, 24), dtype=torch.uint8)
    return randn(40, 24).to(dtype), codes, randn(40, 24) > 0, torch.randint(40, (30,))


FAULTS = {
    "none": lambda *xs: mixed(*xs),
    "ignores the codes": lambda x, codes, *rest: mixed(x, codes * 0, *rest),
    "ignores the mask": lambda x, codes, keep, places: mixed(x, codes, keep | True, places),
    "ignores the indices": lambda *xs: mixed(*xs[:3], xs[3] * 0),
    "is 2% off": lambda *xs: mixed(*xs) * 1.02,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_samples_show_a_fault(fault, dtype):
    op = mylib.fused_op("demo::mixed", examples=lambda: [mixed_arguments()])(mixed)
    op.kernel("cpu", profitable=lambda *_: True)(FAULTS[fault])
    assert is_taken(mixed, *mixed_arguments(dtype)) == (fault == "none")


@pytest.mark.parametrize("select", ["auto", "rules", "always"])
def test_a_built_in_kernel_is_compared_too(select, monkeypatch):
    op = mylib.ops.reverse_cumsum
    monkeypatch.setattr(op, "kernels", [])
    op.kernel("cpu", name="planted", profitable=lambda x, dim: True)(lambda x, dim: x.cumsum(dim))
    op.kernels[0] = dataclasses.replace(op.kernels[0], is_built_in=True)
    options = RULES | {"mylib.select": select}
    assert not is_taken(lambda x: x.flip(0).cumsum(0).flip(0), randn(9), options=options)


def test_the_fused_loss_is_compared_before_a_gpu_takes_it(triton_target, monkeypatch):
    def loss(x, w, target):
        return F.cross_entropy(F.linear(x, w), target)

    compared, agrees = [], agreement.agrees
    monkeypatch.setattr(agreement, "agrees", lambda *xs: compared.append(xs[2]) or agrees(*xs))
    args = randn(40, 16, requires_grad=True), randn(256, 16), torch.arange(40)
    options = RULES | {"mylib.select": "always", "mylib.only": ["linear_cross_entropy"]}
    assert is_taken(loss, *args, options=options)
    ((_, _, target, *_),) = compared
    assert len(target.unique()) > 4
