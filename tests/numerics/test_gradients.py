import torch

from mylib.numerics.gradients import gradients, upstream_like
from mylib.tools.check.oracle import Oracle
from mylib.tools.verify.modes import new_tensors_in_float64


def test_the_oracle_gets_eagers_upstream_gradients():
    """Any difference would count as eager's error, and so loosen the bound."""
    x = torch.zeros(500)
    oracle = Oracle(lambda given: upstream_like([given["x"]]), {"x": x})
    (upstream,) = oracle.eager
    assert oracle.difference([upstream * (1 + 1e-5)]) is not None
    with new_tensors_in_float64():
        assert torch.equal(upstream_like([x.double()])[0], upstream.double())


def test_what_no_gradient_reaches_gets_zeros():
    used, unused = (torch.ones(3, requires_grad=True) for _ in range(2))
    outputs = used.argmax(), 2 * used
    found = gradients(outputs, [used, unused])
    assert torch.equal(found[0], 2 * upstream_like(outputs)[1])
    assert not found[1].any()
    assert not gradients(outputs[:1], [used])[0].any()
