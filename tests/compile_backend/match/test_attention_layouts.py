"""Hand-written attention with its axes in any order, behind views, and with a sink."""

import math

import pytest
import torch
from torch import einsum, randn

import mylib
from tests.helpers import ALWAYS, assert_accurate, fused, kernels_that_run, trained, widened

WHOLE = {"mylib::attention": 1}


def operands(queries=12):
    """With a bias for each head, and a mask that leaves each query a key."""
    hidden = (torch.rand(6, 1, queries, 12) > 0.7).index_fill(-1, torch.tensor(0), False)
    return (
        randn(6, 2, queries, 8),
        randn(6, 2, 12, 8),
        randn(6, 2, 12, 5),
        randn(2, queries, 12),
        hidden,
    )


def windows(q, k, v, bias, hidden):
    scores = (q @ k.mT + bias).unflatten(0, (-1, 3)) - 100 * hidden[:3]
    return scores.flatten(0, 1).softmax(-1) @ v


def two_fills(q, k, v, bias, hidden, second=-math.inf):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).masked_fill(hidden[0], -math.inf)
    scores = scores.unflatten(0, (-1, 2)).masked_fill(hidden, second).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def by_row_and_column(q, k, v, bias, hidden):
    scores = (q @ k.mT).unflatten(-1, (3, 4)) + bias[..., :3, None] + bias[..., None, 3:7]
    return scores.flatten(-2).softmax(-1) @ v


SPELLINGS = {
    "features first": lambda q, k, v, *_: v.mT @ (q @ k.mT * 0.3).softmax(-1).mT,
    "keys first": lambda q, k, v, bias, hidden: (
        v.mT @ (k @ q.mT / 3 + bias.mT).masked_fill(hidden.mT, -1e9).softmax(-2)
    ),
    "heads last": lambda q, k, v, bias, hidden: einsum(
        "bijh,bhjd->bihd", (einsum("bhid,bhjd->bijh", q, k) + bias.permute(1, 2, 0)).softmax(2), v
    ),
    "five axes": lambda q, k, v, *_: (
        (q.unflatten(0, (-1, 3)) @ k.unflatten(0, (-1, 3)).mT).softmax(-1) @ v.unflatten(0, (-1, 3))
    ),
    "windows": windows,
    "two fills": two_fills,
    "two different fills": lambda *given: two_fills(*given, second=-3.0),
    "rows and columns": by_row_and_column,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert fused(SPELLINGS[name], *operands()).counts() == WHOLE


@pytest.mark.parametrize("name", ["keys first", "heads last"])
def test_with_one_query_and_with_dynamic_sizes(name):
    assert fused(SPELLINGS[name], *operands(queries=1)).counts() == WHOLE
    assert fused(SPELLINGS[name], *operands(queries=7), dynamic=True).counts() == WHOLE


@pytest.mark.parametrize("name", ["keys first", "windows"])
def test_in_training(name):
    counts = trained(SPELLINGS[name], *operands()).counts()
    assert counts == WHOLE | {"mylib::attention_backward": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, *_: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v, *_: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, *_: (q @ k.mT).softmax(1) @ v,
        lambda q, k, v, *_: (q @ k.mT).softmax(-1).reshape(6, 2, 24, 6) @ v[:, :, :6],
    ],
)
def test_other_sums_are_declined(function):
    report = fused(function, *operands())
    assert not report.counts() and "mylib::attention" in {x.op for x in report.decisions}


def with_a_sink(q, k, v, bias, hidden, first=False):
    scores, sink = (q @ k.mT).masked_fill(hidden, -math.inf), bias[:, :1, :1]
    columns = [scores, sink.expand(*scores.shape[:-1], 1)]
    joined = torch.cat(columns[::-1] if first else columns, -1)
    weights = (joined - joined.max(-1, keepdim=True).values).softmax(-1)
    return (weights[..., 1:] if first else weights[..., :-1]) @ v


@pytest.mark.parametrize(("queries", "first"), [(12, False), (1, True)])
def test_a_sink_takes_all_of_a_row_that_sees_no_key(queries, first):
    *tensors, hidden = operands(queries)
    hidden[0, 0, 0] = True
    assert fused(lambda *x: with_a_sink(*x, first), *tensors, hidden).counts() == WHOLE


def test_a_dropped_weight_that_is_not_the_sinks():
    def function(q, k, v, bias, hidden):
        return torch.cat([q @ k.mT, q[..., :1]], -1).softmax(-1)[..., 1:] @ v

    assert not fused(function, *operands()).counts()


def test_through_inductor():
    def function(*given):
        return SPELLINGS["heads last"](*given), with_a_sink(*given), SPELLINGS["keys first"](*given)

    given = operands()
    with kernels_that_run() as ran:
        got = torch.compile(function, backend="mylib", options=ALWAYS)(*given)
    assert ran.count("mylib::attention") >= 3
    assert_accurate(got, function(*given), function(*widened(given)))


def test_every_call_that_is_left_has_a_line():
    def function(q, k, v, bias, hidden):
        first = (q @ k.mT).cumsum(-1).softmax(-1) @ v
        return first, bias.softmax(0), torch.addmm(bias[0], bias[0], bias[1], alpha=2)

    report = mylib.explain(function, operands(), options=ALWAYS)
    reasons = [x.reason for x in report.decisions if x.status == "declined"]
    assert sum("batches of matrices" in x for x in reasons) == 2
    assert sum("softmax" in x for x in reasons) == 2 and len(report.decisions) == 5
