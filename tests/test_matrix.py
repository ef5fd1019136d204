"""What every built-in op runs through: dtypes, layouts, sizes, edge values, gradients."""

import math

import pytest
import torch
from helpers import ALWAYS, assert_accurate, kernels_that_run, widened
from torch import randn
from torch.utils._pytree import tree_leaves

from mylib.compile_backend.recorder import Recorder
from mylib.registry import catalog
from mylib.registry.signature import map_tensors

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weight(rows, width):
    return randn(rows, width) / math.sqrt(width)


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
    "reverse_cumsum_backward": lambda rows, width: {"grad": randn(*rows, width), "dim": -1},
}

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


def make(name, rows=(2, 11), width=40, dtype=torch.float32):
    return map_tensors(
        lambda x: x.to(dtype) if x.is_floating_point() else x, MAKERS[name](rows, width)
    )


def floats_in(arguments):
    return [k for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def check(name, arguments):
    """The kernel runs, is accurate, leaves its inputs alone, and has the fake kernel's layout."""
    op = catalog.find(name)
    before = map_tensors(torch.clone, arguments)
    with kernels_that_run() as ran:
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


def test_every_built_in_op_is_in_the_matrix():
    assert {op.spec.short_name for op in catalog.ops()} == set(MAKERS)


@each_op
@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes(name, dtype):
    for rows in [(), (1,), (3,), (8,), (9,), (2, 35), (2, 3, 50), (0,), (2, 0)]:
        for width in (1, 7, 129) if rows else (64,):
            check(name, make(name, rows, width, dtype))


@each_op
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_long_rows(name, dtype):
    for rows in [(2,), (17,)]:
        check(name, make(name, rows, 70_000, dtype))


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(name, layout):
    for rows, dtype in [
        ((3,), torch.float32),
        ((2, 3, 7), torch.float32),
        ((2, 9), torch.bfloat16),
    ]:
        arguments = make(name, rows, dtype=dtype)
        check(name, map_tensors(LAYOUTS[layout], arguments))
        for key in floats_in(arguments):
            check(name, arguments | {key: LAYOUTS[layout](arguments[key])})


@each_op
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite(name, value):
    for rows in [(3,), (20,)]:
        for key in floats_in(make(name)):
            arguments = make(name, rows)
            arguments[key].view(-1)[1] = value
            if name == "linear":  # eager's own float32 GELU of infinity is NaN on some processors
                arguments["activation"] = "silu"
            check(name, arguments)


@each_op
def test_every_choice(name):
    for parameter in catalog.find(name).spec.parameters:
        for choice in parameter.choices + (None,) * parameter.optional:
            check(name, make(name) | {parameter.name: choice})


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
    finally:
        torch.set_num_threads(usual)


@each_op
def test_changed_inputs_are_seen(name):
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
        except (RuntimeError, IndexError) as problem:
            raised += 1
            with pytest.raises(type(problem)) as caught:
                op(**arguments)
            assert str(caught.value) == str(problem)
        else:
            torch.testing.assert_close(op(**arguments), expected)
    assert raised


def gradients(function, arguments, trainable, used):
    leaves = {key: arguments[key].detach().requires_grad_() for key in trainable}
    outputs = [y for y in tree_leaves(function(**arguments | leaves))[used] if y.requires_grad]
    if not outputs:
        return []
    generator = torch.Generator().manual_seed(1)
    upstream = [randn(y.mT.shape, generator=generator).mT.to(y.dtype) for y in outputs]
    first, second = (
        torch.autograd.grad(
            outputs, list(leaves.values()), upstream, retain_graph=True, materialize_grads=True
        )
        for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return first


@each_op
def test_gradients(name):
    op, arguments = catalog.find(name), make(name)
    keys = floats_in(arguments)
    frozen_in_turn = [[key for key in keys if key != frozen] for frozen in keys if len(keys) > 1]
    for trainable in [keys, *frozen_in_turn]:
        for used in (slice(None), slice(-1, None)):
            with kernels_that_run() as ran:
                got = gradients(op, arguments, trainable, used)
            assert op.name in ran
            eager = gradients(op.reference, arguments, trainable, used)
            assert_accurate(
                got, eager, gradients(op.reference, widened(arguments), trainable, used)
            )


@each_op
def test_double_backward(name):
    op, arguments = catalog.find(name), make(name, (2,), 3, torch.float64)
    keys = floats_in(arguments)
    leaves = [arguments[key].requires_grad_() for key in keys]
    assert torch.autograd.gradgradcheck(
        lambda *xs: op(**arguments | dict(zip(keys, xs, strict=True))), leaves, fast_mode=True
    )


@each_op
def test_opcheck(name):
    op, arguments = catalog.find(name), make(name)
    torch.library.opcheck(op.kernels[0].overload, (), arguments)
    for key in floats_in(arguments):
        arguments[key].requires_grad_()
    torch.library.opcheck(op.registration.overload, (), arguments)


@each_op
def test_vmap(name):
    op, arguments = catalog.find(name), make(name)
    key = floats_in(arguments)[0]
    batch = torch.stack([arguments[key], 2 * arguments[key]])
    for function in (op, op.registration.overload):
        got = torch.vmap(lambda x, f=function: f(**arguments | {key: x}))(batch)
        expected = op.reference(**arguments | {key: batch[1]})
        torch.testing.assert_close([y[1] for y in tree_leaves(got)], tree_leaves(expected))


@each_op
def test_direct_call_compiled_and_exported(name):
    op, arguments = catalog.find(name), make(name)
    constants = {key: x for key, x in arguments.items() if not torch.is_tensor(x)}
    tensors = {key: x for key, x in arguments.items() if key not in constants}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return op(**tensors, **constants)

    recorder = Recorder()
    compiled = torch.compile(
        Model(), backend=recorder, options=ALWAYS, fullgraph=True, dynamic=True
    )
    exported = torch.export.export(Model(), (tensors,))
    expected = check(name, arguments)
    for function in (compiled, exported.module()):
        torch.testing.assert_close(function(tensors), expected, rtol=0, atol=0)
    assert recorder.report().counts() == {op.name: 1}
    assert op.registration.overload in [node.target for node in exported.graph.nodes]
