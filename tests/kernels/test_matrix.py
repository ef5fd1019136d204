"""What every built-in op runs through: dtypes, layouts, sizes, edge values, gradients.

Tests that take `target` run on the C++ kernels and on the Triton ones. The interpreter is slow, so
it gets fewer sizes than a GPU.
"""

import itertools
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mylib.registry.declare import catalog
from mylib.registry.dispatch import gradients as registry_gradients
from mylib.registry.lists import gathered, parameter_of
from mylib.registry.schema.signature import bind, map_tensors
from tests.helpers import kernels_that_run
from tests.kernels.checks import check, check_gradients
from tests.kernels.matrix import (
    DTYPES,
    LAYOUTS,
    MAKERS,
    WIDEST_ON_CUDA,
    Spread,
    choices,
    each_op,
    each_op_with_backward,
    floats_in,
    make,
    trainable_in,
)


def test_every_built_in_op_is_in_the_matrix():
    assert {op.spec.short_name for op in catalog.ops()} == {x.split("/")[0] for x in MAKERS}


@each_op
@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes(name, dtype, target):
    shapes = [(), (1,), (3,), (8,), (9,), (2, 35), (2, 3, 50), (0,), (2, 0)]
    sizes = [(rows, width) for rows in shapes for width in ((1, 7, 129) if rows else (64,))]
    for rows, width in sizes[::4] if target == "interpreter" else sizes:
        check(name, make(name, rows, width, dtype))


@each_op
@pytest.mark.parametrize("dtype", [DTYPES[0], pytest.param(DTYPES[1], marks=pytest.mark.slow)])
def test_long_rows(name, dtype, target):
    width = {"cpp": 70_000, "gpu": WIDEST_ON_CUDA.get(name, 70_000)}.get(target)
    for rows in [(2,), (17,)] if width else [(2,)]:
        check(name, make(name, rows, width or min(WIDEST_ON_CUDA.get(name, 9000), 2100), dtype))


@pytest.mark.triton
@pytest.mark.parametrize("name", WIDEST_ON_CUDA)
def test_rows_too_long_for_triton_get_the_reference(name, triton_target):
    op, arguments = Spread(name), make(name, (2,), WIDEST_ON_CUDA[name] + 1)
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
    if name in ("state_space", "gated_delta") and target != "cpp":
        pytest.skip("their chunks are not eager's: test_state.py has what holds")
    for rows in [(3,)] if target == "interpreter" else [(3,), (20,)]:
        for key in (key for key in floats_in(make(name)) if key != "class_weight"):
            arguments = make(name, rows)
            arguments[key].view(-1)[:2][-1] = value
            if name == "linear":  # eager's own float32 GELU of infinity is NaN on some processors
                arguments["activation"] = "silu"
            check(name, arguments)


def test_a_nan_in_a_bias_comes_through_a_mask_that_is_added():
    arguments = make("attention", (20,)) | {"keep": torch.arange(37) < 5}
    arguments["bias"][3, -1] = math.nan
    assert check("attention", arguments)[3].isnan().all()


def test_no_loop_over_choices_is_empty():
    """The portable path meets most kernels only through those loops."""
    assert [name for name in MAKERS if not list(choices(name))] == []


@each_op
def test_every_choice(name, target):
    for arguments in choices(name):
        check(name, arguments)


@each_op
def test_threads_and_repeats(name):
    arguments = make(name, (3, 150), 200)
    for threads in (1, 2, 7, 33):
        torch.set_num_threads(threads)
        torch.testing.assert_close(check(name, arguments), check(name, arguments), rtol=0, atol=0)
        check_gradients(name, arguments)


@each_op
def test_changed_inputs_are_seen(name, target):
    arguments = make(name)
    check(name, arguments)
    for key in floats_in(arguments):
        arguments[key].data.mul_(-2)
        check(name, arguments)


@each_op
def test_float64_gets_the_reference(name):
    op, arguments = Spread(name), make(name, dtype=torch.float64)
    with kernels_that_run() as ran:
        got = op(**arguments)
    assert not ran
    torch.testing.assert_close(got, op.reference(**arguments), rtol=0, atol=0)


@each_op
def test_bad_arguments_raise_as_in_eager(name):
    op, good = Spread(name), make(name)
    bad = [good | {"dim": 5}] if "dim" in good else []
    for key in (key for key in floats_in(good) if good[key].ndim):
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
    for label, layout in LAYOUTS.items():
        # With equal features a few roundings decide the error, and eager can be lucky.
        nearby = 31 if label == "expanded last" else 0
        check_gradients(name, map_tensors(layout, make(name, (2, 2, 5))), nearby=nearby)


@each_op_with_backward
def test_gradients_of_every_choice(name, target):
    for arguments in choices(name):
        check_gradients(name, arguments)


@each_op
def test_double_backward(name):
    op, arguments = Spread(name), make(name, (2,), 3, torch.float64)
    keys = [key for key in floats_in(arguments) if key not in ("class_weight", "seeds")]
    leaves = [arguments[key].requires_grad_() for key in keys]
    assert torch.autograd.gradgradcheck(
        lambda *xs: op(**arguments | dict(zip(keys, xs, strict=True))), leaves, fast_mode=True
    )


@each_op
def test_opcheck_of_the_kernels(name):
    """`mylib.check` runs it on the op itself, with gradients."""
    op, arguments = Spread(name), make(name)
    calls = [(op, gathered(arguments))]
    if op.gradient is not None:
        needs_grad = [
            p.name in map(parameter_of, trainable_in(arguments)) for p in op.spec.parameters
        ]
        calls += registry_gradients.calls(op, bind(op.spec, (), calls[0][1]), needs_grad)
    for member, given in calls:
        for kernel in member.kernels[:1]:
            torch.library.opcheck(kernel.overload, (), given)


@each_op
def test_vmap(name):
    op, arguments = Spread(name), make(name)
    key = floats_in(arguments)[0]
    batch = torch.stack([arguments[key], 2 * arguments[key]])
    for function in (op, lambda **given: op.registration.overload(**gathered(given))):
        got = torch.vmap(lambda x, f=function: f(**arguments | {key: x}))(batch)
        expected = op.reference(**arguments | {key: batch[1]})
        torch.testing.assert_close([y[1] for y in tree_leaves(got)], tree_leaves(expected))
