"""A plan gives what the wrapper's Python gives, and declines what it cannot express."""

import itertools

import pytest
import torch
from torch import randn

from mylib.runtime.plan.instructions import Inexpressible
from tests.runtime.wrappers import planned

pytestmark = pytest.mark.core

CALLS = [
    "aten.add.Tensor(x, y, alpha=2)",
    "aten.add.Scalar(x, n)",
    "aten.clamp.default(x, None, -0.5)",
    "aten.clamp.default(x, -inf, float('inf'))",
    "aten.cumsum.default(x, -1, dtype=torch.float64)",
    "aten.sum.dim_IntList(x, [0], True)",
    "aten.cat.default([x, y, x], 1)",
    "aten.sort.stable(x, stable=True, dim=0, descending=True)[1]",
    "aten.split_with_sizes_copy.default(x, [1, n - 1], 0)[1]",
    "aten.index.Tensor(x, [None, aten.argmax.default(y, 1)])",
    "aten.gelu.default(x, approximate='tanh')",
    "aten.full.default([n, 2*n], True, device=device(type='cpu'), layout=torch.strided)",
    "aten.clone.default(reinterpret_tensor(x, (1, 2, 2, n), (0, 2*n, n, 1)), "
    "memory_format=torch.channels_last)",
    "aten.upsample_nearest1d.vec(reinterpret_tensor(x, (1, 2, n), (0, n, 1)), None, [2])",
    "aten.max_pool2d.default(reinterpret_tensor(x, (1, n, 4), (0, 4, 1)), 2)",
    "aten.view.dtype(x, torch.int32)",
    "aten.masked_fill(x, aten.gt.Scalar(y, 0), 0.5)",
    "extern_kernels.addmm(y, x, reinterpret_tensor(y, (4, 4), (0, 1), 1), alpha=1, beta=0.5, "
    "out=empty_strided_cpu((n, 4), (1, n), torch.float32))",
    "extern_kernels.convolution(reinterpret_tensor(x, (1, n, 4), (0, 4, 1)), "
    "reinterpret_tensor(y, (2, n, 2), (2, 4, 1)), None, stride=(1,), padding=(1,), dilation=(1,), "
    "transposed=False, output_padding=(0,), groups=1)",
    "reinterpret_tensor(reinterpret_tensor(x, (n,), (1,), n), (2,), (2,), 1)",
    "aten.mul.Tensor(x, constant)",
    "torch.ops.mylib.linear.steps(x, [y], 'x * a0', (reinterpret_tensor(y, (n,), (1,)),), 'float')",
]


@pytest.mark.parametrize("call", CALLS)
def test_calls(call):
    plan, python = planned("x, y, n", f"return ({call},)", constant=randn(4))
    for rows in (3, 5):
        inputs = randn(rows + 1, 4)[1:], randn(rows, 4), rows
        [got], [expected] = plan.run(inputs), python(list(inputs))
        assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
        assert torch.equal(got, expected)


def test_integers():
    terms = "a + b, a - b, -a*b, a // b, a % b, a**3, max(a, b, 1), min(a, b)"
    terms += ", a*(a < b) + b*(a >= b), 1*(a > b) + 2*(a <= b)"
    plan, python = planned("a, b", f"return ({terms})", [False] * 10)
    for pair in itertools.product([-7, -2, 0, 2, 6, 1 << 20], [-3, -2, 1, 2, 1 << 33]):
        assert plan.run(pair) == python(list(pair))
    with pytest.raises(RuntimeError, match="divided by zero"):
        plan.run((1, 0))


def test_outputs_are_the_objects_that_python_returns():
    body = """
        sizes = x.size()
        strides = x.stride()
        view = reinterpret_tensor(x, (2,), (1,))
        y.copy_(x, False)
        return (x, None, view, view, reinterpret_tensor(x, (2,), (1,)), sizes[1], strides[1])
    """
    plan, _ = planned("x, y", body, [True, False, True, True, True, False, False])
    x, y = randn(5, 3).t(), torch.zeros(3, 5)
    same, nothing, first, second, third, *numbers = plan.run((x, y))
    assert same is x and nothing is None and numbers == [5, 3]
    assert first is second and first is not third and first.data_ptr() == x.data_ptr()
    assert torch.equal(x, y)


@pytest.mark.parametrize(
    ("check", "wrong"),
    [
        ("assert_size_stride(x, (n, 1, 4), (4, 9, 1), 'demo')", randn(3, 1, 5)),
        ("assert_size_stride(x, (n, 1, 4), (4, 9, 1), 'demo')", randn(4, 1, 3).transpose(0, 2)),
        ("assert_size_stride(x, (n, 1, 4), (4, 9, 1), 'demo')", randn(3, 4)),
        ("assert_alignment(x, 16, 'demo')", randn(9)[1:]),
    ],
)
def test_assertions(check, wrong):
    plan, python = planned("x, n", f"{check}\nreturn ()", ())
    for run in (plan.run, python):
        assert run([randn(3, 1, 4), 3]) == ()
        with pytest.raises(AssertionError):
            run([wrong, 3])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("u0 = x.item()", "reads a number from a tensor"),
        ("if n > 1: pass", "branches"),
        ("print(x)", "calls a Python function"),
        ("x.resize_(3)", "calls a Python method"),
        ("m = n / 2", "computes in Python"),
        ("m = n * 0.5", "a float stands for an integer"),
        ("aten.set_.source_Tensor(x, x)", "does more than read and write tensors"),
        ("aten.add.Tensor(x, 1)", "fit 0 of its overloads"),
        ("aten.add(x, n)", "fit 2 of its overloads"),
        ("aten.ones.default([n], device=device(type='meta'))", "fit 0"),
        ("aten._local_scalar_dense.default(x)", "returns a number"),
        ("aten.neg.default(n); m = n + 1", "as a number and as a tensor"),
        (f"aten.add.Scalar(x, {1 << 63})", "more than 64 bits"),
    ],
)
def test_what_stays_in_python(line, reason, capsys):
    with pytest.raises(Inexpressible, match=f"{reason}.*, at `"):
        planned("x, n", f"{line}\nreturn (x,)")
    assert not capsys.readouterr().out
