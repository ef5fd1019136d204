"""Mamba-2 and the gated delta rule as transformers spells them, and near misses."""

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randn
from torch.utils._pytree import tree_leaves

from mylib.compile_backend.recorder import Recorder
from mylib.kernels.ssm import formulas
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, trained, widened

SPACE, DELTA = {"mylib::state_space": 1}, {"mylib::gated_delta": 1}


def mamba():
    return pytest.importorskip("transformers.models.mamba2.modeling_mamba2")


def qwen():
    return pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")


def fused(function, *calls, dynamic=False, backend=None):
    """transformers computes in float32 whatever it gets, so there is no float64 to compare with."""
    recorder = Recorder()
    compiled = torch.compile(function, backend=backend or recorder, options=ALWAYS, dynamic=dynamic)
    for arguments in calls:
        with torch.no_grad(), kernels_that_run() as ran:
            got = compiled(*arguments)
        tolerance = 2e-5 if arguments[0].dtype == torch.float32 else 5e-2
        eager = function(*arguments)
        torch.testing.assert_close(got, eager, rtol=tolerance, atol=tolerance)
        for ours, theirs in zip(tree_leaves(got), tree_leaves(eager), strict=True):
            assert ours.squeeze().stride() == theirs.squeeze().stride()
    torch.compiler.reset()
    counts = dict.fromkeys(ran, 1) if backend else recorder.report().counts()
    return {op: n for op, n in counts.items() if op in SPACE | DELTA and op in ran}


def space(batch, length, groups=2, dtype=torch.float32):
    keys = (randn(batch, length, groups, 5, dtype=dtype) for _ in range(2))
    x, dt = randn(batch, length, 4, 6, dtype=dtype), randn(batch, length, 4, dtype=dtype)
    return x, dt, -rand(4), *keys, randn(4, dtype=dtype), randn(batch, 4, 6, 5)


def scan(skips=True, starts=True, ends=True):
    run = mamba().mamba2_chunk_scan

    def function(x, dt, A, B, C, D, state):
        given = {"D": D if skips else None, "initial_states": state if starts else None}
        return run(x, dt, A, B, C, 8, dt_softplus=True, return_final_states=ends, **given)

    return function


@pytest.mark.parametrize(
    ("sizes", "has"),
    [
        ((2, 19), (True, True, True)),
        ((1, 8, 1), (True, False, False)),
        ((1, 3, 4), (False, False, True)),
        ((2, 16, 1, torch.bfloat16), (True, True, False)),
    ],
)
def test_mamba2s_scan(sizes, has):
    assert fused(scan(*has), space(*sizes)) == SPACE


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(19, 21), (16, 32)])
def test_mamba2s_scan_at_any_length(lengths):
    run, (_, _, A, _, _, D, state) = scan(), space(1, 1)

    def function(projected):
        x, dt, B, C = projected.split([24, 4, 10, 10], -1)
        keys = (y.unflatten(-1, (2, 5)) for y in (B, C))
        return run(x.unflatten(-1, (4, 6)), dt, A, *keys, D, state)

    calls = [(randn(1, length, 48),) for length in lengths]
    torch._dynamo.maybe_mark_dynamic(calls[0][0], 1)
    assert fused(function, *calls, dynamic=None) == SPACE


def test_mamba2_with_a_dynamic_batch():
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 12, "n_groups": 2}
    config = mamba().Mamba2Config(num_hidden_layers=1, chunk_size=8, **sizes)
    mixer = mamba().Mamba2Mixer(config, 0).eval()
    assert fused(mixer, (randn(2, 19, 32),), (randn(3, 21, 32),), dynamic=True) == SPACE


@pytest.mark.parametrize(
    "sizes", [(2, 1), (1, 1, 1), (3, 1, 4), (2, 1, 2, torch.bfloat16)], ids=str
)
def test_mamba2s_step(sizes):
    run = mamba().mamba2_selective_state_update

    def function(x, dt, A, B, C, D, state):
        state, dt = state.clone(), dt.mT.expand(-1, -1, 6)
        A, D = A[:, None, None].expand(-1, 6, 5), D[:, None].expand(-1, 6)
        return run(state, x[:, 0], dt, A, B[:, 0], C[:, 0], D, dt_softplus=True), state

    assert fused(function, space(*sizes)) == SPACE


def delta(batch, length, dtype=torch.float32):
    steps = batch, length, 3
    tensors = randn(*steps, 5), randn(*steps, 5), randn(*steps, 6), -rand(steps), rand(steps)
    return *(x.to(dtype) for x in tensors), randn(batch, 3, 5, 6)


def rule(name, starts=True, ends=True):
    run = getattr(qwen(), f"torch_{name}_gated_delta_rule")
    how = {"output_final_state": ends, "use_qk_l2norm_in_kernel": True, "chunk_size": 8}
    return lambda *x: run(*x[:5], initial_state=x[5] if starts else None, **how)[: 1 + ends]


@pytest.mark.parametrize(
    ("sizes", "has"),
    [
        ((2, 19), (True, True)),
        ((1, 8), (False, False)),
        ((1, 16, torch.bfloat16), (False, True)),
        ((2, 11), (True, False)),
    ],
)
def test_the_delta_rules_prefill(sizes, has):
    assert fused(rule("chunk", *has), delta(*sizes)) == DELTA


@pytest.mark.parametrize("sizes", [(2, 1), (1, 1, torch.bfloat16)], ids=str)
def test_the_delta_rules_step(sizes):
    assert fused(rule("recurrent"), delta(*sizes)) == DELTA


def by_heads(batch, length):
    query, key, *rest, state = delta(batch, length)
    return *(x.transpose(1, 2) for x in (query, F.normalize(key, dim=-1), *rest)), state


@pytest.mark.core
def test_all_four_through_inductor():
    def function(*given):
        x, dt, A, B, C, D, state = given[:7]
        y, state = formulas.state_space(x, dt.abs(), A, B, C, D, state, 8)
        rates = dt[:, 0, :, None].abs().expand(-1, -1, 6)
        z, memory = formulas.gated_delta(*given[7:], 8)
        return (
            (y, z),
            formulas.state_space_step(y[:, -1], rates, A, B[:, 0], C[:, 0], state, D),
            formulas.gated_delta_step(*(t[:, :, 0] for t in given[7:12]), memory),
        )

    arguments = *space(2, 11), *by_heads(2, 11)
    compiled = torch.compile(function, backend="mylib", options=ALWAYS)
    compiled(*arguments)
    with kernels_that_run() as ran:
        got = compiled(*arguments)
    assert sorted(ran) == sorted([*SPACE, *DELTA] * 2)
    assert_accurate(got, function(*arguments), function(*widened(arguments)))


CHANGES = {
    "another mask": (formulas, "_lower", lambda n, d, x: torch.ones(n, n).bool().tril(d - 1)),
    "padding of ones": (F, "pad", lambda x, sides: torch.constant_pad_nd(x, sides, 0.5)),
    "another base": (torch.Tensor, "exp", lambda x: x.exp2()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_scan_that_differs_is_left_alone(change, monkeypatch):
    arguments = list(space(2, 11))
    arguments[1] = arguments[1].abs()
    with monkeypatch.context() as patch:
        patch.setattr(*CHANGES[change])
        traced = torch.fx.experimental.proxy_tensor.make_fx(lambda *x: formulas.state_space(*x, 8))
        module = traced(*arguments)
    assert not fused(module, arguments)


def test_a_step_with_a_result_in_between_is_left_alone():
    def function(query, key, value, log_decay, beta, state):
        kept = state * log_decay.exp()[..., None, None]
        correction = (value - (kept * key[..., None]).sum(-2)) * beta[..., None]
        new = kept + key[..., None] * correction[..., None, :]
        return (new * query[..., None]).sum(-2), new, correction

    *tokens, state = by_heads(2, 1)
    arguments = *(x[:, :, 0] for x in tokens), state
    assert not fused(function, arguments)
    assert fused(lambda *x: function(*x)[:2], arguments) == DELTA


def test_training_keeps_its_gradients():
    x, dt, *rest = space(1, 11)
    trained(lambda *x: formulas.state_space(*x, 8), x, dt.abs(), *rest)
