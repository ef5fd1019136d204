"""Direct calls under autocast, against what plain PyTorch gives there."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils._pytree import tree_map, tree_map_only

import mylib
from mylib import kit
from mylib.compile_backend.recorder import Recorder
from mylib.registry.steps import rng
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, widened, with_gradients
from tests.kernels.matrix import MAKERS, Spread, each_op, floats_in, make, trainable_in

HALVES = [torch.bfloat16, torch.float16]


def sdpa(query, key, value, bias=None):
    return F.scaled_dot_product_attention(query, key, value, bias)


def decoded_linear(x, weight, scale, bias=None):
    return F.linear(x, weight * scale[:, None], bias)


def with_steps(query, key, value, steps, **others):
    scores = query @ key.mT / query.shape[-1] ** 0.5
    return kit.apply_steps(steps, scores, [others["operands[0]"]]).softmax(-1) @ value


def with_dropout(query, key, value, bias, seeds, dropout, **others):
    weights = (query @ key.mT / query.shape[-1] ** 0.5 + bias).softmax(-1)
    return rng.dropped(weights, seeds, dropout) @ value


def with_a_sink(query, key, value, bias, sink):
    scores = query @ key.mT / query.shape[-1] ** 0.5 + bias
    joined = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    return joined.softmax(-1)[..., :-1] @ value


def of_lowered_input(name, x, **others):
    dtype = torch.get_autocast_dtype(x.device.type)
    is_lowered = torch.is_autocast_enabled(x.device.type)
    return Spread(name).reference(x=x.to(dtype) if is_lowered else x, **others)


def conv_gradient(name, **given):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return Spread(name).reference(**tree_map_only(torch.Tensor, lambda x: x.to(dtype), given))


def unconverted(name, **given):
    """Experts give the input their weights' dtype, and a recurrence converts nothing."""
    given |= {"x": given["x"].to(given["up[0]"].dtype)} if name == "experts" else {}
    with torch.autocast(next(iter(given.values())).device.type, enabled=False):
        return Spread(name).reference(**given)


# The references of the other ops are what one would write.
PLAIN = {"attention": sdpa, "attention.steps": with_steps, "int8_linear": decoded_linear} | {
    name: partial(of_lowered_input, name) for name in MAKERS if "linear.steps" in name
}
PLAIN |= {"attention.steps/dropout": with_dropout, "attention.sink": with_a_sink}
PLAIN |= {name: partial(conv_gradient, name) for name in MAKERS if "_gradient" in name}
AS_GIVEN = [name for name in MAKERS if name.startswith(("experts", "state_space", "gated_delta"))]
PLAIN |= {name: partial(unconverted, name) for name in AS_GIVEN}
WITH_A_KERNEL = {*PLAIN, "discounted_cumsum", "linear_cross_entropy", "linear_cross_entropy.steps"}
WITH_A_KERNEL |= {name for name in MAKERS if "conv" in name}


def check_under_autocast(name, arguments, dtype, wrap=lambda op: op):
    op = Spread(name)
    plain, keys = PLAIN.get(name, op.reference), trainable_in(arguments)

    def run(function, given, enabled=True):
        def call(*leaves):
            with torch.autocast(leaves[0].device.type, dtype, enabled):
                return function(**given | dict(zip(keys, leaves, strict=True)))

        return with_gradients(call, [given[key] for key in keys])

    with kernels_that_run() as ran:
        got = run(wrap(op), arguments)
    assert (op.spec.public_name in ran) == (name in WITH_A_KERNEL)
    eager, exact = run(plain, arguments), run(plain, widened(arguments), enabled=False)
    assert tree_map(lambda y: y.dtype, got) == tree_map(lambda y: y.dtype, eager)
    if name in WITH_A_KERNEL - {"discounted_cumsum", *AS_GIVEN}:  # float32 passed through `dtype`
        got, eager = tree_map(
            lambda y: y.to(dtype) if y.dtype == torch.float32 else y, (got, eager)
        )
    assert_accurate(got, eager, exact)


@each_op
@pytest.mark.parametrize("dtype", HALVES)
def test_every_op_with_each_operand_already_lowered(name, dtype):
    arguments = make(name, (2, 1, 11))
    check_under_autocast(name, arguments, dtype)
    has_one_dtype = "layer_norm" in name or name == "experts"  # in its weights, as eager demands
    for key in ["x"] if has_one_dtype else floats_in(arguments):
        check_under_autocast(name, arguments | {key: arguments[key].to(dtype)}, dtype)


@pytest.mark.triton
@pytest.mark.parametrize("name", sorted(WITH_A_KERNEL))
def test_triton_kernels(name, triton_target):
    check_under_autocast(name, make(name, (2, 1, 11)), torch.float16)


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_keeps_large_scores_in_float32(compiled):
    query, key, value = (4 * randn(2, 2, 50, 64).bfloat16() for _ in range(3))
    arguments = {"query": query.float(), "key": key.float(), "value": value}

    def wrap(op):
        return torch.compile(lambda **given: op(**given), backend=Recorder(), options=ALWAYS)

    check_under_autocast("attention", arguments, torch.bfloat16, *[wrap] * compiled)


def test_int8_linear_does_not_overflow_before_its_scale():
    x, scale = torch.full((3, 512), 4.0), torch.full((5,), 1e-3)
    arguments = {"x": x, "weight": torch.full((5, 512), 127, dtype=torch.int8), "scale": scale}
    with torch.autocast("cpu", torch.float16), kernels_that_run() as ran:
        got, eager = mylib.ops.int8_linear(**arguments), decoded_linear(**arguments)
    assert "mylib::int8_linear" in ran
    assert_accurate(got, eager, decoded_linear(**widened(arguments)))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_reference_gets_the_autocast_rule_under_vmap(compiled):
    query, key, value = (4 * randn(3, 1, 2, 50, 64).bfloat16() for _ in range(3))
    batched = torch.vmap(lambda *operands: mylib.ops.attention(*operands))
    batched = torch.compile(batched, backend="aot_eager", fullgraph=True) if compiled else batched
    with torch.autocast("cpu"):
        got = batched(query.float(), key.float(), value)
        eager = torch.stack([*map(sdpa, query.float(), key.float(), value)])
    assert_accurate(got, eager, sdpa(*widened((query, key, value))))
