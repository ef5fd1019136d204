"""Random spellings of one user's op: equal ones must match and near misses must not."""

import functools

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import Tensor, randn

import mylib
from tests.helpers import ALWAYS, fused

SEEDED = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

SQUARES = [lambda x: x * x, lambda x: x**2, lambda x: x.pow(2.0), torch.square]
MEANS = [
    lambda x, dim: x.mean(dim, keepdim=True),
    lambda x, dim: x.mean([dim % x.ndim]).unsqueeze(dim),
    lambda x, dim: x.sum(dim, keepdim=True) / x.shape[dim],
]
INVERSE_ROOTS = [
    torch.rsqrt,
    lambda x: 1 / x.sqrt(),
    lambda x: x**-0.5,
    lambda x: x.sqrt().reciprocal(),
]
NO_OPS = [
    lambda x: x,
    torch.clone,
    lambda x: x.view(x.shape),
    lambda x: x.mT.mT,
    lambda x: x[None][0:1].squeeze(0),
]
SHIFTS = [lambda x, b: x - b, lambda x, b: -b + x, lambda x, b: torch.add(x, b, alpha=-1)]
BEFORE = [lambda x: x, torch.cos, lambda x: x.mT.contiguous().mT, lambda x: x.sin() + x]
AFTER = [lambda y: y, torch.sin, lambda y: y.flatten(), lambda y: y.mT + 1]
FAULTS = ["axis", "cube", "plus", "abs", "leak"]


def declare():
    @mylib.fused_op("demo::scaled_norm", examples=lambda: [(randn(3, 8), randn(8), randn(8))])
    def scaled_norm(
        x: Tensor, w: Tensor, b: Tensor, eps: float = 1e-5, gain: float = 1.0
    ) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * w * gain - b

    @scaled_norm.kernel("cpu")
    def _(x, w, b, eps, gain):
        norm = torch.linalg.vector_norm(x.double(), dim=-1, keepdim=True)
        return (gain * w.double() * x / (norm**2 / x.shape[-1] + eps).sqrt() - b).to(x.dtype)


@st.composite
def graphs(draw, faults):
    square, mean, inverse_root, no_op, shift, before, after, fault = (
        draw(st.sampled_from(options))
        for options in (SQUARES, MEANS, INVERSE_ROOTS, NO_OPS, SHIFTS, BEFORE, AFTER, faults)
    )
    eps = draw(st.sampled_from([0.0, 1e-6, 0.25]))
    gains = draw(st.lists(st.sampled_from([0.5, 3.0, -1.25]), max_size=2))
    order = draw(st.permutations(range(3 + len(gains))))
    shape = draw(st.sampled_from([(6, 6), (1, 6, 6), (2, 3, 6, 6)]))

    def function(x, w, b):
        x = before(x)
        power = x.abs() ** 3 if fault == "cube" else square(no_op(x))
        root = inverse_root(eps + no_op(mean(power, -2 if fault == "axis" else -1)))
        factors = [x.abs() if fault == "abs" else x, root, w, *gains]
        product = functools.reduce(lambda a, b: a * b, [factors[i] for i in order])
        y = after(product + b if fault == "plus" else shift(product, b))
        return (y, root) if fault == "leak" else y

    return function, shape


def counts(graph):
    function, shape = graph
    options = ALWAYS | {"mylib.only": ["demo::scaled_norm"]}
    return fused(function, randn(shape), randn(6), randn(6), options=options).counts()


def test_equal_spellings_match():
    declare()

    @SEEDED
    @given(graphs([None]))
    def run(graph):
        assert counts(graph) == {"demo::scaled_norm": 1}

    run()


def test_near_misses_do_not_match():
    declare()

    @SEEDED
    @given(graphs(FAULTS))
    def run(graph):
        assert counts(graph) == {}

    run()
