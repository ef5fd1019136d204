"""Paths of single kernels that the shared matrix is too small or too general to reach."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_accurate, kernels_that_run, python, widened
from test_matrix import DTYPES, check, weight
from torch import randn

import mylib


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_input", [False, True])
def test_linear_blocks(dtype, by_input):
    shapes = [(rows, 200, 1601) for rows in range(1, 10)]
    for rows, depth, cols in [
        *shapes,
        (300, 800, 1700),
        (197, 1000, 97),
        (700, 2000, 20),
        (65, 32, 1),
    ]:
        w = weight(cols, depth).to(dtype)
        check(
            "linear",
            {"x": randn(rows, depth).to(dtype), "weight": w.T.contiguous().T if by_input else w},
        )


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations_over_their_whole_range(activation):
    for limit in (0.01, 1, 6, 30, 200, 1e10):
        gate = torch.linspace(-limit, limit, 20_001)
        check("glu", {"gate": gate, "up": torch.ones_like(gate), "activation": activation})


@pytest.mark.parametrize(("groups", "zeros"), [(1, True), (26, False), (13, True), (2, True)])
def test_int8_groups(groups, zeros):
    for rows, dtype in itertools.product((1, 8, 70), DTYPES[:2]):
        arguments = {
            "x": randn(rows, 832).to(dtype),
            "weight": torch.randint(-128, 128, (101, 832), dtype=torch.int8),
            "scale": randn(101, groups) / 2000,
            "zero_point": torch.randint(-9, 9, (101, groups), dtype=torch.int8) if zeros else None,
        }
        check("int8_linear", arguments)


def masks(queries, keys):
    rows, cols = torch.arange(queries)[:, None] + keys - queries, torch.arange(keys)
    empty_row = torch.ones(queries, keys, dtype=torch.bool)
    empty_row[0] = False
    return {
        "causal": cols <= rows,
        "window": (cols <= rows) & (cols > rows - 40),
        "padding": torch.stack([cols < 70, cols >= 150])[:, None, None],
        "random": torch.rand(2, 6, queries, keys) > 0.5,
        "empty row": empty_row,
        "nothing": torch.zeros(queries, 1, dtype=torch.bool),
    }


def heads(queries, keys, dtype=torch.float32):
    return {
        "query": randn(2, queries, 6, 40).transpose(1, 2).to(dtype),
        "key": randn(2, keys, 2, 40).transpose(1, 2).to(dtype),
        "value": randn(2, 2, keys, 24).to(dtype),
    }


@pytest.mark.parametrize("queries", [1, 3, 150])
@pytest.mark.parametrize("mask", masks(1, 1))
def test_attention_masks(queries, mask):
    keep = masks(queries, 300)[mask]
    for fill in (None, -math.inf, -1e9, -3.0, torch.finfo().min):
        check("attention", heads(queries, 300) | {"keep": keep, "fill": fill})
    for low in (-math.inf, torch.finfo().min):
        check("attention", heads(queries, 300) | {"bias": torch.where(keep, 0.0, low)})


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (2, 200), (200, 200), (300, 70), (70, 300)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_options(queries, keys, dtype):
    for causal, softcap, scale in itertools.product(
        (False, True), (None, 2.0), (None, -0.3, 0.0, 5.0)
    ):
        check(
            "attention",
            heads(queries, keys, dtype) | {"causal": causal, "softcap": softcap, "scale": scale},
        )


@pytest.mark.parametrize("poisoned", ["query", "key", "value"])
@pytest.mark.parametrize("fill", [None, -math.inf])
def test_attention_does_not_skip_a_nan(poisoned, fill):
    for options in ({"keep": masks(200, 200)["causal"]}, {"causal": True}):
        arguments = heads(200, 200) | options | {"fill": fill}
        arguments[poisoned][0, 0, 190, 3] = math.nan
        check("attention", arguments)


def test_attention_reference_is_sdpa():
    query, key, value = widened(heads(20, 30)).values()
    for options in ({"attn_mask": masks(20, 30)["empty row"]}, {"is_causal": True, "scale": 0.3}):
        torch.testing.assert_close(
            mylib.ops.attention.reference(
                query,
                key,
                value,
                None,
                options.get("attn_mask"),
                "is_causal" in options,
                options.get("scale"),
            ),
            F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options),
        )


@pytest.mark.parametrize("name", ["reverse_cumsum", "reverse_cumsum_backward"])
def test_scans_on_every_axis(name):
    key = "grad" if name.endswith("backward") else "x"
    for shape in [(), (5000, 3), (3, 5000), (3, 70, 4200)]:
        for dim in range(-1, len(shape)):
            check(name, {key: randn(shape) + 1, "dim": dim})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "dim"), [((70, 35), 0), ((2, 2500), -1), ((2, 9, 3), 1), ((), 0)]
)
def test_triton_scan(monkeypatch, dtype, shape, dim):
    triton_scan = pytest.importorskip("mylib.kernels.scan.triton_scan")
    monkeypatch.setenv("MYLIB_INTERPRET", "1")
    launches, launch = [], triton_scan._scan.run
    monkeypatch.setattr(triton_scan._scan, "run", lambda *a, **k: launches.append(launch(*a, **k)))
    x, upstream = randn(shape).to(dtype), randn(shape).to(dtype)

    def run(function, x, upstream):
        out = function(x.requires_grad_(), dim)
        return out, *torch.autograd.grad(out, x, upstream)

    op = mylib.ops.reverse_cumsum
    with kernels_that_run() as ran:
        got = run(op, x, upstream)
    assert len(launches) == 2
    assert set(ran) == {"mylib::reverse_cumsum", "mylib::reverse_cumsum_backward"}
    assert_accurate(
        got,
        run(op.reference, x, upstream),
        run(op.reference, x.detach().double(), upstream.double()),
    )


def test_kernels_check_their_own_arguments():
    """A kernel's overload is reachable without the checks of a direct call."""
    x, ops = randn(4, 8), torch.ops.mylib
    calls = [
        lambda: ops.linear__cpp(x, randn(3, 9)),
        lambda: ops.linear__cpp(x, randn(3, 8), randn(4)),
        lambda: ops.linear__cpp(x, randn(3, 8), None, "swish"),
        lambda: ops.linear__cpp(x, randn(3, 8), None, "none", randn(3, 3)),
        lambda: ops.gated_linear__cpp(x, randn(3, 8), randn(2, 8)),
        lambda: ops.int8_linear__cpp(x, randn(3, 8).char(), randn(2)),
        lambda: ops.attention__cpp(x, randn(5, 8), randn(6, 8)),
        lambda: ops.attention__cpp(x, x, x, randn(3, 3)),
        lambda: ops.rms_norm__cpp(x, randn(7)),
        lambda: ops.add_rms_norm__cpp(x, randn(3, 8)),
        lambda: ops.glu__cpp(x, x.half()),
        lambda: ops.rope__cpp(x, randn(3, 8), x),
        lambda: ops.reverse_cumsum__cpp(x, 2),
    ]
    for call in calls:
        with pytest.raises((RuntimeError, IndexError)):
            call()


def test_triton_scan_compiles_for_a_gpu():
    pytest.importorskip("triton")
    code = """
        import triton
        from triton.backends.compiler import GPUTarget
        from mylib.kernels.scan.triton_scan import _scan
        constants = {"REVERSE": True, "STEPS": 64, "COLS": 32}
        types = {"x": "*bf16", "out": "*bf16", "length": "i32", "inner": "i32"}
        signature = types | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(_scan, signature, constants)
        print(len(triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]))
    """
    assert int(python(code, TRITON_INTERPRET=0).stdout) > 0
