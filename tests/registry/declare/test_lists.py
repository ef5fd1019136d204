"""Parameters that are lists of tensors or of ints, and free strings."""

from collections.abc import Sequence

import pytest
import torch
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.tools.sharing import catalogue
from tests.helpers import (
    ALWAYS,
    assert_accurate,
    fused,
    kernels_that_run,
    trained,
    widened,
    with_gradients,
)

BOTH = {"demo::scaled": 1, "demo::scaled_backward": 1}


def declare(backward=False, error=0.0, **options):
    """`function(x * gain)` times each factor, found by a matcher."""

    @mylib.fused_op(
        "demo::scaled",
        examples=lambda: [(randn(4, 6), "sin", [randn(6), randn(4, 1)]), (randn(3, 5), "sin")],
    )
    def scaled(x: Tensor, function: str, factors: list[Tensor] = (), gain: float = 1.0) -> Tensor:
        assert type(factors) is list
        y = getattr(torch, function)(x * gain)
        for factor in factors:
            y = y * factor
        return y

    scaled.kernel("cpu", **options)(lambda *args: scaled.reference(*args) + error)

    @scaled.matcher(anchor="sin")
    def find(term):
        (x,), gain, factors = term.args, 1.0, []
        if x.op == "mul" and isinstance(x.args[1], float):
            x, gain = x.args
        while len(term.users) == 1 and term.users[0].op == "mul":
            factors.append(term.users[0].other(term))
            term = term.users[0]
        return mylib.Found(term, x=x, function="sin", factors=factors, gain=gain)

    if backward:

        @scaled.backward
        def gradient(grads, inputs, outputs, saved, needs_grad):
            x, _, factors, gain = inputs
            others = [factors[:i] + factors[i + 1 :] for i in range(len(factors))]
            of_factors = [grads[0] * scaled.reference(x, "sin", rest, gain) for rest in others]
            of_x = grads[0] * gain * scaled.reference(x, "cos", factors, gain)
            return of_x, None, of_factors if needs_grad.factors else None

        gradient.kernel("cpu")(gradient.declared)
    return scaled


def model(x, *factors):
    y = x.sin()
    for factor in factors:
        y = y * factor
    return y


def operands(count=2):
    return randn(4, 6), *[randn(6), randn(4, 1), randn(4, 6)][:count]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("count", "frozen"), [(0, ()), (2, ()), (3, (0, 2)), (2, (1, 2))])
def test_a_direct_call_has_the_references_gradients(backward, count, frozen):
    op, args = declare(backward), operands(count)
    with kernels_that_run() as ran:
        got = with_gradients(lambda x, *factors: op(x, "sin", factors), args, frozen)
    assert ran == [*BOTH][: 1 + backward]
    exact = with_gradients(model, widened(args), frozen)
    assert_accurate(got, with_gradients(model, args, frozen), exact)


@pytest.mark.parametrize("backward", [False, True])
def test_members_may_repeat_and_differ_in_dtype(backward):
    op, counts = declare(backward), torch.arange(6)
    x, w = randn(4, 6).double().requires_grad_(), randn(6).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, w: op(x, "sin", [w, counts, w, x]), (x, w))
    assert torch.autograd.gradcheck(lambda x, w: op(x, "sin", [w, counts, w, x]), (x, w))


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("count", [0, 3])
def test_a_matcher_gives_a_list(count, dynamic):
    declare(backward=True)
    assert fused(model, *operands(count), dynamic=dynamic).counts() == {"demo::scaled": 1}
    assert trained(model, *operands(count), dynamic=dynamic).counts() == BOTH


def test_a_compiled_direct_call_with_an_inlined_backward():
    op = declare(backward=True)
    op.backward(op.gradient.declared, inline=lambda inputs: True)
    report = trained(lambda x, a, b: op(x, "sin", [a, b]), *operands())
    assert report.counts() == {"demo::scaled": 1}


@pytest.mark.core
def test_a_saved_member_may_change_before_the_backward_pass():
    op = declare(backward=True)
    op.matchers.clear()
    op.matcher(anchor="mul")(
        lambda y: mylib.Found(y, x=y.args[0].args[0], function="sin", factors=[y.args[1]])
    )

    def step(function):
        torch.manual_seed(0)
        x, w = randn(4, 6, requires_grad=True), randn(6)
        y = function(x, w)
        w.add_(1)
        return torch.autograd.grad(y.sum(), x)

    def copying(x, w):
        return x.sin() * w.clone()

    compiled = torch.compile(copying, backend="mylib", options=ALWAYS)
    with kernels_that_run() as ran:
        got = step(compiled)
    assert set(ran) == set(BOTH)
    torch.testing.assert_close(got, step(copying))


def test_a_list_travels_in_a_deferred_call():
    declare(backward=True)
    recorder = Recorder()

    def plain(x, gain, *factors):
        return model(x * gain, *factors)

    compiled = torch.compile(plain, backend=recorder, options=ALWAYS, dynamic=True)
    args = widened(operands())
    for gain in (0.3, 0.7, 1.9):
        with kernels_that_run() as ran:
            got = with_gradients(compiled, (args[0], gain, *args[1:]))
        assert set(ran) == set(BOTH)
        torch.testing.assert_close(got, with_gradients(plain, (args[0], gain, *args[1:])))
    assert len(recorder.journals) == 1


@pytest.mark.parametrize("run", [fused, trained])
def test_a_wrong_kernel_is_caught_on_samples_of_the_members(run):
    declare(backward=True, error=0.5, profitable=lambda *_: True)
    with pytest.warns(mylib.FallbackWarning, match="wrong result on sample data"):
        report = run(model, *operands(), options={"mylib.select": "rules", "mylib.strict": True})
    assert report.counts() == {}


def test_a_site_with_a_list_is_timed(verdict_folder):
    from mylib.compile_backend.select import verdicts

    declare()
    fused(model, *operands(), options={"mylib.strict": True})
    (verdict,) = verdicts.stored()
    assert verdict.correct
    assert "float32[6] strides [1]" in verdict.site


def test_check_reaches_the_members():
    op = declare(backward=True)
    assert (result := mylib.check(op)).ok, result
    right = op.gradient.declared

    @op.backward
    def wrong(grads, inputs, outputs, saved, needs_grad):
        of_x, _, of_factors = right(grads, inputs, outputs, saved, needs_grad)
        return of_x, None, of_factors and [of_factors[0], None]

    assert "the gradient of `factors[1]`" in str(mylib.check(op))


def test_a_cpp_kernel_takes_lists_and_a_string(tmp_path):
    @mylib.fused_op("demo::pick.many", examples=lambda: [([randn(3), randn(3)], (1, 0), "ab")])
    def pick(
        xs: Sequence[Tensor], at: tuple[int, int], text: str = "", more: list[int] | None = None
    ) -> Tensor:
        return xs[at[0]] - xs[at[1]] * len(text) + sum(more or [])

    (tmp_path / "pick.cpp").write_text("""
        #include <ATen/core/Tensor.h>
        at::Tensor pick_many(at::TensorList xs, at::IntArrayRef at, std::string_view text,
                             at::OptionalIntArrayRef more) {
          return xs[at[0]].sub(xs[at[1]], int64_t(text.size())).add(more ? (*more)[0] : 0);
        }
    """)
    pick.cpp_kernel(tmp_path / "pick.cpp")
    xs = [torch.arange(3.0), torch.ones(3), torch.full([3], 7.0)]
    with kernels_that_run() as ran:
        assert pick(xs, (2, 0), "abc").tolist() == [7, 4, 1]
        assert pick(xs, [2, 1], more=[5]).tolist() == [12, 12, 12]
    assert set(ran) == {"demo::pick"}
    with pytest.raises(ValueError, match="`at` must have 2 members"):
        pick(xs, (2,))
    entry = catalogue.entry(pick)
    assert "xs: tuple[Tensor, ...], at: tuple[int, int], text: str = ''" in entry.signature
    assert entry.examples == ("xs=(float32[3], float32[3]), at=(1, 0), text='ab'",)
