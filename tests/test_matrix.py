"""What every built-in op runs through: dtypes, layouts, sizes, edge values, gradients.

Tests that take `target` run on the C++ kernels and on the Triton ones. The interpreter is slow, so
it gets fewer sizes than a GPU.
"""

import functools
import itertools
import math

import pytest
import torch
from helpers import assert_accurate, kernels_that_run, noise_like, widened
from torch import randn
from torch.utils._pytree import tree_leaves

from mylib.registry import catalog
from mylib.registry import gradients as registry_gradients
from mylib.registry.signature import bind, map_tensors

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weight(rows, width):
    return randn(rows, width) / math.sqrt(width)


def labels(shape, classes):
    """Every fourth is ignored."""
    found = torch.randint(classes, shape)
    found.view(-1)[3::4] = -100
    return found


# Each op's arguments for leading axes `rows` and a last axis of `width`.
MAKERS = {
    "linear": lambda rows, width: {
        "x": randn(*rows, width),
        "weight": weight(53, width),
        "bias": randn(53),
        "activation": "gelu",
        "residual": randn(*rows, 53),
    },
    "gated_linear": lambda rows, width: {
        "x": randn(*rows, width),
        "gate_weight": weight(53, width),
        "up_weight": weight(53, width),
        "gate_bias": randn(53),
        "up_bias": randn(53),
    },
    "qkv_linear": lambda rows, width: {
        "x": randn(*rows, width),
        "q_weight": weight(53, width),
        "k_weight": weight(7, width),
        "v_weight": weight(100, width),
        "k_bias": randn(7),
    },
    "int8_linear": lambda rows, width: {
        "x": randn(*rows, width),
        "weight": torch.randint(-128, 128, (53, width), dtype=torch.int8),
        "scale": randn(53) / 64 / math.sqrt(width),
        "bias": randn(53),
    },
    "attention": lambda rows, width: {
        "query": randn(*(rows or (1,)), width),
        "key": randn(*rows[:-1], 37, width),
        "value": randn(*rows[:-1], 37, 20),
        "bias": randn(*rows[-1:], 37),
    },
    "rms_norm": lambda rows, width: {"x": randn(*rows, width), "weight": randn(width)},
    "add_rms_norm": lambda rows, width: {
        "x": randn(*rows, width),
        "residual": randn(*rows, width),
        "weight": randn(width),
    },
    "layer_norm": lambda rows, width: {
        "x": randn(*rows, width) + 3,
        "weight": randn(width),
        "bias": randn(width),
    },
    "add_layer_norm": lambda rows, width: {
        "x": randn(*rows, width),
        "residual": randn(*rows, width),
        "weight": randn(width),
    },
    "glu": lambda rows, width: {"gate": 3 * randn(*rows, width), "up": randn(*rows, width)},
    "rope": lambda rows, width: {
        "x": randn(*rows, 2 * width),
        "cos": randn(*rows[-1:], 2 * width),
        "sin": randn(*rows[-1:], 2 * width),
    },
    "reverse_cumsum": lambda rows, width: {"x": randn(*rows, width), "dim": 0},
    "discounted_cumsum": lambda rows, width: {
        "x": randn(*rows, width),
        "discount": torch.rand(*rows, width) * (torch.rand(*rows, width) > 0.1),
        "dim": -len(rows[-1:]) - 1,
        "initial": randn(width if rows else ()),
    },
    "cross_entropy": lambda rows, width: {
        "logits": 3 * randn(*rows, width + 1),
        "target": labels(rows, width + 1),
        "class_weight": torch.rand(width + 1) + 0.5,
        "label_smoothing": 0.1,
    },
    "linear_cross_entropy": lambda rows, width: {
        "x": randn(*rows, width),
        "weight": weight(211, width),
        "target": labels(rows, 211),
        "bias": randn(211),
        "softcap": 4.0,
    },
}

WIDEST_ON_CUDA = {"attention": 256, "rope": 2048} | {n: 16384 for n in MAKERS if "norm" in n}

LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "reversed axes": lambda x: (
        x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1])
    ),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "padded rows": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
    "expanded last": lambda x: x[..., :1].expand(x.shape),
    "channels last": lambda x: (
        x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    ),
}

each_op = pytest.mark.parametrize("name", MAKERS)
each_op_with_backward = pytest.mark.parametrize(
    "name", [name for name in MAKERS if catalog.find(name).gradient]
)


def make(name, rows=(2, 11), width=40, dtype=torch.float32):
    return map_tensors(
        lambda x: x.to(dtype) if x.is_floating_point() else x, MAKERS[name](rows, width)
    )


def floats_in(arguments):
    return [k for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def trainable_in(arguments):
    """The kernels have no gradient for these: eager has none, or the reference serves."""
    fixed = ("class_weight", "cos", "sin")
    return [key for key in floats_in(arguments) if key not in fixed]


def is_empty(arguments):
    return next(iter(arguments.values())).numel() == 0


def check(name, arguments):
    """The kernel runs, is accurate, leaves its inputs alone, and has the fake kernel's layout."""
    op = catalog.find(name)
    before = map_tensors(torch.clone, arguments)
    with kernels_that_run(is_empty(arguments)) as ran:
        got = op(**arguments)
    assert op.name in ran
    assert_accurate(got, op.reference(**arguments), op.reference(**widened(arguments)))
    torch.testing.assert_close(
        [x for x in arguments.values() if torch.is_tensor(x)],
        [x for x in before.values() if torch.is_tensor(x)],
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    meta = map_tensors(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), arguments
    )
    for real, fake in zip(tree_leaves(got), tree_leaves(op(**meta)), strict=True):
        assert real.shape == fake.shape
        assert real.numel() == 0 or real.squeeze().stride() == fake.squeeze().stride()
    return got


def gradients(function, arguments, trainable, used, twice):
    """Backward runs twice, gives the same bits, and leaves the upstream gradients alone."""
    leaves = {key: arguments[key].detach().requires_grad_() for key in trainable}
    given = arguments | leaves | {key: leaves[same] for key, same in twice.items()}
    outputs = [y for y in tree_leaves(function(**given))[used] if y.requires_grad]
    if not outputs:
        return []
    upstream = noise_like(outputs)
    first, second = (
        torch.autograd.grad(
            outputs, list(leaves.values()), upstream, retain_graph=True, materialize_grads=True
        )
        for _ in range(2)
    )
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    same(first, second)
    same(upstream, noise_like(outputs))
    return outputs, first


def check_gradients(name, arguments, trainable=None, used=slice(None), twice=None):
    op = catalog.find(name)
    how = trainable or trainable_in(arguments), used, twice or {}
    before = map_tensors(torch.clone, arguments)
    with kernels_that_run(is_empty(arguments)) as ran:
        got = gradients(op, arguments, *how)
    assert op.name in ran
    if op.gradient is not None:  # the discounted scan's backward calls the op itself
        assert op.gradient.name in ran if op.gradient.kernels else ran.count(op.name) >= 3
    exact = gradients(op.reference, widened(before), *how)
    assert_accurate(got, gradients(op.reference, arguments, *how), exact)


def choices(name):
    for parameter in catalog.find(name).spec.parameters:
        for choice in parameter.choices + (None,) * parameter.optional:
            yield make(name) | {parameter.name: choice}


def test_every_built_in_op_is_in_the_matrix():
    assert {op.spec.short_name for op in catalog.ops()} == set(MAKERS)


@each_op
@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes(name, dtype, target):
    shapes = [(), (1,), (3,), (8,), (9,), (2, 35), (2, 3, 50), (0,), (2, 0)]
    sizes = [(rows, width) for rows in shapes for width in ((1, 7, 129) if rows else (64,))]
    for rows, width in sizes[::4] if target == "interpreter" else sizes:
        check(name, make(name, rows, width, dtype))


@each_op
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_long_rows(name, dtype, target):
    width = {"cpp": 70_000, "gpu": WIDEST_ON_CUDA.get(name, 70_000)}.get(target)
    for rows in [(2,), (17,)] if width else [(2,)]:
        check(name, make(name, rows, width or min(WIDEST_ON_CUDA.get(name, 9000), 2100), dtype))


@pytest.mark.triton
@pytest.mark.parametrize("name", WIDEST_ON_CUDA)
def test_rows_too_long_for_triton_get_the_reference(name, triton_target):
    op, arguments = catalog.find(name), make(name, (2,), WIDEST_ON_CUDA[name] + 1)
    with kernels_that_run() as ran:
        got = op(**arguments)
    assert not ran
    torch.testing.assert_close(got, op.reference(**arguments), rtol=0, atol=0)


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(name, layout, target):
    cases = [((2, 3, 7), torch.float32), ((2, 9), torch.bfloat16), ((3,), torch.float32)]
    for rows, dtype in cases[: {"cpp": 3, "gpu": 2, "interpreter": 1}[target]]:
        arguments = make(name, rows, dtype=dtype)
        check(name, map_tensors(LAYOUTS[layout], arguments))
        for key in floats_in(arguments) if target == "cpp" else ():
            check(name, arguments | {key: LAYOUTS[layout](arguments[key])})


@each_op
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite(name, value, target):
    for rows in [(3,)] if target == "interpreter" else [(3,), (20,)]:
        for key in (key for key in floats_in(make(name)) if key != "class_weight"):
            arguments = make(name, rows)
            arguments[key].view(-1)[1] = value
            if name == "linear":  # eager's own float32 GELU of infinity is NaN on some processors
                arguments["activation"] = "silu"
            check(name, arguments)


@each_op
def test_every_choice(name, target):
    for arguments in choices(name):
        check(name, arguments)


@each_op
def test_threads_and_repeats(name):
    arguments = make(name, (3, 150), 200)
    usual = torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            torch.testing.assert_close(
                check(name, arguments), check(name, arguments), rtol=0, atol=0
            )
            check_gradients(name, arguments)
    finally:
        torch.set_num_threads(usual)


@each_op
def test_changed_inputs_are_seen(name, target):
    arguments = make(name)
    check(name, arguments)
    for key in floats_in(arguments):
        arguments[key].data.mul_(-2)
        check(name, arguments)


@each_op
def test_float64_gets_the_reference(name):
    op, arguments = catalog.find(name), make(name, dtype=torch.float64)
    with kernels_that_run() as ran:
        got = op(**arguments)
    assert not ran
    torch.testing.assert_close(got, op.reference(**arguments), rtol=0, atol=0)


@each_op
def test_bad_arguments_raise_as_in_eager(name):
    op, good = catalog.find(name), make(name)
    bad = [good | {"dim": 5}] if "dim" in good else []
    for key in floats_in(good):
        bad += [
            good | {key: x} for x in (good[key][..., :-3], good[key].long(), good[key].double())
        ]
    raised = 0
    for arguments in bad:
        try:
            expected = op.reference(**arguments)
        except (RuntimeError, IndexError, TypeError, ValueError) as problem:
            raised += 1
            with pytest.raises(type(problem)) as caught:
                op(**arguments)
            assert str(caught.value) == str(problem)
        else:
            torch.testing.assert_close(op(**arguments), expected)
    assert raised


@each_op
def test_gradients(name, target):
    arguments = make(name)
    keys = trainable_in(arguments)
    frozen_in_turn = [[key for key in keys if key != frozen] for frozen in keys if len(keys) > 1]
    for trainable in [keys, *frozen_in_turn]:
        check_gradients(name, arguments, trainable)
    check_gradients(name, arguments, keys, used=slice(-1, None))
    for first, second in itertools.combinations(keys, 2):
        if arguments[first].shape == arguments[second].shape:
            check_gradients(name, arguments, [first], twice={second: first})


@each_op_with_backward
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_by_size(name, dtype, target):
    sizes = [((3,), 7), ((2, 3, 23), 129), ((2, 0), 8)]
    if target == "interpreter" and dtype != torch.float32:
        sizes = [((2, 9), 33)]
    for rows, width in sizes if target == "interpreter" else [*sizes, ((), 64), ((2, 300), 24)]:
        check_gradients(name, make(name, rows, width, dtype))


@each_op_with_backward
def test_gradients_by_layout(name, target):
    for layout in LAYOUTS.values():
        check_gradients(name, map_tensors(layout, make(name, (2, 2, 5))))


@each_op_with_backward
def test_gradients_of_every_choice(name, target):
    for arguments in choices(name):
        check_gradients(name, arguments)


@each_op
def test_double_backward(name):
    op, arguments = catalog.find(name), make(name, (2,), 3, torch.float64)
    keys = [key for key in floats_in(arguments) if key != "class_weight"]
    leaves = [arguments[key].requires_grad_() for key in keys]
    assert torch.autograd.gradgradcheck(
        lambda *xs: op(**arguments | dict(zip(keys, xs, strict=True))), leaves, fast_mode=True
    )


@each_op
def test_opcheck_of_the_kernels(name):
    """`mylib.check` runs it on the op itself, with gradients."""
    op, arguments = catalog.find(name), make(name)
    calls = [(op, arguments)]
    if op.gradient is not None:
        needs_grad = [p.name in trainable_in(arguments) for p in op.spec.parameters]
        calls += registry_gradients.calls(op, bind(op.spec, (), arguments), needs_grad)
    for member, given in calls:
        for kernel in member.kernels[:1]:
            torch.library.opcheck(kernel.overload, (), given)


@each_op
def test_vmap(name):
    op, arguments = catalog.find(name), make(name)
    key = floats_in(arguments)[0]
    batch = torch.stack([arguments[key], 2 * arguments[key]])
    for function in (op, op.registration.overload):
        got = torch.vmap(lambda x, f=function: f(**arguments | {key: x}))(batch)
        expected = op.reference(**arguments | {key: batch[1]})
        torch.testing.assert_close([y[1] for y in tree_leaves(got)], tree_leaves(expected))
