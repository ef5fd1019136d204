"""More than 2^31 elements on the CPU. It takes 13 GB, so it runs only with `-m large`."""

import pytest
import torch

from mylib.registry.declare import catalog
from tests.helpers import assert_accurate, kernels_that_run, widened
from tests.kernels.matrix import make

NAMES = "linear", "rms_norm", "glu", "rope", "cross_entropy", "attention", "reverse_cumsum"


@pytest.mark.large
@pytest.mark.parametrize("name", NAMES)
def test_the_last_rows_lie_beyond_a_32_bit_offset(name):
    check_the_last_rows(name)


def check_the_last_rows(name):
    op, small = catalog.find(name), make(name, (16,), 128, torch.bfloat16)
    small |= {"cross_entropy": {"reduction": "none"}, "reverse_cumsum": {"dim": -1}}.get(name, {})
    count = 2**31 // next(iter(small.values())).numel() + 2
    repeated = {"x", "residual", "gate", "up", "logits", "target", "query"}
    large = {
        key: x.expand(count, *[1] * (name == "attention"), *x.shape).contiguous()
        for key, x in small.items()
        if key in repeated
    }
    with kernels_that_run() as ran:
        got = op(**small | large)[-1].reshape(op(**small).shape)
    assert op.name in ran
    assert_accurate(got, op.reference(**small), op.reference(**widened(small)))
