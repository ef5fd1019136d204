"""Paths of single kernels that the shared matrix is too small or too general to reach."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from benchmarks.memory import peak_bytes
from mylib.compile_backend.recorder import Recorder
from mylib.registry.declare import catalog
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, widened, with_gradients
from tests.kernels.checks import check, check_gradients, load
from tests.kernels.matrix import DTYPES, labels, make, weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_input", [False, True])
def test_linear_blocks(dtype, by_input, target):
    shapes = [(rows, 200, 1601) for rows in range(1, 10)]
    shapes += [(300, 800, 1700), (197, 1000, 97), (700, 2000, 20), (65, 32, 1)]
    shapes += [(2100, 136, 1700)] * (target == "gpu")
    for rows, depth, cols in [(600, 70, 97)] if target == "interpreter" else shapes:
        w = weight(cols, depth).to(dtype)
        check(
            "linear",
            {"x": randn(rows, depth).to(dtype), "weight": w.T.contiguous().T if by_input else w},
        )


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations_over_their_whole_range(activation, target):
    for limit in (0.01, 1, 6, 30, 200, 1e10):
        gate = torch.linspace(-limit, limit, 20_001)
        gate = gate[:-1].view(-1, 200)
        arguments = {"gate": gate, "up": torch.ones_like(gate), "activation": activation}
        check("glu", arguments)
        check_gradients("glu", arguments)


@pytest.mark.parametrize(("groups", "zeros"), [(1, True), (26, False), (13, True), (2, True)])
def test_int8_groups(groups, zeros, target):
    for rows, dtype in itertools.product(
        (8,) if target == "interpreter" else (1, 8, 70), DTYPES[:2]
    ):
        arguments = {
            "x": randn(rows, 832).to(dtype),
            "weight": torch.randint(-128, 128, (101, 832), dtype=torch.int8),
            "scale": randn(101, groups) / 2000,
            "zero_point": torch.randint(-9, 9, (101, groups), dtype=torch.int8) if zeros else None,
        }
        check("int8_linear", arguments)


def masks(queries, keys, heads=6):
    rows, cols = torch.arange(queries)[:, None] + keys - queries, torch.arange(keys)
    empty_row = torch.ones(queries, keys, dtype=torch.bool)
    empty_row[0] = False
    return {
        "causal": cols <= rows,
        "window": (cols <= rows) & (cols > rows - 40),
        "padding": torch.stack([cols < keys // 4, cols >= keys // 2])[:, None, None],
        "random": torch.rand(2, heads, queries, keys) > 0.5,
        "empty row": empty_row,
        "nothing": torch.zeros(queries, 1, dtype=torch.bool),
    }


def heads(queries, keys, dtype=torch.float32, batch=2, groups=2):
    return {
        "query": randn(batch, queries, 3 * groups, 40).transpose(1, 2).to(dtype),
        "key": randn(batch, keys, groups, 40).transpose(1, 2).to(dtype),
        "value": randn(batch, groups, keys, 24).to(dtype),
    }


@pytest.mark.parametrize("queries", [1, 3, 150])
@pytest.mark.parametrize("mask", masks(1, 1))
def test_attention_masks(queries, mask, target):
    fills, keys, sizes = (None, -math.inf, -1e9, -3.0, torch.finfo().min), 300, {}
    if target == "interpreter":
        fills = {1: fills[:2], 3: fills[2:4], 150: fills[::4]}[queries]
        queries, keys, sizes = min(queries, 12), 40, {"batch": 2, "groups": 1}
    keep = masks(queries, keys, 3 if sizes else 6)[mask]
    for fill in fills:
        arguments = heads(queries, keys, **sizes) | {"keep": keep, "fill": fill}
        check("attention", arguments)
        check_gradients("attention", arguments)
    for low in (-math.inf, torch.finfo().min):
        arguments = heads(queries, keys, **sizes) | {"bias": torch.where(keep, 0.0, low)}
        check("attention", arguments)
        check_gradients("attention", arguments, ["query", "key", "value"])


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("mask", masks(1, 1))
def test_threads_share_a_long_caches_keys(queries, mask, seven_threads):
    keys = 1500
    keep = masks(queries, keys, 3)[mask]
    for fill in (None, -math.inf, -3.0, torch.finfo().min):
        arguments = heads(queries, keys, groups=1) | {"keep": keep, "fill": fill}
        check("attention", arguments)
        assert torch.equal(*(mylib.ops.attention(**arguments).nan_to_num() for _ in range(2)))
    arguments = heads(queries, keys, groups=1) | {"bias": torch.where(keep, 0.0, -math.inf)}
    arguments["key"][0, 0, 1400, 3] = math.nan
    check("attention", arguments)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (2, 200), (200, 200), (300, 70), (70, 300)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_options(queries, keys, dtype, target):
    options = list(itertools.product((False, True), (None, 2.0), (None, -0.3, 0.0, 5.0)))
    sizes = {}
    if target == "interpreter":
        queries, keys, sizes = -(-queries // 3), -(-keys // 2), {"batch": 1, "groups": 1}
        options = options[7:9]
    for causal, softcap, scale in options:
        arguments = heads(queries, keys, dtype, **sizes)
        arguments |= {"causal": causal, "softcap": softcap, "scale": scale}
        check("attention", arguments)
        if scale is None and keys > 1:
            check_gradients("attention", arguments)


@pytest.mark.parametrize("width", [20, 64, 72, 128, 200, 256])
def test_attention_wide_heads_and_shared_keys(width, target):
    length = 40 if target == "interpreter" else 330
    query, key, value = (randn(size, 2, length, width).bfloat16() for size in (2, 1, 1))
    arguments = {"query": query, "key": key, "value": value, "causal": True}
    check("attention", arguments)
    check_gradients("attention", arguments | {"bias": randn(2, 1, length, length).bfloat16()})


@pytest.mark.parametrize("poisoned", ["query", "key", "value"])
@pytest.mark.parametrize("fill", [None, -math.inf])
def test_attention_does_not_skip_a_nan(poisoned, fill):
    for options in ({"keep": masks(200, 200)["causal"]}, {"causal": True}):
        arguments = heads(200, 200) | options | {"fill": fill}
        arguments[poisoned][0, 0, 190, 3] = math.nan
        check("attention", arguments)
        check_gradients("attention", arguments)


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


def test_rope_with_tables_that_need_gradients():
    for interleaved in (False, True):
        arguments = make("rope") | {"interleaved": interleaved}
        args = [arguments[key] for key in ("x", "cos", "sin", "interleaved")]
        op = mylib.ops.rope
        exact = with_gradients(op.reference, widened(args))
        assert_accurate(with_gradients(op, args), with_gradients(op.reference, args), exact)


@pytest.mark.parametrize("entries", [19, 38])
@pytest.mark.parametrize("flag", [False, True])
def test_rope_of_half_precision_with_float32_tables(target, entries, flag):
    op = catalog.find("rope.rounded")
    args = [randn(2, 5, 38).half(), randn(5, entries), randn(5, entries), flag, not flag]
    for frozen in ((1, 2), ()):
        with kernels_that_run() as ran:
            got = with_gradients(op, args, frozen)
        exact = with_gradients(op.reference, widened(args), frozen)
        assert_accurate(got, with_gradients(op.reference, args, frozen), exact)
        assert ran == ["mylib::rope", *["mylib::rope_backward"] * bool(frozen)]


def test_scans_on_every_axis(target):
    shapes = [(), (5000, 3), (3, 5000)] + [(3, 70, 4200), (40_000,)] * (target != "interpreter")
    for shape in shapes:
        for dim in range(-1, len(shape)):
            if target != "interpreter" or not shape or shape[dim] > 3:
                check_gradients("reverse_cumsum", {"x": randn(shape) + 1, "dim": dim})


def loop(x, discount, dim, initial, reverse):
    """In float64, and with no shortcut for a zero."""
    x, discount = (t.double().movedim(dim, 0).cpu() for t in (x, discount.expand(x.shape)))
    out, carry = torch.empty_like(x), initial
    for step in reversed(range(len(x))) if reverse else range(len(x)):
        out[step] = carry = x[step] + discount[step] * carry
    return out.movedim(0, dim)


@pytest.mark.parametrize("reverse", [True, False])
@pytest.mark.parametrize("dim", [0, 1])
def test_discounted_cumsum_over_many_steps(dim, reverse, target):
    length, width = (8200, 1) if target == "interpreter" else (9001, 35)
    x = (randn(length, width) + 1).movedim(0, dim).contiguous()
    load(catalog.find("discounted_cumsum"))
    ends = 0.999 * (torch.rand_like(x) > 0.001)
    for discount in (
        [ends] if target == "interpreter" else [0.9999, 1, 0, ends, ends[:1], ends[:, :1]]
    ):
        with kernels_that_run() as ran:
            got = mylib.ops.discounted_cumsum(x, discount, dim, initial=2.0, reverse=reverse)
        assert ran == ["mylib::discounted_cumsum"]
        exact = loop(x, torch.as_tensor(discount, dtype=torch.float64), dim, 2.0, reverse)
        torch.testing.assert_close(got.double().cpu(), exact, rtol=1.2e-7, atol=1e-9)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("shape", [(), (3, 40)])
def test_a_float32_discounts_gradient_beside_half_precision(dtype, shape, target):
    op = catalog.find("discounted_cumsum")
    args = randn(3, 40).to(dtype), 0.5 + torch.rand(shape) / 2, 1
    eager, exact = (with_gradients(op.reference, given) for given in (args, widened(args)))
    for function in (
        mylib.ops.discounted_cumsum,
        torch.ops.mylib.discounted_cumsum,
        torch.compile(lambda *given: op(*given), backend=Recorder(), options=ALWAYS),
    ):
        with kernels_that_run() as ran:
            got = with_gradients(function, args)
        assert op.name in ran
        assert_accurate(got, eager, exact)


def test_a_zero_discount_ends_an_episode(target):
    for dim in (0, 1):
        x, discount = torch.ones(20, 20), torch.full((20, 20), 0.5)
        x.select(dim, 15).fill_(math.nan), discount.select(dim, 9).zero_()
        got = check("discounted_cumsum", {"x": x, "discount": discount, "dim": dim})
        assert got.narrow(dim, 0, 10).isfinite().all()
        assert got.narrow(dim, 10, 6).isnan().all()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_loss_in_several_chunks(reduction, dtype, target, monkeypatch):
    tokens, classes = {"interpreter": (20, 40), "cpp": (1100, 2501), "gpu": (4200, 9001)}[target]
    if target == "interpreter":
        monkeypatch.setattr("mylib.kernels.loss.rules.TOKENS_ON_CUDA", 8)
        monkeypatch.setattr("mylib.kernels.loss.rules._ALIGNMENT_ON_CUDA", 8)
    if target == "interpreter" and (dtype, reduction) != (torch.float32, "mean"):
        tokens, classes = 5, 9001
    x, head = randn(tokens, 330).to(dtype), weight(classes, 330).to(dtype)
    settings = {"target": labels((tokens,), classes), "reduction": reduction, "upcast": True}
    for more in ({}, {"class_weight": torch.rand(classes), "label_smoothing": 0.2}):
        check_gradients("linear_cross_entropy", {"x": x, "weight": head} | settings | more)
        if target == "interpreter" and tokens > 5:
            break
        check_gradients("cross_entropy", {"logits": x @ head.T + 100} | settings | more)


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_loss_with_every_label_ignored(name, target):
    for reduction in ("mean", "sum", "none"):
        arguments = make(name) | {"reduction": reduction}
        check_gradients(name, arguments | {"target": torch.full_like(arguments["target"], -100)})


def test_loss_with_logits_of_minus_infinity(target):
    logits, target = torch.full((3, 20_000), -math.inf), torch.tensor([0, 9_999, 19_999])
    logits[torch.arange(3), target], logits[:, 5] = 1.0, 0.5
    check_gradients("cross_entropy", {"logits": logits, "target": target})
    arguments = {"x": randn(3, 8), "weight": randn(20_000, 8), "target": target}
    check_gradients("linear_cross_entropy", arguments | {"bias": logits.amax(0)})


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
@pytest.mark.parametrize("label", [-1, 211, 1 << 40])
def test_label_out_of_range(name, label):
    arguments = make(name)
    arguments["target"][1, 2] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        getattr(mylib.ops, name)(**arguments)


def test_loss_keeps_a_nan_of_an_ignored_token(target):
    arguments = make("linear_cross_entropy", (8,))
    arguments["x"][3, 0] = math.nan
    check_gradients("linear_cross_entropy", arguments)


def test_large_outputs_are_recycled_only_once_they_are_freed():
    x, w = randn(2100, 8), randn(4096, 8)
    kept = mylib.ops.linear(x, w)
    with kernels_that_run() as ran:
        freed = mylib.ops.linear(2 * x, w)
        address = freed.data_ptr()
        del freed
        again = mylib.ops.linear(-x, w)
    assert ran == ["mylib::linear"] * 2
    assert again.data_ptr() == address != kept.data_ptr()
    assert_accurate(kept, F.linear(x, w), F.linear(x.double(), w.double()))
    assert torch.equal(again, -kept)
    assert torch.equal(again.resize_(4200, 4096)[:2100], -kept)


def test_the_profiler_sees_recycled_memory():
    x, w = randn(2100, 8), randn(4096, 8)
    size = mylib.ops.linear(x, w).nbytes
    assert peak_bytes(lambda: mylib.ops.linear(x, w)[0, 0].item()) >= size


def test_kernels_check_their_own_arguments():
    """A kernel's overload is reachable without the checks of a direct call."""
    x, ops = randn(4, 8), torch.ops.mylib
    calls = [
        lambda: ops.linear__cpp.steps(x, [randn(3, 9)], "x", []),
        lambda: ops.linear__cpp.steps(x, [randn(3, 8)], "x + a0", [randn(4)]),
        lambda: ops.linear__cpp.steps(x, [randn(3, 8)], "swish(x)", []),
        lambda: ops.linear__cpp.steps(x, [randn(3, 8)], "x + a0", [randn(3, 3)]),
        lambda: ops.gated_linear__cpp.steps(x, [randn(3, 8)], [randn(2, 8)], "x * y", []),
        lambda: ops.int8_linear__cpp.steps(x, [randn(3, 8).char(), randn(2)], "x", [], "int8"),
        lambda: ops.cross_entropy__cpp.steps(x, x[:, 0].long() * 0, None, 9, "sum", 0, "a0", [x]),
        lambda: ops.attention__cpp(x, randn(5, 8), randn(6, 8)),
        lambda: ops.attention__cpp(x, x, x, randn(3, 3)),
        lambda: ops.rms_norm__cpp(x, randn(7)),
        lambda: ops.add_rms_norm__cpp(x, randn(3, 8)),
        lambda: ops.glu__cpp(x, x.half()),
        lambda: ops.rope__cpp(x, randn(3, 8), x),
        lambda: ops.reverse_cumsum__cpp(x, 2),
    ]
    for call in calls:
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            call()
