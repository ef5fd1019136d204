"""Steps in the tile: every primitive, every way to broadcast an operand, and bad expressions."""

import itertools
import math

import pytest
import torch
from torch import randn

from mylib import kit
from mylib.registry.steps import primitives
from mylib.registry.steps.derivatives import with_gradients
from mylib.registry.steps.expression import Expression, step
from mylib.registry.steps.meaning import CASTS
from mylib.registry.steps.syntax import parse, spell
from tests.helpers import assert_accurate, kernels_that_run, widened

EDGES = [0.0, -0.0, 1.0, -1.0, 1e-30, -1e-8, 30.0, -30.0, math.inf, -math.inf, math.nan]


def in_kernel(x, *arguments):
    with kernels_that_run() as ran:
        got = kit.product(x, *arguments)
    assert "mylib::linear" in ran
    return got


def check(*arguments):
    reference = kit.product.reference
    exact = widened(reference(*widened(arguments)))
    assert_accurate(in_kernel(*arguments), reference(*arguments), exact)


def beside_zeros(steps, operands):
    """The arguments of a product that only carries the operands."""
    return torch.zeros(1, 1), [torch.zeros(len(operands[0]), 1)], steps, operands


def call_of(primitive):
    return f"{primitive.name}({', '.join(['a0', 'a1', 'a2'][: primitive.arity])})"


def test_every_primitive_and_its_gradients(target):
    for primitive in primitives.table():
        operands = list((2 * randn(4, 150)).round(decimals=1) + 1 / 64)  # with ties, and no pole
        if primitive.name in ("log", "log1p", "sqrt", "rsqrt"):
            operands[0] = operands[0].abs()
        expression = parse(call_of(primitive))
        if primitive.gradients:
            expression = with_gradients(expression, sorted(expression.inputs))
        for output in expression.given({"g": step("a3")}).outputs:
            check(*beside_zeros(spell(Expression(output)), operands))


def test_a_number_beside_a_tile_in_each_place(target):
    for steps in ("0 | (a0 > 0)", "(a0 > 0) & 1", "where(1, a0, 2)", "where(a0 > 0, 1, 2)"):
        check(*beside_zeros(steps, [randn(20)]))


def test_every_primitive_at_the_edges(target):
    for primitive in primitives.table():
        if primitive.gradients is None:  # it serves only within a gradient
            continue
        grid = torch.tensor([*itertools.product(EDGES, repeat=primitive.arity)])
        arguments = beside_zeros(call_of(primitive), list(grid.T.contiguous()))
        exact = kit.product.reference(*widened(arguments))
        # Eager's own GELU of infinity is NaN on some processors.
        sure = grid.isfinite().all(1) | ("gelu" not in primitive.name)
        # What underflows in float32 only, and then meets an infinity, is NaN there only.
        sure &= (kit.product.reference(*arguments).isnan() == exact.isnan())[0]
        got = in_kernel(*arguments)
        torch.testing.assert_close(got[0, sure], exact.to(got.dtype)[0, sure], equal_nan=True)


@pytest.mark.parametrize("primitive", primitives.table(), ids=lambda primitive: primitive.name)
def test_gradients_are_autograds(primitive):
    values = [x.double().requires_grad_() for x in (2 * randn(3, 200)).round(decimals=1)]
    values, upstream = values[: primitive.arity], randn(200).bfloat16().double()
    result = kit.apply_steps(call_of(primitive), upstream, values)
    if primitive.gradients is None:
        with pytest.raises(ValueError, match="has no gradient"):
            with_gradients(parse(call_of(primitive)), ["a0"])
        return
    names = [f"a{index}" for index in range(primitive.arity)]
    total = (result * upstream).sum() + 0 * sum(values).sum()
    stated = with_gradients(parse(call_of(primitive)), names).given({"g": step("x")}).outputs[1:]
    for output, true in zip(stated, torch.autograd.grad(total, values), strict=True):
        ours = kit.apply_steps(spell(Expression(output)), upstream, values)
        true = true if primitive.terms != ["cast"] else true.to(ours.dtype)
        torch.testing.assert_close(ours, true, equal_nan=True)


@pytest.mark.parametrize("leading", [(2, 3), (3, 2, 7), (2, 70)])
@pytest.mark.parametrize("features", [1, 21, 64])
def test_operands_broadcast_in_every_way(leading, features, target):
    x, weight = randn(*leading, 24), [randn(features, 24) / 5]
    full = (*leading, features)
    shapes = [*itertools.product(*((1, size) for size in full)), (), full[1:]]
    for shape in shapes[:: 3 if target == "interpreter" else 1]:
        operands = [
            randn(shape),
            randn(shape) > 0,
            randn(shape[::-1]).half().permute(*range(len(shape))[::-1] or [()]),
        ]
        check(x, weight, "where(a1, x * a0, a2 - abs(a0)) + row - col / 2", operands)


def test_wide_and_tall_blocks_go_in_pieces():
    for rows, features in [(1, 5000), (8, 1700), (700, 48), (300, 200)]:
        weight = randn(16, features).T if rows <= 8 else randn(features, 16)
        operands = [randn(features), randn(rows, 1), randn(rows, features)]
        check(randn(rows, 16), [weight], "x * a0 + a1 * a2 + (row > col)", operands)


@pytest.mark.parametrize(("source", "result"), [*itertools.product(CASTS.values(), CASTS)])
def test_the_last_cast_is_the_results_dtype(source, result, target):
    x, weight = randn(19, 24).to(source), [randn(33, 24).to(source)]
    steps = f"{result}(x * 0.5)"
    got = in_kernel(x, weight, steps)
    assert got.dtype == CASTS[result]
    exact = x.double() @ weight[0].double().T * 0.5
    assert_accurate(got, kit.product.reference(x, weight, steps), exact)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("", "must end in a value"),
        ("h = x", "must end in a value"),
        ("x; x", "name = value"),
        ("x +", "cannot read the steps"),
        ("lgamma(x)", "`lgamma` is not a declared primitive"),
        ("relu(x, x)", "takes 1 argument"),
        ("x ** 2", "is not a step"),
        ("0 < x < 1", "is not a step"),
        ("x.real", "is not a step"),
        ("x * 1e39", "too large for float32"),
        ("x * 1" + "0" * 400, "too large"),
        ("x * 2j", "is not a step"),
        ("z", "`z` is neither an input nor assigned"),
        ("x + a0", "`a0`, which the call does not give"),
        ("x + y", "`y`, which the call does not give"),
        ("x, x", "one result"),
        ('x"); puts("', "has no meaning"),
        ("x\n#include <stdio.h>", "has no meaning"),
        ("relu(" * 65 + "x" + ")" * 65, "at most 64"),
        ("-" * 2000 + "x", "nested too deeply|at most 64"),
        ("x" + " " * 10_000_000, "at most 2048 characters"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_bad_steps_raise(steps, cause):
    arguments = randn(3, 8), [randn(5, 8)], steps, []
    with pytest.raises(ValueError, match=cause):
        kit.product(*arguments)
    # A cached graph calls the kernel itself.
    with pytest.raises((ValueError, RuntimeError), match=f"{cause}|does not give"):
        kit.product.kernels[0].overload(*arguments)


def test_text_survives_a_round_trip():
    text = "t0 = x - -1.5 * a0; where((col > row) | ~a1, -inf, -(t0 * t0) / (1.0 - t0))"
    assert spell(parse(text)) == text
