"""Triton's attention on many keys: programs share them out, and skip what a tensor mask hides."""

import math

import pytest
import torch
from torch import randn

import mylib
from tests import helpers
from tests.helpers import with_gradients
from tests.kernels.checks import check, check_gradients
from tests.kernels.test_cuda import on_gpu
from tests.kernels.test_kernels import masks

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_target")]

KEYS, LOWEST = 530, torch.finfo(torch.float32).min


def heads(queries, keys=KEYS, batch=1, dtype=torch.float16, width=16):
    shapes = {"query": (batch, 2, queries), "key": (batch, 1, keys), "value": (batch, 1, keys)}
    return {name: randn(*shape, width).to(dtype) for name, shape in shapes.items()}


def between(first, end, keys=KEYS):
    return (torch.arange(keys) >= first) & (torch.arange(keys) < end)


def launched():
    return {function.__name__ for function in helpers.launches}


def test_the_spans_of_a_bias_and_a_mask():
    from mylib.kernels.attention import triton_spans
    from mylib.kernels.attention.triton_scores import stacked

    spans = [(0, 3200), (5, 6), (1030, 1031), (1000, 2049), (2048, 3100), (3200, 0)]
    keep = torch.stack([between(*span, 3200) for span in spans])
    keep[3, 1001:2048] = False
    bias = torch.where(between(0, 3000, 3200), math.nan, LOWEST)
    found = triton_spans.find_spans(None, stacked(keep), 3200)
    assert found.view(-1, 2).tolist() == list(map(list, spans))
    found = triton_spans.find_spans(stacked(bias), stacked(keep), 3200)
    assert found.view(-1, 2).tolist() == [[first, min(end, 3000)] for first, end in spans]


@pytest.mark.parametrize("fill", [None, -math.inf, -1e4, "bias"])
def test_what_a_mask_hides_is_not_read(fill):
    keep, arguments = between(130, 250), heads(3)
    hiding = {"keep": keep, "fill": fill}
    if fill == "bias":
        hiding = {"bias": torch.where(keep, 0.0, LOWEST)}

    def run():
        return with_gradients(lambda *x: mylib.ops.attention(*x, **hiding), arguments.values())

    check("attention", arguments | hiding)
    assert launched() == {"_spans", "_attend", "_combine"}
    check_gradients("attention", arguments | hiding, [*arguments])
    expected = run()
    for name in ("key", "value"):
        arguments[name][..., :128, :], arguments[name][..., 256:, :] = math.nan, math.nan
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fill", [None, -math.inf, -3.0])
def test_hidden_keys_count_where_nothing_outweighs_them(fill):
    keep = torch.stack([between(70, 90), between(0, 0)])
    arguments = heads(2) | {"keep": keep, "fill": fill}
    check("attention", arguments)
    check_gradients("attention", arguments)


def test_a_row_whose_span_causality_hides():
    arguments = heads(3, dtype=torch.float32) | {"causal": True}
    check("attention", arguments | {"bias": torch.where(between(200, 300), 0.0, LOWEST)})


@on_gpu
@pytest.mark.parametrize("queries", [1, 5, 1500])
@pytest.mark.parametrize("mask", masks(1, 1))
def test_long_masks(queries, mask):
    keep = masks(queries, 1504, 2)[mask]
    given = heads(queries, 1504, 2, torch.bfloat16, 64)
    for hiding in ({"keep": keep}, {"keep": keep, "fill": -3.0, "causal": queries > 5}):
        check("attention", given | hiding)
        check_gradients("attention", given | hiding)
    arguments = given | {"bias": torch.where(keep, 0.0, LOWEST)}
    check("attention", arguments)
    check_gradients("attention", arguments)


@pytest.mark.parametrize("causal", [False, True])
def test_odd_heads_are_masked_rightly_on_large_tiles_too(causal, triton_target, monkeypatch):
    """So it is not the masks or the padding that make these wrong on Hopper."""
    from mylib.kernels.attention.triton_scores import Problem

    if triton_target == "gpu":
        pytest.skip("there they must keep their small tiles")
    monkeypatch.setattr(Problem, "is_odd", property(lambda _: False, lambda *_: None), False)
    arguments = {}
    for name, width in {"query": 40, "key": 40, "value": 24}.items():
        among_nans = torch.full((1, 2, 128, 64), math.nan, dtype=torch.float16)
        arguments[name] = among_nans[:, :, :70, :width].normal_()
    check("attention", arguments | {"causal": causal})
    check_gradients("attention", arguments | {"causal": causal}, [*arguments])
