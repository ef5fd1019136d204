"""Dropout from seeds. Each mask is read off an output, and eager then runs with that mask."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.registry.steps import rng
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, widened, with_gradients

RATE = 0.3
ATTENTION = {"mylib::attention", "mylib::attention_backward"}


def by_hand(q, k, v, drop):
    return drop((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1)) @ v


def causal(q, k, v, drop):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf)
    return drop(scores.softmax(-1)) @ v


def capped(q, k, v, drop):
    return drop(((q @ k.mT / 20).tanh() * 5).softmax(-1)) @ v


def dropout(x):
    return F.dropout(x, RATE)


def with_mask(kept):
    return lambda x: x * kept * (1 / (1 - RATE))


# The compiled function, and the same with dropout as a parameter.
SPELLINGS = {
    "by hand": (functools.partial(by_hand, drop=dropout), by_hand),
    "capped": (functools.partial(capped, drop=dropout), capped),
    "sdpa": (lambda *x: F.scaled_dot_product_attention(*x, dropout_p=RATE), by_hand),
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, None, RATE, True), causal),
}


def seeded(function, seed=5):
    def call(*args):
        torch.manual_seed(seed)
        return function(*args)

    return call


def compiled(function, backend=None, **options):
    return torch.compile(function, backend=backend or Recorder(), options=ALWAYS | options)


def heads(queries=37, keys=21, dtype=torch.float32):
    """The values are square, so that an identity matrix can take their place."""
    return [randn(2, 3, n, m).to(dtype) for n, m in ((queries, 16), (keys, 16), (keys, keys))]


def mask_of(function, q, k, v):
    identity = torch.eye(v.shape[-1], dtype=v.dtype).expand_as(v).contiguous()
    return with_gradients(function, [q / 4, k, identity])[0][0] != 0


def assert_is_eager_with_its_mask(function, plain, args, ops=ATTENTION):
    kept = mask_of(function, *args)
    with kernels_that_run() as ran:
        got = with_gradients(function, args)
    assert ops <= set(ran)
    eager = functools.partial(plain, drop=with_mask(kept))
    exact = widened(with_gradients(eager, widened(args)))
    assert_accurate(got, with_gradients(eager, args), exact)
    return kept


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention(spelling, target):
    if target == "gpu" and spelling in ("sdpa", "causal"):
        pytest.skip("SDPA's own kernels draw these masks")
    function, plain = SPELLINGS[spelling]
    kept = assert_is_eager_with_its_mask(seeded(compiled(function)), plain, heads())
    assert abs(kept[..., 21:, :].float().mean() - (1 - RATE)) < 0.05


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (3, 300), (150, 130)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_by_size(queries, keys, dtype):
    function, plain = SPELLINGS["sdpa"]
    assert_is_eager_with_its_mask(seeded(compiled(function)), plain, heads(queries, keys, dtype))


@pytest.mark.core
def test_through_inductor():
    """Masks that no kernel takes are drawn in Inductor's loops, in both passes."""

    def layer(q, k, v, drop=dropout, after=dropout):
        weights = by_hand(q, k, v, drop)
        return weights, after(F.linear(q, k[0, 0]) + 9) + 1

    function, args = seeded(compiled(layer, "mylib")), heads()
    after = with_mask(with_gradients(function, args)[0][1] != 1)
    assert_is_eager_with_its_mask(function, functools.partial(layer, after=after), args)


def after_a_product(x, w, r, drop=dropout):
    return drop(F.linear(x, w)) + r


@pytest.mark.parametrize("trains", [True, False])
def test_as_a_step_of_a_product(trains, target):
    function = seeded(compiled(after_a_product))
    args = randn(2, 19, 40), randn(53, 40), randn(2, 19, 53)
    run = with_gradients if trains else lambda f, given: ([f(*given)],)
    kept = run(function, [*args[:2], 0 * args[2]])[0][0] != 0
    with kernels_that_run() as ran:
        got = run(function, args)
    assert "mylib::linear" in ran
    eager = functools.partial(after_a_product, drop=with_mask(kept))
    assert_accurate(got, run(eager, args), widened(run(eager, widened(args))))
    assert abs(kept.float().mean() - (1 - RATE)) < 0.05


@pytest.mark.parametrize("backend", [None, "mylib"], ids=["recorded", "inductor"])
def test_the_backward_pass_keeps_no_mask(backend):
    def saved_by(function, args):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape), id):
            compiled(function, backend)(*(x.requires_grad_() for x in args))
        return {math.prod(shape) for shape in sizes}

    assert 38 * 53 not in saved_by(after_a_product, [randn(38, 40), randn(53, 40), randn(53)])
    assert 6 * 37 * 21 not in saved_by(SPELLINGS["sdpa"][0], [*heads()[:2], randn(2, 3, 21, 8)])


def test_a_mask_is_kept_if_its_seeds_are_overwritten():
    def function(x, seeds):
        out = rng.dropped_in_graph(x, seeds, RATE)
        seeds.fill_(0.5)
        return out

    x = torch.ones(20, 30, requires_grad=True)
    out = compiled(function, "mylib")(x, torch.rand(20, 2))
    out.sum().backward()
    assert torch.equal(x.grad, out)


def test_a_seed_repeats_a_run_at_any_thread_count(seven_threads):
    function, args = compiled(SPELLINGS["sdpa"][0]), heads(150, 130)
    first = mask_of(seeded(function), *args)
    torch.set_num_threads(1)
    assert torch.equal(mask_of(seeded(function), *args), first)
    assert not torch.equal(mask_of(seeded(function, 6), *args), first)


def test_masks_are_independent():
    """Of two independent masks, the correlation has a deviation of `count ** -0.5`."""

    def layers(q, k, v):
        return torch.stack([by_hand(q, k, v, dropout) for _ in range(2)])

    function, args = compiled(layers), heads(64, 64)
    kept = torch.stack([mask_of(function, *args) for _ in range(2)]).double()
    centred = (kept - (1 - RATE)) / math.sqrt(RATE * (1 - RATE))
    assert abs(centred.mean()) < 5 * kept.numel() ** -0.5
    for axis, size in enumerate(kept.shape):  # calls, layers, batch, heads, queries, keys
        for distance in range(1, min(size, 9)):
            pairs = centred.narrow(axis, 0, size - distance) * centred.narrow(
                axis, distance, size - distance
            )
            assert abs(pairs.mean()) < 5 * pairs.numel() ** -0.5


def test_close_seeds_give_unrelated_rows():
    steps = torch.arange(256.0)[:, None] * 2.0**-24
    for seeds in ((steps, 0 * steps), (0 * steps, steps)):
        drawn = rng.uniform(*seeds, torch.arange(256, 4352))
        assert (drawn.corrcoef() - torch.eye(256)).abs().max() < 6 / 64


def test_draws_are_uniform():
    drawn = rng.uniform(*torch.rand(2, 256, 1), torch.arange(4096))
    assert (drawn.histc(16, 0, 1) / drawn.numel() * 16 - 1).abs().max() < 6 / 256


@pytest.mark.parametrize("inside", [True, False])
def test_checkpointing_sees_the_same_mask(inside):
    function, plain = SPELLINGS["by hand"]
    again = functools.partial(checkpoint, use_reentrant=False)
    if inside:
        function = compiled(lambda *args, f=function: again(f, *args), "mylib")
    else:
        function = functools.partial(again, compiled(function))
    assert_is_eager_with_its_mask(seeded(function), plain, heads())


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_rates_of_zero_and_one(rate, target):
    def function(q, k, v):
        return by_hand(q, k, v, lambda x: F.dropout(x, rate))

    def direct(q, k, v):
        op = torch.ops.mylib.attention.steps
        return op(q, k, v, None, None, False, None, "x", [], None, torch.rand(2, 3, 37, 2), rate)

    args = heads()
    eager, exact = with_gradients(function, args), widened(with_gradients(function, widened(args)))
    assert_accurate(with_gradients(compiled(function), args), eager, exact)
    with kernels_that_run() as ran:
        assert_accurate(with_gradients(direct, args), eager, exact)
    assert set(ran) == ATTENTION


def test_seeds_that_require_gradients_get_zeros(target):
    def direct(q, k, v, seeds):
        op = torch.ops.mylib.attention.steps
        return op(q, k, v, None, None, False, None, "x", [], None, seeds, RATE)

    args, seeds = heads(), torch.rand(2, 3, 37, 2, requires_grad=True)
    (gradient,) = torch.autograd.grad(direct(*args, seeds).sum(), seeds)
    assert torch.equal(gradient, torch.zeros_like(seeds))


def test_fallback_random_gives_eagers_numbers():
    function, args = SPELLINGS["by hand"][0], heads()
    options = ALWAYS | {"fallback_random": True}
    got = with_gradients(seeded(torch.compile(function, backend="mylib", options=options)), args)
    torch.testing.assert_close(got, with_gradients(seeded(function), args), rtol=1e-4, atol=1e-4)
    leaves = [x.requires_grad_() for x in args]
    report = mylib.explain(function, leaves, options=options)
    assert "mylib::attention" not in report.counts()
    assert "it has dropout" in str(report)


def draws_from_seeds(function, *args, **settings):
    """Whether the backend gave some dropout its own seeds."""
    seen = []

    def look(graph):
        seen.extend(graph.find_nodes(op="call_function", target=rng.as_one_node))

    options = ALWAYS | {"joint_custom_pre_pass": look}
    result = torch.compile(function, backend="mylib", options=options, **settings)(*args)
    return bool(seen), result


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x: F.dropout(x + 0, RATE, inplace=True), (90, 40), torch.float32),
        (lambda x: F.dropout1d(x, RATE), (900, 4), torch.float32),
        (dropout, (90, 40), torch.float64),
        (dropout, (900, 1), torch.float32),
    ],
    ids=["in place", "by channel", "float64", "one column"],
)
def test_dropout_that_keeps_torchs_masks(function, shape, dtype):
    is_seeded, out = draws_from_seeds(function, torch.ones(shape, dtype=dtype))
    assert not is_seeded
    assert abs((out == 0).float().mean() - RATE) < 0.08


def test_two_masks_on_one_broadcast_input_with_changing_sizes():
    def twice(x):
        rows = x.expand(64, -1)
        return dropout(rows), dropout(rows)

    is_seeded, (first, second) = draws_from_seeds(twice, torch.ones(200), dynamic=True)
    assert is_seeded
    for one, other in ((first, second), (first[:32], first[32:])):
        assert abs(((one == 0) & (other == 0)).float().mean() - RATE**2) < 0.02


def test_a_seed_that_is_rounded_on_its_way_keeps_its_own_mask():
    def attend(q, seeds):
        second, columns = seeds.bfloat16().float()[..., 1:], torch.arange(9, dtype=torch.int32)
        draws = torch.ops.mylib_runtime.uniform(seeds[..., :1], second, columns)
        return ((q @ q.mT / 4).softmax(-1) * (draws >= 0.25) * (1 / 0.75)) @ q

    args = torch.randn(2, 9, 16).bfloat16(), torch.rand(2, 9, 2)
    with torch.no_grad():
        got = torch.compile(attend, backend=Recorder(), options=ALWAYS)(*args)
    torch.testing.assert_close(got, attend(*args), rtol=0, atol=0.15)  # another mask is off by 1


@pytest.mark.core
@pytest.mark.parametrize("budget", [0.3, 0.0])
def test_both_passes_have_one_mask_under_a_memory_budget(budget):
    x, w = torch.ones(4, 16, 64, requires_grad=True), torch.eye(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compiled(lambda x, w: F.linear(dropout(F.linear(x, w)), w), "mylib")(x, w)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    assert (y == 0).any()
    assert torch.equal(y != 0, gradient != 0)


def test_a_checkpoint_has_one_mask_with_and_without_gradients():
    def function(x, w):
        return checkpoint(lambda x: dropout(F.linear(x, w)), x, use_reentrant=False)

    x, w = torch.ones(16, 64), torch.eye(64, requires_grad=True)
    run = seeded(compiled(function))
    with torch.no_grad():
        without = run(x, w)
    y = run(x, w)
    assert torch.equal(y, without)
    assert torch.equal(torch.autograd.grad(y.sum(), w)[0][:, 0].round(), y.sum(0).round())
