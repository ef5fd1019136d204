"""The kernels of attention with steps, at lengths over several blocks."""

import math
import time
import timeit

import pytest
import torch
from torch import randn

from mylib.kernels.attention import with_steps
from mylib.kernels.attention.band import band_of
from mylib.registry.steps.expression import LONGEST_AXIS
from tests.helpers import assert_accurate, kernels_that_run, widened, with_gradients

LOWEST = torch.finfo(torch.float32).min
FAR = LONGEST_AXIS
WINDOW = "d = col - row; where((d > 0) | (d < -70), {fill}, x + a0 * d)"
ADDED = "d = col - row; x + where(abs(d) <= 70, a0 * abs(d), {fill})"


def operands(queries=230, keys=230, dtype=torch.float32):
    shapes = (2, 4, queries, 24), (2, 2, keys, 24), (2, 2, keys, 20)
    return [randn(shape).to(dtype) for shape in shapes]


def slopes(queries=230):
    """One for each query: among a few long sums, eager's largest error would be luck."""
    return torch.tensor([0.25, 0.1, 0.03, -0.01]).view(4, 1, 1) * (0.5 + torch.rand(queries, 1))


def check(steps, args, trains=True, frozen=(), **given):
    """`args` are query, key, value and the operands. Gives the output."""

    def through(function):
        def call(query, key, value, *others):
            return function(query, key, value, steps=steps, operands=others, **given)

        return lambda args: with_gradients(call, args, frozen) if trains else call(*args)

    with kernels_that_run() as ran:
        got = through(with_steps)(args)
    assert set(ran) == {"mylib::attention", *["mylib::attention_backward"] * trains}
    reference = through(with_steps.reference)
    assert_accurate(got, reference(args), reference(widened(args)))
    return got[0][0] if trains else got


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("where(col > row, -inf, x) * 0.25", (-FAR, 0, -math.inf, (), "x * 0.25")),
        ("where(row - col >= 8, -1e9, x)", (-7, FAR, -1e9, (), "x")),
        ("where((col <= row + 3) & (2 * col > 2 * row - 9), x, -inf)", (-4, 3, -math.inf, (), "x")),
        ("x + where(abs(row - col) < 3, 0, -inf)", (-2, 2, -math.inf, ("x",), "x")),
        ("where(col != row, -inf, x) + a0", (0, 0, -math.inf, ("a0",), "x + a0")),
        ("where((col > row) & a0, -inf, x)", ()),
        ("where((row - col > 8) & (col > 3), -inf, x)", ()),
        ("where(col > row, 0, x)", ()),
        ("where(col > row, -inf, x) * a0", ()),
        ("where(col > row, -inf, x) * -1", ()),
        ("where(col > row, -inf, x) + exp(x)", ()),
        ("tanh(where(col > row, -inf, x))", ()),
        ("x + where(col > row, -1e9, 0)", ()),
        ("where(col > row * 2, -inf, x)", ()),
    ],
)
def test_the_band(steps, expected):
    band = band_of(steps)
    assert band == expected if expected else not band.is_bounded


@pytest.mark.parametrize("fill", ["-inf", repr(LOWEST), "-10000.0"])
@pytest.mark.parametrize("steps", [WINDOW, ADDED])
@pytest.mark.parametrize(("queries", "keys"), [(230, 230), (150, 300), (3, 300)])
def test_a_window_with_learned_slopes(steps, fill, queries, keys):
    args = [*operands(queries, keys), slopes(queries)]
    check(steps.format(fill=fill), args, fill=-math.inf)
    check(steps.format(fill=fill), args, frozen=[3])
    check(steps.format(fill=fill), args, trains=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(dtype):
    for queries in (2, 150):
        args = [*operands(queries, 150, dtype), slopes(queries).to(dtype)]
        check(WINDOW.format(fill="-inf"), args)
        check(WINDOW.format(fill="-inf"), args, trains=False)


@pytest.mark.parametrize("fill", ["-inf", repr(LOWEST)])
@pytest.mark.parametrize("rule", [None, -math.inf])
def test_rows_that_see_no_key(fill, rule):
    """Late queries have passed the last key. With a finite fill they weigh all keys alike."""
    check(WINDOW.format(fill=fill), [*operands(230, 100), slopes()], fill=rule, trains=False)
    if fill != "-inf" or rule is None:
        check(WINDOW.format(fill=fill), [*operands(230, 100), slopes()], fill=rule)
    for bound in ("col - row < 400", "col - row > -5"):
        check(f"where({bound}, {fill}, x)", operands(2, 300), fill=rule, trains=False)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("steps", [WINDOW, ADDED])
@pytest.mark.parametrize("place", range(4))
def test_what_is_not_finite_spreads_as_in_eager(steps, value, place):
    args = [*operands(), slopes()]
    args[place].view(-1)[1] = value
    check(steps.format(fill="-inf"), args, trains=False, fill=-math.inf)
    if math.isnan(value):
        check(steps.format(fill="-inf"), args, fill=-math.inf)


@pytest.mark.parametrize("queries", [2, 230])
def test_masks_after_the_steps_can_outweigh_them(queries):
    args, steps = operands(queries), "where(abs(col - row) > 9, -1000.0, x)"
    bias, keep = torch.zeros(230), torch.arange(230) != 200
    bias[200] = 1000
    check(steps, args, bias=bias, trains=False)
    check(steps, args, keep=keep, fill=1.0, trains=False)
    check(steps, args, keep=keep, fill=1.0, causal=True)
    bias[200] = math.nan
    assert check(steps, args, bias=bias, trains=False).isnan().all()


@pytest.mark.parametrize("queries", [2, 40])
def test_an_added_mask_does_not_hide_a_nan_from_the_steps(queries):
    args, keep, operand = operands(queries, 400), torch.arange(400) < 100, torch.ones(400)
    operand[390] = math.nan
    for masks in ({"keep": keep}, {"bias": torch.where(keep, 0, -math.inf)}):
        assert check("x * a0", [*args, operand], trains=False, **masks).isnan().all()
        assert check("x + log(300 - col)", args, trains=False, **masks).isnan().all()


@pytest.mark.parametrize("fill", ["-inf", repr(LOWEST)])
def test_decoding_reads_only_the_window(fill):
    query, key, value = operands(1, 1000)
    steps = f"where(abs(col - row - 500) > 100, {fill}, x)"
    expected = check(steps, [query, key, value], trains=False)
    for x in (key, value):
        x[:, :, :400], x[:, :, 601:] = math.nan, math.nan
    assert torch.equal(with_steps(query, key, value, steps=steps), expected)


@pytest.mark.parametrize("choice", ["-inf, x", "-3, x", "-3, x - 200"])
def test_decoding_shares_a_window_among_threads(choice, seven_threads):
    check(f"where(abs(col - row - 900) > 400, {choice})", operands(1, 2000), trains=False)


@pytest.mark.parametrize("trains", [False, True])
def test_many_queries_skip_what_is_ruled_out(trains):
    """Only the time can tell. The band holds a twentieth of the scores."""
    args = [x[:1, :1] for x in operands(3000, 3000)]

    def seconds(fill):
        def call(*args):
            return with_steps(*args, steps=f"x + where(abs(col - row) < 9, 0, {fill})")

        def run():
            return with_gradients(call, args) if trains else call(*args)

        return min(timeit.repeat(run, timer=time.process_time, repeat=4, number=1))

    assert 2 * seconds("-inf") < seconds("-3")


@pytest.mark.parametrize("mask", ["steps", "bias"])
def test_a_huge_product_outweighs_an_added_mask(mask):
    query, key, value = operands(300, 300)
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, 0, 0], key[:, :, -1, 0] = 2.0**60, 2.0**60
    later = torch.ones(300, 300).triu(1)
    steps, given = "x + where(col > row, -1e31, 0)", {}
    if mask == "bias":
        steps, given = "x", {"bias": -1e31 * later}
    got = check(steps, [query, key, value], frozen=[0, 1], **given)
    torch.testing.assert_close(got[:, ::2, 0], value[:, :, -1])


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(
    "shapes",
    [
        [(), (150,)],
        [(150, 1), (2, 1, 1, 150)],
        [(150, 150), (4, 1, 1)],
        [(2, 1, 150, 150), (4, 150, 150)],
        [(2, 4, 150, 150), (150, 150)],
    ],
)
def test_operands_of_any_shape_get_their_gradients(shapes, threads):
    """They are the sums of what operands of the scores' own shape get."""
    steps = "where((col - row > 20) | ~a1, -1e9, x * a0 + a2)"
    args = [*operands(150, 150), 1 + randn(shapes[0]) / 8, randn(150) > -1, randn(shapes[1])]
    whole = [*args[:3], *(x.expand(2, 4, 150, 150) for x in args[3:])]

    def gradients(args):
        return with_gradients(lambda *x: with_steps(*x[:3], steps=steps, operands=x[3:]), args)[1]

    torch.set_num_threads(threads)
    check(steps, whole)
    pairs = zip(gradients(args)[3:], gradients(whole)[3:], shapes, strict=True)
    for got, terms, shape in pairs:
        error = (got - terms.double().sum_to_size(shape)).abs()
        assert (error <= 8 * torch.finfo(got.dtype).eps * terms.abs().sum_to_size(shape)).all()


def test_a_cast_rounds_the_gradient_too(target):
    """With one query and a key for each feature, its gradient is that of the scores."""
    query, key = randn(1, 16).bfloat16().float(), torch.eye(16)

    def call(*args):
        return with_steps(*args, scale=1.0, steps="bfloat16(x) * 0.3")

    gradient = with_gradients(call, [query, key, randn(16, 16)])[1][0]
    assert gradient.count_nonzero() == 16
    assert torch.equal(gradient, gradient.bfloat16().float())


def test_operands_may_differ_in_dtype():
    others = randn(4, 30, 30).bfloat16(), randn(30) > 0, randn(2, 1, 30, 30).half()
    check("where(a1, x * a0, tanh(x + a2))", [*operands(30, 30), *others])


def test_steps_without_a_gradient_serve_inference():
    args = operands(9, 9)
    check("normal_cdf(x)", args, trains=False)
    with pytest.raises(ValueError, match="`normal_cdf` has no gradient"):
        with_gradients(lambda *args: with_steps(*args, steps="normal_cdf(x)"), args)


@pytest.mark.parametrize("steps", ["x +", "x + a0", "x, x", "x * y", "nothing(x)"])
def test_malformed_steps_raise(steps):
    args = operands(9, 9)
    with pytest.raises(ValueError, match="steps"):
        with_steps(*args, steps=steps)
    with_steps.kernels[0].prepare()
    with pytest.raises((ValueError, RuntimeError), match="steps"):
        with_steps.kernels[0].overload(*args, None, None, False, None, steps, [], None)
