"""Layers of experts as people write them, and what only looks like one."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, fused, kernels_that_run, trained

EXPERTS, WIDTH, INNER = 6, 16, 24
WHOLE = {"mylib::experts": 1}
BOTH = WHOLE | {"mylib::experts_backward": 1}

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")


def routed(*tokens, k=3, dtype=torch.float32):
    chosen = randn(*tokens, EXPERTS).topk(k).indices
    return randn(*tokens, WIDTH, dtype=dtype), chosen, torch.rand(*tokens, k)


def stacks(*shapes, dtype=torch.float32):
    return [randn(EXPERTS, *shape, dtype=dtype) / 4 for shape in shapes]


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def clamped_pairs(y):
    gate, up = y[..., ::2].clamp(max=0.7), y[..., 1::2].clamp(-0.7, 0.7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


KINDS = {
    "plain": {},
    "biased": {"has_bias": True, "is_transposed": True},
    "clamped pairs": {"has_bias": True, "_apply_gate": clamped_pairs},
    "no gate": {"has_gate": False, "act_fn": lambda y: y.relu().square()},
}


class Module:
    def __init__(self, settings):
        for name, value in settings.items():
            setattr(self, name, value)


def library(form, dtype=torch.float32, **settings):
    """transformers' own function, and its weights."""
    moe = pytest.importorskip("transformers.integrations.moe")
    settings = {"has_gate": True, "has_bias": False, "is_transposed": False} | settings
    rest = {"_apply_gate": swiglu, "_is_expert_parallel": False, "has_post_expert_norm": False}
    width = INNER * (1 + settings["has_gate"])
    shapes = [(width, WIDTH), (WIDTH, INNER)]
    shapes = [shape[::-1] for shape in shapes] if settings["is_transposed"] else shapes
    settings = {"num_experts": EXPERTS} | rest | settings

    def layer(x, chosen, shares, up, down, up_bias=None, down_bias=None):
        own = Module(settings)
        own.gate_up_proj = own.up_proj = up
        own.gate_up_proj_bias = own.up_proj_bias = up_bias
        own.down_proj, own.down_proj_bias = down, down_bias
        # Eager's grouped product has no float64.
        run = "batched_mm" if x.dtype == torch.float64 else form
        return getattr(moe, f"{run}_experts_forward")(own, x, chosen, shares)

    biases = [(width,), (WIDTH,)] if settings["has_bias"] else []
    return layer, stacks(*shapes, *biases, dtype=dtype)


def with_einsum(x, chosen, shares, gate, up, down):
    hidden = F.silu(torch.einsum("...i,...aoi->...ao", x, gate[chosen]))
    hidden = hidden * torch.einsum("...i,...aoi->...ao", x, up[chosen])
    rows = torch.einsum("...ao,...aio->...ai", hidden, down[chosen])
    return torch.einsum("...ai,...a->...i", rows, shares)


def with_matmul(x, chosen, shares, up, down, gate=swiglu):
    hidden = gate((up[chosen] @ x[:, None, :, None]).squeeze(-1))
    return ((down[chosen] @ hidden[..., None]).squeeze(-1) * shares[..., None]).sum(1)


def packed():
    return stacks((2 * INNER, WIDTH), (WIDTH, INNER))


def apart():
    return stacks((INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["grouped_mm", "batched_mm"])
def test_transformers_forms(form, kind):
    layer, weights = library(form, **KINDS[kind])
    assert fused(layer, *routed(5), *weights).counts() == WHOLE
    is_trained = kind != "clamped pairs"  # a clamp's gradient at a tie is not that of `maximum`
    assert trained(layer, *routed(5), *weights).counts() == (BOTH if is_trained else {})


@pytest.mark.parametrize("form", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(("tokens", "k"), [(1, 3), (4, 1), (3, 3)])
def test_transformers_forms_in_bfloat16(form, tokens, k):
    layer, weights = library(form, dtype=torch.bfloat16)
    assert fused(layer, *routed(tokens, k=k, dtype=torch.bfloat16), *weights).counts() == WHOLE


@pytest.mark.parametrize("form", ["grouped_mm", "batched_mm"])
def test_one_graph_serves_any_number_of_tokens(form):
    layer, weights = library(form)
    weights = list(map(torch.nn.Parameter, weights))
    recorder = Recorder()
    compiled = torch.compile(layer, backend=recorder, options=ALWAYS, dynamic=True)
    for tokens in (5, 40):
        arguments = *routed(tokens), *weights
        with torch.no_grad():
            torch.testing.assert_close(compiled(*arguments), layer(*arguments))
    assert recorder.report().counts() == WHOLE


def test_a_rounding_between_the_products_is_left_to_autograd():
    def layer(*arguments):
        return with_matmul(*arguments, gate=lambda y: swiglu(y).bfloat16().to(y.dtype))

    assert "mylib::experts" not in trained(layer, *routed(5), *packed()).counts()


@pytest.mark.core
@pytest.mark.parametrize("tokens", [(5,), (1,), (2, 3), (), (WIDTH,)])
def test_einsum(tokens):
    assert fused(with_einsum, *routed(*tokens), *apart()).counts() == WHOLE


@pytest.mark.core
def test_training_through_inductor():
    arguments = [*routed(9), *packed()]
    leaves = [x.requires_grad_() for x in arguments if x.is_floating_point()]
    compiled = torch.compile(with_matmul, backend="mylib", options=ALWAYS)
    with kernels_that_run() as ran:
        got = torch.autograd.grad(compiled(*arguments).square().sum(), leaves)
    assert set(ran) == set(BOTH)
    expected = torch.autograd.grad(with_matmul(*arguments).square().sum(), leaves)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(arguments[0], arguments[1] + EXPERTS, *arguments[2:])


def test_a_grouped_product_skips_an_index_past_the_end_as_in_eager():
    layer, weights = library("grouped_mm")
    x, chosen, shares = routed(5)
    chosen[2, 1] = EXPERTS
    compiled = torch.compile(layer, backend="mylib", options=ALWAYS)
    with kernels_that_run() as ran:
        got = compiled(x, chosen, shares, *weights)
    assert set(ran) == set(WHOLE)
    expected = torch.compile(layer, backend="eager")(x, chosen, shares, *weights)  # its own loop
    torch.testing.assert_close(got, expected)


def test_weights_that_are_decoded_from_int8_stay_bytes():
    layer, _ = library("grouped_mm")

    def quantised(x, chosen, shares, up, up_scale, down, down_scale):
        return layer(x, chosen, shares, up.to(x.dtype) * up_scale, down.to(x.dtype) * down_scale)

    up, down = (w.mul(100).char() for w in packed())
    scales = [torch.rand(EXPERTS, rows, 1) / 100 for rows in (2 * INNER, WIDTH)]
    report = fused(quantised, *routed(5), up, scales[0], down, scales[1])
    (site,) = [d for d in report.decisions if d.status == "fused"]
    assert sum(name.startswith("mul") for name in site.nodes) == 4  # two decode


def other_experts(x, chosen, shares, up, down):
    hidden = swiglu((up[chosen] @ x[:, None, :, None]).squeeze(-1))
    return ((down[chosen.flip(1)] @ hidden[..., None]).squeeze(-1) * shares[..., None]).sum(1)


def summed_over_tokens(x, chosen, shares, up, down):
    hidden = swiglu((up[chosen] @ x[:, None, :, None]).squeeze(-1))
    return ((down[chosen] @ hidden[..., None]).squeeze(-1) * shares[..., None]).sum(0)


def a_token_for_each_slot(x, chosen, shares, up, down):
    hidden = swiglu((up[chosen] @ x[None, :, :, None]).squeeze(-1))
    return ((down[chosen] @ hidden[..., None]).squeeze(-1) * shares[..., None]).sum(1)


def hidden_is_returned(x, chosen, shares, up, down):
    hidden = swiglu((up[chosen] @ x[:, None, :, None]).squeeze(-1))
    return ((down[chosen] @ hidden[..., None]).squeeze(-1) * shares[..., None]).sum(1), hidden


def gated_by(gate):
    return lambda *arguments: with_matmul(*arguments, gate=gate)


LOOKALIKES = {
    "other experts": other_experts,
    "summed over tokens": summed_over_tokens,
    "a token for each slot": a_token_for_each_slot,
    "hidden is returned": hidden_is_returned,
    "slots swap": gated_by(lambda y: swiglu(y).transpose(0, 1)),
    "a norm": gated_by(lambda y: F.normalize(swiglu(y), dim=-1)),
    "shifted halves": gated_by(lambda y: F.silu(y[..., :INNER]) * y[..., 1 : INNER + 1]),
    "one half": gated_by(lambda y: F.silu(y[..., :INNER])),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left_alone(name):
    assert "mylib::experts" not in fused(LOOKALIKES[name], *routed(3), *packed()).counts()


def test_swapped_halves_and_transposed_shares_are_followed():
    def layer(x, chosen, shares, up, down):
        return with_matmul(
            x, chosen, shares.T, up, down, lambda y: F.silu(y[..., INNER:]) * y[..., :INNER]
        )

    assert fused(layer, *routed(3), *packed()).counts() == WHOLE


@pytest.mark.parametrize("place", [0, 1])
def test_a_cut_gradient_stays_cut(place):
    def gate(y):
        halves = list(y.chunk(2, -1))
        halves[place] = halves[place].detach()
        return F.silu(halves[0]) * halves[1]

    assert "mylib::experts_backward" not in trained(gated_by(gate), *routed(3), *packed()).counts()


@pytest.mark.parametrize("seen", ["not", "before", "by a view", "without gradients"])
def test_a_write_in_place_keeps_its_meaning(seen):
    def function(a, b, c):
        product = torch.bmm(a, b)
        early = {"before": lambda: product * 2, "by a view": lambda: product[0]}.get(seen, c.sum)()
        with torch.set_grad_enabled(seen != "without gradients"):
            product.add_(c)
        return product.sin(), early

    trained(function, randn(2, 3, 4), randn(2, 4, 5), randn(2, 3, 5))


def test_the_report_says_why_a_grouped_product_stays():
    layer, weights = library("grouped_mm", _apply_gate=lambda y: F.normalize(swiglu(y), dim=-1))
    report = fused(layer, *routed(5), *weights)
    assert "is not steps of the first alone" in str(report)
    assert "mylib::experts" not in report.counts()


def scattered(pick, count, add, rounded=lambda shares: shares):
    """The slots are sorted by `argsort`, and their rows are added to their tokens'."""
    pytest.importorskip("transformers.integrations.moe")
    grouped = torch.ops.transformers.grouped_mm_fallback.default

    def layer(x, logits, up, down):
        shares, chosen = logits.sigmoid().topk(2)
        order, ends = (
            chosen.flatten().argsort(stable=True),
            count(chosen.flatten()).cumsum(0, dtype=torch.int32),
        )
        rows = grouped(swiglu(grouped(pick(x, order // 2), up.mT, ends)), down.mT, ends)
        return add(x, order // 2, rows * rounded(shares.flatten()[order, None]))

    weights = stacks((2 * INNER, WIDTH), (WIDTH, INNER))
    return layer, randn(9, WIDTH), randn(9, EXPERTS), *weights


def wide(tokens):
    return tokens[:, None].expand(-1, WIDTH)


SCATTERED = {
    "pick": lambda x, tokens: x.gather(0, wide(tokens)),
    "count": lambda ids: ids.float().histc(EXPERTS, 0, EXPERTS),
    "add": lambda x, tokens, rows: torch.zeros_like(x).scatter_add(0, wide(tokens), rows),
}


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {
            "pick": lambda x, tokens: x.index_select(0, tokens),
            "count": lambda ids: ids.new_zeros(EXPERTS).scatter_add(0, ids, torch.ones_like(ids)),
            "add": lambda x, tokens, rows: torch.zeros_like(x).index_add(0, tokens, rows),
        },
    ],
)
def test_slots_that_are_added_to_their_tokens(steps):
    assert fused(*scattered(**SCATTERED | steps)).counts() == WHOLE


@pytest.mark.parametrize(
    "steps",
    [
        {"pick": lambda x, tokens: x.gather(0, wide(tokens.flip(0)))},
        {"add": lambda x, tokens, rows: x.scatter_add(0, wide(tokens), rows)},
        {"add": lambda x, tokens, rows: torch.zeros_like(x).index_add(0, tokens // 2, rows)},
        {"add": lambda x, tokens, rows: torch.zeros_like(x).index_add(0, tokens, rows, alpha=2)},
    ],
)
def test_lookalikes_of_those(steps):
    assert "mylib::experts" not in fused(*scattered(**SCATTERED | steps)).counts()


@pytest.mark.filterwarnings("error::mylib.FallbackWarning")
@pytest.mark.parametrize(
    "steps",
    [
        {"rounded": lambda shares: shares.half().to(shares.dtype)},
        {"add": lambda x, tokens, rows: SCATTERED["add"](x, tokens, rows.half().to(x.dtype))},
    ],
)
def test_a_rounding_before_that_sum_is_declined_with_no_warning(steps):
    assert "mylib::experts" not in fused(*scattered(**SCATTERED | steps)).counts()
