"""Rules that name their arguments, and an op's own samples."""

import functools

import pytest
import torch
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import verdicts
from tests.helpers import ALWAYS, fused, kernels_that_run, trained, with_gradients

RULES = {"mylib.select": "rules", "mylib.strict": True}


def wave(x: Tensor, shift: Tensor, *, gain: float = 1.0) -> Tensor:
    return ((x + shift) * gain).sin()


def gradient(grads, inputs, outputs, saved, needs_grad):
    return [grads[0] * inputs.gain * saved[0]] * 2


def slope(x, shift, *, gain=1.0):
    return ((x + shift) * gain).cos()


@pytest.mark.parametrize(
    "rule",
    [
        lambda shift: shift.ndim == 1,
        lambda gain, shift, x: shift.ndim == gain,
        lambda *, shift: shift.ndim == 1,
        lambda x, **others: others["shift"].ndim == 1,
        lambda x, shift, gain: shift.ndim == 1,
        lambda *args, **kwargs: args[1].ndim == kwargs["gain"],
        functools.partial(lambda a, b, gain: b.ndim == 1),
    ],
)
def test_a_rule_gets_what_it_names(rule):
    op = mylib.fused_op("demo::wave")(wave)
    op.kernel("cpu", supports=rule)(wave)
    for shift, expected in ((randn(4), ["demo::wave"]), (randn(3, 4), [])):
        with kernels_that_run() as ran:
            op(randn(3, 4), shift)
        assert ran == expected


def test_a_rule_that_names_a_stranger_is_refused():
    op = mylib.fused_op("demo::wave")(wave)
    with pytest.raises(mylib.DeclarationError, match="Did you mean 'shift'"):
        op.kernel("cpu", supports=lambda shfit: True)(wave)
    with pytest.raises(mylib.DeclarationError, match="the reference has"):
        op.kernel("cpu", profitable=lambda a, b, c: True)(wave)


def test_one_rule_serves_every_pass():
    def pays(shift):
        return shift.ndim == 1 or "the shift is no row"

    op = mylib.fused_op("demo::wave")(wave)
    saving, backward = op.saves(slope), op.backward(gradient)
    saving.kernel("cpu", profitable=pays)(lambda *a, **k: (wave(*a, **k), slope(*a, **k)))
    backward.kernel("cpu", profitable=pays, supports=lambda needs_grad: all(needs_grad[:2]))(
        gradient
    )

    def run(*args, **how):
        return trained(lambda x, shift: (x + shift).sin(), *args, options=RULES, **how)

    assert run(randn(3, 4), randn(4)).counts() == {"demo::wave": 1, "demo::wave_backward": 1}
    assert "the shift is no row" in str(run(randn(3, 4), randn(3, 4)))
    assert "does not support" in str(run(randn(3, 4), randn(4), frozen=[0]))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_dynamic_float_and_saves_without_a_kernel(has_kernel):
    op = mylib.fused_op("demo::wave")(wave)
    if has_kernel:
        op.kernel("cpu")(wave)
    op.saves(slope)
    op.backward(gradient).kernel("cpu")(gradient)
    recorder, args = Recorder(), (randn(3, 4).double(), randn(4).double())

    def model(x, shift, gain):
        return wave(x, shift, gain=gain)

    compiled = torch.compile(model, backend=recorder, options=ALWAYS, dynamic=True)
    with_gradients(compiled, (*args, 0.3))
    with kernels_that_run() as ran:
        got = with_gradients(compiled, (*args, 0.7))
    assert (
        ran
        == ["demo::wave"] * has_kernel + ["demo::wave_backward"]
        == [*recorder.report().counts()]
    )
    assert len(recorder.journals) == 1
    torch.testing.assert_close(got, with_gradients(model, (*args, 0.7)))


def shuffled(x: Tensor, order: Tensor) -> Tensor:
    return x.sin()[order]


def declare_shuffled(seen, **options):
    def by_inverse(x, order):
        """Right only for a permutation."""
        seen.append(sorted(order.tolist()) == list(range(len(x))))
        return torch.zeros_like(x).index_copy(0, order.argsort(), x.sin())

    op = mylib.fused_op("demo::shuffled", examples=lambda: [(randn(5, 3), torch.randperm(5))])(
        shuffled
    )
    op.kernel("cpu", supports=lambda x, order: order.shape == x.shape[:1], **options)(by_inverse)
    return op


def test_a_kernel_is_held_against_its_reference_on_the_ops_own_samples():
    seen, args = [], (randn(9, 4), torch.randperm(9))
    op = declare_shuffled(seen, profitable=lambda: True)
    with pytest.warns(mylib.FallbackWarning, match="wrong result on sample data"):
        assert fused(shuffled, *args, options=RULES).counts() == {}
    op.samples(lambda order: {"order": torch.randperm(len(order))})
    assert fused(shuffled, *args, options=RULES).counts() == {"demo::shuffled": 1}


def test_every_timed_call_gets_the_ops_own_samples(verdict_folder):
    op = declare_shuffled(seen := [])
    op.samples(lambda order: {"order": torch.randperm(len(order))})
    fused(shuffled, randn(9, 4), torch.randperm(9), options={"mylib.strict": True})
    assert [verdict.correct for verdict in verdicts.stored()] == [True]
    assert set(seen) == {True}


@pytest.mark.parametrize(
    "answer", [None, {"odrer": torch.arange(5)}, {"order": torch.arange(6)}, {"order": 3}]
)
def test_samples_that_do_not_fit_are_refused(answer):
    with pytest.raises(mylib.DeclarationError, match="`samples`"):
        declare_shuffled([]).samples(lambda: answer)
